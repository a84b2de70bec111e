import asyncio
import os
import random
import shutil
import socket
import threading
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollstream.common.config_files import to_toml
from rollstream.dashboard import config_at, curves, replies, serving, table
from rollstream.dashboard import search as searching
from rollstream.dashboard.search import Search
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import connect
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Failure, Label, Process, Row, Server, Weights
from rollstream.state.checkpoints import Checkpoint, Checkpoints
from rollstream.state.evaluations import describe_evaluation
from rollstream.state.records import Records
from tests.rollstream.dashboard.dashboard_runs import Folder, group, tool_episode


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@asynccontextmanager
async def visiting(folder):
    async with serving([folder.config]) as url, aiohttp.ClientSession(url) as session:
        yield session


async def api(session, name, **query):
    async with session.get(f"/api/{name}", params=query, raise_for_status=True) as reply:
        return await reply.json()


async def search(session, **filters):
    """The groups found, and how many requests that took."""
    found, requests, cursor = [], 0, {}
    while cursor is not None:
        page = await api(session, "groups", **filters | cursor)
        found, requests, cursor = found + page["groups"], requests + 1, page["next"]
    return found, requests


def place_of(found):
    return {key: found[key] for key in ("step", "offset", "task_id")}


async def gauges(session):
    text = await (await session.get("/metrics", raise_for_status=True)).text()
    return {
        (sample.name, *(v for k, v in sample.labels.items() if k != "run")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_run_that_has_not_started_is_served_and_left_uncreated(folder):
    async with visiting(folder) as session:
        assert (await api(session, "status"))["step"] == 0
        assert (await api(session, "series"))["train"]["steps"] == []
        assert await api(session, "groups") == {"groups": [], "next": None}
        assert (await gauges(session))["rollstream_processes", "learner"] == 0
    assert not folder.path.exists()


async def test_unreachable_redis_is_named_without_its_password(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        folder = Folder(tmp_path, f"redis.url={url}")
        folder.step(1)
        async with visiting(folder) as session:
            status = await api(session, "status")
    assert (status["state"], status["step"]) == ("unknown", 1)
    assert "Redis" in status["waiting_on"]
    assert "hunter2" not in str(status)


async def test_prometheus_gets_the_last_step_and_the_live_pipeline(tmp_path, redis_server):
    folder = Folder(tmp_path, f"redis.url={redis_server.url}")
    odd = 'a "b"\n\\c'
    folder.step(1, ("trained", group("a", (0, 0, 0, 1), source=odd)), stats={"tool calls": 3})
    folder.append("eval.jsonl", {"step": 0, "versions": [3, 5], "pass_at": {"4": 0.75}})
    async with connect(redis_server.url, "demo") as store, visiting(folder) as session:
        await Registry(store).beat(Process("scorer", 1, "elsewhere"), 60)
        url = "http://user:hunter2@127.0.0.1:1"
        await Registry(store).set_server(Server(url, "updating", Weights(Label(1, 7), 0), url))
        found, status = await gauges(session), await api(session, "status")
    assert found["rollstream_reward_mean",] == found["rollstream_source_reward_mean", odd] == 0.25
    assert found["rollstream_stats", "tool calls"] == 3
    assert found["rollstream_eval_pass_at", "4"] == 0.75
    assert (found["rollstream_eval_step",], found["rollstream_eval_version_max",]) == (0, 5)
    assert found["rollstream_processes", "scorer"] == 1
    assert found["rollstream_server_version", "http://127.0.0.1:1"] == 7
    assert "hunter2" not in str(status)


@pytest.mark.parametrize(
    ("host", "code"),
    [
        ("localhost:9000", 200),
        ("[::1]:9000", 200),
        ("example.test", 403),
        ("127.0.0.1.example.test", 403),
        ("localhost:port", 403),
    ],
)
async def test_only_local_host_names_are_answered(folder, host, code):
    async with visiting(folder) as session:
        for path in ("/", "/metrics", "/api/groups", "/static/main.js"):
            reply = await session.get(path, headers={"Host": host})
            assert reply.status == code
            assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")


async def test_port_in_use_or_out_of_range_is_an_input_error(folder):
    async with serving(folder.config) as url:
        for port in (urlsplit(url).port, 70_000):
            with pytest.raises(InputError, match=str(port)):
                async with serving(folder.config, port=port):
                    pass


@pytest.mark.parametrize(
    "query",
    [
        "series?first=x",
        "groups?offset=-1",
        "group?step=1",
        "status?run=1",
        "held_out_prompts?steps=../1",
    ],
)
async def test_bad_query_is_refused(folder, query):
    async with visiting(folder) as session:
        assert (await session.get(f"/api/{query}")).status == 400


async def test_only_the_page_s_own_files_are_served(folder):
    async with visiting(folder) as session:
        for name in ("a" * 300, "%00", "..%2Fserver.py", "vendor"):
            assert (await session.get(f"/static/{name}")).status == 404


async def test_slow_disk_does_not_hold_up_the_event_loop(folder, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def slow(_):
        entered.set()
        assert release.wait(60)

    monkeypatch.setattr(curves.Curves, "_update", slow)
    async with visiting(folder) as session:
        series = asyncio.create_task(api(session, "series"))
        await asyncio.to_thread(entered.wait)
        await api(session, "status")
        assert not series.done()
        release.set()
        await series


async def test_long_run_is_thinned_but_keeps_its_spikes_and_zooms_to_single_steps(folder):
    lines = [{"step": step, "gap": 9.0 if step == 1234 else 1.0} for step in range(1, 3001)]
    lines[-1]["stats"] = {"late": 5}
    folder.append("metrics.jsonl", *lines)
    async with visiting(folder) as session:
        whole = (await api(session, "series"))["train"]
        close = (await api(session, "series", first=1233, last=1235))["train"]
    gap = whole["series"]["gap"]
    assert len(whole["steps"]) <= table.POINTS
    spike = gap["high"].index(9)
    assert 0 <= 1234 - whole["steps"][spike] < whole["width"]
    assert gap["mean"][spike] == pytest.approx(1 + 8 / whole["width"])
    assert gap["sum"] == 3008
    assert whole["series"]["stats/late"]["mean"] == [None] * (len(whole["steps"]) - 1) + [5]
    assert (close["steps"], close["series"]["gap"]["mean"]) == ([1233, 1234, 1235], [1, 9, 1])


async def test_curves_follow_a_file_that_grows_shrinks_and_is_written_again(folder):
    file = folder.path / "metrics.jsonl"

    def write(*pairs):
        folder.append("metrics.jsonl", *({"step": s, "x": x, "time": x} for s, x in pairs))

    async with visiting(folder) as session:

        async def seen():
            return (await api(session, "series"))["train"]["series"].get("x", {}).get("mean")

        write((1, 1))
        checkpoint = file.stat().st_size
        write((2, 2), (3, 3))
        whole = file.read_bytes()
        file.write_bytes(whole[:-5])
        assert await seen() == [1, 2]
        file.write_bytes(whole)
        assert await seen() == [1, 2, 3]
        os.truncate(file, checkpoint)
        write((2, 5), (3, 6), (4, 7))
        assert await seen() == [1, 5, 6, 7]
        os.truncate(file, checkpoint)
        assert await seen() == [1]
        file.unlink()
        assert await seen() is None


@pytest.mark.parametrize(
    ("filters", "tasks"),
    [
        ({}, "cdab"),
        ({"first": 2}, "cd"),
        ({"last": 1}, "ab"),
        ({"source": "code"}, "d"),
        ({"outcome": "filtered"}, "b"),
        ({"outcome": "failed"}, "c"),
        ({"min_reward": 0.75}, "ab"),
        ({"min_reward": 0.25, "max_reward": 0.75}, "d"),
        ({"max_reward": -1}, "d"),
        ({"min_reward": ".5", "max_reward": "+.5"}, "d"),
        ({"text": "ÉCLAIR"}, "a"),
        ({"text": "too long"}, "c"),
        ({"text": "1+1"}, "dab"),
        ({"text": "1+1", "within": "replies"}, ""),
    ],
)
async def test_filters_find_groups_with_a_matching_reply(folder, filters, tasks):
    folder.step(1, ("trained", group("a", reply="an éclair")), ("filtered", group("b", (1, 1))))
    failure = Failure("c", Row([{"role": "user", "content": "?"}]), "too long")
    folder.step(2, ("failed", failure), ("trained", group("d", (-2, 0.5), source="code")))
    async with visiting(folder) as session:
        found, _ = await search(session, **filters)
    assert "".join(each["task_id"] for each in found) == tasks


@pytest.mark.parametrize("scan_bytes", [1, 3000, searching.SCAN_BYTES])
async def test_cursor_gives_every_group_once_and_whole(folder, monkeypatch, scan_bytes):
    monkeypatch.setattr(searching, "SCAN_BYTES", scan_bytes)
    for step in (1, 2, 4):
        folder.step(step, *(("trained", group(f"{step}-{i}")) for i in range(20)))
    with (folder.path / "rollouts/step-000004.jsonl").open("a") as file:
        file.write('{"task_id": "half')
    async with visiting(folder) as session:
        found, requests = await search(session)
    assert [each["task_id"] for each in found] == [f"{s}-{i}" for s in (4, 2, 1) for i in range(20)]
    assert all(each["rewards"] == [0, 1] for each in found)
    assert requests > 1


@pytest.mark.parametrize("tail_bytes", [1, 700, replies.TAIL_BYTES])
async def test_an_unfilled_batch_is_listed_from_its_end_as_it_grows(
    folder, monkeypatch, tail_bytes
):
    monkeypatch.setattr(replies, "TAIL_BYTES", tail_bytes)
    monkeypatch.setattr(searching, "PAGE", 4)
    folder.step(1)
    records, finder = (
        Records(folder.config.run_folder),
        searching.Rollouts(folder.config.run_folder),
    )
    for i in range(20):
        records.write_pending("filtered", group(f"{i}", [0] * (1 + i % 5)), 2, "text")
    first = finder.find(Search())
    records.write_pending("filtered", group("later"), 2, "text")
    found = first["groups"] + every_match(finder, first["next"])
    expected = [(f"{i}", 1 + i % 5) for i in reversed(range(20))] + [("task-1", 2)]
    assert [(each["task_id"], len(each["rewards"])) for each in found] == expected


async def test_group_of_a_rewritten_step_is_not_mistaken_for_another(folder):
    folder.step(1, ("trained", group("a")), ("trained", group("b")))
    async with visiting(folder) as session:
        found, _ = await search(session)
        (folder.path / "rollouts/step-000001.jsonl").unlink()
        folder.step(1, ("trained", group("other", reply="é" * 200)))
        for each in found:
            assert (await session.get("/api/group", params=place_of(each))).status == 404


async def test_token_texts_keep_a_character_whole_and_fall_back_to_ids(folder, tmp_path):
    folder.step(1, ("trained", group("a", reply="é!")))
    async with visiting(folder) as session:
        detail = await api(session, "group", step=1, offset=0, task_id="a", tokens=1)
    assert detail["replies"][0]["token_texts"] == ["Q", ":", " ", "", "é", "!"]
    (tmp_path / "model/tokenizer.json").unlink()
    async with visiting(folder) as session:
        detail = await api(session, "group", step=1, offset=0, task_id="a", tokens=1)
    assert "tokenizer.json" in detail["note"]
    assert len(detail["replies"][0]["token_ids"]) == 6


def every_match(finder, cursor=None, **asked):
    found, cursor = [], cursor or {}
    while cursor is not None:
        page = finder.find(Search(**asked | cursor))
        found, cursor = found + page["groups"], page["next"]
    return found


def indexed(run):
    finder = searching.Rollouts(run)
    while finder.extend_index():
        pass
    return closing(finder)


def test_the_index_finds_what_reading_finds_also_after_a_resume(folder, monkeypatch):
    monkeypatch.setattr(searching, "INDEX_BYTES", 1)
    monkeypatch.setattr(searching, "PAGE", 4)
    monkeypatch.setattr(searching, "HITS_AT_ONCE", 3)
    run, chance, texts = folder.config.run_folder, random.Random(0), []

    def text(most):
        return "".join(chance.choices('abß É"*\n\t\v\u2003\0\x01😀', k=chance.randint(1, most)))

    def said():
        texts.append(text(20))
        return texts[-1]

    def train(steps):
        for step in steps:
            groups = [
                group(f"{step}-{i}", (0, chance.random()), chance.choice("xy"), text(6), said())
                for i in range(3)
            ]
            failure = Failure(f"{step}-f", Row(text(6), source="broken"), text(6))
            folder.step(step, *(("trained", each) for each in groups), ("failed", failure))

    def compare(finder):
        choices = {"source": ["x", "broken"], "outcome": ["failed", "trained"], "first": [3, 7]}
        choices |= {"last": [2, 8], "min_reward": [0.5], "within": ["replies"]}
        hits = 0
        for _ in range(120):
            asked = {key: chance.choice(each) for key, each in choices.items()}
            asked = {key: each for key, each in asked.items() if chance.random() < 0.2}
            quoted = chance.choice(texts)[chance.randrange(4) :][: chance.randint(1, 20)]
            asked["text"] = chance.choice([text(2), text(4).upper(), quoted, quoted, ""])
            expected = every_match(searching.Rollouts(run), **asked)
            assert every_match(finder, **asked) == expected, asked
            hits += bool(expected)
        assert 40 < hits < 110
        assert finder.sources() == ["broken", "x", "y"]

    train(range(1, 10))
    with indexed(run) as finder:
        compare(finder)
        with monkeypatch.context() as patch:
            patch.setattr(searching, "groups_in", lambda path, *_, offset: read.append(path) or [])
            read = []
            assert every_match(finder, text="nowhere") == []
            assert not any(path.exists() for path in read)
        for file in run.rollouts_after(5):
            file.unlink()
        train(range(6, 9))
        compare(finder)
        with indexed(run) as second:
            compare(second)
    with indexed(run) as finder:
        compare(finder)
    (description := run.search_index / "meta.json").write_text("damaged")
    with indexed(run) as finder:
        compare(finder)
        assert description.read_text() != "damaged"
        shutil.rmtree(run.search_index)
        while finder.extend_index():
            assert description.exists()
        compare(finder)


def test_a_phrase_of_common_words_is_ruled_out_without_reading(folder, monkeypatch):
    monkeypatch.setattr(searching, "INDEX_BYTES", 1)
    reply = "the value of the object is small, and so is the rest " + "=" * 20
    folder.step(1, ("trained", group("a", (0, 1), "x", "homework", reply)))
    with indexed(folder.config.run_folder) as finder:
        assert every_match(finder, text="the value of the object is")
        found = finder._index.candidates
        assert not list(found(Search(text="the value of the object is the")))
        assert not list(found(Search(text="the the the")))
        assert list(found(Search(text="=" * 20))) and not list(found(Search(text="=" * 21)))
        assert not list(found(Search(text="homework", within="replies")))


async def test_groups_show_before_their_batch_fills_and_are_recorded_once(folder):
    run, failure = folder.config.run_folder, Failure("b", Row("?", source="broken"), "raised")
    run.root.mkdir(parents=True)
    run.history.touch()
    start = Checkpoint(run_id="id", settings={"model": {"path": folder.config.model.path}})
    Checkpoints(run).commit(start, keep=1)
    entries = [("trained", group("a")), ("failed", failure), ("filtered", group("c", (0, 0)))]
    async with visiting(folder) as session:
        for _ in range(2):
            Records(run).rewind(start)
            for each in entries[1:]:
                Records(run).write_pending(*each, 1, "text")
            early, _ = await search(session)
            assert [(e["task_id"], e["reason"]) for e in early] == [("c", ""), ("b", "raised")]
        assert await api(session, "sources") == ["broken", "sums"]
        folder.step(1, *entries)
        assert [each["task_id"] for each in (await search(session))[0]] == ["a", "b", "c"]
        moved = await api(session, "group", **place_of(early[0]))
    assert [each["task_id"] for each in moved["replies"]] == ["c", "c"]
    assert list(run.rollouts.iterdir()) == [run.rollouts_of(1)]


async def test_every_turn_of_an_episode_is_searched(folder):
    folder.step(1, ("trained", tool_episode("a")))
    async with visiting(folder) as session:
        for text, said in ("multiply", 1), ("9007199254740993", 1), ("Let me", 1), ("overflow", 0):
            assert len((await search(session, text=text))[0]) == 1
            assert len((await search(session, text=text, within="replies"))[0]) == said


async def test_an_evaluation_is_placed_and_told_by_the_weights_that_it_measured(folder):
    line = {"step": 25, "versions": [54, 56], "reward_mean": 0.3, "reward_stderr": 0.02}
    line |= {"prompts": 18, "failed": 2}
    again = [{"step": step, "versions": [70, 70], "reward_mean": step / 100} for step in (60, 70)]
    folder.append("eval.jsonl", line, *again)
    async with visiting(folder) as session:
        drawn = (await api(session, "series"))["eval"]
    assert (drawn["steps"], drawn["series"]["reward_mean"]["mean"]) == ([55, 70], [0.3, 0.7])
    assert describe_evaluation(line) == (
        "Held-out reward over steps 54 to 56: 0.300 ± 0.020 "
        "(weight versions 54 to 56, 18 prompts, 2 failed)"
    )


@pytest.mark.parametrize(
    ("step", "steps", "why"),
    [
        (70, 70, "It reached `run.steps`, at step 70."),
        (126, 140, "The data ended at step 126 of 140."),
        (0, 140, "The data ended before the first step, so nothing was trained."),
    ],
)
async def test_a_finished_run_says_why_by_the_settings_that_trained_it(tmp_path, step, steps, why):
    trained, folder = Folder(tmp_path, f"run.steps={steps}"), Folder(tmp_path, "run.steps=150")
    folder.append("metrics.jsonl", *[{"step": step}] * bool(step))
    (folder.path / "config.toml").write_text(to_toml(trained.config))
    (folder.path / "finished").touch()
    async with visiting(folder) as session:
        status = await api(session, "status")
    assert (status["run"]["steps"], status["ending"]["why"]) == (steps, why)
    moved = folder.path.rename(tmp_path / "moved")
    assert config_at(str(moved), []).folder == moved
    with pytest.raises(InputError, match="not a run folder"):
        config_at(str(tmp_path), [])


async def test_another_reward_or_held_out_set_is_another_curve(folder):
    for step, since in ((1, 0), (2, 0), (3, 3), (4, 3)):
        line = {"step": step, "reward_mean": step, "entropy": step, "comparable_since": since}
        folder.append("metrics.jsonl", line)
        folder.append("eval.jsonl", line | {"comparable_since": 4 * (step == 4)})
    async with visiting(folder) as session:
        train, held_out = map((await api(session, "series")).get, ("train", "eval"))
        zoomed = (await api(session, "series", last=2))["train"]

    def curves_of(table, name):
        tables = [each["series"] for each in (*table["earlier"], table)]
        return [each[name]["mean"] for each in tables if name in each]

    assert curves_of(train, "reward_mean") == [[1, 2], [None, None, 3, 4]]
    assert curves_of(train, "entropy") == [[1, 2, 3, 4]]
    assert curves_of(held_out, "reward_mean") == [[1, 2, 3], [4]]
    assert curves_of(zoomed, "reward_mean") == [[1, 2]]
