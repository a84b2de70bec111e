"""Named numbers by step, thinned to what a chart can show."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from rollstream.state.evaluations import series_of
from rollstream.state.jsonl import scalars

POINTS = 400
LAST_STEP = 2**31 - 1
Figures = dict[str, Any]
Step = Annotated[int, msgspec.Meta(ge=0, le=LAST_STEP)]


class Window(msgspec.Struct):
    first: Step = 0
    last: Step = LAST_STEP


class Table:
    """A name need not be in every point."""

    def __init__(self, differs_by_series: Callable[[str], bool] = lambda name: False) -> None:
        self.differs_by_series = differs_by_series
        self.columns: dict[str, tuple[array[int], array[float], array[int]]] = defaultdict(
            lambda: (array("i"), array("d"), array("i"))
        )
        """Each point's step, value and series."""

    def add(self, point: Figures) -> None:
        since = series_of(point)
        for name, value in scalars(point).items():
            steps, values, series = self.columns[name]
            # Two evaluations may have measured the same weights. The later one stands.
            if steps and (steps[-1], series[-1]) == (point["step"], since):
                del steps[-1], values[-1], series[-1]
            steps.append(point["step"])
            values.append(value)
            series.append(since)

    def steps_in(self, window: Window) -> np.ndarray:
        return self._column("step", window, None)[0]

    def within(self, window: Window, width: int) -> dict[str, Any]:
        """The curves in the window. Those that differ by series show only the last series.

        `earlier` has a table of those for each series before it.
        """
        steps, _, series = map(np.array, self.columns["step"])
        shown = series[(steps >= window.first) & (steps <= window.last)]
        *earlier, last = np.unique(shown).tolist() or [0]
        apart = set(filter(self.differs_by_series, self.columns))
        latest = {name: last if name in apart else None for name in self.columns}
        before = [dict.fromkeys({"step", *apart}, each) for each in earlier]
        table, *tables = (self._thinned(window, width, each) for each in (latest, *before))
        return table | {"earlier": tables}

    def _thinned(self, window: Window, width: int, wanted: dict[str, int | None]) -> dict[str, Any]:
        """Each point has the mean, least and greatest value of `width` steps.

        Those end at a multiple of `width`, in every run alike. `wanted` has the names, each with
        the series to take, or None for all.
        """
        steps, _ = self._column("step", window, wanted["step"])
        if not len(steps):
            return {"steps": [], "width": 1, "series": {}}
        edges = np.maximum(np.unique((steps - 1) // width) * width + 1, steps[0])
        series = {}
        for name, since in wanted.items():
            at, values = self._column(name, window, since)
            if not len(at):
                continue
            starts = np.searchsorted(at, edges)
            counts = np.diff(starts, append=len(at))
            filled = counts > 0
            points = np.full((3, len(edges)), np.nan)
            for row, reduce in zip(points, (np.add, np.minimum, np.maximum), strict=True):
                row[filled] = reduce.reduceat(values, starts[filled])
            points[0, filled] /= counts[filled]
            mean, low, high = points.tolist()
            series[name] = {"mean": mean, "sum": float(values.sum()), "last": float(values[-1])}
            series[name] |= {"first": float(values[0])}
            series[name] |= {"first_step": int(at[0]), "last_step": int(at[-1])}
            if width > 1:
                series[name] |= {"low": low, "high": high}
        return {"steps": edges.tolist(), "width": width, "series": series}

    def _column(
        self, name: str, window: Window, since: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        steps, values, series = map(np.array, self.columns[name])
        is_inside = (steps >= window.first) & (steps <= window.last)
        (inside,) = (is_inside if since is None else is_inside & (series == since)).nonzero()
        inside = inside[steps[inside].argsort(kind="stable")]
        return steps[inside].astype(np.int64), values[inside]


def common_width(steps_by_run: Sequence[np.ndarray]) -> int:
    """How many steps a point covers, so that the curves of these runs can be compared."""
    if max(map(len, steps_by_run)) <= POINTS:
        return 1
    return int(np.ptp(np.concatenate(steps_by_run))) // (POINTS - 1) + 1
