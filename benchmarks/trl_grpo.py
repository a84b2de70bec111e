"""The baseline of `benchmarks.throughput`: TRL's GRPOTrainer, with a line of metrics for each step.

It imports nothing of Rollstream's, so that it can run in another environment. On a GPU it computes
in bfloat16 and generates with vLLM on the same card; on a CPU it generates with transformers.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback


class Recorder(TrainerCallback):
    """TRL trains on every token that it generates, in the step that generated it."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.step_began = time.time()

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.scored, self.lengths = time.time(), [len(ids) for ids in completion_ids]
        return [random.random() for _ in completion_ids]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now, tokens = time.time(), sum(self.lengths)
        line = {
            "step": state.global_step,
            "time": now,
            "trained_tokens": tokens,
            "stale_tokens": 0,
            "staleness_counts": [tokens],
            "reply_tokens_mean": tokens / len(self.lengths),
            "wait_seconds": self.scored - self.step_began,
            "train_seconds": now - self.scored,
            "trl": trl.__version__,
        }
        with self.file.open("a") as file:
            print(json.dumps(line), file=file)
        self.step_began = now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "prompts", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("steps", "groups", "group-size", "max-tokens", "max-length", "micro-batch"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    given, on_gpu = parser.parse_args(), torch.cuda.is_available()
    placement = {"use_cpu": True, "bf16": False}
    if on_gpu:
        placement = {"bf16": True, "use_vllm": True}
    settings = trl.GRPOConfig(
        str(given.out),
        max_steps=given.steps,
        learning_rate=given.lr,
        num_generations=given.group_size,
        max_completion_length=given.max_tokens,
        per_device_train_batch_size=given.micro_batch,
        gradient_accumulation_steps=given.groups * given.group_size // given.micro_batch,
        # As in Rollstream: float32 master weights, and no activation is computed twice.
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        vllm_gpu_memory_utilization=0.25,
        vllm_max_model_length=given.max_length,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **placement,
    )
    recorder = Recorder(given.out / "metrics.jsonl")
    trl.GRPOTrainer(
        str(given.model),
        reward_funcs=recorder.reward,
        args=settings,
        train_dataset=Dataset.from_list(list(map(json.loads, given.prompts.open()))),
        processing_class=AutoTokenizer.from_pretrained(given.model),
        callbacks=[recorder],
    ).train()


if __name__ == "__main__":
    main()
