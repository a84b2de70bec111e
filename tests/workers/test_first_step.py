"""The first step's comparison of the learner with the sampler."""

import asyncio
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributions import Categorical

import rollstream
from rollstream.embedded.engine import Scheduler
from rollstream.embedded.model import load_model
from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.losses import Objective
from rollstream.learner.packing import TOKEN_FIELDS
from rollstream.learner.trainer import Trainer
from rollstream.rollout.admin import ServerAdmin, admin_session
from rollstream.rollout.logprob_check import (
    LARGEST_TEMPERATURE_ERROR,
    compare,
    refuse_gap,
    sampling_for_check,
)
from rollstream.schemas.config import with_settings
from rollstream.schemas.errors import RollstreamError
from rollstream.workers.learner.observers import FirstStepCheck
from rollstream.workers.learner.sampler_check import SamplerCheck
from tests.learner.reference import config_for
from tests.support.runs import tiny_config
from tests.support.servers import embedded_server
from tests.support.tinker_api import TinkerServer
from tests.support.zoo import write_family
from tests.workers.test_architectures import sample_groups

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")

OTHERS = {"inference.urls": ["http://127.0.0.1:1"]}
UNMASKED = {"rollout.top_k": 5, "rollout.sampling_masks": False}
BFLOAT16 = {"model.dtype": "bfloat16"}


def first_step(folder, dtype, served=None, **learner):
    config = config_for(folder, dtype, **learner)
    groups = sample_groups(Scheduler(load_model(served or folder, dtype), 8, 2**20), 0)
    return Trainer(config).step(
        pack_share(prepare(groups, 0, config.learner, 1, True).plans[0])
    ), config


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "gemma2"])
def test_rounding_passes_and_other_weights_do_not(tmp_path, family):
    ours, other = (write_family(family, tmp_path / str(seed), seed) for seed in (0, 1))
    metrics, config = first_step(ours, "bfloat16")
    assert metrics["logprob_gap"] > torch.finfo().eps
    refuse_gap(metrics, config)
    with pytest.raises(RollstreamError, match="On the same weights"):
        refuse_gap(*first_step(ours, "bfloat16", other))


@pytest.mark.parametrize(("factor", "finding"), [(0.9, "sharper"), (1.1, "flatter")])
def test_a_tenth_of_the_temperature_is_noticed_within_the_gap_of_bfloat16(
    tmp_path, factor, finding
):
    folder = write_family("qwen3", tmp_path)
    config = config_for(folder, "bfloat16")
    scheduler = Scheduler(load_model(folder, "bfloat16"), 8, 2**20)
    groups = [each for version in range(8) for each in sample_groups(scheduler, version)]
    config = with_settings(config, {"rollout.temperature": factor * config.rollout.temperature})
    metrics = Trainer(config).step(pack_share(prepare(groups, 7, config.learner, 1, True).plans[0]))
    with pytest.raises(RollstreamError, match=f"consistently {finding}"):
        refuse_gap(metrics, config)
    refuse_gap(metrics, with_settings(config, {"learner.max_logprob_gap": 0.5}))


@pytest.mark.parametrize("tokens", [8, 100, 2000])
@pytest.mark.parametrize("noise", [(0.05, 0.05), (0.3, 0.3), (0, 0.3), (0.3, 0)])
@pytest.mark.parametrize("sharpness", [3, 30])
def test_noise_on_either_side_is_no_error_of_temperature(experts, tokens, noise, sharpness):
    objective = Objective("ppo", experts, supervised=False)
    torch.manual_seed(0)
    for _ in range(20):
        logits = sharpness * torch.randn(tokens, 32)
        ours, theirs = (Categorical(logits=logits + n * torch.randn_like(logits)) for n in noise)
        sampled = theirs.sample()
        inputs = dict.fromkeys(TOKEN_FIELDS, torch.zeros(tokens)) | {
            "logp": ours.log_prob(sampled).requires_grad_(),
            "sampled_logp": theirs.log_prob(sampled),
            "entropy": ours.entropy(),
        }
        error = objective.metrics(objective(inputs, torch.ones(tokens))[1])["temperature_error"]
        assert abs(error) < LARGEST_TEMPERATURE_ERROR


def test_the_checks_own_sample_is_large_enough_to_show_a_temperature(experts):
    config, sampling = with_settings(experts, BFLOAT16), sampling_for_check(experts)
    torch.manual_seed(0)
    for _ in range(20):
        logits = 10 * torch.randn(sampling.n * sampling.max_tokens, 32)
        ours, theirs = Categorical(logits=logits), Categorical(logits=logits / 1.1)
        sampled = theirs.sample()
        arrays = ours.log_prob(sampled), ours.entropy(), theirs.log_prob(sampled)
        with pytest.raises(RollstreamError, match="consistently sharper"):
            refuse_gap(compare(*(each.numpy() for each in arrays)), config)


