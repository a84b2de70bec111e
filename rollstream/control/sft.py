"""Supervised training: a short loop of commands to the learner service."""

import asyncio
import logging
import math
import random
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rollstream.control.session import TrainControl, control_training, open_session
from rollstream.learner.schedule import learning_rate
from rollstream.monitor.concerns import idle_settings
from rollstream.pipeline.commands import (
    ForwardBackward,
    LoadState,
    OptimStep,
    SavedFiles,
    SaveModel,
    SaveState,
)
from rollstream.pipeline.sources import image_settings, read_rows
from rollstream.processes.process import Stop, background, on_ctrl_c
from rollstream.rollout.chat.supervised import BelowMinReward, NothingToLearn, SftExampleBuilder
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Row, Segment
from rollstream.starting import recording_ending, watch_folder
from rollstream.state import base_model, folder
from rollstream.state.base_model import with_images_decided
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.folder import only_one
from rollstream.state.progress import Progress, Saving, overlapping
from rollstream.state.resume import Ending, checkpoint_to_resume

Conversation = list[Segment]

log = logging.getLogger(__name__)


async def sft(config: Config) -> Ending:
    if not config.data.train:
        raise InputError("data.train is empty. Name the conversations to train on.")
    if config.learner.nodes > 1:
        raise InputError("`sft` runs on one machine, and learner.nodes is above 1.")
    folder.refuse_overwriting(config)
    base = base_model.to_go_on_from(config.folder, config)
    config = base.pin(config)
    has_images = config.model.images is not False and any(row.images for row in _rows(config))
    config, run = with_images_decided(config, in_data=has_images), config.run_folder
    if _is_already_finished(config):
        return "already finished"
    for concern in idle_settings(config, "sft"):
        log.warning("%s", concern)
    config = config.without_critic()
    async with only_one(run, "supervisor"):
        progress, stop = Progress(config, "sft"), on_ctrl_c()
        base_model.record(base, run)
        progress.records.rewind(progress.saved)
        async with (
            recording_ending(config),
            open_session(config, serves=False) as session,
            control_training(session, serves=False) as learner,
            background(watch_folder(config, stop)),
        ):
            if not await _train(config, learner, _conversations(session.config), progress, stop):
                return "stopped"
            await learner.call(SaveModel(str(run.model)))
        run.finished.touch()
        return "finished"


def _is_already_finished(config: Config) -> bool:
    run, checkpoint = config.run_folder, checkpoint_to_resume(config, "sft")
    if not (checkpoint and run.finished.exists() and run.model.is_dir()):
        return False
    if 0 < (config.run.steps or 0) <= checkpoint.step:
        return True
    conversations = _conversations(config)
    return checkpoint.data_checksum == _checksum(conversations)


def _rows(config: Config) -> Iterator[Row]:
    images = image_settings(config.model)
    return read_rows(config.data.train, config.data, keep_reply=True, images=images)


def _conversations(config: Config) -> list[Conversation]:
    """Every epoch's conversations, in the order in which they are trained."""
    builder = partial(SftExampleBuilder, config.model, config.data.min_reward)
    conversations = _read(config, builder())
    saved = Checkpoints(config.run_folder).latest()
    if saved and saved.step and saved.data_checksum != _checksum(conversations[: saved.trained]):
        # A run that began under release 0.1.0 goes on with that release's examples.
        return _read(config, builder(adds_eos=False))
    return conversations


def _read(config: Config, examples: SftExampleBuilder) -> list[Conversation]:
    rows, conversations, rejected = Counter[str](), [], 0
    left_out = defaultdict[str, list[str]](list)
    for row in tqdm(_rows(config), "Reading", delay=1, disable=None):
        rows[row.source] += 1
        where = f"{row.source}, conversation {rows[row.source]}"
        try:
            conversations.append(examples.of(row, where))
        except BelowMinReward:
            rejected += 1
        except NothingToLearn as error:
            # Published sets have a few, as Alpaca has its empty outputs.
            left_out[row.source].append(str(error))
    for source, reasons in left_out.items():
        if len(reasons) == rows[source]:
            raise InputError(reasons[0])
        log.warning("Left out %d of %d rows. The first: %s", len(reasons), rows[source], reasons[0])
    if rejected and not conversations:
        raise InputError(f"No saved rollout reaches data.min_reward = {config.data.min_reward:g}.")
    if config.data.min_reward is not None:
        log.info("data.min_reward leaves out %d of %d rows.", rejected, rows.total())
    shuffler, ordered = random.Random(config.run.seed), []
    for _ in range(config.data.epochs):
        if config.data.shuffle:
            shuffler.shuffle(conversations)
        ordered += conversations
    return ordered


def _checksum(conversations: list[Conversation]) -> str:
    checksum = 0
    for conversation in conversations:
        for example in conversation:
            for data in (example.token_ids, *(each.hash.encode() for each in example.media)):
                checksum = zlib.crc32(data, checksum)
    return str(checksum)


async def _train(
    config: Config, learner: TrainControl, data: list[Conversation], progress: Progress, stop: Stop
) -> bool:
    settings, now = config.learner, progress.now
    steps_left = math.ceil((len(data) - now.trained) / settings.groups_per_step)
    last = min(now.step + steps_left, config.run.steps or 2**62)
    if now.step:
        if now.data_checksum != _checksum(data[: now.trained]):
            raise InputError(
                "The data, or its order, is not what this run has trained on so far. Put it back, "
                "or start again with --fresh."
            )
        log.info("Resuming %s from step %d.", config.folder, now.step)
        await learner.call(LoadState(str(progress.run.checkpoint(now.step))))
    await learner.started()
    progress.note_base_weights(config)
    begin_save = partial(_begin_save, learner)
    async with overlapping() as checkpointing:
        with tqdm(initial=now.step, total=last, desc="SFT", disable=None) as bar:
            while now.step < last:
                batch = data[now.trained : now.trained + settings.groups_per_step]
                now.step, now.trained = now.step + 1, now.trained + len(batch)
                line = await _step(learner, batch, learning_rate(settings, now.step, last))
                progress.record_step({"step": now.step, "time": time.time(), **line})
                figures = f"loss {line['loss']:.3f}, {line['tokens_per_second']:,.0f} tokens/s"
                bar.set_postfix_str(figures, refresh=False)
                bar.update()
                stopping = stop.is_set()
                if stopping or now.step == last or progress.is_checkpoint_due(config):
                    now.data_checksum = _checksum(data[: now.trained])
                    await checkpointing.wait()
                    checkpointing.start(await progress.begin_checkpoint(config, begin_save))
                if stopping:
                    break
    return now.step >= last


async def _begin_save(learner: TrainControl, folder: Path) -> Saving:
    async def until_saved() -> dict[str, Any]:
        # The learner answers its commands in order, so one that waited would hold up the steps.
        while not (files := await learner.call(SavedFiles())):
            await asyncio.sleep(0.1)
        return files

    await learner.call(SaveState(str(folder), waits=False))
    return until_saved()


async def _step(learner: TrainControl, batch: list[Conversation], lr: float) -> dict[str, Any]:
    began, examples = time.monotonic(), [example for each in batch for example in each]
    metrics = await learner.call(ForwardBackward(examples=examples))
    metrics |= await learner.call(OptimStep(lr))
    kept = {key: metrics[key] for key in ("loss", "grad_norm", "lr", "trained_tokens", "skipped")}
    return kept | {"tokens_per_second": metrics["trained_tokens"] / (time.monotonic() - began)}
