"""Replay of the sampler's routing, the experts' load, the balancing loss and LoRA, on one rank."""

import numpy as np
import peft
import pytest
import torch

from benchmarks.mesh import sample_groups
from rollstream.embedded.adapters import Adapters
from rollstream.embedded.attention import Cache, NewTokens
from rollstream.embedded.engine import Scheduler
from rollstream.embedded.model import load_model
from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.model.lora import flattened
from rollstream.learner.trainer import Trainer
from rollstream.schemas.config import LearnerConfig, with_settings
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Group, Routing, decode, encode
from tests.learner.formulas import GROUPS
from tests.learner.models import write_model
from tests.learner.reference import (
    VERSION,
    config_for,
    distance,
    gradients,
    group,
    parameters,
    plain_backward,
    plain_gradient,
    plain_model,
    segment,
    share_of,
)
from tests.learner.routed import ROUTED, plain_routed, routed_groups
from tests.support.graphs import counting_compiler
from tests.support.zoo import write_family

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_experts=4)


@pytest.mark.parametrize(
    ("settings", "budget"),
    [
        (ROUTED, 8192),
        (ROUTED | {"activation_checkpointing": True}, 12),
        (ROUTED | {"balance_coef": 0}, 40),
        (ROUTED | {"replay_routing": False}, 40),
        pytest.param(
            ROUTED | {"compile": True, "activation_checkpointing": True}, 40, marks=pytest.mark.long
        ),
    ],
    ids=["both", "recomputed", "replay", "balance", "compiled"],
)
def test_replay_and_balancing_give_the_plain_gradient_and_metrics(
    moe, monkeypatch, settings, budget
):
    monkeypatch.setattr(torch, "compile", counting_compiler("aot_eager")[0])
    expected, metrics = plain_routed(moe, settings["replay_routing"], settings["balance_coef"])
    trainer = Trainer(config_for(moe, **settings))
    logged = [decode(encode(each), Group) for each in routed_groups()]
    reported = trainer.forward_backward(share_of(trainer, logged, budget))
    assert distance(gradients(trainer.policy.model), expected) < 1e-4
    assert {key: reported[key] for key in metrics} == pytest.approx(metrics, rel=1e-4)
    assert (metrics["routing_mismatch"] == 0) == settings["replay_routing"]
    assert 0.5 < metrics["routing_known_share"] < 1


def test_the_balancing_loss_evens_out_the_load(moe):
    trainer = Trainer(config_for(moe, balance_coef=100.0, lr=3e-3))
    first, *_, last = (trainer.step(share_of(trainer, GROUPS)) for _ in range(8))
    assert last["expert_load_spread"] < first["expert_load_spread"] / 2
    assert "routing_mismatch" not in last


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_mm", "gpt_oss", "deepseek_v3"])
def test_stale_samples_go_through_the_experts_that_sampled_them(tmp_path, family):
    model = load_model(write_family(family, tmp_path), max_length=64)
    model.record_experts()
    groups = sample_groups(Scheduler(model, 8, 2**20), seed=0, count=2, tokens=6)
    plain = with_settings(config_for(tmp_path, lr=1e-2), {"rollout.temperature": 1.0})
    trainer, [share] = (
        Trainer(plain),
        list(map(pack_share, prepare(groups, 0, plain.learner, 1, True).plans)),
    )
    assert len(share[0].token_ids) == 2 * (8 + 4 * 5), "replies should share their prompt"
    assert trainer.forward_backward(share)["routing_mismatch"] == 0
    trainer.configure(with_settings(plain, {"learner.replay_routing": True}))
    assert trainer.step(share)["logprob_gap"] < 1e-4
    replayed = trainer.forward_backward(share)
    assert (replayed["routing_known_share"], replayed["routing_mismatch"]) == (1, 0)
    trainer.configure(plain)
    assert trainer.forward_backward(share)["routing_mismatch"] > 0.05


