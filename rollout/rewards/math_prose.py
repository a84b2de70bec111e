"""Reads the words around values: those that deny one, or list several."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from rollstream.rollout.rewards.math_answers import (
    Answer,
    AnswerParts,
    agree,
    items_of,
    read_formula,
    read_quantity,
    unstyled,
)
from rollstream.rollout.rewards.math_formulas import GROUP

BOXED = rf"(?:\$|\\\()?\\boxed\{{{GROUP}\}}(?:\$|\\\))?"
AMOUNT = (
    rf"(?>{BOXED}|\$[^$\s](?:[^$\n]{{0,80}}[^$\s])?\$(?!\d)|\\\(.{{1,80}}?\\\)"
    r"|(?<![A-Za-z\d_.^])-?(?:\\?\$)?(?:\d|\\frac|\\sqrt)(?:[A-Za-z\d/^{}%\\]|[,.]\d)*)"
)
VALUE = rf"(?:{AMOUNT}|(?-i:\([A-J]\)|\b[B-HJ]\b|\b[AI]\b(?!['’]| (?!or |and )[a-z])))"
_FILLER = (
    r"(?:[ *]+(?:be|been|equals?|to|exactly|really|that|whether|if|it|it's|is|the|final|correct"
    r"|answer|option|x|=)(?![\w'])){0,6}[ *:]*"
)
_NOT = r"(?:\bnot|n['’]t|\bcannot|\bnever|\bneither|\bnor|\bno longer|\bunlikely|\bdifferent from)"
_DENIAL = re.compile(
    rf"(?:(?:\b(?:answer|result)(?: [a-z]+){{0,2}}?|\bit(?: is|'s)(?: [a-z]+ly)?)[ *:]*{_NOT}"
    rf"|{_NOT} (?:think|believe|sure|know)|\bI doubt|答案不是|(?:,|####) not(?= \W*boxed))"
    rf"{_FILLER}(?P<before>{VALUE})"
    # A question may ask which statement is wrong, so a letter or `Step 3` can be a right answer.
    rf"|(?:^|(?<=[.,] )|(?<=but )|(?<=so ))(?=\S*\d)(?P<wrong>{AMOUNT}) is (?:wrong|incorrect)"
    rf"|(?P<rejected>{AMOUNT}),? which (?:is|was) (?:wrong|incorrect|not right|not correct)"
    rf"|(?P<after>{VALUE}) (?:is not|isn't|cannot be) the (?:correct |right |final )?answer",
    re.IGNORECASE | re.MULTILINE,
)
# Around a denial, these make it a step of an argument, or one of another value.
_SUPPOSES = re.compile(r"\b(?:if|unless|suppose)\b[^.!?\n]*\Z", re.IGNORECASE)
_EXPLAINS = re.compile(r"\b(?:when|since|because|as|for)\b[^.!?\n]*\Z", re.IGNORECASE)
_GOES_ON = re.compile(r"\?|['’]s| ?[-+*/\u00d7] ?\d| (?:if|unless|when|for|or more|or less)\b")
_ANSWERS = re.compile(r"\\boxed|####|answer(?: is|:) *\S*\d", re.IGNORECASE)
_BOUND = r"(?:more|less|greater|fewer|larger|smaller|bigger|higher|lower) than(?: or equal to)?"
_ANY_BOUND = rf"(?:{_BOUND}|at least|at most|above|below|over|under)"
_SET_ASIDE = re.compile(
    r"(?P<bracket>\()?(?:(?<= )- )?(?:\band )?"
    rf"(?:{_NOT}|(?<!no ){_BOUND}|(?:other|rather) than|anything but|except|instead of"
    rf"|不是|不等于|不为){_FILLER}{VALUE}(?: or {VALUE})*(?(bracket)\)?)",
    re.IGNORECASE,
)
_QUALIFIED = re.compile(
    rf"(?:not|{_ANY_BOUND}) {AMOUNT}|{AMOUNT} or (?:more|less|fewer)", re.IGNORECASE
)
_ONLY_A_BOUND = re.compile(
    # "At least 4 buses" is how one answers a question for the fewest.
    rf"(?:answer is:?|answer:|####) (?!at (?:least|most) {AMOUNT} [a-z])"
    rf"(?:{_ANY_BOUND} {AMOUNT}|one of [^.]*)",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(
    r"\b(?:wait|actually|oops|sorry)[,.!]|(?P<regrets>(?<=[.,!?] )(?<![a-z]\? )no[,.!]"
    r"|\bno wait\b|scratch that"
    r"|\b(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right|not correct)|不对[,.!])",
    re.IGNORECASE,
)
# These open as a second thought does, and then rule out another value, or confirm the answer.
_REMARK = re.compile(
    rf"(?<=[.!\n])\s*(?:(?:wait|actually|no)[,.!] ){{1,3}}"
    rf"(?:(?P<other>{AMOUNT}) (?:(?:does|did|would)(?: not|n['’]t) (?:work|fit)|fails"
    r"|is (?:wrong|incorrect|impossible|extraneous|too [a-z]+))(?: either| here)?"
    rf"|(?:all |both )?{AMOUNT}(?: (?!not |never )[a-z]+){{1,3}} (?:agree|(?:give|confirm"
    r"|show|yield|lead to)s? (?:this|that|it|the same)(?: answer| result| value)?))"
    r"(?:[.!](?!\S)|\Z)",
    re.IGNORECASE,
)
_JOINT = re.compile(r",? ?\b(?:and|or)\b|[,;](?= *\Z| *\w+ ?[=:] *\Z)")
_OPENS_WITH_A_CONDITION = re.compile(r"(?i:after|at|by|for|if|in|of|on|when|with)\b")
_NOUN = re.compile(r"\b(?!(?:is|are|was|were|of|the|equals?)\b)([a-z]+?)s?\b")


def is_qualified(reference: str) -> bool:
    """Whether it is such as `less than 5`, where the words are part of the answer."""
    return len(reference.split()) < 8 and bool(_QUALIFIED.match(reference))


def without_remarks(text: str) -> str:
    """The text without such as "No, 6 does not work", which takes nothing back after a 5."""

    def kept(remark: re.Match[str]) -> str:
        said = re.findall(AMOUNT, last_sentence(text[: remark.start()]))
        other = remark["other"] and read_formula(unboxed(remark["other"]))
        if other and any(agree(other, read_formula(unboxed(each))) for each in said):
            return " No, that is wrong."
        return "" if said else remark[0]

    return _REMARK.sub(kept, text)


def without_denials(text: str) -> tuple[str, list[str]]:
    """The text without such as "the answer is not 5", and the denied values that never return."""
    denied = []
    for denial in _DENIAL.finditer(text):
        value = unboxed(denial[denial.lastgroup or 0]).strip("$")
        later = _DENIAL.sub(" ", text[denial.end() :])
        returns = re.search(rf"(?<![\w.]){re.escape(value)}(?!\.?\d|[A-Za-z])", later)
        if not (returns or _is_aside(denial) or _ANSWERS.search(later)):
            denied.append(value)
    return _DENIAL.sub(" ", text), denied


def _is_aside(denial: re.Match[str]) -> bool:
    before, after = denial.string[: denial.start()], denial.string[denial.end() :]
    is_a_check = "\\boxed" in before and "answer" not in denial[0] and _EXPLAINS.search(before)
    return bool(is_a_check or _SUPPOSES.search(before) or _GOES_ON.match(after))


def still_asserted(text: str) -> str:
    """A reply that marks no answer, without the values that it takes back or only compares with."""
    text = _ONLY_A_BOUND.split(text)[-1]
    for thought in reversed(list(_SECOND_THOUGHT.finditer(text))):
        before, after = text[: thought.start()], text[thought.end() :]
        if re.search(r"\d", before) and (thought["regrets"] or re.search(r"\d", after)):
            return _SET_ASIDE.sub(" ", after)
    return _SET_ASIDE.sub(" ", text)


def last_sentence(text: str) -> str:
    return re.split(r"\n|[.!?] +(?=[A-Z])", text.strip())[-1]


def unboxed(text: str) -> str:
    return re.sub(BOXED, lambda box: box[0].partition("{")[2].rpartition("}")[0], text)


class _Item(NamedTuple):
    value: Answer
    noun_after: str = ""
    noun_before: str = ""


def _items_in(sentence: str) -> list[_Item]:
    """The values of "3 apples and 4 pears" or "2 hours 30 minutes". Empty if it is no list."""
    parts = re.split(f"({AMOUNT})", unstyled(unboxed(sentence)))
    values, gaps = parts[1::2], [gap.lower() for gap in parts[::2]]
    if len(values) < 2 or re.search(r"[(\[{^_+*/<>\\]", "".join(gaps)):
        return []
    before, after = [gaps[0]], []
    for gap in gaps[1:-1]:
        sides = _JOINT.split(gap, maxsplit=1)
        is_joined = len(sides) > 1 and not (_OPENS_WITH_A_CONDITION.match(gaps[0]) and "," in gap)
        if not (is_joined or gap in (" to ", " remainder ") or unit_in(gap) == gap.strip() != ""):
            return []
        after.append(sides[0])
        before.append("".join(sides[1:]))
    return [
        _Item(
            read_formula(f"{value} {unit_in(following)}"),
            "".join(_NOUN.findall(following)[:1]),
            "".join(_NOUN.findall(leading)[-1:]),
        )
        for value, leading, following in zip(values, before, [*after, gaps[-1]], strict=True)
    ]


def unit_in(words: str) -> str:
    """The unit that they start with, if any."""
    word = "".join(words.split()[:1]).rstrip(".")
    quantity = read_quantity(f"1 {word}")
    return word if quantity and quantity.unit and word != "in" else ""


@dataclass(frozen=True)
class ProseList(AnswerParts):
    """A reference that lists values in words. Without a noun for each, any order is right."""

    items: tuple[Answer, ...]
    nouns: tuple[str, ...]
    has_or: bool

    @classmethod
    def read(cls, sentence: str) -> Self | None:
        has_words = re.search(
            r"(?<!\\)\b(?!and)[A-Za-z]{3}", re.sub(AMOUNT, "", unstyled(sentence))
        )
        items = _items_in(sentence) if has_words else []
        if not items:
            return None
        values, after, before = zip(*items, strict=True)
        distinct = (each for each in (after, before) if len({*each} - {""}) == len(items))
        return cls(values, next(distinct, ()), " or " in sentence)

    def is_listed_in(self, text: str) -> bool:
        return len(_items_in(text)) == len(self.items)

    def given_in(self, text: str) -> bool:
        plain = (_Item(read_formula(item)) for item in items_of(text, len(self.items)))
        given = _items_in(text) or list(plain)
        if len(given) != len(self.items) or (" or " in text and not self.has_or):
            return False
        if not self.nouns:
            agreeing = [[agree(ours, theirs.value) for theirs in given] for ours in self.items]
            return all(map(any, agreeing)) and all(map(any, zip(*agreeing, strict=True)))
        by_place = {
            next((self.nouns.index(noun) for noun in nouns if noun in self.nouns), place): value
            for place, (value, *nouns) in enumerate(given)
        }
        return len(by_place) == len(given) and all(
            agree(self.items[place], value) for place, value in by_place.items()
        )
