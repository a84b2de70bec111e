"""Whole runs in which a task does not end until the test lets it."""

import os
import signal

from rollstream.state.jsonl import append_lines

WORKFLOW = """
import asyncio, pathlib, random

async def play(episode, row, gates):
    messages = episode.prompt
    messages += [await episode.chat(messages), {"role": "user", "content": "0"}]
    while row["answer"] != "fast" and not pathlib.Path(gates, row["answer"]).exists():
        await asyncio.sleep(0.05)
    await episode.chat(messages)
    return random.random()
"""


def run_of_tasks(tiny_run, tmp_path, gates, **learner):
    """A task is "fast", or waits between its two turns for a file of the name that it has here."""
    (tmp_path / "flow.py").write_text(WORKFLOW)
    rows = [{"prompt": " ".join(f"{n:03}"), "answer": gate} for n, gate in enumerate(gates)]
    append_lines(tmp_path / "rows.jsonl", rows)
    workflow = {"workflow": f"{tmp_path}/flow.py:play", "workflow_kwargs": {"gates": str(tmp_path)}}
    return tiny_run(
        data={"train": [f"{tmp_path}/rows.jsonl"], "shuffle": False},
        rollout=workflow | {"group_size": 2},
        learner={"groups_per_step": 2} | learner,
    )


def test_by_default_every_turn_of_a_slow_group_is_trained(tiny_run, tmp_path):
    run = run_of_tasks(tiny_run, tmp_path, ["slow", *["fast"] * 27])
    train = run.start()
    run.wait_for_step(13)
    (tmp_path / "slow").touch()
    run.finish(train)
    metrics = run.metrics()
    assert [each["trained_tokens"] for each in metrics] == [2 * 2 * 2] * 14
    assert metrics[-1]["staleness_max"] == 13
    assert run.audit()["too_stale"] == []


def test_a_bound_is_kept_by_waiting_and_a_replay_trains_the_same(tiny_run, tmp_path):
    gates = ["slow", *["fast"] * 15, "last"]
    run = run_of_tasks(tiny_run, tmp_path, gates, max_staleness=2, run_ahead=4)
    train = run.start()
    run.wait_for_step(2)
    said = run.wait(lambda: "max_staleness = 2" in (on := run.status()["waiting_on"]) and on)
    run.wait(lambda: run.status()["queue"]["logged"] == 9)
    assert run.step() == 2
    (tmp_path / "slow").touch()
    run.wait_for_step(8)
    before = run.metrics()
    [slow] = {each["task_id"] for each in run.rollouts() if each["answer"] == "slow"}
    assert slow in said and before[2]["postponed_groups"] and before[2]["staleness_max"] == 2

    [learner] = run.pids("learner")
    os.kill(learner, signal.SIGKILL)
    run.wait(lambda: run.pids("learner") not in ([], [learner]))
    (tmp_path / "last").touch()
    run.finish(train)
    after = run.metrics()
    for name in ("loss", "grad_norm", "staleness_counts"):
        assert [each[name] for each in after[:8]] == [each[name] for each in before]
    assert [each["trained_tokens"] for each in after] == [8] * 8 + [4]
    assert max(each["staleness_max"] for each in after) == 2
