"""A run's evaluations: the journal of one that is under way, and the ranking of finished ones.

With the journal, a new evaluator goes on where the last one died.

Lines of metrics.jsonl or eval.jsonl that measure the same thing form a series. Each gives the step
at which its series began, as `comparable_since`. In the metrics, a new reward begins a series. In
the evaluations, so do other held-out rows or settings.
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from rollstream.pipeline.sources import source_name
from rollstream.pipeline.spool import digest_of
from rollstream.schemas.config import Config
from rollstream.schemas.journal import JournalKey
from rollstream.schemas.messages import Row
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import folder, migrations
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.inputs import read_inputs, reward_digests
from rollstream.state.jsonl import append_lines, read_lines

RecordLine = dict[str, Any]

_REWARD_FIGURE = re.compile(r"reward_mean|rewards/.*|sources/.*/reward_mean", re.DOTALL)
_encode = msgspec.json.Encoder(order="sorted").encode


class Started(msgspec.Struct, tag="started"):
    row: int


class Played(msgspec.Struct, tag="played"):
    """Further records of a row's episodes, as `pipeline/journal.py` encodes them."""

    row: int
    records: list[tuple[JournalKey, bytes]]


class Result(msgspec.Struct, tag="result"):
    """The outcome of one held-out row."""

    row: int
    source: str
    rewards: list[float] = []
    parts: list[dict[str, float]] = []
    """Each reply's unweighted rewards, by name."""
    versions: list[int] = []
    """Those that sampled any of its tokens."""
    reason: str = ""
    """Why it failed, if it did."""
    lines: list[msgspec.Raw] = []
    """Its replies, as they are saved."""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[int, Result] = {}
        self.lost: Counter[int] = Counter()
        """For each row, how many evaluators died while they ran it."""
        self.records: dict[int, dict[JournalKey, bytes]] = defaultdict(dict)
        """What those evaluators had played of the rows without a result."""
        drop_torn_line(path)
        written = path.read_bytes() if path.exists() else b""
        for line in msgspec.json.Decoder(Started | Played | Result).decode_lines(written):
            if isinstance(line, Result):
                self.results[line.row] = line
                self.records.pop(line.row, None)
            elif isinstance(line, Played):
                self.records[line.row].update(line.records)
            else:
                self.lost[line.row] += 1

    def start(self, row: int) -> None:
        append_lines(self.path, [Started(row)])

    def add_played(self, played: list[Played]) -> None:
        append_lines(self.path, played)

    def add(self, result: Result) -> None:
        append_lines(self.path, [result])
        self.results[result.row] = result


def drop_torn_line(path: Path) -> None:
    """Removes the half line that a process leaves if it dies while it appends."""
    with suppress(FileNotFoundError):
        written = path.read_bytes()
        if not written.endswith(b"\n"):
            os.truncate(path, written.rfind(b"\n") + 1)


def series_of(line: RecordLine) -> int:
    return int(line.get("comparable_since", 0))


def last_series(lines: Sequence[RecordLine]) -> list[RecordLine]:
    return [line for line in lines if series_of(line) == series_of(lines[-1])]


def is_reward_figure(name: str) -> bool:
    """Whether this metric means something else under another reward."""
    return bool(_REWARD_FIGURE.fullmatch(name))


def place_in_series(config: Config, rows: Sequence[Row], step: int) -> RecordLine:
    """The fields by which an evaluation of these rows joins the last series, or begins one."""
    run = config.run_folder
    # The scorers run the code that was there when the run started.
    inputs = read_inputs(run)
    code = reward_digests(config) | (inputs.reward_code if inputs else {})
    row_digests = sorted(map(digest_of, rows))
    measured = _encode([row_digests, _evaluation_settings(config), code])
    digest = hashlib.blake2b(measured, digest_size=8).hexdigest()
    earlier = read_lines(run.evaluations)
    if not earlier:
        return {"digest": digest, "comparable_since": 0}
    last = earlier[-1]
    if "digest" in last:
        is_same = last["digest"] == digest
    else:
        checkpoint, config_then = Checkpoints(run).latest(), folder.config_at(run, last["step"])
        has_same_reward = not checkpoint or checkpoint.reward_since <= last["step"]
        is_same = has_same_reward and migrations.measured_the_same(
            last, config_then, config, rows, _evaluation_settings
        )
    return {"digest": digest, "comparable_since": series_of(last) if is_same else step}


