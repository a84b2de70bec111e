"""Reads the common layouts of data: Alpaca's, ShareGPT's, OpenAI's older calls, and code sets.

`conversation` then checks a prompt that is a list of messages.
"""

import json
import re
from typing import Any

from msgspec.structs import replace

from rollstream.common.media import NO_OTHER_MEDIA, is_image_part
from rollstream.common.text import CONTROL_TOKEN_START
from rollstream.pipeline.sources.columns import (
    ANSWERS,
    CONVERSATIONS,
    INSTRUCTION,
    PROMPTS,
    Field,
    find,
    folded,
    parse_cell,
    placeholders,
)
from rollstream.pipeline.sources.image_columns import IN_A_REPLY, PLACE
from rollstream.pipeline.sources.values import kind_of, parse_json, plain, quoted
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import REPLY_COLUMNS, Message, Row, text_of_parts

Record = dict[str, Any]

# What an instruction is about. Dolly calls it the context.
_INPUTS = ("input", "context")
# Where MBPP, APPS, TACO and LiveCodeBench state the task.
_CODE_TASKS = ("prompt", "question", "question_content", "text")
_SYSTEM_PROMPTS = ("system_prompt", "system_message", "system")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_LIST_AS_TEXT = re.compile(r"\s*\[\s*\{")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function"), "tool"),
}

ROLES = ("system", "developer", "user", "assistant", "tool")


def in_our_layout(
    record: Record, config: DataConfig, keep_reply: bool
) -> tuple[Record, DataConfig] | None:
    """A copy with the whole prompt in one column, and a config that names its columns.

    None for a record that is read as it stands.
    """
    if task := _code_task(record, config):
        return record | {task.name: task.value}, replace(config, prompt_column=task.name)
    asked = find(record, (config.prompt_column,) if config.prompt_column else PROMPTS)
    is_guessed = not config.prompt_column and (asked is None or asked.value is None)
    if is_guessed:
        if config.prompt_template and (asked or "prompt" not in _in_template(config)):
            return None
        asked = find(record, (*CONVERSATIONS, INSTRUCTION))
    if asked is None or asked.value is None or asked.name not in record:
        return None
    if folded(asked.name) == INSTRUCTION and isinstance(asked.value, str):
        changes = _alpaca(record, asked, config, is_guessed)
        if is_guessed and not config.answer_column:
            config = replace(config, answer_column=_name_of(record, (*ANSWERS, *REPLY_COLUMNS)))
    else:
        changes = _chat(record, asked, keep_reply, is_guessed)
    if not changes:
        return None
    return record | changes, replace(config, prompt_column=asked.name)


def _code_task(record: Record, config: DataConfig) -> Field | None:
    """The task with its starter code or first test, as only those name the function to write."""
    tests = record.get("test_list")
    if "code" in record and isinstance(tests, list) and tests:
        heading, code = "Your code must pass tests such as this one:", tests[0]
    elif "input_output" in record or "public_test_cases" in record:
        heading, code = "Start from this code:", record.get("starter_code") or ""
    elif "public_tests" in record and not find(record, PROMPTS):
        heading, code = "", ""
    else:
        return None
    in_template = _in_template(config)
    if config.prompt_column or (in_template and "prompt" not in in_template):
        return None
    task = find(record, _CODE_TASKS if heading else ("description",))
    if not (task and isinstance(task.value, str) and task.value.strip() and isinstance(code, str)):
        return None
    is_placed = any(name.startswith(("starter_code", "test_list")) for name in in_template)
    if is_placed or code.strip() in task.value:
        return task
    return Field(task.name, f"{task.value.rstrip()}\n\n{heading}\n```python\n{code.strip()}\n```")


def _alpaca(record: Record, instruction: Field, config: DataConfig, is_guessed: bool) -> Record:
    """The instruction and its input are one message, after any `history`."""
    in_template = _in_template(config)
    if in_template and ("prompt" not in in_template or in_template & {INSTRUCTION, *_INPUTS}):
        return {}
    if not (is_guessed or find(record, REPLY_COLUMNS)):
        return {}
    inputs = [_value(record, name) for name in _INPUTS if name != folded(config.answer_column)]
    texts = [_as_text(each) for each in (instruction.value, *inputs) if each not in (None, [], {})]
    asked = "\n\n".join(text for text in texts if text.strip())
    earlier = _history(record)
    return {instruction.name: [*earlier, {"role": "user", "content": asked}] if earlier else asked}


def _history(record: Record) -> list[Message]:
    history = find(record, ("history",))
    if not (history and history.value):
        return []
    pairs = parse_cell(history) if isinstance(history.value, str) else history.value
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise InputError(f"{quoted(history.name)} must be a list of [question, reply] pairs.")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _chat(record: Record, asked: Field, keep_reply: bool, is_guessed: bool) -> Record:
    """The columns that change when the turns get today's roles and tool calls."""
    given = asked.value
    is_text = isinstance(given, str)
    if is_text and folded(asked.name) in CONVERSATIONS and _LIST_AS_TEXT.match(given):
        given = parse_cell(asked)
    elif is_text and MESSAGES_AS_TEXT.match(given):
        parsed = parse_cell(asked)
        given = parsed if any(isinstance(t, dict) and _is_sharegpt(t) for t in parsed) else given
    if not (isinstance(given, list) and all(isinstance(turn, dict) for turn in given)):
        return {}
    turns = [_with_tool_calls(_with_role(turn, asked.name)) for turn in given]
    if is_guessed or any(map(_is_sharegpt, given)):
        roles = [turn.get("role") for turn in turns]
        if keep_reply and "assistant" in roles and not _name_of(record, (*ANSWERS, *REPLY_COLUMNS)):
            # Shared chats often break off after a question.
            while turns[-1].get("role") != "assistant":
                turns.pop()
    changes = {asked.name: turns} if is_guessed or turns != given else {}
    functions = record.get("functions")
    has_functions = isinstance(functions, list) and all(isinstance(f, dict) for f in functions)
    if (changes or keep_reply) and has_functions and functions and not record.get("tools"):
        changes["tools"] = list(map(_wrapped, functions))
    return changes


