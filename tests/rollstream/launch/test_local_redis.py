"""A run's own Redis, and the embedded queue that takes its place."""

import asyncio
import os
import shutil
import signal
import stat
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import redis

from rollstream.common.config_files import load_config
from rollstream.launch import intake, local_redis
from rollstream.launch.local_redis import check_queue, own_redis, redis_program
from rollstream.monitor.status import status_of
from rollstream.pipeline import append_only, commands
from rollstream.pipeline.steering import Steering
from rollstream.pipeline.store import connect
from rollstream.processes.children import Supervisor
from rollstream.processes.process import background
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.messages import Failure, Row
from tests.support.needs import missing
from tests.support.queues import Queue, group, rows
from tests.support.runs import tiny_config

BOTH = ["embedded", "redis"]


@pytest.fixture
def config(tmp_path):
    return load_config(tiny_config(tmp_path, tmp_path / "model", rows=1, run={"dir": "run"}))


@pytest.fixture
def use(monkeypatch):
    """`use(kind)`: as if redis-server were installed or removed. A path names the program."""

    def choose(kind):
        programs = {"embedded": lambda: None, "redis": lambda: redis_program() or missing("Redis")}
        program = programs.get(kind, lambda: str(kind))()
        monkeypatch.setattr(local_redis, "redis_program", lambda: program)

    return choose


@asynccontextmanager
async def started(config, *, killed=False):
    async with (
        Supervisor(config.run, config.run_folder) as supervisor,
        own_redis(config, supervisor, shared=True) as server,
    ):
        async with connect(server.url, config.run.name) as store:
            yield Queue(store)
        if killed:
            os.kill(server.pid, signal.SIGKILL)
            await supervisor.kill(server)


async def keep_busy(queue):
    """Leaves tasks in every state, and keys of every type."""
    await queue.add(rows(30), epochs=2)
    await queue.start_learner()
    await queue.serve(0, 0, window=12)
    await queue.work(most=4)
    batch = await queue.batch(2)
    await queue.log.trim(await queue.log.new_checkpoint_id(), batch.position)
    failing, released, renewed, *_ = await queue.claim(5)
    await queue.worker.commit(failing, Failure(failing.task.id, failing.task.row, "a\r\nreason"))
    await queue.worker.release([released.id])
    await queue.worker.renew([renewed.id])
    steering = Steering(queue.store)
    ids = sorted(await steering.epochs())
    await steering.withdraw(ids[:3], "dropped")
    await steering.repeat(ids[3:6], 1)
    await steering.favour(ids[6:9])
    client, key = queue.store.redis, queue.store.key
    await client.xdel(key("emptied"), await client.xadd(key("emptied"), {"*": "*"}))
    await client.rpush(key("popped"), "a", "b")
    await client.blpop(key("popped"), 1)
    await client.set(key("expired"), 1, px=1)
    await asyncio.sleep(0.01)
    assert await client.set(key("expired"), 2, nx=True, ex=3600)


async def contents(store):
    client, found = store.redis, {}

    async def stream(key):
        state = [await client.xrange(key), (await client.xinfo_stream(key))["last-generated-id"]]
        for each in await client.xinfo_groups(key):
            leases = await client.xpending_range(key, each["name"], "-", "+", 99)
            state += [lease | {"time_since_delivered": 0} for lease in leases]
            state.append(each["last-delivered-id"])
        return state

    readers = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"zset": lambda key: client.zrange(key, 0, -1, withscores=True),
        b"stream": stream,
    }
    for key in await client.keys():
        found[key] = await readers[await client.type(key)](key), await client.ttl(key) > 0
    return found


