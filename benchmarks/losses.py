"""How well each loss learns from stale samples.

    python -m benchmarks.losses docs/losses.png

A two-layer Llama learns to count on from a prompt's last digit: "5 2 8" gets "9 0 1". Everything
runs in this process: the real trainer, batches and losses, and a sampler whose weights are exactly
`run_ahead` versions old.
Prints a table of the final reward, and plots the learning curves.
"""

import argparse
import tempfile
from collections import deque
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.model.weights import gathered
from rollstream.learner.trainer import Trainer
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.messages import Group, Row, Segment, Trajectory
from tests.support.tiny import WORDS, write_tiny_model

LOSSES = ("dppo", "ppo", "cispo", "gspo", "decoupled_ppo")
RUN_AHEADS = (0, 4, 16)
DIGITS, GROUPS, GROUP_SIZE, UPDATES = 3, 16, 8, 2
LR = 1e-3
EVALUATE_EVERY, EVALUATION_PROMPTS = 10, 256

Curves = dict[tuple[str, int], np.ndarray]
"""For each loss and run_ahead, the reward at [seed, evaluation]."""


@torch.inference_mode()
def roll_out(model: Any, prompts: int, replies: int) -> tuple[Tensor, Tensor, Tensor]:
    """Token ids, logprobs, and the reward: the share of the reply's digits that are right."""
    digits = torch.randint(WORDS["0"], WORDS["9"] + 1, (prompts, DIGITS))
    output = model(digits, logits_to_keep=1)
    cache = output.past_key_values
    cache.batch_repeat_interleave(replies)
    ids, logits = (each.repeat_interleave(replies, 0) for each in (digits, output.logits))
    logprobs = []
    for position in range(DIGITS):
        if position:
            logits = model(ids[:, -1:], past_key_values=cache).logits
        table = logits[:, 0].log_softmax(-1)
        ids = torch.cat([ids, table.exp().multinomial(1)], dim=1)
        logprobs.append(table.gather(1, ids[:, -1:]))
    answers = (ids[:, DIGITS - 1, None] - WORDS["0"] + torch.arange(1, DIGITS + 1)) % 10
    rewards = (ids[:, DIGITS:] == answers + WORDS["0"]).double().mean(1)
    return ids.int(), torch.cat(logprobs, dim=1), rewards


def sample_groups(model: Any, version: int) -> list[Group]:
    versions = np.full(DIGITS, version, dtype="<i4").tobytes()
    columns = (column.numpy() for column in roll_out(model, GROUPS, GROUP_SIZE))
    episodes = [
        Trajectory([Segment(ids.tobytes(), DIGITS, logp.tobytes(), versions)], "", DIGITS, reward=r)
        for ids, logp, r in zip(*columns, strict=True)
    ]
    starts = range(0, len(episodes), GROUP_SIZE)
    return [Group("", Row(""), episodes[start : start + GROUP_SIZE]) for start in starts]


def train(folder: Path, loss: str, run_ahead: int, seed: int, steps: int) -> list[float]:
    """The newest weights' reward on fresh prompts, every few steps from step 0."""
    write_tiny_model(folder, seed, initializer_range=0.08)
    settings = LearnerConfig(loss=loss, lr=LR, updates_per_batch=UPDATES)
    trainer = Trainer(Config(model=ModelConfig(path=str(folder)), learner=settings))
    sampler = AutoModelForCausalLM.from_pretrained(folder)
    published: deque[dict[str, Tensor]] = deque(maxlen=run_ahead + 1)
    torch.manual_seed(seed)
    curve = []
    for version in range(steps + 1):
        published.append({n: t.clone() for n, t in gathered(trainer.policy, trainer.dtype)})
        if version % EVALUATE_EVERY == 0:
            sampler.load_state_dict(published[-1])
            curve.append(roll_out(sampler, EVALUATION_PROMPTS, 1)[2].mean().item())
        if version < steps:
            sampler.load_state_dict(published[0])
            groups = sample_groups(sampler, max(version - run_ahead, 0))
            batch = prepare(groups, version, settings, 1, trainer.packs)
            trainer.step(pack_share(batch.plans[0]), version + 1)
    return curve


def table(curves: Curves) -> str:
    lines = ["| Loss | " + " | ".join(f"`run_ahead` {n}" for n in RUN_AHEADS) + " |"]
    lines.append("|---" * (len(RUN_AHEADS) + 1) + "|")
    for loss in LOSSES:
        finals = [curves[loss, run_ahead][:, -1] for run_ahead in RUN_AHEADS]
        cells = [f"{each.mean():.2f} ({each.min():.2f}–{each.max():.2f})" for each in finals]
        lines.append(f"| `{loss}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(curves: Curves, last: int, file: Path) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, len(RUN_AHEADS), sharey=True)
    steps = range(0, last + 1, EVALUATE_EVERY)
    for panel, run_ahead in zip(panels, RUN_AHEADS, strict=True):
        for loss in LOSSES:
            rewards = curves[loss, run_ahead]
            panel.plot(steps, rewards.mean(0), label=loss)
            panel.fill_between(steps, rewards.min(0), rewards.max(0), alpha=0.12)
        panel.set(title=f"run_ahead {run_ahead}", xlabel="step", xlim=(0, last), ylim=(0, 1))
    panels[0].set_ylabel("reward")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the losses on stale samples.")
    parser.add_argument("plot", type=Path, help="the image to write")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    steps, seeds = arguments.steps, range(arguments.seeds)
    torch.set_num_threads(1)
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        curves = {
            case: np.array([train(Path(folder), *case, seed, steps) for seed in seeds])
            for case in product(LOSSES, RUN_AHEADS)
        }
    print(table(curves))
    plot(curves, steps, arguments.plot)


if __name__ == "__main__":
    main()
