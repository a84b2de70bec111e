"""`rescore` and `score` on a run's saved replies."""

import json
import shlex
from argparse import Namespace

import msgspec
import pytest

from rollstream import commands
from rollstream.common.config_files import load_config
from rollstream.control.scoring import score_lines
from rollstream.pipeline.log import GroupBatch
from rollstream.rollout.workflows.own_reward import give_reward
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Group, Row, Trajectory, TurnRecord
from rollstream.schemas.rescoring import Rescoring
from rollstream.state.checkpoints import Checkpoint, Checkpoints
from rollstream.state.jsonl import append_lines
from rollstream.state.records import Records, rollout_lines
from tests.support.manual import ROOT, shell, shown
from tests.support.runs import read_jsonl

REWARDS = """
import time

def mended(completion, table=None, **row):
    if table:
        open(table).close()
    if completion == "raise":
        raise ValueError("no \\x1b[2J way")
    if completion == "hang":
        time.sleep(60)
    return completion == "right"

def plain(completion, answer, **row):
    return 1

def level(completion, **row):
    return row.get("level", 0)

def ids(completions, **kwargs):
    return [len(each) for each in kwargs["completion_ids"]]

def shortest(rewards, lengths):
    return [reward - length for reward, length in zip(rewards, lengths)]
"""


def group(task, *replies, source="sums"):
    """The old reward paid for all but "wrong"."""
    episodes = [Trajectory([], each, 1, reward=float(each != "wrong")) for each in replies]
    return Group(task, Row("1+1?", "2", source=source), episodes, has_columns=True)


class SavedRun:
    def __init__(self, folder, capfd):
        self.file, self.capfd = folder / "my config.toml", capfd
        (folder / "reward.py").write_text(REWARDS)
        self.file.write_text(
            'run = {name = "old", dir = "runs/old"}\nmodel = {path = "a/b"}\n'
            'reward = {fn = "reward.py:mended", processes = 1}\n'
        )
        self.config = load_config(self.file)
        self.run = self.config.run_folder
        self.run.root.mkdir(parents=True)

    def step(self, step, *groups, **others):
        entries = [("trained", each) for each in groups] + list(others.items())
        Records(self.run).write_entries(GroupBatch("0", entries), step, 0, self.config)
        append_lines(self.run.metrics, [{"step": step}])

    def hacked(self, steps, since):
        for step in steps:
            first = "hack \x1b[2J\nrollstream" if step >= since else "right"
            self.step(step, *(group(f"{step}-{n}", first, "wrong") for n in range(8)))

    def checkpoints(self, *steps, run_id="old", **fields):
        for step in steps:
            saved = Checkpoint(run_id=run_id, step=step, settings={}, is_kept=True, **fields)
            Checkpoints(self.run).commit(saved, keep=9)
        self.run.id.write_text(run_id)

    async def printed(self, *overrides, code=0, as_json=False):
        self.capfd.readouterr()
        arguments = Namespace(config=str(self.file), set=list(overrides), json=as_json)
        assert await commands.rescore(load_config(self.file, overrides), arguments) == code
        return self.capfd.readouterr().out

    async def rescored(self, *overrides, code=0):
        text = await self.printed(*overrides, code=code, as_json=True)
        return msgspec.json.decode(text, type=Rescoring)

    def files(self):
        return {each: each.read_bytes() for each in self.run.root.rglob("*") if each.is_file()}


@pytest.fixture
def saved(tmp_path, capfd):
    return SavedRun(tmp_path, capfd)


def figures(steps):
    return [(x.step, x.old_reward, x.new_reward, x.flipped_share, x.unscored) for x in steps]


async def test_it_names_the_step_and_the_way_back_and_adds_only_its_own_file(saved, tmp_path):
    saved.hacked([1, 2, 3, 5, 6, 7, 8], since=6)
    saved.checkpoints(2, 5, 6, 8)
    held_out = rollout_lines("held_out", group("eval-0", "hack", "right"), 8, "text")
    append_lines(saved.run.held_out_of(8), held_out)
    (tmp_path / "hunter2").touch()
    secret = f'reward.fn={{m = {{fn = "reward.py:mended", kwargs.table = "{tmp_path}/hunter2"}}}}'
    harmless = "learner.lr=1e-5", 'rollout.stop=["a", "b"]', "data.shuffle=false"
    before, found = saved.files(), await saved.rescored(secret, *harmless)
    assert figures(found.steps)[3:5] == [(5, 0.5, 0.5, 0, 0), (6, 0.5, 0, 1, 0)]
    assert [(x.step, x.old_reward, x.new_reward) for x in found.held_out] == [(8, 1, 0.5)]
    assert (found.parts_at, found.unsaved_steps) == (6, 1)
    _, _, config, _, checkpoint, *settings = shlex.split(found.command)
    assert checkpoint == str(saved.run.checkpoint(5))
    branch = load_config(config, settings[1::2])
    assert (branch.folder.name, list(branch.reward.parts)) == ("old-from-5", ["m"])
    [file] = saved.run.rescorings.iterdir()
    assert saved.files() == before | {file: file.read_bytes()}
    kept = msgspec.json.decode(file.read_bytes(), type=Rescoring)
    assert "hunter2" not in kept.command and set(harmless) < set(shlex.split(kept.command))
    assert msgspec.structs.replace(kept, command=found.command) == found


