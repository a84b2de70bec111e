"""Held-out evaluation, when its process or the user's code goes wrong."""

import asyncio
import json
import sys

import psutil
from msgspec.structs import replace

from rollstream.processes.children import free_port
from rollstream.processes.process import cancel
from rollstream.rollout.sampler import GroupSampler
from rollstream.schemas.config import Config, EvalConfig
from rollstream.schemas.config.rollout import DataConfig
from rollstream.state.evaluations import Journal, Result
from rollstream.workers.evaluator import Evaluation, figures, summarise
from tests.rollout.episodes import END, Script, scripted, turns
from tests.support.runs import read_jsonl
from tests.support.waiting import until

WORKFLOW = """
import asyncio, os, pathlib, time

HERE = pathlib.Path(__file__).parent

async def play(episode, row):
    kind = row.get("kind")
    if kind == "block" and (HERE / "block").exists():
        time.sleep(1e6)
    await episode.chat(episode.prompt)
    if kind == "crash" and (HERE / "crash").exists():
        os._exit(3)
    while kind == "wait" and (HERE / "wait").exists():
        await episode.chat(episode.prompt)
        (HERE / "waiting").touch()
        await asyncio.sleep(0.2)
"""


def troubled_run(tiny_run, folder, *troubles, **sections):
    (folder / "flow.py").write_text(WORKFLOW)
    rows = [
        {"prompt": f"{number} 1", "answer": str(number), "kind": kind}
        for number, kind in enumerate(("fine", "block", "crash", "wait"))
    ]
    (folder / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for each in troubles:
        (folder / each).touch()
    rollout = {"workflow": f"{folder}/flow.py:play", "episode_timeout": 600, "max_turns": 9999}
    rollout |= {"history": "template"} | sections.pop("rollout", {})
    return tiny_run(data={"eval": [str(folder / "held.jsonl")]}, rollout=rollout, **sections)


def test_only_the_evaluator_restarts_and_a_lost_evaluation_is_announced(tiny_run, tmp_path):
    run = troubled_run(
        tiny_run,
        tmp_path,
        "wait",
        run={"stall_timeout": 3},
        eval={"every": 2},
        learner={"groups_per_step": 2},
    )
    train = run.start()
    run.wait((tmp_path / "waiting").exists)
    (learner,), (first,) = run.pids("learner"), run.pids("evaluator")
    psutil.Process(first).kill()
    (second,) = run.wait(lambda: set(run.pids("evaluator")) - {first})
    psutil.Process(second).suspend()
    run.wait(lambda: run.status()["restarts"].get("evaluator") == 2)
    (tmp_path / "wait").unlink()
    (baseline,) = run.wait(run.evaluations)
    (tmp_path / "wait").touch()
    assert (baseline["versions"], baseline["prompts"], baseline["failed"]) == ([0, 0], 4, 0)
    assert run.pids("learner") == [learner]
    replies = read_jsonl(run.folder / "eval/step-000000.jsonl")
    assert [each["prompt"] for each in replies] == ["0 1", "1 1", "2 1", "3 1"]
    assert sum(each["reward"] for each in replies) / 4 == baseline["reward_mean"]
    assert baseline["rewards"] == {"exact": baseline["reward_mean"]}

    run.wait_for_step(3)
    train.terminate()
    run.finish(train, code=1)
    with open(run.folder / "eval.jsonl", "a") as file:
        file.write('{"step": 2, "ti')
    (tmp_path / "wait").unlink()
    last = run.step() + 1
    output = run.call("train", set=[f"run.steps={last}", "eval.every=1000"]).stderr
    assert "No evaluation at step 2: the learner ended" in output
    assert [each["step"] for each in run.evaluations()] == [0, last]
    saved = sorted(file.name for file in (run.folder / "eval").iterdir())
    assert saved == ["step-000000.jsonl", f"step-{last:06d}.jsonl"]


async def test_a_new_evaluator_gets_the_turns_back_and_a_hang_is_scored(tmp_path):
    (tmp_path / "held.jsonl").write_text('{"prompt": "Hi"}')
    script, hangs_after = Script(f"Fine{END}"), 2

    async def workflow(episode, row):
        await turns(hangs_after)(episode, row)
        await asyncio.Future()

    def evaluation(rig):
        config = replace(rig.config, data=DataConfig(eval=[str(tmp_path / "held.jsonl")]))
        sampler = GroupSampler(rig.gateway, rig._score, config)
        sampler.workflow = workflow
        config = config.with_run(save_rollouts="off")
        return Evaluation(config, sampler, Journal(tmp_path / "journal"), 0).run()

    async with scripted(script) as rig:
        first = asyncio.create_task(evaluation(rig))
        await until(lambda: len(Journal(tmp_path / "journal").records[0]) == 2)
        await cancel(first)
    hangs_after = 3
    async with scripted(script, episode_timeout=0.1) as rig:
        [result] = await evaluation(rig)
    assert (len(script.requests), result.rewards, result.reason) == (3, [0.25], "")


def test_a_row_that_blocks_or_crashes_fails_alone(tiny_run, tmp_path):
    run = troubled_run(
        tiny_run,
        tmp_path,
        "crash",
        run={"steps": 1},
        rollout={"episode_timeout": 2},
        learner={"groups_per_step": 1},
    )
    train = run.start()
    run.wait(run.evaluations)
    (tmp_path / "crash").rename(tmp_path / "block")
    assert run.finish(train).count("1 held-out prompts failed") == 2
    for step, kind, reason in (0, 2, "6 workers crashed"), (1, 1, "blocked the event loop"):
        replies = read_jsonl(run.folder / f"eval/step-{step:06d}.jsonl")
        (failed,) = [each for each in replies if each["outcome"] == "failed"]
        assert failed["task_id"] == f"eval-{kind}" and reason in failed["reason"]
    assert [(each["prompts"], each["failed"]) for each in run.evaluations()] == [(3, 1)] * 2

    greedy = json.loads(run.call("eval", set=["eval.temperature=0", "eval.samples=2"]).stdout)
    assert (greedy["prompts"], greedy["failed"]) == (3, 1)
    assert greedy["pass_at"]["1"] == greedy["pass_at"]["2"]
    url = f"http://127.0.0.1:{free_port()}"
    refused = run.call("eval", set=[f'inference.urls=["{url}"]'], code=2)
    assert "cannot use inference.urls" in refused.stderr


def test_a_prompt_that_failed_has_not_passed():
    results = [Result(0, "easy", [1.0], [{"math": 1.0}])]
    results += [
        Result(n, source, reason="timed out")
        for n, source in enumerate(["easy", "hard", "hard"], 1)
    ]
    line = figures(results, Config(eval=EvalConfig(samples=1)))
    assert (line["pass_at"], line["prompts"], line["failed"]) == ({"1": 0.25}, 1, 3)
    assert {name: own["pass_at"]["1"] for name, own in line["sources"].items()} == {
        "easy": 0.5,
        "hard": 0,
    }


def test_the_largest_rewards_do_not_overflow_the_figures():
    most = sys.float_info.max
    results = [Result(0, "", [each] * 2, [{"math": each}] * 2) for each in (most, -most, -most)]
    found = summarise(results, Config(eval=EvalConfig(samples=2)))
    assert found["reward_mean"] == -most / 3 and found["reward_stderr"] < most
