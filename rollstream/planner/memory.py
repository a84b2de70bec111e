"""Estimates of what a learner's rank and a server hold in memory, in bytes, by part.

A rank's parts add up to what torch's allocator reserves, which `python -m benchmarks.null_gpu`
checks. The figures for vLLM, NCCL and the CUDA context are reasoned, not measured.

`longest` is the number of tokens in the longest sequence.
"""

import math
import re
from dataclasses import dataclass

from rollstream.common.mesh_rules import shard_count
from rollstream.common.model_files import ModelShape
from rollstream.learner.packing import ATTENTION_BUDGETS
from rollstream.learner.sync import transport_of
from rollstream.planner.hardware import CUDA_CONTEXT, GIB, NCCL_BUFFERS, Parts
from rollstream.schemas.config import Config, LearnerConfig
from rollstream.schemas.errors import InputError

# `learner.model` decides these three, and cannot be imported without torch.
CHUNK_LOGITS = 2**28
KEPT_BYTES = 5 * 2**29
BLOCK_SCORES = 2**27
ASSUMED_PROMPT_TOKENS = 4096
# All of a rank's parts but its CUDA context.
TENSORS = (
    "learner's weights",
    "optimizer",
    "vision tower",
    "reference model",
    "critic",
    "critic at work",
    "gradients",
    "gathered weights",
    "FSDP's buffers",
    "activations",
    "head and backward pass",
    "vision tower at work",
)

CUDA_GRAPHS = GIB // 2
RECEIVE_BUFFERS = GIB // 2
# vLLM's default for --max-num-batched-tokens on an H100.
BATCHED_TOKENS = 8192
# Logits, probabilities and the sampler's noise, for each sequence and word.
SAMPLING_BYTES = 10
_UNITS = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "K": 2**10, "M": 2**20, "G": GIB, "T": 2**40}


def longest_sequence(config: Config, model: ModelShape) -> int:
    """The longest sequence to plan for.

    Without `model.max_length` it is a guess, since few runs come near a model's own limit.
    """
    replies = config.rollout.most_sampled(model.max_length)
    return config.model.max_length or min(model.max_length, ASSUMED_PROMPT_TOKENS + replies)


