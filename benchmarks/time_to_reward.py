"""Seconds of training until the quick start's held-out reward is 0.9, for Rollstream and for TRL.

    python -m benchmarks.time_to_reward --vllm EXECUTABLE [--only PART ...] [--seeds N ...]

Both run on vLLM's CPU build. The clock runs from the server's first request for a reply until it
has weights that reach the target. Each version is evaluated here, while the trainer's processes
and the clock stand still. Each run's result is kept, and the report compares all that there are.

Both have the quick start's prompts and reward, groups of 8, replies of at most 48 tokens and a
constant learning rate of 1e-5. Each has its own loss, and the asynchronous ones leave out groups
whose rewards are all equal. The held-out reward is the mean over 20 prompts with 4 replies each, at
temperature 1 and always with the same random numbers. A run that reaches `--cap` counts as slower
than any other.
"""

import argparse
import asyncio
import json
import math
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import tomli_w

from benchmarks import figures, trl_job
from benchmarks.cpu_vllm import VLLM_OPTIONS, on_vllm
from benchmarks.held_out import HeldOut
from benchmarks.trl_job import ON_VLLM, ROOT, SET_UPS, Job, Tuning, function_at
from rollstream.common.config_files import load_config
from rollstream.launch.cores import usable_cores
from rollstream.learner.sync import transport_of
from rollstream.processes.children import PYTHON, Child
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.state.jsonl import Follower, read_lines

TASK = ROOT / "examples/quickstart"
OPTIONS = VLLM_OPTIONS | {"worker_extension_cls": "mirror.Extension"}
TUNED = Tuning(micro_batch=4, rows=2, row_tokens=320, in_flight=64, max_staleness=3)
# More than any run gets through.
EPOCHS, STEPS = 50, 1000
TIMES_SOONER = 1.5

Results = dict[str, dict[str, dict[str, Any]]]


def write_config(folder: Path, seed: int, vllm: Path, mirror: Path) -> Path:
    """The quick start's settings. TRL's are taken from these."""
    max_tokens = 48
    environment = {"MIRROR_FOLDER": str(mirror), "MIRROR_REPLY_TOKENS": str(max_tokens)}
    tables = {
        # Standing still for an evaluation must not look like a fault.
        "run": {"name": "reward", "dir": "run", "seed": seed, "lease": 120, "stall_timeout": 120},
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_length": 128},
        "data": {
            "train": [str(TASK / "train.jsonl")],
            "epochs": EPOCHS,
            "system_prompt": "Be brief.",
            "prompt_template": "{prompt} Reply with just the number.",
        },
        "reward": {"fn": f"{TASK / 'reward.py'}:last_integer", "processes": 1},
        "rollout": {"group_size": 8, "max_tokens": max_tokens},
        "learner": {"groups_per_step": 4, "lr": 1e-5, "run_ahead": 1, "checkpoint_every": STEPS},
        "inference": on_vllm(vllm, OPTIONS, **environment),
    }
    (folder / "config.toml").write_text(tomli_w.dumps(tables))
    return folder / "config.toml"


def conversations(file: Path, config: Config) -> list[dict[str, Any]]:
    system, rows = {"role": "system", "content": config.data.system_prompt}, []
    for row in read_lines(file):
        user = {"role": "user", "content": config.data.prompt_template.format(**row)}
        rows.append({"prompt": [system, user], "answer": row["answer"]})
    return rows


def job_for(part: str, config: Config, tuning: Tuning) -> Job:
    rows, generator = conversations(TASK / "train.jsonl", config), random.Random(config.run.seed)
    return Job(
        set_up=SET_UPS[part],
        model=config.model.path,
        rows=[row for _ in range(EPOCHS) for row in generator.sample(rows, len(rows))],
        reward=config.reward.fn,
        steps=STEPS,
        groups=config.learner.groups_per_step,
        group_size=config.rollout.group_size,
        max_tokens=config.rollout.max_tokens,
        max_length=config.model.max_length,
        lr=config.learner.lr,
        seed=config.run.seed,
        vllm_options=OPTIONS,
        tuning=tuning,
    )


class Clock:
    """Seconds since the first request, less the time for which the trainer stood still."""

    def __init__(self) -> None:
        self.began = math.inf
        self.stops: list[tuple[float, float]] = []

    def at(self, when: float) -> float:
        stopped = sum(min(when, end) - start for start, end in self.stops if start < when)
        return when - self.began - stopped

    @contextmanager
    def stopping(self, child: Child) -> Iterator[None]:
        processes, start = child.tree(), time.time()
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            self.stops.append((start, time.time()))
            for process in reversed(processes):
                with suppress(psutil.NoSuchProcess):
                    process.resume()


async def until_target(
    child: Child, clock: Clock, events: Path, evaluate: Callable[[], float | None], cap: float
) -> dict[str, Any]:
    """Evaluates each version until one passes. `seconds` is None if `cap` comes first."""
    launched, follower = time.time(), Follower(events)
    update = reward = None
    while reward is None and clock.at(time.time()) < cap:
        if child.code is not None:
            sys.exit(f"It ended early. {child.log}:\n{child.log.read_text()[-4000:]}")
        await asyncio.sleep(0.05)
        news = {line["event"]: line["time"] for line in follower.new_lines()}
        clock.began = news.get("first request", clock.began)
        if "update" in news:
            with clock.stopping(child):
                update, reward = news["update"], evaluate()
    return {
        "seconds": None if reward is None else clock.at(update),
        "held_out_reward": reward,
        "cap_seconds": cap,
        "versions": len(clock.stops),
        "start_up_seconds": clock.began - launched,
        "evaluation_seconds": sum(end - start for start, end in clock.stops),
    }


