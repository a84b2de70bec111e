"""A saved model outlasts a loss of power."""

import os

from rollstream.workers.learner.service import LearnerService
from tests.learner.reference import config_for


async def test_a_model_is_on_the_disk_once_it_is_saved(tiny_model, tmp_path, monkeypatch):
    service, folder, flushed = (
        await LearnerService.start(config_for(tiny_model)),
        tmp_path / "m",
        [],
    )
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino))
    for changed_folder in (tmp_path, folder):
        flushed.clear()
        await service.save_model(folder)
        assert {each.stat().st_ino for each in (*folder.iterdir(), changed_folder)} <= set(flushed)
