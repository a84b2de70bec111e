"""`[data]` and `[rollout]`: how a row of data becomes a group of replies."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from rollstream.schemas.config.section import (
    ALL_COMMANDS,
    NOT_TINKER,
    RL_ONLY,
    SFT_ONLY,
    Count,
    Fraction,
    IdleWhile,
    Natural,
    NonNegative,
    Positive,
    Section,
    SourcedSection,
    anchor,
)

STDIN = "-"
HUB = "hf:"
# The columns of a Harbor task: its folder, and a digest of the files in that.
HARBOR_TASK, HARBOR_DIGEST = "harbor_task", "harbor_digest"
MAX_ROW_MIB = 32
WILDCARD = re.compile(r"[*?[]")
# The options in which each built-in workflow may name the user's code.
_REFERENCES = {
    "environment": ["envs"],
    "tools": ["tools"],
    "harbor": ["agent", "environment", "verifier"],
}
# The built-in workflows that give the rewards themselves.
GIVE_REWARDS = ("environment", "harbor", "openenv")
# The `top_k` of a request that has none, on a server that returns sampling masks.
MASK_TOP_K = 1024

NEEDS_TURNS = IdleWhile(
    'rollout.workflow is "single_turn"', lambda config: config.rollout.workflow == "single_turn"
)


class DataConfig(Section, frozen=True):
    """Where prompts come from and how rows are read."""

    marks = (NOT_TINKER,)

    train: list[str] = []
    """Sources to train on. The run ends with them. Empty: wait for `enqueue`."""
    eval: Annotated[list[str], RL_ONLY] = []
    """Held-out sources, which are scored and never trained on."""
    epochs: Count = 1
    """Passes over each source."""
    shuffle: bool = True
    """Order each epoch at random, from `run.seed`."""
    weights: Annotated[dict[str, NonNegative], RL_ONLY] = {}
    """Share of the prompts by source name; an unlisted source has 1. Empty: by size."""
    prompt_column: str = ""
    """The prompt's column or dotted path. Default: `prompt`, `messages`, `question` or
    `problem`."""
    answer_column: str = ""
    """The answer's column or dotted path. Default: verl's, SkyRL's, `ground_truth`, `answer` or
    `solution`."""
    system_prompt: str = ""
    """Every prompt's system message, in place of a row's own."""
    prompt_template: str = ""
    """The user's message, with `{column}` filled in from the row. LaTeX braces stay as they are."""
    min_reward: Annotated[Annotated[float, Meta(ge=-1e15, le=1e15)] | None, SFT_ONLY] = None
    """`sft` leaves out the saved rollouts, or their agents, whose reward is lower."""
    max_row_mib: Annotated[int, Meta(ge=1, le=256)] = MAX_ROW_MIB
    """The largest row, as JSON."""

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""
        return replace(
            self,
            train=[_anchored_source(source, folder) for source in self.train],
            eval=[_anchored_source(source, folder) for source in self.eval],
        )


def split_source(source: str) -> tuple[str, str]:
    """`NAME=PLACE` as (name, place). The name is empty where none is given."""
    named = re.fullmatch(r"(\w[\w.-]*)=(.+)", source, re.DOTALL)
    return (named[1], named[2]) if named else ("", source)


def _anchored_source(source: str, folder: Path) -> str:
    name, place = split_source(source)
    if place.startswith((HUB + ".", HUB + "~")):
        path, colon, rest = place.removeprefix(HUB).partition(":")
        place = HUB + os.path.normpath(folder / os.path.expanduser(path)) + colon + rest
    elif place and place != STDIN and not place.startswith(HUB) and "://" not in place:
        place = os.path.expanduser(place)
        is_glob = WILDCARD.search(place) and not os.path.exists(folder / place)
        # Brackets in the folder's own name are no part of the user's pattern.
        base = glob.escape(str(folder)) if is_glob else folder
        place = os.path.normpath(os.path.join(base, place))
    return f"{name}={place}" if name else place


