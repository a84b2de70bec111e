"""What the learner writes about each step: metrics, rollouts, and the history of tasks.

A checkpoint notes how long these files were. Resuming cuts them back to that, and the replay
writes the rest again, so nothing is recorded twice.
"""

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import msgspec

from rollstream.common import stats
from rollstream.common.disk import flush_files, flush_to_disk
from rollstream.common.limits import answer_and_columns
from rollstream.common.media import save_images
from rollstream.learner.advantages import Advantages, of_batch
from rollstream.pipeline.log import GroupBatch, Outcome
from rollstream.pipeline.sources import source_name
from rollstream.pipeline.steering import row_of
from rollstream.rollout.rewards.passing import PassCriterion
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import (
    NOT_SAMPLED,
    Failure,
    Group,
    Row,
    Segment,
    Trajectory,
    Waste,
    all_wasted,
)
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import migrations
from rollstream.state.checkpoints import Checkpoint, Checkpoints, write_atomically
from rollstream.state.jsonl import append_lines, read_lines


class FinishedTask(msgspec.Struct, omit_defaults=True):
    """A line of the history: a task that the learner is done with."""

    task_id: str
    outcome: Outcome
    step: int
    staleness: int | None = None
    """Age of the oldest token that reached the loss in its step."""
    max_staleness: int | None = None
    """The greatest age that was allowed. Without the setting, that is the age of the run."""
    reason: str = ""
    pass_rate: float | None = None
    """The share of its group's replies that passed."""
    pass_rule: str = ""
    """What counted as passing then: `PassCriterion.rule`."""


def read_history(data: bytes) -> list[FinishedTask]:
    return msgspec.json.Decoder(FinishedTask).decode_lines(data[: data.rfind(b"\n") + 1])


def read_history_file(run: RunFolder) -> list[FinishedTask]:
    try:
        return read_history(run.history.read_bytes()) if run.history.exists() else []
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(
            f"{run.history} is damaged: {error}. Remove it, and the run's next start writes it "
            "again from the checkpoint."
        ) from None


def passing_in_training(config: Config) -> PassCriterion:
    return PassCriterion(config.reward, config.curriculum.pass_reward)


def pass_rate(group: Group, passing: PassCriterion) -> float | None:
    """The share of replies that passed. None if it is unclear which part of the reward counts."""
    source = group.row.source
    passed = [passing.passes(source, each.reward, each.rewards) for each in group.trajectories]
    return None if None in passed else fmean(map(bool, passed))


class Records:
    """Writes a run's history and rollouts, and cuts all records back when it resumes."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._unflushed_images: set[Path] = set()

    def sizes(self, step: int) -> dict[str, int]:
        """The length of each file that may grow after this step, by its path in the run folder."""
        # Entries after the last batch are recorded under the next step, which may never come.
        files = (self.run.metrics, self.run.history, self.run.rollouts_of(step + 1))
        return {self._name(file): file.stat().st_size for file in files if file.exists()}

    def flush(self, first: int, last: int) -> None:
        """Puts the records of these steps on the disk, since no replay will write them again."""
        run, rollouts = self.run, [self.run.rollouts_of(step) for step in range(first, last + 1)]
        # Another thread may be adding the next step's.
        images = [self._unflushed_images.pop() for _ in range(len(self._unflushed_images))]
        flush_files(filter(Path.exists, images))
        for path in (run.metrics, run.evaluations, *rollouts, run.rollouts_of(0).parent, run.root):
            with suppress(FileNotFoundError):
                flush_to_disk(path)

    def rewind(self, checkpoint: Checkpoint) -> None:
        self.run.history.write_bytes(Checkpoints(self.run).history_at(checkpoint))
        later = self.run.rollouts_after(checkpoint.step) + self.run.pending_files()
        for path in [self.run.metrics, *later]:
            size = checkpoint.file_sizes.get(self._name(path), 0)
            if not size:
                path.unlink(missing_ok=True)
            elif path.exists():
                os.truncate(path, min(size, path.stat().st_size))

    def forget_evaluations_after(self, step: int) -> None:
        """Drops the scores of steps that will be trained anew on other batches, not replayed."""
        lines = read_lines(self.run.evaluations)
        kept = [line for line in lines if line["step"] <= step]
        if len(kept) < len(lines):
            write_atomically(self.run.evaluations, msgspec.json.Encoder().encode_lines(kept))

    def write_pending(
        self, outcome: Outcome, entry: Group | Failure, step: int, detail: str
    ) -> None:
        """Saves a group that is passed over, until its batch is whole and `write_entries` does."""
        save_images(self.run.images, entry.row.images or {})
        append_lines(self.run.pending_of(step), rollout_lines(outcome, entry, step, detail))

    def write_entries(self, batch: GroupBatch, step: int, staleness: int, config: Config) -> None:
        history, passing = [], passing_in_training(config)
        for outcome, entry in batch.entries:
            line = FinishedTask(entry.task_id, outcome, step)
            if isinstance(entry, Failure):
                line.reason = entry.reason
            elif outcome == "trained":
                bound = config.learner.max_staleness
                line.staleness, line.max_staleness = staleness, step - 1 if bound is None else bound
            if outcome == "requeued":
                continue
            if isinstance(entry, Group):
                line.pass_rate, line.pass_rule = pass_rate(entry, passing), passing.rule
            history.append(line)
        append_lines(self.run.history, history)
        detail = config.run.save_rollouts
        if detail != "off":
            trained = [x for how, x in batch.entries if how == "trained" and isinstance(x, Group)]
            advantages, lines = iter(of_batch(trained, config.learner)), list[dict[str, Any]]()
            for outcome, entry in batch.entries:
                own = next(advantages) if outcome == "trained" and not config.has_critic else ()
                lines += rollout_lines(outcome, entry, step, detail, own)
                self._unflushed_images.update(save_images(self.run.images, entry.row.images or {}))
            append_lines(self.run.rollouts_of(step), lines)
            self.run.pending_of(step).unlink(missing_ok=True)

    def write_long_row(self, name: str, row: Row) -> None:
        """Saves once what is too long to repeat in every line of the row's replies."""
        file = self.run.long_row(name)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            # The evaluator and the learner may write the same row at the same time.
            with suppress(FileNotFoundError):
                write_atomically(file, answer_and_columns(row))

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self.run.root))


