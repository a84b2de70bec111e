"""`[reward]` and `[teacher]`: what judges the replies."""

import os
import re
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta
from msgspec.structs import replace

from rollstream.schemas.config.learner import NEEDS_RL_LOSS, NEEDS_TEACHER
from rollstream.schemas.config.rollout import GIVE_REWARDS
from rollstream.schemas.config.section import (
    NOT_TINKER,
    RL_ONLY,
    Count,
    IdleWhile,
    Positive,
    Section,
    SourcedSection,
    anchor,
)

API_KEY_VARIABLE = "ROLLSTREAM_TEACHER_API_KEY"

NOT_WITH_ENVIRONMENT = IdleWhile(
    'rollout.workflow is "environment", "harbor" or "openenv", which give the rewards themselves',
    lambda config: config.rollout.workflow in GIVE_REWARDS,
)
NEEDS_REWARD_MODEL = IdleWhile(
    'reward.fn has no "model"',
    lambda config: all(part.fn != "model" for part in config.reward.parts.values()),
)

Url = Annotated[str, Meta(pattern=r"^(https?://[^/\s]\S*)?\Z")]


class RewardPart(Section, frozen=True):
    """One of several rewards, whose weighted values add up."""

    fn: str = ""
    """A built-in name, `file.py:function` or `package.module:function`. Default: NAME."""
    weight: Annotated[float, Meta(ge=-1e12, le=1e12)] = 1.0
    """Multiplies the value. With 0 it is only logged."""
    kwargs: dict[str, Any] = {}
    """A built-in's options, or further keyword arguments for your function."""
    sources: list[str] = []
    """The data sources whose rows it scores. Default: all."""


Rewards = (
    str
    | Annotated[list[str], Meta(min_length=1)]
    | Annotated[dict[str, RewardPart], Meta(min_length=1)]
)


class RewardConfig(Section, frozen=True):
    """How replies are scored. A source with a teacher gets 0, unless `fn` names a reward for it."""

    marks = (NOT_TINKER,)

    fn: Annotated[Rewards, NOT_WITH_ENVIRONMENT] = ""
    """A built-in name, `file.py:function` or `module:function`; a list to add up; or a table of
    named parts. Default: `math`."""
    url: Annotated[Url, NEEDS_REWARD_MODEL] = ""
    """The server of the reward `model`, where its `kwargs` name none."""
    pass_by: str | list[str] = []
    """The part, or list of parts, that a reply must pass for pass@k, pass rates and `keep_best`.
    Default: the part that checks the answer."""
    timeout: Positive = 30.0
    """Seconds that one call may run, not counting its wait for a process."""
    workers: Count = 1
    """Scorers that `train` starts."""
    processes: Count = 2
    """Child processes in which each scorer runs reward code. Async rewards share one more."""
    concurrency: Count = 32
    """Most groups whose async rewards, such as `judge`, one scorer has in flight."""

    @property
    def parts(self) -> dict[str, RewardPart]:
        """Every reward with its `fn` filled in, by the name that it is logged under."""
        return {
            name: replace(part, kwargs={"url": self.url} | part.kwargs)
            if part.fn == "model" and self.url
            else part
            for name, part in self._named_parts().items()
        }

    def _named_parts(self) -> dict[str, RewardPart]:
        if isinstance(self.fn, dict):
            return {name: replace(part, fn=part.fn or name) for name, part in self.fn.items()}
        parts: dict[str, RewardPart] = {}
        for fn in [self.fn or "math"] if isinstance(self.fn, str) else self.fn:
            name = fn.rpartition(":")[2]
            names = chain([name], (f"{name}_{number}" for number in count(2)))
            parts[next(each for each in names if each not in parts)] = RewardPart(fn)
        return parts

    def is_set_for(self, source: str) -> bool:
        """Whether the user has named a reward that scores this source's rows."""
        parts = self.parts.values() if self.fn else ()
        return any(not part.sources or source in part.sources for part in parts)

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""
        if isinstance(self.fn, str):
            return replace(self, fn=anchor(self.fn, folder))
        named = self._named_parts()
        parts = {name: replace(part, fn=anchor(part.fn, folder)) for name, part in named.items()}
        return replace(self, fn=parts)


class TeacherConfig(SourcedSection, frozen=True):
    """The server whose logprobs the model learns from, in on-policy distillation."""

    marks = (NOT_TINKER,)

    url: Annotated[Url, RL_ONLY, NEEDS_RL_LOSS] = ""
    """vLLM or the embedded server, with the model's vocabulary. It may hold `user:password@`."""
    model: Annotated[str, NEEDS_TEACHER] = ""
    """The teacher's name on that server. Default: the only one listed."""
    api_key: str = ""
    """vLLM's `--api-key`. Default: `$ROLLSTREAM_TEACHER_API_KEY`."""

    def of(self, source: str) -> Self:
        """A source with another server than the section's gets neither its `model` nor its key."""
        own = self.sources.get(source, {})
        if self.url and own.get("url", self.url) != self.url:
            return type(self)(**own)
        return super().of(source)

    @property
    def key(self) -> str:
        """The variable serves all teachers, but for those whose URL has a password."""
        has_login = re.match(r"https?://[^/?#]*@", self.url)
        return (self.api_key or ("" if has_login else os.getenv(API_KEY_VARIABLE, ""))).strip()
