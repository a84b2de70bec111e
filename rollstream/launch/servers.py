"""Starting an inference server: its command line and environment, its health and its record."""

import asyncio
import json
import logging
import os
import re
import secrets
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import aiohttp

from rollstream.common.network import address_towards
from rollstream.learner.sync import transport_of
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import Store
from rollstream.planner import Placement, Replica, find_vllm
from rollstream.processes.children import PYTHON, Child, Service, free_port
from rollstream.processes.process import Heartbeat, background
from rollstream.rollout.admin import AdminError, ServerAdmin, admin_session
from rollstream.rollout.admission import refuse_inexact_speculation
from rollstream.rollout.guard import rollstream_guard as guard
from rollstream.schemas.config import Config, InferenceConfig
from rollstream.schemas.errors import InputError, RestartError, RollstreamError
from rollstream.state.base_model import refuse_replaced

# The values that vLLM's --max-lora-rank takes.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# vLLM takes the key in JSON, as a dotted flag or in YAML, with dashes or underscores.
_METHOD = re.compile(r"rejection[-_]sample[-_]method\W+(\w+)")
# A server that the syncer cannot mend in this many tries is restarted.
MOST_SYNC_FAILURES = 3

log = logging.getLogger(__name__)


def refuse_unservable(config: Config) -> None:
    """Raises InputError if this machine cannot start the config's servers."""
    inference = config.inference
    transport_of(config).check_servers()
    refuse_inexact_arguments(inference)
    try:
        free_port(inference.host)
    except OSError as error:
        raise InputError(f"inference.host: cannot listen on {inference.host}: {error}") from None


