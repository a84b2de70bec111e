"""Learns from an example how a model writes tool calls, and finds such calls in its replies.

Calls are written as `opening CALL (separator CALL)* closing`. That markup is the model's own, and
is taken from the example. A CALL is a JSON object, or a name and then its arguments: as JSON, as
in Python, or each between tags.
"""

import ast
import hashlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from rollstream.rollout.chat import probes
from rollstream.rollout.chat.messages import END_THINK, THINK, call_in_message
from rollstream.rollout.chat.probes import TAG
from rollstream.schemas.messages import Message, Tools

MAX_DEPTH = 100
_NAME = r"[\w.-]++"
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_PYTHON_STRING = _JSON_STRING + r"|'(?:[^'\\\n]|\\.)*+'"

# Each may be read to the reply's end, so a reply that loops would take quadratic time.
MOST_MALFORMED = 32
_BETWEEN_UNMARKED = re.compile(r"[;,\s]*")


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass
class _Object:
    """`{"name": "add", "arguments": {"a": 1}}`"""

    name_key: str
    arguments_key: str

    @property
    def start(self) -> str:
        name = rf'"{re.escape(self.name_key)}"\s*:[^,]*,\s*'
        keys = f"{re.escape(self.arguments_key)}|parameters|arguments"
        return rf'\s*\{{\s*(?:"type"[^,]*,\s*)?{name}"(?:{keys})"'

    def read(self, text: str, start: int, tools: Tools, _: str) -> tuple[ToolCall, int]:
        end = _end_of_brackets(text, start, _JSON_STRING)
        call = msgspec.json.decode(text[start:end])
        if not isinstance(call, dict) or not isinstance(call.get(self.name_key), str):
            raise ValueError(
                f'expected an object with "{self.name_key}" and "{self.arguments_key}"'
            )
        keys = self.arguments_key, "arguments", "parameters"
        arguments: Any = next((call[key] for key in keys if key in call), {})
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments)
        return _checked(call[self.name_key], arguments), end


@dataclass
class _Bracketed:
    """`add{"a": 1}`, `add{a:<|"|>x<|"|>}` or `add(a=1)`, with any markup behind the name."""

    behind_name: str
    is_python: bool = False
    quote: str = '"'

    @property
    def start(self) -> str:
        bracket = r"\((?:\w+=|\))" if self.is_python else r"\{"
        return rf"\s*{_NAME}{_pattern(self.behind_name)}\s*{bracket}"

    def read(self, text: str, start: int, tools: Tools, _: str) -> tuple[ToolCall, int]:
        name, start = _read_name(text, start, self.behind_name)
        if self.is_python:
            end = _end_of_brackets(text, start, _PYTHON_STRING)
            [call] = _parse(f"[f{text[start:end]}]", {"content": "python-call-list"}, None)
            return _checked(name, call["arguments"]), end
        if self.quote == '"':
            end = _end_of_brackets(text, start, _JSON_STRING)
            return _checked(name, msgspec.json.decode(text[start:end])), end
        quote = re.escape(self.quote)
        string = rf"{quote}.*?(?:{quote}|\Z)|{_JSON_STRING}"
        end = _end_of_brackets(text, start, string)
        # transformers' parser takes a bare key only if it is one word, and not Gemma 4's `None`.
        bare = rf'{string}|(?<=[{{,])(?P<key>[^{{}}\[\],:"]++):|(?P<null>\bNone\b)'
        written = re.sub(bare, _as_json, text[start:end], flags=re.DOTALL)
        dialect = {"string_delims": [[self.quote, self.quote]]}
        arguments = _parse(written, {"content": "json", "content_args": dialect}, None)
        return _checked(name, arguments), end


def _as_json(bare: re.Match[str]) -> str:
    if bare["key"]:
        return _json(bare["key"].strip()) + ":"
    return "null" if bare["null"] else bare[0]


