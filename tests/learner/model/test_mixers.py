"""Hybrids, sinks and soft caps: packed, compiled once, and in memory that grows with the tokens."""

import inspect
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from rollstream.learner.model import attention
from rollstream.learner.trainer import Trainer
from tests.learner.models import write_model
from tests.learner.reference import (
    assert_trees_train_as_sequences_alone,
    config_for,
    distance,
    gradient_of,
    gradients,
    group,
    plain_gradient,
    random_groups,
    random_trees,
    segment,
    tree_in_pieces,
)
from tests.learner.test_gradient import saved_for_backward
from tests.support import families
from tests.support.delta_kernels import plain_kernels
from tests.support.graphs import counting_compiler
from tests.support.zoo import FAMILIES, write_family

GROUPS = random_groups()


def replies_to(prompt, *lengths):
    episodes = [[segment([7] * prompt, [8 + i] * length)] for i, length in enumerate(lengths)]
    return [group(episodes, list(range(len(lengths))))]


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_mm", "gemma4"])
def test_packed_gradient_is_that_of_each_sequence_alone(tmp_path, family):
    folder = write_family(family, tmp_path)
    # Past the delta rule's chunk of 64 tokens, and with more repeats of a prefix than are saved.
    groups = GROUPS + replies_to(70, 3, 60, 5, 9)
    expected = plain_gradient(folder, groups)
    for options in ({}, {"activation_checkpointing": True}):
        trainer = Trainer(config_for(folder, **options))
        assert trainer.packs
        assert distance(gradient_of(trainer, groups), expected) < 1e-4
    assert_trees_train_as_sequences_alone(trainer, folder)


def test_the_kernels_take_a_large_tree_in_pieces(tmp_path):
    trainer, groups = Trainer(config_for(write_family("qwen3_5", tmp_path))), random_trees(0, 7)
    share = tree_in_pieces(trainer, groups)
    with plain_kernels() as calls:
        trainer.forward_backward(share)
    assert distance(gradients(trainer.policy.model), plain_gradient(tmp_path, groups)) < 1e-4
    assert max(bounds[-1][1] for bounds in calls) <= share[0].update.most_keys


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_one_call_of_the_kernels_gives_the_gradient_of_each_sequence_alone(tmp_path, family):
    groups = GROUPS + replies_to(70, 3, 60, 5)
    expected = plain_gradient(write_family(family, tmp_path), groups)
    trainer = Trainer(config_for(tmp_path))
    with plain_kernels() as calls:
        assert distance(gradient_of(trainer, groups), expected) < 1e-4
    # The one linear layer's forward pass, and its backward pass, which saved no whole sequences.
    assert trainer.packs and len(calls) == 2 and len(calls[0]) > 3


@pytest.mark.parametrize(
    "write",
    # Each token goes to both experts, so that rounding cannot change its route.
    [partial(write_family, "qwen3_5"), partial(write_model, kind="gpt_oss", num_experts_per_tok=2)],
    ids=["qwen3_5", "gpt_oss"],
)
def test_what_is_computed_again_gets_its_gradient_under_fsdp_in_bfloat16(tmp_path, write):
    folder, groups = write(tmp_path), replies_to(30, 3, 20, 5, 9)
    gradient = gradient_of(Trainer(config_for(folder, "bfloat16")), groups)
    assert distance(gradient, plain_gradient(folder, groups)) < 0.1


@pytest.mark.parametrize("family", families.COMPILED)
@pytest.mark.long
def test_no_length_needs_a_new_graph(tmp_path, monkeypatch, family):
    torch.compiler.reset()
    compiler, counter = counting_compiler("eager")
    monkeypatch.setattr(torch, "compile", compiler)
    trainer = Trainer(config_for(write_family(family, tmp_path), compile=True))
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert distance(gradient_of(trainer, GROUPS), plain_gradient(tmp_path, GROUPS)) < 1e-4
        graphs = counter.frame_count
        for length in (10, 70, 140, 270):
            gradient_of(trainer, replies_to(5, length, 7))
    assert counter.frame_count == graphs > 2


def test_a_hybrid_does_not_save_a_shared_prefix_for_each_reply(tmp_path):
    trainer = Trainer(config_for(write_family("qwen3_5", tmp_path)))
    two, four = (saved_for_backward(trainer, replies_to(250, *[3] * n)) for n in (2, 4))
    assert four < 1.2 * two


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_sinks_and_caps_save_no_scores(tmp_path, family):
    trainer = Trainer(config_for(write_family(family, tmp_path)))
    short, long = (saved_for_backward(trainer, replies_to(2, n, n)) for n in (100, 1000))
    assert long < 10 * short


def test_heads_too_large_for_the_fused_kernels_go_in_blocks(tmp_path, monkeypatch):
    kind, settings = FAMILIES["gemma4"]
    monkeypatch.setitem(FAMILIES, "gemma4", (kind, settings | {"global_head_dim": 512}))
    sizes, blocks = set(), attention.attend_in_blocks

    def noting(q, *others, **options):
        sizes.add(q.shape[-1])
        return blocks(q, *others, **options)

    monkeypatch.setattr(attention, "attend_in_blocks", noting)
    trainer = Trainer(config_for(write_family("gemma4", tmp_path)))
    assert distance(gradient_of(trainer, GROUPS), plain_gradient(tmp_path, GROUPS)) < 1e-4
    assert trainer.packs and sizes == {512}


def test_the_check_at_start_leaves_an_installed_gpu_kernel_to_training(tmp_path, monkeypatch):
    def kernel(query, key, value, g, beta):
        raise ValueError("Triton cannot read a CPU tensor")

    # transformers knows no devices for this package, as 5.17 knows none for any.
    monkeypatch.setitem(sys.modules, "gpu_only", SimpleNamespace(delta_rule=kernel))
    plain = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    installed = use_kernel_func_from_hub_with_fallback("delta_rule", "gpu_only")(plain)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", installed)
    trainer = Trainer(config_for(write_family("qwen3_5", tmp_path)))
    assert trainer.packs
    with pytest.raises(ValueError, match="Triton"):
        gradient_of(trainer, GROUPS)
