"""Context parallelism: each of several ranks runs the model on a part of one micro-batch.

For attention they trade their tokens for heads, so that each has all tokens of some heads and uses
the kernels of a single rank. This is the scheme of DeepSpeed-Ulysses (arXiv 2309.14509).
With more ranks than key-value heads, several hold the same keys and values. A loss still gets every
token of the micro-batch.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from rollstream.learner.packing import Masks, MicroBatch
from rollstream.learner.parallel.world import all_to_all


@dataclass
class ContextPart:
    """This rank's run of a micro-batch's stored tokens. All runs are padded to one length.

    The methods on tensors are collectives, and take the tokens as their first dimension.
    """

    mesh: DeviceMesh
    tokens: int
    """Of the whole micro-batch."""

    def __post_init__(self) -> None:
        self._ranks, self._rank = self.mesh.size(), self.mesh.get_local_rank()
        # torch.compile would make a graph of its own for a single token.
        self._length = max(math.ceil(self.tokens / self._ranks), 2)
        self._start = self._rank * self._length

    def own(self, values: NDArray[Any], padding: int = 0) -> NDArray[Any]:
        """This rank's rows of an array that has a row for each stored token."""
        part = np.full((self._length, *values.shape[1:]), padding, values.dtype)
        rows = values[self._start : self._start + self._length]
        part[: len(rows)] = rows
        return part

    def predicts(self, micro: MicroBatch) -> NDArray[np.bool_]:
        """For each target, whether the token before it is this rank's."""
        return np.asarray(micro.predictors // self._length == self._rank)

    def inputs(self, micro: MicroBatch) -> MicroBatch:
        """The micro-batch, with the inputs of the model and the head cut down to this rank's."""
        mine, masks = self.predicts(micro), micro.masks
        return dataclasses.replace(
            micro,
            token_ids=self.own(micro.token_ids),
            position_ids=self.own(micro.position_ids),
            predictors=micro.predictors[mine] - self._start,
            targets=micro.targets[mine],
            masks=masks and Masks(masks.sizes[mine], masks.ids[mine.repeat(masks.sizes)]),
        )

    def of_all_targets(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        """Joins the ranks' values. The gradient flows back only into this rank's own."""
        whole = values.new_zeros(count, *values.shape[1:]).index_copy_(0, places, values.detach())
        dist.all_reduce(whole, group=self.mesh.get_group())
        return whole.index_copy(0, places, values)

    def own_heads(self, values: Tensor) -> Tensor:
        return values.chunk(self._ranks)[self._rank]

    def to_heads(self, part: Tensor) -> Tensor:
        """[own tokens, heads, size] to [all tokens, own heads, size]."""
        # Where there are too few key heads, several ranks get the same.
        repeats = self._ranks // math.gcd(self._ranks, part.shape[1])
        if repeats > 1:
            part = part.repeat_interleave(repeats, dim=1)
        by_rank = part.unflatten(1, (self._ranks, -1)).transpose(0, 1)
        return self._exchange(by_rank).flatten(0, 1)[: self.tokens]

    def to_tokens(self, whole: Tensor) -> Tensor:
        """[all tokens, own heads, size] to [own tokens, heads, size]."""
        return self._exchange(self._by_rank(whole)).transpose(0, 1).flatten(1, 2)

    # A graph of these two would depend on how much padding the last rank has.
    @torch.compiler.disable
    def gather(self, part: Tensor) -> Tensor:
        """[own tokens, ...] to [all tokens, ...]."""
        return self._exchange(part.expand(self._ranks, *part.shape)).flatten(0, 1)[: self.tokens]

    @torch.compiler.disable
    def select(self, whole: Tensor) -> Tensor:
        """The reverse of `gather`: keeps this rank's tokens. It needs no other rank."""
        return self._by_rank(whole)[self._rank].clone()

    def _by_rank(self, whole: Tensor) -> Tensor:
        missing = self._ranks * self._length - self.tokens
        padded = pad(whole, (0, 0) * (whole.ndim - 1) + (0, missing))
        return padded.unflatten(0, (self._ranks, self._length))

    def _exchange(self, by_rank: Tensor) -> Tensor:
        return all_to_all(by_rank, self.mesh.get_group())
