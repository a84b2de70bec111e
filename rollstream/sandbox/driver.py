"""The first process inside a sandbox. It forks for each run, which costs far less than a start.

It is passed to Python as text, and imports little, since every program waits for it. Requests are
marshalled. A result is `HEADER` and two streams, which the other side reads as plain bytes.

For a program that is to be tested, this process runs the tests, and then ends. It gets them only
after the fork, so they are never in the program's memory.

pytest takes long to start. So for tests that need it, the first process starts it once, and leaves
all of the above to a new fork for each program. It never reads a program or a test itself.
"""

import builtins
import io
import marshal
import os
import resource
import site
import sys
import time
from _signal import SIG_DFL, SIGINT, SIGKILL, signal
from _struct import Struct

TYPE_CHECKING = False  # Every program would wait for `typing`.
if TYPE_CHECKING:
    from typing import Any

HEADER = Struct("<i??QQ")
"""Exit code, timed out, files left behind, and the sizes of the two streams."""
READY, PASSED, FAILED = b"!", b"1", b"0"
PROGRAM = "main.py"
STREAMS = (".stdin", ".stdout", ".stderr")
NOBODY = 65534
# Address space that tests get beyond the program's limit, for pytest and the expected values.
_FOR_TESTS = 256 * 2**20
# And that which a program inherits from a parent that has started pytest.
_FOR_PYTEST = 32 * 2**20


def serve(settings: dict[str, int]) -> tuple[bytes, str, tuple[int, ...]]:
    """Returns only in a forked child: the program, its prelude, and any pipes to its tests."""
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as results:
        while True:
            results.flush()
            try:
                program, prelude, stdin, timeout, modules = receive(requests)
            except EOFError:
                os._exit(0)
            for name, content in ((PROGRAM, program), (STREAMS[0], stdin)):
                with open(name, "wb") as file:
                    file.write(content)
            streams = [os.open(name, os.O_RDWR | os.O_CREAT, 0o600) for name in STREAMS]
            install(modules)
            if not modules:
                # Its imports are then done once, for all runs of this program.
                exec(prelude, {})
            ours, theirs = pipes() if modules else ((), ())
            pid = os.fork()
            for fd in theirs if pid else ours:
                os.close(fd)
            if not pid:
                os.setsid()
                for number, fd in enumerate(streams):
                    os.dup2(fd, number)
                return program, prelude, theirs
            if modules:
                passed = test(requests, results.fileno(), settings, (*ours, streams[1]), timeout)
                wait(pid, 0, bool(settings["isolated"]))
                os.write(results.fileno(), PASSED if passed else FAILED)
                os._exit(0)
            code, timed_out = wait(pid, timeout, bool(settings["isolated"]))
            out, err = (os.pread(fd, os.fstat(fd).st_size, 0) for fd in streams[1:])
            for fd in streams:
                os.close(fd)
            results.write(HEADER.pack(code, timed_out, not tidy(), len(out), len(err)))
            results.writelines((out, err))


def fork_for_each_program(settings: dict[str, int]) -> None:
    """Returns only in a fork. Ends if a program has left anything that the next could notice."""
    import gc
    import select

    with open(os.dup(0), "rb") as requests:
        install(*receive(requests))
    from rollstream.sandbox.checker import start_pytest

    start_pytest()
    # pytest collects garbage as it ends, which would copy every page.
    gc.freeze()
    settings["processes"] += 1
    settings["memory"] += _FOR_PYTEST
    mode = os.stat(".").st_mode
    attributes = os.listxattr(".")
    while True:
        os.write(1, READY)
        select.select([0], [], [])
        pid = os.fork() if settings["isolated"] else 0
        if not pid:
            return
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        wait(pid, 0, True)
        if not tidy() or (os.stat(".").st_mode, os.listxattr(".")) != (mode, attributes):
            os._exit(0)


def install(modules: "list[tuple[str, Any]]") -> None:
    for name, compiled in modules:
        sys.modules[name] = type(sys)(name)
        exec(compiled, vars(sys.modules[name]))


