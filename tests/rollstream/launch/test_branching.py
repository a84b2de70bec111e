"""Branching from a run that goes on, is refreshed, or has lost its name."""

import shutil
from unittest.mock import AsyncMock

import pytest

from rollstream.common.config_files import load_config, to_toml
from rollstream.launch.branching import Origin, began_at
from rollstream.launch.intake import spooled
from rollstream.pipeline.steering import Steering
from rollstream.pipeline.store import connect
from rollstream.pipeline.tasks import Backlog
from rollstream.schemas.errors import InputError
from rollstream.starting import Start, archive
from rollstream.state import folder, resume
from rollstream.state.checkpoints import Checkpoint, Checkpoints
from rollstream.state.inputs import Inputs, note_inputs, reward_digests
from rollstream.state.progress import Progress
from rollstream.workers.learner.resuming import take_over
from tests.support.queues import rows


@pytest.fixture
def named(tmp_path):
    (tmp_path / "mine.toml").write_text('model.path = "org/model"\ndata.train = ["a.jsonl"]')
    return lambda name, *more: load_config(tmp_path / "mine.toml", [f"run.name={name}", *more])


@pytest.fixture
def without_queue(monkeypatch):
    monkeypatch.setattr(Origin, "_carry_rows", AsyncMock())


def reach(config, step, **state):
    run = config.run_folder
    run_id, settings = folder.ensure_id(run), resume.settings_of(config)
    run.config.write_text(to_toml(config))
    Inputs(set(), reward_digests(config)).write(run)
    Checkpoints(run).commit(Checkpoint(run_id=run_id, step=step, settings=settings, **state), 2)
    return run.checkpoint(step)


async def branch(config, path):
    await Origin(config, path).branch(config)
    return Checkpoints(config.run_folder).latest()


async def test_a_branch_or_a_resume_may_gain_or_drop_a_critic_and_not_swap_it(named, without_queue):
    gae = "learner.advantage=gae", "critic.path=org/critic", "critic.gae_lambda=0.5"
    start = reach(named("old", *gae), 2)
    saved = Checkpoints(named("old").run_folder).latest()
    for today in (named("old"), named("old", *gae[:2], "critic.lr=1")):
        resume.refuse_changes(today, saved)
        replaying = resume.for_replay(today, saved)
        assert replaying.has_critic
        assert replaying.critic == named("old", *gae, "critic.lora_rank=0").critic
    for change in ("critic.path=", "critic.lora_rank=2"):
        with pytest.raises(InputError, match=r"critic\.\w+ cannot change"):
            resume.refuse_changes(named("old", *gae, change), saved)
        with pytest.raises(InputError, match=r"critic\.\w+ = .* A branch needs that"):
            Origin(named("new", *gae, change), start)
    assert "critic" not in (await branch(named("dropped"), start)).settings
    gained = await branch(named("gained", *gae), reach(named("plain"), 2))
    assert gained.settings["critic"] == saved.settings["critic"]


