"""Rollstream as users install it, run from an empty folder outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.runs import read_jsonl

ROOT = Path(__file__).parents[2]


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, args)], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_the_quick_start(source, tmp_path):
    """One step of it, with its own model."""
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # The dependencies are borrowed. A plain path runs no .pth file, so the checkout stays unseen.
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    package = f"git+file://{ROOT}"
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    pip("--python", python, "install", "--no-deps", package)
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])

    project = shutil.copytree(ROOT / "examples/quickstart", tmp_path / "project")
    settings = ["run.dir=run", "run.steps=1", "data.eval=[]", "inference.engine=embedded"]
    settings += [
        "learner.groups_per_step=1",
        "learner.run_ahead=0",
    ]
    command = [
        tmp_path / "env/bin/rollstream",
        "train",
        "config.toml",
        *(f"--set={each}" for each in settings),
    ]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert read_jsonl(project / "run/metrics.jsonl")[0]["logprob_gap"] < 1e-3
    assert (project / "run/model/model.safetensors").exists()
    assert (packages / "rollstream/dashboard/static/main.js").exists()
    where = subprocess.check_output(
        [python, "-c", "import workers; print(workers)"], cwd=project, text=True
    )
    assert str(packages) in where
    shutil.rmtree(project)
