"""The evaluator: it scores `data.eval` on one version, appends a line to eval.jsonl and ends.

Its prompts go straight to the servers, and never enter the queue.
"""

import asyncio
import logging
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean, stdev
from typing import Any

import msgspec
from msgspec.structs import replace

from rollstream.common import stats
from rollstream.common.disk import flush_files
from rollstream.common.media import save_images
from rollstream.pipeline.blobs import detach
from rollstream.pipeline.journal import MOST_CRASHES, SAVE_INTERVAL, decode_records, encode_record
from rollstream.pipeline.sources import image_settings, read_rows
from rollstream.pipeline.tasks import (
    MAX_LOST_ATTEMPTS,
    SUSPECT_ROOM,
    refuse_after_crashes,
    room_needed,
)
from rollstream.processes.process import Heartbeat, background, join
from rollstream.rollout.journal import TaskJournal
from rollstream.rollout.rewards.function import takes_groups, warning_of_zeros
from rollstream.rollout.rewards.passing import PassCriterion
from rollstream.rollout.sampler import GroupSampler, failure_of, open_sampler
from rollstream.rollout.watchdog import Watchdog
from rollstream.schemas.config import Config, EvalConfig
from rollstream.schemas.config.reward import TeacherConfig
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import NOT_SAMPLED, Failure, Group, Label, Scoring, Task
from rollstream.state.checkpoints import write_atomically
from rollstream.state.evaluations import Journal, Played, Result, drop_torn_line, place_in_series
from rollstream.state.jsonl import append_lines, read_lines
from rollstream.state.records import Records, rollout_lines
from rollstream.workers.sampling import ServerFollower, remote_scoring, watch_episodes

log = logging.getLogger(__name__)


async def with_samples_decided(config: Config, scoring: Scoring) -> Config:
    """Fills in `eval.samples`. A reward that takes a group gets one of the size that it trains on.

    It may compare the replies, and would then say nothing about a single one.
    """
    # No built-in reward compares replies.
    if config.eval.samples or not any(":" in each.fn for each in config.reward.parts.values()):
        return config
    samples = config.rollout.group_size if await takes_groups(scoring) else 1
    return replace(config, eval=replace(config.eval, samples=samples))


def for_evaluation(config: Config) -> Config:
    """The config with `[eval]`'s sampling settings in place of the rollouts', and no teacher.

    It is for a sampler alone: no process would load it with a greedy temperature.
    """

    def sampling(settings: EvalConfig) -> dict[str, Any]:
        keys = ("temperature", "top_p", "top_k", "max_tokens")
        given = {key: value for key in keys if (value := getattr(settings, key)) is not None}
        return given | {"group_size": settings.samples or 1}

    sources = {
        name: config.rollout.sources.get(name, {}) | sampling(config.eval.of(name))
        for name in config.rollout.sources | config.eval.sources
    }
    config = config.with_rollout(sources=sources, **sampling(config.eval))
    return replace(config, teacher=TeacherConfig())


class Evaluation:
    """Samples and scores every held-out row once."""

    def __init__(self, config: Config, sampler: GroupSampler, journal: Journal, step: int) -> None:
        self.config, self.sampler, self.journal, self.step = config, sampler, journal, step
        sampler.compares_episodes = False
        self._playing: dict[int, TaskJournal] = {}
        self.rows = list(
            read_rows(config.data.eval, config.data, images=image_settings(config.model))
        )

    async def run(self) -> list[Result]:
        """A result for each row, in order. What the journal already has is not done again."""
        journal, numbers = self.journal, range(len(self.rows))
        async with background(Watchdog(self.config).run(), self._keep_saving()):
            # Rows that an evaluator died with come last and fewer at once, to find the cause.
            for lost in range(MAX_LOST_ATTEMPTS + 1):
                todo = [n for n in numbers if journal.lost[n] == lost and n not in journal.results]
                room = room_needed(lost)
                at_once = SUSPECT_ROOM // room if room else len(todo)
                at_once = min(at_once, self.config.rollout.concurrency)
                queue = iter(todo)
                with warning_of_zeros("Set eval.samples to 2 or more."):
                    await asyncio.gather(*(self._work(queue) for _ in range(at_once)))
        results = [journal.results[number] for number in numbers]
        if reasons := [each.reason for each in results if each.reason]:
            log.warning("%d held-out prompts failed. The first: %s", len(reasons), reasons[0])
        return results

    async def _work(self, queue: Iterator[int]) -> None:
        for number in queue:
            task = Task(f"eval-{number}", self.rows[number])
            entry: Group | Failure
            stored = self.journal.records.pop(number, {})
            is_sound = self.journal.lost[number] < MOST_CRASHES
            self._playing[number] = TaskJournal(decode_records(stored) if is_sound else {})
            try:
                refuse_after_crashes(self.journal.lost[number])
                self.journal.start(number)
                entry = await self.sampler.roll_out(task, self._playing[number])
                stats.add(entry.stats)
            except TaskError as error:
                entry = failure_of(task, error)
            del self._playing[number]
            self.journal.add(await self._result(number, entry))

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_INTERVAL)
            played = []
            for number, task in self._playing.items():
                if records := [(key, encode_record(each)) for key, each in task.unsaved.items()]:
                    played.append(Played(number, records))
                    task.unsaved.clear()
            if played:
                self.journal.add_played(played)

    async def _result(self, number: int, entry: Group | Failure) -> Result:
        result = Result(number, entry.row.source)
        if isinstance(entry, Failure):
            result.reason = entry.reason
        else:
            result.rewards = [each.reward for each in entry.trajectories]
            result.parts = [each.rewards for each in entry.trajectories]
            stamps = (part.versions for each in entry.trajectories for part in each.segments)
            result.versions = sorted(set(array("i", b"".join(stamps))) - {NOT_SAMPLED})
        detail = self.config.run.save_rollouts
        if detail != "off":
            of_episodes = detach(replace(entry))
            if images := (self.rows[number].images or {}) | of_episodes:
                files = save_images(self.config.run_folder.images, images)
                await asyncio.to_thread(flush_files, files)
            if isinstance(entry, Group) and entry.long_row:
                Records(self.config.run_folder).write_long_row(entry.long_row, self.rows[number])
            lines = rollout_lines(
                "failed" if result.reason else "held_out", entry, self.step, detail
            )
            result.lines = [msgspec.Raw(msgspec.json.encode(line)) for line in lines]
        return result


