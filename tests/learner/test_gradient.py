"""No fast path changes the gradient."""

import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from rollstream.learner.model import attention, head
from rollstream.learner.trainer import Trainer
from rollstream.schemas.errors import InputError
from tests.learner.models import write_model
from tests.learner.reference import (
    assert_trees_train_as_sequences_alone,
    config_for,
    distance,
    gradient_of,
    group,
    plain_backward,
    plain_gradient,
    plain_model,
    random_groups,
    segment,
    share_of,
    snapshot_of,
)
from tests.support.graphs import counting_compiler
from tests.support.tiny import write_tiny_model

GROUPS = random_groups()


@pytest.mark.parametrize("loss", ["dppo", "ppo"])
def test_gradient_and_metrics_match_plain_transformers_for_any_budget(tiny_model, loss):
    trainer = Trainer(config_for(tiny_model, loss=loss))
    expected = plain_gradient(tiny_model, GROUPS, loss)
    for budget in (1, 16, 40, 8192):
        assert distance(gradient_of(trainer, GROUPS, budget), expected) < 1e-5
    metrics = plain_backward(plain_model(tiny_model), GROUPS, loss)
    result = trainer.step(share_of(trainer, GROUPS, 16))
    assert metrics["clipped_share"] > 0
    assert {key: result[key] for key in metrics} == pytest.approx(metrics, rel=1e-4)


@pytest.mark.parametrize(
    "kind",
    [
        *("llama", "qwen2", "qwen3", "mistral", "qwen3_moe", "gemma3_text", "cohere", "granite"),
        *("phi", "gemma2", "gpt_oss", "lfm2"),
    ],
)
def test_packed_architecture_has_its_own_gradient(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 100)
    monkeypatch.setitem(attention.BLOCK_SCORES, "cpu", 100)
    trainer = Trainer(config_for(write_model(tmp_path, kind)))
    assert trainer.packs
    assert distance(gradient_of(trainer, GROUPS), plain_gradient(tmp_path, GROUPS)) < 1e-4


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["llama", "qwen2", "mistral", "gemma2", "gpt_oss", "lfm2"]))
)
def test_a_tree_of_prefixes_trains_as_its_sequences_alone(tmp_path, seed, kind):
    config = config_for(write_model(tmp_path, kind), activation_checkpointing=seed % 2 == 0)
    assert_trees_train_as_sequences_alone(Trainer(config), tmp_path, seed)


def test_model_that_cannot_be_packed_trains_one_sequence_at_a_time(tmp_path, caplog):
    trainer = Trainer(config_for(write_model(tmp_path, "bloom")))
    assert not trainer.packs
    assert "one sequence at a time" in caplog.text
    assert distance(gradient_of(trainer, GROUPS), plain_gradient(tmp_path, GROUPS)) < 1e-4


def test_undeclared_mixing_between_tokens_stops_packing(tmp_path, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x + x.cumsum(1) / 100))
    assert not Trainer(config_for(write_model(tmp_path, "llama"))).packs


def test_head_that_cannot_be_reproduced_is_refused(tiny_model, monkeypatch):
    forward = LlamaForCausalLM.forward

    def sharpened(self, **inputs):
        output = forward(self, **inputs)
        output.logits = output.logits * 2
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", sharpened)
    with pytest.raises(InputError, match="cannot reproduce"):
        Trainer(config_for(tiny_model))


def test_packed_sequences_do_not_see_each_other(tmp_path):
    trainer = Trainer(config_for(write_model(tmp_path, "llama")))
    a, b, c = (group([[segment([n, 4], [5, n, 7])]], [1.0]) for n in (2, 3, 9))
    alone, _ = trainer.policy(share_of(trainer, [b])[0], 1.0)
    for neighbour in (a, c):
        [micro] = share_of(trainer, [neighbour, b])
        logp = trainer.policy(micro, 1.0)[0][micro.episodes == 1]
        torch.testing.assert_close(logp, alone, rtol=0, atol=1e-5)


def saved_for_backward(trainer, groups):
    """How many numbers the forward pass keeps, apart from the weights."""
    weights = {parameter.data_ptr() for parameter in trainer.policy.parameters()}
    sizes = []

    def note(tensor):
        sizes.append(0 if tensor.data_ptr() in weights else tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.policy(share_of(trainer, groups)[0], 1.0)
    return sum(sizes)


def test_no_logits_are_saved_for_the_backward_pass(tmp_path):
    trainer = Trainer(config_for(write_tiny_model(tmp_path, vocab_size=50_000)))
    groups = [group([[segment([2], [3] * 100)]], [1.0])]
    assert 0 < saved_for_backward(trainer, groups) < 100 * 50_000 / 10


def test_activation_checkpointing_saves_less_for_the_same_gradient(tiny_model):
    plain = Trainer(config_for(tiny_model))
    thrifty = Trainer(config_for(tiny_model, activation_checkpointing=True))
    assert saved_for_backward(thrifty, GROUPS) < saved_for_backward(plain, GROUPS) / 4
    assert distance(gradient_of(thrifty, GROUPS), plain_gradient(tiny_model, GROUPS)) < 1e-5


def test_each_recomputed_layer_saves_less_for_the_same_gradient(tmp_path):
    write_model(tmp_path, "llama", num_hidden_layers=3)
    trainers = [
        Trainer(config_for(tmp_path, activation_checkpointing=count))
        for count in (0, 1, 2, True, 9)
    ]
    none, one, two, every, too_many = (saved_for_backward(each, GROUPS) for each in trainers)
    assert none > one > two > every == too_many
    assert distance(gradient_of(trainers[1], GROUPS), plain_gradient(tmp_path, GROUPS)) < 1e-5


def test_bfloat16_compute_gives_a_float32_gradient_close_to_the_exact_one(tiny_model):
    trainer = Trainer(config_for(tiny_model, "bfloat16"))
    for budget in (16, 8192):
        gradient = gradient_of(trainer, GROUPS, budget)
        assert {tensor.dtype for tensor in gradient.values()} == {torch.float32}
        assert 1e-4 < distance(gradient, plain_gradient(tiny_model, GROUPS)) < 0.03


def test_a_second_pass_adds_to_a_gradient_that_is_cast(tiny_model):
    trainer = Trainer(config_for(tiny_model, "bfloat16"))
    once = gradient_of(trainer, GROUPS, 16)
    trainer.forward_backward(share_of(trainer, GROUPS, 16))
    twice = gradient_of(trainer, GROUPS, 16)
    assert distance(twice, {name: 2 * tensor for name, tensor in once.items()}) < 1e-5


@pytest.mark.long
def test_layers_compile_once_for_all_sizes_and_keep_gradient_and_names(tmp_path, monkeypatch):
    compiler, counter = counting_compiler("aot_eager")
    monkeypatch.setattr(torch, "compile", compiler)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 100)
    write_model(tmp_path, "llama", num_hidden_layers=10)
    trainer = Trainer(config_for(tmp_path, compile=True, activation_checkpointing=True))
    expected = plain_gradient(tmp_path, GROUPS)
    assert distance(gradient_of(trainer, GROUPS), expected) < 1e-4
    graphs = counter.frame_count
    assert 2 < graphs < 10
    for budget in (30, 50):
        assert distance(gradient_of(trainer, GROUPS, budget), expected) < 1e-4
    assert counter.frame_count == graphs
    assert snapshot_of(trainer).keys() == expected.keys()
