"""The `code` reward: runs the reply's program on the row's tests, in a sandbox.

The tests come from the row's answer, or from the columns in which public datasets keep them.
"""

import ast
import base64
import builtins
import importlib
import json
import pickletools
import re
import reprlib
import sys
import textwrap
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rollstream.rollout.rewards import code_helpers
from rollstream.rollout.rewards.built_in import BuiltInReward, after_reasoning
from rollstream.rollout.rewards.code_scripts import ScriptTests, read_script
from rollstream.sandbox import Sandbox
from rollstream.sandbox.checker import TOLERANCE, is_close
from rollstream.schemas.config import Config
from rollstream.schemas.config.section import Positive
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import as_messages

_FORMS = (
    '{"inputs": [...], "outputs": [...]}, a list of {"input": ..., "output": ...}, '
    "a list of assert lines, or a file for pytest"
)
# Of MBPP, of APPS and TACO, of HumanEval, and of sets with files for pytest.
_COLUMNS = ("test_list", "input_output", "test", "tests")
_CODE_CONTESTS = ("public_tests", "private_tests", "generated_tests")
_LINES, _WORDS = re.compile(r"\S[^\n]*"), re.compile(r"\S+")
_CODE_CONTESTS_TOLERANCE = 1e-5
_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]{1,3})?")
_HAS_FRACTION = re.compile(r"[0-9](?:\.|[eE]-)[0-9]")
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_MAX_UNPACKED_MIB = 512

_PYTHON = ("python", "python3", "py", "py3")
_LANGUAGE = re.compile(r"[ \t]*([\w+#-]*)")
_DEFINED = re.compile(r"^[ \t]*+(?:async )?(?:def|class) ++(\w+)|^(\w++) *+=", re.MULTILINE)
_READS_INPUT = re.compile(r"input\(|stdin(?! ?=)|open\(0|read\(0")
_NAME = re.compile(r"(?<![.\w])\w+")
# The graders of contest sets import all of these, so starter code and solutions do not.
# Where two have a name, the later one counts.
_PROVIDED = (
    *("typing", "string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math"),
    *("random", "statistics", "itertools", "functools", "operator", "io", "json"),
)
_FROM_SYS = ("maxsize", "setrecursionlimit", "stdin", "stdout")
_RECURSION_LIMIT = 50_000
_COMPLETER = Path(code_helpers.__file__).read_text()


class StdioTests(NamedTuple):
    """For each pair, a program must print the second text when it reads the first."""

    pairs: list[tuple[str, str]]
    has_reals: bool
    """Whether some output has a real number. Only then are numbers compared by value."""
    pieces: re.Pattern[str] | None = None
    """What a contest set's grader compares, whatever their spacing: `_LINES`, or else `_WORDS`,
    whose case it ignores too."""

    def accepts(self, stdout: str, expected: str) -> bool:
        wanted = self._split(expected, len(expected))
        # Splitting no further than needed bounds the memory that a flood of output takes.
        printed = self._split(stdout, len(wanted))
        return len(printed) == len(wanted) and all(map(self._is_same_line, printed, wanted))

    def _split(self, text: str, times: int) -> list[str]:
        if not self.pieces:
            return text.strip().split("\n", times)
        found = self.pieces.finditer(text.lower() if self.pieces is _WORDS else text)
        return [piece[0] for piece in islice(found, times + 1)]

    def _is_same_line(self, printed: str, wanted: str) -> bool:
        if printed.rstrip() == wanted.rstrip():
            return True
        words = wanted.split()
        found = printed.split(maxsplit=len(words))
        if not self.has_reals:
            return bool(self.pieces) and found == words
        return len(found) == len(words) and all(map(self._is_same_word, found, words))

    def _is_same_word(self, printed: str, wanted: str) -> bool:
        if printed == wanted:
            return True
        if len(printed) > len(wanted) + 1000 or not all(map(_NUMBER.fullmatch, (printed, wanted))):
            return False
        allowed = _CODE_CONTESTS_TOLERANCE if self.pieces is _WORDS else TOLERANCE
        if len(wanted) < 1000 and abs(Decimal(printed) - Decimal(wanted)) <= allowed:
            return True
        # A relative error would let a large count be wrong.
        is_real = not wanted.lstrip("+-").isdigit() and abs(float(wanted)) < float("inf")
        return is_real and is_close(float(printed), float(wanted))


