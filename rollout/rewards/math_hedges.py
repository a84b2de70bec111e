"""Tells an answer that offers a choice, as "3 or 5" does, from one that is said twice.

"0.25 or 25%" is one value in two forms. `settled` leaves one of them, and `hedges` then looks
for a rival to the expected value.
"""

import re
from collections.abc import Callable, Iterator
from fractions import Fraction

from rollstream.rollout.rewards.math_answers import Answer, agree, read_formula
from rollstream.rollout.rewards.math_formulas import real_number
from rollstream.rollout.rewards.math_prose import AMOUNT, VALUE, last_sentence, unboxed, unit_in

AnswerSpan = tuple[int, int]
"""Where a reply's answer starts and ends."""

# Words after a number, and the formula that each stands for.
_SUFFIXES = {
    " percent": "%",
    " dozen": r" \times 12",
    " hundred": r" \times 100",
    " squared": "^2",
    " cubed": "^3",
    " factorial": "!",
}
_SCALE = r" (?:thousand|[mb]illion)\b"
_TERM = (
    rf"(?:\b\d\d?!|(?:\(\d+\)){{2,8}}|[−√]?{AMOUNT}(?:(?<=\de)-\d+|_\d|\([^()]{{1,30}}\)"
    rf"|\\?%|°|[⁰¹²³⁴-⁹¼-¾]+|(?:{'|'.join(_SUFFIXES)})\b|{_SCALE})?)"
)
_RATIO = r" (?:chances? )?(?:in|out of|over)(?: every)? "
_OPERATOR = rf" ?(?:\*\*|[+*×·/:]|\\times|\\cdot) ?| [-x] |{_RATIO}| (?=\d+/\d|\\frac)"
_TRUTH = r"\b(?:yes|no(?! [a-z])|true|false)\b"
_CANDIDATE = rf"(?>{_TERM}(?:(?:{_OPERATOR}){_TERM}){{0,8}}|{VALUE}|{_TRUTH})"
_PAIR = re.compile(
    rf"(?P<range>between )?(?P<first>{_CANDIDATE})\**(?P<noun> (?!or\b|and\b)[a-z]+)?[,.]? \(?"
    r"(?(range)and|(?:or|(?P<joined>to|and)))"
    r"(?P<unsure>,? (?:maybe|perhaps|possibly|else|it (?:is|(?:could|might|may) be)),?)*"
    r"(?P<roughly> about| approximately| roughly)?"
    # With another unit after it, the second value says the first again.
    rf" \**(?=(?P<second>{_CANDIDATE}(?: to \d+\b)?|(?:more|less|fewer)\b)"
    r"(?(noun)(?(joined)|(?P=noun))))",
    re.IGNORECASE,
)
_ANNOUNCES = re.compile(r"(?:answer is:?|answer:|####)[ *]*\Z", re.IGNORECASE)
_RULED_OUT = (
    r"(?: (?:is|are|was|were|does|do)(?:n['’]t| not| (?:[a-z]+ly |both |all )?"
    r"(?:wrong|incorrect|false|invalid|impossible|extraneous|rejected|too [a-z]+))"
    r"| fails?| cannot)\b"
)
_IS_REJECTED = re.compile(
    rf"(?:,? which)?{_RULED_OUT}| \((?:rejected|extraneous)|,? but \w+ (?:must|cannot|has to)\b"
)
_NO_PRAISE = (
    r"(?![^.\n]*\b(?:also|too(?! [a-z])|both|well|correct|right|true|valid|possible"
    r"|answers?|choices?)\b)"
)
# These make the value before them the subject of a clause of its own.
_PREDICATE = rf"(?:{_RULED_OUT}|{_NO_PRAISE} (?:is|was|has|does|would|gives)\b)"
# After "5 and 3" or "5 to 2", these show that the second value is no answer.
_OF_ITS_OWN = re.compile(
    rf"{_PREDICATE}| (?:decimal|sig|[ds]\.? ?[pf]\b)"
    rf"|{_NO_PRAISE} [a-z]+ (?:are|were|have|remain)\b"
)
_OPTION = r"[*$]*(?:\b[A-J]\b|\([A-J]\))[*$]*"
_PLURAL = r" (?:are|were|do|fail)(?:n['’]t)?\b"
_OTHER_OPTIONS = re.compile(
    rf"({_OPTION})(?:,? and |[,;] | \(| [-–—] )(?=(?:options? )?{_OPTION}"
    # In "A and D are wrong", both are the subject.
    rf"(?:(?:(?:,|,? and) {_OPTION}){{1,8}}(?={_PLURAL})|(?!{_PLURAL})){_PREDICATE})"
)
_DECIMAL = re.compile(r"-?[\d,]*\.?(?P<places>(?<=\.)\d+)?(?P<percent> ?\\?%)?")
# After a number, these make it count something other than the one before it.
_OTHER_MEASURE = re.compile(
    r" (?:halves|thirds|quarters|[a-z]{3,}(?<!mon)ths|and an?|[a-z]+ of|radians|degrees"
    r"|in (?:base|binary|hex[a-z]*))\b"
)
_UNIT_FACTORS = 7, 12, 16, 24, 60, 100, 1000, 3600


