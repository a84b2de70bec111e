"""The learner on images, against each family's own processor and forward pass."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForImageTextToText, AutoProcessor

from rollstream.common.media import decoded, save_images
from rollstream.common.vision import Processor, expanded
from rollstream.learner import packing
from rollstream.learner.batch import pack_share, prepare, prepare_supervised
from rollstream.learner.trainer import Trainer
from rollstream.pipeline.sources import read_rows, to_rows
from rollstream.processes.children import free_port
from rollstream.rollout.chat.renderer import Chat
from rollstream.rollout.chat.supervised import SftExampleBuilder
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import packed
from rollstream.state.jsonl import append_lines
from tests.learner.reference import VERSION, config_for, distance
from tests.learner.seeing import (
    GROUPS,
    TALL,
    WIDE,
    branching,
    gradient_of,
    logged,
    plain_gradient,
    plain_logprobs,
    seeing_config,
)
from tests.support.vision import FAMILIES, IMAGE

TOWER = re.compile("visual|vision_tower|projector")


def without_tower(tensors):
    return {name: each for name, each in tensors.items() if not TOWER.search(name)}


def step(trainer, groups):
    settings = trainer._config.learner
    return trainer.step(pack_share(prepare(groups, VERSION, settings, 1, trainer.packs).plans[0]))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_the_models_own_however_the_batch_is_packed(vision_model, family):
    path = vision_model(family)
    trainer, groups = Trainer(seeing_config(path, train_tower=True)), logged(path)
    expected = plain_gradient(path, groups)
    assert max(each.norm() for name, each in expected.items() if TOWER.search(name)) > 1e-3
    assert trainer.packs
    gradient, [micro] = gradient_of(trainer, groups)
    assert distance(gradient, expected) < 1e-4
    # Two for the first two groups together, and the last one's two shared and two own.
    assert len(micro.media) == 6

    trainer.configure(seeing_config(path, pack_tokens=20))
    gradient, micros = gradient_of(trainer, groups)
    assert len(micros) > 2 and distance(gradient, expected) < 1e-4
    trainer.policy.set_packing(False)
    trainer.packs = False
    assert distance(gradient_of(trainer, groups)[0], expected) < 1e-4


@pytest.mark.parametrize(("seed", "family"), list(enumerate(FAMILIES)))
def test_a_tree_with_images_trains_as_its_sequences_alone(vision_model, monkeypatch, seed, family):
    path = vision_model(family)
    trainer, groups = Trainer(seeing_config(path, train_tower=True)), branching(path, seed)
    expected = plain_gradient(path, groups)
    segments = [part for each in groups[0].trajectories for part in each.segments]
    histories = {tuple(image.hash for image in part.media) for part in segments}
    for most_keys in (8192, 64):
        monkeypatch.setattr(packing, "ATTENTION_BUDGETS", most_keys / 8192)
        gradient, [micro] = gradient_of(trainer, groups)
        assert distance(gradient, expected) < 1e-4
        assert len(micro.media) == len(histories) and len(micro.gather) > 64


def test_an_image_after_the_last_token_in_the_loss_is_left_out(vision_model):
    path = vision_model("qwen3_vl")
    first = [[("{} colour", [WIDE], reply)] for reply in ("red blue", "green")]
    longer = [[*turns, ("tool {}", [TALL], "")] for turns in first]
    trainer = Trainer(seeing_config(path, train_tower=True))
    expected = plain_gradient(path, logged(path, [first]))
    assert distance(gradient_of(trainer, logged(path, [longer]))[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("settings", "moves_tower"),
    [({}, False), ({"train_tower": True}, True), ({"lora_rank": 4}, False)],
)
def test_the_export_has_the_trained_weights_and_loads_with_its_processor(
    vision_model, tmp_path, settings, moves_tower
):
    path = vision_model("llava")
    trainer, groups = Trainer(seeing_config(path, lr=1e-2, **settings)), logged(path)
    step(trainer, groups)
    trainer.export(tmp_path / "llava")
    before, after = (load_file(each / "model.safetensors") for each in (path, tmp_path / "llava"))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert without_tower(dict.fromkeys(changed)) and any(map(TOWER.search, changed)) == moves_tower

    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "llava")
    [[micro]] = list(
        map(pack_share, prepare(groups[:1], VERSION, trainer._config.learner, 1, True).plans)
    )
    expected = [
        plain_logprobs(model, tmp_path / "llava", t.segments[0]) for t in groups[0].trajectories
    ]
    ours, _ = trainer.policy(micro, trainer._config.rollout.temperature)
    ours = ours[micro.episodes.argsort(kind="stable")]
    torch.testing.assert_close(ours.double(), torch.cat(expected), atol=1e-4, rtol=0)
    messages = [{"role": "user", "content": [{"type": "image", "image": decoded(WIDE)}]}]
    processor = AutoProcessor.from_pretrained(tmp_path / "llava")
    assert processor.apply_chat_template(messages, tokenize=True)[0].count(IMAGE) == 4


def test_bfloat16_and_recomputed_activations_give_the_gradient_to_rounding(vision_model):
    path = vision_model("qwen3_vl")
    config = seeing_config(path, train_tower=True, activation_checkpointing=True)
    trainer = Trainer(replace(config, model=replace(config.model, dtype="bfloat16")))
    groups = logged(path)
    assert 1e-4 < distance(gradient_of(trainer, groups)[0], plain_gradient(path, groups)) < 0.1


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_supervised_rows_with_and_without_images_get_the_models_own_loss(vision_model, family):
    path = vision_model(family)
    config = seeing_config(path)
    talk = ["<image> colour", "red", "again <image>", "green blue"]
    messages = [
        {"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, talk, strict=True)
    ]
    records = [
        {"messages": messages, "images": [WIDE, TALL]},
        {"prompt": "colour", "answer": "red"},
    ]
    rows, examples = to_rows(records, config.data, keep_reply=True), SftExampleBuilder(config.model)
    made = [each for row in rows for each in examples.of(row, "Row")]
    batch = prepare_supervised(made, config.learner, 1, True)
    # Each reply's words, and its end.
    assert batch.metrics["trained_tokens"] == 2 + 3 + 2
    model = AutoModelForImageTextToText.from_pretrained(path)
    expected = -torch.cat(
        [plain_logprobs(model, path, each, temperature=0) for each in made]
    ).mean()
    assert Trainer(config).forward_backward(pack_share(batch.plans[0]))["loss"] == pytest.approx(
        expected.item(), abs=1e-5
    )


def test_a_saved_rollout_is_trained_with_the_images_that_its_run_kept(vision_model, tmp_path):
    config = seeing_config(vision_model("qwen3_vl"))
    record = {"prompt": "<image> colour", "completion": "red", "images": [WIDE]}
    [row] = to_rows([record], config.data, keep_reply=True)
    line = {"task_id": "a", "step": 1, "outcome": "held_out", "prompt": row.prompt}
    append_lines(file := tmp_path / "eval" / "step.jsonl", [line | {"completion": "red"}])
    with pytest.raises(InputError, match="is missing"):
        list(read_rows([str(file)], config.data, keep_reply=True))
    save_images(tmp_path / "rollouts" / "images", row.images)
    [saved] = read_rows([str(file)], config.data, keep_reply=True)
    examples = SftExampleBuilder(config.model)
    assert examples.of(saved, "Line") == examples.of(row, "Row")


def test_a_prompt_begins_as_the_processor_begins_it(vision_model, tmp_path):
    """LLaVA's template writes no BOS, and its processor has the tokenizer add one."""
    path = shutil.copytree(vision_model("llava"), tmp_path / "llava")
    tokenizer = Tokenizer.from_file(file := str(path / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing("<spare> $A", special_tokens=[("<spare>", 4)])
    tokenizer.save(file)
    asked = [{"type": "image", "image": decoded(WIDE)}, {"type": "text", "text": "colour"}]
    [expected] = AutoProcessor.from_pretrained(path).apply_chat_template(
        [{"role": "user", "content": asked}], tokenize=True, add_generation_prompt=True
    )
    assert expected[0] == 4

    config = seeing_config(path)
    [row] = to_rows([{"prompt": "colour", "image": WIDE, "answer": "red"}], config.data)
    short = Chat(config.model).render(row.prompt)
    assert expanded(short, Processor(str(path)).expansions(short, [WIDE]))[0] == expected
    [example] = SftExampleBuilder(config.model).of(row, "Row")
    assert example.token_ids[: 4 * example.start] == packed("i", expected)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_reference_sees_the_images(vision_model, lora_rank):
    path = vision_model("qwen3_vl")
    trainer = Trainer(seeing_config(path, kl_coef=0.1, lr=1e-2, lora_rank=lora_rank))
    groups = logged(path)[:1]
    step(trainer, groups)
    model = AutoModelForImageTextToText.from_pretrained(path)
    expected = [plain_logprobs(model, path, each.segments[0]) for each in groups[0].trajectories]
    [[micro]] = list(
        map(pack_share, prepare(groups, VERSION, trainer._config.learner, 1, True).plans)
    )
    found = trainer._gradients._reference_logprobs(micro, trainer._config.rollout.temperature)
    torch.testing.assert_close(found.double(), torch.cat(expected), atol=1e-4, rtol=0)


def test_images_that_the_learner_cannot_see_as_the_server_did_stop_it(vision_model):
    path = vision_model("qwen3_vl")
    groups = logged(path, GROUPS[:1])
    with pytest.raises(InputError, match=r"model\.images"):
        step(Trainer(config_for(path)), groups)
    for each in groups[0].trajectories:
        each.segments[0].media = [replace(each.segments[0].media[0], data=TALL)]
    with pytest.raises(InputError, match="gives 8 tokens for images that a server gave 6"):
        step(Trainer(seeing_config(path)), groups)


@pytest.mark.long
def test_a_rank_without_an_image_keeps_step_with_one_that_has_one(vision_model, pytestconfig):
    path = vision_model("qwen3_vl")
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.learner.seeing", path],
            env=os.environ | group | {"RANK": rank, "CUDA_VISIBLE_DEVICES": ""},
            cwd=pytestconfig.rootpath,
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    (first, groups), (second, _) = (
        torch.load(path / f"rank{r}.pt", weights_only=False) for r in "01"
    )
    assert sorted([first[True][1], second[True][1]]) == [0, 1]
    expected = plain_gradient(path, groups)
    assert distance(first[True][0], expected) < 1e-4
    assert distance(first[False][0], without_tower(expected)) < 1e-4
