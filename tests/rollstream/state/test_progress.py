"""A checkpoint that is completed while training goes on."""

import asyncio
import errno
import os
from types import SimpleNamespace

import pytest

from rollstream.common.media import digest
from rollstream.schemas.config import Config, RunConfig
from rollstream.schemas.errors import InputError, RestartError, RollstreamError
from rollstream.schemas.messages import Failure, Row
from rollstream.state.checksums import checksums
from rollstream.state.jsonl import append_lines
from rollstream.state.progress import Progress, overlapping


class Training:
    def __init__(self, folder):
        self.config = Config(run=RunConfig(dir=str(folder)))
        self.progress = Progress(self.config, "train")
        self.saving = asyncio.Future()

    def step(self):
        now = self.progress.now
        now.step, now.position = now.step + 1, f"{now.step + 1}-0"
        with self.progress.run.history.open("a") as history:
            history.write(f"step {now.step}\n")
        self.progress.record_step({"step": now.step})

    async def begin_checkpoint(self):
        async def begin_save(folder):
            folder.mkdir()
            self.file = folder / "__0_0.distcp"
            self.file.write_bytes(b"tensors")
            return self.saving

        return await self.progress.begin_checkpoint(self.config, begin_save)

    def end_saving(self):
        self.saving.set_result(checksums([self.file]))

    def resumed(self):
        progress = Progress(self.config, "train")
        progress.records.rewind(progress.saved)
        return progress


@pytest.fixture
async def training(tmp_path):
    training = Training(tmp_path)
    training.step()
    return training


async def test_a_checkpoint_holds_its_own_step_and_nothing_of_later_ones(training):
    async with overlapping() as checkpointing:
        checkpointing.start(await training.begin_checkpoint())
        training.step()
        await asyncio.sleep(0)
        assert training.progress.checkpoints.steps() == [0]
        training.end_saving()
    resumed = training.resumed()
    assert (resumed.saved.step, resumed.saved.position) == (1, "1-0")
    assert resumed.run.history.read_text() == "step 1\n"
    assert len(resumed.run.metrics.read_text().splitlines()) == 1


async def test_a_failed_write_interrupts_the_step_and_leaves_the_last_checkpoint(training):
    with pytest.raises(RollstreamError, match="The disk may be full"):
        async with asyncio.timeout(30), overlapping() as checkpointing:
            checkpointing.start(await training.begin_checkpoint())
            training.saving.set_exception(OSError(errno.ENOSPC, "No space", "step-000001"))
            await asyncio.Future()
    assert not training.file.parent.exists() and training.resumed().saved.step == 0


@pytest.mark.parametrize(("error", "resumes_at"), [(RollstreamError, 1), (RestartError, 0)])
async def test_only_an_error_that_ends_the_run_waits_for_the_checkpoint(
    training, error, resumes_at
):
    with pytest.raises(error, match="in the next step"):
        async with overlapping() as checkpointing:
            checkpointing.start(await training.begin_checkpoint())
            await asyncio.sleep(0)
            if error is RollstreamError:
                asyncio.get_running_loop().call_soon(training.end_saving)
            raise error("in the next step")
    assert training.resumed().saved.step == resumes_at
    assert training.file.exists() == bool(resumes_at)


async def test_a_checkpoint_that_was_renamed_or_is_another_runs_is_not_resumed(training, tmp_path):
    run, other = training.progress.run, Training(tmp_path / "other").progress.run
    run.checkpoint(0).rename(run.checkpoint(9))
    with pytest.raises(InputError, match="Name it step-000000 again"):
        training.resumed()
    other.checkpoint(0).rename(run.checkpoint(10))
    with pytest.raises(InputError, match="step-000010 belongs to another run"):
        training.resumed()


async def test_the_records_that_a_checkpoint_covers_are_on_the_disk_before_it(
    training, monkeypatch
):
    run, flushed = training.progress.run, []
    append_lines(run.rollouts_of(1), [{"step": 1}])
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino))
    completing = await training.begin_checkpoint()
    training.end_saving()
    await completing
    before = flushed[: flushed.index((run.checkpoint(1) / "state.json").stat().st_ino)]
    assert {run.metrics.stat().st_ino, run.rollouts_of(1).stat().st_ino} <= set(before)


async def test_so_are_their_images_even_if_a_loss_of_power_left_one_empty(training, monkeypatch):
    run, flushed, png = training.progress.run, [], b"\x89PNG of a rollout"
    run.images.mkdir(parents=True)
    (file := run.images / f"{digest(png)}.png").touch()
    failure = Failure("a.0", Row("Look", images={digest(png): png}), "a reason")
    batch = SimpleNamespace(entries=[("failed", failure)])
    training.progress.records.write_entries(batch, 1, 0, training.config)
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino))
    completing = await training.begin_checkpoint()
    training.end_saving()
    await completing
    before = flushed[: flushed.index((run.checkpoint(1) / "state.json").stat().st_ino)]
    assert {file.stat().st_ino, run.images.stat().st_ino} <= set(before)
    assert file.read_bytes() == png
