"""TableRecords from Arrow's typed tables: Parquet, `.arrow` files and `datasets`.

What a table has lost cannot be restored. A null that was meant is left out with the padding, and 1
in a column with 1.5 stays 1.0. The JSON loader of `datasets` also loses how a time was spelt, and
reads "12" as 12 in a column of mixed types.
"""

import datetime
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import pyarrow
import pyarrow.parquet
from pyarrow import types

from rollstream.common.text import printable
from rollstream.pipeline.sources.places import hub_parts
from rollstream.pipeline.sources.values import Shape, TableRecord, parse_json
from rollstream.schemas.errors import InputError

TableRecords = Iterator[TableRecord | InputError]
_Restore = Callable[[Any], Any]

_BATCH = 128
# What `datasets` makes of text that looks like a date, and Parquet of that.
_FROM_DATES = ("timestamp[s]", "timestamp[ms]")


def read_file(file: str, kind: str) -> TableRecords:
    try:
        if kind == "arrow":
            with pyarrow.memory_map(file) as mapped:
                schema, batches = _open_arrow(mapped)
                yield from _restored(_records(batches), schema, is_decoded=False)
            return
        # Unless it is told otherwise, pyarrow holds a whole row group's bytes in memory.
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            batches = table.iter_batches(_BATCH, use_threads=False)
            yield from _restored(_records(batches), table.schema_arrow, is_decoded=False)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise InputError(printable(f"Cannot read {file} as {kind.title()}: {error}")) from None


def _open_arrow(mapped: Any) -> tuple[Any, Iterable[Any]]:
    """`datasets` writes Arrow's stream format. pandas and Polars write its file format."""
    if mapped.size() and mapped.read_at(6, 0) == b"ARROW1":
        file = pyarrow.ipc.open_file(mapped)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    stream = pyarrow.ipc.open_stream(mapped)
    return stream.schema, stream


def read_hub(place: str) -> TableRecords:
    import datasets

    path, subset, split = hub_parts(place)
    try:
        dataset = datasets.load_dataset(path, subset, split=split)
        records = (
            dict(zip(batch, values, strict=True))
            for batch in dataset.iter(_BATCH)
            for values in zip(*batch.values(), strict=True)
        )
        yield from read_dataset(dataset, dataset.features, records)
    # The errors of `datasets`, and of the file and network libraries under it, share no base.
    except Exception as error:
        reason = printable(" ".join(f"{error} {error.__cause__ or ''}".split()).rstrip("."))
        raise InputError(
            f"Cannot load {printable(place)} (read as hf:ID:SUBSET:SPLIT): {reason}."
        ) from None


def read_dataset(dataset: Any, features: Any, records: Any = None) -> TableRecords:
    """Yields the records of a `datasets` dataset, with their values as they were in JSON.

    `records`, if given, is a faster way through the dataset than row by row.
    """
    schema = features.arrow_schema
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    if b'"_type": "Image"' in schema.metadata[b"huggingface"] and not has_transform:
        # `datasets` would decode the files itself, with no limit and no row in its errors.
        tables = dataset.with_format("arrow").iter(_BATCH)
        return _restored(_records(tables), schema, is_decoded=False)
    return _restored(records or dataset, schema, is_decoded=True)


def _records(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (record for batch in batches for record in batch.to_pylist())


def _restored(records: Iterable[Mapping[str, Any]], schema: Any, is_decoded: bool) -> TableRecords:
    """`is_decoded`: the values of JSON fields have been parsed."""
    table, features = pyarrow.struct(schema), {}
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    restore, shape = _restorer(table, features, is_decoded), _shape(table) or {}
    for record in records:
        try:
            yield TableRecord(restore(record) if restore else record, record, shape)
        except InputError as error:
            yield InputError(f"a field of the JSON type is {error}")


def _shape(kind: Any) -> Shape | None:
    if types.is_struct(kind):
        return {field.name: _shape(field.type) for field in kind}
    return _shape(kind.value_type) if hasattr(kind, "value_type") else None


def _restorer(kind: Any, feature: Any, is_decoded: bool) -> _Restore | None:
    """What turns a value of this type back into the JSON that it came from, if anything must."""
    within = partial(_restorer, is_decoded=is_decoded)
    feature = feature if isinstance(feature, dict) else {}
    if types.is_struct(kind):
        fields = {field.name: within(field.type, feature.get(field.name)) for field in kind}
        return partial(_struct, fields) if any(fields.values()) else None
    if types.is_map(kind):
        item = within(kind.item_type, None)
        return lambda pairs: {key: _apply(item, value) for key, value in dict(pairs).items()}
    if types.is_dictionary(kind):
        return within(kind.value_type, feature)
    if hasattr(kind, "value_type"):
        item = within(kind.value_type, feature.get("feature"))
        return item and (lambda values: [_apply(item, value) for value in values])
    if getattr(kind, "extension_name", "") == "arrow.json":
        return None if is_decoded else parse_json
    if types.is_float32(kind):
        return lambda number: float(str(numpy.float32(number)))
    return _date if feature.get("dtype") in _FROM_DATES else None


def _apply(restore: _Restore | None, value: Any) -> Any:
    return restore(value) if restore and value is not None else value


def _struct(fields: dict[str, _Restore | None], value: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _apply(fields.get(name), item) for name, item in value.items()}


def _date(moment: Any) -> Any:
    is_midnight = isinstance(moment, datetime.datetime) and moment.time() == datetime.time()
    return moment.date() if is_midnight else moment
