"""Random faults over one training run of the tiny model, on real Redis.

    python -m benchmarks.chaos [--faults 100] [--seed 0] [--lora] [--turns N] [--vllm EXECUTABLE]

A fault's recovery time runs from the fault until the victim has been replaced and the run has made
steps that need rollouts which were not yet admitted when it struck. That includes importing torch
and, late in the run, the search for groups that are not filtered.

`--turns` makes each task an episode of so many turns in a deterministic environment. Redis's file
is then never cut, since that would lose turns of any age.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil
import redis

from rollstream.common.config_files import load_config
from rollstream.launch.local_redis import live_url
from rollstream.monitor.status import status_of
from rollstream.state.jsonl import last_line
from tests.support.receiver import over_gloo
from tests.support.runs import Run, read_jsonl, tiny_config
from tests.support.tiny import write_copy_task, write_tiny_model

RUN_AHEAD, LEASE, STALL_TIMEOUT = 1, 2, 3
ROLES = ("rollout", "scorer", "redis", "server", "syncer", "learner")
FAULTS = (
    *(f"stop {role}" for role in ROLES),
    *("kill server in an update", "kill syncer in an update", "kill learner in a checkpoint"),
    *("kill evaluator", "stop evaluator"),
    *("cut redis", "kill supervisor", "stop supervisor", "kill everything"),
    *(f"kill {role}" for role in ROLES),
)
EVAL_EVERY = 25
# A deterministic environment, which also notes each turn that a server really samples.
EPISODE = """
import asyncio, json, time

async def workflow(episode, row, turns, tool_seconds):
    ask, messages = episode._ask, episode.prompt

    async def noting(*args):
        completion = await ask(*args)
        with open("sampled.jsonl", "a") as file:
            noted = [time.time(), row.get("n"), episode._journal.episode, turn]
            print(json.dumps(noted), file=file)
        return completion

    episode._ask = noting
    for turn in range(turns):
        messages += [await episode.chat(messages), {"role": "user", "content": "0"}]
        await asyncio.sleep(tool_seconds)
