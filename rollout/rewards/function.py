"""Loads one configured reward, calls it, and checks what it returns.

A user's function may have our signature, TRL's or verl's. The names of its parameters tell which.
"""

import copy
import dis
import inspect
import logging
import reprlib
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import Parameter
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from rollstream.common import stats
from rollstream.common.imports import load
from rollstream.common.user_code import describe, finite, load_callable, not_built_in, one_line
from rollstream.rollout.rewards.built_in import BuiltInReward
from rollstream.rollout.rewards.limited import MOST_SECONDS, LimitedReward
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import NOT_SAMPLED, Message, Reply, Row, Scoring, as_messages

_ON_REQUEST = {"messages", "source", "tokens", "truncated"}
_OFFERED = {
    *_ON_REQUEST,
    *("prompt", "prompts", "completions", "solution_str", "solution_strs", "ground_truths"),
    *("transcripts", "completion_ids", "trainer_state", "log_metric", "log_extra"),
}
_POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD

Values = dict[str, float]
"""What rewards gave one reply, by the name that each value is logged under."""

# Import strings, so that a child imports sympy or aiohttp only if it needs them.
BUILT_IN = {
    "math": "rollstream.rollout.rewards.maths:Math",
    "exact": "rollstream.rollout.rewards.built_in:Exact",
    "regex": "rollstream.rollout.rewards.built_in:Regex",
    "length": "rollstream.rollout.rewards.built_in:Length",
    "code": "rollstream.rollout.rewards.code:Code",
    "judge": "rollstream.rollout.rewards.judge:Judge",
    "model": "rollstream.rollout.rewards.reward_model:RewardModel",
    "none": "rollstream.rollout.rewards.built_in:NoReward",
}

# The start of a stat's name. It counts the nonzero values that a group reward gave to lone replies.
_SCORED_ALONE = "scored_alone/"
TAKES_GROUPS = "takes_groups"
"""The stat with which a pool answers an empty group."""


class TrainerState(NamedTuple):
    """What a reward can know of the state that TRL passes."""

    global_step: int
    """The steps behind the newest weights that sampled the group."""
    max_steps: int | None


