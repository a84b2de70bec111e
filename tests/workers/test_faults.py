"""Whole runs in which something goes wrong."""

import json
import shutil
import sys

import psutil
import pytest

from benchmarks import chaos
from tests.support.manual import ROOT, shell, shown
from tests.support.tiny import write_copy_task

TRICKY_WORKFLOW = """
import asyncio, os, pathlib

HERE = pathlib.Path(__file__).parent

async def tricky(episode, row):
    kind = None if (HERE / "mended").exists() else row.get("kind")
    if kind == "crash":
        os._exit(3)
    if kind == "slow":
        with open(HERE / "slow-starts", "a") as file:
            file.write("x")
        await asyncio.sleep(5)
    if kind == "hang":
        await asyncio.Future()
    await episode.chat(episode.prompt)
"""

BROKEN_LOSS = """
def not_finite(logp):
    return logp * float("nan")
"""


@pytest.mark.long
def test_one_run_survives_every_kind_of_fault():
    # The three that are left out kill the server, syncer and learner at no special moment.
    brief = f"--faults {len(chaos.FAULTS) - 3} --lr 1e-3 --steps 130"
    output = shell(f"{shown('python -m benchmarks.chaos')} {brief}", ROOT)
    result = json.loads(output[output.index("{") :])
    audit = result["audit"]
    assert (audit["lost"], audit["doubled"], audit["too_stale"], audit["failed"]) == ([], [], [], 0)
    assert audit["trained"] == 8 * result["steps"]
    assert result["steps_in_order"] and result["replies_per_trained_task"] == [8]
    assert result["reward_first"] < 0.25 and result["reward_last"] > 0.6
    assert (result["evaluations_missed"], result["evaluations_doubled"]) == ([], 0)
    assert result["processes_left_behind"] == 0


def test_a_task_that_crashes_workers_is_set_aside_alone_and_can_be_requeued(tiny_run, tmp_path):
    (tmp_path / "flow.py").write_text(TRICKY_WORKFLOW)
    run = tiny_run(
        run={"lease": 1},
        data={"train": []},
        rollout={"workflow": f"{tmp_path}/flow.py:tricky", "episode_timeout": 7, "workers": 2}
        | {"episode_retries": 0},
        learner={"groups_per_step": 4, "run_ahead": 0, "filter_zero_variance": False},
    )

    def enqueue(name, *kinds):
        rows = [f'{{"prompt": "1 2", "answer": "1", "kind": "{kind}"}}\n' for kind in kinds]
        (tmp_path / name).write_text("".join(rows))
        run.call("enqueue", tmp_path / name)

    train = run.start()
    enqueue("first.jsonl", "slow", "hang", "", "", "")
    run.wait_for_step(1)
    assert (tmp_path / "slow-starts").read_text() == "x" * 8, "a live worker keeps its lease"
    enqueue("second.jsonl", "crash", "", "", "", "")
    run.wait_for_step(2)
    run.wait(lambda: run.status()["queue"]["failed"] == 2)
    reasons = run.call("requeue", "--dry-run").stdout
    assert "episode_timeout" in reasons and "Set aside" in reasons

    (tmp_path / "mended").touch()
    assert "Requeued 2" in run.call("requeue").stdout
    run.call("enqueue", "--close")
    run.finish(train)
    audit = run.audit()
    assert (audit["enqueued"], audit["trained"], audit["failed"]) == (10, 10, 0)


