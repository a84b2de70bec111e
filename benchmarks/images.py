"""What images cost: the memory of `rollstream enqueue`, and the learner's passes through a tower.

    python -m benchmarks.images [--rows 10000]

It enqueues a Parquet file in verl's layout, whose rows each have a different JPEG of 100 kB. It
then counts the images that enter a tiny Qwen3-VL's tower in a step on one group, which should be 1.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from PIL import Image

from benchmarks.enqueue import MOST_MB
from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.trainer import Trainer
from tests.learner.reference import VERSION
from tests.learner.seeing import WIDE, logged, seeing_config
from tests.support.vision import write_vision_model

ROWS_AT_ONCE = 500


def photo(seed: int) -> bytes:
    """A JPEG of about 100 kB."""
    file, pixels = io.BytesIO(), random.Random(seed).randbytes(3 * 416 * 400)
    Image.frombytes("RGB", (416, 400), pixels).save(file, "JPEG")
    return file.getvalue()


def write_rows(path: Path, rows: int) -> None:
    """verl's layout, with a different image in each row."""

    def table(numbers: range) -> Any:
        asked = {"prompt": [{"role": "user", "content": "<image>What is this?"}], "answer": "noise"}
        return pyarrow.Table.from_pylist(
            [asked | {"images": [{"bytes": photo(n)}]} for n in numbers]
        )

    with pyarrow.parquet.ParquetWriter(path, table(range(1)).schema) as writer:
        for start in range(0, rows, ROWS_AT_ONCE):
            writer.write_table(table(range(start, min(start + ROWS_AT_ONCE, rows))))


def images_through_tower(path: Path) -> dict[str, int]:
    """In a step on one group of 8 replies, by whether the tower is trained."""
    counts = {}
    groups = logged(path, [[[("user {} colour", [WIDE], "red blue " * n)] for n in range(1, 9)]])
    for name in ("frozen", "trained"):
        config, seen = seeing_config(path, train_tower=name == "trained"), []
        trainer = Trainer(config)
        trainer.policy.model.model.visual.register_forward_pre_hook(
            lambda _, __, named, seen=seen: seen.extend(named["grid_thw"]), with_kwargs=True
        )
        trainer.step(
            pack_share(prepare(groups, VERSION, config.learner, 1, trainer.packs).plans[0])
        )
        counts[name] = len(seen)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "rows.parquet")
        model = write_vision_model("qwen3_vl", Path(scratch, "qwen3_vl"))
        write_rows(data, parser.parse_args().rows)
        # A child's peak memory starts from its parent's, and this process has loaded torch.
        command = [sys.executable, "-m", "benchmarks.enqueue", "--file", data, "--model", model]
        result = json.loads(subprocess.check_output(command).splitlines()[-1])
        result["images_through_tower"] = passes = images_through_tower(model)
    result["met"] = result["client_peak_mb"] < MOST_MB and set(passes.values()) == {1}
    print(json.dumps(result))
