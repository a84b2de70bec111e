"""What context ranks and expert ranks hold, and how far routing drifts. It needs no GPU.

    python -m benchmarks.mesh context|experts|routing

`context` and `experts` count tensors on four real CPU ranks. A rank's expert weights are its shards
and whatever it has gathered. For `routing`, the embedded server samples 64 replies of 32 tokens,
and the learner runs them again after steps at a learning rate of 1e-6. A token counts if its
experts differ in any layer. A random model's routers may be near a tie more often than a trained
one's, and bfloat16 would add differences of its own.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec import convert, to_builtins
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.memory import QWEN3_8B, counting_saved, saved_activations, sequences
from rollstream.common.model_files import routed_experts
from rollstream.embedded.engine import Scheduler
from rollstream.embedded.model import load_model
from rollstream.embedded.protocol import Generate, SamplingParams
from rollstream.embedded.sampling import Sequence
from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.model.sharding import local
from rollstream.learner.packing import pack
from rollstream.learner.trainer import Trainer
from rollstream.rollout.protocol import Completion, ReceivedChoice
from rollstream.rollout.trajectory import TrajectoryBuilder
from rollstream.schemas.config import Config, LearnerConfig, ModelConfig, with_settings
from rollstream.schemas.config.learner import STORE_VARIABLE
from rollstream.schemas.messages import Group, Label, Row, packed
from tests.support.tiny import write_tiny_model

T = TypeVar("T")
GIB, MIB, RANKS = 2**30, 2**20, 4
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
}
DENSE = SMALL | {"model_type": "qwen3", "num_hidden_layers": 4}
MIXTURE = SMALL | {"model_type": "qwen3_moe", "num_hidden_layers": 12}
MIXTURE |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 32}


def write_model(fields: dict[str, Any], folder: Path) -> Path:
    write_tiny_model(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).save_pretrained(folder)
    return folder


def trainer_of(folder: Path, **settings: Any) -> Trainer:
    return Trainer(Config(model=ModelConfig(path=str(folder)), learner=LearnerConfig(**settings)))


def as_rank(work: Callable[[], T], store: Path, rank: int) -> T:
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), STORE_VARIABLE: str(store)}
    torch.set_num_threads(1)
    result = work()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return result


def on_ranks(work: Callable[[], T], folder: Path) -> list[T]:
    # Forked, so that torch is imported once.
    with ProcessPoolExecutor(RANKS, get_context("fork")) as processes:
        return list(processes.map(partial(as_rank, work, folder / "ranks"), range(RANKS)))


def saved_in_a_step(trainer: Trainer, tokens: int) -> int:
    """Bytes that the forward pass over one sequence has kept when the backward pass begins."""
    with counting_saved() as count:
        logp, _ = trainer.policy(pack(sequences(64, [tokens - 64])), 1.0)
    size = count()
    logp.sum().backward()
    return size


def saved_on_this_rank(folder: Path, layers: int, ranks: int) -> list[int]:
    trainer = trainer_of(folder, context_parallel=ranks)
    shape = AutoConfig.for_model(**QWEN3_8B | {"num_hidden_layers": layers})
    long = sequences(1024, [65536 - 1024])
    on_meta = partial(saved_activations, shape, long, context_ranks=trainer.world.mesh.context)
    return [saved_in_a_step(trainer, 4096), on_meta(), on_meta(checkpointing=True)]


def context(folder: Path, layers: int) -> None:
    write_model(DENSE, folder)
    saved = partial(saved_on_this_rank, folder, layers)
    fullest = np.max(on_ranks(partial(saved, RANKS), folder), axis=0)
    names = (
        "a small model, 4,096 tokens, in real tensors",
        "Qwen3-8B, 65,536 tokens, on the meta device",
        "the same with activation checkpointing",
    )
    print(f"Saved activations of one sequence, on one rank and on the fullest of {RANKS}")
    for name, alone, shared in zip(names, saved(1), fullest, strict=True):
        print(f"  {name}: {alone / MIB:,.0f} and {shared / MIB:,.0f} MiB: {shared / alone:.3f}")
    print("  (target: at most 0.35)")


class ExpertBytes(TorchDispatchMode):
    """The most that the experts' weights take after any operation: shards and gathered copies."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._storages: set[torch.UntypedStorage] = set()
        self.peak = self.in_one_layer = 0
        for _, experts in routed_experts(trainer.policy.model).values():
            self._note(experts)
            experts.register_forward_pre_hook(self._note_gathered)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # FSDP frees a gathered weight by shrinking its storage to nothing.
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result

    def _note(self, experts: torch.nn.Module) -> list[Tensor]:
        weights = [local(each) for each in experts.parameters()]
        self._storages |= {each.untyped_storage() for each in weights}
        return weights

    def _note_gathered(self, experts: torch.nn.Module, _: object) -> None:
        self.in_one_layer = sum(each.nbytes for each in self._note(experts))


