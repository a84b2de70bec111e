"""Estimates from two sides' logprobs of sampled tokens whether their temperatures differ."""

import math
from collections.abc import Mapping
from typing import Any

TEMPERATURE_SUMS = ("gap_squared", "gap_by_height", "height_squared", "height_to_the_fourth")


def temperature_terms(logp: Any, log_ratio: Any, entropy: Any) -> list[Any]:
    """Each token's part of the `TEMPERATURE_SUMS`, from arrays or tensors.

    `logp` and `entropy` are the learner's, and `log_ratio` is `logp` less the sampler's.
    """
    # How far a token's logprob lies above the average of those that could be sampled.
    height = logp - log_ratio / 2 + entropy
    return [log_ratio**2, log_ratio * height, height**2, height**4]


def temperature_error(total: Mapping[str, float]) -> float:
    """By what share the sampler's temperature seems to exceed the learner's, beyond any noise.

    If pi is mu to the power 1 + e, then log (pi / mu) = e * height, to first order. So e is the
    slope of a regression on the height, to which rounding adds little, since it has no direction.
    """
    if not math.isfinite(total["height_to_the_fourth"] + total["gap_squared"]):
        return math.nan
    if not total["height_to_the_fourth"]:
        return 0.0
    slope = total["gap_by_height"] / total["height_squared"]
    spread = total["gap_squared"] / total["height_squared"]
    # Noise in only one side's logprobs is also in the height, and tilts the line by half of it.
    tilt = max(spread - slope * slope, 0) / 2
    # Where the model is sure of most tokens, a few unlikely ones decide the slope.
    effective_tokens = total["height_squared"] ** 2 / total["height_to_the_fourth"]
    explained = tilt + 3 * math.sqrt(spread / effective_tokens)
    return math.copysign(max(abs(slope) - explained, 0), slope)