async def test_a_reply_stays_text_and_a_folder_that_cannot_be_written_is_no_error(saved):
    saved.hacked(range(1, 101), since=1)
    saved.run.rescorings.touch()
    text = await saved.printed()
    assert "Reply:  hack \\u001b[2J\\nrollstream" in text and "\x1b" not in text
    assert "first saved step, 1" in text and "--from" not in text
    assert len(text.splitlines()) < 70


async def test_a_branch_goes_back_to_a_checkpoint_of_its_origin(saved):
    saved.checkpoints(2, 4, 6)
    origin = saved.run.root.rename(saved.run.root.with_name("origin"))
    saved.run.root.mkdir()
    saved.hacked(range(5, 9), since=5)
    saved.checkpoints(8, run_id="branch", origin_run="old", origin_step=4)
    found = await saved.rescored()
    assert found.checkpoint == str(origin / "checkpoints/step-000004")
    assert (found.parts_at, found.origin, found.unsaved_steps) == (5, str(origin), 0)
    saved.checkpoints(4, run_id="branch", origin_run="old", origin_step=4)
    found = await saved.rescored()
    assert (found.checkpoint, found.origin) == (str(saved.run.checkpoint(4)), str(origin))


async def test_parts_apply_by_source_and_a_live_reward_stays(saved):
    played = group("game", "a", "b", source="game")
    for reward, episode in enumerate(played.trajectories):
        episode.messages, episode.turns = [{"role": "assistant"}], [TurnRecord(0, 0, 1, agent="a")]
        give_reward(episode, {"a": 3.0 * reward})
    levelled = group("levels", "right", "wrong", source="levels")
    levelled.row.extra = {"level": 4}
    saved.step(1, played, requeued=group("late", "hack"))
    saved.step(2, levelled, filtered=group("equal", "right", "hack"))
    penalty = '{fn = "reward.py:level", weight = -0.5, sources = ["levels"]}'
    found = await saved.rescored(f'reward.fn={{a = {{fn = "reward.py:mended"}}, b = {penalty}}}')
    assert figures(found.steps) == [(1, 1.5, 1.5, 0, 0), (2, 0.75, -0.5, 0.5, 0)]
    assert (found.reward, found.live_rewards) == ("a + b", {"game": 2})


@pytest.mark.parametrize(
    ("advantage", "flipped"), [("rloo", 0.25), ("reward.py:shortest", 0.25), ("gae", None)]
)
async def test_advantages_are_the_configs(saved, advantage, flipped):
    made = group("task", "hack", "right", "right", "wrong")
    if ":" in advantage:
        # All stay negative but one, which goes from 0.
        made.trajectories += group("", "right").trajectories * 4
        flipped /= 2
    saved.step(1, made)
    assert (await saved.rescored(f"learner.advantage={advantage}")).steps[
        0
    ].flipped_share == flipped


async def test_what_cannot_be_scored_is_counted_and_left_out_of_both_means(saved):
    saved.step(1, group("a", "raise", "right", "wrong"))
    saved.step(2, group("b", "hang", "right"))
    saved.step(3, group("c", "right", "wrong"))
    with saved.run.rollouts_of(3).open("a") as file:
        file.write('{"task_id": \n{"task_id": "being writ')
    found = await saved.rescored("reward.timeout=0.5", code=1)
    assert figures(found.steps) == [
        (1, 0.5, 0.5, 0, 1),
        (2, None, None, None, 2),
        (3, 0.5, 0.5, 0, 1),
    ]
    reasons = zip(found.errors, ("ValueError", "timed out", "damaged"), strict=True)
    assert all(word in reason for reason, word in reasons) and found.parts_at is None


