"""Ends a reward process once the pool's own process is gone: `python guard.py PID`.

A child that is stopped, or spins in C code, cannot notice that itself, and macOS has no
parent-death signal. This runs by its path and imports nothing of ours, to stay small.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil


def kill_tree(pid: int) -> None:
    """Kill the process group that `pid` leads, and descendants that have left it."""
    descendants = []
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        if pid != os.getpid():
            leader.suspend()  # It must not replace what is killed below.
        descendants = leader.children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    # macOS refuses to signal a group that holds only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    # In its own group, this outlives a signal to the pool's group. If it is stopped when the pool
    # dies, the kernel sends the orphaned group SIGHUP and SIGCONT.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.setpgid(0, 0)
    sys.stdin.buffer.read()
    kill_tree(int(sys.argv[1]))
