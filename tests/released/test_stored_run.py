"""A run as the first release left it must open in every later one. Never regenerate the archive.

It was killed at step 5 of 40 prompts, with a checkpoint at step 3, one failed task, groups in the
log and tasks still queued. It holds the model, the config and the run folder with Redis's files.
"""

import json
import shutil
from pathlib import Path

import pytest


def test_a_run_of_format_1_resumes_replays_and_finishes(run_of, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.gz"), tmp_path)
    run = run_of(tmp_path / "stored.toml")
    (tmp_path / "run").rename(run.folder)
    before = run.metrics()
    audit = run.audit()
    assert (len(before), audit["enqueued"], audit["trained"], audit["failed"]) == (5, 41, 20, 1)

    assert "1 tasks failed and were not trained" in run.call("train").stderr
    metrics = run.metrics()
    assert len(metrics) == 10 and metrics[:3] == before[:3]
    for stored, replayed in zip(before[3:], metrics[3:5], strict=True):
        assert replayed["reward_mean"] == stored["reward_mean"]
        assert replayed["grad_norm"] == pytest.approx(stored["grad_norm"], rel=1e-3)
    audit = run.audit()
    assert (audit["trained"], audit["failed"], audit["pending"]) == (40, 1, 0)

    too_old = run.history()[-1] | {"staleness": 9, "max_staleness": 8}
    lines = map(json.dumps, [*run.history()[:-1], too_old])
    (run.folder / "history.jsonl").write_text("\n".join(lines) + "\n")
    assert f"1 too stale {too_old['task_id']}" in run.call("audit", code=1).stdout
