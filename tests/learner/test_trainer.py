import errno
import json
import os

import msgspec
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from rollstream.learner.trainer import Trainer
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.exports import ExportFormat
from tests.learner.models import write_model
from tests.learner.reference import (
    config_for,
    distance,
    flat,
    group,
    parameters,
    plain_backward,
    plain_model,
    random_groups,
    segment,
    share_of,
    snapshot_of,
)


def train(trainer, seed):
    return trainer.step(share_of(trainer, random_groups(seed), 30))


def weights_of(trainer):
    return flat(parameters(trainer.policy.model))


@pytest.mark.parametrize("offload", [False, True])
def test_updates_match_torch_adamw_under_changing_settings(tiny_model, offload):
    trainer = Trainer(config_for(tiny_model, offload_optimizer=offload))
    model = plain_model(tiny_model)
    start = parameters(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for seed, (lr, limit) in enumerate([(1e-3, 0.1), (3e-3, 100.0), (2e-3, 1.0)]):
        settings = dict(lr=lr, betas=(0.8, 0.9), weight_decay=0.1)
        trainer.configure(config_for(tiny_model, max_grad_norm=limit, **settings))
        assert train(trainer, seed)["lr"] == lr
        optimizer.param_groups[0].update(settings)
        plain_backward(model, random_groups(seed))
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        optimizer.zero_grad()
    ours, expected = (
        {name: tensor - start[name] for name, tensor in parameters(each).items()}
        for each in (trainer.policy.model, model)
    )
    assert distance(ours, expected) < 2e-3


def test_small_updates_add_up_under_bfloat16_compute(tiny_model):
    trainer = Trainer(config_for(tiny_model, "bfloat16", lr=1e-6))
    share = share_of(trainer, [group([[segment([2], [3])], [segment([2], [4])]], [1, 0])])
    for _ in range(100):
        trainer.step(share)
    moved = (parameters(trainer.policy.model)["model.norm.weight"] - 1).abs().median()
    assert moved == pytest.approx(1e-4, rel=0.1)


def test_skipped_steps_leave_no_trace(tiny_model):
    trainer, undisturbed = Trainer(config_for(tiny_model)), Trainer(config_for(tiny_model))
    train(trainer, 0)
    assert trainer.step([])["skipped"] == "no tokens in the loss"
    overflowing = group([[segment([2], [3], logprobs=-500)], [segment([2], [4])]], [0, 1])
    result = trainer.step(share_of(trainer, [overflowing]))
    assert result["skipped"] == "the gradient is not finite"
    assert msgspec.json.decode(msgspec.json.encode(result))["grad_norm"] is None
    assert train(trainer, 1)["skipped"] == ""
    train(undisturbed, 0)
    train(undisturbed, 1)
    assert weights_of(trainer).equal(weights_of(undisturbed))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resumed_training_equals_uninterrupted_bit_for_bit(tmp_path, dtype):
    config = config_for(write_model(tmp_path, "llama", attention_dropout=0.5), dtype)
    first, second = Trainer(config), Trainer(config)
    train(first, 0)
    first.save(tmp_path / "checkpoint")
    train(second, 7)
    second.load(tmp_path / "checkpoint")
    assert train(first, 1)["loss"] == train(second, 1)["loss"]
    assert weights_of(first).equal(weights_of(second))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_is_an_os_error(tiny_model, tmp_path):
    (tmp_path / "__0_0.distcp").symlink_to("/dev/full")
    with pytest.raises(OSError) as caught:
        Trainer(config_for(tiny_model)).save(tmp_path)
    assert caught.value.errno == errno.ENOSPC


def test_checkpoint_of_another_model_is_refused(tiny_model, tmp_path):
    Trainer(config_for(write_model(tmp_path, "qwen3"))).save(tmp_path / "checkpoint")
    with pytest.raises(RollstreamError, match="another model"):
        Trainer(config_for(tiny_model)).load(tmp_path / "checkpoint")


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "mixtral", "glm4_moe"])
def test_snapshot_holds_what_the_model_file_holds(tmp_path, kind):
    """Tied, untied, with fused and renamed experts, and with a persistent buffer."""
    stored = load_file(write_model(tmp_path, kind) / "model.safetensors")
    trainer = Trainer(config_for(tmp_path, activation_checkpointing=True))
    trainer.save(tmp_path / "start")
    torch.testing.assert_close(snapshot_of(trainer), stored, rtol=0, atol=0)

    train(trainer, 0)
    trained = snapshot_of(trainer)
    assert not flat(trained).equal(flat(stored))
    trainer.export(tmp_path / "export")
    assert flat(load_file(tmp_path / "export/model.safetensors")).equal(flat(trained))
    assert flat(parameters(plain_model(tmp_path / "export"))).equal(weights_of(trainer))

    trainer.load(tmp_path / "start")
    torch.testing.assert_close(snapshot_of(trainer), stored, rtol=0, atol=0)


def test_snapshot_has_the_servers_dtype_and_export_has_float32(tiny_model, tmp_path):
    config = config_for(tiny_model, "bfloat16")
    trainer = Trainer(replace(config, model=replace(config.model, chat_template="{{ 1 }}")))
    train(trainer, 0)
    trainer.export(tmp_path)
    master = parameters(trainer.policy.model)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), master, rtol=0, atol=0)
    rounded = {name: tensor.bfloat16() for name, tensor in master.items()}
    torch.testing.assert_close(snapshot_of(trainer), rounded, rtol=0, atol=0)
    assert json.loads(trainer.snapshot_files["config.json"])["dtype"] == "bfloat16"
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == "{{ 1 }}"


def test_export_in_several_files_loads_whole(tmp_path):
    trainer = Trainer(config_for(write_model(tmp_path, "mixtral")))
    trainer.export(tmp_path / "export")
    trainer.export(tmp_path / "export", form=ExportFormat(file_bytes=50_000))
    assert len(list(tmp_path.glob("export/model-0000?-of-0000?.safetensors"))) > 2
    assert not (tmp_path / "export/model.safetensors").exists()
    assert flat(parameters(plain_model(tmp_path / "export"))).equal(weights_of(trainer))


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_every_exported_file_follows_the_umask(tiny_model, tmp_path, umask, mode):
    trainer, before = Trainer(config_for(tiny_model)), os.umask(umask)
    try:
        trainer.export(tmp_path)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {mode}


def test_model_with_missing_weights_is_refused(tmp_path):
    file = write_model(tmp_path, "qwen3") / "model.safetensors"
    save_file({n: t.clone() for n, t in load_file(file).items() if n != "lm_head.weight"}, file)
    with pytest.raises(InputError, match=r"lacks 1 of its weights, such as lm_head\.weight"):
        Trainer(config_for(tmp_path))


def test_running_out_of_memory_names_the_settings(tiny_model):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = Trainer(config_for(tiny_model))
    trainer.policy.layers[1].register_forward_pre_hook(exhaust)
    with pytest.raises(RollstreamError, match=r"pack_tokens.*checkpointing.*offload_optimizer"):
        train(trainer, 0)
