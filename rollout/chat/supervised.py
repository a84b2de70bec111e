"""Turns conversations into examples for SFT: token ids, with a loss mask on the replies."""

import uuid
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from rollstream.common.media import Image, hashes_in
from rollstream.common.vision import Processor, expanded
from rollstream.rollout.chat.messages import (
    END_THINK,
    FIELDS,
    THINK,
    normalise,
    split_reasoning,
    tools_of,
)
from rollstream.rollout.chat.renderer import Chat
from rollstream.rollout.chat.template import shared_length
from rollstream.rollout.chat.tokenization import MARK
from rollstream.schemas.config import ModelConfig
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import (
    NOT_SAMPLED,
    REPLY_COLUMNS,
    Media,
    Message,
    RawSequence,
    Row,
    Segment,
    Tools,
    as_messages,
    packed,
)
from rollstream.schemas.saved_reply import CUT_OFF, SavedReply

_PLACEHOLDER = uuid.uuid4().hex

CharacterRange = tuple[int, int]


class NothingToLearn(InputError):
    """A row with no reply, or with none that counts."""


class BelowMinReward(NothingToLearn):
    """A saved rollout that `data.min_reward` leaves out."""


def as_segment(token_ids: list[int], mask: list[bool]) -> Segment:
    """Makes a segment whose loss covers `mask`. Nothing predicts the first token, so it is out."""
    if len(token_ids) != len(mask):
        raise InputError(f"it has {len(token_ids)} token ids and a loss mask of {len(mask)}.")
    start = next((i for i, is_learnt in enumerate(mask) if i and is_learnt), len(mask))
    versions = [0 if is_learnt else NOT_SAMPLED for is_learnt in mask[start:]]
    return Segment(packed("i", token_ids), start, b"", packed("i", versions))


def with_images(
    token_ids: list[int], mask: list[bool], images: list[Image], processor: Processor
) -> Segment:
    """An example in which each placeholder has become its image's tokens."""
    expansions = processor.expansions(token_ids, [each.data for each in images])
    whole, offsets = expanded(token_ids, expansions)
    unlearnt = [each._replace(token_ids=[0] * len(each.token_ids)) for each in expansions]
    segment = as_segment(whole, list(map(bool, expanded(list(mask), unlearnt)[0])))
    segment.media = [
        Media(image.hash, offset, len(each.token_ids), image.data)
        for image, offset, each in zip(images, offsets, expansions, strict=True)
    ]
    return segment


def supervised_examples(
    chat: Chat, row: Row, *, adds_eos: bool = False
) -> Iterator[tuple[list[int], list[bool]]]:
    """One example, or several where the template rewrites earlier turns as later ones come.

    With `adds_eos`, a reply that the template ends with no token ends with the EOS token.
    """
    chat, messages, tools = chat.for_row(row), trained_conversation(row), tools_of(row.extra)
    if not chat.tokenizer.chat_template:
        prompt = chat.render(row.prompt)
        reply = [*chat.encode(_whole_text(messages[-1])), chat.tokenizer.eos_token_id]
        mask = [False] * len(prompt) + [True] * (len(reply) - 1) + [CUT_OFF not in messages[-1]]
        yield prompt + reply, mask
        return
    if chat.rendered.begins(messages):
        messages = [_without_end(chat, each) for each in messages]
    whole = ""
    spans: list[CharacterRange] = []
    for index, message in enumerate(messages):
        if index and _is_trained(message):
            opening = chat.text(messages[:index], tools)
            text = _through_reply(chat, messages[: index + 1], tools, opening, adds_eos)
            if not text.startswith(whole):
                yield _encode(chat, whole, spans)
                spans = []
            start = shared_length(opening, text)
            learnt = _as_far_as_said(chat, message, text[start:])
            spans.append((start, start + len(learnt)))
            whole = text
    yield _encode(chat, whole, spans)


def _as_far_as_said(chat: Chat, reply: Message, rendered: str) -> str:
    """Leaves off what the template has added to close a reply that was cut off."""
    if CUT_OFF not in reply:
        return rendered
    rendered = chat.ends.without_end(rendered).removesuffix(chat.tokenizer.eos_token or "")
    if "tool_calls" in reply:
        return rendered
    reasoning, plain = split_reasoning(chat.template.escaper.message(reply))
    last = plain["content"].strip() or reasoning.strip()
    before, found, _ = rendered.rpartition(last) if last else ("", "", "")
    # A template may have changed the text, as by quoting it.
    return before + found if found or not last else rendered


def _conversations_in(saved: SavedReply, row: Row, left_out: set[int]) -> Iterator[Row]:
    """A row for each history that the saved rollout's turns saw."""
    columns = saved.columns or {}
    for messages, tools in saved.conversations(left_out):
        # A workflow decides which tools each turn is offered, whatever the row has.
        extra = columns | ({"tools": tools} if saved.contexts else {})
        if messages[:-1] == [{"role": "user", "content": saved.prompt}]:
            # The prompt stays text, which is all that a model without a chat template takes.
            extra = {k: v for k, v in extra.items() if k.strip().lower() not in REPLY_COLUMNS}
            yield replace(row, extra=extra | {"completion": messages[-1:]})
        elif any(map(_is_trained, messages[1:])):
            yield replace(row, prompt=messages, extra=extra)


