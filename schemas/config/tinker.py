"""The `[tinker]` section."""

import ipaddress
from typing import Annotated, Literal

from msgspec import Meta

from rollstream.schemas.config.section import Count, Port, Positive, Section

KEY_VARIABLE, KEY_PREFIX = "TINKER_API_KEY", "tml-"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class TinkerConfig(Section, frozen=True):
    """How `rollstream tinker` serves Tinker's API."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs `$TINKER_API_KEY`."""
    port: Port = 8500
    """The port to listen on. 0: any free port."""
    stable_reinforce: Literal["ppo", "cispo", "importance_sampling"] = "ppo"
    """The loss that is served under this name."""
    max_rank: Annotated[int, Meta(ge=1, le=512)] = 64
    """The largest LoRA rank that a client may ask for. vLLM keeps room for it."""
    max_clients: Count = 16
    """Training clients that may exist at once."""
    max_request_mib: Annotated[int, Meta(ge=1, le=256)] = 32
    """The size of one request, also once its sparse tensors are filled in."""
    max_waiting: Count = 256
    """Most unanswered requests of one training client. Further ones wait."""
    max_sampling: Count = 8192
    """Most unanswered sample requests of all clients. Further ones wait."""
    keep_snapshots: Count | None = None
    """Keep only a client's first unnamed snapshot, and this many that were sampled from most
    recently. Default: all."""
    keep_checkpoints: Count | None = None
    """Most named checkpoints of each kind for one client. A further save is refused. Default: no
    limit."""
    session_timeout: Positive = 600.0
    """Seconds without a heartbeat after which a script's clients are closed."""
    order_timeout: Positive = 60.0
    """Seconds after which a missing request counts as failed, so that later ones run."""
