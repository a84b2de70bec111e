"""The real syncer and snapshots, between real Redis and real servers."""

import asyncio
import json
import shutil
import uuid
from contextlib import AsyncExitStack

import pytest
import torch
from aiohttp import web
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from learner.snapshots import SnapshotWriter, snapshot_folder
from pipeline.store import connect
from rollout.chat import Chat
from rollout.client import InferenceClient
from rollout.control import ServerControl, control_session
from rollout.wire import Sampling
from schemas.config import Config, InferenceConfig, ModelConfig, RunConfig
from schemas.errors import InputError, RestartError, RollstreamError, first_error
from schemas.messages import Label
from tests.support.faults import Proxy, error, serving
from tests.support.queues import Queue
from tests.support.waiting import until
from workers.process import cancel
from workers.supervision.children import free_port
from workers.syncer import Syncer

PROMPT = [2 + index * index % 10 for index in range(300)]


class Bench:
    """Plays the learner and a rollout worker. A proxy stands between the syncer and the server."""

    async def open(self, stack, redis_url, folder, model, url, transport):
        self.proxy, self.model = Proxy(url), model
        self.url = await stack.enter_async_context(serving(self.proxy.handle))
        self.config = Config(
            run=RunConfig(name=uuid.uuid4().hex, dir=str(folder)),
            model=ModelConfig(path=str(model), served_name="tiny", max_length=1024),
            inference=InferenceConfig(urls=[self.url], transport=transport, sync_timeout=30),
        )
        store = await stack.enter_async_context(connect(redis_url, self.config.run.name))
        self.queue, self.version = Queue(store), -1
        await self.queue.start_learner()
        self.http = await stack.enter_async_context(control_session())
        self.control = ServerControl(self.http, url)
        self.client = await stack.enter_async_context(
            InferenceClient(self.config, Chat(self.config.model), 1024)
        )
        tensors = load_file(model / "model.safetensors")
        manifest = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
        self.snapshots = snapshot_folder(folder, transport)
        files = {"config.json": (model / "config.json").read_text()}
        self.writer = SnapshotWriter(self.snapshots, manifest, "model.safetensors", files)
        stack.callback(shutil.rmtree, self.snapshots)
        self.start_syncer()
        stack.push_async_callback(self.restore)

    def start_syncer(self, config=None):
        syncer = Syncer(config or self.config, self.queue.store, self.http)
        self.syncer = asyncio.create_task(syncer.run())

    async def failure(self):
        with pytest.raises(BaseException) as raised:
            await self.syncer
        return first_error(raised.value)

    async def publish(self, model):
        self.version += 1
        with self.writer.writing(Label(1, self.version)) as targets:
            for name, tensor in load_file(model / "model.safetensors").items():
                targets[name].copy_(tensor)
        await self.queue.log.publish(self.version, 0, 1)

    async def record(self):
        return await self.queue.registry.server(self.url)

    async def synced(self):
        async def has_newest():
            assert not self.syncer.done(), self.syncer.exception()
            record = await self.record()
            return record.state == "ready" and record.weights.label.version == self.version

        await until(has_newest)
        self.client.router.update([await self.record()])

    async def sync(self, model):
        await self.publish(model)
        await self.synced()

    async def generate(self, max_tokens=4):
        sampling = Sampling(max_tokens, temperature=0.6, ignore_eos=True)
        return await self.client.generate(PROMPT, sampling, "session")

    async def assert_serves(self, folder):
        completion = await self.generate()
        assert set(completion.versions) == {self.version}
        with torch.no_grad():
            ids = torch.tensor([PROMPT + completion.token_ids])
            logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[
                0, len(PROMPT) - 1 : -1
            ]
        expected = (logits / 0.6).log_softmax(-1)[range(4), completion.token_ids]
        assert list(completion.logprobs) == pytest.approx(expected.tolist(), abs=1e-3)

    async def restore(self):
        """Other tests share the server."""
        await cancel(self.syncer)
        self.proxy.hooks.clear()
        await self.queue.registry.forget_server(self.url)
        self.start_syncer()
        await self.sync(self.model)
        await cancel(self.syncer)
        await self.control.post("/update_weight_version", new_version="default")


@pytest.fixture
async def bench_on(shared_redis, tmp_path, tiny_model, request):
    async def make(engine, transport):
        bench, url = Bench(), request.getfixturevalue(f"{engine}_url")
        await bench.open(stack, shared_redis.url, tmp_path, tiny_model, url, transport)
        return bench

    async with AsyncExitStack() as stack:
        yield make


@pytest.fixture(
    params=["embedded disk", "embedded gloo", pytest.param("vllm disk", marks=pytest.mark.vllm)]
)
async def bench(bench_on, request):
    return await bench_on(*request.param.split())


@pytest.fixture
async def one_bench(bench_on):
    return await bench_on("embedded", "disk")


async def test_each_version_serves_like_a_fresh_load_even_for_a_cached_prompt(bench, other_model):
    for model in (bench.model, other_model, bench.model):
        await bench.sync(model)
        await bench.assert_serves(model)


async def test_every_request_ends_through_fifty_syncs_and_some_span_two_versions(bench):
    await bench.sync(bench.model)
    versions, done = [], asyncio.Event()

    async def keep_asking():
        while not done.is_set():
            sampling = Sampling(24, ignore_eos=True, n=2)
            for completion in await bench.client.generate_many(PROMPT, sampling, "session"):
                assert len(completion.token_ids) == 24
                versions.append(list(completion.versions))

    load = asyncio.gather(*(keep_asking() for _ in range(4)))
    for _ in range(50):
        await bench.sync(bench.model)
    done.set()
    await load
    assert all(each == sorted(each) for each in versions)
    assert any(each[0] != each[-1] for each in versions)


