"""The `delta` transport: the learner writes what changed, and each server patches its weights.

vLLM's `sparse_disk` engine applies numbered files to a copy of the folder that it last loaded. Its
numbers have no gaps and never go back, while versions do both. So each server reads a folder of its
own, in which the patches that it needs are linked under its next numbers.

The ranks write a snapshot too: at a learner's first two versions, after `inference.verify_every`
patches, and when the patches since the last snapshot outweigh it. Each snapshot removes the patches
from before the previous one. A server that the patches cannot reach loads the snapshot, and then
counts up to its old number through links to an empty patch.

Every other server is checked when it passes the snapshot's version: it gives the SHA-256 of each
parameter. The first to get there also loads the snapshot and gives them again, and all must equal
those. So the check needs no knowledge of how vLLM fuses, pads or shards a model. Servers whose
parameters have other names, as under another tensor parallelism, are compared among themselves.
"""

import asyncio
import logging
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from rollstream.learner.sync.patches import Change, Patch, PatchFolder, as_patch, catch_up
from rollstream.learner.sync.snapshots import SnapshotWriter, pinned, safetensors_header
from rollstream.learner.sync.transport import (
    NamedTensors,
    NewSender,
    Receiver,
    Send,
    WeightSender,
    WeightTransport,
    WeightWriter,
)
from rollstream.schemas.errors import AdminError, RollstreamError
from rollstream.schemas.messages import Label
from rollstream.schemas.run_folder import RunFolder
from rollstream.schemas.weight_formats import numbered_patch, patch_metadata

if TYPE_CHECKING:
    from torch import Tensor

    from rollstream.learner.parallel.world import World

Checksums = dict[str, str]

log = logging.getLogger(__name__)


