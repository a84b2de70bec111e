"""The learner of an RL run, one process for each rank: it resumes, trains and finishes."""

import asyncio
import os
from contextlib import aclosing

from rollstream.common.tuning import give_way
from rollstream.learner.schedule import learning_rate
from rollstream.pipeline.store import Store
from rollstream.processes.process import Heartbeat, background, join, on_ctrl_c, race
from rollstream.schemas.config import Config
from rollstream.schemas.messages import Activity, Label
from rollstream.state.diagnostics import Stopwatch
from rollstream.state.folder import only_one
from rollstream.state.progress import Progress, overlapping
from rollstream.state.resume import mark_finished
from rollstream.state.room import giving_way
from rollstream.workers.learner.evaluations import Evaluations
from rollstream.workers.learner.loop import Learner, WeightSync
from rollstream.workers.learner.observers import (
    Curriculum,
    Diagnostics,
    FirstStepCheck,
    LongRows,
    Observer,
    PendingRollouts,
)
from rollstream.workers.learner.resuming import apply_changes, load_and_replay, take_over
from rollstream.workers.learner.sampler_check import SamplerCheck
from rollstream.workers.learner.service import LearnerService, is_first_rank


async def main(config: Config) -> None:
    # Refuses a schedule that has no length now, and not only at the first step.
    learning_rate(config.learner, 1, config.run.steps)
    async with join(config) as store:
        heartbeat = Heartbeat(store, config.run.lease, "learner")
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        heartbeat.process.gpus = [int(index) for index in devices if index.isdigit()]
        async with background(heartbeat.run()):
            if not is_first_rank():
                return await (await _start(config)).follow()
            stop = on_ctrl_c()
            async with only_one(config.run_folder, "learner"):
                with giving_way(config.run_folder):
                    await _lead(config, store, Stopwatch(heartbeat.process), stop)


async def _start(config: Config) -> LearnerService:
    service = await LearnerService.start(config)
    # Only now, since the servers have nothing to do until the model is loaded.
    give_way()
    return service


async def _lead(config: Config, store: Store, watch: Stopwatch, stop: asyncio.Event) -> None:
    with watch.doing(Activity.LOADING):
        progress = Progress(config, "train")
        queue = await take_over(config, progress, store)
        service = await race(_start(config), stop.wait())
    if stop.is_set():
        return
    progress.note_base_weights(config)
    evaluations = Evaluations(config, stop, progress.now.origin_step)
    async with (
        background(service.keep_ranks_waiting(), progress.keep_room()),
        aclosing(evaluations),
        overlapping() as checkpointing,
        overlapping() as publishing,
    ):
        weight_sync = WeightSync(config, service, queue, evaluations, watch, progress.folder_guard)
        log_tail = await queue.tail()
        observers: list[Observer] = [
            LongRows(config, store, progress),
            PendingRollouts(config, progress),
            Diagnostics(config, log_tail, watch.process),
            Curriculum(config, store, progress),
            FirstStepCheck(SamplerCheck(config, service, queue), progress, log_tail, stop),
            weight_sync,
        ]
        learner = Learner(
            config=config,
            service=service,
            queue=queue,
            progress=progress,
            weight_sync=weight_sync,
            observers=observers,
            watch=watch,
            stop=stop,
            publishing=publishing,
            checkpointing=checkpointing,
        )
        for phase in (load_and_replay, apply_changes, _train, _finish):
            if not stop.is_set():
                await phase(learner)
    await service.stop()


async def _train(learner: Learner) -> None:
    now = learner.progress.now
    for observer in learner.observers:
        await observer.on_start()
    announcing = await learner.weight_sync.begin(now.step, now.trained)
    await announcing
    learner.watch.lap()
    await learner.train()
    await learner.checkpoint()


async def _finish(learner: Learner) -> None:
    run, step = learner.progress.run, learner.progress.now.step
    for observer in learner.observers:
        observer.on_end(step)
    with learner.watch.doing(Activity.EXPORTING):
        await learner.service.save_model(run.model)
    with learner.watch.doing(Activity.WAITING_FOR_EVALUATION):
        label = Label(learner.queue.incarnation, step)
        await race(learner.weight_sync.evaluations.finish(label), learner.stop.wait())
    if not learner.stop.is_set():
        await mark_finished(learner.config, learner.queue.store)
        await learner.queue.finish()