def with_options_apart(text: str) -> str:
    """With a full stop in "B and A is wrong", which lists no two options."""
    return _OTHER_OPTIONS.sub(r"\1. ", text)


def last_value(text: str) -> AnswerSpan:
    """Where the last number or formula is. All of the text, if it has none."""
    return [(0, len(text)), *(match.span() for match in re.finditer(AMOUNT, text))][-1]


def settled(expected: Answer, text: str, place_of_answer: Callable[[str], AnswerSpan]) -> str:
    """The text with one form of an answer that it gives in several: the boxed or expected one."""
    while True:
        for pair in _pairs(text, place_of_answer(text)):
            if kept := _one_form(expected, pair):
                break
        else:
            return text
        rest = text[pair.end("second") :]
        if "(or" in pair[0]:
            rest = rest.replace(")", "", 1)
        text = text[: pair.start()] + kept + rest


def _one_form(expected: Answer, pair: re.Match[str]) -> str:
    """What can stand for the whole pair. Empty if nothing can."""
    # Two close values may both belong to a reference that is a set.
    if (real_number(expected.values) is not None or _has(expected, pair)) and _is_restated(pair):
        forms = sorted((pair["first"], pair["second"]), key=len)
        kept = max(forms, key=lambda form: ("\\boxed" in form, agree(expected, _read(form))))
        is_formula = re.search(r"\d", kept) and re.search(r"[^\d.,$-]", kept)
        is_delimited = is_formula and not re.search(rf"\\boxed|{_SCALE}", kept)
        return f"${_formula(kept)}$" if is_delimited else kept
    is_announced = _ANNOUNCES.search(pair.string, 0, pair.start())
    if is_announced and agree(expected, _read(pair["first"])) and not _is_a_choice(pair):
        return f"{pair['first']}\n"
    return ""


def hedges(expected: Answer, text: str, place: AnswerSpan) -> bool:
    """Whether the answer of a settled text offers the expected value beside another."""
    return any(_has(expected, pair) and _is_a_choice(pair) for pair in _pairs(text, place))


def _pairs(text: str, place: AnswerSpan) -> Iterator[re.Match[str]]:
    """Each pair such as "4 or 5" that has a part in the answer."""
    start, end = place
    for pair in _PAIR.finditer(text):
        if pair.end("second") <= start or pair.start() >= end:
            continue
        # What leads up to a sentence's first box is working.
        if "\\boxed" in pair["second"] and "\\boxed" not in last_sentence(
            text[: pair.end("first")]
        ):
            continue
        is_announced = _ANNOUNCES.search(text, 0, pair.start())
        if not pair["joined"] or (is_announced and not _OF_ITS_OWN.match(text, pair.end("second"))):
            yield pair


