"""Proves that the run of this name, in a Redis that others may share, is the config's own.

The proof is the run folder's id. A command on a machine without the folder has only the config to
go by, and must name the same model, data and reward as the run's own.
"""

import asyncio
import socket
import time
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import psutil
from msgspec import Struct

from rollstream.pipeline.registry import Registry
from rollstream.pipeline.sources import source_name
from rollstream.pipeline.store import Store
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RestartError
from rollstream.schemas.messages import Process, decode, encode
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import folder
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.digest_key import key_file, redis_key
from rollstream.state.inputs import (
    ALL_KEYS,
    REWARD_KEYS,
    changed_keys,
    has_other_key,
    reward_digests,
)

Intent = Literal["read", "write", "lead"]


class Home(Struct):
    """Where the run lives, as Redis keeps it."""

    id: str
    folder: str
    host: str
    project: dict[str, str]
    """The names of its model, data, reward and workflow, by config key."""
    code: dict[str, str] = {}
    """The digests of the reward, the workflow and the advantage when the run last started."""


def digests(config: Config, keys: Collection[str] = REWARD_KEYS) -> dict[str, str]:
    """The digests of the user's code, as Redis keeps them for the run's other machines."""
    return reward_digests(config, keys, redis_key(config))


async def prove(
    config: Config, store: Store, intent: Intent, code: dict[str, str] | None = None
) -> None:
    """Raises InputError unless the run in Redis is this config's, or nobody's yet.

    A worker that was started by hand passes the digests of the `code` that it runs, and need not
    have the run's other code.
    """
    run, home = config.run_folder, await _home(store)
    started = (await store.redis.hget(store.key("state"), "owner") or b"").decode()
    theirs, ours = started or (home.id if home else ""), folder.id_of(run)
    if not theirs:
        return
    if home and _is_another_folder_here(home, run):
        relation = "of which this one is a copy" if ours == theirs else "and not to this one"
        raise _refusal(config, f"belongs to the folder {home.folder}, {relation}")
    if ours == theirs:
        return
    if started and (intent == "lead" or Checkpoints(run).complete()):
        raise _refusal(config, "belongs to another run folder", may_archive=True)
    if home:
        names = _project(config)
        keys = [key for key in names if home.project.get(key, names[key]) != names[key]]
        if started and intent == "write":
            code = digests(config) if code is None else code
            if not keys and has_other_key(home.code, code):
                raise InputError(
                    "Cannot tell whether this config passes the run's values to your code. Use "
                    f"the same Redis password as {home.host}, or without one, copy its "
                    f"rollstream/digest-key to {key_file()}."
                )
            keys += changed_keys(config, home.code, code)
        if keys:
            where = f"{home.folder} on {home.host}"
            raise _refusal(config, f"belongs to {where}, whose {keys[0]} is not this config's")


async def reserve(config: Config, store: Store) -> None:
    """Takes the run's name for this folder, if it is nobody's yet. Call it before adding tasks."""
    await prove(config, store, "write")
    if not await _home(store) and not await store.redis.hexists(store.key("state"), "owner"):
        await store.redis.set(store.key("home"), encode(_home_of(config)), nx=True)
        await prove(config, store, "write")


async def lead(config: Config, store: Store) -> None:
    """Records that the run is this folder's. The supervisor calls it under the folder's lock."""
    await prove(config, store, "lead")
    await _outwait_other_leader(config, store)
    ours = _home_of(config)
    # Of two that start at the same moment, the second is refused here.
    await store.redis.set(store.key("home"), encode(ours), nx=True)
    await prove(config, store, "lead")
    await store.redis.set(store.key("home"), encode(ours))


async def keep_leading(config: Config, store: Store) -> None:
    """Records it again whenever Redis has lost its data."""
    ours = encode(_home_of(config))
    while True:
        await asyncio.sleep(1)
        if not await store.redis.exists(store.key("home")):
            await store.redis.set(store.key("home"), ours, nx=True)


async def prove_archivable(config: Config, store: Store) -> None:
    """As `prove`, but `--fresh` may also set aside a queue whose folder has been deleted."""
    home = await _home(store)
    if not home or home.folder == str(config.folder):
        return
    if home.host != socket.gethostname() or _is_another_folder_here(home, config.run_folder):
        await prove(config, store, "read")


async def keep_proving(config: Config, store: Store, code: dict[str, str]) -> None:
    """Ends a worker that was started by hand once the run is another's, or has other `code`."""
    home = await _home(store)
    theirs = home.code if home else {}
    while True:
        await asyncio.sleep(0.5)
        await prove(config, store, "read")
        home = await _home(store)
        if home and home.code != theirs:
            theirs = home.code
            if keys := changed_keys(config, theirs, code):
                raise RestartError(
                    f"The run has resumed, and this process has the old {keys[0]}. Restart it."
                )


async def _home(store: Store) -> Home | None:
    data = await store.redis.get(store.key("home"))
    return decode(data, Home) if data else None


def _home_of(config: Config) -> Home:
    run_id, host = folder.ensure_id(config.run_folder), socket.gethostname()
    return Home(run_id, str(config.folder), host, _project(config), digests(config, ALL_KEYS))


def _project(config: Config) -> dict[str, str]:
    """Names the project by the last parts of its paths, since the rest may differ by machine."""
    parts = config.reward.parts.values()
    return {
        "model.path": Path(config.model.path).name,
        "data.train": " ".join(sorted(map(source_name, config.data.train))),
        "reward.fn": " ".join(sorted(Path(part.fn).name for part in parts)),
        "rollout.workflow": Path(config.rollout.workflow).name,
    }


def _is_another_folder_here(home: Home, ours: RunFolder) -> bool:
    theirs = RunFolder(Path(home.folder))
    try:
        is_ours = ours.root.exists() and theirs.root.samefile(ours.root)
        return not is_ours and folder.id_of(theirs) == home.id
    except PermissionError:
        # Another user's. On another machine, the same path may be anything, such as /root.
        return home.host == socket.gethostname()
    except (FileNotFoundError, NotADirectoryError):
        return False


async def _outwait_other_leader(config: Config, store: Store) -> None:
    """Raises InputError if a copy of the folder is live. A killed run's heartbeat soon ends."""

    def leads(each: Process) -> bool:
        may_be_alive = each.host != socket.gethostname() or psutil.pid_exists(each.pid)
        return each.role == "syncer" and may_be_alive

    deadline = time.monotonic() + config.run.lease + 2
    while other := next(filter(leads, await Registry(store).processes()), None):
        if time.monotonic() > deadline:
            raise _refusal(config, f"is live, with process {other.pid} on {other.host}")
        await asyncio.sleep(0.2)


def _refusal(config: Config, problem: str, *, may_archive: bool = False) -> InputError:
    other_way = ", or set that run aside with `train --fresh`" if may_archive else ""
    return InputError(
        f"The run named {config.run.name!r} in this Redis {problem}. Choose another "
        f"run.name{other_way}."
    )
