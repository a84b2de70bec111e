import numpy as np
import pytest

from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.packing import TOKEN_FIELDS
from rollstream.learner.trainer import Trainer
from rollstream.schemas.config import LearnerConfig
from rollstream.schemas.messages import NOT_SAMPLED, Group, Media, decode, encode
from tests.learner.reference import VERSION, config_for, group, segment, share_of

LOSS = """
def weighed(logp, bonus):
    return bonus + 0 * logp
"""


@pytest.mark.parametrize("budget", [1, 8192])
def test_a_new_per_token_field_reaches_a_loss_after_a_change_in_two_places(
    tiny_model, tmp_path, monkeypatch, budget
):
    monkeypatch.setitem(TOKEN_FIELDS, "bonus", 5.0)
    with_field = segment([2, 3], [4, 5, 6], versions=[VERSION, NOT_SAMPLED, VERSION])
    with_field.per_token = {"bonus": np.array([1, 1000, 20], "<f4").tobytes()}
    logged = decode(encode(group([[with_field], [segment([2, 3], [7])]], [0, 1])), Group)
    (tmp_path / "mine.py").write_text(LOSS)
    trainer = Trainer(config_for(tiny_model, loss=f"{tmp_path}/mine.py:weighed"))
    result = trainer.forward_backward(share_of(trainer, [logged], budget))
    assert result["loss"] == pytest.approx((1 + 20 + 5) / 3)


def test_equal_ids_share_a_prefix_only_with_equal_images():
    segments = [segment([2, 9, 9], [4, 8, 8, 5]) for _ in range(3)]
    for each, image in zip(segments, "aba", strict=True):
        each.media = [Media(image, 1, 2)]
    segments[2].media.append(Media("from a tool", 4, 2))
    logged = decode(encode(group([[each] for each in segments], [0, 1, 2])), Group)
    [[micro]] = list(map(pack_share, prepare([logged], VERSION, LearnerConfig(), 1, True).plans))
    assert micro.token_ids.tolist() == [2, 9, 9, 4, 8, 8, 2, 9, 9, 4, 8, 8, 4, 8, 8]
    assert micro.media == [Media("b", 1, 2), Media("a", 7, 2), Media("from a tool", 13, 2)]
