"""The Compose files as Compose resolves them, which needs no engine."""

import json
import os
import shutil
import subprocess

from tests.support.manual import ROOT
from tests.support.needs import missing

CONFIG = ROOT / "examples/project/config.toml"
OVERRIDES = {
    "two-gpus": [],
    "one-gpu": ["docker-compose.one-gpu.yml"],
    "cpu": ["docker-compose.cpu.yml"],
}


def program():
    found = os.environ.get("ROLLSTREAM_TEST_COMPOSE") or shutil.which("docker-compose")
    return found or missing("docker-compose, on PATH or named by ROLLSTREAM_TEST_COMPOSE")


def resolve(clone, flavour, **dotenv):
    """The services of a fresh clone, which has a .env only if settings are given."""
    clone.mkdir(exist_ok=True)
    files = [
        shutil.copy(ROOT / name, clone) for name in ("docker-compose.yml", *OVERRIDES[flavour])
    ]
    if dotenv:
        (clone / ".env").write_text("".join(f"{key}={value}\n" for key, value in dotenv.items()))
    done = subprocess.run(
        [
            program(),
            *(f"--file={file}" for file in files),
            *("--profile=cli", "--profile=tinker"),
            "config",
            "--format=json",
        ],
        capture_output=True,
        text=True,
        env={"PATH": os.environ["PATH"], "HOME": str(clone)},
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def settings_of(command):
    return [part.removeprefix("--set=") for part in command if part.startswith("--set=")]
