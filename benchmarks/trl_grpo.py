"""The baseline of the benchmarks: trains a `Job` with TRL, and writes a line for each step.

    python -m benchmarks.trl_grpo FOLDER

| Set-up     | Trainer            | Generates with                                     |
|------------|--------------------|----------------------------------------------------|
| `generate` | `GRPOTrainer`      | transformers' `generate`                           |
| `batching` | `GRPOTrainer`      | transformers' continuous batching                  |
| `colocate` | `GRPOTrainer`      | vLLM in the trainer's process                      |
| `async`    | `AsyncGRPOTrainer` | `vllm serve`, while it trains. It needs TRL 1.21   |

As in Rollstream, master weights are float32, a GPU computes in bfloat16, and no activation is
computed twice.
"""

import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.trl_job import Job, function_at

PAGE_TOKENS = 32
VLLM_BYTES = 14 * 2**30


class Reward:
    """Calls a reward that was written for Rollstream. TRL may pickle this for another process."""

    def __init__(self, name: str, eos: int) -> None:
        self.__name__, self.name, self.eos = "reward", name, eos
        self.called_at = 0.0
        self.lengths: list[int] = []

    def __call__(
        self, completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float]:
        self.called_at, self.lengths = time.time(), [len(ids) for ids in completion_ids]
        score = function_at(self.name)
        return [
            score(completion=reply[-1]["content"], answer=right, truncated=ids[-1] != self.eos)
            for reply, ids, right in zip(completions, completion_ids, answer, strict=True)
        ]


class Recorder(TrainerCallback):
    """`describe` gives what a step trained and where its time went, from TRL's own log of it."""

    def __init__(self, file: Path, describe: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        self.file, self.describe = file, describe

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            line = {"step": state.global_step, "time": time.time(), "trl": trl.__version__}
            line |= {"reward_mean": logs.get("reward")} | self.describe(logs)
            with self.file.open("a") as file:
                print(json.dumps(line), file=file)


def colocate_on_cpu(job: Job) -> None:
    """Gives vLLM the arguments for a CPU, which TRL's config has no way to pass."""
    from trl.generation import vllm_generation
    from vllm import LLM

    def engine(**given: Any) -> LLM:
        # Left to itself, vLLM would listen on every interface for ranks that do not exist.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return LLM(**given, dtype="float32", **job.vllm_options)

    vllm_generation.LLM = engine


def vllm_share() -> float:
    """Of the GPU: enough for the `1.5b` workload's whole batch, and the rest for the trainer."""
    return VLLM_BYTES / torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else 0.25


def synchronous_settings(job: Job) -> dict[str, Any]:
    tuning, replies = job.tuning, job.groups * job.group_size
    settings: dict[str, Any] = {
        "per_device_train_batch_size": tuning.micro_batch,
        "gradient_accumulation_steps": replies // tuning.micro_batch,
    }
    if not torch.cuda.is_available():
        settings["pad_to_multiple_of"] = None
    if job.set_up == "colocate":
        settings |= {
            "use_vllm": True,
            "vllm_gpu_memory_utilization": vllm_share(),
            "vllm_max_model_length": job.max_length,
            "vllm_importance_sampling_correction": tuning.correction,
        }
    if job.set_up == "batching":
        settings["use_transformers_continuous_batching"] = True
        settings["transformers_continuous_batching_config"] = {
            "page_size": PAGE_TOKENS,
            "num_blocks": replies * (job.max_length // PAGE_TOKENS + 1),
            "max_batch_tokens": tuning.batch_tokens,
            "auto_switch_to_flash": False,
        }
    return settings


def synchronous_step(reward: Reward, began: float) -> dict[str, Any]:
    """`GRPOTrainer` trains on every token that it generates, in the step that generated it."""
    scored = reward.called_at
    return {
        "replies": [(began, scored, tokens) for tokens in reward.lengths],
        "wait_seconds": scored - began,
        "train_seconds": time.time() - scored,
    }


class StepStart(TrainerCallback):
    time = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.time = time.time()


def train(job: Job, folder: Path, cleanup: ExitStack) -> None:
    on_gpu = torch.cuda.is_available()
    settings = {
        "output_dir": str(folder),
        "max_steps": job.steps,
        "seed": job.seed,
        "learning_rate": job.lr,
        "lr_scheduler_type": "constant",
        "num_generations": job.group_size,
        "max_completion_length": job.max_tokens,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    reward, metrics = Reward(job.reward, tokenizer.eos_token_id), folder / "metrics.jsonl"
    inputs = {
        "reward_funcs": reward,
        "train_dataset": Dataset.from_list(job.rows),
        "processing_class": tokenizer,
    }
    if job.set_up == "async":
        from benchmarks import trl_async

        trainer = trl_async.trainer(job, settings, inputs, cleanup)
        trainer.add_callback(Recorder(metrics, trainer.describe_step))
    else:
        if job.set_up == "colocate" and not on_gpu:
            colocate_on_cpu(job)
        config, start = trl.GRPOConfig(**settings, **synchronous_settings(job)), StepStart()
        recorder = Recorder(metrics, lambda _: synchronous_step(reward, start.time))
        trainer = trl.GRPOTrainer(job.model, args=config, callbacks=[start, recorder], **inputs)
    trainer.train()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as stack:
        train(Job.read(Path(sys.argv[1])), Path(sys.argv[1]), stack)