class CallTests(NamedTuple):
    """The function `name`, or that method of `Solution`, must pass all calls of one reading."""

    name: str
    readings: list[list[tuple[Any, list[Any]]]]
    """Each call is its arguments and the accepted results. A second reading has integers where
    the first has text that may stand for them."""


def read_tests(answer: Any, row: dict[str, Any]) -> StdioTests | CallTests | ScriptTests:
    """Raises TaskError for tests that would pass every program, or none."""
    with _any_source():
        shipped = _in_columns(row)
        if shipped is None:
            return _read(answer, row)
        # Beside such columns the answer is often a reference solution.
        with suppress(TaskError):
            tests = _read(answer, row)
            if not (isinstance(tests, ScriptTests) and tests.is_self_contained):
                return tests
        tests = _read(shipped, row)
        if isinstance(tests, StdioTests) and not (row.get("test") or row.get("tests")):
            return tests._replace(pieces=tests.pieces or _LINES)
        return tests


@contextmanager
def _any_source() -> Iterator[None]:
    """Lets tests have integers of any length, and escapes that Python warns of."""
    digits = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.set_int_max_str_digits(digits)


def _in_columns(row: dict[str, Any]) -> Any:
    if row.get("public_test_cases") or row.get("private_test_cases"):
        return [*_unpacked(row.get("public_test_cases")), *_unpacked(row.get("private_test_cases"))]
    groups = [_parsed(row.get(name)) for name in _CODE_CONTESTS]
    if listed := [group for group in groups if isinstance(group, dict)]:
        return {
            key: [text for group in listed for text in group.get(key) or []]
            for key in ("input", "output")
        }
    cases = [case for group in groups if isinstance(group, list) for case in group]
    return next((row[name] for name in _COLUMNS if row.get(name)), cases or None)


def _unpacked(cases: Any) -> list[Any]:
    """LiveCodeBench's tests: JSON, which may be pickled, compressed and written in base64."""
    cases = _parsed(cases or [])
    if isinstance(cases, str):
        with suppress(ValueError, zlib.error, StopIteration):
            pickled = zlib.decompressobj().decompress(
                base64.b64decode(cases), _MAX_UNPACKED_MIB << 20
            )
            # Loading a pickle could run code. This only reads the text in it.
            texts = (value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))
            cases = _parsed(next(texts))
    if not isinstance(cases, list):
        raise TaskError(
            f"cannot read {reprlib.repr(cases)} as a list of tests in JSON, "
            f"plain or packed, of up to {_MAX_UNPACKED_MIB} MiB"
        )
    return cases


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _read(given: Any, row: dict[str, Any]) -> StdioTests | CallTests | ScriptTests:
    tests = _parsed(given)
    if isinstance(tests, str) and tests.startswith("eJ") and len(tests.split()) == 1:
        tests = _unpacked(tests)
    if isinstance(tests, str):
        tests = [tests]
    if isinstance(tests, list) and tests:
        if all(isinstance(line, str) for line in tests):
            return _script("\n".join(tests), row)
        if all(isinstance(case, dict) for case in tests):
            tests = _transposed(tests, row)
    fields = tests if isinstance(tests, dict) else {}
    inputs, outputs = (fields.get(f"{key}s", fields.get(key)) for key in ("input", "output"))
    name = fields.get("fn_name")
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise TaskError(f"needs tests as the answer, and got {reprlib.repr(tests)}. Give {_FORMS}")
    if not inputs or len(inputs) != len(outputs):
        raise TaskError(f"got {len(inputs)} inputs and {len(outputs)} outputs as the tests")
    pairs = zip(inputs, outputs, strict=True)
    if name:
        calls = [_call(str(name), arguments, expected) for arguments, expected in pairs]
        restored = [(_with_integers(arguments), accepted) for arguments, accepted in calls]
        return CallTests(str(name), [calls] if restored == calls else [restored, calls])
    texts = [(_text(stdin).replace("\r\n", "\n"), _text(expected)) for stdin, expected in pairs]
    has_reals = any(_HAS_FRACTION.search(expected) for _, expected in texts)
    return StdioTests(texts, has_reals, _WORDS if "input" in fields else None)


