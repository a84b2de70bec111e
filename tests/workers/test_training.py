"""The tiny model through the real pipeline, as a user runs it."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.browser import compare_page_with_tokens, kill_the_server_under_an_open_page
from tests.support.runs import read_jsonl
from tests.support.servers import SPAWNING
from tests.support.tiny import write_copy_task

EXAMPLES = Path(__file__).parents[2] / "examples"

# Each part waits for what should happen beside it, so a run that did them in turn would never end.
WAITING_PARTS = """
import asyncio, itertools, re
from pathlib import Path

HERE, calls = Path(__file__).parent, itertools.count()

async def until(condition):
    while not condition():
        await asyncio.sleep(0.05)

async def parity(completion, answer, source):
    if source == "train" and not next(calls):
        await until((HERE / "in a step").exists)
        (HERE / "scored in a step").touch()
    return len(completion.split()) % 2

async def held_out(episode, row):
    def servers_with(versions):
        log = (HERE / "run0/logs/syncer.log").read_text()
        return len(set(re.findall(rf"(\\S+) has version 1\\.(?:{versions}) ", log)))

    is_first = not (HERE / "run0/eval.jsonl").exists()
    await until(lambda: servers_with("0" if is_first else "[3-9]|[12][0-9]") == 2)
    await episode.chat(episode.prompt)
"""

WAITING_LOSS = """
import functools, time
from pathlib import Path
from rollstream.learner.losses import dppo

@functools.wraps(dppo)
def loss(**inputs):
    Path(__file__).with_name("in a step").touch()
    while not Path(__file__).with_name("scored in a step").exists():
        time.sleep(0.05)
    return dppo(**inputs)
"""

# A server leaves its first long reply unfinished until it has other weights.
WAITING_REPLY = """
import sys, time

if sys.orig_argv[2:4] == ["-m", "rollstream.embedded"]:
    from rollstream.embedded.engine import Scheduler

    step, held = Scheduler.step, {}

    def step_without_held(self, version):
        waiting = [each for each in self.running if each is held.get(version)]
        self.running = [each for each in self.running if each not in waiting]
        step(self, version) if self.busy else time.sleep(0.02)
        self.running += waiting
        long = [each for each in self.running if each.params.max_tokens == 60]
        if long and not held:
            held[version] = long[0]

    Scheduler.step = step_without_held
