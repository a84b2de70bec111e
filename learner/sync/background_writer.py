"""Writes each version for the servers on a second thread of each rank, while training goes on.

The layers are dealt out among the ranks. Each is gathered as for a forward pass, and the rank that
it was dealt to copies it to host memory, on a CUDA stream of its own. With `disk` and `delta` every
rank gets layers. Otherwise those of the first machine do, since the syncer reads that machine's
memory. An adapter is one file, which rank 0 writes.

Only the gathering holds up training. The next step waits in three places. The head of its first
forward pass waits until the layers are in host memory, since until then they take the gradients'
room on the GPU. Its update waits for the same, since in float32 on one rank the copy reads the
weights themselves. And its own publishing waits for the last version's, to keep them in order.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from rollstream.learner.model import weights
from rollstream.learner.model.policy import Policy
from rollstream.learner.model.sharding import local
from rollstream.learner.parallel.world import World
from rollstream.learner.sync import transport_of
from rollstream.learner.sync.buffers import copying_thread
from rollstream.learner.sync.snapshots import SnapshotWriter
from rollstream.schemas.config import Config
from rollstream.schemas.messages import Label


class BackgroundWriter:
    """Writes this rank's layers for the servers, on a thread of its own, while training goes on.

    Every method but `wait_for_copies` is a collective.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        policy: Policy,
        dtype: torch.dtype,
        name: str,
        files: Mapping[str, str],
    ) -> None:
        # Each machine has planned on its own, and the syncer follows the first one's plan.
        on_first_machine = sum(world.gather_objects(config.learner.node_rank == 0))
        config = world.gather_objects(config)[0]
        self._policy, self._dtype, self._world = policy, dtype, world
        self._run_folder = config.folder
        writers_world = world.for_another_thread()
        transport = transport_of(config)
        # Only the first machine's ranks reach the memory that the syncer reads.
        writers = world.size if transport.uses_run_folder else on_first_machine
        self._layer_share = weights.LayerShare(world.rank, writers)
        snapshots_in = partial(
            SnapshotWriter,
            manifest=weights.manifest(policy, dtype, self._layer_share),
            name=name,
            files=files,
            remote=config.learner.nodes > 1 or not config.inference.is_local,
            rank=world.rank,
            gather=writers_world.gather_objects,
        )
        self._writer = transport.writer(snapshots_in, writers_world)
        self._thread = copying_thread("publishing", world.device)
        self._writing: Future[int] | None = None
        # Gathered weights take the gradients' room, so they must be gone before a backward pass.
        self._room = sum(local(each).nbytes for each in policy.parameters() if each.requires_grad)
        self._handover = Handover(self._room)
        policy.decoder.register_forward_hook(lambda *_: self.wait_for_copies())

    def begin(self, label: Label) -> Future[int]:
        """Returns once the layers are gathered. The future ends when all ranks have written them.

        On rank 0, it gives the bytes that a server with the version before must fetch.
        """
        self.finish()
        self._handover = Handover(self._room)
        self._writing = self._thread.submit(self._write, label, self._handover)
        self._handover.fill(weights.gathered(self._policy, self._dtype, share=self._layer_share))
        return self._writing

    def wait_for_copies(self) -> None:
        """Waits until the weights are copied to host memory. Call it before they change.

        Where no cast makes a copy first, the copies read the weights themselves.
        """
        self._handover.wait_until_read()

    def finish(self) -> None:
        """Waits until the last version is written. Rank 0 learns of a failure from its future."""
        writing, self._writing = self._writing, None
        failure = writing.exception() if writing else None
        if failure and self._world.rank:
            raise failure

    def mend(self) -> None:
        """Writes lost files again, unless a rank is still writing. It is called every second."""
        if self._writing and self._writing.done():
            self.finish()
        # A run whose folder has been moved is about to end, and must not make it again.
        may_write = not self._writing and self._run_folder.exists()
        if self._writer.can_repair and all(self._world.gather_objects(may_write)):
            self._writer.repair()

    def _write(self, label: Label, handover: "Handover") -> int:
        try:
            return self._writer.write(label, handover.read())
        finally:
            handover.close()


class Handover:
    """Passes one version's tensors from the thread that trains to the thread that writes them.

    It holds each tensor until that has reached host memory. Gathering stays on the training thread,
    since collectives that two threads start on one GPU can deadlock. On a GPU the reader copies on
    a stream of its own, beside the next step's kernels.
    """

    def __init__(self, room: int) -> None:
        """`room` is the bytes that it may hold when `fill` returns."""
        self._room = room
        self._waiting: list[tuple[str, Tensor, torch.cuda.Event | None]] = []
        self._held_bytes = 0
        self._is_whole = self._is_closed = False
        self._changed = threading.Condition()

    def fill(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Hands over the tensors.

        It takes all of them even if the reader has failed, since gathering is a collective.
        """
        try:
            for name, tensor in tensors:
                self._put(name, tensor)
        except BaseException:
            self.close()
            raise
        with self._changed:
            self._is_whole = True
            self._changed.notify_all()

    def read(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors.

        Start each one's copy before taking the next. All end when this does.
        """
        while tensors := self._take():
            size, on_gpu = 0, False
            for name, tensor, gathered in tensors:
                if gathered:
                    gathered.wait()
                size, on_gpu = size + tensor.nbytes, on_gpu or tensor.is_cuda
                yield name, tensor
            # Their memory goes back to the training stream, which does not know of these copies.
            if on_gpu:
                torch.cuda.current_stream().synchronize()
            tensors.clear()
            with self._changed:
                self._held_bytes -= size
                self._changed.notify_all()

    def wait_until_read(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or not self._held_bytes)

    def close(self) -> None:
        """Called when either thread is done or has failed, so that the other stops waiting."""
        with self._changed:
            self._is_closed = True
            self._waiting.clear()
            self._changed.notify_all()

    def _put(self, name: str, tensor: Tensor) -> None:
        gathered = torch.cuda.current_stream().record_event() if tensor.is_cuda else None
        with self._changed:
            if not self._is_closed:
                self._waiting.append((name, tensor, gathered))
                self._held_bytes += tensor.nbytes
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_closed or self._held_bytes <= self._room)

    def _take(self) -> list[tuple[str, Tensor, torch.cuda.Event | None]]:
        """Waits for tensors and takes them all. An empty list means that the version is whole."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_whole or self._is_closed)
            if self._is_closed:
                raise RuntimeError("The weights were not all gathered.")
            tensors, self._waiting = self._waiting, []
        return tensors
