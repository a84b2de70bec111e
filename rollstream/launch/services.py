"""The services that make up a run, each with its command, GPUs and environment."""

import os
import secrets
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from rollstream.launch import cores, intake
from rollstream.launch.servers import InferenceServer
from rollstream.learner.sync import transport_of
from rollstream.learner.sync.nccl import BroadcastTransport
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.spool import Spool
from rollstream.pipeline.store import Store
from rollstream.pipeline.tasks import Backlog
from rollstream.planner import Gpu, Placement
from rollstream.planner.memory import memory_of_others
from rollstream.processes.children import (
    PYTHON,
    Child,
    Service,
    role_command,
    role_environment,
    tethered,
)
from rollstream.processes.process import wait_at_most
from rollstream.schemas.config import Config
from rollstream.schemas.config.learner import RANK_KEY_VARIABLE, ROOM_VARIABLE, STORE_VARIABLE
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.state.folder import holder, note_id_scheme
from rollstream.state.inputs import note_inputs
from rollstream.state.resume import sampling_of

# torchrun replaces these. Without it, they hide those that a cluster's launcher may have set.
ONLY_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# gloo and NCCL check no peer, and gloo listens even in a group of one.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}


class RanksService(Service):
    """The learner's ranks on this machine, each running `role`."""

    def __init__(self, placement: Placement, role: str) -> None:
        config = self.config = placement.config
        if config.learner.nodes > 1 and not config.learner.rendezvous:
            raise InputError("learner.nodes above 1 needs learner.rendezvous, as host:port.")
        environment = _environment(placement, "learner", placement.learner_gpus)
        if placement.learner_gpus:
            # Micro-batches differ in size, which would otherwise fragment the GPU's memory.
            setting = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
            environment["PYTORCH_CUDA_ALLOC_CONF"] = setting
            environment |= room_of_others(placement)
        environment |= ONLY_RANK | role_environment(config)
        super().__init__("learner", role_command(role), environment)

    async def prepare(self) -> Sequence[str]:
        learner = self.config.learner
        if learner.nodes == learner.ranks == 1:
            # With nobody to meet, torchrun would only add an import of torch to each recovery.
            return self.command
        folder = self.config.run_folder.lock(f"rendezvous-{learner.node_rank}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700, parents=True)
        key_file = self.config.run_folder.lock("ranks-key")
        if learner.node_rank == 0:
            with open(key_file, "wb", opener=partial(os.open, mode=0o600)) as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(secrets.token_bytes(32))
        self.environment = dict(self.environment) | {RANK_KEY_VARIABLE: str(key_file)}
        meeting = [f"--node-rank={learner.node_rank}", f"--rdzv-endpoint={learner.rendezvous}"]
        settings = f"timeout={learner.timeout:.0f}"
        if learner.nodes == 1:
            # Through files, since torch's TCP store always listens on every interface.
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder / 'torchrun'}"]
            meeting, settings = [*meeting, "--local-addr=127.0.0.1"], "store_type=file"
            self.environment = dict(self.environment) | {
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
                STORE_VARIABLE: str(folder / uuid.uuid4().hex),
            }
        return [
            *PYTHON,
            "-m",
            "torch.distributed.run",
            *meeting,
            f"--rdzv-conf={settings}",
            f"--nnodes={learner.nodes}",
            f"--nproc-per-node={learner.ranks}",
            f"--log-dir={folder}",
            "--no-python",
            # torchrun puts each rank in a session of its own, out of the outer tether's reach.
            *tethered(self.command),
        ]

    def error(self, child: Child) -> RollstreamError | None:
        """Any end is final: with no log to replay, new ranks would lose what these trained."""
        error = child.error(self.name)
        return error if isinstance(error, InputError) else RollstreamError(str(error))


class RunRanksService(RanksService):
    """The ranks of an RL run, whose data is enqueued before each start."""

    def __init__(self, placement: Placement, store: Store, data: Spool) -> None:
        super().__init__(placement, "learner")
        self.store = store
        self.data = data

    async def reset_run(self, *, refresh: bool, starts_all: bool) -> None:
        """Undo what was asked of the run when it last ran. Restarts of the learner keep it."""
        if self.data.id_scheme:
            note_id_scheme(self.config.run_folder, self.data.id_scheme)
        await note_inputs(self.config, self.store, self.data, refresh=refresh)
        await Backlog(self.store).set_weights(self.config.data.weights)
        await Backlog(self.store).reopen()
        await Registry(self.store).forget_teachers()
        # Workers may start before the learner does, and would be held to the last one's settings.
        await Registry(self.store).set_sampling(sampling_of(self.config))
        flags = {"starts_all": int(starts_all), "has_served": 0}
        await self.store.redis.hset(self.store.key("state"), mapping=flags)

    async def prepare(self) -> Sequence[str]:
        config = self.config
        if config.learner.node_rank == 0:
            # At every start, since the reason for this one may be that Redis has lost its data.
            backlog = Backlog(self.store)
            if not await self.store.redis.exists(self.store.key("mix")):
                await backlog.set_weights(config.data.weights)
            await intake.add(config, self.store, self.data, config.data.epochs, even_if_closed=True)
            await intake.restore_inbox(config, self.store)
            await backlog.close_when_empty(bool(config.data.train))
        return await super().prepare()

    async def stop(self, child: Child) -> None:
        """Asks rank 0 itself: torchrun would kill it after 30 seconds, in mid-checkpoint."""
        leader = holder(self.config.run_folder.lock("learner"))
        for process in child.tree():
            if leader and process.pid == leader[0]:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGTERM)
                    await wait_at_most(self.config.learner.timeout, child.wait())

    def error(self, child: Child) -> RollstreamError | None:
        return child.error(self.name) if child.code else None


