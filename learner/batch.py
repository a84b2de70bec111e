"""Turns groups into a batch: which tokens reach the loss, and with what advantage and weight.

Rank 0 does this without building any micro-batch. It sends each rank the plans of its
micro-batches, and that rank packs them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollstream.learner.advantages import Advantages, of_batch, of_tokens, trained_turns
from rollstream.learner.packing import (
    Ints,
    Sample,
    Share,
    Sizes,
    TrainedTurn,
    Update,
    divide,
    pack,
    sample_of,
)
from rollstream.learner.prefixes import depth_first
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.messages import NOT_SAMPLED, Group, Segment

LAST_COUNTED_AGE = 63
"""In `staleness_counts`, older tokens count as this old."""


class Selection(NamedTuple):
    """A segment, and which of its tokens are in the loss."""

    segment: Segment
    offsets: Ints
    """Rising, and counted from the segment's start."""
    episode: int
    advantage: ArrayLike = 0.0
    """One for all offsets, or one for each."""
    weight: float = 1.0
    targets: Ints | None = None
    """One for each offset, if they are not the segment's own tokens there."""
    turns: Sequence[TrainedTurn] = ()


class MicroBatchPlan(NamedTuple):
    """The selections that a rank is to pack into one micro-batch."""

    selections: Sequence[Selection]
    shared: Sequence[int]
    """How many tokens each shares with the one before it."""
    stored: int
    """How many tokens the model reads for them all."""
    update: Update


def assign(
    selections: Sequence[Selection], update: Update, budget: int, ranks: int
) -> list[list[MicroBatchPlan]]:
    """Orders the selections by prefix, and divides them among the ranks and into micro-batches."""
    parts = Counter(each.episode for each in selections)
    lengths = [each.segment.start + each.offsets.item(-1) for each in selections]
    order, shared = depth_first(
        [each.segment for each in selections],
        lengths,
        are_whole=[parts[each.episode] == 1 for each in selections],
    )
    selections, lengths = [selections[i] for i in order], [lengths[i] for i in order]
    sizes = Sizes(lengths, shared, [len(each.offsets) for each in selections])
    runs, update = divide(sizes, [each.episode for each in selections], update, budget, ranks)

    def plan(run: slice) -> MicroBatchPlan:
        # The sequence before the first one lies in another micro-batch.
        within = [0, *shared[run][1:]] if selections[run] else []
        return MicroBatchPlan(selections[run], within, sum(lengths[run]) - sum(within), update)

    return [list(map(plan, share)) for share in runs]


def pack_share(share: Sequence[MicroBatchPlan]) -> Share:
    return [pack(list(map(_sample, each.selections, each.shared)), each.update) for each in share]


def _sample(chosen: Selection, shared: int) -> Sample:
    sample = sample_of(chosen.segment, chosen.offsets, chosen.episode, advantage=chosen.advantage)
    targets = sample.targets if chosen.targets is None else chosen.targets
    return sample._replace(targets=targets, weight=chosen.weight, shared=shared, turns=chosen.turns)


@dataclass
class PreparedBatch:
    plans: list[list[MicroBatchPlan]]
    """Each rank's micro-batches, update by update. All have equally many, possibly none."""
    metrics: dict[str, Any]


def oldest_version(group: Group) -> int:
    """The version that sampled its oldest token. A group with no token never grows old."""
    versions = _versions(group)
    return int(versions.min(where=versions != NOT_SAMPLED, initial=np.iinfo(versions.dtype).max))


def is_usable(group: Group, version: int, max_staleness: int | None) -> bool:
    """False if a token is newer than the version being trained, or older than `max_staleness`."""
    if _versions(group).max(initial=NOT_SAMPLED) > version:
        return False
    return max_staleness is None or version - oldest_version(group) <= max_staleness


def stale_metrics(trained: Sequence[Group], left_out: Sequence[Group]) -> dict[str, float]:
    """Counts the tokens of the groups that were not usable."""
    kept, lost = (
        sum(int(np.count_nonzero(_versions(group) != NOT_SAMPLED)) for group in groups)
        for groups in (trained, left_out)
    )
    return {"stale_tokens": lost, "stale_share": lost / max(kept + lost, 1)}


