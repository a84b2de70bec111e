"""What long episodes cost: turns thrown away when some raise, and CPU time and bytes for a turn.

    python -m benchmarks.episodes waste [--tasks 40]
    python -m benchmarks.episodes length [--turns 32 320] [--elide]

`waste`: the tiny model plays groups of episodes of 20 to 30 turns, and one try in ten raises at a
random turn.

`length`: a rollout worker with SmolLM2's tokenizer plays 5,120 turns against a server that answers
at once. Each has a reply of 32 tokens and a result of 32 words. The bytes are all that Redis is
sent: every turn, every finished episode and the log's entries.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from aiohttp import web

from benchmarks.instant_server import choice, draw
from rollstream.pipeline.journal import SAVE_INTERVAL
from rollstream.pipeline.store import connect
from rollstream.processes.children import free_port
from rollstream.rollout.sampler import open_sampler
from rollstream.schemas.config import Config
from rollstream.schemas.messages import Row, Score
from rollstream.workers.rollout import RolloutWorker
from tests.support.faults import ready
from tests.support.queues import SERVER, Queue
from tests.support.runs import RedisServer, Run, read_jsonl, tiny_config
from tests.support.tiny import write_tiny_model
from tests.support.waiting import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 32
FLAKY = """
import json, random

async def workflow(episode, row):
    messages, turns = episode.prompt, random.randint(20, 30)
    raises = random.random() < 0.1
    turns = random.randint(1, turns) if raises else turns
    for _ in range(turns):
        messages += [await episode.chat(messages), {"role": "user", "content": "1"}]
    with open("played.jsonl", "a") as file:
        print(json.dumps({"turns": turns, "raised": raises}), file=file)
    if raises:
        raise ConnectionError("The sandbox went away.")
    return random.random()
"""


def waste(folder: Path, tasks: int) -> dict[str, Any]:
    """Each reply is one token, so the learner's counts of tokens are counts of turns."""
    config = tiny_config(
        folder,
        write_tiny_model(folder / "model"),
        rows=tasks,
        model={"max_length": 128},
        rollout={"workflow": "flaky.py:workflow"},
        learner={"groups_per_step": 4},
    )
    (folder / "flaky.py").write_text(FLAKY)
    run = Run(config, folder / "run")
    try:
        run.finish(run.start())
    finally:
        run.close()
    played, metrics = read_jsonl(folder / "played.jsonl"), run.metrics()
    sampled = sum(each["turns"] for each in played)
    return {
        "sampled_turns": sampled,
        "thrown_away": sampled - sum(each["trained_tokens"] for each in metrics),
        "of_episodes_that_raised": sum(each["turns"] for each in played if each["raised"]),
        "wasted_tokens": sum(each["wasted_tokens"] for each in metrics),
        "failed_tasks": sum(each["failed_groups"] for each in metrics),
    }


def serve_at_once(port: int) -> None:
    generator = random.Random(0)
    texts = [draw(REPLY_TOKENS, 49_000, False, generator) for _ in range(99)]
    bodies = [msgspec.json.encode({"choices": [choice(0, ids, generator)]}) for ids in texts]

    async def generate(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=generator.choice(bodies), content_type="application/json")

    application = web.Application(client_max_size=2**26)
    application.router.add_post("/inference/v1/generate", generate)
    web.run_app(application, host="127.0.0.1", port=port, print=None, access_log=None)


async def cost_of_turns(
    redis_url: str, url: str, turns: int, total: int, elides: bool
) -> dict[str, float]:
    """Plays `total` turns in episodes of this length, two groups of eight at a time."""

    async def workflow(episode: Any, row: dict[str, Any]) -> None:
        messages = episode.prompt
        for turn in range(turns):
            result = " ".join(random.choices(["file", "line", "test", "error", "ok"], k=32))
            messages += [await episode.chat(messages), {"role": "user", "content": result}]
            if elides and turn >= 5:
                messages[2 * (turn - 4)]["content"] = "Left out."
            # A real tool takes long enough for every turn to be recorded.
            await asyncio.sleep(0.03)

    async def score(row: Row, replies: list[Any]) -> list[Score]:
        await asyncio.sleep(2 * SAVE_INTERVAL)  # And every finished episode.
        return [Score(number) for number in range(len(replies))]

    model = {"path": MODEL, "max_length": 2**16}
    tables = {"model": model, "rollout": {"max_turns": turns, "concurrency": 2}}
    config, tasks = msgspec.convert(tables, Config), max(1, total // (8 * turns))
    async with connect(redis_url, f"turns-{time.time_ns()}") as store:
        queue = Queue(store)
        await queue.open(tasks, window=tasks)
        await queue.registry.forget_server(SERVER)
        await queue.registry.set_server(ready(url))
        async with open_sampler(config, score) as sampler:
            sampler.workflow, stop = workflow, asyncio.Event()
            sent, began = (await store.redis.info())["total_net_input_bytes"], time.process_time()
            worker = asyncio.create_task(
                RolloutWorker(config, store, sampler).run(asyncio.Event(), stop)
            )
            while await store.redis.xlen(store.key("trajectories")) < tasks and not worker.done():
                await asyncio.sleep(0.2)
            seconds = time.process_time() - began
            sent = (await store.redis.info())["total_net_input_bytes"] - sent
            stop.set()
            await worker
        groups = (await until(lambda: queue.batch(tasks))).groups
    played = sum(len(each.turns) for group in groups for each in group.trajectories)
    assert played == 8 * tasks * turns
    return {
        "cpu_ms_per_turn": 1000 * seconds / played,
        "redis_bytes_per_token": sent / (played * REPLY_TOKENS),
    }


def length(folder: Path, lengths: list[int], elides: bool) -> dict[str, Any]:
    redis, port = RedisServer(folder).start(), free_port()
    server = multiprocessing.Process(target=serve_at_once, args=[port], daemon=True)
    server.start()

    def measure(turns: int, total: int) -> dict[str, float]:
        url = f"http://127.0.0.1:{port}"
        return uvloop.run(cost_of_turns(redis.url, url, turns, total, elides))

    try:
        measure(2, 16)
        costs = {str(turns): measure(turns, 16 * max(lengths)) for turns in lengths}
    finally:
        server.kill()
        redis.kill()
    short, long = costs[str(lengths[0])], costs[str(lengths[-1])]
    return costs | {"ratio": {name: long[name] / short[name] for name in long}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["waste", "length"])
    parser.add_argument("--tasks", type=int, default=40)
    parser.add_argument("--turns", type=int, nargs="+", default=[32, 320])
    parser.add_argument("--elide", action="store_true", help="results older than five turns")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "waste":
            result = waste(Path(scratch), args.tasks)
        else:
            result = length(Path(scratch), args.turns, args.elide)
    print(json.dumps(result, indent=2))
