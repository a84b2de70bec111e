import asyncio
import json
import math
import os
import signal
import struct
import sys
import time
from contextlib import asynccontextmanager, suppress

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from tensorboardX.proto.event_pb2 import Event

from rollstream.common.config_files import load_config
from rollstream.monitor import sinks
from rollstream.processes.process import cancel
from tests.support.waiting import until


@pytest.fixture
def config_with(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(sinks, "FLUSH_SECONDS", 120)
    (tmp_path / "run.toml").write_text('[run]\ndir = "run"\n[model]\npath = "some/model"\n')
    (tmp_path / "run").mkdir()
    (tmp_path / "trap").mkdir()
    (tmp_path / "trap/torch.py").write_text(
        "raise ModuleNotFoundError('A sink must work without torch.')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "trap"), prepend=os.pathsep)
    return lambda *overrides: load_config(tmp_path / "run.toml", overrides)


@asynccontextmanager
async def sending(config):
    task = asyncio.create_task(sinks.forward_metrics(config))
    try:
        yield
        assert not task.done()
    finally:
        await cancel(task)
    assert task.cancelled()
    assert not sink_processes()


def sink_processes():
    found = []
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if each.cmdline()[2:4] == ["-m", "rollstream.monitor.sinks"]:
                found.append(each)
    return found


def write(config, name, steps):
    lines = (
        {"step": s, "time": time.time(), "reward_mean": s / 4, "stats": {"n": s}} for s in steps
    )
    (config.folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def tensorboard_points(config, tag):
    points = []
    for file in config.folder.glob("tensorboard/events.*"):
        data = file.read_bytes()
        while len(data) >= 16:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            points += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return sorted(points)


def wandb_records(file):
    """Reads W&B's log, where it is shorter than one 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()[7:]
    while data:
        _, size, kind = struct.unpack_from("<IHB", data)
        assert kind == 1
        yield Record.FromString(data[7 : 7 + size])
        data = data[7 + size :]


async def test_tensorboard_gets_each_step_once_across_replay_and_resume(config_with, caplog):
    config = config_with("monitor.tensorboard=true")
    async with sending(config):
        write(config, "metrics.jsonl", [1, 2, 3])
        await until(lambda: len(tensorboard_points(config, "train/reward_mean")) == 3)
        write(config, "metrics.jsonl", [1, 2, 3, 4])
        write(config, "eval.jsonl", [0])
    write(config, "metrics.jsonl", [1, 2])
    async with sending(config):
        await until(sink_processes)
        write(config, "metrics.jsonl", [1, 2, 3, 4, 5])
        write(config, "eval.jsonl", [0, 2])
    assert tensorboard_points(config, "train/reward_mean") == [(s, s / 4) for s in range(1, 6)]
    assert tensorboard_points(config, "eval/stats/n") == [(0, 0), (2, 2)]
    assert not caplog.records


async def test_an_evaluation_is_sent_at_the_weights_that_it_measured(config_with):
    config = config_with("monitor.tensorboard=true")
    line = {"step": 25, "time": 0, "versions": [54, 56], "reward_mean": 0.5}
    (config.folder / "eval.jsonl").write_text(json.dumps(line) + "\n")
    async with sending(config):
        await until(sink_processes)
    for name, value in ("reward_mean", 0.5), ("version_min", 54), ("began_at_step", 25):
        assert tensorboard_points(config, f"eval/{name}") == [(55, value)]


async def test_wandb_resumes_one_run_with_each_step_once_and_no_secret(config_with, caplog):
    config = config_with(
        "monitor.wandb=team/project",
        "redis.url=redis://:hunter2@127.0.0.1:1",
        'inference.urls=["http://user:hunter2@127.0.0.1:1"]',
        'inference.args=["--api-key", "hunter2"]',
    )
    for steps, evaluated in (([1, 2], [0]), ([1, 2, 3], [0, 1])):
        async with sending(config):
            await until(sink_processes)
            write(config, "metrics.jsonl", steps)
            write(config, "eval.jsonl", evaluated)
    files = sorted(config.folder.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = {(r.run.entity, r.run.project, r.run.run_id) for r in records if r.HasField("run")}
    assert [run[:2] for run in runs] == [("team", "project")]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
    ]
    for name, steps in (("train/reward_mean", [1, 2, 3]), ("eval/reward_mean", [0, 1])):
        assert [(r["step"], r[name]) for r in rows if name in r] == [(s, s / 4) for s in steps]
    written = b"".join(file.read_bytes() for file in config.folder.rglob("*") if file.is_file())
    assert b"some/model" in written
    assert b"hunter2" not in written
    assert not caplog.records


async def test_missing_package_is_one_warning_and_the_other_sink_works(
    config_with, caplog, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    config = config_with("monitor.wandb=project", "monitor.tensorboard=true")
    write(config, "metrics.jsonl", [1])
    async with sending(config):
        await until(sink_processes)
    (warning,) = caplog.messages
    assert "`wandb` extra" in warning
    assert tensorboard_points(config, "train/reward_mean") == [(1, 0.25)]


async def test_failing_sink_is_one_warning_that_names_its_log(config_with, caplog):
    config = config_with("monitor.tensorboard=true")
    (config.folder / "tensorboard").touch()
    async with sending(config):
        await until(lambda: caplog.messages)
    (warning,) = caplog.messages
    assert str(config.folder / "logs/tensorboard.log") in warning
    assert "FileExistsError" in (config.folder / "logs/tensorboard.log").read_text()


async def test_what_wandb_prints_and_logs_is_masked(config_with, caplog, monkeypatch, tmp_path):
    statuses = iter([500])

    async def refuse(request):
        return web.Response(status=next(statuses, 401), text="No entry for swordfish")

    async with RawTestServer(refuse, host="127.0.0.1") as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://me:hunter2@127.0.0.1:{server.port}")
        monkeypatch.setenv("TENANT", "swordfish")
        config = config_with("monitor.wandb=team/project")
        async with sending(config):
            await until(lambda: caplog.messages)
    assert "Loaded credentials" in config.run_folder.log("wandb").read_text()
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"No entry for <TENANT>" in written
    assert b"hunter2" not in written and b"swordfish" not in written


async def test_hung_sink_is_killed_when_the_run_ends(config_with, caplog, monkeypatch):
    monkeypatch.setattr(sinks, "FLUSH_SECONDS", 0.1)
    async with sending(config_with("monitor.tensorboard=true")):
        (process,) = await until(sink_processes)
        process.send_signal(signal.SIGSTOP)
    (warning,) = caplog.messages
    assert "may lack the last steps" in warning


async def test_a_figure_that_is_not_finite_reaches_a_sink_as_nan(config_with):
    config = config_with("monitor.tensorboard=true")
    (config.folder / "metrics.jsonl").write_text('{"step": 1, "time": 1, "grad_norm": null}\n')
    async with sending(config):
        await until(lambda: tensorboard_points(config, "train/grad_norm"))
    [(_, value)] = tensorboard_points(config, "train/grad_norm")
    assert math.isnan(value)


async def test_figures_of_another_reward_get_other_names(config_with):
    config = config_with("monitor.tensorboard=true")
    lines = (
        {"step": step, "time": 1, "reward_mean": step, "loss": step, "comparable_since": since}
        for step, since in ((1, 0), (2, 2))
    )
    text = "".join(json.dumps(line) + "\n" for line in lines)
    for name in ("metrics.jsonl", "eval.jsonl"):
        (config.folder / name).write_text(text)
    async with sending(config):
        await until(lambda: tensorboard_points(config, "eval-from-2/reward_mean"))
    for kind in ("train", "eval"):
        assert tensorboard_points(config, f"{kind}/reward_mean") == [(1, 1)]
        assert tensorboard_points(config, f"{kind}-from-2/reward_mean") == [(2, 2)]
    assert tensorboard_points(config, "train/loss") == [(1, 1), (2, 2)]


async def test_steps_that_are_trained_anew_are_sent_again(config_with):
    config = config_with("monitor.tensorboard=true")
    for rewards in ([1, 2, 3], [1, 5, 3]):
        lines = ({"step": n, "time": 1, "reward_mean": each} for n, each in enumerate(rewards, 1))
        (config.folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
        async with sending(config):
            await until(sink_processes)
    sent = [(1, 1), (2, 2), (2, 5), (3, 3), (3, 3)]
    assert tensorboard_points(config, "train/reward_mean") == sent
