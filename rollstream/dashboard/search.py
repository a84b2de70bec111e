"""Searches rollouts/: by reading the newest steps, and through a tantivy index for the rest.

A request reads a bounded amount and says where to go on, so it is brief while the index is behind.
"""

import logging
import math
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import tantivy
from msgspec.structs import replace
from tantivy import Document, FieldType, Occur, Query, Tokenizer

from rollstream.dashboard.replies import Line, SavedGroup, fingerprint, groups_before, groups_in
from rollstream.dashboard.table import LAST_STEP, Step
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.folder import try_lock
from rollstream.state.jsonl import last_line

Offset = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
Cursor = dict[str, int]
"""The fields of a `Search` that say where it goes on."""


class Search(msgspec.Struct):
    """What a reader asks for. It looks from `offset` in step `last` back to step `first`."""

    first: Step = 1
    last: Step = LAST_STEP
    offset: Offset = 0
    before: Offset = 0
    """In place of `offset`, where step `last` was being read from its end."""
    source: str = ""
    outcome: str = ""
    min_reward: float = -math.inf
    max_reward: float = math.inf
    text: str = ""
    within: Literal["", "replies"] = ""
    """`replies` looks for `text` only in what the model wrote."""

    @property
    def bounds_reward(self) -> bool:
        return (self.min_reward, self.max_reward) != (-math.inf, math.inf)

    def accepts(self, line: Line) -> bool:
        if self.source not in ("", line.source) or self.outcome not in ("", line.outcome):
            return False
        if self.bounds_reward and (
            line.reward is None or not self.min_reward <= line.reward <= self.max_reward
        ):
            return False
        if not self.text:
            return True
        texts = line.texts()[: 1 if self.within else 2]
        return any(self.text.casefold() in each.casefold() for each in texts)


# Even common words make rare n-grams if those are long, so a phrase is quickly ruled out. The short
# ones serve a search for a letter or two, with which too many long ones begin.
SHORT, LONG = 3, 8
PARTS = ("said", "rest")
LONGEST_PHRASE = 200
HITS_AT_ONCE = 4096
WIDENING = 8
WRITER_BYTES = 64 << 20
STEP_SPAN = 2**36


def _schema() -> tantivy.Schema:
    fields = tantivy.SchemaBuilder()
    fields.add_integer_field("place", fast=True).add_float_field("reward", fast=True)
    for name in ("source", "outcome"):
        fields.add_text_field(name, tokenizer_name="raw", index_option="basic")
    for part in PARTS:
        fields.add_text_field(f"{part}_short", tokenizer_name="short", index_option="basic")
        fields.add_text_field(f"{part}_long", tokenizer_name="long", index_option="position")
    # Each addition has one further document, with these two alone.
    fields.add_integer_field("reached", fast=True).add_bytes_field("extent", stored=True)
    return fields.build()


SCHEMA = _schema()


class Extent(msgspec.Struct):
    """What the index covered after one addition."""

    step: int = 0
    file: tuple[int, int] | None = None
    """The fingerprint of that step's file."""
    sources: set[str] = set()