def with_routing(ids, layers=2, per_token=2):
    part = segment([2, 3], [4, 5 + ids[0]])
    part.routing = Routing(layers, per_token, 1, bytes(ids) * (3 * layers * per_token // len(ids)))
    return part


def test_a_prompt_is_shared_only_with_equal_experts():
    groups = [group([[with_routing(ids)] for ids in ([0, 1], [2, 3], [0, 1])], [0, 1, 2])]
    [[micro]] = list(map(pack_share, prepare(groups, VERSION, LearnerConfig(), 1, True).plans))
    assert micro.token_ids.tolist() == [2, 3, 4, 2, 3, 4, 4]
    assert micro.routing[:, 0, 0].tolist() == [2, 2, 2, 0, 0, 0, 0]
    assert micro.uses().tolist() == [1, 1, 1, 2, 2, 1, 1]


def test_turns_share_tokens_up_to_the_first_with_other_experts_or_none():
    turns = [segment([2, 3, 4, 5], [6]) for _ in range(3)]
    for part, experts in zip(turns, ([1, 1, 1, 1], [1, 1, 1, 0], [1, 1]), strict=True):
        part.routing = Routing(1, 1, 1, bytes(experts))
    [micro] = pack_share(prepare([group([turns], [1])], VERSION, LearnerConfig(), 1, True).plans[0])
    assert micro.token_ids.tolist() == [2, 3, 4, 5, 5, 4, 5]
    assert micro.routing[:, 0, 0].tolist() == [1, 1, 1, 1, 0, -1, -1]
    assert micro.uses().tolist() == [3, 3, 2, 1, 1, 1, 1]


def test_records_that_no_router_could_have_made_are_not_replayed(moe):
    trainer = Trainer(config_for(moe, replay_routing=True))
    groups = [group([[with_routing([0, 0])], [with_routing([1, 200])]], [0, 1])]
    assert trainer.forward_backward(share_of(trainer, groups))["routing_known_share"] == 0
    assert distance(gradients(trainer.policy.model), plain_gradient(moe, groups)) < 1e-4
    of_another_model = [group([[with_routing([0, 1, 2], per_token=3)]] * 2, [0, 1])]
    with pytest.raises(InputError, match="3 experts a token in 2 layers"):
        trainer.forward_backward(share_of(trainer, of_another_model))


@pytest.mark.parametrize(
    "settings",
    [
        {"replay_routing": True},
        {"balance_coef": 0.1},
        {"lora_rank": 2, "lora_targets": ["experts"]},
    ],
)
def test_a_dense_model_refuses_the_experts_settings(tiny_model, settings):
    with pytest.raises(InputError, match=r"has no (routed )?experts"):
        Trainer(config_for(tiny_model, **settings))


@pytest.mark.parametrize(
    ("family", "targets"), [("qwen3_moe", ["q_proj", "experts"]), ("gpt_oss", ["experts"])]
)
def test_an_adapter_on_experts_trains_and_loads_as_pefts_own(tmp_path, family, targets):
    base = write_family(family, tmp_path / "base")
    config = config_for(base, lora_rank=3, lora_targets=targets, lr=1e-2, kl_coef=1e-9)
    trainer = Trainer(config)
    first, second = (trainer.step(share_of(trainer, GROUPS)) for _ in range(2))
    assert first["kl"] < 1e-9 < 1e-3 < second["kl"], "the reference is the model without it"
    trainer.export(tmp_path / "adapter", merged=False)
    trainer.export(tmp_path / "merged")

    theirs = peft.PeftModel.from_pretrained(
        plain_model(base), tmp_path / "adapter", is_trainable=True
    )
    plain_backward(theirs, GROUPS)
    expected = {name.replace(".default", ""): t for name, t in gradients(theirs).items()}
    trainer.forward_backward(share_of(trainer, GROUPS))
    ours = {name: flattened(name, t.grad) for name, t in trainer.policy.adapter.tensors().items()}
    assert distance(ours, expected) < 1e-4

    merged = parameters(plain_model(tmp_path / "merged"))
    assert distance(merged, parameters(theirs.merge_and_unload())) < 1e-6
    assert distance(merged, parameters(plain_model(base))) > 1e-2
    served, tokens = load_model(base, max_length=64), list(range(6, 30))
    adapters = Adapters(served.network)
    adapters.load("ours", tmp_path / "adapter")
    for name, folder in (("ours", tmp_path / "merged"), ("", base)):
        with adapters.applied(name):
            logits = served.logits(Cache(24), [], [NewTokens(tokens, np.arange(24))], True)
        plain = plain_model(folder)(torch.tensor([tokens])).logits[0]
        torch.testing.assert_close(logits, plain, rtol=0, atol=1e-4)