def _evaluation_settings(config: Config) -> RecordLine:
    """The settings that decide the scores, as opposed to when and how fast they are measured."""
    common = _settings_of_source(config.for_source(""))
    names = sorted(map(source_name, config.data.eval))
    held_out = {name: _settings_of_source(config.for_source(name)) for name in names}
    differing = {name: own for name, own in held_out.items() if own != common}
    return common | ({"sources": differing} if differing else {})


def _settings_of_source(config: Config) -> RecordLine:
    settings: RecordLine = {
        "samples": config.eval.samples or 1,
        "pass_reward": config.eval.pass_reward,
    }
    for key in ("temperature", "top_p", "top_k", "max_tokens"):
        own = getattr(config.eval, key)
        settings[key] = getattr(config.rollout, key) if own is None else own
    for key in ("stop", "history", "max_turns", "max_episode_tokens"):
        settings[key] = getattr(config.rollout, key)
    return settings | {
        "max_image_pixels": config.model.max_image_pixels,
        "pass_by": config.reward.pass_by,
    }


def rankings(run: RunFolder, reward_since: int) -> list[list[int]]:
    """The ranked steps of each series of evaluations, in the order of the series."""

    def series(line: dict[str, Any]) -> tuple[int, bool]:
        # No ranking reaches across the checkpoint's own record of a new reward.
        return series_of(line), line["step"] >= reward_since

    return [_ranked(list(lines)) for _, lines in groupby(read_lines(run.evaluations), series)]


def ranked_steps(run: RunFolder, since: int) -> list[int]:
    """The latest ranking, unless the reward has changed after it, at step `since`."""
    return [step for ranked in rankings(run, since)[-1:] for step in ranked if step >= since]


def _ranked(lines: list[dict[str, Any]]) -> list[int]:
    """The steps that were measured on their own weights alone: best first, then earliest."""
    lines = [migrations.upgrade_evaluation(line) for line in lines]
    exact = [line for line in lines if line["versions"] == [line["step"]] * 2]
    # Failed prompts are left out of the mean, and must not help weights to win.
    lowest = min([0, *(line["correctness_mean"] for line in exact)])

    def score(line: dict[str, Any]) -> float:
        failed_share = line["failed"] / (line["prompts"] + line["failed"])
        correctness = line["correctness_mean"]
        return float(correctness - failed_share * (correctness - lowest))

    exact.sort(key=lambda line: (-score(line), line["step"]))
    return [line["step"] for line in exact]


def measured_versions(line: dict[str, Any]) -> tuple[int, int]:
    """The oldest and newest version that an evaluation sampled.

    Its `step` is only where it began, since training may go on beside it.
    """
    oldest, newest = line.get("versions") or (line["step"], line["step"])
    return oldest, newest


def at_measured_step(line: dict[str, Any]) -> dict[str, Any]:
    """The line as a point of a curve: in the middle of its versions, which it has as numbers."""
    oldest, newest = measured_versions(line)
    labels = {"version_min": oldest, "version_max": newest, "began_at_step": line["step"]}
    return line | labels | {"step": (oldest + newest) // 2}


def describe_evaluation(line: dict[str, Any]) -> str:
    """An evaluation in one line of text.

    For example: "at step 50: 0.300 ± 0.021 (weight version 50, 480 prompts, 2 failed)".
    """
    oldest, newest = measured_versions(line)
    if oldest == newest:
        when, facts = f"at step {newest}", [f"weight version {newest}"]
    else:
        when, facts = f"over steps {oldest} to {newest}", [f"weight versions {oldest} to {newest}"]
    facts.append(f"{line['prompts']} prompts")
    if line["failed"]:
        facts.append(f"{line['failed']} failed")
    reward = "none" if line["reward_mean"] is None else f"{line['reward_mean']:.3f}"
    if line.get("reward_stderr") is not None:
        reward += f" ± {line['reward_stderr']:.3f}"
    return f"Held-out reward {when}: {reward} ({', '.join(facts)})"
