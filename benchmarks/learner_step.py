"""CPU time of the learner's step on a workload's shapes, with one thread and no other process.

    python -m benchmarks.learner_step tiny|long
    python -m benchmarks.learner_step history    tokens read for each distinct prefix

In `history`, two groups of two episodes share a system prompt of 200 tokens, and each group has a
task of 50. A turn has 24 tokens of reasoning, 8 of action and 16 of result. The figure is
`processed_tokens` over the nodes of the trie of all segments.
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.workload import GROUP_SIZE, WORKLOADS, Workload, write_model
from rollstream.common.matmul import use_onednn
from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.trainer import Trainer
from rollstream.schemas.config import Config, LearnerConfig, ModelConfig
from rollstream.schemas.messages import Group, Row, Segment, Trajectory

STEPS = 3
# The tokens of each part of an episode.
SYSTEM, TASK, REASONING, ACTION, RESULT = 200, 50, 24, 8, 16
# With "window", so many of the latest results stay whole.
WINDOW = 5
REWRITES = ("template", "window")


def segment(context: Sequence[int], reply: Sequence[int], vocabulary: int) -> Segment:
    logprobs = np.full(len(reply), -np.log(vocabulary), "<f4")
    ids = np.array([*context, *reply], "<i4")
    return Segment(ids.tobytes(), len(context), logprobs.tobytes(), bytes(4 * len(reply)))


def group(episodes: Sequence[list[Segment]]) -> Group:
    trajectories = [Trajectory(each, "", 0, reward=i % 2) for i, each in enumerate(episodes)]
    return Group("task", Row("prompt"), trajectories)


def single_turns(workload: Workload, seed: int) -> Iterator[Group]:
    random, vocabulary = np.random.default_rng(seed), workload.shape.vocab_size
    for _ in range(workload.groups):
        prompt = random.integers(vocabulary, size=workload.prompt_tokens).tolist()
        lengths = random.geometric(1 / workload.mean_tokens, GROUP_SIZE)
        replies = (
            random.integers(vocabulary, size=n) for n in lengths.clip(1, workload.max_tokens)
        )
        yield group([[segment(prompt, each.tolist(), vocabulary)] for each in replies])


def rewritten(rewrite: str, turns: int, vocabulary: int) -> Iterator[Group]:
    """Two groups of two episodes under one system prompt, in which each turn is a segment.

    "template" drops the reasoning of earlier replies, and "window" cuts old results to one token.
    """
    random = np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return list(random.integers(vocabulary, size=count))

    def episode(prompt: list[int]) -> Iterator[Segment]:
        history = [prompt]
        for turn in range(turns):
            reasoning, action = tokens(REASONING), tokens(ACTION)
            yield segment([n for part in history for n in part], reasoning + action, vocabulary)
            history += [action if rewrite == "template" else reasoning + action, tokens(RESULT)]
            if rewrite == "window" and turn >= WINDOW:
                history[-1 - 2 * WINDOW] = [0]

    system = tokens(SYSTEM)
    for prompt in (system + tokens(TASK), system + tokens(TASK)):
        yield group([list(episode(prompt)) for _ in range(2)])


def distinct_prefixes(groups: Sequence[Group]) -> int:
    """The nodes of the trie of all segments, each without its last token, which nothing reads."""
    nodes: dict[tuple[int, int], int] = {}
    for part in (part for each in groups for made in each.trajectories for part in made.segments):
        node = -1
        for token in np.frombuffer(part.token_ids, "<i4")[:-1].tolist():
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def new_trainer(workload: Workload) -> Trainer:
    torch.set_num_threads(1)
    use_onednn()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), workload)
        return Trainer(Config(model=ModelConfig(path=folder)))


def timed_step(trainer: Trainer, groups: Sequence[Group]) -> tuple[float, dict[str, Any]]:
    """Its CPU seconds, and the batch's metrics."""
    batch = prepare(groups, 0, LearnerConfig(), ranks=1, packs=True)
    share = pack_share(batch.plans[0])
    start = time.process_time()
    trainer.step(share)
    return time.process_time() - start, batch.metrics


def speed(workload: Workload) -> None:
    trainer = new_trainer(workload)
    # The first step warms up.
    _, *steps = (timed_step(trainer, list(single_turns(workload, i))) for i in range(1 + STEPS))
    total = sum(seconds for seconds, _ in steps)
    tokens = sum(metrics["trained_tokens"] for _, metrics in steps)
    print(f"{total / STEPS:.2f} CPU seconds a step, {tokens / total:.0f} trained tokens/s")


def history(workload: Workload, lengths: list[int]) -> None:
    trainer = new_trainer(workload)
    for rewrite, turns in product(REWRITES, lengths):
        groups = list(rewritten(rewrite, turns, workload.shape.vocab_size))
        seconds, metrics = timed_step(trainer, groups)
        read, distinct = metrics["processed_tokens"], distinct_prefixes(groups)
        print(
            f"{rewrite}, {turns} turns: {read} tokens read for {distinct} distinct prefixes, "
            f"{read / distinct:.2f} for each, in {seconds:.1f} CPU seconds"
        )


if __name__ == "__main__":
    if sys.argv[1] == "history":
        history(WORKLOADS["tiny"], list(map(int, sys.argv[2:])) or [12, 30])
    else:
        speed(WORKLOADS[sys.argv[1]])
