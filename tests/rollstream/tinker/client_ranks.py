"""A Tinker client's adapter on two ranks that share the tokens and the experts."""

import asyncio
import json
import os
import sys
from array import array
from pathlib import Path

import torch

from rollstream.learner.model.lora import HEAD
from rollstream.schemas.config.learner import STORE_VARIABLE
from rollstream.schemas.messages import packed
from rollstream.tinker import operations as tinker
from rollstream.tinker.adapters import ClientAdapters
from rollstream.workers.learner.service import LearnerService, is_first_rank
from tests.learner.reference import config_for


async def as_tinker_client(path, folder, **settings):
    """Trains, saves and scores. One datum leaves some ranks without data, or without targets."""
    config = config_for(path, pack_tokens=16, **settings)
    service = await LearnerService.start(config, frozen=True)
    if not is_first_rank():
        return await service.follow()
    adapters, spec = ClientAdapters(service, config), tinker.AdapterSpec(2, 8, 0, train_mlp=False)
    rows = [packed("i", [2 + (i * n) % 9 for i in range(n)]) for n in (11, 2, 7, 14, 4)]
    data = [
        tinker.Datum(row[:-4], row[4:], {"weights": packed("f", [1] * (len(row) // 4 - 1))})
        for row in rows
    ]
    await adapters.create("a", spec)
    seen = []
    for part in (data, data[1:2], data):
        output = await adapters.compute_loss(
            "a", tinker.ComputeLoss(part, "cross_entropy", {}, True)
        )
        metrics = await adapters.step("a", tinker.AdamStep(1e-2, 0.9, 0.95, 1e-4, 0, 0))
        seen += [output.loss, metrics["grad_norm"], *array("f", b"".join(output.logprobs))]
    folder.mkdir()
    await adapters.export("a", folder, HEAD)
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    for each in await adapters.score(folder, tinker.ScorePrompts("", spec, rows, k=3)):
        seen += [*array("f", each.logprobs + each.top_logprobs), *array("i", each.top_ids)]
    if service.ranks > 1:
        await service.stop()
    return seen


def run(rank, folder):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", STORE_VARIABLE: str(folder / "ranks")}
    mesh = dict(context_parallel=2, expert_parallel=2, activation_checkpointing=True)
    seen = asyncio.run(as_tinker_client(folder / "model", folder / "on two", **mesh))
    if rank == 0:
        (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    # Forked, so that torch is imported once. If one fails, the other is ended.
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 2, start_method="fork")
