"""What a terminal shows: commands' output, a progress bar and the children's warnings."""

import asyncio
import errno
import io
import logging
import re
import signal
import socket
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from rollstream.common.text import for_terminal, printable
from rollstream.monitor.status import Status, live_status
from rollstream.pipeline.store import Store
from rollstream.schemas.config import Config
from rollstream.schemas.messages import Activity
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.diagnostics import RECENT, describe_waste
from rollstream.state.evaluations import describe_evaluation, last_series, series_of
from rollstream.state.jsonl import Follower, read_lines, with_nans
from rollstream.state.records import read_history_file
from rollstream.state.resume import Ending

_WARNING = re.compile(r"\d{4}-\d\d-\d\d [\d:,]+ WARNING (.*)")

log = logging.getLogger(__name__)


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
        if callable(signal.getsignal(signal.SIGHUP)):
            signal.raise_signal(signal.SIGHUP)
        return len(data)


def outlast_readers() -> None:
    """Output that nobody reads any more, as after `| head`, is dropped and raises nothing.

    So a command keeps its own exit code. One that trains stops, as when its terminal is closed.
    """
    for name in ("stdout", "stderr"):
        if old := getattr(sys, name):
            raw = io.BufferedWriter(_Output(old.fileno(), "w", closefd=False))
            by_line = old.line_buffering or old.write_through
            setattr(sys, name, io.TextIOWrapper(raw, old.encoding, old.errors, None, by_line))


def say(text: str) -> None:
    print(for_terminal(text), flush=True)


def print_json(value: object) -> None:
    # JSON need not escape the control characters from DEL up, and terminals act on some of them.
    text = re.sub(r"[\x7f-\x9f]", lambda c: printable(c[0]), msgspec.json.encode(value).decode())
    sys.stdout.buffer.write(text.encode() + b"\n")


