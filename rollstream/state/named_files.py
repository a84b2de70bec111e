"""The files that the kwargs of a user's reward or workflow name, and which of them are its inputs.

A name does not tell a table of answers from a log. So the processes that run the user's code note
how it opens each file, and a file that it writes is no input.
"""

import hashlib
import hmac
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rollstream.common.text import is_secret
from rollstream.schemas.config import Config
from rollstream.state.digest_key import user_key

NO_INPUT = ""
"""The digest of a setting that names no file, or one of the run's own."""

# A larger file is known by its size and time, so that it does not hold up each start.
_LARGEST_READ = 2**30
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def watch_named_files(config: Config) -> None:
    """From now on, notes in the run folder whether this process reads or writes each of them."""
    settings_by_path: dict[str, list[str]] = {}
    for setting, paths in _named_paths(config).items():
        for path in paths:
            settings_by_path.setdefault(path, []).append(setting)
    run, noted = config.run_folder, set[tuple[str, str]]()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            file, use = arguments[0], "write" if arguments[2] & _WRITING else "read"
        elif event == "os.rename":
            file, use = arguments[1], "write"
        else:
            return
        # An error here would fail the user's own call. The file may be a descriptor.
        with suppress(OSError, TypeError, ValueError):
            path = os.path.realpath(os.fsdecode(file))
            if path in settings_by_path and (path, use) not in noted and run.id.exists():
                noted.add((path, use))
                with run.file_uses.open("a", encoding="utf-8") as uses:
                    uses.writelines(f"{use} {each}\n" for each in settings_by_path[path])

    if settings_by_path:
        sys.addaudithook(on_event)


def file_digests(config: Config, before: Mapping[str, str]) -> dict[str, str]:
    """A digest for each setting that may name a file. `before` has those of the last start."""
    uses, digests = _uses(config), {}
    for setting, paths in _named_paths(config).items():
        # If the run made it unseen, as a subprocess or sqlite3 does, it was not there at first.
        is_unseen_output = before.get(setting) == NO_INPUT and f"read {setting}" not in uses
        is_output = is_unseen_output or f"write {setting}" in uses
        digests[setting] = NO_INPUT if is_output else _digest(paths)
    return digests


def changed_files(config: Config, before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The settings whose inputs differ between these two results of `file_digests`."""
    uses = _uses(config)
    changed = (setting for setting in now if before.get(setting, now[setting]) != now[setting])
    return [setting for setting in changed if f"write {setting}" not in uses]


def _uses(config: Config) -> set[str]:
    with suppress(FileNotFoundError):
        return set(config.run_folder.file_uses.read_text("utf-8", "replace").splitlines())
    return set()


def _named_paths(config: Config) -> dict[str, set[str]]:
    """By setting, the paths that its text may mean: from the working folder or the config's."""
    parts = config.reward.parts.items()
    tables = {f"reward.fn.{name}.kwargs": part.kwargs for name, part in parts if ":" in part.fn}
    tables["rollout.workflow_kwargs"] = config.rollout.workflow_kwargs
    for source, own in config.rollout.sources.items():
        tables[f"rollout.sources.{source}.workflow_kwargs"] = own.get("workflow_kwargs", {})
    folders = ["", *config.run.import_path]
    return {
        setting: {os.path.realpath(os.path.join(folder, text)) for folder in folders}
        for name, table in tables.items()
        for setting, text in _texts(name, table)
    }


def _texts(setting: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each text in the value that could be a path, after its setting."""
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            # A new key in `api_key_file` changes nothing that the run computes.
            stem = re.sub(r"(?i)_?(file|path)$", "", str(key))
            if stem == key or not is_secret(stem, ""):
                yield from _texts(f"{setting}.{key}", each)
    elif isinstance(value, str) and value and value.isprintable():
        yield setting, os.path.expanduser(value)


def _digest(paths: set[str]) -> str:
    """It is keyed, since a file may hold a short secret."""
    contents = []
    for path in filter(os.path.isfile, paths):
        with suppress(OSError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size > _LARGEST_READ:
                contents.append(f"{status.st_size} {status.st_mtime_ns}")
            else:
                contents.append(hashlib.file_digest(file, "sha256").hexdigest())
    if not contents:
        return NO_INPUT
    return hmac.digest(user_key(), " ".join(sorted(contents)).encode(), "sha256")[:8].hex()
