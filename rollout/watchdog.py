"""Notices a workflow that blocks the event loop, on which no timeout can then fire.

On a process's main thread a signal interrupts the blocking code, and its task fails. Code that
cannot be interrupted ends the process. A controller's loop is another thread, of the user's own
process, and can be neither interrupted nor restarted: there a warning shows the line.
"""

import asyncio
import faulthandler
import logging
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar
from weakref import WeakSet

from rollstream.schemas.config import Config
from rollstream.schemas.errors import TaskError

T = TypeVar("T")

# The watching thread counts its own ticks, so time in which the process was stopped is left out.
TICKS = 8

_interruptions_of_this_task: ContextVar[list[TaskError]] = ContextVar("interruptions")
_interruptions_in_process = 0

log = logging.getLogger(__name__)


def interruptions() -> int:
    """How often the loop has been blocked so far. That time is no episode's own."""
    return _interruptions_in_process


def has_blocked() -> bool:
    """Whether the present `interruptible` attempt has blocked the loop."""
    return bool(_interruptions_of_this_task.get(None))


async def interruptible(attempt: Callable[[], Awaitable[T]]) -> T:
    """Awaits `attempt()`, and raises TaskError if the watchdog had to interrupt it.

    If it fails after some other task has blocked the loop, it is tried again, since that block
    may have used up its time.
    """
    own: list[TaskError] = []
    token = _interruptions_of_this_task.set(own)
    try:
        while True:
            before = _interruptions_in_process
            try:
                return await attempt()
            except TaskError:
                if own:
                    raise own[0] from None
                if _interruptions_in_process == before:
                    raise
    finally:
        _interruptions_of_this_task.reset(token)


class Watchdog:
    """Watches the event loop on which `run` is awaited, from a thread of its own."""

    def __init__(self, config: Config) -> None:
        self._episode_timeout = min(each.episode_timeout for each in config.rollout.variants)
        self._limit = self._stall_timeout = config.run.stall_timeout
        self._can_interrupt = False
        self._missed_ticks = 0
        self._interrupted: WeakSet[asyncio.Task[object]] = WeakSet()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        # Python runs signal handlers on the main thread alone.
        self._can_interrupt = threading.current_thread() is threading.main_thread()
        if self._can_interrupt:
            self._limit = min(self._episode_timeout, 3 * self._stall_timeout)
            signal.signal(signal.SIGUSR1, self._interrupt)
        done = threading.Event()
        arguments = threading.get_ident(), done
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()
        try:
            while True:
                self._missed_ticks = 0
                self._postpone_exit()
                await asyncio.sleep(min(1, self._limit / TICKS))
        finally:
            done.set()
            if self._can_interrupt:
                faulthandler.cancel_dump_traceback_later()

    def _postpone_exit(self) -> None:
        """Code that no signal interrupts ends the process, with the stack that shows where."""
        if self._can_interrupt:
            faulthandler.dump_traceback_later(4 * self._stall_timeout + 1, file=2, exit=True)

    def _watch(self, loop_thread: int, done: threading.Event) -> None:
        while not done.wait(self._limit / TICKS):
            self._missed_ticks += 1
            if self._can_interrupt and self._missed_ticks > TICKS:
                signal.pthread_kill(loop_thread, signal.SIGUSR1)
            elif self._missed_ticks == TICKS + 1:
                log.warning("%s", self._complaint(sys._current_frames().get(loop_thread)))

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        """The signal's handler. It runs inside the code that blocks, and so in its context."""
        global _interruptions_in_process
        if self._missed_ticks <= TICKS:  # The loop has come back, or someone else sent the signal.
            return
        self._missed_ticks = 0
        own = _interruptions_of_this_task.get(None)
        if own is None or not (task := asyncio.current_task()):
            return
        # The next episode may block in its turn. One that catches the error gets no more time.
        if task not in self._interrupted:
            self._interrupted.add(task)
            self._postpone_exit()
        _interruptions_in_process += 1
        own.append(TaskError(self._complaint(frame)))
        raise own[-1]

    def _complaint(self, frame: FrameType | None) -> str:
        stack = "".join(traceback.format_stack(frame, limit=3)).rstrip()
        return (
            f"The workflow blocked the event loop for over {self._limit:g} seconds, while all "
            "rollouts waited. In an `async def`, run blocking code with `asyncio.to_thread`. "
            f"It was at:\n{stack}"
        )
