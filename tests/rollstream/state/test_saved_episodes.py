"""Episodes in rollouts/ and metrics.jsonl, as the dashboard, `sft` and `score` read them."""

import json
from array import array
from itertools import count
from unittest.mock import patch

import msgspec
import pytest

from rollstream.control import sft
from rollstream.control.scoring import score_lines
from rollstream.dashboard.replies import for_page
from rollstream.dashboard.search import Place, Rollouts, Search
from rollstream.pipeline.log import GroupBatch
from rollstream.pipeline.sources import read_rows, to_rows
from rollstream.pipeline.spool import digest_of
from rollstream.rollout.chat.supervised import BelowMinReward, NothingToLearn, SftExampleBuilder
from rollstream.rollout.workflows.environment import EnvironmentWorkflow
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import NOT_SAMPLED, FailedEpisode, Failure, Row, Trajectory
from rollstream.schemas.run_folder import RunFolder
from rollstream.schemas.saved_reply import SavedReply
from rollstream.state.checkpoints import Checkpoint, Checkpoints
from rollstream.state.diagnostics import describe_waste
from rollstream.state.jsonl import read_lines
from rollstream.state.records import rollout_lines, summarise
from tests.rollout.episodes import END, REWRITING, SMOL, Script, ids_of, scripted, user
from tests.rollstream.dashboard.dashboard_runs import Folder, group
from tests.support.runs import JOINED
from tests.support.tiny import EOS

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


def assistant(content):
    return {"role": "assistant", "content": content}


FEW_SHOT = [user("One?"), assistant("Example"), user("Two?")]


def saved(entry, outcome="trained"):
    return json.loads(msgspec.json.encode(list(rollout_lines(outcome, entry, 1, "text"))))


def lost_try(text="Boom"):
    made = Trajectory([], text, 5, messages=[user("1+1?"), assistant(text)])
    return FailedEpisode("sandbox went away", made)


def with_a_failed_try(entry):
    entry.failed_episodes, entry.wasted = [lost_try()], {"exception": 5}
    return entry


@pytest.fixture(scope="module")
def builder():
    return SftExampleBuilder(ModelConfig(path=SMOL, chat_template=REWRITING))


def learnt(builder, line, **data):
    """Each token that SFT trains, after its context."""
    [row] = to_rows([line], DataConfig(**data), keep_reply=True)
    return sorted(
        ids_of(each)[: at + 1]
        for each in builder.of(row, "Line")
        for at, version in enumerate(array("i", each.versions), each.start)
        if version != NOT_SAMPLED
    )


def sampled_by(script):
    return sorted(
        [*context, *ids[: at + 1]] for context, ids in script.exchanges for at in range(len(ids))
    )


async def roll_out(workflow, **columns):
    script = Script(*(f"Reply {number % 4}{END}" for number in range(9)))
    async with scripted(script, REWRITING, history="template") as rig:
        [line] = saved(await rig.roll_out(workflow, FEW_SHOT, **columns))
    return script, line


async def winding(episode, row):
    trunk = episode.prompt
    trunk += [await episode.chat(trunk), user("Left")]
    left = [*trunk, await episode.chat(trunk), user("On")]
    await episode.chat([*trunk[:-1], user("Right")])
    await episode.chat(left)
    await episode.chat(left, TOOLS)
    await episode.chat([*trunk[:3], assistant("Tidied"), *left[4:]])
    await episode.chat([user("Summary")])
    await episode.generate(episode.render([user("By ids")], TOOLS))


async def test_sft_trains_each_sampled_token_once_after_what_it_saw(builder):
    script, line = await roll_out(winding)
    assert "inserted" in {each["role"] for each in line["messages"]}
    settings = {"prompt_column": "task", "system_prompt": "Again", "prompt_template": "Q: {task}"}
    assert learnt(builder, line, **settings) == sampled_by(script)


@pytest.mark.parametrize("turns", [1, 3])
async def test_a_line_without_contexts_is_one_conversation(builder, turns):
    async def workflow(episode, row):
        messages = episode.prompt
        for _ in range(turns):
            messages += [await episode.chat(messages), user("More")]

    script, line = await roll_out(workflow if turns > 1 else None)
    line.pop("contexts", None)
    assert learnt(builder, line) == sampled_by(script)


@pytest.mark.parametrize("turns", [None, 3])
@pytest.mark.parametrize(
    "cut", ["It is", "<think>It is", '<tool_call>{"name": "add", "arguments": {}}</tool_call>']
)
async def test_sft_does_not_teach_a_reply_to_end_where_it_was_cut_off(turns, cut):
    async def workflow(episode, row):
        messages = episode.prompt
        for _ in range(turns):
            messages += [await episode.chat(messages, TOOLS), user("More")]

    closing = REWRITING.replace(
        "m.content.split('</think>')[-1]",
        "m.content ~ ('</think>' if '<think>' in m.content else '')",
    )
    script = Script(cut, f"Whole{END}", cut)
    async with scripted(script, closing, history="template") as rig:
        [line] = saved(await rig.roll_out(turns and workflow, FEW_SHOT))
    builder = SftExampleBuilder(ModelConfig(path=SMOL, chat_template=closing))
    assert learnt(builder, line) == sampled_by(script)