class Signature:
    """Builds the arguments that a reward function asks for.

    Raises TypeError for a function that no row could satisfy.
    """

    def __init__(self, fn: Callable[..., Any], kwargs: dict[str, Any], config: Config) -> None:
        data, self._steps = config.data, config.run.steps
        parameters = inspect.signature(fn).parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        self._kwargs = kwargs
        self._named = {p.name: p for p in parameters if p.kind not in _VARIADIC}
        self._required = [name for name, p in self._named.items() if p.default is p.empty]
        self._positional = [name for name, p in self._named.items() if p.kind in _POSITIONAL]
        self._takes_any = Parameter.VAR_KEYWORD in kinds
        # The reader moves the answer's column to `Row.answer`, and functions still ask for it.
        self._answer_names = ["answer", "solution", "ground_truth"]
        if data.answer_column:
            self._answer_names.append(data.answer_column)
        takes_group = {
            "completions",
            "completion_ids",
            "prompts",
            "solution_strs",
        } & self._named.keys()
        takes_reply = {"completion", "solution_str"} & self._named.keys()
        self.is_batch = bool(takes_group and not takes_reply)
        self._offer = self._ours
        if isinstance(fn, BuiltInReward) and fn.takes_group:
            self.is_batch, self._offer = True, self._transcripts
        elif self.is_batch:
            self._offer = self._verl_batch if "solution_strs" in self._named else self._trl
        elif "solution_str" in self._named:
            self._offer = self._verl
        self._completion_name, self._answer_name = self._usual_names()
        self._check()
        reads_any = self._takes_any and _uses_its_kwargs(fn)
        self.reads_ids = self._offer == self._trl and (reads_any or "completion_ids" in self._named)
        known = {*_OFFERED, *kwargs, *self._answer_names, self._completion_name}
        self.reads_columns = reads_any or not known.issuperset(self._named)
        """Whether the value may depend on more of the row than its prompt and answer."""

    def _usual_names(self) -> tuple[str, str]:
        """The function's names for the completion and the answer, as in `f(response, gold)`."""
        ours = {"completion", "answer", "prompt", "ground_truth", *_ON_REQUEST, *self._kwargs}
        required = (name for name in self._positional if name in self._required)
        first, second = next(required, ""), next(required, "")
        completion, answer = "completion", "answer"
        if first and first not in ours and completion not in self._named:
            completion = first
        if first == completion and second and second not in ours and answer not in self._named:
            answer = second
        return completion, answer

    def _check(self) -> None:
        unknown = sorted(self._kwargs.keys() - self._named.keys())
        if unknown and not self._takes_any:
            raise TypeError(f"it takes no argument {unknown[0]!r}, which its kwargs set")
        reads = {self._completion_name, *_ON_REQUEST} & self._named.keys()
        if self._offer == self._ours and not (reads or self._takes_any):
            raise TypeError(
                "it takes no completion. Name its parameters, as in fn(completion, answer, **row). "
                "If it has a decorator, give that functools.wraps"
            )

    def arguments(self, row: Row, replies: list[Reply]) -> tuple[list[Any], dict[str, Any]]:
        offered = self._offer(row, replies) | self._kwargs
        for name in self._required:
            if name not in offered:
                raise TaskError(
                    f"needs the argument {name!r}, which neither its kwargs nor the row has. "
                    f"The row's other columns are {list(row.extra)}"
                )
        args = [offered.pop(name, self._named[name].default) for name in self._positional]
        if not self._takes_any:
            offered = {name: offered[name] for name in self._named if name in offered}
        return args, offered

    def _ours(self, row: Row, replies: list[Reply]) -> dict[str, Any]:
        (reply,) = replies
        offered = {name: row.answer for name in self._answer_names if name in self._named}
        if row.answer is not None:
            offered[self._answer_name] = row.answer
        offered |= row.extra
        offered |= {"prompt": row.prompt, self._completion_name: reply.completion}
        if self._answer_name == "answer":
            offered["answer"] = row.answer
        elif self._completion_name != "completion":
            offered.setdefault(self._answer_name, None)
        if "messages" in self._named:
            offered["messages"] = _transcript(row, reply)
        known = {"source": row.source, "tokens": reply.tokens, "truncated": reply.truncated}
        return offered | {name: value for name, value in known.items() if name in self._named}

    def _transcripts(self, row: Row, replies: list[Reply]) -> dict[str, Any]:
        return {"transcripts": [_transcript(row, reply) for reply in replies]}

    def _verl(self, row: Row, replies: list[Reply]) -> dict[str, Any]:
        (reply,), info = replies, row.extra.get("extra_info")
        if not info and not isinstance(info, dict):
            info = {}
        if isinstance(info, dict):
            info = copy.copy(info)
            info.setdefault("num_turns", _verl_turns(row, reply))
            info.setdefault("rollout_reward_scores", {})
        return {
            "data_source": row.extra.get("data_source", row.source),
            "solution_str": reply.completion,
            "ground_truth": row.answer,
            "extra_info": info,
        }

    def _verl_batch(self, row: Row, replies: list[Reply]) -> dict[str, Any]:
        singles = [self._verl(row, [reply]) for reply in replies]
        return {f"{name}s": [each[name] for each in singles] for name in singles[0]}

    def _trl(self, row: Row, replies: list[Reply]) -> dict[str, Any]:
        columns = dict.fromkeys(self._answer_names, row.answer) | row.extra
        offered = {name: [value] * len(replies) for name, value in columns.items()} | {
            "prompts": [row.prompt] * len(replies),
            "completions": [_trl_completion(row, reply) for reply in replies],
            "completion_ids": [
                list(struct.unpack(f"<{len(reply.token_ids) // 4}i", reply.token_ids))
                for reply in replies
            ],
            "trainer_state": TrainerState(max(reply.version for reply in replies), self._steps),
            "log_metric": stats.scalar,
            "log_extra": lambda *args, **kwargs: None,
        }
        # Replies from a file may lack these, and a made-up value would give a wrong score.
        without_ids = [reply for reply in replies if reply.completion and not reply.token_ids]
        if without_ids and "completion_ids" in self._required:
            raise TaskError("needs `completion_ids`, and these completions came without token ids")
        # One that was written by hand has 0 tokens, and so an empty list.
        if any(reply.tokens for reply in without_ids):
            del offered["completion_ids"]
        if any(reply.version == NOT_SAMPLED for reply in replies):
            del offered["trainer_state"]
        return offered


