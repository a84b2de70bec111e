"""From a record with anyone's column names to a `Row`."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from rollstream.common.media import hashes_in
from rollstream.pipeline.sources.columns import (
    ANSWERS,
    PROMPTS,
    Field,
    fill,
    find,
    folded,
    listing,
    parse_cell,
    placeholders,
    refuse_forged_turn,
)
from rollstream.pipeline.sources.image_columns import (
    ANY_IMAGES,
    ImageSettings,
    refuse_bare_markers,
    saved_images,
    take_images,
    with_references,
)
from rollstream.pipeline.sources.layouts import (
    MESSAGES_AS_TEXT,
    conversation,
    in_our_layout,
    missing_system_turn,
)
from rollstream.pipeline.sources.values import (
    TableRecord,
    kind_of,
    plain,
    quoted,
    unpadded,
    without_foreign_parameters,
)
from rollstream.pipeline.spool import digest_of
from rollstream.schemas.config.rollout import HARBOR_DIGEST, HARBOR_TASK, DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Message, Row, as_messages
from rollstream.schemas.saved_reply import SavedReply

HERE = Path()


class SourceRecord(NamedTuple):
    """A source's record, on its way to becoming a row."""

    given: Mapping[str, Any]
    """As the file's reader gave it."""
    values: dict[str, Any]
    """Without its images, and in JSON's types. A table's padding is still in it."""
    image_files: list[str]
    """The hash of each image's file, which no encoder or setting changes."""


RowDigest = Callable[[SourceRecord, Row, DataConfig], str]
"""Gives the hash that a row's id is made from."""


def to_row(
    record: Mapping[str, Any],
    config: DataConfig,
    source: str,
    where: str,
    keep_reply: bool = False,
    images: ImageSettings = ANY_IMAGES,
    folder: Path = HERE,
    digest: RowDigest | None = None,
) -> Row:
    """Makes a row of a record.

    `source` is the source's name. `where` opens the message of any `InputError`.

    The paths of images count from `folder`. `digest` is for a run with an older id scheme.
    """
    try:
        # A saved rollout is what the model saw, so no column setting or template applies.
        if keep_reply and (saved := SavedReply.of(record)):
            hashes = hashes_in(saved.messages or saved.prompt)
            hashes += [name for each in saved.raw_sequences for name in each.images]
            shown, line = saved_images(hashes, images, folder), dict(record)
            if "columns" not in line:
                line["columns"] = with_long_row(saved, folder).columns
            return Row(saved.prompt, saved.answer, line, source, images=shown or UNSET)
        text, found = take_images(record, config.prompt_column, images, folder)
        padded = plain(text, config.max_row_mib)
        values = unpadded(padded, record.shape) if isinstance(record, TableRecord) else padded
        values, columns = in_our_layout(values, config, keep_reply) or (values, config)
        row = from_columns(values, columns, source, keep_reply, padded)
        system = missing_system_turn(row, config)
        with_markers = row.prompt
        row.prompt = with_references(with_markers, [each.image.hash for each in found])
        if not found:
            refuse_bare_markers(row.prompt, record, images)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    tools = row.extra.get("tools")
    if isinstance(tools, list):
        row.prompt, row.extra["tools"] = without_foreign_parameters(row.prompt, tools)
    image_files = [each.source_hash for each in found]
    if found:
        # So that the id stays the same under another `model.max_image_pixels`.
        row.digest = digest_of(replace(row, prompt=with_references(with_markers, image_files)))
        row.images = dict(each.image for each in found)
    if digest:
        row.digest = digest(SourceRecord(record, padded, image_files), row, config)
    if HARBOR_DIGEST in row.extra:
        # So that the id stays the same when the task's folder is moved.
        row.digest = digest_of(replace(row, extra=row.extra | {HARBOR_TASK: ""}))
    if system:
        # The id covers the column already, and stored ids were made without this message.
        row.digest = digest_of(row)
        row.prompt = [*system, *as_messages(row.prompt)]
    return row


