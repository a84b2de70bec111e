"""Several environments in one run: `[rollout.sources.NAME]` and `[eval.sources.NAME]`."""

import json
import re

import pytest

from rollstream.common.config_files import load_config, load_record, to_toml
from rollstream.common.text import redacted_output
from rollstream.monitor.concerns import concerns
from rollstream.rollout.rewards.function import RewardFunction
from rollstream.rollout.sampler import GroupSampler, load_workflows_of_sources
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Reply, Row, Task
from rollstream.state.evaluations import Result, place_in_series
from rollstream.state.inputs import changed_keys, reward_digests
from rollstream.state.named_files import file_digests
from rollstream.workers.evaluator import figures, for_evaluation
from tests.rollout.episodes import DIGITS, Script, scripted, turns
from tests.support.runs import read_jsonl

TALK = """
async def talk(episode, row, reward=0.0, **options):
    messages = episode.prompt
    try:
        while True:
            messages += [await episode.chat(messages), {"role": "user", "content": "1"}]
    except episode.LimitReached:
        return reward
"""
DATA = '[data]\ntrain = ["a=a.jsonl", "b=b.jsonl"]\neval = ["a=c.jsonl"]\n'


@pytest.fixture
def configured(tmp_path):
    (tmp_path / "talk.py").write_text(TALK)

    def load(text, *overrides):
        (tmp_path / "run.toml").write_text(f'{text}\n[model]\npath = "org/model"\n')
        return load_config(tmp_path / "run.toml", overrides)

    return load


async def test_each_source_is_played_with_its_own_workflow_and_limits(tmp_path):
    (tmp_path / "talk.py").write_text(TALK)
    talk = {"workflow": f"{tmp_path}/talk.py:talk", "workflow_kwargs": {"reward": 3.0}}
    sources = {"talk": talk | {"max_turns": 3, "max_tokens": 2}, "short": {"max_tokens": 1}}
    async with scripted(Script("a b c d e f"), max_tokens=4, sources=sources) as rig:
        sampler = GroupSampler(rig.gateway, rig._score, rig.config)
        for source, expected in {"talk": (6, 3.0), "short": (1, 0.25), "x": (4, 0.25)}.items():
            (made,) = (await sampler.roll_out(Task("t", Row("Hi", source=source)))).trajectories
            assert (made.tokens, made.reward) == expected


async def test_another_sources_reward_does_not_score_an_episode_that_was_cut_off():
    async with scripted(Script("a"), reward={"exact": {"sources": ["a"]}}, max_turns=1) as rig:
        sampler = GroupSampler(rig.gateway, rig._score, rig.config)
        sampler.workflow, sampler.compares_episodes = turns(2), False
        groups = [await sampler.roll_out(Task("t", Row("Hi", source=name))) for name in "ab"]
    assert [each.trajectories[0].reward for each in groups] == [0.25, 0]


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("rollout.sources.a.temperature=0.5", "whole run: the learner"),
        ("rollout.sources.a.workers=2", "whole run: all sources share"),
        ("eval.sources.a.every=2", "whole run"),
        ("rollout.sources.a.max_token=2", "A source takes max_tokens"),
        ("rollout.sources.a.max_tokens=0", ">= 1"),
        ("rollout.sources.a.history=all", "Choose from append, template"),
        ('eval.sources."v1.2".top_p=2', "<= 1"),
        ("rollout.sources.max_tokens=2", "the table of a named source"),
    ],
)
def test_a_bad_key_is_refused_by_its_full_name(configured, override, error):
    key = re.escape(override.partition("=")[0].replace('"', ""))
    with pytest.raises(InputError, match=f"--set {key}.*{error}"):
        configured("", override)
    with pytest.raises(InputError, match=f"run.toml: {key}.*{error}"):
        configured(override.replace("=all", '="all"'))


def test_options_are_inherited_only_with_the_workflow_and_paths_by_their_file(configured, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/base.toml").write_text(
        '[rollout.sources.b]\nworkflow = "tools"\nworkflow_kwargs.tools = ["gone.py:f"]'
    )
    rollout = configured(
        'extends = "base/base.toml"\n'
        '[rollout]\nworkflow = "talk.py:talk"\nworkflow_kwargs = { x = 1, y = 2 }',
        "rollout.sources.a.workflow=talk.py:talk",
        "rollout.sources.a.workflow_kwargs.y=3",
    ).rollout
    assert rollout.of("a").workflow_kwargs == {"x": 1, "y": 3}
    assert rollout.of("b").workflow_kwargs == {"tools": [f"{tmp_path}/base/gone.py:f"]}
    with pytest.raises(InputError, match=r"rollout\.sources\.b\.workflow_kwargs\.tools"):
        load_workflows_of_sources(rollout)


def test_a_sources_options_are_neither_saved_nor_logged(configured, tmp_path):
    config = configured(
        '[rollout]\nworkflow = "tools"\n[rollout.sources.password]\nworkflow = "talk.py:talk"\n'
        'max_turns = 3\nworkflow_kwargs.sandbox = "opensesame77"'
    )
    assert "opensesame77" not in to_toml(config) + redacted_output("Refused opensesame77")
    (tmp_path / "saved.toml").write_text(to_toml(config))
    assert load_record(tmp_path / "saved.toml").rollout.of("password").max_turns == 3
    with pytest.raises(InputError, match=r"save rollout\.sources\.password\.workflow_kwargs"):
        load_config(tmp_path / "saved.toml")