def trained_conversation(row: Row) -> list[Message]:
    """The row's messages, up to the last reply that is trained."""
    messages = as_messages(row.prompt)
    if messages[-1]["role"] != "assistant":
        columns = {name.strip().lower(): value for name, value in row.extra.items()}
        replies = [*(columns.get(name) for name in REPLY_COLUMNS), row.answer]
        reply = next((each for each in replies if each not in (None, "", [])), None)
        if isinstance(reply, str | int | float):
            reply = [{"role": "assistant", "content": str(reply)}]
        if not isinstance(reply, list) or not all(isinstance(each, dict) for each in reply):
            # With earlier replies, or one of another type, it is more likely a mistake.
            is_bare = reply is None and all(each["role"] != "assistant" for each in messages)
            raise (NothingToLearn if is_bare else InputError)(
                "it has nothing to learn from. End the conversation with an assistant turn, or "
                "give text or messages as the answer or in a `completion` column."
            )
        messages += reply
    messages = normalise(messages)
    trained = [index for index, each in enumerate(messages) if index and _is_trained(each)]
    if not trained:
        raise NothingToLearn(
            "it has nothing to learn from: no turn is the assistant's, or each has the weight 0."
        )
    return messages[: trained[-1] + 1]


def _is_trained(message: Message) -> bool:
    """`weight` is OpenAI's way to keep a reply out of the loss. Other trainers have the others."""
    if message["role"] != "assistant":
        return False
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise InputError(f'a reply has the "weight" {weight!r:.40}. It must be the number 0 or 1.')
    return bool(weight) and message.get("train") is not False and message.get("loss") is not False


def _without_end(chat: Chat, message: Message) -> Message:
    """Strips the end-of-turn token of a reply that has one, since the template adds it again."""
    if message["role"] == "assistant":
        for end in filter(None, (*chat.ends.tokens, chat.tokenizer.eos_token)):
            text = message["content"].rstrip()
            if text.endswith(end):
                return message | {"content": text.removesuffix(end)}
    return message


def _whole_text(reply: Message) -> str:
    """A reply's reasoning and content as one text, for a model with no chat template."""
    if "tool_calls" in reply:
        raise InputError("its reply has tool calls, which need model.chat_template.")
    reasoning = next(filter(None, map(reply.get, FIELDS)), "")
    return (reasoning and f"{THINK}{reasoning}{END_THINK}") + reply["content"]


def _through_reply(
    chat: Chat, messages: list[Message], tools: Tools, opening: str, adds_eos: bool
) -> str:
    """Renders the conversation through its last reply's end. `opening` is that reply's prompt."""
    reply, ends = chat.template.escaper.message(messages[-1]), chat.ends
    reasoning, plain = split_reasoning(reply)
    text = chat.conversation(messages, tools, generating=False)
    written = text[shared_length(opening, text) :]
    _refuse_omissions(chat, plain, tools, written)
    if not text.startswith(opening) or reasoning.strip() not in written:
        text = _after_opening(chat, opening, reply, tools)
    end = ends.of_calls if "tool_calls" in reply else ends.of_reply
    if not end:
        # Many put a newline after the closing token, which a model never gets to write.
        closers = tuple(token.content for token in chat.tokenizer.added_tokens_decoder.values())
        if text.rstrip().endswith(closers):
            return text.rstrip()
        if adds_eos and chat.tokenizer.eos_token:
            return f"{text.rstrip()}{chat.tokenizer.eos_token}"
        chat.warn_once(
            "The chat template ends a reply with no special token, so the model does not learn "
            "to stop. Add {{ eos_token }} to it."
        )
        return text
    return ends.without_end(text) + end


def _after_opening(chat: Chat, opening: str, reply: Message, tools: Tools) -> str:
    """Appends the reply to its prompt, for a template that renders finished replies otherwise.

    Such a template may drop the reasoning, which is the very thing to learn, or open a block of
    reasoning in the prompt only.
    """
    template, markers = chat.template, chat.template.markers
    reasoning, plain = split_reasoning(reply)
    said = markers.without_empty_block(template.reply_text(plain, tools))
    if markers.is_left_open(opening):
        return opening + reasoning.lstrip() + markers.close + _spacing(plain, said) + said
    if not reasoning.strip():
        return opening + said
    written = template.reply_text(reply, tools)
    if reasoning.strip() not in written:
        written = markers.open + reasoning + markers.close + _spacing(plain, said) + said
    return markers.without_prefill(opening) + written


def _spacing(reply: Message, written: str) -> str:
    """What the data has between reasoning and answer, if the template has stripped that."""
    content = reply["content"]
    return "" if written[:1].isspace() else content[: len(content) - len(content.lstrip())]


