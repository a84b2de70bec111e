"""An adapter's folder as `model.path`."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import rollstream
from rollstream.common.config_files import load_config, to_toml
from rollstream.learner.trainer import Trainer
from rollstream.rollout.chat.renderer import Chat
from rollstream.schemas.config import with_settings
from rollstream.schemas.errors import InputError
from rollstream.state.progress import Progress
from tests.learner.formulas import GROUPS
from tests.learner.models import write_model
from tests.learner.reference import config_for, distance, parameters, plain_model, share_of
from tests.support.runs import tiny_config
from tests.support.zoo import write_family


def write_adapter(base, folder, **options):
    options = dict(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"]) | options
    torch.manual_seed(0)
    model = get_peft_model(plain_model(base), LoraConfig(init_lora_weights=False, **options))
    model.save_pretrained(folder)
    return folder


def config_of(adapter, *overrides):
    (file := adapter.with_name("config.toml")).write_text(f'model.path = "./{adapter.name}"')
    return load_config(file, list(overrides))


@pytest.mark.parametrize(
    ("options", "overrides"),
    [
        ({}, ["learner.lora_rank=4", 'learner.lora_targets=["mlp.down_proj", "q_proj"]']),
        (dict(r=3, use_rslora=True, target_modules="all-linear"), []),
        (dict(target_modules=r".*\.1\..*v_proj"), ["learner.lora_alpha=64"]),
    ],
    ids=["plain", "rslora", "one-layer-and-another-alpha"],
)
def test_pefts_adapter_is_where_training_starts(tiny_model, tmp_path, options, overrides):
    adapter = write_adapter(tiny_model, tmp_path / "adapter", **options)
    config = config_of(adapter, *overrides)
    Trainer(config).export(tmp_path / "merged")
    ours = parameters(plain_model(tmp_path / "merged"))
    theirs = PeftModel.from_pretrained(plain_model(tiny_model), adapter).merge_and_unload()
    torch.testing.assert_close(ours, parameters(theirs))
    assert distance(ours, parameters(plain_model(tiny_model))) > 0.01
    (tmp_path / "saved.toml").write_text(to_toml(config))
    assert load_config(tmp_path / "saved.toml") == config


def test_our_own_export_goes_on_with_its_template_and_is_the_reference(tmp_path):
    base = write_family("qwen3_moe", tmp_path / "base")
    config = config_for(base, lora_rank=3, lora_targets=["q_proj", "experts"], lr=1e-2)
    first = Trainer(with_settings(config, {"model.chat_template": "{{ messages[0].content }}!"}))
    first.step(share_of(first, GROUPS))
    first.export(tmp_path / "adapter", merged=False)
    config = config_of(tmp_path / "adapter", "learner.kl_coef=0.1", "learner.lr=1e-2")
    second = Trainer(config)
    ours, theirs = (each.policy.adapter.tensors() for each in (second, first))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    before, after = (second.step(share_of(second, GROUPS)) for _ in range(2))
    assert before["kl"] < 1e-9 < 1e-4 < after["kl"]
    assert Chat(config.model).text("hello", None) == "hello!"


@pytest.mark.parametrize(
    ("options", "setting", "words"),
    [
        (dict(use_dora=True), "run.seed=0", "use_dora"),
        (dict(rank_pattern={"q_proj": 2}), "run.seed=0", "rank_pattern"),
        (dict(modules_to_save=["lm_head"]), "run.seed=0", "modules_to_save"),
        (dict(target_modules=["lm_head"]), "run.seed=0", "has base_model.model.lm_head"),
        ({}, "learner.lora_rank=8", "lora_rank = 4"),
        ({}, "learner.lora_rank=0", "lora_rank = 4"),
        ({}, 'learner.lora_targets=["q_proj"]', "lora_targets"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_what_cannot_go_on_is_refused_by_name(tiny_model, tmp_path, options, setting, words):
    with pytest.raises(InputError, match=words):
        config_of(write_adapter(tiny_model, tmp_path / "adapter", **options), setting)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_adapter_is_refused(tiny_model, tmp_path, name):
    file = write_adapter(tiny_model, tmp_path / "adapter") / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"Cannot read the adapter's .*{name}"):
        config_of(file.parent)


def test_a_base_that_has_moved_is_named_and_must_suit(tiny_model, tmp_path):
    adapter = write_adapter(shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "adapter")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"is not here\. Set model\.path"):
        config_of(adapter)
    config = config_of(moved, "model.adapter=adapter")
    assert (config.model.adapter, config.learner.lora_rank) == (str(adapter), 4)
    with pytest.raises(InputError, match="does not suit"):
        Trainer(config_of(write_model(tmp_path / "narrow", "llama"), "model.adapter=adapter"))
    options = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(options | {"base_model_name_or_path": "moved"}))
    assert config_of(adapter).model == config.model
    file.write_text(json.dumps(options | {"base_model_name_or_path": "a/b", "revision": "v1"}))
    assert (config_of(adapter).model.path, config_of(adapter).model.revision) == ("a/b", "v1")


def test_a_replaced_adapter_is_refused_before_the_first_checkpoint(tiny_model, tmp_path):
    config = config_of(adapter := write_adapter(tiny_model, tmp_path / "adapter"))
    config.folder.mkdir(parents=True)
    Progress(config, "train")
    file = adapter / "adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)
    with pytest.raises(InputError, match="is not the one that this run began with"):
        Progress(config, "train")


@pytest.mark.long
def test_controllers_serve_it_and_load_no_state_onto_other_weights(
    tiny_model, other_model, tmp_path
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    adapter = write_adapter(base, tmp_path / "adapter", lora_alpha=16, use_rslora=True)
    config = tiny_config(tmp_path, adapter, learner={"filter_zero_variance": False})
    with rollstream.RolloutController(config) as rollouts:
        rollouts.submit([{"prompt": f"{n} 2 3", "answer": str(n)} for n in range(8)])
        batch = rollouts.wait(8)
        with rollstream.TrainController(rollouts) as trainer:
            assert trainer.forward_backward(batch)["logprob_gap"] < 1e-4
            trainer.optim_step()
            trainer.publish()
            trainer.save_state(tmp_path / "state")
    shutil.copy(other_model / "model.safetensors", base)
    with (
        rollstream.TrainController(config) as trainer,
        pytest.raises(InputError, match="not those"),
    ):
        trainer.load_state(tmp_path / "state")


@pytest.mark.long
def test_eval_scores_the_adapter_and_not_its_base(tiny_run, tiny_model, tmp_path):
    adapter = write_adapter(tiny_model, tmp_path / "adapter", lora_alpha=64)
    prompts = torch.arange(2, 12)[:, None]
    models = plain_model(tiny_model), PeftModel.from_pretrained(plain_model(tiny_model), adapter)
    plain, adapted = (each(prompts).logits[:, -1].argmax(-1).tolist() for each in models)
    rows = [
        json.dumps({"prompt": str(digit), "answer": str(token - 2)})
        for digit, token in enumerate(adapted)
        if token >= 2 and token != plain[digit]
    ]
    (tmp_path / "eval.jsonl").write_text("\n".join(rows))
    sections = {"data": {"eval": [str(tmp_path / "eval.jsonl")]}, "eval": {"temperature": 0}}
    result = json.loads(tiny_run(model={"path": str(adapter)}, **sections).call("eval").stdout)
    assert (result["model"], result["reward_mean"]) == (str(adapter), 1) and rows