class DeltaTransport(WeightTransport):
    vllm_backend = "sparse_disk"
    uses_run_folder = True

    def writer(
        self, snapshots_in: Callable[[Path], SnapshotWriter], world: "World"
    ) -> WeightWriter:
        folder, verify_every = PatchFolder(self.folder), self.config.inference.verify_every
        return PatchWriter(folder, snapshots_in(folder.whole), world, verify_every)

    def senders(self) -> NewSender:
        patches = PatchCache(self.config.run_folder)
        return lambda server, gpus: PatchSender(server, patches)

    def learner_host_memory(self, snapshot_bytes: int) -> dict[str, int]:
        return {"the weights last published": snapshot_bytes // self.config.learner.nodes}

    def server_host_memory(self, weight_bytes: int) -> dict[str, int]:
        return {"each server's copy, which it patches": weight_bytes}

    def disk_space(self, snapshot_bytes: int) -> dict[str, int]:
        return {"a snapshot and patches": 3 * snapshot_bytes}


class PatchWriter(WeightWriter):
    """Writes a patch for each version, and now and then a snapshot too.

    A server that cannot follow the patches starts from the snapshot, and those that can are checked
    against it. Only the patches since the snapshot before it are kept.
    """

    can_repair = True

    def __init__(
        self, folder: PatchFolder, snapshots: SnapshotWriter, world: "World", verify_every: int
    ) -> None:
        super().__init__(snapshots)
        self._folder, self._world = folder, world
        self._verify_every = verify_every
        self._published: dict[str, Tensor] = {}
        """This rank's tensors as the servers have them."""
        self._label: Label | None = None
        self._most_patches = 1
        """How many may come before the next snapshot. The very first is checked at once."""
        self._files: dict[Path, int] = {}
        """On rank 0: the last snapshot, and each patch after it with its size."""

    def write(self, label: Label, tensors: NamedTensors) -> int:
        parent, self._label = self._label, label
        if parent is None:
            self._published = {name: _in_host_memory(tensor) for name, tensor in tensors}
            return self._write_snapshot(label)
        changes = [catch_up(name, self._published[name], tensor) for name, tensor in tensors]
        sizes = self._world.gather_objects(sum(change.size for change in changes))
        if sum(sizes) >= self.snapshots.size:
            self._files.clear()
            return self._write_snapshot(label)
        size = self._write_patch(parent, label, changes)
        is_long = len(self._files) > self._most_patches
        is_heavy = sum(self._files.values()) >= self.snapshots.size
        if self._as_rank_zero_says(is_long or is_heavy or self._has_lost_a_file()):
            self._most_patches = self._verify_every
            self._write_snapshot(label)
        return size

    def repair(self) -> None:
        """Writes the last version again as a snapshot, if one of its files has been lost.

        This cannot wait for the next version, which may need rollouts of this one.
        """
        if self._label and self._as_rank_zero_says(self._has_lost_a_file()):
            self._write_snapshot(self._label)

    def _write_patch(self, parent: Label, label: Label, changes: list[Change]) -> int:
        """Rank 0 writes all ranks' changes as one file, since vLLM applies one for each number."""
        import torch.distributed as dist

        world, parts = self._world, [changes] * self._world.size
        if world.size > 1:
            dist.gather_object(changes, None if world.rank else parts, group=world.control)
        if world.rank:
            return 0
        data = as_patch(chain(*parts))
        try:
            self._files[self._folder.add(parent, label, data)] = len(data)
        except OSError as error:
            raise RollstreamError(f"Cannot write a patch of the weights: {error}") from None
        return len(data)

    def _write_snapshot(self, label: Label) -> int:
        size = super().write(label, self._published.items())
        if self._world.rank == 0:
            self._folder.keep_only(self._files)
            self._files = {self._folder.whole / str(label): 0}
        return size

    def _has_lost_a_file(self) -> bool:
        return not all(path.exists() for path in self._files)

    def _as_rank_zero_says(self, answer: bool) -> bool:
        return bool(self._world.gather_objects(answer)[0])


@dataclass
class Reference:
    """What the servers of one layout hold after they have loaded a snapshot whole."""

    label: Label
    checksums: Checksums | None = None
    """None while one of them is still loading it."""


class PatchCache:
    """What the senders to all servers share, so that a file is listed and checked once."""

    def __init__(self, run: RunFolder) -> None:
        self.folder = PatchFolder(run.snapshots)
        shutil.rmtree(self.folder.servers, ignore_errors=True)
        self.references: dict[frozenset[str], Reference] = {}
        """The latest for each layout of a server's weights, by the names of its parameters."""
        self.highest_number = 0
        """The highest that any server was given. It is stored, as servers outlive the syncer."""
        self._number_file = run.patch_number
        with suppress(OSError, ValueError):
            self.highest_number = int(self._number_file.read_text())
        self._last_found: list[Patch] = []
        self._checking = asyncio.Lock()

    async def between(self, start: Label, end: Label) -> list[Patch] | None:
        """The patches from `start` to `end`, or None if one is missing or damaged.

        A damaged one is removed, which the learner notices and answers with a snapshot.
        """
        if start == end:
            return []
        async with self._checking:
            known = self._last_found
            if known and (known[0].parent, known[-1].label) == (start, end):
                return known
            patches = self.folder.between(start, end)
            if not patches:
                return None
            for patch in patches:
                if patch not in known and not await asyncio.to_thread(patch.is_intact):
                    with suppress(FileNotFoundError):
                        patch.path.unlink()
                        log.warning("The patch to version %s is torn, and dropped.", patch.label)
                    return None
            self._last_found = patches
            return patches

    def forget(self) -> None:
        """Has the files checked again after a failure, which one of them may have caused."""
        self._last_found = []

    def note_number(self, number: int) -> None:
        if number > self.highest_number:
            self._number_file.write_text(str(number))
            self.highest_number = number


@dataclass
class UpdatePlan:
    """The files that bring one server to a version. Patches are given as our hard links to them."""

    onward: list[Path]
    """The patches after the snapshot, or all of them if no snapshot lies on the way."""
    label: Label | None = None
    """The snapshot's label."""
    snapshot: Path | None = None
    to_snapshot: list[Path] | None = None
    """The patches up to the snapshot, or None if none lead there and the server must load it."""


class PatchSender(WeightSender):
    """Has one server apply the patches, and checks its weights at each snapshot that it passes."""

    def __init__(self, server: Receiver, patches: PatchCache) -> None:
        self.server, self.patches = server, patches
        self._own = patches.folder.servers / uuid.uuid4().hex
        self._numbered = self._own / "none"
        """The server's `patch_dir`."""
        self._number = 0
        self._label: Label | None = None
        """The label of the copy that the server patches, or None if we do not know it."""
        self._unchecked: tuple[Checksums, Reference] | None = None

    @asynccontextmanager
    async def prepared(self, label: Label) -> AsyncIterator[Send | None]:
        with ExitStack() as held, _failing_the_server():
            plan = None
            try:
                plan = await self._plan(label, held)
            except FileNotFoundError:
                # The learner has just removed a patch, so there is a newer snapshot.
                self.patches.forget()
            yield partial(self._send, plan) if plan else None

    async def _plan(self, label: Label, held: ExitStack) -> UpdatePlan | None:
        """Follows the patches from the server's version if it can, and else from the snapshot."""
        folder, whole = self.patches.folder, self.patches.folder.newest_whole(label)
        patches = await self.patches.between(self._label, label) if self._label else None
        labels = [patch.label for patch in patches or ()]
        needs_snapshot = whole and (patches is None or whole in labels)
        snapshot = None
        if whole and needs_snapshot:
            snapshot = held.enter_context(pinned(folder.whole, whole))
        if patches is not None:
            links = self._hold(patches, held)
            if not (whole and snapshot):
                return UpdatePlan(links)
            reached = labels.index(whole) + 1
            return UpdatePlan(links[reached:], whole, snapshot, links[:reached])
        if not (whole and snapshot):
            return None
        onward = await self.patches.between(whole, label)
        return None if onward is None else UpdatePlan(self._hold(onward, held), whole, snapshot)

    def _hold(self, patches: list[Patch], held: ExitStack) -> list[Path]:
        """Makes hard links, which keep a patch even if the learner removes it meanwhile."""
        self._own.mkdir(parents=True, exist_ok=True)
        links = [self._own / patch.path.name for patch in patches]
        for link, patch in zip(links, patches, strict=True):
            link.hardlink_to(patch.path)
            held.callback(link.unlink, missing_ok=True)
        return links

    async def _send(self, plan: UpdatePlan, label: Label) -> None:
        self._label = None
        if plan.snapshot and plan.label:
            if plan.to_snapshot is None:
                await self._load(plan.snapshot)
            else:
                await self._apply(plan.to_snapshot)
                await self._verify(plan.label, plan.snapshot)
        # Even with no patch: it sets the label, and restores the weights after a sleep.
        await self._apply(plan.onward, label)
        self._label = label

    async def _load(self, snapshot: Path) -> None:
        is_new = await self.server.label() == "default"
        await self.server.reload(str(snapshot))
        try:
            await self._begin_at(0 if is_new else self.patches.highest_number)
        except AdminError as error:
            # It has had another run's patches. After an error, several workers cannot be trusted.
            applied = self.server.last_applied_patch(error)
            if applied is None or await self.server.world_size() > 1:
                raise
            await self._begin_at(applied)

    async def _begin_at(self, number: int) -> None:
        """Has the server copy what it has loaded, and count up to `number` on empty patches."""
        await asyncio.to_thread(shutil.rmtree, self._numbered, ignore_errors=True)
        # A new name each time: other machines remember what an earlier one stood for.
        folder = self._numbered = self._own / uuid.uuid4().hex
        await asyncio.to_thread(_fill_with_empty_patches, folder, number)
        await self.server.post("/init_weight_transfer_engine", init_info={"patch_dir": str(folder)})
        self._number = number
        await self._apply([])
        await asyncio.to_thread(_clear, folder)

    async def _apply(self, patches: list[Path], label: Label | None = None) -> None:
        with ExitStack() as links:
            for patch in patches:
                self._number += 1
                link = patch.rename(self._numbered / numbered_patch(self._number))
                links.callback(link.unlink, missing_ok=True)
            self.patches.note_number(self._number)
            await self.server.start_update()
            await self.server.post("/update_weights", update_info={"version": self._number})
        await self.server.post("/finish_weight_update", weight_version=label and str(label))

    async def _verify(self, label: Label, snapshot: Path) -> None:
        """Compares the patched weights with what loading the learner's snapshot gives.

        The first server of a layout to get here loads it. The others do not wait for that one.
        """
        patched, references = await self.server.checksums(), self.patches.references
        layout = frozenset(patched)
        reference = references.get(layout)
        if not reference or reference.label != label:
            reference = references[layout] = Reference(label)
            try:
                await self.server.reload(str(snapshot))
                reference.checksums = await self.server.checksums()
            finally:
                if not reference.checksums and references.get(layout) is reference:
                    del references[layout]
        self._unchecked = patched, reference
        self.check()

    def check(self) -> None:
        if not self._unchecked:
            return
        patched, reference = self._unchecked
        expected = reference.checksums
        if expected:
            self._unchecked = None
            wrong = sorted(name for name in patched if patched[name] != expected.get(name))
            if wrong:
                raise AdminError(
                    f"at version {reference.label}, {len(wrong)} of its patched tensors differed "
                    f"from the learner's, such as {wrong[0]}"
                )
            log.info("%s had the learner's exact weights at %s.", self.server.url, reference.label)

    def disconnect(self) -> None:
        self._label = self._unchecked = None
        self.patches.forget()
        shutil.rmtree(self._own, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._own, ignore_errors=True)


def _in_host_memory(tensor: "Tensor") -> "Tensor":
    import torch

    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


@contextmanager
def _failing_the_server() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise
    except OSError as error:
        raise AdminError(f"cannot link a patch for it: {error}") from None


def _fill_with_empty_patches(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    (folder / "empty").write_bytes(safetensors_header({"__metadata__": patch_metadata([])}))
    for number in range(1, count + 1):
        (folder / numbered_patch(number)).symlink_to("empty")


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        path.unlink()
