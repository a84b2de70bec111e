"""An inference server as a service: its command line, its health, its place in the registry."""

import asyncio
import json
import logging
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.registry import Registry
from pipeline.store import Store
from rollout.control import ControlError, ServerControl, control_session
from schemas.config import Config
from schemas.errors import InputError, RestartError, RollstreamError
from workers.process import Heartbeat, background
from workers.supervision.children import PYTHON, Child, free_port
from workers.supervision.placement import Replica, find_vllm
from workers.supervision.supervisor import Service
from workers.syncing.deliveries import address_towards

# A server that the syncer cannot mend in this many tries is restarted.
MOST_SYNC_FAILURES = 3
# The values that vLLM's --max-lora-rank takes.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)

log = logging.getLogger(__name__)


def server_command(config: Config, replica: Replica, port: int) -> list[str]:
    model, inference = config.model, config.inference
    flags = [
        *(model.path, "--host", inference.host, "--port", str(port)),
        *("--served-model-name", model.name, "--max-model-len", str(model.max_length)),
        *("--dtype", model.dtype, "--seed", str(config.run.seed)),
        *(("--revision", model.revision) if model.revision else ()),
        *(("--trust-remote-code",) if model.trust_remote_code else ()),
    ]
    if inference.engine == "embedded":
        return [*PYTHON, "-m", "rollout.embedded", *flags]
    flags += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    flags += ["--tensor-parallel-size", str(inference.tensor_parallel)]
    flags += ["--disable-uvicorn-access-log"]
    if inference.transport != "disk":
        flags += ["--weight-transfer-config", json.dumps({"backend": inference.transport})]
    if config.adapter_name:
        room = min(rank for rank in LORA_RANKS if rank >= config.learner.lora_rank)
        flags += ["--enable-lora", "--max-lora-rank", str(room)]
    if inference.sleep:
        flags += ["--enable-sleep-mode"]
    if replica.cache_bytes:
        flags += ["--kv-cache-memory-bytes", str(replica.cache_bytes)]
    if replica.memory_share:
        # vLLM refuses to start unless this share of the GPU is free, whatever it then uses.
        flags += ["--gpu-memory-utilization", f"{replica.memory_share:.3f}"]
    if not replica.gpus:
        flags += ["--enforce-eager"]
    return [vllm_executable(config), "serve", *flags, *inference.args]


def vllm_executable(config: Config) -> str:
    if found := find_vllm(config.inference.command):
        return found
    raise InputError(
        f"inference.command: cannot find {config.inference.command}. Install the `vllm` extra, "
        'give the path of its executable, or set inference.engine to "embedded".'
    )


def server_environment(config: Config, replica: Replica, address: str) -> dict[str, str]:
    if config.inference.engine == "embedded":
        return config.inference.env
    environment = {
        "PATH": f"{Path(vllm_executable(config)).parent}{os.pathsep}{os.environ['PATH']}",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": address,
    }
    if config.inference.transport == "ipc":
        environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    if config.adapter_name:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if not replica.gpus:
        environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
        if config.inference.tensor_parallel == 1:
            environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return environment | config.inference.env


class InferenceServer(Service):
    def __init__(
        self, index: int, config: Config, replica: Replica, store: Store, devices: dict[str, str]
    ) -> None:
        host = config.inference.host
        if config.inference.transport == "ipc" and not config.inference.on_loopback:
            raise InputError(
                'With inference.transport "ipc" a server unpickles what it is sent, so '
                "inference.host must stay 127.0.0.1."
            )
        self.address = address_towards(config.redis.url) if host == "0.0.0.0" else host
        environment = devices | server_environment(config, replica, self.address)
        super().__init__(f"server-{index}", environment=environment)
        self.index = index
        self.config = config
        self.replica = replica
        self.store = store
        self.drains = False
        """Whether `stop` lets the requests in flight finish."""
        self._was_ever_healthy = False

    async def prepare(self) -> Sequence[str]:
        inference = self.config.inference
        try:
            port = inference.port + self.index if inference.port else free_port(inference.host)
        except OSError as error:
            raise InputError(
                f"inference.host: cannot listen on {inference.host}: {error}"
            ) from None
        self.url = f"http://{self.address}:{port}"
        return server_command(self.config, self.replica, port)

    async def watch(self, child: Child) -> None:
        run, registry = self.config.run, Registry(self.store)
        self.heartbeat = Heartbeat(self.store, run.lease, "server", child.pid)
        process = self.heartbeat.process
        process.note = "starting"
        async with control_session() as http, background(self.heartbeat.run()):
            control = ServerControl(http, self.url)
            await self._until_healthy(control, self.config.inference.start_timeout)
            self._was_ever_healthy = True
            await registry.forget_server(self.url)
            process.url, process.note = self.url, ""
            await self.heartbeat.beat()
            log.info("%s is up at %s.", self.name, self.url)
            while (record := await registry.server(self.url)).failures < MOST_SYNC_FAILURES:
                await asyncio.sleep(1)
                await self._until_healthy(control, run.stall_timeout)
            raise RestartError(f"{self.name} cannot be given weights: {record.reason}.")

    async def _until_healthy(self, control: ServerControl, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not await control.is_healthy(timeout):
            if time.monotonic() > deadline:
                raise RestartError(f"{self.name} has not been healthy for {timeout:g} seconds.")
            await asyncio.sleep(0.2)

    async def stop(self, child: Child) -> None:
        if not (self.drains and self._was_ever_healthy):
            return
        self.heartbeat.process.draining, registry = True, Registry(self.store)
        with suppress(TimeoutError, ControlError):
            async with asyncio.timeout(self.config.run.drain_timeout), control_session() as http:
                await self.heartbeat.beat()
                # Until the syncer has let go of it, or its next /resume would end the drain.
                while (await registry.server(self.url)).state in ("ready", "updating") and any(
                    each.role == "syncer" for each in await registry.processes()
                ):
                    await asyncio.sleep(0.05)
                await ServerControl(http, self.url).drain()
        await child.end(signal.SIGTERM, 5)

    def error(self, child: Child) -> RollstreamError:
        error = child.error(self.name)
        if self._was_ever_healthy or child.was_killed:
            return error
        # What never worked is a matter of settings, which another start would not change.
        hint = ""
        if "memory" in str(error).lower():
            hint = (
                " Lower model.max_length or inference.replicas, or raise inference.tensor_parallel."
            )
        return (InputError if child.code == 2 else RollstreamError)(f"{error}{hint}")