def _refuse_omissions(chat: Chat, reply: Message, tools: Tools, written: str) -> None:
    """Raises InputError if the template leaves out the reply's text or one of its calls."""
    template, content, calls = chat.template, reply["content"].strip(), reply.get("tool_calls", [])
    # A template may change a text, as by quoting it, which a placeholder survives.
    if content not in written:
        marked = template.reply_text(reply | {"content": _PLACEHOLDER}, tools)
        if _PLACEHOLDER not in marked:
            beside = " beside its tool calls" if calls else ""
            raise InputError(
                f"the chat template leaves out the text of a reply{beside}: "
                f"{content.replace(MARK, '')!r:.100}. Remove it, or set model.chat_template to "
                "one that writes it."
            )
    names = [call["function"]["name"] for call in calls]
    if not calls or (template.writes_calls and len(calls) == 1):
        return
    if not template.writes_calls or any(written.count(name) < names.count(name) for name in names):
        raise InputError(
            f"the chat template leaves out a call to {names[-1]!r}, of {len(calls)} in a reply. "
            "Set model.chat_template to one that writes it."
        )


def _encode(chat: Chat, text: str, spans: list[CharacterRange]) -> tuple[list[int], list[bool]]:
    tokens = chat.encode_with_offsets(text)
    mask = [
        any(start < end and begin < stop for start, stop in spans) for _, (begin, end) in tokens
    ]
    return [id for id, _ in tokens], mask


class SftExampleBuilder:
    """Turns a row into the segments that SFT trains on, with its images."""

    def __init__(
        self, model: ModelConfig, min_reward: float | None = None, *, adds_eos: bool = True
    ) -> None:
        self._model, self._chat, self._min_reward = model, Chat(model), min_reward
        # A template that the user wrote is trained as it is written.
        self._adds_eos = adds_eos and not model.chat_template

    def of(self, row: Row, where: str) -> list[Segment]:
        """The row's examples. `where` names the row at the start of any InputError."""
        try:
            saved = SavedReply.of(row.extra)
            examples = self._of_rollout(saved, row) if saved else self._examples(row)
        except NothingToLearn as error:
            raise type(error)(f"{where}: {error}") from None
        except (InputError, TaskError, ValueError) as error:
            raise InputError(f"{where}: {error}") from None
        longest, most = max(len(each.token_ids) // 4 for each in examples), self._model.max_length
        if most and longest > most:
            raise InputError(f"{where}: it has {longest} tokens, past model.max_length = {most}.")
        return examples

    def _of_rollout(self, saved: SavedReply, row: Row) -> list[Segment]:
        if saved.outcome == "failed":
            raise NothingToLearn("it is the record of a failed task or try.")
        least = self._min_reward
        left_out = set() if least is None else saved.turns_below(least)
        parts = _conversations_in(saved, row, left_out)
        examples = [each for part in parts for each in self._examples(part) if each.versions]
        for sequence in saved.raw_sequences:
            if any(end > start and turn not in left_out for turn, start, end in sequence.replies):
                examples.append(self._of_ids(sequence, saved, row, left_out))
        if not examples and left_out:
            raise BelowMinReward(f"its reward is below data.min_reward = {least:g}.")
        if not examples:
            raise NothingToLearn("it has no turn of the model's to train.")
        return examples

    def _of_ids(
        self, sequence: RawSequence, saved: SavedReply, row: Row, left_out: set[int]
    ) -> Segment:
        """Turns whose context the workflow gave as ids are trained as those ids."""
        token_ids, mask = sequence.token_ids, [False] * len(sequence.token_ids)
        for turn, start, end in sequence.replies:
            in_reasoning = self._chat.opens_reasoning(token_ids[:start])
            written = saved.messages[saved.contexts[turn].added[-1]].get("content")
            # A stop string may have cut the text short.
            if not self._chat.decode(token_ids[start:end], in_reasoning).startswith(str(written)):
                raise InputError(
                    f"its turn {turn + 1} was sampled after token ids, and model.path's tokenizer "
                    "reads them as another text. Train a model with the run's tokenizer on it."
                )
            mask[start:end] = [turn not in left_out] * (end - start)
        shown = [Image(each, (row.images or {})[each]) for each in sequence.images]
        return self._segment(token_ids, mask, shown)

    def _examples(self, row: Row) -> list[Segment]:
        made = list(supervised_examples(self._chat, row, adds_eos=self._adds_eos))
        hashes = hashes_in(trained_conversation(row)) if row.images else []
        shown = [Image(each, (row.images or {})[each]) for each in hashes]
        self._chat.check_placeholders(made[-1][0], len(shown))
        return [self._segment(token_ids, mask, shown) for token_ids, mask in made]

    def _segment(self, token_ids: list[int], mask: list[bool], shown: list[Image]) -> Segment:
        """An example that ends at an earlier turn has only the first of the images."""
        count = sum(map(token_ids.count, self._chat.placeholders))
        if not count:
            return as_segment(token_ids, mask)
        return with_images(token_ids, mask, shown[:count], self._processor)

    @cached_property
    def _processor(self) -> Processor:
        return Processor(self._model.path, **self._model.hub_options)
