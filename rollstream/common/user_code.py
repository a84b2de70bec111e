"""What rewards and workflows share: loading the user's code, and telling its faults in a line."""

import difflib
import math
import reprlib
import sysconfig
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rollstream.common.imports import load
from rollstream.common.limits import reward_fault
from rollstream.common.text import printable, redacted, redacted_output
from rollstream.schemas.errors import InputError, TaskError

_OURS = (f"{Path(__file__).parents[1]}/", "<frozen")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LONGEST = 600


def load_callable(reference: str, key: str) -> Any:
    try:
        found = load(reference, key)
    except (InputError, SystemExit) as error:
        cause = error if isinstance(error, SystemExit) else error.__cause__
        if cause is None:
            raise
        raise InputError(f"{key}: importing {reference} raised {describe(cause)}.") from None
    if not callable(found):
        raise InputError(f"{key}: {reference} is {reprlib.repr(found)}. Name a function.")
    return found


def not_built_in(key: str, kind: str, name: str, built_in: Collection[str]) -> InputError:
    (nearest,) = difflib.get_close_matches(name, built_in, n=1, cutoff=0)
    hint = f"{name}:function" if name.endswith(".py") else nearest
    return InputError(
        f'{key}: unknown {kind} {name!r}. Did you mean "{hint}"? Built in are '
        f'{", ".join(built_in)}; your own is "file.py:function" or "package.module:function".'
    )


def describe(error: BaseException, file: str = "") -> str:
    """The exception, and the last line that ran: in `file`, in the user's files, or anywhere."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_OURS)]
    found = (
        [frame for frame in theirs if frame.filename == file]
        or [frame for frame in theirs if not frame.filename.startswith(_LIBRARIES)]
        or theirs
    )
    try:
        text = one_line(f"{type(error).__name__}: {redacted_output(str(error)[: 10 * _LONGEST])}")
    except Exception:  # Its `__str__` is the user's code too.
        text = type(error).__name__
    return f"{text} ({printable(found[-1].filename)}, line {found[-1].lineno})" if found else text


def one_line(text: str) -> str:
    """Makes a message short and safe, as it may quote a whole reply or a password."""
    # Finding a password takes quadratic time in the worst case, so the text is cut first.
    text = redacted(text[: 10 * _LONGEST])
    return printable(text if len(text) <= _LONGEST else text[:_LONGEST] + "…")


def finite(value: Any) -> float | None:
    """The value as a finite float, or None. Text gives None even if it spells a number."""
    try:
        return float(value) if not isinstance(value, str) and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def finite_reward(value: Any, giver: str) -> float:
    number = finite(value)
    if number is None:
        raise TaskError(f"{giver} gave the reward {reprlib.repr(value)}, not a finite number.")
    if fault := reward_fault(number):
        raise TaskError(f"{giver} gave too large a value. {fault}")
    return number
