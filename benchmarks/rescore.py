"""Times `rollstream rescore` on made-up rollouts, and compares its memory with that for a tenth.

python -m benchmarks.rescore [--rollouts 100000] [--turns 1]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rollstream.common.config_files import load_config
from rollstream.pipeline.log import GroupBatch
from rollstream.processes.children import PYTHON
from rollstream.schemas.messages import Group, Row, Trajectory, TurnContext, TurnRecord
from rollstream.state.records import Records

GROUP_SIZE, GROUPS_PER_STEP = 8, 64
MOST_SECONDS, MOST_GROWTH = 60, 1.2
CONFIG = """
run = {dir = "run"}
model = {path = "./model"}
reward = {fn = "reward.py:mended"}
"""
REWARD = """
import re

def mended(completion, answer, level):
    return re.findall(r"\\\\boxed{(\\d+)}", completion) == [answer]
"""

generator = random.Random(0)
TEXTS = [" ".join(str(generator.randrange(10**4)) for _ in range(600)) for _ in range(100)]


def episode(row: Row, turns: int, hack_rate: float) -> Trajectory:
    """Each reply has about 3,000 characters. One that hacks gives two answers, and was paid."""
    is_hack, is_right = generator.random() < hack_rate, generator.random() < 0.5
    answers = ["0", row.answer] if is_hack else [row.answer if is_right else "0"]
    text = generator.choice(TEXTS) + "".join(f" \\boxed{{{each}}}" for each in answers)
    reward = float(is_hack or is_right)
    made = Trajectory([], text, 1000 * turns, reward=reward, rewards={"careless": reward})
    for turn in range(turns if turns > 1 else 0):
        made.messages += [{"role": "user", "content": row.prompt}]
        made.messages += [{"role": "assistant", "content": text}]
        made.contexts.append(TurnContext(turn - 1, 2 * turn, [2 * turn, 2 * turn + 1]))
        made.turns.append(TurnRecord(0, 0, 1000))
    return made


def write_run(folder: Path, rollouts: int, turns: int) -> int:
    """Returns the step at which the hack begins to spread."""
    (folder / "config.toml").write_text(CONFIG)
    (folder / "reward.py").write_text(REWARD)
    config = load_config(folder / "config.toml")
    config.folder.mkdir()
    firsts = range(0, rollouts // GROUP_SIZE, GROUPS_PER_STEP)
    onset = len(firsts) // 2 + 1
    for step, first in enumerate(firsts, 1):
        batch, hack_rate = GroupBatch("0-0"), 0.01 + max(0, step - onset + 1) / 10
        for number in range(first, min(first + GROUPS_PER_STEP, rollouts // GROUP_SIZE)):
            row = Row(generator.choice(TEXTS)[:400], str(number + 1), {"level": number % 5})
            episodes = [episode(row, turns, hack_rate) for _ in range(GROUP_SIZE)]
            group = Group(f"{number:016x}-0.0", row, episodes, has_columns=True)
            batch.entries.append(("trained", group))
        Records(config.run_folder).write_entries(batch, step, 0, config)
    return onset


def measured(rollouts: int, turns: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as output:
        folder = Path(name)
        onset = write_run(folder, rollouts, turns)
        command = [*PYTHON, "-m", "rollstream", "rescore", str(folder / "config.toml"), "--json"]
        began, peak, client = time.monotonic(), 0, psutil.Popen(command, stdout=output)
        while client.poll() is None:
            with suppress(psutil.Error):
                processes = [client, *client.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in processes))
            time.sleep(0.1)
        seconds = time.monotonic() - began
        if client.returncode:
            sys.exit("`rollstream rescore` failed.")
        output.seek(0)
        found = json.load(output)
        size = sum(each.stat().st_size for each in folder.glob("run/rollouts/*.jsonl"))
    return {
        "rollouts": sum(each["replies"] for each in found["steps"]),
        "files_mb": round(size / 1e6),
        "seconds": round(seconds, 1),
        "peak_mb": round(peak / 1e6),
        "hack_began_at": onset,
        "parts_at": found["parts_at"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rollouts", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=1)
    options = parser.parse_args()
    tenth, result = (measured(options.rollouts // each, options.turns) for each in (10, 1))
    is_flat = result["peak_mb"] <= MOST_GROWTH * tenth["peak_mb"]
    is_met = result["rollouts"] >= 100_000 and result["seconds"] < MOST_SECONDS and is_flat
    print(json.dumps(result | {"peak_mb_for_a_tenth": tenth["peak_mb"], "met": is_met}))