def figures(results: list[Result], config: Config) -> dict[str, Any]:
    """The figures of a line of eval.jsonl, from the results of the held-out prompts."""
    scored = [each for each in results if not each.reason]
    versions = [version for each in scored for version in each.versions]
    by_source, parts = defaultdict(list), defaultdict(list)
    for result in results:
        by_source[result.source].append(result)
        for reply in result.parts:
            for name, value in reply.items():
                parts[name].append(value)
    return {
        "versions": [min(versions), max(versions)] if versions else [],
        **summarise(results, config),
        "failed": len(results) - len(scored),
        "rewards": {name: mean(values) for name, values in parts.items()},
        "sources": {name: summarise(own, config) for name, own in by_source.items()},
    }


def summarise(results: list[Result], config: Config) -> dict[str, Any]:
    """Means over prompts, with standard errors. Replies to one prompt are not independent.

    A prompt that failed has no reward to average, but it counts as not passed. pass@k goes up to
    the fewest samples of any source, so that each figure covers every prompt.
    """
    scored = [each for each in results if not each.reason]
    groups, counts = [], []
    for result in results:
        own = config.eval.of(result.source)
        group = []
        if not result.reason:
            group = _correctness(result, PassCriterion(config.reward, own.pass_reward))
            groups.append(group)
        counts.append((own.samples or 1, sum(value >= own.pass_reward for value in group)))
    fewest = min((n for n, _ in counts), default=config.eval.samples or 1)
    pass_at = {
        str(k): _estimate([1 - math.comb(n - passed, k) / math.comb(n, k) for n, passed in counts])
        for k in sorted({2**power for power in range(fewest.bit_length())} | {fewest})
    }
    reward, stderr = _estimate([mean(each.rewards) for each in scored])
    return {
        "reward_mean": reward,
        "reward_stderr": stderr,
        "correctness_mean": _estimate([mean(group) for group in groups])[0],
        "pass_at": {k: each[0] for k, each in pass_at.items()},
        "pass_at_stderr": {k: each[1] for k, each in pass_at.items()},
        "prompts": len(groups),
    }


def _correctness(result: Result, passing: PassCriterion) -> list[float]:
    passing.refuse_unclear([result.source], "data.eval")
    replies = zip(result.rewards, result.parts, strict=True)
    return [passing.correctness(result.source, *reply) or 0.0 for reply in replies]


def _estimate(values: list[float]) -> tuple[float | None, float | None]:
    """The mean and its standard error. `statistics` sums exactly, so no reward overflows it."""
    root = math.sqrt(len(values))
    stderr = stdev([each / root for each in values]) if len(values) > 1 else None
    return float(mean(values)) if values else None, stderr


async def main(config: Config, label_text: str) -> None:
    label, run = Label.parse(label_text), config.run_folder
    drop_torn_line(run.evaluations)
    # The last evaluator may have died just after it wrote the line.
    if any(line["step"] == label.version for line in read_lines(run.evaluations)):
        return
    async with join(config) as store, remote_scoring(store, config.run.lease) as scoring:
        heartbeat = Heartbeat(store, config.run.lease, "evaluator")
        async with background(heartbeat.run()):
            await _evaluate(await with_samples_decided(config, scoring), heartbeat, scoring, label)


async def _evaluate(config: Config, heartbeat: Heartbeat, scoring: Scoring, label: Label) -> None:
    step, run, store = label.version, config.run_folder, heartbeat.registry.store
    async with (
        open_sampler(for_evaluation(config), scoring) as sampler,
        background(ServerFollower(store, sampler.client.router, label).run()),
        background(watch_episodes(sampler, heartbeat)),
    ):
        journal = Journal(run.evaluation_journal(step))
        evaluation = Evaluation(config, sampler, journal, step)
        place = place_in_series(config, evaluation.rows, step)
        if step and place["comparable_since"] == step:
            log.warning(
                "data.eval, its settings or the reward have changed, so the evaluation at step %d "
                "begins a new curve and a new ranking. A checkpoint that was kept as best stays.",
                step,
            )
        results = await evaluation.run()
        if replies := [line for each in results for line in each.lines]:
            write_atomically(run.held_out_of(step), msgspec.json.Encoder().encode_lines(replies))
        line = {"step": step, "time": time.time(), **figures(results, config), **place}
        append_lines(run.evaluations, [line])
