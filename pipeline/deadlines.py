"""Which groups a batch may take, if no untrained group is to outlive `learner.max_staleness`."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rollstream.schemas.messages import Group


class AgeBound(NamedTuple):
    floor: int
    """The oldest version whose tokens this batch may train. It rises by one with each step."""
    oldest_version: Callable[[Group], int]


class Deadlines:
    """For each untrained group, the number of steps by which it can still be put off.

    A task in flight counts with the oldest version that may have sampled it. If that is too
    cautious, the learner only waits longer. The most urgent group can always be taken.
    """

    def __init__(self, floor: int, in_flight: Mapping[str, int], logged: Mapping[str, int]) -> None:
        """Both give oldest versions: `in_flight` by task, and `logged` by entry."""
        self.in_flight = {task: max(0, oldest - floor) for task, oldest in in_flight.items()}
        self.logged = {id: oldest - floor for id, oldest in logged.items() if oldest >= floor}
        self._counts = Counter([*self.in_flight.values(), *self.logged.values()])

    def allows(self, entry_id: str, free: int, groups_per_step: int) -> bool:
        """Whether all that are more urgent still fit, if this takes one of `free` places."""
        urgent = 0
        for steps, count in sorted(self._counts.items()):
            if steps >= self.logged[entry_id]:
                break
            urgent += count
            if urgent > free - 1 + steps * groups_per_step:
                return False
        return True

    def remove(self, entry_id: str) -> None:
        if entry_id in self.logged:
            self._counts[self.logged.pop(entry_id)] -= 1

    def most_urgent_tasks(self) -> tuple[list[str], int]:
        """The tasks in flight that can be put off least, and by how many steps."""
        least = min(self.in_flight.values(), default=0)
        return sorted(task for task, steps in self.in_flight.items() if steps == least), least
