"""From a task to its scored trajectories."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from rollout.client import InferenceClient
from rollout.episode import Episode
from rollout.wire import Sampling, derive_seed
from schemas.config import Config
from schemas.messages import Reply, Row, Score, Task, Trajectory

Scoring = Callable[[Row, list[Reply]], Awaitable[list[Score]]]


class GroupSampler:
    def __init__(self, config: Config, client: InferenceClient, scoring: Scoring) -> None:
        self.client = client
        self.scoring = scoring
        self.seed = config.run.seed
        self.group_size = config.rollout.group_size
        rollout = config.rollout
        self.sampling = Sampling(
            rollout.max_tokens,
            rollout.temperature,
            rollout.top_p,
            rollout.top_k,
            tuple(rollout.stop),
        )

    async def sample(self, task: Task) -> list[Trajectory]:
        """Raises TaskError if any episode or reward fails: a group is whole or it is nothing."""
        trajectories = await self._run_episodes(task)
        replies = [
            Reply(each.completion, each.tokens, each.truncated, each.messages)
            for each in trajectories
        ]
        for trajectory, score in zip(
            trajectories, await self.scoring(task.row, replies), strict=True
        ):
            trajectory.reward, trajectory.rewards = score.reward, score.rewards
        return trajectories

    async def _run_episodes(self, task: Task) -> list[Trajectory]:
        # One session for the whole group, so that one server's cache holds their common prompt.
        session = uuid.uuid4().hex
        prompt = self.client.render_chat_completion(task.row.prompt)
        episodes = [
            Episode(
                self.client,
                replace(self.sampling, seed=derive_seed(self.seed, task.id, i)),
                session,
            )
            for i in range(self.group_size)
        ]
        try:
            async with asyncio.TaskGroup() as running:
                for episode in episodes:
                    running.create_task(episode.generate(prompt))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self.client.finish_session(session)
        return [episode.trajectory() for episode in episodes]
