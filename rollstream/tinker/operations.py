"""What the Tinker front end asks of the learner, and the records that the two share in Redis."""

import hashlib
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct

from rollstream.pipeline.commands import CommandLog
from rollstream.pipeline.store import Store
from rollstream.schemas.errors import InputError
from rollstream.schemas.exports import AdapterSpec as AdapterSpec
from rollstream.schemas.messages import decode, encode

T = TypeVar("T")


class NotFound(InputError):
    """A request names something that does not exist, or no longer does."""


class LossSignature(NamedTuple):
    inputs: tuple[str, ...]
    """What a datum's `loss_fn_inputs` hold beside `target_tokens`."""
    options: dict[str, float | None] = {}
    """The keys of `loss_fn_config`, with their defaults. None: Tinker has published no default."""


_SAMPLED = ("logprobs", "advantages")
LOSS_SIGNATURES = {
    "cross_entropy": LossSignature(("weights",)),
    "importance_sampling": LossSignature(_SAMPLED),
    "ppo": LossSignature(_SAMPLED, {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}),
    "cispo": LossSignature(_SAMPLED, {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0}),
    "dro": LossSignature(_SAMPLED, {"beta": None}),
    "gspo": LossSignature(
        (*_SAMPLED, "sequence_ratio_mask"),
        {"clip_low_threshold": None, "clip_high_threshold": None},
    ),
}


class TrainingRun(Struct):
    """A training client. Tinker also calls it a model."""

    model_id: str
    base_model: str
    adapter: AdapterSpec
    user_metadata: dict[str, str] | None = None


SaveKind = Literal["weights", "sampler_weights", "external_weights", "snapshot", "inflight"]
"""The first three have a name, and so a `tinker://` path. The others belong to a sampler."""


class SavedWeights(Struct):
    """Describes a folder whose tensors never change."""

    id: str
    """The folder's name, and the adapter's on the servers."""
    run: TrainingRun
    kind: SaveKind
    name: str = ""
    user_metadata: dict[str, str] | None = None
    ttl: float | None = None
    """Seconds from `created` after which it is deleted."""
    created: float = 0.0
    files: dict[str, tuple[int, int]] = {}
    """Each file's size and CRC-32. Release 0.1.0 kept neither these nor `base_weights`."""
    base_weights: str = ""
    """A checksum of the weights that the adapter was trained on."""

    @property
    def path(self) -> str:
        return f"tinker://{self.run.model_id}/{self.kind}/{self.name}" if self.name else ""


class SamplerRecord(Struct):
    """A sampling client. With neither `saved` nor `follows`, it samples the base model."""

    saved: str = ""
    """The id of its weights."""
    follows: str = ""
    """The training client whose newest in-flight weights it samples."""
    path: str = ""


def id_of(text: str) -> str:
    """Safe as a file's name, whatever a client put in the text."""
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


class Datum(Struct):
    """T tokens, each of which predicts one target or K. The arrays are raw and little-endian."""

    token_ids: bytes
    """int32[T]"""
    targets: bytes
    """int32[T] or int32[T, K]"""
    inputs: dict[str, bytes]
    """float32, each of the targets' shape."""
    trailing_shape: list[int] = []
    """[] or [K]"""


class CreateAdapter(Struct, tag="create"):
    """A client's command 0."""

    adapter: AdapterSpec
    source: str = ""
    """The id of the saved state to start from."""
    with_optimizer: bool = False


class ComputeLoss(Struct, tag="loss"):
    data: list[Datum]
    loss: str
    options: dict[str, float]
    backward: bool


class AdamStep(Struct, tag="step"):
    learning_rate: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_clip_norm: float
    """0 is no limit."""


class SaveAdapter(Struct, tag="save"):
    saved: SavedWeights
    overwrite: bool = False
    recipients: list[str] = []
    """The `age` public keys for which the files are encrypted."""
    sampler_id: str = ""


class ScorePrompts(Struct, tag="score"):
    saved: str
    """The id of a sampler's weights."""
    adapter: AdapterSpec | None
    """None for the base model."""
    prompts: list[bytes]
    """int32, of two tokens or more."""
    k: int


class DropAdapter(Struct, tag="drop"):
    """Closes a client. It is logged out of turn, with the number -1."""


class Refuse(Struct, tag="refuse"):
    """A bad request. It still takes its turn, since the client has spent a `seq_id` on it."""

    reason: str


Operation = (
    CreateAdapter | ComputeLoss | AdamStep | SaveAdapter | ScorePrompts | DropAdapter | Refuse
)


class LossOutput(Struct):
    loss: float
    logprobs: list[bytes]
    """For each datum, float32 of its targets' shape."""
    trailing_shapes: list[list[int]]


class PromptScores(Struct):
    """Of the N tokens after a prompt's first, at temperature 1."""

    logprobs: bytes = b""
    """float32[N]"""
    top_ids: bytes = b""
    """int32[N, k], the likeliest first."""
    top_logprobs: bytes = b""
    """float32[N, k]"""
    entropies: bytes = b""
    """float32[N], if k is 0."""


class ClientResult(Struct):
    """Only one of the fields is set."""

    fields: dict[str, Any] = {}
    output: LossOutput | None = None
    scores: list[PromptScores] = []
    error: str = ""


class AdapterCheckpoint(Struct):
    """Where a client's state was saved when the log of commands was last trimmed."""

    adapter: AdapterSpec
    file: str
    checksum: tuple[int, int] | None = None
    """The file's size and CRC-32, if they were recorded."""


TinkerLog = CommandLog[Operation, ClientResult]


def tinker_log(store: Store) -> TinkerLog:
    return CommandLog(store, Operation, ClientResult)


class RecordTable(Generic[T]):
    """Records of one type by their ids, in a hash."""

    def __init__(self, store: Store, name: str, kind: type[T]) -> None:
        self._redis, self._key, self._kind = store.redis, store.key(name), kind

    async def get(self, record_id: str) -> T | None:
        stored = await self._redis.hget(self._key, record_id)
        return decode(stored, self._kind) if stored else None

    async def all(self) -> dict[str, T]:
        stored = await self._redis.hgetall(self._key)
        return {key.decode(): decode(record, self._kind) for key, record in stored.items()}

    async def add(self, record_id: str, record: T) -> None:
        """Keeps the record that has this id already."""
        await self._redis.hsetnx(self._key, record_id, encode(record))

    async def set(self, record_id: str, record: T) -> None:
        await self._redis.hset(self._key, record_id, encode(record))

    async def remove(self, *record_ids: str) -> None:
        if record_ids:
            await self._redis.hdel(self._key, *record_ids)
