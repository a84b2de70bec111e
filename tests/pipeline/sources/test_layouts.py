"""Alpaca's, ShareGPT's and OpenAI's rows, as they are shipped."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from rollstream.common.media import hashes_in
from rollstream.pipeline.sources import read_rows, to_rows
from rollstream.pipeline.spool import IdScheme, Spool, digest_of
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Row
from rollstream.state.migrations import row_digest
from tests.support.vision import picture

ALPACA = {"instruction": "Reverse it.", "input": "stop", "output": "pots"}
JOINED = "Reverse it.\n\nstop"
CALL = {"name": "add", "arguments": {"a": 1}}
TOOL_CALLS = [{"type": "function", "function": CALL}]


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def shared(*pairs):
    return {"conversations": turns(*pairs, keys=("from", "value"))}


def row(record, keep_reply=False, **config):
    [only] = to_rows([record], DataConfig(**config), keep_reply=keep_reply)
    return only


@pytest.mark.parametrize(
    ("record", "config", "prompt"),
    [
        (ALPACA, {}, JOINED),
        (ALPACA | {"input": ""}, {}, "Reverse it."),
        (ALPACA | {"input": None, "prompt": None}, {}, "Reverse it."),
        (ALPACA | {"input": [1, 2]}, {}, "Reverse it.\n\n[1, 2]"),
        ({"Instruction": "Reverse it.", "context": "stop", "response": "pots"}, {}, JOINED),
        (ALPACA, {"prompt_template": "{prompt} Be brief."}, f"{JOINED} Be brief."),
        (
            ALPACA | {"system": "Be brief.", "history": [["Hi", "Hello"]]},
            {},
            turns(
                ("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", JOINED)
            ),
        ),
    ],
)
def test_alpacas_input_follows_its_instruction(record, config, prompt):
    made = row(record, **config)
    assert (made.prompt, made.answer) == (prompt, "pots")


def test_naming_the_instruction_keeps_the_input_and_a_template_decides_for_itself():
    assert row(ALPACA, prompt_column="instruction").prompt == JOINED
    assert row(ALPACA, prompt_template="{instruction}") == Row("Reverse it.", None, ALPACA)
    named = {"prompt_column": "instruction", "prompt_template": "{input}: {prompt}"}
    assert row(ALPACA, **named).prompt == "stop: Reverse it."
    assert row(ALPACA | {"question": "Why?"}) == Row("Why?", None, ALPACA)


def test_sharegpts_turns_get_their_roles():
    record = shared(("human", "A fruit?"), ("gpt", "A plum."))
    asked = turns(("user", "A fruit?"))
    for config in ({}, {"prompt_column": "conversations"}):
        assert row(record, **config) == Row(asked, "A plum.")
    assert row({"messages": record["conversations"]}) == Row(asked, "A plum.")
    assert row({"conversation": asked}) == Row(asked)
    assert row(record | {"system": "Be brief."}).prompt == turns(("system", "Be brief.")) + asked


@pytest.mark.parametrize("keys", [("role", "content"), ("role", "value"), ("from", "content")])
@pytest.mark.parametrize("roles", [("human", "gpt"), ("Human", "Assistant"), ("user", "model")])
@pytest.mark.parametrize("column", ["conversations", "messages"])
def test_sharegpts_speakers_are_read_under_either_key(keys, roles, column):
    given = turns(*zip(roles, ("A fruit?", "A plum."), strict=True), keys=keys)
    expected = Row(turns(("user", "A fruit?")), "A plum.")
    assert row({column: given}) == expected
    if "role" in keys:
        assert row({column: json.dumps(given)}) == expected


ORCA = {"id": "niv.1", "system_prompt": "Be brief.", "question": "A fruit?", "response": "A plum."}


@pytest.mark.parametrize("column", ["system_prompt", "System_Message", "system"])
@pytest.mark.parametrize(
    "record",
    [
        {"question": "A fruit?"},
        {"instruction": "A fruit?"},
        {"messages": turns(("user", "A fruit?"))},
        shared(("human", "A fruit?")),
    ],
)
def test_a_column_gives_the_system_message(record, column):
    record = record | {column: "Be brief."}
    assert row(record).prompt == turns(("system", "Be brief."), ("user", "A fruit?"))
    assert row(record, system_prompt="No.").prompt == turns(("system", "No."), ("user", "A fruit?"))


def test_a_system_column_is_not_added_where_it_is_empty_or_has_its_place():
    assert row(ORCA | {"system_prompt": ""}).prompt == "A fruit?"
    assert row(ORCA, prompt_template="{system_prompt} {prompt}").prompt == "Be brief. A fruit?"
    assert row(ORCA, prompt_column="system_prompt").prompt == "Be brief."
    for whole in ("<|im_start|>user\nHi", turns(("system", "No."), ("user", "Hi"))):
        assert row(ORCA | {"question": whole}).prompt == whole


@pytest.mark.parametrize("scheme", IdScheme)
def test_a_system_column_changes_no_stored_id(scheme):
    [made] = to_rows([ORCA], DataConfig(), digest=row_digest(scheme))
    columns = {name: value for name, value in ORCA.items() if name != "question"}
    assert digest_of(made) == digest_of(Row("A fruit?", None, columns))
    assert digest_of(made) != digest_of(row(ORCA | {"system_prompt": "Be long."}))


def test_a_chat_that_breaks_off_is_trained_up_to_its_last_reply():
    record = shared(("human", "A"), ("gpt", "B"), ("human", "C"))
    whole = turns(("user", "A"), ("assistant", "B"), ("user", "C"))
    assert row(record, keep_reply=True).prompt == whole[:2]
    assert row(record).prompt == row(record | {"response": "D"}, keep_reply=True).prompt == whole


def test_older_function_calls_become_tool_calls():
    expected = turns(("user", "Add."), ("assistant", ""), ("tool", "1"), ("assistant", "One."))
    expected[1]["tool_calls"] = TOOL_CALLS
    calling = ("function_call", json.dumps(CALL)), ("observation", "1")
    sharegpt = shared(("human", "Add."), *calling, ("gpt", "One."))
    assert row(sharegpt, keep_reply=True).prompt == expected

    older = [{"role": "assistant", "function_call": CALL}, {"role": "function", "content": "1"}]
    record = {"messages": [expected[0], *older, expected[3]], "functions": [{"name": "add"}]}
    made = row(record, keep_reply=True)
    assert made.prompt == expected
    assert made.extra["tools"] == [{"type": "function", "function": {"name": "add"}}]


def test_llavas_image_takes_the_place_of_its_marker():
    made = row(shared(("human", "<image>\nWhat?"), ("gpt", "Red.")) | {"image": picture()})
    assert hashes_in(made.prompt) == list(made.images) and made.answer == "Red."
    parts = [{"type": "image", "image": picture()}, {"type": "text", "text": "\nWhat?"}]
    assert row({"conversations": turns(("user", parts))}).prompt == made.prompt


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (shared(("alice", "Hi")), '"conversations", message 1: "role" is "alice"'),
        (shared(("human", "Hi"), ("function_call", "add(1)")), 'not JSON with a "name"'),
        (ALPACA | {"history": ["Hi"]}, '"history" must be a list of'),
        ({"conversation": "A: Hi"}, "no prompt found"),
    ],
)
def test_what_only_resembles_a_layout_is_refused(record, message):
    with pytest.raises(InputError, match=message):
        row(record)


def test_tables_give_the_same_prompts(tmp_path):
    records = [ALPACA, ALPACA | {"input": None}, shared(("human", "A"), ("gpt", "B"))]
    columns = [*ALPACA, "conversations"]
    padded = [dict.fromkeys(columns) | each for each in records]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(padded), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        file.write("My examples\n")
        writer = csv.DictWriter(file, columns, delimiter=";")
        writer.writeheader()
        writer.writerows([*records[:2], {"conversations": json.dumps(records[2]["conversations"])}])
    expected = [(JOINED, "pots"), ("Reverse it.", "pots"), (turns(("user", "A")), "B")]
    for name in ("a.parquet", "a.csv"):
        rows = read_rows([str(tmp_path / name)], DataConfig())
        assert [(each.prompt, each.answer) for each in rows] == expected


OLDER_CALL = {"role": "assistant", "content": "", "function_call": CALL}
READ_BEFORE = [
    (ALPACA, {"prompt_column": "instruction"}),
    (ALPACA | {"image": picture()}, {"prompt_column": "instruction"}),
    (ALPACA, {"prompt_template": "{instruction} {input}"}),
    ({"messages": [*turns(("user", "A")), OLDER_CALL, *turns(("user", "B"))]}, {}),
    ({"conversations": turns(("user", "A")), "system": "S"}, {"prompt_column": "conversations"}),
    ({"question": "Q"} | shared(("human", "A")), {}),
]


def test_rows_that_earlier_releases_read_keep_the_ids_that_those_gave_them():
    spool = Spool(io.BytesIO())
    digest = row_digest(IdScheme.AS_STORED)
    for record, config in READ_BEFORE:
        spool.fill(to_rows([record], DataConfig(**config), digest=digest))
    assert spool.ids_by_source()["default"] == [
        "48ba2420836315c3-0",
        "161ace4f4fb6affc-0",
        "9551cd0806cc9229-0",
        "ccc22909b9167439-0",
        "cebebbb42d60dace-0",
        "3996427db82dc859-0",
    ]
