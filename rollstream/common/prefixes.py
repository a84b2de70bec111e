"""What sequences have in common at their start, so that it is handled or stored only once."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from rollstream.schemas.messages import Routing, Segment, SharedStart

# How many segments back `without_repeats` looks. Agents in one episode take turns.
LOOK_BACK = 4


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the longest common prefix of two sequences of the same type."""
    one, other = sorted((one, other), key=len)
    most = len(one)
    if one == other[:most]:
        return most
    return bisect_left(range(most), True, key=lambda last: one[: last + 1] != other[: last + 1])


def without_repeats(segments: list[Segment]) -> list[Segment]:
    """Copies for storing, each without the start that it shares with an earlier one."""
    stored = segments[:1]
    for number, segment in enumerate(segments[1:], 1):
        ids, base = max(
            (common_length(segments[base].token_ids, segment.token_ids), base)
            for base in range(max(0, number - LOOK_BACK), number)
        )
        experts = common_length(experts_of(segments[base].routing), experts_of(segment.routing))
        routing = segment.routing and replace(segment.routing, ids=segment.routing.ids[experts:])
        shared = SharedStart(base, ids, experts)
        stored.append(
            replace(segment, token_ids=segment.token_ids[ids:], routing=routing, shared=shared)
        )
    return stored


def restore_repeats(segments: list[Segment]) -> None:
    """Undoes `without_repeats`, in place."""
    for segment in segments:
        if shared := segment.shared:
            base, segment.shared = segments[shared.segment], None
            segment.token_ids = base.token_ids[: shared.id_bytes] + segment.token_ids
            if routing := segment.routing:
                start = experts_of(base.routing)[: shared.expert_bytes]
                segment.routing = replace(routing, ids=start + routing.ids)


def experts_of(routing: Routing | None) -> bytes:
    return routing.ids if routing else b""
