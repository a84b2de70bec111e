"""Prompt tokens that vLLM computes again, when its cache holds a quarter of the episodes in flight.

    python -m benchmarks.caches --vllm EXECUTABLE [--steps 10] [--tool-seconds 0.2]

A whole run trains an agent on real vLLM: once as it ships, and once with every episode admitted.

Episodes have 7 to 13 turns, each with 8 tokens of reply and 88 of result. The counts are vLLM's
own, and include what new weights cost.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import tomli_w
import uvloop

from benchmarks.cpu_vllm import VLLM_OPTIONS, on_vllm
from benchmarks.workload import TINY, Workload, write_workload
from rollstream import supervising
from rollstream.common.config_files import load_config
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import connect
from rollstream.rollout.admin import ServerAdmin, admin_session
from rollstream.state.jsonl import append_lines
from tests.support.runs import Run

GROUPS, GROUP_SIZE, RUN_AHEAD = 4, 4, 3
PROMPT, REPLY, RESULT, TURNS = 128, 8, 88, range(7, 14)
MEAN_CONTEXT = PROMPT + REPLY + (REPLY + RESULT) * (sum(TURNS) // len(TURNS) - 1) // 2
CACHE_TOKENS = GROUPS * GROUP_SIZE * (RUN_AHEAD + 1) * MEAN_CONTEXT // 4
# A key and a value for each layer and head, in float32.
HEAD_SIZE = TINY.hidden_size // TINY.num_attention_heads
TOKEN_BYTES = 2 * TINY.num_hidden_layers * TINY.num_key_value_heads * HEAD_SIZE * 4

AGENT = f"""
import asyncio, math, random

from rollstream.rollout import caches

async def agent(episode, row, tool_seconds, admits_all):
    if admits_all:
        caches.ADMIT_SHARE = caches.EVICT_SHARE = math.inf
    context = episode.render(episode.prompt)
    for turn in range(row["turns"]):
        if turn:
            await asyncio.sleep(random.uniform(0, 2 * tool_seconds))
            context += random.choices(range(2, {TINY.vocab_size}), k={RESULT})
        context += (await episode.generate(context)).token_ids
    return random.random()
"""


async def server_counters(run: Run) -> Counter[str]:
    config = supervising.attached(load_config(run.config, run.overrides))
    async with connect(config.redis.url, config.run.name) as store, admin_session() as http:
        [server] = await Registry(store).servers()
        samples = await ServerAdmin(http, server.url, server.secret).metrics()
    return Counter({each.name: each.value for each in samples} | {"cache": server.cache_tokens})


def measure(folder: Path, args: argparse.Namespace, admits_all: bool) -> dict[str, Any]:
    name, dice = "all admitted" if admits_all else "by room", random.Random(0)
    prompts = (folder / "prompts.jsonl").read_text().splitlines()[: args.steps * GROUPS]
    rows = [json.loads(line) | {"turns": dice.choice(TURNS)} for line in prompts]
    append_lines(folder / f"{name}.jsonl", rows)
    options = VLLM_OPTIONS | {"kv_cache_memory_bytes": CACHE_TOKENS * TOKEN_BYTES}
    tables = {
        "model": {"path": "./model", "max_length": PROMPT + max(TURNS) * (REPLY + RESULT)},
        "rollout": {
            "group_size": GROUP_SIZE,
            "max_tokens": REPLY,
            "workflow": "agent.py:agent",
            "workflow_kwargs": {"tool_seconds": args.tool_seconds, "admits_all": admits_all},
        },
        "learner": {"groups_per_step": GROUPS, "run_ahead": RUN_AHEAD},
        "inference": on_vllm(args.vllm, options),
    }
    (folder / "caches.toml").write_text(tomli_w.dumps(tables))
    with closing(Run(folder / "caches.toml", folder / name)) as run:
        # The run stays open for more rows, so the server is still there at the end.
        run.call("enqueue", folder / f"{name}.jsonl")
        run.start()
        run.wait(lambda: run.step() >= args.steps, timeout=1800)
        counters, metrics = uvloop.run(server_counters(run)), run.metrics()
    # Each later turn has a result, and the last reply's last token, which never ran.
    new = sum(PROMPT + GROUP_SIZE * (row["turns"] - 1) * (RESULT + 1) for row in rows)
    computed = counters["vllm:prompt_tokens_total"] - counters["vllm:prompt_tokens_cached_total"]
    return {
        "episodes": name,
        "cache_tokens": counters["cache"],
        "prompt_tokens": int(counters["vllm:prompt_tokens_total"]),
        "new": new,
        "computed_again": int(computed) - new,
        "preemptions": int(counters["vllm:num_preemptions_total"]),
        "seconds": round(sum(each["step_seconds"] for each in metrics), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vllm", type=Path, required=True, help="its CPU build's executable")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tool-seconds", type=float, default=0.2, help="on average")
    parser.add_argument("--only", choices=["room", "all"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_workload(Path(scratch), Workload(TINY, PROMPT, 10**6, REPLY, GROUPS))
        Path(scratch, "agent.py").write_text(AGENT)
        for part in [args.only] if args.only else ["room", "all"]:
            print(json.dumps(measure(Path(scratch), args, part == "all")), flush=True)


if __name__ == "__main__":
    main()
