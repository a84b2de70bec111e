"""Finds the prefixes that sequences have in common.

Sorted sequences walk their tree of prefixes depth first. All that one has in common with any
earlier one, it then has in common with the one just before it. So an order, and one number for each
sequence, describe the whole tree.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rollstream.schemas.messages import Segment

ID_BYTES = 4
# Replies often begin alike by chance. Sharing so little would only give their spans different
# shapes, and on a CPU each shape takes a call of attention.
CHANCE_TOKENS = 16


def depth_first(
    segments: Sequence[Segment], lengths: Sequence[int], are_whole: Sequence[bool]
) -> tuple[list[int], list[int]]:
    """An order of the segments, and in that order how many tokens each shares with the one before.

    Of each, the first `lengths` tokens count. Tokens are shared only if their images and experts
    are equal too. `are_whole` marks those that are a whole episode.
    """
    prompts = [each.start * whole for each, whole in zip(segments, are_whole, strict=True)]
    keys = [each.token_ids[: ID_BYTES * n] for each, n in zip(segments, lengths, strict=True)]
    order, shared = _sorted(keys, ID_BYTES, prompts)
    if not any(each.media or each.routing for each in segments):
        return order, shared
    # Experts take a hundred times the bytes of ids, so they are compared only where ids are equal.
    width = 2 * ID_BYTES + 1 + max(map(_expert_bytes, segments))
    images: dict[tuple[str, int], int] = {}
    for i, neighbours in zip(order, pairwise([*shared, 0]), strict=True):
        keys[i] = _with_images_and_experts(segments[i], max(neighbours), width, images)
    return _sorted(keys, width, prompts)


def _sorted(keys: list[bytes], width: int, prompts: list[int]) -> tuple[list[int], list[int]]:
    """A key has `width` bytes for each token. `prompts` has 0 for a part of an episode."""
    # Falling, so that a sequence which another one continues comes later, and needs no span.
    order = sorted(range(len(keys)), key=keys.__getitem__, reverse=True)
    shared = [0] if keys else []
    for before, i in pairwise(order):
        first, second, prompt = keys[before], keys[i], prompts[i]
        if prompt and prompts[before]:
            if prompt != prompts[before] or not _begin_alike(first, second, prompt * width):
                prompt = 0
            if not _begin_alike(first, second, (prompt + CHANCE_TOKENS) * width):
                shared.append(prompt)
                continue
        shared.append(_equal_bytes(first, second) // width)
    return order, shared


def _begin_alike(first: bytes, second: bytes, size: int) -> bool:
    return len(second) >= size and first.startswith(second[:size])


def _equal_bytes(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    return int(differs.argmax()) if differs.any() else size


def _expert_bytes(segment: Segment) -> int:
    """How many bytes of experts it has for a token."""
    routing = segment.routing
    return routing.layers * routing.per_token * routing.id_bytes if routing else 0


def _with_images_and_experts(
    segment: Segment, tokens: int, width: int, images: dict[tuple[str, int], int]
) -> bytes:
    """For each token: its id, its image's number in `images`, a 1 if it has experts, and those."""
    rows = np.zeros((tokens, width), np.uint8)
    ids, experts = rows[:, : 2 * ID_BYTES].view("<i4"), rows[:, 2 * ID_BYTES :]
    ids[:, 0] = np.frombuffer(segment.token_ids, "<i4", tokens)
    for image in segment.media:
        number = images.setdefault((image.hash, image.offset), len(images) + 1)
        ids[image.offset : image.offset + image.length, 1] = number
    if segment.routing:
        size = _expert_bytes(segment)
        known = np.frombuffer(segment.routing.ids, np.uint8).reshape(-1, size)[:tokens]
        experts[: len(known), 0] = 1
        experts[: len(known), 1 : 1 + size] = known
    return rows.tobytes()
