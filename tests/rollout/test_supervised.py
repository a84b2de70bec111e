import pytest

from rollout.chat import Chat
from rollout.supervised import supervised_examples
from schemas.config import ModelConfig
from schemas.messages import Row

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def test_a_completion_column_wins_over_the_answer(tiny_model):
    chat = Chat(ModelConfig(path=str(tiny_model)))
    assert trained_text(chat, Row("1 2", "3", {"completion": "4 5"})) == ["4 5 <eos>"]
