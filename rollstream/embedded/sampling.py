"""Sampling a reply: from logits to tokens with their logprobs, until the reply ends."""

import io
import random
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollstream.embedded.attention import Cache, NewTokens
from rollstream.embedded.images import PromptImages
from rollstream.embedded.model import Model
from rollstream.embedded.protocol import (
    Choice,
    FinishReason,
    Generate,
    Logprob,
    Logprobs,
    PromptLogprobs,
    RankedLogprob,
    SamplingParams,
)
from rollstream.rollout.protocol import VersionSpan

# Rows are sampled in chunks of about this many logits, which stay in the processor's cache.
CHUNK_LOGITS = 2**19
# vLLM raises a smaller temperature, other than 0, to this one.
MIN_TEMPERATURE = 0.01
# Tokens in a forward pass, each of which has logits for the whole vocabulary.
CHUNK_TOKENS = 256


class Sequence:
    """One reply being generated: its tokens so far, their weights' labels, and when it ends."""

    def __init__(
        self,
        model: Model,
        request: Generate,
        index: int,
        seed: int,
        adapter: str = "",
        images: PromptImages | None = None,
    ) -> None:
        self.params = request.sampling_params
        self.adapter, self.images = adapter, images
        # Equal ids under another adapter or with other images share no prefix.
        self.salt = repr((adapter, request.cache_salt, images and images.hashes))
        self.tokens = list(request.token_ids)
        self.max_length = min(
            model.max_length, len(self.tokens) + (self.params.max_tokens or model.max_length)
        )
        self.slots = np.empty(0, np.int64)
        self.random = random.Random(seed)
        self.reply: Future[Choice] = Future()
        """Cancelled when the client disconnects."""
        self.prompt_logprobs: PromptLogprobs | None = None
        self.masks: list[list[int]] = []
        self._model, self._index = model, index
        self._sampled: list[Logprob] = []
        self._spans: list[VersionSpan] = []
        self._experts: list[np.ndarray] = []
        self._stop_ids = set(self.params.stop_token_ids or [])
        if not self.params.ignore_eos:
            self._stop_ids |= model.extra_eos
        self._stops = self.params.stop_strings
        # A token is at least one byte. The prompt's last one decides on a leading space.
        self._tail_length = max((len(stop.encode()) for stop in self._stops), default=0) + 1
        self._tail = self.tokens[-1:]

    def score_prompt(self) -> None:
        """Computes the prompt's logprobs, if asked to, under the weights of the first token."""
        likeliest, start = self.params.prompt_logprobs, self.params.prompt_logprob_start or 0
        if likeliest is not None and self._index == 0 and not self._sampled:
            self.prompt_logprobs = prompt_logprobs(self._model, self.tokens, start, likeliest)

    def keep_experts(self, by_slot: np.ndarray | None) -> None:
        """Keeps the newest tokens' experts. A token that is computed again keeps its first ones."""
        if by_slot is not None:
            end = len(self.tokens)
            start = end - 1 if self._sampled else self.params.routed_experts_prompt_start
            self._experts.append(by_slot[self.slots[start:end]])

    def append(self, token: Logprob, version: str, mask: list[int] | None = None) -> None:
        """Add a sampled token, and send the reply if it is the last."""
        if mask is not None:
            self.masks.append(mask)
        if not self._spans or self._spans[-1].version != version:
            self._spans.append(VersionSpan(version, len(self._sampled), len(self._sampled)))
        self._spans[-1].end += 1
        self._sampled.append(token)
        self.tokens.append(token.token_id)
        if token.token_id == self._model.eos and not self.params.ignore_eos:
            self.finish("stop")
        elif token.token_id in self._stop_ids:
            self.finish("stop", token.token_id)
        elif self._stops and (stop := self._completed_stop(token.token_id)):
            self.finish("stop", stop)
        elif len(self.tokens) >= self.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason, stop: int | str | None = None) -> None:
        if self.reply.set_running_or_notify_cancel():
            ids = [token.token_id for token in self._sampled]
            logprobs = None if self.params.logprobs is None else Logprobs(self._sampled)
            choice = Choice(self._index, reason, stop, ids, self._spans, logprobs)
            choice.routed_experts = _as_numpy_file(self._experts) if self._experts else None
            self.reply.set_result(choice)

    def _completed_stop(self, token: int) -> str | None:
        if self.params.skip_special_tokens and token in self._model.special_ids:
            return None
        self._tail = [*self._tail, token][-self._tail_length :]
        decode = self._model.tokenizer.decode
        text = decode(self._tail).removeprefix(decode(self._tail[:1]))
        found = [stop for stop in self._stops if stop in text]
        return min(found, key=lambda stop: text.index(stop) + len(stop), default=None)


