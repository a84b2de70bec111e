"""Finds what marks turns in a chat template, from what it writes between a probe's messages.

That text is called a joint. ChatML has `<|im_end|>\\n<|im_start|>user\\n` after a reply.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from rollstream.rollout.chat import probes
from rollstream.rollout.chat.messages import END_THINK, THINK
from rollstream.rollout.chat.probes import ANSWER, QUESTION, REPLY, RESULT, TEXT, USER, after
from rollstream.rollout.chat.template import Template, TurnEnds, shared_length
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Message

_TAG = re.compile(r"<+[^<>\s]+>+|\[[^\[\]\s]+\]")
# Up to four words that end in a colon or begin with a sign: "USER:", "### Response", "[Round 2]".
_HEADING = re.compile(
    r"""(?=.*[^\W\d])(?:(?:[^\s:\uff1a"'{}]+ ){0,3}[^\s:\uff1a"'{}]+ ?[:\uff1a]"""
    r"""|[^\w\s"'{}]\S*(?: \S+){0,3}\Z)"""
)


class Framing:
    """The added tokens and the plain text with which a template opens and closes messages."""

    def __init__(self, template: Template, ends: TurnEnds) -> None:
        self._template, tokenizer = template, template.tokenizer
        to_user, to_reply = self._joints_of_turns()
        others = [*self._joints_of_system(), *self._joints_of_result(to_user)]
        joints = "\n".join([to_user, to_reply, template.probe([]), *others])
        self.tokens = {
            each.content
            for each in tokenizer.added_tokens_decoder.values()
            if each.content in joints and (each.special or _is_markup(each.content))
        }
        self._closers = {tokenizer.bos_token, tokenizer.eos_token, *ends.tokens} & self.tokens
        reasoning = {THINK, END_THINK, template.markers.open.strip(), template.markers.close}
        self._openers = self.tokens - self._closers - reasoning
        self._not_markers = sorted(self.tokens | reasoning, key=len, reverse=True)
        self.markers = {each for joint in others for each in self._markers_in(joint)}
        """Those for which the tokenizer has no token."""
        for joint in (to_user, to_reply):
            found = set(self._markers_in(joint))
            is_plain = not any(each in joint for each in self.tokens)
            # Such as a role's bare name.
            self.markers |= found or ({joint.lstrip()} if is_plain and joint.strip() else set())

    def _markers_in(self, joint: str) -> Iterator[str]:
        # No text can spell the token that opens this turn, so the words beside it are harmless.
        if any(each in joint for each in self._openers):
            return
        for each in self._not_markers:
            joint = joint.replace(each, "\n")
        for line in map(str.strip, joint.splitlines()):
            tags = _TAG.findall(line)
            # A sentence may name tags, to ask for them.
            if tags and len(_TAG.sub(" ", line).split()) <= 1:
                yield from tags
            elif heading := _HEADING.match(line):
                yield heading[0]

    def _joints_of_turns(self) -> tuple[str, str]:
        """What leads from a reply to a user's message, and from that to a reply."""
        talk = [USER, REPLY, USER | {"content": RESULT}]
        text = self._text(talk) or self._text([probes.SYSTEM, *talk])
        if all(each in text for each in (QUESTION, ANSWER, RESULT)):
            return _between(text, ANSWER, RESULT), _between(text, QUESTION, ANSWER)
        # A template for one turn. Its last line before the question opens that.
        opening, _, header = self._text([USER]).partition(QUESTION)
        return _last_line(opening), header

    def _joints_of_system(self) -> list[str]:
        """What opens and closes a system message, beyond what any first message gets."""
        text, usual = self._text([probes.SYSTEM, USER]), self._text([USER]).partition(QUESTION)[0]
        if TEXT not in text:
            return []
        opening = text.partition(TEXT)[0].removeprefix(usual)
        # A template's own prose may stand between the opening token and the message.
        if tags := probes.TAG.findall(opening):
            is_token = tags[-1] in self._template.tokenizer.get_added_vocab()
            opening = opening[opening.rindex(tags[-1]) :] if is_token else _last_line(opening)
        return [opening, _between(text, TEXT, QUESTION)]

    def _joints_of_result(self, to_user: str) -> Iterator[str]:
        """What opens and closes a tool's result, beyond what a user's message gets."""
        for reply, said in ((REPLY, ANSWER), (probes.calling(), TEXT)):
            text = self._template.probe([reply, probes.TOOL_RESULT], probes.TOOLS)
            if said not in text or RESULT not in text:
                continue
            opening, closing = _between(text, said, RESULT), after(text, RESULT)
            end_of_reply = after(self._template.probe([reply], probes.TOOLS), said)
            as_users = after(opening, to_user) if to_user.strip() else ""
            yield as_users or opening[shared_length(end_of_reply, opening) :]
            yield closing.removesuffix(self._template.probe([]))

    def _text(self, messages: list[Message]) -> str:
        with suppress(TaskError):
            return self._template.text(messages, None)
        return ""


def _between(text: str, one: str, other: str) -> str:
    joint, found, _ = text.partition(one)[2].partition(other)
    return joint if found else ""


def _last_line(text: str) -> str:
    return text[text.rstrip().rfind("\n") + 1 :]


def _is_markup(token: str) -> bool:
    """Tokenizers also add words, and runs of spaces."""
    return len(token.strip()) > 1 and not token.strip().isalnum()
