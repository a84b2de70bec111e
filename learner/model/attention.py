"""Causal attention over a packed micro-batch, as an attention function for transformers."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rollstream.learner.parallel.context import ContextPart

PACKED = "rollstream_packed"
LARGEST_FUSED_HEAD = 256
# torch's kernel for CPUs skips hidden scores only in whole blocks of 512 keys. So in a sequence of
# a few such blocks, it is given this many queries at a time, with just the keys that they see.
CPU_QUERIES, SHORT_SEQUENCE = 128, 2048
# The kernel has always taken fewer key heads than query heads. Newer torch wants to be told.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class ImageSpan(NamedTuple):
    """An image's stored tokens, and their keys: those of its sequence, up to the image's end."""

    queries: slice
    keys: slice


@dataclass
class Layout:
    """Which keys each span of stored tokens attends to. The fields are those of `MicroBatch`."""

    gather: Tensor
    spans: list[int]
    lengths: list[int]
    span_bounds: Tensor
    """int32[S + 1]: 0 and the running sum of `spans`."""
    bounds: Tensor
    """The same for `lengths`."""
    places: Tensor
    """[T]: where each stored token lies among the W, in its own span's sequence."""
    previous: Tensor
    """[T]: the stored token before each one in its sequence, or -1 at a sequence's start."""
    most_keys: float = math.inf
    """How many of the W tokens a layer may gather at once."""
    context: ContextPart | None = None
    """Set if the layers see only this rank's part of the stored tokens."""
    images: list[ImageSpan] | None = None
    """Set, if only to no images, for a model whose image tokens also attend to later ones."""
    windows: set[int | None] = field(default_factory=set)
    """The sliding windows that uncompiled layers have asked for."""
    mixer_calls: int = 0
    """How many uncompiled layers of other kinds than attention have used it."""
    longest_span: int = field(init=False)
    """With `longest_sequence`, what a graph reads in place of the two lists."""
    longest_sequence: int = field(init=False)
    has_pieces: bool = field(init=False)
    """Whether the whole sequences are too many to gather at once."""

    def __post_init__(self) -> None:
        # The kernel only needs upper bounds, and a 1 would get a graph of its own.
        self.longest_span = max(2, *self.spans)
        self.longest_sequence = max(2, *self.lengths)
        self.has_pieces = len(self.lengths) > 1 and sum(self.lengths) > self.most_keys

    def pieces(self) -> Iterator["Layout"]:
        """The layouts of runs of spans whose sequences can be gathered at once.

        In each, `gather` and `previous` still count all stored tokens.
        """
        if not self.has_pieces:
            yield self
            return
        queries, keys = [0, *accumulate(self.spans)], [0, *accumulate(self.lengths)]
        start = 0
        for end in range(1, len(keys)):
            if end == len(self.spans) or keys[end + 1] - keys[start] > self.most_keys:
                own = slice(queries[start], queries[end])
                images = [
                    ImageSpan(_moved(each.queries, -own.start), _moved(each.keys, -keys[start]))
                    for each in self.images or ()
                    if own.start <= each.queries.start < own.stop
                ]
                yield Layout(
                    gather=self.gather[keys[start] : keys[end]],
                    spans=self.spans[start:end],
                    lengths=self.lengths[start:end],
                    span_bounds=self.span_bounds[start : end + 1] - own.start,
                    bounds=self.bounds[start : end + 1] - keys[start],
                    places=self.places[own] - keys[start],
                    previous=self.previous[own],
                    images=images,
                )
                start = end


