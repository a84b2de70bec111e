"""The learner's memory, measured without a GPU.

    python -m benchmarks.memory activations|loading [--config MODEL]

Activations are counted on the meta device as a GPU would hold them: in bfloat16, with the flash
kernel, not compiled and not recomputed. A rank's peak is its resident memory on a CPU, mapped files
included, beyond what it held after its imports.
"""

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from rollstream.learner.model.policy import Policy
from rollstream.learner.model.sharding import load_policy
from rollstream.learner.packing import TOKEN_FIELDS, Sample, pack
from rollstream.learner.parallel.world import World
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.learner import STORE_VARIABLE, LearnerConfig

GIB = 2**30
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def sequences(prompt: int, replies: Sequence[int]) -> list[Sample]:
    """One group, which stores `prompt + sum(replies)` tokens."""
    samples: list[Sample] = []
    for stored in replies:
        ids, targets = np.zeros(prompt + stored, np.int32), np.zeros(stored + 1, np.int32)
        fields = dict.fromkeys(TOKEN_FIELDS, targets.astype(np.float32))
        predictors = np.arange(prompt - 1, len(ids))
        samples.append(Sample(ids, predictors, targets, fields, shared=prompt if samples else 0))
    return samples


@contextmanager
def counting_saved() -> Iterator[Callable[[], int]]:
    """Gives a function for the bytes that were saved for a backward pass, apart from the weights.

    Tensors that share memory count once.
    """
    saved = set()

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            saved.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield lambda: sum(storage.nbytes() for storage in saved)


def saved_activations(
    config: PreTrainedConfig,
    samples: Sequence[Sample],
    checkpointing: bool = False,
    context_ranks: DeviceMesh | None = None,
) -> int:
    """Bytes that one micro-batch keeps for its backward pass on a GPU, apart from the weights.

    Counted on the meta device: bfloat16, the flash kernel, all weights training, not compiled.
    """
    with torch.device("meta"):
        policy = Policy(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    policy.set_packing(True)
    policy.context_ranks = context_ranks
    if checkpointing:
        policy.recompute_activations()
    with counting_saved() as count:
        policy(pack(samples), 1.0)
    return count()


def activations(config: PreTrainedConfig) -> None:
    cases = {
        "8 replies to a 32-token prompt": sequences(32, [1020] * 8),
        "8 replies to a 3,500-token prompt": sequences(3500, [586, 587] * 4),
    }
    short, long = sizes = [saved_activations(config, samples) for samples in cases.values()]
    print("Saved activations for 8,192 stored tokens")
    for name, size in zip(cases, sizes, strict=True):
        print(f"  {name}: {size / GIB:.1f} GiB")
    print(f"  ratio: {long / short:.2f} (target: at most 1.2)")


def write_random_model(config: PreTrainedConfig, folder: Path) -> int:
    """In bfloat16, as models are published. Returns the number of its parameters."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    # Drawing every number would take longer than the benchmark.
    noise = torch.randn(1_000_003).mul(0.02).bfloat16()
    for parameter in model.parameters():
        for part in parameter.detach().flatten().split(len(noise)):
            part.copy_(noise[: len(part)] + (parameter.dim() == 1))
    model.save_pretrained(folder)
    return model.num_parameters()


def peak_while_loading(folder: Path, ranks: int, lora_rank: int, rank: int) -> int:
    """Resident bytes beyond those that the process has after its imports, mapped files included."""
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks), "CUDA_VISIBLE_DEVICES": ""}
    os.environ[STORE_VARIABLE] = str(folder / "ranks")
    torch.set_num_threads(1)
    world = World(timeout=600)
    config = Config(model=ModelConfig(path=str(folder)), learner=LearnerConfig(lora_rank=lora_rank))
    before = psutil.Process().memory_info().rss
    load_policy(config.model, torch.bfloat16, world, lora=config if lora_rank else None)
    world.leave()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - before


def loading(config: PreTrainedConfig, ranks: int, lora_rank: int) -> None:
    # The writer has a process of its own, since a child inherits its parent's peak.
    spawn = get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ProcessPoolExecutor(1, spawn) as writer:
            whole = 4 * writer.submit(write_random_model, config, folder).result()
        with ProcessPoolExecutor(ranks, spawn) as processes:
            peak_of = partial(peak_while_loading, folder, ranks, lora_rank)
            peaks = list(processes.map(peak_of, range(ranks)))
    print(f"Peak memory while {ranks} ranks load a model of {whole / GIB:.2f} GiB in float32")
    for rank, peak in enumerate(peaks):
        print(f"  rank {rank}: {peak / GIB:.2f} GiB")
    print(f"  largest share: {max(peaks) / whole:.2f} (target: under 0.5 for 4 ranks)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["activations", "loading"])
    parser.add_argument("--config", help="a model whose shape to take, as an id or a folder")
    parser.add_argument("--ranks", type=int, default=4, help="that load the model")
    parser.add_argument("--lora-rank", type=int, default=0, help="of an adapter to add to it")
    arguments = parser.parse_args()
    config = AutoConfig.from_pretrained(arguments.config) if arguments.config else None
    if arguments.part == "activations":
        activations(config or AutoConfig.for_model(**QWEN3_8B))
    else:
        loading(config or AutoConfig.for_model(**LLAMA_1B), arguments.ranks, arguments.lora_rank)


if __name__ == "__main__":
    main()