def _script(source: str, row: dict[str, Any]) -> ScriptTests:
    setup = [_text(_parsed(row.get(name) or "")) for name in ("test_imports", "test_setup_code")]
    entry_point = str(row.get("entry_point") or "")
    prompt = str(as_messages(row.get("prompt") or "")[-1].get("content"))
    try:
        return read_script(source, "\n".join(setup), entry_point, prompt)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise TaskError(f"needs {_FORMS}. As Python, the tests have an error: {error}") from None


def _transposed(cases: list[dict[str, Any]], row: dict[str, Any]) -> dict[str, Any]:
    """LiveCodeBench lists its tests one by one, and names the function in `metadata`."""
    outputs = [case.get("output", case.get("expected_output")) for case in cases]
    places = [cases[0], _parsed(cases[0].get("metadata")), _parsed(row.get("metadata")), row]
    keys = ("fn_name", "func_name", "target_function")
    names = [place.get(key) for place in places if isinstance(place, dict) for key in keys]
    name = next(filter(None, names), None)
    if not name and cases[0].get("testtype") == "functional":
        raise TaskError('got tests of a function, and no "func_name" in the column "metadata"')
    return {"inputs": [case.get("input") for case in cases], "outputs": outputs, "fn_name": name}


def _call(name: str, given: Any, expected: Any) -> tuple[list[Any], list[Any]]:
    """APPS lists the arguments and may wrap the result. LiveCodeBench writes both as JSON lines."""
    if isinstance(given, str):
        arguments = [_literal(name, line) for line in given.split("\n") if line.strip()]
        return arguments, [_literal(name, expected) if isinstance(expected, str) else expected]
    is_wrapped = isinstance(expected, list) and len(expected) == 1
    accepted = [expected, expected[0]] if is_wrapped else [expected]
    return (given if isinstance(given, list) else [given]), accepted


