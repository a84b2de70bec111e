"""What is learnt from templates that no family has, what is refused, and what a row may bring."""

import threading

import aiohttp
import pytest

from rollstream.rollout.chat.renderer import LONG, Chat, round_trip
from rollstream.rollout.rewards.built_in import after_reasoning
from rollstream.schemas.config import ModelConfig
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Row
from tests.rollout.chat.families import FAMILIES, chat_with, write_tokenizer
from tests.rollout.chat.test_supervised import trained_text
from tests.rollout.episodes import (
    END,
    SMOL,
    SPEAK,
    Script,
    chat_for,
    encode,
    rig_at,
    scripted,
    text_of,
    turns,
    user,
)
from tests.support.runs import JOINED

TYPES = {"text": {"type": "string"}, "items": {"type": "array"}}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"properties": TYPES}}}]
RENDERED = f"<|im_start|>user\nMake 6.{END}\n{SPEAK}<think>"


def template(call="", reasoning=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>"
        f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        "<E>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )


@pytest.mark.parametrize(
    ("call", "written"),
    [
        ("{{ f.name + ' ' + f.arguments }}", 'note {"text": "x", "items": [1]}'),
        (
            "[CALL]{{ f.name }}[ID]{{ c.id }}[WITH]{{ f.arguments | tojson }}",
            '[CALL]note[ID]a1b2[WITH]{"text": "x", "items": [1]}',
        ),
        (
            "[CALL][{{ {'tool': f.name, 'input': f.arguments, 'id': c.id} | tojson }}]",
            '[CALL] [{"tool": "note", "input": {"text": "x", "items": [1]}}]',
        ),
        (
            '<invoke name="{{ f.name }}">{% for k, v in f.arguments.items() %}'
            '<arg name="{{ k }}">{{ v }}</arg>{% endfor %}</invoke>',
            '<invoke name="note">\n<arg name="text">x</arg>\n<arg name="items">[1]</arg></invoke>',
        ),
    ],
    ids=["arguments as text", "an id between", "other keys", "attributes"],
)
def test_a_format_that_the_code_has_never_seen_is_learnt(tmp_path, call, written):
    chat = chat_with(tmp_path, template(call), "<E> <|assistant|> [CALL] [ID] [WITH]")
    assert round_trip(chat, "tools") == []
    [read] = chat.parse(chat.decode(chat.encode(written + "<E>")), TOOLS)[1]
    assert (read.name, read.arguments) == ("note", {"text": "x", "items": [1]})


@pytest.mark.parametrize("name", ["Qwen 3", "Gemma 4", "gpt-oss", "Mistral Medium 3.5, Large 4"])
def test_reasoning_is_known_by_its_tokens_where_the_template_never_writes_it(tmp_path, name):
    [family] = [each for each in FAMILIES if each.name == name]
    chat = chat_with(tmp_path, template(), f"<E> {family.special}")
    reply = family.thinking("Six sevens make 41") + family.answer.format(42) + "<E>"
    assert after_reasoning(chat.decode(chat.encode(reply))).strip() == "42"


def test_markers_of_reasoning_are_learnt_from_the_template(tmp_path):
    reasoning = "<|muse|>{{ m.reasoning_content }}<|speak|>"
    chat = chat_with(tmp_path, template(reasoning=reasoning), "<E> <|muse|> <|speak|>")
    assert chat.decode(chat.encode("<|muse|>Hm<|speak|>42<E>")) == "<think>Hm</think>42"


UNREAD_CALL = (
    "<do>{% for k, v in f.arguments.items() %}{{ k }}: {{ v }}\n{% endfor %}@{{ f.name }}</do>"
)
CHANNELS = (
    "{% for m in messages %}{% if m.reasoning_content %}<S>self<M>{{ m.reasoning_content }}<N>"
    "{% endif %}<S>{{ m.role }}<M>{{ m.content }}<E>{% endfor %}"
)


def test_a_call_that_is_not_read_back_refuses_only_what_needs_calls(tmp_path, caplog):
    chat = chat_with(tmp_path, template(UNREAD_CALL), "<E>")
    with pytest.raises(InputError, match=r"cannot be read.*<do>probe_text: .*read as no call"):
        round_trip(chat, "tools")
    assert round_trip(chat, "single_turn") == []
    assert "would go unread" in round_trip(chat, "mine.py:agent")[0]
    chat.parse("<do>", TOOLS)
    assert "Tool calls go unread" in caplog.text


@pytest.mark.parametrize(
    ("source", "before"),
    [
        (CHANNELS, "selfProbeReasoningassistant"),
        ("{% for m in messages %}<S>{{ m.role }}<M>{{ m.content }}<E>{% endfor %}", "assistant"),
        (
            "{% for m in messages %}{{ m.reasoning_content }} {{ m.content }}<E>{% endfor %}",
            "ProbeReasoning ",
        ),
    ],
)
def test_what_would_run_into_the_answer_is_refused(tmp_path, source, before):
    chat = chat_with(tmp_path, source, "<E> <S> <M> <N>")
    with pytest.raises(InputError, match=f"read as '{before}ProbeAnswer'"):
        round_trip(chat, "single_turn")


def test_the_models_own_response_template_reads_what_is_not_understood(tmp_path):
    fields = {
        "thinking": {"open": "<S>self<M>", "close": "<N>"},
        "content": {"open": "<S>assistant<M>", "close_pattern": "<E>|(?=<do>)"},
        "tool_calls": {
            "open": "<do>",
            "close_pattern": r"@(?P<name>\w+)</do>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    }
    calls = (
        "{% for c in m.tool_calls or [] %}"
        "<do>{{ c.function.arguments | tojson }}@{{ c.function.name }}</do>{% endfor %}<E>"
    )
    source = "{{ tools | tojson }}" + CHANNELS.replace("<E>", calls)
    own = {"start_anchor": "<E>", "fields": fields}
    chat = chat_with(tmp_path, source, "<E> <S> <M> <N>", response_template=own)
    assert round_trip(chat, "tools") == []
    reply = '<S>self<M>Hm<N><S>assistant<M>So<do>{"text": "x"}@note</do><E>'
    message, [call] = chat.parse(chat.decode(chat.encode(reply)), TOOLS)
    assert (message["content"], call.arguments) == ("<think>Hm</think>So", {"text": "x"})
    [malformed] = chat.parse(chat.decode(chat.encode(reply.replace("}", ""))), TOOLS)[1]
    assert malformed.reason


@pytest.mark.parametrize(
    "source",
    [
        JOINED,
        "{{ messages[0].content }} thinking={{ enable_thinking | default(true) }}",
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: ",
        "{{ raise_exception('No system message') if messages[0].role != 'system' }}",
        None,
    ],
)
def test_a_bare_template_is_accepted_and_adds_no_stop(tiny_model, source):
    chat = Chat(ModelConfig(path=str(tiny_model), chat_template=source))
    assert round_trip(chat, "single_turn") == round_trip(chat, "mine.py:agent") == []
    assert chat.stop_ids() == ()


@pytest.mark.parametrize("workflow", ["environment", "tools"])
def test_conversations_are_refused_at_the_start_without_a_template(tiny_model, workflow):
    with pytest.raises(InputError, match="has no chat template"):
        round_trip(Chat(ModelConfig(path=str(tiny_model))), workflow)


async def test_a_stop_string_that_is_a_special_token_ends_the_reply():
    async with scripted(Script("Fine<|im_start|>and more"), stop=["<|im_start|>"]) as rig:
        (trajectory,) = await rig.sample()
    assert (trajectory.completion, trajectory.truncated) == ("Fine", False)


def test_a_reply_that_loops_on_a_broken_call_gives_a_bounded_number_of_errors():
    _, calls = chat_for().parse("<tool_call><function=note><parameter=text>" * 5000, TOOLS)
    assert len(calls) == 32


@pytest.mark.parametrize("history", ["append", "template"])
async def test_an_episode_goes_on_from_a_rendered_prompt(history):
    script = Script(f"Hm</think>2*3{END}")
    async with scripted(script, history=history) as rig:
        (trajectory,) = await rig.sample(turns(2), prompt=RENDERED)
    later = f"Hm</think>2*3{END}\n<|im_start|>user\nMore{END}\n{SPEAK}"
    assert script.requests[1]["token_ids"] == encode(RENDERED) + encode(later)
    assert text_of(trajectory.segments[0]).startswith(RENDERED)


@pytest.mark.parametrize(
    ("setting", "prompt", "is_kept", "warning"),
    [
        (None, RENDERED, True, "used as they are"),
        (True, RENDERED, True, None),
        (False, RENDERED, False, None),
        (True, "User: Hi\nAssistant:", True, None),
        (None, "What does <|im_start|> mean?", False, None),
        (None, [{"role": "system", "content": "Be brief."}, user(RENDERED)], False, "second time"),
    ],
)
def test_rendered_prompts_are_noticed_unless_the_config_decides(setting, prompt, is_kept, warning):
    warnings = []
    chat = Chat(ModelConfig(path=SMOL, rendered_prompts=setting), warnings.append)
    assert (chat.tokenizer.decode(chat.render(prompt)) == prompt) == is_kept
    assert [warning in each for each in warnings] == ([True] if warning else [])
    if is_kept:
        ending = "Hm</think>6" if prompt == RENDERED else "6"
        assert trained_text(chat, Row(prompt, ending)) == [ending + END]


@pytest.mark.parametrize("workflow", [None, turns(1)], ids=["single_turn", "workflow"])
async def test_a_rows_template_arguments_win_over_the_configs(tmp_path, workflow):
    source = "{% for m in messages %}{{ m.content }} {{ a }}{{ b }}<E>{% endfor %}"
    path = str(write_tokenizer(tmp_path, source, "<E>"))
    chat = Chat(ModelConfig(path=path, chat_template_kwargs={"a": 1, "b": 2}))
    script = Script(chat.encode("Fine<E>"))
    async with script.serving() as url, rig_at(url, chat) as rig:
        for kwargs in ({"a": 7, "b": None}, '{"b": 8}', None):
            await rig.sample(workflow, chat_template_kwargs=kwargs)
        for kwargs in ("{oops", [1], {"chat_template": "{{ 1 }}"}):
            with pytest.raises(TaskError, match='row\'s "chat_template_kwargs"'):
                await rig.sample(workflow, chat_template_kwargs=kwargs)
    prompts = [chat.decode(request["token_ids"]) for request in script.requests]
    assert prompts == ["Hi 72", "Hi 18", "Hi 12"]
    assert trained_text(chat, Row("Hi", "So", {"chat_template_kwargs": {"a": 7}})) == ["So 72<E>"]


async def test_long_texts_are_tokenised_off_the_event_loop_and_short_ones_on_it(monkeypatch):
    chat, long, seen = chat_for(), "word " * LONG, set()

    def watched(text, encode=chat.encode, **options):
        seen.add((len(text) > LONG, threading.current_thread() is threading.main_thread()))
        return encode(text, **options)

    async def ask_gateway(url, key, content):
        body, headers = {"messages": [user(content)]}, {"Authorization": f"Bearer {key}"}
        request = aiohttp.request("POST", f"{url}/chat/completions", json=body, headers=headers)
        async with request as response:
            response.raise_for_status()

    async def agent(episode, row):
        await ask_gateway(episode.base_url, episode.api_key, row["prompt"])

    script = Script(f"Fine{END}")
    monkeypatch.setattr(chat, "encode", watched)
    async with scripted(script, max_length=2 * LONG) as rig:
        for text, expected in (("Hi", {(False, True)}), (long, {(True, False)})):
            for ask in (
                lambda text: rig.sample(prompt=text),
                lambda text: rig.sample(turns(1), prompt=text),
                lambda text: rig.sample(agent, prompt=text),
                lambda text: ask_gateway(rig.gateway.url, "any", text),
            ):
                seen.clear()
                await ask(text)
                assert seen == expected
        seen.clear()
        await rig.sample(turns(2, observation=long))
        assert seen == {(False, True), (True, False)}
