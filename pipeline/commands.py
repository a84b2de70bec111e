"""A controller's commands to the learner's rank 0, and its replies, on two Redis lists."""

from typing import Any, Literal

from msgspec import Struct

from pipeline.store import Store
from schemas.messages import Group, decode, encode


class Example(Struct, tag="example"):
    """A sequence for supervised training."""

    token_ids: list[int]
    loss_mask: list[bool]


class Command(Struct, tag="command"):
    name: Literal["forward_backward", "optim_step", "publish", "save", "save_state", "load_state"]
    folder: str = ""
    lr: float | None = None


Item = Group | Example


class Commands:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def call(self, command: Command, items: list[Item]) -> dict[str, Any]:
        """The items go first, each on its own, so that no batch is too large for one reply."""
        await self.store.redis.rpush(self.store.key("commands"), *map(encode, [*items, command]))
        return await self.next_reply()

    async def next_reply(self) -> dict[str, Any]:
        return decode(await self._pop("replies"), dict)

    async def next_command(self) -> tuple[Command, list[Any]]:
        items: list[Item] = []
        while True:
            message: Item | Command = decode(await self._pop("commands"), Item | Command)
            if isinstance(message, Command):
                return message, items
            items.append(message)

    async def reply(self, result: dict[str, Any]) -> None:
        await self.store.redis.rpush(self.store.key("replies"), encode(result))

    async def _pop(self, name: str) -> bytes:
        while not (popped := await self.store.redis.blpop(self.store.key(name), 1)):
            pass
        return bytes(popped[1])
