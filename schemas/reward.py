"""The `[reward]` section."""

from pathlib import Path
from typing import Self

from msgspec.structs import replace

from schemas.imports import anchor
from schemas.section import Count, Positive, Section


class RewardConfig(Section, frozen=True):
    """How replies are scored."""

    fn: str = "math"
    """A built-in name, `file.py:function` or `package.module:function`."""
    timeout: Positive = 30.0
    """Seconds that one call may run, not counting its wait for a process."""
    workers: Count = 1
    """Scorers that `train` starts."""
    processes: Count = 2
    """Child processes in which each scorer runs reward code."""

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""
        return replace(self, fn=anchor(self.fn, folder))
