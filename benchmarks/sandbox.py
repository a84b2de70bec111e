"""Programs that the `code` reward scores in a second, each in a sandbox of its own."""

import argparse
import asyncio
import math
import time

import msgspec

from rollstream.schemas.config import Config
from rollstream.schemas.messages import Reply, Row
from rollstream.workers.scorer.pool import RewardPool

PRINTS = Reply("```python\nprint(sum(map(int, input().split())))\n```")
RETURNS = Reply("```python\ndef add(a, b):\n    return a + b\n```")
TEST_FILE = "def test_add():\n    assert add(1, 2) == 3"
GROUP = 8
# Each kind of task: its right reply, its tests, and the share of --groups that it gets.
TASKS = {
    "1 input": (PRINTS, {"inputs": ["1 2"], "outputs": ["3"]}, 1),
    "10 inputs": (PRINTS, {"inputs": ["1 2"] * 10, "outputs": ["3"] * 10}, 0.25),
    "10 asserts": (RETURNS, ["assert add(1, 2) == 3"] * 10, 1),
    "plain test functions": (RETURNS, TEST_FILE, 1),
    "a file that needs pytest": (RETURNS, f"import pytest\n{TEST_FILE}", 0.5),
}


async def measure(groups: int, program: Reply, row: Row) -> float:
    async with RewardPool(msgspec.convert({"reward": {"fn": "code"}}, Config)) as pool:
        await asyncio.gather(*(pool.score(row, [program]) for _ in range(4)))
        start = time.perf_counter()
        scored = await asyncio.gather(*(pool.score(row, [program] * GROUP) for _ in range(groups)))
        seconds = time.perf_counter() - start
    if any(score.reward != 1 for scores in scored for score in scores):
        raise SystemExit("A right program scored 0.")
    return groups * GROUP / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=15, help=f"of {GROUP} programs")
    groups = parser.parse_args().groups
    for name, (program, tests, share) in TASKS.items():
        rate = asyncio.run(measure(math.ceil(groups * share), program, Row("Add.", tests)))
        print(f"{name}: {rate:.1f} programs a second")


if __name__ == "__main__":
    main()
