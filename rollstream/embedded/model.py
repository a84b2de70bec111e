"""Loading a model, running it on a batch, and refusing one that would not run exactly."""

import inspect
import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoTokenizer

from rollstream.common.matmul import for_few_rows
from rollstream.common.model_files import (
    auto_class,
    context_length,
    fix_longrope,
    longest_context,
    routed_experts,
)
from rollstream.common.vision import Processor
from rollstream.embedded.attention import Cache, CachedRow, ForwardPass, NewTokens, slot_attention
from rollstream.embedded.images import ImageReader, PromptImages
from rollstream.schemas.errors import InputError

# The mean logprob difference from a plain forward pass that rounding can explain.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.25}

AttentionInterface.register("slots", slot_attention)
log = logging.getLogger(__name__)
# What a model may call its cache, in its arguments and its output.
_CACHE_NAMES = ("cache", "past_key_values")


class ExpertRecorder:
    """Notes which experts each token was sent to.

    As in vLLM, a token has a row for every layer, with zeros where a layer has no experts.
    """

    def __init__(self, network: Any) -> None:
        if not (found := routed_experts(network)):
            raise InputError(
                f"--enable-return-routed-experts: {type(network).__name__} has no routed experts."
            )
        self._layers: int = network.config.get_text_config().num_hidden_layers
        self._dtype = np.min_scalar_type(max(each.num_experts for _, each in found.values()) - 1)
        self._chosen: dict[int, Tensor] = {}
        for layer, (_, experts) in found.items():
            experts.register_forward_pre_hook(partial(self._note, layer))

    def store(self, cache: Cache, slots: np.ndarray) -> None:
        """Keeps the choices of the last forward pass beside its tokens' keys and values."""
        chosen = torch.stack(list(self._chosen.values()), dim=1).cpu().numpy()
        if cache.experts is None:
            cache.experts = np.zeros((cache.capacity, self._layers, chosen.shape[2]), self._dtype)
        cache.experts[slots.reshape(-1, 1), list(self._chosen)] = chosen

    def _note(self, layer: int, _: Any, arguments: tuple[Tensor, ...]) -> None:
        self._chosen[layer] = arguments[1]


