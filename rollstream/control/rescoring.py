"""`rollstream rescore`: scores all that a run has saved with the config's present reward.

It reads the files once, and holds only the groups that are being scored and one step's rewards.
"""

import asyncio
import heapq
import logging
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np
from msgspec.structs import replace
from tqdm import tqdm

from rollstream.common.text import redacted
from rollstream.control.parting import RewardPairs
from rollstream.control.saved_scoring import SavedScorer, has_live_reward, pool_outside_the_run
from rollstream.learner.advantages import of_batch
from rollstream.processes.process import cancel
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Group, Row, Score, as_messages, text_of_parts
from rollstream.schemas.rescoring import ChangedReply, RescoredPoint, RescoredStep, Rescoring
from rollstream.schemas.saved_reply import SavedReply
from rollstream.workers.advantage_fn import NEGLIGIBLE, AdvantageFn
from rollstream.workers.scorer.pool import RewardTimeout

SHOWN_REPLIES = 5
SHOWN_CHARACTERS = 300
SHOWN_ERRORS = 5
OTHER_ERRORS = "Other errors."
MOST_HANGS = 5
"""Groups in a row on which the reward may time out."""

log = logging.getLogger(__name__)


@dataclass
class RescoredGroup:
    """A group's episodes that have a new reward: as they were saved, and as they are now."""

    old: Group
    new: Group
    errors: list[TaskError] = field(default_factory=list)

    @property
    def pairs(self) -> list[tuple[float, float]]:
        both = zip(self.old.trajectories, self.new.trajectories, strict=True)
        return [(old.reward, new.reward) for old, new in both]


async def rescore(config: Config) -> Rescoring:
    """All but the way back, which `rewinding.py` adds."""
    run = config.run_folder
    steps = {step: run.rollouts_of(step) for step in run.steps_in(run.rollouts, ".jsonl")}
    held_out = {step: run.held_out_of(step) for step in run.steps_in(run.held_out, ".jsonl")}
    if not (steps or held_out):
        is_off = config.run.save_rollouts == "off"
        advice = 'run.save_rollouts is "off".' if is_off else "Is that the run's folder, run.dir?"
        raise InputError(f"{run.root} has no saved replies. {advice}")
    size = sum(map(_size_of, [*steps.values(), *held_out.values()]))
    async with pool_outside_the_run(config) as pool:
        with tqdm(total=size, desc="Rescoring", unit="B", unit_scale=True, disable=None) as bar:
            rescorer = Rescorer(config, SavedScorer(config, pool, run.rollouts), bar.update)
            for step, file in steps.items():
                await rescorer.add_step(step, file)
            for step, file in held_out.items():
                await rescorer.add_evaluation(step, file)
    return rescorer.result()