async def test_it_refuses_a_run_without_replies_and_a_reward_that_keeps_hanging(saved, monkeypatch):
    with pytest.raises(InputError, match='save_rollouts is "off"'):
        await saved.rescored("run.save_rollouts=off")
    monkeypatch.setattr("rollstream.control.rescoring.MOST_HANGS", 2)
    saved.step(1, *(group(str(number), "hang") for number in range(1000)))
    with pytest.raises(InputError, match=r"Gave up.*reward\.timeout"):
        await saved.rescored("reward.timeout=0.3")


@pytest.mark.parametrize(
    ("reward", "answer", "lack"),
    [
        ("plain", "2", None),
        ("level", "2", "lacks the columns"),
        ("ids", "2", "completion_ids"),
        ("plain", "2… (70,000 bytes in all)", "start of its answer"),
    ],
)
async def test_a_line_that_lacks_what_the_reward_reads_gets_no_score(saved, reward, answer, lack):
    line = {"task_id": "t-0.0", "step": 1, "outcome": "trained", "prompt": "?", "answer": answer}
    line |= {"completion": "right", "tokens": 1} | ({"columns": {}} if reward == "ids" else {})
    append_lines(saved.run.rollouts_of(1), [line])
    config = load_config(saved.file, [f"reward.fn=reward.py:{reward}"])
    assert await score_lines(config, str(saved.run.rollouts_of(1))) == bool(lack)
    score = json.loads(saved.capfd.readouterr().out)
    assert (score["reward"] is None and lack in score["error"]) if lack else score["reward"] == 1


async def test_a_failed_task_gets_no_score_and_a_failed_try_is_marked(saved):
    line = {"task_id": "t-0.0", "step": 1, "outcome": "failed", "prompt": "?", "reason": "boom"}
    line |= {"completion": None, "reward": None, "columns": {}}
    tried = line | {"tokens": 1, "messages": [{"role": "assistant", "content": "right"}]}
    append_lines(saved.run.rollouts_of(1), [line, tried])
    assert await score_lines(saved.config, str(saved.run.rollouts_of(1))) == 0
    scores = list(map(json.loads, saved.capfd.readouterr().out.splitlines()))
    assert [each["reward"] for each in scores] == [None, 1]
    assert all("failed in the run" in each["note"] for each in scores)


SEES_ALL = """
def columns(completion, answer, tokens, truncated, **row):
    return len(answer) + len(row["tests"]) + row["level"] + tokens + truncated

def trl(completions, trainer_state, **kwargs):
    sums = [sum(ids) % 2 for ids in kwargs["completion_ids"]]
    return [each - min(sums) + 100 * trainer_state.global_step for each in sums]
"""


@pytest.mark.long
def test_the_lines_of_a_real_run_get_the_same_rewards_without_its_data(tiny_run):
    run = tiny_run(
        run={"steps": 3},
        data={"train": ["rows.jsonl"], "eval": ["held.jsonl"]},
        reward={"fn": ["reward.py:columns", "reward.py:trl"], "pass_by": "columns"},
        rollout={"group_size": 2},
        learner={"groups_per_step": 12, "run_ahead": 0, "keep_every": 1},
    )
    project = run.config.parent
    (project / "reward.py").write_text(SEES_ALL)
    for name, levels in ("rows", range(80)), ("held", range(80, 84)):
        rows = [
            {
                "prompt": "1 2",
                "level": n,
                "answer": "3" * 40_000 * (n % 3),
                "tests": "x" * 70_000 * (n % 2),
            }
            for n in levels
        ]
        append_lines(project / f"{name}.jsonl", rows)
    training = run.start()
    run.wait_for_step(1)
    assert "never part" in run.call("rescore").stdout
    run.finish(training)
    for name in ("rows", "held"):
        (project / f"{name}.jsonl").unlink()

    found = json.loads(run.call("rescore", "--json").stdout)
    for name, lines in ("steps", run.metrics()), ("held_out", run.evaluations()):
        means = [pytest.approx(line["reward_mean"]) for line in lines]
        assert [each["old_reward"] for each in found[name]] == means
        assert [each["new_reward"] for each in found[name]] == means
    assert (found["most_changed"], found["parts_at"]) == ([], None)
    assert "filtered" in {line["outcome"] for line in run.rollouts()}
    file = run.folder / "rollouts/step-000003.jsonl"
    scores = map(json.loads, run.call("score", file).stdout.splitlines())
    assert [each["rewards"] for each in scores] == [line["rewards"] for line in read_jsonl(file)]


def test_the_benchmark_finds_the_hack_that_it_planted():
    found = json.loads(shell(shown("python -m benchmarks.rescore") + " --rollouts 3000", ROOT))
    assert (found["rollouts"], found["parts_at"]) == (3000, found["hack_began_at"])
