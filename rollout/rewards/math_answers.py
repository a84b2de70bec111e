"""Reads a final answer, and decides whether two answers agree.

An answer is a formula, a quantity, a choice or words. It may also have several parts: the blanks
of a question, the items of a list, or several options.
"""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_lowercase
from typing import Any, NamedTuple

from math_verify import LatexExtractionConfig, parse
from sympy import Integer

from rollstream.rollout.rewards.math_formulas import CIRCLED, HAN, bare_formula, equal, spelled_out

CURRENCY = re.compile(r"\\?[$€£]")
# Parsing a reply that degenerated into symbols can take minutes, and no answer looks like that.
BRACKET_RUN = re.compile(r"(?:[(\[{]\s*){8}")
_MAX_FORMULA = 500
_MAX_SPELLED_OUT = 1500

_LATEX = [LatexExtractionConfig()]
# As a formula, `Answer: 42` would be a ratio.
_LABEL = re.compile(r"\A(?:(?i:answer|solution|result):|A: (?=[-\d])|\s*(?:\\approx|≈))")
_INTEGER = re.compile(r"-?(?:\d{1,3}(?:,\d{3}){1,9}|\d+)")
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|rm|it|sf)|mbox)\s*\{([^{}]*)\}"
)
_SPACING = re.compile(r"\\[,;:! ]|\\q?quad|~|\*\*(?!\d)|\A\*\*")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?"
    r"(?:\(?([A-J])\)|([A-J])(?:\.(?= )|\Z| ?:(?= [^\W\d]{2}))|([B-J]) ?:(?= )|\(([a-j])\)(?= |\Z))"
    r"[.:]?\s*+(?![*/^=,]|\+(?!\d|\\infty)|or |and )"
)
_ANOTHER_CHOICE = re.compile(r"(?<![A-Za-z])(?:\(?[A-J]|\([a-j])\)|\b(?:or|and) [A-J]\b")
_EULER = re.compile(r"(?<![\d.])[2-9]e[-+][1-9](?!\d)")
_DEGREES = re.compile(r"(?:°|\^\s*\{?\\circ\}?|\\degree)\s*(?:[CF]\Z)?")
_ORDINAL = re.compile(r"(\d+) ?\^?\{? ?(?:st|nd|rd|th) ?\}?")
_CLOCK = re.compile(r"0?(\d\d?:\d\d) ?([ap])\.? ?m\.?", re.IGNORECASE)
_COUNTING = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_NUMBERS = dict(zip([*_COUNTING, *_TENS], [*range(20), *range(20, 100, 10)], strict=True))
_CONSTANTS = {"infinity": r"\infty", "pi": r"\pi"}
_TRUTH = dict.fromkeys(["yes", "true", "是", "是的", "对", "正确"], True)
_TRUTH |= dict.fromkeys(["no", "false", "否", "不是", "错", "错误"], False)
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_COUNTING[1:10])})|{'|'.join(_NUMBERS)})\b"
_BELOW_1000 = rf"{_BELOW_100}(?: hundred(?:(?: and)? {_BELOW_100})?)?"
_IN_WORDS = re.compile(
    rf"(?<![\w-])(?>(?:minus |negative )?{_BELOW_1000}"
    rf"(?: (?:{'|'.join(_SCALES)})(?:(?: and)? {_BELOW_1000})?)*)"
    # A fraction stays in words.
    r"(?!-| (?:and an?|point|half|halves|thirds?|quarters?|(?!mon)[a-z]+ths?)\b)",
    re.IGNORECASE,
)
_COMPOUND = re.compile(r"(?=.*[2-9])(?:(?:[A-Z][a-z]?|[()])(?:[2-9]|[1-9]\d)?)+")
_QUANTITY = re.compile(
    r"([^A-Za-z]*(?:\\[a-z]+[^A-Za-z]+|\\pi\b)*)(?:(?<=[\d})])|(?<=\\pi))"
    r"( ?)([A-Za-zµΩ][A-Za-z/ ]*(?:\^\{?-?\d\}?)?)"
)
# Each unit's symbol, and then its other spellings.
_UNITS = {
    spelling: names.split()[0]
    for names in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre"),
        *("km kilometer kilometre", "in inch inche", "ft foot feet", "yd yard", "mi mile"),
        *("mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce"),
        *("ml milliliter millilitre", "l liter litre", "ms millisecond", "s sec second"),
        *("min minute", "h hr hour", "day", "week", "month", "year yr", "dollar", "cent"),
        *("j joule", "kj kilojoule", "n newton", "w watt", "kw kilowatt", "v volt", "hz hertz"),
        *("m/s", "km/h kph", "mph", "nm", "khz", "mhz", "ev", "pa", "kpa", "mol mole", "k kelvin"),
        *("km/s", "cm/s", "ft/s", "g/cm", "kg/m"),
        *("ω ohm", "kω", "µm micrometer micrometre", "µg microgram", "µs microsecond"),
    )
    for spelling in names.split()
}
_CHINESE_UNITS = {
    **{"毫米": "mm", "厘米": "cm", "分米": "dm", "米": "m", "千米": "km", "公里": "km"},
    **{
        "平方厘米": "cm2",
        "平方米": "m2",
        "立方厘米": "cm3",
        "立方米": "m3",
        "毫升": "ml",
        "升": "l",
    },
    **{"克": "g", "千克": "kg", "公斤": "kg", "吨": "t", "元": "yuan", "度": "degree"},
    **{"秒": "s", "分钟": "min", "小时": "h", "天": "day", "年": "year", "岁": "year"},
    # These only count things.
    **dict.fromkeys("个种人只条本张次件名棵辆块页", ""),
}
# Here the case counts: mW is not MW, and mv is a product.
_PREFIXED = re.compile(r"[nµmkMG](?:[AJNVWΩ]|Hz|Pa|eV|mol)")

