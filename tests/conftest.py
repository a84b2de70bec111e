import functools
import gc
import os
import signal
import subprocess
import sys

import pytest

from rollstream.common import text as redaction
from tests.support.needs import missing
from tests.support.tiny import write_tiny_model

pytest_plugins = [
    "tests.support.servers",
    "tests.support.runs",
    "tests.support.queues",
    "tests.support.hub",
    "tests.support.null_gpu",
    "tests.support.environments",
]

# Several processes share few cores, where torch's own threads only fight each other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ.pop("ROLLSTREAM_REDIS_URL", None)
# Under nohup, the commands that are tested would inherit its deafness.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Each starts several processes that import torch, or downloads something.
LONG_FIXTURES = {"run_of", "vllm_command", "null_gpu", "verl_files"}
SHARING_SERVERS = {"test_contract", "test_syncer", "test_teacher"}
# These come last, so that no process is left alone with a long test.
BRIEF_RUNS = {"test_cli", "test_mistakes", "test_plan"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_costly = LONG_FIXTURES.intersection(item.fixturenames) or item.get_closest_marker("vllm")
        if is_costly and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.long)
        # Tests that share a costly fixture stay in one of pytest-xdist's processes.
        if item.path.stem in SHARING_SERVERS or "vllm_url" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("servers"))
        elif "run_of" not in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=lambda item: item.path.stem in BRIEF_RUNS)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("other-model"), seed=1)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """`vision_model(family)`: its folder, which has the family's name."""
    from tests.support.vision import write_vision_model

    folder = tmp_path_factory.mktemp("vision")
    return functools.cache(lambda family: write_vision_model(family, folder / family))


@pytest.fixture(scope="session")
def vllm_command():
    # It halves a start. Tests about vLLM's processes ask for `SPAWNING`, which is the default.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    return os.environ.get("ROLLSTREAM_TEST_VLLM") or missing("vLLM, named by ROLLSTREAM_TEST_VLLM")


def files_of(package, version, tmp_path_factory):
    """A package's folder, without its dependencies."""
    folder = tmp_path_factory.mktemp(package)
    install = "-m pip install --quiet --no-deps --no-compile --target"
    subprocess.run([sys.executable, *install.split(), folder, f"{package}=={version}"], check=True)
    return folder / package


@pytest.fixture(scope="session")
def trl_files(tmp_path_factory):
    """For its chat templates and reward files."""
    return files_of("trl", "1.20.0", tmp_path_factory)


@pytest.fixture(scope="session")
def verl_files(tmp_path_factory):
    """For its reward files."""
    return files_of("verl", "0.9.1", tmp_path_factory)


@pytest.fixture(scope="session", autouse=True)
def with_a_digest_key_of_its_own(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def without_earlier_secrets(monkeypatch):
    """One that an earlier test's config gave would be hidden, whatever this test's code does."""
    monkeypatch.setattr(redaction, "_given", {})


@pytest.fixture(scope="module", autouse=True)
def without_process_groups_left():
    """Each in-process trainer makes a gloo group, whose threads would slow every later test."""
    yield
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()
