"""How many of its threads the embedded server uses, given what else the cores have to do.

A second thread speeds a decoding step up by only a third. That is worth an idle core, and not one
on which the learner could train.
"""

import os
import sys
import time

import psutil
import torch

# Seconds between two looks. Linux counts a core's time in hundredths.
INTERVAL = 0.25
# A core counts as idle while others use less than this share of it.
LIGHT_USE = 0.25


class ThreadCount:
    """Uses a thread for each core that others leave idle, but at least half of its threads."""

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
        self._looked, self._unclaimed = time.monotonic(), self._idle_or_ours()

    def adjust(self) -> None:
        """Call it between steps, on the thread that runs the model."""
        now = time.monotonic()
        if now - self._looked < INTERVAL:
            return
        unclaimed = self._idle_or_ours()
        free = (unclaimed - self._unclaimed) / (now - self._looked)
        self._looked, self._unclaimed = now, unclaimed
        count = max(1, self._most // 2, min(self._most, int(free + LIGHT_USE)))
        if count != torch.get_num_threads():
            torch.set_num_threads(count)

    def _idle_or_ours(self) -> float:
        """The seconds of our cores' time so far that no other process has used."""
        times = enumerate(psutil.cpu_times(percpu=True))
        idle = sum(each.idle for core, each in times if not self._cores or core in self._cores)
        return idle + time.process_time()
