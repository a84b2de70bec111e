"""The learner behind Tinker's API: it loads its checkpoint, replays the log, and follows it."""

import asyncio
import logging
import re
from contextlib import suppress
from pathlib import Path

import pyrage

from rollstream.common.disk import flush_files
from rollstream.launch.local_redis import make_durable
from rollstream.learner.model.lora import HEAD
from rollstream.pipeline.commands import ClientCommand, LoggedCommand
from rollstream.pipeline.store import Store
from rollstream.processes.process import Heartbeat, background, join
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Activity, decode, encode
from rollstream.state.base_model import refuse_replaced
from rollstream.state.checksums import base_weights_of, checksums
from rollstream.state.folder import only_one
from rollstream.tinker import operations
from rollstream.tinker.adapters import (
    WEIGHTS,
    WITH_GRADIENT,
    WITH_OPTIMIZER,
    ClientAdapters,
)
from rollstream.tinker.operations import (
    AdapterCheckpoint,
    AdapterSpec,
    ClientResult,
    Operation,
    RecordTable,
    TrainingRun,
    id_of,
    tinker_log,
)
from rollstream.tinker.saved_weights import STATE_FILE, SavedWeightsFolder
from rollstream.workers.learner.service import LearnerService, is_first_rank

# A command that this many learners have died in is refused, so that the other clients go on.
MOST_ATTEMPTS = 3
# The head's name in Tinker's downloads, where the cookbook's converters look for it.
EXTERNAL_HEAD = "model.unembed_tokens"
_CHECKPOINT_FILE = r"[0-9a-f]{32}-\d+\.safetensors"

log = logging.getLogger(__name__)