def test_a_resume_sees_a_sources_code_options_and_files(configured, tmp_path):
    text = '[rollout.sources.a]\nworkflow = "talk.py:talk"\nworkflow_kwargs.map = "map.txt"'
    (tmp_path / "map.txt").write_text("one")
    before, files = reward_digests(configured(text)), file_digests(configured(text), {})
    assert not changed_keys(configured(text, "rollout.sources.b.max_tokens=3"), before)
    changed = configured(text, "rollout.sources.a.workflow_kwargs.reward=1.0")
    assert changed_keys(changed, before) == ["rollout.workflow"]
    (tmp_path / "talk.py").write_text(TALK.replace("0.0", "1.0"))
    assert changed_keys(configured(text), before) == ["rollout.workflow"]
    (tmp_path / "map.txt").write_text("two")
    assert file_digests(configured(text), {}) != files


def test_only_a_held_out_sources_settings_begin_a_new_series(configured):
    def digest(*overrides):
        return place_in_series(configured(DATA, *overrides), [Row("Hi")], 0)["digest"]

    assert digest() == digest("rollout.sources.b.max_tokens=3", "eval.sources.a.temperature=1")
    assert digest() != digest("rollout.sources.a.max_tokens=3")
    assert digest() != digest("eval.sources.a.samples=3")


def test_warnings_and_the_plan_go_by_every_source(configured):
    turns = "rollout.sources.b.workflow=talk.py:talk", "rollout.max_turns=3"
    config = configured(DATA, *turns, "rollout.sources.b.max_tokens=2000")
    assert not list(concerns(config))
    assert config.rollout.most_sampled(10**6) == 6000
    idle = "rollout.sources.a.max_turns=2", "eval.sources.b.samples=2", "eval.sources.c.samples=2"
    warnings = " ".join(concerns(configured(DATA, *turns, *idle)))
    assert "rollout.sources.a.max_turns has no effect" in warnings
    assert "eval.sources.b has no effect" in warnings
    assert "No source is named 'c'" in warnings


def test_the_length_penalty_ends_at_the_sources_limit(configured):
    settings = "reward.fn=length", "rollout.max_tokens=100", "rollout.sources.a.max_tokens=10"
    length = RewardFunction("length", configured("", *settings))
    replies = [Reply(completion="x", tokens=5, truncated=False)]
    assert [length.call(Row("Hi", source=name), replies) for name in "ab"] == [-0.5, -0.05]


def test_pass_at_k_goes_by_each_sources_samples_and_threshold(configured):
    config = configured(
        "[rollout.sources.a]\nmax_tokens = 5\n[eval]\nsamples = 2\n"
        "[eval.sources.a]\nsamples = 4\npass_reward = 0.5\ntemperature = 0"
    )
    own = for_evaluation(config).rollout.of("a")
    assert (own.group_size, own.max_tokens, own.temperature) == (4, 5, 0)
    results = [Result(0, "a"), Result(1, "b")]
    for result, rewards in zip(results, ([0.5, 0, 0, 0], [0.5, 1]), strict=True):
        result.rewards, result.parts = rewards, [{"math": each} for each in rewards]
    line = figures(results, config)
    assert line["sources"]["a"]["pass_at"] == {"1": 0.25, "2": 0.5, "4": 1}
    assert line["sources"]["b"]["pass_at"] == {"1": 0.5, "2": 1}
    assert line["pass_at"] == {"1": 0.375, "2": 0.75}


def test_a_run_trains_and_evaluates_two_environments(tiny_run, tmp_path):
    (tmp_path / "talk.py").write_text(TALK)
    for name, count in (("train", 8), ("test", 2)):
        rows = (json.dumps({"prompt": f"{n} 1", "answer": str(n)}) for n in range(count))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    talk = {"workflow": f"{tmp_path}/talk.py:talk", "workflow_kwargs": {"reward": 3.0}}
    run = tiny_run(
        model={"chat_template": DIGITS},
        data={
            purpose: [f"{name}={tmp_path}/{file}.jsonl" for name in ("copy", "talk")]
            for purpose, file in (("train", "train"), ("eval", "test"))
        },
        rollout={"group_size": 2, "sources": {"talk": talk | {"max_turns": 3}}},
        learner={"groups_per_step": 8, "filter_zero_variance": False},
        eval={"sources": {"copy": {"samples": 4, "temperature": 0}}},
    )
    run.call("train")
    assert {(x["source"], x["tokens"]) for x in run.rollouts()} == {("copy", 1), ("talk", 3)}
    assert len(read_jsonl(run.folder / "eval/step-000000.jsonl")) == 2 * 4 + 2
    for line in (run.evaluations()[-1], json.loads(run.call("eval").stdout)):
        assert line["sources"]["talk"]["reward_mean"] == 3
        assert list(line["sources"]["copy"]["pass_at"]) == ["1", "2", "4"]
        assert list(line["pass_at"]) == ["1"]