async def by_ids(episode, row):
    """Raw turns that go on from each other and from a chat, and one that branches off."""
    encode, talk = episode.tokenizer.encode, [user("Chat")]
    first = encode("<|im_start|>Once upon")
    second = [*first, *(await episode.generate(first, stop="ply")).token_ids, *encode(" and")]
    await episode.generate(second)
    await episode.generate([*second, *encode(" then")])
    reply = await episode.generate(episode.render(talk))
    await episode.generate([*episode.render(talk), *reply.token_ids, *encode("More")])


async def test_sft_trains_raw_turns_as_their_ids_and_only_with_their_tokenizer(builder, tiny_model):
    script, line = await roll_out(by_ids)
    assert learnt(builder, line) == sampled_by(script)
    other = SftExampleBuilder(ModelConfig(path=str(tiny_model), chat_template=JOINED))
    with pytest.raises(InputError, match="tokenizer"):
        learnt(other, line)


async def test_sft_trains_only_the_episodes_and_agents_that_reach_min_reward():
    async def game(episode, row):
        for agent in "abba":
            await episode.chat([user(f"{agent} {episode.turns}")], agent=agent)
        await episode.generate([5, 6], agent="b")
        return {"a": 1, "b": -1}

    builder = SftExampleBuilder(ModelConfig(path=SMOL, chat_template=REWRITING), min_reward=1)
    script, line = await roll_out(game)
    script.exchanges = script.exchanges[::3]
    assert learnt(builder, line) == sampled_by(script)
    below, enough = saved(group("task", (0.9, 1)))
    assert learnt(builder, enough)
    with pytest.raises(BelowMinReward):
        learnt(builder, below)


async def test_sft_trains_what_the_model_wrote_with_the_tools_of_its_row(builder):
    class Tidying:
        def __init__(self, env_config, extras):
            self.steps = 0

        def init(self, prompt):
            return prompt, {}

        def step(self, action):
            self.steps += 1
            tidied = {"postprocessed_action": "Tidied", "observations": [user("On")]}
            return tidied | {"reward": 0, "done": self.steps == 3}

        def close(self):
            pass

    with patch("rollstream.rollout.workflows.environment.load_callable", return_value=Tidying):
        environment = EnvironmentWorkflow(EnvironmentWorkflow.Options({"tidy": "a:b"}))
    for workflow in (environment, None):
        script, line = await roll_out(workflow, tools=TOOLS)
        assert learnt(builder, line) == sampled_by(script)


def test_sft_trains_the_line_of_a_model_without_a_chat_template(tiny_model):
    [line] = saved(group("task", [1], prompt="1 2", reply="3"))
    line["columns"] = {"Completion": "9"}
    builder = SftExampleBuilder(ModelConfig(path=str(tiny_model)))
    assert learnt(builder, line) == [[3, 4, 5], [3, 4, 5, EOS]]
    assert learnt(builder, line | {"truncated": True}) == [[3, 4, 5]]


def test_sft_reads_a_runs_rollouts_for_rejection_sampling(tmp_path, tiny_model):
    folder = Folder(tmp_path)
    folder.step(1, ("trained", with_a_failed_try(group("a", (0, 2), prompt="1", reply="2"))))
    folder.step(2, ("filtered", group("b", (1, 1), prompt="3", reply="4")))

    def conversations(least):
        data = {"train": [f"{folder.path}/rollouts/*.jsonl"], "min_reward": least, "shuffle": False}
        tables = {"model": {"path": str(tiny_model)}, "data": data, "run": {"dir": str(tmp_path)}}
        return sft._conversations(msgspec.convert(tables, Config))

    def replies(least):
        return [ids_of(each) for [each] in conversations(least)]

    assert replies(1) == [[3, 4, EOS], [5, 6, EOS], [5, 6, EOS]]
    with pytest.raises(InputError, match="min_reward = 3"):
        replies(3)
    # A run that has trained on all rows must not go on with them in spite of the filter.
    trained = sft._checksum(conversations(None)[:2])
    begun = Checkpoint(
        run_id="run", step=1, settings={}, kind="sft", trained=2, data_checksum=trained
    )
    Checkpoints(RunFolder(tmp_path)).commit(begun, keep=1)
    assert len(replies(1)) == 3


def test_sft_trains_nothing_that_failed(builder):
    for line in saved(with_a_failed_try(Failure("task", Row("1+1?", "2"), "no")), "failed"):
        with pytest.raises(NothingToLearn, match="failed"):
            learnt(builder, line)


@pytest.mark.parametrize("context", [[-1, 0, [0, 2]], [-1, 0, [0]], [0, 1, [1]], [-1, 0, []], 7])
def test_a_damaged_line_is_refused(builder, context):
    [line] = saved(group("task", [1]))
    with pytest.raises(InputError, match=r"row 1: .*contexts"):
        learnt(builder, line | {"messages": FEW_SHOT[:2], "contexts": [context]})


