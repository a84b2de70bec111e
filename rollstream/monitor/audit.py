"""Accounts for every enqueued task, from the learner's history and what Redis really holds."""

from collections import Counter

import msgspec

from rollstream.pipeline.log import START
from rollstream.pipeline.store import Store
from rollstream.pipeline.tasks import Backlog, enqueued_tasks, list_tasks, tasks_to_retry
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.inputs import read_inputs
from rollstream.state.records import FinishedTask, read_history, read_history_file


class Audit(msgspec.Struct):
    enqueued: int
    trained: int
    filtered: int
    failed: int
    pending: int
    lost: list[str]
    """Enqueued, but neither finished nor anywhere in the queue."""
    doubled: list[str]
    """Trained or filtered more than once, or bound to be."""
    too_stale: list[str]
    """With a token in the loss that was older than `max_staleness`, where that was set."""
    withdrawn: int = 0
    """Not to be trained: its row has left the data, or was dropped or retired."""

    @property
    def is_clean(self) -> bool:
        return not (self.lost or self.doubled or self.too_stale)


async def audit(config: Config, store: Store) -> Audit:
    """Goes by the checkpoint and the queue, since the history past a checkpoint may be redone."""
    checkpoints = Checkpoints(config.run_folder)
    enqueued = await enqueued_tasks(store)
    while True:
        saved = checkpoints.latest()
        try:
            certain = read_history(checkpoints.history_at(saved)) if saved else []
        except InputError:
            if checkpoints.latest() == saved:
                raise
            continue
        checkpoint_id, position = (saved.id, saved.position) if saved else ("", START)
        queue = await list_tasks(store, checkpoint_id, position)
        if checkpoints.latest() == saved:
            break
    history = read_history_file(config.run_folder) if queue.intact else certain
    history = max(history, certain, key=len)
    queued, withdrawn = queue.queued, queue.withdrawn
    results = [(task, outcome != "failed") for task, outcome in queue.logged]
    if not queue.intact:
        # The next learner will queue again whatever the checkpoint has not finished.
        enqueued |= _tasks_of_data_files(config)
        retried = _failures_in(certain).keys() & await tasks_to_retry(store)
        unfinished = (enqueued - {each.task_id for each in certain}) | retried
        withdrawn = list(unfinished.intersection(withdrawn))
        queued, results = list(unfinished.difference(withdrawn)), []

    known = {each.task_id for each in certain}.union(queued, withdrawn, dict(results))
    promised = Counter(_completed(certain) + queued + withdrawn)
    promised.update(task for task, done in results if done)
    outcomes: dict[str, str] = {each.task_id: each.outcome for each in history}
    outcomes |= dict.fromkeys(queued, "pending") | dict.fromkeys(withdrawn, "withdrawn")
    enqueued |= outcomes.keys()
    counts = Counter(outcomes.get(task, "pending") for task in enqueued & known)
    return Audit(
        enqueued=len(enqueued),
        trained=counts["trained"],
        filtered=counts["filtered"],
        failed=counts["failed"],
        pending=counts["pending"],
        withdrawn=counts["withdrawn"],
        lost=sorted(enqueued - known),
        doubled=sorted(
            task for task, n in (promised | Counter(_completed(history))).items() if n > 1
        ),
        too_stale=[
            each.task_id
            for each in history
            if each.max_staleness is not None and (each.staleness or 0) > each.max_staleness
        ],
    )


async def failed_tasks(config: Config, store: Store) -> tuple[dict[str, str], bool]:
    """Why each task failed, and whether that comes from Redis.

    If Redis has lost data, it comes from the latest checkpoint's history.
    """
    checkpoints = Checkpoints(config.run_folder)
    while saved := checkpoints.latest():
        if await store.redis.sismember(store.key("stamps"), saved.id):
            break
        if checkpoints.latest() == saved:
            failures = _failures_in(read_history(checkpoints.history_at(saved)))
            retried = await tasks_to_retry(store)
            return {task: why for task, why in failures.items() if task not in retried}, False
    return await Backlog(store).failures(), True


def _failures_in(history: list[FinishedTask]) -> dict[str, str]:
    latest = {each.task_id: each for each in history}
    return {task: each.reason for task, each in latest.items() if each.outcome == "failed"}


def _tasks_of_data_files(config: Config) -> set[str]:
    """The tasks of `data.train`. Each start enqueues them, whatever Redis has lost."""
    inputs = read_inputs(config.run_folder)
    rows = inputs.rows if inputs else ()
    return {f"{row}.{epoch}" for row in rows for epoch in range(config.data.epochs)}


def _completed(history: list[FinishedTask]) -> list[str]:
    """The tasks that were trained or filtered. A failed one may rightly appear twice."""
    return [each.task_id for each in history if each.outcome != "failed"]
