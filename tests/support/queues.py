"""A run's queue with nothing attached, for tests that play the workers and the learner."""

import subprocess
import sys
import time
import uuid
from array import array
from contextlib import suppress
from types import SimpleNamespace

import pytest
import redis

from rollstream.launch.intake import spooled
from rollstream.learner.batch import is_usable, oldest_version
from rollstream.pipeline.deadlines import AgeBound
from rollstream.pipeline.log import START, BatchReader, LearnerQueue
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import connect
from rollstream.pipeline.tasks import Backlog, Leases
from rollstream.processes.children import free_port
from rollstream.schemas.messages import (
    Group,
    Label,
    Process,
    Row,
    Segment,
    Server,
    Trajectory,
    Weights,
)
from tests.support.runs import RedisServer

SERVER = "http://127.0.0.1:1"


def rows(count, source="default"):
    return [Row(f"prompt {index}", str(index), source=source) for index in range(count)]


def group(task, version=0, filtered=False):
    segment = Segment(
        array("i", [2, 3]).tobytes(), 1, array("f", [-1]).tobytes(), array("i", [version]).tobytes()
    )
    trajectories = [Trajectory([segment], "3", 1, reward=reward) for reward in (0.0, 1.0)]
    return Group(task.id, task.row, trajectories, filtered)


class Queue:
    def __init__(self, store):
        self.store = store
        self.backlog = Backlog(store)
        self.registry = Registry(store)
        self.worker = Leases(store, 60)
        self.log = None
        self.judged = []

    async def add(self, rows, epochs=1, seed=None):
        with spooled(rows) as spool:
            return await self.backlog.add(spool, epochs, seed)

    async def start_learner(self, stamp="", position=START):
        self.log = LearnerQueue(self.store, self.log.incarnation + 1 if self.log else 1)
        self.reader = BatchReader(self.log, position)
        await self.registry.beat(Process("scorer", 1, "host"), 3600)
        await self.store.redis.delete(self.store.key("grace"))
        return await self.log.begin("run", stamp)

    async def serve(self, version, trained, window):
        """Publishes a version, and says that the one server has it."""
        await self.log.publish(version, trained, window)
        weights = Weights(Label(self.log.incarnation, version), trained)
        assert await self.registry.set_server(Server(SERVER, "ready", weights))

    async def open(self, tasks, window):
        await self.add(rows(tasks))
        await self.start_learner()
        await self.serve(0, 0, window)

    async def claim(self, most=1000):
        return (await self.worker.claim(most)).leases

    async def work(self, version=0, most=1000):
        leases = await self.claim(most)
        for lease in leases:
            assert await self.worker.commit(lease, group(lease.task, version))
        return [lease.task.id for lease in leases]

    async def batch(self, groups, version=0, max_staleness=None, *, is_replay=False):
        def usable(each):
            return is_usable(each, version, max_staleness)

        bound = None
        if max_staleness is not None and not is_replay:
            bound = AgeBound(version - max_staleness, oldest_version)
        async for _, outcome, entry in self.reader.fill(groups, usable, 0, bound):
            self.judged.append((outcome, entry.task_id))
        return self.reader.take()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis")).start("--appendonly", "no")
    yield server
    server.kill()


@pytest.fixture(scope="session")
def shared_embedded(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("embedded"), free_port()
    (folder / "settings").write_text(f"bind 127.0.0.1\nport {port}\nrequirepass secret\n")
    url = f"redis://:secret@127.0.0.1:{port}"
    command = [
        sys.executable,
        "-P",
        "-m",
        "rollstream.pipeline.embedded_redis",
        folder / "settings",
    ]
    with subprocess.Popen([*command, "--dir", folder]) as process, redis.from_url(url) as client:
        while process.poll() is None:
            with suppress(redis.ConnectionError):
                client.ping()
                break
            time.sleep(0.02)
        yield SimpleNamespace(url=url)
        process.kill()


@pytest.fixture(params=["embedded", "redis"])
async def queue(request):
    url = request.getfixturevalue(f"shared_{request.param}").url
    async with connect(url, uuid.uuid4().hex) as store:
        yield Queue(store)