_MOST_BRACKETS = 3
_OPTION = f"[A-J{CIRCLED}]"
_OPTIONS = re.compile(rf"(?:{_OPTION}|\band\b|(?i:options?|choices?)|[\s,;&'\"()\[\]])++")
_BRACKET = r"(?P<opens>[(\[{]|\\begin|\\langle)|(?P<closes>[)\]}]|\\end|\\rangle)"
_ENCLOSED = re.compile(r"\[(.*)\]|\((.*)\)|\\langle(.*)\\rangle")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}(.*?)(?:\\\\\s*)?\\end\{[pb]?matrix\}")
_SEPARATOR_AS_TEXT = re.compile(r"\\(?:text|mathrm)\s*\{\s*([,;]|,? ?and)\s*\}")
# Those between the items of a list, in the order that they are tried.
_SEPARATORS = ";", r",?\s*\band\b|,\s", r",?\s*\band\b|,", r"\\\\", "&"
_NAMED = re.compile(r"([A-Za-z\\][\w{}]*) ?=")


class Answer(NamedTuple):
    values: list[Any]
    """Its readings as mathematics."""
    words: str = ""
    """Its text, if that is nothing but words."""
    choice: str = ""
    """The letter of an option."""
    option: str = ""
    """What follows that letter."""
    unit: str = ""
    """Empty too if it is one that we do not know. For a time of day, all of it."""
    text: str = ""
    """As it is written, without fonts."""

    def __bool__(self) -> bool:
        return bool(self.values or self.words or self.choice)


def agree(expected: Answer, given: Answer) -> bool:
    if expected.text and _compact(expected.text) == _compact(given.text):
        return True
    if is_truth(expected.words):
        # As in "Yes, it converges", and not as in "Yes, no".
        first, *rest = given.words.lower().split(", ")
        return _TRUTH[expected.words.lower()] == _TRUTH.get(first) and not any(map(is_truth, rest))
    if expected.choice and given.choice:
        if expected.choice != given.choice:
            return False
        if not (expected.option and given.option) or expected.option == given.option:
            return True
    if is_compound(expected):
        return _in_one_line(expected.text) == _in_one_line(given.option or given.text)
    if expected.words:
        return _listed(expected.words) == _listed(given.words) or (
            _may_be_a_product(expected.words) and equal(expected.values, given.values)
        )
    if expected.unit and given.unit and expected.unit != given.unit:
        return False
    if expected.unit == given.unit == "%":
        return equal(expected.values[-1:], given.values[-1:])
    return equal(expected.values, given.values)


def read_formula(text: str) -> Answer:
    r"""Text that is all answer. Outside `$…$`, `3\sqrt{2}` would be read as 3."""
    text = bare_formula(_LABEL.sub("", CURRENCY.sub("", text)))
    if not text or len(text) > _MAX_FORMULA or BRACKET_RUN.search(text):
        return Answer([])
    return (read_choice(text) or _read_value(text))._replace(text=unstyled(text))


def read_choice(text: str) -> Answer | None:
    """One option's letter, alone or before the option, as in `(C) 17`."""
    text = unstyled(CURRENCY.sub("", text)).rstrip(".")
    match = _CHOICE.match(text)
    if not match or _ANOTHER_CHOICE.search(option := text[match.end() :]):
        return None
    letter = match[match.lastindex or 0]
    is_readable = len(option) <= _MAX_FORMULA and not BRACKET_RUN.search(option)
    value = _read_value(option or letter) if is_readable else Answer([])
    return value._replace(choice=letter.upper(), option=option)