class Index:
    """Indexes each run of 3 and of 8 characters, from step 1 on. For one thread at a time.

    It only says where to look: groups are read from the files. It can be deleted at any time.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run, self._held = run, ExitStack()
        try:
            self._open_in_run_folder()
        except OSError:  # the folder is read-only, or another dashboard has the index
            self._held.close()
            self._open(Path(self._held.enter_context(tempfile.TemporaryDirectory())))

    def close(self) -> None:
        del self._writer
        self._held.close()

    def last_step(self) -> int:
        """The last step that it covers, once it has dropped those that a resume took back."""
        while (last := self._extent()).step:
            if fingerprint(self.run.rollouts_of(last.step)) == last.file:
                break
            kept = self._extent(skip=1).step
            self._writer.delete_documents_by_query(_range("reached", kept + 1, last.step))
            self._writer.delete_documents_by_query(_range("place", _place(kept + 1, STEP_SPAN)))
            self._commit()
        return last.step

    def add(self, steps: list[int]) -> None:
        extent = self._extent()
        for step in steps:
            path = self.run.rollouts_of(step)
            extent.step, extent.file = step, fingerprint(path)
            for group in groups_in(path):
                for line in group.lines:
                    extent.sources.add(line.source)
                    self._writer.add_document(_document(_place(step, group.offset), line))
        record = Document(reached=extent.step)
        record.add_bytes("extent", msgspec.json.encode(extent))
        self._writer.add_document(record)
        self._commit()

    def sources(self) -> set[str]:
        return self._extent().sources

    def candidates(self, search: Search) -> Iterator[tuple[int, int]]:
        """The step and offset of each reply's group, for all that may match, in order."""
        conditions, step, span = list(_conditions(search)), min(search.last, self._extent().step), 1
        high = min(_place(step, 0), _place(search.last, search.offset))
        # A query visits every match, so the newest steps are asked first: they may fill the page.
        while step >= search.first:
            step, span = step - span, span * WIDENING
            low = _place(max(step + 1, search.first), STEP_SPAN)
            for place in self._places(conditions, low, high):
                yield place // STEP_SPAN, STEP_SPAN - 1 - place % STEP_SPAN
            high = low - 1

    def _places(self, conditions: list[Query], low: int, high: int) -> Iterator[int]:
        while low <= high:
            hits = self._highest("place", [_range("place", low, high), *conditions], HITS_AT_ONCE)
            yield from (place for place, _ in hits)
            if len(hits) < HITS_AT_ONCE:
                return
            high = hits[-1][0] - 1

    def _open_in_run_folder(self) -> None:
        if not self._held.enter_context(try_lock(self.run.lock("search"))):
            raise BlockingIOError
        try:
            self._open(self.run.search_index)
        except ValueError:  # damaged
            shutil.rmtree(self.run.search_index)
            self._open(self.run.search_index)

    def _open(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self._index = folder, tantivy.Index(SCHEMA, str(folder))
        self._index.config_reader("manual")
        short, long = Tokenizer.ngram(SHORT, SHORT), Tokenizer.whitespace()
        for name, tokenizer in ("short", short), ("long", long):
            self._index.register_tokenizer(name, tantivy.TextAnalyzerBuilder(tokenizer).build())
        self._writer = self._index.writer(WRITER_BYTES, num_threads=1)

    def _commit(self) -> None:
        self._writer.commit()
        self._index.reload()

    def _extent(self, skip: int = 0) -> Extent:
        for _, address in self._highest("reached", [_range("reached", 1)], skip + 1)[skip:]:
            record = self._index.searcher().doc(address)
            return msgspec.json.decode(record["extent"][0], type=Extent)
        return Extent()

    def _highest(self, field: str, conditions: list[Query], count: int) -> list[tuple[Any, Any]]:
        query = _joined(Occur.Must, conditions)
        return self._index.searcher().search(query, count, count=False, order_by_field=field).hits


def _place(step: int, offset: int) -> int:
    """A group's sort key. Falling keys give the newest step first, each from its file's top."""
    return (step + 1) * STEP_SPAN - 1 - min(offset, STEP_SPAN - 1)


def _document(place: int, line: Line) -> Document:
    document = Document(place=place, source=line.source, outcome=line.outcome)
    if line.reward is not None:
        document.add_float("reward", line.reward + 0.0)  # tantivy puts -0.0 below 0.0
    for part, text in zip(PARTS, map(_folded, line.texts()), strict=True):
        # Padded, so that an n-gram begins at each character.
        document.add_text(f"{part}_short", text + "\0" * (SHORT - 1))
        document.add_text(f"{part}_long", _long_grams(text + "\0" * (LONG - 1)))
    return document


def _long_grams(text: str) -> str:
    """The long n-grams as words between spaces, since tantivy's own have no positions."""
    count, characters = len(text) - LONG + 1, text.encode("utf-32-le")
    words = np.full((count, LONG + 1), ord(" "), "<u4")
    words[:, :LONG] = np.ndarray((count, LONG), "<u4", characters, strides=(4, 4))
    return words.tobytes().decode("utf-32-le")


def _folded(text: str) -> str:
    """Folds the case, and puts stand-ins for the characters that would end a word."""
    text = text.casefold()
    for stand_in, space in enumerate(" \t\n\f\r", 1):
        text = text.replace(space, chr(stand_in))
    return text


def _conditions(search: Search) -> Iterator[Query]:
    for name in ("source", "outcome"):
        if value := getattr(search, name):
            yield Query.term_query(SCHEMA, name, value, "basic")
    if search.bounds_reward:
        bounds = search.min_reward + 0.0, search.max_reward + 0.0
        yield Query.range_query(SCHEMA, "reward", FieldType.Float, *bounds)
    if text := _folded(search.text)[:LONGEST_PHRASE]:
        parts = PARTS[:1] if search.within else PARTS
        yield _joined(Occur.Should, [_containing(part, text) for part in parts])


def _containing(part: str, text: str) -> Query:
    field = f"{part}_short" if len(text) <= SHORT else f"{part}_long"
    if len(text) <= LONG:
        return Query.fuzzy_term_query(SCHEMA, field, text, distance=0, prefix=True)
    last = len(text) - LONG
    starts = [*range(0, last, LONG), last]
    return Query.phrase_query(SCHEMA, field, [(at, text[at : at + LONG]) for at in starts])


def _range(field: str, low: int, high: int | None = None) -> Query:
    return Query.range_query(SCHEMA, field, FieldType.Integer, low, high)


def _joined(how: Occur, queries: list[Query]) -> Query:
    return Query.boolean_query([(how, each) for each in queries])


PAGE = 30
SCAN_BYTES = 32 << 20
# Steps are indexed once they have this much between them, so a short run has no index.
INDEX_BYTES = 4 << 20
# Opening a file takes about as long as reading this much of one.
FILE_COST = 8 << 10

log = logging.getLogger(__name__)


class Place(msgspec.Struct):
    """Where a group starts. The task's id tells whether the file is still the same."""

    step: Step
    offset: Offset
    task_id: str
    tokens: bool = False
    """Send the token arrays too. They are most of the bytes."""


class Rollouts:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.is_indexing = False
        self._index: Index | None = None
        self._can_index = True
        self._lock = threading.Lock()

    def find(self, search: Search) -> dict[str, Any]:
        """Groups with a reply that matches. `next` holds what a search adds to go on."""
        found: list[dict[str, Any]] = []
        budget = SCAN_BYTES
        with self._lock:
            for cursor, group in self._candidates(search):
                if budget <= 0 or (group and len(found) == PAGE):
                    return {"groups": found, "next": cursor}
                budget -= _cost(group)
                if group and any(map(search.accepts, group.lines)):
                    found.append(_summary(cursor["last"], group))
        return {"groups": found, "next": None}

    def read(self, place: Place) -> SavedGroup | None:
        """A group that was pending has moved since its batch filled, and is found by its id."""
        there = islice(self._groups(place.step, place.offset), 1)
        exact = (each for each in there if each.offset == place.offset)
        groups = chain(exact, self._groups(place.step, 0))
        return next((each for each in groups if each.lines[0].task_id == place.task_id), None)

    def sources(self) -> list[str]:
        with self._lock:
            unindexed, budget = Search(first=self._indexed() + 1), 2 * INDEX_BYTES
            names = self._index.sources() if self._index else set()
            for _, group in self._scanned(unindexed):
                if (budget := budget - _cost(group)) < 0:
                    break
                if group:
                    names.add(group.lines[0].source)
        return sorted(names)

    def extend_index(self) -> bool:
        """Adds a few of the steps that are complete. False if too few are left to be worth it."""
        with self._lock:
            try:
                self.is_indexing = self._can_index and self._extend_index()
            except Exception as error:  # it must not end the run that serves this dashboard
                log.warning("Searching %s is slow, since indexing failed: %s", self.run.root, error)
                self._close()
        return self.is_indexing

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        if self._index:
            self._index.close()
        self._index, self._can_index, self.is_indexing = None, False, False

    def _extend_index(self) -> bool:
        steps, size = [], 0
        for step in range(self._indexed() + 1, self._trained() + 1):
            if found := fingerprint(self.run.rollouts_of(step)):
                steps.append(step)
                size += found[0] + FILE_COST // 8
            if size >= INDEX_BYTES:
                if self._index:
                    self._index.add(steps)
                else:
                    self._index = Index(self.run)
                return True
        return False

    def _indexed(self) -> int:
        if self._index and not self._index.folder.exists():
            self._index.close()
            self._index = None
        return self._index.last_step() if self._index else 0

    def _trained(self) -> int:
        if not self.run.rollouts.is_dir():
            return -2
        if step := last_line(self.run.metrics).get("step"):
            return int(step)
        # The first batch of a branch is not that of step 1.
        saved = (self.run.steps_in(self.run.rollouts, each) for each in (".pending", ".jsonl"))
        return max(chain(*saved), default=1) - 1

    def _candidates(self, search: Search) -> Iterator[tuple[Cursor, SavedGroup | None]]:
        indexed = self._indexed()
        yield from self._scanned(replace(search, first=max(search.first, indexed + 1)))
        if self._index:
            for (step, offset), _ in groupby(self._index.candidates(search)):
                with suppress(StopIteration):
                    yield {"last": step, "offset": offset}, next(self._groups(step, offset))

    def _scanned(self, search: Search) -> Iterator[tuple[Cursor, SavedGroup | None]]:
        """Each group of each step, and None as a step's files are opened.

        A batch that has not filled may have been growing for hours, so it is read from its end.
        """
        trained = self._trained()
        # One step's rollouts are written before its metrics, while the next batch fills.
        for step in range(min(search.last, trained + 2), max(search.first, 1) - 1, -1):
            offset, before = (search.offset, search.before) if step == search.last else (0, 0)
            if step != search.last:
                yield {"last": step, "offset": 0}, None
            if before or (step > trained and not offset):
                for group in groups_before(*self._files(step), end=before or None):
                    yield {"last": step, "before": group.offset + 1}, group
            else:
                for group in self._groups(step, offset):
                    yield {"last": step, "offset": group.offset}, group

    def _groups(self, step: int, offset: int) -> Iterator[SavedGroup]:
        return groups_in(*self._files(step), offset=offset)

    def _files(self, step: int) -> tuple[Path, Path]:
        return self.run.rollouts_of(step), self.run.pending_of(step)


def _cost(group: SavedGroup | None) -> int:
    return sum(map(len, group.raw)) if group else FILE_COST


def _summary(step: int, group: SavedGroup) -> dict[str, Any]:
    first = group.lines[0]
    return {
        "step": step,
        "offset": group.offset,
        "task_id": first.task_id,
        "outcome": first.outcome,
        "source": first.source,
        "prompt": first.preview(),
        "rewards": group.rewards,
        "reason": next(filter(None, map(Line.public_reason, group.lines)), ""),
    }
