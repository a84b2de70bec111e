"""Keeps a message's text from being read as the markup of a turn.

A chat template gives one string, in which its own `<|im_end|>` looks like one that a user typed. So
before it runs, `Escaper` puts `MARK` inside each control token that a message spells:
`<MARK|im_end|>`. The tokenizer then no longer finds the token, and `Codec` encodes the text as if
it had no mark.

A *marker* is markup for which the tokenizer has no token, such as Llama 2's `[INST]`. The same text
gives the same ids, so in a marker the mark becomes a character that stays: `[_INST]`.
"""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Any

from rollstream.rollout.chat.messages import FIELDS
from rollstream.rollout.chat.tokenization import MARK
from rollstream.schemas.messages import Message

BREAK = "_"
"""Every vocabulary has it, and no normaliser drops it."""

_SAID = ("content", *FIELDS)

Normaliser = Callable[[str], str]


class Escaper:
    """Puts `MARK` inside each control token and marker that a message spells."""

    def __init__(
        self,
        tokens: Collection[str] = (),
        of_replies: Collection[str] = (),
        markers: Collection[str] = (),
        normaliser: Normaliser | None = None,
    ) -> None:
        """`of_replies` are those of the control `tokens` that the assistant itself may write."""
        reading = _Reading(normaliser)
        self._anywhere = _WordSearch({*tokens, *markers}, reading)
        self._in_part = _WordSearch({*tokens, *markers}, reading, cut_words=True)
        self._tokens = _WordSearch(tokens, reading)
        self._in_reply = _WordSearch(set(tokens) - set(of_replies), reading)
        self._markers = _WordSearch(markers, reading)

    def message(self, message: Message) -> Message:
        """A reply keeps its markers, since it is trained and continued as it was written."""
        if not self._anywhere.may_be_in(message):
            return message
        is_reply = message["role"] == "assistant"
        escaped: Message = self._escaped(message, self._tokens if is_reply else self._anywhere)
        said = (key for key in _SAID if is_reply and isinstance(message.get(key), str))
        return escaped | {key: self._in_reply.marked(message[key]) for key in said}

    def value(self, value: Any) -> Any:
        """Escapes every string and key in the value, at any depth. Doing so twice adds nothing."""
        return self._escaped(value, self._anywhere) if self._anywhere.may_be_in(value) else value

    def _escaped(self, value: Any, finder: "_WordSearch") -> Any:
        if isinstance(value, str):
            return finder.marked(value)
        if isinstance(value, dict):
            is_part = finder is self._anywhere and value.get("type") == "text"
            return {
                self._escaped(key, finder): self._escaped(
                    each, self._in_part if is_part and key == "text" else finder
                )
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._escaped(each, finder) for each in value]
        return value

    def with_markers_broken(self, rendered: str) -> str:
        """Puts `BREAK` for each mark that lies in a marker, now that the texts are joined."""
        if not self._markers.firsts or MARK not in rendered:
            return rendered
        *pieces, last = rendered.split(MARK)
        # No text follows, which could complete a marker.
        in_markers = set(self._markers.places("".join([*pieces, last, MARK])))
        kept = []
        for piece, place in zip(pieces, itertools.accumulate(map(len, pieces)), strict=True):
            may_be_token = piece.endswith(self._tokens.firsts)
            kept += [piece, BREAK if place in in_markers else MARK if may_be_token else ""]
        return "".join(kept) + last


