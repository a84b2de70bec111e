import json
import os
import shutil

import pytest

from rollstream.schemas.errors import InputError, RestartError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.checkpoints import Checkpoint, Checkpoints, read_checkpoint, reading, verify


def commit(folder, step):
    RunFolder(folder).history.touch()
    checkpoint = Checkpoint(run_id="run", step=step, position="0-0", settings={})
    Checkpoints(RunFolder(folder)).commit(checkpoint, keep=2)


def test_a_half_written_checkpoint_is_passed_over_and_two_remain_after_restarts(tmp_path):
    for step in (1, 2, 3):
        commit(tmp_path, step)
        restarted = Checkpoints(RunFolder(tmp_path))
        restarted.run.checkpoint(step + 1).mkdir()
        (restarted.run.checkpoint(step + 1) / "__0_0.distcp").write_bytes(b"half")
        assert restarted.latest().step == step
        restarted.remove_incomplete()
    assert sorted(path.name for path in restarted.folder.iterdir()) == [
        "step-000002",
        "step-000003",
    ]


@pytest.mark.parametrize(("state", "cause"), [('{"format": 3}', "format 3"), ("{", "damaged")])
def test_an_unreadable_checkpoint_is_named(tmp_path, state, cause):
    commit(tmp_path, 1)
    (RunFolder(tmp_path).checkpoint(1) / "state.json").write_text(state)
    with pytest.raises(InputError, match=f"step-000001.*{cause}"):
        Checkpoints(RunFolder(tmp_path)).latest()


def test_a_changed_value_in_the_state_is_refused_and_a_new_layout_is_not(tmp_path):
    checkpoints = Checkpoints(RunFolder(tmp_path))
    settings = {"learner": {"lr": 1e-6, "betas": (0.9, 0.95), "loss": "é.py:f"}}
    written = Checkpoint(run_id="run", step=1, position="17-0", settings=settings)
    checkpoints.commit(written, keep=2)
    checkpoints.keep(1)
    file = checkpoints.run.checkpoint(1) / "state.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()), indent=2, sort_keys=True))
    assert checkpoints.latest().is_kept
    file.write_text(file.read_text().replace("17-0", "19-0"))
    with pytest.raises(InputError, match=r"state.json is not as it was written"):
        checkpoints.latest()


def test_rotation_spares_kept_and_best_checkpoints_and_the_users_files(tmp_path):
    run = RunFolder(tmp_path)
    checkpoints = Checkpoints(run)
    for step in range(1, 7):
        checkpoint = Checkpoint(run_id="run", step=step, settings={}, is_kept=step == 2)
        checkpoints.commit(checkpoint, keep=1, best=[4])
        if step == 1:
            shutil.copytree(run.checkpoint(1), run.checkpoints / "step-000001-backup")
            (run.checkpoint(1) / "notes.txt").write_text("mine")
    checkpoints.remove_incomplete()
    assert checkpoints.steps() == [2, 4, 6]
    assert [file.name for file in run.checkpoint(1).iterdir()] == ["notes.txt"]
    assert (run.checkpoints / "step-000001-backup/state.json").exists()


def test_a_history_that_was_cut_while_the_run_was_live_never_enters_a_checkpoint(tmp_path):
    run, checkpoint = RunFolder(tmp_path), Checkpoint(run_id="run", settings={})
    run.history.write_text("first\nsecond\n")
    Checkpoints(run).commit(checkpoint, keep=1)
    run.history.write_text("first\nthird\nfourth\n")
    checkpoint.step = 1
    with pytest.raises(RestartError, match="going back to the checkpoint"):
        Checkpoints(run).commit(checkpoint, keep=1)
    assert Checkpoints(run).steps() == [0]


def keep_every_step(run, steps):
    """Returns the history at each step."""
    histories = {}
    for step in steps:
        with run.history.open("a") as history:
            history.write(f"{step:999}\n")
        histories[step] = run.history.read_bytes()
        checkpoint = Checkpoint(run_id="run", step=step, settings={}, is_kept=True)
        Checkpoints(run).commit(checkpoint, keep=2)
    return histories


def test_kept_checkpoints_take_linear_room_and_each_is_whole_wherever_it_is_copied(tmp_path):
    run = RunFolder(tmp_path)
    histories = keep_every_step(run, range(1, 41))
    files = [each.stat() for each in run.checkpoints.glob("*/history.jsonl")]
    assert sum({each.st_ino: each.st_size for each in files}.values()) < 3 * len(histories[40])
    copies = [shutil.copytree(run.checkpoint(n), tmp_path / f"copy-{n}") for n in histories]
    shutil.rmtree(run.checkpoints)
    run.history.unlink()
    assert [verify(each, read_checkpoint(each)) for each in copies] == list(histories.values())


def test_a_damaged_history_spreads_to_no_other_checkpoint(tmp_path):
    run = RunFolder(tmp_path)
    histories = keep_every_step(run, range(1, 6))
    (run.checkpoint(4) / "history.jsonl").write_bytes(b"x" * 4000)
    histories |= keep_every_step(run, [6, 7])
    for step in (1, 2, 3, 5, 6, 7):
        folder = run.checkpoint(step)
        assert verify(folder, read_checkpoint(folder)) == histories[step]


def test_checkpoints_are_whole_on_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    run = RunFolder(tmp_path)
    for step, history in keep_every_step(run, range(1, 6)).items():
        assert verify(run.checkpoint(step), read_checkpoint(run.checkpoint(step))) == history


def test_a_checkpoint_that_is_being_read_is_removed_only_afterwards(tmp_path):
    run = RunFolder(tmp_path)
    commit(tmp_path, 1)
    with reading(run.checkpoint(1)):
        commit(tmp_path, 2)
        commit(tmp_path, 3)
        assert Checkpoints(run).steps() == [1, 2, 3]
    commit(tmp_path, 4)
    assert Checkpoints(run).steps() == [3, 4]


def test_what_the_user_has_put_among_the_checkpoints_is_never_removed(tmp_path):
    run, other = RunFolder(tmp_path), RunFolder(tmp_path / "other")
    commit(tmp_path, 1)
    backup = run.checkpoint(1).rename(tmp_path / "backup")
    run.checkpoint(1).symlink_to(backup)
    Checkpoints(other).commit(Checkpoint(run_id="another", step=2, settings={}), keep=1)
    other.checkpoint(2).rename(run.checkpoint(2))
    shutil.copytree(backup, run.checkpoint(3))
    run.checkpoint(4).mkdir()
    (run.checkpoint(4) / "__0_0.distcp").write_bytes(b"weights whose state.json is lost")
    before = [each for each in tmp_path.glob("checkpoints/*/*") if each.is_file()]
    for step in (5, 6, 7):
        commit(tmp_path, step)
    Checkpoints(run).remove_incomplete()
    assert len(before) == 7 and all(each.is_file() for each in before)


def test_a_removal_that_a_crash_cut_short_is_finished(tmp_path):
    run = RunFolder(tmp_path)
    commit(tmp_path, 1)
    commit(tmp_path, 2)
    (run.checkpoint(1) / "state.json").rename(run.checkpoint(1) / "state.json.removed")
    Checkpoints(run).remove_incomplete()
    assert not run.checkpoint(1).exists()
