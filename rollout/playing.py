"""Plays one of a group's episodes to its end, and tries it again if it raises."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollstream.common import stats
from rollstream.common.limits import failed_episode, fault_of_episodes
from rollstream.common.media import GroupImages
from rollstream.common.user_code import describe
from rollstream.rollout import watchdog
from rollstream.rollout.caches import Room
from rollstream.rollout.gateway.server import Gateway
from rollstream.rollout.journal import TaskJournal
from rollstream.rollout.protocol import Sampling, derive_seed
from rollstream.rollout.workflows.episode import Episode, LimitReached, Workflow
from rollstream.rollout.workflows.own_reward import Rewarded, checked_reward, give_reward
from rollstream.schemas.errors import TaskError, first_error
from rollstream.schemas.journal import EpisodeRecord
from rollstream.schemas.messages import Row

# Seconds that a cancelled workflow gets for its `finally` blocks.
CLEANUP = 10.0
# Seconds before a retry, for each try that has failed.
RETRY_PAUSE = 0.25
# These tell of a broken sandbox or grader, also after an agent has reached a limit.
NEVER_REFUSALS = (ConnectionError, TimeoutError, TaskError)


@dataclass
class Player:
    """Plays the episodes of one task."""

    workflow: Workflow
    gateway: Gateway
    row: Row
    columns: Callable[[], dict[str, Any]]
    """Makes the row as a dict that one episode may change."""
    images: GroupImages
    affinity: str
    journal: TaskJournal
    on_failure: Callable[[str], None]
    group_seed: int

    async def play(self, number: int, sampling: Sampling) -> EpisodeRecord:
        """Goes on from the journal's record until a try has finished, or all have failed."""
        client = self.gateway.client
        retries = client.settings.of(self.row.source).episode_retries
        with client.caches.room(self.affinity) as room:
            while True:
                record = self.journal.episodes[number]
                if record.trajectory or len(record.failures) > retries:
                    return record
                if record.failures:
                    await asyncio.sleep(RETRY_PAUSE * len(record.failures))
                await self._try(number, record, sampling, room)

    async def _try(
        self, number: int, record: EpisodeRecord, sampling: Sampling, room: Room
    ) -> None:
        turns = self.journal.begin_try(number)
        if record.failures or turns.found:
            # Or it could sample a reply that it has had already.
            seed = derive_seed(sampling.seed, len(record.failures), turns.found)
            sampling = replace(sampling, seed=seed)
        client = self.gateway.client
        episode = Episode(client, sampling, room, self.row, self.images, turns)
        episode.group_seed, made = self.group_seed, episode.builder.trajectory
        made.number = number
        try:
            with self.gateway.serving(episode), stats.collecting() as noted:
                interruption = await _run(self.workflow, episode, self.columns())
            # A copy, since a thread that the workflow left behind may go on noting.
            record = replace(record, interruption=interruption, stats=dict(noted))
            if fault := fault_of_episodes([made], record.stats):
                raise TaskError(fault)
            record.trajectory = made
        except TaskError as error:
            # It would hold up all rollouts again.
            if watchdog.has_blocked():
                raise
            failure = failed_episode(made, str(error))
            record = replace(record, failures=[*record.failures, failure], stats={})
            self.on_failure(failure.reason)
        self.journal.end_try(turns, record)


async def _run(workflow: Workflow, episode: Episode, row: dict[str, Any]) -> str:
    """Runs a workflow to its end, and cancels whatever it leaves running. Raises TaskError.

    Returns "" normally, or else the limit that stopped the workflow before it could return.
    """
    # In a task of its own, so that a workflow which ignores its cancellation can be left behind.
    task = asyncio.create_task(_guarded(workflow, episode, row))
    try:
        with episode.clock.running():
            either: list[asyncio.Future[Any]] = [task, episode.halted]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        if not task.done():
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task], timeout=CLEANUP)
    if episode.halted.done() and (fault := episode.halted.result()):
        raise fault
    result = task.result() if task.done() else LimitReached()
    # An agent's library has its own exception for a call that the gateway refused.
    is_refusal = episode.refused_requests and not isinstance(result, NEVER_REFUSALS)
    is_limited = isinstance(result, LimitReached) or is_refusal or episode.is_overdue
    if isinstance(result, BaseException) and not is_limited:
        if isinstance(result, TaskError):
            raise result
        raise TaskError(f"The workflow raised {describe(result)}.")
    if not episode.turns:
        cause = (
            episode.last_refusal or "An agent must use both episode.base_url and episode.api_key."
        )
        raise TaskError(f"The workflow ended without a reply from the model. {cause}")
    made = episode.builder.trajectory
    if isinstance(result, BaseException):
        made.truncated = True
        return episode.limit or "a limit of its own"
    made.truncated |= bool(episode.limit)
    if result is not None:
        give_reward(made, result)
    return ""


async def _guarded(
    workflow: Workflow, episode: Episode, row: dict[str, Any]
) -> Rewarded | BaseException | None:
    """The workflow's reward, or what it raised."""
    try:
        value = await workflow(episode, row)
        return None if value is None else checked_reward(value)
    # SystemExit and KeyboardInterrupt would end the worker's event loop, and CancelledError would
    # pass for our own.
    except BaseException as raised:
        return first_error(raised)
