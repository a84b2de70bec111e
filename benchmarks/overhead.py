"""What the pipeline itself costs, with an instant server and a learner that only packs.

    python -m benchmarks.overhead [--only CASE ...] [--steps 40] [--tokenizer HUB_ID_OR_FOLDER]

The rollout workers, the scorer and Redis are those that `rollstream train` starts. This process
reads the log and sends out shares, as rank 0 does, and packs them, as every rank does. The pipeline
is empty when the clocks start and when they stop, so the CPU time is that of exactly the tokens
counted. The server's is left out.

The usual case has 10,000 prompts queued, one worker, and groups of 8 replies of 400 tokens, whose
frequencies fall off as in real text. The server's replies have about 125 bytes a token.
"""

import argparse
import asyncio
import json
import pickle
import random
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import tomli_w
import uvloop

from benchmarks.instant_server import LABEL, draw
from benchmarks.workload import GROUP_SIZE, WORKLOADS, write_tokenizer
from rollstream import supervising
from rollstream.common.config_files import load_config
from rollstream.common.model_files import with_context_length
from rollstream.launch import intake, services
from rollstream.launch.local_redis import own_redis
from rollstream.learner.batch import is_usable, pack_share, prepare
from rollstream.pipeline.log import START, BatchReader, LearnerQueue
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import Store, connect
from rollstream.processes.children import Service, Supervisor, free_port
from rollstream.processes.process import race
from rollstream.rollout.admin import ServerAdmin, admin_session
from rollstream.rollout.chat.renderer import Chat
from rollstream.schemas.config import Config
from rollstream.schemas.messages import TOP_LOGPROBS, Label, Row, Server, Weights, encode

TARGET, MOST_COST_RATIO = 500_000, 1.3
DEADLINE = 600
GROUPS = 32


class Case(NamedTuple):
    queued: int = 10_000
    reply_tokens: int = 400
    workers: int = 1
    run_ahead: int = 4
    hold: int = 0
    """The server answers nothing until this many requests are open."""
    uniform: bool = False
    """Every token is equally likely, which is the worst case for the tokenizer's tables."""
    score_centering: bool = False

    @property
    def warm_up(self) -> int:
        """Steps enough to fill the window, and for each worker to open its connections."""
        return max(self.run_ahead + 1, 2 * self.workers)


CASES = {
    "usual": Case(),
    "prompts": Case(queued=100_000),
    "length": Case(reply_tokens=4000),
    "workers": Case(workers=10),
    "in-flight": Case(reply_tokens=40, run_ahead=127, hold=4096),
    "uniform": Case(uniform=True),
    "centering": Case(score_centering=True),
}
TENFOLD = ("prompts", "length", "workers")


class Packer:
    """A learner whose weights stay at version 0, and the syncer that says so."""

    def __init__(self, config: Config, store: Store, url: str) -> None:
        self.settings = config.learner
        self.url = url
        self.queue = LearnerQueue(store, Label.parse(LABEL).incarnation)
        self.reader = BatchReader(self.queue, START)
        self.steps = 0
        self.packing_seconds = 0.0
        self.bytes_per_token = 0.0

    async def pack(self, steps: int) -> int:
        """Admits just enough groups for these steps. Returns their reply tokens."""
        settings, tokens = self.settings, 0
        for left in range(steps, 0, -1):
            await self._publish(min(left, settings.run_ahead + 1) * GROUPS)
            while not (logged := self.reader.take()):
                async for _ in self.reader.fill(GROUPS, lambda g: is_usable(g, 0, None), 0.25):
                    pass
            if passed_over := [entry for outcome, entry in logged.entries if outcome != "trained"]:
                raise RuntimeError(f"A group was not trained: {passed_over[0]!r:.2000}")
            batch = await asyncio.to_thread(prepare, logged.groups, 0, settings, 1, True)
            await asyncio.to_thread(self._as_another_rank, pickle.dumps(batch.plans[0]))
            tokens += batch.metrics["trained_tokens"]
            if left == 1:
                sizes = [len(encode(each)) for each in logged.groups[:4]]
                sampled = sum(t.tokens for each in logged.groups[:4] for t in each.trajectories)
                self.bytes_per_token = sum(sizes) / sampled
            self.steps += 1
            if self.steps % settings.checkpoint_every == 0:
                await self.queue.trim(await self.queue.new_checkpoint_id(), logged.position)
        return tokens

    def _as_another_rank(self, share: bytes) -> None:
        began = time.thread_time()
        pack_share(pickle.loads(share))
        self.packing_seconds += time.thread_time() - began

    async def _publish(self, window: int) -> None:
        weights = Weights(Label.parse(LABEL), self.steps * GROUPS)
        await self.queue.publish(0, weights.trained, window)
        await Registry(self.queue.store).set_server(Server(self.url, "ready", weights))


def cpu_seconds(pids: list[int]) -> float:
    """With their children, such as a scorer's reward processes and Redis's rewrite of its file."""
    parents = [psutil.Process(pid) for pid in pids]
    children = [child for parent in parents for child in parent.children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in parents + children)


