"""The learner's ranks: their device mesh, this process's place in it, and their collectives."""

import copy
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from rollstream.common.mesh_rules import obstacle_to_mesh
from rollstream.learner.parallel.signing import sign_objects
from rollstream.schemas.config.learner import (
    RANK_KEY_VARIABLE,
    ROOM_VARIABLE,
    STORE_VARIABLE,
    LearnerConfig,
)
from rollstream.schemas.errors import InputError

ALLOCATOR_PAGE = 20 * 2**20


class MeshShape(NamedTuple):
    replicas: int = 1
    """Whole copies of the weights. The ranks of each shard it among themselves."""
    context: int = 1
    """Ranks that share a micro-batch's tokens."""
    expert: int = 1
    """Ranks that share a layer's experts."""


class Mesh:
    """The ranks as torch's device meshes, with one view for each kind of parallelism.

    Neighbouring ranks differ in a view's last dimension, so that its traffic stays in a machine.

    Every view has all ranks. Context ranks and expert ranks also hold shards of the weights.
    """

    def __init__(self, device_type: str, shape: MeshShape, timeout: timedelta) -> None:
        """A collective."""
        assert dist.group.WORLD
        self.shape, self._timeout = shape, timeout
        self._all = DeviceMesh.from_group(dist.group.WORLD, device_type, mesh_dim_names=("shard",))
        size, copies = self._all.size(), {"replicate": shape.replicas} if shape.replicas > 1 else {}
        shards = size // shape.replicas

        self.weights = self._view(**copies, shard=shards) if copies else self._all
        """For FSDP: ("replicate", "shard"), or only the latter."""
        self.context: DeviceMesh | None = None
        if shape.context > 1:
            self.context = self._view(data=size // shape.context, context=shape.context)["context"]
        self.experts: DeviceMesh | None = None
        """("replicate", "expert_shard", "expert", "tensor"). The last has one rank."""
        if shape.expert > 1:
            beside = shards // shape.expert
            self.experts = self._view(**copies, expert_shard=beside, expert=shape.expert, tensor=1)

    def _view(self, **sizes: int) -> DeviceMesh:
        view = self._all._unflatten(0, tuple(sizes.values()), tuple(sizes))
        groups: list[Any] = view.get_all_groups()
        for group in groups:
            group.set_timeout(self._timeout)
        return view


def on_host(mesh: DeviceMesh) -> DeviceMesh:
    """The same places, for tensors in host memory that take part in no collective."""
    if mesh.ndim == 1:
        return DeviceMesh.from_group(mesh.get_group(), "cpu")
    groups, names = mesh.get_all_groups(), mesh.mesh_dim_names
    return DeviceMesh.from_group(groups, "cpu", mesh.mesh, mesh_dim_names=names)


class World:
    """Joins the group that torchrun describes in the environment, or else a group of one."""

    def __init__(self, timeout: float, settings: LearnerConfig | None = None) -> None:
        """Without `settings`, the weights are sharded over all ranks, and that is all."""
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
            self.device = torch.device("cuda", index)
            torch.cuda.set_device(self.device)
            _leave_room_for_others(index)
        # Far longer deadlines overflow the backends' clocks.
        deadline = self._deadline = timedelta(seconds=min(timeout, 1e6))
        if not dist.is_initialized():
            rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
            store: dist.Store | None = None
            if size == 1:
                store = dist.HashStore()
            elif STORE_VARIABLE in os.environ:
                store = dist.FileStore(os.environ[STORE_VARIABLE], size)
            dist.init_process_group(
                "nccl" if self.device.type == "cuda" else "gloo",
                timeout=deadline,
                store=store,
                rank=rank,
                world_size=size,
            )
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if key_file := os.environ.get(RANK_KEY_VARIABLE):
            # The ranks have met, so the first machine has written it.
            sign_objects(_read_key(Path(key_file)))
        self.control = dist.new_group(backend="gloo", timeout=deadline)
        """For messages and checkpoints: waiting on it neither spins a GPU nor takes its memory."""
        self._roll_call_seconds = min(timeout / 10, 1.0)
        shape = self._agreed_shape(settings) if settings else MeshShape()
        self.mesh = Mesh(self.device.type, shape, deadline)
        self.shares = self.size // shape.context
        """How many shares a batch has. Context ranks have the same one."""
        self.share = self.rank // shape.context

    def for_another_thread(self) -> "World":
        """A collective. The same ranks, with messages that do not get mixed up with these."""
        world = copy.copy(self)
        if self.size > 1:
            world.control = dist.new_group(backend="gloo", timeout=self._deadline)
        return world

    @contextmanager
    def at_own_pace(self) -> Iterator[None]:
        """A block for work without collectives, which may take a rank longer than the timeout.

        The ranks wait for as long as all are alive. An InputError of any is raised on all.
        """
        done, refusal = threading.Event(), None

        def call_the_roll() -> None:
            while not all(self.gather_objects(done.wait(self._roll_call_seconds))):
                pass

        with ThreadPoolExecutor(1, "roll call") as thread:
            roll_call = thread.submit(call_the_roll)
            try:
                yield
            except InputError as error:
                refusal = error
            finally:
                done.set()
        roll_call.result()
        for each in self.gather_objects(refusal):
            if each:
                raise each

    def scatter(self, values: list[Any] | None) -> Any:
        """This rank's item of rank 0's list. Rank 0's own is not pickled."""
        box = [None]
        if self.size > 1:
            others = values and [None, *values[1:]]
            dist.scatter_object_list(box, others, src=0, group=self.control)
        return values[0] if values else box[0]

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's values, stacked in host memory, on every rank."""
        values = values.cpu()
        rows = [torch.empty_like(values) for _ in range(self.size)]
        dist.all_gather(rows, values, group=self.control)
        return torch.stack(rows)

    def sum_over_shares(self, values: torch.Tensor) -> torch.Tensor:
        """Sums over all ranks, but counts context ranks once, since they hold the same values."""
        return self.gather(values)[:: self.mesh.shape.context].sum(0)

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def leave(self) -> None:
        dist.destroy_process_group()

    def _agreed_shape(self, settings: LearnerConfig) -> MeshShape:
        """Agrees on one mesh, although each machine has made its own plan.

        The machines replicate the weights only if all would, and on as many ranks.
        """
        everyones = self.gather_objects(settings)
        for key in ("context_parallel", "expert_parallel"):
            if len({getattr(each, key) for each in everyones}) > 1:
                raise InputError(f"learner.{key} differs between the learner's machines.")
        are_alike = len({each.ranks for each in everyones}) == 1
        settings = replace(settings, replicate=are_alike and all(s.replicate for s in everyones))
        if obstacle := obstacle_to_mesh(settings, self.size):
            raise InputError(obstacle)
        replicas = settings.nodes if settings.replicate else 1
        return MeshShape(replicas, settings.context_parallel, settings.expert_parallel)


def _read_key(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror}. All the learner's machines need the same "
            "run.dir, on a shared file system, and the same user."
        ) from None


def _leave_room_for_others(gpu: int) -> None:
    """Limits this process's share of a GPU that it shares with servers.

    torch's cache would grow into any free memory, also what servers need only now and then.
    """
    if rooms := os.environ.get(ROOM_VARIABLE):
        total = torch.cuda.get_device_properties(gpu).total_memory
        # The allocator checks its limit before it rounds a request up to whole pages.
        others = int(rooms.split(",")[gpu]) + ALLOCATOR_PAGE
        torch.cuda.set_per_process_memory_fraction(1 - others / total, gpu)


def all_to_all(
    rows: Tensor,
    group: dist.ProcessGroup,
    sent: list[int] | None = None,
    received: list[int] | None = None,
) -> Tensor:
    """Rank i gets `sent[i]` of the rows, and gives `received[i]`. The default is equal parts."""
    return _AllToAll.apply(rows, group, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        group: dist.ProcessGroup,
        sent: list[int] | None,
        received: list[int] | None,
    ) -> Tensor:
        ctx.way_back = group, received, sent
        arrived = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(upstream, *ctx.way_back), None, None, None
