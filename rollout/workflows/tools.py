"""The `tools` workflow: the model calls Python functions until it replies without a call.

The one built-in tool, `python`, runs the model's programs in a sandbox.
"""

import asyncio
import copy
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Annotated, Any

from msgspec import Meta

from rollstream.common.media import is_decoded
from rollstream.common.text import without_given_values
from rollstream.common.threads import OwnThread
from rollstream.common.user_code import load_callable
from rollstream.rollout.chat.tool_calls import MalformedCall, ToolCall
from rollstream.rollout.workflows.episode import Episode, LimitReached
from rollstream.sandbox import Execution, Sandbox, SandboxError
from rollstream.schemas.config.section import Positive, Section
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Message, text_part

KEY = "rollout.workflow_kwargs.tools"
MOST_CALLS_AT_ONCE = 16

MOST_SHOWN = 4000


class ToolsWorkflow:
    class Options(Section, frozen=True):
        tools: Annotated[list[str], Meta(min_length=1)]
        timeout: Positive = 60.0
        sandbox: Sandbox = Sandbox()

    def __init__(self, options: Options) -> None:
        self._timeouts: dict[str, float | None] = {}
        self._functions: dict[str, Any] = {}
        self._schemas: list[dict[str, Any]] = []
        # With more programs than cores, a right one would time out because of the others.
        self._cores = asyncio.Semaphore(os.cpu_count() or 1)
        self._has_python = "python" in options.tools
        for reference in options.tools:
            function, timeout = _load(reference, options)
            self._schemas.append(_schema(function, reference))
            if function.__name__ in self._functions:
                raise InputError(f"{KEY}: two tools are named {function.__name__}.")
            self._functions[function.__name__] = function
            self._timeouts[function.__name__] = timeout

    async def __call__(self, episode: Episode, row: dict[str, Any]) -> None:
        messages = episode.prompt
        slots = asyncio.Semaphore(MOST_CALLS_AT_ONCE)
        with suppress(LimitReached):
            while (turn := await episode.turn(messages, self._schemas)).calls:
                answers = (self._answer(episode, call, slots) for call in turn.calls)
                results = await asyncio.gather(*answers)
                messages += await episode.with_images_kept([turn.message, *results])

    async def _answer(
        self, episode: Episode, call: ToolCall | MalformedCall, slots: asyncio.Semaphore
    ) -> Message:
        if isinstance(call, MalformedCall):
            return {"role": "tool", "content": f"Error: malformed tool call: {call.reason}"}
        async with slots, self._core_for(episode, call):
            content = await self._run(call)
        return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": content}

    @asynccontextmanager
    async def _core_for(self, episode: Episode, call: ToolCall) -> AsyncIterator[None]:
        """A program's wait for a core does not count towards its episode's time limit."""
        async with AsyncExitStack() as stack:
            if self._has_python and call.name == "python":
                with episode.clock.stopped(for_model=False):
                    await stack.enter_async_context(self._cores)
            yield

    async def _run(self, call: ToolCall) -> str | list[Any]:
        if call.name not in self._functions:
            names = ", ".join(self._functions)
            return _text(f"Error: no tool is named {call.name!r}. Tools: {names}.")
        timeout = self._timeouts[call.name]
        deadline = asyncio.timeout(timeout)
        try:
            with OwnThread() as thread:
                async with deadline:
                    # A tool that changes its arguments must not change the history.
                    arguments = copy.deepcopy(call.arguments)
                    result = await thread.call(self._functions[call.name], **arguments)
            return _content(result)
        except SandboxError:
            raise
        except (Exception, SystemExit) as error:
            if deadline.expired():
                return f"Error: no result within {timeout:g} seconds."
            # The result is saved with the rollout.
            return _text(f"Error: {type(error).__name__}: {without_given_values(str(error))}")


def _content(result: Any) -> str | list[Any]:
    """One of Pillow's images, or a list that holds one, becomes a message's parts."""
    items = result if isinstance(result, list | tuple) else [result]
    if not any(map(is_decoded, items)):
        return _text(result)
    return [
        {"type": "image", "image": each} if is_decoded(each) else text_part(_text(each))
        for each in items
    ]


def _text(result: Any) -> str:
    if isinstance(result, dict | list):
        result = json.dumps(result, ensure_ascii=False, default=str)
    # A tokenizer refuses lone surrogates, which a tool that reads files may well return.
    return str(result).encode(errors="replace").decode()


def _load(reference: str, options: ToolsWorkflow.Options) -> tuple[Any, float | None]:
    """The function and its time limit. The sandbox has its own, which leaves out waiting."""
    if reference != "python":
        return load_callable(reference, KEY), options.timeout
    if refusal := options.sandbox.refusal():
        raise InputError(f"{KEY}: {refusal} in rollout.workflow_kwargs.sandbox.")
    return python_tool(options.sandbox), None


def _schema(function: Any, reference: str) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as templates

    try:
        return dict(templates.get_json_schema(function))
    except (
        templates.DocstringParsingException,
        templates.TypeHintParsingException,
        AttributeError,
        NameError,
    ) as error:
        raise InputError(
            f"{KEY}: {reference}: {error} A tool is a function with type hints, and a docstring "
            'that describes each parameter under "Args:".'
        ) from None


def python_tool(sandbox: Sandbox) -> Callable[[str], Awaitable[str]]:
    async def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        return _report(await asyncio.to_thread(sandbox.run, str(code)), sandbox)

    return python


def _report(run: Execution, sandbox: Sandbox) -> str:
    text = run.stdout + run.stderr
    if len(text) > MOST_SHOWN:
        text = f"{text[: MOST_SHOWN // 2]}\n[...]\n{text[-MOST_SHOWN // 2 :]}"
    if run.timed_out:
        return f"Error: the program ran for over {sandbox.timeout:g} seconds.\n{text}".rstrip()
    if run.out_of_memory:
        return f"Error: the program used over {sandbox.memory_mib} MiB of memory."
    if run.overflowed:
        return f"Error: the program printed over {sandbox.output_mib} MiB.\n{text}".rstrip()
    if run.exit_code:
        return f"Error: the program ended with code {run.exit_code}.\n{text}".rstrip()
    return text.rstrip() or "The program printed nothing."
