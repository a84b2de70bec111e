"""What a start makes of changed data, rewards and advantages, with a real queue."""

import shutil
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from rollstream.common.config_files import load_config, to_toml
from rollstream.launch.intake import spooled
from rollstream.pipeline.log import START
from rollstream.pipeline.steering import Steering
from rollstream.pipeline.tasks import enqueued_tasks, list_tasks
from rollstream.schemas.messages import Group, decode
from rollstream.state.inputs import Inputs, note_inputs, read_inputs
from rollstream.state.jsonl import append_lines
from rollstream.state.progress import Progress
from rollstream.state.records import FinishedTask, passing_in_training
from rollstream.workers.learner.observers import Curriculum
from rollstream.workers.learner.resuming import apply_changes
from tests.support.queues import group, rows

CONFIG = """
model.path = "org/model"
data.train = ["default.jsonl"]
reward.fn = "reward.py:score"
rollout.workflow = "flow.py:play"
learner.advantage = "advantage.py:rank"
"""


class Project:
    """Plays the supervisor and the learner of a run that is started again and again."""

    def __init__(self, folder, queue):
        self.folder, self.queue, self.steering = folder, queue, Steering(queue.store)
        self.step, self.reward_since = 5, 0  # As its latest checkpoint has them.
        (folder / "mine.toml").write_text(CONFIG)
        for name in ("reward.py", "flow.py", "advantage.py"):
            self.edit(name, "first")

    def edit(self, name, text="second"):
        (self.folder / name).write_text(f"# {text}")

    async def note(self, numbers, *overrides, refresh=False):
        self.config = config = load_config(self.folder / "mine.toml", overrides)
        config.folder.mkdir(parents=True, exist_ok=True)
        with spooled(rows(100)[number] for number in numbers) as data:
            await note_inputs(config, self.queue.store, data, refresh=refresh)
            await self.queue.backlog.add(data, config.data.epochs, None)
        config.run_folder.config.write_text(to_toml(config))

    async def apply(self):
        await self.queue.start_learner()
        progress = self.progress = Progress(self.config, "train")
        progress.now.step, progress.now.reward_since = self.step, self.reward_since
        parts = {"progress": progress, "queue": self.queue.log}
        await apply_changes(SimpleNamespace(**parts, checkpoint=self.checkpoint))
        self.reward_since = progress.now.reward_since
        await self.queue.serve(0, 0, 1000)

    async def checkpoint(self):
        pass

    async def start(self, *arguments, **flags):
        await self.note(*arguments, **flags)
        await self.apply()

    async def with_untrained_groups(self, *overrides):
        """Rows 0 and 1 have usable groups, 2 has a filtered one, 3 is under way and 4 waits."""
        await self.start(range(5), *overrides)
        *done, self.under_way = await self.queue.claim(4)
        for lease, filtered in zip(done, (False, False, True), strict=True):
            await self.queue.worker.commit(lease, group(lease.task, filtered=filtered))

    async def work_left(self):
        """By the rows' numbers: groups in the log, tasks to score again and tasks to sample."""
        logged, position = [], START
        while entries := await self.queue.log.read(position):
            logged += [int(each.entry.row.answer) for each in entries]
            position = entries[-1].id
        leases = await self.queue.claim()
        for each in (lease for lease in leases if lease.earlier_group):
            assert decode(each.earlier_group, Group) == group(each.task)
        rescored = [int(each.task.row.answer) for each in leases if each.earlier_group]
        sampled = [int(each.task.row.answer) for each in leases if not each.earlier_group]
        return logged, rescored, sorted(sampled)


@pytest.fixture
def project(tmp_path, queue):
    return Project(tmp_path, queue)


async def test_a_start_without_changes_leaves_the_queue_alone(project, caplog):
    await project.with_untrained_groups()
    await project.start(range(5), "learner.lr=1e-3", "reward.timeout=5")
    assert await project.work_left() == ([0, 1, 2], [], [4])
    assert not caplog.text


