"""What a log entry may hold, so that no value from user code or data can stop its readers."""

import re
from typing import Any

import msgspec

from rollstream.common.media import digest
from rollstream.common.text import as_unicode, is_unicode
from rollstream.schemas.messages import FailedEpisode, Group, Row, Trajectory

# Advantages are float32, and the gradient's norm squares them.
MAX_REWARD = 1e15
# A number that is only logged is summed in float64.
MAX_LOGGED = 1e100
MAX_NAMES = 10_000
MAX_NAME_LENGTH = 1000
MAX_REASON = 4000
MAX_MESSAGE_DEPTH = 200
MAX_TEXT_BYTES = 256 * 2**20
# Records repeat a row's answer for every reply, and a code task's answer is megabytes of tests.
MAX_RECORDED_BYTES = 64 * 2**10

_json = msgspec.json.Encoder().encode
# A row that never passes through Redis may hold any object.
_row_json = msgspec.json.Encoder(enc_hook=repr).encode


def fault_of(group: Group) -> str:
    """Why this group cannot be trained or recorded, or "" if it can."""
    return fault_of_episodes(group.trajectories, group.stats)


def fault_of_episodes(episodes: list[Trajectory], stats: dict[str, tuple[float, int]]) -> str:
    for each in episodes:
        # Those of turns or agents may cancel out.
        parts = [*(turn.reward for turn in each.turns), *each.agent_rewards.values()]
        fault = reward_fault(each.reward) or reward_fault(max(parts, key=abs, default=0))
        if fault := fault or logged_fault("reward part", each.rewards):
            return fault
    totals = {name: total for name, (total, _) in stats.items()}
    return logged_fault("stat", totals) or _text_fault(episodes)


def as_reason(text: str) -> str:
    return as_unicode(text[:MAX_REASON]) or "It failed without a message."


def failed_episode(made: Trajectory, reason: str) -> FailedEpisode:
    """The record of a try that is not trained. It has the transcript, if that can be written."""
    kept = Trajectory([], "", made.tokens, made.truncated, number=made.number)
    if not _text_fault([made]):
        kept.completion, kept.messages = made.completion, list(made.messages)
        kept.contexts, kept.toolsets = list(made.contexts), list(made.toolsets)
        kept.turns, kept.written = list(made.turns), dict(made.written)
    images = {each.hash: each.data for segment in made.segments for each in segment.media}
    return FailedEpisode(as_reason(reason), kept, images)


def reward_fault(reward: float) -> str:
    if abs(reward) <= MAX_REWARD:
        return ""
    return f"The reward {reward:g} is not within ±{MAX_REWARD:g}, and cannot be trained on."


def logged_fault(kind: str, numbers: dict[str, float]) -> str:
    """Why these named numbers cannot be averaged and written, or ""."""
    if len(numbers) > MAX_NAMES:
        return f"There are {len(numbers):,} {kind}s, and the limit is {MAX_NAMES:,}."
    for name, value in numbers.items():
        if type(name) is not str or not is_unicode(name):
            return f"The name of the {kind} {name!a:.80} is not valid Unicode text."
        if len(name) > MAX_NAME_LENGTH:
            return f"The name of the {kind} {name!a:.80} has over {MAX_NAME_LENGTH:,} characters."
        if not abs(value) <= MAX_LOGGED:
            return f"The {kind} {name!a:.80} is {value:g}, which is not within ±{MAX_LOGGED:g}."
    return ""


def for_the_log(row: Row, *, failed: bool = False) -> Row:
    """The row without very long columns, and with only the start of a very long answer."""
    prompt = _abridged(row.prompt) if failed else row.prompt
    columns = row.extra if len(_row_json(row.extra)) <= MAX_RECORDED_BYTES else {}
    return Row(prompt, _abridged(row.answer), columns, row.source)


def empty_group(task_id: str, row: Row) -> Group:
    logged = for_the_log(row)
    group = Group(task_id, logged, [], has_columns=logged.extra is row.extra)
    if not group.has_columns or logged.answer is not row.answer:
        group.long_row = digest(answer_and_columns(row))
    return group


def answer_and_columns(row: Row) -> bytes:
    """What a file in rollouts/rows/ holds."""
    return _row_json({"answer": row.answer, "columns": row.extra})


def is_abridged(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(r"… \([\d,]+ bytes in all\)\Z", value[-40:]))


def _abridged(value: Any) -> Any:
    data = value.encode() if isinstance(value, str) else _json(value)
    if len(data) <= MAX_RECORDED_BYTES:
        return value
    return f"{data[:1000].decode(errors='ignore')}… ({len(data):,} bytes in all)"


def _text_fault(episodes: list[Trajectory]) -> str:
    if any(_is_too_deep(each.messages + each.toolsets) for each in episodes):
        return f"A message is nested deeper than the limit of {MAX_MESSAGE_DEPTH} levels."
    try:
        size = len(_json([(each.completion, each.messages) for each in episodes]))
    except (TypeError, ValueError, OverflowError) as error:
        return f"A reply or a message cannot be written as JSON: {error!s:.200}."
    if size > MAX_TEXT_BYTES:
        return f"The group's messages are over the limit of {MAX_TEXT_BYTES >> 20} MiB."
    return ""


def _is_too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_MESSAGE_DEPTH):
        level = [
            item
            for value in level
            if isinstance(value, dict | list | tuple)
            for item in (value.values() if isinstance(value, dict) else value)
        ]
        if not level:
            return False
    return True
