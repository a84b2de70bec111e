"""Policy losses. pi is the learner, mu the sampler, r = pi / mu and A the advantage.

Each takes float32[N] tensors, and returns the loss per token and which tokens were clipped.
"""

import torch
from torch import Tensor


def dppo(
    logp: Tensor, sampled_logp: Tensor, advantage: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """-r * A, or 0 where (A > 0 and pi - mu > high) or (A < 0 and mu - pi > low)."""
    rise = logp.detach().exp() - sampled_logp.exp()
    clipped = ((advantage > 0) & (rise > high)) | ((advantage < 0) & (-rise > low))
    return _surrogate(logp - sampled_logp, advantage, clipped), clipped


def ppo(
    logp: Tensor, sampled_logp: Tensor, advantage: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """-min(r * A, clip(r, 1 - low, 1 + high) * A)."""
    ratio = (logp.detach() - sampled_logp).exp()
    clipped = ((advantage > 0) & (ratio > 1 + high)) | ((advantage < 0) & (ratio < 1 - low))
    bound = -ratio.clamp(1 - low, 1 + high) * advantage
    return torch.where(clipped, bound, _surrogate(logp - sampled_logp, advantage, clipped)), clipped


def _surrogate(log_ratio: Tensor, advantage: Tensor, clipped: Tensor) -> Tensor:
    """-r * A, or 0 where clipped."""
    advantage = advantage.masked_fill(clipped, 0)
    # Masked before exp: a ratio that overflows would turn its zero gradient into NaN.
    return -log_ratio.masked_fill(advantage == 0, 0).exp() * advantage


LOSSES = {"dppo": dppo, "ppo": ppo}
