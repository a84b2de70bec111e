"""What `train` and `status` say of episodes that fail, or that sit in their tools."""

import asyncio
import json

import pytest

from rollstream.monitor.console import show_progress
from rollstream.monitor.status import live_status
from rollstream.pipeline.store import connect
from rollstream.processes.process import Heartbeat, background
from rollstream.rollout.failures import ALARMING, Failures
from rollstream.rollout.sampler import GroupFailed, GroupSampler
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Activity, Row, Task
from rollstream.workers.rollout import beat
from tests.rollout.episodes import END, Script, scripted
from tests.rollstream.dashboard.dashboard_runs import Folder

WORKFLOW = """
import asyncio, itertools
from pathlib import Path

tries = itertools.count()

async def play(episode, row):
    number = next(tries)
    await episode.chat(episode.prompt)
    if number < 2:
        raise ConnectionError("sandbox went away")
    while not Path(__file__).with_name("open").exists():
        await asyncio.sleep(0.05)
    await episode.chat([{"role": "user", "content": "7 7"}])
    return number % 2
"""


def test_failed_tries_and_slow_tools_are_told_at_once_and_recorded(tiny_run, tmp_path):
    (tmp_path / "flow.py").write_text(WORKFLOW)
    run = tiny_run(
        run={"steps": 1},
        rollout={"workflow": f"{tmp_path}/flow.py:play", "group_size": 2},
        learner={"groups_per_step": 1, "run_ahead": 0, "filter_zero_variance": False},
    )
    train = run.start()
    run.wait(lambda: "sandbox went away" in train.output())
    run.wait(lambda: "0 wait for the model and 2 are in tools" in run.status()["waiting_on"])
    run.wait(lambda: run.status()["waiting_on"].startswith("tools"))
    [warning] = run.status()["warnings"]
    assert "tries of episodes: 2" in warning and "ConnectionError: sandbox went away" in warning

    (tmp_path / "open").touch()
    output = run.finish(train)
    assert "33% of those of train (2 in tries that raised)" in output
    assert [line["wasted_tokens"] for line in run.metrics()] == [2]
    assert [(each["outcome"], each["tokens"]) for each in run.rollouts()] == [
        *[("trained", 2)] * 2,
        *[("failed", 1)] * 2,
    ]
    assert [each["outcome"] for each in run.history()] == ["trained"]
    status = json.loads(run.call("status", "--json").stdout)
    assert "in tries that raised" in status["waste"] and "Add servers" not in status["bottleneck"]


async def test_a_failed_task_is_told_while_the_learner_loads(tmp_path, redis_server, caplog):
    async def scoring(row, replies):
        raise TaskError("The reward raised KeyError")

    config = Folder(tmp_path).config
    async with scripted(Script(f"Ok{END}")) as rig, connect(redis_server.url, "demo") as store:
        sampler, learner = (
            GroupSampler(rig.gateway, scoring, rig.config),
            Heartbeat(store, 9, "learner"),
        )
        learner.process.activity = Activity.LOADING
        with pytest.raises(GroupFailed):
            await sampler.roll_out(Task("task", Row("Hi")))
        loops = learner.run(), beat(store, config, sampler), show_progress(config, store)
        async with background(*loops), asyncio.timeout(60):
            while "KeyError" not in caplog.text:
                await asyncio.sleep(0.05)
            [warning] = (await live_status(config, store)).warnings
    assert "tasks: 1" in warning and "KeyError" in warning


def test_a_few_failures_among_successes_are_no_warning():
    failures = Failures()
    failures.add_try("Early")
    failures.add_task("")
    for _ in range(ALARMING):
        assert not failures.warning
        failures.add_try("Late")
    assert failures.warning.endswith("Late")