@dataclass
class _Tagged:
    """`add<key>a</key><value>1</value>`. A value has the type that the tool's schema gives it."""

    behind_name: str
    before_key: str
    before_values: list[str]
    """Before a number and before a string, which some formats tell apart."""
    behind_value: str

    @property
    def start(self) -> str:
        return rf"\s*{_NAME}{_pattern(self.behind_name + self.before_key)}"

    def read(self, text: str, start: int, tools: Tools, ending: str) -> tuple[ToolCall, int]:
        name, start = _read_name(text, start, self.behind_name)
        argument, end = re.compile(self._argument(ending), re.DOTALL), start
        while found := argument.match(text, end):
            end = found.end()
        if re.compile(_pattern(self.before_key)).match(text, end):
            raise ValueError(f"{self.behind_value.strip()} is missing")
        spec = {
            "content": "xml-inline",
            "content_args": {"tag_pattern": self._argument(r"\Z")},
            "transform": {"function": {"name": name, "arguments": "{content}"}},
        }
        call = _parse(text[start:end], spec, tools)
        arguments = call["function"]["arguments"] if call else {}
        return _checked(name, arguments | _python_literals(name, arguments, tools)), end

    def _argument(self, ending: str) -> str:
        """A value ends only where the next argument or the `ending` follows."""
        key, before = _pattern(self.before_key), "|".join(map(_pattern, self.before_values))
        # One newline on each side may be markup. More belongs to the value, as in indented code.
        newline = r"\n?" if self.behind_value.startswith("\n") else ""
        value = rf"{newline}(?P<value>.*?){newline}{re.escape(self.behind_value.strip())}"
        return rf'{key}(?P<key>[^<>"\n]+)(?:{before}){value}(?={key}|{ending})'


_Syntax = _Object | _Bracketed | _Tagged


class CallFormat:
    """One way of writing tool calls, learnt from an example."""

    def __init__(self, one: str, two: str = "") -> None:
        """`one` and `two` are replies with one and two of the probe's calls. Raises ValueError."""
        self._syntax, start, end = _find_call(one)
        opening, self._closing = one[:start].strip(), one[end:]
        self._separator = self._closing_of_two = ""
        if two.count(probes.TEXT) == 2:
            rest = two[_find_call(two)[2] :]
            _, start, end = _find_call(rest)
            self._closing_of_two = _pattern(rest[end:])
            # Calls that each have the whole markup stand alone, so one's fault spoils no other.
            if _pattern(rest[:start]) != _pattern(self._closing + opening):
                self._separator = _pattern(rest[:start]) + f"(?={self._syntax.start})"
        self._opening = re.compile(_pattern(opening))
        first_tag = re.search(rf"{TAG.pattern}|<[^<>]+>", opening)
        self.trigger = opening[: first_tag.end()] if first_tag else opening.strip("[ \n")
        """The text that shows an attempt at a call. With none, calls begin the reply."""
        self._unmarked = re.compile(self._opening.pattern + self._syntax.start)
        self.example = one.strip()

    def begins_unmarked(self, text: str, start: int) -> bool:
        return not self.trigger and bool(self._unmarked.match(text, start))

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
        """The calls at `start`, and where they end. ValueError says what is wrong with them."""
        closing = "|".join(filter(None, (self._closing_of_two, _pattern(self._closing))))
        separator = self._separator or "(?!)"
        lead, calls = self._opening.match(text, start), []
        if not lead:
            raise ValueError(f"expected the form {self.example}")
        while lead:
            try:
                call, end = self._syntax.read(text, lead.end(), tools, f"{separator}|{closing}")
            except (msgspec.DecodeError, RecursionError) as error:
                raise ValueError(str(error)) from None
            calls.append(call)
            lead = re.compile(separator).match(text, end)
        closed = re.compile(closing).match(text, end)
        if not closed:
            raise ValueError(f"{self._closing.strip()} is missing")
        return calls, closed.end()


