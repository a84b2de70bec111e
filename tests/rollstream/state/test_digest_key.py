"""What a run saves tells a changed value from the same one, and only to those who have the key."""

import shutil
from types import SimpleNamespace

import pytest
import tomli_w

from rollstream.common.config_files import load_config
from rollstream.launch.local_redis import LocalRedis
from rollstream.schemas.errors import InputError
from rollstream.state import folder, ownership
from rollstream.state.digest_key import key_file
from rollstream.state.evaluations import place_in_series
from rollstream.state.inputs import changed_keys, note_inputs, read_inputs, reward_digests


@pytest.fixture
def become(tmp_path, monkeypatch):
    def become(user):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))

    become("owner")
    return become


@pytest.fixture
def config_with(tmp_path, become):
    def config_with(**kwargs):
        tables = {
            "model": {"path": "org/model"},
            "reward": {"fn": {"mine": {"fn": "json:loads", "kwargs": kwargs}}},
            "rollout": {"workflow": "json:loads", "workflow_kwargs": kwargs},
        }
        (tmp_path / "config.toml").write_text(tomli_w.dumps(tables))
        return load_config(tmp_path / "config.toml")

    return config_with


@pytest.mark.parametrize(
    "kwargs", [{"pin": "4821"}, {"pin": 4821}, {"key": 482}, {"a": ["--api-key", "b", "-p", "48"]}]
)
async def test_the_right_guess_gives_another_user_none_of_the_saved_digests(
    config_with, become, kwargs
):
    config = config_with(**kwargs)
    own_redis = LocalRedis(config)
    own_redis.folder.mkdir(parents=True)
    await own_redis.prepare()

    def saved():
        in_redis = ownership.digests(config.with_redis(own_redis.url))
        digests = [*reward_digests(config).values(), *in_redis.values()]
        return {each.partition("@")[0] for each in digests} | {
            place_in_series(config, [], 0)["digest"]
        }

    owners = saved()
    assert saved() == owners
    assert key_file().stat().st_mode & 0o777 == 0o600
    become("reader")
    assert not saved() & owners


def test_a_run_without_hidden_values_needs_no_key(config_with, become):
    before = reward_digests(config_with(scale=0.5, apiToken="Zq7x"))
    assert not key_file().exists()
    become("colleague")
    assert changed_keys(config_with(scale=0.5, apiToken="Jv3m"), before) == []


def test_a_key_that_cannot_be_saved_still_keys_the_digests(config_with, become, tmp_path):
    (tmp_path / "file").touch()
    become("file")
    before = reward_digests(config_with(pin="4821"))
    assert all("@" in each for each in before.values())
    assert changed_keys(config_with(pin="4821"), before) == []


def test_digests_that_were_stored_without_a_key_still_tell_a_change_from_none(config_with):
    stored = {"reward.fn": "2:46faa02d0e309ef5", "rollout.workflow": "2:2df725783d404ea8"}
    assert changed_keys(config_with(pin="4821"), stored) == []
    assert changed_keys(config_with(pin="4822"), stored) == list(stored)


@pytest.mark.parametrize(
    ("user", "pin", "is_changed"),
    [("owner", "4821", False), ("owner", "4822", True), ("colleague", "4821", True)],
)
async def test_a_resume_takes_a_new_value_or_key_for_a_change(
    config_with, become, queue, caplog, user, pin, is_changed
):
    first = config_with(pin="4821")
    first.folder.mkdir(parents=True)
    no_rows = SimpleNamespace(ids=set)
    await note_inputs(first, queue.store, no_rows, refresh=False)
    become(user)
    await note_inputs(config_with(pin=pin), queue.store, no_rows, refresh=False)
    assert read_inputs(first.run_folder).has_new_reward == is_changed
    assert ("another key" in caplog.text) == (user != "owner")


async def test_another_machine_compares_its_values_by_the_password_of_redis(
    config_with, become, queue
):
    url = "redis://:Zq7xW2kP@127.0.0.1"
    first = config_with(pin="4821").with_redis(url)
    await ownership.lead(first, queue.store)
    await queue.store.run("begin", 1, folder.id_of(first.run_folder), "")
    shutil.rmtree(first.folder)
    become("other-machine")
    await ownership.prove(first, queue.store, "write")
    with pytest.raises(InputError, match=r"whose reward\.fn is not"):
        await ownership.prove(config_with(pin="4822").with_redis(url), queue.store, "write")
    with pytest.raises(InputError, match="same Redis password"):
        await ownership.prove(config_with(pin="4821"), queue.store, "write")
