"""How well each loss learns from samples that are stale, or from a sampler that is biased.

    python -m benchmarks.losses docs/losses.png

A two-layer Llama learns to count on from a prompt's last digit: "5 2 8" gets "9 0 1". Each run is
one process: the real trainer, batches and losses, and a sampler whose weights are a fixed number of
versions old, and may be rounded as a quantised server's are.
Prints a table of the rewards, and plots the learning curves.

The learning rate is high so that a loss can collapse, and no loss has its rate or clip range tuned.
"""

import argparse
import tempfile
from collections import deque
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.model.weights import gathered
from rollstream.learner.trainer import Trainer
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.messages import CANDIDATE, TOP_LOGPROBS, Group, Row, Segment, Trajectory
from tests.support.tiny import WORDS, write_tiny_model


class Sampler(NamedTuple):
    age: int
    bits: int | None = None
    """Of each weight of a linear layer, with a scale for each row."""


SAMPLERS = {
    "4 old": Sampler(4),
    "16 old": Sampler(16),
    "1 old, 2 bits": Sampler(1, bits=2),
}
PLAIN = ("dppo", "ppo", "cispo", "gspo", "decoupled_ppo", "importance_sampling", "reinforce")
LOSSES: dict[str, dict[str, Any]] = {f"`{name}`": {"loss": name} for name in PLAIN} | {
    "`dppo`, centered": {"loss": "dppo", "score_centering": True},
    "`reinforce`, centered": {"loss": "reinforce", "score_centering": True},
    "TRL's default": {
        "loss": "importance_sampling",
        "token_ratio_bounds": (0.5, 5.0),
        "score_centering": True,
    },
}
DIGITS, GROUPS, GROUP_SIZE, UPDATES = 3, 16, 8, 2
LR = 2e-3
# Without noise in the reward, a prompt that is solved has no gradient, and nothing can go wrong.
NOISE = 0.1
EVALUATE_EVERY, EVALUATION_PROMPTS = 10, 256
# A run has collapsed if it ends below this share of its best reward.
COLLAPSE = 2 / 3

Curves = dict[tuple[str, str], np.ndarray]
"""For each loss and sampler, the reward at [seed, evaluation]."""


@torch.inference_mode()
def roll_out(model: Any, prompts: int, replies: int) -> tuple[Tensor, Tensor, Tensor]:
    """Token ids, the vocabulary's logprobs at each, and the share of right digits as the reward."""
    digits = torch.randint(WORDS["0"], WORDS["9"] + 1, (prompts, DIGITS))
    output = model(digits, logits_to_keep=1)
    cache = output.past_key_values
    cache.batch_repeat_interleave(replies)
    ids, logits = (each.repeat_interleave(replies, 0) for each in (digits, output.logits))
    tables = []
    for position in range(DIGITS):
        if position:
            logits = model(ids[:, -1:], past_key_values=cache).logits
        tables.append(logits[:, 0].log_softmax(-1))
        ids = torch.cat([ids, tables[-1].exp().multinomial(1)], dim=1)
    answers = (ids[:, DIGITS - 1, None] - WORDS["0"] + torch.arange(1, DIGITS + 1)) % 10
    rewards = (ids[:, DIGITS:] == answers + WORDS["0"]).double().mean(1)
    return ids, torch.stack(tables, dim=1), rewards


def sample_groups(model: Any, version: int) -> list[Group]:
    ids, tables, rewards = roll_out(model, GROUPS, GROUP_SIZE)
    logprobs, best = tables.gather(2, ids[:, DIGITS:, None]).numpy(), tables.topk(TOP_LOGPROBS)
    top = np.rec.fromarrays([best.indices.numpy(), best.values.numpy()], dtype=CANDIDATE)
    versions = np.full(DIGITS, version, dtype="<i4").tobytes()
    segments = [
        Segment(own.tobytes(), DIGITS, logp.tobytes(), versions, top_logprobs=table.tobytes())
        for own, logp, table in zip(ids.int().numpy(), logprobs, np.asarray(top), strict=True)
    ]
    pairs = zip(segments, (rewards + NOISE * torch.randn_like(rewards)).tolist(), strict=True)
    episodes = [Trajectory([each], "", DIGITS, reward=reward) for each, reward in pairs]
    starts = range(0, len(episodes), GROUP_SIZE)
    return [Group("", Row(""), episodes[start : start + GROUP_SIZE]) for start in starts]


