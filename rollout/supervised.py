"""From a conversation to token ids, with a mask on what the assistant says."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import jinja2

from rollout.chat import Chat, as_messages, tools_of
from schemas.errors import InputError
from schemas.messages import Message, Row

REPLY_COLUMNS = ("completion", "response", "output")

Span = tuple[int, int]


def supervised_examples(chat: Chat, row: Row) -> Iterator[tuple[list[int], list[bool]]]:
    """One example, or several where the template rewrites earlier turns as later ones come."""
    reply = next((row.extra[key] for key in REPLY_COLUMNS if key in row.extra), row.answer)
    if reply is None or reply == "":
        raise InputError(
            "it has nothing to learn from. End the conversation with an assistant turn, or give "
            "an answer or a `completion` column."
        )
    turns = reply if isinstance(reply, list) else [{"role": "assistant", "content": str(reply)}]
    tokenizer = chat.tokenizer
    if not tokenizer.chat_template:
        prompt = chat.render(row.prompt)
        answer = [*tokenizer.encode(str(reply), add_special_tokens=False), tokenizer.eos_token_id]
        yield prompt + answer, [False] * len(prompt) + [True] * len(answer)
        return
    messages, tools = as_messages(row.prompt) + turns, tools_of(row.extra)
    whole = ""
    spans: list[Span] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index:
            opening = _render(chat, messages[:index], tools, generating=True)
            text = _through_end_of_turn(chat, _render(chat, messages[: index + 1], tools))
            if not text.startswith(whole):
                yield _encode(chat, whole, spans)
                spans = []
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(opening, text, strict=False))
            spans.append((len(list(shared)), len(text)))
            whole = text
    yield _encode(chat, whole, spans)


def _render(chat: Chat, messages: list[Message], tools: Any, generating: bool = False) -> str:
    try:
        text = chat.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=generating,
            **chat.template_kwargs,
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the chat template refused it: {error}") from None
    return str(text)


def _through_end_of_turn(chat: Chat, text: str) -> str:
    """Many templates put a newline after the closing token, which a model never gets to write."""
    closers = tuple(token.content for token in chat.tokenizer.added_tokens_decoder.values())
    return text.rstrip() if text.rstrip().endswith(closers) else text


def _encode(chat: Chat, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
    encoded = chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    mask = [
        any(start < end and begin < stop for start, stop in spans)
        for begin, end in encoded["offset_mapping"]
    ]
    return list(encoded["input_ids"]), mask