class InferenceServer(Service):
    """One server that the supervisor keeps running, and registers once it is healthy."""

    def __init__(
        self, index: int, placement: Placement, store: Store, devices: dict[str, str]
    ) -> None:
        self.config = config = placement.config
        self.replica = replica = placement.replicas[index]
        host = config.inference.host
        refuse_unservable(config)
        self.address = address_towards(config.redis.url) if host == "0.0.0.0" else host
        self.secret = secrets.token_hex(32)
        """Every route needs it. The run's other processes read it from the registry."""
        environment = devices | server_environment(config, replica, self.address, self.secret)
        super().__init__("server", environment=environment, instance=index)
        self.index, self.store = index, store
        self.drains = False
        """Whether `stop` lets the requests in flight finish."""
        self._was_ever_healthy = False

    async def prepare(self) -> Sequence[str]:
        inference = self.config.inference
        await refuse_replaced(self.config.model, self.store)
        port = inference.port + self.index if inference.port else free_port(inference.host)
        self.url = f"http://{self.address}:{port}"
        return server_command(self.config, self.replica, port)

    async def watch(self, child: Child) -> None:
        run, registry = self.config.run, Registry(self.store)
        self.heartbeat = Heartbeat(self.store, run.lease, "server", child.pid)
        process = self.heartbeat.process
        process.note, process.gpus = "starting", [gpu.index for gpu in self.replica.gpus]
        async with admin_session() as http, background(self.heartbeat.run()):
            control = ServerAdmin(http, self.url, self.secret)
            await self._until_healthy(control, self.config.inference.start_timeout)
            await self._refuse_unguarded(http)
            self._was_ever_healthy = True
            await self._forget_predecessor(registry)
            process.url, process.secret, process.note = self.url, self.secret, ""
            await self.heartbeat.beat()
            log.info("%s is up at %s.", self.name, self.url)
            while True:
                record = await registry.server(self.url)
                if record.needs_restart or record.failures >= MOST_SYNC_FAILURES:
                    raise RestartError(f"{self.name} cannot be given weights: {record.reason}.")
                await asyncio.sleep(1)
                await self._until_healthy(control, run.stall_timeout)

    async def _refuse_unguarded(self, http: aiohttp.ClientSession) -> None:
        if await ServerAdmin(http, self.url).is_healthy(self.config.run.stall_timeout):
            raise InputError(
                f"{self.url} answers without the run's secret. Either another server has that "
                "port, or vLLM ignores --middleware, as it does with VLLM_USE_RUST_FRONTEND."
            )

    async def _forget_predecessor(self, registry: Registry) -> None:
        """A server that was killed at this address may still be listed, with another secret."""
        for process in await registry.processes():
            if process.url == self.url:
                await registry.beat(process, 0)
        await registry.forget_server(self.url)

    async def _until_healthy(self, control: ServerAdmin, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not await control.is_healthy(timeout):
            if time.monotonic() > deadline:
                raise RestartError(f"{self.name} has not been healthy for {timeout:g} seconds.")
            await asyncio.sleep(0.2)

    async def stop(self, child: Child) -> None:
        if not (self.drains and self._was_ever_healthy):
            return
        self.heartbeat.process.draining, registry = True, Registry(self.store)
        with suppress(TimeoutError, AdminError):
            async with asyncio.timeout(self.config.run.drain_timeout), admin_session() as http:
                await self.heartbeat.beat()
                # Until the syncer has let go of it, or its next /resume would end the drain.
                while (await registry.server(self.url)).state in ("ready", "updating") and any(
                    each.role == "syncer" for each in await registry.processes()
                ):
                    await asyncio.sleep(0.05)
                await ServerAdmin(http, self.url, self.secret).drain()
        await child.end(signal.SIGTERM, 5)

    def error(self, child: Child) -> RollstreamError:
        error = child.error(self.name)
        # Another run on this machine may have taken the free port in the meantime.
        lost_its_port = not self.config.inference.port and "already in use" in str(error)
        if self._was_ever_healthy or child.was_killed or lost_its_port:
            return error
        # What never worked is a matter of settings, which another start would not change.
        advice = "Lower model.max_length or inference.replicas, or raise inference.tensor_parallel."
        hint = f" {advice}" if "memory" in str(error).lower() else ""
        return (InputError if child.code == 2 else RollstreamError)(f"{error}{hint}")


def server_command(config: Config, replica: Replica, port: int) -> list[str]:
    inference = config.inference
    if inference.engine == "embedded":
        return [*PYTHON, "-m", "rollstream.embedded", *_embedded_flags(config, port)]
    return [vllm_executable(config), "serve", *_vllm_flags(config, replica, port), *inference.args]


def _shared_flags(config: Config, port: int) -> list[str]:
    """The flags that vLLM and the embedded server both take."""
    model = config.model
    flags = [model.path, "--host", config.inference.host, "--port", str(port)]
    flags += ["--served-model-name", model.name, "--max-model-len", str(model.max_length)]
    flags += ["--dtype", model.dtype, "--seed", str(config.run.seed)]
    if model.revision:
        flags += ["--revision", model.revision]
    if model.trust_remote_code:
        flags += ["--trust-remote-code"]
    if config.rollout.needs_masks:
        flags += ["--return-sampling-mask"]
    if config.learner.replay_routing:
        flags += ["--enable-return-routed-experts"]
    return flags


def _embedded_flags(config: Config, port: int) -> list[str]:
    flags = _shared_flags(config, port)
    if config.model.float32_head:
        flags += ["--float32-head"]
    if config.model.images:
        flags += ["--images"]
    return flags


def _vllm_flags(config: Config, replica: Replica, port: int) -> list[str]:
    model, inference = config.model, config.inference
    flags = _shared_flags(config, port)
    if model.float32_head:
        flags += ["--hf-overrides", json.dumps({"head_dtype": "float32"})]
    flags += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    flags += ["--tensor-parallel-size", str(inference.tensor_parallel or 1)]
    flags += ["--disable-uvicorn-access-log", "--middleware", "rollstream_guard.GuardMiddleware"]
    if model.images:
        flags += ["--limit-mm-per-prompt", json.dumps({"video": 0, "audio": 0})]
        flags += [] if replica.gpus else ["--skip-mm-profiling"]
    else:
        # Otherwise vLLM expects a vision tower's weights in every update, and the learner has none.
        flags += ["--language-model-only"]
    backend = transport_of(config).vllm_backend
    if backend:
        flags += ["--weight-transfer-config", json.dumps({"backend": backend})]
    if config.adapter_name:
        room = min(rank for rank in LORA_RANKS if rank >= config.learner.lora_rank)
        flags += ["--enable-lora", "--max-lora-rank", str(room)]
    if config.learner.adapts_experts:
        flags += ["--enable-mixed-moe-lora-format"]
    if inference.sleep:
        flags += ["--enable-sleep-mode"]
    flags += replica.memory_flags
    if not replica.gpus:
        flags += ["--enforce-eager"]
    return flags


def vllm_executable(config: Config) -> str:
    if found := find_vllm(config.inference.command):
        return found
    raise InputError(
        f"inference.command: cannot find {config.inference.command}. Install the `vllm` extra, "
        'give the path of its executable, or set inference.engine to "embedded".'
    )


def server_environment(
    config: Config, replica: Replica, address: str, secret: str
) -> dict[str, str]:
    """The secret travels here, where only the user who owns the process can read it."""
    guarding = {guard.SECRET_VARIABLE: secret, guard.ADDRESS_VARIABLE: address}
    if config.inference.engine == "embedded":
        return config.inference.env | guarding
    # vLLM may be in an environment that lacks our packages.
    their_path = config.inference.env.get("PYTHONPATH", os.getenv("PYTHONPATH"))
    folders = [their_path, str(Path(guard.__file__).parent)]
    guarding["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # A key that was exported for some other server would lock the run out of this one.
    guarding["VLLM_API_KEY"] = ""
    environment = {
        "PATH": f"{Path(vllm_executable(config)).parent}{os.pathsep}{os.environ['PATH']}",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": address,
        # Otherwise it refuses a context that YaRN stretches. The plan has checked model.max_length.
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    }
    environment |= transport_of(config).vllm_environment
    if config.adapter_name:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if not replica.gpus:
        environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        if "--no-enforce-eager" not in config.inference.args:
            # Even an eager vLLM compiles a few functions, which needs a C++ compiler.
            environment["TORCHDYNAMO_DISABLE"] = "1"
        if config.inference.tensor_parallel == 1:
            environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return environment | config.inference.env | guarding


def refuse_inexact_arguments(settings: InferenceConfig) -> None:
    """Refuses arguments under which vLLM's speculative decoding changes what is sampled."""
    if settings.engine == "embedded":
        return
    texts = {"inference.args": " ".join(settings.args)}
    for flag, path in pairwise(settings.args):
        if flag == "--config":
            # vLLM reports a file that it cannot read.
            with suppress(OSError):
                texts[path] = re.sub(r"#.*", "", Path(path).read_text(errors="replace"))
    for where, text in texts.items():
        for method in _METHOD.findall(text):
            refuse_inexact_speculation(method, where)
