"""Tests that are Python: lines of asserts, HumanEval's `check`, and files for pytest."""

import ast
import builtins
import importlib.util
import re
import reprlib
import sys
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from rollstream.rollout.rewards.code_helpers import free_names
from rollstream.sandbox.checker import PROGRAM_MODULES
from rollstream.schemas.errors import TaskError

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_START_OF_CODE = re.compile(r"\A|\b(?:from|import|def|class) \w")
_OWN_RUNNER = re.compile(r"^(?:unittest|pytest)\.main\([^()\n]*\)", re.MULTILINE)
_NEEDS_PYTEST = re.compile(r"pytest|unittest|yield|setup|teardown")
# Tests often leave these to the solution's imports. From there they could be anything.
_USUAL_IMPORTS = {
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict")},
    **{name: f"from collections import {name}" for name in ("defaultdict", "deque")},
    **{name: f"from typing import {name}" for name in ("Any", "Dict", "List", "Optional", "Tuple")},
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "isclose": "from math import isclose",
    "np": "import numpy as np",
    "pytest": "import pytest",
}


class ScriptTests(NamedTuple):
    """Tests that pass if they run to their end, or if pytest passes them."""

    runner: str
    """Either "script" or "pytest"."""
    sources: list[str]
    """They run in turn, in one module."""
    names: list[str]
    """What the tests take from the program."""
    imports: set[str]
    starter: str
    """The start of the program, which a reply may continue."""
    helpers: str
    """The starter without the function to write. Tests and program each run their own copy."""
    is_self_contained: bool
    """It needs no name but built-in ones, so it may be a solution and no test."""

    def check_imports(self, site_packages: bool) -> None:
        """Raises TaskError, since a failed import of the tests would count against the program."""
        present = {*sys.stdlib_module_names, "numpy", "pytest", *PROGRAM_MODULES}
        for name in sorted(self.imports - present):
            if not importlib.util.find_spec(name):
                raise TaskError(
                    f"got tests that import {name}, which is not installed. "
                    f"They can import the reply's program as {PROGRAM_MODULES[0]}"
                )
            if not site_packages:
                raise TaskError(f"got tests that import {name}. Set site_packages = true")


def read_script(source: str, setup: str, entry_point: str, prompt: str) -> ScriptTests:
    """`setup` runs first. Raises SyntaxError, and TaskError for tests that would judge nothing."""
    source = _OWN_RUNNER.sub("pass", source)
    starter = _starter(prompt, entry_point) if entry_point else []
    helpers = "\n".join(map(ast.unparse, starter[:-1]))
    calls, is_pytest = _calls_to_add(source, entry_point)
    sources = [helpers, setup, source, calls]
    whole = ast.Module([node for each in sources for node in ast.parse(each).body], [])
    if not is_pytest:
        _require_running_assert(whole, source)

    free = free_names(sources)
    usual = _usual_imports(whole)
    first_lines = [usual[name] for name in sorted(free & usual.keys())]
    in_tests = [line for node in ast.walk(whole) for line in _lines_of_test(node)]
    imports = _imported([*ast.parse("\n".join(first_lines)).body, *whole.body, *in_tests])
    names = {name for name in free - usual.keys() - {*dir(builtins)} if not name.startswith("__")}
    names |= _taken_from_program(whole)
    is_self_contained = not (names or entry_point or imports & {*PROGRAM_MODULES})
    # The function under test may have a built-in's name, as in `assert sum(10, 15) == 6`.
    tested = _first_call(whole) if is_self_contained else entry_point
    if tested in free:
        first_lines.append(f"from {PROGRAM_MODULES[0]} import {tested}")
        names.add(tested)
    elif tested and is_self_contained:
        raise TaskError(
            f"got tests that have their own {tested}, and never use the reply's program. "
            f"They can import it as {PROGRAM_MODULES[0]}"
        )
    if not is_pytest and "pytest" in imports | _imported(ast.walk(whole)):
        # A script that uses `pytest.raises` or `pytest.approx`.
        is_pytest = True
        sources = ["__name__ = '__main__'", *sources, "def test_script_ended(): pass"]
    return ScriptTests(
        runner="pytest" if is_pytest else "script",
        sources=["\n".join(first_lines), *sources],
        names=sorted(names),
        imports=imports,
        starter="\n".join(map(ast.unparse, starter)),
        helpers=helpers,
        is_self_contained=is_self_contained,
    )