class Rescorer:
    def __init__(
        self, config: Config, scorer: SavedScorer, on_read: Callable[[int], object]
    ) -> None:
        self.config, self.scorer, self.on_read = config, scorer, on_read
        self.advantage_fn = AdvantageFn(config)
        self._found = Rescoring(" + ".join(config.reward.parts))
        self._by_source = defaultdict[str, RewardPairs](RewardPairs)
        self._live, self._errors = Counter[str](), Counter[str]()
        self._hangs = 0

    async def add_step(self, step: int, file: Path) -> None:
        groups, unscored = await self._rescore_file(file)
        pairs = [pair for each in groups for pair in each.pairs]
        if not (pairs or unscored):
            return
        old, new = _means(pairs)
        flipped = self._flipped_share(groups)
        self._found.steps.append(RescoredStep(step, old, new, len(pairs), unscored, flipped))
        by_source = defaultdict(list)
        for group in groups:
            by_source[group.old.row.source].append(group.pairs)
        for source, own in by_source.items():
            self._by_source[source].add(step, own)

    async def add_evaluation(self, step: int, file: Path) -> None:
        """As in eval.jsonl, each prompt counts once."""
        groups, unscored = await self._rescore_file(file)
        if groups or unscored:
            old, new = _means([tuple(np.mean(each.pairs, axis=0)) for each in groups])
            replies = sum(len(each.old.trajectories) for each in groups)
            self._found.held_out.append(RescoredPoint(step, old, new, replies, unscored))

    def result(self) -> Rescoring:
        found = self._found
        if not any(each.replies for each in (*found.steps, *found.held_out)):
            reason = next(iter(self._errors), "All of its tasks failed or were requeued.")
            raise InputError(f"No reply of {self.config.folder} could be scored. {reason}")
        partings = (each.parting_step() for each in self._by_source.values())
        found.parts_at = min((step for step in partings if step is not None), default=None)
        return replace(found, live_rewards=dict(self._live), errors=dict(self._errors))

    async def _rescore_file(self, file: Path) -> tuple[list[RescoredGroup], int]:
        """Its groups that have any new reward, and how many of its replies have none."""
        groups, errors_before = [], self._errors.total()
        async with aclosing(self._in_order(self._read(file))) as rescored:
            async for group in rescored:
                for error in group.errors:
                    self._note_error(file, str(error))
                self._refuse_endless_hanging(group)
                if group.old.trajectories:
                    groups.append(group)
        return groups, self._errors.total() - errors_before

    def _read(self, file: Path) -> Iterator[list[SavedReply]]:
        """The groups whose rewards count in the metrics."""
        group: list[SavedReply] = []
        # A run that resumes removes the files after its checkpoint.
        with suppress(FileNotFoundError), file.open("rb") as lines:
            for line in lines:
                self.on_read(len(line))
                saved = self._decode(file, line)
                if not saved or saved.outcome in ("failed", "requeued"):
                    continue
                if group and not saved.is_sibling_of(group[-1]):
                    yield group
                    group = []
                group.append(saved)
        if group:
            yield group

    def _decode(self, file: Path, line: bytes) -> SavedReply | None:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError, InputError):
            if saved := SavedReply.of(msgspec.json.decode(line)):
                return saved
        # A last line without its end is being written, or its writer was killed.
        if line.strip() and line.endswith(b"\n"):
            self._note_error(file, "The line is damaged.")
        return None

    async def _in_order(
        self, groups: Iterator[list[SavedReply]]
    ) -> AsyncGenerator[RescoredGroup, None]:
        """Keeps the pool busy, and reads no further ahead than that needs."""
        running = deque[asyncio.Task[RescoredGroup]]()
        try:
            for group in groups:
                running.append(asyncio.create_task(self._rescore_group(group)))
                if len(running) >= self.scorer.pool.capacity:
                    yield await running.popleft()
            while running:
                yield await running.popleft()
        finally:
            await cancel(*running)

    async def _rescore_group(self, lines: list[SavedReply]) -> RescoredGroup:
        row, scores = await self.scorer.score(lines)
        task, source = lines[0].task_id, Row("", source=row.source)
        group = RescoredGroup(Group(task, source, []), Group(task, source, []))
        scored = []
        for number, (saved, score) in enumerate(zip(lines, scores, strict=True)):
            if isinstance(score, TaskError):
                group.errors.append(score)
                continue
            old = saved.as_trajectory()
            new = replace(old, reward=score.reward, rewards=score.rewards)
            if has_live_reward(saved):
                self._live[row.source] += 1
            else:
                # A reward function's value belongs to the last turn.
                old.turns = new.turns = [replace(turn, reward=0.0) for turn in old.turns]
            group.old.trajectories.append(old)
            group.new.trajectories.append(new)
            scored.append((number, saved, score))
        if scored:
            self._note_change(*max(scored, key=lambda x: abs(x[2].reward - x[1].reward)))
        if scored and lines[0].outcome != "held_out":
            try:
                await self.advantage_fn.assign(group.old, row)
                await self.advantage_fn.assign(group.new, row)
            except TaskError as error:
                group.errors += [error] * len(scored)
                group.old.trajectories = group.new.trajectories = []
        return group

    def _flipped_share(self, groups: list[RescoredGroup]) -> float | None:
        if self.config.has_critic or not groups:
            return None
        old, new = self._signs([x.old for x in groups]), self._signs([x.new for x in groups])
        return fmean(bool((before != now).any()) for before, now in zip(old, new, strict=True))

    def _signs(self, groups: list[Group]) -> Iterator[np.ndarray]:
        """For each episode, the signs of the advantages that it would be trained with."""
        filtered = list(map(self.advantage_fn.is_filtered, groups))
        trained = [each for each, is_out in zip(groups, filtered, strict=True) if not is_out]
        advantages = iter(of_batch(trained, self.config.learner))
        for group, is_out in zip(groups, filtered, strict=True):
            for values in [np.zeros(1)] * len(group.trajectories) if is_out else next(advantages):
                yield np.sign(values) * (abs(values) >= NEGLIGIBLE)

    def _note_change(self, number: int, saved: SavedReply, score: Score) -> None:
        """Keeps the largest changes. Of equal ones the latest show best what the model became."""
        kept, change = self._found.most_changed, abs(score.reward - saved.reward)
        if not change or (len(kept) == SHOWN_REPLIES and (change, saved.step) <= _rank(kept[-1])):
            return
        content = as_messages(saved.prompt)[-1].get("content") if saved.prompt else ""
        prompt = content if isinstance(content, str) else text_of_parts(content) or "(an image)"
        changed = ChangedReply(
            step=saved.step,
            task_id=saved.task_id,
            episode=number if saved.episode is None else saved.episode,
            source=saved.source,
            is_held_out=saved.outcome == "held_out",
            old_reward=saved.reward,
            new_reward=score.reward,
            prompt=_shortened(prompt),
            completion=_shortened(saved.completion),
        )
        self._found.most_changed = heapq.nlargest(SHOWN_REPLIES, [*kept, changed], key=_rank)

    def _note_error(self, file: Path, reason: str) -> None:
        reason = redacted(reason)
        if reason not in self._errors:
            if len(self._errors) < SHOWN_ERRORS:
                log.warning("%s/%s: %s", file.parent.name, file.name, reason)
            else:
                reason = OTHER_ERRORS
        self._errors[reason] += 1

    def _refuse_endless_hanging(self, group: RescoredGroup) -> None:
        hangs = [each for each in group.errors if isinstance(each, RewardTimeout)]
        self._hangs = self._hangs + 1 if hangs else 0
        if self._hangs >= MOST_HANGS:
            raise InputError(
                f"Gave up at task {group.old.task_id}, after {MOST_HANGS} groups in a row: "
                f"{hangs[0]} Mend the reward, or raise reward.timeout."
            )


def _rank(reply: ChangedReply) -> tuple[float, int]:
    return abs(reply.new_reward - reply.old_reward), reply.step


def _means(pairs: list[tuple[float, float]]) -> tuple[float | None, float | None]:
    if not pairs:
        return None, None
    return fmean(old for old, _ in pairs), fmean(new for _, new in pairs)


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _size_of(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.stat().st_size
    return 0
