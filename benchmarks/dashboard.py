"""Times the dashboard's routes on a generated run: python -m benchmarks.dashboard

It writes 100,000 steps and a million rollouts of English text, indexes them, and times requests
over loopback with the files in the page cache. The browser's drawing is left out.
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import aiohttp
import orjson
import psutil

from rollstream.dashboard import serving
from rollstream.dashboard.search import PAGE, Rollouts
from rollstream.schemas.config import Config, ModelConfig, RunConfig
from rollstream.schemas.run_folder import RunFolder

FIELDS = """reward_mean reply_tokens_mean truncated_share trained_groups filtered_groups
requeued_groups failed_groups trained_tokens stale_tokens stale_share staleness_mean staleness_max
processed_tokens loss grad_norm logprob_gap clipped_share entropy lr peak_memory_gib
tokens_per_second step_seconds wait_seconds train_seconds publish_seconds checkpoint_seconds
eval_seconds"""

# English that every machine has: the text behind Python's `help`.
TEXT = " ".join(" ".join(topics.values()).split())
COMMON = "of the"
SEARCHES: dict[str, dict[str, Any]] = {
    "A reward that 1 reply in 1,000 has, a page": {"min_reward": 0.999},
    "A common phrase, a page": {"text": COMMON},
    "The commonest letter, a page": {"text": "e"},
    "The commonest word, a page": {"text": " the "},
    "One task's id": {"text": "task-17-"},
    "No match: an outcome": {"outcome": "failed"},
    "No match: a word": {"text": "zebra"},
    "No match: one character": {"text": "ж"},
    "No match: two characters": {"text": "qj"},
    "No match: a phrase of common words": {"text": "the value of the object is the"},
    "No match: the commonest word, seven times": {"text": " ".join(["the"] * 7)},
    "No match: the commonest two words, twice": {"text": "of the of the"},
    "No match: a longer rule than any heading has": {"text": "=" * 150},
    "No match: a word of one source, in another": {"text": "homework", "source": "exams"},
    "No match: a common phrase and an outcome": {"text": COMMON, "outcome": "failed"},
    "No match: a word of the prompts, in replies": {"text": "homework", "within": "replies"},
}


def passage(length: int) -> str:
    start = random.randrange(len(TEXT) - length)
    return TEXT[start : start + length]


def write_step(folder: Path, step: int, replies: int) -> None:
    means = {name: random.random() for name in FIELDS.split()[:3]}
    line = {"step": step, "time": time.time(), **{name: random.random() for name in FIELDS.split()}}
    line |= {"rewards": {"math": 0.5}, "sources": {"train": means | {"replies": replies}}}
    with RunFolder(folder).metrics.open("ab") as file:
        file.write(orjson.dumps(line | {"staleness_counts": [10, 40, 30, 15, 5]}) + b"\n")
    group = {"task_id": f"task-{step}-0", "step": step, "outcome": "trained", "source": "train"}
    group |= {"prompt": f"homework {passage(170)}", "answer": "42"}
    if step % 2:
        group |= {"source": "exams", "prompt": f"question {passage(170)}"}
    lines = (
        group | {"completion": passage(650), "reward": random.random(), "tokens": 150}
        for _ in range(replies)
    )
    RunFolder(folder).rollouts_of(step).write_bytes(
        b"".join(orjson.dumps(x) + b"\n" for x in lines)
    )


@contextmanager
def timed(what: str) -> Iterator[None]:
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f"{what:<50} {cpu * 1000:7.0f} ms CPU {wall * 1000:7.0f} ms wall")


async def measure(folder: Path, steps: int, replies: int) -> None:
    config = Config(run=RunConfig(dir=str(folder)), model=ModelConfig("none"))
    before, indexed = psutil.Process().memory_info().rss, Rollouts(config.run_folder)
    with timed("Building the index"), closing(indexed):
        while indexed.extend_index():
            pass
    async with (
        serving([config]) as url,
        aiohttp.ClientSession(url, raise_for_status=True) as session,
    ):

        async def get(name: str, **query: Any) -> Any:
            return orjson.loads(await (await session.get(f"/api/{name}", params=query)).read())

        with timed("Curves, first request"):
            await get("series")
        write_step(folder, steps + 1, replies)
        with timed("Curves, after a new step"):
            await get("series")
        with timed("Curves, zoomed to 300 steps"):
            await get("series", first=steps // 2, last=steps // 2 + 299)
        with timed("Newest 30 groups"):
            await get("groups")
        with timed("Groups of one step in the middle"):
            (group,) = (await get("groups", first=steps // 2, last=steps // 2))["groups"]
        with timed("One group"):
            await get("group", step=group["step"], offset=0, task_id=group["task_id"])
        for what, search in SEARCHES.items():
            with timed(what):
                page: dict[str, Any] = {"groups": [], "next": {}}
                while page["next"] is not None and len(page["groups"]) < PAGE:
                    page = await get("groups", **search, **page["next"])
        print(f"Memory grew by {(psutil.Process().memory_info().rss - before) / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--replies", type=int, default=10, help="for each step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rollouts").mkdir()
        for step in range(1, options.steps + 1):
            write_step(folder, step, options.replies)
        asyncio.run(measure(folder, options.steps, options.replies))
        for pattern in ("metrics.jsonl", "rollouts/*", "search-index/*"):
            size = sum(file.stat().st_size for file in folder.glob(pattern))
            print(f"{pattern}: {size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
