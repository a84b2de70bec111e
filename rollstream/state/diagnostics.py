"""Where the learner's time goes, and signs that a run is going wrong, each with its cause."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, median
from typing import Any

from rollstream.schemas.config import Config
from rollstream.schemas.messages import Activity, Process, Waste
from rollstream.state.jsonl import with_nans

HISTORY = 30
"""How many steps a diagnosis reads. It judges the last `RECENT` of them against the others."""
RECENT = 5

WHY_FILTERED = (
    "All replies in such a group have the same reward, so it teaches nothing. The task may be too "
    "easy or too hard, or the reward may not read the replies: try it with `rollstream score`."
)

MORE_SCORING = (
    "Add scorers, or raise reward.processes, or for a judge or an async reward reward.concurrency"
)

# The share of a source's sampled tokens that may be wasted without a warning.
MOST_WASTE = 0.2
_CAUSES: dict[Waste, str] = {
    "exception": "in tries that raised",
    "failed_task": "in failed tasks",
    "restart": "not asked for again after a restart",
    "requeued": "in requeued groups",
}

Metrics = dict[str, Any]


def diagnose(history: Sequence[Metrics], config: Config) -> dict[str, str]:
    """A warning for each problem that the latest steps show, by the problem's name."""
    history = [with_nans(step) for step in history if "reward_mean" in step]
    recent = history[-RECENT:]
    if not recent:
        return {}

    def total(key: str) -> float:
        return float(sum(step[key] for step in recent))

    groups = sum(total(f"{kind}_groups") for kind in ("trained", "filtered", "requeued", "failed"))
    found = {}
    share = total("filtered_groups") / groups
    if share > 0.75:
        reward = total("reward_mean") / len(recent)
        found["filtered"] = (
            f"{share:.0%} of groups are filtered, at a mean reward of {reward:.2f}. {WHY_FILTERED}"
        )
    share = total("truncated_share") / len(recent)
    if share > 0.5:
        found["truncated"] = (
            f"{share:.0%} of replies are cut off before they end. Raise rollout.max_tokens and "
            "model.max_length, or check the chat template."
        )
        if config.rollout.has_turns:
            found["truncated"] += (
                " An episode is also cut off at rollout.max_turns, rollout.max_episode_tokens and "
                "rollout.episode_timeout."
            )
    share = total("failed_groups") / groups
    if share > 0.1:
        found["failed"] = (
            f"{share:.0%} of tasks fail, often because the reward raises or times out. "
            "`rollstream requeue --dry-run` lists the reasons."
        )
    share = total("requeued_groups") / groups
    if share > 0.05:
        found["stale"] = (
            f"{share:.0%} of groups cannot be trained, and are sampled again. That passes if the "
            "run has just gone back to a checkpoint, or has new settings."
        )
        if config.learner.max_staleness is not None:
            found["stale"] += (
                " If it lasts, a server takes weights too slowly for learner.max_staleness."
            )
    if wasteful := _waste_by_source(recent, above=MOST_WASTE):
        found["waste"] = (
            f"Many sampled tokens are not trained: {wasteful}. The lines of rollouts/ with the "
            "outcome `failed` have the reason for each failure."
        )
    # The loss "sft" measures none.
    *earlier, gap = (step.get("logprob_gap", 0) for step in history)
    usual = median([each for each in earlier if math.isfinite(each)] or [0])
    # It always rises as the first stale rollouts come in.
    settled = len(history) > RECENT or not history[-1].get("staleness_max")
    if settled and gap > max(0.1, 4 * usual):
        advice = "Check the servers' flags."
        if history[-1].get("staleness_max"):
            advice = (
                "Lower learner.lr" + " or learner.run_ahead" * bool(config.learner.run_ahead) + "."
            )
        elif config.rollout.limits_vocabulary and not config.rollout.sampling_masks:
            advice = "With rollout.top_p or rollout.top_k, turn rollout.sampling_masks on."
        found["gap"] = (
            f"logprob_gap has jumped from {usual:.3f} to {gap:.3f}: the learner and the sampler "
            f"disagree. {advice}"
        )
    return found


