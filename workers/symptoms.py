"""Signs that a run is going wrong, each told with its likely cause."""

import logging
from typing import Any

from pipeline.batches import Outcome
from pipeline.log import order
from schemas.config import Config
from schemas.errors import RollstreamError
from schemas.messages import Failure, Group

log = logging.getLogger(__name__)


class Symptoms:
    def __init__(self, config: Config, replayed_until: str) -> None:
        self.config = config
        self._replayed_until = order(replayed_until)
        self._failures = self._failure_streak = self._filtered_streak = 0

    def observe_entry(self, entry_id: str, outcome: Outcome, entry: Group | Failure) -> None:
        # A streak that stopped the run must not stop it again once its cause is mended.
        if order(entry_id) <= self._replayed_until:
            return
        if isinstance(entry, Failure):
            return self._observe_failure(entry)
        self._failure_streak = 0
        self._filtered_streak = self._filtered_streak + 1 if outcome == "filtered" else 0
        batches, rest = divmod(self._filtered_streak, max(4, self.config.learner.groups_per_step))
        if batches >= 4 and not rest and _is_power_of_two(batches):
            log.warning(
                "The last %d groups were all filtered, because all replies in each had the same "
                "reward (in the last, %g). Such groups teach nothing. The task may be too easy or "
                "too hard, replies may be cut off by rollout.max_tokens, or the reward may not "
                "read them: try it with `rollstream score`.",
                self._filtered_streak,
                entry.trajectories[0].reward,
            )

    def _observe_failure(self, failure: Failure) -> None:
        self._failures += 1
        self._failure_streak += 1
        if self._failure_streak >= self.config.rollout.max_failure_streak:
            raise RollstreamError(
                f"{self._failure_streak} tasks in a row failed. The last: {failure.reason}\n"
                "Once the cause is mended, `rollstream requeue` gives them another attempt."
            )
        if _is_power_of_two(self._failures):
            log.warning(
                "Task %s failed (%d so far): %s", failure.task_id, self._failures, failure.reason
            )

    def observe_step(self, metrics: dict[str, Any]) -> None:
        if metrics["skipped"]:
            log.warning("Step %d made no update: %s.", metrics["step"], metrics["skipped"])


def _is_power_of_two(count: int) -> bool:
    return count.bit_count() == 1
