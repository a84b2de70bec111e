"""The `math` reward: finds the final answer in a reply and in the reference.

The answer is the last box or `####`, or else what a sentence announces, or the last formula. If
there are `<answer>` tags, only the last pair is read. A value that the reply denies is wrong, also
in a box. With no box, so is one that it takes back or gives only as a bound.
"""

import logging
import re
import reprlib
from functools import lru_cache
from typing import Any, ClassVar

from math_verify import parse

from rollstream.rollout.rewards.built_in import BuiltInReward, after_reasoning, references
from rollstream.rollout.rewards.math_answers import (
    BRACKET_RUN,
    CURRENCY,
    Answer,
    AnswerParts,
    agree,
    in_figures,
    is_compound,
    is_number,
    is_truth,
    items_of,
    options_in,
    read_choice,
    read_formula,
    read_quantity,
    same_options,
    split,
    unstyled,
    words_of,
)
from rollstream.rollout.rewards.math_formulas import HAN, bare_formula, plainly_typeset, spelled_out
from rollstream.rollout.rewards.math_hedges import hedges, last_value, settled, with_options_apart
from rollstream.rollout.rewards.math_prose import (
    ProseList,
    is_qualified,
    last_sentence,
    still_asserted,
    without_denials,
    without_remarks,
)
from rollstream.schemas.config.section import Section
from rollstream.schemas.errors import TaskError

