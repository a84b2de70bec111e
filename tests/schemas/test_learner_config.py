import inspect

import pytest

from rollstream.common.config_files import load_config
from rollstream.learner.losses import LOSSES
from rollstream.schemas.errors import InputError


@pytest.mark.parametrize("loss", LOSSES)
def test_dual_clip_is_refused_at_once_with_every_loss_that_lacks_it(loss, tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(f'model.path = "org/model"\nlearner = {{ loss = "{loss}", dual_clip = 3 }}')
    if "dual_clip" in inspect.signature(LOSSES[loss]).parameters:
        assert load_config(file).learner.dual_clip == 3
    else:
        with pytest.raises(InputError, match="dual_clip needs the loss"):
            load_config(file)
