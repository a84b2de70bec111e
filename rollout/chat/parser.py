"""Turns what a model wrote into the text that rewards and workflows see."""

import re
from collections.abc import Collection
from contextlib import suppress

import msgspec

from rollstream.rollout.chat import probes
from rollstream.rollout.chat.messages import END_THINK, FIELDS, HARMONY, THINK
from rollstream.rollout.chat.template import Template, TurnEnds
from rollstream.rollout.chat.tool_calls import (
    HERMES,
    LLAMA_JSON,
    QWEN_XML,
    CallFormat,
    ToolCall,
    call_start,
    hermes,
    parse_reply,
)
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Message, Tools

# Some tokenizers count these as special, and parsers and rewards must still see them.
MARKUP = {THINK, END_THINK, "<tool_call>", "</tool_call>"}
_OTHER_ARGUMENTS = {probes.LAST_KEY: "São Paulo, (BR)", "flag": True, "words": ["a", "b"]}
_BETWEEN_MESSAGES = re.compile(
    r"(?:<\|end\|>\s*)?<\|start\|>assistant|<\|end\|>(?=<\|channel\|>|\s*\Z)"
)


class ReplyParser:
    """Learns from the chat template how a model marks its reasoning and tool calls.

    It tests what it learnt on other probes. Where that fails, it tries the tokenizer's
    `response_template`, with transformers' parser.
    """

    def __init__(self, template: Template, ends: TurnEnds, special: Collection[str]) -> None:
        self._template, self._ends, self._special = template, ends, special
        self._learn(by_response_template=False)
        faults = [self.reply_fault, self.call_fault].count("")
        if faults < 2 and template.tokenizer.response_template:
            self._learn(by_response_template=True)
            if [self.reply_fault, self.call_fault].count("") <= faults:
                self._learn(by_response_template=False)

    def text(self, reply: str, in_reasoning: bool = False) -> str:
        """Rewrites a decoded reply so that its reasoning is between `<think>` tags.

        `reply` must have only the special tokens in `shown`. `in_reasoning` says that the prompt
        opened a block of reasoning.
        """
        markers = self._template.markers
        if self._by_response_template:
            return self._from_response_template(reply, in_reasoning)
        if markers == HARMONY:
            return _from_harmony(reply)
        text = markers.to_think(reply, self._call_start, in_reasoning)
        # Without the tag, reasoning that the prompt opened would pass for an answer.
        is_unfinished = in_reasoning and END_THINK not in text and not text.startswith(THINK)
        return THINK + text if is_unfinished else text

    def _learn(self, by_response_template: bool) -> None:
        self._by_response_template = by_response_template
        template, markers = self._template, self._template.markers
        one, two = (self._written(probes.calling(count), probes.TOOLS) for count in (1, 2))
        markup = markers.open + markers.close + ("<|constrain|>" if markers == HARMONY else "")
        if template.writes_calls:
            markup += "".join(map(self._ends.without_end, (one, two)))
        added = {*self._special, *template.tokenizer.get_added_vocab()}
        self.markup = MARKUP | {token for token in added if token in markup}
        """The added tokens that occur inside a reply."""
        self.shown = set(self._special) if by_response_template else self.markup - self._ends.tokens
        # A prompt may ask any model for these three.
        self.formats = [HERMES, QWEN_XML]
        if "<tool_call>" not in str(template.tokenizer.chat_template):
            self.formats.append(LLAMA_JSON)
        self._call_start = call_start(self.formats)
        if template.writes_calls:
            with suppress(ValueError):
                said = (self._as_decoded(text).rpartition(END_THINK)[2] for text in (one, two))
                self.formats.insert(0, CallFormat(*said))
            self._call_start = call_start(self.formats)
        self.reply_fault, self.call_fault = self._try_reply(), self._try_call()
        """A fault says how a known reply or call is misread, and is empty if it is not."""

    def _try_reply(self) -> str:
        for reply in (probes.REPLY | {FIELDS[0]: probes.REASONING}, probes.REPLY):
            written = self._written(reply, None)
            said = self._as_decoded(written).rpartition(END_THINK)[2].strip()
            lead, has_answer, _ = written.partition(probes.ANSWER)
            # Plain text that a template puts before every reply, a reward may well expect.
            has_markup, leaks = (
                any(each in lead for each in self._special),
                probes.REASONING in said,
            )
            if has_answer and (has_markup or leaks) and not said.startswith(probes.ANSWER):
                return f"the answer {probes.ANSWER!r} is written {written!r} and read as {said!r}"
        return ""

    def _try_call(self) -> str:
        if not self._template.writes_calls:
            return ""
        for count in (1, 2):
            written = self._written(probes.calling(count, _OTHER_ARGUMENTS), probes.TOOLS)
            # Some templates write one call of a turn at most.
            if count == 2 and written.count(probes.LAST_KEY) < 2:
                break
            _, calls = parse_reply(self.formats, self._as_decoded(written), probes.TOOLS)
            read = [(each.name, each.arguments) for each in calls if isinstance(each, ToolCall)]
            if read != [(probes.NAME, _OTHER_ARGUMENTS)] * count:
                return f"a call is written {written!r} and read as {calls or 'no call'}"
        return ""

    def _written(self, reply: Message, tools: Tools) -> str:
        try:
            return self._template.reply_text(reply, tools)
        except TaskError:
            return ""

    def _as_decoded(self, written: str) -> str:
        """What decoding would make of a reply. It works on text, as a tiny vocabulary has gaps."""
        if not self._by_response_template:
            written = self._ends.without_end(written)
        for token in self._special:
            if token not in self.shown:
                written = written.replace(token, "")
        return self.text(written)

    def _from_response_template(self, reply: str, in_reasoning: bool) -> str:
        template = self._template
        prefix = template.markers.without_prefill(template.probe([]))
        prefix += template.markers.open if in_reasoning else ""
        try:
            message = template.tokenizer.parse_response(reply, prefix=prefix)
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            said = "".join(hermes(c["name"], _json(c["arguments"])) for c in calls)
        except (ValueError, KeyError, TypeError, RecursionError):
            # Only a call can be malformed.
            return "<tool_call>" + reply
        reasoning = next(filter(None, map(message.get, FIELDS)), "")
        return (reasoning and f"{THINK}{reasoning}{END_THINK}") + message.get("content", "") + said


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _from_harmony(reply: str) -> str:
    """Converts gpt-oss's messages. It orders their headers otherwise than its template does."""
    *closed, last = _BETWEEN_MESSAGES.split(reply)
    text = ""
    for message, end in [*((each, END_THINK) for each in closed), (last, "")]:
        header, has_body, body = message.partition("<|message|>")
        if not has_body:
            text += header.partition("<|channel|>")[0]
        elif recipient := re.search(r"\bto=(?:functions\.)?([\w.-]+)", header):
            text += hermes(recipient[1], body.strip())
        elif "analysis" in header:
            text += THINK + body + end
        else:
            text += body
    return text
