"""Features that watch the RL loop, so that the loop needs no special case for any of them."""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from rollstream.learner.batch import PreparedBatch
from rollstream.pipeline.log import Outcome, entry_order
from rollstream.pipeline.steering import Steering, row_of
from rollstream.pipeline.store import Store
from rollstream.processes.process import race
from rollstream.rollout.logprob_check import START_AGAIN
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.messages import Failure, Group, Process
from rollstream.state.diagnostics import HISTORY, WHY_FILTERED, Metrics, diagnose
from rollstream.state.dry_spell import DrySpell
from rollstream.state.progress import Progress
from rollstream.state.records import pass_rate, pass_rates_by_row, passing_in_training, recent_rate
from rollstream.workers.learner.sampler_check import SamplerCheck

log = logging.getLogger(__name__)

MOST_BAD_GRADIENTS = 5
"""Steps in a row whose gradient is not finite, after which the run stops."""
QUIET_SECONDS = 50.0
"""The least time between two warnings of a dry spell, which a nearly solved task has often."""


class JudgedEntry(NamedTuple):
    """An entry of the log, with what the learner has decided to do with it."""

    id: str
    outcome: Outcome
    content: Group | Failure
    step: int
    """The step whose batch is being filled."""
    is_replay: bool


class Observer:
    """The loop calls each of these methods on each observer. An error that one raises ends the run.

    A replay comes before `on_start`, and makes the same calls for its entries and steps.
    """

    async def on_start(self) -> None:
        """The learner has resumed, and is about to publish its first version."""

    async def on_entry(self, entry: JudgedEntry) -> None:
        """An entry was read. This happens beside the step before, and its batch may never fill."""

    async def before_step(self, batch: PreparedBatch, *, is_replay: bool) -> None:
        """A batch is ready, and is trained when this returns."""

    def after_step(self, metrics: Metrics) -> None:
        """A batch was trained. Its weights are not yet published, nor in any checkpoint."""

    def on_record(self, metrics: Metrics, *, is_replay: bool) -> None:
        """A step's line was added to metrics.jsonl."""

    def on_end(self, step: int) -> None:
        """The steps or the data have run out, and the model is about to be written."""


@dataclass
class PendingRollouts(Observer):
    """Saves each group that is passed over at once, so that users can see why no batch fills."""

    config: Config
    progress: Progress

    async def on_entry(self, entry: JudgedEntry) -> None:
        detail = self.config.run.save_rollouts
        if entry.is_replay or entry.outcome == "trained" or detail == "off":
            return
        self.progress.folder_guard.check()
        write = self.progress.records.write_pending
        await asyncio.to_thread(write, entry.outcome, entry.content, entry.step, detail)


@dataclass
class LongRows(Observer):
    """Saves the answers and columns that are too long for the log and for lines of rollouts/."""

    config: Config
    store: Store
    progress: Progress

    async def on_entry(self, entry: JudgedEntry) -> None:
        group, records = entry.content, self.progress.records
        if self.config.run.save_rollouts == "off" or not isinstance(group, Group):
            return
        if group.long_row and not records.run.long_row(group.long_row).exists():
            self.progress.folder_guard.check()
            # Redis may have lost the row, which is no reason to stop training.
            with suppress(InputError):
                async for _, row in Steering(self.store).named([row_of(group.task_id)]):
                    await asyncio.to_thread(records.write_long_row, group.long_row, row)


class Diagnostics(Observer):
    """Warns of a run that is going wrong, and stops one that only fails.

    It watches entries as well as steps, since some trouble lets no step happen.
    """

    def __init__(self, config: Config, log_tail: str, process: Process) -> None:
        """`log_tail` is the last entry that was there before this learner started."""
        self.config = config
        self.process = process
        self._log_tail = entry_order(log_tail)
        self._failures = self._failure_streak = 0
        self._dry_spell, self._quiet_until = DrySpell(config), 0.0
        self._was_filtered = self._has_told_spell = False
        self._last_reason = ""
        self._bad_gradients = 0
        self._history: deque[Metrics] = deque(maxlen=HISTORY)
        self._warned_at: dict[str, int] = {}

    async def on_entry(self, entry: JudgedEntry) -> None:
        # A streak that stopped the run must not stop it again once its cause is mended.
        if entry_order(entry.id) <= self._log_tail:
            return
        if entry.outcome != "requeued":
            self._watch_dry_spell(entry.content)
        if isinstance(entry.content, Failure):
            return self._count_failure(entry.content)
        self._failure_streak = 0
        self._was_filtered = entry.outcome == "filtered"

    def _watch_dry_spell(self, content: Group | Failure) -> None:
        spell = self._dry_spell
        spell.add(content)
        self.process.dry_spell, self.process.gets_useful_groups = (
            spell.warning,
            not spell.is_suspect,
        )
        if not spell.warning:
            self._has_told_spell = False
        elif not self._has_told_spell and time.monotonic() >= self._quiet_until:
            self._has_told_spell, self._quiet_until = True, time.monotonic() + QUIET_SECONDS
            log.warning("%s", spell.warning)

    def _count_failure(self, failure: Failure) -> None:
        self._failures += 1
        self._failure_streak += 1
        self._last_reason = failure.reason
        if self._failures.bit_count() == 1:  # The 1st, 2nd, 4th, 8th and so on.
            log.warning(
                "Task %s failed (%d so far): %s", failure.task_id, self._failures, failure.reason
            )
        # Bad rows fail at once, so all that were admitted beside slow, good ones come in a row.
        limit = self.config.rollout.max_failure_streak or max(64, 4 * self.config.learner.window)
        if self._failure_streak >= limit:
            raise self._too_many_failures()

    def _too_many_failures(self) -> RollstreamError:
        return RollstreamError(
            f"{self._failure_streak} tasks in a row failed. The last: {self._last_reason}\n"
            "Once the cause is mended, `rollstream requeue` gives them another attempt."
        )

    def on_end(self, step: int) -> None:
        if not step:
            self._explain_no_step()
        elif self._bad_gradients == step:
            raise self._too_many_bad_gradients()

    def _explain_no_step(self) -> None:
        if self._failure_streak:
            raise self._too_many_failures()
        cause = f" Its groups were filtered. {WHY_FILTERED}" if self._was_filtered else ""
        log.warning(
            "The data ended before the first step, so nothing was trained.%s Each row is used "
            "once an epoch: start again with --fresh.",
            cause,
        )

    def _too_many_bad_gradients(self) -> RollstreamError:
        own = (
            "Look for a NaN in learner.loss, or lower"
            if ":" in self.config.learner.loss
            else "Lower"
        )
        return RollstreamError(
            f"The gradient was not finite in {self._bad_gradients} steps in a row, so they trained "
            f"nothing. {own} learner.lr and go back to an earlier checkpoint."
        )

    def on_record(self, metrics: Metrics, *, is_replay: bool) -> None:
        step = metrics["step"]
        norms = metrics["grad_norm"] + metrics.get("critic_grad_norm", 0)
        is_bad = not (is_replay or math.isfinite(norms))
        self._bad_gradients = self._bad_gradients + 1 if is_bad else 0
        if self._bad_gradients >= MOST_BAD_GRADIENTS:
            raise self._too_many_bad_gradients()
        if metrics["skipped"]:
            log.warning("Step %d made no update: %s.", step, metrics["skipped"])
        self._history.append(metrics)
        for problem, warning in diagnose(list(self._history), self.config).items():
            if step >= self._warned_at.get(problem, -100) + 100:
                self._warned_at[problem] = step
                log.warning("Step %d: %s", step, warning)