async def test_score_sees_every_turn_and_the_columns_of_the_row(tmp_path, capfd):
    (tmp_path / "reward.py").write_text(
        "def seen(messages, tokens, source, level):\n"
        "    turns = sum(each['role'] == 'assistant' for each in messages)\n"
        "    return dict(score=turns, tokens=tokens, level=level, is_ours=source == 'sums')\n"
    )
    rows = [{"prompt": "Same", "level": 1}, {"prompt": "Same", "level": 2}]
    rows += [{"prompt": "Other", "level": 3}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    tables = {"reward": {"fn": f"{tmp_path}/reward.py:seen", "processes": 1}}
    tables["data"] = {"train": [f"sums={tmp_path}/rows.json"]}
    config = msgspec.convert(tables, Config)
    second = digest_of(list(read_rows(config.data.train, config.data))[1])
    _, line = await roll_out(winding)
    line |= {"source": "sums", "prompt": "Same", "task_id": f"{second}-0.0"}
    del line["columns"], line["episode"]  # As an earlier release wrote it.
    lines = [line, line | {"task_id": "eval-0", "prompt": "Other"}]
    (tmp_path / "lines.json").write_text(json.dumps(lines))
    capfd.readouterr()
    assert await score_lines(config, str(tmp_path / "lines.json")) == 0
    scores = [json.loads(each)["rewards"] for each in capfd.readouterr().out.splitlines()]
    assert [list(each.values()) for each in scores] == [[9, line["tokens"], n, 1] for n in (2, 3)]


async def test_a_line_has_each_turn_with_its_reward_advantage_agent_and_retries(tmp_path):
    tries = count()

    async def game(episode, row):
        number = next(tries)
        for agent in "aba":
            await episode.chat([user(agent)], agent=agent)
        if number == 1:
            raise ConnectionError("No sandbox")
        return {"a": number, "b": -number}

    async with scripted(Script(f"Go{END}"), group_size=2, episode_retries=1) as rig:
        played = await rig.roll_out(game, level=3)
    folder = Folder(tmp_path, "learner.advantage=dr_grpo")
    folder.step(1, ("filtered", group("equal", (1, 1))), ("trained", played))
    equal, _, first, second, lost = map(
        SavedReply.of, read_lines(folder.config.run_folder.rollouts_of(1))
    )
    assert (equal.turn_advantages, first.turn_advantages) == ([], [-1, 1, -1])
    assert (second.turn_rewards, second.turn_advantages) == ([0, -2, 2], [1, -1, 1])
    assert (first.episode, second.episode, lost.episode) == (0, 1, 1)
    assert "No sandbox" in lost.reason
    for line in first, second, lost:
        assert (line.turn_agents, line.columns) == (list("aba"), {"level": 3})
        assert line.turn_tokens == [line.tokens // 3] * 3


ENTRIES = [
    ("trained", with_a_failed_try(group("a"))),
    ("filtered", with_a_failed_try(group("b", (1, 1)))),
    ("requeued", with_a_failed_try(group("c", source="slow"))),
    *[("failed", with_a_failed_try(Failure("d", Row("1+1?", source="broken"), "too few")))] * 2,
    ("trained", group("e")),
]


def test_waste_is_counted_by_source_and_cause():
    line = summarise(GroupBatch("0", ENTRIES), {})
    assert (line["wasted_tokens"], line["failed_groups"]) == (31, 2)
    assert line["waste"] == {"exception": 25, "failed_task": 0, "restart": 0, "requeued": 6}
    figures = {name: (s["replies"], s["wasted_tokens"]) for name, s in line["sources"].items()}
    assert figures == {"sums": (6, 10), "slow": (0, 11), "broken": (0, 10)}
    assert describe_waste([line, {"sources": {"old": {"replies": 1, "reply_tokens_mean": 3}}}]) == (
        "100% of those of slow (6 in requeued groups, 5 in tries that raised); "
        "36% of those of sums (10 in tries that raised); "
        "100% of those of broken (10 in tries that raised)"
    )


def test_failed_tries_stay_with_their_group_and_are_found(tmp_path):
    folder = Folder(tmp_path)
    folder.step(1, *ENTRIES)
    rollouts = Rollouts(folder.config.run_folder)
    groups = rollouts.find(Search())["groups"]
    assert [(each["outcome"], len(each["rewards"])) for each in groups] == [
        (outcome, 2 * (outcome != "failed")) for outcome, _ in ENTRIES
    ]
    for search in Search(outcome="failed"), Search(text="boom", within="replies"):
        assert [each["task_id"] for each in rollouts.find(search)["groups"]] == list("abcdd")
    *_, failed = for_page(rollouts.read(Place(1, 0, "a")), tokens=True)
    assert (failed["reason"], failed["turns"][0].text) == ("sandbox went away", "Boom")
