"""Brings a new learner to where the last one was, and applies what the user has changed since.

1. `take_over` fences out earlier learners, and puts the records and the queue at the checkpoint.
2. `load_and_replay` loads the checkpoint, and trains again the steps that were published after it.
3. `apply_changes` takes out of the queue what changed data or code has made invalid.

Each can be done twice, so after a crash in any of them the next learner simply starts over.
"""

import dataclasses
import logging

from rollstream.pipeline.log import START, LearnerQueue, Redo, newest_weights
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.steering import Steering
from rollstream.pipeline.store import Store
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.state import resume
from rollstream.state.checkpoints import way_back_from, write_atomically
from rollstream.state.inputs import Inputs, read_inputs
from rollstream.state.progress import Progress
from rollstream.state.records import read_history
from rollstream.state.resume import steer_as_origin
from rollstream.workers.learner.loop import Learner
from rollstream.workers.learner.observers import Curriculum

log = logging.getLogger(__name__)


async def take_over(config: Config, progress: Progress, store: Store) -> LearnerQueue:
    """Fences out every earlier learner, and goes back to the last checkpoint."""
    saved = progress.saved
    queue = LearnerQueue(store, await _next_incarnation(config, store))
    found = await queue.begin(saved.run_id, saved.id)
    await Registry(store).set_sampling(resume.sampling_of(config))
    progress.records.rewind(saved)
    if found != "intact":
        history = read_history(progress.run.history.read_bytes())
        # A branch's first checkpoint has no id, since no Redis has seen it.
        if history and saved.id:
            log.warning("Redis is behind the checkpoint; rebuilding the queue from it.")
        if found == "new" or not saved.id:
            await steer_as_origin(config, store)
        inputs = read_inputs(progress.run)
        await Steering(store).withdraw(inputs.withdrawn if inputs else (), "gone")
        await Curriculum(config, store, progress).retire_all_solved()
        if history or found == "behind":
            await queue.rebuild({each.task_id: each.reason for each in history}, saved.trained)
        progress.records.forget_evaluations_after(saved.step)
        progress.now.position = START
        progress.now.id = await queue.new_checkpoint_id()
        await progress.amend_checkpoint(config)
        await queue.trim(progress.saved.id, progress.saved.position)
    return queue


async def _next_incarnation(config: Config, store: Store) -> int:
    """Counts on disk and in Redis, so that no label is used twice even if one count is lost."""
    file = config.run_folder.incarnation
    on_disk = int(file.read_text()) if file.exists() else 0
    incarnation = 1 + max(on_disk, (await store.counters()).get("incarnation", 0))
    write_atomically(file, b"%d\n" % incarnation)
    return incarnation


async def load_and_replay(learner: Learner) -> None:
    """Loads the checkpoint, and replays the log after it under the checkpoint's settings."""
    config, service, progress = learner.config, learner.service, learner.progress
    as_before = resume.for_replay(config, progress.saved)
    published = await _last_step_to_replay(learner, as_before)
    if published:
        # Before loading, since those steps may have had a critic that today's settings lack.
        await service.configure(as_before)
    if progress.saved.step:
        folder = progress.run.checkpoint(progress.saved.step)
        try:
            await service.load_state(folder)
        except InputError as error:
            raise InputError(f"{error} {way_back_from(folder)}") from None
    if published:
        await dataclasses.replace(learner, config=as_before).replay(published)
    if learner.stop.is_set():
        return
    await service.configure(config)
    if resume.settings_of(config) != progress.saved.settings:
        await learner.checkpoint()
    if progress.now.step == progress.now.origin_step:
        # The reward may have been mended since, and a gain over the old one would be false.
        progress.records.forget_evaluations_after(progress.now.step - 1)


async def _last_step_to_replay(learner: Learner, as_before: Config) -> int:
    """The last published step, or 0 if none can be replayed under the checkpoint's settings."""
    progress, published = learner.progress, await newest_weights(learner.queue.store)
    if not published or published.label.version <= progress.now.step:
        return 0
    try:
        resume.load_user_code(as_before)
    except InputError as error:
        log.warning(
            "The steps after %d cannot be replayed as they were, and are trained anew: %s",
            progress.now.step,
            error,
        )
        progress.records.forget_evaluations_after(progress.now.step)
        return 0
    return published.label.version


async def apply_changes(learner: Learner) -> None:
    """Applies the changes that inputs.json lists, and only then clears them there."""
    progress, steering = learner.progress, Steering(learner.queue.store)
    inputs = read_inputs(progress.run)
    if inputs and inputs.reward_since > progress.now.reward_since:
        # The run has gone back to a checkpoint from before its reward changed.
        inputs.changed_code.add("reward.fn")
        inputs.applied_code.pop("reward.fn", None)
    if not (inputs and inputs.has_changes):
        return
    if inputs.has_new_reward:
        progress.begin_new_reward()
    # After this checkpoint, no replay needs the entries that are about to leave the log.
    await learner.checkpoint()
    await steering.withdraw(inputs.gone, "gone")
    await steering.restore(inputs.new)
    taken_back = await learner.queue.take_back(_what_to_redo(inputs))
    # A new checkpoint id: if Redis loses the writes above, it lacks that too, and is rebuilt.
    await learner.checkpoint()
    inputs.applied(progress.now.reward_since).write(progress.run)
    log.warning("From step %d on: %s", progress.now.step + 1, _describe(inputs, *taken_back))


def _what_to_redo(inputs: Inputs) -> Redo:
    # A workflow's observations are part of the replies, and its rewards need its episodes.
    if inputs.refresh_is_due or "rollout.workflow" in inputs.changed_code:
        return "sampling"
    return "scoring" if inputs.changed_code else "nothing"


def _describe(inputs: Inputs, rescored: int, resampled: int, withdrawn: int) -> str:
    said = []
    if inputs.gone or inputs.new:
        gone, new = len(inputs.gone), len(inputs.new)
        said.append(f"data.train has changed: {gone} rows are withdrawn, {new} are new.")
    if inputs.changed_code:
        keys = " and ".join(sorted(inputs.changed_code))
        said.append(f"The code or settings of {keys} have changed.")
    if withdrawn or _what_to_redo(inputs) != "nothing":
        said.append(
            f"Of the untrained groups, {rescored} are scored again, {resampled} are sampled "
            f"again and {withdrawn} are withdrawn."
        )
    if inputs.has_new_reward:
        said.append("Pass rates, reward curves and the ranking of checkpoints start anew.")
    return " ".join(said)
