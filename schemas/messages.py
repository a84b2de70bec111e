"""The data that processes exchange: conversations, rows, trajectories, log entries and heartbeats.

Most of it is stored in Redis. So a new field gets a default, which is what older data then means.
"""

import math
import struct
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from enum import StrEnum, auto
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, cast

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from rollstream.schemas.errors import InputError

# Raised only for data that an earlier release would misread. Every older format stays readable.
FORMAT = 2
NOT_SAMPLED = -1
TOP_LOGPROBS = 8
"""How many of the sampler's likeliest tokens a segment stores in each place, if it has any."""
CANDIDATE = [("id", "<i4"), ("logprob", "<f4")]
"""One such token, as a NumPy type."""
pack_candidate = struct.Struct("<if").pack
NO_CANDIDATE = pack_candidate(0, -math.inf)
INSERTED = "inserted"
"""In a transcript, the role of an assistant's message that a workflow put into a later context."""

T = TypeVar("T")

Message = dict[str, Any]
"""A chat message, such as `{"role": "user", "content": "Hi"}`, as in OpenAI's API."""

Tools = list[dict[str, Any]] | None
"""The JSON schemas of the functions that the model may call."""

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]

REPLY_COLUMNS = ("completion", "response", "output")
"""Where supervised data has the reply to a prompt."""


def as_messages(prompt: str | list[Message]) -> list[Message]:
    """A copy of the conversation. A text is the user's one message."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [dict(message) for message in prompt]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of_parts(parts: Any) -> str | None:
    """Content that was given as `[{"text": ...}, ...]`. None if a part has no text."""
    try:
        return "".join(part["text"] for part in parts)
    except (KeyError, TypeError):
        return None


class Row(Struct):
    """One row of a dataset."""

    prompt: str | list[Message]
    answer: Any = None
    extra: dict[str, Any] = {}
    source: str = "default"
    digest: str | UnsetType = UNSET
    """The hash that its id is made from, where that is not the hash of the other fields. It is
    set only between reading the row and enqueueing it."""
    images: dict[str, bytes] | UnsetType = UNSET
    """The images that its messages refer to, by hash. Redis holds them apart from the row."""

    def copy(self) -> Self:
        """A copy that user code may change. `deepcopy` would be slow on a large row."""
        return msgspec.structs.replace(
            self,
            prompt=copied(self.prompt),
            answer=copied(self.answer),
            extra=copied(self.extra),
        )


def copied(value: Any) -> Any:
    """A copy of all lists and dicts in the value."""
    if isinstance(value, list):
        is_flat = {list, dict}.isdisjoint(map(type, value))
        return list(value if is_flat else map(copied, value))
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return value


class Task(Struct):
    """One row in one epoch."""

    id: str
    row: Row


class Media(Struct, frozen=True, omit_defaults=True):
    """Refers to an image, for which `length` tokens of a segment stand, from index `offset`."""

    hash: str
    offset: int
    length: int
    data: bytes = b""
    """The image itself, which the log leaves out."""


class Routing(Struct, frozen=True, array_like=True):
    """The experts that a server chose for a sequence's tokens, from its first on."""

    layers: int
    """All of the model's. A layer without experts has zeros."""
    per_token: int
    id_bytes: int
    ids: bytes
    """Unsigned [tokens, layers, per_token]. The last sampled token never ran, and has none."""

    def first(self, tokens: int) -> bytes:
        return self.ids[: tokens * self.layers * self.per_token * self.id_bytes]


def continued(earlier: Routing | None, later: Routing | None) -> Routing | None:
    """Tokens that a later request ran again keep the experts under which they were sampled."""
    if not (earlier and later):
        return earlier or later
    return msgspec.structs.replace(earlier, ids=earlier.ids + later.ids[len(earlier.ids) :])


class SharedStart(Struct, frozen=True, array_like=True):
    """How much of a stored segment's start is left out, because an earlier segment has it."""

    segment: int
    id_bytes: int
    expert_bytes: int


class Segment(Struct, omit_defaults=True):
    """One context and the tokens to learn in it, as raw little-endian arrays.

    A token past `start` that the model did not write, such as a tool's result, has version
    `NOT_SAMPLED` and logprob 0. A supervised example has no logprobs, and version 0 on the
    assistant's tokens.
    """

    token_ids: bytes
    """int32[T]"""
    start: int
    """The index of the first token to learn, at least 1."""
    logprobs: bytes
    """float32[T - start]"""
    versions: bytes
    """int32[T - start]"""
    per_token: dict[str, bytes] = {}
    """Further float32[T - start] arrays, under the names by which a loss asks for them."""
    media: list[Media] = []
    mask_sizes: bytes = b""
    """int32[up to T - start]: how many ids each token was sampled from. 0 or absent: from all."""
    mask_ids: bytes = b""
    """int32: those ids, end to end."""
    routing: Routing | None = None
    shared: SharedStart | None = None
    """Set only while it is stored."""
    top_logprobs: bytes = b""
    """CANDIDATE[sampled tokens, TOP_LOGPROBS], for score centering."""


