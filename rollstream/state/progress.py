"""How far a run has come since its last checkpoint, and the writing of the next."""

import asyncio
import copy
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from rollstream.schemas.config import Config
from rollstream.schemas.errors import RestartError, RollstreamError, first_error
from rollstream.state import folder, resume
from rollstream.state.checkpoints import HISTORY_FILE, Checkpoint, Checkpoints
from rollstream.state.checksums import Checksum, base_weights_of, critic_base_of, first_adapter_of
from rollstream.state.diagnostics import checkpoint_periods
from rollstream.state.evaluations import rankings
from rollstream.state.jsonl import append_lines
from rollstream.state.migrations import id_scheme_in_folder
from rollstream.state.records import Records
from rollstream.state.room import giving_way, make_room

ROOM_CHECK_SECONDS = 10.0

Saving = Awaitable[Mapping[str, tuple[int, int]]]
"""The ranks' writing of their tensors. It gives each file's size and CRC-32, by its name."""


class Progress:
    """A run's position: `saved` is its latest checkpoint, and `now` how far it has trained."""

    def __init__(self, config: Config, kind: Literal["train", "sft"]) -> None:
        """Begins at the latest checkpoint, which must be whole. A new run gets one at step 0."""
        self.run = config.run_folder
        self.records, self.checkpoints = Records(self.run), Checkpoints(self.run)
        self.folder_guard = folder.FolderGuard(self.run)
        if saved := resume.checkpoint_to_resume(config, kind):
            self.checkpoints.verify(saved)
            self.checkpoints.remove_incomplete()
        else:
            run_id, settings = folder.id_of(self.run), resume.settings_of(config)
            saved = Checkpoint(kind=kind, run_id=run_id, settings=settings)
            saved.id_scheme = id_scheme_in_folder(self.run)
            saved.first_adapter = first_adapter_of(config.model)
            # A hub model may not be downloaded yet. Its commit is among the settings.
            saved.base_weights = "" if config.model.is_on_hub else base_weights_of(config.model)
            self.run.history.touch()
            self.checkpoints.commit(saved, keep=1)
        self.saved = saved
        self.now = copy.copy(saved)
        """What a checkpoint would hold now."""
        self.now.keep_best = int(config.eval.keep_best) or saved.keep_best
        self.log_bytes = 0
        """The size of the log entries that were trained since the checkpoint."""
        self._has_saved_config = False

    def note_base_weights(self, config: Config) -> None:
        """Checks and notes the base weights. Call it once they are loaded, and so downloaded."""
        resume.refuse_other_base(config, self.saved)
        self.now.base_weights = self.saved.base_weights or base_weights_of(config.model)
        self.now.critic_base = critic_base_of(config)

    def record_step(self, line: dict[str, Any], *, is_replay: bool = False) -> None:
        self.folder_guard.check()
        if not (is_replay or self._has_saved_config):
            folder.save_trained_config(self.run, line["step"])
            self._has_saved_config = True
        append_lines(self.run.metrics, [line])

    def is_checkpoint_due(self, config: Config) -> bool:
        periods = checkpoint_periods(config).values()
        log_is_long = self.log_bytes > config.learner.max_log_mib * 2**20
        return log_is_long or any(self.now.step % each == 0 for each in periods)

    def begin_new_reward(self) -> None:
        """Begins a new series of scores, and keeps the best checkpoints of the old one."""
        best = self._best_steps()
        for step in best:
            self.checkpoints.keep(step)
        if self.now.step in best:
            self.saved.is_kept = True
        self.now.reward_since = self.now.step + 1 if self.now.step else 0

    async def begin_checkpoint(
        self, config: Config, begin_save: Callable[[Path], Awaitable[Saving]]
    ) -> Coroutine[Any, Any, None]:
        """Fixes what the checkpoint holds, after which training may go on. Run what it returns to
        complete the checkpoint, and begin no other before that has ended.
        """
        self.folder_guard.check()
        draft = self._draft(config)
        if draft.step == self.saved.step:
            return self._commit(config, draft)
        await asyncio.to_thread(make_room, self.run)
        saving = await begin_save(self.run.checkpoint(draft.step))
        return self._commit_when_saved(config, draft, saving)

    async def keep_room(self) -> None:
        """Makes room between checkpoints too, as records and other programs fill the disk."""
        while True:
            # `folder_guard` reports a folder that has moved.
            with suppress(FileNotFoundError):
                await asyncio.to_thread(make_room, self.run)
            await asyncio.sleep(ROOM_CHECK_SECONDS)

    async def amend_checkpoint(self, config: Config) -> None:
        """Rewrites the last checkpoint with a new position or id. No step may have come since."""
        await self._commit(config, self._draft(config))

    def _draft(self, config: Config) -> Checkpoint:
        draft, keep_every = copy.copy(self.now), config.learner.keep_every
        draft.settings = resume.settings_of(config)
        draft.file_sizes = self.records.sizes(draft.step)
        draft.files = self.saved.files
        was_kept = draft.step == self.saved.step and self.saved.is_kept
        is_milestone = bool(draft.step and keep_every and draft.step % keep_every == 0)
        draft.is_kept = was_kept or is_milestone
        self.log_bytes = 0
        return draft

    async def _commit_when_saved(self, config: Config, draft: Checkpoint, saving: Saving) -> None:
        try:
            with giving_way(self.run):
                written = await saving
        except OSError as error:
            self.folder_guard.check()
            # torch does not always say why a write failed.
            free = shutil.disk_usage(self.run.root).free / 2**30
            self.checkpoints.remove_incomplete()
            raise RollstreamError(
                f"Cannot write {error.filename}. The disk may be full: it had {free:.1f} GiB "
                "left. The last checkpoint is whole; make room and start again. "
                f"({error.strerror})"
            ) from None
        self.folder_guard.check()
        history = {name: each for name, each in draft.files.items() if name == HISTORY_FILE}
        draft.files = history | {name: Checksum(*each) for name, each in written.items()}
        await self._commit(config, draft)

    async def _commit(self, config: Config, draft: Checkpoint) -> None:
        keep, best = config.learner.keep_checkpoints, self._best_steps()
        history_size = draft.file_sizes.get(HISTORY_FILE, 0)
        await asyncio.to_thread(self.records.flush, self.saved.step + 1, draft.step + 1)
        await asyncio.to_thread(self.checkpoints.commit, draft, keep, best, history_size)
        self.saved = draft
        await asyncio.to_thread(make_room, self.run)

    def _best_steps(self) -> list[int]:
        """The best saved steps of each series of evaluations, since series cannot be compared."""
        if not self.now.keep_best:
            return []
        saved, best = self.checkpoints.steps(), []
        for ranked in rankings(self.run, self.now.reward_since):
            best += [step for step in ranked if step in saved][: self.now.keep_best]
        return best


class Overlap:
    """Runs work beside the next step, one piece at a time: `wait` before you `start` the next."""

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._task: asyncio.Task[None] | None = None

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._task = self._tasks.create_task(work)

    async def wait(self) -> None:
        if self._task:
            await self._task


@asynccontextmanager
async def overlapping() -> AsyncIterator[Overlap]:
    """The block ends only after the work, and at once with the work's error if that fails."""
    try:
        async with asyncio.TaskGroup() as tasks:
            overlap = Overlap(tasks)
            try:
                yield overlap
            except RollstreamError as error:
                # No restart follows such an error, so what came before it should be kept.
                if not isinstance(error, RestartError):
                    await overlap.wait()
                raise
    except BaseExceptionGroup as errors:
        raise first_error(errors) from None
