"""Makes the ranks one object: rank 0 calls the trainer's methods, and the others follow."""

from typing import Any

from learner.trainer import Trainer
from schemas.config import Config

_TICK, _STOP = "<tick>", "<stop>"


class Ranks:
    """Construct it on every rank, and use it from the thread that constructed it."""

    def __init__(self, config: Config) -> None:
        self.trainer = Trainer(config)
        self._world = self.trainer.world
        self.rank, self.size = self._world.rank, self._world.size

    def call(self, method: str, *args: Any, shares: list[Any] | None = None) -> Any:
        """Runs a trainer's method on all ranks, each with its share first. Returns rank 0's."""
        self._world.broadcast((method, args, shares is not None))
        if shares is not None:
            args = (self._world.scatter(shares), *args)
        return getattr(self.trainer, method)(*args)

    def tick(self) -> None:
        """Keeps idle ranks from reaching `learner.timeout`."""
        self._world.broadcast((_TICK, (), False))

    def stop(self) -> None:
        self._world.broadcast((_STOP, (), False))
        self._world.leave()

    def follow(self) -> None:
        """On the other ranks: does as rank 0 says, until it stops."""
        while True:
            method, args, has_share = self._world.broadcast(None)
            if method == _STOP:
                return self._world.leave()
            if has_share:
                args = (self._world.scatter(None), *args)
            if method != _TICK:
                getattr(self.trainer, method)(*args)
