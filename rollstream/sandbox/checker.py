"""Runs tests in the program's parent, which the program cannot read."""

from __future__ import annotations

import marshal
import os
import sys
from _signal import ITIMER_REAL, SIGALRM, setitimer, signal

from rollstream.sandbox.remote import OPERATIONS, Peer, Remote

TYPE_CHECKING = False  # Every program would wait for `typing`.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

TOLERANCE = 1e-6
PROGRAM_MODULES = ("solution", "main")
"""The names under which tests can import the program."""


class ProgramPeer(Peer):
    """Calls the program from the tests. Each call gets `timeout` seconds, and prints here too."""

    def __init__(self, reading: int, writing: int, stdout: int, timeout: float) -> None:
        guarded = {"getattr": _if_public(getattr), "setattr": _if_public(setattr)}
        super().__init__(reading, writing, OPERATIONS | guarded)
        self._stdout, self._repeated, self._timeout = stdout, 0, timeout
        signal(SIGALRM, lambda *_: os._exit(1))

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        setitimer(ITIMER_REAL, self._timeout)
        try:
            return super().ask(operation, *args, **kwargs)
        finally:
            setitimer(ITIMER_REAL, 0)
            while printed := os.pread(self._stdout, 2**16, self._repeated):
                self._repeated += len(printed)
                sys.stdout.write(printed.decode(errors="replace"))


def _if_public(access: Callable[..., Any]) -> Callable[..., Any]:
    """Limits access to public attributes, so that a program cannot reach the tests' internals."""

    def guarded(owner: Any, name: str, /, *value: Any) -> Any:
        # Functions, generators, frames, classes and modules are all of built-in types.
        if type(name) is not str or name.startswith("_") or type(owner).__module__ == "builtins":
            raise AttributeError(name)
        return access(owner, name, *value)

    return guarded


def passes(peer: ProgramPeer, kind: str, *tests: Any) -> bool:
    """Runs the tests. `kind` is "calls", "script" or "pytest", and `tests` are its arguments."""
    _import_only_what_is_installed()
    try:
        program = peer.ask("load")
        if not isinstance(program, Remote):
            return False
        if kind == "calls":
            return _run_calls(peer, program, *tests)
        if kind == "pytest":
            return _run_pytest(_tests_module(program, "test_solution", *tests))
        _tests_module(program, "__main__", *tests)
        return True
    except BaseException:
        return False


def _import_only_what_is_installed() -> None:
    """Tests often put the working folder on `sys.path`, and the program can write there."""
    installed, finder_for = tuple(sys.path), sys.path_hooks[-1]

    def finder_if_installed(folder: str) -> Any:
        if not folder.startswith(installed):
            raise ImportError(folder)
        return finder_for(folder)

    sys.path_hooks[:] = [finder_if_installed]


def _run_calls(
    peer: Peer, program: Remote, name: str, calls: list[tuple[list[Any], list[Any]]]
) -> bool:
    """Each call is its arguments, and the results that are accepted."""
    is_method = hasattr(getattr(program, "Solution", None), name)
    for arguments, accepted in calls:
        function = getattr(program.Solution() if is_method else program, name)
        # Arguments can be very large, and marshal is fast. Only the program has to trust it.
        result = peer.ask("apply", function, marshal.dumps(arguments))
        if not any(_matches(result, expected) for expected in accepted):
            return False
    return True


def _matches(result: Any, expected: Any) -> bool:
    """`expected` comes from JSON, which has no tuples, and only text as keys."""
    if type(result).__module__ == "numpy":
        result = result.tolist()
    if isinstance(expected, list | tuple):
        is_alike = isinstance(result, list | tuple) and len(result) == len(expected)
        return is_alike and all(map(_matches, result, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict) or len(result) != len(expected):
            return False
        found = {_as_json_key(key): value for key, value in result.items()}
        wanted = {_as_json_key(key): value for key, value in expected.items()}
        return found.keys() == wanted.keys() and all(_matches(found[k], wanted[k]) for k in wanted)
    if isinstance(expected, float) and isinstance(result, int | float):
        return is_close(result, expected)
    if isinstance(expected, str) and isinstance(result, int) and not -(2**63) <= result < 2**64:
        # A row holds such an integer as text.
        return str(result) == expected
    return bool(result == expected)


def _as_json_key(key: Any) -> str:
    if key is None:
        return "null"
    return str(key).lower() if isinstance(key, bool) else str(key)


def is_close(found: float, expected: float) -> bool:
    """Within the absolute or relative error that contests allow."""
    allowed = TOLERANCE * max(1.0, abs(expected))
    return found == expected or abs(found - expected) <= allowed < float("inf")


def _tests_module(program: Remote, title: str, sources: list[str], names: list[str]) -> Any:
    """Runs the sources in a module that has `names` from the program, and nothing else of it."""
    solution = type(sys)(PROGRAM_MODULES[0])
    present = {name: getattr(program, name) for name in names if hasattr(program, name)}
    vars(solution).update(__getattr__=lambda name: getattr(program, name), __all__=list(present))
    sys.modules.update(dict.fromkeys(PROGRAM_MODULES, solution))
    module = sys.modules[title] = type(sys)(title)
    vars(module).update(present, __file__=f"/{title}.py")
    for source in sources:
        exec(compile(source, f"/{title}.py", "exec", dont_inherit=True), vars(module))
    return module


def start_pytest() -> None:
    """Runs a test, so that forks of this process find all of pytest loaded."""
    from contextlib import redirect_stdout

    module = type(sys)("test_nothing")
    vars(module).update(__file__="/test_nothing.py", test_nothing=lambda: None)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        if not _run_pytest(module):
            raise SystemExit("the installed pytest does not run in it")


def _run_pytest(module: Any) -> bool:
    """The tests are never a file, and pytest reads no settings, as the program shares `/tmp`."""
    from pathlib import Path

    import pytest

    passed = []

    class InMemory(pytest.Module):
        def _getobj(self) -> Any:
            return module

    class Plugin:
        def pytest_collection(self, session: pytest.Session) -> bool:
            file = InMemory.from_parent(session, path=Path(module.__file__))
            session.items = list(session.genitems(file))
            session.testscollected = len(session.items)
            return True

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            passed.append(report.when == "call" and report.passed)

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-c", os.devnull, "--rootdir=/", "--noconftest", "--assert=plain", "--capture=sys"]
    # Its header would look for packages' metadata, which the sandbox lacks.
    options += ["--quiet", "-x", "--tb=no", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    return pytest.main(options, [Plugin()]) == pytest.ExitCode.OK and any(passed)
