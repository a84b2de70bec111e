"""Tinker's operations as calls on the ranks' `Trainer`, where each client is one trainable.

All ranks hold the same state after a call. One that raises InputError does so on every rank that it
runs on, and changes nothing. A step without a gradient moves nothing, and reports `skipped`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollstream.learner.batch import MicroBatchPlan, Selection, assign, pack_share
from rollstream.learner.device import to_device
from rollstream.learner.model.lora import HEAD, MultiLora, peft_config, peft_tensors
from rollstream.learner.model.policy import top_logprobs
from rollstream.learner.model.weights import give_weights_the_mode_of
from rollstream.learner.optimizer import AdamParams
from rollstream.learner.packing import MicroBatch, Update
from rollstream.learner.trainables import ReplicatedAdapter
from rollstream.learner.trainer import Trainer
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.exports import CONFIG_FILE, WEIGHTS_FILE, AdapterSpec
from rollstream.schemas.messages import Segment
from rollstream.tinker.losses import DATUM_LOSSES
from rollstream.tinker.operations import (
    AdamStep,
    ComputeLoss,
    Datum,
    LossOutput,
    PromptScores,
    ScorePrompts,
)
from rollstream.workers.learner.service import LearnerService

# The tensors of a saved state that a client can start from.
WEIGHTS = ("values",)
WITH_OPTIMIZER = (*WEIGHTS, "exp_avg", "exp_avg_sq", "updates")
WITH_GRADIENT = (*WITH_OPTIMIZER, "gradient")
# An adapter that overflows leaves NaN in vLLM's cache, which then spoils other clients' samples.
LARGEST_SERVED_WEIGHT = 1e3

T = TypeVar("T")


class ClientAdapters:
    """Rank 0 calls these methods. The functions below are what the ranks then run."""

    def __init__(self, service: LearnerService, config: Config) -> None:
        self._service, self._base = service, config.model
        self._budget = config.learner.pack_tokens if service.packs else 0

    async def create(self, name: str, spec: AdapterSpec) -> None:
        await self._service.on_all(partial(create, name, spec))

    async def load(self, name: str, spec: AdapterSpec, file: Path, keys: tuple[str, ...]) -> None:
        await self._service.on_all(partial(load, name, spec, file, keys))

    async def drop(self, name: str) -> None:
        await self._service.on_all(partial(drop, name))

    async def compute_loss(self, name: str, asked: ComputeLoss) -> LossOutput:
        calls = []
        for plans in share_out(asked.data, self._budget, self._service.shares):
            data = [asked.data[each.episode] for plan in plans for each in plan.selections]
            own = ComputeLoss(data, asked.loss, asked.options, asked.backward)
            calls.append(partial(compute_loss, name, own, plans))
        loss, logprobs = await self._service.on_each_share(calls)
        return LossOutput(loss, logprobs, [datum.trailing_shape for datum in asked.data])

    async def score(self, folder: Path, asked: ScorePrompts) -> list[PromptScores]:
        data = [Datum(prompt[:-4], prompt[4:], {}) for prompt in asked.prompts]
        shares = share_out(data, self._budget, self._service.shares)
        calls = [partial(score, asked.adapter, folder, asked.k, plans) for plans in shares]
        return await self._service.on_each_share(calls)

    async def step(self, name: str, adam: AdamStep) -> dict[str, float]:
        return await self._service.on_all(partial(step, name, adam))

    async def save_state(self, name: str, file: Path, *, with_gradient: bool) -> None:
        await self._service.on_this_rank(partial(save_state, name, file, with_gradient))

    async def export(self, name: str, folder: Path, head: str) -> None:
        await self._service.on_this_rank(partial(export, name, folder, head, self._base))


def share_out(data: Sequence[Datum], budget: int, shares: int) -> list[list[MicroBatchPlan]]:
    """Divides a request into micro-batches. A selection's `episode` is its datum's index."""
    selections = []
    for number, datum in enumerate(data):
        length, targets = len(datum.token_ids) // 4, np.frombuffer(datum.targets, "<i4")
        offsets = np.arange(length).repeat(len(targets) // length)
        # A segment ends with a token that is only predicted. The client has its own targets.
        segment = Segment(datum.token_ids + bytes(4), start=1, logprobs=b"", versions=b"")
        selections.append(Selection(segment, offsets, number, targets=targets))
    return assign(selections, Update(), budget, shares)


def create(name: str, spec: AdapterSpec, trainer: Trainer) -> None:
    trainer.trainables[name] = trainer.new_adapter(spec)


def load(name: str, spec: AdapterSpec, file: Path, keys: tuple[str, ...], trainer: Trainer) -> None:
    """Creates a client from these tensors of a file that `save_state` wrote."""
    adapter = trainer.new_adapter(spec)
    with _reading(file, trainer):
        adapter.restore(load_file(file), keys)
    trainer.trainables[name] = adapter


def drop(name: str, trainer: Trainer) -> None:
    del trainer.trainables[name]


def compute_loss(
    name: str, asked: ComputeLoss, plans: list[MicroBatchPlan], trainer: Trainer
) -> tuple[float, list[bytes]]:
    """The request's loss and each datum's logprobs. `asked` has the data of `plans`, in order."""
    numbers = [each.episode for plan in plans for each in plan.selections]
    data = dict(zip(numbers, asked.data, strict=True))

    def losses(micro: MicroBatch, logp: Tensor) -> Tensor:
        parts = [
            DATUM_LOSSES[asked.loss](part, **_inputs(data[number], logp.device), **asked.options)
            for number, part in _by_datum(micro, logp).items()
        ]
        # A rank without data still takes part in the backward pass.
        return torch.cat(parts or [logp])

    share = pack_share(plans)
    total, logprobs = trainer.compute_loss(name, share, losses, asked.backward)
    mine = {
        number: part.numpy().tobytes()
        for micro, logp in zip(share, logprobs, strict=True)
        for number, part in _by_datum(micro, logp).items()
    }
    return total, _from_all_ranks(mine, trainer)


@torch.no_grad()
def score(
    spec: AdapterSpec | None, folder: Path, k: int, plans: list[MicroBatchPlan], trainer: Trainer
) -> list[PromptScores]:
    """Scores prompts under the adapter that `export` wrote, or without `spec` under none."""
    lora, policy = trainer.multi_lora, trainer.policy
    lora.apply_none()
    if spec:
        with _reading(folder, trainer):
            values = _exported_values(lora, spec, folder)
        lora.apply(spec, values.to(trainer.world.device))
    names = ("logprobs", "top_ids", "top_logprobs") if k else ("logprobs", "entropies")
    mine = {}
    for micro in pack_share(plans):
        arrays = top_logprobs(policy, micro, k) if k else policy(micro, 1.0)
        by_datum = [_by_datum(micro, array.cpu()) for array in arrays]
        for number in by_datum[0]:
            parts = (each[number].numpy().tobytes() for each in by_datum)
            mine[number] = PromptScores(**dict(zip(names, parts, strict=True)))
    return _from_all_ranks(mine, trainer)


def step(name: str, adam: AdamStep, trainer: Trainer) -> dict[str, float]:
    params = AdamParams(
        lr=adam.learning_rate,
        betas=(adam.beta1, adam.beta2),
        epsilon=adam.eps,
        weight_decay=adam.weight_decay,
        max_grad_norm=adam.grad_clip_norm or math.inf,
    )
    metrics = trainer.update(name, params)
    return {"grad_norm": metrics["grad_norm"], "skipped": float(bool(metrics["skipped"]))}


def save_state(name: str, file: Path, with_gradient: bool, trainer: Trainer) -> None:
    adapter = _adapter(name, trainer)
    tensors = adapter.state()
    if with_gradient and adapter.has_gradient():
        tensors["gradient"] = adapter.values.grad
    _write(tensors, file)


def export(name: str, folder: Path, head: str, base: ModelConfig, trainer: Trainer) -> None:
    """Writes the adapter as peft would, with the head's matrices under the name `head`."""
    adapter = _adapter(name, trainer)
    spec, values = adapter.spec, adapter.values.detach()
    largest = values.abs().max().item()
    if head == HEAD and not largest <= LARGEST_SERVED_WEIGHT:
        raise InputError(
            f"Training has diverged: the adapter has a weight of size {largest:g}, and a "
            f"sampler's may be at most {LARGEST_SERVED_WEIGHT:g}. Lower learning_rate."
        )
    matrices = {
        head if layer == HEAD else layer: (a.to("cpu", copy=True), b.to("cpu", copy=True))
        for layer, (a, b) in trainer.multi_lora.matrices(spec, values).items()
    }
    _write(peft_tensors(matrices), folder / WEIGHTS_FILE)
    config = peft_config(base, spec.rank, spec.alpha, list(matrices))
    (folder / CONFIG_FILE).write_text(config, encoding="utf-8")
    give_weights_the_mode_of(folder / CONFIG_FILE)


