"""Admission of episodes by the room in the servers' caches."""

import asyncio
import random
from array import array
from collections import OrderedDict
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from rollstream.pipeline.store import connect
from rollstream.processes.process import Heartbeat, background
from rollstream.rollout import caches
from rollstream.rollout.caches import BLOCK, CacheAdmission, Room
from rollstream.rollout.protocol import Completion
from rollstream.rollout.router import Router
from rollstream.rollout.sampler import GroupSampler
from rollstream.workers.sampling import watch_episodes
from tests.rollout.episodes import Script, chat_for, rig_at, scripted
from tests.support.faults import ready, reply, serving
from tests.support.waiting import until


def server(url, blocks, state="ready"):
    return replace(ready(url), cache_tokens=blocks * BLOCK, state=state)


def context(*blocks):
    """Each number stands for a block of that token."""
    return array("i", [token for token in blocks for _ in range(BLOCK)])


class Line:
    """Episodes in the order of their names' first use."""

    def __init__(self, *servers):
        self.router = Router()
        self.admission = CacheAdmission(self.router)
        self.router.update(servers)
        self.rooms, self.stacks, self.tasks = {}, {}, []

    async def _turn(self, room, ids):
        async with self.admission.turn(room, ids) as own, self.router.route(own, 1, 60) as chosen:
            return chosen.url

    async def turn(self, name, *blocks):
        """A task for the URL that it goes to. It is done if the turn did not have to wait."""
        if name not in self.rooms:
            self.stacks[name] = ExitStack()
            self.rooms[name] = self.stacks[name].enter_context(self.admission.room(name[0]))
        self.tasks.append(asyncio.create_task(self._turn(self.rooms[name], context(*blocks))))
        await settle()
        return self.tasks[-1]

    async def end(self, name):
        self.stacks.pop(name).close()
        await settle()


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_an_episode_keeps_its_room_through_a_tool_and_the_oldest_gets_it_next():
    line = Line(server("A", 10))
    assert (await line.turn("a", 1, 1, 1, 1, 1)).done()
    second, third = await line.turn("b", 2, 2, 2, 2, 2), await line.turn("c", 3, 3, 3)
    assert (await line.turn("a", 1, 1, 1, 1, 1, 1)).done()
    assert not second.done() and not third.done()
    await line.end("a")
    assert second.done() and not third.done()


async def test_a_shared_prefix_counts_once():
    line = Line(server("A", 10))
    turns = [await line.turn(name, 1, 1, 1, 1, 2 + i) for i, name in enumerate("abcd")]
    assert [each.done() for each in turns] == [True, True, True, False]


async def test_the_youngest_makes_way_for_an_episode_that_grows():
    line = Line(server("A", 10))
    for i, name in enumerate("abc"):
        assert (await line.turn(name, i, i)).done()
    assert (await line.turn("a", *[0] * 6)).done()
    assert (await line.turn("b", 1, 1)).done()
    assert not (await line.turn("c", 2, 2)).done()


@pytest.mark.parametrize(("lengths", "admitted"), [([4], 7), ([0, 0, 0, 16], 1)])
async def test_a_reply_takes_the_room_of_its_mean_length_over_time(lengths, admitted):
    line = Line(server("A", 21))
    for blocks in lengths * 200:
        sampled = Completion([5] * (BLOCK * blocks))
        line.admission.note_reply(Room(0, "", ""), context(), sampled)
    assert sum([(await line.turn(name)).done() for name in "abcdefghi"]) == admitted


async def test_an_episode_larger_than_the_cache_runs_alone():
    line = Line(server("A", 2))
    assert (await line.turn("a", 1, 1, 1)).done() and (await line.turn("a", 1, 1, 1, 1)).done()
    assert not (await line.turn("b", 2)).done()


async def test_a_slow_tool_loses_its_room_and_slow_tools_are_given_none(monkeypatch):
    monkeypatch.setattr(caches, "HOLD_SECONDS", 0.01)
    monkeypatch.setattr(caches, "SMOOTHING", 1)
    line = Line(server("A", 2))
    await line.turn("a", 1)
    assert await (await line.turn("b", 2)) == "A"
    await (await line.turn("a", 1))
    assert line.rooms["a"].cache is None


async def test_a_group_stays_together_while_it_fits_and_others_go_where_there_is_room():
    line = Line(server("A", 10), server("B", 10))
    names = "a1", "a2", "b1", "a3", "a4"
    first, *others = [(await line.turn(name, i, i)).result() for i, name in enumerate(names)]
    assert [each == first for each in others] == [True, False, True, False]


