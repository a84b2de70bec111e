"""Routed experts on the embedded server and on real vLLM, as a rollout worker logs them."""

import base64
import io
import os
from pathlib import Path

import aiohttp
import msgspec
import numpy as np
import pytest
import torch

from rollstream.common.model_files import routed_experts
from rollstream.learner.packing import routing_of
from rollstream.learner.trainer import Trainer
from rollstream.rollout.admin import ServerAdmin
from rollstream.rollout.admission import check_sampling
from rollstream.rollout.protocol import Completion, VersionSpan, decode_reply, read_routing
from rollstream.rollout.trajectory import TrajectoryBuilder
from rollstream.schemas.config import Config, with_settings
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Label, packed
from tests.learner.formulas import GROUPS
from tests.learner.reference import config_for, plain_model, share_of
from tests.support import raw_api
from tests.support.receiver import PLUGINS
from tests.support.servers import embedded_server, vllm_server
from tests.support.zoo import write_family

REPLAYING = with_settings(Config(), {"learner.replay_routing": True})
FLAG = "--enable-return-routed-experts"
WITH_EXPERTS = f"{PLUGINS}{os.pathsep}{Path(__file__).parents[1]}/support/vllm_plugins/moe"
# Longer than a block of vLLM's prefix cache.
PROMPT = [6 + i % 50 for i in range(150)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its first layer has no experts."""
    return write_family("glm4_moe", tmp_path_factory.mktemp("experts"))


@pytest.fixture(scope="module")
def on_embedded(model):
    with embedded_server(model, FLAG) as server:
        yield server.url


@pytest.fixture(scope="module")
def on_vllm(vllm_command, model):
    flags, env = (FLAG, "--worker-extension-cls", "experts.Extension"), {"PYTHONPATH": WITH_EXPERTS}
    with vllm_server(vllm_command, model, *flags, env=env) as server:
        yield server.url


@pytest.fixture(
    params=[
        pytest.param("embedded", marks=pytest.mark.long),
        pytest.param("vllm", marks=pytest.mark.vllm),
    ]
)
async def api(request):
    async with aiohttp.ClientSession(request.getfixturevalue(f"on_{request.param}")) as session:
        yield raw_api.Api(session)


def rows_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


@torch.no_grad()
def plain_rows(folder, tokens):
    network, rows = plain_model(folder), np.zeros((len(tokens), 2, 2), np.uint8)
    for layer, (_, experts) in routed_experts(network).items():
        experts.register_forward_pre_hook(
            lambda _, a, i=layer: np.copyto(rows[:, i], a[1], "unsafe")
        )
    network(torch.tensor([tokens]))
    return np.sort(rows)


async def test_every_token_but_the_last_has_a_row_for_every_layer(api, model):
    # The second time, the prompt is in the cache.
    for choice in [*await api.choices(PROMPT, n=2), await api.generate(PROMPT)]:
        rows = rows_of(choice)
        assert rows.dtype == np.uint8 and not rows[:, 0].any()
        assert np.array_equal(np.sort(rows), plain_rows(model, PROMPT + choice["token_ids"][:-1]))
        assert raw_api.gap(model, choice, PROMPT) < 1e-4


async def test_rows_start_where_the_request_says(api, model):
    choice = await api.generate(PROMPT, routed_experts_prompt_start=140)
    expected = plain_rows(model, PROMPT + choice["token_ids"][:-1])[140:]
    assert np.array_equal(np.sort(rows_of(choice)), expected)
    body = {"token_ids": [7, 8], "sampling_params": {"routed_experts_prompt_start": 3}}
    assert (await api.call("POST", raw_api.GENERATE, body))[0] == 400


async def test_an_aborted_reply_and_a_second_turn_are_logged_with_all_their_rows(api, model):
    await api.post("/update_weight_version", {"new_version": "1.0"})
    await check_sampling(ServerAdmin(api.session, ""), REPLAYING, "tiny")

    def completion(choice, prompt):
        [received] = decode_reply(msgspec.json.encode({"choices": [choice]}))
        return Completion.of(received, Label(1, 0), len(prompt))

    request = await api.in_flight()
    await api.post("/pause?mode=abort&clear_cache=false")
    await api.post("/resume")
    first, builder = completion(await request, raw_api.PROMPT), TrajectoryBuilder()
    assert first.finish_reason == "abort" and first.token_ids
    so_far = raw_api.PROMPT + first.token_ids
    first.extend(completion(await api.generate(so_far), so_far))
    builder.add(packed("i", raw_api.PROMPT), first)
    context = [*raw_api.PROMPT, *first.token_ids, 9, 9]
    second = completion(await api.generate(context), context)
    builder.add(packed("i", context), second)
    [segment] = builder.trajectory.segments
    expected = plain_rows(model, context + second.token_ids[:-1])
    assert np.array_equal(np.sort(routing_of(segment)), expected)


@pytest.mark.vllm
async def test_vllm_unpacks_an_adapter_of_experts_to_the_learners_model(on_vllm, model, tmp_path):
    trainer = Trainer(config_for(model, lora_rank=8, lora_targets=["experts"], lr=1e-2))
    trainer.step(share_of(trainer, GROUPS))
    trainer.export(tmp_path / "adapter", merged=False)
    trainer.export(tmp_path / "merged")
    async with raw_api.connect(on_vllm, model) as api:
        call = {"method": "merge_adapter_of_experts", "args": [str(tmp_path / "adapter")]}
        await api.post("/collective_rpc", call)
        choice = await api.generate(salt="adapted")
    assert raw_api.gap(tmp_path / "merged", choice) < 1e-4 < 1e-2 < raw_api.gap(model, choice)


async def test_a_server_that_reports_no_experts_is_refused(embedded_url):
    async with aiohttp.ClientSession() as session:
        with pytest.raises(InputError, match=FLAG):
            await check_sampling(ServerAdmin(session, embedded_url), REPLAYING, "tiny")


def numpy_file(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_tokens_keep_the_experts_that_were_first_reported():
    def turn(prompt, expert):
        rows = numpy_file(np.full((prompt + 1, 1, 1), expert, np.uint16))
        choice = {"token_ids": [7, 7], "finish_reason": "stop", "routed_experts": rows}
        choice["weight_versions"] = [VersionSpan("1.0", 0, 2)]
        choice["logprobs"] = {"content": [{"logprob": -1.0}] * 2}
        [received] = decode_reply(msgspec.json.encode({"choices": [choice]}))
        return packed("i", [7] * prompt), Completion.of(received, Label(1, 0), prompt)

    builder = TrajectoryBuilder()
    builder.add(*turn(2, expert=300))
    builder.add(*turn(5, expert=1))
    assert routing_of(builder.trajectory.segments[0]).ravel().tolist() == [300] * 3 + [1] * 3


@pytest.mark.parametrize(
    "file",
    [
        b"",
        b"no NumPy file",
        numpy_file(np.zeros((4, 2, 2), np.uint8))[:-1],
        numpy_file(np.zeros((3, 2, 2), np.uint8)),
        numpy_file(np.zeros((4, 0, 2), np.uint8)),
        numpy_file(np.zeros((4, 4), np.uint8)),
        numpy_file(np.zeros((4, 2, 2), np.float32)),
        numpy_file(np.zeros((4, 2, 2), object)),
    ],
    ids=range(8),
)
def test_unsound_rows_fail_the_task(file):
    with pytest.raises(TaskError, match="routed experts"):
        read_routing(file, tokens=5, is_aborted=False)
