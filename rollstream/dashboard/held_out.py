"""Lines up the replies in eval/ by prompt, across evaluations."""

import hashlib
import math
from collections import Counter
from functools import lru_cache
from pathlib import Path
from statistics import mean
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from rollstream.dashboard.replies import fingerprint, for_page, groups_in
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.evaluations import at_measured_step
from rollstream.state.jsonl import read_lines

PAGE = 100
# Means of the same rewards in another order can differ by this much.
ROUNDING = 1e-9


class Comparison(msgspec.Struct):
    steps: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{1,9}(,[0-9]{1,9}){0,11})?\Z")] = ""
    """The steps of up to 12 evaluations, with commas between them."""
    text: str = ""
    """Lists only the prompts that have it, or that have a reply with it."""
    change: Literal["", "better", "worse"] = ""
    """Lists only those whose reward changed so, from the first of the evaluations to the last."""
    start: Annotated[int, msgspec.Meta(ge=0)] = 0
    key: str = ""
    """Names one prompt."""

    def evaluations(self, run: RunFolder) -> list["dict[str, Prompt]"]:
        return [_prompts(path, fingerprint(path)) for path in self.files(run)]

    def files(self, run: RunFolder) -> list[Path]:
        return [run.held_out_of(int(step)) for step in self.steps.split(",") if step]


class Prompt(NamedTuple):
    offset: int
    preview: str
    reward: float | None
    """None if it failed."""


def evaluations(run: RunFolder) -> list[dict[str, Any]]:
    return [at_measured_step(line) for line in read_lines(run.evaluations)]


def prompts(run: RunFolder, asked: Comparison) -> dict[str, Any]:
    """A page of prompts with their mean reward in each evaluation, and how many have changed."""
    tables = asked.evaluations(run)
    previews = {key: each.preview for table in tables for key, each in table.items()}
    keys = list(previews)
    if text := asked.text.casefold():
        found = [_containing(path, fingerprint(path), text) for path in asked.files(run)]
        keys = [key for key in keys if any(key in each for each in found)]
    gains = {key: _gain(tables[0].get(key), tables[-1].get(key)) for key in keys}
    by_size = sorted(keys, key=lambda key: -abs(gains[key]))
    lists = {
        "": keys,
        "better": [key for key in by_size if gains[key] > ROUNDING],
        "worse": [key for key in by_size if gains[key] < -ROUNDING],
    }
    listed = [
        {
            "key": key,
            "prompt": previews[key],
            "rewards": [table[key].reward if key in table else None for table in tables],
            "failed": [key in table and table[key].reward is None for table in tables],
        }
        for key in lists[asked.change][asked.start : asked.start + PAGE]
    ]
    return {"prompts": listed, "counts": {name: len(each) for name, each in lists.items()}}


def _gain(before: Prompt | None, after: Prompt | None) -> float:
    """A prompt that failed counts as worse than any that was scored."""
    if not (before and after) or before.reward == after.reward:
        return 0
    old, new = (-math.inf if each.reward is None else each.reward for each in (before, after))
    return new - old


def replies(run: RunFolder, asked: Comparison) -> list[list[dict[str, Any]]]:
    """One prompt's replies in each evaluation. One that did not have the prompt gives none."""
    found = []
    for path, table in zip(asked.files(run), asked.evaluations(run), strict=True):
        prompt = table.get(asked.key)
        group = next(groups_in(path, offset=prompt.offset), None) if prompt else None
        found.append(for_page(group, tokens=False) if group else [])
    return found


@lru_cache(maxsize=24)
def _prompts(path: Path, _fingerprint: object) -> dict[str, Prompt]:
    """An evaluation's prompts, keyed by hash, since row numbers change with the held-out file."""
    table, seen = {}, Counter[str]()
    for group in groups_in(path):
        line = group.lines[0]
        row = hashlib.sha256(msgspec.json.encode([line.source, line.prompt])).hexdigest()[:12]
        seen[row] += 1
        reward = mean(group.rewards) if group.rewards else None
        table[f"{row}-{seen[row]}"] = Prompt(group.offset, line.preview(), reward)
    return table


@lru_cache(maxsize=24)
def _containing(path: Path, written: object, text: str) -> set[str]:
    """The keys of the prompts that have the text. Replies are too long to keep in memory."""
    offsets = {
        group.offset
        for group in groups_in(path)
        if any(text in part.casefold() for line in group.lines for part in line.texts())
    }
    return {key for key, each in _prompts(path, written).items() if each.offset in offsets}