class _Reading(dict[int, str]):
    """A table for `str.translate`: each character as the tokenizer reads it.

    Under NFKC, for one, a full-width bracket is a plain one.
    """

    def __init__(self, normaliser: Normaliser | None) -> None:
        self._normaliser = normaliser
        self._keeps_ascii = all(self[code] == chr(code) for code in range(128))

    def __missing__(self, code: int) -> str:
        read = chr(code)
        if self._normaliser and unicodedata.category(read) != "Cs":
            # Between digits, since some normalisers strip a text, or put a space before it.
            between = self._normaliser(f"0{read}0")[len(self._normaliser("0")) : -1]
            read = unicodedata.normalize("NFD", between)
        # SentencePiece writes a space so.
        self[code] = read.replace("▁", " ")
        return self[code]

    def of(self, text: str) -> str:
        if self._keeps_ascii and text.isascii():
            return text
        return text.translate(self) if self._normaliser else text.replace("▁", " ")

    def spellings(self, character: str) -> list[str]:
        """The characters that the tokenizer reads as this one, or as a text that has it."""
        others = _look_alikes().get(_plainest(character), []) if self._normaliser else []
        return [character, *(each for each in others if character in self[ord(each)])]


@cache
def _look_alikes() -> dict[str, list[str]]:
    """By character, those that may become it in a normal form of Unicode, or in lower case."""
    found: dict[str, list[str]] = {}
    # Hangul's syllables, and what lies past the second plane, decompose into no markup.
    for each in map(chr, itertools.chain(range(0xAC00), range(0xF900, 0x20000))):
        if (plain := _plainest(each)) != each:
            for part in set(plain):
                found.setdefault(part, []).append(each)
    return found


def _plainest(text: str) -> str:
    return unicodedata.normalize("NFKD", text).lower()


class _WordSearch:
    """Finds words in a text as the tokenizer reads it, and those that the text's end cuts off.

    A cut word that begins with a letter counts only with `cut_words`, since the role `user` must
    not be taken for the start of a marker `user:`.
    """

    def __init__(self, words: Collection[str], reading: _Reading, cut_words: bool = False) -> None:
        self._reading, self._cut_words = reading, cut_words
        read = {re.sub(" +", " ", reading.of(each).lstrip()) for each in words}
        self._rests = _by_first_character([each for each in read if len(each.strip()) > 1])
        self.firsts = tuple({each for first in self._rests for each in reading.spellings(first)})
        """The characters with which a word can begin."""

    @cached_property
    def _start(self) -> re.Pattern[str]:
        branches = (
            f"{re.escape(first)}(?={_any_of(rest, self._cut_words or not first.isalnum())})"
            for first, rest in self._rests.items()
        )
        return re.compile("|".join(branches) or "(?!)")

    def may_be_in(self, value: Any) -> bool:
        """A quick test for the first character of any word, which most messages lack."""
        if isinstance(value, str):
            for first in self.firsts:
                if first in value:
                    return True
        elif isinstance(value, dict):
            return any(map(self.may_be_in, itertools.chain(value, value.values())))
        elif isinstance(value, list | tuple):
            return any(map(self.may_be_in, value))
        return False

    def places(self, text: str) -> list[int]:
        """Where in the text the first character of each word ends."""
        read = self._reading.of(text)
        found = [each.end() for each in self._start.finditer(read)]
        if not found or read == text:
            return found
        ends = list(itertools.accumulate(len(self._reading[ord(each)]) for each in text))
        return [bisect.bisect_left(ends, each) + 1 for each in found]

    def marked(self, text: str) -> str:
        if not (self.may_be_in(text) and (places := self.places(text))):
            return text
        return MARK.join(text[start:end] for start, end in itertools.pairwise([0, *places, None]))


def _any_of(words: list[str], may_be_cut: bool) -> str:
    """A regex for the words, as a trie, since a tokenizer may have thousands of special tokens.

    With `may_be_cut`, it also matches a text that ends in the middle of one, which the next text
    could complete.
    """
    if "" in words:
        return ""
    branches = [
        # Some normalisers make one space of several.
        (" ++" if first == " " else re.escape(first)) + _any_of(rest, may_be_cut)
        for first, rest in _by_first_character(words).items()
    ]
    cut = [r"\s*+\Z"] if may_be_cut else []
    return f"(?:{'|'.join([*branches, *cut])})"


def _by_first_character(words: list[str]) -> dict[str, list[str]]:
    groups = itertools.groupby(sorted(words), key=lambda word: word[0])
    return {first: [word[1:] for word in group] for first, group in groups}
