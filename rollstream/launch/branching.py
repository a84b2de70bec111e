"""What `--from` does: a new run folder that holds a copy of another run's checkpoint."""

import logging
import re
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from rollstream.common.config_files import load_record
from rollstream.launch import intake
from rollstream.launch.local_redis import live_url
from rollstream.pipeline.blobs import with_images
from rollstream.pipeline.log import START
from rollstream.pipeline.spool import Spool
from rollstream.pipeline.steering import Steering
from rollstream.pipeline.store import Store, connect
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import folder, resume
from rollstream.state.checkpoints import (
    HISTORY_FILE,
    Checkpoint,
    Checkpoints,
    read_checkpoint,
    reading,
    verify,
    write_atomically,
)
from rollstream.state.inputs import (
    read_inputs,
    rows_of_sources,
)
from rollstream.state.resume import OriginSteering
from rollstream.state.room import make_room

log = logging.getLogger(__name__)


def began_at(branch: Checkpoint, path: Path) -> bool:
    """Whether `path` names the branch's origin, even if the old run has rotated that away."""
    run_id, step = branch.origin_run, branch.origin_step
    if not run_id:
        return False
    if there := read_checkpoint(path):
        return (there.run_id, there.step) == (run_id, step)
    above = RunFolder(path.parent.parent)
    return run_id == folder.id_of(above if path == above.checkpoint(step) else RunFolder(path))


