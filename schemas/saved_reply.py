"""A line of rollouts/ or eval/, as `sft`, `score` and `rescore` read it back."""

from collections.abc import Collection, Iterator, Mapping
from itertools import compress
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import (
    INSERTED,
    NOT_SAMPLED,
    Message,
    RawSequence,
    Reply,
    TokenId,
    Tools,
    Trajectory,
    TurnContext,
    TurnRecord,
    as_messages,
    conversations,
    packed,
)

_OUTCOMES = ("trained", "filtered", "requeued", "failed", "held_out")
CUT_OFF = "cut_off"
"""Marks a reply that the model did not end, so that it is not taught to end there."""


class SeenConversation(NamedTuple):
    messages: list[Message]
    """An assistant's message that is only context has the `weight` 0."""
    tools: Tools


class SavedReply(msgspec.Struct):
    """An episode, a failed try of one, or a failed task. Earlier releases wrote fewer fields."""

    task_id: str
    outcome: str
    prompt: str | list[Message]
    step: int = 0
    source: str = ""
    answer: Any = None
    columns: dict[str, Any] | None = None
    """The row's other columns. None: the line does not say."""
    long_row: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")] = ""
    """If the answer or the columns are too long to repeat: their file's name in rollouts/rows/."""
    episode: int | None = None
    """Its number in the group. Its failed tries have the same, and are in the order of trying."""
    reason: str = ""
    """Why it failed."""
    completion: str = ""
    tokens: int = 0
    truncated: bool = False
    version: int | None = None
    """Of the weights that sampled its last token, if a reward function scored it."""
    completion_ids: list[TokenId] = []
    """The sampled ids, if the run's reward could read them."""
    reward: float = 0.0
    rewards: dict[str, float] = {}
    agent_rewards: dict[str, float] = {}
    advantages: list[float] = []
    """As the user's own function returned them."""

    messages: list[Message] = []
    contexts: list[TurnContext] = []
    """For each turn, the earlier turn that it continues, and its messages."""
    toolsets: list[list[dict[str, Any]]] = []
    raw_sequences: list[RawSequence] = []
    """The ids of the turns whose context the workflow gave as ids."""
    written: dict[str, str] = {}
    """By turn, each reply with tool calls as the model wrote it."""
    turn_rewards: list[float] = []
    """If there are several turns. What no turn was given is its agent's last turn's."""
    turn_tokens: list[int] = []
    """If there are several turns."""
    turn_agents: list[str] = []
    """If the workflow named any."""
    cut_turns: list[int] = []
    """The turns that ran out of tokens. Without `messages`, `truncated` says so."""
    turn_advantages: list[float] = []
    """What each turn was trained with. Empty if it was not trained, or a critic gave them."""

    token_ids: list[TokenId] = []
    loss_mask: list[int] = []
    logprobs: Any = None
    versions: list[int] = []
    segment_starts: list[int] = []
    """These five need `run.save_rollouts = "tokens"`."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self | None:
        """None for a record that is no such line. Raises InputError for one that is damaged."""
        if not (isinstance(record, Mapping) and {"task_id", "step", "prompt"} <= record.keys()):
            return None
        if record.get("outcome") not in _OUTCOMES:
            return None
        try:
            saved = msgspec.convert({k: v for k, v in record.items() if v is not None}, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"it is a saved rollout, and cannot be read: {error}.") from None
        if not all(map(saved._is_sound, range(len(saved.contexts)))):
            raise InputError('its "contexts" do not fit its "messages". Mend or remove them.')
        if not all(map(saved._fits, saved.raw_sequences)):
            raise InputError('its "raw_sequences" do not fit its "contexts".')
        if added := {name: record[name] for name in record if name not in _FIELDS}:
            # The user has put them there.
            saved.columns = (saved.columns or {}) | added
        return saved

    def _is_sound(self, turn: int) -> bool:
        context = self.contexts[turn]
        return (
            (not context.kept or 0 <= context.follows < turn)
            and context.toolset < len(self.toolsets)
            and all(0 <= index < len(self.messages) for index in context.added)
            and [self.messages[i].get("role") for i in context.added[-1:]] == ["assistant"]
        )

    def _fits(self, sequence: RawSequence) -> bool:
        return all(
            0 <= turn < len(self.contexts) and 0 <= start <= end <= len(sequence.token_ids)
            for turn, start, end in sequence.replies
        )

    def is_sibling_of(self, earlier: Self) -> bool:
        """Whether it is of one group with the line before it."""
        is_anew = self.episode is not None and self.episode <= (earlier.episode or 0)
        if self.outcome == "failed" or is_anew:
            return False
        return all(
            getattr(self, name) == getattr(earlier, name)
            for name in ("task_id", "step", "outcome", "prompt")
        )

    def as_reply(self) -> Reply:
        """A failed try has no `completion`, so the text of its last turn stands for it."""
        last = self.messages[-1].get("content") if self.messages else ""
        text = last if self.outcome == "failed" and isinstance(last, str) else self.completion
        ids = self.completion_ids or list(compress(self.token_ids, self.loss_mask))
        version = max(self.versions, default=NOT_SAMPLED) if self.version is None else self.version
        return Reply(text, self.tokens, self.truncated, self.messages, packed("i", ids), version)

    def as_trajectory(self) -> Trajectory:
        """The episode as an advantage reads it: its rewards and lengths."""
        count = max(1, len(self.turn_rewards), len(self.turn_agents))
        lengths = self.turn_tokens or [self.tokens // count] * count
        rewards, agents = self.turn_rewards or [0.0] * count, self.turn_agents or [""] * count
        turns = [TurnRecord(0, 0, *each) for each in zip(lengths, rewards, agents, strict=False)]
        return Trajectory(
            segments=[],
            completion="",
            tokens=self.tokens,
            truncated=self.truncated,
            reward=self.reward,
            rewards=self.rewards,
            turns=turns,
            agent_rewards=self.agent_rewards,
        )

    def turns_below(self, reward: float) -> set[int]:
        """The turns whose agent, or else whose episode, has a lower reward than this."""
        agents = self.turn_agents or [""] * len(self._transcript()[1])
        earned = (self.agent_rewards.get(agent, self.reward) for agent in agents)
        return {turn for turn, own in enumerate(earned) if own < reward}

    def conversations(self, left_out: Collection[int] = ()) -> list[SeenConversation]:
        """Each turn is to be trained in just one of them, after what it saw when it was sampled.

        The turns of `raw_sequences`, and those that are `left_out`, are only context here.
        """
        messages, contexts = self._transcript()
        raw = {turn for each in self.raw_sequences for turn, _, _ in each.replies}
        left = {
            path[-1]: (path, contexts[turn].toolset)
            for turn, path in enumerate(conversations(contexts))
            if turn not in raw and turn not in left_out
        }
        cut = self.cut_turns if self.messages else [0] * self.truncated
        unended = {each.added[-1] for turn, each in enumerate(contexts) if turn in cut}
        found = []
        while left:
            path, toolset = next(reversed(left.values()))
            talk = []
            for length, index in enumerate(path, 1):
                message = messages[index]
                if left.get(index) == (path[:length], toolset):
                    del left[index]
                    message = message | {CUT_OFF: True} if index in unended else message
                elif message.get("role") in ("assistant", INSERTED):
                    message = message | {"role": "assistant", "weight": 0}
                talk.append(message)
            found.append(SeenConversation(talk, self.toolsets[toolset] if toolset >= 0 else None))
        return found[::-1]

    def _transcript(self) -> tuple[list[Message], list[TurnContext]]:
        reply = {"role": "assistant", "content": self.completion}
        messages = self.messages or [*as_messages(self.prompt), reply]
        return messages, self.contexts or list(self._as_one_conversation(messages))

    def _as_one_conversation(self, messages: list[Message]) -> Iterator[TurnContext]:
        """Each assistant's message is a turn, except the examples that the prompt has."""
        examples = [each for each in as_messages(self.prompt) if each.get("role") == "assistant"]
        for index, message in enumerate(messages):
            if message.get("role") != "assistant":
                continue
            if examples and examples[0].get("content") == message.get("content"):
                del examples[0]
            else:
                examples = []
                yield TurnContext(-1, 0, list(range(index + 1)))


_FIELDS = frozenset(SavedReply.__struct_fields__)