@pytest.mark.parametrize("first", BOTH)
@pytest.mark.parametrize("second", BOTH)
async def test_the_queue_is_the_same_after_a_kill_whichever_program_comes_next(
    config, use, first, second
):
    use(first)
    async with started(config, killed=True) as queue:
        await keep_busy(queue)
        before = await contents(queue.store)
    assert len(before) > 15
    use(second)
    async with started(config) as queue:
        assert await contents(queue.store) == before
        if second == "redis":
            await queue.store.redis.bgrewriteaof()
            while (await queue.store.redis.info("persistence"))["aof_rewrite_in_progress"]:
                await asyncio.sleep(0.01)
    use(first)
    async with started(config) as queue:
        assert await contents(queue.store) == before


async def test_a_script_that_was_cut_off_in_the_file_has_no_effect(config, use):
    use("embedded")
    async with started(config, killed=True) as queue:
        await queue.open(tasks=2, window=2)
        first, _ = await queue.claim()
        before = await contents(queue.store)
        await queue.worker.commit(first, group(first.task))
    [file] = append_only.files_in(config.run_folder.redis)
    os.truncate(file, file.stat().st_size - 3)
    async with started(config) as queue:
        assert await contents(queue.store) == before


async def test_a_damaged_file_is_refused_and_left_as_it_is(config, use):
    use("embedded")
    async with started(config) as queue:
        await queue.add(rows(3))
    [file] = append_only.files_in(config.run_folder.redis)
    damaged = file.read_bytes().replace(b"*1\r\n$4\r\nEXEC", b"\0" * 12, 1)
    file.write_bytes(damaged)
    with pytest.raises(RollstreamError, match=r"appendonly\.aof is damaged"):
        async with started(config):
            pass
    assert file.read_bytes() == damaged


async def test_the_embedded_queue_keeps_its_file_small_and_takes_large_values(config, use):
    use("embedded")
    value = os.urandom(9 << 20)
    async with started(config, killed=True) as queue:
        for number in range(8):
            await queue.store.redis.hset("large", mapping={"value": value, "number": number})
    [file] = append_only.files_in(config.run_folder.redis)
    assert file.stat().st_size < 3 * len(value)
    async with started(config) as queue:
        assert await queue.store.redis.hmget("large", "number", "value") == [b"7", value]


def open_to_others(folder):
    paths = (folder, *folder.rglob("*"))
    return [path for path in paths if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]


@pytest.mark.parametrize("kind", BOTH)
async def test_only_the_owner_gets_at_the_queue(config, use, kind):
    use(kind)
    folder = config.run_folder.redis
    folder.mkdir(parents=True)
    (folder / append_only.FILE).touch()
    (folder / append_only.FILE).chmod(0o644)
    async with started(config) as queue:
        await queue.add(rows(1))
        port = queue.store.redis.connection_pool.connection_kwargs["port"]
        for password in (None, "wrong"):
            with (
                redis.Redis("127.0.0.1", port, password=password) as stranger,
                pytest.raises(redis.AuthenticationError),
            ):
                stranger.keys()
        assert config.run_folder.redis_url.exists()
        assert not open_to_others(folder)
    assert not open_to_others(folder)


@pytest.mark.parametrize("killed", [False, True])
async def test_rows_enqueued_where_redis_is_installed_reach_an_embedded_queue_and_stay(
    config, use, killed
):
    use("embedded")
    async with started(config, killed=killed) as queue:
        await queue.open(tasks=5, window=2)
        await queue.claim()
        use("redis")
        with intake.spooled([Row("one more")]) as spool:
            await intake.enqueue(config, spool, 3, close=True)
    use("embedded")
    counts = (await status_of(config, may_start_redis=True)).queue
    assert (counts.enqueued, counts.waiting, counts.leased, counts.closed) == (8, 8, 0, True)
    assert (await status_of(config)).queue == counts


