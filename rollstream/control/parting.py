"""Finds the step at which two rewards for the same replies part.

The gap is the new reward less the old, and each group gives one sample of it. A loophole that the
model hits by chance makes a small, steady gap. One that it learns makes a gap that grows.
Errors in both directions, as from a wrong answer key, cancel in the gap and show in its square.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Sums = NDArray[np.float64]

SURE = 4.0
"""Standard errors by which the gap must change. It is high, since every step is tried."""
SAME = 0.99
"""The correlation above which two rewards are taken to differ only in scale and offset."""
LEAST_CHANGE, LEAST_GAP = 0.02, 0.1
"""A change, and a steady gap, that are worth naming: in standard deviations of the rewards."""
LEAST_SCATTER, MOST_SCATTER = 0.25, 1.0
"""The same for the squared gap, in variances. A steady 1 is a correlation of a half."""
ONSET = 0.05
"""The share of its whole change at which the gap counts as having begun to change."""


class RewardPairs:
    """The old and new rewards of one source, as sums of products by step."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._of_replies: list[Sums] = []
        """Of [1, old, new]."""
        self._of_groups: list[Sums] = []
        """Of each group's means of those products, of which a gap and its square are both made."""
        self._origin = np.zeros(3)
        """The first rewards. The groups' sums count from here, since they have fourth powers."""

    def add(self, step: int, groups: Sequence[Sequence[tuple[float, float]]]) -> None:
        """Adds the next step. Each group is its replies' (old, new)."""
        replies = np.array([(1, *pair) for group in groups for pair in group], dtype=np.float64)
        if not self._steps:
            self._origin[1:] = replies[0, 1:]
        moved, sizes = replies - self._origin, np.array(list(map(len, groups)))
        products = (moved[:, :, None] * moved[:, None]).reshape(-1, 9)
        means = np.add.reduceat(products, sizes.cumsum() - sizes) / sizes[:, None]
        self._steps.append(step)
        self._of_replies.append(replies.T @ replies)
        self._of_groups.append(means.T @ means)

    def parting_step(self) -> int | None:
        """None if they never part. The first step with a gap, if they were never close."""
        replies = np.array(self._of_replies)
        fit = _scale_and_offset(replies) or (1.0, 0.0)
        gaps, squares, spread = self._gaps(*fit)
        if later := _changes(gaps, LEAST_CHANGE * spread)[1:]:
            # A small hack leaves the correlation high, and so has moved the fit.
            gaps, squares, spread = self._gaps(*_scale_and_offset(replies[: later[0]]) or fit)
        index = _where_it_shifts(gaps, spread)
        index = _where_it_scatters(squares, spread) if index is None else index
        return None if index is None else self._steps[index]

    def _gaps(self, scale: float, offset: float) -> tuple[Sums, Sums, float]:
        """Samples of the gap and of its square, as `_changes` takes them. The rewards' spread."""
        whole, groups = np.sum(self._of_replies, 0), np.array(self._of_groups)
        gap = np.array([-offset, -scale, 1])
        gap[0] += gap @ self._origin
        gaps, squares = (
            np.stack([groups[:, 0, 0], groups[:, 0] @ weights, groups @ weights @ weights], 1)
            for weights in (np.outer([1, 0, 0], gap).ravel(), np.outer(gap, gap).ravel())
        )
        old, new, _ = _covariances(whole)
        # Rewards that are the same for all replies have no spread, but still rounding errors.
        size = np.sqrt(whole[1, 1] / whole[0, 0])
        spread = max(scale * np.sqrt(old), np.sqrt(new), 1e-4 * size, 1e-12)
        return gaps, squares, float(spread)


def _where_it_shifts(gaps: Sums, spread: float) -> int | None:
    starts, levels, first_error = _levels(gaps, LEAST_CHANGE * spread)
    begins_close = abs(levels[0]) < min(abs(levels).max(), spread) / 2
    if len(levels) > 1 and begins_close:
        return _onset(starts, abs(levels - levels[0]))
    if len(levels) > 1 or abs(levels[0]) > max(LEAST_GAP * spread, 2 * first_error):
        return int(np.argmax(abs(gaps[:, 1] / gaps[:, 0]) > LEAST_CHANGE * spread))
    return None


def _where_it_scatters(squares: Sums, spread: float) -> int | None:
    starts, levels, first_error = _levels(squares, LEAST_SCATTER * spread**2)
    if levels[0] - 2 * first_error > MOST_SCATTER * spread**2:
        return 0
    return _onset(starts, levels - levels[0]) if levels.max() > levels[0] else None


def _levels(samples: Sums, least: float) -> tuple[list[int], Sums, float]:
    """Where each level of the mean starts, the levels, and the first one's standard error."""
    starts = _changes(samples, least)
    spans = np.add.reduceat(samples, starts)
    levels, variances = _mean_and_variance(spans)
    return starts, levels, np.sqrt(variances[0] / spans[0, 0])


def _onset(starts: list[int], moved: Sums) -> int:
    return starts[int(np.argmax(moved > ONSET * moved.max()))]


def _scale_and_offset(replies: Sums) -> tuple[float, float] | None:
    """Fits new = scale * old + offset, which changes no rank, to the first steps that allow it."""
    sums = replies.cumsum(0)
    old, new, both = _covariances(sums)
    varies = (old > 1e-9 * sums[:, 1, 1] / sums[:, 0, 0]) & (new > 0)
    fitting = np.flatnonzero(varies & (both > SAME * np.sqrt(old * new)))
    if not len(fitting):
        return None
    scale = both[fitting[-1]] / old[fitting[-1]]
    count, old_sum, new_sum = sums[fitting[-1], 0]
    return scale, (new_sum - scale * old_sum) / count


def _covariances(sums: Sums) -> tuple[Sums, Sums, Sums]:
    """The old reward's variance, the new one's, and their covariance."""
    moments = sums / sums[..., :1, :1]
    central = moments - moments[..., :1] * moments[..., :1, :]
    return central[..., 1, 1].clip(0), central[..., 2, 2].clip(0), central[..., 1, 2]


def _changes(gaps: Sums, least: float) -> list[int]:
    """0, and each index at which the mean changes, by binary segmentation.

    Each row of `gaps` is a step's count of samples, their sum, and the sum of their squares.
    """
    starts, spans = [0], [(0, len(gaps))]
    while spans:
        start, end = spans.pop()
        if end - start < 2:
            continue
        whole, before = gaps[start:end].sum(0), gaps[start : end - 1].cumsum(0)
        after = whole - before
        (mean_a, variance_a), (mean_b, variance_b) = map(_mean_and_variance, (before, after))
        # The first alone would trust a few samples that happen to agree, the second one outlier.
        apart = variance_a / before[:, 0] + variance_b / after[:, 0]
        pooled = _mean_and_variance(whole)[1] * (1 / before[:, 0] + 1 / after[:, 0])
        change = abs(mean_b - mean_a)
        is_sure = (change > least) & (change > SURE * np.sqrt(np.maximum(apart, pooled)))
        if is_sure.any():
            explained = change**2 * before[:, 0] * after[:, 0]
            split = start + 1 + int(np.argmax(explained * is_sure))
            starts.append(split)
            spans += [(start, split), (split, end)]
    return sorted(starts)


def _mean_and_variance(sums: Sums) -> tuple[Sums, Sums]:
    mean = sums[..., 1] / sums[..., 0]
    return mean, np.maximum(sums[..., 2] / sums[..., 0] - mean**2, 0)