class BarSafeHandler(logging.Handler):
    """Writes above a progress bar, where a plain handler would tear it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


async def relay_logs(files: Iterable[Path], *, everything: bool) -> None:
    """Repeats what the children write from now on: all of it, or only our warnings."""
    followers = [Follower(file, file.stat().st_size if file.exists() else 0) for file in files]

    def relay() -> None:
        written = b"".join(line for follower in followers for line in follower.new_bytes())
        for line in written.decode(errors="replace").splitlines():
            if everything:
                print(for_terminal(line), file=sys.stderr)
            elif warning := _WARNING.match(line):
                log.warning("%s", warning[1])

    try:
        while True:
            await asyncio.sleep(0.25)
            relay()
    finally:
        relay()


async def show_progress(config: Config, store: Store) -> None:
    """A bar on a terminal; elsewhere a line whenever the step has changed."""
    layout = (
        "step {n}/{total} |{bar:16}| {elapsed}{postfix}"
        if config.run.steps
        else "step {n} {elapsed}{postfix}"
    )
    shown, told_until, evaluations = None, time.time(), Follower(config.run_folder.evaluations)
    has_warned = False
    with tqdm(total=config.run.steps, bar_format=layout, disable=None, dynamic_ncols=True) as bar:
        while True:
            status = await live_status(config, store)
            if (trouble := _unreported_trouble(status)) and not has_warned:
                has_warned = True
                log.warning("%s", trouble)
            elif not any(each.warning or each.dry_spell for each in status.processes):
                has_warned = False
            figures = describe_step(status.metrics)
            is_waiting = status.state in ("starting", "waiting") and status.waiting_on
            waiting = f"waiting on {status.waiting_on}" if is_waiting else ""
            summary = for_terminal(", ".join(filter(None, [figures, waiting])))
            step = status.metrics.get("step", status.step)
            if not bar.disable:
                bar.n = min(step, config.run.steps or step)
                bar.set_postfix_str(summary)
            elif (step, waiting) != shown and summary:
                shown = step, waiting
                print(f"step {step}: {summary}", file=sys.stderr, flush=True)
            for line in evaluations.new_lines():
                if line["time"] > told_until:
                    told_until = line["time"]
                    log.info("%s", describe_evaluation(line))
            await asyncio.sleep(0.5)


def _unreported_trouble(status: Status) -> str:
    """A worker's warning that the logs may not bring.

    Only this machine's logs are relayed, and the learner reports failed tasks once it reads them.
    """
    busy = (Activity.LOADING, Activity.REPLAYING, Activity.WAITING_FOR_EVALUATION)
    is_unread = status.state == "starting" or any(p.activity in busy for p in status.processes)
    for each in status.processes:
        is_elsewhere = each.host != socket.gethostname()
        if each.role == "rollout" and each.warning and (is_unread or is_elsewhere):
            return each.warning
    # Of a dry spell, too, the learner tells only once it reads the groups. One that has just
    # ended may have told of it already.
    learners = [each for each in status.processes if each.role == "learner"]
    if not learners or any(each.dry_spell for each in learners):
        return ""
    spells = [each.dry_spell for each in status.processes if each.role == "rollout"]
    return next((each for each in spells if each in status.warnings), "")


def describe_step(metrics: dict[str, Any]) -> str:
    metrics = with_nans(metrics)
    if "reward_mean" not in metrics:
        return f"loss {metrics['loss']:.3f}" if metrics else ""
    taught = f"teacher KL {metrics['teacher_kl']:.3f}, " if "teacher_kl" in metrics else ""
    wasted = metrics.get("wasted_tokens")
    return (
        f"reward {metrics['reward_mean']:.3f}, {taught}"
        f"{metrics['tokens_per_second']:,.0f} tokens/s, "
        f"staleness {metrics['staleness_mean']:.1f}"
    ) + (f", {wasted:,} tokens wasted" if wasted else "")


def print_status(config: Config, found: Status) -> None:
    queue = found.queue
    say(f"{config.run.name}: {found.state} at step {found.step}")
    if found.waiting_on:
        say(f"Waiting on {found.waiting_on}")
    if found.metrics:
        say(f"Last step: {describe_step(found.metrics)}")
    if found.bottleneck and found.state != "finished":
        say(found.bottleneck)
    if found.split:
        say(found.split.advice)
    if found.waste:
        say(f"Wasted tokens in the last {RECENT} steps: {found.waste}")
    for warning in found.warnings:
        say(f"Warning: {warning}")
    if queue.enqueued:
        say(
            f"Tasks: {queue.enqueued:,} enqueued, {queue.waiting:,} waiting, "
            f"{queue.leased:,} in flight, {queue.failed:,} failed"
            + (f", {queue.withdrawn:,} withdrawn" if queue.withdrawn else "")
        )
    for each in found.processes:
        say(f"  {each.role:8} pid {each.pid} on {each.host}  {each.url or each.note}".rstrip())
    for server in found.servers:
        version = f", version {server.weights.label.version}" if server.weights else ""
        say(f"  {server.url}: {server.state}{version}  {server.reason}".rstrip())


def report_ending(config: Config, ending: Ending) -> int:
    """Says how the run ended, and returns the command's exit code."""
    checkpoint = Checkpoints(config.run_folder).latest()
    step = checkpoint.step if checkpoint else 0
    if ending == "already finished":
        steps = config.run.steps
        more = "raise run.steps" if steps and step >= steps else "add data or raise data.epochs"
        say(
            f"This run has already finished, at step {step}, so nothing was trained. Its model is "
            f"in {config.run_folder.model}. To go on, {more}. To try other "
            "settings, choose another run.name and folder, or add --fresh."
        )
        return 0
    if ending == "stopped":
        say(f"Stopped, with a checkpoint at step {step}. The same command resumes.")
        return 1
    evaluations = last_series(read_lines(config.run_folder.evaluations))
    if evaluations and (since := series_of(evaluations[0])):
        say(f"Evaluations before step {since} had other prompts, settings or rewards.")
    first_and_last = evaluations[:1] + evaluations[1:][-1:]
    for line in first_and_last:
        say(describe_evaluation(line))
    history = read_history_file(config.run_folder)
    last_outcomes = {each.task_id: each.outcome for each in history}
    if failed := list(last_outcomes.values()).count("failed"):
        log.warning(
            "%d tasks failed and were not trained. `rollstream requeue` gives them another "
            "attempt, and with --dry-run lists why they failed.",
            failed,
        )
    if waste := describe_waste(read_lines(config.run_folder.metrics)):
        say(f"Wasted tokens: {waste}")
    say(f"Finished at step {step}. The model is in {config.run_folder.model}")
    return 0
