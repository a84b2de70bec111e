"""Hidden states to logprobs, and their gradient, from one pass over the logits, chunk by chunk.

The derivative of a token's logprob by its logits does not depend on the loss. So the forward pass
computes it while it has the logits, and the backward pass is left with two matrix products.
Only a loss that also reads the entropy, or other tokens' logprobs, has the logits computed again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from rollstream.learner.compilation import compiled
from rollstream.learner.device import to_device
from rollstream.learner.packing import Masks

# Logits in a chunk: enough to keep a matrix product busy on each kind of device.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**23}
# More tokens than this gain a CPU's products nothing, and push the softmax out of its cache.
CPU_CHUNK_TOKENS = 256
# Derivatives that wait for the backward pass. On a GPU, those of 8,192 tokens of a vocabulary of
# 160,000 in bfloat16. Beyond this, a chunk's are computed again, so that memory stays bounded.
KEPT_BYTES = {"cuda": 5 * 2**29, "cpu": 2**29}
# An excluded logit. Its probability is 0, and unlike -inf it adds no NaN to the entropy.
EXCLUDED = -1e30
LN2 = math.log(2)


class Softmax(NamedTuple):
    """What the softmax over the vocabulary gives for one chunk of tokens."""

    logp: Tensor
    entropy: Tensor
    derivative: Tensor | None
    """[tokens, vocabulary]: d logp / d logits."""


class Exclusions:
    """The logits that the server could not choose, because of a sampling mask or a ban."""

    def __init__(self, masks: Masks | None, banned: Sequence[int], device: torch.device) -> None:
        self._banned = to_device(np.array(banned, dtype=np.int64), device)
        self._bounds = None
        if masks:
            self._bounds = np.concatenate([[0], masks.sizes.cumsum()])
            owners = np.arange(len(masks.sizes), dtype=np.int32).repeat(masks.sizes)
            self._has_mask, self._owners, self._ids = (
                to_device(each, device) for each in (masks.sizes > 0, owners, masks.ids)
            )

    def of(self, rows: slice, vocabulary: int) -> Tensor:
        """bool[rows or 1, vocabulary]. It is made for one chunk of tokens at a time."""
        if self._bounds is None:
            excluded = self._banned.new_zeros(1, vocabulary, dtype=torch.bool)
        else:
            excluded = self._has_mask[rows, None].repeat(1, vocabulary)
            kept = slice(self._bounds[rows.start], self._bounds[rows.stop])
            places = (self._owners[kept] - rows.start).long() * vocabulary + self._ids[kept]
            # An assignment would copy its value from the host, and wait for that.
            excluded.view(-1).index_fill_(0, places, False)
        return excluded.index_fill_(1, self._banned, True)


class Head:
    """log softmax(z / temperature), where z = cap * tanh(scale * (W h + b) / cap), in float32."""

    def __init__(self, config: PreTrainedConfig) -> None:
        caps = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        self.cap: float | None = next(filter(None, (getattr(config, n, None) for n in caps)), None)
        self.scale: float = getattr(config, "logit_scale", None) or 1.0
        self.scale /= getattr(config, "logits_scaling", None) or 1.0
        self.float32 = False
        """Whether W h + b is kept in float32, and not rounded to the precision of W and h."""
        self.low_rank: tuple[Tensor, Tensor] | None = None
        """An adapter's A and B, with which W becomes W + B A."""
        self.observer: Callable[[Tensor], None] | None = None
        """Is shown each chunk's logprobs over the whole vocabulary."""
        self.keeps_derivatives = True
        """Otherwise the backward pass computes all logits again."""
        self._softmax: Callable[..., Softmax] = _softmax
        self._gradient: Callable[..., Tensor] = _gradient

    def compile(self) -> None:
        self._softmax, self._gradient = compiled(_softmax), compiled(_gradient)

    def softmax(self, logits: Tensor, *arguments: Any) -> Softmax:
        # torch.compile would make a graph of its own for a single row.
        return (self._softmax if len(logits) > 1 else _softmax)(logits, *arguments)

    def gradient(self, logits: Tensor, *arguments: Any) -> Tensor:
        return (self._gradient if len(logits) > 1 else _gradient)(logits, *arguments)

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.float32 or weight.dtype == torch.float32:
            return linear(hidden, weight, bias)
        # As in vLLM. Only a GPU gives this product without float32 copies of its factors.
        if weight.is_cuda:
            product = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:
            product = linear(hidden.float(), weight.float())
        return product if bias is None else product.add_(bias)

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        masks: Masks | None = None,
        banned: Sequence[int] = (),
    ) -> tuple[Tensor, Tensor]:
        """Each target's logprob, and the entropy. `hidden` is [N, width], `targets` [N] or [N, K].

        Where a target has a mask, the softmax is over the mask's ids alone, and the logprob of a
        further target outside it means nothing. The softmax never has `banned`.
        """
        cap = self.cap or 1.0
        # Tensors, so that a new temperature needs no new graph.
        outer = hidden.new_full((), (self.cap or self.scale) / temperature, dtype=torch.float32)
        inner = torch.full_like(outer, self.scale / cap) if self.cap else None
        exclusions = Exclusions(masks, banned, hidden.device) if masks or banned else None
        a, b = self.low_rank or (None, None)
        reduced = None if a is None else linear(hidden, a)
        keeps = self.keeps_derivatives and torch.is_grad_enabled()
        kept_bytes = KEPT_BYTES[_kind(weight)] if keeps else 0
        columns = targets if targets.ndim == 2 else targets[:, None]
        logp, entropy = _ChunkedLogprobs.apply(
            hidden, weight, bias, reduced, b, columns, inner, outer, exclusions, self, kept_bytes
        )
        # FSDP warns of an output that is a view.
        return logp.view(targets.shape).clone(), entropy


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reduced: Tensor | None,
        b: Tensor | None,
        targets: Tensor,
        inner: Tensor | None,
        outer: Tensor,
        exclusions: Exclusions | None,
        head: Head,
        kept_bytes: int,
    ) -> tuple[Tensor, Tensor]:
        def chunk(rows: slice) -> tuple[Tensor, Tensor | None]:
            logits = _adapted(head.logits(hidden[rows], weight, bias), reduced, b, rows)
            return logits, exclusions.of(rows, len(weight)) if exclusions else None

        def softmax(rows: slice, derivative_dtype: torch.dtype | None) -> Softmax:
            logits, excluded = chunk(rows)
            if head.observer:
                head.observer((_squash(logits, inner) * outer).log_softmax(-1))
            # Copies, because a compiled function is specialised on a view's offset.
            first = targets[rows, 0].clone()
            result = head.softmax(logits, first, inner, outer, excluded, derivative_dtype)
            logp = result.logp[:, None]
            if targets.shape[1] > 1:
                z = _squash(logits.gather(1, targets[rows]), inner) * outer
                logp = logp + (z - z[:, :1])
            return result._replace(logp=logp)

        def gradient(rows: slice, *upstreams: Tensor) -> Tensor:
            logits, excluded = chunk(rows)
            own = (each[rows].clone() for each in (targets, *upstreams))
            return head.gradient(logits, *own, inner, outer, excluded, weight.dtype)

        logp, entropy = outer.new_empty(targets.shape), outer.new_empty(len(targets))
        derivatives = {}
        for rows in _chunks(len(targets), weight):
            # Always the same function where there is a gradient, so one graph serves all sizes.
            result = softmax(rows, weight.dtype if kept_bytes else None)
            logp[rows], entropy[rows] = result.logp, result.entropy
            if rows.stop * len(weight) * weight.itemsize <= kept_bytes:
                derivatives[rows.start] = result.derivative
            del result
        ctx.save_for_backward(hidden, weight, bias, reduced, b)
        ctx.set_materialize_grads(False)
        ctx.functions, ctx.derivatives, ctx.shape = (softmax, gradient), derivatives, logp.shape
        return logp, entropy

    @staticmethod
    def backward(
        ctx: Any, d_logp: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, reduced, b = ctx.saved_tensors
        # The closures hold the head's inputs, which must not outlive this pass.
        (softmax, gradient), ctx.functions = ctx.functions, None
        if d_logp is None:
            d_logp = hidden.new_zeros(ctx.shape, dtype=torch.float32)
        if d_entropy is None and ctx.shape[1] > 1:
            d_entropy = d_logp.new_zeros(len(d_logp))
        d_hidden = torch.empty_like(hidden)
        # Under LoRA the head is frozen.
        d_weight, d_bias, d_reduced, d_b = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip(
                (weight, bias, reduced, b), ctx.needs_input_grad[1:5], strict=True
            )
        )
        for rows in _chunks(len(hidden), weight):
            derivative = ctx.derivatives.pop(rows.start, None)
            # The loss's factor goes on the narrow side of each product.
            factor = d_logp[rows]
            if d_entropy is not None:
                del derivative
                derivative = gradient(rows, d_logp, d_entropy)
                factor = factor.new_ones(len(factor), 1)
            elif derivative is None:
                derivative = softmax(rows, weight.dtype).derivative
            d_hidden[rows] = factor * (derivative @ weight)
            if d_weight is not None:
                _add_product(d_weight, derivative.T, factor * hidden[rows])
            if d_bias is not None:
                _add_product(d_bias[:, None], derivative.T, factor)
            if d_reduced is not None and d_b is not None:
                d_reduced[rows] = factor * (derivative @ b)
                _add_product(d_b, derivative.T, factor * reduced[rows])
        return d_hidden, d_weight, d_bias, d_reduced, d_b, *[None] * 6


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Multiplies in the precision of `left`, and adds in float32."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right.to(left.dtype)


