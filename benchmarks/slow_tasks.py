"""Whether tasks with slow tools are trained as much as fast ones, and learned as well.

    python -m benchmarks.slow_tasks tokens [--steps 80] [--set learner.max_staleness=8]
    python -m benchmarks.slow_tasks learning [--seeds 0 1 2] [--rows 2500] [--delays 0 5]

`tokens` runs an agent of several turns, where 15% of the tasks have slow tools. `learning` runs the
copy task, where only the rows that start with 8 or 9 teach those digits, and only they call a tool.

In `tokens`, a call takes 0.02 s or else 0.5 to 2 s: 60% of the slow tasks' calls, and 2% of the
others'. Shares are of finished groups' tokens, and the rate leaves out the first tenth of the
steps. The figure of `learning` is the held-out reward on those rows at the end, over 400 replies.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from rollstream.state.jsonl import append_lines
from tests.support.runs import Run, tiny_config
from tests.support.tiny import write_tiny_model

WORKFLOWS = '''
import asyncio, collections, random

started = collections.Counter()

async def agent(episode, row):
    """A row's episodes wait equally long in every run."""
    started[row["n"]] += 1
    dice, messages = random.Random(f"{row['n']} {started[row['n']]}"), episode.prompt
    for _ in range(row["turns"]):
        messages += [await episode.chat(messages), {"role": "user", "content": "0"}]
        is_long = dice.random() < (0.6 if row["answer"] == "slow" else 0.02)
        await asyncio.sleep(dice.uniform(0.5, 2) if is_long else 0.02)
    return dice.random()

async def copy(episode, row):
    """Only the first turn, which is the oldest, earns the reward."""
    reply = await episode.chat(episode.prompt)
    if row["answer"] in "89":
        await asyncio.sleep(row["delay"])
        await episode.chat([*episode.prompt, reply, {"role": "user", "content": "0"}])
    return float(reply["content"] == row["answer"])
'''


def write_rows(file: Path, rows: list[dict[str, Any]]) -> str:
    file.parent.mkdir(exist_ok=True)
    append_lines(file, rows)
    return str(file)


def train(config: Path, overrides: list[str]) -> Run:
    (config.parent / "workflows.py").write_text(WORKFLOWS)
    with closing(Run(config, config.parent / "run", overrides)) as run:
        run.finish(run.start(), timeout=1800)
    return run


def trained_shares(metrics: list[dict], rollouts: list[dict]) -> dict[str, float]:
    """By kind of task, the share of finished groups' tokens that reached the loss."""
    oldest = {each["step"]: each["step"] - 1 - each["staleness_max"] for each in metrics}
    sampled: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for each in rollouts:
        versions = [version for version in each["versions"] if version >= 0]
        sampled[each["answer"]] += len(versions)
        if each["outcome"] == "trained":
            trained[each["answer"]] += sum(version >= oldest[each["step"]] for version in versions)
    if trained.total() != sum(each["trained_tokens"] for each in metrics):
        raise RuntimeError("The saved rollouts do not add up to the learner's count of tokens.")
    return {kind: round(trained[kind] / tokens, 3) for kind, tokens in sorted(sampled.items())}


def tokens(folder: Path, model: Path, args: argparse.Namespace) -> None:
    dice, rows = random.Random(0), []
    for n in range(2000):
        kind, turns = ("slow", (8, 10)) if dice.random() < 0.15 else ("fast", (5, 8))
        prompt = " ".join(f"{n:04}")
        rows.append({"prompt": prompt, "answer": kind, "n": n, "turns": dice.randint(*turns)})
    config = tiny_config(
        folder,
        model,
        rows=0,
        run={"steps": args.steps, "save_rollouts": "tokens"},
        data={"train": [write_rows(folder / "tasks.jsonl", rows)]},
        rollout={"workflow": "workflows.py:agent", "max_tokens": 2},
        learner={"groups_per_step": 2, "run_ahead": 4, "lr": 1e-6},
    )
    run = train(config, args.set)
    metrics = run.metrics()
    first, last = metrics[len(metrics) // 10], metrics[-1]
    rate = 60 * (last["step"] - first["step"]) / (last["time"] - first["time"])
    found = {
        "trained_share": trained_shares(metrics, run.rollouts()),
        "steps_a_minute": round(rate, 1),
        "staleness_mean": round(fmean(each["staleness_mean"] for each in metrics), 1),
        "staleness_max": max(each["staleness_max"] for each in metrics),
        "requeued_groups": sum(each["requeued_groups"] for each in metrics),
    }
    print(json.dumps(found))


def copy_rows(count: int, first_digits: str, seed: int, delay: float) -> list[dict[str, Any]]:
    pick = random.Random(seed).choice
    prompts = [[pick(first_digits), *(pick("0123456789") for _ in range(2))] for _ in range(count)]
    return [{"prompt": " ".join(each), "answer": each[0], "delay": delay} for each in prompts]


def learning(folder: Path, model: Path, args: argparse.Namespace) -> None:
    """Each run trains until the same rows are used up, and is then evaluated."""
    for seed in args.seeds:
        for delay in args.delays:
            here = folder / f"{seed}-{delay}"
            rows = copy_rows(args.rows, "0123456789", seed, delay)
            held_out = [
                write_rows(here / f"{name}.jsonl", copy_rows(100, digits, seed + 1000, delay=0))
                for name, digits in (("with_tool", "89"), ("others", "01234567"))
            ]
            config = tiny_config(
                here,
                model,
                rows=0,
                run={"seed": seed, "save_rollouts": "off"},
                data={"train": [write_rows(here / "tasks.jsonl", rows)], "eval": held_out},
                eval={"samples": 4},
                rollout={"workflow": "workflows.py:copy"},
                learner={"run_ahead": 4},
            )
            run = train(config, args.set)
            metrics, sources = run.metrics(), run.evaluations()[-1]["sources"]
            found = {"seed": seed, "delay": delay, "steps": len(metrics)}
            found["staleness_max"] = max(each["staleness_max"] for each in metrics)
            found["held_out"] = {name: each["reward_mean"] for name, each in sources.items()}
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tokens", "learning"])
    parser.add_argument("--steps", type=int, default=80, help="for tokens")
    parser.add_argument("--rows", type=int, default=2500, help="for learning")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--delays", type=float, nargs="+", default=[0, 5], help="the tool's seconds"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure = tokens if args.part == "tokens" else learning
        measure(Path(scratch), write_tiny_model(Path(scratch, "model")), args)