async def test_removed_rows_are_not_trained_and_the_others_keep_their_replies(project, caplog):
    await project.with_untrained_groups()
    await project.start([1, 2, 7])
    assert await project.work_left() == ([1, 2], [], [7])
    assert not await project.queue.worker.commit(project.under_way, group(project.under_way.task))
    assert "3 rows are withdrawn, 1 are new" in caplog.text
    assert project.progress.now.reward_since == 0

    await project.start([0, 1, 2, 7])
    assert await project.work_left() == ([1, 2], [], [0])


@pytest.mark.parametrize(
    ("edited", "setting", "key", "is_new_reward"),
    [
        ("reward.py", "run.seed=0", "reward.fn", True),
        ("unused.py", "reward.fn=exact", "reward.fn", True),
        ("advantage.py", "run.seed=0", "learner.advantage", False),
        ("unused.py", "learner.advantage=per_turn", "learner.advantage", False),
        ("unused.py", "learner.filter_zero_variance=false", "learner.advantage", False),
    ],
)
async def test_untrained_replies_are_scored_again_where_their_tokens_were_kept(
    project, caplog, edited, setting, key, is_new_reward
):
    await project.with_untrained_groups()
    project.edit(edited)
    await project.start(range(5), setting)
    assert await project.work_left() == ([], [0, 1], [2, 3, 4])
    assert f"{key} have changed" in caplog.text
    assert "2 are scored again, 1 are sampled again" in caplog.text
    assert project.progress.now.reward_since == (6 if is_new_reward else 0)


