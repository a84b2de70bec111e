"""Checkpoint folders. One is complete once its `state.json` exists, which is written last.

Each folder is whole by itself, so it can be copied elsewhere. It therefore holds the history of
tasks up to its step. To save room, those that are kept for long share one file through hard links.
"""

import fcntl
import json
import math
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rollstream.common.disk import flush_to_disk
from rollstream.pipeline.log import START
from rollstream.pipeline.spool import IdScheme
from rollstream.schemas.errors import InputError, RestartError
from rollstream.schemas.messages import FORMAT, check_format
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import migrations
from rollstream.state.checksums import Checksum, damage_in

STATE_FILE = "state.json"
HISTORY_FILE = "history.jsonl"
# A state that a controller saved has this file in place of `state.json`.
CHECKSUMS_FILE = "checksums.json"
# What `state.json` is renamed to while its checkpoint is being removed.
REMOVED_STATE_FILE = "state.json.removed"

LATEST_KEPT = 2
"""The latest checkpoints, which stay whatever room there is, unless the config says how many."""
WIDEST_GAP = 0.5
"""Given room, a gap between two checkpoints is at most this share of the later one's age."""


class Checkpoint(Struct, kw_only=True):
    """All that a checkpoint holds besides its tensors. Step 0 has none: they are the model's."""

    format: int = FORMAT
    kind: Literal["train", "sft"] = "train"
    """The command that wrote it."""
    run_id: str
    step: int = 0
    trained: int = 0
    """Groups trained so far."""
    position: str = START
    """The last log entry of the last batch."""
    data_checksum: str = ""
    """For SFT, which has no log: a checksum of the data trained so far."""
    id: str = msgspec.field(default="", name="stamp")
    """A random id, also stored in Redis. If Redis lacks it, Redis has lost data since then."""
    settings: dict[str, Any]
    """The config under which the log after `position` was trained."""
    file_sizes: dict[str, int] = {}
    """The length of each of the run's records, to which a resume cuts it back."""
    files: dict[str, Checksum] = {}
    """The checksums of the checkpoint's other files, as far as they are known."""
    base_weights: str = ""
    """A checksum of `model.path`'s weights."""
    critic_base: str = ""
    """A checksum of the weights that the critic adapts, if it is an adapter."""
    first_adapter: str = ""
    """A checksum of `model.adapter`, if the run began with one."""
    is_kept: bool = False
    """Never rotated away, whatever the settings later are."""
    keep_best: int = 0
    """`eval.keep_best` when it was last set. Leaving it out later removes no best checkpoint."""
    spare_steps: list[int] = []
    """The earlier checkpoints that `Checkpoints.thin` may remove. Some may be gone already."""
    most_spare_bytes: int | None = None
    """A limit on those, once the run has met a quota, which the disk's free room does not show."""
    reward_since: int = 0
    """The first step whose rewards can be compared with today's."""
    origin_run: str = ""
    """In a branch: the id of the run that it began in."""
    origin_step: int = 0
    """In a branch: the step at which it began."""
    id_scheme: IdScheme = IdScheme.AS_STORED
    """How the rows in its history got their ids."""


def read_checkpoint(folder: Path) -> Checkpoint | None:
    file = folder / STATE_FILE
    try:
        state = msgspec.json.decode(file.read_bytes(), type=dict)
        check_format(msgspec.convert(state.get("format"), int), str(folder))
        written = state.pop("checksum", None)
        if written is not None and written != _checksum_of_state(state):
            raise damaged(folder, f"{STATE_FILE} is not as it was written")
        return msgspec.convert(migrations.upgrade_checkpoint(state), Checkpoint)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError as error:
        raise damaged(folder, f"{STATE_FILE} cannot be read ({error})") from None


def _encode_state(checkpoint: Checkpoint) -> bytes:
    state = msgspec.json.decode(msgspec.json.encode(checkpoint))
    return msgspec.json.encode(state | {"checksum": _checksum_of_state(state)})


def _checksum_of_state(state: dict[str, Any]) -> int:
    """A checksum of the state's values, so that a file that an editor has indented still opens."""
    return Checksum.of(json.dumps(state, sort_keys=True).encode()).crc32