def _as_numpy_file(rows: list[np.ndarray]) -> bytes:
    file = io.BytesIO()
    np.save(file, np.concatenate(rows))
    return file.getvalue()


class Sampled(NamedTuple):
    token: Logprob
    mask: list[int] | None
    """With `top_k`, the ids that it was drawn from."""


def sample(logits: list[Tensor], params: list[SamplingParams], draws: list[float]) -> list[Sampled]:
    """A token for each row. Its only randomness is its own draw, uniform in (0, 1]."""
    size = max(1, CHUNK_LOGITS // len(logits[0]))
    chunks = [slice(start, start + size) for start in range(0, len(logits), size)]
    return [
        token for c in chunks for token in _sample_rows(torch.stack(logits[c]), params[c], draws[c])
    ]


def _sample_rows(logits: Tensor, params: list[SamplingParams], draws: list[float]) -> list[Sampled]:
    vocab_size = logits.shape[1]
    for row, p in enumerate(params):
        for token_id, bias in (p.logit_bias or {}).items():
            logits[row, token_id] += bias
    temperatures = [max(p.temperature, MIN_TEMPERATURE) if p.temperature else 1 for p in params]
    logits /= logits.new_tensor(temperatures)[:, None]
    for row, p in enumerate(params):
        if p.temperature and (p.top_k > 0 or p.top_p < 1):
            _truncate(logits[row], p.top_k, p.top_p)
    probabilities = logits.softmax(-1)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    targets = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    # With NaN logits the search runs off the end.
    tokens = torch.searchsorted(cumulative, targets).clamp(max=vocab_size - 1)
    for row, p in enumerate(params):
        if not p.temperature:
            tokens[row] = logits[row].argmax()

    logprobs = probabilities.gather(1, tokens).log()
    sampled = list(map(Logprob.of, tokens[:, 0].tolist(), logprobs[:, 0].tolist()))
    for row, (token, p) in enumerate(zip(sampled, params, strict=True)):
        if p.logprobs:
            values, ids = logits[row].log_softmax(-1).topk(min(p.logprobs, vocab_size))
            best = map(Logprob.of, ids.tolist(), values.tolist())
            others = [other for other in best if other.token_id != token.token_id]
            token.top_logprobs = [Logprob(token.token_id, token.logprob), *others]
    masks = [
        logits[row].isfinite().nonzero()[:, 0].tolist() if p.temperature and p.top_k > 0 else None
        for row, p in enumerate(params)
    ]
    return list(map(Sampled, sampled, masks))


def _truncate(logits: Tensor, top_k: int, top_p: float) -> None:
    """Keep the k likeliest tokens, and of those the fewest that hold p of their probability."""
    if 0 < top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        logits[order[1:][probabilities.cumsum(-1)[:-1] >= top_p]] = -torch.inf


def prompt_logprobs(model: Model, tokens: list[int], start: int, likeliest: int) -> PromptLogprobs:
    """The logprobs of a prompt's own tokens. As in vLLM, no sampling setting changes them.

    Tokens up to index `start` get None. Each later one comes with the `likeliest` others.
    """
    cache = Cache(len(tokens))
    entries: PromptLogprobs = [None] * min(start + 1, len(tokens))
    for begin in range(0, len(tokens) - 1, CHUNK_TOKENS):
        end = min(begin + CHUNK_TOKENS, len(tokens) - 1)
        chunk = NewTokens(tokens[begin:end], np.arange(end))
        logits = model.logits(cache, [], [chunk], every_token=True)
        for position in range(max(begin, start), end):
            logprobs = logits[position - begin].log_softmax(-1)
            others = logprobs.topk(min(likeliest, len(logprobs))).indices.tolist()
            entries.append({i: _ranked(logprobs, i) for i in (tokens[position + 1], *others)})
    return entries


def _ranked(logprobs: Tensor, token: int) -> RankedLogprob:
    rank = int((logprobs >= logprobs[token]).sum())
    return RankedLogprob(Logprob.of(token, logprobs[token].item()).logprob, rank)