def at_rest(
    config: Config, model: ModelShape, reference: ModelShape, critic: ModelShape | None = None
) -> Parts:
    """What a rank holds on its GPU between steps."""
    settings, size, ranks = config.learner, config.model.value_bytes, config.learner.world_size
    parts = {"learner's CUDA context": CUDA_CONTEXT + NCCL_BUFFERS * _nccl_groups(settings)}
    parts |= _trained_model(config, model)
    # With a new adapter, the initial weights are the model without it.
    is_new_adapter = settings.lora_rank and not config.model.adapter
    if settings.reference_model or (settings.kl_coef and not is_new_adapter):
        # Its embeddings stay gathered, and FSDP gives it streams of its own.
        gathered = _embeddings(reference) + _arriving(config, reference) if ranks > 1 else 0
        parts["reference model"] = size * (reference.parameters // _shards(settings) + gathered)
    if critic:
        parts["critic"] = sum(_trained_model(config.of_critic, critic).values())
    return parts


def _trained_model(config: Config, model: ModelShape) -> Parts:
    settings, size, shards = config.learner, config.model.value_bytes, _shards(config.learner)
    trained = trained_parameters(config.learner, model)
    frozen = model.parameters if settings.lora_rank else 0
    parts = {
        "learner's weights": (4 * trained + size * frozen) // shards,
        "optimizer": 0 if settings.offload_optimizer else 8 * trained // shards,
    }
    if config.model.images:
        # Its weights, and the optimizer's two moments.
        values = 3 if settings.train_tower and not settings.offload_optimizer else 1
        parts["vision tower"] = 4 * values * model.tower.parameters // shards
    return parts


def in_step(
    config: Config, model: ModelShape, longest: int, critic: ModelShape | None = None
) -> Parts:
    """What a step adds to `at_rest`, at its peak."""
    kept, passing = _for_an_update(config, model), _for_a_pass(config, model, longest)
    if not critic:
        return kept | passing
    # The two models' passes take turns in the same memory.
    beyond = sum(_for_a_pass(config.of_critic, critic, longest).values()) - sum(passing.values())
    at_work = sum(_for_an_update(config.of_critic, critic).values()) + max(beyond, 0)
    return kept | passing | {"critic at work": at_work}


def _for_an_update(config: Config, model: ModelShape) -> Parts:
    size, ranks = config.model.value_bytes, config.learner.world_size
    trained = trained_parameters(config.learner, model)
    # A single rank casts what it trains once, and keeps that for the step.
    cast = trained if size < 4 else 0
    return {
        "gradients": 4 * trained // _shards(config.learner),
        "gathered weights": size * (_embeddings(model) if ranks > 1 else cast),
        "FSDP's buffers": _on_other_streams(config, model) if ranks > 1 else 0,
    }


def _for_a_pass(config: Config, model: ModelShape, longest: int) -> Parts:
    return {
        "activations": saved_activations(config, model, longest),
        "head and backward pass": _scratch(config, model, longest),
        "vision tower at work": _tower_in_step(config, model, longest),
    }


def memory_of_others(on_gpu: Parts, ranks: int) -> int:
    """The bytes planned on a GPU for anything but the tensors of one of its `ranks`."""
    return sum(on_gpu.values()) - sum(on_gpu.get(name, 0) for name in TENSORS) // ranks


def in_export(config: Config, model: ModelShape) -> Parts:
    """What writing the final model adds, by when sleeping servers have woken."""
    # An export gathers all of a layer's experts.
    whole = _embeddings(model) + 3 * model.layer_parameters
    return {"gathered weights": 4 * whole if config.learner.world_size > 1 else 0}


def trained_parameters(learner: LearnerConfig, model: ModelShape) -> int:
    rank, adapts_experts = learner.lora_rank, learner.adapts_experts
    on_experts = model.expert_adapter_parameters_per_rank if adapts_experts else 0
    return rank * (model.adapter_parameters_per_rank + on_experts) if rank else model.parameters


def checkpoint_bytes(config: Config, model: ModelShape, critic: ModelShape | None) -> int:
    """A checkpoint on the disk: what is trained and AdamW's two moments, in float32."""
    trained = trained_parameters(config.learner, model)
    if config.model.images and config.learner.train_tower:
        trained += model.tower.parameters
    if critic:
        trained += trained_parameters(config.of_critic.learner, critic)
    return 12 * trained


def in_host_memory(config: Config, model: ModelShape, critic: ModelShape | None = None) -> Parts:
    """What the ranks of the learner's first machine keep in host memory, together."""
    trained = trained_parameters(config.learner, model)
    snapshot = trained * config.model.value_bytes
    if critic:
        trained += trained_parameters(config.of_critic.learner, critic)
    parts = {}
    if config.learner.offload_optimizer:
        parts["the optimizer"] = 8 * trained * config.learner.local_ranks // _shards(config.learner)
    # The weights, and the optimizer's two moments unless those are in host memory already.
    staged = (4 if config.learner.offload_optimizer else 12) * trained
    parts["a checkpoint"] = staged * config.learner.local_ranks // _shards(config.learner)
    return parts | transport_of(config).learner_host_memory(snapshot)


def micro_batch_tokens(learner: LearnerConfig, longest: int) -> int:
    """The tokens of the largest micro-batch. A sequence over the budget trains alone, uncut."""
    return max(learner.pack_tokens, longest)


def tokens_on_a_rank(learner: LearnerConfig, longest: int) -> int:
    return math.ceil(micro_batch_tokens(learner, longest) / learner.context_parallel)


def saved_activations(config: Config, model: ModelShape, longest: int) -> int:
    """What the largest micro-batch keeps for its backward pass."""
    hidden_states = (
        tokens_on_a_rank(config.learner, longest) * model.hidden * config.model.value_bytes
    )
    recomputed = config.learner.recomputed_layers(model.layers)
    kept = _all_layers(config, model, longest) * (model.layers - recomputed) // model.layers
    # A recomputed layer keeps its input. The others are the last norm's and the head's input.
    return kept + (recomputed + 5) * hidden_states


def _all_layers(config: Config, model: ModelShape, longest: int) -> int:
    """The saved tensors of all layers, if none is recomputed."""
    attending = (model.layers - model.linear_layers) * _layer(config, model, longest, linear=False)
    return attending + model.linear_layers * _layer(config, model, longest, linear=True)


def _tower_in_step(config: Config, model: ModelShape, longest: int) -> int:
    """The vision tower's part of a step, if all tokens are images. It is gathered whole."""
    settings, size, tower = config.learner, config.model.value_bytes, model.tower
    if not config.model.images:
        return 0
    # A frozen tower has freed all but its output by the time that the first layer runs.
    weights, values = size * tower.parameters, model.hidden
    if settings.train_tower:
        weights += size * tower.parameters
        kept = tower.hidden_values if settings.activation_checkpointing else tower.layer_values
        values += tower.layers * kept
    return weights + size * values * micro_batch_tokens(config.learner, longest)


def _layer(config: Config, model: ModelShape, longest: int, linear: bool) -> int:
    """One layer's saved tensors. The factors count them, in values of the compute's precision."""
    tokens = tokens_on_a_rank(config.learner, longest)
    queries, keys = model.heads * model.head_size, model.cache_heads * model.head_size
    if config.learner.compile is False:
        norms, head_norms, feed_forward = (18 if model.has_post_norms else 8), 3, 4
    else:
        norms, head_norms, feed_forward = (6 if model.has_post_norms else 4), 1, 3
    token = (norms + 2 * model.active_experts) * model.hidden + feed_forward * model.active_width
    if linear:
        # Counted for Qwen3.5-9B on the null GPU. Every context rank runs it on all tokens.
        copies = 38 if config.learner.compile is False else 11
        mixer = micro_batch_tokens(config.learner, longest) * copies * model.linear_width
        return (tokens * token + mixer) * config.model.value_bytes
    token += 2 * queries + head_norms * (queries + keys)
    if config.learner.context_parallel > 1:
        # Attention's output is saved twice: by heads, and again by tokens after the exchange.
        token += queries
    # Keys and values are kept once for each span that attends to them, up to this bound.
    attended = max(ATTENTION_BUDGETS * config.learner.pack_tokens, longest)
    # Context ranks divide the key heads, as far as those go.
    own_keys = keys // math.gcd(model.cache_heads, config.learner.context_parallel)
    return (tokens * token + attended * 2 * own_keys) * config.model.value_bytes


def _scratch(config: Config, model: ModelShape, longest: int) -> int:
    """The most that any part of a step needs beyond the saved activations."""
    size, ranks = config.model.value_bytes, config.learner.world_size
    # At the very end, the gradients of what FSDP's root holds are copied to float32.
    alone = [_trained_in_root(config, model) * (size + 4)]
    if ranks > 1 and model.has_head:
        # The layers that this rank has gathered for the servers.
        alone.append(size * trained_parameters(config.learner, model) // config.learner.local_ranks)
    if config.model.images:
        alone.append(size * model.tower.layer_values * micro_batch_tokens(config.learner, longest))
    return max(
        _head(config, model, longest),
        _layer_backward(config, model, longest),
        max(alone) - saved_activations(config, model, longest),
    )


def _head(config: Config, model: ModelShape, longest: int) -> int:
    """What the head needs: derivatives kept from the forward pass, and one chunk of logits."""
    settings, size = config.learner, config.model.value_bytes
    tokens = tokens_on_a_rank(config.learner, longest)
    logits = tokens * model.logits
    keeps = settings.recomputed_layers(model.layers) < model.layers
    kept = min(logits * size, KEPT_BYTES) if keeps else 0
    chunk = min(logits, CHUNK_LOGITS)
    chunk_bytes = chunk * (4 if config.model.float32_head else size)
    if kept < logits * size:
        # A derivative that is not kept.
        chunk_bytes += chunk * size
    # Uncompiled, the softmax makes three float32 copies of a chunk.
    softmax = 3 * 4 * chunk if settings.compile is False else 0
    # The weight's gradient is computed in the compute's precision, and summed in float32.
    weights = 0 if settings.lora_rank else model.logits * model.hidden
    # The gaps that chunks leave are too small for that gradient, so it needs memory beside them.
    return kept + chunk_bytes + 4 * weights + max(softmax, size * weights)


def _layer_backward(config: Config, model: ModelShape, longest: int) -> int:
    """What the last layer's backward pass needs, while the head's gradient is still held."""
    settings, size = config.learner, config.model.value_bytes
    tokens, weights = (
        tokens_on_a_rank(config.learner, longest),
        _layer_at_work(config.learner, model),
    )
    needed = weights * size if config.learner.world_size > 1 else 0
    if not settings.lora_rank:
        needed += model.logits * model.hidden * size + weights * (size + 4)
    needed += tokens * 2 * (model.active_width + model.hidden) * size
    if settings.expert_parallel > 1:
        # A token's copies for its experts, as they are sent and as they arrive, in both directions.
        needed += tokens * 4 * model.active_experts * model.hidden * size
    # A layer that runs again fits where a later one has freed its saved tensors, if there is one.
    if settings.recomputed_layers(model.layers) == model.layers:
        needed += _layer(config, model, longest, linear=model.linear_layers > 0)
    return needed + _recomputed(config, model, longest)


def _recomputed(config: Config, model: ModelShape, longest: int) -> int:
    """What a layer does not save, and its backward pass computes again."""
    # Five float32 copies of a block of scores.
    scores = (
        5 * 4 * min(BLOCK_SCORES, model.heads * tokens_on_a_rank(config.learner, longest) * longest)
    )
    # The delta rule's kernels work on whole sequences, in each of which a prefix is repeated.
    whole_tokens = max(ATTENTION_BUDGETS * config.learner.pack_tokens, longest)
    repeats = whole_tokens * 14 * model.linear_width * config.model.value_bytes
    return max(scores if model.attends_in_blocks else 0, repeats)


def _on_other_streams(config: Config, model: ModelShape) -> int:
    """FSDP's buffers. It gathers and reduces on two streams, which each keep their peak."""
    layer = 0 if config.learner.lora_rank else _layer_at_work(config.learner, model)
    # A reduced gradient, before it is added to that of the earlier micro-batches.
    reduced = 4 * max(_trained_in_root(config, model), layer) // _shards(config.learner)
    return config.model.value_bytes * _arriving(config, model) + reduced


def _arriving(config: Config, model: ModelShape) -> int:
    """Parameters in the largest gather and in its input, and in the gather that follows it."""
    root = _embeddings(model) + (model.tower.parameters if config.model.images else 0)
    layer = _layer_at_work(config.learner, model)
    return max(root, layer) + max(root, layer) // _shards(config.learner) + layer


def _trained_in_root(config: Config, model: ModelShape) -> int:
    """The trained parameters that are in no layer, and so in FSDP's root."""
    tower = model.tower.parameters if config.model.images and config.learner.train_tower else 0
    return 0 if config.learner.lora_rank else _embeddings(model) + tower


def _embeddings(model: ModelShape) -> int:
    return model.embedding_tables * model.vocabulary * model.hidden


def _layer_at_work(learner: LearnerConfig, model: ModelShape) -> int:
    """A gathered layer's parameters, without the experts that other ranks run."""
    own_experts = model.expert_parameters // learner.expert_parallel
    return model.layer_parameters - model.expert_parameters + own_experts


def _nccl_groups(learner: LearnerConfig) -> int:
    """NCCL groups: one for the shards, and one for each other mesh dimension with traffic."""
    ranks = learner.world_size
    replicates, spreads = _shards(learner) < ranks, learner.expert_parallel > 1
    return sum([ranks > 1, replicates, learner.context_parallel > 1, 2 * spreads])


def _shards(learner: LearnerConfig) -> int:
    """The ranks that hold one copy of the weights between them."""
    return shard_count(learner, learner.world_size)


@dataclass(frozen=True)
class ServerMemory:
    """What one server holds on each of its `width` GPUs."""

    config: Config
    model: ModelShape
    width: int

    def overhead(self, sequences: int) -> int:
        """What the server holds apart from weights and cache. It stays while the server sleeps."""
        model = self.model
        uses_nccl = self.width > 1 or transport_of(self.config).uses_nccl
        token = 3 * model.active_width // self.width + 4 * model.hidden
        return (
            CUDA_CONTEXT
            + CUDA_GRAPHS
            + (NCCL_BUFFERS if uses_nccl else 0)
            + BATCHED_TOKENS * token * self.config.model.value_bytes
            + sequences * model.vocabulary * SAMPLING_BYTES
        )

    def without_cache(self, sequences: int) -> Parts:
        config, model, size = self.config, self.model, self.config.model.value_bytes
        # Each GPU of a server is sent whole tensors.
        arriving = RECEIVE_BUFFERS + 2 * model.largest_tensor * size
        if config.adapter_name:
            arriving = 2 * trained_parameters(config.learner, model) * size
        tower = model.tower.parameters + BATCHED_TOKENS * model.tower.layer_values
        return {
            "servers' vision tower": tower * size // self.width if config.model.images else 0,
            "servers' overhead": self.overhead(sequences),
            "servers' weights": model.parameters * size // self.width,
            "room to receive weights": arriving,
        }

    @property
    def least_cache(self) -> int:
        """The smallest cache with which vLLM starts: one that holds a sequence of full length."""
        return (
            self._keys((self.config.model.max_length or 0) + 512, BATCHED_TOKENS) + 4 * self.state
        )

    def sequence(self, tokens: int) -> int:
        """What a sequence of so many tokens takes of the cache."""
        return max(1, self._keys(tokens, 0) + self.state)

    def _keys(self, tokens: int, past_window: int) -> int:
        model = self.model
        in_window = min(tokens, model.window + past_window)
        full_layers = model.layers - model.linear_layers - model.sliding_layers
        return (full_layers * tokens + model.sliding_layers * in_window) * self._token_in_layer

    @property
    def state(self) -> int:
        """What linear attention keeps in the cache for a sequence of any length."""
        return 4 * self.model.state_values // self.width

    @property
    def _token_in_layer(self) -> int:
        heads = max(1, self.model.cache_heads // self.width)
        return heads * self.model.cached_per_head * self.config.model.value_bytes

    @property
    def is_sized_by_user(self) -> bool:
        return bool(self.given("--gpu-memory-utilization") or self.given("--kv-cache-memory-bytes"))

    def given(self, flag: str) -> float | None:
        """The number that `inference.args` gives one of vLLM's flags."""
        words = [word for each in self.config.inference.args for word in each.split("=", 1)]
        places = [i for i, word in enumerate(words) if word.replace("_", "-") == flag]
        if not places:
            return None
        value = "".join(words[places[-1] + 1 : places[-1] + 2])
        if number := re.fullmatch(r"(\d*\.?\d+(?:e-?\d)?)([kKmMgGtT]?)", value.strip()):
            return float(number[1]) * _UNITS.get(number[2], 1)
        raise InputError(f"inference.args: {flag} needs a number, not {value!r}.")


def host_parts(
    config: Config, model: ModelShape, learns: bool, servers: int, critic: ModelShape | None
) -> Parts:
    """The copies of the model and its state in host memory. Each process takes a few GiB more."""
    parts = dict(in_host_memory(config, model, critic)) if learns else {}
    weights = servers * model.parameters * config.model.value_bytes
    parts |= transport_of(config).server_host_memory(weights)
    if config.inference.sleep and config.adapter_name:
        parts["the sleeping servers' weights"] = weights
    return {name: size for name, size in parts.items() if size}