async def rehearse_learner(placement: Placement) -> None:
    """Raises what the ranks would at their start. It takes no GPU, and writes to no run folder."""
    ranks = RanksService(placement, "rehearsal")
    environment = {**ranks.environment, **ON_LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        async with Child(ranks.command, environment, Path(folder, "log")) as child:
            if await child.wait():
                # The log goes with its folder.
                message = str(child.error("The learner")).removesuffix(f" (see {child.log})")
                raise InputError(message)


def room_of_others(placement: Placement) -> dict[str, str]:
    """Keeps each rank out of the memory that the plan gives to other processes on its GPU."""
    config, gpus = placement.config, placement.learner_gpus
    # Sleeping servers lend their memory, and a plan that is not checked may be wrong.
    if config.inference.sleep or not config.run.check_memory:
        return {}
    ranks = range(config.learner.local_ranks)
    rooms = (
        memory_of_others(placement.memory.get(gpu, {}), len(ranks[i :: len(gpus)]) or 1)
        for i, gpu in enumerate(gpus)
    )
    return {ROOM_VARIABLE: ",".join(map(str, rooms))}


def syncer(placement: Placement) -> Service:
    gpus = transport_of(placement.config).syncer_gpus(placement.learner_gpus, placement.server_gpus)
    environment = _environment(placement, "syncer", gpus) | role_environment(placement.config)
    # IPC handles of expandable segments are several times slower to open.
    environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:False"
    service = Service("syncer", role_command("syncer"), environment)
    # It ends its updates first, since a receiver would wait for ever in a broken broadcast.
    service.stop_timeout = placement.config.inference.sync_timeout
    return service


def servers(
    placement: Placement, store: Store, beside_learner: bool = False
) -> list[InferenceServer]:
    started = []
    for index, replica in enumerate(placement.replicas):
        devices = _environment(placement, f"server-{index}", replica.gpus, beside_learner)
        started.append(InferenceServer(index, placement, store, devices))
    return started


def pool(config: Config) -> list[Service]:
    """One machine's rollout workers and scorers."""
    rollout = workers(config, "rollout", config.rollout.workers)
    return rollout + workers(config, "scorer", config.reward.workers)


def workers(config: Config, role: str, count: int) -> list[Service]:
    environment = role_environment(config) | {"TOKENIZERS_PARALLELISM": "false"}
    return [
        Service(role, role_command(role), environment, instance=index) for index in range(count)
    ]


def _environment(
    placement: Placement, name: str, gpus: list[Gpu], beside_learner: bool = False
) -> dict[str, str]:
    """A service's threads, network and GPUs.

    The user's variables win, except for the GPUs, and for the network if no peer can be elsewhere.
    """
    config = placement.config
    learner, inference = config.learner, config.inference
    defaults = cores.variables(placement, name, bool(gpus), cores.usable_cores(), beside_learner)
    shared = set(placement.learner_gpus) & set(placement.server_gpus)
    crowded = learner.local_ranks > len(placement.learner_gpus) > 0
    broadcasts_on_one_gpu = bool(shared) and transport_of(config).uses_nccl
    meets_peer_on_its_gpu = crowded if name == "learner" else broadcasts_on_one_gpu
    if meets_peer_on_its_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
        defaults["NCCL_HOSTID"] = f"rollstream-{name}"
    visible = ",".join(str(gpu.index) for gpu in gpus)
    devices = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}
    # Ranks meet only each other. It is the syncer that broadcasts to the servers.
    broadcasts_afar = (
        isinstance(transport_of(config), BroadcastTransport) and not inference.is_local
    )
    stays_here = learner.nodes == 1 if name == "learner" else not broadcasts_afar
    fixed = devices | (ON_LOOPBACK if stays_here else {})
    return {key: os.environ.get(key, value) for key, value in defaults.items()} | fixed