def test_a_run_goes_on_after_redis_loses_everything_and_stops_clearly_when_it_is_full(
    tiny_run, redis_server, tmp_path
):
    rows = write_copy_task(tmp_path / "rows.jsonl", 40)
    run = tiny_run(
        redis={"url": redis_server.url},
        data={"train": []},
        learner={"groups_per_step": 4, "checkpoint_every": 3, "filter_zero_variance": False},
    )
    train = run.start()
    run.call("enqueue", write_copy_task(tmp_path / "rows.jsonl", 20))
    run.wait_for_step(5)
    redis_server.kill()
    shutil.rmtree(redis_server.folder / "appendonlydir")
    redis_server.start()
    run.wait(lambda: run.step() == 3 and "prompts" in run.status()["waiting_on"])
    assert "Enqueued 28 tasks" in run.call("enqueue", write_copy_task(rows, 40)).stdout
    run.wait_for_step(10)
    assert len({each["task_id"] for each in run.history()}) == len(run.history()) == 40

    redis_server.client.config_set("maxmemory", 1)
    output = run.finish(train, code=1)
    assert "Redis is at its memory limit" in output and "Traceback" not in output
    redis_server.client.config_set("maxmemory", 0)
    assert run.audit()["trained"] == 40
    assert run.processes() == []

    # The audit reads the real queue, so it also finds what has gone missing from it.
    run.call("enqueue", write_copy_task(rows, 42))
    [backlog] = redis_server.client.keys("*backlog:rows")
    redis_server.client.lset(backlog, 0, run.history()[0]["task_id"])
    report = run.call("audit", code=1).stdout
    assert "1 lost" in report and "1 doubled" in report


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_memory_levels_off_over_500_steps_and_a_full_disk_spares_the_checkpoint(
    tiny_run, tiny_model, redis_server
):
    run = tiny_run(
        redis={"url": redis_server.url},
        rollout={"group_size": 2},
        learner={
            "groups_per_step": 1,
            "filter_zero_variance": False,
            "checkpoint_every": 10_000,
            "keep_checkpoints": 2,
            "max_log_mib": 0.01,
        },
    )

    def footprint():
        client = redis_server.client
        processes = [psutil.Process(each["pid"]) for each in run.status()["processes"]]
        return {
            "resident": [each.memory_info().rss for each in processes],
            "descriptors": sum(each.num_fds() for each in processes),
            "redis": sum(client.memory_usage(key, samples=0) or 0 for key in client.scan_iter()),
        }

    train = run.start()
    run.wait_for_step(150)
    early = footprint()
    run.wait_for_step(500)
    late = footprint()
    assert late["redis"] < early["redis"] + 50_000
    assert late["descriptors"] < early["descriptors"] + 40
    for before, after in zip(early["resident"], late["resident"], strict=True):
        assert after < 1.1 * before

    # Room for its records, but not for the tensors of a checkpoint.
    room = 2 * (tiny_model / "model.safetensors").stat().st_size + 200_000
    psutil.Process(run.pids("learner")[0]).rlimit(psutil.RLIMIT_FSIZE, (room, room))
    output = run.finish(train, code=1)
    assert "The disk may be full" in output and "Traceback" not in output
    assert len(list(run.folder.glob("checkpoints/*/state.json"))) == 2
    assert "checkpoints/step-" in output and len(list(run.folder.glob("checkpoints/*"))) == 2
    assert run.audit()["trained"] >= 500


def test_bad_gradients_are_skipped_and_a_streak_of_failures_stops_the_run(tiny_run, tmp_path):
    (tmp_path / "loss.py").write_text(BROKEN_LOSS)
    run = tiny_run(
        data={"train": []},
        rollout={"max_failure_streak": 5},
        learner={
            "groups_per_step": 2,
            "loss": f"{tmp_path}/loss.py:not_finite",
            "checkpoint_every": 1,
        },
    )
    train = run.start()
    run.call("enqueue", write_copy_task(tmp_path / "rows.jsonl", 8))
    run.wait_for_step(2)
    assert run.metrics()[1]["skipped"] == "the gradient is not finite"
    assert run.metrics()[1]["grad_norm"] is run.metrics()[1]["loss"] is None
    assert run.metrics()[1]["logprob_gap"] < 1e-3, "the weights are as they were"

    # During a step, the terminal tells of filtered groups before the learner has read them.
    run.wait(lambda: run.status()["waiting_on"].startswith("prompts"))
    (tmp_path / "hopeless.jsonl").write_text('{"prompt": "1 2", "answer": "never"}\n' * 40)
    run.call("enqueue", tmp_path / "hopeless.jsonl")
    run.wait(lambda: any("all filtered" in each for each in run.status()["warnings"]))
    (tmp_path / "long.jsonl").write_text(f'{{"prompt": "{"1 " * 70}", "answer": "1"}}\n' * 5)
    run.call("enqueue", tmp_path / "long.jsonl")
    output = run.finish(train, code=1)
    assert "made no update: the gradient is not finite" in output
    assert output.count("groups were all filtered") == 1
    assert "5 tasks in a row failed" in output and "70 tokens" in output
    assert "ended with an error: 5 tasks in a row failed" in run.call("status").stdout


def test_a_reward_that_is_mended_before_the_first_step_gets_a_new_baseline(tiny_run, tmp_path):
    held_out = str(write_copy_task(tmp_path / "held-out.jsonl", 2))
    run = tiny_run(rows=2, data={"eval": [held_out]}, reward={"fn": f"{tmp_path}/mine.py:reward"})
    for value in (0, 0.5):
        (tmp_path / "mine.py").write_text(f"def reward(completion): return {value}")
        done = run.call("train")
        assert f"Held-out reward at step 0: {value:.3f}" in done.stdout
        assert "nothing was trained" in done.stderr and "--fresh" in done.stderr
    assert len(run.evaluations()) == 1


def test_a_run_whose_only_server_dies_for_good_ends_and_names_it(tiny_run, tmp_path):
    script = tmp_path / "vllm"
    script.write_text("#!/bin/sh\nkill -9 $$\n")
    script.chmod(0o755)
    run = tiny_run(run={"max_restarts": 1}, inference={"engine": "vllm", "command": str(script)})
    assert "Giving up on server-0 after 2 failures" in run.call("train", code=1).stderr
    assert run.processes() == []
