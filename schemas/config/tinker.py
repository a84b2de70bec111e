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
    """How `rollstream tinker` serves Tinker's API. No other command reads it."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs `$TINKER_API_KEY`."""
    port: Port = 8500
    """The port to listen on. 0: any free port."""
    stable_reinforce: Literal["ppo", "cispo", "importance_sampling"] = "ppo"
    """The loss that is served in place of `stable_reinforce`, whose formula is not published."""
    max_rank: Annotated[int, Meta(ge=1, le=512)] = 64
    """The largest LoRA rank that a client may ask for. vLLM keeps room for it."""
    max_clients: Count = 16
    """Training clients that may exist at once."""
    max_request_mib: Annotated[int, Meta(ge=1, le=256)] = 32
    """The size of one request, also once its sparse tensors are filled in."""
    max_waiting: Count = 256
    """Unanswered requests of one training client. Further ones are told to try again."""
    max_sampling: Count = 8192
    """Unanswered sample requests of all clients. Further ones are told to try again."""
    keep_snapshots: Count | None = None
    """Of a training client's unnamed snapshots, keep only its first and this many, those sampled
    from most recently. Default: all, while its session lives."""
    keep_checkpoints: Count | None = None
    """Named checkpoints of each kind that a training client may have. A further save is refused.
    Default: as many as the disk holds."""
    session_timeout: Positive = 600.0
    """Seconds without a heartbeat after which a script's clients are closed."""
    order_timeout: Positive = 60.0
    """Seconds that a request waits for one before it to arrive, which then counts as failed."""
