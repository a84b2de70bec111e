"""The rule by which every way to train compares the learner's logprobs with the sampler's."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollstream.common.model_files import model_file
from rollstream.common.temperature import TEMPERATURE_SUMS, temperature_error, temperature_terms
from rollstream.rollout.protocol import Sampling
from rollstream.schemas.config import Config
from rollstream.schemas.errors import RollstreamError

# The mean gap that rounding explains at a temperature of 1 or more, with room to spare.
IN_FLOAT32 = 0.01
IN_BFLOAT16 = 0.15
# A wrong temperature can hide within that gap, and shows in the gap's direction.
LARGEST_TEMPERATURE_ERROR = 0.025

START_AGAIN = "Mend it and start with --fresh, since the queued rollouts have the same fault."

_OF_PRECISION = re.compile(r"-q$|--(quantization|(\w+[-_])*dtype)")
_OF_THE_MODEL = re.compile(r"--(hf.overrides|logits.proc|logprobs.mode|max.model.len|speculative)")


def sampling_for_check(config: Config) -> Sampling:
    """For a sample that is made only to be compared. A temperature shows in 1,000 tokens."""
    rollout = config.rollout
    return Sampling(64, rollout.temperature, rollout.top_p, rollout.top_k, n=16, ignore_eos=True)


def compare(logp: ArrayLike, entropy: ArrayLike, sampled_logp: ArrayLike) -> dict[str, float]:
    """The metrics that `refuse_gap` judges, for tokens that no training step has seen."""
    ours = np.asarray(logp, np.float64)
    log_ratio = ours - np.asarray(sampled_logp)
    sums = np.sum(temperature_terms(ours, log_ratio, np.asarray(entropy)), axis=1).tolist()
    return {
        "logprob_gap": float(np.abs(log_ratio).mean()),
        "temperature_error": temperature_error(dict(zip(TEMPERATURE_SUMS, sums, strict=True))),
    }


def refuse_gap(
    metrics: Mapping[str, Any],
    config: Config,
    advice: str = START_AGAIN,
    *,
    has_trained: bool = False,
) -> None:
    """Raises if the logprobs differ by more than rounding explains. No token may be stale."""
    whole_step: float = metrics.get("logprob_gap", 0)
    gap = metrics.get("first_update_gap", whole_step)
    limit, error = _largest_gap(config, has_trained), metrics.get("temperature_error", 0)
    is_default = config.learner.max_logprob_gap is None
    largest_error = LARGEST_TEMPERATURE_ERROR / min(config.rollout.temperature, 1)
    if not math.isfinite(gap):
        raise RollstreamError(
            "The learner's logprobs of the sampled tokens are not finite, though the sampler's "
            "were. Nothing was trained. Check the weights of model.path, and model.dtype."
        )
    if gap > limit:
        by = "rounding explains" if is_default else "the config allows"
        finding = f"{gap:.3g} away from the sampler's on average, and {by} {limit:.3g}"
    elif is_default and math.isfinite(limit) and abs(error) > largest_error:
        finding = (
            f"consistently {'sharper' if error > 0 else 'flatter'} than the sampler's, as if their "
            f"temperatures were at least {abs(error):.0%} apart"
        )
    else:
        return
    raise RollstreamError(
        f"On the same weights, the learner's logprobs are {finding}. Nothing was trained. "
        "Likely causes:\n"
        + "".join(f"- {cause}\n" for cause in _causes(config))
        + f"{advice} To train regardless, set learner.max_logprob_gap above {gap:.3g}."
    )


def _largest_gap(config: Config, has_trained: bool) -> float:
    if config.learner.max_logprob_gap is not None:
        return config.learner.max_logprob_gap
    if _is_biased(config):
        return float("inf")
    # Others' servers may have any precision, and so may an earlier config or a served adapter.
    is_known = config.inference.is_local and not (has_trained or _flags(config, _OF_PRECISION))
    limit = IN_FLOAT32 if is_known and config.model.dtype == "float32" else IN_BFLOAT16
    # The temperature divides the logits' errors too.
    return limit / min(config.rollout.temperature, 1)


def _is_biased(config: Config) -> bool:
    """Whether the sampler normalises over fewer tokens than the learner, which has no masks."""
    return config.rollout.limits_vocabulary and not config.rollout.sampling_masks


def _causes(config: Config) -> Iterator[str]:
    """What may have caused a gap under this config, the likeliest first."""
    inference, flags = config.inference, _flags(config, _OF_PRECISION, _OF_THE_MODEL)
    model_config = model_file(config.model, "config.json").read_text(errors="replace")
    if flags:
        yield f"inference.args changes what the servers compute: {', '.join(flags)}."
    if inference.urls and '"longrope"' in model_config:
        yield (
            "With LongRoPE, the context's length decides every token's position. Start the servers "
            f"at inference.urls with --max-model-len {config.model.max_length}."
        )
    if inference.urls:
        part = "base weights" if config.learner.lora_rank else "config.json"
        yield f"A server at inference.urls is quantised, or does not have the {part} of model.path."
    if _is_biased(config):
        yield "Without sampling masks, rollout.top_p and rollout.top_k raise the logprobs."
    if config.model.dtype != "float32" and re.search(r'experts\w*": [1-9]', model_config):
        yield "In bfloat16, rounding sends some tokens to other experts than the sampler chose."
    if any(":" in each.workflow for each in config.rollout.variants):
        yield "rollout.workflow returns tokens in another context than they were sampled in."
    if inference.engine == "embedded" and not inference.urls:
        yield (
            "The model's own code gives long sequences other logprobs with a cache than without. "
            'Compare with inference.engine = "vllm".'
        )
    else:
        yield (
            "The server and transformers implement this architecture differently. Compare with "
            'inference.engine = "embedded" and model.dtype = "float32".'
        )


def _flags(config: Config, *patterns: re.Pattern[str]) -> list[str]:
    names = (each.partition("=")[0] for each in config.inference.args)
    return [name for name in names if any(pattern.match(name) for pattern in patterns)]
