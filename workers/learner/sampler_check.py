"""Finds tokens that the learner's very weights sampled, and compares their logprobs."""

import asyncio
import logging
from array import array
from dataclasses import dataclass

from msgspec.structs import replace

from rollstream.learner.batch import PreparedBatch, prepare_replies
from rollstream.pipeline.log import LearnerQueue
from rollstream.pipeline.registry import Registry
from rollstream.processes.process import background, race
from rollstream.rollout.admin import split_login
from rollstream.rollout.chat.renderer import Chat
from rollstream.rollout.client import BANNED, TokenClient
from rollstream.rollout.logprob_check import refuse_gap, sampling_for_check
from rollstream.rollout.protocol import Completion, derive_seed
from rollstream.rollout.trajectory import TrajectoryBuilder
from rollstream.schemas.config import Config
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Label, Segment, packed
from rollstream.state.diagnostics import Metrics
from rollstream.workers.learner.service import LearnerService
from rollstream.workers.sampling import ServerFollower

log = logging.getLogger(__name__)


@dataclass
class SamplerCheck:
    """Raises RollstreamError if learner and servers disagree. It ends once they have agreed.

    A batch with no stale token is judged by its own metrics. Staleness widens the gap, so before
    any other batch the servers are asked for a small sample. `version` is the learner's.
    """

    config: Config
    service: LearnerService
    queue: LearnerQueue
    is_due: bool = True

    async def before_batch(self, batch: PreparedBatch, version: int, advice: str) -> None:
        """It may clear the gradient."""
        if not (self.is_due and batch.metrics["staleness_max"] and await self._has_servers()):
            return
        try:
            replies = await race(self._sample(_prompt_of(batch), version), self._until_no_servers())
        except TaskError as error:
            log.warning("The check of logprobs got no sample, and waits a step: %s", error)
            return
        service = self.service
        sample = prepare_replies(replies, self.config.learner, service.shares, service.packs)
        try:
            metrics = await service.forward_backward(sample)
        finally:
            await service.clear_gradient()
        refuse_gap(metrics, self.config, advice, has_trained=version > 0)
        log.info("On version %d, the servers' logprobs agree with the learner's.", version)
        self.is_due = False

    def after_batch(
        self, metrics: Metrics, version: int, advice: str, *, is_final: bool = True
    ) -> None:
        """Without `is_final` the batch is of earlier servers, so today's are still to be judged."""
        if self.is_due and metrics["trained_tokens"] and not metrics["staleness_max"]:
            refuse_gap(metrics, self.config, advice, has_trained=version > 0)
            self.is_due = not is_final

    async def _has_servers(self) -> bool:
        """Until one is up, the learner goes on with what earlier servers have sampled."""
        servers = await Registry(self.queue.store).servers()
        return any(each.state in ("ready", "updating") for each in servers)

    async def _until_no_servers(self) -> None:
        while await self._has_servers():
            await asyncio.sleep(0.5)
        raise TaskError("No server is up.")

    async def _sample(self, prompt: list[int], version: int) -> list[Segment]:
        config, label = self.config, Label(self.queue.incarnation, version)
        sampling = replace(sampling_for_check(config), seed=derive_seed(config.run.seed, label))
        if config.model.images:
            chat = await asyncio.to_thread(Chat, config.model)
            sampling = replace(sampling, logit_bias=dict.fromkeys(chat.placeholders, BANNED))
        client = TokenClient(config.model.name, config.rollout, config.model.context_length)
        client.logins = dict(map(split_login, config.inference.urls))
        async with client, background(ServerFollower(self.queue.store, client.router, label).run()):
            with client.router.affinity() as affinity:
                completions = await client.generate_ids(prompt, sampling, affinity)
        return [_segment(prompt, each) for each in completions]


def _prompt_of(batch: PreparedBatch) -> list[int]:
    """One of the batch's prompts, up to its first image."""
    selections = (each for share in batch.plans for plan in share for each in plan.selections)
    segment = next(selections).segment
    end = min([segment.start, *(image.offset for image in segment.media)])
    return array("i", segment.token_ids[: 4 * end]).tolist() or [0]


def _segment(prompt: list[int], completion: Completion) -> Segment:
    builder = TrajectoryBuilder()
    builder.add(packed("i", prompt), completion)
    return builder.trajectory.segments[0]