class RolloutConfig(SourcedSection, frozen=True):
    """How a prompt becomes a group of replies."""

    marks = (NOT_TINKER,)
    run_wide = {
        "group_size": "it decides the size of every step",
        **dict.fromkeys(
            ("temperature", "top_p", "top_k", "sampling_masks"),
            "the learner computes all logprobs with it",
        ),
        **dict.fromkeys(
            ("workers", "concurrency", "gateway_host", "request_timeout", "retries"),
            "all sources share the same workers and servers",
        ),
        "max_failure_streak": "it counts the tasks of all sources",
    }

    workers: Count = 1
    """Rollout workers that `train` starts."""
    group_size: Count = 8
    """Replies to each prompt."""
    max_tokens: Count = 1024
    """Most tokens in one reply."""
    # vLLM raises a lower temperature to 0.01, which the learner would not know.
    temperature: Annotated[float, Meta(ge=0.01, le=2)] = 1.0
    """Sampling temperature. The learner uses the same."""
    top_p: Fraction = 1.0
    """Nucleus sampling. The learner normalises over the same tokens, of at most 1024 or `top_k`."""
    top_k: Annotated[int, Meta(ge=-1)] = 0
    """Sample from this many tokens; 0 or -1 is all. The learner normalises over the same ones."""
    sampling_masks: bool = True
    """Log the tokens that `top_p` and `top_k` kept. Without them, those two bias the ratio."""
    stop: list[Annotated[str, Meta(min_length=1)]] = []
    """Strings that end a reply."""
    workflow: str = "single_turn"
    """`single_turn`, `environment`, `tools`, `harbor`, `openenv`, `file.py:function` or
    `package.module:function`."""
    workflow_kwargs: dict[str, Any] = {}
    """A built-in workflow's options, or keyword arguments for your own."""
    history: Annotated[Literal["append", "template"], NEEDS_TURNS] = "append"
    """`append` adds each turn's tokens to the last. `template` renders every turn again."""
    max_turns: Annotated[Count, NEEDS_TURNS] = 32
    """Most replies in one episode."""
    max_episode_tokens: Annotated[Count | None, NEEDS_TURNS] = None
    """Most tokens in an episode's replies together. Default: only the other limits."""
    episode_timeout: Annotated[Positive, NEEDS_TURNS] = 600.0
    """Seconds that an episode may spend outside generation before it is truncated."""
    episode_retries: Annotated[Natural, NEEDS_TURNS] = 2
    """Further tries of an episode that raised, before it is left out."""
    gateway_host: Annotated[str, Meta(min_length=1), NEEDS_TURNS] = "127.0.0.1"
    """This machine's address in `episode.base_url`, which agents call."""
    concurrency: Count = 512
    """Most groups that one worker has in flight."""
    request_timeout: Annotated[Positive, ALL_COMMANDS] = 1800.0
    """Seconds after which a request is sent again. Each retry doubles it."""
    retries: Annotated[Natural, ALL_COMMANDS] = 2
    """Further tries of a request that a healthy server fails."""
    max_failure_streak: Count | None = None
    """Failed tasks in a row that stop the run. Default: 4 times the groups that may be admitted."""

    @property
    def limits_vocabulary(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def needs_masks(self) -> bool:
        return self.sampling_masks and self.limits_vocabulary

    @property
    def has_turns(self) -> bool:
        """Whether any source's rows get a workflow."""
        return any(each.workflow != "single_turn" for each in self.variants)

    @property
    def own_workflows(self) -> dict[str, Self]:
        """The settings of each source that has a workflow, or options for one, of its own."""
        keys = {"workflow", "workflow_kwargs"}
        return {name: self.of(name) for name, own in sorted(self.sources.items()) if keys & {*own}}

    def of(self, source: str) -> Self:
        """A source with the section's workflow also has the options that it does not set itself."""
        own = self.sources.get(source, {})
        is_same = own.get("workflow", self.workflow) == self.workflow
        kwargs = (self.workflow_kwargs if is_same else {}) | own.get("workflow_kwargs", {})
        return replace(super().of(source), workflow_kwargs=kwargs)

    def key_for(self, source: str, key: str) -> str:
        """The full name of the setting that gives this source its value."""
        is_own = key in self.sources.get(source, {})
        return f"rollout.sources.{source}.{key}" if is_own else f"rollout.{key}"

    def most_sampled(self, context: int) -> int:
        """The most tokens in the replies of one episode, of any source, that fit `context`."""

        def of_one(each: Self) -> int:
            turns = each.max_turns if each.has_turns else 1
            return min(turns * each.max_tokens, each.max_episode_tokens or context, context)

        return max(map(of_one, self.variants))

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""

        def anchored(table: dict[str, Any]) -> dict[str, Any]:
            table, workflow = dict(table), table.get("workflow", self.workflow)
            if "workflow" in table:
                table["workflow"] = anchor(workflow, folder)
            kwargs = dict(table.get("workflow_kwargs", {}))
            for key in kwargs.keys() & _REFERENCES.get(workflow, ()):
                kwargs[key] = _anchored_code(kwargs[key], folder)
            # A bare name is looked for on the PATH.
            if workflow == "harbor" and "/" in str(kwargs.get("python")):
                kwargs["python"] = str(folder / os.path.expanduser(str(kwargs["python"])))
            return table | {"workflow_kwargs": kwargs} if kwargs else table

        own = anchored({"workflow": self.workflow, "workflow_kwargs": self.workflow_kwargs})
        sources = {name: anchored(table) for name, table in self.sources.items()}
        return replace(self, sources=sources, **own)


def _anchored_code(value: Any, folder: Path) -> Any:
    """`anchor` for an import string, a table with one as its `class`, or a collection of those."""
    if isinstance(value, str):
        return anchor(value, folder)
    if isinstance(value, list):
        return [_anchored_code(item, folder) for item in value]
    if isinstance(value, dict) and "class" in value:
        return value | {"class": _anchored_code(value["class"], folder)}
    if isinstance(value, dict):
        return {name: _anchored_code(item, folder) for name, item in value.items()}
    return value