def unstyled(text: str) -> str:
    """Without LaTeX's and Markdown's fonts and spacing."""
    for _ in range(2):
        text = _STYLED.sub(r" \1 ", text)
    return " ".join(_SPACING.sub(" ", spelled_out(text)).split())


def words_of(text: str) -> str:
    text = unstyled(text).strip(" .!\"'")
    words = rf"(?:[^\W\d_]{{2,}}|[{HAN}])(?:(?:[ '-]|[.,] )[^\W\d_]+)*"
    return text if re.fullmatch(words, text) else ""


def is_truth(words: str) -> bool:
    """Whether they are yes or no, in any of their spellings."""
    return words.lower() in _TRUTH


def is_compound(answer: Answer) -> bool:
    """Whether it is a chemical formula, whose letters are no product."""
    return not answer.choice and bool(_COMPOUND.fullmatch(_in_one_line(answer.text)))


def _in_one_line(compound: str) -> str:
    return re.sub(r"\\ce|\\math[a-z]+|[_{} ]", "", unicodedata.normalize("NFKC", compound))


def in_figures(text: str) -> str:
    """With `25` for `twenty-five`. In a sentence, a lone "one" may be no number, and stays."""

    def figures(match: re.Match[str]) -> str:
        words = re.split("[ -]", match[0].lower())
        if words == ["one"] and match[0] != text:
            return match[0]
        total = group = 0
        for word in words:
            if word in _SCALES:
                total, group = total + group * 10 ** _SCALES[word], 0
            else:
                group = group * 100 if word == "hundred" else group + _NUMBERS.get(word, 0)
        return f"{'-' * (words[0] in ('minus', 'negative'))}{total + group}"

    return _IN_WORDS.sub(figures, text)


def is_number(words: str) -> bool:
    return bool(_IN_WORDS.fullmatch(words))


def _compact(formula: str) -> str:
    """Without the spaces and sizes that change nothing. `1, 200` is not `1,200`."""
    formula = re.sub(r"\\(?:left|right)(?![A-Za-z])", "", formula).replace(r"\mid", "|")
    needed = r"(?<=\d) (?=[\d.,])|(?<=[.,]) (?=\d{3})|(?<=\.) |(?<=[A-Za-z]) (?=[A-Za-z])"
    return re.sub(f"({needed})| ", r"\1", formula)


def _listed(words: str) -> list[str]:
    return sorted(words.casefold().split(", "))


def _read_value(text: str) -> Answer:
    words = words_of(text)
    if is_number(words) or words.lower() in _CONSTANTS:
        return Answer(_parse(_CONSTANTS.get(words.lower()) or in_figures(words)))
    if clock := _CLOCK.fullmatch(unstyled(text)):
        # As a ratio alone, 4:30 would be 2:15.
        return Answer(_parse(clock[1]), unit=f"{clock[1]} {clock[2].lower()}m")
    if padded := re.fullmatch(r"\(? ?(\d+) ?\)?", unstyled(text)):
        return Answer(_parse(padded[1]))
    counted = re.fullmatch(rf"([^{HAN}]*[^{HAN}( ]) ?\(? ?([{HAN}]+) ?\)?", unstyled(text))
    if counted and counted[2] in _CHINESE_UNITS:
        return Answer(_parse(counted[1]), unit=_CHINESE_UNITS[counted[2]])
    if ordinal := _ORDINAL.fullmatch(unstyled(text)):
        return Answer(_parse(ordinal[1]))
    # `2e-1` is a fifth, or else one less than twice e.
    values = _parse(text.replace("e", " e ")) if _EULER.fullmatch(text) else []
    text = spelled_out(text if re.search(r"\\(?:sin|cos|tan)", text) else _DEGREES.sub(" ", text))
    if percentage := re.fullmatch(r"(-?\d*\.?\d+) ?\\?%", unstyled(text)):
        share = format(Decimal(f"{percentage[1]}e-2"), "f")
        return Answer(_parse(share) + _parse(percentage[1])[:1], unit="%")
    return read_quantity(text) or Answer(values + _parse(text), words)


def read_quantity(text: str) -> Answer | None:
    """A number and its unit. `5 m` may be a length or a product, while `5m` is a product."""
    bare = re.sub(r"\\mu ?(?=[A-Za-z])", "µ", unstyled(text)).replace(r"\Omega", "Ω")
    quantity = _QUANTITY.fullmatch(bare)
    if not quantity:
        return None
    number, gap, name = quantity.groups()
    scale = name.split()[0].lower()
    if scale in _SCALES:
        scaled = _parse(rf"({number}) \cdot 10^{{{_SCALES[scale]}}}")
        return Answer(scaled + _parse(number), unit=scale)
    unit, is_letter = _unit(name), bool(re.fullmatch(r"[A-Za-z](?:\^.*)?", name))
    if not is_letter or name[0] in "ie":
        return Answer(_parse(number), unit=unit) if unit else None
    # The brackets keep Math-Verify from dropping the letter as a unit.
    product = _parse(rf"{number} \cdot ({name})")
    if not product:
        return None
    is_unit = gap and (unit or name.isupper()) and not re.search(r".[-+=<>]", number)
    return Answer(_parse(number) + product, unit=unit) if is_unit else Answer(product)


