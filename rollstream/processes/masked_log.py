"""A child's log, which it writes through a pipe so that secrets can be taken out.

vLLM logs its own arguments, and a workflow's subprocesses print past all of Python's streams.
"""

import atexit
import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from rollstream.common.text import redacted_output

OWN_LINE_END = "\x1e\n"
"""Ends a role's own message, which is masked already and needs values such as `train` or 4096."""

_OWN_LINE = re.compile(rf"(\d{{4}}-\d\d-\d\d .*|){OWN_LINE_END}")
_LONGEST_LINE = 2**20


def mask_own_output(path: Path) -> None:
    """Sends this process's output through a `MaskedLog`. For a child that outlives its parent."""
    log = MaskedLog(path)
    with log.pipe:
        for fd in (1, 2):
            os.dup2(log.pipe.fileno(), fd)

    @atexit.register
    def finish() -> None:
        for fd in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
        log.wait()


def mask_logs_in(folder: Path) -> None:
    """Masks the `.log` files that a library has written by itself."""
    for file in folder.rglob("*.log"):
        if not file.is_symlink():
            with suppress(OSError):
                text = redacted_output(file.read_text("utf-8", "surrogateescape"))
                file.write_text(text, "utf-8", "surrogateescape")


class MaskedLog:
    """Appends to the file until every copy of `pipe` is closed."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("ab", buffering=0)
        self._start = self._file.tell()
        ours, theirs = os.pipe()
        self.pipe = os.fdopen(theirs, "wb")
        self._copying = threading.Thread(target=self._copy, args=[ours], daemon=True)
        self._copying.start()

    def wait(self) -> None:
        """Waits for the last lines. A process that has escaped its parent may hold the pipe."""
        self._copying.join(2)

    def tail(self) -> str:
        self.wait()
        with self._path.open("rb") as log:
            log.seek(max(self._start, self._path.stat().st_size - 50_000))
            return log.read().decode(errors="replace")

    def _copy(self, fd: int) -> None:
        """Copies whole lines, since a secret may arrive in two pieces."""
        held = b""
        with self._file, open(fd, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_LONGEST_LINE):
                held += chunk
                end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
                if not end and len(held) > _LONGEST_LINE:
                    end = held.rfind(b" ") + 1 or len(held)
                self._write(held[:end])
                held = held[end:]
            self._write(held)

    def _write(self, data: bytes) -> None:
        pieces = _OWN_LINE.split(data.decode(errors="surrogateescape"))
        pieces[::2] = map(redacted_output, pieces[::2])
        pieces[1::2] = [line + "\n" for line in pieces[1::2]]
        with suppress(OSError):  # A full disk must not block the child.
            self._file.write("".join(pieces).encode(errors="surrogateescape"))