def _uses_its_kwargs(fn: Callable[..., Any]) -> bool:
    """False if the function takes `**kwargs` only to ignore them, as most rewards do."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if not code or "locals" in code.co_names:
        return True
    name = inspect.getargs(code).varkw
    # Python 3.13 has instructions that name two variables.
    named = (each.argval for each in dis.get_instructions(code))
    return any(name in (each if isinstance(each, tuple) else [each]) for each in named)


def _transcript(row: Row, reply: Reply) -> list[Message]:
    if reply.messages:
        return as_messages(reply.messages)
    return [*as_messages(row.prompt), {"role": "assistant", "content": reply.completion}]


def _verl_turns(row: Row, reply: Reply) -> int:
    """verl counts the prompt, each reply, and each batch of messages between two replies."""
    added = as_messages(_trl_completion(Row(as_messages(row.prompt)), reply))
    return 1 + len(list(groupby(message.get("role") == "assistant" for message in added)))


def _trl_completion(row: Row, reply: Reply) -> str | list[Message]:
    """Text for a text prompt; for a conversation, the messages from the model's first on."""
    if isinstance(row.prompt, str):
        return reply.completion
    messages = _transcript(row, reply)
    # Counting assistant turns, because a workflow may have put its own messages before the prompt.
    shown = sum(message.get("role") == "assistant" for message in row.prompt)
    turns = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
    if len(turns) > shown:
        return messages[turns[shown] :]
    return [{"role": "assistant", "content": reply.completion}]


