"""Tool calls: reading them from a reply, and the `tools` workflow."""

import asyncio
import json
import os
import threading

import pytest

from rollstream.common.text import remember_secrets
from rollstream.rollout.chat.tool_calls import ToolCall
from rollstream.schemas.config import Config
from rollstream.schemas.messages import encode as pack
from tests.rollout.episodes import (
    END,
    REWRITING,
    SPEAK,
    UNTAGGED,
    Script,
    chat_for,
    scripted,
    text_of,
)

TYPES = {"a": {"type": "integer"}, "b": {"type": "string"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TYPES}}}]
MEETING = threading.Barrier(2)


def add(a: int, b: int) -> dict:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return {"sum": a + b}


def meet() -> str:
    """Returns only while another call of it is running."""
    MEETING.wait(30)
    return "met"


async def hang() -> None:
    """Never returns."""
    await asyncio.Event().wait()


def using(*names, **options):
    tools = [f"tests.rollout.chat.test_tool_calls:{name}" for name in names]
    return {"workflow": "tools", "workflow_kwargs": {"tools": tools, **options}}


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(**arguments):
    inner = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


def llama(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments})


def results(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"So.\n{hermes('f', a=1)}\n{hermes('f')}", "So.", [{"a": 1}, {}]),
        (xml(a=7, b="007") + xml(b="  x\n  y"), "", [{"a": 7, "b": "007"}, {"b": "  x\n  y"}]),
        (xml(), "", [{}]),
        (f"{llama('f', b='};{')}; {llama('f', a=2)}", "", [{"b": "};{"}, {"a": 2}]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [{"a": 1}]),
        (f"<think>{hermes('f', a=1)}</think>{hermes('f', a=2)}", None, [{"a": 2}]),
        (f"<think>{hermes('f')}", None, []),
        ('{"name": "Ada", "age": 36}', None, []),
        (f"<tool_call>{{oops}}</tool_call>{hermes('f')}", "<tool_call>{oops}</tool_call>", [0, {}]),
        (hermes("f")[:-5], None, [0]),
        ("<tool_call>[1]</tool_call>", None, [0]),
        ('<tool_call>{"name": "f", "arguments": {"b": "\\ud800"}}</tool_call>', None, [0]),
        pytest.param(f"<tool_call>{'[' * 10**5}</tool_call>", None, [0], id="deep"),
        (xml(a=1).replace("</parameter>", ""), None, [0]),
        (llama("f", a=1)[:-1], None, [0]),
    ],
)
def test_calls_are_read_in_order(text, content, calls):
    """0 stands for a malformed call."""
    message, found = chat_for().parse(text, TOOLS)
    assert [call.arguments if isinstance(call, ToolCall) else 0 for call in found] == calls
    written = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    assert written == [call for call in calls if call != 0]
    assert content is None or message["content"] == content


def test_bare_json_is_no_call_for_a_model_that_tags_them():
    assert chat_for(REWRITING).parse(llama("f"), TOOLS)[1] == []


async def test_parallel_calls_run_at_once_and_their_results_are_masked():
    calls = hermes("meet") + hermes("add", a=2**70, b=1) + hermes("meet")
    script = Script(f"<think>Hm</think>{calls}{END}", f"Done{END}")
    async with scripted(script, REWRITING, **using("add", "meet")) as rig:
        (trajectory,) = await rig.sample()
    script.check(trajectory)
    assert results(trajectory) == ["met", f'{{"sum": {2**70 + 1}}}', "met"]
    (segment,) = trajectory.segments
    assert "One number." in text_of(segment)
    assert text_of(segment).endswith(f"<|im_start|>tool\nmet{END}\n{SPEAK}Done{END}")
    assert (rig.scored[0].completion, rig.scored[0].messages) == ("Done", trajectory.messages)
    assert pack(trajectory)


async def test_whatever_goes_wrong_with_a_call_is_shown_to_the_model():
    calls = [hermes("add", a=1, b="x"), "<tool_call>{</tool_call>", hermes("mul"), hermes("add")]
    script = Script("".join(calls) + END, "<tool_call>", f"Sorry{END}")
    async with scripted(script, REWRITING, **using("add")) as rig:
        (trajectory,) = await rig.sample()
    script.check(trajectory)
    reasons = ["unsupported operand", "malformed", "Tools: add", "missing 2", "opening bracket"]
    for reason, result in zip(reasons, results(trajectory), strict=True):
        assert result.startswith("Error: ") and reason in result


def connect() -> str:
    """Connect."""
    raise OSError(f"{os.environ['SEAT']} is taken")


async def test_a_tools_error_quotes_no_value_of_the_environment(monkeypatch):
    monkeypatch.setenv("SEAT", "AB-4471")
    remember_secrets(Config())
    script = Script(hermes("connect") + END, f"Sorry{END}")
    async with scripted(script, REWRITING, **using("connect")) as rig:
        (trajectory,) = await rig.sample()
    assert results(trajectory) == ["Error: OSError: <SEAT> is taken"]


async def test_a_tool_that_hangs_times_out_and_calls_end_with_the_turns():
    settings = using("hang", timeout=0.01) | {"max_turns": 2}
    async with scripted(Script(hermes("hang") + END), REWRITING, **settings) as rig:
        (trajectory,) = await rig.sample()
    assert results(trajectory) == ["Error: no result within 0.01 seconds."]
    assert trajectory.truncated


async def test_parallel_calls_go_on_under_a_template_that_refuses_to_write_them():
    refuse = "{%- for m in messages if m.tool_calls and m.tool_calls | length > 1 %}"
    refuse += "{{ raise_exception('One call at a time') }}{% endfor %}"
    twice = f"{llama('add', a=1, b=1)}; {llama('add', a=2, b=2)}{END}"
    script = Script(twice, twice, f"Done{END}")
    async with scripted(script, refuse + UNTAGGED, **using("add")) as rig:
        (trajectory,) = await rig.sample()
    script.check(trajectory)
    assert (len(results(trajectory)), len(trajectory.segments)) == (4, 1)


async def test_results_are_not_lost_under_a_template_that_writes_them_only_after_a_call():
    template = REWRITING.replace(
        "for m in messages", "for m in messages if m.role != 'tool' or messages[1].tool_calls"
    )
    script = Script(hermes("add", a=20, b=22) + END, f"Done{END}")
    async with scripted(script, template, **using("add")) as rig:
        (trajectory,) = await rig.sample()
    script.check(trajectory)
    assert '{"sum": 42}' in text_of(trajectory.segments[-1])