def verify(folder: Path, checkpoint: Checkpoint, *, reads_tensors: bool = True) -> bytes:
    """Raises InputError unless its files are as they were written. Returns its history."""
    size = checkpoint.file_sizes.get(HISTORY_FILE, 0)
    try:
        history = (folder / HISTORY_FILE).read_bytes()[:size]
    except FileNotFoundError:
        raise damaged(folder, f"{HISTORY_FILE} is missing") from None
    found = Checksum.of(history)
    if found.size < size or checkpoint.files.get(HISTORY_FILE, found) != found:
        raise damaged(folder, f"{HISTORY_FILE} is not as it was written")
    verify_tensors(folder, checkpoint, by_size=not reads_tensors)
    return history


def verify_tensors(folder: Path, checkpoint: Checkpoint, *, by_size: bool = False) -> None:
    """As `verify`, for the weights and the optimizer alone."""
    expected = {name: each for name, each in checkpoint.files.items() if name != HISTORY_FILE}
    if problem := damage_in(folder, expected, by_size=by_size):
        raise damaged(folder, problem)


def note_checksums(folder: Path, files: Mapping[str, tuple[int, int]]) -> None:
    write_atomically(folder / CHECKSUMS_FILE, msgspec.json.encode(files))


def verify_state(folder: Path) -> None:
    """Checks a run's checkpoint or a controller's state against the checksums that it has."""
    if checkpoint := read_checkpoint(folder):
        verify_tensors(folder, checkpoint)
    elif (file := folder / CHECKSUMS_FILE).exists():
        try:
            expected = msgspec.json.decode(file.read_bytes(), type=dict[str, Checksum])
            problem = damage_in(folder, expected)
        except msgspec.DecodeError as error:
            problem = f"{CHECKSUMS_FILE} cannot be read ({error})"
        if problem:
            raise InputError(f"The checkpoint {folder} is damaged: {problem}.")


def damaged(folder: Path, problem: str) -> InputError:
    return InputError(f"The checkpoint {folder} is damaged: {problem}. {way_back_from(folder)}")


def way_back_from(folder: Path) -> str:
    """Tells the user how to go on without this checkpoint."""
    complete = Checkpoints(RunFolder(folder.parent.parent)).complete()
    if folder not in complete[1:]:
        return "There is no earlier one: restore it from a backup, or start again with --fresh."
    return (
        f"Move it out of {folder.parent}, and the run resumes from the one before, "
        f"{complete[complete.index(folder) - 1].name}."
    )