def describe_waste(history: Sequence[Metrics]) -> str:
    """The tokens that these steps wasted, by source and cause. Empty if there are none."""
    return _waste_by_source(history, above=0)


def _waste_by_source(history: Sequence[Metrics], above: float) -> str:
    used: dict[str, float] = defaultdict(float)
    lost: dict[str, Counter[Waste]] = defaultdict(Counter)
    for step in history:
        for name, source in step.get("sources", {}).items():
            used[name] += source.get("replies", 0) * (source.get("reply_tokens_mean") or 0)
            lost[name].update(source.get("waste", {}))
    parts = []
    for name, causes in sorted(lost.items(), key=lambda each: -each[1].total()):
        if (total := causes.total()) > above * (sampled := total + used[name]):
            listed = (
                f"{n:,} {_CAUSES.get(cause, cause)}" for cause, n in causes.most_common() if n
            )
            parts.append(f"{total / sampled:.0%} of those of {name} ({', '.join(listed)})")
    return "; ".join(parts)


def tool_share(processes: Sequence[Process]) -> float | None:
    """The share of their time that episodes have lately spent in tools. None if none has run."""
    workers = [each for each in processes if each.role == "rollout"]
    shares = [each.tool_share for each in workers if each.tool_share is not None]
    return fmean(shares) if shares else None


def waits_on_tools(processes: Sequence[Process]) -> bool:
    return (tool_share(processes) or 0) > 0.5


def bottleneck(
    history: Sequence[Metrics],
    config: Config,
    processes: Sequence[Process] = (),
    *,
    waits_for_rewards: bool = False,
    has_enough_servers: bool = False,
) -> str:
    """Says what takes most of the latest steps' time, and what would shorten it."""
    recent = [step for step in history[-RECENT:] if "wait_seconds" in step]
    if not recent:
        return ""
    is_on_cpu = any(each.role == "learner" and not each.gpus for each in processes)
    advice = {
        "wait": _on_waiting(recent, config, processes, waits_for_rewards, has_enough_servers),
        "train": "The learner holds the run back: it trains {:.0%} of the time. Give it "
        + ("a GPU." if is_on_cpu else "more GPUs."),
        "publish": "Publishing weights takes {:.0%} of the time. Raise learner.groups_per_step.",
        "checkpoint": "Checkpoints take {:.0%} of the time. " + _on_checkpoints(recent, config),
        "eval": "Evaluation takes {:.0%} of the time. " + _on_evaluations(config),
    }
    seconds = fmean(step["step_seconds"] for step in recent)
    shares = {part: fmean(step[f"{part}_seconds"] for step in recent) / seconds for part in advice}
    # A learner that is kept busy is how a run should be, so any sizeable other part comes first.
    worst = max(shares, key=lambda part: 0.15 if part == "train" else shares[part])
    return advice[worst].format(shares[worst])


def _on_waiting(
    recent: Sequence[Metrics],
    config: Config,
    processes: Sequence[Process],
    waits_for_rewards: bool,
    has_enough_servers: bool,
) -> str:
    learner, waits = config.learner, "the run back: the learner waits {:.0%} of the time"
    trained = sum(step["trained_groups"] for step in recent)
    if sum(step["failed_groups"] for step in recent) > trained:
        return f"Failed tasks hold {waits}. `rollstream requeue --dry-run` lists the reasons."
    if sum(step["filtered_groups"] for step in recent) > 3 * trained:
        return (
            f"Filtering holds {waits} for groups whose rewards differ. Use prompts that the model "
            "solves only sometimes, or branch with a larger rollout.group_size."
        )
    if waits_for_rewards:
        return f"Rewards hold {waits}. {MORE_SCORING}."
    is_capped = learner.batches_ahead < learner.run_ahead
    is_bounded = is_capped or any(step.get("postponed_groups") for step in recent)
    if is_bounded and learner.max_staleness is not None:
        return (
            f"Slow groups hold {waits}, so as to keep learner.max_staleness. Raise or remove that."
        )
    further = "raise learner.run_ahead"
    if config.inference.sleep:
        further = "turn inference.sleep off, so that generation can run ahead"
    elif learner.max_staleness == learner.run_ahead:
        further += " and learner.max_staleness"
    if waits_on_tools(processes):
        return (
            f"Tools hold {waits}, and episodes spend {tool_share(processes):.0%} of theirs outside "
            f"the model. Make the tools faster, or run more episodes at once: raise "
            f"rollout.concurrency, and {further}."
        )
    if config.rollout.has_turns and tool_share(processes) is None:
        return (
            f"Episodes hold {waits}. While they run, `status` says whether they wait for the model "
            "or for their tools."
        )
    remedies = [] if has_enough_servers else ["add servers"]
    remedies.append("add rollout workers" if learner.run_ahead else further)
    advice = " or ".join(remedies)
    return f"Rollouts hold {waits}. {advice[0].upper()}{advice[1:]}."


