"""A task that starts again keeps its finished episodes, and gets its recorded turns back."""

import asyncio
import itertools
import signal
from array import array
from contextlib import asynccontextmanager

import psutil
import pytest
import redis

from rollstream.common.config_files import load_config
from rollstream.common.model_files import with_context_length
from rollstream.launch.local_redis import live_url
from rollstream.pipeline import journal as journals
from rollstream.pipeline.tasks import MAX_LOST_ATTEMPTS
from rollstream.rollout.journal import TaskJournal
from rollstream.rollout.protocol import Completion
from rollstream.rollout.sampler import open_sampler
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.rollout import RolloutConfig
from rollstream.schemas.journal import JournalKey
from rollstream.schemas.messages import Routing, Row, Score
from rollstream.workers.rollout import RolloutWorker
from tests.rollout.episodes import END, REWRITING, Script, scripted, user
from tests.support.faults import ready, reply, serving
from tests.support.queues import SERVER
from tests.support.runs import read_jsonl
from tests.support.waiting import until


class Task:
    """One task of three episodes. Each has four turns, and waits before the turn in `held_at`."""

    def __init__(self, queue, model):
        self.queue, self.model = queue, model
        self.requests, self.begun, self.waiting = 0, 0, 0
        self.held_at, self.held, self.observation = [], [], 5

    async def play(self, episode, row):
        held_at, ids = self.held_at.pop(0) if self.held_at else None, [2]
        self.begun += 1
        for turn in range(4):
            if turn == held_at:
                self.waiting += 1
                self.held.append(asyncio.Future())
                await self.held[-1]
            ids += [*(await episode.generate(ids)).token_ids, self.observation]

    async def answer(self, request):
        self.requests += 1
        return reply([6], logprobs=[-self.requests])

    @asynccontextmanager
    async def worker(self, reward=1.0):
        async def score(row, replies):
            return [Score(reward + number, {"part": 0}) for number in range(len(replies))]

        config = Config(
            model=ModelConfig(path=str(self.model)), rollout=RolloutConfig(group_size=3)
        )
        async with (
            serving(self.answer) as url,
            open_sampler(with_context_length(config), score) as sampler,
        ):
            await self.queue.registry.set_server(ready(url))
            sampler.workflow, stop = self.play, asyncio.Event()
            worker = RolloutWorker(config, self.queue.store, sampler)
            self.drain = asyncio.Event()
            running = asyncio.create_task(worker.run(self.drain, stop))
            yield worker
            stop.set()
            await running
            await self.queue.registry.forget_server(url)

    async def interrupt(self, *held_at):
        self.held_at, self.waiting, requests = list(held_at), 0, self.requests
        sampled = sum(4 if each is None else each for each in held_at)
        async with self.worker() as worker:
            await until(lambda: self.requests == requests + sampled)
            await until(lambda: self.waiting == sum(each is not None for each in held_at))
            await until(lambda: len(worker.sampler.gateway.episodes) == self.waiting)

    async def finish(self, reward=1.0):
        async with self.worker(reward):
            [group] = (await until(lambda: self.queue.batch(1))).groups
        assert not await self.stored()
        return group

    async def stored(self):
        return await self.queue.store.redis.keys(self.queue.store.key("episodes:*"))


@pytest.fixture
async def task(queue, tiny_model):
    await queue.add([Row("1")])
    await queue.open(tasks=0, window=1)
    await queue.registry.forget_server(SERVER)
    return Task(queue, tiny_model)


def logprobs(group):
    stored = (each.logprobs for made in group.trajectories for each in made.segments)
    return sorted(-value for value in array("f", b"".join(stored)) if value)


async def test_a_stop_loses_no_turn_and_no_finished_episode_is_played_again(task):
    await task.interrupt(None, 3, 1)
    group = await task.finish()
    assert (task.requests, task.begun, group.wasted) == (12, 5, {})
    assert logprobs(group) == list(range(1, 13))


async def test_a_recorded_reply_is_not_given_to_another_context(task):
    await task.interrupt(3, 3, 3)
    task.observation = 7
    group = await task.finish()
    assert (task.requests, group.wasted) == (9 + 9, {"restart": 6})


@pytest.mark.parametrize(("redo", "requests"), [("scoring", 12), ("sampling", 8 + 12)])
async def test_records_outlive_a_change_of_the_reward_but_not_of_the_workflow(task, redo, requests):
    await task.interrupt(None, 3, 1)
    await task.queue.log.take_back(redo)
    group = await task.finish(reward=5)
    assert (task.requests, group.trajectories[0].reward) == (requests, 5)


async def test_a_rebuilt_queue_keeps_no_record(task):
    await task.interrupt(1, 1, 1)
    assert await task.stored()
    await task.queue.log.rebuild({}, 0)
    assert not await task.stored()


def journal_with_a_turn():
    journal = TaskJournal()
    journal.begin_try(0).add(b"request", Completion([6]), None)
    return journal.unsaved


def a_turn_of(lease, forgives=False):
    return journals.Changes(lease, journal_with_a_turn(), forgives)


async def test_an_episode_of_thousands_of_turns_is_recorded_and_cleared(queue):
    await queue.open(tasks=1, window=1)
    [lease], [turn] = await queue.claim(), journal_with_a_turn().values()
    for record, left in (turn, 4500), (None, 0):
        records = {JournalKey(0, number): record for number in range(4500)}
        changes = journals.Changes(lease, records, False)
        await journals.save(queue.store, queue.worker.worker, [changes])
        assert len(await journals.load(queue.store, lease)) == left