class Checkpoints:
    """All checkpoints of one run."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.folder = run.checkpoints

    def steps(self) -> list[int]:
        steps = self.run.steps_in(self.folder)
        return [step for step in steps if (self.run.checkpoint(step) / STATE_FILE).exists()]

    def complete(self) -> list[Path]:
        return [self.run.checkpoint(step) for step in self.steps()]

    def latest(self) -> Checkpoint | None:
        paths = self.complete()
        return read_checkpoint(paths[-1]) if paths else None

    def refuse_misplaced(self, latest: Checkpoint) -> None:
        """Raises InputError if the latest checkpoint was renamed, or put here from another run."""
        folder = self.complete()[-1]
        if self.run.id.is_file() and self.run.id.read_text().strip() != latest.run_id:
            raise InputError(
                f"The checkpoint {folder} belongs to another run. Move it out of {self.folder}. "
                "To go on from it, name it with --from for a new run."
            )
        proper = self.run.checkpoint(latest.step)
        if folder != proper:
            raise InputError(f"{folder} holds step {latest.step}. Name it {proper.name} again.")

    def verify(self, checkpoint: Checkpoint, *, reads_tensors: bool = True) -> bytes:
        return verify(self.run.checkpoint(checkpoint.step), checkpoint, reads_tensors=reads_tensors)

    def history_at(self, checkpoint: Checkpoint) -> bytes:
        return self.verify(checkpoint, reads_tensors=False)

    @staticmethod
    def tensor_files(folder: Path) -> list[Path]:
        """The files that torch's distributed checkpoint consists of."""
        return [*folder.glob("__*.distcp"), *folder.glob(".metadata")]

    def copy_tensors(self, source: Path, step: int) -> None:
        """Copies another checkpoint's tensors into a folder, which `commit` then completes."""
        folder = self.run.checkpoint(step)
        folder.mkdir(parents=True, exist_ok=True)
        for file in self.tensor_files(source):
            flush_to_disk(shutil.copyfile(file, folder / file.name))

    def remove_incomplete(self) -> None:
        """Removes the folders that a crash left half written or half removed.

        Only a step after the latest can be half written. An earlier folder without its state may
        be one that the user is copying back, or whose weights are all that is left of it.
        """
        complete = self.steps()
        for step in set(self.run.steps_in(self.folder)) - set(complete):
            folder = self.run.checkpoint(step)
            if step > max(complete, default=-1) or (folder / REMOVED_STATE_FILE).exists():
                self._remove(folder)

    def keep(self, step: int) -> None:
        """Marks a checkpoint so that it is never rotated away."""
        path = self.run.checkpoint(step)
        if checkpoint := read_checkpoint(path):
            checkpoint.is_kept = True
            write_atomically(path / STATE_FILE, _encode_state(checkpoint))

    def commit(
        self,
        checkpoint: Checkpoint,
        keep: int | None,
        best: Collection[int] = (),
        history_size: int | None = None,
    ) -> None:
        """Completes the checkpoint whose tensors have been saved, or updates one at the same step.

        Of the others, the latest `keep` - 1 stay, and the `best` steps, and those marked as kept.
        With no `keep`, the rest become spare: they are thinned, and not all removed.
        `history_size` is how far the history went at its step, if training has gone on since.
        """
        history, before = self._live_history()[:history_size], checkpoint.files.get(HISTORY_FILE)
        if before and Checksum.of(history[: before.size]) != before:
            raise RestartError(f"{self.run.history} was changed; going back to the checkpoint.")
        checkpoint.file_sizes = checkpoint.file_sizes | {HISTORY_FILE: len(history)}
        checkpoint.files = checkpoint.files | {HISTORY_FILE: Checksum.of(history)}
        latest = keep or LATEST_KEPT
        earlier = sorted({*self.steps(), checkpoint.step})[:-latest]
        unneeded = [s for s in earlier if s not in best and self._may_remove(s, checkpoint.run_id)]
        # Step 0 has no tensors, so the start of a run can always stay.
        checkpoint.spare_steps = [] if keep else [step for step in unneeded if step]
        path = self.run.checkpoint(checkpoint.step)
        path.mkdir(parents=True, exist_ok=True)
        # The history only grows, so an earlier state finds its own as the start of this one.
        write_atomically(path / HISTORY_FILE, history)
        write_atomically(path / STATE_FILE, _encode_state(checkpoint))
        flush_to_disk(self.folder)
        for step in unneeded if keep else ():
            self._remove(self.run.checkpoint(step))
        self.thin()
        with _locked(self.folder, fcntl.LOCK_EX):
            _share_history([each for each in self.complete()[:-latest] if not each.is_symlink()])

    def thin(self, most_bytes: float = math.inf) -> list[int]:
        """Removes spare checkpoints, the least missed first, and returns their steps.

        One goes if it leaves no gap above `WIDEST_GAP`, or while they take more than `most_bytes`.
        """
        # Two that thinned at once might each rely on a checkpoint that the other removes.
        with _locked(self.folder, fcntl.LOCK_EX):
            if not (latest := self._latest_if_sound()):
                return []
            if latest.most_spare_bytes is not None:
                most_bytes = min(most_bytes, latest.most_spare_bytes)
            steps, sizes, removed = self.steps(), self._spare_sizes(latest), []
            candidates = set(sizes)
            while candidates:
                gap, step = min((_gap_without(each, steps), each) for each in candidates)
                if gap > WIDEST_GAP and sum(sizes.values()) <= most_bytes:
                    break
                candidates.remove(step)
                if self._may_remove(step, latest.run_id) and self._remove(
                    self.run.checkpoint(step)
                ):
                    steps.remove(step)
                    removed.append(step)
                    del sizes[step]
            return removed

    def spare_bytes(self) -> int:
        latest = self._latest_if_sound()
        return sum(self._spare_sizes(latest).values()) if latest else 0

    def limit_spare_bytes(self, most: int) -> None:
        """Sets a limit that every later checkpoint of the run takes over."""
        if latest := self._latest_if_sound():
            latest.most_spare_bytes = most
            write_atomically(self.run.checkpoint(latest.step) / STATE_FILE, _encode_state(latest))

    def _latest_if_sound(self) -> Checkpoint | None:
        """While the latest is damaged none is spare, and that must not keep a new one away."""
        try:
            return self.latest()
        except InputError:
            return None

    def _spare_sizes(self, latest: Checkpoint) -> dict[int, int]:
        spare = set(self.steps()[:-1]).intersection(latest.spare_steps)
        return {step: self.bytes_in(self.run.checkpoint(step)) for step in spare}

    @classmethod
    def bytes_in(cls, folder: Path) -> int:
        """A checkpoint's size. A file that it shares with others counts in part."""
        size = 0
        for file in (*cls.tensor_files(folder), folder / HISTORY_FILE):
            with suppress(FileNotFoundError):
                found = file.stat()
                size += found.st_size // max(found.st_nlink, 1)
        return size

    def bytes_being_written(self) -> int:
        latest = max(self.steps(), default=-1)
        later = (step for step in self.run.steps_in(self.folder) if step > latest)
        return sum(self.bytes_in(self.run.checkpoint(step)) for step in later)

    def _may_remove(self, step: int, run_id: str) -> bool:
        """Whether this run wrote the checkpoint in this place, and has not marked it as kept."""
        folder = self.run.checkpoint(step)
        try:
            old = None if folder.is_symlink() else read_checkpoint(folder)
        except InputError:
            return False  # Nobody knows whether one that cannot be read was meant to stay.
        return bool(old and not old.is_kept and (old.run_id, old.step) == (run_id, step))

    def _live_history(self) -> bytes:
        return self.run.history.read_bytes() if self.run.history.exists() else b""

    def _remove(self, folder: Path) -> bool:
        """Removes a checkpoint's own files, and the folder if the user has put no others there.

        A folder that is being read, or that is a link to some other place, is left whole, and
        gives False.
        """
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_unread:
            if not is_unread or folder.is_symlink():
                return False
            with suppress(FileNotFoundError):
                (folder / STATE_FILE).rename(folder / REMOVED_STATE_FILE)
            for file in self.tensor_files(folder):
                file.unlink()
            drafts = (f"{STATE_FILE}.partial", f"{HISTORY_FILE}.partial", ".metadata.tmp")
            for name in (HISTORY_FILE, *drafts, REMOVED_STATE_FILE):
                (folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()
        return True


def _gap_without(step: int, steps: list[int]) -> float:
    """The gap that this checkpoint would leave, as a share of the age of the one after it."""
    place = steps.index(step)
    if not place:
        return math.inf  # The start of a branch goes last.
    before, after = steps[place - 1], steps[place + 1]
    return (after - before) / max(steps[-1] - after, 1)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Keeps a live run from removing this checkpoint. It does so at a later one instead."""
    with _locked(folder, fcntl.LOCK_SH):
        yield


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[bool]:
    """Locks the folder. Yields False if another process holds it."""
    with ExitStack() as held:
        is_free = True
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            is_free = False
        except OSError:
            pass  # It is gone, or its file system cannot lock a folder.
        yield is_free


def _share_history(folders: list[Path]) -> None:
    """Gives these checkpoints the last one's history file, which starts with each of theirs."""
    files = [each / HISTORY_FILE for each in folders if (each / HISTORY_FILE).is_file()]
    is_prefix: dict[int, bool] = {}  # By inode, since most are one file already.
    for file in files[:-1]:
        # Where the file system has no hard links, each keeps its own copy.
        with suppress(OSError):
            if file.samefile(files[-1]) or not file.stat().st_size:
                continue
            draft = _draft_of(file)
            os.link(files[-1], draft)
            inode = file.stat().st_ino
            if inode not in is_prefix:
                is_prefix[inode] = draft.read_bytes().startswith(file.read_bytes())
            if is_prefix[inode]:
                draft.replace(file)
            else:
                draft.unlink()


def _draft_of(path: Path) -> Path:
    """A free name beside the file. A draft that a crash left may be a hard link, so it goes."""
    draft = path.with_name(path.name + ".partial")
    draft.unlink(missing_ok=True)
    return draft


def write_atomically(path: Path, data: bytes) -> None:
    partial = _draft_of(path)
    partial.write_bytes(data)
    flush_to_disk(partial)
    partial.replace(path)
    flush_to_disk(path.parent)
