"""On which interface gloo and NCCL listen."""

import pytest

from rollstream.launch.services import ON_LOOPBACK, RanksService, syncer
from rollstream.planner import Placement
from rollstream.schemas.config import Config, ModelConfig, with_settings

OPEN = {"inference.host": "0.0.0.0"}
OTHERS = {"inference.urls": ["http://127.0.0.1:1"]}
NODES = {"learner.nodes": 2, "learner.rendezvous": "127.0.0.1:1"}


@pytest.mark.parametrize(
    ("transport", "settings", "on_loopback"),
    [
        ("gloo", {}, [True, True]),
        ("gloo", OPEN, [True, False]),
        ("nccl", OTHERS, [True, False]),
        ("disk", OPEN, [True, True]),
        ("nccl", NODES, [False, True]),
        ("nccl", NODES | OPEN, [False, False]),
    ],
)
def test_only_a_process_with_peers_elsewhere_leaves_loopback(
    monkeypatch, transport, settings, on_loopback
):
    for name in ON_LOOPBACK:
        monkeypatch.setenv(name, "eth0")
    settings = settings | {"inference.transport": transport, "learner.ranks": 2}
    placement = Placement(
        with_settings(Config(model=ModelConfig(path="a/model")), settings), [], []
    )
    services = RanksService(placement, "learner"), syncer(placement)
    assert [ON_LOOPBACK.items() <= each.environment.items() for each in services] == on_loopback