def summarise(batch: GroupBatch, loss_stats: stats.Stats) -> dict[str, Any]:
    """A batch's rewards and lengths. A requeued group counts only as waste."""
    by_source: dict[str, list[Trajectory]] = defaultdict(list)
    waste: dict[str, Counter[Waste]] = defaultdict(Counter)
    noted = [loss_stats]
    for outcome, entry in batch.entries:
        lost = all_wasted(entry, "requeued") if outcome == "requeued" else entry.wasted
        waste[entry.row.source].update(lost)
        if isinstance(entry, Group) and outcome != "requeued":
            noted.append(entry.stats)
            by_source[entry.row.source] += entry.trajectories
    trajectories = [each for source in by_source.values() for each in source]
    parts = defaultdict(list)
    for trajectory in trajectories:
        for name, value in trajectory.rewards.items():
            parts[name].append(value)
    outcomes = Counter(outcome for outcome, _ in batch.entries)
    return {
        **_means(trajectories),
        **{f"{name}_groups": outcomes[name] for name in get_args(Outcome)},
        **_waste(sum(waste.values(), Counter())),
        "stats": stats.means(noted),
        "rewards": {name: fmean(values) for name, values in parts.items()},
        "sources": {
            name: _means(by_source[name]) | {"replies": len(by_source[name])} | _waste(lost)
            for name, lost in waste.items()
        },
    }


def _waste(lost: Counter[Waste]) -> dict[str, Any]:
    return {"wasted_tokens": lost.total(), "waste": {each: lost[each] for each in get_args(Waste)}}


def _means(trajectories: list[Trajectory]) -> dict[str, float]:
    if not trajectories:
        return {}
    return {
        "reward_mean": fmean(each.reward for each in trajectories),
        "reply_tokens_mean": fmean(each.tokens for each in trajectories),
        "truncated_share": fmean(each.truncated for each in trajectories),
        "turns_mean": fmean(len(each.turns) or 1 for each in trajectories),
        "tool_calls_mean": fmean(each.tool_calls for each in trajectories),
    }


def rollout_lines(
    outcome: str,
    entry: Group | Failure,
    step: int,
    detail: str,
    advantages: Sequence[Advantages] = (),
) -> Iterator[dict[str, Any]]:
    """A line for each reply, or one for a failed task, and then one for each failed try.

    `SavedReply` describes the fields.
    """
    row = entry.row
    common = {"task_id": entry.task_id, "step": step, "outcome": outcome, "source": row.source}
    common |= {"prompt": row.prompt, "answer": row.answer}
    if row.extra or (isinstance(entry, Group) and entry.has_columns):
        common["columns"] = row.extra
    if isinstance(entry, Group) and entry.long_row:
        common["long_row"] = entry.long_row
    failed = common | {"outcome": "failed", "completion": None, "reward": None}
    if isinstance(entry, Failure):
        yield failed | {"reason": entry.reason}
    for number, each in enumerate(entry.trajectories if isinstance(entry, Group) else ()):
        line = common | {"completion": each.completion, "episode": number}
        line |= _rewards(each) | _episode(each)
        if advantages:
            values = advantages[number].tolist()
            line["turn_advantages"] = values * len(each.turn_agents) if len(values) == 1 else values
        yield line | _tokens(each.segments) if detail == "tokens" else line
    for lost in entry.failed_episodes:
        yield failed | {"reason": lost.reason} | _episode(lost.trajectory)


