"""An episode's transcript: every turn in order, each after what was new in its context."""

from collections.abc import Sequence

import msgspec

from rollstream.common.media import Attachment
from rollstream.rollout.chat.history import Node
from rollstream.rollout.chat.messages import storable
from rollstream.schemas.messages import (
    INSERTED,
    Message,
    RawSequence,
    Tools,
    Trajectory,
    TurnContext,
)


class Transcript:
    """Writes a trajectory's `messages`, and its `contexts`, which say what each turn saw."""

    def __init__(self, trajectory: Trajectory) -> None:
        self._messages, self._contexts = trajectory.messages, trajectory.contexts
        self._toolsets, self._raw = trajectory.toolsets, trajectory.raw_sequences
        self._places: dict[Node, tuple[int, int]] = {}
        """The first turn whose conversation reached each node, and its index in the messages."""
        self._replies: dict[bytes, int] = {}
        """The index of the latest assistant's message with each key."""
        self._previous: list[Node] = []

    def add(
        self,
        messages: list[Message],
        path: list[Node],
        tools: Tools,
        reply: Message,
        replies: set[Node],
    ) -> None:
        """Records a turn. `path` has the node of each message, and `replies` those of the reply."""
        kept = len(path)
        while kept and path[kept - 1] not in self._places:
            kept -= 1
        turn, follows = len(self._contexts), self._places[path[kept - 1]][0] if kept else -1
        added, rest = [], self._previous[kept:] if self._is_shared(path, kept) else self._previous
        for message, node in zip(messages[kept:], path[kept:], strict=True):
            index, rest = self._find(message, node, rest)
            self._places[node] = turn, index
            added.append(index)
        added.append(self._append(reply))
        for node in replies:
            self._places.setdefault(node, (turn, added[-1]))
            self._replies[node.key] = added[-1]
        self._contexts.append(TurnContext(follows, kept, added, self._toolset(tools)))
        self._previous = [*path, path[-1].child(reply)]

    def add_after(self, follows: int, new: list[Message], reply: Message) -> None:
        """Records a turn whose context was given as ids: an earlier turn's, or -1, and `new`."""
        kept = self._contexts[follows].length if follows >= 0 else 0
        toolset = self._contexts[follows].toolset if follows >= 0 else -1
        added = list(map(self._append, [*new, reply]))
        self._contexts.append(TurnContext(follows, kept, added, toolset))

    def keep_ids(self, context: list[int], reply: Sequence[int], shown: list[Attachment]) -> None:
        """Records the ids of the latest turn, in the sequence that it continues or a new one."""
        images = [each.hash for each in shown]
        for sequence in reversed(self._raw):
            has_images = images[: len(sequence.images)] == sequence.images
            if has_images and context[: len(sequence.token_ids)] == sequence.token_ids:
                break
        else:
            sequence = RawSequence([], [])
            self._raw.append(sequence)
        sequence.token_ids, sequence.images = [*context, *reply], images
        sequence.replies.append((len(self._contexts) - 1, len(context), len(sequence.token_ids)))

    def _toolset(self, tools: Tools) -> int:
        """Their index in the trajectory's `toolsets`. -1 for none, or if JSON cannot hold them."""
        if tools and tools not in self._toolsets:
            try:
                stored = msgspec.msgpack.encode(msgspec.json.decode(msgspec.json.encode(tools)))
                tools = msgspec.msgpack.decode(stored, type=list[Message])
            except (TypeError, ValueError, OverflowError, RecursionError, msgspec.DecodeError):
                return -1
            if tools not in self._toolsets:
                self._toolsets.append(tools)
        return self._toolsets.index(tools) if tools else -1

    def _is_shared(self, path: list[Node], length: int) -> bool:
        return self._previous[length - 1 : length] == path[length - 1 : length]

    def _find(self, message: Message, node: Node, rest: list[Node]) -> tuple[int, list[Node]]:
        """The index of a message that follows an edit, and what remains of the last turn's path.

        A reply may have moved anywhere. Any other message is known only where it stood, since a
        tool may well give the same result again.
        """
        is_reply = message["role"] == "assistant"
        for place, earlier in enumerate(rest if is_reply else rest[:2]):
            if earlier.key == node.key:
                return self._places[earlier][1], rest[place + 1 :]
        if is_reply and node.key in self._replies:
            return self._replies[node.key], rest
        is_inserted = is_reply and bool(self._contexts)
        index = self._append(message | {"role": INSERTED} if is_inserted else message)
        if is_reply:
            self._replies[node.key] = index
        return index, rest

    def _append(self, message: Message) -> int:
        self._messages += storable([message])
        return len(self._messages) - 1