async def measure(
    part: str, seed: int, arguments: argparse.Namespace, mirror: Path
) -> dict[str, Any]:
    folder = arguments.folder.absolute() / f"{part}-{seed}"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "run").mkdir(parents=True)
    file = write_config(folder, seed, arguments.vllm, mirror)
    config = load_config(file, arguments.set)
    if config.folder != folder / "run" or config.redis.url:
        raise InputError("The benchmark chooses run.dir and starts its own Redis.")
    if str(config.rollout.max_tokens) != config.inference.env.get("MIRROR_REPLY_TOKENS"):
        raise InputError("The benchmark chooses rollout.max_tokens and inference.env.")
    held_out = HeldOut(
        config.model.path,
        mirror / "weights",
        conversations(TASK / "eval.jsonl", config),
        function_at(config.reward.fn),
        config.rollout.max_tokens,
        seed,
    )
    if part == "vllm":
        overrides = [word for each in arguments.set for word in ("--set", each)]
        command, environment = [*PYTHON, "-m", "rollstream", "train", str(file), *overrides], {}
    else:
        job = job_for(part, config, TUNED._replace(**dict(arguments.tune)))
        command, environment = trl_job.launch(job, config.folder, arguments, usable_cores())
        environment = config.inference.env | environment
    clock = Clock()
    try:
        async with Child(command, environment, folder / "out.log") as child:
            result = await until_target(
                child,
                clock,
                mirror / "events.jsonl",
                lambda: held_out.reward_if_at_least(arguments.target),
                arguments.cap,
            )
            if part == "trl-async":
                await child.end(signal.SIGTERM, trl_job.SECONDS_TO_END)
    finally:
        snapshots = transport_of(config).folder
        shutil.rmtree(snapshots, ignore_errors=True)
    metrics = read_lines(config.folder / "metrics.jsonl")
    return result | {"lr": config.learner.lr} | what_was_trained(metrics, config, clock)


def what_was_trained(metrics: list[figures.Line], config: Config, clock: Clock) -> dict[str, float]:
    """Nothing, if the run ended before it had recorded a step."""
    if not metrics:
        return {}
    if "trl" in metrics[0]:
        replies = [len(line["replies"]) for line in metrics]
        for line in metrics:
            line["time"] = clock.at(line["time"])
            line["replies"] = [(clock.at(a), clock.at(b), n) for a, b, n in line["replies"]]
        metrics = figures.with_token_ages(metrics)
    else:
        replies = [line["trained_groups"] * config.rollout.group_size for line in metrics]
    counts = [pair for line in metrics for pair in enumerate(line["staleness_counts"])]
    tokens = sum(count for _, count in counts)
    return {
        "replies_per_step": sum(replies) / len(replies),
        "staleness_mean": sum(age * count for age, count in counts) / tokens,
    }


def report(results: Results) -> str:
    """A run that met its cap counts as slower than any other."""
    runs = {f"{part} {seed}": run for part in results for seed, run in results[part].items()}
    lines, medians = [*figures.table(runs), ""], {}
    for part, by_seed in results.items():
        medians[part] = median(run["seconds"] or math.inf for run in by_seed.values())
        lines.append(str(figures.Row(f"{part}, median of {len(by_seed)}, s", medians[part])))
    rivals = [part for part in ON_VLLM if part in medians]
    if "vllm" in medians and rivals:
        best = min(rivals, key=medians.__getitem__)
        ratio = medians[best] / medians["vllm"]
        if math.isinf(medians[best]):
            lines.append("TRL's median is beyond the cap, so there is no ratio. Raise --cap.")
        else:
            is_complete = min(len(results[best]), len(results["vllm"])) >= 3
            target = TIMES_SOONER if is_complete else None
            lines.append(str(figures.Row(f"TRL's best ({best}) / vllm", ratio, least=target)))
    return "\n".join(lines)


async def run(arguments: argparse.Namespace) -> None:
    saved = arguments.folder / "results.json"
    results: Results = json.loads(saved.read_text()) if saved.exists() else {}
    for seed in arguments.seeds:
        for part in arguments.only:
            print(f"{part}, seed {seed}: running in {arguments.folder}", flush=True)
            with tempfile.TemporaryDirectory(dir="/dev/shm") as mirror:
                try:
                    async with asyncio.timeout(arguments.timeout):
                        result = await measure(part, seed, arguments, Path(mirror))
                except TimeoutError:
                    sys.exit(f"{part} took longer than --timeout. Its logs are in that folder.")
            results.setdefault(part, {})[str(seed)] = result
            saved.write_text(json.dumps(results, indent=1))
    print(report(results))


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--folder", type=Path, default=Path("runs/time-to-reward"))
    add("--only", nargs="+", choices=["vllm", *ON_VLLM], default=["vllm", "trl-async"])
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--target", type=float, default=0.9, help="the held-out reward")
    add("--cap", type=float, default=400, help="seconds on the clock after which a run gives up")
    add("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="for all parts")
    add("--timeout", type=float, default=900, help="seconds for each run, with its evaluations")
    trl_job.add_arguments(parser)
    return parser


def main() -> None:
    arguments = parser().parse_args()
    if not arguments.vllm:
        parser().error("--vllm is required: the executable of vLLM's CPU build")
    try:
        asyncio.run(run(arguments))
    except InputError as error:
        parser().error(str(error))


if __name__ == "__main__":
    main()
