"""A raw HTTP client for either inference server, and logprobs to hold its replies against."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import torch
from transformers import AutoModelForCausalLM

PROMPT = [5, 9, 2, 7]
GENERATE = "/inference/v1/generate"


class Api:
    def __init__(self, session):
        self.session = session

    async def call(self, method, path, body=None):
        async with self.session.request(method, path, json=body) as reply:
            return reply.status, await reply.json(content_type=None)

    async def get(self, path):
        status, reply = await self.call("GET", path)
        assert status == 200, reply
        return reply

    async def post(self, path, body=None):
        status, reply = await self.call("POST", path, body)
        assert status == 200, reply
        return reply

    async def choices(self, prompt=PROMPT, salt=None, **params):
        params = {"max_tokens": 12, "logprobs": 0, "ignore_eos": True} | params
        body = {"token_ids": prompt, "model": "tiny", "cache_salt": salt, "sampling_params": params}
        return (await self.post(GENERATE, body))["choices"]

    async def generate(self, prompt=PROMPT, salt=None, **params):
        (choice,) = await self.choices(prompt, salt, **params)
        return choice

    async def in_flight(self, max_tokens=1000):
        """A long request that has some tokens: a short one sent after it has come back."""
        request = asyncio.create_task(self.generate(max_tokens=max_tokens))
        await self.get("/health")
        await self.generate(max_tokens=5)
        return request

    async def load(self, folder, label):
        rpc = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self.post("/collective_rpc", rpc)
        await self.post("/update_weight_version", {"new_version": label})


@asynccontextmanager
async def connect(url, model):
    """Leaves the server awake, resumed, and on `model` labelled "default"."""
    # vLLM resets a connection after a 500, which would swallow the next request on it.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    async with aiohttp.ClientSession(url, connector=connector) as session:
        api = Api(session)
        try:
            yield api
        finally:
            await api.post("/wake_up")
            await api.post("/pause?mode=abort")
            await api.load(model, "default")
            await api.post("/resume")


def logprobs(choice):
    content = choice["logprobs"]["content"]
    assert [entry["token_id"] for entry in content] == choice["token_ids"]
    return torch.tensor([entry["logprob"] for entry in content])


@torch.no_grad()
def plain_logits(folder, choice, prompt=PROMPT):
    """[output tokens, vocabulary] from one forward pass of a freshly loaded model."""
    tokens = torch.tensor([prompt + choice["token_ids"]])
    return AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[0, len(prompt) - 1 : -1]


def gaps(choice, logits):
    expected = logits.log_softmax(-1)[range(len(logits)), choice["token_ids"]]
    return (logprobs(choice) - expected).abs()


def gap(folder, choice, prompt=PROMPT):
    return gaps(choice, plain_logits(folder, choice, prompt)).max()
