"""The learner of SFT and the controllers: rank 0 makes the calls that their commands ask for."""

import asyncio
from pathlib import Path

from rollstream.common import stats
from rollstream.learner.batch import is_usable, prepare, prepare_supervised, stale_metrics
from rollstream.learner.checkpoint import Written
from rollstream.pipeline import commands
from rollstream.pipeline.commands import Command, CommandResult, controller_log
from rollstream.pipeline.log import LearnerQueue
from rollstream.pipeline.store import Store
from rollstream.processes.process import background, join
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.messages import Group, Label
from rollstream.workers.learner.sampler_check import SamplerCheck
from rollstream.workers.learner.service import LearnerService, is_first_rank


class CommandServer:
    def __init__(self, config: Config, store: Store, service: LearnerService) -> None:
        self.config, self.service = config, service
        self.log = controller_log(store)
        self.queue = LearnerQueue(store, incarnation=1)
        self.version = 0
        self._has_served_weights = True
        """Whether the weights are still those of `version`."""
        self._has_gradient = False
        self._check = SamplerCheck(config, service, self.queue)
        self._saving: asyncio.Future[Written]

    async def run(self) -> None:
        await self.queue.begin("controller", checkpoint_id="")
        async for logged in self.log.receive():
            command = logged.command.operation
            try:
                result = await self._execute(command)
            except OSError as error:
                # The weights are still here, and the controller can save them elsewhere.
                result = CommandResult(error=f"{command.__struct_config__.tag}: {error}")
            await self.log.answer(logged, result)

    async def _execute(self, command: Command) -> CommandResult:
        match command:
            case commands.ForwardBackward():
                return await self._forward_backward(command)
            case commands.OptimStep(lr):
                self._has_served_weights = self._has_gradient = False
                return CommandResult(await self.service.optim_step(lr))
            case commands.Publish(version):
                writing = await self.service.begin_snapshot(Label(self.queue.incarnation, version))
                await writing
                await self.queue.publish(version, trained=0, window=0)
                self.version, self._has_served_weights = version, True
            case commands.SaveModel(folder):
                await self.service.save_model(Path(folder))
            case commands.SaveState(folder, waits):
                self._saving = await self.service.begin_save(Path(folder))
                if waits:
                    await self._saving
            case commands.SavedFiles():
                return CommandResult(self._saving.result() if self._saving.done() else {})
            case commands.LoadState(folder):
                try:
                    await self.service.load_state(Path(folder))
                except InputError as error:
                    return CommandResult(error=str(error))
                self._has_served_weights = self._has_gradient = False
        return CommandResult()

    async def _forward_backward(self, command: commands.ForwardBackward) -> CommandResult:
        settings, shares, packs = self.config.learner, self.service.shares, self.service.packs
        if command.examples:
            batch = prepare_supervised(command.examples, settings, shares, packs)
        else:
            # Only the user's loop could wait for a slow group, so one that is too old is left out.
            usable: list[Group] = []
            left_out: list[Group] = []
            for group in command.groups:
                is_in_time = is_usable(group, self.version, settings.max_staleness)
                (usable if is_in_time else left_out).append(group)
            if left_out and not usable:
                error = (
                    "Every group in the batch has tokens that are older than "
                    f"learner.max_staleness, or newer than the learner's version {self.version}."
                )
                return CommandResult(error=error)
            batch = prepare(usable, self.version, settings, shares, packs)
            batch.metrics |= stale_metrics(usable, left_out)
        is_comparable = self._has_served_weights and not command.examples
        advice = "The gradient so far was cleared."
        try:
            if is_comparable and not self._has_gradient:
                await self._check.before_batch(batch, self.version, advice)
        except RollstreamError as error:
            return CommandResult(error=str(error))
        trained = await self.service.forward_backward(batch)
        self._has_gradient = True
        metrics = batch.metrics | trained | {"stats": stats.means([trained["stats"]])}
        try:
            if is_comparable:
                self._check.after_batch(metrics, self.version, advice)
        except RollstreamError as error:
            await self.service.clear_gradient()
            self._has_gradient = False
            return CommandResult(error=str(error))
        return CommandResult(metrics)


async def main(config: Config) -> None:
    service = await LearnerService.start(config)
    if not is_first_rank():
        return await service.follow()
    await service.configure(config)
    async with join(config) as store, background(service.keep_ranks_waiting()):
        await CommandServer(config, store, service).run()