class RewardFunction:
    """One part of `reward.fn`, loaded and ready to call."""

    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        part = config.reward.parts[name]
        key = "reward.fn" if isinstance(config.reward.fn, str) else f"reward.fn.{name}"
        self._of_source: dict[str, Any] = {}
        if ":" in part.fn:
            self._fn, kwargs = load_callable(part.fn, key), part.kwargs
        else:
            # Only `length` has a default that a source can change.
            sources = part.sources or ["", *config.rollout.sources] if part.fn == "length" else [""]
            built = [_built_in(part.fn, part.kwargs, config.for_source(x), key) for x in sources]
            self._fn, kwargs = built[0], {}
            self._of_source = dict(zip(sources[1:], built[1:], strict=True))
        try:
            if inspect.isclass(self._fn):
                raise TypeError("it is a class. Name a function")
            self._signature = Signature(self._fn, kwargs, config)
        except (TypeError, ValueError) as error:
            raise InputError(f"{key}: {part.fn} cannot be a reward: {error}.") from None
        self._got_text = False
        self.is_batch = self._signature.is_batch
        self.reads_ids, self.reads_columns = (
            self._signature.reads_ids,
            self._signature.reads_columns,
        )
        self.is_async = any(map(inspect.iscoroutinefunction, (self._fn, type(self._fn).__call__)))
        built_in = self._fn if isinstance(self._fn, BuiltInReward) else BuiltInReward()
        self.guard = built_in.guard
        self.may_compare = self.is_batch and not built_in.takes_group
        """Whether a reply's value may mean nothing without the rest of its group."""
        self._worst = max if part.weight < 0 else min
        if built_in.needs_limits:
            self._fn = LimitedReward(self._fn, min(MOST_SECONDS, config.reward.timeout / 4))

    def call(self, row: Row, replies: list[Reply]) -> Any:
        """Calls the function. `replies` is the group if it takes one, and else a single reply."""
        self._got_text = isinstance(row.prompt, str)
        args, kwargs = self._signature.arguments(row, replies)
        return self._of_source.get(row.source, self._fn)(*args, **kwargs)

    def record(self, result: Any, values: list[Values]) -> None:
        """Write what a call returned into the values of its replies."""
        if not self.is_batch:
            return self._record_one(result, values[0])
        if isinstance(result, str | bytes | Mapping) or not hasattr(result, "__iter__"):
            raise TaskError(f"returned {reprlib.repr(result)}, not a list of numbers")
        results = list(result)
        if len(results) != len(values):
            raise TaskError(f"returned {len(results)} values for {len(values)} completions")
        if not self.may_compare:
            # No fixed value would do: on an unknown scale, 0 may be the best of the group.
            worst = self._worst(each for each in results if each is not None)
            stats.scalar(f"{self.name}/unscored", results.count(None) / len(results))
            results = [worst if each is None else each for each in results]
        for one, own in zip(results, values, strict=True):
            if one is not None:
                self._record_one(one, own)
        if self.may_compare and len(values) == 1 and self.name in values[0]:
            stats.scalar(_SCORED_ALONE + self.name, bool(values[0][self.name]))

    def _record_one(self, result: Any, values: Values) -> None:
        details: Mapping[Any, Any] = {}
        if isinstance(result, dict) and "score" in result:
            details, result = result, result["score"]
        number = finite(result)
        if number is None:
            raise TaskError(
                f'returned {reprlib.repr(result)}, not a finite number or a dict with a "score"'
            )
        values[self.name] = number
        for key, detail in details.items():
            if key != "score" and (number := finite(detail)) is not None:
                values[f"{self.name}/{key}"] = number

    def explain(self, error: BaseException) -> str:
        """Puts an error of the function into words, as the reason that its task failed."""
        if isinstance(error, TaskError):
            return one_line(f'reward "{self.name}" {error}.')
        code = getattr(inspect.unwrap(self._fn), "__code__", None)
        file = code.co_filename if code else ""
        reason = f'reward "{self.name}" raised {describe(error, file)}'
        wanted_messages = "string indices must be" in reason or "'str' object has no" in reason
        if self.may_compare and self._got_text and wanted_messages:
            reason += (
                ". As in TRL, a text prompt gives completions that are text, with no "
                '[0]["content"]. Write the prompt as a list of messages, or set data.system_prompt'
            )
        return reason


def _built_in(name: str, options: dict[str, Any], config: Config, key: str) -> Any:
    if name not in BUILT_IN:
        raise not_built_in(key, "reward", name, BUILT_IN)
    kind = load(BUILT_IN[name], key)
    try:
        built = msgspec.convert(kind.defaults(config) | options, kind)
    except msgspec.ValidationError as error:
        table = f"reward.fn.{name}" if key == "reward.fn" else key
        shortcut = " Its url may also be set as reward.url." if name == "model" else ""
        raise InputError(
            f"{key}: {error}. The options of {name} go in [{table}.kwargs], and are: "
            f"{', '.join(kind.__struct_fields__)}.{shortcut}"
        ) from None
    try:
        built.check(config)
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None
    return built


async def takes_groups(scoring: Scoring) -> bool:
    """Whether any reward takes a whole group. A pool says so when it is given an empty one."""
    with stats.collecting() as noted:
        await scoring(Row(""), [])
    return bool(noted[TAKES_GROUPS][0])


@contextmanager
def warning_of_zeros(advice: str) -> Iterator[None]:
    """Warns of a reward that takes whole groups, and gave 0 to every reply that it got alone.

    Such a reward may compare replies with each other, and then says nothing about a single one.
    """
    with stats.collecting() as noted:
        yield
    for name, (not_zero, replies) in noted.items():
        if name.startswith(_SCORED_ALONE) and not not_zero:
            logging.getLogger(__name__).warning(
                'The reward "%s" takes a group, and gave 0 to all %d replies, each in a group of '
                "one. If it compares replies with each other, that 0 means nothing. %s",
                name.removeprefix(_SCORED_ALONE),
                replies,
                advice,
            )
