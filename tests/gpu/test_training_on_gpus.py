"""The tiny model through real vLLM on one GPU or several: `pytest -m gpu`.

vLLM is the executable that ROLLSTREAM_TEST_VLLM names, or else the installed one. It takes minutes
to start, so the selected cases start together and share the GPUs.
"""

import os
from statistics import fmean

import pytest

from schemas.loading import load_config
from tests.support.runs import Run, tiny_config
from workers.supervision.launch import plan
from workers.supervision.placement import find_vllm, visible_gpus

GPUS = len(visible_gpus())
LAST = max(GPUS - 1, 0)
STEPS = 60
DEADLINE = 540

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU"),
    pytest.mark.timeout(DEADLINE + 30),
]

# A server with a GPU to itself would take nearly all of it from the other cases.
SMALL = [
    *("--enforce-eager", "--max-num-seqs", "256"),
    *("--kv-cache-memory-bytes", str(2**28), "--gpu-memory-utilization", "0.05"),
]

# Each has the learner's settings, the servers', and the transport that they must lead to.
CASES = {
    "nccl": ({"gpus": [LAST]}, {"transport": "nccl", "replicas": 2}, "nccl"),
    "ipc": ({"gpus": [0], "compile": True}, {"replicas": 2}, "ipc"),
    "two_ranks": ({"gpus": sorted({0, LAST}), "ranks": 2}, {"transport": "nccl"}, "nccl"),
    "sleep": ({"gpus": [0]}, {"sleep": True}, "ipc"),
}


def sections(case, command):
    learner, inference, _ = CASES[case]
    servers = {"engine": "vllm", "command": command, "gpus": [0], "replicas": 1, "args": SMALL}
    return {
        "run": {"steps": STEPS, "max_restarts": 0},
        "rollout": {"temperature": 0.7},
        "learner": {"run_ahead": 0, "compile": False} | learner,
        "inference": servers | inference,
    }


@pytest.fixture(scope="module")
def start(request, tmp_path_factory, tiny_model):
    command = find_vllm(os.environ.get("ROLLSTREAM_TEST_VLLM", "vllm"))
    assert command, "There is a GPU but no vLLM. Install it, or set ROLLSTREAM_TEST_VLLM."
    runs = {}

    def start(case):
        if case not in runs:
            folder = tmp_path_factory.mktemp(case)
            config = tiny_config(folder, tiny_model, rows=20_000, **sections(case, command))
            runs[case] = Run(config, folder / "run")
            runs[case].start()
        return runs[case]

    # vLLM checks that the whole GPU's free memory grew as it fell asleep, so that case goes last.
    for item in request.session.items:
        if item.module is request.module and item.callspec.params["case"] != "sleep":
            start(item.callspec.params["case"])
    yield start
    for run in runs.values():
        run.close()


@pytest.mark.parametrize("case", CASES)
def test_the_sampler_follows_the_learner_while_it_learns(start, case):
    run = start(case)
    placement = plan(load_config(run.config, run.overrides))
    assert placement.config.inference.transport == CASES[case][2]
    run.finish(run.started[0], timeout=DEADLINE)

    metrics = run.metrics()
    assert [each["step"] for each in metrics] == list(range(1, STEPS + 1))
    assert {each["staleness_max"] for each in metrics} == {0}
    assert max(each["logprob_gap"] for each in metrics) < 0.05
    # Weights that never changed would agree too.
    rewards = [each["reward_mean"] for each in metrics]
    assert fmean(rewards[:3]) < 0.25 and fmean(rewards[-5:]) > 0.7
    syncer = run.log("syncer")
    assert "out of use" not in syncer
    assert ("is asleep" in syncer) == (case == "sleep")
    audit = run.audit()
    assert (audit["failed"], audit["lost"], audit["doubled"]) == (0, [], [])
    assert not run.processes()
