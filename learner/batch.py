"""Groups to a batch: which tokens reach the loss, and with what advantage and weight."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from learner.packing import MicroBatch, Piece, Update, deal
from schemas.errors import InputError
from schemas.learner import LearnerConfig
from schemas.messages import NOT_SAMPLED, Group


@dataclass
class Batch:
    shares: list[list[MicroBatch]]
    """Each rank's micro-batches, update by update. All have equally many, possibly none."""
    metrics: dict[str, Any]


def is_usable(group: Group, version: int, max_staleness: int) -> bool:
    """False if the group is newer than the version being trained, or all its tokens are stale."""
    newest = int(_versions(group).max(initial=NOT_SAMPLED))
    return newest == NOT_SAMPLED or 0 <= version - newest <= max_staleness


def advantages(rewards: Sequence[float], kind: str = "grpo") -> NDArray[np.float64]:
    """dr_grpo: r - mean. grpo: that / (sample std + 1e-6). rloo: r - the others' mean."""
    # The mean of equal rewards can differ from them by a rounding error.
    if len(set(rewards)) < 2:
        return np.zeros(len(rewards))
    values = np.array(rewards, dtype=np.float64)
    divisors = {"grpo": values.std(ddof=1) + 1e-6, "dr_grpo": 1, "rloo": 1 - 1 / len(values)}
    return (values - values.mean()) / divisors[kind]


def prepare(
    groups: Sequence[Group], version: int, settings: LearnerConfig, ranks: int, packs: bool
) -> Batch:
    """The batch that trains `version`. Without `packs`, a micro-batch is one sequence."""
    by_group: list[list[Piece]] = []
    by_age = np.zeros(min(version, settings.max_staleness) + 1, dtype=np.int64)
    sampled = fresh = episodes = 0
    for group in groups:
        versions = _versions(group)
        mask = _in_loss(versions, version, settings.max_staleness)
        sampled += int(np.count_nonzero(versions != NOT_SAMPLED))
        fresh += int(np.count_nonzero(mask))
        if settings.mask_truncated:
            mask &= ~_truncated(group)
        by_age += np.bincount(version - versions[mask], minlength=len(by_age))
        if pieces := _pieces(group, mask, settings.advantage, episodes):
            by_group.append(pieces)
        episodes += len(group.trajectories)

    budget = settings.pack_tokens if packs else 0
    shares: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    updates = min(settings.updates_per_batch, len(by_group))
    for number in range(updates):
        begin, end = (len(by_group) * n // updates for n in (number, number + 1))
        pieces = _weighted([p for each in by_group[begin:end] for p in each], settings.normalize_by)
        for share, micros in zip(shares, deal(pieces, Update(number), budget, ranks), strict=True):
            share += micros

    trained = int(by_age.sum())
    counts = np.trim_zeros(by_age, "b").tolist()
    metrics = {
        "trained_tokens": trained,
        "stale_tokens": sampled - fresh,
        "stale_share": (sampled - fresh) / max(sampled, 1),
        "staleness_mean": sum(age * count for age, count in enumerate(counts)) / max(trained, 1),
        "staleness_max": max(len(counts) - 1, 0),
        "staleness_counts": counts,
        "processed_tokens": _processed(shares),
    }
    if settings.mask_truncated:
        metrics["masked_truncated_tokens"] = fresh - trained
    return Batch(shares, metrics)


def prepare_supervised(
    examples: Sequence[tuple[list[int], list[bool]]],
    settings: LearnerConfig,
    ranks: int,
    packs: bool,
) -> Batch:
    """One update on (token ids, loss mask) pairs: a mean over the marked tokens.

    Nothing predicts an example's first token, so it is never in the loss.
    """
    pieces = []
    for number, (token_ids, mask) in enumerate(examples):
        if len(token_ids) != len(mask):
            raise InputError(
                f"Example {number} has {len(token_ids)} token ids and a loss mask of {len(mask)}. "
                "They must be equally long."
            )
        ids, offsets = np.array(token_ids, dtype=np.int32), np.flatnonzero(mask[1:])
        if len(offsets):
            targets, unsampled = ids[1:][offsets], np.zeros(len(offsets), dtype=np.float32)
            suffix = ids[1:][: offsets[-1]]
            pieces.append(Piece(ids[:1], suffix, offsets, targets, unsampled, episode=number))
    budget = settings.pack_tokens if packs else 0
    shares = deal(_weighted(pieces, "token"), Update(supervised=True), budget, ranks)
    trained = sum(len(piece.offsets) for piece in pieces)
    return Batch(shares, {"trained_tokens": trained, "processed_tokens": _processed(shares)})


def _weighted(pieces: list[Piece], normalize_by: str | int) -> list[Piece]:
    """A token's weight is 1 / tokens, 1 / (episodes * its episode's tokens) or a fixed length's."""
    tokens: Counter[int] = Counter()
    for piece in pieces:
        tokens[piece.episode] += len(piece.offsets)
    if isinstance(normalize_by, int):
        divisors = dict.fromkeys(tokens, len(tokens) * normalize_by)
    elif normalize_by == "sequence":
        divisors = {episode: len(tokens) * count for episode, count in tokens.items()}
    else:
        divisors = dict.fromkeys(tokens, tokens.total())
    return [piece._replace(weight=1 / divisors[piece.episode]) for piece in pieces]


def _processed(shares: list[list[MicroBatch]]) -> int:
    return sum(len(micro.token_ids) for share in shares for micro in share if len(micro.targets))


def _truncated(group: Group) -> NDArray[np.bool_]:
    lengths = [sum(len(s.versions) // 4 for s in each.segments) for each in group.trajectories]
    return np.array([each.truncated for each in group.trajectories], dtype=bool).repeat(lengths)


def _versions(group: Group) -> NDArray[np.int32]:
    parts = [s.versions for trajectory in group.trajectories for s in trajectory.segments]
    return np.frombuffer(b"".join(parts), dtype="<i4")


def _in_loss(versions: NDArray[np.int32], version: int, max_staleness: int) -> NDArray[np.bool_]:
    # The floor of 0 also leaves out NOT_SAMPLED.
    return (versions >= max(version - max_staleness, 0)) & (versions <= version)


def _pieces(group: Group, mask: NDArray[np.bool_], kind: str, first_episode: int) -> list[Piece]:
    """The segments that have a token in the loss, with those that share a prefix side by side."""
    by_prefix: dict[bytes, list[Piece]] = {}
    advantage = advantages([trajectory.reward for trajectory in group.trajectories], kind)
    end = 0
    for i, trajectory in enumerate(group.trajectories):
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
                    advantage=float(advantage[i]),
                    episode=first_episode + i,
                )
            )
    return [piece for siblings in by_prefix.values() for piece in siblings]