def _rewards(made: Trajectory) -> dict[str, Any]:
    line: dict[str, Any] = {"reward": made.reward, "rewards": made.rewards}
    if made.agent_rewards and len(made.turns) > 1:
        by_agent = {agent: iter(made.turn_rewards_of(agent)) for agent in set(made.turn_agents)}
        line["turn_rewards"] = [next(by_agent[agent]) for agent in made.turn_agents]
    elif len(made.turns) > 1:
        line["turn_rewards"] = made.turn_rewards
    if made.agent_rewards or any(made.turn_agents):
        line["agent_rewards"] = made.agent_rewards
    if made.advantages:
        line["advantages"] = made.advantages
    return line


def _episode(made: Trajectory) -> dict[str, Any]:
    cut_turns = [number for number, turn in enumerate(made.turns) if turn.is_cut_off]
    line = {
        "episode": made.number,
        "tokens": made.tokens,
        "truncated": made.truncated,
        "version": made.version,
        "completion_ids": array("i", made.sampled_ids).tolist(),
        "turn_tokens": made.turn_lengths if len(made.turns) > 1 else None,
        "turn_agents": made.turn_agents if any(made.turn_agents) else None,
        "cut_turns": cut_turns if made.contexts else None,
        "messages": made.messages,
        "contexts": made.contexts,
        "toolsets": made.toolsets,
        "raw_sequences": made.raw_sequences,
        "written": made.written or None,
    }
    return {name: value for name, value in line.items() if value not in (None, [])}


def _tokens(segments: list[Segment]) -> dict[str, list[Any]]:
    """The segments one after another, with a value for every token."""
    token_ids: list[int] = []
    logprobs: list[float] = []
    versions: list[int] = []
    starts = []
    for segment in segments:
        starts.append(len(token_ids))
        token_ids += array("i", segment.token_ids)
        logprobs += [0.0] * segment.start + array("f", segment.logprobs).tolist()
        versions += [NOT_SAMPLED] * segment.start + array("i", segment.versions).tolist()
    return {
        "token_ids": token_ids,
        "loss_mask": [int(version != NOT_SAMPLED) for version in versions],
        "logprobs": logprobs,
        "versions": versions,
        "segment_starts": starts,
    }


def pass_rates_by_row(config: Config, since: int) -> defaultdict[str, list[float]]:
    """Each row's pass rates, oldest first: of its groups from step `since` on, by today's rule."""
    rates, passing = defaultdict(list), passing_in_training(config)
    rule, assumed_rule = passing.rule, migrations.unrecorded_pass_rule(passing)
    for each in read_history_file(config.run_folder):
        is_comparable = each.step >= since and (each.pass_rule or assumed_rule) == rule
        if is_comparable and each.pass_rate is not None:
            rates[row_of(each.task_id)].append(each.pass_rate)
    return rates


def recent_rate(rates: list[float], groups: int) -> float:
    return fmean(rates[-groups:])


def retiring_rule(config: Config) -> str:
    """The settings by which prompts retire, as text. Empty if none do."""
    settings, rule = config.curriculum, passing_in_training(config).rule
    return f"{rule} {settings.retire_at} {settings.recent_groups}" if settings.retire_at else ""


def refuse_unclear_passing(config: Config) -> None:
    """Raises InputError if a figure of the run needs to know which part of the reward counts."""
    # With no source, it still checks reward.pass_by.
    PassCriterion(config.reward, config.eval.pass_reward).refuse_unclear([], "data.eval")
    for source in map(source_name, config.data.eval):
        passing = PassCriterion(config.reward, config.eval.of(source).pass_reward)
        passing.refuse_unclear([source], "data.eval")
    if config.curriculum.retire_at:
        # Rows that are yet to be enqueued may be of any source.
        listed = [name for part in config.reward.parts.values() for name in part.sources]
        sources = list(map(source_name, config.data.train)) or listed or [""]
        passing_in_training(config).refuse_unclear(sources, "curriculum.retire_at")
