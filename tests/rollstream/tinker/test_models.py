"""Clients' adapters on other kinds of model."""

import asyncio
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec import convert
from transformers import AutoConfig

from rollstream.common.model_files import auto_class
from rollstream.embedded.adapters import Adapters
from rollstream.launch.planning import plan
from rollstream.launch.tinker import for_serving
from rollstream.learner.batch import pack_share
from rollstream.learner.model.lora import HEAD
from rollstream.learner.trainer import Trainer
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import packed
from rollstream.tinker import operations as tinker
from rollstream.tinker.adapters import ClientAdapters, score, share_out
from rollstream.workers.learner.service import LearnerService
from tests.learner.models import write_model
from tests.learner.reference import config_for, plain_model
from tests.rollstream.tinker import client_ranks
from tests.support.manual import ROOT
from tests.support.tinker_api import TinkerServer
from tests.support.vision import IMAGE, write_vision_model
from tests.support.zoo import write_family

# A sampler may draw an image's placeholder, which is then a token like any other.
TOKENS = [7, 9, IMAGE, IMAGE, 8, 6]
DATUM = tinker.Datum(
    packed("i", TOKENS[:-1]), packed("i", TOKENS[1:]), {"weights": packed("f", [1] * 5)}
)
BACKWARD = tinker.ComputeLoss([DATUM], "cross_entropy", {}, backward=True)


async def service_for(model):
    tables = {"model": {"path": str(model)}, "inference": {"engine": "embedded"}}
    config = plan(for_serving(convert(tables, Config))).config
    return ClientAdapters(await LearnerService.start(config, frozen=True), config)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "llava", "gemma3"])
async def test_a_model_with_a_vision_tower_trains_on_text_as_a_server_samples_it(tmp_path, family):
    model = write_vision_model(family, tmp_path / "model")
    service = await service_for(model)
    await service.create("a", tinker.AdapterSpec(rank=2, alpha=32, seed=0))
    before = await service.compute_loss("a", BACKWARD)
    await service.step("a", tinker.AdamStep(1e-3, 0.9, 0.95, 1e-8, 0, 0))
    after = await service.compute_loss("a", BACKWARD)
    await service.export("a", tmp_path, HEAD)

    network = auto_class(AutoConfig.from_pretrained(model)).from_pretrained(model)
    adapters = Adapters(network)
    adapters.load("a", str(tmp_path))
    for name, output in (("", before), ("a", after)):
        with adapters.applied(name), torch.no_grad():
            logprobs = network(torch.tensor([TOKENS[:-1]])).logits[0].log_softmax(-1)
        expected = logprobs[range(5), TOKENS[1:]]
        np.testing.assert_allclose(np.frombuffer(output.logprobs[0], "<f4"), expected, atol=1e-4)
    assert after.loss < before.loss - 0.1


@pytest.mark.parametrize(("family", "part"), [("gpt2", "train_attn"), ("qwen3_moe", "train_mlp")])
async def test_a_part_that_cannot_be_adapted_is_refused_by_name(tmp_path, family, part):
    service = await service_for(write_family(family, tmp_path))
    with pytest.raises(InputError, match=f"{part}: .* Set it to False"):
        await service.create("a", tinker.AdapterSpec(rank=2, alpha=32, seed=0))


@pytest.mark.long
async def test_context_and_expert_ranks_give_a_client_the_results_of_one_rank(tmp_path):
    model = write_model(tmp_path / "model", "qwen3_moe", num_experts=4)
    command = [sys.executable, "-m", client_ranks.__name__, tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    await asyncio.to_thread(subprocess.run, command, env=environment, cwd=ROOT, check=True)
    expected = await client_ranks.as_tinker_client(model, tmp_path / "on one")
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.long
@pytest.mark.vllm
def test_a_head_that_vllm_cannot_adapt_is_refused_by_name(tmp_path, vllm_command):
    import tinker as sdk

    inference = {"engine": "vllm", "command": vllm_command}
    inference["args"] = ["--max-num-seqs", "8", "--kv-cache-memory-bytes", str(2**24)]
    model = write_family("gemma3", tmp_path / "model")
    server = TinkerServer(tmp_path, model, inference=inference, tinker={"max_rank": 8})
    with server.serving(), server.service() as service:
        client = service.create_lora_training_client(server.model, rank=8).result()
        sampler = client.save_weights_and_get_sampling_client().result()
        with pytest.raises(sdk.TinkerError, match="train_unembed=False"):
            sampler.sample(sdk.ModelInput.from_ints([7]), 1, sdk.SamplingParams()).result()


def test_each_target_counts_against_the_budget_of_a_micro_batch():
    wide = tinker.Datum(packed("i", [2, 3]), packed("i", [4] * 8), {}, trailing_shape=[4])
    [share] = share_out([wide] * 4, budget=16, shares=1)
    assert [len(micro.targets) for micro in pack_share(share)] == [16, 16]


def test_data_that_share_prefixes_get_their_own_logprobs_in_the_order_of_the_request(tiny_model):
    trainer = Trainer(config_for(tiny_model, lora_rank=4), frozen=True)
    model, trunk = plain_model(tiny_model), [2, 3, 4, 5] * 5
    rows = [[*trunk, 6, 7], [9, 8], [*trunk, 9, 2, 3], trunk, [*trunk, 6, 8], [*trunk, 6, 7]]
    data = [tinker.Datum(packed("i", row[:-1]), packed("i", row[1:]), {}) for row in rows]
    [plans] = share_out(data, budget=8192, shares=1)
    assert [len(micro.token_ids) for micro in pack_share(plans)] == [20 + 1 + 2 + 1]
    for row, scores in zip(rows, score(None, tiny_model, 0, plans, trainer), strict=True):
        table = model(torch.tensor([row[:-1]])).logits[0].log_softmax(-1)
        expected = table[range(len(row) - 1), row[1:]].tolist()
        assert np.frombuffer(scores.logprobs, "<f4") == pytest.approx(expected, abs=1e-4)
