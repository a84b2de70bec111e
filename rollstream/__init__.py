"""Fully asynchronous reinforcement learning for language models, on a message queue."""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollstream.api import Enqueued, enqueue, load_config
    from schemas.errors import InputError, RollstreamError

__all__ = ["Enqueued", "InputError", "RollstreamError", "enqueue", "load_config"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `rollstream --help` loads none of it.
    if name in __all__:
        return getattr(importlib.import_module("rollstream.api"), name)
    raise AttributeError(f"module 'rollstream' has no attribute {name!r}")


def _refuse_shadows() -> None:
    for name in ("schemas", "pipeline", "rollout", "learner", "workers"):
        spec = importlib.util.find_spec(name)
        ours = Path(__file__).resolve().parents[1] / name / "__init__.py"
        if spec and spec.origin and Path(spec.origin).resolve() != ours:
            raise ImportError(
                f"{spec.origin} hides Rollstream's own `{name}` package. Rename it, or run your "
                "script with `python -P`."
            )


_refuse_shadows()
