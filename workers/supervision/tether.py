"""Runs a command until standard input closes, then kills it and all that it started.

The supervisor holds the other end, so its children end when it does, however it dies. This file
is run as a script with only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    # Covers the tether itself being killed, where the system offers it.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def main(command: list[str]) -> int:
    try:
        child = subprocess.Popen(command, process_group=0, preexec_fn=die_with_parent)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 127
    for forwarded in (signal.SIGTERM, signal.SIGINT):
        signal.signal(forwarded, lambda number, _: child.send_signal(number))
    # A shell in the child's group, so that the group ends even if every Python process is killed.
    guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], process_group=child.pid)
    code = child.wait()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    guard.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
