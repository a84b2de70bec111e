"""What the README and the manual show must work as shown, here with the tiny model.

Commands that need several machines are only parsed. tests/deploy runs their like, and `make demo`
is test_package's quick start.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

from rollstream.cli import parser
from schemas.loading import load_config
from tests.support.tiny import write_copy_task
from workers.learning.resume import FIXED

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in pages
        for number, text in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


def commands(pages):
    lines = [line for block in blocks("sh", pages) for line in block.values[0].splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line.startswith("rollstream ")]


def fill_in(folder, model):
    """Edits the starter config as the README tells its reader to."""
    file = folder / "config.toml"
    tables = tomllib.loads(file.read_text())
    tables["run"]["steps"] = 2
    tables["model"] = {"path": str(model), "max_length": 64}
    tables["data"] = {"train": ["train.jsonl"], "eval": ["eval.jsonl"]}
    tables["reward"]["fn"] = "exact"
    tables["rollout"]["max_tokens"] = 1
    tables["learner"]["groups_per_step"] = 4
    tables["inference"]["engine"] = "embedded"
    file.write_text(tomli_w.dumps(tables))
    for seed, name in enumerate(["train", "eval", "more"]):
        write_copy_task(folder / f"{name}.jsonl", 8 if name == "eval" else 200, seed)


def run_in(folder, *command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def test_the_commands_run_one_after_another(tmp_path, tiny_model):
    shown = commands([page for page in PAGES if page.stem != "deployment"])
    assert len(shown) > 10
    for command in shown:
        run_in(tmp_path, *command)
        if command[1] == "init":
            fill_in(tmp_path, tiny_model)
    for folder in ("runs/config/model", "runs/warm-up/model", "exported"):
        assert (tmp_path / folder / "model.safetensors").exists()


@pytest.mark.parametrize("command", commands([ROOT / "docs/deployment.md"]), ids=" ".join)
def test_a_command_for_several_machines_is_understood(command, tmp_path):
    (tmp_path / "run.toml").write_text(
        'model.path = "a/b"\nlearner = {nodes = 2, rendezvous = "a:1"}'
    )
    load_config(tmp_path / "run.toml", parser().parse_args(command[1:]).set)


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_snippet_runs(code, tmp_path, tiny_model):
    (tmp_path / "config.toml").write_text((ROOT / "rollstream/starter.toml").read_text())
    fill_in(tmp_path, tiny_model)
    run_in(tmp_path, sys.executable, "-c", code)


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_config_snippet_loads(text, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    load_config(tmp_path / "config.toml", ["model.path=a/b"])


@pytest.mark.parametrize(
    "config", sorted(ROOT.glob("examples/**/*.toml")), ids=lambda path: path.parent.name
)
def test_an_example_config_loads(config):
    load_config(config)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_configuration_page_is_current():
    generated = run_in(ROOT, sys.executable, "docs/configuration.py")
    assert generated == (ROOT / "docs/configuration.md").read_text(), "Run `make docs`."


def test_the_settings_that_are_fixed_on_resume_are_all_listed():
    listed = (
        (ROOT / "docs/reliability.md").read_text().partition("cannot change")[2].split("\n\n")[0]
    )
    names = {name.rpartition(".")[2] for name in re.findall("`(.+?)`", listed)}
    assert names == {key for keys in FIXED.values() for key in keys}
