"""The split that `status` names, from steps whose best split is known."""

import json

import pytest

from rollstream.monitor.split import called_for
from rollstream.schemas.config import Config, with_settings
from rollstream.schemas.messages import Process


def steps(waiting, training):
    times = {"wait_seconds": waiting, "train_seconds": training, "step_seconds": waiting + training}
    return [{"step": 1} | times | {"wait_seconds": 1e6}, {"step": 2} | times]


def ranks(gpus, host="a"):
    return [Process("learner", pid, host, gpus=list(gpus)) for pid in gpus]


def servers(*sets, host="a"):
    return [Process("server", 0, host, "http://server", gpus=list(gpus)) for gpus in sets]


HALVES = ranks(range(4, 8)) + servers([0], [0], [1], [2], [3])


@pytest.mark.parametrize(
    ("waiting", "training", "in_flight", "settings", "learner"),
    [
        (20, 10, 150, {}, 2),
        (0, 30, 128, {}, 4),
        (2, 28, 150, {}, 4),
        # The servers have finished nearly all that they may start.
        (0, 30, 16, {}, 6),
        (20, 10, 150, {"learner.context_parallel": 4}, 4),
        (90, 10, 32, {"learner.run_ahead": 0}, 2),
    ],
)
def test_gpus_go_to_the_side_that_holds_the_run_back(
    waiting, training, in_flight, settings, learner
):
    split = called_for(
        steps(waiting, training), HALVES, in_flight, with_settings(Config(), settings)
    )
    assert (split.unit, split.learner, split.servers) == ("GPUs", learner, 8 - learner)
    assert (split.learner_now, split.servers_now) == (4, 4)
    assert f"{learner} GPUs for the learner and {8 - learner} for the servers" in split.advice


def test_gpus_move_by_whole_servers_and_whole_machines():
    pairs = ranks(range(4, 8)) + servers([0, 1], [2, 3])
    assert called_for(steps(99, 1), pairs, 150, Config()).learner == 2
    machines = [each for host in "ab" for each in ranks(range(8), host)]
    machines += [each for host in "cd" for each in servers(*([n] for n in range(8)), host=host)]
    assert called_for(steps(99, 1), machines, 150, Config()).learner == 8


def test_on_a_shared_card_the_number_of_servers_is_the_split():
    four, one = (ranks([0]) + servers(*[[0]] * count) for count in (4, 1))
    assert "inference.replicas = 2" in called_for(steps(0, 30), four, 40, Config()).advice
    assert "inference.replicas = 2" in called_for(steps(20, 10), one, 150, Config()).advice


def test_nothing_is_named_without_a_measured_step_or_servers_of_the_runs_own():
    assert called_for(steps(20, 10)[:1], HALVES, 150, Config()) is None
    assert called_for(steps(20, 10), ranks(range(4)), 150, Config()) is None


def test_status_names_the_split_of_a_live_run(tiny_run):
    run = tiny_run(run={"steps": 100_000}, data={"epochs": 100}, learner={"lr": 0.0})
    run.start()
    run.wait(lambda: run.status()["split"])
    # At a moment when the groups wait for their rewards, there is no split to name.
    split = run.wait(lambda: json.loads(run.call("status", "--json").stdout)["split"])
    assert (split["unit"], split["learner_now"], split["servers_now"]) == ("processes", 1, 1)
    assert 0 < split["learner_share"] < 1
    run.wait(lambda: "call for a split of 1 learner rank and" in run.call("status").stdout)


def test_episodes_in_tools_call_for_no_more_servers():
    def split(history, tool_share):
        worker = Process("rollout", 1, "", tool_share=tool_share)
        return called_for(history, [*HALVES, worker], 40, Config())

    assert split(steps(20, 10), 0.1).servers > 4
    assert split(steps(20, 10), 0.9) is None
    assert split(steps(0, 30), 0.9).learner > 4