def receive(requests: io.BufferedReader) -> "tuple[Any, ...]":
    """A request is marshalled twice, as marshal would read a stream one small value at a time."""
    return tuple(marshal.loads(marshal.load(requests)))


def pipes() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each of two processes, where it reads from the other and where it writes to it."""
    there, back = os.pipe(), os.pipe()
    return (back[0], there[1]), (there[0], back[1])


def test(
    requests: io.BufferedReader,
    results: int,
    settings: dict[str, int],
    fds: tuple[int, ...],
    timeout: float,
) -> bool:
    """Asks for the tests and runs them. `fds` are the pipes to the program, and its output."""
    from rollstream.sandbox.checker import ProgramPeer, passes

    os.write(results, READY)
    tests = receive(requests)
    limit(settings | {"memory": settings["memory"] + _FOR_TESTS})
    # The program has not run yet, so a failure up to here is not its fault.
    os.write(results, READY)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in range(len(STREAMS)):
        os.dup2(nowhere, number)
    reading, writing, stdout = fds
    return passes(ProgramPeer(reading, writing, stdout, timeout), *tests)


def wait(pid: int, timeout: float, isolated: bool) -> tuple[int, bool]:
    """Ends the program at the latest after `timeout`, and with it all that it started."""
    began = time.monotonic()
    while not (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        waited = time.monotonic() - began
        if waited > timeout:
            break
        time.sleep(min(0.0005 + waited / 20, 0.02))
    os.kill(pid, SIGKILL)
    try:  # noqa: SIM105
        # To the first process of a namespace, -1 is all the others in it.
        os.kill(-1 if isolated and os.getpid() == 1 else -pid, SIGKILL)
    except ProcessLookupError:
        pass
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        while True:
            os.wait()
    except ChildProcessError:
        return code, not ended


def tidy() -> bool:
    """Whether the folder is as good as new."""
    try:
        for name in (PROGRAM, *STREAMS):
            os.unlink(name)
        return not os.listdir()
    except OSError:
        return False


def limit(settings: dict[str, int]) -> None:
    limits = {
        resource.RLIMIT_AS: settings["memory"],
        resource.RLIMIT_FSIZE: settings["output"],
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CORE: 0,
    }
    if settings["isolated"]:
        # The kernel counts by user and namespace, so the driver is among them.
        limits[resource.RLIMIT_NPROC] = settings["processes"] + 1
    for kind, wanted in limits.items():
        hard = resource.getrlimit(kind)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (value, value))


def load(name: str, program: bytes, prelude: str) -> object:
    """The prelude's names become built-in ones, so that they never count as the program's own."""
    provided: dict[str, object] = {}
    exec(prelude, provided)
    vars(builtins).update(provided | vars(builtins))
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = sys.argv[0] = PROGRAM
    try:
        exec(compile(program, PROGRAM, "exec"), vars(module))
    except Exception as error:
        # Under tests there is no input, for which an example after the solution may ask.
        if name == "__main__" or not isinstance(error, EOFError):
            below_ours = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(below_ours), below_ours)
            sys.exit(1)
    return module


def run(program: bytes, prelude: str, to_tests: tuple[int, ...]) -> None:
    """Under tests the program is a module, so its `if __name__ == "__main__"` does not run."""
    if not to_tests:
        load("__main__", program, prelude)
        return
    from rollstream.sandbox.remote import OPERATIONS, Peer

    reading, writing = to_tests
    own = {
        "load": lambda: load("solution", program, prelude),
        "apply": lambda function, arguments: function(*marshal.loads(arguments)),
    }
    Peer(reading, writing, OPERATIONS | own).serve()


def main() -> None:
    settings, folders = marshal.loads(bytes.fromhex(sys.argv.pop()))
    if settings["drop_root"]:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    # A namespace's first process gets no signal from inside that it has no handler for.
    signal(SIGINT, SIG_DFL)
    site.setquit()
    sys.path += folders
    if settings["pytest"]:
        fork_for_each_program(settings)
    else:
        os.write(1, READY)
    job = serve(settings)
    limit(settings)
    run(*job)


if __name__ == "__main__":
    main()
