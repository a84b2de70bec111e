"""Causal attention over a packed micro-batch, as an attention function for transformers."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED = "rollstream_packed"


@dataclass
class Layout:
    """How stored tokens make whole sequences. The fields are those of `MicroBatch`."""

    gather: Tensor
    select: Tensor
    lengths: list[int]
    bounds: Tensor
    """int32[S + 1]: 0 and the running sum of `lengths`."""
    windows: set[int | None] = field(default_factory=set)
    """The sliding windows that layers have asked for."""


# The number and lengths of the sequences differ every time, which no graph should depend on.
@torch.compiler.disable
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, T, size] and returns [1, T, heads, size]."""
    extras = {
        "a mask of its own": attention_mask,
        "soft-capped scores": options.get("softcap"),
        "sinks": options.get("s_aux"),
    }
    for name, extra in extras.items():
        if extra is not None:
            raise NotImplementedError(f"its attention has {name}")
    layout = packed_layout
    layout.windows.add(sliding_window)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    q, k, v = (x.index_select(0, layout.gather) for x in (q, k, v))
    attend = flash if _suits_flash(q, v) else by_length
    output = attend(q, k, v, layout, scaling, sliding_window)
    return output.index_select(0, layout.select).unsqueeze(0), None


def flash(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float | None, window: int | None
) -> Tensor:
    """One kernel for all sequences. Tensors are [W, heads, size]."""
    # torch 2.13 refuses fewer key heads without `enable_gqa`, which 2.11 lacks.
    repeats = q.shape[1] // k.shape[1]
    k, v = (x.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2).contiguous() for x in (k, v))
    longest = max(layout.lengths)
    # transformers counts the token itself in the window, and the kernel does not.
    reach = (window - 1 if window else -1, 0)
    output = varlen_attn(
        q, k, v, layout.bounds, layout.bounds, longest, longest, scale=scale, window_size=reach
    )
    assert isinstance(output, Tensor)
    return output


def by_length(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float | None, window: int | None
) -> Tensor:
    """The same on any device and in any precision, with one call for each length."""
    runs = [(length, length * len(list(run))) for length, run in groupby(layout.lengths)]
    splits = (x.split([tokens for _, tokens in runs]) for x in (q, k, v))
    outputs = []
    for (length, _), *parts in zip(runs, *splits, strict=True):
        mask = None
        if window and window < length:
            mask = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        query, key, value = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in parts)
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _suits_flash(q: Tensor, v: Tensor) -> bool:
    size = q.shape[-1]
    return (
        q.is_cuda
        and q.dtype == torch.bfloat16
        and size == v.shape[-1]
        and size % 8 == 0
        and size <= 256
    )


AttentionInterface.register(PACKED, packed_attention)
