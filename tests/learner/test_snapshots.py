import pytest
import torch
from safetensors.torch import load_file

from learner.snapshots import SnapshotWriter, pinned
from schemas.messages import Label

MANIFEST = [("odd", torch.bfloat16, (3,)), ("wide", torch.float32, (2, 2))]


def writer_in(folder):
    return SnapshotWriter(folder, MANIFEST, "model.safetensors", {"config.json": "{}"})


def write(writer, version):
    with writer.writing(Label(1, version)) as tensors:
        for tensor in tensors.values():
            tensor.fill_(version)


def values(snapshot):
    return {
        v
        for each in load_file(snapshot / "model.safetensors").values()
        for v in each.flatten().tolist()
    }


def test_a_pinned_snapshot_stays_whole_while_the_learner_goes_on_in_one_more_slot(tmp_path):
    writer = writer_in(tmp_path)
    write(writer, 1)
    with pinned(tmp_path, Label(1, 1)) as snapshot:
        for version in range(2, 6):
            write(writer, version)
        assert values(snapshot) == {1}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.1", "1.5"]
    assert values(tmp_path / "1.5") == {5}


def test_a_half_written_snapshot_cannot_be_pinned_and_the_next_learner_removes_it(tmp_path):
    writer = writer_in(tmp_path)
    write(writer, 1)
    with pytest.raises(ZeroDivisionError), writer.writing(Label(1, 2)):
        raise ZeroDivisionError
    for version in (1, 2):
        with pinned(tmp_path, Label(1, version)) as snapshot:
            assert snapshot is None
    write(writer_in(tmp_path), 3)
    assert [path.name for path in tmp_path.iterdir()] == ["1.3"]
