"""One run as the dashboard sees it: its state, how it ended, and the settings that trained it."""

import asyncio
import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from redis.exceptions import RedisError

from rollstream.common.config_files import REDIS_URL_VARIABLE, load_record, to_toml
from rollstream.common.free_form import withheld
from rollstream.common.text import redacted, without_secrets
from rollstream.dashboard.curves import Curves
from rollstream.dashboard.replies import TokenTexts, fingerprint
from rollstream.dashboard.search import Rollouts
from rollstream.monitor.status import Status, status_of
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.base_model import as_stored
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.jsonl import last_line

STATUS_TIMEOUT = 4
INDEX_PAUSE = 2
# These settings say where a run is, and not what it does.
PLACES = ("run.name", "run.dir", "run.import_path", "redis.url", "monitor.host", "monitor.port")
# These may hold keys under any name.
PRIVATE = ("inference.args", "inference.env")


class WatchedRun:
    def __init__(self, config: Config, label: str) -> None:
        self.config, self.label = config, label
        self.folder = config.run_folder
        self.curves = Curves(self.folder)
        self.rollouts = Rollouts(self.folder)
        self.token_texts = TokenTexts(as_stored(config).model)
        self.is_searched = asyncio.Event()
        self.error = ""
        """What ended the `train` command that serves this dashboard."""

    async def keep_index(self) -> None:
        await self.is_searched.wait()
        while True:
            if not await asyncio.to_thread(self.rollouts.extend_index):
                await asyncio.sleep(INDEX_PAUSE)

    async def status(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(STATUS_TIMEOUT):
                status = await status_of(self.config)
        except (RollstreamError, RedisError, OSError) as error:
            metrics = await asyncio.to_thread(last_line, self.folder.metrics)
            status = Status(metrics.get("step", 0), "finished", "", metrics=metrics)
            if not self.folder.finished.exists():
                reason = redacted(str(error)) or f"no answer in {STATUS_TIMEOUT} seconds"
                status.state, status.waiting_on = "unknown", f"Redis ({reason})"
        return dict(msgspec.to_builtins(status))

    def about(self, status: dict[str, Any]) -> dict[str, Any]:
        """What the page needs beside `status`."""
        settings, step = self.settings(), status["metrics"].get("step", 0)
        model = settings.get("model.served_name") or settings.get("model.path", "")
        run = {
            "name": self.label,
            "model": Path(model).name if Path(model).is_absolute() else model,
            "steps": settings.get("run.steps"),
            "saves": settings.get("run.save_rollouts"),
        }
        pending = (self.folder.pending_of(step + ahead) for ahead in (1, 2))
        files = (self.folder.metrics, self.folder.evaluations, self.folder.history, *pending)
        return {
            "run": run,
            "ending": self._ending(status, step, settings.get("run.steps")),
            "revision": str([fingerprint(file) for file in files]),
            "indexing": self.rollouts.is_indexing,
        }

    def settings(self) -> dict[str, Any]:
        """The settings of the run's last start, by `section.key` and without secrets."""
        tables = tomllib.loads(to_toml(self.config))
        with suppress(OSError, ValueError):
            # An earlier release may have saved what counts as a secret now.
            saved = tomllib.loads(self.folder.config.read_text(encoding="utf-8"))
            tables = without_secrets(withheld(saved)) or tables
        return _flattened(tables)

    def _ending(
        self, status: dict[str, Any], step: int, steps: int | None
    ) -> dict[str, str] | None:
        error, state = self.error, status["state"]
        if not error and state == "stopped":
            with suppress(OSError):
                error = self.folder.error.read_text(encoding="utf-8")
        if error:
            advice = f"Mend the cause, and the same command resumes. Logs: `{self.folder.logs}`."
            return {"kind": "failed", "why": redacted(error), "next": advice}
        if state == "finished":
            return {"kind": "finished", **self._finish(step, steps, status["queue"]["withdrawn"])}
        if state == "stopped" and (checkpoint := Checkpoints(self.folder).latest()):
            why = f"Stopped, with a checkpoint at step {checkpoint.step:,}."
            advice = f"The same `rollstream {checkpoint.kind}` command resumes it."
            return {"kind": "stopped", "why": why, "next": advice}
        return None

    def _finish(self, step: int, steps: int | None, withdrawn: int) -> dict[str, str]:
        model = f"The model is in `{self.folder.model}`."
        if not step:
            return {
                "why": "The data ended before the first step, so nothing was trained.",
                "next": "Look at the groups below, and start again with `--fresh`.",
            }
        if steps and step >= steps:
            why = f"It reached `run.steps`, at step {step:,}."
            return {"why": why, "next": f"{model} Raise `run.steps` to train on."}
        why = f"The data ended at step {step:,}{f' of {steps:,}' if steps else ''}."
        if withdrawn:
            why += f" Tasks that were withdrawn, and so not trained: {withdrawn:,}."
        return {"why": why, "next": f"{model} Raise `data.epochs`, or add data, to train on."}


def config_at(path: str, overrides: list[str]) -> Config:
    """Loads a config file, or a run folder's config. The folder may since have been moved."""
    folder = RunFolder(Path(path).absolute())
    if not folder.root.is_dir():
        return load_record(path, overrides)
    if not folder.config.exists():
        raise InputError(f"{path} is not a run folder: it has no {folder.config.name}.")
    config = load_record(folder.config, overrides)
    # The saved address has no password, so one that the user gives comes first.
    is_set = any(each.partition("=")[0].strip() == "redis.url" for each in overrides)
    url = config.redis.url and not is_set and os.getenv(REDIS_URL_VARIABLE)
    return config.with_run(dir=str(folder.root)).with_redis(url or config.redis.url)


def watch(configs: list[Config]) -> list[WatchedRun]:
    """Labels the runs by the shortest kind of name that tells them apart."""
    configs = list({each.folder: each for each in configs}.values())
    names = [(c.run.name, c.folder.name, str(c.folder)) for c in configs]
    labels = next(kind for kind in zip(*names, strict=True) if len(set(kind)) == len(configs))
    return [WatchedRun(*each) for each in zip(configs, labels, strict=True)]


def differences(runs: list[WatchedRun]) -> dict[str, list[str]]:
    """Each setting in which the runs differ, with its value in each as text."""
    settings, found = [run.settings() for run in runs], {}
    for key in sorted(set().union(*settings).difference(PLACES)):
        values = [
            msgspec.json.encode(each[key]).decode() if key in each else "" for each in settings
        ]
        if len(set(values)) > 1:
            found[key] = ["(not shown)"] * len(runs) if key.startswith(PRIVATE) else values
    return found


def _flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            found |= _flattened(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value
    return found
