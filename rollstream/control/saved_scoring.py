"""Scores lines of rollouts/ or eval/ as their run would now, for `score` and `rescore`."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from os import devnull
from pathlib import Path

from msgspec import UNSET

from rollstream.common.limits import for_the_log, is_abridged
from rollstream.pipeline.sources import image_settings, read_rows
from rollstream.pipeline.sources.rows import with_long_row
from rollstream.pipeline.spool import digest_of, hash_of
from rollstream.rollout.workflows.own_reward import has_own_reward
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Reply, Row, Score
from rollstream.schemas.saved_reply import SavedReply
from rollstream.workers.scorer.pool import RewardPool, RewardTimeout

log = logging.getLogger(__name__)

Scored = Score | TaskError


def pool_outside_the_run(config: Config) -> RewardPool:
    """A run's own pool would note in the run folder which files the reward opens."""
    return RewardPool(config.with_run(dir=devnull))


def has_live_reward(saved: SavedReply) -> bool:
    """Whether its workflow gave the reward, which only playing the episode again could repeat."""
    return bool(saved.messages) and has_own_reward(saved)


class SavedScorer:
    """`folder` is where the lines lie."""

    def __init__(self, config: Config, pool: RewardPool, folder: Path) -> None:
        self.config, self.pool, self.folder = config, pool, folder

    async def score(self, group: Sequence[SavedReply]) -> tuple[Row, list[Scored]]:
        """The group's row, and each line's score or why it has none. A live reward is kept."""
        row, fault = self._row_of(group[0])
        replies = [each.as_reply() for each in group if not has_live_reward(each)]
        scores = iter([TaskError(fault)] * len(replies) if fault else await self._try(row, replies))
        return row, [
            Score(each.reward, each.rewards) if has_live_reward(each) else next(scores)
            for each in group
        ]

    async def _try(self, row: Row, replies: list[Reply]) -> list[Scored]:
        """An error costs only its own reply, unless a reward compares them or has hung."""
        try:
            return list(await self.pool.score(row, replies)) if replies else []
        except TaskError as error:
            if len(replies) == 1 or self.pool.batch_parts or isinstance(error, RewardTimeout):
                return [error] * len(replies)
        return [score for each in replies for score in await self._try(row, [each])]

    def _row_of(self, saved: SavedReply) -> tuple[Row, str]:
        """The row that the run's reward saw, and what the present reward would miss in it."""
        saved = with_long_row(saved, self.folder)
        row = Row(saved.prompt, saved.answer, saved.columns or {}, saved.source)
        readers = self.pool.parts_reading_columns(row.source)
        lacks_columns = bool(readers) and saved.columns is None
        # What an earlier release's line has for columns, the user has added.
        may_lack = lacks_columns or (readers and saved.episode is None) or is_abridged(row.answer)
        if may_lack and (origin := self._origin_of(saved)):
            answer = origin.answer if is_abridged(row.answer) else row.answer
            return Row(row.prompt, answer, row.extra | origin.extra, row.source), ""
        advice = "Its row is not in data.train or data.eval either. Name its file there."
        if is_abridged(row.answer):
            return row, f"The line has only the start of its answer. {advice}"
        if lacks_columns:
            return row, f'The line lacks the columns that reward "{readers[0]}" may read. {advice}'
        return row, ""

    def _origin_of(self, saved: SavedReply) -> Row | None:
        """The row with the line's id. Held-out and older ids are others, so its text may tell."""
        rows = self._rows.get(saved.task_id.partition("-")[0])
        rows = rows or self._rows.get(hash_of([saved.source, saved.prompt, saved.answer]))
        return rows[0] if rows and all(each.extra == rows[0].extra for each in rows) else None

    @cached_property
    def _rows(self) -> dict[str, list[Row]]:
        """The config's rows, by their digest and by that of what a line says of them."""
        data, found = self.config.data, defaultdict(list)
        images = image_settings(self.config.model)
        for source in (*data.train, *data.eval):
            try:
                for row in read_rows([source], data, lambda _: None, images=images):
                    if {"task_id", "step", "outcome"} <= row.extra.keys():
                        continue  # A saved line, as `sft` takes them, is not its own origin.
                    digest, row.images = digest_of(row), UNSET
                    found[digest].append(row)
                    found[hash_of([row.source, row.prompt, for_the_log(row).answer])].append(row)
            except InputError as error:
                log.warning("%s", error)
        return found
