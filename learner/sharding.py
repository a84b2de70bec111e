"""Loading the model on rank 0 alone, and spreading it over the ranks with FSDP2."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM

from learner.lora import Adapter
from learner.policy import Policy
from learner.probe import obstacle_to_packing
from learner.world import World
from schemas.config import Config, ModelConfig
from schemas.errors import InputError

log = logging.getLogger(__name__)


def load_policy(
    source: ModelConfig,
    dtype: torch.dtype,
    world: World,
    *,
    lora: Config | None = None,
    frozen: bool = False,
) -> Policy:
    """A collective. `dtype` is the precision of the compute, and of a frozen policy's weights.

    Other weights are float32. `lora` is the config of an adapter to add.
    """
    if world.rank == 0:
        try:
            policy = Policy(_load(source))
            obstacle = obstacle_to_packing(policy)
        except InputError as error:
            world.broadcast(error)
            raise
        if obstacle:
            log.warning("Training one sequence at a time. %s: %s.", source.path, obstacle)
        tied = getattr(policy.model.config, "tie_word_embeddings", False)
        world.broadcast((obstacle, tied))
    else:
        verdict = world.broadcast(None)
        if isinstance(verdict, InputError):
            raise verdict
        obstacle, tied = verdict
        policy = Policy(_build_empty(source, tied))
    policy.set_packing(not obstacle)
    if lora:
        # Before sharding, so that rank 0 draws the whole adapter for any number of ranks.
        policy.adapter = Adapter(policy.model, policy.layers, lora)
    if frozen:
        # Not `policy.to`, which would round the rotary frequencies too.
        for parameter in policy.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(dtype)
    if world.size == 1 and (frozen or dtype == torch.float32):
        # With nothing to shard or to cast, FSDP would only copy weights and gradients about.
        return policy.to(world.device)

    whole = {name: parameter.detach() for name, parameter in policy.named_parameters()}
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in policy.layers:
        fully_shard(layer, mesh=world.mesh, mp_policy=precision)
    fully_shard(policy, mesh=world.mesh, mp_policy=precision, reshard_after_forward=False)
    if world.size > 1:
        _send_shards(policy, whole, world)
    return policy


def keep_gathered(policy: Policy, last: bool) -> None:
    """For a single rank: cast the weights once a step, and not twice for each micro-batch."""
    if isinstance(policy, FSDPModule):
        policy.set_reshard_after_forward(False)
        policy.set_reshard_after_backward(last)
        policy.set_requires_gradient_sync(last)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _load(source: ModelConfig) -> Any:
    try:
        config = AutoConfig.from_pretrained(source.path, **source.hub_options)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantised; train the unquantised model")
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.path, dtype=torch.float32, output_loading_info=True, **source.hub_options
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise InputError(f"model.path: cannot load {source.path}: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.path: {source.path} lacks {len(missing)} of its weights, such as {missing[0]}. "
            "Name a complete causal language model."
        )
    # transformers leaves a head untied where the checkpoint holds a different one.
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


def _build_empty(source: ModelConfig, tied: bool) -> Any:
    config = AutoConfig.from_pretrained(source.path, **source.hub_options)
    config.tie_word_embeddings = tied
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=source.trust_remote_code
        )


def _send_shards(policy: Policy, whole: dict[str, Tensor], world: World) -> None:
    if world.rank > 0:
        policy.to_empty(device=world.device)
    for name, parameter in sorted(policy.named_parameters()):
        assert isinstance(parameter, DTensor)
        tensor = whole.pop(name)
        if tensor.is_meta:
            tensor = torch.empty_like(tensor, device=world.device)
        shard = distribute_tensor(tensor, world.mesh, parameter.placements, src_data_rank=0)
        local(parameter).copy_(local(shard))
    # Buffers that no checkpoint holds, such as rotary frequencies, are empty after `to_empty`.
    for _, buffer in sorted(policy.named_buffers(remove_duplicate=False)):
        dist.broadcast(buffer, src=0)