def prepare(
    groups: Sequence[Group], version: int, settings: LearnerConfig, ranks: int, packs: bool
) -> PreparedBatch:
    """Trains `version` on these usable groups. Without `packs`, a micro-batch is one sample."""
    by_group: list[list[Selection]] = []
    by_age = np.zeros(LAST_COUNTED_AGE + 1, dtype=np.int64)
    for_critic = settings.advantage == "gae"
    sampled = episodes = sum_of_ages = oldest = 0
    for group, advantages in zip(groups, of_batch(groups, settings), strict=True):
        versions = _versions(group)
        mask = versions != NOT_SAMPLED
        sampled += int(np.count_nonzero(mask))
        if settings.mask_truncated:
            mask &= ~_truncated(group)
        ages = version - versions[mask]
        by_age += np.bincount(ages.clip(max=LAST_COUNTED_AGE), minlength=len(by_age))
        sum_of_ages += int(ages.sum())
        oldest = max(oldest, int(ages.max(initial=0)))
        if selections := _selections(group, mask, advantages, episodes, for_critic):
            by_group.append(selections)
        episodes += len(group.trajectories)

    budget = settings.pack_tokens if packs else 0
    shares: list[list[MicroBatchPlan]] = [[] for _ in range(ranks)]
    updates = min(settings.updates_per_batch, len(by_group))
    for number in range(updates):
        begin, end = len(by_group) * number // updates, len(by_group) * (number + 1) // updates
        selections = _weighted(by_group[begin:end], settings.normalize_by)
        parts = assign(selections, Update(number, for_critic=for_critic), budget, ranks)
        for share, micros in zip(shares, parts, strict=True):
            share += micros

    trained = int(by_age.sum())
    metrics = {
        "trained_tokens": trained,
        "staleness_mean": sum_of_ages / max(trained, 1),
        "staleness_max": oldest,
        "staleness_counts": np.trim_zeros(by_age, "b").tolist(),
        "processed_tokens": _processed(shares),
    }
    if settings.mask_truncated:
        metrics["masked_truncated_tokens"] = sampled - trained
    return PreparedBatch(shares, metrics)


def prepare_supervised(
    examples: Sequence[Segment], settings: LearnerConfig, ranks: int, packs: bool
) -> PreparedBatch:
    """Prepares one update, whose loss is the mean over the assistant's tokens."""
    return prepare_replies(examples, settings, ranks, packs, supervised=True)


def prepare_replies(
    segments: Sequence[Segment],
    settings: LearnerConfig,
    ranks: int,
    packs: bool,
    supervised: bool = False,
) -> PreparedBatch:
    """Prepares one update on all of the assistant's tokens, with no advantage."""
    selections = [
        Selection(segment, offsets, episode=number)
        for number, segment in enumerate(segments)
        if len(offsets := np.flatnonzero(np.frombuffer(segment.versions, "<i4") != NOT_SAMPLED))
    ]
    budget = settings.pack_tokens if packs else 0
    shares = assign(_weighted([selections], "token"), Update(supervised=supervised), budget, ranks)
    trained = sum(len(each.offsets) for each in selections)
    return PreparedBatch(
        shares, {"trained_tokens": trained, "processed_tokens": _processed(shares)}
    )


def _weighted(by_group: list[list[Selection]], normalize_by: str | int) -> list[Selection]:
    """A token's weight is 1 / (units * its unit's tokens). A unit is an episode, a group or all."""
    selections = [each for group in by_group for each in group]
    if normalize_by == "token":
        units = [0] * len(selections)
    elif normalize_by == "prompt":
        units = [number for number, group in enumerate(by_group) for _ in group]
    else:
        units = [each.episode for each in selections]
    tokens: Counter[int] = Counter()
    for each, unit in zip(selections, units, strict=True):
        tokens[unit] += len(each.offsets)
    fixed_length = normalize_by if isinstance(normalize_by, int) else None
    return [
        each._replace(weight=1 / (len(tokens) * (fixed_length or tokens[unit])))
        for each, unit in zip(selections, units, strict=True)
    ]


def _processed(shares: list[list[MicroBatchPlan]]) -> int:
    """The tokens that the model reads in a pass. A shared prefix counts once in a micro-batch."""
    return sum(micro.stored for share in shares for micro in share)


def _truncated(group: Group) -> NDArray[np.bool_]:
    lengths = [sum(len(s.versions) // 4 for s in each.segments) for each in group.trajectories]
    return np.array([each.truncated for each in group.trajectories], dtype=bool).repeat(lengths)


def _versions(group: Group) -> NDArray[np.int32]:
    """The version of every token after each segment's prompt, end to end, in 4 bytes each."""
    parts = [s.versions for trajectory in group.trajectories for s in trajectory.segments]
    return np.frombuffer(b"".join(parts), dtype="<i4")


def _selections(
    group: Group,
    mask: NDArray[np.bool_],
    advantages: list[Advantages],
    first_episode: int,
    for_critic: bool,
) -> list[Selection]:
    """Returns a selection for each segment that has a token in the loss."""
    selections, end = [], 0
    for i, trajectory in enumerate(group.trajectories):
        episode = first_episode + i
        turns = trained_turns(trajectory, episode) if for_critic else None
        for number, segment in enumerate(trajectory.segments):
            begin, end = end, end + len(segment.versions) // 4
            (offsets,) = mask[begin:end].nonzero()
            if len(offsets):
                advantage = of_tokens(advantages[i], trajectory, number, offsets)
                own = turns[number] if turns else ()
                selections.append(Selection(segment, offsets, episode, advantage, turns=own))
    return selections