def _find_call(text: str) -> tuple[_Syntax, int, int]:
    """The syntax of the first probe call in `text`, its start and its end."""
    for brace in re.finditer(r"\{", text[: text.index(probes.TEXT)]):
        with suppress(ValueError, KeyError):
            call, end = json.JSONDecoder().raw_decode(text, brace.start())
            keys = {str(value): key for key, value in call.items()}
            arguments = keys.get(str(probes.ARGUMENTS)) or keys[_json(probes.ARGUMENTS)]
            return _Object(keys[probes.NAME], arguments), brace.start(), end
    start = text.rindex(probes.NAME, 0, text.index(probes.FIRST_KEY))
    words = probes.NAME, probes.FIRST_KEY, str(probes.NUMBER), probes.LAST_KEY, probes.TEXT
    parts = re.compile("(.*?)".join(words), re.DOTALL).match(text, start)
    if not parts:
        raise ValueError("its name and arguments are not in order")
    before_key, before_number, between, before_text = parts.groups()
    if between.strip("\"' \n") != ",":
        key_tag = before_key[before_key.rindex("<") :]
        behind_value = between.removesuffix(key_tag).rstrip()
        behind_name = before_key.removesuffix(key_tag)
        end = text.index(behind_value, parts.end()) + len(behind_value)
        return _Tagged(behind_name, key_tag, [before_number, before_text], behind_value), start, end
    is_python = before_number.strip() == "="
    opening, closing = "()" if is_python else "{}"
    quote = before_text.partition(":")[2].strip() or '"'
    syntax = _Bracketed(before_key[: before_key.rindex(opening)], is_python, quote)
    return syntax, start, text.index(closing, parts.end()) + 1


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _pattern(markup: str) -> str:
    """Matches the markup with any spacing, and any name or id where it has the probe's."""
    free = probes.NAME, *probes.IDS
    pieces = re.findall(rf"{TAG.pattern}|\w+|\S", markup)
    return "".join(r"\s*+" + (_NAME if piece in free else re.escape(piece)) for piece in pieces)


def _read_name(text: str, start: int, markup: str) -> tuple[str, int]:
    name = re.compile(rf"\s*({_NAME}){_pattern(markup)}\s*").match(text, start)
    if not name:
        raise ValueError(f"expected a tool's name{markup.strip() and ' and '}{markup.strip()}")
    return name[1], name.end()


def _end_of_brackets(text: str, start: int, string: str) -> int:
    """Where the bracket at `start` closes. Whatever lies inside a `string` is text."""
    if not re.compile(r"\s*[{(]").match(text, start):
        raise ValueError("expected an opening bracket")
    depth = 0
    for token in re.compile(rf"{string}|([{{(\[])|([}})\]])", re.DOTALL).finditer(text, start):
        depth += bool(token[1]) - bool(token[2])
        if depth > MAX_DEPTH:
            raise ValueError(f"the arguments are nested over {MAX_DEPTH} deep")
        if not depth:
            return token.end()
    raise ValueError("a bracket or a string is not closed")


def _parse(text: str, spec: dict[str, Any], tools: Tools) -> Any:
    """Parses the text with transformers, by a response template that has it as its one field."""
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "\0", "fields": {"value": spec}}
    return parse_response(text, template, prefix="", tools=list(tools or ())).get("value", {})


def _python_literals(name: str, arguments: dict[str, Any], tools: Tools) -> dict[str, Any]:
    """The lists and objects that are not JSON. Qwen3-Coder writes them as Python prints them."""
    literals = {}
    for function, (key, value) in itertools.product(tools or (), arguments.items()):
        with suppress(KeyError, TypeError, ValueError, SyntaxError, MemoryError, RecursionError):
            function = function.get("function", function)
            kind = function["parameters"]["properties"][key]["type"]
            if function["name"] == name and kind in ("array", "object") and isinstance(value, str):
                literals[key] = json.loads(json.dumps(ast.literal_eval(value)))
    return literals


