"""Sends metrics.jsonl and eval.jsonl on to TensorBoard and Weights & Biases.

Each sink is a process of its own, so that it can hang, crash or print without harm to the run.
It flushes and ends when its standard input closes, so also when the run is killed.
"""

import asyncio
import fcntl
import importlib.util
import logging
import os
import secrets
import select
import signal
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import orjson

from schemas.config import Config
from schemas.loading import to_toml, without_password
from workers.learning.records import EVAL_FILE, METRICS_FILE
from workers.process import CONFIG_VARIABLE
from workers.supervision.children import PYTHON, role_environment

# Below the 15 seconds after which `process.cancel` cancels again.
FLUSH_SECONDS = 14
POLL_SECONDS = 1

Send = Callable[[int, float, dict[str, float]], None]

log = logging.getLogger(__name__)


class Follower:
    """Reads what is added to a JSONL file, which a resumed run may cut back and write again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset, self._last = 0, b""

    def rewind_if_rewritten(self) -> bool:
        """Every line holds its time, so the last one read is there only if all before it are."""
        found = b""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            found = file.read(len(self._last))
        if rewritten := found != self._last:
            self._offset, self._last = 0, b""
        return rewritten

    def new_lines(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), self.path.open("rb", buffering=1 << 20) as file:
            file.seek(self._offset)
            for raw in file:
                if not raw.endswith(b"\n"):
                    return
                self._offset, self._last = self._offset + len(raw), raw
                try:
                    line = orjson.loads(raw)
                except orjson.JSONDecodeError:
                    continue  # a crash cut it short
                yield line


def scalars(line: dict[Any, Any], prefix: str = "") -> dict[str, float]:
    """The numbers in a line, with nested ones under names such as `sources/gsm8k/replies`."""
    found: dict[str, float] = {}
    for name, value in line.items():
        if type(value) is float or type(value) is int:
            found[f"{prefix}{name}"] = value
        elif type(value) is dict:
            found |= scalars(value, f"{prefix}{name}/")
    return found


async def forward_metrics(config: Config) -> None:
    """Runs until it is cancelled, and then flushes. A sink that fails costs one warning."""
    wanted = {"tensorboard": config.monitor.tensorboard, "wandb": config.monitor.wandb}
    async with asyncio.TaskGroup() as group:
        for name in filter(wanted.get, wanted):
            group.create_task(_keep(name, config))
        await asyncio.Future()


async def _keep(name: str, config: Config) -> None:
    package, _ = _SINKS[name]
    try:
        if importlib.util.find_spec(package):
            problem = await _run_process(name, config)
        else:
            problem = f"{package} is not installed. It comes with the `{name}` extra."
    except OSError as error:
        problem = str(error)
    log.warning("monitor.%s is off, and training goes on: %s", name, problem)


async def _run_process(name: str, config: Config) -> str:
    """Returns why it ended."""
    output = config.folder / "logs" / f"{name}.log"
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("ab") as file:
        # In a session of its own, Ctrl-C does not end it before the last step is written.
        process = subprocess.Popen(
            [*PYTHON, "-m", __name__, name],
            env=os.environ | role_environment(config),
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    assert process.stdin
    try:
        return f"its process ended with code {await _ended(process)}. See {output}."
    except asyncio.CancelledError:
        process.stdin.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                await _ended(process)
        if process.returncode != 0:
            log.warning("monitor.%s may lack the last steps. See %s.", name, output)
        raise
    finally:
        process.stdin.close()
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            await _ended(process)


async def _ended(process: subprocess.Popen[bytes]) -> int:
    while (code := process.poll()) is None:
        await asyncio.sleep(0.1)
    return code


class Sent(msgspec.Struct):
    """What a sink has been given. It lies in the sink's folder, and outlives the process."""

    run_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    steps: dict[str, int] = {}
    """The last step, by file."""

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".tmp")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(path)


@contextmanager
def _tensorboard(config: Config, run_id: str) -> Iterator[Send]:
    # SummaryWriter queues its events, and its flush does not wait for the queue.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    writer = EventsWriter(str(config.folder / "tensorboard" / "events"), f".{os.getpid()}")

    def send(step: int, time: float, values: dict[str, float]) -> None:
        tagged = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        writer.write_event(Event(step=step, wall_time=time, summary=Summary(value=tagged)))
        writer.flush()

    yield send
    writer.close()


@contextmanager
def _wandb(config: Config, run_id: str) -> Iterator[Send]:
    import wandb

    team, _, project = config.monitor.wandb.rpartition("/")
    public = tomllib.loads(to_toml(config))
    public["inference"]["urls"] = [without_password(url) for url in config.inference.urls]
    # These may hold keys under any name.
    del public["inference"]["args"], public["inference"]["env"]
    with wandb.init(
        entity=team or None,
        project=project,
        name=config.run.name,
        id=run_id,
        resume="allow",
        dir=config.folder,
        config=public,
        # They would describe this process, and not the run.
        settings=wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True),
    ) as run:
        # W&B's own step may never go back, and an evaluation can end after later steps.
        run.define_metric("*", step_metric="step")
        yield lambda step, time, values: run.log({"step": step, **values})


_SINKS = {"tensorboard": ("tensorboardX", _tensorboard), "wandb": ("wandb", _wandb)}


def _forward(name: str, config: Config) -> None:
    folder, (_, open_sink) = config.folder / name, _SINKS[name]
    folder.mkdir(exist_ok=True)
    # The sink of a run that was killed may still be flushing.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    record = folder / "sent.json"
    sent = msgspec.json.decode(record.read_bytes(), type=Sent) if record.exists() else Sent()
    sent.save(record)
    followers = {
        "train/": Follower(config.folder / METRICS_FILE),
        "eval/": Follower(config.folder / EVAL_FILE),
    }
    with open_sink(config, sent.run_id) as send:
        ending = False
        while not ending:
            ending = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
            for prefix, follower in followers.items():
                follower.rewind_if_rewritten()
                for line in follower.new_lines():
                    step, time = line.pop("step"), line.pop("time")
                    if step > sent.steps.get(follower.path.name, -1):
                        send(step, time, scalars(line, prefix))
                        sent.steps[follower.path.name] = step
                        sent.save(record)


if __name__ == "__main__":
    # tensorboardX imports torch wherever it finds it, and has no use for it here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    _forward(sys.argv[1], msgspec.json.decode(os.environ.pop(CONFIG_VARIABLE), type=Config))