def _on_checkpoints(recent: Sequence[Metrics], config: Config) -> str:
    """Names the settings that made the slowest of them due."""
    # A step's seconds include the checkpoint of the step before.
    step = max(recent, key=lambda each: each["checkpoint_seconds"])["step"] - 1
    due = [key for key, period in checkpoint_periods(config).items() if step % period == 0]
    return f"Raise {' and '.join(due or ['learner.max_log_mib'])}."


def checkpoint_periods(config: Config) -> dict[str, int]:
    """Each setting that asks for a checkpoint every so many steps, with that number."""
    periods = {
        "learner.checkpoint_every": config.learner.checkpoint_every,
        "learner.keep_every": config.learner.keep_every,
        # By the time that an evaluation has its score, the learner's weights have moved on.
        "eval.every": config.eval.every if config.eval.keep_best and config.data.eval else 0,
    }
    return {key: period for key, period in periods.items() if period}


def _on_evaluations(config: Config) -> str:
    settings = config.eval
    if not (settings.every and (settings.exact or settings.keep_best or config.inference.sleep)):
        return "That was the baseline. Training waits for no later one."
    if config.inference.sleep:
        return "Raise eval.every."
    if settings.keep_best:
        return "Raise eval.every, or do without eval.keep_best, for which training must wait."
    return "Raise eval.every, or turn eval.exact off."


# For each activity: how `status` describes it, and the metric that counts its seconds.
_ACTIVITIES = {
    Activity.LOADING: ("loading the model", ""),
    Activity.WAITING_FOR_BATCH: ("waiting for a batch", "wait_seconds"),
    Activity.WAITING_FOR_SLEEP: ("waiting for the servers to sleep", "wait_seconds"),
    Activity.REPLAYING: ("replaying step {}", "train_seconds"),
    Activity.TRAINING: ("training step {}", "train_seconds"),
    Activity.PUBLISHING: ("publishing the weights", "publish_seconds"),
    Activity.CHECKPOINTING: ("writing a checkpoint", "checkpoint_seconds"),
    Activity.WAITING_FOR_EVALUATION: ("waiting for an evaluation", "eval_seconds"),
    Activity.EXPORTING: ("writing the model", ""),
}


class Stopwatch:
    """Times each part of a step, and says in the learner's heartbeat which one is under way."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self._seconds = {metric: 0.0 for _, metric in _ACTIVITIES.values() if metric}
        self._lap_began = time.monotonic()

    @contextmanager
    def doing(self, activity: Activity, step: int = 0) -> Iterator[None]:
        words, metric = _ACTIVITIES[activity]
        began = time.monotonic()
        self.process.activity, self.process.note = activity, words.format(step)
        yield
        if metric:
            self._seconds[metric] += time.monotonic() - began

    def lap(self) -> dict[str, float]:
        """The seconds since the last lap, in all and by part."""
        now = time.monotonic()
        seconds = {"step_seconds": now - self._lap_began, **self._seconds}
        self._seconds, self._lap_began = dict.fromkeys(self._seconds, 0.0), now
        return seconds