def packed(code: str, values: Sequence[float]) -> bytes:
    """As `array(code, values).tobytes()`, in half the time."""
    return struct.pack(f"{len(values)}{code}", *values)


class TurnRecord(Struct, array_like=True):
    """Where one of an episode's replies lies, and the reward that it was given."""

    segment: int
    start: int
    """Counted from the segment's `start`."""
    tokens: int
    reward: float = 0.0
    agent: str = ""
    """Whose turn it was, where the workflow said so."""
    is_cut_off: bool = False
    """It ran out of tokens before the model ended it."""


class TurnContext(Struct, array_like=True):
    """The conversation that ends in a turn's reply, as indices into the episode's `messages`.

    It begins with the first `kept` messages of the conversation of turn `follows`.
    """

    follows: int
    kept: int
    added: list[int]
    """The rest. The last is the reply."""
    toolset: int = -1
    """The index in the episode's `toolsets` of the tools that were offered, if any."""

    @property
    def length(self) -> int:
        return self.kept + len(self.added)


def conversations(contexts: Sequence[TurnContext]) -> list[list[int]]:
    """Each turn's whole conversation, as indices into the episode's `messages`."""
    whole: list[list[int]] = []
    for each in contexts:
        whole.append((whole[each.follows][: each.kept] if each.kept else []) + each.added)
    return whole


class RawSequence(Struct, omit_defaults=True):
    """A context that a workflow gave as ids, with the replies in it. No template can rebuild it."""

    token_ids: list[TokenId]
    replies: list[tuple[int, int, int]]
    """Each one's turn, and where it starts and ends in `token_ids`."""
    images: list[str] = []
    """The hash of the image that each placeholder stands for."""


class Trajectory(Struct, omit_defaults=True):
    """One episode. It has several segments where its history was rewritten."""

    segments: list[Segment]
    completion: str
    tokens: int
    """How many were sampled."""
    truncated: bool = False
    reward: float = 0.0
    rewards: dict[str, float] = {}
    """The unweighted parts of `reward`, by name."""
    messages: list[Message] = []
    """Of a workflow's episode: every turn in order, each after what was new in its context."""
    turns: list[TurnRecord] = []
    """In the order in which they ended. Empty: all its tokens count as one turn."""
    tool_calls: int = 0
    advantages: list[float] = []
    """From the user's function: one for the episode, or one for each turn."""
    contexts: list[TurnContext] = []
    """One for each turn, if there are `messages`. Empty: they are one conversation."""
    toolsets: list[list[dict[str, Any]]] = []
    """Each list of tools that some turn was offered."""
    agent_rewards: dict[str, float] = {}
    """If the workflow rewarded each agent. They add up to `reward`."""
    raw_sequences: list[RawSequence] = []
    written: dict[int, str] = {}
    """By turn, the text of each reply whose tool calls `messages` has only as they were parsed."""
    number: int | None = None
    """Of a workflow's episode: its place in the group, which all of its tries share."""
    version: int | None = None
    sampled_ids: bytes = b""
    """As in the `Reply` that was scored. The ids are kept only if the reward could read them."""

    @property
    def turn_agents(self) -> list[str]:
        return [turn.agent for turn in self.turns] or [""]

    def turn_rewards_of(self, agent: str) -> list[float]:
        """Those of its own turns. They add up to its reward, or else to the episode's."""
        is_own = agent in self.agent_rewards
        rewards = [turn.reward * is_own for turn in self.turns if turn.agent == agent]
        rewards[-1] += self.agent_rewards.get(agent, self.reward) - sum(rewards)
        return rewards

    @property
    def turn_lengths(self) -> list[int]:
        return [turn.tokens for turn in self.turns] or [self.tokens]

    @property
    def turn_rewards(self) -> list[float]:
        """They add up to `reward`: what no turn was given belongs to the last."""
        rewards = [turn.reward for turn in self.turns] or [0.0]
        rewards[-1] += self.reward - sum(rewards)
        return rewards


class FailedEpisode(Struct):
    """A try of an episode that is not trained, as far as it got."""

    reason: str
    trajectory: Trajectory
    """It has no segments."""
    images: dict[str, bytes] = {}
    """Those that its messages show. The log leaves them out."""


Waste = Literal["exception", "failed_task", "restart", "requeued"]
"""Why sampled tokens are not trained: their episode or its reward raised, the rest of their task
failed, their context did not come again after a restart, or their group was sampled again."""


class Group(Struct, tag="group"):
    """A log entry: a task's scored trajectories. `row` lacks what is too long to repeat."""

    task_id: str
    row: Row
    trajectories: list[Trajectory]
    filtered: bool = False
    stats: dict[str, tuple[float, int]] = {}
    advantage_function: str = ""
    """The user's function that gave the trajectories their `advantages`."""
    failed_episodes: list[FailedEpisode] = []
    wasted: dict[Waste, int] = {}
    """Tokens that were sampled for the task and are in none of its trajectories."""
    has_columns: bool = False
    """Whether `row` has its extra columns."""
    long_row: str = ""
    """If `row` lacks anything: the hash of its whole answer and columns."""


