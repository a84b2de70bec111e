"""Makes text safe to save, log or show: without secrets, control characters or broken Unicode.

Free-form settings are never saved, whatever their names (`free_form.py`). Names find the secrets in
other settings and in messages. There are two tests, since `judge_key` may hold a password or a
column's name. `may_be_secret` is the wide one, for what is hidden. `is_secret` is the narrow one,
for values that may change without changing what a run computes.
"""

import enum
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TextIO

import msgspec

from rollstream.common.free_form import NOT_SAVED, withheld

SecretTest = Callable[[str, Any], bool]
"""Takes a setting's name and its value."""

HIDDEN = "***"

# These are matched against a name's words, in lower case and joined by "_".
_SURE_NAME = re.compile(
    r"pass_?(w(or)?d|phrase|code)|credential|authori[sz]ation|cookie|(^|_)(auth|bearer|jwt)$"
    r"|(api|access|auth|bearer|client|private|refresh|secret|session|subscription)"
    r"_?(key|token|secret)s?(_|$)"
    r"|(hf|hub|openai|anthropic|azure|wandb|github)_?(key|token)$"
)
_POSSIBLE_NAME = re.compile(r"secret|(key|token|creds?|pass|pwd|(^|_)(pw|psk|pat|sig(nature)?))$")
_RELATED_NAME = re.compile(r"(^|_)(keys?|tokens?|auth|login|access_code)(_|$)")
_HARMLESS_NAME = re.compile(
    r"_(env|var|variable|file|path|dir|column|field|length|type)$"
    r"|(^|_)(answer|solution|truth|gold|label|target|prompt|question|input|output|column|sort)_key$"
    r"|(^|_)(answer|bos|eos|pad|unk|start|end|stop|think|special|max|min|per)_token$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PLAIN_NAME = re.compile(r"[a-z]+\d{0,2}([_.-][a-z]+\d{0,2})*")

_URL = re.compile(r"://\S*")
# A login before a proxy's host and port, and one for curl.
_LOGIN = re.compile(r"(?<![^\s=])[\w.-]{1,64}:[^\s@/]{1,256}@(?=[\w.-]{1,256}:\d{1,5}\b)")
_CURL_LOGIN = re.compile(r"(?:(?<= -u )|(?<= --user ))[^\s:]{1,64}:[^\s\d]\S*")
# Azure's functions and OpenWeather take their keys under these names.
_KEY_PARAMETERS = ("code", "appid")
_PARAMETER = re.compile(r"(?<=[?&;#])([\w.%-]{1,64})=([^&\s'\"]*)")
_NAMED = re.compile(r"""(?<![\w-])([\w-]{1,64})\\?["']?( ?= ?|: ?)""")
_VALUE = re.compile(
    r"""(?P<quote>\\?["'])(?P<quoted>[^"'\\\n]{1,4096})"""
    r"""|(?P<scheme>(?i:bearer|basic|token) )?(?P<bare>[^\s"'`,;&(){}\[\]]{1,4096})"""
)
_WHOLE_HEADER = re.compile(r"([\w-]{1,64})(: ?|=)([^\n]+)")
_AFTER_FLAG = re.compile(r"(?<![\w-])(--[\w-]{1,64} )([^\s-]\S*)")
_UNMISTAKABLE = re.compile(
    r"(?<=\b[Bb]earer )(?![a-z]{1,12}\b(?![-_]))[\w.~+/=-]+"
    r"|\b(sk-[\w-]{20,}|hf_[A-Za-z]{30,}|gh[pousr]_\w{30,}|AKIA[A-Z0-9]{16})"
    r"|\b(AIza[\w-]{30,}|gsk_\w{30,}|github_pat_\w{30,}|xox[abpr]-[\w-]{20,})"
    r"|(?<![\w-])eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=discord\.com/api/webhooks/))[\w/-]+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)

# How model families spell control tokens: <|im_end|>, <turn|>, <end_of_turn>, </s>, [INST], [e~[.
CONTROL_TOKEN_START = re.compile(
    r"<(?=[|\uff5c]\S|\w{1,40}\|>|/?(?:s|[be]os|[se]op)>"
    r"|/?(?:start_|begin_|end_|tool_|seed:|extra_id_|SPECIAL_)\w{1,40}>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]{1,20}|ARGS|THINK|gMASK)\]|e~\[)"
    r"|\](?=~!?b[\[\]])"
)

_PIECE = re.compile(r"""[^\s=:@,;&?/'"]+""")
_COMMONPLACE = re.compile(r"(?i)-?\d{1,2}(\.\d{1,2})?|\W{0,3}|true|false|yes|no|on|off|none|auto")
# Shells, schedulers, images and libraries set these to words such as "root", "copy" and "train".
_SYSTEM_VARIABLE = re.compile(
    r"USER(NAME)?|LOGNAME|HOSTNAME|LANG(UAGE)?|TZ|(COLOR)?TERM|EDITOR|VISUAL|PAGER|COLUMNS|LINES"
    r"|(LC|XDG|TERM|CONDA|SLURM|NCCL|NVIDIA|TORCHELASTIC|GITHUB|RUNNER|UV)_\w+|ROLE_NAME"
    r"|NVARCH|ROLLSTREAM_CONFIG"
)


class _Reach(enum.IntEnum):
    """Where a value that the process was given is hidden. Each includes those before it."""

    AFTER_ITS_NAME = enum.auto()
    """For one that most texts have, such as 1 or true."""
    OUTPUT = enum.auto()
    """In all that the user's code and servers print or raise."""
    OUR_MESSAGES = enum.auto()
    """For a sure secret. Our messages need the others, which may be `train` or 4096."""


_given: dict[tuple[str, str], _Reach] = {}
"""The values of the config and the environment, each with its name. The longest come first."""


def printable(text: str, keep: str = "") -> str:
    """Escapes every character that a terminal could act on, except those in `keep`."""
    # A source's name passes through here on its way into task ids, so the escapes must not change.
    return "".join(c if c.isprintable() or c in keep else json.dumps(c)[1:-1] for c in text)


def is_unicode(text: str) -> bool:
    """False if the text has a lone surrogate, which UTF-8 cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def as_unicode(text: str) -> str:
    """The text with each lone surrogate, which no encoder takes, written as its escape."""
    return text.encode(errors="backslashreplace").decode()


def for_terminal(text: str) -> str:
    return printable(redacted(text), keep="\n\t")


def is_secret(name: str, value: Any) -> bool:
    """Whether the name leaves no doubt, or is suspect and has a value that looks like a key."""
    words = _words(name)
    if isinstance(value, bool | float) or _HARMLESS_NAME.search(words):
        return False
    is_suspect = _POSSIBLE_NAME.search(words) or _RELATED_NAME.search(words)
    return bool(_SURE_NAME.search(words) or (is_suspect and _looks_like_a_key(value)))


def may_be_secret(name: str, value: Any) -> bool:
    words = _words(name)
    if isinstance(value, bool | float) or value == NOT_SAVED or _HARMLESS_NAME.search(words):
        return False
    return bool(_POSSIBLE_NAME.search(words)) or is_secret(name, value)


def without_secrets(value: Any, hides: SecretTest = may_be_secret) -> Any:
    """Settings at any depth, without their secrets and without those that are None."""
    if isinstance(value, dict):
        # As Kubernetes writes a variable, and some clients a header.
        label = value.get("name")
        if isinstance(label, str) and "value" in value and hides(label, value["value"]):
            value = value | {"value": None}
        return {
            name: without_secrets(each, hides)
            for name, each in value.items()
            if each is not None and not hides(name, each)
        }
    if isinstance(value, list | tuple):
        return [without_secrets(each, hides) for each in _without_named_items(list(value), hides)]
    if not isinstance(value, str):
        return value
    header = _WHOLE_HEADER.fullmatch(value)
    if header and hides(header[1], header[3]):
        return header[1] + header[2] + HIDDEN
    return _masked(value, hides)


def remember_secrets(config: msgspec.Struct) -> None:
    """From now on, the values of this config and of the environment are recognised in any text.

    A service that refuses a key may well quote it, with no name beside it.
    """
    global _given
    found = dict(_given)

    def add(name: str, value: str, reach: _Reach) -> None:
        # An exception or a JSON document escapes it.
        for spelling in filter(None, (value, repr(value)[1:-1], json.dumps(value)[1:-1])):
            found[spelling, name] = max(reach, found.get((spelling, name), reach))

    def note_sure_secret(name: str, value: Any) -> bool:
        if not is_secret(name, value):
            return False
        for text in _items(value):
            word = text.rpartition(" ")[2] if isinstance(text, str) else ""
            # Messages need a path, and a stand-in that is a word, such as "unused".
            if len(word) >= (16 if word.isalpha() else 6) and not _is_path(word):
                add(name, word, _Reach.OUR_MESSAGES)
        return True

    def note(name: str, value: str) -> None:
        add(name, value, _Reach.AFTER_ITS_NAME if _COMMONPLACE.fullmatch(value) else _Reach.OUTPUT)

    def note_setting(name: str, value: Any) -> None:
        for label, part in [(name, str(value)), *_parts(name, value)]:
            note(label, part)

    def note_argument(name: str, value: Any) -> None:
        if str(value).isalnum():
            add(name, str(value), _Reach.OUTPUT)

    tables = msgspec.to_builtins(config)
    without_secrets([tables, dict(os.environ)], note_sure_secret)
    withheld(tables, note_setting)
    # What the user's own code is given is hidden everywhere, even if it is commonplace.
    withheld({name: each for name, each in tables.items() if name != "inference"}, note_argument)
    for name, value in os.environ.items():
        if not (_is_path(value) or _is_systems_word(name, value)):
            note(name, value)
    # Other threads may be reading the old one.
    _given = dict(sorted(found.items(), key=lambda each: (-len(each[0][0]), -each[1])))


def _parts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Whatever in a value may be a secret, as in JSON, a command line or a URL, with its name."""
    if isinstance(value, dict | list):
        named = value.items() if isinstance(value, dict) else [(name, each) for each in value]
        for key, each in named:
            if not isinstance(each, dict | list):
                yield key, str(each)
            yield from _parts(key, each)
        return
    text = str(value)
    if (start := text.find("{")) >= 0:
        with suppress(ValueError, RecursionError):
            yield from _parts(name, json.loads(text[start:]))
            text = text[:start]
    for before, piece in itertools.pairwise(["", *_PIECE.findall(text)]):
        if re.match(r"-\w..", piece):
            yield name, piece[2:]
        elif re.match(r"--?\w", piece):
            continue
        elif re.match(r"--?\w", before) or f"={piece}" in text:
            yield before or name, piece
        elif len(piece) > 3 and not re.fullmatch(r"[A-Za-z]?[a-z]{0,15}[.!]?", piece):
            yield name, piece


def _is_systems_word(name: str, value: str) -> bool:
    is_word = re.fullmatch(r"[A-Za-z]{1,15}|\d{1,3}|x86_64|[\w./-]+\.toml", value)
    return bool(is_word and _SYSTEM_VARIABLE.fullmatch(name)) and not may_be_secret(name, value)


def _is_path(text: str) -> bool:
    """A key in base64 may begin with a slash too, but not with a folder of this machine."""
    return text.startswith("/") and os.path.exists("/" + re.split("[/:]", text)[1])


def redacted(text: str) -> str:
    """Any text, such as an exception's, without the secrets that can be recognised in it."""
    return _masked(without_given_values(text, _Reach.OUR_MESSAGES), may_be_secret)


def redacted_output(text: str) -> str:
    """What a user's code or a server prints or raises, also without any value that it was given."""
    return _masked(without_given_values(text), may_be_secret)


def without_given_values(text: str, least: _Reach = _Reach.AFTER_ITS_NAME) -> str:
    """Puts `<name>` for each value of the config or the environment, and hides nothing else.

    The name keeps the text readable where the value was harmless, as in `KeyError: '<column>'`.
    """
    given = _given
    present = [
        (value, name, reach)
        for (value, name), reach in given.items()
        if reach >= least and value in text
    ]
    if not present:
        return text
    # A name that stands for a value already is matched first, and stays as it is.
    marks = {re.escape(f"<{name}>") for _, name in given if f"<{name}>" in text}
    pattern = "|".join([*sorted(marks), *(_pattern(*each) for each in present)])

    def marked(found: re.Match[str]) -> str:
        if not found.lastindex:
            return found[0]
        before = text[found.start() : found.start(found.lastindex)]
        return f"{before}<{present[found.lastindex - 1][1]}>"

    return re.sub(pattern, marked, text)


def _pattern(value: str, name: str, reach: _Reach) -> str:
    """A regular expression whose one group is the value."""
    group = f"({re.escape(value)})"
    if reach == _Reach.AFTER_ITS_NAME:
        spelled = "[-_ .]?".join(map(re.escape, re.split(r"[-_.]", name.lstrip("-"))))
        return rf"(?<![^\W_])(?i:{spelled}(?: is)?)[ =:,'\"\\[]{{1,8}}{group}(?![^\W_]|\.\d)"
    if len(value) >= 8 or reach == _Reach.OUR_MESSAGES:
        return group
    # A short one counts only as a word of its own, or straight after a flag or an escape.
    return rf"(?:(?<![^\W_])|(?<=(?<!\w)-\w)|(?<=\\[nrt])|(?<=\dm)){group}(?![^\W_])"


class RedactedStream(io.TextIOWrapper):
    """A text stream that hides secrets, for a process whose prints and tracebacks go to a log."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream.buffer, stream.encoding, stream.errors, write_through=True)

    def write(self, text: str) -> int:
        super().write(redacted_output(text))
        return len(text)


def _words(name: str) -> str:
    """`apiToken`, `API_TOKEN_2`, `--api-token` and `api_token_value` all give `api_token`."""
    return re.sub(r"_(value|header|string|str|hex)$", "", "_".join(_WORD.findall(name)).lower())


def _items(value: Any) -> list[Any]:
    """The values of a table or a list, or else the one value."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value]


def _looks_like_a_key(value: Any) -> bool:
    """Whether the value looks like a key, and not like a word, a name, a path or a sentence."""
    if isinstance(value, list | dict):
        return any(map(_looks_like_a_key, _items(value)))
    if not isinstance(value, str) or not re.fullmatch(r"[^\s/<]\S{5,}", value):
        return False
    is_mixed = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    if _PLAIN_NAME.fullmatch(value):
        return len(value) >= 24 and (value.isalnum() or is_mixed)
    return is_mixed or len(value) >= 24


def _without_named_items(items: list[Any], hides: SecretTest) -> list[Any]:
    """Hides each item that follows a secret's name, as in a header's pair or a command line."""
    is_pair = len(items) == 2 and isinstance(items[0], str) and re.fullmatch(r"\w[\w-]*", items[0])
    if is_pair and is_secret(*items):
        return items[:1]
    kept, flag = [], ""
    for index, item in enumerate(items):
        if isinstance(item, str) and re.match(r"--|-\w{1,3}\Z", item):
            flag, equals, value = item.partition("=")
            following = items[index + 1 : index + 2] or [""]
            is_hidden = hides(flag, value if equals else following[0])
            flag = "" if equals else flag
        else:
            # vLLM's --api-key takes several.
            is_hidden = bool(flag) and hides(flag, item)
        if not is_hidden:
            kept.append(item)
    return kept


def _masked(text: str, hides: SecretTest) -> str:
    text = _URL.sub(lambda url: "://" + url[0][3:].rpartition("@")[2], text)
    text = _CURL_LOGIN.sub(HIDDEN, _LOGIN.sub("", text))

    def is_hidden(name: str, value: str) -> bool:
        return hides(name, value) or (name in _KEY_PARAMETERS and is_secret("key", value))

    text = _PARAMETER.sub(lambda each: "" if is_hidden(each[1], each[2]) else each[0], text)
    text = _AFTER_FLAG.sub(
        lambda each: each[1] + HIDDEN if _is_given_away(each[1], each[2]) else each[0], text
    )
    return _UNMISTAKABLE.sub(HIDDEN, _without_named_values(text))


def _without_named_values(text: str) -> str:
    """Hides each value after a secret's name, as in a header, in JSON or in `PGPASSWORD=...`."""
    pieces, done = [], 0
    for named in _NAMED.finditer(text):
        name, separator = named.groups()
        if named.start() < done or not is_secret(name, "A1" * 12):
            continue
        value = _VALUE.match(text, named.end())
        if not value:
            continue
        part = "quoted" if value["quote"] else "bare"
        # "Bad password: try again" is a sentence.
        may_be_prose = part == "bare" and ":" in separator and not (value["scheme"] or "-" in name)
        if (_is_given_away if may_be_prose else is_secret)(name, value[part]):
            pieces += [text[done : value.start(part)], HIDDEN]
            done = value.end(part)
    return "".join(pieces) + text[done:]


def _is_given_away(name: str, word: str) -> bool:
    return not word.rstrip(".,:?!").isalpha() and is_secret(name, word)