def _checked(name: str, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be an object")
    # This refuses a lone surrogate, which neither the queue nor a tokenizer takes.
    msgspec.json.encode(arguments)
    return ToolCall(name, arguments)


def hermes(name: str, arguments: str) -> str:
    return f'<tool_call>{{"name": {_json(name)}, "arguments": {arguments}}}</tool_call>'


HERMES = CallFormat(hermes(probes.NAME, _json(probes.ARGUMENTS)))
QWEN_XML = CallFormat(
    f"<tool_call><function={probes.NAME}>"
    + "".join(f"<parameter={k}>\n{v}\n</parameter>" for k, v in probes.ARGUMENTS.items())
    + "</function></tool_call>"
)
LLAMA_JSON = CallFormat(_json({"name": probes.NAME, "parameters": probes.ARGUMENTS}))


@dataclass
class MalformedCall:
    reason: str


Calls = list[ToolCall | MalformedCall]


def parse_reply(
    formats: Sequence[CallFormat], text: str, tools: Tools, salt: bytes = b""
) -> tuple[Message, Calls]:
    """The assistant's message and the calls it tried, in order. A malformed one stays content.

    The same `salt` gives the calls the same ids, which some templates write into later contexts.
    """
    found, content = _scan(formats, text, tools) if tools else ([], text)
    for number, call in enumerate(found):
        if isinstance(call, ToolCall):
            name = (salt or os.urandom(16)) + b"%d" % number
            # Mistral's templates insist on nine characters.
            call.id = hashlib.sha256(name).hexdigest()[:9]
    calls = [
        call_in_message(call.id, call.name, call.arguments)
        for call in found
        if isinstance(call, ToolCall)
    ]
    if not calls:
        return {"role": "assistant", "content": text}, found
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}, found


def call_start(formats: Sequence[CallFormat]) -> str:
    """A pattern for the markup that begins a call."""
    return "|".join(re.escape(each.trigger) for each in formats if each.trigger)


def _scan(formats: Sequence[CallFormat], text: str, tools: Tools) -> tuple[Calls, str]:
    """Returns the calls outside the reasoning, and the rest of the text.

    It reads from left to right, so a tag inside an argument is passed over with its call.
    """
    markup = re.compile(rf"{THINK}.*?(?:{END_THINK}|\Z)|{END_THINK}|{call_start(formats)}", re.S)
    found: Calls = []
    content, copied, position, malformed, is_at_start = "", 0, 0, 0, True
    while malformed < MOST_MALFORMED:
        start = position
        fitting = [each for each in formats if is_at_start and each.begins_unmarked(text, start)]
        if not fitting:
            tag = markup.search(text, position)
            if not tag:
                break
            start, position = tag.span()
            fitting = [each for each in formats if each.trigger == tag[0]]
            if tag[0] == END_THINK:
                # The prompt had opened the reasoning, so all up to here was part of it.
                found, content, copied = [], "", 0
            is_at_start = not fitting
            if not fitting:
                continue
        try:
            calls, position = _read(fitting, text, start, tools)
        except ValueError as error:
            found.append(MalformedCall(str(error).partition("\n")[0]))
            malformed, is_at_start = malformed + 1, False
            continue
        if is_at_start and (between := _BETWEEN_UNMARKED.match(text, position)):
            position = between.end()
        found += calls
        content, copied = content + text[copied:start], position
    return found, content + text[copied:]


def _read(
    formats: list[CallFormat], text: str, start: int, tools: Tools
) -> tuple[list[ToolCall], int]:
    """Reads calls with the first format that can. If none can, raises the first one's error."""
    errors = []
    for each in formats:
        try:
            return each.read(text, start, tools)
        except ValueError as error:
            errors.append(error)
    raise errors[0]
