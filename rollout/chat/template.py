"""Writes messages as text through a model's chat template.

Templates differ in the form of message that they want, and in how they end a turn. Both are found
out by rendering the made-up messages of `probes.py`.
"""

import copy
import itertools
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Self

from rollstream.common.prefixes import common_length
from rollstream.rollout.chat import probes
from rollstream.rollout.chat.escaping import Escaper
from rollstream.rollout.chat.messages import (
    END_THINK,
    FIELDS,
    HARMONY,
    ReasoningMarkers,
    markers_in_vocabulary,
    split_reasoning,
    with_arguments_as_text,
)
from rollstream.rollout.chat.probes import TAG, USER, after
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Message, Tools, text_part

USED_AS_THEY_ARE = (
    "Some prompts already have the chat template's markup, and are used as they are. Set "
    "model.rendered_prompts to true to say so, or to false to make each a user's message."
)
WRAPPED_AGAIN = (
    "Some prompts already have the chat template's markup, and get it a second time. To use them "
    "as they are, give each as a text with no system prompt, and set model.rendered_prompts = true."
)


class Template:
    """Applies a chat template, after putting each message into the form that it wants."""

    def __init__(self, tokenizer: Any, kwargs: dict[str, Any]) -> None:
        self.tokenizer, self.kwargs = tokenizer, kwargs
        self.escaper = Escaper()
        """`Chat` sets it, once the probes have shown which tokens mark turns."""
        self.markers = ReasoningMarkers()
        self._reasoning_field = ""
        self._arguments_as_text = self._calls_need_null_content = False
        self._calls_allow_one_text = self._results_need_a_call = False
        self._needs_parts = False
        self._find_form_of_content()
        self.writes_calls = self._find_form_of_calls()
        self.shows_tools = "tools" in str(tokenizer.chat_template)
        with suppress(TaskError):
            self.shows_tools = probes.NAME in self.text([USER], probes.TOOLS)
        self._find_form_of_reasoning()
        uncalled = self.probe([probes.REPLY, probes.TOOL_RESULT], probes.TOOLS)
        self._results_need_a_call = self.writes_calls and probes.RESULT not in uncalled
        wordy = probes.calling() | {"content": probes.ANSWER, FIELDS[0]: probes.REASONING}
        self._calls_allow_one_text = probes.TEXT not in self.probe([wordy], probes.TOOLS)

    def text(
        self, messages: list[Message], tools: Tools, *, generating: bool = True, unused: int = 0
    ) -> str:
        """The conversation, with any markup of a turn that a message or a tool spells escaped.

        The first `unused` messages, whose text the caller cuts off, are spared that work.
        """
        if not self.tokenizer.chat_template:
            raise TaskError(
                "The prompt is a conversation, and the tokenizer has no chat template. "
                "Set model.chat_template."
            )
        try:
            messages = self._adapted(
                [*messages[:unused], *map(self.escaper.message, messages[unused:])]
            )
            text = self._apply(messages, self.escaper.value(tools or None), generating)
        # A template is a program, which can raise anything.
        except Exception as error:
            raise TaskError(f"The chat template refused the prompt: {error}") from None
        return self.escaper.with_markers_broken(text)

    def probe(self, following: list[Message], tools: Tools = None) -> str:
        """Renders the probe's question and `following`, and returns the text after the question.

        Returns "" if the template refuses.
        """
        generating = not following or following[-1]["role"] != "assistant"
        try:
            text = self.text([USER, *following], tools, generating=generating)
        except TaskError:
            return ""
        return text.partition(probes.QUESTION)[2]

    def reply_text(self, reply: Message, tools: Tools = None) -> str:
        """The reply as the model would write it: from its reasoning to the conversation's end."""
        header = self.markers.without_prefill(self.text([USER], tools))
        text = self.text([USER, reply], tools, generating=False)
        header, text = (each.partition(probes.QUESTION)[2] for each in (header, text))
        return text[shared_length(header, text) :]

    def _apply(self, messages: list[Message], tools: Tools, generating: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        tokenizer = self.tokenizer
        options: dict[str, Any] = {"tools": tools, "add_generation_prompt": generating}
        if not self._calls_need_null_content:
            return str(
                tokenizer.apply_chat_template(messages, tokenize=False, **options, **self.kwargs)
            )
        # apply_chat_template drops a null content, and DeepSeek's templates then drop the calls.
        options |= tokenizer.special_tokens_map | self.kwargs
        template = tokenizer.get_chat_template(None, tools)
        return str(render_jinja_template([messages], chat_template=template, **options)[0][0])

    def _adapted(self, messages: list[Message]) -> list[Message]:
        adapted, has_called = [], False
        for message in messages:
            if message["role"] == "assistant":
                has_called = bool(message.get("tool_calls"))
                message = self._with_own_calls(self._with_own_reasoning(message))
            elif message["role"] == "tool" and self._results_need_a_call and not has_called:
                # The answer to a call that was too malformed to be written.
                message = {"role": "user", "content": message["content"]}
            if self._needs_parts and isinstance(message["content"], str):
                message = message | {"content": [text_part(message["content"])]}
            adapted.append(message)
        return adapted

    def _with_own_reasoning(self, reply: Message) -> Message:
        field, markers = self._reasoning_field, self.markers
        reads_think_tags = markers.close == END_THINK
        if reads_think_tags and not (field and reply.keys() & set(FIELDS) - {field}):
            return reply
        reasoning, plain = split_reasoning(reply)
        if not reasoning.strip():
            return plain
        if field:
            return plain | {field: reasoning.strip()}
        return plain | {"content": markers.open + reasoning + markers.close + plain["content"]}

    def _with_own_calls(self, reply: Message) -> Message:
        if not reply.get("tool_calls"):
            return reply
        if self._arguments_as_text:
            reply = reply | {"tool_calls": list(map(with_arguments_as_text, reply["tool_calls"]))}
        field = self._reasoning_field
        if self._calls_need_null_content:
            return reply | {"content": None}
        if self._calls_allow_one_text and reply["content"] and reply.get(field):
            return reply | {"content": "", field: f"{reply[field]}\n{reply['content']}"}
        return reply

    def _find_form_of_content(self) -> None:
        """Some templates for images write nothing for content that is not a list of parts."""
        for needs_parts in (False, True):
            self._needs_parts = needs_parts
            with suppress(TaskError):
                if probes.QUESTION in self.text([USER], None):
                    return
        self._needs_parts = False

    def _find_form_of_calls(self) -> bool:
        for form in itertools.product((False, True), repeat=2):
            self._calls_need_null_content, self._arguments_as_text = form
            text = self.probe([probes.calling()], probes.TOOLS)
            if probes.TEXT in text and repr(probes.ARGUMENTS) not in text:
                return True
        self._calls_need_null_content = self._arguments_as_text = False
        return False

    def _find_form_of_reasoning(self) -> None:
        tokens = set(self.tokenizer.get_added_vocab())
        tokens.update(TAG.findall(str(self.tokenizer.chat_template)))
        markers = None
        # Some templates write reasoning only before a call.
        replies = (probes.REPLY, probes.ANSWER), (probes.calling(), probes.TEXT)
        for (reply, said), field in itertools.product(replies, FIELDS):
            text = self.probe([reply | {field: probes.REASONING}], probes.TOOLS)
            if probes.REASONING in text:
                markers = _markers_around(text.partition(said)[0], self.probe([probes.REPLY]))
                self._reasoning_field = field
                break
        is_harmony = {"<|channel|>", "<|message|>"} <= tokens
        self.markers = HARMONY if is_harmony else markers or markers_in_vocabulary(tokens)


def _markers_around(text: str, without_reasoning: str) -> ReasoningMarkers | None:
    before, _, behind = text.partition(probes.REASONING)
    tags, closing = list(TAG.finditer(before)), TAG.search(behind)
    if not (tags and closing):
        return None
    opening, close = tags[-1], closing[0]
    # A tag that begins every reply does not mark reasoning, unless it opens an empty block.
    if opening[0] in without_reasoning and close not in without_reasoning:
        return None
    if close == END_THINK:
        return ReasoningMarkers()
    return ReasoningMarkers(before[opening.start() :], close)


def shared_length(one: str, other: str) -> int:
    """The length of the texts' longest common prefix that does not end inside a tag."""
    length = common_length(one, other)
    for tag in TAG.finditer(other, max(0, length - 100), length + 100):
        if tag.start() < length < tag.end():
            return tag.start()
    return length


class TurnEnds:
    """The tokens with which a template ends the assistant's turns. The EOS ids may lack them."""

    def __init__(self, template: Template, special: Collection[str]) -> None:
        last = after(template.probe([probes.REPLY]), probes.ANSWER)
        follow_up = probes.USER | {"content": probes.RESULT}
        earlier = after(template.probe([probes.REPLY, follow_up]), probes.ANSWER)
        earlier = earlier.partition(probes.RESULT)[0]
        one, two = (template.probe([probes.calling(count)], probes.TOOLS) for count in (1, 2))
        answered = template.probe([probes.calling(), probes.TOOL_RESULT], probes.TOOLS)
        used = [token for token in special if token in last + earlier + one + two + answered]
        self._token = re.compile("|".join(map(re.escape, sorted(used, key=len)[::-1])) or "(?!)")

        eos, inner = template.tokenizer.eos_token, template.markers.close
        closers = [token for token in self._token.findall(last) if token not in inner]
        closer = eos if eos in closers and eos in earlier else next(iter(closers), "")
        before_next = closer if closer and closer in earlier else self._leading(earlier)
        self.of_reply: str = closer or before_next
        """Where nothing closes a reply, as with GLM, the model writes the next role's marker."""
        self._closers = {closer, before_next} if closer else set()
        self._trailer = last.partition(closer)[2] if closer else ""

        between_calls = after(two.rpartition(probes.TEXT)[0], probes.TEXT)
        tails = [after(text, probes.TEXT) for text in (two, one)]
        own_end = "".join(self._token.findall(tails[1])[-1:])
        if not closer:
            self.of_calls = self._leading(after(answered, probes.TEXT).removeprefix(tails[1]))
        elif closer not in tails[1] and own_end not in between_calls:
            self.of_calls = own_end
            if self._leading(after(answered.partition(probes.RESULT)[0], own_end)):
                self._closers.add(own_end)
        else:
            self.of_calls = closer
        self.of_calls = self.of_calls or self.of_reply
        self.call_tails = [self.without_end(tail) for tail in tails if tail]
        """What lies between the last argument and the end of the turn: of two calls, and of one."""
        # gpt-oss's earlier turns end with the token that also ends its reasoning.
        ends = {self.of_reply, self.of_calls, before_next}
        self.tokens = {token for token in ends if token and token not in inner}

    def without_end(self, reply: str) -> str:
        """Removes the end-of-turn token from the text of a conversation's last reply."""
        for end in filter(None, (self.of_calls, self.of_reply)):
            for ending in (end + self._trailer, end):
                if reply.endswith(ending):
                    return reply.removesuffix(ending)
        return reply

    def closing(self, following: str, sampled: str) -> str:
        """The token at the start of `following` that a reply which ended in `sampled` replaces."""
        for token in self._token.finditer(following, 0, 200):
            if self._token.sub("", probes.TAG.sub("", following[: token.start()])).strip():
                break
            if token[0] == sampled or token[0] in self._closers:
                return token[0]
        return ""

    def _leading(self, text: str) -> str:
        token = self._token.match(text.lstrip())
        return token[0] if token else ""


class RenderedPrompts:
    """Recognises prompts that have been through the chat template, and must not be again."""

    def __init__(self, template: Template, setting: bool | None) -> None:
        self._setting, self._bos = setting, ""
        try:
            before, _, behind = template.text([probes.USER], None).partition(probes.QUESTION)
        except TaskError:
            before = behind = ""
        self._only: str | None = None
        """If set, the one prompt that may be rendered. Any text after it is a message's."""
        tags, closer = TAG.findall(before), TAG.findall(behind)[:1]
        openers = (*tags[:1], *(tag for tag in tags if tag not in closer))
        self._starts = (*openers, *re.findall(rf"\A\S+?(?={TAG.pattern})", before))
        """How a rendered prompt may begin, with or without BOS and a system message."""
        header = template.markers.without_prefill(behind)
        pieces = re.findall(rf"{TAG.pattern}|[^\s<]+", header) if TAG.search(header) else ["(?!)"]
        self._header = re.compile(r"\s*".join(map(re.escape, pieces)))
        """What ends the user's turn and begins the assistant's."""
        tokenizer = template.tokenizer
        # Being the first to encode, this also clears any truncation, before threads share it.
        if tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
            self._bos = tokenizer.bos_token

    def only(self, prompt: str) -> Self:
        """A copy in which only `prompt` may count as rendered, unless the config decides."""
        narrowed = copy.copy(self)
        narrowed._only = None if self._setting else prompt
        return narrowed

    def begins(self, messages: list[Message]) -> bool:
        """Whether the first message is a rendered prompt. A text prompt arrives as the user's."""
        text = messages[0]["content"]
        if messages[0]["role"] != "user" or not isinstance(text, str) or self._setting is False:
            return False
        own = text if self._only is None else self._only
        is_marked = own.lstrip().startswith(self._starts) and self._header.search(own)
        return bool(self._setting or (is_marked and text.startswith(own)))

    def notice(self, messages: list[Message]) -> str:
        """A warning about what happens to this prompt, unless the user has chosen that."""
        if self.begins(messages):
            return "" if self._setting else USED_AS_THEY_ARE
        first = next((each["content"] for each in messages if each["role"] == "user"), "")
        is_marked = isinstance(first, str) and self._header.search(first)
        return WRAPPED_AGAIN if is_marked and self._setting is not False else ""

    def text(
        self, template: Template, messages: list[Message], tools: Tools, generating: bool
    ) -> str:
        """The prompt as it is, and then what the template writes for any later messages."""
        given = messages[0]["content"]
        own = self._only or given
        added = template.escaper.with_markers_broken(template.escaper.value(given[len(own) :]))
        prompt = self._bos + own.removeprefix(self._bos) + added
        if len(messages) == 1:
            return prompt
        header, whole = (
            template.text(each, tools, generating=is_prompt).partition(probes.QUESTION)[2]
            for each, is_prompt in (
                ([probes.USER], True),
                ([probes.USER, *messages[1:]], generating),
            )
        )
        markers = template.markers
        later = whole[shared_length(markers.without_prefill(header), whole) :]
        # The reply's own reasoning takes the place of an empty or an open block.
        has_reasoning = later.lstrip().startswith((markers.open.strip(), markers.close))
        return (markers.without_prefill(prompt) if has_reasoning else prompt) + later
