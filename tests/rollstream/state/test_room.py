"""Which older checkpoints a run keeps by default, and how they give way on a disk that fills."""

import asyncio
import errno
import math
import os
import random
import shutil
from itertools import pairwise
from types import SimpleNamespace

import pytest

from rollstream.schemas.config import Config, RunConfig
from rollstream.schemas.errors import RestartError, RollstreamError
from rollstream.state import progress, room
from rollstream.state.checkpoints import Checkpoints, reading
from rollstream.state.checksums import checksums
from rollstream.state.progress import Progress

GIB = 2**30


class Disk:
    """A disk of sparse files, which fails a write as a full one or a quota would."""

    def __init__(self, root):
        self.root, self.size, self.quota, self.others = root, 10**6 * GIB, math.inf, 0

    def used(self):
        return sum(each.stat().st_size for each in self.root.glob("*/checkpoints/*/*.distcp"))

    def free(self):
        return self.size - self.used() - self.others

    async def write(self, file, size):
        if size > self.free() or self.used() + size > self.quota:
            number = errno.ENOSPC if size > self.free() else errno.EDQUOT
            raise OSError(number, os.strerror(number), str(file))
        file.parent.mkdir(exist_ok=True)
        file.touch()
        written = checksums([file])
        os.truncate(file, size)
        return written


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = Disk(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk.free()))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(Checkpoints, "verify", lambda *_, **__: b"")  # It would read every byte.
    return disk


class Trained:
    def __init__(self, disk, name="run", size=GIB, **learner):
        self.config = Config(run=RunConfig(dir=str(disk.root / name))).with_learner(**learner)
        self.disk, self.size, self.progress = disk, size, Progress(self.config, "train")
        self.saved, self.restarts = self.progress.checkpoints, 0

    async def reach(self, *steps):
        async def begin_save(folder):
            return self.disk.write(folder / "__0_0.distcp", self.size)

        for step in steps:
            while self.progress.saved.step < step:
                self.progress.now.step = step
                try:
                    await (await self.progress.begin_checkpoint(self.config, begin_save))
                except RestartError:
                    self.progress, self.restarts = Progress(self.config, "train"), self.restarts + 1
        return self.saved.steps()


@pytest.mark.parametrize("seed", range(3))
async def test_every_step_has_a_checkpoint_within_half_its_age_and_few_are_kept(disk, seed):
    run, rng, written = Trained(disk), random.Random(seed), [0]
    for _ in range(70):
        # Stops and a long log bring checkpoints out of turn.
        written.append(now := written[-1] + rng.choice([25, 25, 25, rng.randint(1, 25)]))
        kept = await run.reach(now)
        assert kept[0] == 0 and kept[-2:] == written[-2:]
        for before, after in pairwise(kept):
            were_neighbours = written[written.index(before) + 1] == after
            assert were_neighbours or after - before <= (now - after) / 2
    assert len(kept) <= 18


@pytest.mark.parametrize("seed", range(4))
async def test_runs_on_one_disk_keep_to_their_share_and_never_lack_room(disk, seed):
    rng = random.Random(seed)
    runs = [Trained(disk, name, rng.randint(1, 9) * GIB) for name in "abc"]
    least = sum(2 * each.size for each in runs) + max(each.size for each in runs) + GIB
    disk.size, had_spare = 6 * least, False
    for _ in range(60):
        run = rng.choice(runs)
        # Other programs take any of the room that this run could do without.
        disk.others = rng.randint(0, max(0, disk.size - disk.used() - run.size))
        disk.others *= rng.random() < 0.2
        kept = await run.reach(run.progress.now.step + 25)
        spare = (len(kept) - 3) * run.size
        assert spare <= max(0, (disk.free() + spare - 2 * run.size - GIB) / 4)
        had_spare |= spare > 0
    assert had_spare and sum(each.restarts for each in runs) == 0


async def test_a_few_checkpoints_are_spread_over_the_whole_run(disk):
    disk.size = 22 * GIB
    start, *older, _, _ = await Trained(disk).reach(*range(25, 2001, 25))
    assert start == 0 and len(older) == 4
    assert all(b - a <= 3 * (2000 - b) for a, b in pairwise([0, *older, 1975][:-1]))


async def test_a_number_that_the_user_set_is_all_that_is_kept(disk):
    assert await Trained(disk, keep_checkpoints=2).reach(*range(1, 9)) == [7, 8]


async def test_a_full_disk_takes_only_the_runs_own_spare_checkpoints(disk):
    other, run = Trained(disk, "a"), Trained(disk, "b", keep_every=3)
    of_other = await other.reach(*range(1, 6))
    assert {1, 2} <= set(of_other) and {4, 5} <= set(await run.reach(*range(1, 8)))
    disk.size = disk.used()
    with reading(run.saved.run.checkpoint(5)):
        assert await run.reach(8) == [0, 3, 5, 6, 7, 8]
    disk.size = disk.used()
    with pytest.raises(RollstreamError, match="The disk may be full"):
        await Trained(disk, "c").reach(1)
    assert other.saved.steps() == of_other


async def test_a_quota_costs_one_restart(disk):
    run, disk.quota = Trained(disk), 8 * GIB
    assert len(await run.reach(*range(1, 40))) > 3 and run.restarts == 1


async def test_they_give_way_to_records_between_two_checkpoints(disk, monkeypatch):
    monkeypatch.setattr(progress, "ROOM_CHECK_SECONDS", 0.01)
    run = Trained(disk)
    assert await run.reach(1, 2, 3, 4) == [0, 1, 2, 3, 4]
    watching = asyncio.create_task(run.progress.keep_room())
    disk.size = disk.used() + GIB
    async with asyncio.timeout(30):
        while run.saved.steps() != [0, 3, 4]:
            await asyncio.sleep(0.01)
    watching.cancel()


async def test_a_damaged_latest_checkpoint_keeps_no_new_one_away(disk):
    run = Trained(disk)
    await run.reach(1, 2, 3)
    (run.saved.run.checkpoint(3) / "state.json").write_text("{")
    assert await run.reach(4) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("gib", "lacks"), [(29, "and the next"), (80, "latest 2"), (81, None)])
def test_check_says_when_there_would_be_nothing_to_go_back_to(disk, gib, lacks):
    disk.size = gib * GIB
    warning = room.shortage(Config(run=RunConfig(dir=str(disk.root / "new/run"))), 10 * GIB)
    assert lacks in warning if lacks else not warning


async def test_the_manuals_count_is_right(disk):
    assert len(await Trained(disk).reach(*range(25, 1001, 25))) == 12
