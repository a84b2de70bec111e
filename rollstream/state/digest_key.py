"""The key of digests that cover a secret. Without it, nobody can try guesses against them."""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rollstream.schemas.config import Config

_FOR_THIS_PROCESS = secrets.token_hex(32).encode()


def key_file() -> Path:
    state = os.getenv("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "rollstream", "digest-key")


def user_key() -> bytes:
    """The key for the run folder, made at its first use. One that cannot be saved is used once."""
    file = key_file()
    with suppress(OSError):
        if key := file.read_bytes().strip():
            return key
    with suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX)
            if not (key := opened.read().strip()):
                key = secrets.token_hex(32).encode()
                opened.write(key)
        return key
    return _FOR_THIS_PROCESS


def redis_key(config: Config) -> bytes:
    """The key for Redis: its password, which every machine has, unless the run folder holds it."""
    password = unquote(urlsplit(config.redis.url).password or "").encode()
    with suppress(OSError):
        if b"requirepass %b\n" % password in config.run_folder.redis_settings.read_bytes():
            return user_key()
    return password or user_key()
