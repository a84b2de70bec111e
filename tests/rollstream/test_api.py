"""`import rollstream`, its examples, and the commands that are built on the controllers."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from array import array
from pathlib import Path
from statistics import fmean

import datasets
import openai
import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import rollstream
from tests.support.runs import read_jsonl, tiny_config
from tests.support.tiny import write_copy_task

EXAMPLES = Path(__file__).parents[2] / "examples" / "api"

NOTING = """
import rollstream

async def workflow(episode, row):
    with rollstream.stats.scope("flow"), rollstream.stats.timer("seconds"):
        await episode.chat(episode.prompt)

def reward(completion, answer):
    rollstream.stats.scalar("right", completion == answer)
    return float(completion == answer)

def loss(logp, advantage):
    rollstream.stats.scalar("in_loss", 3)
    return -advantage * logp
"""


def example(name, *args):
    assert len((EXAMPLES / name).read_text().splitlines()) < 60
    done = subprocess.run([sys.executable, EXAMPLES / name, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(number) for number in re.findall(r"(?:loss|reward) ([\d.]+)", done.stdout)]


@pytest.mark.long
def test_the_sft_example_teaches_a_model_that_the_evaluation_example_scores(tmp_path, tiny_model):
    losses = example(
        "sft.py",
        tiny_config(tmp_path, tiny_model, run={"steps": 80}, learner={"groups_per_step": 64}),
        tmp_path / "taught",
    )
    assert losses[0] > 2 and losses[-1] < 0.2
    held_out = str(write_copy_task(tmp_path / "eval.jsonl", 20, seed=1))
    [reward] = example(
        "evaluate.py", tiny_config(tmp_path, tmp_path / "taught", data={"eval": [held_out]})
    )
    assert reward > 0.8


def test_the_custom_loop_learns(tmp_path, tiny_model):
    rewards = example("custom_loop.py", tiny_config(tmp_path, tiny_model, run={"steps": 70}))
    assert fmean(rewards[:3]) < 0.25 and fmean(rewards[-5:]) > 0.7


@pytest.mark.long
def test_controllers_keep_finished_work_and_make_two_ranks_one_object(tmp_path, tiny_model):
    config = tiny_config(tmp_path, tiny_model, learner={"ranks": 2, "max_staleness": 0})
    rows = [{"prompt": "1 2 3", "answer": "1"}, {"prompt": "4 5", "answer": "4"}]
    before = set(psutil.Process().children(recursive=True))

    async def stuck(episode, row, reward):
        await episode.chat(episode.prompt)
        while not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)
        return reward

    with (
        rollstream.RolloutController(config) as rollouts,
        rollstream.TrainController(rollouts) as trainer,
    ):
        assert rollouts.get_world_size() == 1
        rollouts.submit(rows[:1], stuck, reward=7)
        rollouts.submit([*rows, {"prompt": "1 " * 70}])
        [failed] = rollouts.wait(1)
        assert "70 tokens" in failed.error and failed.rewards == []
        [first] = rollouts.wait(1)
        with pytest.raises(TimeoutError):
            rollouts.wait(2, timeout=0.5, raise_timeout=True)
        [second] = rollouts.wait(1)
        assert rollouts.wait(1, timeout=0.01) == []
        (tmp_path / "go").touch()
        assert [each.rewards for each in rollouts.wait(5)] == [[7] * 8]

        client = openai.OpenAI(base_url=rollouts.get_endpoint_url(), api_key="any")
        messages = [{"role": "user", "content": "1 2"}]
        reply = client.chat.completions.create(
            model=rollouts.model_name, messages=messages, max_tokens=2
        )
        assert reply.usage.prompt_tokens == len(rollouts.render_chat_completion(messages)) == 2

        assert trainer.forward_backward([first, second, failed])["logprob_gap"] < 1e-3
        trainer.optim_step(lr=0)
        trainer.save_state(tmp_path / "state")
        loss = trainer.forward_backward(rows)["loss"]
        trainer.optim_step()
        assert trainer.forward_backward(rows)["loss"] < loss
        trainer.optim_step()
        assert trainer.publish() == 1
        rollouts.submit(rows[:1])
        fresh = rollouts.wait(1)
        assert trainer.forward_backward(fresh)["logprob_gap"] < 1e-3
        mixed = trainer.forward_backward([first, *fresh])
        assert (mixed["staleness_max"], mixed["trained_tokens"], mixed["stale_tokens"]) == (0, 8, 8)
        with pytest.raises(rollstream.RollstreamError, match="max_staleness"):
            trainer.forward_backward([first])
        trainer.load_state(tmp_path / "state")
        assert trainer.forward_backward(rows)["loss"] == pytest.approx(loss)
        shutil.copytree(tmp_path / "state", tmp_path / "cut")
        os.truncate(max(tmp_path.glob("cut/*.distcp")), 100)
        with pytest.raises(rollstream.InputError, match="is damaged"):
            trainer.load_state(tmp_path / "cut")
        flipped = max(shutil.copytree(tmp_path / "state", tmp_path / "flip").glob("*.distcp"))
        data = bytearray(flipped.read_bytes())
        data[len(data) // 2] ^= 1
        flipped.write_bytes(data)
        with pytest.raises(rollstream.InputError, match="is not as it was written"):
            trainer.load_state(tmp_path / "flip")
        with pytest.raises(rollstream.InputError, match="lines of rollouts/"):
            trainer.forward_backward([rows[0] | {"task_id": "a.0", "completion": "2", "reward": 0}])
        assert trainer.forward_backward(rows)["loss"] == pytest.approx(loss)

        trainer.save(saved := tmp_path / "saved")
        ours = set(saved.iterdir())
        (saved / "model.safetensors").rename(saved / "model-00001-of-00001.safetensors")
        for name in ("notes.txt", "results.json"):
            (saved / name).write_text("mine")
        trainer.save(saved)
        assert set(saved.iterdir()) == ours | {saved / "notes.txt", saved / "results.json"}
        for precious in (tmp_path, tiny_model):
            with pytest.raises(rollstream.InputError, match="Name a new folder"):
                trainer.save(precious)
        with pytest.raises(rollstream.InputError, match="Row 1: it has nothing to learn"):
            trainer.forward_backward([{"prompt": "1"}])
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_script_starts_feeds_steers_and_stops_a_run(tmp_path, tiny_model):
    (tmp_path / "noting.py").write_text(NOTING)
    config = tiny_config(
        tmp_path,
        tiny_model,
        data={"train": [], "weights": {"b": 0}},
        reward={"fn": "noting.py:reward"},
        rollout={"workflow": "noting.py:workflow", "workers": 2},
        learner={"groups_per_step": 4, "run_ahead": 0, "loss": "noting.py:loss"},
    )
    rows = read_jsonl(tmp_path / "train.jsonl")
    with rollstream.start(config) as run:
        assert run.enqueue(datasets.Dataset.from_list(rows[:500]), source="a") == (500, 0)
        rollstream.enqueue(config, rows[500:1000], source="b")
        steps = rollstream.attach(config).steps()
        first = next(steps)
        assert (first["step"], set(first["sources"])) == (1, {"a"})
        assert first["stats"]["right"] == pytest.approx(first["reward_mean"])
        assert first["stats"]["in_loss"] == 3 and first["stats"]["flow/seconds"] > 0
        run.set_weights({"a": 0})
        assert any(set(each["sources"]) == {"b"} for each in steps)
        rollstream.attach(config).stop()
        assert run.wait() is False and run.status().state == "stopped"
    assert [each["step"] for each in run.steps()] == list(range(1, run.status().step + 1))
    with pytest.raises(rollstream.InputError, match=r"missing\.jsonl"):
        rollstream.start(rollstream.load_config(config, ['data.train=["missing.jsonl"]']))


def test_sft_resumes_and_its_output_starts_an_rl_run(tiny_run, run_of):
    sft = tiny_run(run={"steps": 40}, learner={"groups_per_step": 50})
    sft.call("sft")
    assert "belongs to `rollstream sft`" in sft.call("train", code=2).stderr
    assert "already finished" in sft.call("sft").stdout
    assert (
        "one machine"
        in sft.call("sft", set=["learner.nodes=2", "learner.rendezvous=a:1"], code=2).stderr
    )
    endless = sft.start("sft", set=["run.steps=800", "data.epochs=10", "learner.kl_coef=0.1"])
    attached = rollstream.attach(rollstream.load_config(sft.config, sft.overrides))
    sft.wait(lambda: "learner.kl_coef has no effect in `sft`" in endless.output())
    sft.wait(lambda: attached.status().state == "running")
    attached.stop()
    assert "Stopped" in sft.finish(endless, code=1)
    sft.call("sft", set=["run.steps=80"])
    metrics = sft.metrics()
    assert [each["step"] for each in metrics] == list(range(1, 81))
    assert {each["trained_tokens"] for each in metrics} == {50}, "the answers alone"
    assert metrics[40]["loss"] < metrics[0]["loss"] / 2

    rl = run_of(
        sft.config,
        f"model.path={sft.folder}/model",
        "run.steps=1",
        "learner.filter_zero_variance=false",
    )
    rl.call("train")
    assert rl.metrics()[0]["reward_mean"] > 0.8


def test_lora_learns_resumes_after_a_kill_and_exports_from_a_checkpoint(
    tiny_run, tiny_model, tmp_path
):
    held_out = str(write_copy_task(tmp_path / "eval.jsonl", 50, seed=1))
    run = tiny_run(
        run={"steps": 70},
        # The head is frozen and its logits are small, so only a low temperature can be decisive.
        rollout={"temperature": 0.2},
        learner={"lora_rank": 8, "lr": 2e-3, "checkpoint_every": 10},
    )
    train = run.start()
    run.wait_for_step(13)
    assert {path.name for path in run.folder.glob("weights/*/*.safetensors")} <= {
        "adapter_model.safetensors"
    }
    psutil.Process(run.pids("learner")[0]).kill()
    run.finish(train)
    rewards = [each["reward_mean"] for each in run.metrics()]
    assert len(rewards) == 70 and fmean(rewards[-5:]) > 0.5 > 2 * fmean(rewards[:3])

    run.call("export", tmp_path / "adapter", "--adapter")
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "adapter"
    )
    merged, ids = (
        AutoModelForCausalLM.from_pretrained(run.folder / "model"),
        torch.tensor([[3, 4, 5]]),
    )
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)

    result = json.loads(
        run.call("eval", "--checkpoint", 60, set=[f"data.eval=['{held_out}']"]).stdout
    )
    assert (result["step"], result["prompts"]) == (60, 50) and result["reward_mean"] > 0.5
    assert (
        "step-000060, step-000070"
        in run.call("export", tmp_path / "x", "--checkpoint", 5, code=2).stderr
    )


@pytest.mark.vllm
def test_real_vllm_samples_each_adapter_and_reloads_it_in_mid_reply(
    tmp_path, tiny_model, vllm_command
):
    config = tiny_config(
        tmp_path,
        tiny_model,
        rollout={"max_tokens": 60},
        learner={"lora_rank": 4, "lr": 3e-2},
        inference={"engine": "vllm", "command": vllm_command},
    )
    rows = read_jsonl(tmp_path / "train.jsonl")[:4]
    with (
        rollstream.RolloutController(config) as rollouts,
        rollstream.TrainController(rollouts) as trainer,
    ):
        earlier = rollouts.wait(rollouts.submit(rows))
        for _ in range(2):
            trainer.forward_backward(rows)
            trainer.optim_step()
            trainer.publish()
            latest = rollouts.wait(rollouts.submit(rows))
            assert trainer.forward_backward(earlier)["logprob_gap"] > 0.02, "the weights moved"
            assert trainer.forward_backward(latest)["logprob_gap"] < 1e-3
            earlier = latest

        def versions_in_each_reply():
            rollouts.submit(rows * 4)
            for _ in range(3):
                trainer.publish()
            replies = [each for rollout in rollouts.wait(16) for each in rollout.trajectories]
            assert len(replies) == 16 * 8
            return [set(array("i", each.segments[0].versions)) for each in replies]

        assert any(max(map(len, versions_in_each_reply())) > 1 for _ in range(5))
