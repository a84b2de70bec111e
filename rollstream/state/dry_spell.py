"""Notices that a run has stopped getting groups that teach anything, as with a broken reward."""

import time
from collections import Counter

from rollstream.common.text import redacted_output
from rollstream.schemas.config import Config
from rollstream.schemas.messages import Failure, Group
from rollstream.state.diagnostics import WHY_FILTERED

# A spell that has lasted this long is told once it has the fewest groups and is unlikely, by the
# run's earlier groups, or else once it has many. So a slow reward is found as soon as a quick one.
LONG_SECONDS = 20.0
FEWEST, MANY = 3, 16
UNLIKELY = 0.001
# From this chance down, a spell is reason enough to give no advice on speed.
SUSPECT = 0.05


class DrySpell:
    """The groups since the last one that could teach something."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.warning = ""
        self._earlier, self._kinds = Counter[str](), Counter[str]()
        """How many groups were of each kind before the spell, and in it."""
        self._chance = 0.0
        """How likely a healthy run is to have this spell. No run is healthy before its first."""
        self._began: float | None = None
        self._reward: float | None = None
        self._reason = ""

    def __len__(self) -> int:
        return self._kinds.total()

    @property
    def is_suspect(self) -> bool:
        return self._chance < SUSPECT

    def add(self, entry: Group | Failure) -> None:
        now, kind = time.monotonic(), self._kind_of(entry)
        if isinstance(entry, Failure):
            self._reason = entry.reason
        else:
            self._reward = entry.trajectories[0].reward
        if kind == "useful":
            self._earlier.update(self._kinds + Counter([kind]))
            self._kinds, self._chance, self._began, self.warning = Counter(), 1.0, now, ""
            return
        self._kinds[kind] += 1
        self._chance *= (self._earlier[kind] + 1) / (self._earlier.total() + 2)
        if self._began is None:
            self._began = now
        is_long = now - self._began >= LONG_SECONDS
        is_unlikely = len(self) >= (FEWEST if self._chance < UNLIKELY else MANY)
        if (is_long and is_unlikely) or len(self) >= max(
            32, 4 * self.config.learner.groups_per_step
        ):
            self.warning = self._in_words()

    def _kind_of(self, entry: Group | Failure) -> str:
        if isinstance(entry, Failure):
            return "failed"
        if entry.filtered:
            return "filtered"
        # With a critic, or with no filter, steps go on under a reward that is always the same.
        rewards = {each.reward for each in entry.trajectories}
        is_constant = len(rewards) == 1 and self._reward in (None, *rewards)
        return "constant" if is_constant and self._learns_from_reward(entry) else "useful"

    def _learns_from_reward(self, group: Group) -> bool:
        """Whether only the episodes' rewards say what is good in this group."""
        config, learner = self.config, self.config.learner
        has_own_code = ":" in learner.loss or ":" in learner.advantage
        has_other_signal = config.teacher.of(group.row.source).url or learner.loss == "sft"
        # A group that passes the filter with equal sums has unequal turns or parts.
        has_passed_filter = learner.filter_zero_variance and not config.has_critic
        return not (has_own_code or has_other_signal or has_passed_filter)

    def _in_words(self) -> str:
        failed, count = self._kinds["failed"], len(self)
        if 2 * failed >= count:
            return (
                f"{'All' if failed == count else failed} of the last {count} tasks failed, and "
                f"none gave anything to train. The last failure: {redacted_output(self._reason)}"
            )
        others = f", but for {failed} that failed" if failed else ""
        if self._kinds["constant"]:
            return (
                f"Every reply of the last {count} groups had the reward {self._reward:g}{others}. "
                "If the task is not that easy or hard, try the reward with `rollstream score`."
            )
        return (
            f"The last {count} groups were all filtered{others}, the latest at a reward of "
            f"{self._reward:g}. {WHY_FILTERED}"
        )
