"""The blocks that the README and the manual show, for tests that run them."""

import os
import re
import signal
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
ACTIVATED_PATH = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"


def blocks(page, language=None):
    """(language, text) of each fenced block."""
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [each for each in found if language in (None, each[0])]


def commands(*pages):
    """Each on one line, without its comment."""
    text = "".join(text for page in pages for _, text in blocks(page, "sh"))
    lines = re.sub(r"(?:\\|(?<=\|))\n\s*", " ", text).splitlines()
    return [" ".join(line.partition(" #")[0].split()) for line in lines if line]


def shown(start):
    """The first command that starts so. test_manual.py looks for these calls, so spell it out."""
    found = [command for command in commands(*PAGES) if command.startswith(start)]
    assert found, f"No page shows `{start}`."
    return found[0]


def shell(command, folder, **environment):
    """Runs it with this environment activated. Returns its output, and leaves no process."""
    with subprocess.Popen(
        ["bash", "-ec", command],
        cwd=folder,
        env=os.environ | {"PATH": ACTIVATED_PATH} | {k: str(v) for k, v in environment.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            output, errors = process.communicate()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, f"{command}\n{output}{errors}"
    return output