def experts_held(trainer: Trainer) -> tuple[float, float]:
    """As shares of all experts' weights, and of one layer's."""
    found = routed_experts(trainer.policy.model).values()
    whole = 4 * sum(each.numel() for _, experts in found for each in experts.parameters())
    share, held = [pack(sequences(8, [24]))], ExpertBytes(trainer)
    # The first step shows where FSDP puts the gathered weights.
    trainer.step(share)
    with held:
        trainer.step(share)
    return held.peak / whole, held.in_one_layer * len(found) / whole


def held_on_this_rank(folder: Path) -> list[tuple[float, float]]:
    return [experts_held(trainer_of(folder, expert_parallel=ranks)) for ranks in (1, RANKS)]


def experts(folder: Path) -> None:
    write_model(MIXTURE, folder)
    fullest = np.max(on_ranks(partial(held_on_this_rank, folder), folder), axis=0)
    print(f"Expert weights on the fullest of {RANKS} ranks during a step, as a share of the whole")
    for name, (peak, layer) in zip(("FSDP alone", "expert ranks"), fullest, strict=True):
        print(f"  {name}: {peak:.3f} at the peak, and {layer:.2f} of the layer at work")
    print("  (target: at most 0.35 with expert ranks)")


def sample_groups(scheduler: Scheduler, seed: int, count: int = 4, tokens: int = 32) -> list[Group]:
    """By the embedded server's scheduler, read as a rollout worker reads its replies."""
    random, asked = np.random.default_rng(seed), []
    for _ in range(count):
        prompt = random.integers(2, scheduler.model.vocab_size, 8).tolist()
        request = Generate(prompt, SamplingParams(max_tokens=tokens, logprobs=0, ignore_eos=True))
        asked.append((prompt, [Sequence(scheduler.model, request, 0, s) for s in range(4)]))
        scheduler.waiting.extend(asked[-1][1])
    while scheduler.busy:
        scheduler.step("1.0")
    groups = []
    for prompt, replies in asked:
        builders = [TrajectoryBuilder() for _ in replies]
        for builder, reply in zip(builders, replies, strict=True):
            choice = convert(to_builtins(reply.reply.result()), ReceivedChoice)
            builder.add(packed("i", prompt), Completion.of(choice, Label(1, 0), len(prompt)))
            builder.trajectory.reward = float(np.mean(np.array(choice.token_ids) % 2))
        groups.append(Group("task", Row("prompt"), [each.trajectory for each in builders]))
    return groups


def routing(folder: Path, lr: float, steps: int) -> None:
    model = load_model(str(write_model(MIXTURE, folder)), max_length=64)
    model.record_experts()
    scheduler, trainer = Scheduler(model, 64, GIB), trainer_of(folder)
    plain = Config(model=ModelConfig(path=str(folder)), learner=LearnerConfig(lr=lr))
    replaying = with_settings(plain, {"learner.replay_routing": True})
    [stale] = list(
        map(
            pack_share,
            prepare(sample_groups(scheduler, 100, count=16), 0, plain.learner, 1, True).plans,
        )
    )
    print(f"Tokens that go to other experts than the sampler's in some layer, at lr {lr:g}")
    for age in range(steps + 1):
        if age in (0, 1, 4, steps):
            figures = []
            for config in (plain, replaying):
                trainer.configure(config)
                metrics = trainer.forward_backward(stale)
                figures.append(f"{metrics['routing_mismatch']:.2%}")
                trainer.policy.zero_grad()
            print(f"  {age} steps old: {figures[0]} without replay, {figures[1]} with (target: 0)")
        trainer.configure(replaying)
        trainer.step(
            pack_share(prepare(sample_groups(scheduler, age), 0, plain.learner, 1, True).plans[0])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["context", "experts", "routing"])
    parser.add_argument("--steps", type=int, default=8, help="by which the samples age")
    parser.add_argument("--lr", type=float, default=1e-6, help="of those steps")
    parser.add_argument("--layers", type=int, default=36, help="of Qwen3-8B")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    parts = {
        "context": partial(context, layers=arguments.layers),
        "experts": experts,
        "routing": partial(routing, lr=arguments.lr, steps=arguments.steps),
    }
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](Path(folder))


if __name__ == "__main__":
    main()