async def test_episodes_follow_the_servers_and_share_them_with_other_workers():
    line = Line(server("A", 4))
    line.admission.set_share(0.5)
    await line.turn("a", 1)
    waiting = await line.turn("b", 2)
    assert not waiting.done()
    line.router.update([server("A", 4), server("B", 4)])
    assert await waiting == "B"
    line.router.update([server("A", 4, "down"), server("B", 4)])
    moving = await line.turn("a", 1)
    assert not moving.done()
    await line.end("b")
    assert moving.result() == "B"


async def test_nothing_waits_where_a_caches_size_is_unknown():
    line = Line(server("A", 1))
    await line.turn("a", 1)
    waiting = await line.turn("b", 2)
    line.router.update([server("A", 1), server("B", 0)])
    await waiting
    assert (await line.turn("c", 3)).done()


@pytest.mark.parametrize("seed", range(5))
async def test_whatever_is_cancelled_every_other_turn_runs_and_no_room_is_left(seed):
    dice, line = random.Random(seed), Line(server("A", 6), server("B", 9))
    for _ in range(300):
        name = f"{dice.randrange(4)}{dice.randrange(4)}"
        if dice.random() < 0.2 and line.tasks:
            dice.choice(line.tasks[-9:]).cancel()
        elif dice.random() < 0.05:
            line.router.update([server("A", 6, dice.choice(["ready", "down"])), server("B", 9)])
        else:
            await line.turn(name, *dice.choices(range(2), k=dice.randrange(5)))
    while line.stacks:
        await settle()
        await line.end(next(name for name in line.stacks if not line.rooms[name].requests))
    assert all(each.cancelled() or each.result() for each in line.tasks)
    assert not any(each.used or each.rooms for each in line.admission._caches.values())
    assert not line.admission.waiting


async def blocks_computed_again(reported):
    """Sixteen episodes play on a server that keeps the 40 most recently used blocks."""
    cache, computed, dice = OrderedDict(), [], random.Random(0)

    async def generate(http):
        ids = (await http.json())["token_ids"]
        for end in range(len(ids) // BLOCK * BLOCK, 0, -BLOCK):
            if not cache.pop(key := hash(tuple(ids[:end])), False):
                computed.append(key)
            cache[key] = True
        while len(cache) > 40:
            cache.popitem(last=False)
        return reply([5])

    async def agent(episode, row):
        ids = []
        for _ in range(10):
            ids += dice.choices(range(100, 999), k=BLOCK)
            ids += (await episode.generate(ids)).token_ids

    async with serving(generate) as url, rig_at(url, chat_for(), 2048, group_size=16) as rig:
        rig.client.router.update([server(url, reported)])
        assert [len(each.turns) for each in await rig.sample(agent)] == [10] * 16
    return len(computed) - len(set(computed))


async def test_whole_episodes_are_seldom_evicted():
    assert await blocks_computed_again(40) < await blocks_computed_again(0) / 4


async def test_a_worker_takes_its_share_of_the_cache_and_says_who_waits(redis_server):
    finish = asyncio.Event()

    async def agent(episode, row):
        await episode.generate([random.randrange(100, 40000) for _ in range(BLOCK)])
        await finish.wait()

    async with (
        scripted(Script([5]), group_size=4) as rig,
        connect(redis_server.url, "demo") as store,
    ):
        ours, other = Heartbeat(store, 9, "rollout"), Heartbeat(store, 9, "evaluator", pid=1)
        other.process.episodes_in_tools = 4
        await other.beat()
        rig.client.router.update([server(next(iter(rig.client.router.servers)), 6)])
        rig.client.caches.set_share(0.001)
        watching = watch_episodes(GroupSampler(rig.gateway, None, rig.config), ours)
        playing = asyncio.create_task(rig.sample(agent))
        await until(lambda: len(rig.client.caches.waiting) == 3)
        async with background(watching):
            await until(lambda: ours.process.episodes_without_room == 2)
            finish.set()
            assert len(await playing) == 4


async def test_a_server_that_turns_admission_off_is_named_once(caplog):
    caplog.set_level("INFO")
    line = Line(server("http://sized", 1), server("http://silent", 0))
    for name in "ab":
        await (await line.turn(name, 1, 2, 3))
    assert caplog.text.count("http://silent gives no size") == 1 and "//sized" not in caplog.text
