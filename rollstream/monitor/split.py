"""Advice for `status`: how to divide GPUs between learner and servers, by the measured rates."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import msgspec

from rollstream.common.mesh_rules import obstacle_to_mesh
from rollstream.planner.report import counted
from rollstream.schemas.config import Config
from rollstream.schemas.messages import Process
from rollstream.state.diagnostics import RECENT, Metrics, waits_on_tools

# A learner that waits for more than this share of its time shows that the servers never rest.
WAITS = 0.1
# Another split is named only if it would shorten a step to less than this share.
WORTH_A_RESTART = 0.95


class MeasuredSplit(msgspec.Struct):
    unit: str
    """What is counted: `GPUs`, or `processes` where the sides share their GPUs or have none."""
    learner: int
    servers: int
    learner_now: int
    servers_now: int
    learner_share: float
    """The learner's part of the work of both sides, from 0 to 1."""
    advice: str


class _Step(NamedTuple):
    """The mean of the recent steps, in seconds."""

    whole: float
    waiting: float
    training: float
    sampling: float
    """For how long the servers were needed, at full load."""


def called_for(
    history: Sequence[Metrics], processes: list[Process], groups_in_flight: int, config: Config
) -> MeasuredSplit | None:
    """The best split, or None if the servers are others', or the steps do not tell their load."""
    # The first step also waits for the servers to start.
    recent = [each for each in history[-RECENT:] if "wait_seconds" in each and each["step"] > 1]
    ranks = [each for each in processes if each.role == "learner"]
    servers = [each for each in processes if each.role == "server" and each.url]
    if not (recent and ranks and servers) or config.inference.urls:
        return None
    step = _mean_step(recent, groups_in_flight, config)
    learning, serving = _gpus(ranks), _gpus(servers)
    if learning and serving and learning.isdisjoint(serving):
        split = _of_gpus(step, learning, serving, len(servers[0].gpus), config)
    else:
        split = _of_processes(step, len(ranks), len(servers), bool(learning & serving), config)
    # The time of episodes that wait on tools is no load on the servers.
    return None if split.servers > split.servers_now and waits_on_tools(processes) else split


def _gpus(processes: list[Process]) -> set[tuple[str, int]]:
    return {(each.host, gpu) for each in processes for gpu in each.gpus}


def _mean_step(recent: Sequence[Metrics], groups_in_flight: int, config: Config) -> _Step:
    whole, waiting, training = (
        fmean(each[f"{part}_seconds"] for each in recent) for part in ("step", "wait", "train")
    )
    settings, load = config.learner, 1.0
    if not settings.batches_ahead:
        load = waiting / whole
    elif waiting < WAITS * whole:
        # Servers that are ahead leave the window full of finished groups. A batch is admitted
        # at once, so one is added to those that they happen to hold now.
        load = min(1, (groups_in_flight + settings.groups_per_step) / settings.window)
    return _Step(whole, waiting, training, load * whole)


def _of_gpus(
    step: _Step,
    learning: set[tuple[str, int]],
    serving: set[tuple[str, int]],
    width: int,
    config: Config,
) -> MeasuredSplit:
    """For sides with GPUs of their own. Each side is assumed to speed up with its GPU count."""
    now, total = len(learning), len(learning) + len(serving)
    training, sampling = step.training * now, step.sampling * len(serving)
    rest = step.whole - step.waiting - step.training

    def seconds(learner: int) -> float:
        sides = training / learner + rest, sampling / (total - learner)
        return max(sides) if config.learner.batches_ahead else sum(sides)

    machines = Counter(host for host, _ in learning)
    # A machine that only learns is given or taken whole. Each has the same number of ranks.
    is_apart = machines.keys().isdisjoint(host for host, _ in serving)
    in_machine = now // len(machines)
    moved = in_machine if is_apart and in_machine % width == 0 else width * len(machines)
    options = [
        count
        for count in range(now % moved or moved, total, moved)
        if not obstacle_to_mesh(config.learner, count)
    ]
    best = min(options or [now], key=seconds)
    if seconds(best) >= WORTH_A_RESTART * seconds(now):
        best = now
    advice = (
        f"The measured rates call for a split of {counted(best, 'GPU')} for the learner and "
        f"{total - best} for the servers, "
    )
    if best == now:
        advice += "as now."
    else:
        advice += (
            f"not {now} and {total - now}. That could be {seconds(now) / seconds(best):.1f} times "
            "as fast, if `rollstream plan` finds that it fits."
        )
    share = round(training / (training + sampling), 2)
    return MeasuredSplit("GPUs", best, total - best, now, total - now, share, advice)


def _of_processes(
    step: _Step, ranks: int, servers: int, shares_gpus: bool, config: Config
) -> MeasuredSplit:
    """Processes get equal turns on a GPU or on the cores, so their numbers are the split."""
    training, sampling = step.training * ranks, step.sampling * servers
    if not config.learner.batches_ahead:
        best = servers
    elif step.waiting > WAITS * step.whole:
        # At most twice as many, since nothing says how far the GPUs or the cores will stretch.
        best = round(servers * step.whole / max(step.whole - step.waiting, step.whole / 2))
    else:
        best = max(1, math.ceil(servers * step.sampling / step.whole))
    advice = (
        f"The measured rates call for a split of {counted(ranks, 'learner rank')} and "
        f"{counted(best, 'server')}, "
    )
    if best == servers:
        advice += "as now."
    else:
        needed = "the GPUs have time and memory" if shares_gpus else "there are cores"
        advice += f"not {servers}. Set inference.replicas = {best}"
        advice += f", if {needed} to spare." if best > servers else "."
    share = round(training / (training + sampling), 2)
    return MeasuredSplit("processes", ranks, best, ranks, servers, share, advice)