def test_what_the_step_itself_learns_is_no_disagreement(tmp_path):
    folder = write_family("qwen3", tmp_path)
    metrics, config = first_step(folder, "float32", updates_per_batch=2, lr=0.01)
    assert metrics["first_update_gap"] < 1e-4 < 0.1 < metrics["logprob_gap"]
    refuse_gap(metrics, config)


@pytest.mark.parametrize(
    ("settings", "passes", "stops", "cause"),
    [
        ({}, 0.009, 0.011, "implement this architecture differently"),
        ({"rollout.temperature": 0.1}, 0.09, 0.11, "implement this architecture differently"),
        ({"inference.engine": "embedded"}, 0.009, 0.011, "with a cache than without"),
        ({"rollout.workflow": "my.py:play"}, 0.009, 0.011, "rollout.workflow"),
        (BFLOAT16, 0.14, 0.16, "other experts"),
        (OTHERS, 0.14, 0.16, "quantised, or does not have the config.json"),
        (OTHERS | {"learner.lora_rank": 8}, 0.14, 0.16, "does not have the base weights"),
        ({"inference.args": ["--kv-cache-dtype=fp8"]}, 0.14, 0.16, "compute: --kv-cache-dtype."),
        ({"inference.args": ["--hf-overrides", "{}"]}, 0.009, 0.011, "compute: --hf-overrides."),
        ({"learner.max_logprob_gap": 2.0}, 1.9, 2.1, "implement this architecture differently"),
        (UNMASKED | {"learner.max_logprob_gap": 1.0}, 0.9, 1.1, "rollout.top_k"),
        ({"rollout.top_p": 0.9}, 0.009, 0.011, "implement this architecture differently"),
        ({"rollout.top_k": 20}, 0.009, 0.011, "implement this architecture differently"),
    ],
)
def test_the_limit_and_the_likeliest_cause_follow_the_config(
    experts, settings, passes, stops, cause
):
    config = with_settings(experts, settings)
    refuse_gap({"logprob_gap": passes}, config)
    with pytest.raises(RollstreamError) as refusal:
        refuse_gap({"logprob_gap": stops}, config)
    assert cause in str(refusal.value).splitlines()[1]


def test_only_a_limited_vocabulary_without_masks_is_not_judged(experts):
    refuse_gap({"logprob_gap": 5.0, "temperature_error": 1.0}, with_settings(experts, UNMASKED))


def test_logprobs_that_are_not_finite_agree_with_nothing(experts):
    objective = Objective("ppo", experts, supervised=False)
    inputs = dict.fromkeys([*TOKEN_FIELDS, "entropy"], torch.zeros(2))
    inputs["logp"] = torch.tensor([-1.0, math.nan], requires_grad=True)
    metrics = objective.metrics(objective(inputs, torch.ones(2))[1])
    assert math.isnan(metrics["temperature_error"])
    with pytest.raises(RollstreamError, match="not finite"):
        refuse_gap(metrics, experts)


def test_a_learner_judges_fresh_batches_until_one_is_of_its_own_servers(experts):
    wrong = {"logprob_gap": 0.5, "trained_tokens": 9, "staleness_max": 0, "step": 2}
    now = SimpleNamespace(position="1-0")
    check = FirstStepCheck(SamplerCheck(experts, None, None), SimpleNamespace(now=now), "2-0", None)
    with pytest.raises(RollstreamError, match="branch with --from"):
        check.after_step(wrong)
    # The run may have sampled in bfloat16 before it was resumed.
    check.after_step(wrong | {"logprob_gap": 0.1})
    check.after_step(wrong)
    now.position = "2-0"
    check.after_step(wrong | {"logprob_gap": 0, "trained_tokens": 0})
    check.after_step(wrong | {"staleness_max": 1})
    with pytest.raises(RollstreamError, match="On the same weights"):
        check.after_step(wrong)
    check.after_step(wrong | {"logprob_gap": 0.1})
    check.after_step(wrong)


