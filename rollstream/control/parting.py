"""Finds the step at which two rewards for the same replies part.

The gap is the new reward less the old, and each group gives one sample of it. A loophole that the
model hits by chance makes a small, steady gap. One that it learns makes a gap that grows.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Sums = NDArray[np.float64]

SURE = 4.0
"""Standard errors by which the gap must change. It is high, since every step is tried."""
SAME = 0.99
"""The correlation above which two rewards are taken to differ only in scale and offset."""
LEAST_CHANGE, LEAST_GAP = 0.02, 0.1
"""A change, and a steady gap, that are worth naming: in standard deviations of the rewards."""
ONSET = 0.05
"""The share of its whole change at which the gap counts as having begun to change."""


class RewardPairs:
    """The old and new rewards of one source, as the sums of products of [1, old, new] by step."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._of_replies: list[Sums] = []
        self._of_groups: list[Sums] = []

    def add(self, step: int, groups: Sequence[Sequence[tuple[float, float]]]) -> None:
        """Adds the next step. Each group is its replies' (old, new)."""
        replies = np.array([(1, *pair) for group in groups for pair in group], dtype=np.float64)
        sizes = np.array(list(map(len, groups)))
        means = np.add.reduceat(replies, sizes.cumsum() - sizes) / sizes[:, None]
        self._steps.append(step)
        self._of_replies.append(replies.T @ replies)
        self._of_groups.append(means.T @ means)

    def parting_step(self) -> int | None:
        """None if they never part. The first step with a gap, if they were never close."""
        replies, groups = np.array(self._of_replies), np.array(self._of_groups)
        scale, offset = _scale_and_offset(replies)
        weights = np.array([-offset, -scale, 1])
        gaps = np.stack([groups[:, 0, 0], groups[:, 0] @ weights, groups @ weights @ weights], 1)
        old, new, _ = _covariances(replies.sum(0))
        # Rewards that are the same for all replies have no spread, but still rounding errors.
        size = np.sqrt(replies[:, 1, 1].sum() / replies[:, 0, 0].sum())
        spread = max(scale * np.sqrt(old), np.sqrt(new), 1e-4 * size, 1e-12)

        starts = _changes(gaps, LEAST_CHANGE * spread)
        spans = [gaps[start:end].sum(0) for start, end in pairwise([*starts, len(gaps)])]
        levels = np.array([_mean_and_variance(each)[0] for each in spans])
        begins_close = abs(levels[0]) < min(abs(levels).max(), spread) / 2
        if len(levels) > 1 and begins_close:
            moved = abs(levels - levels[0])
            return self._steps[starts[int(np.argmax(moved > ONSET * moved.max()))]]
        mean, variance = _mean_and_variance(spans[0])
        is_apart = abs(mean) > max(LEAST_GAP * spread, 2 * np.sqrt(variance / spans[0][0]))
        if is_apart or len(levels) > 1:
            has_gap = abs(gaps[:, 1] / gaps[:, 0]) > LEAST_CHANGE * spread
            return self._steps[int(np.argmax(has_gap))]
        return None


def _scale_and_offset(replies: Sums) -> tuple[float, float]:
    """Fits new = scale * old + offset, which changes no rank, to the first steps that allow it."""
    sums = replies.cumsum(0)
    old, new, both = _covariances(sums)
    varies = (old > 1e-9 * sums[:, 1, 1] / sums[:, 0, 0]) & (new > 0)
    fitting = np.flatnonzero(varies & (both > SAME * np.sqrt(old * new)))
    if not len(fitting):
        return 1.0, 0.0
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
