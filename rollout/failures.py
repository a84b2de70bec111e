"""Tells why a sampler's episodes and tasks fail, as soon as they do."""

import logging

from rollstream.common.text import redacted_output

# Failures between two groups that succeed, from which on they are more than bad luck.
ALARMING = 16

log = logging.getLogger(__name__)


class Failures:
    def __init__(self) -> None:
        self._all_tries = 0
        self._tries = self._tasks = 0
        """Those since a task last succeeded."""
        self._reason, self._has_succeeded = "", False
        self.dry_spell = ""
        """For `status`: why a rollout worker's latest groups teach nothing."""

    def add_try(self, reason: str) -> None:
        self._all_tries += 1
        self._tries, self._reason = self._tries + 1, reason
        if self._all_tries.bit_count() == 1:  # The 1st, 2nd, 4th, 8th and so on.
            log.warning("An episode failed (%d so far): %s", self._all_tries, reason)

    def add_task(self, reason: str) -> None:
        """Notes a task's end. One that has succeeded has no reason."""
        if reason:
            self._tasks, self._reason = self._tasks + 1, reason
        else:
            self._tries, self._tasks, self._has_succeeded = 0, 0, True

    @property
    def warning(self) -> str:
        """For `status`, while nothing succeeds."""
        if max(self._tries, self._tasks) < (ALARMING if self._has_succeeded else 1):
            return ""
        counts = {"tasks": self._tasks, "tries of episodes": self._tries}
        failed = ", ".join(f"{what}: {count}" for what, count in counts.items() if count)
        when = "lately" if self._has_succeeded else "yet"
        return (
            f"No task of a rollout worker has succeeded {when} (failed {failed}). "
            f"The last failure: {redacted_output(self._reason)}"
        )
