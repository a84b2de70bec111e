"""Packing for the layers of a hybrid model that carry a state from token to token.

Linear attention, Mamba and short convolutions are all called mixers here. transformers' modules
know nothing of shared prefixes, so a mixer is given whole sequences. Gated DeltaNet, the linear
attention of Qwen3.5 and Qwen3-Next, is computed here instead: all but the delta rule itself then
runs once on each stored token. The probe checks both against transformers' own layer at each start.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from rollstream.learner.device import to_device
from rollstream.learner.model.attention import Layout


def find_mixers(layers: nn.ModuleList) -> list[nn.Module]:
    """Finds the modules that carry a state from token to token.

    In transformers, each of them has a convolution over its tokens.
    """
    parts = (part for layer in layers for part in layer.children())
    return [part for part in parts if any(isinstance(m, nn.Conv1d) for m in part.children())]


def keep_sequences_apart(mixer: nn.Module) -> None:
    mixer.forward = partial(_mix, mixer, mixer.forward)


def _mix(
    mixer: nn.Module,
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *arguments: Any,
    packed_layout: Layout | None = None,
    **options: Any,
) -> Tensor:
    """Takes and returns [1, T, width]."""
    layout = packed_layout
    if layout is None:
        return forward(hidden_states, *arguments, **options)
    if not torch.compiler.is_compiling():
        layout.mixer_calls += 1
    stored = hidden_states.squeeze(0)
    if layout.context:
        # A state needs every token before it, so each context rank runs the whole mixer.
        stored = layout.context.gather(stored)
    if type(mixer).__name__ in DELTA_NET_CLASSES:
        output = gated_delta_net(mixer, stored, layout)
    else:
        output = in_padded_batches(lambda x: forward(x, *arguments, **options), [stored], layout)
    return (layout.context.select(output) if layout.context else output).unsqueeze(0)


# Sequences share a batch while they are at least this share of its longest.
LEAST_FILL = 0.75


# It loops over the sequences, whose number differs every time.
@torch.compiler.disable
def in_padded_batches(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], layout: Layout
) -> Tensor:
    """The inputs and the result are [T, ...]. `function` gets and gives [batch, tokens, ...].

    A batch's sequences are padded at their ends.
    """
    wholes = layout.gather.split(layout.lengths)

    def run(members: list[int], *stored: Tensor) -> Tensor:
        places = nn.utils.rnn.pad_sequence([wholes[i] for i in members], batch_first=True)
        batches = (x.index_select(0, places.flatten()).unflatten(0, places.shape) for x in stored)
        rows = zip(members, function(*batches).unbind(), strict=True)
        return torch.cat([row[: layout.lengths[i]][-layout.spans[i] :] for i, row in rows])

    spans: dict[int, Tensor] = {}
    room = tokens = len(inputs[0])
    for members in _batches(layout.lengths, tokens):
        # A shared prefix runs once for each sequence on it, but must not be saved as often.
        room -= len(members) * layout.lengths[members[0]]
        if room >= 0:
            output = run(members, *inputs)
        else:
            output = checkpoint(
                run, members, *inputs, use_reentrant=False, preserve_rng_state=False
            )
        spans.update(zip(members, output.split([layout.spans[i] for i in members]), strict=True))
    return torch.cat([spans[i] for i in range(len(spans))])


def _batches(lengths: list[int], most_tokens: int) -> Iterator[list[int]]:
    """Sequences of like length, the longest first, with at most this many tokens and padding."""
    members: list[int] = []
    for i in np.argsort(lengths, kind="stable")[::-1].tolist():
        longest = lengths[members[0]] if members else 0
        if lengths[i] < LEAST_FILL * longest or (len(members) + 1) * longest > most_tokens:
            yield members
            members = []
        members.append(i)
    yield members


log = logging.getLogger(__name__)

DELTA_NET_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
# The tokens that flash-linear-attention's kernels take at a time.
CHUNK = 64


def gated_delta_net(mixer: Any, stored: Tensor, layout: Layout) -> Tensor:
    """Takes and returns [T, width]. `mixer` is transformers' module, which holds the weights."""
    qkv, gate, strength, decay = _project(mixer, stored)
    qkv = causal_convolution(mixer.conv1d, qkv, layout.previous)
    qkv = ACT2FN[mixer.activation](qkv)
    q, k, v = qkv.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=1)
    q, k = (_normalized(x.unflatten(1, (-1, mixer.head_k_dim))).to(stored.dtype) for x in (q, k))
    v = v.unflatten(1, (-1, mixer.head_v_dim)).to(stored.dtype).contiguous()
    log_decay = -mixer.A_log.float().exp() * softplus(decay.float() + mixer.dt_bias)
    mixed = _delta_rule(q, k, v, log_decay, strength.sigmoid(), layout)
    mixed = mixer.norm(mixed.flatten(0, 1), gate.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(mixed.view(-1, mixer.value_dim))


def causal_convolution(convolution: nn.Conv1d, stored: Tensor, previous: Tensor) -> Tensor:
    """A depthwise convolution over [T, channels], in float32, which follows `Layout.previous`."""
    *earlier_weights, own_weight = convolution.weight.float()[:, 0].unbind(1)
    stored = stored.float()
    output, places = stored * own_weight, previous
    for weight in reversed(earlier_weights):
        exists, safe = places >= 0, places.clamp(min=0)
        output = output + torch.where(exists[:, None], stored.index_select(0, safe), 0) * weight
        places = torch.where(exists, previous[safe], -1)
    return output if convolution.bias is None else output + convolution.bias


def _project(mixer: Any, stored: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values side by side, and the raw output gate, write strength and decay."""
    if hasattr(mixer, "in_proj_qkv"):
        parts = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
        qkv, gate, strength, decay = (part(stored) for part in parts)
        return qkv, gate, strength, decay
    # Qwen3-Next interleaves them by head.
    projected = mixer.in_proj_qkvz(stored[None]), mixer.in_proj_ba(stored[None])
    q, k, v, gate, strength, decay = (
        x[0].flatten(1) for x in mixer.fix_query_key_value_ordering(*projected)
    )
    return torch.cat([q, k, v], dim=1), gate, strength, decay


def _normalized(x: Tensor) -> Tensor:
    """Normalises the vectors here, as the kernels would tune themselves again for each length."""
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


# Neither way of computing it can be traced.
@torch.compiler.disable
def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, layout: Layout
) -> Tensor:
    """Each is [T, heads, ...], and so is the result. Several value heads may share a key head."""
    inputs = q, k, v, log_decay, strength
    if not has_kernels(q.device):
        return _by_reference(*inputs, layout)
    # A shared prefix runs once for each sequence on it, but must not be saved as often.
    outputs = [
        checkpoint(_by_kernels, *inputs, piece, use_reentrant=False, preserve_rng_state=False)
        for piece in layout.pieces()
    ]
    return torch.cat(outputs) if layout.has_pieces else outputs[0]


@cache
def has_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if find_spec("fla") is None:
        log.warning(
            "Linear attention is slow, and takes more memory than planned, without its kernels. "
            "Run: pip install fla-core"
        )
        return False
    return True


def _by_kernels(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, layout: Layout
) -> Tensor:
    """One call of flash-linear-attention for all whole sequences, laid end to end."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    wholes = (x.index_select(0, layout.gather)[None] for x in (q, k, v, log_decay, strength))
    output, _ = chunk_gated_delta_rule(
        *wholes,
        cu_seqlens=layout.bounds,
        # Left to find these, the library would wait for the GPU.
        chunk_indices=to_device(_chunks(layout.lengths), q.device),
    )
    return output.squeeze(0).index_select(0, layout.places)


def _chunks(lengths: list[int]) -> NDArray[np.int32]:
    """int32[chunks, 2]: each chunk's sequence, and its number within that."""
    counts = -(-np.array(lengths) // CHUNK)
    sequences = np.arange(len(counts)).repeat(counts)
    numbers = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    return np.stack([sequences, numbers], axis=1).astype(np.int32)


def _by_reference(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, layout: Layout
) -> Tensor:
    """transformers' own rule, which runs on any device and knows no bounds."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    def rule(*batches: Tensor) -> Tensor:
        return modeling_qwen3_5.torch_chunk_gated_delta_rule(*batches)[0]

    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    return in_padded_batches(rule, (q, k, v, log_decay, strength), layout)
