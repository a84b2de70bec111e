"""Mends what Math-Verify gets wrong in reading and comparing formulas.

It reads only one of the many ways to typeset the same mathematics, rounds to six decimals, and
takes the e of `1e-4` for Euler's number.
"""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import product
from typing import Any

import sympy
from math_verify import verify
from sympy.core.relational import Relational

HAN = "\u4e00-\u9fff"
"""Chinese characters, as a range for a pattern's brackets."""
CIRCLED = "①②③④⑤⑥⑦⑧⑨"

_FULL_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_PUNCTUATION = _FULL_WIDTH | str.maketrans({"，": ", ", "、": ", ", "。": ". ", "\u3000": " "})
_SYNONYMS = {
    "leqslant": r"\leq",
    "geqslant": r"\geq",
    "leqq": r"\leq",
    "geqq": r"\geq",
    "lt": "<",
    "gt": ">",
    "textless": "<",
    "textgreater": ">",
    "dfrac": r"\frac",
    "tfrac": r"\frac",
    "dbinom": r"\binom",
    "tbinom": r"\binom",
    "varnothing": r"\emptyset",
    "textdollar": r"\$",
    "textdegree": r"^\circ",
    "displaystyle": "",
    "textstyle": "",
    **{size + side: "" for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r")},
}
_SYMBOLS = str.maketrans(
    {
        symbol: f"\\{name} "
        for symbols, name in (
            *(("≤⩽", "leq"), ("≥⩾", "geq"), ("≠", "neq"), ("±", "pm"), ("×", "times")),
            *(("÷", "div"), ("π", "pi"), ("∞", "infty"), ("∪", "cup"), ("∩", "cap")),
            *(("∈", "in"), ("∅", "emptyset")),
        )
        for symbol in symbols
    }
)
# What a pair of braces holds, with up to two more levels of braces inside.
GROUP = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+"
_EMPHASIS = re.compile(rf"\\(boldsymbol|bm|pmb|underline|mathbf|textbf)\s*\{{({GROUP})\}}")
_OLD_FONT = re.compile(r"\{\\(rm|bf|it)\b\s*([^{}]*+)\}")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\overline\{(\d{1,20})\}")
_ANNOUNCED_IN_CHINESE = re.compile(
    r"(?:【?(?:答案|正确的?选项)(?:应该?|就)?(?:[是为]|选择?|\**[:】])|(?<![回解])答:"
    # The word for choosing announces nothing but a letter.
    r"|(?:故|应该?|所以|因此|本题|综上|(?<!\w))选择?(?=(?:\W|\\[a-z]+|选项){0,9}[A-J]))"
    r"[\s*:]*(?:选项)?"
)
_SPACE = r"\\[,;:! ]|\\q?quad|[~ ]"
_EDGES = re.compile(rf"\A(?:{_SPACE})+|(?:{_SPACE}|[.,]|\\\Z){{1,20}}\Z")

# From here down, a rounded number needs six significant digits and not six decimals.
_SMALL = sympy.Rational(1, 1000)
_ORDERED = sympy.Tuple, sympy.Interval, sympy.MatrixBase
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SCIENTIFIC = re.compile(
    r"""
    (?P<binds_tighter> (?:[/^_]|\\div|\\sqrt|\\frac)\s* | \d, )?
    (?<![\d.])(?P<digits> \d+(?:\.\d*)? | \.\d+ )
    (?: [eE](?P<e>[-+]?\d{1,3})
      | \s*(?:\\times|\\cdot|[x×*·])\s*10\s*(?:\^|\*\*)\s*
        (?: [{(]\s*(?P<enclosed>[-+]?\d{1,3})\s*[})] | (?P<bare>[-+]?\d{1,3}) )
    )(?!\d|\.\d|[\^!])
    """,
    re.VERBOSE,
)
_GROUP_GAP = r"(?:\\[,;:! ]|\{,\}|,\\!|[ ~\u00a0\u2009\u202f])"
_GROUPED = re.compile(rf"(?<![\d.^_])\d{{1,3}}(?:{_GROUP_GAP}\s?\d{{3}})+(?!\d)")


def plainly_typeset(text: str) -> str:
    """A reply or a reference, with one spelling for its symbols and for "the answer is"."""
    text = _ANNOUNCED_IN_CHINESE.sub(" The answer is ", text.translate(_PUNCTUATION))
    text = re.sub("或者?是?", " or ", re.sub(rf"(?<![{HAN}])[和与及](?![{HAN}])", " and ", text))
    text = re.sub(r"\\([A-Za-z]+)", lambda match: _SYNONYMS.get(match[1], match[0]), text)
    text = re.sub(r"\\(?:left|right)\.|\{ \}(?=[\^_])", "", text)
    text = re.sub(r"\\textcircled\{([1-9])\}", lambda match: CIRCLED[int(match[1]) - 1], text)
    text = _OLD_FONT.sub(_as_font_command, text)
    text = _EMPHASIS.sub(_without_emphasis, text)
    # After a digit and before another, an upright e may begin an exponent.
    text = re.sub(r"(?<=\d)\\mathrm\{e\}(?=[-+]?\d)", "e", text)
    text = re.sub(r"\\(?:mathrm|text(?=\{i))\{([ei])\}", r" \1", text)
    return _REPEATING.sub(_repeating_as_fraction, text)


def bare_formula(text: str) -> str:
    """Text that is all formula, with its symbols as LaTeX and no delimiters or full stop."""
    text = re.sub(r"(?<!\\)\\[()\[\]]", " ", text).translate(_SYMBOLS)
    text = _EDGES.sub("", " ".join(text.split()))
    if re.match(r"[^{}]*\\over(?![a-z])", text):
        text = f"{{{text}}}"
    # Scanned papers have a space after the decimal point.
    return re.sub(r"\A(-?\d+\.) (\d+)\Z", r"\1\2", text)


def _as_font_command(match: re.Match[str]) -> str:
    r"""`{\rm cm}` is `\mathrm{cm}`. Braces that are also a command's argument stay."""
    command = rf"\math{match[1]}{{{match[2]}}}"
    before = match.string[max(0, match.start() - 12) : match.start()]
    return f"{{{command}}}" if re.search(r"(?:[\^_}]|\\[a-z]+ ?)\Z", before) else command


def _without_emphasis(match: re.Match[str]) -> str:
    """Bold letters keep their font, which may make them a word or a unit."""
    command, content = match.groups()
    if not re.search(r"[\d\\]", content):
        return match[0] if command in ("mathbf", "textbf") else rf"\mathbf{{{content}}}"
    before = match.string[match.start() - 1 : match.start()]
    if before in ("^", "_"):
        return f"{{{content}}}"
    return f" {content}" if before.isalpha() else content


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    above = int(whole + fixed + repeated) - int(whole + fixed or "0")
    return rf"\frac{{{above}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"


def spelled_out(text: str) -> str:
    r"""With `2.5e3`, `2.5 \times 10^{3}` and `2\,500` all written as `2500`."""

    def in_full(match: re.Match[str]) -> str:
        if match["binds_tighter"] and not match["e"]:
            return match[0]
        exponent = match["e"] or match["enclosed"] or match["bare"]
        return (match["binds_tighter"] or "") + format(
            Decimal(f"{match['digits']}e{exponent}"), "f"
        )

    text = re.sub(r"[⁻⁺]?[⁰¹²³⁴-⁹]+", lambda m: f"^{{{m[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", _as_fraction, re.sub(r"√(\d+)", r"\\sqrt{\1}", text))
    text = re.sub(r"\{(\\times|\\cdot)\}(?=\s*10)", r"\1 ", text)
    text = re.sub(r"(?<=\d)\\(?:text|mathrm)\{([eE])\}(?=[-+]?\d)", r"\1", text)
    text = _GROUPED.sub(lambda match: re.sub(r"\D", "", match[0]), text.replace("\u2212", "-"))
    return re.sub(r"(?<=\b10\^)[-+]?\d+", r"{\g<0>}", _SCIENTIFIC.sub(in_full, text))


def _as_fraction(match: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return rf"\frac{{{above}}}{{{below}}}"


def equal(expected: list[Any], given: list[Any]) -> bool:
    """Whether any reading of the one is any reading of the other."""
    return any(_equal(a, b) for a, b in product(expected, given))


def _equal(expected: Any, given: Any) -> bool:
    if _is_number(expected) and _is_number(given):
        verdict = _same_number(expected, given)
        if verdict is not None:
            return verdict
    given = _with_symbols_of(expected, given)
    if not verify(expected, given, timeout_seconds=None):
        return False
    # In a tuple, a set or an equation, Math-Verify took any two small numbers for the same.
    ours, theirs = list(_numbers_in(expected)), list(_numbers_in(given))
    may_be_rearranged = isinstance(expected, Relational) and isinstance(given, Relational)
    if len(ours) != len(theirs) or (may_be_rearranged and expected.lhs != given.lhs):
        return True
    if isinstance(expected, _ORDERED) and isinstance(given, _ORDERED):
        return all(_same_number(a, b) is not False for a, b in zip(ours, theirs, strict=True))
    return all(any(_same_number(a, b) is not False for b in theirs) for a in ours)


def _with_symbols_of(expected: Any, given: Any) -> Any:
    """Math-Verify takes the i of `5i` for a real number, and so for another than that of `5 i`."""
    ours = {each.name: each for each in getattr(expected, "free_symbols", ())}
    theirs = getattr(given, "free_symbols", ())
    changes = {each: ours[each.name] for each in theirs if ours.get(each.name, each) != each}
    if not changes:
        return given
    with sympy.evaluate(False):
        return given.xreplace(changes)


def _is_number(value: Any) -> bool:
    """Not of a percentage, which may stand for either of two numbers."""
    return (
        isinstance(value, sympy.Expr) and value.is_number and not value.has(sympy.UnevaluatedExpr)
    )


def _numbers_in(value: Any) -> Iterator[Any]:
    if _is_number(value):
        yield value
    elif isinstance(value, sympy.MatrixBase):
        for item in value:
            yield from _numbers_in(item)
    elif isinstance(value, sympy.Basic) and not isinstance(value, sympy.Expr):
        for item in getattr(value, "_unsorted_args", value.args):
            yield from _numbers_in(item)


def _same_number(a: Any, b: Any) -> bool | None:
    """None where arithmetic cannot tell. Only a number with a decimal point may be rounded."""
    if a == b:
        return True
    is_rounded = a.has(sympy.Float) or b.has(sympy.Float)
    try:
        a, b = _exact(a), _exact(b)
        gap = abs((a - b).evalf(20, maxn=500, strict=True))
        if not gap.is_finite or not gap.is_Number:
            return None
        if not gap or not is_rounded:
            return not gap
        size = max(abs(a.evalf(20)), abs(b.evalf(20)))
        scale = 1 if size >= _SMALL else 10 ** sympy.ceiling(sympy.log(size, 10).evalf())
        return bool(gap <= scale * sympy.Rational(5, 10**7))
    # sympy raises if it cannot tell the gap from 0, and its errors have no common base.
    except Exception:
        return None


def real_number(readings: list[Any]) -> Fraction | None:
    """The first reading as a fraction, good to 30 digits. None unless it is in a float's range."""
    if not (readings and _is_number(readings[0])):
        return None
    try:
        value = _exact(readings[0])
        if not 1e-300 < abs(value.evalf()) < 1e300 and value != 0:
            return None
        return Fraction(str(value if value.is_Rational else value.evalf(30)))
    except Exception:
        return None


def _exact(value: Any) -> Any:
    decimals = {each: sympy.Rational(str(each)) for each in value.atoms(sympy.Float)}
    return value.xreplace(decimals).doit()
