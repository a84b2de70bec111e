"""Trained tokens a second: Rollstream and each set-up of TRL, on one workload.

    python -m benchmarks.throughput tiny|long|1.5b [--only PART ...] [--vllm EXECUTABLE]

Each part's figures are kept in the workload's folder, so after parts were run one by one with
--only, the last report compares them all.

On a CPU everything is float32, and each trainer's vLLM has the same cache and block size. The two
servers get their weights through vLLM's NCCL receiver, with gloo under it. Nobody writes
checkpoints. A step of `trl-async` is a number of packed rows, chosen to hold the batch on average,
and its `max_staleness` is the one that brings its mean age nearest to Rollstream's.

- Tokens/s is the lower of the reply tokens trained in the window and those sampled under the
  window's versions, so neither a buffer filled earlier nor one left over counts.
- TRL records no token's version, so each reply's tokens are spread evenly from its request to its
  answer. For `GRPOTrainer`, waiting is everything before the rewards.
- Peak memory is all processes' resident memory, and the fullest GPU, sampled each second.
- Generation alone is the `async` run's servers once the learner is idle. The learner alone is the
  `sync` run's training time. MFU counts 6 FLOP a weight and token, without attention.
- The limit is 1 / (1/generation + 1/learner) on one GPU, and elsewhere the slower of the two.
- A pause lasts from the syncer's decision to update a server until that server has resumed.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import tomli_w
import uvloop

from benchmarks import figures, trl_job, watching
from benchmarks.cpu_vllm import VLLM_OPTIONS, on_vllm
from benchmarks.trl_job import ON_VLLM, SET_UPS, Job, Tuning, launch
from benchmarks.workload import GROUP_SIZE, WORKLOADS
from rollstream import supervising
from rollstream.common.config_files import load_config
from rollstream.common.model_files import inspect_model
from rollstream.launch.cores import usable_cores
from rollstream.launch.planning import plan
from rollstream.learner.sync import transport_of
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import connect
from rollstream.planner import visible_gpus
from rollstream.processes.children import PYTHON, Child
from rollstream.processes.process import wait_at_most
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.state.jsonl import read_lines

PARTS = ("async", "sync", "vllm", *SET_UPS)
GPU_PARTS = ("async", "sync", "trl")
WARM_UP = 2
# Low enough that the replies' lengths stay as they are.
LEARNING_RATE = 1e-7
REWARD = "import random\n\n\ndef coin(completion, answer, truncated):\n    return random.random()\n"
# The fastest that were found on two cores. The packed rows hold as many replies as our batch.
TUNED = {
    "tiny": Tuning(micro_batch=2, rows=4, row_tokens=1170, in_flight=64, max_staleness=5),
    "long": Tuning(micro_batch=1, rows=7, row_tokens=2112, in_flight=40, max_staleness=5),
    "1.5b": Tuning(micro_batch=8),
}


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.workload = WORKLOADS[arguments.workload]
        self.folder: Path = (arguments.folder or Path("runs", arguments.workload)).absolute()
        self.gpus = visible_gpus()
        self.vllm_options = VLLM_OPTIONS | {"enforce_eager": not arguments.compile_vllm}

    def parts(self) -> list[str]:
        """Those that were asked for, or all that can run here."""
        if self.gpus:
            possible, reason = GPU_PARTS, "is for a machine without a GPU"
        else:
            possible = [p for p in PARTS if self.arguments.vllm or p not in ("vllm", *ON_VLLM)]
            reason = "needs --vllm, the executable of vLLM's CPU build"
        for part in self.arguments.only or ():
            if part not in possible:
                raise InputError(f"The part {part} {reason}.")
        return list(self.arguments.only or possible)

    def window(self, part: str, config: Config) -> tuple[int, int]:
        """The steps of warm-up, and the timed steps after them."""
        if part in SET_UPS and part != "trl-async":
            return WARM_UP if self.gpus else 1, self.arguments.trl_steps
        # The first batches are all admitted at once.
        return WARM_UP + config.learner.run_ahead, self.arguments.steps

    def config(self, part: str) -> tuple[Config, list[str]]:
        """The part's settings, and the arguments that give them to a command."""
        workload, file = self.workload, self.folder / f"{part}.toml"
        tables = {
            "run": {"dir": part},
            "model": {
                "path": "./model",
                "max_length": workload.max_tokens + 2 * workload.prompt_tokens,
            },
            "reward": {"fn": "reward.py:coin"},
            "rollout": {"group_size": GROUP_SIZE, "max_tokens": workload.max_tokens},
            "learner": {
                "groups_per_step": workload.groups,
                "lr": LEARNING_RATE,
                # TRL saves nothing either.
                "checkpoint_every": 10**6,
            },
        }
        if part == "vllm":
            tables["inference"] = on_vllm(self.arguments.vllm, self.vllm_options)
        elif not self.gpus:
            tables["inference"] = {"engine": "embedded"}
        file.write_text(tomli_w.dumps(tables))
        (self.folder / "reward.py").write_text(REWARD)
        overrides = self.arguments.set + ["learner.run_ahead=0"] * (part == "sync")
        config = load_config(file, overrides)
        if config.folder != self.folder / part or config.redis.url:
            raise InputError("The benchmark chooses run.dir and starts its own Redis.")
        shutil.rmtree(config.folder, ignore_errors=True)
        config.folder.mkdir()
        return config, [str(file), *(word for each in overrides for word in ("--set", each))]

    async def rollstream(self, part: str) -> dict[str, Any]:
        config, settings = self.config(part)
        placement = plan(config)
        print(placement, flush=True)
        warm_up, steps = self.window(part, config)
        # After the window, it trains the batches that were admitted during it.
        last = warm_up + steps + config.learner.run_ahead
        prompts = (self.folder / "prompts.jsonl").read_text().splitlines(keepends=True)
        needed = self.folder / f"{part}.jsonl"
        needed.write_text("".join(islice(cycle(prompts), last * config.learner.groups_per_step)))
        command = [*PYTHON, "-m", "rollstream"]
        # The run stays open when these are trained, which leaves its servers idle for us.
        subprocess.run([*command, "enqueue", settings[0], needed, *settings[1:]], check=True)
        try:
            async with Child([*command, "train", *settings], {}, config.folder / "out.log") as run:
                memory = await watching.until_step(run, config.folder, last, self.gpus)
                alone = await self._generation_alone(config, last) if part == "async" else {}
        finally:
            snapshots = transport_of(placement.config).folder
            shutil.rmtree(snapshots, ignore_errors=True)
        result = figures.steady_state(read_lines(config.folder / "metrics.jsonl"), warm_up, steps)
        syncer_log = (config.folder / "logs" / "syncer.log").read_text()
        if part == "sync":
            embedding = self.workload.shape.vocab_size * self.workload.shape.hidden_size
            alone = figures.learner_alone(result, inspect_model(config.model).parameters, embedding)
        counts = {"servers": len(placement.replicas), "learner_gpus": len(placement.learner_gpus)}
        return result | memory | figures.pauses(syncer_log, warm_up, steps) | alone | counts

    async def _generation_alone(self, config: Config, version: int) -> dict[str, float]:
        async with connect(supervising.attached(config).redis.url, config.run.name) as store:
            # The last update's resume would undo the pause that ends the measurement.
            while any(
                not each.weights or each.weights.label.version < version
                for each in await Registry(store).servers()
            ):
                await asyncio.sleep(0.05)
            servers = await Registry(store).servers()
        seconds = self.arguments.generation_seconds
        rate = await watching.generation_rate(config, servers, self.workload, seconds)
        return {"generation_tokens_per_second": rate}

    def trl_job(self, part: str, config: Config) -> Job:
        arguments, learner = self.arguments, config.learner
        tuning = TUNED[arguments.workload]._replace(**dict(arguments.tune))
        if arguments.trl_micro_batch:
            tuning = tuning._replace(micro_batch=arguments.trl_micro_batch)
        replies = learner.groups_per_step * config.rollout.group_size
        if not tuning.micro_batch or replies % tuning.micro_batch:
            raise InputError(f"TRL's micro-batch must divide a step's {replies} replies.")
        # After the window, it goes on for as long as a token from the window can still be trained.
        tail = tuning.max_staleness if part == "trl-async" else 0
        rows = read_lines(self.folder / "prompts.jsonl")
        return Job(
            set_up=SET_UPS[part],
            model=config.model.path,
            rows=[
                {"prompt": [{"role": "user", "content": r["prompt"]}], "answer": ""} for r in rows
            ],
            reward=f"{self.folder / 'reward.py'}:coin",
            steps=sum(self.window(part, config)) + tail,
            groups=learner.groups_per_step,
            group_size=config.rollout.group_size,
            max_tokens=config.rollout.max_tokens,
            max_length=config.model.max_length,
            lr=learner.lr,
            seed=config.run.seed,
            vllm_options=self.vllm_options,
            tuning=tuning,
        )

    async def trl(self, part: str) -> dict[str, Any]:
        config = self.config(part)[0]
        job, folder = self.trl_job(part, config), config.folder
        command, environment = launch(
            job, folder, self.arguments, usable_cores(), on_gpu=bool(self.gpus)
        )
        async with Child(command, environment, folder / "out.log") as run:
            memory = await watching.until_step(run, folder, job.steps, self.gpus)
            if part == "trl-async":
                await wait_at_most(trl_job.SECONDS_TO_END, run.wait())
        metrics = figures.with_token_ages(read_lines(folder / "metrics.jsonl"))
        print(f"TRL {metrics[0]['trl']}, {job.tuning}")
        result = figures.steady_state(metrics, *self.window(part, config))
        if part != "trl-async":
            del result["processed_tokens"]
        return result | memory

    async def run(self) -> None:
        arguments, saved = self.arguments, self.folder / "results.json"
        parts = self.parts()
        if not (self.folder / "prompts.jsonl").exists():
            # In a process of its own, so that this one holds no memory on the GPU.
            maker = [sys.executable, "-m", "benchmarks.workload", arguments.workload, self.folder]
            subprocess.run(maker, check=True)
        results = json.loads(saved.read_text()) if saved.exists() else {}
        for part in parts:
            print(f"{part}: running in {self.folder / part}", flush=True)
            try:
                async with asyncio.timeout(arguments.timeout):
                    results[part] = await (self.trl if part in SET_UPS else self.rollstream)(part)
            except TimeoutError:
                sys.exit(f"{part} took longer than --timeout. Its logs are in that folder.")
            saved.write_text(json.dumps(results, indent=1))
        if earlier := [part for part in results if part not in parts]:
            print(f"From an earlier command: {', '.join(earlier)}.")
        print(figures.report(results, arguments.workload, len(self.gpus), arguments.peak_tflops))


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--folder", type=Path, help="for the workload and the runs; default: runs/WORKLOAD")
    add("--only", nargs="+", choices=PARTS, help="default: all that can run here")
    add("--steps", type=int, default=12, help="to time, of Rollstream and of trl-async")
    add("--generation-seconds", type=float, default=20, help="to time the servers alone")
    add("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="for all parts")
    add("--compile-vllm", action="store_true", help="on a CPU, for every trainer that uses it")
    add("--trl-steps", type=int, default=3, help="to time, of TRL's synchronous set-ups")
    add("--trl-micro-batch", type=int, help="short for --tune micro_batch=N")
    trl_job.add_arguments(parser)
    add("--peak-tflops", type=float, default=989, help="dense bfloat16; default: H100 or H200 SXM")
    add("--timeout", type=float, default=1800, help="seconds for each part")
    return parser


def main() -> None:
    arguments = parser().parse_args()
    if min(arguments.steps, arguments.trl_steps, arguments.generation_seconds) <= 0:
        parser().error("steps and seconds must be above 0")
    try:
        uvloop.run(Benchmark(arguments).run())
    except InputError as error:
        parser().error(str(error))


if __name__ == "__main__":
    main()