def with_long_row(saved: SavedReply, folder: Path) -> SavedReply:
    """A line in `folder` with its whole answer and columns, if their file is there to be read."""
    if not saved.long_row:
        return saved
    for place in (folder / "rows", folder.absolute().parent / "rollouts" / "rows"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            whole = json.loads((place / f"{saved.long_row}.json").read_bytes())
            columns = whole["columns"] | (saved.columns or {})
            return replace(saved, answer=whole["answer"], columns=columns)
    return saved


def from_columns(
    record: dict[str, Any],
    config: DataConfig,
    source: str,
    keep_reply: bool = False,
    padded: dict[str, Any] | None = None,
) -> Row:
    """The row that a record's prompt and answer columns give.

    `padded` is the record with its table's nulls. The config may name a column that only it has.
    """

    def column(paths: tuple[str, ...]) -> Field | None:
        return find(record, paths) or (find(padded, paths) if padded else None)

    asked = column((config.prompt_column,) if config.prompt_column else PROMPTS)
    if asked is None and (config.prompt_column or not config.prompt_template):
        raise _not_found(record, "prompt", config.prompt_column)
    answered = column((config.answer_column,) if config.answer_column else ANSWERS)
    if answered is None and config.answer_column:
        raise _not_found(record, "answer", config.answer_column)
    if asked and answered and asked.name == answered.name:
        if config.prompt_column and not config.answer_column:
            answered = find({k: v for k, v in record.items() if k != asked.name}, ANSWERS)
        else:
            raise InputError(
                f"{quoted(asked.name)} is both the prompt and the answer. "
                "Name two columns with data.prompt_column and data.answer_column."
            )

    prompt, answer = asked and asked.value, answered and answered.value
    if asked and isinstance(prompt, str) and MESSAGES_AS_TEXT.match(prompt):
        prompt = parse_cell(asked)
    if asked and isinstance(prompt, list) and prompt:
        prompt, answer = conversation(prompt, asked.name, answer, keep_reply)
        if config.prompt_template:
            turn = _last_user_turn(prompt, asked.name)
            text = Field(asked.name, turn["content"])
            turn["content"] = _filled(config.prompt_template, record, column, text, answered)
    elif config.prompt_template:
        prompt = _filled(config.prompt_template, record, column, asked, answered)
    elif asked and not (isinstance(prompt, str) and prompt.strip()):
        is_empty = prompt is None or isinstance(prompt, str | list)
        found = "empty" if is_empty else kind_of(prompt)
        raise InputError(
            f"{quoted(asked.name)} is {found}. A prompt is text or a list of messages."
        )
    assert isinstance(prompt, str | list)
    if config.system_prompt:
        prompt = _with_system(prompt, config.system_prompt)

    extra = dict(record)
    for field in (asked, answered):
        if field:
            extra.pop(field.name, None)
    return Row(prompt, answer, extra, source)


def _not_found(record: dict[str, Any], what: str, wanted: str) -> InputError:
    problem = f"no {what} column {quoted(wanted)}" if wanted else f"no {what} found"
    return InputError(
        f"{problem}. {listing(record)} Name the column with --set data.{what}_column=NAME."
    )


def _last_user_turn(messages: list[Message], column: str) -> Message:
    for message in reversed(messages):
        if message["role"] == "user":
            return message
    raise InputError(f"{quoted(column)} has no user message for data.prompt_template to rewrite.")


def _filled(
    template: str,
    record: dict[str, Any],
    column: Callable[[tuple[str, ...]], Field | None],
    asked: Field | None,
    answered: Field | None,
) -> str:
    texts = {}
    for name in placeholders(template):
        field = asked if folded(name) == "prompt" else column((name,))
        if field is None:
            raise InputError(
                f"no column {quoted(name)} for data.prompt_template. {listing(record)} "
                "Double the braces to keep them as text."
            )
        if answered and field.name == answered.name:
            raise InputError(
                f"data.prompt_template would put the answer, {quoted(field.name)}, in the prompt. "
                "Double the braces to keep them as text, or set data.answer_column."
            )
        value = asked.value if asked and field.name == asked.name else field.value
        is_text = value is None or isinstance(value, str)
        texts[name] = (value or "") if is_text else json.dumps(value, ensure_ascii=False)
    if not "".join(texts.values()).strip():
        names = ", ".join(map(quoted, texts))
        raise InputError(f"everything that data.prompt_template fills in is empty: {names}.")
    refuse_forged_turn(template, texts)
    return fill(template, texts.__getitem__)


def _with_system(prompt: str | list[Message], text: str) -> list[Message]:
    messages = as_messages(prompt)
    # A system message that stands alone is the row's whole task.
    if messages[0]["role"] == "system" and len(messages) > 1:
        messages = messages[1:]
    return [{"role": "system", "content": text}, *messages]
