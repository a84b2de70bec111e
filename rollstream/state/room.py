"""Keeps a run's spare checkpoints from taking room on the disk that is needed for anything else.

A checkpoint is *spare* if it stays only so that the user can go back to it. The latest ones, the
best ones and those of `learner.keep_every` never are, nor any under `learner.keep_checkpoints`.
A run removes only its own.
"""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from rollstream.schemas.config import Config
from rollstream.schemas.errors import RestartError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.checkpoints import LATEST_KEPT, Checkpoints

SPARE_SHARE = 0.25
"""Of the room that a run's spare checkpoints could have, the share that they may take."""
ROOM_FOR_RECORDS = 2**30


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
    """Thins the spare checkpoints to their share.

    `checkpoint_bytes` is the size of the next checkpoint, for a run that has none to go by.
    """
    ours = Checkpoints(run)
    size = max([checkpoint_bytes, *map(ours.bytes_in, ours.complete()[-1:])])
    needed = room_to_leave(size) - ours.bytes_being_written()
    surplus = shutil.disk_usage(run.root).free - needed
    ours.thin(SPARE_SHARE * (surplus + ours.spare_bytes()))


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
        if not ours.thin(half):
            raise
        if error.errno == errno.EDQUOT:
            # The disk still looks roomy, so they would grow back.
            ours.limit_spare_bytes(half)
        raise RestartError(f"{error.strerror}. Older checkpoints have made room.") from None
