"""Secrets reach nothing that is saved or shown, and settings that resemble them do."""

import json
import sys
import tomllib

import msgspec
import pytest
import tomli_w

from rollstream.common.config_files import load_config, load_record, to_toml
from rollstream.common.free_form import DECLARED_OPTIONS, NOT_SAVED
from rollstream.common.imports import load
from rollstream.common.text import for_terminal, redacted_output, without_secrets
from rollstream.common.user_code import describe
from rollstream.processes.children import Child, role_environment
from rollstream.rollout.rewards.function import BUILT_IN
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.state.inputs import changed_keys, reward_digests
from rollstream.workers.scorer.pool import PrintForwarder

NAMES = [
    *("apiToken", "clientSecret", "PGPASSWORD", "APIKEY", "x-api-key", "api_keys", "API_KEY_2"),
    *("aws.secretAccessKey", "SECRET_KEY_BASE", "dbPass", "MYSQL_PWD", "passphrase", "Cookie"),
    *("token", "key", "judge_key", "HFToken", "Proxy-Authorization", "auth", "token_for_judge"),
    *("AUTH_HEADER", "tokenValue", "accessKeyId", "SECRETKEY"),
]
SECRETS = [
    *({name: "Zq7x"} for name in ("api_key", "apiToken", "password")),
    *({name: "Zq7xW2kP"} for name in NAMES),
    {"credentials": {"user": "me", "word": "Zq7x"}},
    {"url": "http://host/v1?model=a&api_key=Zq7x&b=1"},
    {"url": "https://host/file?X-Amz-Signature=Zq7xW2kP"},
    {"url": "postgres://me:Zq7x@host/db"},
    {"database": "host=db password=Zq7x user=me"},
    {"headers": ["Authorization: Bearer Zq7x", "Accept: text/plain"]},
    {"headers": "Accept: text/plain\nX-Api-Key: Zq7x\n"},
    {"headers": [["X-Api-Key", "Zq7x"]]},
    {"headers": {"X-Login": "Bearer Zq7x"}},
    {"body": '{"apiKey": "Zq7x"}'},
    {"arguments": ["--api-key", "first", "Zq7x", "--seed", "1"]},
    {"command": "judge --api-key Zq7x --fast"},
    {"anything": "sk-Zq7x0123456789abcdefghij"},
    *({name: "Zq7xW2kP"} for name in ("passcode", "psk", "access_code", "login")),
    *({name: {"judge": "Zq7xW2kP"}} for name in ("keys", "tokens")),
    {"env": [{"name": "OPENAI_API_KEY", "value": "Zq7x"}]},
    {"url": "https://host/api/grade?code=Zq7xW2kP"},
    {"hook": "https://hooks.slack.com/services/T0/B0/Zq7x"},
    {"proxy": "me:Zq7x@proxy:3128"},
    {"command": "curl -u me:Zq7x http://host"},
    *({"anything": start + "Zq7x" * 9} for start in ("AIza", "gsk_", "github_pat_", "xoxb-")),
    {"anything": "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.Zq7x"},
]
SETTINGS = {
    "answer_key": "solution_v2",
    "eos_token": "<|im_end|>",
    "max_tokens": 5,
    "api_key_env": "JUDGE_KEY_2",
    "tokenizer": "Qwen/Qwen2.5-7B-Instruct",
    "use_auth": True,
    "keys": {"question": "problem", "answer": "gold_v2"},
    "lookup": "http://host/weather?code=FR",
    "image": "python:3.11@sha256:0a1b",
    "command": "docker run -u 1000:1000 grader",
    "rubric": "Is the password: hidden? Key: be brief.\nThe bearer of bad news scores 0.",
    "url": "http://host/v1?api-version=2024-06-01&max_tokens=5",
    "arguments": ["--max-tokens", "5", "-O3"],
}


@pytest.fixture
def config_with(tmp_path):
    def config_with(kwargs, part="mine"):
        tables = {
            "model": {"path": "org/model"},
            "reward": {"fn": {part: {"fn": "exact", "kwargs": kwargs}}},
            "rollout": {"workflow_kwargs": kwargs},
        }
        (tmp_path / "config.toml").write_text(tomli_w.dumps(tables))
        return load_config(tmp_path / "config.toml")

    return config_with