def _literal(name: str, text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return parse(text.strip())
    raise TaskError(f"cannot read {reprlib.repr(text)}, in a test of {name}, as JSON")


def _with_integers(value: Any) -> Any:
    """JSON turns integer keys into text, and a row does the same to integers past 64 bits."""
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    if isinstance(value, dict):
        has_integer_keys = all(_INTEGER.fullmatch(str(key)) for key in value)
        return {
            int(key) if has_integer_keys else key: _with_integers(item)
            for key, item in value.items()
        }
    # Longer ones are surely text, and would be slow to convert.
    if isinstance(value, str) and len(value) < 10_000 and _INTEGER.fullmatch(value):
        return value if -(2**63) <= int(value) < 2**64 else int(value)
    return value


def _text(value: Any) -> str:
    if value is None or isinstance(value, dict):
        raise TaskError(f"needs text as a test's input and output, not {reprlib.repr(value)}")
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


class Code(Sandbox, BuiltInReward, frozen=True, kw_only=True):
    """1 if the program passes every test. One that crashes, hangs or hits a limit scores 0."""

    total_timeout: Positive

    @staticmethod
    def defaults(config: Config) -> dict[str, Any]:
        # Less than the pool's own limit, so that a slow program scores 0 and fails no task.
        return {"total_timeout": 0.8 * config.reward.timeout}

    def check(self, config: Config) -> None:
        if self.total_timeout >= config.reward.timeout:
            raise ValueError("total_timeout must be below reward.timeout. Raise that.")
        refusal = self.refusal()
        if refusal:
            raise ValueError(f"{refusal} in its kwargs.")

    def __call__(self, completion: str, answer: Any, /, **row: Any) -> float:
        deadline = time.monotonic() + self.total_timeout
        tests, text = read_tests(answer, row), after_reasoning(completion) or ""
        if isinstance(tests, StdioTests):
            return float(self._prints(self._program(text), tests, deadline))
        if isinstance(tests, CallTests):
            return float(self._returns(self._program(text, [tests.name]), tests, deadline))
        tests.check_imports(self.site_packages)
        program = self._program(text, tests.names, tests.starter)
        return float(self._satisfies(program, tests, deadline))

    def _program(self, text: str, names: Sequence[str] = (), starter: str = "") -> str:
        program, earlier, later = program_in(text, names, starter)
        if not (program and (earlier or later)):
            return program
        with self.session() as session:
            blocks = ascii((program, earlier, later, list(names)))
            run = session.run(_COMPLETER, blocks, min(self.timeout, self.total_timeout))
        return run.stdout if run.ok else program

    def _prints(self, program: str, tests: StdioTests, deadline: float) -> bool:
        if not program:
            return False
        prelude = prelude_for(program)
        with self.session() as session:
            for stdin, expected in tests.pairs:
                timeout = min(self.timeout, deadline - time.monotonic())
                if timeout <= 0:
                    return False
                run = session.run(program, stdin, timeout, prelude)
                if not (run.ok and tests.accepts(run.stdout, expected)):
                    return False
        return True

    def _returns(self, program: str, tests: CallTests, deadline: float) -> bool:
        prelude = prelude_for(program)
        jobs = (("calls", tests.name, calls) for calls in tests.readings)
        return bool(program) and any(self.passes(program, prelude, job, deadline) for job in jobs)

    def _satisfies(self, program: str, tests: ScriptTests, deadline: float) -> bool:
        prelude = f"{prelude_for(program)}\n{tests.helpers}"
        job = tests.runner, tests.sources, tests.names
        return bool(program) and self.passes(program, prelude, job, deadline)


def program_in(
    text: str, names: Sequence[str] = (), starter: str = ""
) -> tuple[str, list[str], list[str]]:
    """A reply's main block of code, the blocks before it, and those after it.

    It is the last that defines one of `names`, or with no names the last that reads input, so an
    example of its use may follow a solution. If no block does, it is the last of all. A block that
    is only the body of `starter`'s last function is joined to that. The search takes time that is
    linear in the text's length.
    """
    found = list(_blocks(text))
    marked = [block for language, block in found if language in _PYTHON]
    unmarked = [block for language, block in found if not language]
    _, is_tagged, tagged = text.rpartition("<answer>")
    blocks = marked or unmarked or [tagged.partition("</answer>")[0] if is_tagged else text]
    solutions = [at for at, block in enumerate(blocks) if _is_solution(block, names)]
    blocks = list(map(textwrap.dedent, blocks))
    at = solutions[-1] if solutions else len(blocks) - 1
    program = blocks[at].strip()
    if starter and program and not solutions:
        is_indented = blocks[at].lstrip("\r\n").startswith((" ", "\t"))
        body = blocks[at] if is_indented else textwrap.indent(blocks[at], "    ")
        program = f"{starter.rstrip()}\n{body}"
    return program, blocks[:at], blocks[at + 1 :]


def _is_solution(block: str, names: Sequence[str]) -> bool:
    if not names:
        return bool(_READS_INPUT.search(block))
    return any((match[1] or match[2]) in names for match in _DEFINED.finditer(block))


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each fenced block's language and code. A reply may stop short of the closing fence."""
    lines = iter(text.split("\n"))
    for line in lines:
        fence, language = _opening(line)
        if not fence:
            continue
        code, before_tag = [], f"{fence}</"
        for inner in lines:
            # The closing fence starts a line or ends one.
            if inner.lstrip().startswith(fence):
                break
            if inner.rstrip().endswith(fence) or before_tag in inner:
                code.append(inner.rpartition(fence)[0])
                break
            code.append(inner)
        if code:
            yield language, "\n".join(code)


def _opening(line: str) -> tuple[str, str]:
    """The fence that this line opens, if any, and its language."""
    before, fence, after = line.rpartition("```")
    if fence:
        fence += before[len(before.rstrip("`")) :]
    elif line.lstrip().startswith("~~~"):
        after = line.lstrip().lstrip("~")
        fence = line.lstrip().removesuffix(after)
    language = _LANGUAGE.match(after)
    assert language
    return ("", "") if "`" in after else (fence, language[1].lower())


def prelude_for(program: str) -> str:
    """Imports of just those provided names that the program mentions, as all would take long."""
    imports = _imports()
    lines = [imports[name] for name in sorted(imports.keys() & _NAME.findall(program))]
    return "\n".join([f"__import__('sys').setrecursionlimit({_RECURSION_LIMIT})", *lines])


@cache
def _imports() -> dict[str, str]:
    imports = {name: f"from sys import {name}" for name in _FROM_SYS}
    for title in _PROVIDED:
        module = importlib.import_module(title)
        for name in getattr(module, "__all__", dir(module)):
            if not name.startswith("_") and not hasattr(builtins, name):
                imports[name] = f"from {title} import {name}"
    return imports | {
        title: f"import {title}" for title in (*_PROVIDED, "sys", "time", "fractions")
    }
