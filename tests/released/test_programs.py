"""Programs, configs and command lines that were written for release 0.1.0 still work.

The programs are in project/. surface.tar.gz has that release's example configs, and what
surface.py found when it used that release.
"""

import json
import shutil
import subprocess
import tomllib
from contextlib import closing

import pytest

import rollstream
from tests.released import surface
from tests.support.runs import ROLLSTREAM, Run

# CHANGELOG.md has each with its upgrade step. An unset `reward.fn` is still `math`.
NEW_DEFAULTS = {
    "reward.fn": ("math", ""),
    "learner.max_staleness": (8, None),
    "eval.samples": (1, None),
    "learner.keep_checkpoints": (2, None),
}
# They trade memory for time and change no result, so an unset one may be left for us to choose.
MAY_BE_CHOSEN = ("activation_checkpointing", "offload_optimizer")


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(surface.HERE / "surface.tar.gz", folder)
    return folder


@pytest.fixture(scope="module")
def released(configs):
    return json.loads((configs / "expected/results.json").read_text())


@pytest.fixture
def project(tmp_path, tiny_model):
    config = surface.copy_project(tmp_path / "project", tiny_model)
    # The changelog's step for a loss that takes the entropy as a constant.
    own = config.with_name("mine.py")
    own.write_text(own.read_text().replace("entropy):", "entropy.detach()):"))
    with closing(Run(config, config.with_name("run"))) as run:
        yield run


def missing_fields(outputs, released):
    return [
        name + field
        for name, output in outputs.items()
        for field in sorted(set(released["fields"][name]) - surface.fields(output))
    ]


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def has(found, expected):
    if isinstance(found, dict) and isinstance(expected, dict) and expected:
        return all(key in found and has(found[key], expected[key]) for key in expected)
    return found == expected


def test_every_config_loads_and_every_key_and_default_means_the_same(configs, released):
    assert len(released["configs"]) == 11
    for name, expected in released["configs"].items():
        found = surface.settings(configs / name, configs)
        written = tomllib.loads((configs / name).read_text()).get("learner", {})
        for key in MAY_BE_CHOSEN:
            if key not in written and found[f"learner.{key}"] is None:
                found[f"learner.{key}"] = False
        if expected["inference.tensor_parallel"] == 1 and not found["inference.tensor_parallel"]:
            found["inference.tensor_parallel"] = 1
        for key, (before, now) in NEW_DEFAULTS.items():
            if (expected[key], found[key]) == (before, now):
                found[key] = before
        assert [key for key in expected if not has(found[key], expected[key])] == [], name


def test_every_choice_of_a_key_is_accepted(configs, released):
    switched_off = [f"learner.{key}=false" for key in MAY_BE_CHOSEN]
    for override in released["choices"] + switched_off:
        key, _, value = override.partition("=")
        section, name = key.split(".")
        config = rollstream.load_config(configs / "defaults.toml", [override])
        assert getattr(getattr(config, section), name) == (False if value == "false" else value)


def test_every_name_is_exported_and_takes_the_same_arguments(released):
    assert set(released["names"]) <= set(rollstream.__all__)
    assert all(getattr(rollstream, name) for name in released["names"])
    for name, expected in released["parameters"].items():
        found = surface.parameters(name)
        added = [each for each in found if each not in expected]
        assert [each for each in found if each in expected] == expected, name
        assert all(len(each) == 3 for each in added), f"{name} has a new required parameter"
        positional = [each for each in expected if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert found[: len(positional)] == positional, name


@pytest.mark.long
def test_a_program_steers_a_run_whose_outputs_have_every_field(project, released):
    outputs = surface.outputs_of_a_run(project)
    assert missing_fields(outputs, released) == []
    for line in outputs["metrics.jsonl"]:
        noted = [line["stats"][name] for name in ("replies", "in_reward", "in_loss", "in_trl")]
        assert noted == [2, 2, 3, 4] and line["rewards"]["own/part"] == 5 and line["grad_norm"] > 0
    assert [(line["step"], line["prompts"]) for line in outputs["eval.jsonl"]] == [(0, 2), (2, 2)]
    assert [outputs["audit"][key] for key in ("enqueued", "trained", "failed")] == [5, 4, 1]

    [failed] = json_lines(project.call("requeue", "--dry-run"))
    assert "this row fails" in failed["reason"]
    project.call("requeue", failed["task_id"])
    assert project.audit()["pending"] == 1


@pytest.mark.long
def test_a_program_drives_the_controllers_with_every_kind_of_workflow(project, released):
    returned = surface.run_program(project, "own_loop.py")
    assert len(returned) == 3 and missing_fields(returned, released) == []


def test_the_commands_that_need_no_model_take_their_flags(project):
    rows = project.config.with_name("rows.jsonl")
    rows.write_text('{"prompt": "1 2", "answer": "1", "level": 3, "completion": "1"}\n')
    [scored] = json_lines(project.call("score", f"digits={rows}"))
    assert scored["reward"] == pytest.approx(1.7) and scored["rewards"]["exact"] == 1

    rows.write_text('{"prompt": "1 2", "answer": "1", "level": 3}\n{"prompt": ""}\n')
    flags = (rows, "--epochs", 2, "--skip-invalid")
    row = {"prompt": "1 2", "answer": "1", "extra": {"level": 3}, "source": "rows"}
    listed = json_lines(project.call("enqueue", *flags, "--dry-run"))
    assert len(listed) == 2 and has(listed[0], row)
    project.call("enqueue", *flags, "--close")
    assert project.audit()["pending"] == 2

    subprocess.run([*ROLLSTREAM, "init"], cwd=rows.parent, check=True)
    assert rollstream.load_config(rows.with_name("rollstream.toml")).model.path


@pytest.mark.parametrize(
    "line",
    [
        "check absent.toml",
        "train absent.toml --fresh",
        "sft absent.toml --fresh",
        "serve absent.toml",
        "learner absent.toml",
        "worker rollout absent.toml",
        "worker scorer absent.toml",
    ],
)
def test_the_other_command_lines_get_as_far_as_their_config(line, tmp_path):
    command = [*ROLLSTREAM, *line.split(), "--set", "run.seed=1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "Cannot read the config" in done.stderr
