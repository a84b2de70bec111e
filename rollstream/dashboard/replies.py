"""Reads saved replies, from rollouts/ or eval/, as groups of lines and as turns of text."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollstream.common.media import hashes_in
from rollstream.common.model_files import model_file
from rollstream.common.text import redacted
from rollstream.schemas.config import ModelConfig
from rollstream.schemas.messages import Message, TurnContext, as_messages

PREVIEW = 200
TAIL_BYTES = 256 << 10
TOKEN_FIELDS = ("token_ids", "loss_mask", "logprobs", "versions")


class Line(msgspec.Struct):
    """What a search needs of a reply. The token arrays are skipped, not parsed."""

    task_id: str
    outcome: str
    source: str
    prompt: str | list[Message]
    completion: str | None
    reward: float | None
    answer: Any = None
    messages: list[Message] = []
    contexts: list[TurnContext] = []
    written: dict[int, str] = {}
    reason: str = ""
    tokens: int | None = None

    @property
    def is_failed_try(self) -> bool:
        """Such lines end a group of any outcome. A failed task's own line has no `tokens`."""
        return self.outcome == "failed" and self.tokens is not None

    def texts(self) -> tuple[str, str]:
        """What the model wrote, and everything else."""
        prompt, (_, reply) = prompt_of(self), transcript_of(self)
        said = [each.searchable() for each in reply if each.turn is not None]
        rest = [each.searchable() for each in prompt + reply if each.turn is None]
        rest += [self.task_id, redacted(self.reason), as_text(self.answer)]
        # The conversation has the replies as they were parsed, and this is how they were written.
        said += self.written.values()
        if self.messages and self.completion and self.completion not in said:
            said.append(self.completion)
        return "\n".join(said), "\n".join(rest)

    def public_reason(self) -> str:
        return redacted(self.reason)[:PREVIEW]

    def preview(self) -> str:
        return "".join(_shown(each).text for each in as_messages(self.prompt)[-1:])[:PREVIEW]


class SavedGroup(NamedTuple):
    offset: int
    raw: list[bytes]
    lines: list[Line]

    def goes_on_with(self, line: Line) -> bool:
        last = self.lines[-1]
        is_sibling = line.outcome == last.outcome and not last.is_failed_try
        return line.task_id == last.task_id and (is_sibling or line.is_failed_try)

    @property
    def rewards(self) -> list[float]:
        return [line.reward for line in self.lines if line.reward is not None]


class ShownCall(msgspec.Struct):
    name: str
    arguments: dict[str, str]
    """As text, since a browser would round a large integer."""


class ShownMessage(msgspec.Struct):
    role: str
    text: str
    reasoning: str = ""
    calls: list[ShownCall] = []
    images: list[str] = []
    """The hashes of its images."""
    index: int = 0
    """Its place in the line's `messages`."""
    turn: int | None = None
    """If the model wrote it: the number of its turn, from 0."""

    def searchable(self) -> str:
        parts = [self.reasoning, self.text]
        for call in self.calls:
            parts += [call.name, *(f"{name}: {value}" for name, value in call.arguments.items())]
        return "\n".join(filter(None, parts))


_decode_line = msgspec.json.Decoder(Line).decode