def write_config(folder: Path, case: Case, tokenizer: str) -> Config:
    if not tokenizer:
        tokenizer = str(folder / "model")
        write_tokenizer(folder / "model", WORKLOADS["1.5b"].shape.vocab_size)
        shape = {"max_position_embeddings": 8192, "transformers_version": "5.17.0"}
        (folder / "model" / "config.json").write_text(json.dumps(shape))
    longest = 2 * case.reply_tokens
    tables = {
        "run": {"dir": "run"},
        "model": {"path": tokenizer},
        # Replies differ in length, so no group is filtered.
        "reward": {"fn": {"length": {"kwargs": {"limit": longest}}}},
        "rollout": {
            "group_size": GROUP_SIZE,
            "max_tokens": longest,
            "concurrency": max(512, case.hold),
        },
        "learner": {
            "groups_per_step": GROUPS,
            "run_ahead": case.run_ahead,
            "score_centering": case.score_centering,
        },
    }
    (folder / "overhead.toml").write_text(tomli_w.dumps(tables))
    return load_config(folder / "overhead.toml")


async def measure(folder: Path, case: Case, steps: int, tokenizer: str = "") -> dict[str, Any]:
    config = write_config(folder, case, tokenizer)
    async with (
        asyncio.timeout(DEADLINE),
        Supervisor(config.run, config.run_folder) as supervisor,
        own_redis(config, supervisor, shared=True) as redis,
    ):
        assert redis
        if not redis.program:
            sys.exit("This benchmark needs redis-server or valkey-server on PATH.")
        config = with_context_length(supervising.attached(config))
        supervisor.start(*services.workers(config, "rollout", case.workers))
        supervisor.start(*services.workers(config, "scorer", 1))
        chat, port = Chat(config.model), free_port()
        arguments = port, chat.tokenizer.vocab_size, case.reply_tokens, case.hold, int(case.uniform)
        arguments += (TOP_LOGPROBS * case.score_centering,)
        command = [sys.executable, "-m", "benchmarks.instant_server", *map(str, arguments)]
        supervisor.start(Service("server", command))
        async with connect(redis.url, config.run.name) as store, admin_session() as http:
            await _enqueue(config, store, chat, case, steps)
            packer = Packer(config, store, f"http://127.0.0.1:{port}")
            return await race(_timed(packer, http, case, steps, redis.pid), supervisor.wait())


async def _enqueue(config: Config, store: Store, chat: Chat, case: Case, steps: int) -> None:
    source = chat.tokenizer.vocab_size, case.uniform, random.Random(0)
    prompts = [chat.decode(draw(WORKLOADS["1.5b"].prompt_tokens, *source)) for _ in range(1000)]
    rows = max(case.queued, (case.warm_up + steps) * GROUPS)
    with intake.spooled(map(Row, islice(cycle(prompts), rows))) as spool:
        await intake.add(config, store, spool, epochs=1)


async def _timed(
    packer: Packer, http: aiohttp.ClientSession, case: Case, steps: int, redis: int
) -> dict[str, Any]:
    registry, server = Registry(packer.queue.store), ServerAdmin(http, packer.url)
    await packer.queue.begin("overhead", "")
    while len(started := await registry.processes()) <= case.workers or not (
        await server.is_healthy(1)
    ):
        await asyncio.sleep(0.1)
    pids = {role: [p.pid for p in started if p.role == role] for role in ("rollout", "scorer")}

    def clocks() -> dict[str, float]:
        others = {name: cpu_seconds(each) for name, each in (pids | {"redis": [redis]}).items()}
        packing = packer.packing_seconds
        return others | {"reading": time.process_time() - packing, "packing": packing}

    await packer.pack(case.warm_up)
    before = clocks()
    tokens = await packer.pack(steps)
    spent = {name: seconds - before[name] for name, seconds in clocks().items()}
    async with http.get(packer.url + "/health") as response:
        held = (await response.json())["held"]
    total = sum(spent.values())
    return {
        "tokens": tokens,
        "tokens_per_cpu_second": round(tokens / (total - spent["scorer"])),
        "log_bytes_per_token": round(packer.bytes_per_token, 1),
        "with_scorer": round(tokens / total),
        "ns_per_token": {name: round(seconds / tokens * 1e9) for name, seconds in spent.items()},
    } | ({"in_flight": held} if case.hold else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=40, help="batches of 32 groups to time")
    parser.add_argument("--tokenizer", default="", help="default: one token for each word")
    arguments = parser.parse_args()
    usual = None
    for name in sorted(set(arguments.only), key=list(CASES).index):
        with tempfile.TemporaryDirectory() as folder:
            run = measure(Path(folder), CASES[name], arguments.steps, arguments.tokenizer)
            result = uvloop.run(run)
        rate = result["tokens_per_cpu_second"]
        if name == "usual":
            usual = rate
            result |= {"target": TARGET, "met": rate >= TARGET}
        elif usual:
            if CASES[name].hold == 0:
                result["cost_ratio"] = round(usual / rate, 2)
            if name in TENFOLD:
                result["met"] = usual / rate <= MOST_COST_RATIO
        print(json.dumps({"case": name} | result), flush=True)


if __name__ == "__main__":
    main()