@pytest.mark.parametrize("kwargs", SECRETS, ids=str)
def test_a_secret_is_not_saved_and_a_new_one_is_no_new_reward(config_with, kwargs):
    config = config_with(kwargs)
    assert "Zq7x" not in to_toml(config)
    rotated = config_with(json.loads(json.dumps(kwargs).replace("Zq7x", "Jv3m")))
    assert reward_digests(rotated) == reward_digests(config)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_resembles_a_secret_is_part_of_the_reward(config_with, name):
    before = reward_digests(config_with({}))
    assert changed_keys(config_with({name: SETTINGS[name]}), before) == list(before)
    assert without_secrets(SETTINGS)[name] == SETTINGS[name]


UNNAMED = {
    "pin": 73914,
    "license": "swordfish",
    "command": "mysql -pZq7x -h db --pw marlin",
    "rows": [{"a": "Jv3m W2kP"}],
    "endpoint": "https://host/Hh81x/v1?who=tuna",
}
WORDS = ("73914", "swordfish", "Zq7x", "marlin", "Jv3m", "Hh81x", "tuna")
PLACES = {
    "reward": {"reward.fn": {"mine": {"fn": "json:loads", "kwargs": UNNAMED}}},
    "judge": {"reward.fn": {"judge": {"kwargs": {"url": UNNAMED["endpoint"], "request": UNNAMED}}}},
    "workflow": {"rollout.workflow": "json:loads", "rollout.workflow_kwargs": UNNAMED},
    "environment": {
        "rollout.workflow": "environment",
        "rollout.workflow_kwargs": {"envs": {"a": {"class": "json:loads", "config": UNNAMED}}},
    },
    "servers": {
        "inference.env": {name: str(value) for name, value in UNNAMED.items()},
        "inference.args": ["--pin", "73914", "--license=swordfish", "-pZq7x"],
        "inference.urls": [UNNAMED["endpoint"]],
        "teacher.url": UNNAMED["endpoint"],
    },
}


def loaded(folder, settings):
    tables = {"model": {"path": "org/model"}}
    for key, value in settings.items():
        section, name = key.split(".")
        tables.setdefault(section, {})[name] = value
    (folder / "config.toml").write_text(tomli_w.dumps(tables))
    return load_config(folder / "config.toml")


