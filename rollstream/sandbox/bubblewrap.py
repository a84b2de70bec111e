"""Starts a command in bubblewrap, where it sees Python, the system's libraries and nothing else.

A seccomp filter refuses the system calls that lead around the sandbox's limits.
"""

import errno
import json
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from rollstream.sandbox.driver import NOBODY, STREAMS

PYTHON = os.path.realpath(sys.executable)
if not Path(PYTHON).is_relative_to(os.path.realpath(sys.base_prefix)):
    # A virtual environment that holds a copy.
    PYTHON = os.path.realpath(getattr(sys, "_base_executable", PYTHON))
HOME = "/tmp"
# Not all of /usr: containers often keep their project in /usr/src.
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")

Spawn = Callable[[list[str], list[int]], "subprocess.Popen[bytes]"]
"""Starts a command, and passes it these file descriptors."""

# Each call's number on x86-64 and on AArch64.
_REFUSED = {
    # In a namespace of its own, a program could mount memory without limit.
    "unshare": (272, 97),
    # Its flags are out of a filter's reach. The C library falls back to `clone`.
    "clone3": (435, 435),
    # Memory that belongs to no address space.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    # The user's keyring is in no namespace.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Control of the driver, and sight of the tests in it.
    "ptrace": (101, 117),
    "perf_event_open": (298, 241),
    "bpf": (321, 280),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # On a busy machine, a driver of low priority would hardly run.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # Its operations pass no filter.
    "io_uring_setup": (425, 425),
}
MACHINES = ("x86_64", "aarch64")
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_CLONE_NEWUSER, _X32_CALLS, _AF_VSOCK = 0x10000000, 0x40000000, 40
_SHARED_ANONYMOUS, _ALL_BITS = 0x21, 0xFFFFFFFF

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)
# Calls that are refused for one argument: its index, a mask, and a test of the masked bits.
_REFUSED_IF = {
    "clone": ((56, 220), 0, _CLONE_NEWUSER, _IF_EQUAL, _CLONE_NEWUSER),
    # A virtual machine's sockets to its host ignore network namespaces.
    "socket": ((41, 198), 0, _ALL_BITS, _IF_EQUAL, _AF_VSOCK),
    # The limits and the cores of another process, such as the driver.
    "prlimit64": ((302, 261), 0, _ALL_BITS, _IF_AT_LEAST, 1),
    "sched_setaffinity": ((203, 122), 0, _ALL_BITS, _IF_AT_LEAST, 1),
    # Such pages stay in memory when no process maps them any more, and nothing counts them.
    "mmap": ((9, 222), 3, _SHARED_ANONYMOUS, _IF_EQUAL, _SHARED_ANONYMOUS),
}


@cache
def must_drop_root() -> bool:
    """Whether programs must run as `nobody`, as the kernel puts no limit on root's processes."""
    ranges = [
        map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()
    ]
    return os.getuid() == 0 and any(first <= NOBODY < first + count for first, _, count in ranges)


def start(command: list[str], folders: list[str], scratch_bytes: int, spawn: Spawn) -> int:
    """Starts the command, which can also read `folders`, and returns its id. Raises OSError."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise OSError("bwrap is not on PATH")
    if platform.machine() not in MACHINES:
        raise OSError(f"it runs only on {' and '.join(MACHINES)}")
    with ExitStack() as ours, ExitStack() as theirs:
        rules, info, gate = os.pipe(), os.pipe(), os.pipe()
        passed = [rules[0], info[1], gate[0]]
        for fd in passed:
            theirs.callback(os.close, fd)
        ours.callback(os.close, gate[1])
        report = ours.enter_context(open(info[0], "rb"))
        with open(rules[1], "wb") as file:
            file.write(seccomp_filter(platform.machine()))
        options = ["--unshare-all", "--unshare-user", "--hostname", "sandbox", "--as-pid-1"]
        options += ["--die-with-parent", "--cap-drop", "ALL"]
        options += ["--seccomp", str(rules[0]), "--info-fd", str(info[1])]
        if must_drop_root():
            options += ["--userns-block-fd", str(gate[0])]
            options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        process = spawn([bwrap, *options, *_mounts(folders, scratch_bytes), *command], passed)
        theirs.close()
        pid = process.pid
        # If this fails, so does bubblewrap, which says why.
        with suppress(OSError, ValueError):
            pid = json.loads(report.read())["child-pid"]
            child = Path("/proc", str(pid))
            if must_drop_root():
                for name in ("uid_map", "gid_map"):
                    (child / name).write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
            # When the machine runs out of memory, a program goes before the learner does.
            (child / "oom_score_adj").write_text("1000")
    return pid


def _mounts(folders: list[str], scratch_bytes: int) -> list[str]:
    mounts = ["--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", HOME, "--chdir", HOME]
    prefix = os.path.realpath(sys.base_prefix)
    libraries = [f"{prefix}/lib", f"{prefix}/{sys.platlibdir}"]
    installed = sysconfig.get_path("purelib", vars={"base": prefix})
    for path in dict.fromkeys([*_SYSTEM, *libraries, PYTHON]):
        mounts += _readable(path, path)
    is_hidden = os.path.isdir(installed) and installed not in folders
    if is_hidden:
        mounts += ["--tmpfs", installed]
    for path in folders:
        mounts += _readable(path, inside(path))
    if is_hidden:
        mounts += ["--remount-ro", installed]
    mounts += ["--dir", "/dev", "--symlink", HOME, "/dev/shm"]
    for device in ("null", "random", "urandom"):
        mounts += ["--dev-bind", f"/dev/{device}", f"/dev/{device}"]
    # It reads as zeros too, but cannot be mapped, which would give memory that nothing counts.
    mounts += ["--dev-bind", "/dev/full", "/dev/zero"]
    for stream in STREAMS:
        mounts += ["--symlink", f"{HOME}/{stream}", f"/dev/{stream.lstrip('.')}"]
    return [*mounts, "--remount-ro", "/"]


def inside(path: str) -> str:
    """Where a program finds one of `folders`: never in its own folder, where it can write."""
    return f"/host{path}" if Path(path).is_relative_to(HOME) else path


def _readable(path: str, target: str) -> list[str]:
    """Options that mount `path` read-only, below folders that every user may enter."""
    above = [str(folder) for folder in reversed(Path(target).parents[:-1])]
    return [*(word for each in above for word in ("--dir", each)), "--ro-bind-try", path, target]


def seccomp_filter(machine: str) -> bytes:
    """Classic BPF. An instruction is (operation, skip if true, skip if false, operand)."""
    column = MACHINES.index(machine)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURE[column]), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _REFUSE]
    for numbers in _REFUSED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    for numbers, index, mask, test, operand in _REFUSED_IF.values():
        program += [(_IF_EQUAL, 0, 5, numbers[column])]
        program += [(_LOAD, 0, 0, _FIRST_ARGUMENT_AT + 8 * index), (_AND, 0, 0, mask)]
        program += [(test, 0, 1, operand), _REFUSE, _ALLOW]
    return b"".join(struct.pack("=HBBI", *each) for each in [*program, _ALLOW])
