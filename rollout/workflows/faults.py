"""Says in one line what went wrong in the user's code."""

import math
import reprlib
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import schemas
from schemas.errors import InputError, TaskError
from schemas.imports import load

_OURS = (f"{Path(__file__).parents[1]}/", f"{Path(schemas.__file__).parent}/", "<frozen")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LONGEST = 500


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """The exception, and the last line that ran of the user's own files or else of a library."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_OURS)]
    found = [frame for frame in theirs if not frame.filename.startswith(_LIBRARIES)] or theirs
    text = f"{type(error).__name__}: {error}"
    text = text if len(text) <= _LONGEST else text[:_LONGEST] + "…"
    # It may quote the model, control characters included.
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return f"{text} ({found[-1].filename}, line {found[-1].lineno})" if found else text


def finite_reward(value: Any, giver: str) -> float:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TaskError(f"{giver} gave the reward {reprlib.repr(value)}, not a finite number.")


def load_callable(reference: str, key: str) -> Any:
    try:
        found = load(reference, key)
    except (InputError, SystemExit) as error:
        cause = error if isinstance(error, SystemExit) else error.__cause__
        if cause is None:
            raise
        raise InputError(f"{key}: importing {reference} raised {describe(cause)}.") from None
    if not callable(found):
        raise InputError(f"{key}: {reference} is {reprlib.repr(found)}, which cannot be called.")
    return found
