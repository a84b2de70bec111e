"""Groups to a batch: which tokens reach the loss, and with what advantage and weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from learner.packing import MicroBatch, Piece, deal
from schemas.learner import LearnerConfig
from schemas.messages import NOT_SAMPLED, Group


@dataclass
class Batch:
    shares: list[list[MicroBatch]]
    """Each rank's micro-batches. All have equally many, and none if no token is in the loss."""
    metrics: dict[str, Any]


def is_usable(group: Group, version: int, max_staleness: int) -> bool:
    """False if the group is newer than the version being trained, or all its tokens are stale."""
    newest = int(_versions(group).max(initial=NOT_SAMPLED))
    return newest == NOT_SAMPLED or 0 <= version - newest <= max_staleness


def oldest_age(group: Group, version: int, max_staleness: int) -> int:
    """The age of the oldest token that reaches the loss; 0 if none does."""
    versions = _versions(group)
    return version - int(versions[_in_loss(versions, version, max_staleness)].min(initial=version))


def advantages(rewards: Sequence[float]) -> NDArray[np.float64]:
    """(r - mean) / (std + 1e-6), with the sample standard deviation."""
    # The mean of equal rewards can differ from them by a rounding error.
    if len(set(rewards)) < 2:
        return np.zeros(len(rewards))
    values = np.array(rewards, dtype=np.float64)
    return (values - values.mean()) / (values.std(ddof=1) + 1e-6)


def prepare(
    groups: Sequence[Group], version: int, settings: LearnerConfig, ranks: int, packs: bool
) -> Batch:
    """The batch that trains `version`. Without `packs`, a micro-batch is one sequence."""
    pieces: list[Piece] = []
    by_age = np.zeros(min(version, settings.max_staleness) + 1, dtype=np.int64)
    sampled = 0
    for group in groups:
        versions = _versions(group)
        mask = _in_loss(versions, version, settings.max_staleness)
        sampled += int(np.count_nonzero(versions != NOT_SAMPLED))
        by_age += np.bincount(version - versions[mask], minlength=len(by_age))
        pieces += _pieces(group, mask)

    trained = int(by_age.sum())
    counts = np.trim_zeros(by_age, "b").tolist()
    budget = settings.pack_tokens if packs else 0
    shares = deal(pieces, weight=1 / max(trained, 1), budget=budget, ranks=ranks)
    metrics = {
        "trained_tokens": trained,
        "stale_tokens": sampled - trained,
        "stale_share": (sampled - trained) / max(sampled, 1),
        "staleness_mean": sum(age * count for age, count in enumerate(counts)) / max(trained, 1),
        "staleness_max": max(len(counts) - 1, 0),
        "staleness_counts": counts,
        "processed_tokens": sum(
            len(micro.token_ids) for share in shares for micro in share if len(micro.targets)
        ),
    }
    return Batch(shares, metrics)


def _versions(group: Group) -> NDArray[np.int32]:
    parts = [s.versions for trajectory in group.trajectories for s in trajectory.segments]
    return np.frombuffer(b"".join(parts), dtype="<i4")


def _in_loss(versions: NDArray[np.int32], version: int, max_staleness: int) -> NDArray[np.bool_]:
    # The floor of 0 also leaves out NOT_SAMPLED.
    return (versions >= max(version - max_staleness, 0)) & (versions <= version)


def _pieces(group: Group, mask: NDArray[np.bool_]) -> list[Piece]:
    """The segments that have a token in the loss, with those that share a prefix side by side."""
    by_prefix: dict[bytes, list[Piece]] = {}
    rewards = [trajectory.reward for trajectory in group.trajectories]
    end = 0
    for trajectory, advantage in zip(group.trajectories, advantages(rewards), strict=True):
        for segment in trajectory.segments:
            logprobs = np.frombuffer(segment.logprobs, dtype="<f4")
            begin, end = end, end + len(logprobs)
            (offsets,) = mask[begin:end].nonzero()
            if not len(offsets):
                continue
            ids = np.frombuffer(segment.token_ids, dtype="<i4")
            prefix, reply = ids[: segment.start], ids[segment.start :]
            siblings = by_prefix.setdefault(prefix.tobytes(), [])
            siblings.append(
                Piece(
                    prefix=siblings[0].prefix if siblings else prefix,
                    # The last token in the loss is only predicted, so the model need not read it.
                    suffix=reply[: offsets[-1]],
                    offsets=offsets,
                    targets=reply[offsets],
                    logprobs=logprobs[offsets],
                    advantage=float(advantage),
                )
            )
    return [piece for siblings in by_prefix.values() for piece in siblings]
