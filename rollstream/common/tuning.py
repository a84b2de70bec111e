"""Settings of a whole process: its limits, its garbage collector and its priority."""

import atexit
import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NICENESS_VARIABLE = "ROLLSTREAM_NICENESS"


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no limit, and then refuses more than 10,240.
    for wanted in (most, 10_240):
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def collect_less_often() -> None:
    """Runs the garbage collector less often. By default it is a fifth of importing torch."""
    gc.set_threshold(50_000, 20, 20)
    # Freeing torch's objects one by one would delay the end by a second.
    atexit.register(gc.freeze)


@contextmanager
def importing() -> Iterator[None]:
    """Spares the garbage collector all that the block makes, which must last anyway."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def give_way() -> None:
    """Lowers this process's priority, if its supervisor asks for that and the system allows it."""
    if niceness := os.getenv(NICENESS_VARIABLE):
        with suppress(OSError):
            # The group, since for a process Linux would change only one of its threads.
            os.setpriority(os.PRIO_PGRP, 0, int(niceness))
            # Linux may divide the time among sessions first, and each child has its own.
            Path("/proc/self/autogroup").write_text(niceness)