def _starter(prompt: str, entry_point: str) -> list[ast.stmt]:
    """The prompt's Python up to the function to write. A template may have put words around it."""
    for start in islice(_START_OF_CODE.finditer(prompt), 50):
        kept: list[ast.stmt] = []
        for node in _leading_python(prompt[start.start() :]):
            if isinstance(node, (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign)):
                kept.append(node)
            if getattr(node, "name", "") == entry_point:
                return kept
    return []


def _leading_python(text: str) -> list[ast.stmt]:
    """The statements before the first line that is not Python."""
    lines = text.split("\n")
    while lines:
        try:
            return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            del lines[min(error.lineno or 1, len(lines)) - 1 :]
    return []


def _calls_to_add(source: str, entry_point: str) -> tuple[str, bool]:
    """Lines that call the tests which the source only defines, and whether pytest must do that."""
    tree = ast.parse(source)
    mentioned = _mentioned(tree)
    uncalled = [
        node
        for node in tree.body
        if isinstance(node, _DEFINITIONS)
        and (node.name not in mentioned or getattr(node, "bases", None))
    ]
    calls = [f"check({entry_point})" for node in uncalled if entry_point and node.name == "check"]
    tests = list(filter(_is_test, uncalled))
    # Starting pytest takes far longer than most tests, and plain functions do not need it.
    is_plain = "assert " in source and not _NEEDS_PYTEST.search(source)
    if tests and not (is_plain and all(map(_is_plain_function, tests))):
        return "\n".join(calls), True
    return "\n".join([*calls, *(f"{node.name}()" for node in tests)]), False


def _is_test(definition: ast.stmt) -> bool:
    inside = definition.body if isinstance(definition, ast.ClassDef) else [definition]
    return any(isinstance(node, _FUNCTIONS) and node.name.startswith("test") for node in inside)


def _lines_of_test(node: ast.AST) -> list[ast.stmt]:
    if isinstance(node, _FUNCTIONS) and (node.name.startswith("test") or node.name == "check"):
        return node.body
    return []


def _is_plain_function(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef) and not (node.decorator_list or ast.unparse(node.args))


def _mentioned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _usual_imports(tree: ast.Module) -> dict[str, str]:
    """For each name that the tests may use without importing it, the line that imports it."""
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    modules = {each.id for each in owners if isinstance(each, ast.Name)} & sys.stdlib_module_names
    return {name: f"import {name}" for name in modules} | _USUAL_IMPORTS


def _require_running_assert(tree: ast.Module, source: str) -> None:
    if not any(isinstance(node, ast.Assert) for node in ast.walk(tree)):
        raise TaskError(f"found no assert in the tests {reprlib.repr(source)}")
    unreached = {node.name: node for node in tree.body if isinstance(node, _DEFINITIONS)}
    reached: list[ast.AST] = [node for node in tree.body if not isinstance(node, _DEFINITIONS)]
    while reached:
        statement = reached.pop()
        if any(isinstance(node, ast.Assert) for node in ast.walk(statement)):
            return
        reached += [unreached.pop(name) for name in _mentioned(statement) & unreached.keys()]
    raise TaskError(
        "got tests that are only defined. Add the line that calls them, or an entry_point column"
    )


def _imported(nodes: Iterable[ast.AST]) -> set[str]:
    """The packages that these nodes import, whatever the nodes inside them do."""
    body = list(nodes)
    modules = [each.name for n in body if isinstance(n, ast.Import) for each in n.names]
    modules += [n.module for n in body if isinstance(n, ast.ImportFrom) and n.module]
    return {module.partition(".")[0] for module in modules}


def _taken_from_program(tree: ast.Module) -> set[str]:
    """The names in `from solution import name` and `solution.name`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in PROGRAM_MODULES:
            names |= {each.name for each in node.names} - {"*"}
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in PROGRAM_MODULES:
            names.add(node.attr)
    return {name for name in names if not name.startswith("__")}


def _first_call(tree: ast.Module) -> str:
    """The function that the first assert calls first."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            calls = [each for each in ast.walk(node.test) if isinstance(each, ast.Call)]
            calls.sort(key=lambda call: (call.end_lineno or 0, call.end_col_offset or 0))
            return getattr(calls[0].func, "id", "") if calls else ""
    return ""
