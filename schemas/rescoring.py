"""Saved replies under another reward: what `rescore --json` prints and rescorings/ holds."""

from msgspec import Struct


class RescoredPoint(Struct):
    """The replies of one step or evaluation. Both means are over the same replies."""

    step: int
    old_reward: float | None
    new_reward: float | None
    """None if no reply could be scored."""
    replies: int = 0
    """How many the means are over."""
    unscored: int = 0
    """Replies that are left out, since the reward failed on them or their lines lack its input."""


class RescoredStep(RescoredPoint):
    flipped_share: float | None = None
    """The share of replies with a turn whose advantage changes its sign: negative, 0 or positive.

    None where a critic gives the advantages.
    """


class ChangedReply(Struct):
    step: int
    task_id: str
    episode: int
    source: str
    is_held_out: bool
    old_reward: float
    new_reward: float
    prompt: str
    completion: str
    """Both are shortened."""


class Rescoring(Struct):
    reward: str
    """The names of the new reward's parts, such as "math + length"."""
    steps: list[RescoredStep] = []
    held_out: list[RescoredPoint] = []
    parts_at: int | None = None
    """The first step from which the two rewards differ more than they did before."""
    checkpoint: str | None = None
    """The folder of the last checkpoint before that step."""
    command: str | None = None
    """The command that trains the new reward from there."""
    origin: str | None = None
    """If this is a branch whose rewards differ from its first step: the run that it began in."""
    most_changed: list[ChangedReply] = []
    live_rewards: dict[str, int] = {}
    """By source, how many replies keep the reward that their workflow gave them."""
    errors: dict[str, int] = {}
    """Why replies are unscored, and how many for each reason."""
    unsaved_steps: int = 0
    """Trained steps of which rollouts/ has nothing."""
