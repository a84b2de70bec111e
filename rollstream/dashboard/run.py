"""One run as the dashboard sees it: its state, where it began and how it ended."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from redis.exceptions import RedisError

from rollstream.common.config_files import REDIS_URL_VARIABLE, load_record
from rollstream.common.text import redacted
from rollstream.dashboard import settings
from rollstream.dashboard.curves import Curves, latest_rescoring
from rollstream.dashboard.replies import TokenTexts, fingerprint
from rollstream.dashboard.search import Rollouts
from rollstream.monitor.status import STOPPING, Status, status_of
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state.base_model import as_stored
from rollstream.state.checkpoints import Checkpoint, Checkpoints
from rollstream.state.folder import id_of
from rollstream.state.jsonl import last_line

STATUS_TIMEOUT = 4
INDEX_PAUSE = 2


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
        self.is_own = False
        """That command is running."""
        self._earlier_start = fingerprint(self.folder.started_config)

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
        if status.state in ("stopped", "finished") and self._is_about_to_start():
            status.state, status.waiting_on, status.warnings = "starting", "", []
        return dict(msgspec.to_builtins(status))

    def about(self, status: dict[str, Any], runs: list["WatchedRun"]) -> dict[str, Any]:
        """What the page needs beside `status`. `runs` are all that it shows."""
        saved = None if self._is_about_to_start() else settings.of_last_start(self.config)
        values, checkpoint = saved or settings.as_given(self.config), self._checkpoint()
        # A branch has no metrics until its own first step.
        step = status["metrics"].get("step", status["step"])
        model = values.get("model.served_name") or values.get("model.path", "")
        run = {
            "name": self.label,
            "model": Path(model).name if Path(model).is_absolute() else model,
            "steps": values.get("run.steps"),
            "saves": values.get("run.save_rollouts"),
            "has_started": bool(saved or step or checkpoint),
            "origin": checkpoint and _origin(checkpoint, runs),
        }
        pending = (self.folder.pending_of(step + ahead) for ahead in (1, 2))
        rollouts = (self.folder.metrics, self.folder.history, *pending)
        others = (self.folder.evaluations, latest_rescoring(self.folder))
        return {
            "is_stopping": status["waiting_on"] == STOPPING,
            "run": run,
            "ending": self._ending(status, step, values.get("run.steps"), checkpoint),
            "revision": {"rollouts": _revision(rollouts), "others": _revision(others)},
            "indexing": self.rollouts.is_indexing,
        }

    def _is_about_to_start(self) -> bool:
        """While `train` reads its data, the folder still tells of the start before."""
        return self.is_own and fingerprint(self.folder.started_config) == self._earlier_start

    def _checkpoint(self) -> Checkpoint | None:
        try:
            return Checkpoints(self.folder).latest()
        except InputError:  # Whoever loads a damaged one says so.
            return None

    def _ending(
        self, status: dict[str, Any], step: int, steps: int | None, checkpoint: Checkpoint | None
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
        if state == "stopped" and checkpoint:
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


def _origin(checkpoint: Checkpoint, runs: list[WatchedRun]) -> dict[str, Any] | None:
    """Where a branch began. The run that it began in has a name only if it is one of `runs`."""
    if not checkpoint.origin_run:
        return None
    names = (run.label for run in runs if id_of(run.folder) == checkpoint.origin_run)
    return {"step": checkpoint.origin_step, "name": next(names, None)}


def _revision(files: Iterable[Path | None]) -> str:
    return str([file and fingerprint(file) for file in files])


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