def _parse(text: str) -> list[Any]:
    text = text.strip()
    if len(text) > _MAX_SPELLED_OUT:
        return []
    if _INTEGER.fullmatch(text):
        return [Integer(text.replace(",", ""))]
    return list(parse(f"${text}$", _LATEX, parsing_timeout=None))


def _unit(name: str) -> str:
    written, _, power = name.replace(" ", "").partition("^")
    name = written.lower()
    symbol = _UNITS.get(name) or _UNITS.get(name.removesuffix("s"), "")
    if not symbol and _PREFIXED.fullmatch(written):
        symbol = written
    return symbol and symbol + power.strip("{}")


def _may_be_a_product(words: str) -> bool:
    """`xy` equals `yx`, while Amy is not May."""
    return all(
        word.islower()
        and word not in ("no", "on")
        and (len(word) <= 2 or word in ascii_lowercase or not re.search("[aeiou]", word))
        for word in re.split("[ ,.-]+", words)
    )


@dataclass(frozen=True)
class AnswerParts:
    """A reference whose items must all be given, in order."""

    items: "tuple[Answer | AnswerParts, ...]"

    def given_in(self, text: str) -> bool:
        given = items_of(text, len(self.items))
        if not given:
            return False
        # Items that say which unknown they give, as `y = 2, x = 1` do, may come in any order.
        ours = [_name(item.text) if isinstance(item, Answer) else "" for item in self.items]
        by_name = {_name(unstyled(item)): item for item in given}
        if all(ours) and sorted(ours) == sorted(by_name):
            given = [by_name[name] for name in ours]
        return all(
            item.given_in(theirs)
            if isinstance(item, AnswerParts)
            else agree(item, read_formula(theirs))
            for item, theirs in zip(self.items, given, strict=True)
        )


def items_of(text: str, count: int) -> list[str]:
    """The `count` items that `text` lists. Empty if it lists another number of them."""
    text = re.sub(r"\\(?:left|right)(?![A-Za-z])", "", CURRENCY.sub("", text))
    text = bare_formula(_SEPARATOR_AS_TEXT.sub(r" \1 ", text))
    if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+", text):
        return []
    text = re.sub(r"\A[A-Za-z] ?= ?(?=(?:[(\[]|\\begin)[^=]*\Z)", "", text)
    for _ in range(_MOST_BRACKETS):
        for separator in _SEPARATORS:
            items = split(text, separator)
            if len(items) == count:
                return items
        enclosed = _ENCLOSED.fullmatch(text) or _MATRIX.fullmatch(text)
        if not enclosed:
            return []
        text = enclosed[enclosed.lastindex or 0].strip()
    return []


def split(text: str, separator: str) -> list[str]:
    """Splits outside all brackets, and drops the labels of `(1) 7; (2) 12`."""
    pieces, start, depth = [], 0, 0
    for match in re.finditer(rf"{_BRACKET}|(?P<splits>{separator})|\\[,;\\]", text):
        depth += (match.lastgroup == "opens") - (match.lastgroup == "closes")
        if depth < 0:
            return [text]
        if match.lastgroup == "splits" and not depth:
            pieces.append(text[start : match.start()])
            start = match.end()
    pieces = [piece.strip() for piece in (*pieces, text[start:]) if piece.strip(" .")]
    labels = [f"({number}) " for number in range(1, len(pieces) + 1)]
    if all(map(str.startswith, pieces, labels)):
        return list(map(str.removeprefix, pieces, labels))
    return pieces


def options_in(text: str) -> str:
    """`AD` for `A, D` or `(A) and (D)`. Empty if the text is anything but a list of options."""
    text = unstyled(bare_formula(CURRENCY.sub("", text)))
    if not _OPTIONS.fullmatch(text):
        return ""
    return "".join(re.findall(_OPTION, re.sub("(?i:option|choice)", "", text)))


def same_options(reference: str, given: str, order_counts: bool) -> bool:
    """Whether two lists of options agree. `BA` is not `AB`, which may be a product or a ranking."""
    ours, theirs = options_in(reference), options_in(given)
    reference, given = unstyled(reference), unstyled(given)
    if ours == theirs:
        return True
    if order_counts or (ours in reference and (theirs in given or list(ours) != sorted(ours))):
        return False
    return sorted(ours) == sorted(theirs)


def _name(item: str) -> str:
    named = _NAMED.match(item)
    return named[1] if named else ""