def _is_sharegpt(turn: Message) -> bool:
    """Whether the turn has ShareGPT's name for its speaker, or for either of its keys."""
    role = turn.get("role")
    if role is None:
        return "from" in turn and ("value" in turn or "content" in turn)
    if role in (*ROLES, "function"):
        has_no_content = all(turn.get(key) is None for key in ("content", "tool_calls"))
        return has_no_content and turn.get("value") is not None
    return folded(str(role)) in (*_SHAREGPT_ROLES, *ROLES)


def _with_role(turn: Message, column: str) -> Message:
    """Gives a turn `role` and `content`, where ShareGPT has `from`, `human` or `value`."""
    if not _is_sharegpt(turn):
        return turn
    speaker = folded(str(turn.get("role") or turn.get("from")))
    said = turn.get("content") if turn.get("value") is None else turn["value"]
    rest = {key: value for key, value in turn.items() if key not in ("from", "value", "role")}
    message = rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": said}
    if speaker == "function_call":
        calls = _calls(said, column)
        message |= {"content": "", "tool_calls": list(map(_wrapped, calls))}
    return message


def _calls(value: Any, column: str) -> list[Any]:
    problem = f'{quoted(column)} has a "function_call" turn that is not JSON with a "name".'
    try:
        parsed = plain({column: parse_json(value)})[column] if isinstance(value, str) else value
    except InputError:
        raise InputError(problem) from None
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(problem)
    return calls


def _with_tool_calls(turn: Message) -> Message:
    """OpenAI's older rows have one `function_call`, and its result under the role `function`."""
    if turn.get("role") == "function":
        return turn | {"role": "tool"}
    if not isinstance(turn.get("function_call"), dict) or turn.get("tool_calls"):
        return turn
    rest = {key: value for key, value in turn.items() if key != "function_call"}
    return rest | {"tool_calls": [_wrapped(turn["function_call"])]}


def _wrapped(function: Record) -> Record:
    return function if "function" in function else {"type": "function", "function": function}


def missing_system_turn(row: Row, config: DataConfig) -> list[Message]:
    """The system message in a column of its own, as OpenOrca has, unless the prompt has one."""
    values = (_value(row.extra, column) for column in _SYSTEM_PROMPTS)
    texts = [value for value in values if isinstance(value, str) and value.strip()]
    if not texts or _in_template(config).intersection(_SYSTEM_PROMPTS):
        return []
    if isinstance(row.prompt, str):
        # A rendered prompt is whole.
        has_one = bool(CONTROL_TOKEN_START.match(row.prompt.lstrip()))
    else:
        has_one = any(each["role"] in ("system", "developer") for each in row.prompt)
    return [] if has_one else [{"role": "system", "content": texts[0]}]


def _in_template(config: DataConfig) -> set[str]:
    return set(map(folded, placeholders(config.prompt_template)))


def _name_of(record: Record, columns: tuple[str, ...]) -> str:
    """The name of the first of these columns that has a value, or ""."""
    found = find(record, columns)
    return found.name if found and found.value is not None else ""


def _value(record: Record, column: str) -> Any:
    found = find(record, (column,))
    return found.value if found else None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def conversation(
    turns: list[Any], column: str, answer: Any, keep_reply: bool
) -> tuple[list[Message], Any]:
    """(messages, answer). A closing assistant turn is the answer, unless it is to be kept."""
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
        except InputError as error:
            raise InputError(f"{quoted(column)}, message {number}: {error}") from None
    if messages[-1]["role"] == "assistant" and not keep_reply:
        last = messages.pop()
        reply = turns[-1] if last.get("tool_calls") else last["content"]
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise InputError(
                f"{quoted(column)} ends with an assistant turn that answers no user or tool turn. "
                "End it with the message that the model should answer."
            )
        if PLACE in last["content"]:
            raise InputError(IN_A_REPLY)
        if answer is None:
            answer = reply or None
        elif reply and answer != turns[-1] and str(answer).strip() != str(reply).strip():
            raise InputError(
                f"{quoted(column)} ends with an assistant turn, and the row has a different "
                "answer as well. Remove that turn, or name another column with "
                "--set data.prompt_column=NAME."
            )
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"every message in {quoted(column)} is empty.")
    return messages, answer


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise InputError(f'expected an object with "role" and "content", found {kind_of(turn)}.')
    # Parquet gives each message the keys of all, as nulls, and templates test for a key's presence.
    message = {key: value for key, value in turn.items() if value is not None}
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if role not in ROLES:
        found = "missing" if role is None else quoted(str(role))
        raise InputError(f'"role" is {found}. Use one of {", ".join(ROLES)}.')
    if calls and not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise InputError('"tool_calls" must be a list of objects.')
    if isinstance(content, list):
        # Some templates for text models render a list of parts as nothing at all.
        parts = [{"text": PLACE} if is_image_part(part) else part for part in content]
        message["content"] = text_of_parts(parts)
        if message["content"] is None:
            raise InputError(f'"content" has a part with no text or image. {NO_OTHER_MEDIA}.')
    elif content is None and calls and role == "assistant":
        message["content"] = ""
    elif not isinstance(content, str):
        found = "missing" if content is None else kind_of(content)
        raise InputError(f'"content" is {found}. It must be text.')
    return message