# Math-Verify warns when its own timeouts are off. They cannot interrupt arithmetic on long
# integers, so `LimitedReward` keeps the time.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_MAX_UNMARKED = 2000
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])")
# What a reply puts in a box when it only speaks of one.
_PLACEHOLDER = re.compile(r"[\s.…?]*|\\[lc]?dots|(?:your |final )*answer")
_UNBRACED = re.compile(r"[^$\n]*?(?=\$|\\[)\]]|\n|\Z|[.,]? +[A-Za-z]{2})")
_ANNOUNCEMENT = re.compile(
    r"(?i:(?:answers?|(?:correct|right|best) (?:option|choice)s?)\W{0,3}(?: (?:is|are)\b|:)|####"
    r"|final answer\**(?=\n))"
    r"[\s*:]*+(?:\$\$\s*|\\\[\s*)?"
    # Up to the end of the sentence, or to where its reasons begin.
    rf"(?=([^\n]*?)(?:\n|\Z|\.(?:\s|\Z)|,? (?:because|since)\b|, +[{HAN}]))"
    r"|(?i:option|choice) (?=(\(?[A-J]\)?) is (?:the )?(?:correct|right))"
    r"|(?i:statement|claim) is (?=\**((?i:true|false))\W*\Z)"
)
_LETTER = re.compile(
    r"(?:(?i:option|choice) )?"
    # After a letter in brackets, a sign begins the option's value. After a bare one, it is a sum.
    r"(?:\(?([A-Ja-j])\)(?= ?[-+])"
    r"|(?:\(([A-Ja-j])\)|([B-HJ])\b|([AI])\b(?! (?!because|since|and I )[a-z]))(?! ?[-+*/^=_']))"
    r"(?:(?=,? (?:and )?I(?:['’][a-z]| (?:am|have|think|believe|hope|checked)\b))"
    r"|(?!\W*(?:or|and)?\W*\b[B-HJ]\b(?! ?=)|\W*(?:or|and|[,/])\W*[AI]\b))",
    re.ASCII,
)
_SECOND_OPTION = re.compile(r"(?:\band|[-+,;/])\s*\([A-J]\)(?! [a-z]{2})|\bor\W+[A-J]\b")
_RETRACTION = re.compile(
    r"(?i:\b(?:wait|actually|oops|sorry|no)[,.!]|\bno wait\b)|(?<!\w)(?:不对|等等)[,.!]"
)
_ASKS_FOR_ORDER = re.compile(r"(?i:\b(?:order|rank|arrange|sort))|排[序列]|顺序")
_YES_OR_NO = r"(?i:yes|no|true|false)"
_LIST_GAP = re.compile(r"(?:[\s$,]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|and|or|\w\s*=|\w_\d\s*=)*+")
_SENTENCE = re.compile(r"(?:\b[A-Za-z]+,? ){3}[A-Za-z]|\n.*[A-Za-z]{2} [A-Za-z]{2}")
_REMARK = re.compile(rf"\A(\$[^$]+\$)\s*\([^$]*?[{HAN}].*\)\W*\Z")
_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,} [A-Za-z]{2,}|\n")
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:[./]\d+)?(?:%|[\\^]\S+)?")
_INEQUALITY = re.compile(r"\b[a-z] ?(?:[<>]=?|!=|[≠≤≥]) ?-?\d+(?:[./]\d+)?")
_FORMULA_GOES_ON = re.compile(r"[a-z(]|\s*(?:\\|(?:[-+*/^=,;:]|or |and )\s*[-\w(\\])")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*([^\n#]*)")
_NUMBERED_HEADING = re.compile(r"(\d+)(?:\.\d+)*[.):]\s+\S")
# "Or" and "and" also join the formulas of one answer.
_WORD = re.compile(r"(?<![\\{A-Za-z])(?!(?:or|and)\b)[A-Za-z]{2,}")
_ANY_WORD = re.compile(f"{_WORD.pattern}|[{HAN}]")
_DELIMITED = re.compile(r"\$\$[^$]+\$\$|(?<!\\)\$[^$]+\$|\\\(.*?\\\)|\\\[.*?\\\]", re.DOTALL)
_BETWEEN_FORMULAS = re.compile(r"(?<=\$)(?<!\)\$)(?<!\)\}\$)\s+(?=\$)|(?<=\$)\s*,\s*(?=\$)")
_DELIMITER = re.compile(r"(?<!\\)\$[^$]+\$|\\[(\[]")
# A formula in dollar signs, or else a sign to drop: the two in `$4 + $2` enclose nothing.
_FORMULA_OR_PRICE = re.compile(
    r"(\$\$[^$]+\$\$|\$\d(?:[^$\n]*[^$\s])?\$(?!\d)|\$(?![\d<])[^$\n]+\$(?!\d))|\\?\$"
)


class Math(Section, BuiltInReward, frozen=True):
    """1 if the final answer equals the reference."""

    require_think: bool = False
    needs_limits: ClassVar[bool] = True

    def __call__(self, completion: str, answer: Any, prompt: Any, truncated: bool) -> float:
        expected = _read_answer(answer)
        text = after_reasoning(completion)
        closed = "</think>" in completion
        opened = isinstance(prompt, str) and prompt.rstrip().endswith("<think>")
        if text is None or (not closed and (opened or self.require_think)):
            return 0.0
        _, tag, tagged = text.rpartition("</answer>")[0].rpartition("<answer>")
        if tag:
            text, truncated = tagged.partition("</answer>")[0], False
        text = plainly_typeset(text)
        # Cut off with no `</think>`, this may be reasoning that the chat template opened.
        if truncated and not closed and _marked(text) is None and _ANY_WORD.search(text):
            return 0.0
        if isinstance(answer, str) and is_qualified(answer):
            said = unstyled(_marked(text) or _conclusion(text))
            return float(said.rstrip(".").casefold() == answer.rstrip(". ").casefold())
        expects_words = isinstance(expected, Answer) and bool(expected.words)
        if not (expects_words or re.search(r"\d", text)):
            text = in_figures(text[-_MAX_UNMARKED:]) if _marked(text) is None else text
        ending, denied = without_denials(without_remarks(text[-_MAX_UNMARKED:]))
        earlier = text[:-_MAX_UNMARKED]
        if _marked(earlier + ending) is None:
            earlier, ending = "", still_asserted(ending)
        if not isinstance(expected, Answer):
            return float(_is_given(expected, earlier + ending, _marked(earlier + ending), prompt))
        if any(agree(expected, read_formula(value)) for value in denied):
            return 0.0
        return float(_is_committed_to(expected, earlier, ending, prompt))


def _is_committed_to(expected: Answer, earlier: str, ending: str, prompt: Any) -> bool:
    """Whether a reply gives the expected value, and not as only one of several."""
    if expected.choice or options_in(expected.text):
        ending = with_options_apart(ending)
    is_marked = _marked(earlier + ending) is not None
    place_of_answer = _place_of_mark if is_marked else _place_of_unmarked
    ending = settled(expected, ending, place_of_answer)
    if hedges(expected, ending, place_of_answer(ending)):
        return False
    marked = _marked(earlier + ending)
    if marked is not None:
        # A box may hold two values itself.
        inside = settled(expected, unstyled(marked), lambda _: (0, 1))
        if hedges(expected, inside, (0, 1)):
            return False
        marked = marked if inside == unstyled(marked) else inside
    return _is_given(expected, earlier + ending, marked, prompt)


def _place_of_mark(text: str) -> tuple[int, int]:
    boxes = (box.start() for box in _BOX.finditer(text))
    start = max([-1, *boxes, *(line.start(1) for line in _HASHES.finditer(text))])
    return start, start + 1


def _place_of_unmarked(text: str) -> tuple[int, int]:
    said, after = _announced(text)
    if not said:
        return last_value(text)
    start = text.rfind(said, 0, len(text) - len(after))
    return start, start + len(re.split(r"[,;] | (?:for|when|whether) (?=[a-z] )", said)[0])


def _is_given(expected: Answer | AnswerParts, text: str, marked: str | None, prompt: Any) -> bool:
    """Whether a reply gives the expected answer. `marked` is what it has boxed, if anything."""
    if isinstance(expected, ProseList):
        sentence = last_sentence(text[-_MAX_UNMARKED:])
        has_answer = marked is None or _BOX.search(sentence) or _HASHES.search(sentence)
        if has_answer and expected.is_listed_in(sentence):
            return expected.given_in(sentence)
    if isinstance(expected, AnswerParts):
        return expected.given_in(_listed_in(text, marked, len(expected.items)))
    if is_compound(expected):
        return agree(expected, read_formula(marked or _conclusion(text)))
    options = options_in(expected.text) or ("" if expected.option else expected.choice)
    if marked is not None and options and not _names_an_option(marked):
        marked = _option_beside_box(text) or marked
    stated = marked
    if stated is None:
        # A lone letter is too common in a conclusion to count without being announced.
        stated = _conclusion(text) if len(options) > 1 else _announced(text)[0] or text
    if options_in(expected.text) and options_in(stated):
        return same_options(expected.text, stated, bool(_ASKS_FOR_ORDER.search(str(prompt))))
    if len(options) > 1 and re.search(r"\bor\b", stated):
        return False
    return agree(expected, _read_unmarked(text) if marked is None else read_formula(marked))


def _read_answer(answer: Any) -> Answer | AnswerParts:
    """The row's answer. A list is of options, or else of items that must all be given."""
    if not isinstance(answer, list) or not answer:
        return _read_reference(references(answer)[0])
    items = tuple(map(_read_answer, answer))
    if len(items) == 1 or _are_spellings_of_one(answer, items):
        return items[0]
    if all(isinstance(item, Answer) and len(options_in(item.text)) == 1 for item in items):
        options = "".join(options_in(str(item)) for item in answer)
        return _read_reference(", ".join(options) if list(options) == sorted(options) else options)
    return AnswerParts(items)


def _are_spellings_of_one(answer: list[Any], items: tuple[Answer | AnswerParts, ...]) -> bool:
    """True of `["1/2", "0.5"]`, and not of the point `["2", "2"]`."""
    first, texts = items[0], {each for each in answer if isinstance(each, str)}
    if len(texts) < len(answer) or not isinstance(first, Answer):
        return False
    return all(isinstance(item, Answer) and agree(first, item) for item in items)


@lru_cache(maxsize=64)
def _read_reference(written: str) -> Answer | AnswerParts:
    text = _REMARK.sub(r"\1", plainly_typeset(written))
    marked = _marked(text)
    blanks = split(text if marked is None else marked, ";")
    if len(blanks) > 1 and not _SENTENCE.search(text if marked is None else marked):
        return AnswerParts(tuple(map(_read_reference, blanks)))
    if listed := ProseList.read(marked or _announced(text)[0] or last_sentence(text)):
        return listed
    value = _read_unmarked_reference(text) if marked is None else read_formula(marked)
    if not value:
        raise TaskError(f"cannot read the answer {reprlib.repr(written)} as mathematics")
    return value


def _read_unmarked_reference(text: str) -> Answer:
    if _DELIMITER.search(text) and not _ANY_WORD.search(_DELIMITED.sub("", text)):
        value = read_formula(_BETWEEN_FORMULAS.sub(", ", text))
        # In dollar signs, `nRT` is a product.
        is_product = value.words.isascii() and "\\text" not in text and not is_truth(value.words)
        if value:
            return value._replace(words="") if is_product else value
    if len(options_in(text)) > 1 or is_number(text):
        return read_formula(text)
    is_prose = _DELIMITER.search(text) or (_PROSE.search(text) and "\\begin" not in text)
    value = (_read_unmarked(text) if is_prose else None) or read_formula(text)
    return value._replace(words="") if is_prose and value.values and not words_of(text) else value


def _marked(text: str) -> str | None:
    r"""The formula after the last `####` or in the last `\boxed`, whichever comes later."""
    box = max((match.start() for match in _BOX.finditer(text)), default=-1)
    marks = [(match.start(), match[1].strip("* \t\r")) for match in _HASHES.finditer(text)]
    # `#### 1. Add the tens` begins Markdown headings, while a lone `#### 42. Done` is an answer.
    headings = {at: match[1] for at, line in marks if (match := _NUMBERED_HEADING.match(line))}
    for at, line in reversed(marks):
        if at < box:
            break
        if at in headings and "1" in headings.values():
            continue
        line = spelled_out(CURRENCY.sub("", line[:_MAX_UNMARKED]))
        number = _NUMBER.match(line)
        is_formula = not number or _FORMULA_GOES_ON.match(line, number.end())
        if line and is_formula and not _WORD.search(line):
            return line
        if number:
            return number[0]
    return ", ".join(_last_boxes(text)) if box >= 0 else None


def _last_boxes(text: str) -> list[str]:
    r"""What the last `\boxed` holds, with any that are listed just before it, as roots are."""
    _, *pieces = _BOX.split(text)
    boxes: list[str] = []
    for piece in reversed(pieces):
        content, rest = _split_group(piece.lstrip())
        if boxes and not _LIST_GAP.fullmatch(rest):
            break
        if content is None:
            return boxes
        if content not in boxes and not _PLACEHOLDER.fullmatch(unstyled(content[:100])):
            boxes.insert(0, content)
    return boxes


def _split_group(text: str) -> tuple[str | None, str]:
    """The argument that `text` starts with, and what follows it. None if its brace never closes."""
    if not text.startswith("{"):
        bare = _UNBRACED.match(text[:100])
        is_formula = bare and re.search(r"\d|\\|^[A-Z]$", bare[0]) and not _WORD.search(bare[0])
        return (bare[0], text[bare.end() :]) if bare and is_formula else ("", text)
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[1 : brace.start()], text[brace.end() :]
    return None, text


def _listed_in(text: str, marked: str | None, count: int) -> str:
    """The text in which a reply lists `count` items."""
    if marked is None:
        return _conclusion(text)
    boxes = [_split_group(piece.lstrip()) for piece in _BOX.split(text)[1:]]
    if len(boxes) < count or items_of(boxes[-1][0] or "", count) or _HASHES.search(boxes[-1][1]):
        return marked
    # A box for each blank. With more boxes than blanks, the last ones must stand side by side.
    gaps = [rest for _, rest in boxes[:-1]]
    side_by_side = [bool(_LIST_GAP.fullmatch(gap.replace(";", ","))) for gap in gaps]
    if len(boxes) > count and (side_by_side[-count] or not all(side_by_side[1 - count :])):
        return marked
    if any(
        _RETRACTION.search(gap) or re.search(r"\b(?:or|not)\b", gap) for gap in gaps[1 - count :]
    ):
        return ""
    return "; ".join(content or "?" for content, _ in boxes[-count:])


def _conclusion(text: str) -> str:
    """What a reply announces, or else its last line without the words that lead up to it."""
    ending = re.split(r"\n| (?:is|are):? |: |[是为]", text.strip())[-1]
    return _announced(text)[0] or re.sub(rf"\A[A-Za-z{HAN}, ]+(?=\$|\\\()", "", ending)


def _announced(text: str) -> tuple[str, str]:
    """What the last "the answer is" says, and the text after that. Empty if it is taken back."""
    matches = list(_ANNOUNCEMENT.finditer(text, max(0, len(text) - _MAX_UNMARKED)))
    if not matches:
        return "", ""
    start, end = matches[-1].span(matches[-1].lastindex or 0)
    return ("", "") if _RETRACTION.search(text, end) else (text[start:end].strip("* "), text[end:])


def _names_an_option(text: str) -> bool:
    return bool(options_in(re.sub(r"\bor\b", ",", text)) or read_choice(text) or _letter_of(text))


def _option_beside_box(text: str) -> str:
    """The options that a reply announces after its last box, or right before it."""
    said, after = _announced(text)
    before_box = "".join(_BOX.split(said + after)[:-1])
    if _ANY_WORD.search(before_box):
        return ""
    said = _BOX.split(said)[0].strip("*$ ").removesuffix(r"\(")
    return said if options_in(said) else _letter_of(said)


def _letter_of(said: str) -> str:
    """The one option that these words begin with, as in `(B) -7`."""
    # In quotes, as in the `"answer": "C"` that Qwen3's authors advise asking for.
    said = _bare(said).removeprefix('"')
    letter = _LETTER.match(said)
    if not letter or _SECOND_OPTION.search(said, letter.end()):
        return ""
    return letter[letter.lastindex or 0].upper()


def _bare(said: str) -> str:
    return unstyled(re.sub(r"\$|\\[()]", "", said))


def _read_unmarked(text: str) -> Answer:
    """The answer that a sentence announces, or else the last formula or number."""
    text = _FORMULA_OR_PRICE.sub(r"\1", text.strip()[-_MAX_UNMARKED:])
    text = re.sub(r"(?<=[a-z]):(?=[-\d])", ": ", BRACKET_RUN.sub(" ", text))
    text = re.sub(r"(?<!\S)\[([A-J])\]", r"(\1)", text)
    said, after = _announced(text)
    if not said and "\n" not in text and (alone := read_choice(text)):
        return alone
    clause = re.split(r"[,;](?: |$)", _bare(said))[0]
    if _NUMBER.match(clause) and (quantity := read_quantity(clause[:100])) and quantity.unit:
        return quantity
    letter = _letter_of(said)
    is_last_formula = not _ANY_WORD.search(said) and not re.search(r"\d", after)
    if is_last_formula and (value := read_formula(said)):
        return value._replace(choice=letter or value.choice)
    words = words_of(clause or _opening_verdict(text) or text)
    if is_truth(words) and re.match(rf"\W*{_YES_OR_NO}\W+{_YES_OR_NO}\W*\Z", said or text):
        words = ""
    if not _DELIMITER.search(text):
        is_formula = "\n" not in text and not _ANY_WORD.search(text)
        if is_formula and re.search(r"[\\^(\[a-z]|^[A-Z]$|\d(?:, |;|,-)", text):
            return read_formula(text)
        text = re.sub(rf"[^\s{HAN}]+", _delimit_latex, spelled_out(text))
        text = _INEQUALITY.sub(lambda match: f"${bare_formula(match[0])}$", text)
    # Math-Verify finds no number that touches a Chinese character.
    text = re.sub(f"[{HAN}]+", r" \g<0> ", spelled_out(text))
    values = parse(text[-2 * _MAX_UNMARKED :], parsing_timeout=None)
    if words and (is_number(words) or not values):
        return read_formula(words)._replace(choice=letter)
    return Answer(values, words, letter)


def _opening_verdict(text: str) -> str:
    """The yes or no with which a reply begins, unless it goes on to take it back."""
    opening = re.match(rf"\**({_YES_OR_NO}|是的|不是)\**[,.!\n]", text)
    return opening[1] if opening and not _RETRACTION.search(text, opening.end()) else ""


def _delimit_latex(match: re.Match[str]) -> str:
    return f"${match[0].rstrip('.,')}$" if re.search(r"\\[a-z]|\^\{", match[0]) else match[0]