def _has(expected: Answer, pair: re.Match[str]) -> bool:
    # The parts count too, as the mark in "4 or 5!" may be no factorial.
    forms = pair["first"], pair["second"]
    parts = [part for form in forms for part in re.findall(AMOUNT, form)]
    return any(agree(expected, _read(form)) for form in {*forms, *parts})


def _is_restated(pair: re.Match[str]) -> bool:
    first, second = pair["first"], pair["second"]
    return agree(_read(first), _read(second)) or _rounds(first, second) or _rounds(second, first)


def _rounds(short: str, full: str) -> bool:
    """Whether `short` is `full`, rounded or cut off after some decimals."""
    decimal = _DECIMAL.fullmatch(_formula(short))
    places = len(decimal["places"] or "") + 2 * bool(decimal["percent"]) if decimal else 0
    rounded, exact = _number(short), _number(full)
    if not (places and rounded and exact) or rounded * exact < 0:
        return False
    lost = abs(exact) - abs(rounded)
    # "0.5 or 0.55" is a choice, while "1/3 or 0.3" is not.
    if _DECIMAL.fullmatch(_formula(full)) and abs(lost) > abs(exact) / 25:
        return False
    return -0.5 <= lost * 10**places < 1


def _is_a_choice(pair: re.Match[str]) -> bool:
    """False where the second of two unequal values is rough, rejected or in another measure."""
    forms, rest = (pair["first"], pair["second"]), pair.string[pair.end("second") :]
    if pair["roughly"] or _IS_REJECTED.match(rest):
        return False
    if pair["unsure"] or pair["noun"] or pair["joined"] or pair["range"]:
        return True
    first, second = map(_number, forms)
    factor = max(first / second, second / first) if first and second else None
    is_set_off = re.search(r"(?:, |\()or \**$", pair[0])
    has_one_box = ("\\boxed" in forms[0]) != ("\\boxed" in forms[1])

    def in_one(pattern: str) -> bool:
        return sum(bool(re.search(pattern, unboxed(form))) for form in forms) == 1

    is_converted = (
        # As in "$5, or 500 cents" and "90 or 1 hour 30 minutes".
        (unit_in(re.sub(r"[),;]", " ", rest)) and (is_set_off or factor in _UNIT_FACTORS))
        or re.match(r" hours? (?:and )?\d+ min", rest)
        or ((is_set_off or has_one_box) and _OTHER_MEASURE.match(rest))
        # An option and its value, a time or another base, or an angle in radians.
        or in_one(rf"\A{_OPTION}(?:\Z| )")
        or in_one(r"\d[:_]\d")
        or (in_one(r"\\pi") and re.search(r"°|\\circ| degrees", "".join(forms) + rest[:8]))
    )
    if is_converted:
        return False
    shapes = {re.sub(r"\d+|\b[A-J]\b", "0", re.sub(r"[-$()]", "", unboxed(form))) for form in forms}
    if not has_one_box or len(shapes) == 1:
        return True
    # Beside a box, a value of another shape is a rival only if both are plain numbers. A box may
    # hold a percentage without its sign.
    return None not in (first, second) and not in_one(r"\\pi|\\text") and factor != 100


def _formula(form: str) -> str:
    """A value in words and signs, such as `1 in 4` or `1 1/2`, as LaTeX."""
    form = re.sub(r"\\?\$|\\[()]", "", unboxed(form))
    for word, formula in _SUFFIXES.items():
        form = form.replace(word, formula)
    for written, formula in (
        (rf"{_RATIO}| to ", "/"),
        (r"\*\*(\d+)", r"^{\1}"),
        (r" x |·|(?<=\))(?=\(\d+\))", r" \\times "),
        (r"(?<=\d)k\Z", r" \\times 1000"),
        (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
        (r"\\?%", r"\\%"),
        (r"(.*\})\\%", r"\\frac{\1}{100}"),
    ):
        form = re.sub(written, formula, form)
    return form


def _read(form: str) -> Answer:
    return read_formula(_formula(form))


def _number(form: str) -> Fraction | None:
    return real_number(_read(form).values)
