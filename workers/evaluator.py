"""Scores `data.eval` on the run's servers. Its prompts never enter the queue."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

import orjson
from msgspec.structs import replace

from pipeline.registry import Registry
from pipeline.sources import read_rows
from pipeline.store import Store, connect
from rollout.groups import GroupSampler
from rollout.routing import Router
from schemas.config import Config
from schemas.errors import TaskError
from schemas.messages import Label, Row, Task
from workers.evaluations import EVAL_FILE
from workers.process import background
from workers.sampling import import_transformers_without_torch, open_sampler

log = logging.getLogger(__name__)


async def evaluate(config: Config, sampler: GroupSampler) -> dict[str, Any]:
    rewards: dict[str, list[float]] = defaultdict(list)
    failures = []

    async def work(rows: Iterator[tuple[int, Row]]) -> None:
        for index, row in rows:
            try:
                trajectories = await sampler.sample(Task(f"eval-{index}", row))
            except TaskError as error:
                failures.append(str(error))
            else:
                rewards[row.source].append(fmean(each.reward for each in trajectories))

    rows = enumerate(read_rows(config.data.eval, config.data))
    await asyncio.gather(*(work(rows) for _ in range(config.rollout.concurrency)))
    if failures:
        log.warning("%d held-out prompts failed. The first: %s", len(failures), failures[0])
    return {
        **_summary([reward for source in rewards.values() for reward in source]),
        "failed": len(failures),
        "sources": {name: _summary(each) for name, each in rewards.items()},
    }


def _summary(rewards: list[float]) -> dict[str, Any]:
    return {
        "reward_mean": fmean(rewards) if rewards else None,
        "reward_stderr": stdev(rewards) / math.sqrt(len(rewards)) if len(rewards) > 1 else None,
        "prompts": len(rewards),
    }


async def _follow_servers(store: Store, router: Router, label: Label) -> None:
    event = b"0"
    while True:
        router.update(
            server
            if server.weights and server.weights.label >= label
            else replace(server, state="updating" if server.state == "ready" else server.state)
            for server in await Registry(store).servers()
        )
        event = await store.next_event(event, 1)


async def main(config: Config, label_text: str) -> None:
    import_transformers_without_torch()
    label, temperature = Label.parse(label_text), config.eval.temperature
    rollout = replace(
        config.rollout,
        group_size=config.eval.samples,
        temperature=config.rollout.temperature if temperature is None else temperature,
    )
    async with (
        connect(config.redis.url, config.run.name, config.redis.timeout) as store,
        open_sampler(replace(config, rollout=rollout), store) as sampler,
        background(_follow_servers(store, sampler.client.router, label)),
    ):
        result = await evaluate(config, sampler)
    with (config.folder / EVAL_FILE).open("ab") as file:
        file.write(orjson.dumps({"step": label.version, "time": time.time(), **result}) + b"\n")