def _adapter(name: str, trainer: Trainer) -> ReplicatedAdapter:
    adapter = trainer.trainables[name]
    assert isinstance(adapter, ReplicatedAdapter)
    return adapter


def _by_datum(micro: MicroBatch, values: Tensor) -> dict[int, Tensor]:
    """Splits values that have a row for each target, in the micro-batch's order of the data."""
    starts = np.flatnonzero(np.diff(micro.episodes, prepend=-1))
    counts = np.diff(starts, append=len(micro.episodes))
    return dict(zip(micro.episodes[starts].tolist(), values.split(counts.tolist()), strict=True))


def _from_all_ranks(mine: dict[int, T], trainer: Trainer) -> list[T]:
    """Each datum's result, in the order of the request."""
    results = {i: each for part in trainer.world.gather_objects(mine) for i, each in part.items()}
    return [results[i] for i in range(len(results))]


def _inputs(datum: Datum, device: torch.device) -> dict[str, Tensor]:
    arrays = {name: np.frombuffer(raw, "<f4").copy() for name, raw in datum.inputs.items()}
    return {name: to_device(array, device) for name, array in arrays.items()}


@lru_cache(maxsize=1)
def _exported_values(lora: MultiLora, spec: AdapterSpec, folder: Path) -> Tensor:
    """The last ones stay in memory, since a saved folder's tensors never change."""
    return lora.values_of(spec, load_file(folder / WEIGHTS_FILE))


@contextmanager
def _reading(place: Path, trainer: Trainer) -> Iterator[None]:
    with trainer.world.at_own_pace():
        try:
            yield
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(f"Cannot load {place}: {error!r}") from None


def _write(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
