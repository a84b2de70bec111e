"""TRL's `AsyncGRPOTrainer` on a CPU, with a record of when each reply was generated.

Only what needs CUDA is replaced: FlashAttention by torch's fused attention, and NCCL by gloo.
Its packing of shared prefixes, its admission and its weight sync are TRL's own.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.request import urlopen

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from trl import AsyncGRPOConfig
from trl.generation import weight_transfer
from trl.trainer import async_grpo_trainer as grpo

from benchmarks.trl_job import Job, as_flags

LOOPBACK = "127.0.0.1"


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float,
    **_: Any,
) -> torch.Tensor:
    """FlashAttention's causal varlen call, as one fused call for each sequence."""

    def cut(tensor: torch.Tensor, bounds: torch.Tensor) -> list[torch.Tensor]:
        return tensor.transpose(0, 1)[None].split(bounds.diff().tolist(), dim=2)

    outputs = []
    pieces = cut(query, cu_seqlens_q), cut(key, cu_seqlens_k), cut(value, cu_seqlens_k)
    for q, k, v in zip(*pieces, strict=True):
        rows, columns, mask = q.shape[2], k.shape[2], None
        if rows != columns:
            mask = q.new_full((rows, columns), -torch.inf).triu_(columns - rows + 1)
        output = scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def gloo_sender(info: dict[str, Any]) -> SimpleNamespace:
    """Rank 0 of the group that `over_gloo.Communicator` joins."""
    import over_gloo

    port = info["master_port"]
    listener = socket.create_server((LOOPBACK, port))
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    group = dist.ProcessGroupGloo(store, 0, info["world_size"], over_gloo.FOREVER)
    group.allreduce([torch.zeros(1)]).wait()
    return SimpleNamespace(
        device=torch.device("cpu"),
        group=SimpleNamespace(store=store),
        broadcast=lambda tensor, src, stream=None: group.broadcast(tensor, src).wait(),
    )


class TimedLoop(grpo.AsyncRolloutLoop):
    """Notes in each sample when its request was sent and answered."""

    async def setup(self) -> None:
        self.spans: dict[int, tuple[float, float]] = {}

    async def generate_one(self, *args: Any, **kwargs: Any) -> grpo.Rollout:
        began = time.time()
        rollout = await super().generate_one(*args, **kwargs)
        self.spans[id(rollout.completion)] = began, time.time()
        return rollout

    async def _score_group(self, group: grpo.RolloutGroup) -> list[grpo.RolloutSample]:
        spans = {id(each): self.spans.pop(id(each)) for each in group.completions}
        samples = await super()._score_group(group)
        for sample in samples:
            sample.metrics["began"], sample.metrics["ended"] = spans[id(sample.completion)]
        return samples


class Trainer(grpo.AsyncGRPOTrainer):
    loop_cls = TimedLoop

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        """TRL packs a row ahead of the step, so rows wait here until their step is described."""
        self.packed_rows: deque[grpo.TreeRow] = deque()
        loader = super().get_train_dataloader()
        collate = loader.base_dataloader.collate_fn

        def note_and_collate(examples: list[list[grpo.TreeRow]]) -> dict[str, Any]:
            self.packed_rows.extend(examples[0])
            return collate(examples)

        loader.base_dataloader.collate_fn = note_and_collate
        return loader

    def describe_step(self, logs: dict[str, Any]) -> dict[str, Any]:
        rows = [self.packed_rows.popleft() for _ in range(self.args.gradient_accumulation_steps)]
        replies = [
            (each["metrics"]["began"], each["metrics"]["ended"], int(each["completion_mask"].sum()))
            for row in rows
            for each in row.samples
        ]
        assert sum(tokens for *_, tokens in replies) == logs["batch/trained_tokens_per_step"]
        return {
            "replies": replies,
            "dropped_replies": logs.get("sample/dropped_stale_count", 0),
            "processed_tokens": logs["batch/forwarded_tokens_per_step"],
            "wait_seconds": logs["perf/rollout_wait_s"],
            "train_seconds": logs["perf/fwd_bwd_s"] + logs["perf/optimizer_s"],
            "publish_seconds": logs["perf/weight_sync_s"],
            "logprob_gap": logs["sampling/sampling_logp_difference/mean"],
        }


def start_server(job: Job, port: int) -> subprocess.Popen[bytes]:
    options = job.vllm_options | {
        "host": LOOPBACK,
        "port": port,
        "dtype": "float32",
        "seed": job.seed,
        "max_model_len": job.max_length,
        "max_num_seqs": job.tuning.in_flight,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "weight_transfer_config": json.dumps({"backend": "nccl"}),
    }
    command = [Path(sys.executable).with_name("vllm"), "serve", job.model, *as_flags(options)]
    threads = str(job.tuning.server_threads)
    return subprocess.Popen(
        [*command, "--disable-uvicorn-access-log"],
        env=os.environ | {"VLLM_SERVER_DEV_MODE": "1", "OMP_NUM_THREADS": threads},
    )


def wait_until_healthy(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        with suppress(OSError), urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.2)
    sys.exit("vllm serve ended before it was ready.")


def trainer(
    job: Job, settings: dict[str, Any], inputs: dict[str, Any], cleanup: ExitStack
) -> Trainer:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    url, server = f"http://{LOOPBACK}:{port}", start_server(job, port)
    cleanup.callback(server.terminate)
    weight_transfer.open_trainer_endpoint = gloo_sender
    grpo._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    # It asks CUDA for the device's name, only to report MFU.
    grpo.get_peak_flops_per_device = lambda *_: None
    config = AsyncGRPOConfig(
        **settings,
        vllm_server_base_url=url,
        gradient_accumulation_steps=job.tuning.rows,
        token_budget=job.tuning.row_tokens,
        max_concurrent_rollouts=job.tuning.in_flight,
        max_staleness=job.tuning.max_staleness,
        score_centering=job.tuning.score_centering,
    )
    made = Trainer(job.model, args=config, **inputs)
    wait_until_healthy(server, url)
    return made
