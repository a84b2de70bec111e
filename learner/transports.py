"""The data side of a weight update: broadcasts and CUDA IPC handles. The syncer makes the calls."""

import base64
import pickle
import socket
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.multiprocessing.reductions import reduce_tensor


class Staging:
    """A snapshot's tensors on each device that sends, loaded before any server is paused."""

    def __init__(self, devices: list[str]) -> None:
        self.copies: dict[str, dict[str, torch.Tensor]] = {device: {} for device in devices}

    @classmethod
    def for_transport(cls, transport: str) -> Self:
        """IPC needs a copy on each GPU that a server uses; those are the ones visible here."""
        if transport == "gloo":
            return cls(["cpu"])
        gpus = torch.cuda.device_count() if transport == "ipc" else 1
        return cls([f"cuda:{index}" for index in range(gpus)])

    def load(self, snapshot: Path) -> None:
        mapped = load_file(snapshot / "model.safetensors")
        for device, copy in self.copies.items():
            for name, tensor in mapped.items():
                if name not in copy:
                    copy[name] = torch.empty_like(tensor, device=device)
                copy[name].copy_(tensor)
            if device != "cpu":
                torch.cuda.synchronize(device)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return next(iter(self.copies.values()))

    def update_info(self) -> dict[str, Any]:
        return {
            "names": list(self.tensors),
            "dtype_names": [
                str(each.dtype).removeprefix("torch.") for each in self.tensors.values()
            ],
            "shapes": [list(each.shape) for each in self.tensors.values()],
        }

    def ipc_update_info(self) -> dict[str, Any]:
        """For one server: torch counts on one consumer for each handle that it gives out."""
        uuids = {
            device: str(torch.cuda.get_device_properties(device).uuid) for device in self.copies
        }
        handles = [
            {uuids[device]: reduce_tensor(copy[name])[1] for device, copy in self.copies.items()}
            for name in self.tensors
        ]
        pickled = base64.b64encode(pickle.dumps(handles)).decode()
        return self.update_info() | {"ipc_handles_pickled": pickled}


class BroadcastGroup:
    """The sender, as rank 0, and the workers of one server. Every method blocks.

    `join` must run while the server handles `init_info`, and `send` while it handles an update.
    """

    def __init__(self, backend: str, host: str, workers: int, timeout: float) -> None:
        self.size = 1 + workers
        self.timeout = timedelta(seconds=timeout)
        self.device = torch.device("cuda:0" if backend == "nccl" else "cpu")
        self.init_info: dict[str, Any] = {
            "rank_offset": 1,
            "world_size": self.size,
            "packed": False,
        }
        self._connecting: threading.Thread | None = None
        self._group: Any = None
        # NCCL's store stays between this process and itself.
        host = "127.0.0.1" if backend == "nccl" else host
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=self.timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        if backend == "nccl":
            self.init_info["nccl_unique_id_b64"] = self._open_nccl(host, port)
        else:
            self.init_info |= {"master_address": host, "master_port": port}

    def _open_nccl(self, host: str, port: int) -> str:
        """torch writes a communicator's unique id to its store as "0", then waits for the peers."""
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self.timeout
        self._group = dist.ProcessGroupNCCL(self._store, 0, self.size, options)
        self._connecting = threading.Thread(
            target=self._group.eager_connect_single_device, args=[self.device], daemon=True
        )
        self._connecting.start()
        # A client of its own, since a blocked `get` holds the one that must write the id.
        unique_id = dist.TCPStore(host, port, is_master=False, timeout=self.timeout).get("0")
        return base64.b64encode(unique_id).decode()

    def join(self) -> None:
        if self._connecting:
            self._connecting.join()
        else:
            self._group = dist.ProcessGroupGloo(self._store, 0, self.size, self.timeout)
        # vLLM warms a new communicator up with this.
        self._finish([self._group.allreduce([torch.zeros(1, device=self.device)])])

    def send(self, tensors: dict[str, torch.Tensor]) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._finish([self._group.broadcast([tensor], options) for tensor in tensors.values()])

    def _finish(self, works: list[Any]) -> None:
        if self.device.type == "cpu":
            for work in works:
                work.wait()
            return
        # A stream of its own, so that a stuck server holds up no other server's thread.
        with torch.cuda.stream(stream := torch.cuda.Stream(self.device)):
            for work in works:
                work.wait()
        stream.synchronize()

    def close(self) -> None:
        if self._group is not None:
            self._group.abort()