"""


class Chaos:
    def __init__(self, run: Run, seed: int) -> None:
        self.run = run
        self.config = load_config(run.config, run.overrides)
        self.random = random.Random(seed)
        self.times: list[float] = []
        """When each fault struck."""
        self.supervisor = run.start()
        run.wait(lambda: self.step() >= 3)

    def step(self) -> int:
        return int(last_line(self.run.folder / "metrics.jsonl").get("step", 0))

    def pid(self, role: str) -> int:
        def find() -> list[int]:
            status = asyncio.run(status_of(self.config))
            return [each.pid for each in status.processes if each.role == role]

        return int(self.run.wait(find)[0])

    def inflict(self, fault: str) -> float:
        verb, role, *moment = fault.split(" ", 2)
        time.sleep(self.random.random() / 2)
        victims = [self.supervisor.pid] if role == "supervisor" else []
        if role == "everything":
            victims = [process.pid for process in self.run.processes()]
        victims = victims or [self.pid(role)]
        if moment:
            self._spin_until(self._in_update() if "update" in fault else self._in_checkpoint)
        began, step = time.monotonic(), self.step()
        self.times.append(time.time())
        for pid in victims:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if verb == "kill" else signal.SIGSTOP)
        if verb == "cut":
            self._cut_append_only_file()
            os.kill(victims[0], signal.SIGKILL)
        if fault == "stop supervisor":
            time.sleep(2 * STALL_TIMEOUT)
            self.supervisor.send_signal(signal.SIGCONT)
        elif role in (*ROLES, "evaluator"):
            self.run.wait(lambda: not psutil.pid_exists(victims[0]))
        else:
            self.supervisor.wait()
            self._spin_until(lambda: not self.run.processes())
            self.supervisor = self.run.start()
        # One more step may have been in progress, and one batch more already admitted.
        step = max(step, self.step())
        self.run.wait(lambda: self.step() > step + RUN_AHEAD + 2)
        return time.monotonic() - began

    def _in_update(self) -> Callable[[], bool]:
        client = redis.Redis.from_url(live_url(self.config) or "")
        return lambda: not client.hlen(f"rollstream:{{{self.config.run.name}}}:ready")

    def _in_checkpoint(self) -> bool:
        folders = self.run.folder.glob("checkpoints/step-*")
        return not (max(folders) / "state.json").exists()

    def _cut_append_only_file(self) -> None:
        file = max(self.run.folder.glob("redis/*/*.incr.aof"), key=lambda f: f.stat().st_mtime)
        os.truncate(file, max(0, file.stat().st_size - self.random.randrange(1, 500_000)))

    def _spin_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.run.logs()
            time.sleep(0.001)

    def finish(self, steps: int) -> None:
        self.run.wait(lambda: self.step() >= steps)
        self.supervisor.send_signal(signal.SIGINT)
        self.run.finish(self.supervisor, code=1)


def write_config(folder: Path, args: argparse.Namespace) -> Path:
    learner = {"run_ahead": RUN_AHEAD, "checkpoint_every": 5, "lr": args.lr, "groups_per_step": 8}
    rollout: dict[str, Any] = {}
    inference = {"transport": "gloo", "sync_timeout": 20} | (
        over_gloo(args.vllm) if args.vllm else {}
    )
    if args.lora:
        learner["lora_rank"], inference["transport"] = 8, "disk"
        # The head is frozen and its logits are small, so only a low temperature can be decisive.
        rollout["temperature"] = 0.2
    data: dict[str, Any] = {"epochs": 1 + args.faults // 4}
    held_out = write_copy_task(folder / "held-out.jsonl", 20, seed=1)
    if args.turns:
        (folder / "turns.py").write_text(EPISODE)
        kwargs = {"turns": args.turns, "tool_seconds": args.tool_seconds}
        rollout |= {"workflow": "turns.py:workflow", "workflow_kwargs": kwargs, "group_size": 2}
        learner |= {"groups_per_step": 4, "filter_zero_variance": False}
        # Each task has a number of its own, and held-out ones have none.
        numbered = (json.dumps({"prompt": "1", "answer": "1", "n": n}) for n in range(10_000))
        (folder / "numbered.jsonl").write_text("\n".join(numbered))
        data = {"train": [str(folder / "numbered.jsonl")]}
    return tiny_config(
        folder,
        write_tiny_model(folder / "model"),
        run={"lease": LEASE, "stall_timeout": STALL_TIMEOUT, "seed": args.seed},
        data=data | {"eval": [str(held_out)]},
        eval={"every": EVAL_EVERY, "exact": True},
        rollout=rollout,
        learner=learner,
        inference=inference,
    )


def sampled_twice(log: Path, faults: list[float]) -> dict[str, float]:
    """The turns that were sampled again, and how long before a fault they were first sampled."""
    turns = [(at, tuple(turn)) for at, *turn in read_jsonl(log) if turn[0] is not None]
    last = {turn: at for at, turn in turns}
    lost = [at for at, turn in turns if at < last[turn]]
    # A turn may be noted in the moment between the time of a fault and its signal.
    before = [min((each - at for each in faults if each > at - 0.1), default=inf) for at in lost]
    return {"of": len(last), "count": len(lost), "most_seconds_before": max(before, default=0)}


def measure(config: Path, faults: list[str], seed: int, steps: int) -> dict[str, Any]:
    run, seconds = Run(config, config.with_name("run")), defaultdict(list)
    try:
        chaos = Chaos(run, seed)
        for fault in faults:
            seconds[fault].append(chaos.inflict(fault))
            print(f"{fault}: {seconds[fault][-1]:.1f} s, at step {chaos.step()}", flush=True)
        chaos.finish(steps)
        left_behind, audit, metrics = len(run.processes()), run.audit(), run.metrics()
    finally:
        run.close()
    replies = Counter(each["task_id"] for each in run.rollouts() if each["outcome"] == "trained")
    evaluated = [each["step"] for each in run.evaluations()]
    # The last may have been under way when the run was stopped.
    due = range(0, len(metrics) - 1, EVAL_EVERY)
    return {
        "faults": len(faults),
        "steps": len(metrics),
        "steps_in_order": [each["step"] for each in metrics] == list(range(1, len(metrics) + 1)),
        "reward_first": fmean(each["reward_mean"] for each in metrics[:5]),
        "reward_last": fmean(each["reward_mean"] for each in metrics[-5:]),
        "evaluations_missed": sorted(set(due) - set(evaluated)),
        "evaluations_doubled": len(evaluated) - len(set(evaluated)),
        "audit": audit,
        "replies_per_trained_task": sorted(set(replies.values())),
        "turns_sampled_twice": sampled_twice(config.with_name("sampled.jsonl"), chaos.times),
        "processes_left_behind": left_behind,
        "recovery_seconds": {
            fault: {
                "count": len(each),
                "median": round(median(each), 1),
                "max": round(max(each), 1),
            }
            for fault, each in sorted(seconds.items())
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=600, help="the fewest to train")
    parser.add_argument("--lr", type=float, default=2e-4, help="low, to learn through most faults")
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    parser.add_argument("--turns", type=int, help="play episodes of so many turns")
    parser.add_argument("--tool-seconds", type=float, default=0.08, help="after each of those")
    parser.add_argument("--vllm", help="a CPU build, to use in place of the embedded server")
    args = parser.parse_args()
    # A file that is cut takes its turns along, however old they are.
    kinds = [each for each in FAULTS if not (args.turns and each == "cut redis")]
    plan = [kinds[index % len(kinds)] for index in range(args.faults)]
    random.Random(args.seed).shuffle(plan)
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(write_config(Path(scratch), args), plan, args.seed, args.steps)
    print(json.dumps(result, indent=2))
