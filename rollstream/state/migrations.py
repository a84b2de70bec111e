"""Opens what older releases stored. No other module knows what their data looked like.

A field that older data merely lacks needs nothing here: its default is what that data meant.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rollstream.common.config_files import load_record
from rollstream.common.limits import for_the_log
from rollstream.common.model_files import cached_commits, is_commit
from rollstream.pipeline import append_only
from rollstream.pipeline.log import START
from rollstream.pipeline.sources.columns import PROMPTS
from rollstream.pipeline.sources.image_columns import with_references
from rollstream.pipeline.sources.layouts import in_our_layout
from rollstream.pipeline.sources.rows import RowDigest, SourceRecord, from_columns
from rollstream.pipeline.sources.values import Shape, TableRecord, plain, unpadded
from rollstream.pipeline.spool import IdScheme, digest_of, hash_of
from rollstream.pipeline.store import Store
from rollstream.rollout.rewards.passing import PassCriterion
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Row
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.checksums import base_weights_of
from rollstream.state.jsonl import read_lines

DIGEST_PREFIX = "2:"
"""Opens each of today's digests of code. One without it was taken of `as_first_digested`."""

_FIRST_SECRETS = re.compile(
    r"(^|_)(token|(api|access)?key|secret|passw(or)?d|auth(orization)?|credentials?)$",
    re.IGNORECASE,
)


def upgrade_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Gives the content of a `state.json` today's fields. Damage is left for the reader to find."""
    match state:
        case {"kind": "sft", "position": checksum} if checksum != START:
            # SFT has no log, and kept the checksum of its data in the position's place.
            state = state | {"data_checksum": checksum, "position": START}
    match str(state.get("origin")).split(" step "):
        case [run_id, step] if step.isdecimal():
            state = state | {"origin_run": run_id, "origin_step": int(step)}
    match state:
        case {"settings": {"model": dict(model)} as settings}:
            # Before the setting existed, every run trained on text alone.
            state = state | {"settings": settings | {"model": {"images": False} | model}}
    return state


def is_first_commit(stored: str | None, revision: str | None) -> bool:
    """Whether a commit takes the place of a name such as "main", as revisions were once stored.

    That is no change of model. Only the checksum of the weights can show one.
    """
    return is_commit(revision) and not is_commit(stored)


def likeliest_commit(model: ModelConfig, base_weights: str) -> str:
    """The commit of a run that stored none: a downloaded one whose weights have that checksum."""
    for commit in cached_commits(model):
        candidate = msgspec.structs.replace(model, revision=commit)
        if not base_weights or base_weights_of(candidate) == base_weights:
            return commit
    return ""


def has_only_its_last_config(run: RunFolder) -> bool:
    """Whether a run that has trained has `config.toml` alone, and not yet one in `configs/`."""
    return run.config.exists() and not run.steps_in(run.configs, ".toml")


def config_as_last_trained(config: Config) -> Config:
    """Stands in for what inputs.json did not yet note, such as `data.epochs`."""
    with suppress(InputError):
        return load_record(config.run_folder.config)
    return config


def is_first_digest(digest: str) -> bool:
    """Whether a stored digest of code was taken in the older way, of `as_first_digested`."""
    return not digest.startswith(DIGEST_PREFIX)


def as_first_digested(value: Any) -> Any:
    """Settings without what was at first taken for a secret. Stored digests need every detail.

    The result may still hold a secret, so compare its digest and never store that.
    """

    def is_left_out(name: str) -> bool:
        return bool(_FIRST_SECRETS.search(name.replace("-", "_")))

    if isinstance(value, dict):
        return {
            name: as_first_digested(each)
            for name, each in value.items()
            if each is not None and not is_left_out(name)
        }
    if isinstance(value, list | tuple):
        flags = [str(item).partition("=")[0] for item in value]
        left_out = [flag.startswith("--") and is_left_out(flag) for flag in flags]
        return [
            as_first_digested(item)
            for index, item in enumerate(value)
            if not left_out[index]
            and not (index and left_out[index - 1] and "=" not in value[index - 1])
        ]
    if isinstance(value, str) and "\n" not in value:
        return re.sub(r"(?<=://)\S*@|(?<=[?&])password=[^&\s]*", "", value)
    return value


