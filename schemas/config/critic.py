"""The `[critic]` section."""

from pathlib import Path
from typing import Self

from msgspec.structs import replace

from rollstream.schemas.config.learner import UpToOne
from rollstream.schemas.config.section import (
    RL_ONLY,
    IdleWhile,
    Natural,
    NonNegative,
    Positive,
    Section,
    anchor_model,
)

NEEDS_GAE = IdleWhile('learner.advantage is not "gae"', lambda config: not config.has_critic)
# The critic has a new head to fit, and its mistakes reach the policy only as noise.
LR_FACTOR = 5


class CriticConfig(Section, frozen=True):
    """The value model that `learner.advantage = "gae"` trains beside the policy."""

    marks = (RL_ONLY, NEEDS_GAE)

    path: str = ""
    """A Hugging Face id, `ID@REVISION` or a folder, with the policy's vocabulary: a language model,
    a reward model or an exported critic. Default: the policy's initial weights."""
    lora_rank: Natural | None = None
    """Train an adapter of this rank, or with 0 all weights. Default: `learner.lora_rank`."""
    lr: NonNegative | None = None
    """Its peak learning rate. Default: 5 times `learner.lr`."""
    warmup_steps: Natural = 0
    """The critic's first steps, in which the policy stays as it is."""
    value_clip: Positive | None = None
    """How far a batch's updates may move a value towards its target. Default: no limit."""
    discount: UpToOne = 1.0
    """GAE's gamma, for each sampled token."""
    gae_lambda: UpToOne = 1.0
    """GAE's lambda. 1 relies on the rewards that followed, and 0 on the next token's value."""

    def relative_to(self, folder: Path) -> Self:
        """This section with its path made absolute."""
        return replace(self, path=anchor_model(self.path, folder))
