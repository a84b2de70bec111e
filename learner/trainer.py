"""One rank's part of training. Every public method is a collective."""

import math
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from learner import weights
from learner.losses import LOSSES
from learner.optimizer import AdamW
from learner.packing import MicroBatch
from learner.policy import to_device
from learner.sharding import keep_gathered, load_policy
from learner.world import World
from schemas.config import Config
from schemas.errors import RollstreamError


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RollstreamError(
            "The learner ran out of GPU memory. Lower learner.pack_tokens, set "
            "learner.activation_checkpointing or learner.offload_optimizer to true, or give it "
            f"more GPUs. {error}"
        ) from error


class Trainer:
    @_explaining_out_of_memory()
    def __init__(self, config: Config) -> None:
        settings = config.learner
        self._config = config
        self.world = World(settings.timeout)
        self._on_gpu = self.world.device.type == "cuda"
        automatic = "bfloat16" if self._on_gpu else "float32"
        self.dtype: torch.dtype = getattr(
            torch, automatic if config.model.dtype == "auto" else config.model.dtype
        )
        """Of the compute, and of the servers' weights."""
        torch.manual_seed(config.run.seed)
        self.policy = load_policy(config.model, self.dtype, self.world)
        if self._on_gpu if settings.compile is None else settings.compile:
            self.policy.compile_parts()
        if settings.activation_checkpointing:
            self.policy.recompute_activations()
        self.optimizer = AdamW(self.policy.model, self.world, settings.offload_optimizer)

        self.packs = self.policy.packs
        """Whether sequences may share a micro-batch."""
        self.manifest = weights.manifest(self.policy, self.dtype)
        """Name, dtype and shape of each tensor in a snapshot. Only rank 0's counts."""
        self.model_config_json: str = weights.config_in(self.policy, self.dtype).to_json_string()
        self.snapshot_target: dict[str, Tensor] | None = None
        """Where `snapshot` writes. Set on rank 0 only."""

    def configure(self, config: Config) -> None:
        """Takes up the loss's and the optimizer's settings. The memory settings stay."""
        self._config = config

    @_explaining_out_of_memory()
    def step(self, share: list[MicroBatch]) -> dict[str, Any]:
        """Trains on one batch, of which this rank has `share`. All ranks return the same."""
        sums = self.forward_backward(share)
        mine = torch.cat([sums, self.optimizer.squared_norm()[None]]).cpu()
        tokens = sum(len(micro.targets) for micro in share)
        rows = self.world.gather(torch.cat([mine, mine.new_tensor([tokens, self._peak_bytes()])]))
        loss, gap, clipped, entropy, squared_norm, tokens, _ = rows.sum(0).tolist()
        norm = math.sqrt(squared_norm)

        skipped = ""
        if not tokens:
            skipped = "no tokens in the loss"
        elif not math.isfinite(norm):
            skipped = "the gradient is not finite"
        else:
            self.optimizer.update(self._config.learner, norm)
        self.policy.zero_grad()
        metrics = {
            "loss": loss,
            "grad_norm": norm,
            "logprob_gap": gap / max(tokens, 1),
            "clipped_share": clipped / max(tokens, 1),
            "entropy": entropy / max(tokens, 1),
            "lr": self._config.learner.lr,
            "peak_memory_gib": float(rows[:, -1].max()) / 2**30,
        }
        # JSON has no NaN.
        finite = {key: value if math.isfinite(value) else 0.0 for key, value in metrics.items()}
        return finite | {"skipped": skipped}

    def forward_backward(self, share: list[MicroBatch]) -> Tensor:
        """Adds to the gradient. Returns this rank's sums of loss, gap, clipped and entropy."""
        settings, device = self._config.learner, self.world.device
        sums = torch.zeros(4, dtype=torch.float64, device=device)
        for micro in share:
            if self.world.size == 1:
                keep_gathered(self.policy, last=micro is share[-1])
            logp, entropy = self.policy(micro, self._config.rollout.temperature)
            sampled = to_device(micro.logprobs, device)
            advantages = to_device(micro.advantages, device)
            losses, clipped = LOSSES[settings.loss](
                logp, sampled, advantages, settings.clip_low, settings.clip_high
            )
            losses = losses * to_device(micro.weights, device)
            # FSDP averages over the ranks, and the weights are meant for a sum.
            (losses.sum() * self.world.size).backward()
            with torch.no_grad():
                terms = torch.stack([losses, (logp - sampled).abs(), clipped.float(), entropy])
                sums += terms.sum(1, dtype=torch.float64)
        return sums

    @_explaining_out_of_memory()
    def snapshot(self) -> None:
        """Copies the weights, in the servers' dtype, into `snapshot_target`."""
        for name, tensor in weights.gathered(self.policy, self.dtype):
            if self.snapshot_target is not None:
                self.snapshot_target[name].copy_(tensor, non_blocking=True)
        if self._on_gpu:
            torch.cuda.synchronize()

    def release(self) -> None:
        """Gives back the GPU memory that only a step needs."""
        self.policy.zero_grad()
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        self.world.gather(torch.zeros(1))

    def save(self, folder: Path) -> None:
        """Writes the weights and the optimizer. Any rank's failure is an OSError on rank 0."""
        try:
            dcp.save(self._state(), checkpoint_id=folder, process_group=self.world.control)
        except dcp.CheckpointException as failure:
            # If another rank ended first, torchrun would end rank 0 before it could report.
            if self.world.rank == 0:
                cause = _first_cause(failure)
                reason = getattr(cause, "strerror", None) or str(cause)
                raise OSError(getattr(cause, "errno", None), reason, str(folder)) from failure

    def load(self, folder: Path) -> None:
        """Reads what `save` wrote, with any number of ranks."""
        try:
            dcp.load(self._state(), checkpoint_id=folder, process_group=self.world.control)
        except dcp.CheckpointException as failure:
            raise RollstreamError(
                f"Cannot load the checkpoint {folder}: {_first_cause(failure)!r}. It is damaged "
                "or belongs to another model."
            ) from failure

    @_explaining_out_of_memory()
    def export(self, folder: Path) -> None:
        """Writes the float32 weights, config and tokenizer for `from_pretrained`."""
        first = self.world.rank == 0
        tensors = weights.gathered(self.policy, torch.float32)
        # Copies, because safetensors refuses the views into which fused weights are split.
        kept = {name: tensor.to("cpu", copy=True) for name, tensor in tensors if first}
        if first:
            weights.write_model(self.policy, kept, self._config.model, Path(folder))

    def _state(self) -> dict[str, Any]:
        model = {name: tensor.detach() for name, tensor in weights.own_tensors(self.policy).items()}
        return {"model": model, "optimizer": self.optimizer.state}

    def _peak_bytes(self) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_allocated()
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _first_cause(failure: dcp.CheckpointException) -> BaseException:
    error, _ = next(iter(failure.failures.values()))
    # torch.save hides a failed write behind a RuntimeError about its file position.
    return error.__context__ if isinstance(error.__context__, OSError) else error
