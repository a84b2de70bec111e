"""The `math` reward: finds the final answer, and has Math-Verify compare it."""

import logging
import re
import reprlib
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Integer

from rollout.rewards.text import after_reasoning, references
from schemas.errors import TaskError
from schemas.section import Section

# Math-Verify scores 0 when its own timeouts run out, and warns when they are off. They are off,
# because the pool's timeout makes that an error.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_LATEX = [LatexExtractionConfig(boxed_match_priority=0)]
_INTEGER = re.compile(r"-?(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})")
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:[./]\d+)?%?")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*([^\n#]*)")
_NUMBERED_HEADING = re.compile(r"(\d+)(?:\.\d+)*[.):]\s+\S")
_WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,}")
_DELIMITER = re.compile(r"(?<!\\)\$[^$]+\$|\\[(\[]")
_CURRENCY = re.compile(r"\\?[$€£]")


class Math(Section, frozen=True):
    """1 if the final answer equals the reference."""

    require_think: bool = False

    def __call__(self, completion: str, answer: Any, prompt: Any, truncated: bool) -> float:
        reference, *others = references(answer)
        if others:
            raise TaskError("needs one answer, not a list. Write a tuple or a set as text")
        expected = _read_reference(reference)
        text = after_reasoning(completion)
        closed = "</think>" in completion
        opened = isinstance(prompt, str) and prompt.rstrip().endswith("<think>")
        if text is None or (not closed and (opened or self.require_think)):
            return 0.0
        given = _read_marked(text)
        if given is None:
            # Cut off with no `</think>`, this may be reasoning that the chat template opened.
            if truncated and not closed and _WORD.search(text):
                return 0.0
            given = _read_unmarked(text)
        return float(verify(expected, given, timeout_seconds=None))


@lru_cache(maxsize=64)
def _read_reference(text: str) -> list[Any]:
    value = _read_marked(text)
    if value is None:
        is_prose = _DELIMITER.search(text) or len(_WORD.findall(text)) > 2
        value = _read_unmarked(text) if is_prose else _read_formula(text)
    if not value:
        raise TaskError(f"cannot read the answer {reprlib.repr(text)} as mathematics")
    return value


def _read_marked(text: str) -> list[Any] | None:
    r"""The value after the last `####` or in the last `\boxed`, whichever comes later."""
    box = text.rfind("\\boxed")
    marks = [(match.start(), match[1].strip("* \t\r")) for match in _HASHES.finditer(text)]
    # `#### 1. Add the tens` begins Markdown headings, while a lone `#### 42. Done` is an answer.
    headings = {at: match[1] for at, line in marks if (match := _NUMBERED_HEADING.match(line))}
    for at, line in reversed(marks):
        if at < box:
            break
        if at in headings and "1" in headings.values():
            continue
        if line and not _WORD.search(line):
            return _read_formula(line)
        if number := _NUMBER.match(_CURRENCY.sub("", line)):
            return _read_formula(number[0])
    if box < 0:
        return None
    # From the start of its line, where further boxes may list further roots.
    first = text.index("\\boxed", text.rfind("\n", 0, box) + 1)
    return _read_boxes(text[first:])


def _read_boxes(text: str) -> list[Any]:
    return parse(text, _LATEX, extraction_mode="first_match", parsing_timeout=None)


def _read_formula(text: str) -> list[Any]:
    r"""Text that is all mathematics. Outside `$…$`, `3\sqrt{2}` would be read as 3."""
    text = " ".join(_CURRENCY.sub("", text).split()).rstrip(".")
    if _INTEGER.fullmatch(text):
        return [Integer(text.replace(",", ""))]
    return parse(f"${text}$", _LATEX, parsing_timeout=None)


def _read_unmarked(text: str) -> list[Any]:
    """The answer that a sentence announces, or else the last formula or number."""
    text = text.strip()
    if not _DELIMITER.search(text):
        if "\n" not in text and not _WORD.search(text) and re.search(r"[\\^(\[a-z]", text):
            return _read_formula(text)
        text = re.sub(r"\S+", _delimit_latex, text)
    return parse(text, parsing_timeout=None)


def _delimit_latex(match: re.Match[str]) -> str:
    return f"${match[0].rstrip('.,')}$" if re.search(r"\\[a-z]", match[0]) else match[0]