def quantised(weights: dict[str, Tensor], bits: int | None) -> dict[str, Tensor]:
    def rounded(weight: Tensor) -> Tensor:
        scale = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        return (weight / scale).round() * scale

    return {name: rounded(w) if bits and "proj" in name else w for name, w in weights.items()}


def train(run: tuple[str, str, int], steps: int) -> list[float]:
    """The reward of the learner's own newest weights on fresh prompts, every few steps."""
    loss, sampler, seed = run
    torch.set_num_threads(1)
    disable_progress_bar()
    age, bits = SAMPLERS[sampler]
    settings = LearnerConfig(lr=LR, updates_per_batch=UPDATES, **LOSSES[loss])
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder), seed, initializer_range=0.08)
        trainer = Trainer(Config(model=ModelConfig(path=folder), learner=settings))
        model = AutoModelForCausalLM.from_pretrained(folder)
    published: deque[dict[str, Tensor]] = deque(maxlen=age + 1)
    torch.manual_seed(seed)
    curve = []
    for version in range(steps + 1):
        published.append({n: t.clone() for n, t in gathered(trainer.policy, trainer.dtype)})
        if version % EVALUATE_EVERY == 0:
            model.load_state_dict(published[-1])
            curve.append(roll_out(model, EVALUATION_PROMPTS, 1)[2].mean().item())
        if version < steps:
            model.load_state_dict(quantised(published[0], bits))
            groups = sample_groups(model, max(version - age, 0))
            batch = prepare(groups, version, settings, 1, trainer.packs)
            trainer.step(pack_share(batch.plans[0]), version + 1)
    return curve


def table(curves: Curves) -> str:
    def cell(rewards: np.ndarray) -> str:
        final = rewards[:, -1]
        collapsed = (final < COLLAPSE * rewards.max(1)).sum()
        text = f"{final.mean():.2f} ({final.min():.2f}–{final.max():.2f})"
        return f"{text}, {collapsed} collapsed" if collapsed else text

    lines = [f"| Loss | {' | '.join(SAMPLERS)} |", "|---" * (len(SAMPLERS) + 1) + "|"]
    lines += [
        f"| {loss} | {' | '.join(cell(curves[loss, each]) for each in SAMPLERS)} |"
        for loss in LOSSES
    ]
    return "\n".join(lines)


def plot(curves: Curves, last: int, file: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(SAMPLERS), sharey=True)
    steps = range(0, last + 1, EVALUATE_EVERY)
    for panel, sampler in zip(panels, SAMPLERS, strict=True):
        for loss in LOSSES:
            panel.plot(steps, curves[loss, sampler].mean(0), label=loss.replace("`", ""))
        panel.set(title=sampler, xlabel="step", xlim=(0, last), ylim=(0, 1))
    panels[0].set_ylabel("reward")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", type=Path, help="the image to write")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--processes", type=int, default=1, help="runs at once")
    arguments = parser.parse_args()
    steps, cases = arguments.steps, list(product(LOSSES, SAMPLERS))
    runs = [(*case, seed) for case in cases for seed in range(arguments.seeds)]
    with get_context("fork").Pool(arguments.processes) as pool:
        results = pool.imap(partial(train, steps=steps), runs)
        rewards = np.array(list(tqdm(results, total=len(runs), unit="run")))
    curves = dict(zip(cases, rewards.reshape(len(cases), arguments.seeds, -1), strict=True))
    print(table(curves))
    plot(curves, steps, arguments.plot)


if __name__ == "__main__":
    main()