def test_the_weights_under_a_critics_adapter_must_stay(named, tiny_model, other_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    settings = "learner.advantage=gae", "critic.path=base", "critic.lora_rank=2"
    config = named("run", f"model.path={tiny_model}", *settings)
    folder.ensure_id(config.run_folder)
    progress = Progress(config, "train")
    progress.note_base_weights(config)
    resume.refuse_other_base(config, progress.now)
    shutil.copy(other_model / "model.safetensors", base)
    with pytest.raises(InputError, match="the critic's adapter"):
        resume.refuse_other_base(config, progress.now)


async def test_a_branch_knows_its_origin_after_the_old_run_has_gone_on(named, without_queue):
    start = reach(old := named("old"), 2)
    with pytest.raises(InputError, match=r"Raise run\.steps"):
        Origin(named("new", "run.steps=2"), start)
    new, late = await branch(named("new"), start), Origin(named("late"), start)
    later = [reach(old, step) for step in (4, 6)]
    assert not start.exists() and began_at(new, start) and began_at(new, old.folder)
    assert not any(began_at(new, each) for each in (*later, reach(named("other"), 2)))
    with pytest.raises(InputError, match="rotated"):
        await late.branch(named("late"))
    assert not list(named("late").run_folder.checkpoints.iterdir())


async def test_a_branch_gets_an_old_checkpoint_whole_which_is_held_for_it(named, without_queue):
    def train(steps):
        for step in steps:
            with run.history.open("a") as history:
                history.write(f"step {step}\n" * bool(step))
            run.checkpoint(step).mkdir(parents=True)
            (run.checkpoint(step) / "__0_0.distcp").write_text(str(step))
            saved = Checkpoint(run_id=run_id, step=step, trained=8 * step, settings=settings)
            Checkpoints(run).commit(saved, keep=None)

    run = (old := named("old")).run_folder
    run_id, settings = folder.ensure_id(run), resume.settings_of(old)
    train(range(2))
    with Start(origin=run.checkpoint(1)).holding_origin():
        train(range(2, 40))
    assert Checkpoints(run).steps()[:2] == [0, 1]
    for step in Checkpoints(run).steps():
        begun = await branch(new := named(f"from-{step}"), run.checkpoint(step))
        assert (begun.step, begun.trained, begun.spare_steps) == (step, 8 * step, [])
        assert new.run_folder.history.read_text().split()[1::2] == [str(n + 1) for n in range(step)]
        assert (new.run_folder.checkpoint(step) / "__0_0.distcp").read_text() == str(step)
    train([40])
    assert not run.checkpoint(1).exists()


async def test_a_branch_keeps_only_the_pass_rates_that_its_own_reward_gave(named, without_queue):
    start = reach(old := named("old", "reward.fn=exact"), 2)
    assert (await branch(named("same", "reward.fn=exact"), start)).reward_since == 0
    assert (await branch(named("other", "reward.fn=math"), start)).reward_since == 3
    reach(old, 4, reward_since=4)
    assert (await branch(named("before", "reward.fn=exact"), start)).reward_since == 3


async def test_a_branch_gets_the_enqueued_rows_or_is_refused(named, shared_redis, tmp_path):
    url = f"redis.url={shared_redis.url}"
    start = reach(old := named("archived", url), 2)

    async def inbox_files(path, *settings):
        await branch(new := named("new", *settings), path)
        files = list(new.run_folder.inbox.glob("*.rows"))
        shutil.rmtree(new.folder)
        return len(files)

    async with connect(shared_redis.url, "archived") as store:
        with spooled(rows(2)) as spool:
            await Backlog(store).add(spool, 1, None)
        await store.redis.hset(store.key("state"), "owner", "another")
        for settings, cause in (((), "redis.url is not set"), ((url,), "to another run")):
            with pytest.raises(InputError, match=f"{cause}.*name the copy"):
                await inbox_files(start, *settings)
        await store.redis.hset(store.key("state"), "owner", folder.id_of(old.run_folder))
    assert await inbox_files(shutil.copytree(start, tmp_path / "a/b/copy")) == 0
    assert await inbox_files(start, url) == 1
    await archive(old)
    [moved] = old.folder.parent.glob("archived-*")
    assert await inbox_files(moved, url) == 1


async def test_a_branch_keeps_the_drops_and_repeats_of_its_data(named, shared_redis):
    async def start(config, store):
        with spooled(rows(3)) as spool:
            await note_inputs(config, store, spool, refresh=False)
            await Backlog(store).add(spool, config.data.epochs, None)
            return spool.ids_by_source()["default"]

    url = f"redis.url={shared_redis.url}"
    origin = reach(old := named("steered", url, "data.epochs=2"), 2)
    async with connect(shared_redis.url, "steered") as store:
        dropped, repeated, plain = await start(old, store)
        await Steering(store).withdraw([dropped], "dropped")
        await Steering(store).repeat([repeated], 2)
    await branch(new := named("heir", url, "data.epochs=3"), origin)
    async with connect(shared_redis.url, "heir") as store:
        for withdrawn in ({dropped: "dropped"}, {}):
            await start(new, store)
            await take_over(new, Progress(new, "train"), store)
            assert await Steering(store).epochs() == {dropped: 3, repeated: 5, plain: 3}
            assert await Steering(store).withdrawn() == withdrawn
            await Steering(store).repeat([dropped], 0)
