"""What `import rollstream` offers."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from pipeline.backlog import Enqueued
from pipeline.sources import to_rows
from schemas.config import Config
from schemas.errors import InputError, RollstreamError
from schemas.loading import load_config
from workers import intake

__all__ = ["Enqueued", "InputError", "RollstreamError", "enqueue", "load_config"]

T = TypeVar("T")


def enqueue(
    config: Config | str | Path,
    rows: Iterable[Mapping[str, Any]],
    *,
    source: str = "default",
    epochs: int | None = None,
    close: bool = False,
) -> Enqueued:
    """Add rows, or a `datasets.Dataset`, to a run that is live or not yet started.

    Rows that the run already has from this `source` are not added again. With `close`, the run
    takes no more and ends when these are done.
    """
    config = config if isinstance(config, Config) else load_config(config)
    with intake.spooled(to_rows(rows, config.data, source)) as spool:
        return _wait_for(intake.enqueue(config, spool, epochs or config.data.epochs, close=close))


def _wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    # On a thread, since the caller's may be running an event loop, as a notebook's is.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
