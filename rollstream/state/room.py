"""Keeps a run's spare checkpoints from taking room on the disk that is needed for anything else.

A checkpoint is *spare* if it stays only so that the user can go back to it. The latest ones, the
best ones and those of `learner.keep_every` never are, nor any under `learner.keep_checkpoints`.
"""

import errno
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollstream.schemas.config import Config
from rollstream.schemas.errors import RestartError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.checkpoints import LATEST_KEPT, Checkpoints

SPARE_SHARE = 0.25
"""Of the room that a run's spare checkpoints could have, the share that they may take."""
ROOM_FOR_RECORDS = 2**30

log = logging.getLogger(__name__)


def room_to_leave(checkpoint_bytes: int) -> int:
    """What must stay free: for the next checkpoint, for the final model, and for the records."""
    return 2 * checkpoint_bytes + ROOM_FOR_RECORDS


def shortage(config: Config, checkpoint_bytes: int) -> str:
    """Warns if the disk has no room for a checkpoint to go back to. Empty if it has."""
    run, settings = config.run_folder, config.learner
    nearest = next(each for each in (run.root, *run.root.parents) if each.exists())
    room = shutil.disk_usage(nearest).free + sum(
        map(Checkpoints.bytes_in, Checkpoints(run).complete())
    )
    needed = (settings.keep_checkpoints or LATEST_KEPT) * checkpoint_bytes
    if room < needed + checkpoint_bytes:
        lacks = "too little for the latest ones and the next"
    elif settings.keep_checkpoints:
        return ""
    elif SPARE_SHARE * (room - needed - room_to_leave(checkpoint_bytes)) < checkpoint_bytes:
        lacks = f"too little to keep any but the latest {LATEST_KEPT}"
    else:
        return ""
    return (
        f"A checkpoint takes about {checkpoint_bytes / 2**30:.1f} GiB, and the disk of {run.root} "
        f"has {room / 2**30:.1f} GiB for them: {lacks}."
    )


def make_room(run: RunFolder, checkpoint_bytes: int = 0) -> None:
    """Thins the spare checkpoints to their share. If room is still short, other runs' go too.

    `checkpoint_bytes` is the size of the next checkpoint, for a run that has none to go by.
    """
    ours = Checkpoints(run)
    size = max([checkpoint_bytes, *map(ours.bytes_in, ours.complete()[-1:])])
    needed = room_to_leave(size) - ours.bytes_being_written()

    def surplus() -> int:
        return shutil.disk_usage(run.root).free - needed

    ours.thin(SPARE_SHARE * (surplus() + ours.spare_bytes()))
    if surplus() < 0:
        # A run that is not live cannot give way by itself.
        for theirs in _neighbours(run):
            _take_from(theirs, theirs.spare_bytes() + surplus())
            if surplus() >= 0:
                break


@contextmanager
def giving_way(run: RunFolder) -> Iterator[None]:
    """If a write finds no room, removes half of the spare checkpoints and raises RestartError.

    `make_room` cannot foresee a quota, another program's writes, or a first checkpoint's size.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        ours = Checkpoints(run)
        half = ours.spare_bytes() // 2
        if ours.thin(half):
            if error.errno == errno.EDQUOT:
                # The disk still looks roomy, so they would grow back.
                ours.limit_spare_bytes(half)
        elif not any(_take_from(each, each.spare_bytes() // 2) for each in _neighbours(run)):
            raise
        raise RestartError(f"{error.strerror}. Older checkpoints have made room.") from None


def _neighbours(run: RunFolder) -> list[Checkpoints]:
    """This user's other runs in the same folder and on the same disk, the most spare first."""
    found, place = {}, (run.root.stat().st_dev, os.getuid())
    for root in run.root.parent.glob("*"):
        theirs = Checkpoints(RunFolder(root))
        with suppress(OSError):
            folder = theirs.folder.stat()
            if (folder.st_dev, folder.st_uid) == place and not root.samefile(run.root):
                found[theirs] = theirs.spare_bytes()
    return sorted(filter(found.get, found), key=found.__getitem__, reverse=True)


def _take_from(theirs: Checkpoints, bytes_to_leave: int) -> bool:
    removed = []
    with suppress(OSError):
        removed = theirs.thin(bytes_to_leave)
    for step in removed:
        log.warning("The disk is nearly full, so %s is removed.", theirs.run.checkpoint(step))
    return bool(removed)