def _moved(places: slice, distance: int) -> slice:
    return slice(places.start + distance, places.stop + distance)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Causal attention within each packed sequence: [1, heads, T, size] to [1, T, heads, size]."""
    if packed_layout is None:
        raise NotImplementedError("it does not pass the sequences' bounds to its attention")
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    layout = packed_layout
    if not torch.compiler.is_compiling():
        layout.windows.add(sliding_window)
    cap, sinks = options.get("softcap"), options.get("s_aux")
    is_one_kernel = _suits_flash(query, value) and not cap and sinks is None
    is_plain = layout.context is None and layout.images is None and not layout.has_pieces
    attend = _attend if is_one_kernel and is_plain else _attend_outside_the_graph
    return attend(query, key, value, layout, scaling, sliding_window, cap, sinks), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if context := layout.context:
        q, k, v = map(context.to_heads, (q, k, v))
        sinks = None if sinks is None else context.own_heads(sinks)
    options = scale, window, cap, sinks
    if layout.has_pieces:
        # Each piece's keys are gathered again in the backward pass, so only one's exist at a time.
        attend = partial(checkpoint, _attend_spans, use_reentrant=False, preserve_rng_state=False)
        pieces = list(layout.pieces())
        parts = zip(q.split([sum(each.spans) for each in pieces]), pieces, strict=True)
        output = torch.cat([attend(queries, k, v, piece, *options) for queries, piece in parts])
    else:
        output = _attend_spans(q, k, v, layout, *options)
    return (context.to_tokens(output) if context else output).unsqueeze(0)


def _attend_spans(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Takes the queries of the layout's spans, and the keys and values of all stored tokens."""
    k, v = (x.index_select(0, layout.gather) for x in (k, v))
    attend: Callable[..., Tensor] = flash if _suits_flash(q, v) else by_shape
    if cap or sinks is not None or q.shape[-1] > LARGEST_FUSED_HEAD:
        attend = partial(by_shape, kernel=partial(attend_in_blocks, cap=cap, sinks=sinks))
    output = attend(q, k, v, layout, scale, window)
    if layout.images:
        output = output.clone()
        for queries, keys in layout.images:
            output[queries] = _look_ahead(q[queries], k[keys], v[keys], scale, window)
    return output


# For what loops over sequences or images, whose number differs every time, or needs other ranks.
_attend_outside_the_graph = torch.compiler.disable(_attend)


def flash(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float | None, window: int | None
) -> Tensor:
    """One kernel for all spans. Queries are [T, heads, size], and the others [W, key heads, size].

    The kernel lines up a span's last query with its last key, for causality and for the window.
    """
    output = varlen_attn(
        q.contiguous(),
        k,
        v,
        layout.span_bounds,
        layout.bounds,
        layout.longest_span,
        layout.longest_sequence,
        scale=scale,
        # transformers counts the token itself in the window, and the kernel does not.
        window_size=(window - 1 if window else -1, 0),
        **_GROUPED,
    )
    assert isinstance(output, Tensor)
    return output


