"""The time that an episode spends outside generation, which is in its tools and its workflow."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rollstream.rollout import watchdog
from rollstream.schemas.errors import TaskError


class EpisodeClock:
    """Calls `on_time_out` once it has run for `seconds`."""

    def __init__(self, seconds: float, on_time_out: Callable[[], None]) -> None:
        self._seconds_left, self._on_time_out = seconds, on_time_out
        self._loop = asyncio.get_running_loop()
        self._callers: dict[asyncio.Task[Any], bool] = {}
        """Those for which it is stopped, and whether each waits for the model."""
        self._is_over = False

    @property
    def waits_for_model(self) -> bool:
        return any(self._callers.values())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Times the block, and cancels the calls that are in flight when it ends."""
        self._start()
        try:
            yield
        finally:
            self._is_over = True
            self._alarm.cancel()
            for caller in self._callers:
                caller.cancel()

    @contextmanager
    def stopped(self, *, for_model: bool = True) -> Iterator[None]:
        """Stops the clock during a wait that is not the policy's doing, as through an outage."""
        if self._is_over:
            raise TaskError("The episode is over.")
        caller = asyncio.current_task()
        if caller is None or caller.get_loop() is not self._loop:
            raise TaskError("episode.chat and episode.generate need an `async def` workflow.")
        if not self._callers:
            self._alarm.cancel()
            if not self._was_blocked():
                self._seconds_left -= self._loop.time() - self._started
        self._callers[caller] = for_model
        try:
            yield
        finally:
            del self._callers[caller]
            if not self._callers and not self._is_over:
                self._start()

    def extend(self, seconds: float) -> None:
        """Gives a clock that has just run out this much more time."""
        self._seconds_left = seconds
        self._start()

    def _start(self) -> None:
        self._started, self._interruptions = self._loop.time(), watchdog.interruptions()
        self._alarm = self._loop.call_later(self._seconds_left, self._ring)

    def _ring(self) -> None:
        if self._was_blocked():
            self._start()
        else:
            self._on_time_out()

    def _was_blocked(self) -> bool:
        """Whether some workflow has held up the event loop since the clock last started."""
        return watchdog.interruptions() != self._interruptions
