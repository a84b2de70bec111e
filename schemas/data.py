"""The `[data]` section."""

from pathlib import Path
from typing import Self

from msgspec.structs import replace

from schemas.section import Count, NonNegative, Section


class DataConfig(Section, frozen=True):
    """Where prompts come from and how rows are read."""

    train: list[str] = []
    """Sources to train on. The run ends with them. Empty: wait for `enqueue`."""
    eval: list[str] = []
    """Held-out sources, which are scored and never trained on."""
    epochs: Count = 1
    """Passes over each source."""
    shuffle: bool = True
    """Order each epoch at random, from `run.seed`."""
    weights: dict[str, NonNegative] = {}
    """Share of the prompts by source name; an unlisted source has 1. Empty: by size."""

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""
        return replace(
            self,
            train=[str(folder / path) for path in self.train],
            eval=[str(folder / path) for path in self.eval],
        )
