"""Checks at start that the learner's shortcuts compute what the model itself does.

They run on the CPU in float32, where rounding cannot hide a difference, with one layer's weights in
memory at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations import hub_kernels

from rollstream.learner.model.policy import Policy, layout_of
from rollstream.learner.model.pretrained import Pretrained, holding
from rollstream.learner.model.vision import Vision
from rollstream.learner.packing import TOKEN_FIELDS, Sample, pack
from rollstream.schemas.errors import InputError

TOLERANCE = 2e-3
# Names in a config's `layer_types`.
_MIXING = {"linear_attention", "conv", "mamba", "hybrid"}
_PACKABLE = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}


@torch.no_grad()
def obstacle_to_packing(policy: Policy, pretrained: Pretrained) -> str:
    """Why sequences cannot share a micro-batch, or "". Refuses a head that we cannot reproduce."""
    with _reading_layer_by_layer(policy, pretrained), _without_gpu_kernels():
        return _obstacle(policy)


@contextmanager
def _without_gpu_kernels() -> Iterator[None]:
    """Makes transformers use its plain torch code, by telling it that the model is being exported.

    Otherwise version 5.17 gives CPU tensors to flash-linear-attention, which needs a GPU.
    """
    module: Any = hub_kernels
    original = getattr(module, "is_torchdynamo_exporting", None)
    module.is_torchdynamo_exporting = lambda: True
    try:
        yield
    finally:
        module.is_torchdynamo_exporting = original


@contextmanager
def _reading_layer_by_layer(policy: Policy, pretrained: Pretrained) -> Iterator[None]:
    """Lets a policy without weights run: each layer has its own only while it is called."""
    names = {parameter: name for name, parameter in policy.model.named_parameters()}
    # Layers take turns in the same memory, since fresh pages cost more than the copy does.
    rooms: dict[tuple[str, torch.Size], Tensor] = {}

    def read(parameter: nn.Parameter, room: str) -> Tensor:
        name, key = names[parameter], (room, parameter.shape)
        if key not in rooms:
            rooms[key] = torch.empty(parameter.shape)
        return rooms[key].copy_(pretrained.read([name])[name])

    def run(layer: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with holding({p: read(p, f"layer {name}") for name, p in layer.named_parameters()}):
            return forward(*args, **options)

    in_layers = set(policy.layers.parameters())
    with ExitStack() as stack:
        for layer in policy.layers:
            layer.forward = partial(run, layer, layer.forward)
            stack.callback(delattr, layer, "forward")
        others = {p: read(p, name) for p, name in names.items() if p not in in_layers}
        stack.enter_context(holding(others))
        yield


def _obstacle(policy: Policy) -> str:
    policy.set_packing(False)
    samples = _samples(policy.model.get_input_embeddings().num_embeddings)
    if policy.vision:
        samples = [_with_image_tokens(each, policy.vision) for each in samples]
    try:
        expected = [_own_logprobs(policy, sample) for sample in samples]
        has_plain_head = _has_plain_head(policy, samples[0], expected[0])
    except Exception as error:
        # An architecture that does not fit can fail anywhere in its own code.
        raise InputError(
            f"model.path: the learner cannot run {type(policy.model).__name__} on text alone: it "
            f"raised {error!r}. Choose another model."
        ) from error
    if not has_plain_head:
        raise InputError(
            f"model.path: {type(policy.model).__name__} turns hidden states into logits in a way "
            "that the learner cannot reproduce. It supports a linear head with an optional bias, "
            "final_logit_softcapping, logit_scale and logits_scaling. Choose another model."
        )

    # A few tokens cannot show what only happens to long sequences.
    config = policy.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    if others := kinds - _PACKABLE - (_MIXING if policy.mixers else set()):
        return f"it has {' and '.join(sorted(others))} layers"

    if policy.vision:
        as_text = _own_logprobs(policy, samples[0], marks_images=False)
        policy.vision.looks_ahead = not torch.equal(as_text, expected[0])
    policy.set_packing(True)
    micro = pack(samples)
    layout = layout_of(micro, torch.device("cpu"))
    try:
        packed, _ = policy(micro, 1.0, layout)
    except Exception as error:
        return f"{error}" if isinstance(error, NotImplementedError) else f"it raised {error!r}"
    if layout.mixer_calls < len(policy.mixers):
        return "it does not pass the sequences' bounds to its recurrent layers"
    if not (layout.windows or policy.mixers):
        return "it does not use transformers' attention interface"
    slides = getattr(config, "sliding_window", None) and (not kinds or "sliding_attention" in kinds)
    if slides and not any(layout.windows):
        return "it does not tell the attention function its sliding window"
    gap = float((packed - torch.cat(expected)).abs().max())
    if not gap <= TOLERANCE:
        return f"packed logprobs differ from its own by {gap:.2g}"
    # Other tokens in the same shapes give the same rounding, so this test can be far stricter.
    first = len(samples[0].targets)
    other = samples[0]._replace(token_ids=samples[0].token_ids[::-1])
    moved, _ = policy(pack([other, *samples[1:]]), 1.0)
    if (moved - packed)[first:].abs().max() > TOLERANCE / 20:
        return "a sequence's logprobs depend on its neighbours"
    return ""


def _samples(vocabulary: int) -> list[Sample]:
    """Makes random samples: one on its own, and a tree of three that branches twice."""
    random = np.random.default_rng(0)
    samples, ids = [], np.empty(0, np.int64)
    for shared, prompt, length in [(0, 5, 9), (0, 4, 9), (6, 6, 9), (4, 4, 7)]:
        ids = np.concatenate([ids[:shared], random.integers(vocabulary, size=length - shared)])
        zeros = dict.fromkeys(TOKEN_FIELDS, np.zeros(length - prompt, dtype=np.float32))
        predictors = np.arange(prompt, length) - 1
        samples.append(Sample(ids[:-1].copy(), predictors, ids[prompt:], zeros, shared=shared))
    return samples


def _with_image_tokens(sample: Sample, vision: Vision) -> Sample:
    """Puts image tokens into the prompt, without pixels, as a real tower is slow on a CPU."""
    for ids in (sample.token_ids, sample.targets):
        ids[np.isin(ids, vision.never_sampled)] = 0
    sample.token_ids[:3] = vision.image_token
    return sample


def _own_logprobs(policy: Policy, sample: Sample, marks_images: bool = True) -> Tensor:
    ids = torch.from_numpy(sample.token_ids)
    types = policy.vision.token_types(ids[None]) if policy.vision and marks_images else {}
    logits = policy.model(input_ids=ids[None], use_cache=False, **types).logits[0]
    if policy.vision:
        logits[:, policy.vision.never_sampled] = -torch.inf
    return logits.log_softmax(-1)[sample.predictors, sample.targets]


def _has_plain_head(policy: Policy, sample: Sample, expected: Tensor) -> bool:
    if not isinstance(policy.model.get_output_embeddings(), torch.nn.Linear):
        return False
    ours, _ = policy(pack([sample]), 1.0)
    return ours.shape == expected.shape and torch.allclose(ours, expected, rtol=0, atol=TOLERANCE)