def fingerprint(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file is written. None if it is missing."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns


def groups_in(*paths: Path, offset: int = 0) -> Iterator[SavedGroup]:
    """The groups from byte `offset` on, with the files read as one. A missing file is empty."""
    group = None
    for start, raw, line in _lines(paths, offset):
        if not (group and group.goes_on_with(line)):
            if group:
                yield group
            group = SavedGroup(start, [], [])
        group.raw.append(raw)
        group.lines.append(line)
    if group:
        yield group


def groups_before(*paths: Path, end: int | None = None) -> Iterator[SavedGroup]:
    """The groups that begin before byte `end`, by default all. The last comes first."""
    size = sum(found[0] for found in map(fingerprint, paths) if found)
    end, span = min(size, end or size), TAIL_BYTES
    while end:
        start = max(0, end - span)
        groups = _between(paths, start, end)
        # Reading may have begun in the middle of the first.
        whole = groups[1:] if start else groups
        yield from reversed(whole)
        if not start:
            return
        end, span = (whole[0].offset, span) if whole else (end, 2 * span)


def _between(paths: tuple[Path, ...], start: int, end: int) -> list[SavedGroup]:
    return list(takewhile(lambda group: group.offset < end, groups_in(*paths, offset=start)))


def _lines(paths: tuple[Path, ...], offset: int) -> Iterator[tuple[int, bytes, Line]]:
    before = 0
    for path in paths:
        with suppress(FileNotFoundError), path.open("rb", buffering=1 << 16) as file:
            position = before + file.seek(max(0, offset - before))
            for raw in file:
                start, position = position, position + len(raw)
                try:
                    line = _decode_line(raw)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    continue  # half written, or entered in the middle of a file written again
                yield start, raw, line
            before += file.seek(0, 2)


def for_page(group: SavedGroup, *, tokens: bool) -> list[dict[str, Any]]:
    """The saved lines, each with its conversation as text."""
    replies = [msgspec.json.decode(each) for each in group.raw]
    for reply, line in zip(replies, group.lines, strict=True):
        reply["has_tokens"] = "token_ids" in reply
        reply["prompt_turns"] = prompt_of(line)
        reply["opening"], reply["turns"] = transcript_of(line)
        reply["answer_text"] = as_text(line.answer)
        for name in () if tokens else TOKEN_FIELDS:
            reply.pop(name, None)
        if "reason" in reply:
            reply["reason"] = redacted(reply["reason"])
    return replies


def prompt_of(line: Line) -> list[ShownMessage]:
    return [_shown(each) for each in as_messages(line.prompt)]


def transcript_of(line: Line) -> tuple[list[ShownMessage], list[ShownMessage]]:
    """The messages that repeat the prompt, and the rest. An episode may have changed the prompt."""
    if not line.messages:
        said = line.completion
        return [], [] if said is None else [ShownMessage("assistant", said, turn=0)]
    prompt, opening, rest = prompt_of(line), [], []
    replies = [each.added[-1] for each in line.contexts if each.added]
    turns = {index: turn for turn, index in enumerate(replies)}
    # A workflow may put a system message first.
    reach = min([len(prompt) + 1, *replies])
    for index, message in enumerate(map(_shown, line.messages)):
        if index < reach and message in prompt:
            prompt.remove(message)
            opening.append(message)
        else:
            rest.append(message)
            # Earlier releases saved one conversation, and no `contexts`.
            if not line.contexts and message.role == "assistant":
                turns[index] = len(turns)
        message.index, message.turn = index, turns.get(index)
    return opening, rest


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _shown(message: Message) -> ShownMessage:
    content, calls = message.get("content"), message.get("tool_calls")
    text = "".join(map(_part, content)) if isinstance(content, list) else as_text(content)
    reasoning = as_text(message.get("reasoning_content") or message.get("reasoning"))
    listed = [_call(each) for each in calls] if isinstance(calls, list) else []
    role = as_text(message.get("role"))
    return ShownMessage(role, text, reasoning, listed, hashes_in([message]))


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    return as_text(part["text"]) if "text" in part else f"[{part.get('type', 'part')}]"


def _call(call: Any) -> ShownCall:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return ShownCall(as_text(call), {})
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=dict)
    if not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    texts = {key: "null" if each is None else as_text(each) for key, each in arguments.items()}
    return ShownCall(as_text(function.get("name")), texts)


class TokenTexts:
    """Finds the text of each saved token, so that the page can colour it."""

    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        self._tokenizer: Any = None

    def add_to(self, replies: list[dict[str, Any]]) -> str:
        """Gives `token_texts` to each reply with `token_ids`. Returns why not, if it cannot."""
        try:
            for reply in replies:
                if ids := reply.get("token_ids"):
                    bounds = pairwise([*reply["segment_starts"], len(ids)])
                    reply["token_texts"] = [t for a, b in bounds for t in self._texts(ids[a:b])]
        except Exception as error:  # tokenizers raises nothing narrower
            return f"Tokens are shown as ids, since the model's tokenizer.json failed: {error}"
        return ""

    def _texts(self, ids: list[int]) -> list[str]:
        """A character that spans several tokens is given to the last of them."""
        from tokenizers import Tokenizer
        from tokenizers.decoders import DecodeStream

        if self._tokenizer is None:
            self._tokenizer = Tokenizer.from_file(str(model_file(self.model, "tokenizer.json")))
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._tokenizer, each) or "" for each in ids]