class Curriculum(Observer):
    """Retires the prompts that the model has solved, so that they are not sampled again."""

    def __init__(self, config: Config, store: Store, progress: Progress) -> None:
        self.config, self.steering, self.progress = config, Steering(store), progress
        self.settings, self.passing = config.curriculum, passing_in_training(config)
        self._rates: dict[str, list[float]] = defaultdict(list)
        self._load()

    def _load(self) -> None:
        """Reads the pass rates from the history, back to the last change of the reward."""
        if self.settings.retire_at is not None:
            self._rates = pass_rates_by_row(self.config, self.progress.now.reward_since)

    async def on_entry(self, entry: JudgedEntry) -> None:
        # It cannot wait for the step: a batch may never fill while solved prompts are filtered.
        group, is_off = entry.content, self.settings.retire_at is None
        if is_off or isinstance(group, Failure) or entry.outcome == "requeued":
            return
        row_id, rate = row_of(group.task_id), pass_rate(group, self.passing)
        if rate is None:
            self.passing.refuse_unclear([group.row.source], "curriculum.retire_at")
            return
        self._rates[row_id].append(rate)
        if self._is_solved(self._rates[row_id]):
            await self.steering.withdraw([row_id], "retired")

    async def retire_all_solved(self) -> None:
        solved = (row_id for row_id, rates in self._rates.items() if self._is_solved(rates))
        await self.steering.withdraw(solved, "retired")

    async def on_start(self) -> None:
        """Restores the retired prompts that today's settings and reward would not have retired."""
        self._load()
        withdrawn = await self.steering.withdrawn()
        retired = (row_id for row_id, why in withdrawn.items() if why == "retired")
        if unsolved := {row_id for row_id in retired if not self._was_solved(self._rates[row_id])}:
            await self.steering.restore(unsolved & (await self.steering.epochs()).keys())
            log.info("%d retired prompts no longer count as solved, and are back.", len(unsolved))

    def _was_solved(self, rates: list[float]) -> bool:
        """Whether the prompt was ever solved.

        A group under way as it retired may have done worse.
        """
        return any(self._is_solved(rates[: end + 1]) for end in range(len(rates)))

    def _is_solved(self, rates: list[float]) -> bool:
        threshold, groups = self.settings.retire_at, self.settings.recent_groups
        return bool(threshold and len(rates) >= groups and recent_rate(rates, groups) >= threshold)


_REFRESH = "Mend it and start with --refresh, since the queued rollouts may have the same fault."
_BRANCH = "Mend it and branch with --from, since the queued rollouts have the same fault."


@dataclass
class FirstStepCheck(Observer):
    """Stops a run whose learner and servers give different logprobs on the same weights."""

    check: SamplerCheck
    progress: Progress
    log_tail: str
    """The last entry that was there before this learner started."""
    stop: asyncio.Event
    _is_first: bool = True

    async def before_step(self, batch: PreparedBatch, *, is_replay: bool) -> None:
        # In a replay, no server has this learner's weights yet. Without run_ahead, a batch with no
        # stale token will come, and sleeping servers may hold the learner's memory now.
        if self.check.config.learner.batches_ahead and not is_replay:
            comparing = self.check.before_batch(batch, self.progress.now.step, _REFRESH)
            await race(comparing, self.stop.wait())

    def after_step(self, metrics: Metrics) -> None:
        # The step is not yet published, so a run that is resumed unchanged is refused again.
        is_new = entry_order(self.progress.now.position) >= entry_order(self.log_tail)
        # An earlier learner's later versions may be other weights than this one's.
        if is_new or self._is_first:
            advice = _BRANCH if metrics["step"] > 1 else START_AGAIN
            self.check.after_batch(metrics, metrics["step"] - 1, advice, is_final=is_new)
        self._is_first = False