class Origin:
    """The checkpoint to branch from. Its run is only ever read."""

    def __init__(self, config: Config, path: Path) -> None:
        """`path` is a checkpoint's folder, or a run folder for its latest."""
        self.folder = next(reversed(Checkpoints(RunFolder(path)).complete()), path).resolve()
        self.run = RunFolder(self.folder.parent.parent)
        if self.folder.is_relative_to(config.folder.resolve()):
            raise InputError(
                f"--from starts a new run, and {path} lies in this config's own folder. Give the "
                "new run another name, as with --set run.name=NAME."
            )
        if not (checkpoint := read_checkpoint(self.folder)):
            raise InputError(f"--from: {path} is neither a complete checkpoint nor a run with one.")
        if checkpoint.kind != "train":
            raise InputError(
                f"--from: {path} was written by `rollstream sft`. Set model.path to that run's "
                "model, or to an export of this checkpoint."
            )
        for key, old, _ in resume.changes(config, checkpoint):
            if key in resume.OF_THE_WEIGHTS:
                raise InputError(f"{path} was trained with {key} = {old!r}. A branch needs that.")
        resume.refuse_other_base(config, checkpoint)
        if 0 < (config.run.steps or 0) <= checkpoint.step:
            raise InputError(
                f"--from: {path} is at step {checkpoint.step}, and a branch counts on from there. "
                f"Raise run.steps, which is {config.run.steps}."
            )
        self.checkpoint: Checkpoint = checkpoint

    async def branch(self, config: Config) -> None:
        run = config.run_folder
        if Checkpoints(run).latest():
            raise InputError(
                f"{run.root} holds a run that did not begin at {self.folder}. Choose another "
                "run.name, or add --fresh."
            )
        run.root.mkdir(parents=True, exist_ok=True)
        with reading(self.folder):
            make_room(run, Checkpoints.bytes_in(self.folder))
            history = self._copy_tensors(Checkpoints(run))
        await self._carry_rows(config)
        run.history.write_bytes(history)
        checkpoint = replace(
            self.checkpoint,
            run_id=folder.ensure_id(run),
            id="",
            position=START,
            settings=resume.settings_of(config),
            file_sizes={HISTORY_FILE: len(history)},
            is_kept=False,
            keep_best=0,
            most_spare_bytes=None,
            origin_run=self.checkpoint.run_id,
            origin_step=self.checkpoint.step,
            reward_since=self._reward_since(config),
        )
        Checkpoints(run).commit(checkpoint, keep=1)
        log.info("Branched from %s.", self.folder)

    def _copy_tensors(self, ours: Checkpoints) -> bytes:
        """Copies the checkpoint's tensors, and returns its history."""
        # It is verified afterwards: if it is whole then, it was so during the copy.
        with suppress(FileNotFoundError):
            ours.copy_tensors(self.folder, self.checkpoint.step)
        try:
            return verify(self.folder, self.checkpoint)
        except InputError:
            ours.remove_incomplete()
            if read_checkpoint(self.folder):
                raise
        raise InputError(f"--from: its run has just rotated {self.folder} away. Name another.")

    def _reward_since(self, config: Config) -> int:
        """The first step whose pass rates count in the branch, whose reward may be another."""
        ours = self.checkpoint
        with suppress(InputError):  # The reason for branching may be that later files are damaged.
            inputs, latest = read_inputs(self.run), Checkpoints(self.run).latest() or ours
            in_their_folder = config.with_run(dir=str(self.run.root))
            changed = inputs and (inputs.has_new_reward or inputs.differs_from(in_their_folder))
            if latest.reward_since == ours.reward_since and not changed:
                return ours.reward_since
        return ours.step + 1 if ours.step else 0

    async def _carry_rows(self, config: Config) -> None:
        """Takes over the rows that `enqueue` gave the old run, and its drops and repeats."""
        if config.data.train and not self.run.id.exists():
            log.info("%s lies in no run's folder, so only data.train is trained.", self.folder)
            return
        try:
            old = load_record(self.run.config)
            async with self._queue(config, old) as store:
                await self._copy_rows(store, old, config.run_folder)
        except InputError as error:
            Checkpoints(config.run_folder).remove_incomplete()
            raise InputError(
                f"--from: cannot read which prompts the old run was given or has dropped. {error} "
                f"To train data.train alone, copy {self.folder} out of its run, and name the copy."
            ) from None

    @asynccontextmanager
    async def _queue(self, config: Config, old: Config) -> AsyncIterator[Store]:
        old = old.with_run(dir=str(self.run.root)).with_redis("")
        has_own_redis = self.run.redis.is_dir()
        if url := live_url(old) if has_own_redis else config.redis.url:
            async with connect(url, await self._name_in(url, old.run.name)) as store:
                yield store
        elif has_own_redis:
            # Redis would write to the files that it starts on.
            with tempfile.TemporaryDirectory(prefix="origin-", dir=config.folder) as scratch:
                for each in filter(Path.is_dir, (self.run.redis, self.run.inbox)):
                    shutil.copytree(each, Path(scratch, each.name))
                async with intake.open_run(old.with_run(dir=scratch)) as store:
                    yield store
        else:
            raise InputError("The old run used a shared Redis, and redis.url is not set.")

    async def _name_in(self, url: str, name: str) -> str:
        """`--fresh` adds one date to the names of a run's folder and of its keys."""
        if date := re.search(r"-\d{8}-\d{6}$", self.run.root.name):
            async with connect(url, name + date[0], only_reads=True) as store:
                if await _owner(store) == self.checkpoint.run_id:
                    return name + date[0]
        return name

    async def _copy_rows(self, store: Store, old: Config, run: RunFolder) -> None:
        steering, inputs = Steering(store), read_inputs(self.run)
        if not (epochs := await steering.epochs()):
            raise InputError(f"Redis has no prompts under the old run's name, {old.run.name!r}.")
        if await _owner(store) not in ("", self.checkpoint.run_id):
            raise InputError(f"In Redis, its name {old.run.name!r} now belongs to another run.")
        from_config = (
            inputs.rows | inputs.gone if inputs else await rows_of_sources(store, old.data.train)
        )
        from_config -= await steering.enqueued_by_hand()
        withdrawn, usual = await steering.withdrawn(), (inputs and inputs.epochs) or old.data.epochs
        OriginSteering(
            dropped={row for row, why in withdrawn.items() if why == "dropped"},
            repeats={row: epochs[row] - usual for row in from_config if epochs.get(row, 0) > usual},
        ).write(run)
        # A prompt may have been solved only after the checkpoint.
        left_out = {row for row, why in withdrawn.items() if why != "retired"}
        carried = sorted(epochs.keys() - from_config - left_out)
        for count in {epochs[row_id] for row_id in carried}:
            with tempfile.TemporaryFile() as file:
                spool = Spool(file)
                async for row_id, row in steering.named([i for i in carried if epochs[i] == count]):
                    spool.append(row_id, await with_images(store, row))
                spool.flush()
                intake.keep_in_inbox(run, spool, count)
        if carried and (await store.counters()).get("closed"):
            write_atomically(run.inbox_closed, b"")


async def _owner(store: Store) -> str:
    """The id of the run whose queue this is, once a learner has started on it."""
    return bytes(await store.redis.hget(store.key("state"), "owner") or b"").decode()