async def test_a_queue_that_the_first_release_left_opens_without_redis(config, use, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "released/format-1.tar.gz", tmp_path / "old")
    found = []
    for kind in BOTH:
        shutil.rmtree(config.folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old/run/redis", config.run_folder.redis)
        use(kind)
        async with started(config) as queue:
            held = await contents(queue.store)
            found.append({key: value for key, (value, expires) in held.items() if not expires})
    assert found[0] == found[1] and len(found[0]) > 10


def store_snapshot(config, start):
    manifest = config.run_folder.redis / append_only.MANIFEST
    manifest.parent.mkdir(parents=True)
    manifest.write_text("file appendonly.aof.1.base.rdb seq 1 type b\n")
    manifest.with_name("appendonly.aof.1.base.rdb").write_bytes(start + b"\xfe\0" + bytes(300))


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize(
    ("start", "writer"),
    [
        (b"REDIS0099\xfa\x09redis-ver\x0699.0.1", "Redis 99.0.1"),
        (b"VALKEY999\xfa\x0avalkey-ver\x0699.0.1", "Valkey 99.0.1"),
    ],
)
async def test_files_of_a_newer_program_are_refused_with_its_name(config, use, kind, start, writer):
    use(kind)
    store_snapshot(config, start)
    with pytest.raises(InputError, match=f"{writer} wrote"):
        async with started(config):
            pass


@pytest.mark.parametrize(
    ("version", "message"),
    [("6.0.16", "needs Redis 6.2 or later.*conda install"), ("6.2.6", "Redis 7 or later wrote")],
)
async def test_a_program_that_is_too_old_is_refused_before_it_starts(
    config, use, tmp_path, version, message
):
    program = tmp_path / "redis-server"
    program.write_text(f"#!/bin/sh\necho Redis server v={version} sha=00000000:0\n")
    program.chmod(0o700)
    use(program)
    store_snapshot(config, b"")
    with pytest.raises(InputError, match=message):
        await check_queue(config, on_gpus=False)
    with pytest.raises(InputError, match=message):
        async with started(config):
            pass


async def test_a_run_on_gpus_needs_real_redis(config, use):
    use("embedded")
    assert await check_queue(config, on_gpus=False) == []
    with pytest.raises(InputError, match=r"on GPUs needs Redis.*conda install"):
        await check_queue(config, on_gpus=True)
    use("redis")
    assert await check_queue(config, on_gpus=True) == []


async def test_a_sessions_commands_run_once_and_in_order_through_kills_of_the_embedded_queue(
    config, use, monkeypatch
):
    """Commands are all that `sft` and a `TrainController` keep in the queue."""
    use("embedded")
    monkeypatch.setattr(commands, "PART_BYTES", 16)
    executed, kills = [], {3: 0, 6: 0.002, 9: 0.01}

    async def learn(log):
        async for logged in log.receive():
            executed.append(number := logged.command.operation.version)
            if number == 12:
                os.kill(server.pid, signal.SIGKILL)
            await log.answer(logged, commands.CommandResult({"number": number}))

    async with (
        Supervisor(config.run, config.run_folder) as supervisor,
        own_redis(config, supervisor, shared=False) as server,
        connect(server.url, config.run.name, 30) as store,
        background(learn(commands.controller_log(store))),
    ):
        for number in range(15):
            if number in kills:
                asyncio.get_running_loop().call_later(kills[number], os.kill, server.pid, 9)
            result = await commands.controller_log(store).call(commands.Publish(number))
            assert result.metrics == {"number": number}
            while len(supervisor.restarted) < sum(each <= number for each in kills):
                await asyncio.sleep(0.01)
            await store.redis.ping()
    assert executed == list(range(15)) and len(supervisor.restarted) == 4


async def test_a_live_queue_is_not_opened_again_where_its_lock_does_not_show(config):
    run = config.run_folder
    async with (
        Supervisor(config.run, run) as supervisor,
        own_redis(config, supervisor, shared=True, host="127.0.0.2") as server,
    ):
        await local_redis.refuse_unseen_redis(config)
        run.lock("redis").unlink()  # As under Lustre's localflock, a new lock on it is free.
        with pytest.raises(InputError, match=r"live on 127\.0\.0\.2"):
            async with intake.open_run(config, "write"):
                pass
        assert run.redis_url.read_text() == server.url
    run.redis_url.write_text(server.url)  # As a killed job leaves it.
    async with intake.open_run(config, "write"):
        pass
