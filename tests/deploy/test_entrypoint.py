import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.manual import ROOT
from tests.support.needs import missing

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the containers' scripts need Linux"
)


@pytest.fixture
def container():
    """Unlike pytest's own folders, it is open to other users."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "deploy", folder / "deploy")
        for each in ("project", "cache", "bin"):
            (folder / each).mkdir()
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        # The image has no virtual environment, in which pip would refuse --user.
        (folder / "bin/python3").symlink_to(Path(sys.executable).resolve())
        yield folder


def enter(container, *command):
    return subprocess.run(
        ["sh", container / "deploy/entrypoint.sh", *command],
        cwd=container / "project",
        env={
            "HOME": str(container / "cache"),
            "PATH": f"{container / 'bin'}:{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "PIP_BREAK_SYSTEM_PACKAGES": "1",
        },
        capture_output=True,
        text=True,
    )


def write_wheel(folder, version):
    info = f"extra-{version}.dist-info"
    with zipfile.ZipFile(folder / f"extra-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", f"print({version})")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: extra\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return Path(wheel.filename)


def test_outputs_and_the_cache_belong_to_the_owner_of_the_project(container):
    if os.getuid():
        missing("root, to change user")
    os.chown(container / "project", 4321, 8765)
    (container / "cache/models").mkdir()
    done = enter(container, "sh", "-c", 'touch output "$HOME/models/new" && id -G')
    assert done.stdout == "8765\n", done.stderr
    for file in ("project/output", "cache/models/new"):
        found = (container / file).stat()
        assert (found.st_uid, found.st_gid) == (4321, 8765)


def test_requirements_are_installed_once_and_again_when_they_change(container):
    project = container / "project"
    for version in (1, 2):
        wheel = write_wheel(project, version)
        (project / "requirements.txt").write_text(wheel.name)
        for _ in range(2):
            done = enter(container, "python3", "-c", "import extra")
            assert done.stdout == f"{version}\n", done.stderr
            wheel.unlink(missing_ok=True)


def test_a_requirement_that_cannot_be_installed_stops_every_start(container):
    (container / "project/requirements.txt").write_text("absent-1-py3-none-any.whl")
    for _ in range(2):
        done = enter(container, "echo", "started")
        assert done.returncode and not done.stdout
        assert "absent-1" in done.stderr
