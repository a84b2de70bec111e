"""`rollstream score`: tries the reward on a file of replies, which may be a run's own rollouts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from rollstream.control.saved_scoring import (
    SavedScorer,
    Scored,
    has_live_reward,
    pool_outside_the_run,
)
from rollstream.monitor.console import print_json
from rollstream.pipeline.sources import image_settings, read_records, source_name, to_row
from rollstream.pipeline.sources.columns import PROMPTS, find
from rollstream.schemas.config import Config
from rollstream.schemas.config.rollout import split_source
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Reply, Row
from rollstream.schemas.saved_reply import SavedReply
from rollstream.workers.scorer.pool import RewardPool, warn_of_idle_parts

Places = list[str]
"""Where some lines are in their file, in words."""
_LIVE = {"note": "As its workflow gave it in the run."}
_FAILED = {"note": "It failed in the run, and got no reward there."}


async def score_lines(config: Config, source: str) -> int:
    """Prints each line's score, and returns the command's exit code."""
    failed, sources = False, set()
    async with pool_outside_the_run(config) as pool:
        scorer = SavedScorer(config, pool, _folder_of(source))
        for places, lines in _read(config, source):
            if not isinstance(lines, list):
                row, reply = _written_by_hand(config, source, lines, places[0])
                scores, notes = [await _score_alone(pool, row, reply)], [dict[str, str]()]
            elif lines[0].outcome == "failed" and not lines[0].messages:
                print_json({"reward": None} | _FAILED)
                continue
            else:
                (row, scores), notes = await scorer.score(lines), list(map(_note_on, lines))
            if row.source not in sources and any(note != _LIVE for note in notes):
                sources.add(row.source)
                warn_of_idle_parts(config.reward, row.source)
            for where, score, note in zip(places, scores, notes, strict=True):
                if isinstance(score, TaskError):
                    failed = True
                    print_json({"reward": None, "error": f"{where}: {score}"})
                else:
                    print_json({"reward": score.reward, "rewards": score.rewards} | note)
    return int(failed)


def _note_on(saved: SavedReply) -> dict[str, str]:
    return _FAILED if saved.outcome == "failed" else _LIVE if has_live_reward(saved) else {}


def _read(
    config: Config, source: str
) -> Iterator[tuple[Places, list[SavedReply] | dict[str, Any]]]:
    """The saved lines of one group, or one record of another kind."""
    places, group = Places(), list[SavedReply]()
    for where, record in read_records(source, config.data.max_row_mib):
        try:
            saved = SavedReply.of(record)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if group and not (saved and saved.is_sibling_of(group[-1])):
            yield places, group
            places, group = [], []
        if saved:
            saved.source = split_source(source)[0] or saved.source or source_name(source)
            places.append(where)
            group.append(saved)
        else:
            yield [where], record
    if group:
        yield places, group


async def _score_alone(pool: RewardPool, row: Row, reply: Reply) -> Scored:
    try:
        return (await pool.score(replace(row, images=UNSET), [reply]))[0]
    except TaskError as error:
        return error


def _written_by_hand(
    config: Config, source: str, record: dict[str, Any], where: str
) -> tuple[Row, Reply]:
    column = next((key for key in record if key.strip().lower() == "completion"), None)
    completion = record.pop(column) if column else {}
    if isinstance(completion, list | dict):
        raise InputError(f'{where}: expected a "completion" column with plain text.')
    data, images = config.data, image_settings(config.model)
    if find(record, (data.prompt_column, *PROMPTS)) is None:
        record[data.prompt_column or "prompt"] = "(no prompt)"
        data = replace(data, prompt_template="")
    row = to_row(record, data, source_name(source), where, False, images, _folder_of(source))
    return row, Reply("" if completion is None else str(completion))


def _folder_of(source: str) -> Path:
    return Path(split_source(source)[1]).parent
