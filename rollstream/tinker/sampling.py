"""The routes of sampling clients.

A sample changes no state, so it is kept only in this process. A new front end answers its poll with
410, on which the SDK sends it again.

A reply includes its stop token, and also ends at the model's EOS token unless `stop` is `[]`. A
temperature between 0 and 0.01 counts as 0.01, as in vLLM.
"""

import asyncio
import re
from array import array
from collections import Counter, defaultdict
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from rollstream.common.model_files import ModelShape
from rollstream.rollout.admin import FrozenWeights
from rollstream.rollout.client import TokenClient, all_or_first_error
from rollstream.rollout.logprob_check import compare, refuse_gap, sampling_for_check
from rollstream.rollout.protocol import Sampling, derive_seed
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import packed
from rollstream.tinker import bodies, protobuf
from rollstream.tinker.bodies import body_of
from rollstream.tinker.operations import (
    AdapterSpec,
    NotFound,
    PromptScores,
    SamplerRecord,
    SavedWeights,
    ScorePrompts,
    TinkerLog,
)
from rollstream.tinker.saved_weights import SavedWeightsFolder
from rollstream.tinker.sessions import Sessions, session_of

# How long a reply is kept for its first poll, and after that for a repeated one.
UNREAD_SECONDS, READ_SECONDS = 600, 30
# A burst of requests would otherwise open as many connections to Redis.
MOST_LOOKUPS = 8
# vLLM's words for an adapter of the head, on a model whose class does not declare one.
_HEAD_REFUSED = r"but received \['[\w.]*lm_head'"