def _adapted(logits: Tensor, reduced: Tensor | None, b: Tensor | None, rows: slice) -> Tensor:
    """Adds B A h, where `reduced` is A h."""
    if reduced is None or b is None:
        return logits
    return logits.addmm_(reduced[rows].to(logits.dtype), b.T.to(logits.dtype))


def _kind(weight: Tensor) -> str:
    return "cpu" if weight.is_cpu else "cuda"


def _chunks(tokens: int, weight: Tensor) -> Iterator[slice]:
    count = min(-(-tokens * len(weight) // CHUNK_LOGITS[_kind(weight)]), tokens)
    if weight.is_cpu:
        count = max(count, -(-tokens // CPU_CHUNK_TOKENS))
    ends = [tokens * (i + 1) // count for i in range(count)]
    return (slice(a, b) for a, b in pairwise([0, *ends]))


def _squash(logits: Tensor, inner: Tensor | None) -> Tensor:
    return logits.float() if inner is None else (logits.float() * inner).tanh()


def _softmax(
    logits: Tensor,
    targets: Tensor,
    inner: Tensor | None,
    outer: Tensor,
    excluded: Tensor | None,
    derivative_dtype: torch.dtype | None,
) -> Softmax:
    """d logp / d z = onehot(target) - softmax(z), carried back through the scale and the cap.

    It works in base 2. On a CPU, exp2 is twice as fast as exp, and twenty times where it gives 0.
    """
    squashed = _squash(logits, inner)
    z = squashed * (outer / LN2)
    if excluded is not None:
        z.masked_fill_(excluded, EXCLUDED)
    z.sub_(z.amax(-1, keepdim=True))
    # CUDA has no built kernel for exp2, and would compile one while the run waits.
    weights = z.exp2() if z.is_cpu else (z * LN2).exp_()
    total = weights.sum(-1)
    if torch.compiler.is_compiling():
        # This becomes one kernel. Gather or scatter would store float32 copies of z.
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        chosen = z.where(is_target, 0).sum(-1)
    else:
        chosen = z.gather(1, targets[:, None])[:, 0]
    logp = chosen * LN2 - total.log()
    entropy = total.log() - z.mul_(weights).sum(-1) * LN2 / total
    del z
    if derivative_dtype is None:
        return Softmax(logp, entropy, None)
    derivative = weights.mul_(-outer / total[:, None])
    if torch.compiler.is_compiling():
        derivative = derivative + is_target * outer
    else:
        derivative.scatter_add_(1, targets[:, None], outer.expand(len(targets), 1))
    if inner is not None:
        derivative.mul_((1 - squashed.square()) * inner)
    return Softmax(logp, entropy, derivative.to(derivative_dtype))


def _gradient(
    logits: Tensor,
    targets: Tensor,
    d_logp: Tensor,
    d_entropy: Tensor,
    inner: Tensor | None,
    outer: Tensor,
    excluded: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The loss's gradient by the logits, from those by K targets' logprobs and by the entropy.

    With p = softmax(z) and the entropy H, d H / d z = -p * (log p + H).
    """
    squashed = _squash(logits, inner)
    z = squashed * outer
    if excluded is not None:
        z.masked_fill_(excluded, EXCLUDED)
    logprobs = z.sub_(z.logsumexp(-1, keepdim=True))
    probabilities = logprobs.exp()
    entropy = -(probabilities * logprobs).sum(-1, keepdim=True)
    factors = logprobs.add_(entropy).mul_(d_entropy[:, None]).add_(d_logp.sum(-1, keepdim=True))
    gradient = probabilities.mul_(factors).neg_()
    if torch.compiler.is_compiling():
        ids = torch.arange(logits.shape[1], device=logits.device)
        for k in range(targets.shape[1]):
            gradient = gradient + (ids == targets[:, k, None]) * d_logp[:, k, None]
    else:
        gradient.scatter_add_(1, targets, d_logp)
    gradient.mul_(outer)
    if inner is not None:
        gradient.mul_((1 - squashed.square()) * inner)
    return gradient.to(dtype)