class GeneralPath:
    """The slower path, which runs any causal model as transformers' own `generate` would.

    Replies to one prompt that started together have equal lengths, so they run as one batch on one
    of transformers' caches. A sequence whose cache is gone runs again from its first token.
    """

    def __init__(self, network: Any, caches: bool) -> None:
        """Without `caches`, each token needs a pass over its whole sequence."""
        self._network, self._caches = network, caches
        self._parameters = set(inspect.signature(network.forward).parameters)
        self.recorder: ExpertRecorder | None = None

    def __call__(
        self, cache: Cache, decodes: list[NewTokens], prefills: list[NewTokens], every_token: bool
    ) -> Tensor:
        pending = decodes + prefills
        for each in pending:
            cache.tokens[each.slots[-len(each.tokens) :]] = each.tokens
        # A running sequence is in every step, so nothing needs a cache from before the last.
        before, cache.rows = cache.rows, {}
        batches: dict[object, list[int]] = defaultdict(list)
        for i, each in enumerate(decodes):
            if self._caches and each.slots[-2] not in before:
                _, past = self._run(cache.tokens[each.slots[None, :-1]], 0, {}, 1, each.images)
                before[each.slots[-2]] = CachedRow(past, 0)
            if self._caches:
                batches[id(before[each.slots[-2]].past)].append(i)
            else:
                # An image's pixels are given for one row.
                batches[len(each.slots), each.images and i].append(i)

        logits: dict[int, Tensor] = {}
        for members in [*batches.values(), *([i] for i in range(len(decodes), len(pending)))]:
            slots = np.stack([pending[i].slots for i in members])
            start, past = 0, {}
            if self._caches and members[0] < len(decodes):
                start, past = slots.shape[1] - 1, _select([before[slot] for slot in slots[:, -2]])
            first = pending[members[0]]
            keep = len(first.tokens) if every_token else 1
            tokens = cache.tokens[slots[:, start:]]
            output, past = self._run(tokens, start, past, keep, first.images)
            if self.recorder:
                self.recorder.store(cache, slots[:, start:])
            logits.update(zip(members, output, strict=True))
            cache.rows |= {slot: CachedRow(past, row) for row, slot in enumerate(slots[:, -1])}
        return torch.cat([logits[i] for i in range(len(pending))])

    def _run(
        self,
        tokens: np.ndarray,
        start: int,
        past: dict[str, Any],
        keep: int,
        images: PromptImages | None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The logits after the last `keep` tokens of each row, and the cache as an argument."""
        ids = torch.from_numpy(tokens).to(self._network.device)
        positions = torch.arange(start, start + ids.shape[1], device=ids.device).expand_as(ids)
        optional = {"position_ids": positions, "logits_to_keep": keep, "use_cache": self._caches}
        known = {name: value for name, value in optional.items() if name in self._parameters}
        if images:
            known |= images.inputs(ids, start)
        output = self._network(input_ids=ids, **past, **known)
        names = [name for name in _CACHE_NAMES if self._caches and name in output]
        return output.logits[:, -keep:], {name: output[name] for name in names[:1]}


def _select(rows: list[CachedRow]) -> dict[str, Any]:
    """Changes their cache so that it has just these rows. A prompt's one row is repeated."""
    if not rows[0].past:
        raise NotImplementedError("it returns no cache")
    [past] = rows[0].past.values()
    past.reorder_cache(torch.tensor([each.row for each in rows]))
    return rows[0].past


@dataclass
class Model:
    """A loaded model, with the path on which it runs."""

    network: Any
    tokenizer: Any
    max_length: int
    general: GeneralPath | None = None
    """Set where slot attention does not apply."""
    recorder: ExpertRecorder | None = None
    """Set if replies name each token's experts."""
    images: ImageReader | None = None
    """Set if it takes images."""

    def __post_init__(self) -> None:
        self.config = self.network.config.get_text_config()
        self.device: torch.device = self.network.device
        self.vocab_size: int = self.config.vocab_size
        self.eos: int | None = self.tokenizer.eos_token_id
        listed = self.network.generation_config.eos_token_id
        # vLLM stops at the generation config's ids even under `--generation-config vllm`.
        self.extra_eos = frozenset([listed] if isinstance(listed, int) else listed or [])
        self.special_ids = frozenset(
            token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special
        )

    @torch.inference_mode()
    def logits(
        self,
        cache: Cache,
        decodes: list[NewTokens],
        prefills: list[NewTokens],
        every_token: bool = False,
    ) -> Tensor:
        """[rows, vocabulary] in fp32, for what follows each sequence, or else each new token."""
        if self.general:
            return self.general(cache, decodes, prefills, every_token).float()
        forward_pass = ForwardPass(cache, decodes, prefills, self.device)
        output = self.network(
            input_ids=forward_pass.tokens[None],
            position_ids=forward_pass.positions[None],
            logits_to_keep=0 if every_token else forward_pass.last,
            use_cache=False,
            forward_pass=forward_pass,
        )
        if self.recorder:
            slots = [each.slots[-len(each.tokens) :] for each in decodes + prefills]
            self.recorder.store(cache, np.concatenate(slots))
        return output.logits[0].float()

    def record_experts(self) -> None:
        self.recorder = ExpertRecorder(self.network)
        if self.general:
            self.general.recorder = self.recorder

    def use_float32_head(self) -> None:
        """Logits are then not rounded to the precision of the weights."""
        head = self.network.get_output_embeddings()

        def forward(hidden: Tensor) -> Tensor:
            bias = None if head.bias is None else head.bias.float()
            return torch.nn.functional.linear(hidden.float(), head.weight.float(), bias)

        head.forward = forward

    def cache_bytes_per_token(self) -> int:
        if self.general:
            # As if every layer kept a whole key and value.
            width = self.network.get_input_embeddings().weight[0].nbytes
            return 2 * width * getattr(self.config, "num_hidden_layers", 1)
        cache = Cache(1)
        self.logits(cache, [], [NewTokens([0], np.arange(1))])
        return sum(each[:, 0].nbytes for layer in cache.layers.values() for each in layer)


def load_model(
    path: str,
    dtype: str = "float32",
    max_length: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    images: bool = False,
) -> Model:
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(path, **source)
        fix_longrope(config, max_length)
        network: Any = auto_class(config, images).from_pretrained(
            path, config=config, dtype=dtype, **source
        )
        tokenizer = AutoTokenizer.from_pretrained(path, **source)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model {path}: {error}") from error
    network.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
    for tensor in (*network.parameters(), *network.buffers()):
        # A loaded tensor can be a mapping of its file, which someone may write again.
        tensor.data = tensor.data.clone()
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = for_few_rows(layer.weight.data)

    text_config = network.config.get_text_config().to_dict()
    max_length, limit = max_length or context_length(text_config), longest_context(text_config)
    if not max_length:
        raise InputError(f"{path} states no context length. Set model.max_length.")
    if limit and max_length > limit:
        raise InputError(
            f"{path} has a context of {limit} tokens, not {max_length}. Lower model.max_length."
        )
    model = Model(network, tokenizer, max_length)
    if images:
        model.images = ImageReader(network, Processor(path, **source))
    try:
        _choose_path(model)
    except Exception as error:
        raise InputError(
            f"The embedded server cannot run {path} ({network.config.model_type}) exactly: "
            f'{error}. Choose a causal language model, or set inference.engine = "vllm".'
        ) from error
    return model


@torch.inference_mode()
def _choose_path(model: Model) -> None:
    """Takes the fastest path that gives the logprobs of a plain forward pass."""
    network = model.network
    # transformers' SDPA attention leaves out the cap without a word.
    capped = getattr(model.config, "attn_logit_softcapping", None)
    own_attention = "eager" if capped else network.config._attn_implementation
    network.set_attn_implementation(own_attention)
    tokens = torch.randint(model.vocab_size, (3, 8), generator=torch.Generator().manual_seed(0))
    tokens[1, :-2] = tokens[0, :-2]
    plain = network(input_ids=tokens.to(model.device), use_cache=False).logits[:, -2:]
    # An architecture that does not fit a path can fail anywhere in its own code.
    try:
        _check_slots_apply(model)
        network.set_attn_implementation("slots")
        cache = _compare(model, tokens, plain)
        if len(cache.layers) != model.config.num_hidden_layers:
            raise NotImplementedError("not every layer uses transformers' attention interface")
        return
    except Exception as error:
        log.warning("This model takes the embedded server's slower general path: %s.", error)
    network.set_attn_implementation(own_attention)
    try:
        model.general = GeneralPath(network, caches=True)
        _compare(model, tokens, plain)
    except Exception as error:
        log.warning("It runs without a cache too, which is far slower: %s.", error)
        model.general = GeneralPath(network, caches=False)
        _compare(model, tokens, plain)


def _check_slots_apply(model: Model) -> None:
    """Some layers go wrong only in sequences longer than those that are compared."""
    if model.images:
        raise NotImplementedError("it takes images")
    kinds = set(getattr(model.config, "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {', '.join(sorted(others))} layers")


def _compare(model: Model, tokens: Tensor, plain: Tensor) -> Cache:
    """Runs three sequences together for their last two tokens. The first two share a prompt."""
    cache, slots = Cache(tokens.numel()), np.arange(tokens.numel()).reshape(tokens.shape)
    slots[1, :-2] = slots[0, :-2]
    sequences = list(zip(tokens.tolist(), slots, strict=True))
    model.logits(cache, [], [NewTokens(ids[:-2], own[:-2]) for ids, own in sequences[1:]])
    first = model.logits(cache, [NewTokens(ids[-2:-1], own[:-1]) for ids, own in sequences], [])
    # In the other order, as a batch's rows also move when one of them ends.
    second = model.logits(cache, [NewTokens(ids[-1:], own) for ids, own in sequences[::-1]], [])
    steps = first, second.flip(0)
    gap = (torch.stack(steps, 1).log_softmax(-1) - plain.float().log_softmax(-1)).abs().mean()
    if not gap <= TOLERANCE[model.network.dtype]:
        raise NotImplementedError(f"its logprobs are {gap:.2g} away from a plain forward pass")
    return cache
