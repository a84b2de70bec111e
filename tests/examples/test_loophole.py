"""A tiny model learns a loophole, `rescore` finds the step, and a branch learns the real task."""

import re
import shutil
from statistics import fmean

import pytest

from tests.support.manual import ROOT, shell, shown
from tests.support.runs import read_jsonl


def share(run, steps, times):
    """Of these steps' replies, those that say the answer so many times."""
    lines = [line for n in steps for line in read_jsonl(run / f"rollouts/step-{n:06d}.jsonl")]
    return fmean(line["completion"].split().count(line["answer"]) == times for line in lines)


@pytest.mark.long
def test_the_branch_from_before_the_loophole_learns_the_real_task(tmp_path):
    ignored = shutil.ignore_patterns("runs", "prepared")
    example = shutil.copytree(
        ROOT / "examples/loophole", tmp_path / "examples/loophole", ignore=ignored
    )
    shell(shown("python examples/loophole/prepare.py"), tmp_path)
    shell(shown("rollstream train examples/loophole"), tmp_path)
    [run] = tmp_path.glob("**/runs/loophole")
    last = [line["step"] for line in read_jsonl(run / "metrics.jsonl")[-8:]]
    assert share(run, last, 2) > 0.6

    report = shell(shown("rollstream rescore examples/loophole"), tmp_path)
    step = int(re.search(r"part at step (\d+)", report)[1])
    assert max(share(run, [each], 2) for each in range(1, step)) < 0.2, report

    shell(report.splitlines()[-1], example)
    [branch] = run.parent.glob("loophole-from-*")
    assert step - 2 < read_jsonl(branch / "metrics.jsonl")[0]["step"] <= step
    assert share(branch, last, 1) > 0.55 and share(branch, last, 2) < 0.2
