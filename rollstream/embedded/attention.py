"""The cache of keys and values, with a slot for each token, and attention over it.

A batch may be any mix of prompts and running sequences. Recent prompts share their slots.
"""

import warnings
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollstream.embedded.images import PromptImages

# A prompt attends this many tokens at a time, so that no mask is the square of its length.
QUERY_CHUNK = 512
# A decoding step's softmax works on blocks of this many keys, and never pads to the longest.
BLOCK = 32
# A sequence's tokens take turns among this many runs of `BLOCK` slots. A decoding step is bound by
# memory, and a core fetches several runs at once a fifth faster than one.
RUNS = 4
MAX_PROMPTS = 64

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


@dataclass(eq=False)
class CachedPrompt:
    tokens: np.ndarray
    slots: np.ndarray
    logits: Tensor | None = None
    """The logits of the token after the prompt, if they are known under the current weights."""


class CachedRow(NamedTuple):
    """Where one of transformers' own caches has a sequence."""

    past: dict[str, Any]
    """The cache, as a keyword argument of the model."""
    row: int


class Cache:
    """Hands out slots. One is free once no sequence and no remembered prompt holds it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.rows_per_head = -(-capacity // BLOCK) * BLOCK
        """The sparse product takes no row with more entries than it has columns."""
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """Keys [kv_heads, rows_per_head, key_size] and values, made when a layer first runs."""
        self.tokens = np.zeros(capacity, np.int64)
        """For the general path, in place of `layers`: the token in each slot."""
        self.rows: dict[int, CachedRow] = {}
        """Also for that path: the sequences of the last step, by their last slot."""
        self.experts: np.ndarray | None = None
        """[capacity, layers, k]: the experts that each slot's token was sent to, if recorded."""
        self._prompts: OrderedDict[tuple[str | None, bytes], CachedPrompt] = OrderedDict()
        self._holders = np.zeros(capacity, np.int32)
        slots = np.arange(capacity)
        # A stack, so that the operating system never has to back the slots at its bottom.
        self._free = np.lexsort((slots % BLOCK, slots // (RUNS * BLOCK)))
        self._free_count = capacity

    def extend(self, shared: np.ndarray, length: int) -> np.ndarray | None:
        """Hold `length` slots that begin with `shared`, or nothing if there is no room."""
        needed = length - len(shared)
        self._holders[shared] += 1
        while self._free_count < needed and self._prompts:
            self._forget_oldest()
        if self._free_count < needed:
            self.release(shared)
            return None
        self._free_count -= needed
        new = self._free[self._free_count : self._free_count + needed]
        self._holders[new] = 1
        return np.concatenate([shared, new])

    def release(self, slots: np.ndarray) -> None:
        self._holders[slots] -= 1
        freed = slots[self._holders[slots] == 0]
        self._free[self._free_count : self._free_count + len(freed)] = freed
        self._free_count += len(freed)

    def find(self, salt: str | None, tokens: np.ndarray) -> CachedPrompt | None:
        key = salt, tokens.tobytes()
        if key in self._prompts:
            self._prompts.move_to_end(key)
        return self._prompts.get(key)

    def longest_prefix(self, salt: str | None, tokens: np.ndarray) -> np.ndarray:
        """The slots of as many leading tokens as any prompt with this salt has computed."""
        best = np.empty(0, np.int64)
        for (prompt_salt, _), prompt in self._prompts.items():
            if prompt_salt == salt:
                length = min(len(tokens), len(prompt.tokens))
                differences = np.flatnonzero(tokens[:length] != prompt.tokens[:length])
                common = differences[0] if len(differences) else length
                best = max(best, prompt.slots[:common], key=len)
        return best

    def remember(self, salt: str | None, prompt: CachedPrompt) -> None:
        key = salt, prompt.tokens.tobytes()
        self._holders[prompt.slots] += 1
        if replaced := self._prompts.pop(key, None):
            self.release(replaced.slots)
        self._prompts[key] = prompt
        if len(self._prompts) > MAX_PROMPTS:
            self._forget_oldest()

    def forget_logits(self) -> None:
        """Old keys outlive an update, as in vLLM, but no token may come from old logits."""
        for prompt in self._prompts.values():
            prompt.logits = None

    def forget_prompts(self) -> None:
        self.rows.clear()
        while self._prompts:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        self.release(self._prompts.popitem(last=False)[1].slots)


class NewTokens(NamedTuple):
    """The last tokens of a sequence, which have yet to run, and the slots of all its tokens."""

    tokens: list[int]
    slots: np.ndarray
    images: PromptImages | None = None


class ScoreOptions(NamedTuple):
    """Which keys a layer's queries see, and how their scores become weights."""

    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None
    """[heads]: a score that takes its share of each softmax, and has no value."""

    def capped(self, scores: Tensor) -> Tensor:
        return (scores / self.cap).tanh() * self.cap if self.cap else scores

    def weights(self, scores: Tensor) -> Tensor:
        """The attention weights for scores of shape [queries, heads, keys]."""
        if self.sinks is None:
            return scores.softmax(-1)
        return (scores - scores.logsumexp(-1).logaddexp(self.sinks.float())[..., None]).exp()


@dataclass
class Pattern:
    """Which cache rows each (sequence, head) reads, filled up to whole blocks of `BLOCK`."""

    sparse: Tensor
    """CSR [sequences * heads, kv_heads * rows_per_head]."""
    filler: Tensor
    """The places in `sparse` that only fill a block up."""
    owners: Tensor
    """[blocks]: the row of `sparse` that each block is in."""

    def exponentials(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """exp(score - its row's peak), in place of the scores. Also each row's peak and sum."""
        blocks = scores.index_fill_(0, self.filler, -torch.inf).view(-1, BLOCK)
        peaks = scores.new_full(self.sparse.shape[:1], -torch.inf)
        peaks.scatter_reduce_(0, self.owners, blocks.amax(1), "amax")
        blocks.sub_(peaks.index_select(0, self.owners)[:, None]).exp_()
        return scores, peaks, torch.zeros_like(peaks).index_add_(0, self.owners, blocks.sum(1))


class ForwardPass:
    """One forward pass over a single row: a token for each of `decodes`, then `prefills`."""

    def __init__(
        self,
        cache: Cache,
        decodes: list[NewTokens],
        prefills: list[NewTokens],
        device: torch.device,
    ) -> None:
        self.cache, self.decodes, self.prefills, self.device = cache, decodes, prefills, device
        pending = decodes + prefills
        self.tokens = self._tensor([token for s in pending for token in s.tokens])
        self.positions = self._tensor(
            [p for s in pending for p in range(len(s.slots) - len(s.tokens), len(s.slots))]
        )
        self.last = self._tensor(np.cumsum([len(s.tokens) for s in pending]) - 1)
        self._written = self._tensor(np.concatenate([s.slots[-len(s.tokens) :] for s in pending]))
        self._patterns: dict[tuple[int, int, int | None], Pattern] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreOptions
    ) -> Tensor:
        """Scaled queries, keys and values [heads, tokens, size] to [tokens, heads, size]."""
        if layer not in self.cache.layers:
            self.cache.layers[layer] = self._storage(key), self._storage(value)
        keys, values = self.cache.layers[layer]
        # Written first: a prompt may share a prefix with another in this same batch.
        keys.index_copy_(1, self._written, key)
        values.index_copy_(1, self._written, value)
        start = len(self.decodes)
        outputs = [self._decode(query[:, :start], keys, values, scoring)] if start else []
        for prefill in self.prefills:
            end = start + len(prefill.tokens)
            slots = self._tensor(prefill.slots)
            own = keys.index_select(1, slots), values.index_select(1, slots)
            outputs += _prefill(query[:, start:end], *own, scoring)
            start = end
        return torch.cat(outputs)

    def _decode(self, query: Tensor, keys: Tensor, values: Tensor, scoring: ScoreOptions) -> Tensor:
        """Both products read the cache where it lies, so nothing in it is copied."""
        heads, count, size = query.shape
        shape = heads, len(keys), scoring.window
        if shape not in self._patterns:
            self._patterns[shape] = self._pattern(*shape)
        pattern = self._patterns[shape]
        rows = query.transpose(0, 1).reshape(-1, size)
        # In place, since a new result would copy the pattern's indices.
        scores = torch.sparse.sampled_addmm(
            pattern.sparse, rows, keys.view(-1, size).T, beta=0, out=pattern.sparse
        )
        weights, peaks, sums = pattern.exponentials(scoring.capped(scores.values()))
        if scoring.sinks is not None:
            sums += (scoring.sinks.float().repeat(count) - peaks).exp()
        totals = functional.embedding_bag(
            pattern.sparse.col_indices(),
            values.flatten(0, 1),
            pattern.sparse.crow_indices(),
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        return (totals / sums[:, None]).view(count, heads, -1)

    def _pattern(self, heads: int, kv_heads: int, window: int | None) -> Pattern:
        visible = [s.slots[-window:] if window else s.slots for s in self.decodes]
        lengths = np.repeat([len(slots) for slots in visible], heads)
        blocks = -(-lengths // BLOCK)
        bounds = np.concatenate([[0], blocks.cumsum() * BLOCK])
        first_rows = (np.arange(heads) // (heads // kv_heads) * self.cache.rows_per_head)[:, None]
        # The filler gets no weight, but must read finite values: those of the first token.
        columns = np.repeat([slots[0] for slots in visible], np.diff(bounds[::heads]))
        for slots, start, end in zip(visible, bounds[:-1:heads], bounds[heads::heads], strict=True):
            np.add(first_rows, slots, out=columns[start:end].reshape(heads, -1)[:, : len(slots)])
        sparse = torch.sparse_csr_tensor(
            self._tensor(bounds),
            self._tensor(columns),
            torch.zeros(len(columns), device=self.device),
            (len(lengths), kv_heads * self.cache.rows_per_head),
            check_invariants=False,
        )
        spare = (bounds[:-1] + lengths)[:, None] + np.arange(BLOCK)
        filler = self._tensor(spare[spare < bounds[1:, None]])
        return Pattern(sparse, filler, self._tensor(np.arange(len(blocks)).repeat(blocks)))

    def _storage(self, states: Tensor) -> Tensor:
        return states.new_empty(len(states), self.cache.rows_per_head, states.shape[-1])

    def _tensor(self, integers: list[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(integers)).to(self.device)


def _prefill(query: Tensor, keys: Tensor, values: Tensor, scoring: ScoreOptions) -> list[Tensor]:
    """Causal attention of a sequence's last queries over all its keys, a chunk at a time."""
    outputs = []
    end = keys.shape[1] - query.shape[1]
    for chunk in query.split(QUERY_CHUNK, dim=1):
        start, end = end, end + chunk.shape[1]
        mask = query.new_ones(end - start, end, dtype=torch.bool).tril(start)
        if scoring.window:
            mask = mask.triu(start - scoring.window + 1)
        outputs.append(_attend(chunk, keys[:, :end], values[:, :end], mask, scoring))
    return outputs


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: ScoreOptions
) -> Tensor:
    if not scoring.cap and scoring.sinks is None:
        return functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=1, enable_gqa=True
        )[0].transpose(0, 1)
    keys, values = (each.repeat_interleave(len(query) // len(each), 0) for each in (keys, values))
    scores = scoring.capped(torch.einsum("hqd,hkd->qhk", query, keys))
    weights = scoring.weights(scores.masked_fill(~mask[:, None], -torch.inf))
    return torch.einsum("qhk,hkd->qhd", weights, values)


def slot_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    forward_pass: ForwardPass | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`. In fp32, the only type of the sparse product."""
    if forward_pass is None:
        raise NotImplementedError("it does not pass our arguments on to its attention")
    if attention_mask is not None:
        raise NotImplementedError("its attention builds a mask of its own")
    if "sliding_window" not in options and getattr(module.config, "sliding_window", None):
        raise NotImplementedError("its layers do not say which of them have the sliding window")
    output = forward_pass.attend(
        id(module),
        query[0].float() * (query.shape[-1] ** -0.5 if scaling is None else scaling),
        key[0].float(),
        value[0].float(),
        ScoreOptions(options.get("sliding_window"), options.get("softcap"), options.get("s_aux")),
    )
    return output[None].to(query.dtype), None
