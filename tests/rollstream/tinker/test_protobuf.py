import pytest

from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.tinker.protobuf import LossReader, messages


def test_by_default_no_other_loss_is_trained_for_stable_reinforce():
    request = messages.ForwardBackwardRequest(loss_fn="stable_reinforce")
    with pytest.raises(InputError, match=r"'stable_reinforce' is not served.*tinker.stable_reinf"):
        LossReader(12, 64, 2**20).read(request, Config().tinker.stable_reinforce)
