"""A run's curves: every number in metrics.jsonl and eval.jsonl, and its latest rescoring."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollstream.dashboard.replies import fingerprint
from rollstream.dashboard.table import Figures, Table, Window, common_width
from rollstream.schemas.rescoring import Rescoring
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.evaluations import at_measured_step, is_reward_figure
from rollstream.state.jsonl import Follower, with_nans


class Curves:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._metrics, self._evaluations = Follower(run.metrics), Follower(run.evaluations)
        self._train, self._held_out = Table(is_reward_figure), Table(lambda name: True)
        self._measured: dict[int, Figures] = {}
        """Where each evaluation is drawn and the versions that it measured, by its first step."""
        self._rescoring = RescoredCurves(None)
        self._lock = threading.Lock()

    def within(self, window: Window, runs: Sequence["Curves"]) -> dict[str, Any]:
        """`runs` are all that share the charts, this one among them."""
        steps, evaluated = zip(*(each._steps_in(window) for each in runs), strict=True)
        width, held_out_width = common_width(steps), common_width(evaluated)
        with self._lock:
            rescored_held_out = self._rescoring.held_out(self._measured)
            return {
                "train": self._train.within(window, width),
                "eval": self._held_out.within(window, held_out_width),
                "rescored": self._rescoring.train.within(window, width),
                "rescored_eval": rescored_held_out.within(window, held_out_width),
                "rescoring": self._rescoring.summary,
            }

    def _steps_in(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            self._update()
            return self._train.steps_in(window), self._held_out.steps_in(window)

    def _update(self) -> None:
        for line in self._metrics.new_lines(on_rewrite=self._train.columns.clear):
            ages = dict(enumerate(line.get("staleness_counts", ())))
            self._train.add(with_nans(line) | {"tokens_by_age": ages})
        for line in self._evaluations.new_lines(on_rewrite=self._held_out.columns.clear):
            point = at_measured_step(line)
            self._held_out.add(point)
            place = {name: point[name] for name in ("step", "version_min", "version_max")}
            self._measured[line["step"]] = place
        file = latest_rescoring(self._run)
        if (file, file and fingerprint(file)) != self._rescoring.source:
            self._rescoring = RescoredCurves(file)


def latest_rescoring(run: RunFolder) -> Path | None:
    return max(run.rescorings.glob("*.json"), default=None)


class RescoredCurves:
    """What one file of `rollstream rescore` holds. With no file, its tables are empty."""

    def __init__(self, file: Path | None) -> None:
        self.source = file, file and fingerprint(file)
        self.train = Table()
        self._held_out: list[Figures] = []
        self.summary: dict[str, Any] | None = None
        if not file:
            return
        try:
            found = msgspec.to_builtins(msgspec.json.decode(file.read_bytes(), type=Rescoring))
        except (OSError, msgspec.DecodeError) as error:
            self.summary = {"fault": f"{file} cannot be read: {error}"}
            return
        for point in found.pop("steps"):
            self.train.add(point)
        self._held_out, self.summary = found.pop("held_out"), found

    def held_out(self, measured: dict[int, Figures]) -> Table:
        """Each point stands where its evaluation's own does."""
        table = Table()
        for point in self._held_out:
            table.add(at_measured_step(point) | measured.get(point["step"], {}))
        return table
