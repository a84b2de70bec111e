"""A real Docker engine in namespaces of its own, and Compose projects on it."""

import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import rollstream
from rollstream.common.config_files import load_config
from tests.deploy.compose import program
from tests.support.manual import ACTIVATED_PATH, ROOT
from tests.support.runs import read_jsonl

CPU_FILES = "docker-compose.yml:docker-compose.cpu.yml"
_CLONE_NEWNET = 0x40000000


class Engine:
    """Its network is the users' host: published ports are on its loopback."""

    def __init__(self, folder, log):
        self.log = log
        self.environment = os.environ | {
            "PATH": f"{folder / 'root/usr/bin'}{os.pathsep}{ACTIVATED_PATH}",
            "DOCKER_HOST": f"unix://{folder}/docker.sock",
            "DOCKER_CONFIG": str(log.parent),
            # Compose has BuildKit only through a plugin, which Debian 12 lacks.
            "DOCKER_BUILDKIT": "0",
            "TINKER_TELEMETRY": "0",
        }
        with log.open("w") as file:
            command = ["bash", Path(__file__).with_name("engine.sh"), folder]
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    def wait_until_up(self):
        while "API listen on" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.1)

    def close(self):
        started = psutil.Process(self.process.pid).children(recursive=True)
        self.process.kill()
        self.process.wait()
        _, alive = psutil.wait_procs(started, timeout=60)
        assert not alive

    def shell(self, command, folder="/", *, fails=False):
        """Runs a command on the host, and returns all that it printed."""
        command = command.replace("docker compose", program())
        done = subprocess.run(
            ["nsenter", f"--target={self.process.pid}", "--net", "bash", "-ec", command],
            cwd=folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert bool(done.returncode) == fails, f"{command}\n{done.stdout}"
        return done.stdout

    def call(self, function, *arguments):
        """Calls it on a thread that is in the host's network."""

        def entered():
            with open(f"/proc/{self.process.pid}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(entered).result()

    def process_with(self, pid):
        """The process that has this id in the engine's namespace."""

        def ids(process):
            """One for each namespace, from the outermost."""
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                return re.search(r"NSpid:(.*)", status)[1].split()
            return []

        depth = len(ids(self.process))
        started = psutil.Process(self.process.pid).children(recursive=True)
        return next(each for each in started if ids(each)[depth : depth + 1] == [str(pid)])

    def images(self):
        return set(self.shell("docker images --format {{.Repository}} -f dangling=false").split())


def fresh_clone(folder):
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", ":!tests"]
    for name in filter(None, subprocess.check_output(listed, cwd=ROOT, text=True).split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


class Stack:
    """A fresh clone, in which a user types commands. Its project is examples/project."""

    def __init__(self, engine, clone):
        self.engine, self.clone = engine, fresh_clone(clone)
        self.project = clone / "examples/project"
        self.set(COMPOSE_FILE=CPU_FILES, OMP_NUM_THREADS=1)

    def set(self, **variables):
        with (self.clone / ".env").open("a") as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items())

    def give_to(self, owner):
        subprocess.run(["chown", "-R", owner, self.project], check=True)

    def shell(self, command, **options):
        return self.engine.shell(command, self.clone, **options)

    def run(self, service, *command, **options):
        """A command in a new container of the service, which has no Redis."""
        flags = "--progress=quiet run --rm --no-deps -e REDIS_ADDRESS="
        return self.shell(f"docker compose {flags} {service} {shlex.join(command)}", **options)

    def logs(self, service=""):
        return self.shell(f"docker compose logs --no-log-prefix {service}")

    def containers(self, service=""):
        """As `docker inspect` shows them."""
        ids = self.shell(f"docker compose ps --all --quiet {service}").split()
        return json.loads(self.shell(f"docker inspect {' '.join(ids)}"))

    def state(self, service):
        return self.containers(service)[0]["State"]

    def is_healthy(self, service):
        return all(
            each["State"]["Health"]["Status"] == "healthy" for each in self.containers(service)
        )

    def processes(self, service):
        """The command lines of those that run in the service's first container."""
        script = "for each in /proc/[0-9]*; do tr '\\0' ' ' < $each/cmdline; echo; done 2>&-"
        return self.shell(f"docker compose exec -T {service} sh -c {shlex.quote(script)}")

    def crash(self, service):
        """Kills a container's command, and waits until Docker has started it again.

        Docker would take `docker kill` for the wish that it stays down.
        """
        [container, *_] = self.containers(service)
        process = self.engine.process_with(container["State"]["Pid"])
        # A container that shares another's process ids has no init of its own.
        (process.children()[0] if process.name() == "docker-init" else process).kill()
        self.wait(lambda: self.state(service)["StartedAt"] != container["State"]["StartedAt"])

    def wait(self, condition, timeout=180):
        """The first truthy value of `condition()`. The deadline only ends hangs."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            if time.monotonic() > deadline:
                pytest.fail(f"Timed out:\n{self.shell('docker compose logs --tail=25')}")
            time.sleep(0.5)
        return value

    def wait_for_end(self):
        self.wait(lambda: self.state("learner")["Status"] == "exited")
        assert self.state("learner")["ExitCode"] == 0, self.logs("learner")

    @property
    def redis_url(self):
        return (self.project / ".rollstream/redis-url").read_text().strip()

    @property
    def config(self):
        return load_config(self.project / "config.toml", [f"redis.url={self.redis_url}"])

    def status(self):
        return self.engine.call(rollstream.attach(self.config).status)

    def metrics(self):
        return read_jsonl(self.config.run_folder.metrics)

    def audit(self):
        """It fails unless the audit is clean."""
        command = "docker compose --progress=quiet run --rm cli rollstream audit config.toml --json"
        return json.loads(self.shell(command))

    def python(self, code, *arguments, **variables):
        """Runs it on the host."""
        settings = [f"{name}={value}" for name, value in variables.items()]
        return self.shell(shlex.join(["env", *settings, sys.executable, "-c", code, *arguments]))

    def close(self):
        self.shell("docker ps --all --quiet | xargs -r docker rm --force")
        self.shell("docker network prune --force; docker volume prune --force")
