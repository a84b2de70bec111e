import json
import shutil
import zlib

import pytest

from rollstream.control.sft import _conversations
from rollstream.pipeline.sources import to_rows
from rollstream.rollout.chat.renderer import Chat
from rollstream.rollout.chat.supervised import supervised_examples
from rollstream.schemas.config import Config, ModelConfig, RunConfig
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Row, packed
from rollstream.state.checkpoints import Checkpoint, Checkpoints
from tests.rollout.episodes import SMOL
from tests.support.runs import JOINED

FORGETS_THOUGHTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TURNS = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "<think>hm</think>Yes."},
    {"role": "user", "content": "Two?"},
]


def trained_text(chat, row):
    return [
        chat.tokenizer.decode([id for id, counts in zip(ids, mask, strict=True) if counts])
        for ids, mask in supervised_examples(chat, row)
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, ["<think>hm</think>Yes.<|im_end|>No.<|im_end|>"]),
        (FORGETS_THOUGHTS, ["<think>hm</think>Yes.<|im_end|>", "No.<|im_end|>"]),
    ],
    ids=["appending", "rewriting"],
)
def test_only_assistant_turns_are_trained_each_in_the_context_that_sampling_gives(
    template, expected
):
    chat = Chat(ModelConfig(path=SMOL, chat_template=template))
    assert trained_text(chat, Row(TURNS, "No.")) == expected
    *_, (ids, _) = supervised_examples(chat, Row(TURNS, "No."))
    assert ids[: len(chat.render(TURNS))] == chat.render(TURNS)


@pytest.mark.parametrize("template", [None, FORGETS_THOUGHTS], ids=["appending", "rewriting"])
@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}])
def test_a_turn_of_no_weight_is_context_and_is_not_trained(template, off):
    chat = Chat(ModelConfig(path=SMOL, chat_template=template))
    wrong, right = ({"role": "assistant", "content": text} for text in ("five", "four"))
    turns = [TURNS[0] | {"weight": 0}, wrong | off, TURNS[2], right | {"weight": 1}]
    for messages in (turns, [*turns, TURNS[2], wrong | off]):
        [row] = to_rows([{"messages": messages}], DataConfig(), keep_reply=True)
        assert trained_text(chat, row) == ["four<|im_end|>"]
        [(ids, _)] = supervised_examples(chat, row)
        assert chat.tokenizer.decode(ids).count("five") == 1


@pytest.mark.parametrize("weight", [0.5, "0", -1])
def test_a_weight_that_cannot_be_honoured_is_refused(weight):
    with pytest.raises(InputError, match="must be the number 0 or 1"):
        trained_text(Chat(ModelConfig(path=SMOL)), Row([TURNS[0], TURNS[1] | {"weight": weight}]))


def test_rows_with_nothing_to_learn_are_counted_and_a_source_of_only_those_is_refused(
    tiny_model, tmp_path, caplog
):
    def conversations(*records):
        (file := tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, records)))
        model = ModelConfig(path=str(tiny_model), chat_template=JOINED)
        return _conversations(Config(model=model, data=DataConfig(train=[str(file)])))

    empty = {"instruction": "1", "input": "2", "output": ""}
    unweighted = {"messages": [TURNS[0], TURNS[1] | {"weight": 0}]}
    [[example]] = conversations(empty | {"output": "3"}, empty, unweighted)
    assert (list(memoryview(example.token_ids).cast("i")), example.start) == ([3, 4, 5], 2)
    assert "Left out 2 of 3 rows. The first: set, conversation 2" in caplog.text
    for records in ([empty, unweighted], [empty | {"output": "3"}, {"messages": TURNS}]):
        with pytest.raises(InputError, match="nothing to learn"):
            conversations(*records)


def test_a_completion_column_wins_over_the_answer(tiny_model):
    chat = Chat(ModelConfig(path=str(tiny_model)))
    assert trained_text(chat, Row("1 2", "3", {"completion": None, "Response": "4 5"})) == [
        "4 5 <eos>"
    ]


def test_reasoning_is_trained_even_where_the_template_drops_it_from_the_last_turn():
    template = FORGETS_THOUGHTS.replace("m.content if loop.last else ", "")
    chat = Chat(ModelConfig(path=SMOL, chat_template=template))
    assert trained_text(chat, Row(TURNS[:2])) == ["<think>hm</think>Yes.<|im_end|>"]


def test_a_closing_turn_is_trained_whole_whatever_the_other_columns_say():
    template = FORGETS_THOUGHTS.replace(
        "<|im_end|>",
        "{{ m.reasoning_content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}"
        "{% endfor %}<|im_end|>",
    )
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    closing = {"role": "assistant", "reasoning_content": "So:", "tool_calls": [call]}
    record = {"messages": [TURNS[0], closing], "output": "unrelated", "answer": "2"}
    [row] = to_rows([record], DataConfig(), keep_reply=True)
    chat = Chat(ModelConfig(path=SMOL, chat_template=template))
    assert trained_text(chat, row) == ['So:{"a": 1}<|im_end|>']


@pytest.mark.parametrize("answer", [None, "", ["a", "b"], {"a": 1}])
def test_a_row_with_no_reply_is_refused(tiny_model, answer):
    with pytest.raises(InputError, match="nothing to learn"):
        trained_text(Chat(ModelConfig(path=str(tiny_model))), Row("1 2", answer))


def test_text_that_the_template_would_drop_beside_a_call_is_refused():
    template = FORGETS_THOUGHTS.replace(
        "m.content if loop.last",
        "m.tool_calls | tojson if m.tool_calls else m.content if loop.last",
    )
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    reply = {"role": "assistant", "content": "Let me add.", "tool_calls": [call]}
    with pytest.raises(InputError, match="leaves out the text of a reply beside its tool calls"):
        trained_text(Chat(ModelConfig(path=SMOL, chat_template=template)), Row([TURNS[0], reply]))


def test_a_template_that_ends_no_reply_is_pointed_out(tiny_model, caplog):
    chat = Chat(ModelConfig(path=str(tiny_model), chat_template=JOINED))
    assert trained_text(chat, Row("1 2", "3")) == ["3"]
    assert "does not learn to stop" in caplog.text


def test_replies_end_with_eos_where_the_models_own_template_ends_none(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(JOINED)
    roles = ["user", "assistant"] * 2
    row = {"messages": [{"role": role, "content": str(n)} for n, role in enumerate(roles)]}
    (file := tmp_path / "set.jsonl").write_text(json.dumps(row))
    model, data = ModelConfig(path=str(folder)), DataConfig(train=[str(file)])
    config = Config(run=RunConfig(dir=str(tmp_path / "run")), model=model, data=data)
    chat = Chat(model)
    eos, texts = [chat.tokenizer.eos_token_id], ("0 1", "0 1 2 3")

    def token_ids():
        return [list(memoryview(each.token_ids).cast("i")) for each in _conversations(config)[0]]

    assert token_ids() == [chat.encode(text) + eos for text in texts]

    # A run that began without it can resume.
    earlier = chat.encode(texts[1])
    checksum = str(zlib.crc32(packed("i", earlier)))
    saved = Checkpoint(
        kind="sft", run_id="", settings={}, step=1, trained=1, data_checksum=checksum
    )
    Checkpoints(config.run_folder).commit(saved, keep=1)
    assert token_ids() == [earlier]