def unrecorded_pass_rule(passing: PassCriterion) -> str:
    """The rule to assume for a pass rate that has none. Such rates went by the whole reward."""
    return passing.rule if passing.is_by_sum else ""


def upgrade_evaluation(line: dict[str, Any]) -> dict[str, Any]:
    """Gives a line of eval.jsonl today's fields. At first the whole reward was its correctness."""
    return {"correctness_mean": line["reward_mean"]} | line


def measured_the_same(
    line: dict[str, Any],
    config_then: Path,
    config: Config,
    rows: Sequence[Row],
    settings_of: Callable[[Config], object],
) -> bool:
    """Whether a line of eval.jsonl that has no digest scored these rows under today's settings."""
    # Its pass@k and its rank went by the whole reward, with any bonus.
    if not PassCriterion(config.reward, config.eval.pass_reward).is_by_sum:
        return False
    try:
        before = load_record(config_then)
    except InputError:
        return False
    if settings_of(before) != settings_of(config) or line["prompts"] + line["failed"] != len(rows):
        return False
    replies = read_lines(config.run_folder.held_out_of(line["step"]))
    if not replies:
        return bool(line["sources"].keys() == {row.source for row in rows})
    encode = msgspec.json.Encoder(order="sorted").encode
    scored = {encode([each["source"], each["prompt"], each["answer"]]) for each in replies}
    return scored == {
        encode([row.source, row.prompt, row.answer]) for row in map(for_the_log, rows)
    }


def id_scheme_in_folder(run: RunFolder) -> IdScheme:
    """The run's id scheme. Older releases left no note, so a run without one has the old scheme."""
    if run.id_scheme.exists():
        return IdScheme(int(run.id_scheme.read_text()))
    has_queue = run.inbox.exists() or append_only.files_in(run.redis)
    return IdScheme.AS_STORED if has_queue else IdScheme.AS_READ


async def id_scheme_in_redis(store: Store) -> IdScheme:
    """As `id_scheme_in_folder`. A new run notes its scheme before it stores any row."""
    has_rows = await store.redis.exists(store.key("rows"))
    usual = IdScheme.AS_STORED if has_rows else IdScheme.AS_READ
    return IdScheme((await store.counters()).get("id_scheme", usual))


def row_digest(scheme: IdScheme) -> RowDigest | None:
    """What `read_rows` needs to give rows the ids of this scheme."""
    return _digest_as_stored if scheme == IdScheme.AS_STORED else None


def _digest_as_stored(record: SourceRecord, row: Row, config: DataConfig) -> str:
    """Hashes a record as older releases did: with its padding, and in its own layout."""
    given, values = record.given, record.values
    shape = given.shape if isinstance(given, TableRecord) else None
    try:
        if not record.image_files:
            stored = given.stored if isinstance(given, TableRecord) else given
            return digest_of(from_columns(plain(stored), config, row.source))
        if not in_our_layout(unpadded(values, shape), config, keep_reply=False):
            return digest_of(row)
        old = from_columns(unpadded(values, shape), config, row.source, padded=values)
        old.prompt = with_references(old.prompt, record.image_files)
        return digest_of(old)
    except InputError:
        pass
    # They could not read it that way, and hashed the row with a list of its padded fields.
    paths = set(_null_fields(values, shape))
    absent = [path for path in paths if len(path) == 1 or path[0] not in ("tools", *PROMPTS)]
    if record.image_files or not absent:
        return digest_of(row)
    return hash_of(msgspec.to_builtins(row) | {"absent": sorted(absent)})


def _null_fields(value: Any, shape: Shape | None) -> Iterator[tuple[str, ...]]:
    if shape is not None and isinstance(value, list):
        for item in value:
            yield from _null_fields(item, shape)
    elif shape is not None and isinstance(value, dict):
        for name, item in value.items():
            if item is None:
                yield (name,)
            yield from ((name, *path) for path in _null_fields(item, shape.get(name)))