class TinkerLearner:
    def __init__(self, config: Config, store: Store, service: LearnerService) -> None:
        self.config, self.adapters = config, ClientAdapters(service, config)
        self.commands, self._base_weights = tinker_log(store), base_weights_of(config.model)
        self.saved = SavedWeightsFolder(config.run_folder, self._base_weights)
        self._trained_on = RecordTable(store, "trained_on", str)
        """The checksum of the base weights that each client was created on."""
        self.inflight = RecordTable(store, "inflight", str)
        self.clients: dict[str, AdapterSpec] = {}
        self._folder = config.run_folder.tinker_checkpoint
        self._unchanged: dict[str, AdapterCheckpoint] = {}
        """The clients whose state is still the checkpoint's."""
        self._lost: dict[str, str] = {}
        """The clients whose checkpoint is damaged, each with the reason."""
        self._steps_in_log = self._bytes_in_log = 0

    async def run(self) -> None:
        await self._refuse_other_base()
        stored = await self.commands.checkpoint()
        checkpoint: dict[str, AdapterCheckpoint]
        checkpoint = decode(stored, dict[str, AdapterCheckpoint]) if stored else {}
        for model_id, each in checkpoint.items():
            await self._restore(model_id, each)
        async for logged in self.commands.receive():
            if not logged.is_replay:
                await self._answer(logged)
            elif logged.command.client not in self._lost:
                await self._execute(logged.command)
                self._note_change(logged)

    async def _refuse_other_base(self) -> None:
        """A script that outlives the server must not go on training on another model."""
        live = await RecordTable(self.commands.store, "training_runs", TrainingRun).all()
        for model_id, weights in (await self._trained_on.all()).items():
            if model_id in live and weights != self._base_weights:
                raise InputError(
                    f"The weights of model.path, {self.config.model.path}, are not those that the "
                    f"open client {model_id} is training on. Put those back, or choose another "
                    "run.name or run.dir."
                )

    async def _restore(self, model_id: str, kept: AdapterCheckpoint) -> None:
        file = self._folder / kept.file
        try:
            if kept.checksum and checksums([file])[kept.file] != kept.checksum:
                raise InputError(f"{file} is not as it was written")
            await self.adapters.load(model_id, kept.adapter, file, WITH_GRADIENT)
        except (InputError, OSError) as error:
            self._lost[model_id] = (
                f"The server's checkpoint of the client {model_id} is damaged: {error}. Create a "
                "new client from a saved state."
            )
            log.warning("%s", self._lost[model_id])
        else:
            self.clients[model_id], self._unchanged[model_id] = kept.adapter, kept

    async def _answer(self, logged: LoggedCommand[Operation]) -> None:
        command, checkpoint = logged.command, None
        changes_state = _changes_state(command.operation)
        try:
            await self._admit(command)
            result = await self._execute(command)
            if changes_state:
                self._note_change(logged)
                checkpoint = await self._checkpoint_if_due(logged)
        except (InputError, OSError) as error:
            log.warning("Request %d of %s failed: %s", command.seq_id, command.client, error)
            return await self.commands.answer(logged, ClientResult(error=str(error)))
        stored = b"" if checkpoint is None else encode(checkpoint)
        await self.commands.answer(logged, result, changes_state, stored)
        if checkpoint is not None:
            self._unchanged, self._steps_in_log, self._bytes_in_log = checkpoint, 0, 0
            # Until then, a loss of power would bring back the last checkpoint, without its files.
            await make_durable(self.config, self.commands.store)
            needed = {each.file for each in checkpoint.values()}
            for file in self._folder.iterdir():
                if file.name not in needed and re.fullmatch(_CHECKPOINT_FILE, file.name):
                    file.unlink()

    async def _admit(self, command: ClientCommand[Operation]) -> None:
        if await self.commands.count_attempt() > MOST_ATTEMPTS:
            raise InputError(
                f"The learner died {MOST_ATTEMPTS} times in this request, perhaps for lack of "
                f"memory. See {self.config.run_folder.log('learner')}."
            )
        if isinstance(command.operation, operations.Refuse):
            raise InputError(command.operation.reason)
        if isinstance(command.operation, operations.ScorePrompts):
            return
        if command.client in self._lost:
            raise InputError(self._lost[command.client])
        if not isinstance(command.operation, operations.CreateAdapter):
            if command.client not in self.clients:
                raise InputError(f"The client {command.client} was refused, or has been closed.")
        elif len(self.clients) >= self.config.tinker.max_clients:
            raise InputError(
                f"There are {len(self.clients)} training clients, which is tinker.max_clients. "
                "Close a ServiceClient, or wait for tinker.session_timeout to close a dead one's."
            )

    async def _execute(self, command: ClientCommand[Operation]) -> ClientResult:
        model_id = command.client
        match command.operation:
            case operations.CreateAdapter(spec, source, with_optimizer):
                if source:
                    await asyncio.to_thread(self.saved.loadable, source)
                    file = self.saved.folder(source) / STATE_FILE
                    keys = WITH_OPTIMIZER if with_optimizer else WEIGHTS
                    await self.adapters.load(model_id, spec, file, keys)
                else:
                    await self.adapters.create(model_id, spec)
                self.clients[model_id] = spec
                await self._trained_on.add(model_id, self._base_weights)
            case operations.ComputeLoss() as asked:
                return ClientResult(output=await self.adapters.compute_loss(model_id, asked))
            case operations.ScorePrompts() as asked:
                folder = self.saved.folder(asked.saved)
                return ClientResult(scores=await self.adapters.score(folder, asked))
            case operations.AdamStep() as adam:
                return ClientResult({"metrics": await self.adapters.step(model_id, adam)})
            case operations.SaveAdapter() as asked:
                await self._save(model_id, asked)
                path, sampler_id = asked.saved.path or None, asked.sampler_id or None
                return ClientResult({"path": path, "sampling_session_id": sampler_id})
            case operations.DropAdapter():
                await self._drop(model_id)
                await self.inflight.remove(model_id)
        return ClientResult({"model_id": model_id})

    async def _save(self, model_id: str, asked: operations.SaveAdapter) -> None:
        saved = asked.saved
        # An earlier learner may have died between writing this and answering.
        if not self.saved.folder(saved.id).exists():
            if saved.name:
                await asyncio.to_thread(self._refuse_named_save, asked)
            with self.saved.drafting() as folder:
                if saved.kind == "weights":
                    await self.adapters.save_state(
                        model_id, folder / STATE_FILE, with_gradient=False
                    )
                else:
                    head = EXTERNAL_HEAD if saved.kind == "external_weights" else HEAD
                    await self.adapters.export(model_id, folder, head)
                if asked.recipients:
                    await asyncio.to_thread(_encrypt, folder, asked.recipients)
                await asyncio.to_thread(self.saved.commit, saved)
        if asked.overwrite:
            for other in self.saved.all():
                if other.path == saved.path and other.id != saved.id:
                    self.saved.delete(other.id)
        if saved.kind == "inflight":
            await self.inflight.set(model_id, saved.id)

    def _refuse_named_save(self, asked: operations.SaveAdapter) -> None:
        new, limit = asked.saved, self.config.tinker.keep_checkpoints
        names = {
            each.name
            for each in self.saved.all()
            if (each.run.model_id, each.kind) == (new.run.model_id, new.kind)
        }
        if new.name in names:
            if not asked.overwrite:
                raise InputError(f"{new.path} exists. Choose another name, or delete it.")
        elif limit and len(names) >= limit:
            raise InputError(
                f"{new.path} was not saved: this client has {len(names)} such checkpoints, and "
                f"tinker.keep_checkpoints is {limit}. Delete one, or raise that limit."
            )

    async def _drop(self, model_id: str) -> None:
        await self.adapters.drop(model_id)
        await self._trained_on.remove(model_id)
        del self.clients[model_id]

    def _note_change(self, logged: LoggedCommand[Operation]) -> None:
        self._unchanged.pop(logged.command.client, None)
        self._steps_in_log += isinstance(logged.command.operation, operations.AdamStep)
        self._bytes_in_log += logged.size

    async def _checkpoint_if_due(
        self, logged: LoggedCommand[Operation]
    ) -> dict[str, AdapterCheckpoint] | None:
        settings, operation = self.config.learner, logged.command.operation
        # A replay must not depend on saved weights, which their owner may delete.
        has_loaded = isinstance(operation, operations.CreateAdapter) and bool(operation.source)
        is_long = (
            self._steps_in_log >= settings.checkpoint_every
            or self._bytes_in_log > settings.max_log_mib * 2**20
        )
        if not (has_loaded or is_long or not self.clients):
            return None
        checkpoint = dict(self._unchanged)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for model_id in self.clients.keys() - checkpoint.keys():
                file = self._folder / f"{id_of(model_id)}-{logged.id}.safetensors"
                await self.adapters.save_state(model_id, file, with_gradient=True)
                await asyncio.to_thread(flush_files, [file])
                [checksum] = (await asyncio.to_thread(checksums, [file])).values()
                checkpoint[model_id] = AdapterCheckpoint(
                    self.clients[model_id], file.name, checksum
                )
        except OSError as error:
            for file in self._folder.glob(f"*-{logged.id}.safetensors"):
                file.unlink()
            if has_loaded:
                await self._drop(logged.command.client)
                raise
            log.warning("Cannot write a checkpoint, so the log of requests grows: %s", error)
            return None
        return checkpoint


