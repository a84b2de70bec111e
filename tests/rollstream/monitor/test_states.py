"""What `status` and the console say of a branch that starts, breaks, stops and resumes."""

import itertools
import signal
import time
from contextlib import suppress

import pytest
from redis.exceptions import RedisError

from rollstream.monitor.console import _unreported_trouble
from rollstream.monitor.status import live_status
from rollstream.pipeline.store import connect
from rollstream.processes.process import Heartbeat
from rollstream.schemas.config import Config, RunConfig
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.messages import Activity
from tests.support.tiny import write_copy_task

REWARD = """
import pathlib, time

def score(completion, answer):
    if pathlib.Path(__file__).with_name("broken").exists():
        time.sleep(0.1)
        raise KeyError("the grader is gone")
    return int(completion) % 2 if completion.isdigit() else 0
"""


def statuses(run, process, until):
    """Every status that quick polling sees."""
    seen = []
    while process.poll() is None and not (seen and until(seen[-1])):
        with suppress(RollstreamError, RedisError):  # Its Redis may be starting or ending.
            seen.append(run.status())
        time.sleep(0.02)
    return seen


def states(seen):
    return [state for state, _ in itertools.groupby(each["state"] for each in seen)]


def is_up(status):
    """A server may have the weights before the learner's next heartbeat says that it has loaded."""
    has_loaded = any(
        each["activity"] not in (None, Activity.LOADING) for each in status["processes"]
    )
    return has_loaded and any(each["state"] in ("ready", "updating") for each in status["servers"])


@pytest.mark.long
def test_a_branch_has_a_baseline_and_true_states_and_its_broken_reward_is_named(
    tiny_run, run_of, tmp_path
):
    (tmp_path / "mine.py").write_text(REWARD)
    first = tiny_run(
        run={"steps": 2},
        reward={"fn": f"{tmp_path}/mine.py:score"},
        rollout={"max_failure_streak": 4000},
        learner={"groups_per_step": 4},
    )
    first.call("train")
    held_out = f"data.eval=['{write_copy_task(tmp_path / 'held-out.jsonl', 8)}']"
    run = run_of(first.config, held_out)
    train = run.start("train", "--from", first.folder, set=["run.steps=5000"])
    seen = statuses(run, train, lambda status: status["step"] > 5)
    assert {each["step"] for each in seen if each["processes"]}.isdisjoint({0, 1})
    assert [(line["step"], line["versions"]) for line in run.evaluations()] == [(2, [2, 2])]

    (tmp_path / "broken").touch()
    *_, broken = statuses(run, train, lambda status: "that teach" in status["waiting_on"])
    assert "the grader is gone" in str(broken["warnings"]) and broken["state"] == "waiting"
    assert not (broken["bottleneck"] or broken["split"])
    run.wait(lambda: "none gave anything to train" in train.output())
    (tmp_path / "broken").unlink()

    train.send_signal(signal.SIGINT)
    assert "starting" not in states(statuses(run, train, lambda _: False))
    assert run.status()["state"] == "stopped"
    train = run.start(set=["run.steps=6000"])
    *before, serving = statuses(run, train, is_up)
    assert states(before) == ["stopped", "starting"] and serving["state"] != "starting"
    assert {each["step_limit"] for each in before if each["processes"]} == {6000}


async def test_a_worker_tells_of_a_broken_reward_during_a_long_step(tmp_path, redis_server):
    async with connect(redis_server.url, "demo") as store:
        learner, worker = Heartbeat(store, 60, "learner"), Heartbeat(store, 60, "rollout")
        learner.process.activity, worker.process.dry_spell = Activity.TRAINING, "All filtered."
        await learner.beat()
        await worker.beat()
        status = await live_status(Config(run=RunConfig(dir=str(tmp_path))), store)
    assert status.warnings == [_unreported_trouble(status)] == ["All filtered."]


async def test_a_dry_spell_is_not_told_again_when_the_learner_ends(tmp_path, redis_server):
    async with connect(redis_server.url, "demo") as store:
        worker = Heartbeat(store, 60, "rollout")
        worker.process.dry_spell = "All filtered."
        await worker.beat()
        status = await live_status(Config(run=RunConfig(dir=str(tmp_path))), store)
    assert status.warnings == ["All filtered."] and not _unreported_trouble(status)