@pytest.mark.long
def test_a_trainer_refuses_rollouts_of_other_weights_and_keeps_no_gradient(
    tmp_path, tiny_model, other_model
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = tiny_config(tmp_path, model, rollout={"top_k": 6, "max_tokens": 4})
    with rollstream.RolloutController(config) as rollouts:
        batch = rollouts.wait(rollouts.submit([{"prompt": "1 2", "answer": "1"}] * 4))
        shutil.copytree(other_model, tmp_path / "other")
        (tmp_path / "other/model.safetensors").replace(model / "model.safetensors")
        with rollstream.TrainController(rollouts) as trainer:
            with pytest.raises(RollstreamError, match="On the same weights"):
                trainer.forward_backward(batch)
            assert trainer.optim_step()["skipped"] == "no tokens in the loss"
            trainer.publish()
            # Stale tokens may be far off. The servers' sample of the new weights is not.
            assert trainer.forward_backward(batch)["logprob_gap"] > 0.15
            assert "On version 1, the servers' logprobs agree" in learner_log(tmp_path)
            batch = rollouts.wait(rollouts.submit([{"prompt": "1 2", "answer": "1"}]))
            assert trainer.forward_backward(batch)["logprob_gap"] < 1e-3


def learner_log(folder):
    [file] = folder.rglob("learner-session.log")
    return file.read_text()


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    config = config_for(write_family("qwen3_moe", tmp_path_factory.mktemp("model")), "float32")
    return with_settings(config, {"rollout.temperature": 1.0, "inference.engine": "vllm"})


def test_a_server_with_other_positions_stops_the_run_until_that_is_allowed(tiny_run, tmp_path):
    model = write_family("phi3_longrope", tmp_path / "model")
    with embedded_server(model) as server:
        run = tiny_run(
            run={"steps": 1},
            model={"path": str(model), "served_name": "tiny", "max_length": 32},
            rollout={"max_tokens": 20},
            learner={"groups_per_step": 2, "run_ahead": 0, "filter_zero_variance": False},
            inference={"urls": [server.url], "transport": "disk"},
        )
        assert "--max-model-len 32" in run.call("train", code=1).stderr
        assert not run.metrics()
        allowed = run.start(set=["learner.max_logprob_gap=10", "run.steps=1000"])
        run.wait_for_step(1)
        run.close()
        assert allowed.poll()
        assert "On the same weights" in run.call("train", code=1).stderr, "in the replay"
        run.call("train", set=["learner.max_logprob_gap=10"])
    [step] = run.metrics()
    assert step["logprob_gap"] > 0.15 and run.audit()["trained"] == 2


@pytest.mark.long
def test_a_resumed_learner_with_stale_batches_trains_none_of_a_wrong_server(tiny_run, tmp_path):
    model = write_family("phi3_longrope", tmp_path / "model")
    with embedded_server(model) as server:
        run = tiny_run(
            model={"path": str(model), "served_name": "tiny", "max_length": 32},
            rollout={"max_tokens": 20},
            learner={"groups_per_step": 2, "run_ahead": 4, "filter_zero_variance": False},
            inference={"urls": [server.url], "transport": "disk"},
        )
        run.call("train", set=["learner.max_logprob_gap=10", "run.steps=3"])
        refused = run.call("train", set=["run.steps=1000"], code=1).stderr
    assert "On the same weights" in refused
    assert run.step() <= 3 + 5, "at most the batches that were queued before"


@pytest.mark.long
def test_tinker_fails_the_samples_of_a_server_with_other_weights_or_temperature(
    tmp_path, tiny_model, other_model
):
    import tinker as sdk

    colder = shutil.copytree(tiny_model, tmp_path / "colder")
    weights = load_file(colder / "model.safetensors")
    weights["model.norm.weight"] = 1.1 * weights["model.norm.weight"]
    save_file(weights, colder / "model.safetensors", metadata={"format": "pt"})
    server = TinkerServer(tmp_path, tiny_model, tinker={"max_rank": 8})
    with server.serving(), server.service() as service:
        client = service.create_lora_training_client(server.model, rank=8).result()
        sampler = client.save_weights_and_get_sampling_client().result()
        server.wait(lambda: any(each["state"] == "ready" for each in server.status()["servers"]))
        [(url, headers)] = server.replicas()

        async def sample_after_loading(folder):
            async with admin_session() as http:
                admin = ServerAdmin(http, url, headers["Authorization"].split()[1])
                await admin.reload(str(folder))
            return sampler.sample(sdk.ModelInput.from_ints([7]), 1, sdk.SamplingParams())

        with pytest.raises(sdk.TinkerError, match="On the same weights"):
            asyncio.run(sample_after_loading(other_model)).result()
        with pytest.raises(sdk.TinkerError, match="consistently flatter"):
            asyncio.run(sample_after_loading(colder)).result()
        assert asyncio.run(sample_after_loading(tiny_model)).result().sequences
