"""How a run without GPUs shares the cores."""

import os
from pathlib import Path

import psutil
import pytest

from rollstream.launch import cores
from rollstream.planner import Placement, Replica
from rollstream.schemas.config import Config, ModelConfig, with_settings


@pytest.mark.parametrize(
    ("ranks", "servers", "threads"), [(1, 1, ("8", "8")), (2, 3, ("4", "2")), (16, 1, ("1", "8"))]
)
def test_each_side_divides_all_cores_among_its_processes(ranks, servers, threads):
    config = with_settings(Config(model=ModelConfig(path="a/model")), {"learner.ranks": ranks})
    placement = Placement(config, [], [Replica([], None)] * servers)
    sides = [cores.variables(placement, name, False, 8) for name in ("learner", "server-0")]
    assert tuple(side["OMP_NUM_THREADS"] for side in sides) == threads


@pytest.mark.parametrize(
    ("changes", "beside_learner", "threads"),
    [
        ({}, True, "4"),
        ({}, False, "8"),
        ({"learner.run_ahead": 0}, True, "8"),
        ({"inference.engine": "embedded"}, True, "8"),
    ],
)
def test_vllm_leaves_half_of_the_cores_to_a_learner_that_trains_meanwhile(
    changes, beside_learner, threads
):
    config = Config(model=ModelConfig(path="a/model"))
    config = with_settings(config, {"inference.engine": "vllm"} | changes)
    placement = Placement(config, [], [Replica([], None)])
    variables = cores.variables(placement, "server-0", False, 8, beside_learner)
    assert variables["OMP_NUM_THREADS"] == threads


def test_learner_gives_way_to_the_server_and_idle_threads_sleep(tiny_run):
    run = tiny_run()
    run.start()
    run.wait_for_step(1)
    server, learner = (psutil.Process(*run.pids(role)) for role in ("server", "learner"))
    assert {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in learner.threads()} == {10}
    assert server.nice() == psutil.Process().nice()
    if (group := Path(f"/proc/{learner.pid}/autogroup")).exists():
        assert group.read_text().endswith("nice 10\n")
    assert {each.environ()["OMP_WAIT_POLICY"] for each in (server, learner)} == {"PASSIVE"}
