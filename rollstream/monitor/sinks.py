"""Sends metrics.jsonl and eval.jsonl on to TensorBoard and Weights & Biases.

Each sink has a process of its own, where it can hang, crash or print without harm. It flushes and
ends when its standard input closes, so also when the run is killed. If the sink's own process is
killed, one step may be sent twice, and W&B may lack what it had not yet uploaded.
"""

import asyncio
import atexit
import fcntl
import importlib.util
import logging
import os
import secrets
import select
import sys
import tomllib
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from rollstream.common.config_files import to_toml
from rollstream.common.text import remember_secrets
from rollstream.processes.children import PYTHON, Child, role_environment
from rollstream.processes.masked_log import mask_logs_in, mask_own_output
from rollstream.processes.process import CONFIG_VARIABLE
from rollstream.schemas.config import Config
from rollstream.state.checkpoints import write_atomically
from rollstream.state.evaluations import RecordLine, at_measured_step, is_reward_figure, series_of
from rollstream.state.jsonl import Follower, scalars, with_nans

POLL_SECONDS = 1
# Below the 15 seconds after which `process.cancel` cancels again.
FLUSH_SECONDS = 14

log = logging.getLogger(__name__)

SendMetrics = Callable[[int, float, dict[str, float]], None]


class Sent(msgspec.Struct):
    """What a sink has been given. It lies in the sink's folder, and outlives the process."""

    run_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    steps: dict[str, int] = {}
    """The last step that was sent from each file, by the file's name."""
    outcomes: dict[str, dict[int, int]] = {}
    """By file and step, a checksum of what a replay of that step would give again."""

    def is_news(self, file: str, line: RecordLine) -> bool:
        """A replayed step is no news. One that was trained or evaluated anew is."""
        step, outcome = line["step"], _outcome(line)
        is_other = self.outcomes.get(file, {}).get(step, outcome) != outcome
        return is_other or step > self.steps.get(file, -1)

    def note(self, file: str, line: RecordLine) -> None:
        self.steps[file] = line["step"]
        self.outcomes.setdefault(file, {})[line["step"]] = _outcome(line)


def _outcome(line: RecordLine) -> int:
    names = ("reward_mean", "reply_tokens_mean", "lr", "comparable_since", "digest")
    return zlib.crc32(msgspec.json.encode([line.get(name) for name in names]))


@contextmanager
def _tensorboard(config: Config, run_id: str) -> Iterator[SendMetrics]:
    # SummaryWriter queues its events, and its flush does not wait for the queue.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    writer = EventsWriter(str(config.run_folder.sink("tensorboard") / "events"), f".{os.getpid()}")

    def send(step: int, time: float, values: dict[str, float]) -> None:
        tagged = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        writer.write_event(Event(step=step, wall_time=time, summary=Summary(value=tagged)))
        writer.flush()

    yield send
    writer.close()


@contextmanager
def _wandb(config: Config, run_id: str) -> Iterator[SendMetrics]:
    folder = config.run_folder.sink("wandb")
    # W&B's service logs into its cache. It ends at exit, before what is registered earlier runs.
    os.environ["WANDB_CACHE_DIR"] = str(folder / "cache")
    atexit.register(mask_logs_in, folder)
    import wandb

    team, _, project = config.monitor.wandb.rpartition("/")
    public = tomllib.loads(to_toml(config))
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


SINKS = {"tensorboard": ("tensorboardX", _tensorboard), "wandb": ("wandb", _wandb)}


def _named(point: RecordLine, kind: str, first_series: int) -> dict[str, float]:
    """A later series has names of its own, so that no chart joins it to the first."""
    since = series_of(point)
    own = kind if since == first_series else f"{kind}-from-{since}"
    return {
        f"{own if kind == 'eval' or is_reward_figure(name) else kind}/{name}": value
        for name, value in scalars(point).items()
    }


def _forward(name: str, config: Config) -> None:
    folder, (_, open_sink) = config.run_folder.sink(name), SINKS[name]
    folder.mkdir(exist_ok=True)
    # The sink of a run that was killed may still be flushing.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    record = folder / "sent.json"
    sent = msgspec.json.decode(record.read_bytes(), type=Sent) if record.exists() else Sent()
    write_atomically(record, msgspec.json.encode(sent))
    followers = {
        "train": Follower(config.run_folder.metrics),
        "eval": Follower(config.run_folder.evaluations),
    }
    first_series: dict[str, int] = {}
    with open_sink(config, sent.run_id) as send:
        ending = False
        while not ending:
            ending = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
            for kind, follower in followers.items():
                for line in follower.new_lines():
                    first = first_series.setdefault(kind, series_of(line))
                    if sent.is_news(follower.path.name, line):
                        point = at_measured_step(line) if kind == "eval" else with_nans(line)
                        send(point.pop("step"), point.pop("time"), _named(point, kind, first))
                        sent.note(follower.path.name, line)
                        write_atomically(record, msgspec.json.encode(sent))


async def forward_metrics(config: Config) -> None:
    """Runs until it is cancelled, and then flushes. A sink that fails costs one warning."""
    wanted = {"tensorboard": config.monitor.tensorboard, "wandb": config.monitor.wandb}
    async with asyncio.TaskGroup() as group:
        for name in filter(wanted.get, wanted):
            group.create_task(_keep(name, config))
        await asyncio.Future()


async def _keep(name: str, config: Config) -> None:
    try:
        problem = await _run_process(name, config)
    except OSError as error:
        problem = str(error)
    log.warning("monitor.%s is off, and training goes on: %s", name, problem)


async def _run_process(name: str, config: Config) -> str:
    """Runs the sink's process, and returns why it ended."""
    package, _ = SINKS[name]
    if not importlib.util.find_spec(package):
        return f"{package} is not installed. It comes with the `{name}` extra."
    command, output = [*PYTHON, "-m", __name__, name], config.run_folder.log(name)
    child = Child(command, role_environment(config), output, grace=FLUSH_SECONDS)
    try:
        async with child:
            return f"its process ended with code {await child.wait()}. See {output}."
    except asyncio.CancelledError:
        if child.code != 0:
            log.warning("monitor.%s may lack the last steps. See %s.", name, output)
        raise


if __name__ == "__main__":
    given = msgspec.json.decode(os.environ.pop(CONFIG_VARIABLE), type=Config)
    remember_secrets(given)
    mask_own_output(given.run_folder.log(sys.argv[1]))
    _forward(sys.argv[1], given)
