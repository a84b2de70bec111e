"""Guards a run folder: its id, its locks, the configs that trained it, and the user's files.

The locks are `flock`s, so the kernel frees one when its holder dies, however it dies.
"""

import asyncio
import fcntl
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from rollstream.common.config_files import to_toml
from rollstream.pipeline.spool import IdScheme
from rollstream.schemas.config import Config
from rollstream.schemas.config.rollout import HUB, split_source
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import migrations
from rollstream.state.checkpoints import Checkpoints, write_atomically


def id_of(run: RunFolder) -> str:
    """The run's id. Empty if nothing has been started or enqueued in the folder."""
    if run.id.is_file():
        return run.id.read_text().strip()
    # Each checkpoint has it too.
    checkpoint = Checkpoints(run).latest()
    return checkpoint.run_id if checkpoint else ""


def ensure_id(run: RunFolder) -> str:
    if not run.id.is_file():
        run.root.mkdir(parents=True, exist_ok=True)
        write_atomically(run.id, f"{id_of(run) or uuid.uuid4().hex}\n".encode())
    return id_of(run)


def note_id_scheme(run: RunFolder, scheme: IdScheme) -> None:
    write_atomically(run.id_scheme, b"%d\n" % scheme)


def refuse_overwriting(config: Config) -> None:
    """Raises InputError if a run in `run.dir` would replace something that is the user's."""
    run, advice = config.run_folder, "Choose another run.dir, such as a new folder."
    for key, path in _inputs(config):
        if any(path.is_relative_to(output.resolve()) for output in run.outputs):
            raise InputError(f"{key} is {path}, which this run would overwrite. {advice}")
    has_started = run.lock("supervisor").exists() or Checkpoints(run).complete()
    for output in () if has_started else run.outputs:
        is_empty_folder = output.is_dir() and not any(output.iterdir())
        if os.path.lexists(output) and not is_empty_folder:
            raise InputError(f"{output} is not a run's, and this run would overwrite it. {advice}")


def refuse_unwritable(config: Config) -> None:
    nearest = next(each for each in (config.folder, *config.folder.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot use {config.folder}: {nearest} is no folder that can be written.")


def refuse_moving(config: Config) -> None:
    """Raises InputError if the run folder holds more than a run."""
    run = config.run_folder
    code = (("run.import_path", Path(each).resolve()) for each in config.run.import_path)
    for key, path in (*_inputs(config), *code):
        if path.is_relative_to(run.root.resolve()):
            raise InputError(f"--fresh would move {run.root}, and with it {key}, {path}.")
    if not any(each.exists() for each in (run.logs, run.locks, run.id)) and any(run.root.iterdir()):
        raise InputError(f"--fresh would move {run.root}, which is not a run folder.")


def _inputs(config: Config) -> Iterator[tuple[str, Path]]:
    places = [
        ("model.path", config.model.path),
        ("model.adapter", config.model.adapter),
        ("learner.reference_model", config.learner.reference_model),
        ("critic.path", config.critic.path),
        *(("data.train", split_source(source)[1]) for source in config.data.train),
        *(("data.eval", split_source(source)[1]) for source in config.data.eval),
    ]
    for key, place in places:
        path = place.removeprefix(HUB)
        if os.path.isabs(path):
            yield key, Path(path).resolve()


class FolderGuard:
    """Notices a run folder that is moved, deleted or replaced while it is in use."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._id = ensure_id(run)

    def check(self) -> None:
        if not self.run.id.is_file() or id_of(self.run) != self._id:
            raise RollstreamError(
                f"The run folder {self.run.root} was moved or deleted while the run was live. If "
                "it was moved, set run.dir to its new place, and the run resumes."
            )


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether the lock was free, and is now ours."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        file.truncate(0)
        print(os.getpid(), socket.gethostname(), file=file, flush=True)
        yield True


def holder(path: Path) -> tuple[int, str] | None:
    """The process and host that hold the lock."""
    try:
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                pid, _, host = file.read().strip().partition(" ")
                return int(pid or 0), host
    except FileNotFoundError:
        pass
    return None


@asynccontextmanager
async def only_one(run: RunFolder, role: str) -> AsyncIterator[None]:
    """Holds the role's lock, or raises InputError. A killed holder gets a moment to go."""
    path, deadline = run.lock(role), time.monotonic() + 3
    while True:
        with try_lock(path) as locked:
            if locked:
                yield
                return
        if time.monotonic() > deadline and (other := holder(path)):
            raise InputError(
                f"{run.root} has a {role} already: process {other[0]} on {other[1]}. A second run "
                "needs a run.name and a folder of its own."
            )
        await asyncio.sleep(0.05)


def note_ending(run: RunFolder) -> None:
    """If this process is the run's supervisor, tells `status` that it is ending the others."""
    if holder(run.lock("supervisor")) == (os.getpid(), socket.gethostname()):
        with suppress(OSError):
            run.ending.touch()


def is_ending(run: RunFolder) -> bool:
    """Whether the present supervisor is ending the run's processes, or has been asked to."""
    lock = run.lock("supervisor")
    for file in (run.ending, run.stop_request) if holder(lock) else ():
        # An older file is the last supervisor's.
        with suppress(FileNotFoundError):
            if file.stat().st_mtime_ns >= lock.stat().st_mtime_ns:
                return True
    return False


def config_at(run: RunFolder, step: int) -> Path:
    """The config that trained this step, or for step 0 the first."""
    earlier = [each for each in run.steps_in(run.configs, ".toml") if each <= max(step, 1)]
    return run.config_from(earlier[-1]) if earlier else run.config


def save_started_config(config: Config) -> None:
    """A config counts only once it has trained a step, and until then is `started.toml`."""
    run, text = config.run_folder, to_toml(config).encode()
    run.configs.mkdir(exist_ok=True)
    has_steps = run.metrics.exists() and run.metrics.stat().st_size
    if has_steps and migrations.has_only_its_last_config(run):
        write_atomically(run.config_from(1), run.config.read_bytes())
    write_atomically(run.started_config, text)
    if not has_steps:
        write_atomically(run.config, text)


def save_trained_config(run: RunFolder, step: int) -> None:
    """Saves the started config as `configs/step-N.toml`, and drops those of any later steps."""
    if not run.started_config.exists():
        return
    text, steps = run.started_config.read_bytes(), run.steps_in(run.configs, ".toml")
    for later in (each for each in steps if each >= step):
        run.config_from(later).unlink()
    earlier = [each for each in steps if each < step]
    if not earlier or run.config_from(earlier[-1]).read_bytes() != text:
        write_atomically(run.config_from(step), text)
    write_atomically(run.config, text)
