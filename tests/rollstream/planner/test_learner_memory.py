"""The estimate of the learner's memory, against tensors counted on the meta device."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.memory import saved_activations, sequences
from rollstream.common.model_files import shape_of
from rollstream.learner.model import head
from rollstream.learner.model.policy import Policy
from rollstream.learner.packing import ATTENTION_BUDGETS, Update, pack
from rollstream.planner import memory as learner_memory
from rollstream.schemas.config import Config, ModelConfig, with_settings
from rollstream.schemas.config.learner import LearnerConfig
from tests.support.shapes import CONFIGS, shape

SHORT_PROMPTS = sequences(32, [1020] * 8)
SHARED_PROMPT = sequences(3500, [586, 587] * 4)
# It has the most keys that packing allows, and nearly the most targets too.
LARGE_GROUP = sequences(792, [231] * 32)
# Its whole sequences have 16 budgets of tokens, and it has nearly the most targets.
DEEP_TREE = sequences(1024, [56] * 128)
ONE_LONG_SEQUENCE = sequences(768, [32000])


def model_config(fields):
    return AutoConfig.for_model(**copy.deepcopy(fields)).get_text_config()


def on_meta(fields):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(model_config(fields), dtype=torch.bfloat16)


def config_with(**learner):
    model = ModelConfig(path="a/b", dtype="bfloat16")
    return Config(model=model, learner=LearnerConfig(**{"compile": False} | learner))


def longest(pieces):
    return max(len(piece.token_ids) for piece in pieces)


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made inside it take at one time."""

    def __init__(self, earlier):
        super().__init__()
        self.seen = weakref.WeakSet(tensor.untyped_storage() for tensor in earlier)
        self.live = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "qwen3-vl-4b"])
def test_parameters_are_counted_from_the_config_alone(name):
    sizes = [parameter.numel() for parameter in on_meta(CONFIGS[name]).parameters()]
    assert shape(name).parameters == pytest.approx(sum(sizes), rel=0.01)
    assert shape(name).largest_tensor == max(sizes)


def test_a_tower_is_counted_apart_from_the_language_model():
    with torch.device("meta"):
        config = AutoConfig.for_model(**copy.deepcopy(CONFIGS["qwen3-vl-4b"]))
        model = AutoModelForImageTextToText.from_config(config)
    counted, tower = shape("qwen3-vl-4b"), model.model.visual.num_parameters()
    assert counted.parameters == pytest.approx(model.num_parameters() - tower, rel=0.01)
    assert counted.tower.parameters == pytest.approx(tower, rel=0.05)


def test_full_training_takes_sixteen_bytes_a_parameter_over_all_ranks():
    config, model = config_with(ranks=4), shape("qwen3-8b")
    parts = learner_memory.at_rest(config, model, model) | learner_memory.in_step(config, model, 1)
    state = parts["learner's weights"] + parts["gradients"] + parts["optimizer"]
    assert 4 * state == pytest.approx(16 * on_meta(CONFIGS["qwen3-8b"]).num_parameters(), rel=0.01)


def test_lora_trains_its_adapter_beside_a_model_in_the_compute_precision():
    config, model = config_with(lora_rank=16), shape("qwen3-8b")
    real = on_meta(CONFIGS["qwen3-8b"])
    linear = [each for each in real.model.layers.modules() if isinstance(each, torch.nn.Linear)]
    adapter = 16 * sum(each.in_features + each.out_features for each in linear)
    parts = learner_memory.at_rest(config, model, model)
    assert parts["optimizer"] == 8 * adapter
    weights = 2 * real.num_parameters() + 4 * adapter
    assert parts["learner's weights"] == pytest.approx(weights, rel=0.01)


def few_layers(name):
    """Layers are alike, and each takes time to count."""
    return CONFIGS[name] | {"num_hidden_layers": 6}


@pytest.mark.parametrize("name", ["qwen3-0.6b", "qwen3-8b", "qwen3-32b", "qwen3-30b-a3b"])
@pytest.mark.parametrize(
    "pieces", [SHORT_PROMPTS, SHARED_PROMPT, ONE_LONG_SEQUENCE], ids=["short", "shared", "long"]
)
def test_saved_activations_are_estimated_closely_and_not_too_low(name, pieces):
    fields = few_layers(name)
    counted = saved_activations(model_config(fields), pieces)
    estimate = learner_memory.saved_activations(config_with(), shape_of(fields), longest(pieces))
    assert 0.98 < estimate / counted < 1.2


@pytest.mark.parametrize("name", ["qwen3-0.6b", "qwen3-8b"])
@pytest.mark.parametrize("checkpointing", [False, 4, True])
@pytest.mark.parametrize(
    "pieces", [LARGE_GROUP, DEEP_TREE, ONE_LONG_SEQUENCE], ids=["shared", "deep", "long"]
)
def test_the_peak_of_a_forward_and_backward_pass_is_estimated(name, checkpointing, pieces):
    fields = few_layers(name)
    policy = Policy(on_meta(fields))
    policy.set_packing(True)
    config = config_with(activation_checkpointing=checkpointing)
    policy.recompute_activations(config.learner.recomputed_layers(len(policy.layers)))
    # As after an earlier micro-batch. The estimate has the gradients as a part of their own.
    for parameter in policy.parameters():
        parameter.grad = torch.zeros_like(parameter)
    weights = [each for parameter in policy.parameters() for each in (parameter, parameter.grad)]
    update = Update(most_keys=ATTENTION_BUDGETS * config.learner.pack_tokens)
    with PeakBytes([*weights, *policy.buffers()]) as counted:
        policy(pack(pieces, update), 1.0)[0].sum().backward()
    parts = learner_memory.in_step(config, shape_of(fields), longest(pieces))
    estimate = parts["activations"] + parts["head and backward pass"]
    assert estimate / counted.peak > 0.98
    # The estimate is for the worst case, and attention in pieces saves no gathered keys.
    assert estimate / counted.peak < 1.4 or pieces is DEEP_TREE


def test_the_estimate_has_the_heads_own_chunk_size():
    assert head.CHUNK_LOGITS["cuda"] == learner_memory.CHUNK_LOGITS
    assert head.KEPT_BYTES["cuda"] == learner_memory.KEPT_BYTES


def test_every_part_but_the_context_counts_as_a_ranks_own():
    config = with_settings(config_with(ranks=2, kl_coef=0.1), {"model.images": True})
    model = shape("qwen3-vl-4b")
    parts = learner_memory.at_rest(config, model, model) | learner_memory.in_step(config, model, 9)
    others = learner_memory.memory_of_others(parts | {"KV cache": 5}, ranks=1)
    assert others == parts["learner's CUDA context"] + 5
