"""Cuts the log into batches. What a batch holds depends on the log alone, never on timing."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pipeline.log import Log, Logged
from schemas.messages import End, Failure, Group

Outcome = Literal["trained", "filtered", "requeued", "failed"]


@dataclass
class Cut:
    """A batch's groups, with the entries between them that were passed over."""

    position: str
    entries: list[tuple[Outcome, Group | Failure]] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    size: int = 0


class BatchReader:
    def __init__(
        self,
        log: Log,
        position: str,
        observe: Callable[[str, Outcome, Group | Failure], None] = lambda *_: None,
    ) -> None:
        self.log = log
        self.observe = observe
        self._cut = Cut(position)
        self._unjudged: deque[Logged] = deque()

    async def poll(self, groups: int, usable: Callable[[Group], bool], wait: float) -> Cut | None:
        """The next batch, or None if it is still short after the log was quiet for `wait` seconds.

        At the end of the data a batch comes short, and then one comes with no entries at all.
        """
        cut = self._cut
        while len(cut.groups) < groups:
            if not self._unjudged:
                self._unjudged.extend(await self.log.read(cut.position, wait))
            if not self._unjudged:
                if not await self.log.end(cut.position, mark=bool(cut.entries)):
                    return None
                if not cut.entries:
                    break
                continue
            cut.position, entry, size = self._unjudged.popleft()
            cut.size += size
            if isinstance(entry, End):
                if cut.entries:
                    break
                continue
            outcome = await self._judge(cut.position, entry, usable)
            cut.entries.append((outcome, entry))
            if outcome == "trained" and isinstance(entry, Group):
                cut.groups.append(entry)
            self.observe(cut.position, outcome, entry)
        self._cut = Cut(cut.position)
        return cut

    async def _judge(
        self, entry_id: str, entry: Group | Failure, usable: Callable[[Group], bool]
    ) -> Outcome:
        if isinstance(entry, Failure):
            return "failed"
        if entry.filtered:
            return "filtered"
        if entry_id not in self.log.requeued and usable(entry):
            return "trained"
        await self.log.requeue(entry_id, entry.task_id)
        return "requeued"
