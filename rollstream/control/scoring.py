"""`rollstream score`: tries the reward on a file of replies, which may be a run's own rollouts."""

import logging
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from rollstream.common.limits import for_the_log
from rollstream.monitor.console import print_json
from rollstream.pipeline.sources import image_settings, read_records, read_rows, source_name, to_row
from rollstream.pipeline.sources.columns import PROMPTS, find
from rollstream.pipeline.spool import digest_of, hash_of
from rollstream.schemas.config import Config
from rollstream.schemas.config.rollout import split_source
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Reply, Row
from rollstream.schemas.saved_reply import SavedReply
from rollstream.workers.scorer.pool import RewardPool, warn_of_idle_parts

log = logging.getLogger(__name__)


async def score_lines(config: Config, source: str) -> int:
    """Prints each line's score, and returns the command's exit code."""
    failed, reader, sources = False, _Reader(config, source), set()
    async with RewardPool(config) as pool:
        for where, record in read_records(source, config.data.max_row_mib):
            row, reply = reader.read(record, where)
            if row.source not in sources:
                sources.add(row.source)
                warn_of_idle_parts(config.reward, row.source)
            try:
                [score] = await pool.score(replace(row, images=UNSET), [reply])
                print_json({"reward": score.reward, "rewards": score.rewards})
            except TaskError as error:
                failed = True
                print_json({"reward": None, "error": f"{where}: {error}"})
    return int(failed)


class _Reader:
    """Makes a row and a reply of each line."""

    def __init__(self, config: Config, source: str) -> None:
        self.config, self.source, self.images = config, source, image_settings(config.model)
        self._has_warned = False

    def read(self, record: dict[str, Any], where: str) -> tuple[Row, Reply]:
        try:
            saved = SavedReply.of(record)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if not saved:
            return self._written_by_hand(record, where)
        extra = {k: v for k, v in record.items() if k not in ("prompt", "answer", "completion")}
        source = split_source(self.source)[0] or saved.source or source_name(self.source)
        row = Row(saved.prompt, saved.answer, extra, source)
        if origin := self._origin_of(saved):
            row.extra |= origin.extra
            # A line has only the start of a very long answer.
            if for_the_log(origin).answer == saved.answer:
                row.answer = origin.answer
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s: its row is not in data.train or data.eval, so the reward gets only the "
                "columns that the line has.",
                where,
            )
        return row, saved.as_reply()

    def _written_by_hand(self, record: dict[str, Any], where: str) -> tuple[Row, Reply]:
        column = next((key for key in record if key.strip().lower() == "completion"), None)
        completion = record.pop(column) if column else {}
        if isinstance(completion, list | dict):
            raise InputError(f'{where}: expected a "completion" column with plain text.')
        data, folder = self.config.data, Path(split_source(self.source)[1]).parent
        if find(record, (data.prompt_column, *PROMPTS)) is None:
            record[data.prompt_column or "prompt"] = "(no prompt)"
            data = replace(data, prompt_template="")
        row = to_row(record, data, source_name(self.source), where, False, self.images, folder)
        return row, Reply("" if completion is None else str(completion))

    def _origin_of(self, saved: SavedReply) -> Row | None:
        """The row with the line's id. Held-out and older ids are others, so its text may tell."""
        rows = self._rows.get(saved.task_id.partition("-")[0])
        rows = rows or self._rows.get(hash_of([saved.source, saved.prompt, saved.answer]))
        return rows[0] if rows and all(each.extra == rows[0].extra for each in rows) else None

    @cached_property
    def _rows(self) -> dict[str, list[Row]]:
        """The config's rows, by their digest and by that of what a line says of them."""
        data, found = self.config.data, defaultdict(list)
        for source in (*data.train, *data.eval):
            try:
                for row in read_rows([source], data, lambda _: None, images=self.images):
                    digest, row.images = digest_of(row), UNSET
                    found[digest].append(row)
                    found[hash_of([row.source, row.prompt, for_the_log(row).answer])].append(row)
            except InputError as error:
                log.warning("%s", error)
        return found