class Failure(Struct, tag="failure"):
    """A log entry: a task that cannot be done."""

    task_id: str
    row: Row
    reason: str
    failed_episodes: list[FailedEpisode] = []
    wasted: dict[Waste, int] = {}


def all_wasted(entry: Group | Failure, cause: Waste = "failed_task") -> dict[Waste, int]:
    """The entry's waste if its trajectories are not trained either, for this cause."""
    tokens = sum(each.tokens for each in entry.trajectories) if isinstance(entry, Group) else 0
    return dict(Counter(entry.wasted) + Counter({cause: tokens}))


class End(Struct, tag="end"):
    """A log entry: the data ran out here, so the batch closes short."""


Entry = Group | Failure | End


class Reply(Struct):
    """What a reward may read of one episode."""

    completion: str
    tokens: int = 0
    truncated: bool = False
    messages: list[Message] = []
    """As a trajectory's. Empty: just the row's prompt and `completion`."""
    token_ids: bytes = b""
    """The sampled ids, as little-endian int32."""
    version: int = 0
    """Of the weights that sampled its last token. `NOT_SAMPLED`: a saved reply does not say."""


class Score(Struct):
    reward: float
    rewards: dict[str, float] = {}
    """The unweighted parts of `reward`, by name."""
    used_ids: bool = False
    """Whether a part could read the reply's `token_ids`."""


Scoring = Callable[[Row, list[Reply]], Awaitable[list[Score]]]


class Label(NamedTuple):
    """Names one set of weights. The incarnation counts the learner's starts."""

    incarnation: int
    version: int

    def __str__(self) -> str:
        return f"{self.incarnation}.{self.version}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError for a label that is not ours, such as a new server's "default"."""
        incarnation, version = text.split(".")
        return cls(int(incarnation), int(version))


class Weights(Struct):
    """A published version."""

    label: Label
    trained: int
    """Groups that these weights were trained on since the run began."""


class Server(Struct):
    """What the syncer has confirmed about an inference server."""

    url: str
    state: Literal["ready", "updating", "asleep", "draining", "down"]
    weights: Weights | None = None
    reason: str = ""
    failures: int = 0
    """Checks and weight updates in a row that failed."""
    paused: float = 0.0
    """Seconds that its last update kept it from generating."""
    adapter: str = ""
    """With LoRA, the model name that requests must use."""
    in_update: bool = False
    """An update has begun and not ended. It tells the next syncer that one broke off."""
    needs_restart: bool = False
    """No further update can mend it."""
    returns_masks: bool = False
    """It was started with `--return-sampling-mask`."""
    secret: str = ""
    """What its routes ask for, if the run started it. `status` shows only that there is one."""
    listed_as: str = ""
    """The entry of `inference.urls` that names it, without any login."""
    cache_tokens: int = 0
    """The size of its KV cache. 0: not known."""


Role = Literal["redis", "server", "rollout", "scorer", "learner", "syncer", "evaluator", "tinker"]


class Activity(StrEnum):
    """What the learner is doing."""

    LOADING = auto()
    WAITING_FOR_BATCH = auto()
    WAITING_FOR_SLEEP = auto()
    WAITING_FOR_EVALUATION = auto()
    REPLAYING = auto()
    TRAINING = auto()
    PUBLISHING = auto()
    CHECKPOINTING = auto()
    EXPORTING = auto()


class Process(Struct):
    """A heartbeat."""

    role: Role
    pid: int
    host: str
    url: str = ""
    draining: bool = False
    note: str = ""
    """What the process is doing or waiting for, in words."""
    warning: str = ""
    dry_spell: str = ""
    """Why none of the groups that it has lately seen teaches anything, once that is alarming."""
    gets_useful_groups: bool = False
    """The learner has read a group that teaches something, and not suspiciously long ago."""
    gpus: list[int] = []
    """A server's, or the learner's on that machine, as nvidia-smi counts them."""
    activity: Activity | None = None
    """Set by the learner's rank 0."""
    awaited: str = ""
    """The slow task that the learner's next batch waits for, and why."""
    secret: str = ""
    """A server's, as in `Server`."""
    episodes_at_model: int = 0
    episodes_in_tools: int = 0
    """Its episodes that wait for a reply, and those that do anything else."""
    episodes_without_room: int = 0
    """Those of the former that wait for room in a server's KV cache."""
    tool_share: float | None = None
    """The share of its episodes' time, over about the last minute, that they spent in tools."""


def encode(message: object) -> bytes:
    """msgpack, after one byte that gives the format."""
    return bytes([FORMAT]) + msgspec.msgpack.encode(message)


def decode(data: bytes, kind: type[T] | Any) -> T:
    check_format(data[0], "A message in this run's queue")
    return cast(T, msgspec.msgpack.decode(memoryview(data)[1:], type=kind))


def check_format(found: int, what: str) -> None:
    if found > FORMAT:
        raise InputError(
            f"{what} has format {found}, and this release reads formats up to {FORMAT}. "
            "Upgrade Rollstream."
        )
