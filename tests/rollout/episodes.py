"""What the tests of episodes share: a server that says what it is told to, and chat templates."""

import asyncio
import functools
from array import array
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from rollstream.common import stats
from rollstream.rollout.chat.renderer import Chat
from rollstream.rollout.client import InferenceClient
from rollstream.rollout.gateway.server import Gateway
from rollstream.rollout.sampler import GroupSampler
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.messages import NOT_SAMPLED, Row, Score, Task
from tests.support.faults import ready, serving

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|im_end|>"
SPEAK = "<|im_start|>assistant\n"

# ChatML that drops the reasoning of finished turns, and writes tools, calls and results.
REWRITING = r"""
{%- if tools %}{{ '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content.split('</think>')[-1] }}
  {%- for call in m.tool_calls or [] %}
    {{- CALL }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""
UNTAGGED = REWRITING.replace("CALL", "call.function | tojson")
REWRITING = REWRITING.replace("CALL", "'<tool_call>' ~ call.function | tojson ~ '</tool_call>'")
# For the tiny model, whose only words are digits.
DIGITS = (
    "{% for m in messages %}{{ m.content }} {{ '<eos> ' if m.role == 'assistant' }}{% endfor %}"
)


@functools.cache
def _loaded(path, template):
    return Chat(ModelConfig(path=str(path), chat_template=template))


def chat_for(template=None, path=SMOL):
    return _loaded(path, template)


def encode(text):
    return chat_for().tokenizer.encode(text, add_special_tokens=False)


def text_of(segment):
    return chat_for().tokenizer.decode(ids_of(segment))


def ids_of(segment):
    return array("i", segment.token_ids).tolist()


def versions_of(segment):
    return [NOT_SAMPLED] * segment.start + array("i", segment.versions).tolist()


def sampled(segment):
    pairs = zip(ids_of(segment), versions_of(segment), strict=True)
    return [token for token, version in pairs if version != NOT_SAMPLED]


class Script:
    """Gives the replies in order, and then the last again. Each is text or ids."""

    def __init__(self, *replies):
        self.replies = [encode(reply) if isinstance(reply, str) else reply for reply in replies]
        self.requests, self.exchanges = [], []
        self.version = 0
        self.open = asyncio.Event()
        self.open.set()

    async def _generate(self, http):
        request = await http.json()
        choices = [self._choice(request) for _ in range(request["sampling_params"]["n"])]
        return web.json_response({"choices": await asyncio.gather(*choices)})

    async def _choice(self, request):
        params = request["sampling_params"]
        ids = self.replies[min(len(self.requests), len(self.replies) - 1)][: params["max_tokens"]]
        ends = [i + 1 for i, token in enumerate(ids) if token in params["stop_token_ids"]]
        ids = ids[: min(ends, default=None)]
        self.requests.append(request)
        await self.open.wait()
        tokenizer = chat_for().tokenizer
        stop = next((stop for stop in params["stop"] if stop in tokenizer.decode(ids)), None)
        self.exchanges.append((request["token_ids"], ids))
        return {
            "token_ids": ids,
            "finish_reason": "stop"
            if stop or ends or ids[-1] == tokenizer.eos_token_id
            else "length",
            "stop_reason": stop,
            "logprobs": {"content": [{"logprob": -(token % 1000)} for token in ids]},
            "weight_versions": [{"version": f"1.{self.version}", "start": 0, "end": len(ids)}],
        }

    @asynccontextmanager
    async def serving(self):
        async with serving(self._generate) as self.url:
            yield self.url

    def check(self, trajectory):
        """Each sampled token is trained once, after the very ids that it was sampled after."""
        trained = [
            (*ids_of(segment)[: i + 1], array("f", segment.logprobs)[i - segment.start])
            for segment in trajectory.segments
            for i, version in enumerate(versions_of(segment))
            if version != NOT_SAMPLED
        ]
        served = [
            (*context, *ids[: i + 1], -(ids[i] % 1000))
            for context, ids in self.exchanges
            for i in range(len(ids))
        ]
        assert sorted(trained) == sorted(served)


class Rig:
    def __init__(self, config, gateway):
        self.config, self.gateway, self.client, self.scored = config, gateway, gateway.client, []

    async def _score(self, row, replies):
        self.scored += replies
        return [Score(0.25) for _ in replies]

    async def roll_out(self, workflow=None, prompt="Hi", answer=None, journal=None, **columns):
        sampler = GroupSampler(self.gateway, self._score, self.config)
        sampler.workflow = workflow or sampler.workflow
        return await sampler.roll_out(Task("task", Row(prompt, answer, columns)), journal)

    async def sample(self, *args, **kwargs):
        group = await self.roll_out(*args, **kwargs)
        stats.add(group.stats)
        return group.trajectories


@asynccontextmanager
async def rig_at(url, chat, max_length=1024, reward="exact", **rollout):
    rollout = {"group_size": 1, "episode_retries": 0} | rollout
    tables = {"model": {"path": "tiny"}, "reward": {"fn": reward}, "rollout": rollout}
    config = msgspec.convert(tables, Config)
    async with (
        InferenceClient("tiny", config.rollout, chat, max_length) as client,
        Gateway(client) as gateway,
    ):
        client.router.update([ready(url)])
        yield Rig(config, gateway)


@asynccontextmanager
async def scripted(script, template=None, **settings):
    async with script.serving() as url, rig_at(url, chat_for(template), **settings) as rig:
        yield rig


def user(content):
    return {"role": "user", "content": content}


def turns(count, observation="More"):
    """A workflow that talks for `count` turns."""

    async def workflow(episode, row):
        messages = episode.prompt
        for _ in range(count):
            messages += [await episode.chat(messages), user(observation)]

    return workflow