def _changes_state(operation: Operation) -> bool:
    if isinstance(operation, operations.ComputeLoss):
        return operation.backward
    return not isinstance(operation, operations.SaveAdapter | operations.ScorePrompts)


def _encrypt(folder: Path, recipients: list[str]) -> None:
    keys = [pyrage.x25519.Recipient.from_str(each) for each in recipients]
    for file in list(folder.iterdir()):
        file.with_name(f"{file.name}.age").write_bytes(pyrage.encrypt(file.read_bytes(), keys))
        file.unlink()


async def main(config: Config) -> None:
    if not is_first_rank():
        service = await LearnerService.start(config, frozen=True)
        while True:
            # A refusal is raised on every rank, and rank 0 reports it.
            with suppress(InputError):
                return await service.follow()
    async with only_one(config.run_folder, "learner"), join(config) as store:
        heartbeat = Heartbeat(store, config.run.lease, "learner")
        process = heartbeat.process
        process.activity, process.note = Activity.LOADING, "loading the model"
        async with background(heartbeat.run()):
            service = await LearnerService.start(config, frozen=True)
            await refuse_replaced(config.model, store)
            process.activity, process.note = Activity.TRAINING, "serving Tinker's clients"
            async with background(service.keep_ranks_waiting()):
                await TinkerLearner(config, store, service).run()