async def test_a_server_is_unready_from_before_its_pause_until_after_its_resume(one_bench):
    states = []

    async def note_state(_):
        states.append((await one_bench.record()).state)

    await one_bench.sync(one_bench.model)
    one_bench.proxy.hooks = {"/pause": note_state, "/resume": note_state}
    await one_bench.sync(one_bench.model)
    assert states == ["updating", "updating"]


async def test_a_failed_update_is_reported_in_the_servers_words_and_never_served(
    bench, other_model, tmp_path
):
    await bench.sync(bench.model)

    async def reload_nothing(_):
        (tmp_path / "empty").mkdir(exist_ok=True)
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path / "empty")}}
        answer = await bench.proxy.forward("POST", "/collective_rpc", json.dumps(body))
        bench.words = json.loads(answer.body)["error"]["message"]
        return answer

    async def fail_while_the_sender_waits(_):
        bench.words = "CUDA out of memory"
        return error(500, bench.words)

    bench.proxy.hooks = {
        "/collective_rpc": reload_nothing,
        "/update_weights": fail_while_the_sender_waits,
    }
    bench.proxy.paths.clear()
    await bench.publish(other_model)

    async def failed():
        return (await bench.record()).failures

    await until(failed, timeout=25)
    record = await bench.record()
    assert record.state == "down" and bench.words in record.reason
    assert "/resume" not in bench.proxy.paths and not await bench.control.is_serving(5)
    if bench.config.inference.transport == "gloo":
        assert isinstance(await bench.failure(), RestartError)
        bench.start_syncer()
    bench.proxy.hooks.clear()
    await bench.synced()
    await bench.assert_serves(other_model)


async def test_the_next_syncer_mends_a_server_that_the_last_left_paused(bench, other_model):
    await bench.sync(bench.model)

    async def die(_):
        bench.syncer.cancel()
        return web.Response(status=500)

    bench.proxy.hooks = {"/update_weight_version": die, "/finish_weight_update": die}
    await bench.publish(other_model)
    await asyncio.wait([bench.syncer])
    assert not await bench.control.is_serving(5)
    frozen = asyncio.create_task(bench.generate())
    bench.proxy.hooks.clear()
    bench.start_syncer()
    await bench.synced()
    assert set((await frozen).versions) == {1}
    await bench.assert_serves(other_model)


async def test_a_restarted_server_gets_the_weights_without_waiting_for_a_step(
    one_bench, other_model
):
    bench = one_bench
    await bench.sync(other_model)
    await bench.control.post(
        "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(bench.model)}
    )
    await bench.control.post("/update_weight_version", new_version="default")

    async def relabelled():
        return await bench.control.label() == "1.0"

    await until(relabelled)
    await bench.synced()
    await bench.assert_serves(other_model)


async def test_a_server_that_is_slow_to_give_its_label_stays_in_use(one_bench):
    await one_bench.sync(one_bench.model)

    async def in_a_long_step(_):
        one_bench.proxy.paths.clear()
        await asyncio.Future()

    one_bench.proxy.hooks["/weight_info"] = in_a_long_step
    await cancel(one_bench.syncer)
    one_bench.start_syncer(replace(one_bench.config, run=replace(one_bench.config.run, lease=2)))
    await until(lambda: one_bench.proxy.paths == ["/health"] * 3)
    assert (await one_bench.record()).state == "ready"


async def test_the_syncer_skips_to_the_newest_version(one_bench):
    await cancel(one_bench.syncer)
    for _ in range(3):
        await one_bench.publish(one_bench.model)
    one_bench.start_syncer()
    await one_bench.synced()
    assert one_bench.proxy.paths.count("/collective_rpc") == 1


async def test_a_server_whose_logprobs_ignore_sampling_is_refused(one_bench):
    async def raw_logprobs(request):
        body = await request.json()
        body["sampling_params"]["top_k"] = 0
        return await one_bench.proxy.forward("POST", request.path, json.dumps(body))

    one_bench.proxy.hooks["/inference/v1/generate"] = raw_logprobs
    await one_bench.publish(one_bench.model)
    refusal = await one_bench.failure()
    assert isinstance(refusal, InputError) and "processed_logprobs" in str(refusal)
    assert (await one_bench.record()).state == "down"


@pytest.mark.parametrize(
    ("path", "answer", "advice"),
    [
        ("/version", {"version": "0.26.0"}, "0.35 or later"),
        ("/v1/models", {"data": [{"id": "another"}]}, "model.served_name"),
        ("/v1/models", {"data": [{"id": "tiny", "max_model_len": 512}]}, "max_length to 512"),
    ],
)
async def test_a_server_that_does_not_fit_the_run_is_refused(one_bench, path, answer, advice):
    async def answer_so(_):
        return web.json_response(answer)

    one_bench.proxy.hooks[path] = answer_so
    refusal = await one_bench.failure()
    assert isinstance(refusal, InputError) and advice in str(refusal)


async def test_the_run_ends_when_someone_elses_only_server_never_comes_back(one_bench):
    await cancel(one_bench.syncer)
    url = f"http://127.0.0.1:{free_port()}"
    inference = InferenceConfig(urls=[url], transport="disk", start_timeout=0.1)
    one_bench.start_syncer(
        Config(run=one_bench.config.run, model=one_bench.config.model, inference=inference)
    )
    failure = await one_bench.failure()
    assert type(failure) is RollstreamError and url in str(failure)
