"""Reward files in the ways that verl's and TRL's are written, run in a real pool."""

import os
from argparse import Namespace

import pytest

from rollstream.check import try_reward
from rollstream.commands import score
from rollstream.common.config_files import load_config
from rollstream.rollout.rewards.function import warning_of_zeros
from rollstream.schemas.messages import Reply, Row, Score
from rollstream.workers.evaluator import for_evaluation, with_samples_decided
from rollstream.workers.scorer.pool import RewardPool

# Named like a library that it imports, as one of verl's is.
POOLED = """\
import json, multiprocessing
from concurrent.futures import ProcessPoolExecutor
from .sibling import compute_score as same

def loaded(text):
    return json.loads(text)

def compute_score(solution_str, ground_truth):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        given = pool.submit(loaded, solution_str).result()
        return pool.submit(same, given, ground_truth).result()
"""
SIBLING = """\
def compute_score(solution_str, ground_truth):
    return 2.0 * (solution_str == ground_truth)

def boxed(completions, solution, completion_ids, **kwargs):
    return [f"boxed{{{gold}}}" in c[0]["content"] for c, gold in zip(completions, solution)]

def above_mean(completions, **kwargs):
    lengths = [len(c[0]["content"]) for c in completions]
    return [sum(lengths) / len(lengths) - length for length in lengths]

def never(completion):
    return 0
"""
ROW = Row([{"role": "user", "content": "q"}], "4")


@pytest.fixture
def configure(tmp_path):
    folder = tmp_path / "my rewards.v2"
    folder.mkdir()
    (folder / "json.py").write_text(POOLED)
    (folder / "sibling.py").write_text(SIBLING)
    (folder / "run.toml").write_text('[model]\npath = "m"\n[data]\neval = ["held.jsonl"]')
    return lambda fn, *more: load_config(folder / "run.toml", [f"reward.fn={fn}", *more])


async def test_listed_rewards_add_up_and_may_use_spawned_pools_and_relative_imports(configure):
    async with RewardPool(
        configure('["json.py:compute_score", "sibling.py:compute_score"]')
    ) as pool:
        scores = await pool.score(Row("q", 4), [Reply("4")])
    assert scores == [Score(2, {"compute_score": 2, "compute_score_2": 0})]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("boxed", [("ok", "the answer in a box scores 1")]),
        ("never", [("warning", "the answer itself scores 0")]),
        ("above_mean", [("ok", "the answer itself scores 3.5"), ("warning", "set eval.samples")]),
    ],
)
async def test_check_warns_only_of_a_reward_that_would_mislead(configure, name, expected):
    config = configure(f"sibling.py:{name}", "eval.samples=1")
    async with RewardPool(config) as pool:
        findings, _ = await try_reward(config, pool, ROW, str.encode)
    for (verdict, details), (wanted, phrase) in zip(findings, expected, strict=True):
        assert verdict == wanted and phrase in details


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [("above_mean", [], 6), ("above_mean", ["eval.samples=2"], 2), ("never", [], 1)],
)
async def test_a_reward_that_takes_groups_is_evaluated_on_groups(configure, name, given, expected):
    config = configure(f"sibling.py:{name}", "rollout.group_size=6", *given)
    async with RewardPool(config) as pool:
        decided = await with_samples_decided(config, pool.score)
    assert for_evaluation(decided).rollout.group_size == expected


async def test_zero_for_every_lone_reply_is_warned_of(configure, caplog):
    parts = '["sibling.py:above_mean", "sibling.py:boxed", "sibling.py:never"]'
    async with RewardPool(configure(parts)) as pool:
        with warning_of_zeros("Advice."):
            for text in (r"\boxed{4}", "5"):
                await pool.score(ROW, [Reply(text, token_ids=bytes(4))])
    [warning] = caplog.messages
    assert '"above_mean" takes a group, and gave 0 to all 2 replies' in warning


async def test_score_says_that_its_lines_are_groups_of_one(configure, tmp_path, caplog):
    line = '{"prompt": [{"role": "user", "content": "2+2"}], "completion": "4", "answer": "4"}'
    (file := tmp_path / "replies.jsonl").write_text(line)
    assert await score(configure("sibling.py:above_mean"), Namespace(file=str(file))) == 0
    assert "gave 0 to all 1 replies" in caplog.text and "each line alone" in caplog.text


async def test_trls_own_file_runs_by_its_path_with_its_imports_from_above(
    configure, trl_files, monkeypatch
):
    # It grades in a process of its own, which imports the installed package.
    monkeypatch.setenv("PYTHONPATH", str(trl_files.parent), prepend=os.pathsep)
    file = trl_files / "rewards/accuracy_rewards.py"
    async with RewardPool(configure(f"{file}:accuracy_reward")) as pool:
        row = Row(ROW.prompt, "$4$")
        scores = await pool.score(row, [Reply(r"\boxed{4}"), Reply(r"\boxed{5}")])
    assert [each.reward for each in scores] == [1, 0]


@pytest.mark.parametrize(
    ("fn", "answer", "reply", "expected"),
    [
        ("gsm8k.py:compute_score", "4", "#### N", [1, 0]),
        ("math_reward.py:compute_score", "4", r"\boxed{N}", [1, 0]),
        ("math_dapo.py:compute_score", "4", "Answer: N", [1, -1]),
        ("math_batch.py:compute_score_batched", "4", r"\boxed{N}", [1, 0]),
        ("math_verify.py:compute_score", r"\frac{8}{2}", r"\boxed{N}", [1, 0]),
        ("search_r1_like_qa_em.py:compute_score", {"target": ["4"]}, "<answer>N</answer>", [1, 0]),
    ],
)
async def test_verls_own_file_runs_by_its_path(configure, verl_files, fn, answer, reply, expected):
    replies = [Reply(reply.replace("N", number)) for number in "45"]
    async with RewardPool(configure(f"{verl_files}/utils/reward_score/{fn}")) as pool:
        scores = await pool.score(Row(ROW.prompt, answer), replies)
    assert [each.reward for each in scores] == expected
