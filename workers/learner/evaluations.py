"""Starts evaluations for the learner. Each is a process of its own, since it runs users' code."""

import asyncio
import logging
from collections.abc import Sequence

from rollstream.pipeline.registry import Registry
from rollstream.processes.children import Child, Service, Supervisor, role_command, role_environment
from rollstream.processes.process import cancel, join, race
from rollstream.schemas.config import Config
from rollstream.schemas.errors import RestartError, RollstreamError
from rollstream.schemas.messages import Label
from rollstream.state.evaluations import Journal, drop_torn_line
from rollstream.state.jsonl import read_lines

log = logging.getLogger(__name__)


class Evaluations:
    """Runs one evaluation at a time, and holds back new weights while one needs the old."""

    def __init__(self, config: Config, stop: asyncio.Event, first_step: int = 0) -> None:
        """`first_step` is where the run or the branch began, and where its baseline is measured."""
        self.config = config
        self.first_step = first_step
        self.stop = stop
        self._running: asyncio.Task[None] | None = None
        self._holds = False
        self._has_tidied = False

    async def aclose(self) -> None:
        if self._running:
            await cancel(self._running)

    def start_if_due(self, label: Label) -> None:
        settings, step = self.config.eval, label.version
        if not self._has_tidied:
            self._tidy(step)
        is_baseline = step == self.first_step
        if not is_baseline and not (settings.every and step % settings.every == 0):
            return
        if self._running:
            log.warning("No evaluation at step %d: the last is not done. Raise eval.every.", step)
            return
        self._running = asyncio.create_task(self._run(label))
        self._holds = settings.exact or is_baseline or self.config.inference.sleep

    async def release(self) -> None:
        """Returns when the servers may be given other weights."""
        if self._running and (self._holds or self._running.done()):
            running, self._running = self._running, None
            await race(running, self.stop.wait())

    async def finish(self, label: Label) -> None:
        if self._running:
            await self._running
        await self._run(label)

    async def _run(self, label: Label) -> None:
        config, run = self.config, self.config.run_folder
        if not config.data.eval or label.version in self._done():
            return
        journal = run.evaluation_journal(label.version)
        journal.parent.mkdir(exist_ok=True)
        # While it exists, the next learner knows that this evaluation was begun.
        journal.touch()
        async with Supervisor(config.run, run) as supervisor:
            supervisor.start(EvaluatorService(config, label, supervisor))
            try:
                await supervisor.wait()
            except RestartError as error:
                raise RollstreamError(str(error)) from None  # a new learner would not help
        journal.unlink()

    def _done(self) -> set[int]:
        return {line["step"] for line in read_lines(self.config.run_folder.evaluations)}

    def _tidy(self, version: int) -> None:
        """Clears up after the last learner, as this one publishes its first `version`."""
        run, done = self.config.run_folder, self._done()
        drop_torn_line(run.evaluations)
        for step in run.held_out_steps():
            journal = run.evaluation_journal(step)
            if journal.exists() and step < version and step not in done:
                log.warning(
                    "No evaluation at step %d: the learner ended before it was done, and the "
                    "weights are now those of step %d.",
                    step,
                    version,
                )
            journal.unlink(missing_ok=True)
            if step not in done:
                run.held_out_of(step).unlink(missing_ok=True)
        self._has_tidied = True


class EvaluatorService(Service):
    """One evaluation. An evaluator that dies or stalls is replaced, and the next goes on."""

    def __init__(self, config: Config, label: Label, supervisor: Supervisor) -> None:
        command = role_command("evaluator", str(label))
        super().__init__("evaluator", command, role_environment(config))
        self.config, self.label, self.supervisor = config, label, supervisor

    async def prepare(self) -> Sequence[str]:
        while self.supervisor.restarted:
            async with join(self.config) as store:
                await Registry(store).count_restart(self.supervisor.restarted.pop())
        return self.command

    def error(self, child: Child) -> RollstreamError | None:
        if not child.code:
            return None
        results = Journal(self.config.run_folder.evaluation_journal(self.label.version)).results
        self.supervisor.progress = sum(not each.reason for each in results.values())
        return child.error(self.name)