class SamplingRoutes:
    def __init__(
        self, sessions: Sessions, saved: SavedWeightsFolder, shape: ModelShape, client: TokenClient
    ) -> None:
        self.sessions, self.saved, self.shape, self.client = sessions, saved, shape, client
        self.config, self.scorer = sessions.config, PromptScorer(sessions.commands)
        self.in_use: Counter[str] = Counter()
        """The requests that sample from each of the saved weights."""
        self._samples: dict[str, asyncio.Task[Any]] = {}
        self._unanswered = 0
        self._lookups = asyncio.Semaphore(MOST_LOOKUPS)
        self._agreed: set[str] = set()
        """The training clients whose logprobs were compared. "" is the base model."""
        self._comparing = asyncio.Lock()

    async def create_sampler(self, request: web.Request) -> Any:
        body, record = await body_of(request, bodies.NewSampler), SamplerRecord()
        await self.sessions.check(body.session_id, body.base_model)
        if body.model_path:
            saved = await asyncio.to_thread(self.saved.existing, body.model_path, "sampler_weights")
            if (rank := saved.run.adapter.rank) > (most := self.config.tinker.max_rank):
                raise InputError(f"The rank {rank} is past tinker.max_rank = {most}.")
            await self._saved(saved.id)
            record = SamplerRecord(saved.id, path=saved.path)
        sampler_id = f"{body.session_id}:sample:{body.sampling_session_seq_id}"
        await self.sessions.samplers.add(sampler_id, record)
        return {"sampling_session_id": sampler_id}

    async def describe_sampler(self, request: web.Request) -> Any:
        sampler_id = request.match_info["sampler"]
        path = (await self._record(sampler_id)).path or None
        return {"sampler_id": sampler_id, "base_model": self.config.model.name, "model_path": path}

    async def sample(self, request: web.Request) -> Any:
        body = await body_of(request, bodies.SampleRequest)
        request_id = f"{body.sampling_session_id}:{body.seq_id}"
        if request_id not in self._samples:
            if self._unanswered >= self.config.tinker.max_sampling:
                raise web.HTTPTooManyRequests(text="There are tinker.max_sampling requests.")
            self._unanswered += 1
            task = self._samples[request_id] = asyncio.create_task(self._answer(body))
            task.add_done_callback(lambda _: self._note_end(request_id))
        sequence_ids = [f"{request_id}:{index}" for index in range(body.num_samples)]
        return {"request_id": request_id, "sample_sequence_ids": sequence_ids}

    async def result(self, request_id: str, patience: float) -> Any:
        """None if there is none yet."""
        if not (task := self._samples.get(request_id)):
            raise web.HTTPGone(text="The sample is no longer known. Send it again.")
        if not (await asyncio.wait([task], timeout=patience))[0]:
            return None
        self._forget_after(READ_SECONDS, request_id)
        if task.cancelled():
            return {"error": "The session has ended.", "category": "user"}
        if error := task.exception():
            is_ours = not isinstance(error, InputError | TaskError)
            return {"error": str(error) or repr(error), "category": "server" if is_ours else "user"}
        return task.result()

    def cancel(self, session_id: str) -> None:
        for request_id, task in self._samples.items():
            if session_of(request_id) == session_id:
                task.cancel()

    def _note_end(self, request_id: str) -> None:
        self._unanswered -= 1
        self._forget_after(UNREAD_SECONDS, request_id)

    def _forget_after(self, seconds: float, request_id: str) -> None:
        asyncio.get_running_loop().call_later(seconds, self._samples.pop, request_id, None)

    async def _answer(self, body: bodies.SampleRequest) -> bytes:
        prompt, sampling = self._prompt(body), self._sampling(body)
        async with self._lookups:
            record = await self._record(body.sampling_session_id)
            newest = record.follows and await self.sessions.inflight.get(record.follows)
        saved_id = newest or record.saved
        self.in_use[saved_id] += 1
        try:
            saved = await self._saved(saved_id) if saved_id else None
            # Each in-flight sampler has a cache of its own, as Tinker promises.
            salt = body.sampling_session_id if record.follows else ""
            weights = FrozenWeights(saved_id, str(self.saved.folder(saved_id)), salt)
            with self.client.router.affinity() as affinity:
                completions = await self.client.generate_ids(prompt, sampling, affinity, weights)
            await self._compare_with_learner(prompt, saved, weights)
            copies = body.num_samples // sampling.n
            reply = protobuf.sample_reply(completions * copies, body.topk_sample_logprobs)
            if body.prompt_logprobs or body.topk_prompt_logprobs:
                await self._add_prompt_scores(reply, body, prompt, saved)
        except TaskError as error:
            if re.search(_HEAD_REFUSED, str(error)):
                raise InputError(
                    "train_unembed: vLLM cannot adapt the head of this kind of model. Create the "
                    "training client with train_unembed=False."
                ) from None
            raise
        finally:
            self.in_use -= Counter([saved_id])
        return bytes(reply.SerializeToString())

    async def _compare_with_learner(
        self, prompt: list[int], saved: SavedWeights | None, weights: FrozenWeights
    ) -> None:
        """The first step's check, on the first weights of each client that are sampled.

        A script may give its loss any logprobs, so the check makes a sample of its own.
        """
        owner = saved.run.model_id if saved else ""
        if owner in self._agreed:
            return
        async with self._comparing:
            if owner in self._agreed:
                return
            config = self.config.with_rollout(temperature=1.0, top_p=1.0, top_k=0)
            sampling = replace(sampling_for_check(config), seed=derive_seed(weights.adapter))
            with self.client.router.affinity() as affinity:
                replies = await self.client.generate_ids(prompt, sampling, affinity, weights)
            texts = (packed("i", prompt + reply.token_ids) for reply in replies)
            scored = await all_or_first_error(self.scorer.score("", saved, x, 0) for x in texts)
            start = 4 * (len(prompt) - 1)
            metrics = compare(
                array("f", b"".join(each.logprobs[start:] for each in scored)),
                array("f", b"".join(each.entropies[start:] for each in scored)),
                [logprob for reply in replies for logprob in reply.logprobs],
            )
            advice = "Mend it and start the server again."
            refuse_gap(metrics, config, advice, has_trained=bool(saved))
            self._agreed.add(owner)

    async def _add_prompt_scores(
        self, reply: Any, body: bodies.SampleRequest, prompt: list[int], saved: SavedWeights | None
    ) -> None:
        k, scores = min(body.topk_prompt_logprobs, self.shape.vocabulary), PromptScores()
        if len(prompt) > 1:
            scores = await self.scorer.score(
                body.sampling_session_id, saved, packed("i", prompt), k
            )
        unscored = max(len(prompt) - (body.prompt_logprobs_last_n or len(prompt)), 1)
        if body.prompt_logprobs:
            reply.prompt_logprobs = protobuf.prompt_logprobs(scores, unscored)
        if k:
            reply.topk_prompt_logprobs.CopyFrom(protobuf.prompt_table(scores, unscored, k))

    async def _record(self, sampler_id: str) -> SamplerRecord:
        if record := await self.sessions.samplers.get(sampler_id):
            return record
        raise NotFound(f"There is no sampler {sampler_id!r:.100}. Its session may have ended.")

    async def _saved(self, saved_id: str) -> SavedWeights:
        async with self._lookups:
            saved = await asyncio.to_thread(self.saved.loadable, saved_id)
        if saved.kind == "snapshot":
            self.saved.note_use(saved_id)
        return saved

    def _prompt(self, body: bodies.SampleRequest) -> list[int]:
        for chunk in body.prompt.chunks:
            if chunk.type != "encoded_text":
                raise InputError(f"{chunk.type!r:.50} chunks are not served, only encoded_text.")
        if not (prompt := [token for chunk in body.prompt.chunks for token in chunk.tokens]):
            raise InputError("The prompt is empty.")
        self._check_ids("prompt", prompt)
        return prompt

    def _sampling(self, body: bodies.SampleRequest) -> Sampling:
        for name in ("target_prompt_logprobs", "prompt_alt_tokens_k"):
            if getattr(body, name):
                raise InputError(f"{name} is not served.")
        given = body.sampling_params
        stops = [given.stop] if isinstance(given.stop, str) else given.stop or []
        stop_ids = [each for each in stops if isinstance(each, int)]
        self._check_ids("stop", stop_ids)
        # Left to themselves, all replicas would draw the same numbers.
        seed = (body.sampling_session_id, body.seq_id) if given.seed is None else (given.seed,)
        return Sampling(
            max_tokens=given.max_tokens or self.shape.max_length,
            temperature=given.temperature,
            top_p=given.top_p,
            top_k=max(given.top_k, 0),
            stop=tuple(each for each in stops if isinstance(each, str)),
            stop_token_ids=tuple(stop_ids),
            skip_special_tokens=False,
            ignore_eos=given.stop == [],
            # A server seeds reply i with seed + i, so neighbouring seeds would share replies.
            seed=derive_seed(*seed),
            # Greedy replies are all the same, and vLLM refuses to make more than one.
            n=body.num_samples if given.temperature else 1,
            logprobs=min(body.topk_sample_logprobs, self.shape.vocabulary),
        )

    def _check_ids(self, name: str, ids: list[int]) -> None:
        if (largest := max(ids, default=0)) >= (size := self.shape.vocabulary):
            raise InputError(f"{name} has the id {largest}, outside the vocabulary of {size}.")


