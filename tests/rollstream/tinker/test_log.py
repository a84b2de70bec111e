"""The learner's replay of the log, in this process, where it can end at any chosen moment."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest
from msgspec import convert

from rollstream.pipeline import append_only
from rollstream.pipeline.commands import ClientCommand
from rollstream.processes.process import background
from rollstream.schemas.config import Config, with_settings
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import packed
from rollstream.tinker import operations as tinker
from rollstream.tinker.learner import MOST_ATTEMPTS, TinkerLearner
from rollstream.tinker.sessions import Sessions
from rollstream.workers.learner.service import LearnerService
from tests.support.waiting import until

SPEC = tinker.AdapterSpec(rank=2, alpha=32, seed=0)
DATUM = tinker.Datum(packed("i", [2, 3]), packed("i", [3, 4]), {"weights": packed("f", [1, 1])})
CREATE, STEP = tinker.CreateAdapter(SPEC), tinker.AdamStep(1e-2, 0.9, 0.95, 1e-8, 0, 0)
BACKWARD = tinker.ComputeLoss([DATUM], "cross_entropy", {}, backward=True)


class Died(Exception):
    pass


@pytest.fixture
def config(tmp_path, tiny_model):
    tables = {
        "run": {"dir": str(tmp_path)},
        "model": {"path": str(tiny_model), "dtype": "float32"},
        "learner": {"checkpoint_every": 2},
        "tinker": {"session_timeout": 0.01},
    }
    return convert(tables, Config)


async def new_learner(config, store):
    return TinkerLearner(config, store, await LearnerService.start(config, frozen=True))


@asynccontextmanager
async def running(config, store):
    learner = await new_learner(config, store)
    async with background(learner.run()):
        yield learner


async def submit(commands, client, operations):
    for seq_id, operation in enumerate(operations):
        assert await commands.submit(ClientCommand(client, seq_id, operation), 100)


async def test_a_learner_that_dies_before_each_answer_gives_the_same_results(config, queue):
    commands = tinker.tinker_log(queue.store)
    # One client's checkpoints catch the other with a gradient.
    plans = {"a": [CREATE, BACKWARD, BACKWARD, STEP, BACKWARD], "b": [CREATE, BACKWARD, STEP]}
    plans["b"] += [BACKWARD, STEP, BACKWARD]
    turns = [("a", 0), ("a", 1), *(("b", n) for n in range(6)), ("a", 2), ("a", 3), ("a", 4)]
    async with running(config, queue.store):
        for client, plan in plans.items():
            await submit(commands, f"calm {client}", plan)
        calm = [await commands.result(f"calm {client}", n) for client, n in turns]

    async def die(*_):
        raise Died

    for (client, n), expected in zip(turns, calm, strict=True):
        await commands.submit(ClientCommand(client, n, plans[client][n]), 100)
        doomed = await new_learner(config, queue.store)
        doomed.commands.answer = die
        with pytest.raises(Died):
            await doomed.run()
        async with running(config, queue.store):
            assert await commands.result(client, n) == expected or n == 0
    assert await queue.store.redis.xlen(queue.store.key("commands")) < 2 * len(turns)


async def test_a_request_that_keeps_ending_the_learner_fails_alone(config, queue):
    commands = tinker.tinker_log(queue.store)
    await submit(commands, "greedy", [CREATE, BACKWARD])
    await submit(commands, "other", [CREATE, BACKWARD])

    async def out_of_memory(*_):
        raise Died

    for _ in range(MOST_ATTEMPTS):
        learner = await new_learner(config, queue.store)
        learner.adapters.compute_loss = out_of_memory
        with pytest.raises(Died):
            await learner.run()
    async with running(config, queue.store):
        assert "died 3 times" in (await commands.result("greedy", 1)).error
        assert (await commands.result("other", 1)).output.loss > 0


async def test_a_damaged_checkpoint_costs_only_its_client(config, queue):
    commands, folder = tinker.tinker_log(queue.store), config.run_folder.tinker_checkpoint
    folder.mkdir(parents=True)
    (folder / "notes.txt").touch()
    for client in ("damaged", "whole"):
        await submit(commands, client, [CREATE, BACKWARD, STEP])
    await commands.submit(ClientCommand("damaged", 3, BACKWARD), 100)
    async with running(config, queue.store):
        before = await commands.result("damaged", 3)
    [file] = folder.glob(f"{tinker.id_of('damaged')}-*")
    file.write_bytes(file.read_bytes()[:-64] + b"\1" * 64)
    await commands.submit(ClientCommand("damaged", 4, STEP), 100)
    await commands.submit(ClientCommand("whole", 3, BACKWARD), 100)
    async with running(config, queue.store):
        assert "is damaged" in (await commands.result("damaged", 4)).error
        assert await commands.result("whole", 3) == before
    assert (folder / "notes.txt").exists()


async def test_nothing_is_loaded_onto_replaced_base_weights(config, queue, other_model, tmp_path):
    base = shutil.copytree(config.model.path, tmp_path / "base")
    config = with_settings(config, {"model.path": str(base)})
    sessions, run = Sessions(config, queue.store), tinker.TrainingRun("old", "tiny", SPEC)
    saved = tinker.SavedWeights(tinker.id_of("state"), run, "weights", "state")
    await sessions.runs.add("old", run)
    await submit(sessions.commands, "old", [CREATE, BACKWARD, STEP, tinker.SaveAdapter(saved)])
    async with running(config, queue.store):
        assert not (await sessions.commands.result("old", 3)).error
    shutil.copy(other_model / "model.safetensors", base)
    with pytest.raises(InputError, match="the open client old is training on"):
        await (await new_learner(config, queue.store)).run()
    await sessions.runs.remove("old")
    await submit(sessions.commands, "new", [tinker.CreateAdapter(SPEC, saved.id)])
    async with running(config, queue.store):
        assert "other base weights" in (await sessions.commands.result("new", 0)).error


async def test_a_silent_sessions_clients_are_closed(config, queue):
    sessions = Sessions(config, queue.store)
    model_id = (await sessions.create(None))["session_id"] + ":train:0"
    await sessions.runs.add(model_id, tinker.TrainingRun(model_id, "tiny", SPEC))
    await submit(sessions.commands, model_id, [CREATE])
    async with running(config, queue.store) as learner:
        await until(lambda: learner.clients)
        await asyncio.sleep(config.tinker.session_timeout)
        await sessions.close_silent()
        await until(lambda: not learner.clients)
    assert not await sessions.runs.all()


async def test_a_client_that_was_made_while_its_session_closed_is_closed_too(config, queue):
    sessions = Sessions(config, queue.store)
    await sessions.runs.add("gone:train:0", tinker.TrainingRun("gone:train:0", "tiny", SPEC))
    await submit(sessions.commands, "gone:train:0", [CREATE])
    async with running(config, queue.store) as learner:
        await until(lambda: learner.clients)
        await sessions.close_silent()
        await until(lambda: not learner.clients)
    assert not await sessions.runs.all()


async def test_a_checkpoints_files_stay_until_redis_has_the_next_on_the_disk(
    config, queue, monkeypatch
):
    commands, folder = tinker.tinker_log(queue.store), config.run_folder.tinker_checkpoint
    files_at_sync = []
    monkeypatch.setattr(
        append_only, "sync", lambda _: files_at_sync.append(len(list(folder.iterdir())))
    )
    await submit(commands, "a", [CREATE, *[BACKWARD, STEP] * 4, BACKWARD])
    async with running(config, queue.store):
        await commands.result("a", 9)
    assert files_at_sync == [1, 2] and len(list(folder.iterdir())) == 1
