"""Which of the files that kwargs name count as changed, after real rewards have used them."""

import sqlite3
from contextlib import closing

import pytest

from rollstream.common.config_files import load_config
from rollstream.schemas.messages import Reply, Row
from rollstream.state.named_files import changed_files, file_digests
from rollstream.workers.scorer.pool import RewardPool

REWARD = """
import os, pathlib, sqlite3, subprocess

def score(completion, tables, log, cache, database, made, piped, api_key_file):
    with open(log, "a") as file:
        print(completion, file=file)
    pathlib.Path("draft").write_text(pathlib.Path(cache).read_text() + completion)
    os.replace("draft", cache)
    subprocess.run(f"echo {completion} >> {piped}", shell=True)
    sqlite3.connect(database).execute("select * from sqlite_master")
    sqlite3.connect(made).execute(f"create table {completion} (x)")
    return sum(completion in open(each).read() for each in tables if os.path.exists(each))
"""
CONFIG = """
model.path = "org/model"
run.dir = "."
[reward.fn.mine]
fn = "reward.py:score"
[reward.fn.mine.kwargs]
tables = ["answers.txt"]
log = "./log.txt"
cache = "cache.txt"
database = "facts.db"
made = "made.db"
piped = "piped.txt"
api_key_file = "key.txt"
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "run.toml").write_text(CONFIG)
    for name in ("answers.txt", "log.txt", "cache.txt", "facts.db", "key.txt", "run-id"):
        (tmp_path / name).touch()
    return load_config(tmp_path / "run.toml")


async def test_inputs_count_and_what_the_reward_writes_does_not(config, tmp_path):
    digests = file_digests(config, {})

    def changed():
        before = dict(digests)
        digests.update(file_digests(config, before))
        return [each.partition("kwargs.")[2] for each in changed_files(config, before, digests)]

    async with RewardPool(config) as pool:
        for reply in ("one", "two"):
            await pool.score(Row("q"), [Reply(reply)])
            assert changed() == []

    (tmp_path / "log.txt").unlink()
    (tmp_path / "key.txt").write_text("another")
    (tmp_path / "answers.txt").touch()
    assert changed() == []
    (tmp_path / "answers.txt").write_text("one")
    with closing(sqlite3.connect("facts.db")) as database:
        database.execute("create table facts (x)")
    assert changed() == ["tables.0", "database"]
    assert changed() == []
    (tmp_path / "answers.txt").rename("aside")
    assert changed() == ["tables.0"]
    (tmp_path / "aside").rename("answers.txt")
    assert changed() == ["tables.0"]