def by_shape(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float | None,
    window: int | None,
    kernel: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Computes what `flash` does on any device, with one call for the spans of each shape."""
    alike: dict[tuple[int, int], list[int]] = {}
    for i, shape in enumerate(zip(layout.spans, layout.lengths, strict=True)):
        alike.setdefault(shape, []).append(i)
    splits = q.split(layout.spans), k.split(layout.lengths), v.split(layout.lengths)
    outputs: dict[int, Tensor] = {}
    for members in alike.values():
        query, key, value = (_stacked([parts[i] for i in members]) for parts in splits)
        output = (kernel or _attend_from_end)(query, key, value, scale, window)
        outputs.update(zip(members, output.unbind(), strict=True))
    return torch.cat([outputs[i] for i in range(len(outputs))])


def _stacked(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts) if len(parts) > 1 else parts[0].unsqueeze(0)


def _attend_from_end(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """The queries belong to the last of the keys. Tensors are [batch, tokens, heads, size]."""
    queries, keys = q.shape[1], k.shape[1]
    if q.is_cpu and keys <= SHORT_SEQUENCE:
        return _attend_short(q, k, v, scale, window)
    before, blanks, mask = keys - queries, 0, None
    if before >= queries or (window and window < keys):
        mask = _visible(queries, keys, window, q.device)
    elif before:
        # `is_causal` lines up the first query with the first key. It skips the hidden half of the
        # scores, which a mask cannot, and that pays for a few blank queries in front.
        q, blanks = pad(q, (0, 0, 0, 0, before, 0)), before
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    output = scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    ).transpose(1, 2)
    return output[:, blanks:] if blanks else output


def _attend_short(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """The query heads of a key head become rows of one head, which makes the products larger."""
    key_heads, group = k.shape[2], q.shape[2] // k.shape[2]
    rows = math.ceil(q.shape[1] / math.ceil(q.shape[1] / CPU_QUERIES))
    visible = _visible(rows, k.shape[1], window, q.device).repeat_interleave(group, 0)
    # Each block's mask is a corner of this one, so the backward pass keeps no other.
    bias = q.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
    outputs = []
    for block, keys, values in _blocks(q, k, v, rows, window):
        folded = block.unflatten(2, (key_heads, group)).transpose(1, 2).flatten(2, 3)
        corner = bias[-folded.shape[2] :, -keys.shape[1] :]
        output = scaled_dot_product_attention(
            folded, keys.transpose(1, 2), values.transpose(1, 2), corner, scale=scale
        )
        outputs.append(output.unflatten(2, (-1, group)).transpose(1, 2))
    return torch.cat(outputs, dim=1).flatten(2, 3)


def _blocks(
    q: Tensor, k: Tensor, v: Tensor, rows: int, window: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """So many queries at a time, with the keys and values that any of them sees."""
    end = k.shape[1] - q.shape[1]
    for block in q.split(rows, dim=1):
        start, end = end, end + block.shape[1]
        seen = slice(max(start + 1 - window, 0) if window else 0, end)
        yield block, k[:, seen], v[:, seen]


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """bool[queries, keys], where the queries belong to the last of the keys."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible.triu(keys - queries + 1 - window) if window else visible


def _look_ahead(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """The queries belong to the last of the keys, and see all but those before their window."""
    mask = None
    if window:
        mask = q.new_ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1 - window)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    output = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def _suits_flash(q: Tensor, v: Tensor) -> bool:
    size = q.shape[-1]
    return (
        # On the meta device, tensors are counted to learn what a GPU would hold.
        (q.is_cuda or q.is_meta)
        and q.dtype == torch.bfloat16
        and size == v.shape[-1]
        and size % 8 == 0
        and size <= LARGEST_FUSED_HEAD
    )


AttentionInterface.register(PACKED, packed_attention)


# Scores in a block: enough to keep a matrix product busy on each kind of device.
BLOCK_SCORES = {"cuda": 2**27, "cpu": 2**22}
MOST_QUERIES = 1024


def attend_in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    window: int | None,
    *,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The queries belong to the last of the keys. Tensors are [batch, tokens, heads, size].

    No scores are saved: the backward pass computes each block's again.
    """
    batch, _, heads, size = q.shape
    keys = k.shape[1]
    most_keys = min(keys, window + MOST_QUERIES) if window else keys
    budget = BLOCK_SCORES["cpu" if q.is_cpu else "cuda"]
    rows = min(max(budget // (batch * heads * most_keys), 1), MOST_QUERIES)
    outputs = []
    for block in _blocks(q, k, v, rows, window):
        inputs = *block, scale or size**-0.5, window, cap, sinks
        outputs.append(checkpoint(_block, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs, dim=1)


def _block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """sum_j exp(s_j) v_j / (exp(sink) + sum_j exp(s_j)), with s = cap * tanh(scale * q k / cap)."""
    queries, keys, key_heads = q.shape[1], k.shape[1], k.shape[2]
    grouped = (q.float() * scale).unflatten(2, (key_heads, -1))
    scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k.float())
    if cap:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~_visible(queries, keys, window, q.device), -torch.inf)
    if sinks is not None:
        column = sinks.float().view(key_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, column], dim=-1)
    weights = scores.softmax(-1)[..., :keys].to(v.dtype)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, v).flatten(2, 3)