@pytest.mark.parametrize("settings", PLACES.values(), ids=PLACES)
def test_a_secret_of_any_name_is_neither_saved_nor_shown(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SEAT", "AB-4471")
    config, saved = loaded(tmp_path, settings), tmp_path / "saved.toml"
    saved.write_text(to_toml(config))
    assert [each for each in WORDS if each in saved.read_text().replace(str(tmp_path), "")] == []
    assert changed_keys(config, reward_digests(load_record(saved))) == []
    with pytest.raises(InputError, match=r"did not save (reward|rollout|inference|teacher)\."):
        load_config(saved)

    for text in (str(UNNAMED), str(UNNAMED["command"].split()), *WORDS, "AB-4471"):
        PrintForwarder().write(f"Refused: {text}")
        for shown in (describe(ValueError(f"Refused: {text}")), capsys.readouterr().err):
            assert "Refused: " in shown
            assert [each for each in (*WORDS, "4471") if each in shown] == []


@pytest.mark.parametrize(
    "url", ["https://me:Hh81x@host/v1", UNNAMED["endpoint"], "https://me:Hh81x/tuna@host"]
)
def test_no_secret_of_a_reward_model_or_of_a_sources_teacher_is_saved(url, tmp_path):
    settings = {
        "reward.fn": ["model", "math"],
        "reward.url": url,
        "teacher.sources": {"code": {"url": url, "api_key": "swordfish"}},
    }
    saved = to_toml(loaded(tmp_path, settings)).replace(str(tmp_path), "")
    assert [each for each in WORDS if each in saved] == []
    (tmp_path / "saved.toml").write_text(saved)
    assert load_record(tmp_path / "saved.toml").teacher.of("code").url


def test_a_saved_config_runs_once_its_values_are_given_and_a_new_one_is_noticed(tmp_path):
    config = loaded(tmp_path, {"rollout.workflow_kwargs": {"mode": "strict", "turns": 3}})
    (saved := tmp_path / "saved.toml").write_text(to_toml(config))
    assert load_record(saved).rollout.workflow_kwargs == {"mode": NOT_SAVED, "turns": 3}
    assert load_config(saved, ["rollout.workflow_kwargs.mode=strict"]) == config
    other = load_config(saved, ["rollout.workflow_kwargs.mode=lax"])
    assert changed_keys(other, reward_digests(config)) == ["rollout.workflow"]
    assert for_terminal("A strict limit") == "A strict limit"


def test_what_is_known_to_be_harmless_is_saved(tmp_path):
    judge = {"url": "http://host:1/openai/v1/", "model": "gpt-5", "criteria": "Is it right?"}
    mine = {"fn": "json:loads", "kwargs": {"scale": 0.5, "strict": True, "tries": [1, 2]}}
    settings = {
        "reward.fn": {"judge": {"kwargs": judge}, "password": mine},
        "rollout.workflow": "tools",
        "rollout.workflow_kwargs": {"tools": ["python"], "sandbox": {"memory_mib": 2048}},
        "inference.args": ["--enforce-eager"],
    }
    config = loaded(tmp_path, settings)
    (tmp_path / "saved.toml").write_text(to_toml(config))
    assert load_config(tmp_path / "saved.toml") == config
    options = {name for each in BUILT_IN.values() for name in load(each, "").__struct_fields__}
    assert options - {"request"} == DECLARED_OPTIONS

    saved = tomllib.loads(to_toml(Config()))
    left_out = [
        f"{section}.{key}"
        for section, table in msgspec.to_builtins(Config()).items()
        for key, value in table.items()
        if value is not None and key not in saved[section]
    ]
    assert left_out == ["teacher.api_key"]


@pytest.mark.parametrize("name", ["answer_key", "answerKey", "key", "rubric_key", "yes_token"])
def test_a_new_value_of_such_a_setting_is_a_new_reward(config_with, name):
    configs = [config_with(each) for each in ({}, {name: "a"}, {name: "b"})]
    for ours, before in zip(configs[1:], configs, strict=False):
        assert changed_keys(ours, reward_digests(before)) == ["reward.fn", "rollout.workflow"]


def test_digests_that_an_earlier_release_stored_still_tell_a_change_from_none(config_with):
    kwargs = {"answer_key": "a", "apiToken": "b", "url": "http://me:c@host?key=d", "scale": 1}
    stored = {"reward.fn": "cbb1295ad39d0f12", "rollout.workflow": "11c614a8f9c6cd6b"}
    assert changed_keys(config_with(kwargs), stored) == []
    assert changed_keys(config_with(kwargs | {"scale": 2}), stored) == list(stored)


@pytest.mark.parametrize(
    "text",
    [
        "GET http://host/v1?key=Zq7x failed",
        "headers={'Authorization': 'Bearer Zq7x', 'Accept': '*/*'}",
        "Authorization: Basic Zq7x==",
        '{"error": "bad {\\"clientSecret\\": \\"Zq7x\\"}"}',
        "PGPASSWORD=Zq7x psql",
        "Client(api_key='Zq7x')",
        "The service does not know Zq7x-of-the-config.",
        "The service does not know Zq7x-of-the-environment.",
    ],
)
def test_a_secret_is_in_no_message_or_print(config_with, monkeypatch, capsys, text):
    monkeypatch.setenv("OPENAI_API_KEY", "Zq7x-of-the-environment")
    config_with({"apiToken": "Zq7x-of-the-config"})
    PrintForwarder().write(text)
    for shown in (for_terminal(text), describe(ValueError(text)), capsys.readouterr().err):
        assert "Zq7x" not in shown and text[:3] in shown


async def test_a_secret_is_in_nothing_that_a_role_writes_to_its_log(tmp_path, monkeypatch):
    (tmp_path / "workers_own.py").write_text(
        "import logging, subprocess\n"
        "async def main(config):\n"
        "    key = config.rollout.workflow_kwargs['seat']\n"
        "    print('printed', key)\n"
        "    logging.getLogger('library').error('logged %s', key)\n"
        "    logging.getLogger('rollstream').warning('We train on.')\n"
        "    subprocess.run(['echo', 'echoed', key])\n"
        "    raise KeyError('raised ' + key)\n"
    )
    monkeypatch.chdir(tmp_path)
    config = loaded(tmp_path, {"rollout.workflow_kwargs": {"seat": "Zq7xW2kP", "split": "train"}})
    as_a_role = (
        "import runpy; from rollstream import workers; workers.ROLES['own'] = 'workers_own'; "
        "runpy.run_module('rollstream.workers', run_name='__main__')"
    )
    command, file = [sys.executable, "-c", as_a_role, "own"], tmp_path / "own.log"
    async with Child(command, role_environment(config), file) as child:
        await child.wait()
    log = file.read_text()
    assert " WARNING We train on.\n" in log
    assert "Zq7x" not in log and "Traceback" in log
    assert all(f"{how} <seat>" in log for how in ("printed", "logged", "echoed", "raised"))


@pytest.mark.parametrize("value", ["x", "ab", "42", "482", "Zq7", "tuna", "no", "/Zq7+x=", "a'\\é"])
def test_a_value_of_any_length_gives_way_to_its_name(config_with, value):
    config_with({"seat": value})
    assert redacted_output(f"Refused {value}.") == "Refused <seat>."
    assert describe(KeyError(value)).replace('"', "'") == "KeyError: '<seat>'"
    assert redacted_output("Refused <seat>, tunas, 14820") == "Refused <seat>, tunas, 14820"


@pytest.mark.parametrize("value", ["swordfish", "Tuna", "ab", "482", "/Zq7+x="])
def test_a_variable_of_any_name_and_value_gives_way_to_its_name(config_with, monkeypatch, value):
    monkeypatch.setenv("SEAT", value)
    config_with({})
    assert redacted_output(f"Refused:\\n{value}.") == "Refused:\\n<SEAT>."


def test_what_most_texts_have_is_hidden_only_after_its_name(config_with, monkeypatch):
    for name, value in {"SEAT_NO": "7", "FAST": "true", "USER": "root", "DATA": "/usr"}.items():
        monkeypatch.setenv(name, str(value))
    config_with({"separator": ","})
    harmless = 'File "/usr/a.py", line 7: it is true that 7 has no root'
    assert redacted_output(harmless) == harmless
    assert redacted_output("{'seat_no': '7'} --seat-no 7") == (
        "{'seat_no': '<SEAT_NO>'} --seat-no <SEAT_NO>"
    )


def test_the_variables_of_vllms_image_leave_a_log_readable(config_with, monkeypatch):
    harmless = {"UV_HTTP_TIMEOUT": "500", "UV_LINK_MODE": "copy", "NVARCH": "x86_64"}
    private = {"UV_INDEX_OURS_PASSWORD": "marlin", "UV_INDEX": "https://example.org/a7f3"}
    for name, value in (harmless | private | {"ROLLSTREAM_CONFIG": "config.toml"}).items():
        monkeypatch.setenv(name, value)
    config_with({})
    log = "500 Internal Server Error: cannot copy config.toml to /usr/lib/x86_64-linux-gnu"
    assert redacted_output(log) == log
    assert [redacted_output(each) for each in private.values()] == [f"<{x}>" for x in private]


async def test_a_servers_log_has_none_of_its_arguments(tmp_path):
    args = ["--pin", "482", "--seat=47", "--hf-overrides", '{"a": {"b": ["marlin", 9315]}}']
    config = loaded(tmp_path, {"inference.args": args, "inference.env": {"LICENSE": "tuna"}})
    server = (
        "import argparse, json, os, time\n"
        "parser = argparse.ArgumentParser()\n"
        "for flag in '--pin', '--seat', '--hf-overrides':\n"
        "    parser.add_argument(flag, type=json.loads)\n"
        "print('2026-01-01 12:00:00,000 INFO non-default args:', vars(parser.parse_args()))\n"
        "os.write(2, b'47 layers \\xff\\nValueError: tu')\n"
        "time.sleep(0.1)\n"
        "os.write(2, os.environ['LICENSE'][2:].encode())\n"
        "os._exit(1)\n"
    )
    log = tmp_path / "server.log"
    async with Child([sys.executable, "-c", server, *args], config.inference.env, log) as child:
        await child.wait()
        assert "ValueError: <LICENSE>" in str(child.error("The server"))
    assert log.read_bytes() == (
        b"2026-01-01 12:00:00,000 INFO non-default args: {'pin': <--pin>, 'seat': <--seat>, "
        b"'hf_overrides': {'a': {'b': ['<b>', <b>]}}}\n47 layers \xff\nValueError: <LICENSE>"
    )


def test_ordinary_messages_stay_as_they_are(config_with):
    config_with({"api_key": "unused", "credentials": "/etc/judge.json"})
    for text in (
        "--set teacher.api_key: Expected `str`, got `int`. It is unused.",
        "Unexpected token: 151643, with max_tokens=5 and key=answer, in /etc/judge.json",
        "vLLM's --api-key does not cover these routes.",
    ):
        assert for_terminal(text) == text