@pytest.mark.parametrize("refresh", [False, True])
async def test_a_new_workflow_or_a_refresh_samples_everything_again(project, refresh):
    await project.with_untrained_groups()
    project.edit("reward.py")
    await project.start(range(5))
    project.edit("unused.py" if refresh else "flow.py")
    await project.start(range(5), refresh=refresh)
    assert await project.work_left() == ([], [], [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("setting", "left"),
    [
        ('reward.fn={{mine={{fn="reward.py:score", kwargs={}}}}}', ([], [0, 1], [2, 3, 4])),
        ("rollout.workflow_kwargs={}", ([], [], [0, 1, 2, 3, 4])),
    ],
)
async def test_a_changed_file_in_kwargs_is_a_new_reward(project, setting, left):
    setting = setting.format('{table="table.txt"}')
    project.edit("table.txt", "first")
    await project.with_untrained_groups(setting)
    await project.start(range(5), setting)
    before = read_inputs(project.config.run_folder)
    assert project.reward_since == 0 and not before.differs_from(project.config)

    project.edit("table.txt")
    assert before.differs_from(project.config)
    await project.start(range(5), setting)
    assert (await project.work_left(), project.reward_since) == (left, 6)
    assert read_inputs(project.config.run_folder).reward_code != before.reward_code


async def test_an_edit_that_is_undone_before_it_trains_keeps_the_pass_rates(project):
    await project.with_untrained_groups()
    project.edit("reward.py", "a typo")
    await project.note(range(5))
    project.edit("reward.py", "first")
    await project.start(range(5))
    assert project.progress.now.reward_since == 0
    assert await project.work_left() == ([], [0, 1], [2, 3, 4]), "a scorer may have had the typo"


@pytest.mark.parametrize(("edited", "is_back"), [("reward.py", True), ("advantage.py", False)])
async def test_a_new_reward_brings_retired_prompts_back(project, edited, is_back):
    retiring = "curriculum.retire_at=0.9", "curriculum.recent_groups=1"
    await project.start(range(2), *retiring)
    solved = min(await project.steering.epochs())
    rule = passing_in_training(project.config).rule
    line = FinishedTask(f"{solved}.0", "filtered", step=3, pass_rate=1.0, pass_rule=rule)
    append_lines(project.config.run_folder.history, [line])
    await project.steering.withdraw([solved], "retired")
    project.edit(edited)
    await project.start(range(2), *retiring)
    await Curriculum(project.config, project.queue.store, project.progress).on_start()
    assert await project.steering.withdrawn() == ({} if is_back else {solved: "retired"})


async def test_going_back_to_before_a_new_reward_begins_its_series_there(project):
    await project.start(range(5))
    project.edit("reward.py")
    await project.start(range(5))
    project.step, project.reward_since = 2, 0
    await project.start(range(5))
    assert project.reward_since == 3
    project.step = 9
    await project.start(range(5))
    assert project.reward_since == 3


async def test_an_edit_to_a_module_on_the_path_is_noticed(project, tmp_path_factory, monkeypatch):
    package = tmp_path_factory.mktemp("src") / "far_rewards"
    package.mkdir()
    (package / "__init__.py").write_text("from far_rewards.inner import score")
    monkeypatch.syspath_prepend(package.parent)
    for text in ("first", "second"):
        (package / "inner.py").write_text(f"# {text}")
        await project.start(range(2), "reward.fn=far_rewards:score")
    assert project.progress.now.reward_since == 6


class Crash(Exception):
    pass


@pytest.mark.parametrize("writes_done", range(7))
async def test_a_crash_while_changes_are_applied_loses_nothing(project, monkeypatch, writes_done):
    # The next learner waits until the dead one's hold on the backlog has run out.
    monkeypatch.setattr("rollstream.pipeline.steering.HOLD_SECONDS", 1)
    await project.with_untrained_groups()
    project.edit("reward.py")
    await project.note([1, 2, 3, 4, 7])
    store, done = project.queue.store, []

    def crashing(write):
        def counted(*arguments):
            if len(done) == writes_done:
                raise Crash
            done.append(arguments)
            return write(*arguments)

        return counted

    with monkeypatch.context() as patch, suppress(Crash):
        patch.setattr(store, "run", crashing(store.run))
        patch.setattr(Inputs, "write", crashing(Inputs.write))
        await project.apply()
        pytest.fail("There are fewer writes than this test assumes.")
    await project.start([1, 2, 3, 4, 7])
    assert await project.work_left() == ([], [1], [2, 3, 4, 7])
    assert len((await list_tasks(store, "", START)).withdrawn) == 1


async def test_rows_that_a_script_enqueued_stay_when_the_file_loses_them(project):
    async def enqueue(number):
        with spooled([rows(10)[number]]) as spool:
            await project.queue.backlog.add(spool, 1, None)
            await project.steering.note_enqueued_by_hand(spool.ids())

    await enqueue(9)
    await enqueue(0)
    await project.start(range(4))
    await project.start([3])
    await enqueue(1)
    await project.steering.withdraw((await project.steering.enqueued_by_hand()), "gone")
    assert await project.work_left() == ([], [], [0, 1, 3, 9])


async def test_fewer_epochs_remove_the_waiting_tasks_and_more_bring_them_back(project, caplog):
    await project.start(range(3), "data.epochs=4")
    assert len(await project.queue.work(most=4)) == 4
    [repeated] = [id async for id, row in project.steering.rows() if row.answer == "2"]
    await project.steering.repeat([repeated], 1)
    await project.start(range(3), "data.epochs=1")
    assert "5 waiting tasks are removed" in caplog.text
    assert (await project.work_left())[2] == [2] * 4
    await project.start(range(3), "data.epochs=3")
    assert Counter((await project.work_left())[2]) == {0: 1, 1: 2}
    tasks = await enqueued_tasks(project.queue.store)
    assert (await project.queue.store.counters())["enqueued"] == len(tasks) == 11


async def test_a_run_that_noted_no_inputs_goes_by_its_saved_config(project):
    await project.with_untrained_groups()
    project.config.run_folder.inputs.unlink()
    shutil.copy(project.folder / "reward.py", project.folder / "other.py")
    await project.start([1, 2, 3], "reward.fn=other.py:score")
    assert await project.work_left() == ([], [1], [2, 3])