# The tokens of one command, which training requests wait behind.
MOST_TOKENS = 32_768

_WaitingPrompt = tuple[bytes, "asyncio.Future[PromptScores]"]


class PromptScorer:
    """Has the learner compute prompts' logprobs, which vLLM refuses once it can adapt the head.

    One command is under way at a time. A sampler's prompts that wait go together in the next.
    """

    def __init__(self, commands: TinkerLog) -> None:
        self._commands = commands
        self._waiting: dict[tuple[str, str, AdapterSpec | None, int], list[_WaitingPrompt]] = (
            defaultdict(list)
        )
        self._has_work = asyncio.Event()

    async def score(
        self, sampler_id: str, saved: SavedWeights | None, prompt: bytes, k: int
    ) -> PromptScores:
        saved_id, adapter = (saved.id, saved.run.adapter) if saved else ("", None)
        scores: asyncio.Future[PromptScores] = asyncio.Future()
        self._waiting[sampler_id, saved_id, adapter, k].append((prompt, scores))
        self._has_work.set()
        return await scores

    async def run(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            while self._waiting:
                key = _, saved_id, adapter, k = next(iter(self._waiting))
                waiting = [each for each in self._waiting.pop(key) if not each[1].done()]
                count = _count_that_fits(waiting)
                if waiting[count:]:
                    # Behind the other samplers'.
                    self._waiting[key] = waiting[count:]
                if prompts := [prompt for prompt, _ in waiting[:count]]:
                    await self._ask(ScorePrompts(saved_id, adapter, prompts, k), waiting[:count])

    async def _ask(self, operation: ScorePrompts, batch: list[_WaitingPrompt]) -> None:
        result = await self._commands.call(operation)
        for index, (_, scores) in enumerate(batch):
            if scores.done():
                continue
            if result.error:
                scores.set_exception(InputError(result.error))
            else:
                scores.set_result(result.scores[index])


def _count_that_fits(waiting: list[_WaitingPrompt]) -> int:
    tokens = 0
    for count, (prompt, _) in enumerate(waiting):
        tokens += len(prompt) // 4
        if count and tokens > MOST_TOKENS:
            return count
    return len(waiting)
