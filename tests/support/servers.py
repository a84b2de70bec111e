"""Real inference servers on free loopback ports, as context managers and as fixtures."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from rollstream.processes.children import free_port
from tests.support.manual import ROOT, shown
from tests.support.receiver import PLUGINS

START_TIMEOUT = 300
SPAWNING = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    @property
    def pid(self):
        return self.process.pid


def embedded_server(model, *flags, port=None, env=None):
    """Serves `model` in fp32 as "tiny" with a context of 1024, unless `flags` say otherwise."""
    command = [sys.executable, "-P", "-m", "rollstream.embedded", model]
    return _serve(command, flags, port, {"PYTHONPATH": str(ROOT)} | (env or {}))


def teacher_server(model):
    """The same as `embedded_server`, started as the manual says for a teacher."""
    command = [sys.executable, "-P", "-m", *shlex.split(shown("rollstream teacher"))]
    command[command.index("TEACHER")] = model
    return _serve(command, (), None, {"PYTHONPATH": str(ROOT)})


def vllm_server(executable, model, *flags, port=None, env=None, line=None):
    """The same as `embedded_server`, on real vLLM, started as the manual says."""
    executable = Path(shutil.which(executable) or executable).absolute()
    command = ["env", *shlex.split(line or shown("VLLM_SERVER_DEV_MODE=1 vllm serve"))]
    command[command.index("serve") + 1] = model
    command += ["--enforce-eager", "--max-num-seqs", 64, "--kv-cache-memory-bytes", 2**28]
    settings = {
        "PATH": f"{executable.parent}{os.pathsep}{os.environ['PATH']}",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # These three only make it start sooner.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    return _serve(command, flags, port, settings | (env or {}))


def receiving_vllm_server(executable, model, backend, plugin):
    """With vLLM's own engine for weights, under which `plugin` replaces the calls to CUDA."""
    return vllm_server(
        *(executable, model, "--weight-transfer-config", json.dumps({"backend": backend})),
        *("--worker-extension-cls", f"{plugin}.Extension"),
        env={
            "PYTHONPATH": PLUGINS,
            "VLLM_ALLOW_INSECURE_SERIALIZATION": str(int(backend == "ipc")),
        },
    )


@contextmanager
def _serve(command, flags, port, env):
    port = port or free_port()
    command = [
        *(*command, "--host", "127.0.0.1", "--port", port, "--served-model-name", "tiny"),
        *("--dtype", "float32", "--max-model-len", 1024, *flags),
    ]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | env
        )
        try:
            server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
            deadline = time.monotonic() + START_TIMEOUT
            while not _is_healthy(port):
                starting = process.poll() is None and time.monotonic() < deadline
                assert starting, f"The server did not start:\n{server.log.read_text()[-4000:]}"
                time.sleep(0.05)
            yield server
        finally:
            _kill_tree(process)


def _is_healthy(port):
    with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection, suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _kill_tree(process):
    children = []
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(process.pid).children(recursive=True)
    for member in (process, *children):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@pytest.fixture(scope="session")
def embedded_url(tiny_model):
    with embedded_server(tiny_model) as server:
        yield server.url


@pytest.fixture(scope="session")
def vllm_url(vllm_command, tiny_model):
    with receiving_vllm_server(vllm_command, tiny_model, "nccl", "over_gloo") as server:
        yield server.url


@pytest.fixture(scope="session", params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def server_url(request):
    """Shared by all tests, so leave it resumed, on its first weights and labelled "default"."""
    return request.getfixturevalue(f"{request.param}_url")