async def test_an_episode_that_ends_after_sigterm_is_played_again_from_its_turns(task):
    task.held_at = [None, 3, 1]
    async with task.worker() as worker:
        await until(lambda: task.requests == 8 and len(worker.sampler.gateway.episodes) == 2)
        task.drain.set()
        await until(lambda: worker._draining)
        task.held[0].set_result(None)
        await until(lambda: len(worker.sampler.gateway.episodes) == 1)
    await task.finish()
    assert (task.requests, task.begun) == (12, 5)


async def test_only_the_holder_of_a_lease_records(queue):
    await queue.open(tasks=1, window=1)
    [lease] = await queue.claim()
    await journals.save(queue.store, "another", [a_turn_of(lease)])
    assert not await journals.load(queue.store, lease)
    await journals.save(queue.store, queue.worker.worker, [a_turn_of(lease)])
    assert await journals.load(queue.store, lease) == journal_with_a_turn()
    assert not await journals.load(queue.store, lease._replace(lost_attempts=journals.MOST_CRASHES))


async def test_a_task_that_gets_further_is_never_set_aside_for_its_lost_workers(queue):
    await queue.open(tasks=1, window=1)
    queue.worker.milliseconds, lost = 0, []
    for _ in range(MAX_LOST_ATTEMPTS + 1):
        [lease] = await until(queue.claim)
        lost.append(lease.lost_attempts)
        await journals.save(queue.store, queue.worker.worker, [a_turn_of(lease, forgives=True)])
    assert lost == [0] + [1] * MAX_LOST_ATTEMPTS


def test_only_a_turn_beyond_all_earlier_attempts_is_progress():
    journal = TaskJournal(journal_with_a_turn())
    turns = journal.begin_try(0)
    turns.add(b"another", Completion([7]), None)
    assert journal.unsaved and not journal.has_advanced
    turns.add(b"next", Completion([7]), None)
    assert journal.has_advanced


def test_a_turn_stores_only_the_experts_and_image_tokens_that_are_new():
    journal = TaskJournal()
    turns, sampled = journal.begin_try(0), []
    for length in (100, 104, 108):
        routing = Routing(1, 1, 1, bytes(range(length)))
        made = Completion([6], routing=routing, expanded_prompt=bytes(range(length)))
        turns.add(b"%d" % length, made, routing)
        sampled.append(made)
    assert [len(each.routing.ids) for each in journal.unsaved.values()] == [100, 4, 4]
    again = TaskJournal(journal.unsaved).begin_try(0)
    assert again.replay(b"104", []) is None  # It builds on a turn that has not come.
    for made in sampled:
        request = b"%d" % len(made.expanded_prompt)
        assert again.replay(request, []) == made
        again.add(request, made, made.routing)


async def test_tool_calls_have_the_same_ids_again_so_that_the_context_is_the_same():
    template = REWRITING.replace("~ m.role ~", "~ m.role ~ (m.tool_call_id or '') ~")
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>' + END
    tools, script = [{"type": "function", "function": {"name": "add"}}], Script(call)
    journal, stopping, runs = TaskJournal(), asyncio.Event(), itertools.count()

    async def workflow(episode, row):
        messages = [user("Hi")]
        for _ in range(3):
            messages.append(await episode.chat(messages, tools))
            call_id = messages[-1]["tool_calls"][0]["id"]
            messages.append({"role": "tool", "tool_call_id": call_id, "content": "2"})
        if not next(runs):
            stopping.set()
            await asyncio.Future()

    async with scripted(script, template) as rig:
        first = asyncio.create_task(rig.roll_out(workflow, journal=journal))
        await stopping.wait()
        first.cancel()
        await asyncio.wait([first])
        group = await rig.roll_out(workflow, journal=TaskJournal(journal.unsaved))
    assert len(script.requests) == 3
    script.check(group.trajectories[0])


GATED = """
import asyncio, json, os, random

async def play(episode, row):
    messages = episode.prompt
    for turn in range(6):
        while turn == 4 and not os.path.exists("open"):
            await asyncio.sleep(0.05)
        reply = await episode.turn(messages)
        with open("turns.jsonl", "a") as file:
            print(json.dumps([turn, *reply.completion.logprobs]), file=file)
        messages += [reply.message, {"role": "user", "content": "1"}]
    return random.random()
"""


@pytest.mark.long
def test_turns_outlive_a_killed_worker_and_a_stop(tiny_run):
    run = tiny_run(
        rows=2,
        run={"lease": 2, "save_rollouts": "tokens"},
        rollout={"workflow": "gated.py:play", "group_size": 2},
        learner={"groups_per_step": 2},
    )
    folder = run.config.parent
    (folder / "gated.py").write_text(GATED)

    def seen(count):
        return len(turns := read_jsonl(folder / "turns.jsonl")) >= count and turns

    def recorded():
        with redis.from_url(live_url(load_config(run.config, run.overrides))) as client:
            return sum(map(client.hlen, client.keys("*:episodes:*")))

    training = run.start()
    first = run.wait(lambda: seen(16))
    run.wait(lambda: recorded() == 16)
    psutil.Process(run.pids("rollout")[0]).kill()
    run.wait(lambda: seen(32))
    training.send_signal(signal.SIGINT)
    run.finish(training, code=1)
    (folder / "open").touch()
    run.finish(run.start())
    early = [turn for turn in seen(56) if turn[0] < 4]
    assert sorted(early) == sorted(3 * first)
    [step] = run.metrics()
    assert (step["trained_tokens"], step["wasted_tokens"]) == (24, 0)
    assert step["logprob_gap"] < 1e-3
