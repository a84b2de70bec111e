"""Keeps each metric sink in a process of its own, to hang, crash or print without harm."""

import asyncio
import importlib.util
import logging
import os
import signal
import subprocess
from contextlib import suppress

from schemas.config import Config
from workers.insight import sinks
from workers.process import race
from workers.supervision.children import PYTHON, role_environment

# Below the 15 seconds after which `process.cancel` cancels again.
FLUSH_SECONDS = 14

log = logging.getLogger(__name__)


async def forward_metrics(config: Config) -> None:
    """Runs until it is cancelled, and then flushes. A sink that fails costs one warning."""
    wanted = {"tensorboard": config.monitor.tensorboard, "wandb": config.monitor.wandb}
    async with asyncio.TaskGroup() as group:
        for name in filter(wanted.get, wanted):
            group.create_task(_keep(name, config))
        await asyncio.Future()


async def _keep(name: str, config: Config) -> None:
    package, _ = sinks.SINKS[name]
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
            [*PYTHON, "-m", sinks.__name__, name],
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
        await race(_ended(process), asyncio.sleep(FLUSH_SECONDS))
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
