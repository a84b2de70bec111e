"""A line of rollouts/ or eval/, as `sft` and `score` read it back."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import msgspec

from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import (
    INSERTED,
    Message,
    Reply,
    Tools,
    TurnContext,
    as_messages,
    conversations,
)

_OUTCOMES = ("trained", "filtered", "requeued", "failed", "held_out")


class SeenConversation(NamedTuple):
    messages: list[Message]
    """An assistant's message that is only context has the `weight` 0."""
    tools: Tools


class SavedReply(msgspec.Struct):
    task_id: str
    outcome: str
    prompt: str | list[Message]
    source: str = ""
    answer: Any = None
    completion: str = ""
    tokens: int = 0
    truncated: bool = False
    messages: list[Message] = []
    contexts: list[TurnContext] = []
    toolsets: list[list[dict[str, Any]]] = []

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
        return saved

    def _is_sound(self, turn: int) -> bool:
        context = self.contexts[turn]
        return (
            (not context.kept or 0 <= context.follows < turn)
            and context.toolset < len(self.toolsets)
            and all(0 <= index < len(self.messages) for index in context.added)
            and [self.messages[i].get("role") for i in context.added[-1:]] == ["assistant"]
        )

    def as_reply(self) -> Reply:
        """A failed try has no `completion`, so the text of its last turn stands for it."""
        last = self.messages[-1].get("content") if self.messages else ""
        text = last if self.outcome == "failed" and isinstance(last, str) else self.completion
        return Reply(text, self.tokens, self.truncated, self.messages)

    def conversations(self) -> list[SeenConversation]:
        """Each turn is to be trained in just one of them, after what it saw when it was sampled."""
        reply = {"role": "assistant", "content": self.completion}
        messages = self.messages or [*as_messages(self.prompt), reply]
        contexts = self.contexts or list(self._as_one_conversation(messages))
        paths = conversations(contexts)
        left = {path[-1]: (path, each.toolset) for path, each in zip(paths, contexts, strict=True)}
        found = []
        while left:
            path, toolset = next(reversed(left.values()))
            talk = []
            for length, index in enumerate(path, 1):
                message = messages[index]
                if left.get(index) == (path[:length], toolset):
                    del left[index]
                elif message.get("role") in ("assistant", INSERTED):
                    message = message | {"role": "assistant", "weight": 0}
                talk.append(message)
            found.append(SeenConversation(talk, self.toolsets[toolset] if toolset >= 0 else None))
        return found[::-1]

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