"""


def assert_learned(metrics):
    rewards = [each["reward_mean"] for each in metrics]
    assert fmean(rewards[:3]) < 0.25 and fmean(rewards[-5:]) > 0.7


def test_synchronous_training_is_on_policy_learns_and_writes_its_outputs(tiny_run, tmp_path):
    held_out = write_copy_task(tmp_path / "held-out.jsonl", 100, seed=1)
    run = tiny_run(
        run={"steps": 45, "save_rollouts": "tokens"},
        data={"eval": [str(held_out)]},
        eval={"samples": 4, "every": 20, "exact": True},
        rollout={"temperature": 0.7},
        learner={"run_ahead": 0},
    )
    output = run.call("train").stdout
    metrics = run.metrics()
    assert [each["step"] for each in metrics] == list(range(1, 46))
    assert_learned(metrics)
    assert max(each["logprob_gap"] for each in metrics) < 1e-3
    assert {(each["staleness_max"], each["trained_tokens"]) for each in metrics} == {(0, 128)}

    rollouts = run.rollouts()
    for line in rollouts:
        assert (
            len({len(line[key]) for key in ("token_ids", "loss_mask", "logprobs", "versions")}) == 1
        )
        assert line["loss_mask"] == [0, 0, 0, 1]
        assert line["reward"] == (line["completion"] == line["answer"])
        assert line["outcome"] == "filtered" or line["versions"][-1] == line["step"] - 1
    first = [line for line in rollouts if line["step"] == 1]
    assert {line["outcome"] for line in first} == {"trained", "filtered"}
    assert metrics[0]["reward_mean"] == pytest.approx(fmean(line["reward"] for line in first))
    assert set(Counter(line["task_id"] for line in rollouts).values()) == {8}
    assert {line["source"] for line in rollouts} == {"train"}, "held-out prompts are never trained"

    evaluations = run.evaluations()
    assert [(each["step"], each["versions"]) for each in evaluations] == [
        (n, [n, n]) for n in (0, 20, 40, 45)
    ]
    before, after = evaluations[0], evaluations[-1]
    assert before["reward_mean"] < 0.25 and after["reward_mean"] > 0.7
    assert before["pass_at"]["1"] == pytest.approx(before["reward_mean"])
    assert before["pass_at"]["4"] > before["pass_at"]["1"]
    assert f"step 45: {after['reward_mean']:.3f}" in output

    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    rows = read_jsonl(held_out)
    with torch.no_grad():
        chosen = (
            model(**tokenizer([row["prompt"] for row in rows], return_tensors="pt"))
            .logits[:, -1]
            .argmax(-1)
        )
    assert (
        fmean(tokenizer.decode(id) == row["answer"] for id, row in zip(chosen, rows, strict=True))
        > 0.7
    )
    assert run.status()["state"] == "finished"
    assert run.processes() == []


def test_asynchronous_training_learns_on_two_ranks_and_replays_bit_for_bit(tiny_run, tmp_path):
    learner = {"ranks": 2, "run_ahead": 2, "checkpoint_every": 10, "filter_zero_variance": False}
    run = tiny_run(data={"train": []}, learner=learner)

    def enqueue(steps):
        run.call("enqueue", write_copy_task(tmp_path / "rows.jsonl", 16 * steps))

    def published(label):
        folder = run.folder / "weights" / label
        run.wait(lambda: folder.exists() and run.step() >= int(label.split(".")[1]))
        first, second = sorted(folder.glob("*.safetensors"))
        return first.read_bytes() + second.read_bytes()

    train = run.start()
    enqueue(steps=14)
    lost_weights, lost_rollouts = published("1.14"), run.rollouts()
    if sys.platform == "linux":
        # A rollout worker does have torch, which transformers imports to load a tokenizer.
        for pid in run.pids("scorer"):
            assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
        sockets = [each for process in run.processes() for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    psutil.Process(max(run.pids("learner"))).kill()
    assert published("2.14") == lost_weights
    assert run.rollouts() == lost_rollouts, "nothing was generated again"

    enqueue(steps=53)
    published("2.53")
    train.kill()
    metrics = run.metrics()
    assert [each["step"] for each in metrics] == list(range(1, 54))
    assert_learned(metrics)
    assert 0 < fmean(each["staleness_mean"] for each in metrics) <= 2.5
    kept = sorted(path.name for path in run.folder.glob("checkpoints/*"))
    assert kept == [f"step-{step:06d}" for step in range(0, 51, 10)]

    refusal = run.call("train", set=["rollout.temperature=0.5"], code=2)
    assert "rollout.temperature cannot change" in refusal.stderr
    enqueue(steps=60)
    run.call("train", set=["learner.ranks=1", "run.steps=58", "learner.lr=1e-4"])
    resumed = run.metrics()
    assert [each["lr"] for each in resumed] == [2e-3] * 53 + [1e-4] * 5
    for lost, replayed in zip(metrics[50:], resumed[50:53], strict=True):
        assert replayed["grad_norm"] == pytest.approx(lost["grad_norm"], rel=1e-3)
    assert resumed[53]["reward_mean"] > 0.6, "a new server never samples the initial weights"
    assert run.audit()["trained"] == 58 * 16
    assert run.processes() == []


@pytest.mark.quick
def test_generation_overlaps_training_and_replies_span_versions(tiny_run, tmp_path):
    (tmp_path / "pipeline.py").write_text(WAITING_PARTS)
    (tmp_path / "waiting.py").write_text(WAITING_LOSS)
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(WAITING_REPLY)
    path = os.pathsep.join(filter(None, [str(hooks), os.getenv("PYTHONPATH")]))
    held_out = {"workflow": f"{tmp_path}/pipeline.py:held_out"}
    run = tiny_run(
        run={"steps": 20, "save_rollouts": "tokens"},
        data={"eval": [str(write_copy_task(tmp_path / f"{name}.jsonl", 3)) for name in "ab"]},
        eval={"every": 1, "max_tokens": 1},
        reward={"fn": f"{tmp_path}/pipeline.py:parity", "timeout": 300},
        rollout={"max_tokens": 60, "workers": 2, "sources": dict.fromkeys("ab", held_out)},
        learner={"groups_per_step": 4, "lr": 1e-4, "loss": f"{tmp_path}/waiting.py:loss"},
        inference={"transport": "gloo", "replicas": 2, "env": {"PYTHONPATH": path}},
    )
    run.finish(run.start())
    assert (tmp_path / "scored in a step").exists()
    assert any(len(set(line["versions"]) - {-1}) > 1 for line in run.rollouts())
    assert run.log("syncer").count("has version 1.0 ") == 2
    first, second, *_, last = run.evaluations()
    assert (first["versions"], last["versions"]) == ([0, 0], [20, 20])
    assert second["step"] == 1 < second["versions"][1], "training went on meanwhile"
    assert "No evaluation at step 2" in run.log("learner")
    assert {name: each["prompts"] for name, each in last["sources"].items()} == {"a": 3, "b": 3}


def test_without_redis_server_a_run_waits_for_prompts_stops_on_ctrl_c_and_resumes(
    tiny_run, tmp_path
):
    run = tiny_run(
        env={"PATH": str(tmp_path)},
        data={"train": []},
        learner={"groups_per_step": 4, "filter_zero_variance": False},
    )
    assert (
        "Enqueued 10 tasks"
        in run.call("enqueue", write_copy_task(tmp_path / "ten.jsonl", 10)).stdout
    )
    train = run.start()
    run.wait_for_step(2)
    run.wait(lambda: "prompts" in run.status()["waiting_on"])
    status = json.loads(run.call("status", "--json").stdout)
    assert (status["step"], status["state"]) == (2, "waiting")
    roles = {each["role"] for each in status["processes"]}
    assert roles == {"redis", "server", "rollout", "scorer", "learner", "syncer"}
    assert "supervisor already" in run.call("train", code=2).stderr
    assert "supervisor already" in run.call("learner", code=2).stderr
    stranger = run.call("worker rollout", set=["rollout.temperature=0.5"], code=2)
    assert "rollout.temperature is 0.5 for this worker" in stranger.stderr
    train.send_signal(signal.SIGINT)
    output = run.finish(train, code=1)
    assert "checkpoint at step 2" in output and "Traceback" not in output
    assert run.processes() == []

    train = run.start()
    run.wait(lambda: "prompts" in run.status()["waiting_on"])
    run.call("enqueue", "--close")
    assert "closed" in run.call("enqueue", tmp_path / "ten.jsonl", code=2).stderr
    run.finish(train)
    assert [each["trained_groups"] for each in run.metrics()] == [4, 4, 2]
    assert len({each["task_id"] for each in run.history()}) == run.audit()["trained"] == 10


def test_without_redis_server_a_stopped_run_is_counted_and_its_failed_task_is_requeued(
    tiny_run, tmp_path
):
    reward = tmp_path / "reward.py"
    reward.write_text(
        "import os\n"
        "def f(completion, broken):\n"
        "    assert not (broken and os.environ.get('BUG')), 'a bug'\n"
        "    return 1\n"
    )
    data = tmp_path / "rows.jsonl"
    lines = (json.dumps({"prompt": f"{n} {n}", "broken": n < 2}) for n in range(10))
    data.write_text("\n".join(lines))
    run = tiny_run(
        env={"PATH": str(tmp_path), "BUG": "1"},
        data={"train": [str(data)]},
        reward={"fn": f"{reward}:f"},
        learner={"groups_per_step": 4, "filter_zero_variance": False},
    )

    def counts():
        audit = run.audit()
        return [audit[key] for key in ("enqueued", "trained", "failed", "pending")]

    assert "2 tasks failed" in run.call("train").stderr
    assert "10 enqueued, 0 waiting, 0 in flight, 2 failed" in run.call("status").stdout
    first, second = map(json.loads, run.call("requeue", "--dry-run").stdout.splitlines())
    assert "a bug" in first["reason"]
    assert "Requeued 1 tasks" in run.call("requeue", first["task_id"]).stdout
    assert counts() == [10, 8, 1, 1]

    # Without Redis, the first release kept no queue. The checkpoint knows what failed.
    shutil.rmtree(run.folder / "redis")
    assert "Requeued 1 tasks" in run.call("requeue", second["task_id"]).stdout
    assert counts() == [10, 8, 1, 1]
    run.env["BUG"] = ""
    run.call("train")
    assert counts() == [10, 9, 1, 0]


def test_the_example_script_enqueues_into_a_run_that_has_not_started(tiny_run):
    run = tiny_run(run={"dir": "run"})
    script = [sys.executable, EXAMPLES / "enqueue.py", run.config]
    outputs = [subprocess.check_output(script, text=True) for _ in range(2)]
    assert "Added 90 tasks" in outputs[0] and "Added 0 tasks" in outputs[1]


def test_sleeping_servers_wake_with_the_new_weights(tiny_run):
    run = tiny_run(run={"steps": 4}, inference={"sleep": True}, learner={"lr": 1e-2})
    train = run.start()
    run.finish(train)
    assert run.log("syncer").count("is asleep") == 4
    assert [each["staleness_max"] for each in run.metrics()] == [0] * 4
    assert max(each["logprob_gap"] for each in run.metrics()) < 1e-3


@pytest.mark.vllm
def test_real_vllm_trains_on_policy_and_is_replaced_when_it_dies(tiny_run, vllm_command):
    run = tiny_run(
        run={"steps": 10, "save_rollouts": "tokens"},
        rollout={"temperature": 0.7, "max_tokens": 2},
        reward={"fn": "length"},
        learner={"run_ahead": 0, "groups_per_step": 4},
        inference={"engine": "vllm", "command": vllm_command, "env": SPAWNING},
    )
    output = asyncio.run(kill_the_server_under_an_open_page(run, run.start(), step=2))
    assert "server-0 was killed" in output
    assert len(run.metrics()) == 10
    assert max(each["logprob_gap"] for each in run.metrics()) < 1e-3
    assert run.audit()["failed"] == 0
    assert run.processes() == []
    asyncio.run(compare_page_with_tokens(run))
