"""Rolls out a task: samples a group of episodes for it, and has them scored.

Training, evaluation and the controllers all do that through `GroupSampler.roll_out`.
"""

import asyncio
import copy
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain, compress, starmap
from typing import Any

import msgspec
from msgspec.structs import replace

from rollstream.common import stats
from rollstream.common.limits import as_reason, empty_group, failed_episode, fault_of, for_the_log
from rollstream.common.media import GroupImages, decoded
from rollstream.common.threads import OwnThread
from rollstream.common.tuning import allow_many_connections
from rollstream.common.user_code import load_callable, not_built_in
from rollstream.rollout.admin import split_login
from rollstream.rollout.chat.renderer import checked_chat
from rollstream.rollout.client import InferenceClient, all_or_first_error
from rollstream.rollout.failures import Failures
from rollstream.rollout.gateway.server import Gateway
from rollstream.rollout.journal import TaskJournal
from rollstream.rollout.playing import Player
from rollstream.rollout.protocol import Sampling, derive_seed
from rollstream.rollout.teacher import Teachers
from rollstream.rollout.trajectory import TrajectoryBuilder, reply_of
from rollstream.rollout.watchdog import interruptible
from rollstream.rollout.workflows.environment import EnvironmentWorkflow
from rollstream.rollout.workflows.episode import Episode, Workflow
from rollstream.rollout.workflows.harbor import HarborWorkflow
from rollstream.rollout.workflows.openenv import OpenEnvWorkflow
from rollstream.rollout.workflows.own_reward import (
    give_lowest_reward,
    has_own_reward,
    lowest_rewarded,
)
from rollstream.rollout.workflows.tools import ToolsWorkflow
from rollstream.schemas.config import Config
from rollstream.schemas.config.rollout import RolloutConfig
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.journal import EpisodeRecord
from rollstream.schemas.messages import (
    TOP_LOGPROBS,
    Failure,
    Group,
    Row,
    Scoring,
    Task,
    Trajectory,
    Waste,
    all_wasted,
    packed,
)

# Replies in one request, which saves both ends CPU. vLLM takes at most its --max-num-seqs.
MOST_AT_ONCE = 8

SINGLE_TURN = "single_turn"
BUILT_IN: dict[str, Any] = {
    "environment": EnvironmentWorkflow,
    "tools": ToolsWorkflow,
    "harbor": HarborWorkflow,
    "openenv": OpenEnvWorkflow,
}


class GroupFailed(TaskError):
    """A task's fault, with what had been sampled for it."""

    def __init__(self, reason: str, group: Group) -> None:
        super().__init__(reason)
        # A single turn has no transcript.
        lost = [failed_episode(each, reason) for each in group.trajectories if each.messages]
        self.episodes, self.wasted = group.failed_episodes + lost, all_wasted(group)


def failure_of(task: Task, error: TaskError) -> Failure:
    """The record of a task that has failed."""
    failure = Failure(task.id, for_the_log(task.row, failed=True), as_reason(str(error)))
    if isinstance(error, GroupFailed):
        failure.failed_episodes, failure.wasted = error.episodes, error.wasted
    return failure


class GroupSampler:
    """Samples and scores the group of one task at a time. Many such calls may run at once."""

    def __init__(
        self, gateway: Gateway, scoring: Scoring, config: Config, teachers: Teachers | None = None
    ) -> None:
        self.gateway, self.client = gateway, gateway.client
        self.teachers = teachers or Teachers(Config())
        self.scoring, self.config = scoring, config
        self.workflow = load_workflow(self.client.settings)
        self.workflows = load_workflows_of_sources(self.client.settings)
        """By source, those that take the place of `workflow`."""
        self.compares_episodes = True
        """False in an evaluation, where one episode is of use without any other."""
        self.failures = Failures()
        self._lowest: dict[str, list[Trajectory]] = {}
        """By source with groups of one, the episodes that its workflow has rewarded least."""
        self._left_to_default: set[str] = set()
        """Such sources whose workflow has left an episode to the default reward."""

    def workflow_of(self, row: Row) -> Workflow | None:
        return self.workflows.get(row.source, self.workflow)

    async def roll_out(
        self,
        task: Task,
        journal: TaskJournal | None = None,
        earlier: Group | None = None,
        assign_advantages: Callable[[Group, Row], Awaitable[None]] | None = None,
    ) -> Group:
        """The task's scored group, checked to be fit for training and for the records.

        A workflow's episodes go on from the `journal`. Given the task's `earlier` group, it scores
        those replies again and samples nothing. Raises GroupFailed.
        """
        row, journal = replace(task.row, images=msgspec.UNSET), journal or TaskJournal()
        group = empty_group(task.id, row)

        async def attempt() -> None:
            with stats.collecting() as noted:
                if earlier:
                    await self._rescore(group, row, earlier)
                else:
                    await self._sample(group, task, journal)
                if assign_advantages:
                    await assign_advantages(group, row)
            # A copy, since a thread that user code left behind may go on noting.
            group.stats = (earlier.stats if earlier else {}) | noted

        try:
            await interruptible(attempt)
        except TaskError as error:
            fault = as_reason(str(error))
        else:
            fault = fault_of(group)
        self.failures.add_task(fault)
        if fault:
            raise GroupFailed(fault, group)
        return group

    async def _sample(self, group: Group, task: Task, journal: TaskJournal) -> None:
        """Gives the group its episodes, each with its rewards and the teacher's logprobs."""
        settings = self.client.settings.of(task.row.source)
        sampling = msgspec.convert(settings, Sampling, from_attributes=True)
        if self.config.learner.score_centering and self.compares_episodes:
            sampling = replace(sampling, logprobs=TOP_LOGPROBS)
        samplings = [
            replace(sampling, seed=derive_seed(self.config.run.seed, task.id, i))
            for i in range(settings.group_size)
        ]
        images = GroupImages(task.row.images or {}, self.client.chat.max_image_pixels)
        row = replace(task.row, images=msgspec.UNSET)
        with self.client.router.affinity() as affinity:
            if workflow := self.workflow_of(row):
                columns = partial(self._columns, row, images)
                player = Player(
                    workflow,
                    self.gateway,
                    row,
                    columns,
                    images,
                    affinity,
                    journal,
                    self.failures.add_try,
                    derive_seed(self.config.run.seed, task.id),
                )
                records = await all_or_first_error(starmap(player.play, enumerate(samplings)))
                self._gather(group, records)
            else:
                group.trajectories = await self._ask_once(row, images, samplings, affinity)
        await self._score_group(group, row, [t for t in group.trajectories if not t.rewards])
        if teacher := self.teachers.of(row.source):
            await teacher.annotate(group.trajectories)

    def _gather(self, group: Group, records: list[EpisodeRecord]) -> None:
        """Puts the finished episodes into the group, and accounts for all other tries."""
        # Copies, since the journal keeps them as they were before scoring.
        finished = [(each, replace(each.trajectory)) for each in records if each.trajectory]
        group.trajectories = [made for _, made in finished]
        group.failed_episodes = [failure for each in records for failure in each.failures]
        wasted: dict[Waste, int] = {
            "exception": sum(each.trajectory.tokens for each in group.failed_episodes),
            "restart": sum(each.unused_tokens for each in records),
        }
        group.wasted = {cause: tokens for cause, tokens in wasted.items() if tokens}
        self._refuse_too_few(group)
        for record, _ in finished:
            stats.add(record.stats)
        cut = [(record.interruption, made) for record, made in finished if record.interruption]
        own = [made for _, made in finished if made.rewards]
        source = group.row.source
        has_reward = self.config.reward.is_set_for(source) or self.config.only_distils(source)
        # The default reward is meant only if the workflow leaves other episodes to it.
        uses_default = len(cut) + len(own) < len(finished)
        is_alone = self.compares_episodes and len(records) == 1
        if is_alone:
            # The source's earlier episodes stand in for the rest of a group.
            own = self._lowest[source] = lowest_rewarded(own + self._lowest.get(source, []))
            if uses_default:
                self._left_to_default.add(source)
        if not cut or has_reward or uses_default or source in self._left_to_default:
            return
        if not own and self.compares_episodes and not is_alone:
            raise TaskError(
                f"Every episode reached a limit, such as {cut[0][0]}, at which the workflow gave "
                "no reward. Have it catch that error and return one, or set reward.fn."
            )
        for _, made in cut:
            give_lowest_reward(made, own)

    def _refuse_too_few(self, group: Group) -> None:
        size, left = self.client.settings.of(group.row.source).group_size, len(group.trajectories)
        if left < min(size, 2 if self.compares_episodes else 1):
            count = f"Only one of {size} episodes is left. " if left else ""
            raise TaskError(count + group.failed_episodes[-1].reason)

    async def _rescore(self, group: Group, row: Row, earlier: Group) -> None:
        """Scores copies of stored trajectories again. A reward that the workflow gave is kept."""
        copies = [replace(each, advantages=[]) for each in earlier.trajectories]
        group.trajectories, group.wasted = copies, earlier.wasted
        group.failed_episodes = earlier.failed_episodes
        by_scorers = [c for c in copies if not (self.workflow_of(row) and has_own_reward(c))]
        await self._score_group(group, row, by_scorers)

    async def _score_group(self, group: Group, row: Row, unscored: list[Trajectory]) -> None:
        """Scores these of the group's episodes. A workflow's whose reward raises is left out."""
        try:
            return await self._score(row, unscored)
        except TaskError:
            if not self.workflow_of(row):
                raise

        async def is_sound(made: Trajectory) -> bool:
            try:
                await self.scoring(row, [reply_of(made)])
            except TaskError as error:
                group.trajectories = [each for each in group.trajectories if each is not made]
                group.failed_episodes = [*group.failed_episodes, failed_episode(made, str(error))]
                lost = group.wasted.get("exception", 0) + made.tokens
                group.wasted = group.wasted | {"exception": lost}
                return False
            return True

        with stats.collecting():
            sound = await all_or_first_error(map(is_sound, unscored))
        self._refuse_too_few(group)
        # Together again, since a reward may compare them.
        await self._score(row, list(compress(unscored, sound)))

    async def _score(self, row: Row, trajectories: list[Trajectory]) -> None:
        if trajectories:
            replies = [reply_of(each) for each in trajectories]
            scores = await self.scoring(row, replies)
            for each, reply, score in zip(trajectories, replies, scores, strict=True):
                each.reward, each.rewards, each.version = score.reward, score.rewards, reply.version
                each.sampled_ids = reply.token_ids if score.used_ids else b""

    async def _ask_once(
        self, row: Row, images: GroupImages, samplings: list[Sampling], affinity: str
    ) -> list[Trajectory]:
        """Samples single-turn replies. They need no episodes, so several share each request."""
        prompt = await self.client.chat.prompt_ids(row)
        # vLLM refuses several greedy replies in one request.
        size = MOST_AT_ONCE if samplings[0].temperature else 1
        requests = [
            replace(samplings[i], n=min(size, len(samplings) - i))
            for i in range(0, len(samplings), size)
        ]
        attached = images.shown_in(row.prompt)
        if attached and len(requests) > 1:
            await self.client.upload(prompt, affinity, attached)
        replies = await all_or_first_error(
            self.client.generate_many(prompt, each, affinity, attached) for each in requests
        )
        context, builders = packed("i", prompt), [TrajectoryBuilder() for _ in samplings]
        for builder, completion in zip(builders, chain(*replies), strict=True):
            builder.add(context, completion)
        return [each.trajectory for each in builders]

    def _columns(self, row: Row, images: GroupImages) -> dict[str, Any]:
        """The row as a dict that one episode may change."""
        row = row.copy()
        columns = dict(row.extra)
        if pictures := [decoded(each.data) for each in images.shown_in(row.prompt)]:
            columns |= {"image": pictures[0], "images": pictures}
            row.prompt = images.with_data_urls(row.prompt)
        # The reader took these out of their columns, and environments still look for them there.
        asked = ("question", "problem") if isinstance(row.prompt, str) else ("messages",)
        aliases = dict.fromkeys(filter(None, (*asked, self.config.data.prompt_column)), row.prompt)
        if row.answer is not None:
            names = filter(None, ("ground_truth", "solution", self.config.data.answer_column))
            aliases |= dict.fromkeys(names, row.answer)
        columns |= {"answer": row.answer} | aliases | row.extra | {"prompt": row.prompt}
        return columns


def load_workflow(settings: RolloutConfig) -> Workflow | None:
    """The workflow that `rollout.workflow` names, or None for a single turn, which needs none."""
    name, kwargs = settings.workflow, settings.workflow_kwargs
    if name == SINGLE_TURN:
        if kwargs:
            raise InputError(
                f'rollout.workflow_kwargs is set, and the workflow "{name}" takes none. '
                "Set rollout.workflow."
            )
        return None
    if ":" not in name:
        return _built_in(name, kwargs, settings.gateway_host)
    return users_workflow(load_callable(name, "rollout.workflow"), kwargs, name)


def load_workflows_of_sources(settings: RolloutConfig) -> dict[str, Workflow | None]:
    """By source, each workflow that `[rollout.sources.NAME]` sets or gives options to."""
    workflows = {}
    for source, own in settings.own_workflows.items():
        try:
            workflows[source] = load_workflow(own)
        except InputError as error:
            key = f"rollout.sources.{source}.workflow"
            raise InputError(str(error).replace("rollout.workflow", key)) from None
    return workflows


def _built_in(name: str, kwargs: dict[str, Any], gateway_host: str) -> Workflow:
    if name not in BUILT_IN:
        raise not_built_in("rollout.workflow", "workflow", name, [SINGLE_TURN, *BUILT_IN])
    kind = BUILT_IN[name]
    try:
        options = msgspec.convert(kwargs, kind.Options)
    except msgspec.ValidationError as error:
        raise InputError(
            f'rollout.workflow_kwargs: {error}. The workflow "{name}" takes: '
            f"{', '.join(kind.Options.__struct_fields__)}."
        ) from None
    return kind(options, gateway_host) if kind is HarborWorkflow else kind(options)


def users_workflow(function: Any, kwargs: dict[str, Any], reference: str) -> Workflow:
    """Checks the signature of a user's function, and wraps it as a workflow."""
    try:
        if inspect.isclass(function):
            raise TypeError("it is a class")
        inspect.signature(function).bind("episode", "row", **kwargs)
    except TypeError as error:
        raise InputError(
            f"rollout.workflow: {reference} must be a function of (episode, row) and of "
            f"rollout.workflow_kwargs: {error}."
        ) from None

    async def workflow(episode: Episode, row: dict[str, Any]) -> Any:
        with OwnThread() as thread:
            return await thread.call(function, episode, row, **copy.deepcopy(kwargs))

    return workflow


@asynccontextmanager
async def open_sampler(config: Config, scoring: Scoring) -> AsyncIterator[GroupSampler]:
    """Loads the tokenizer, and opens the client, the gateway and the teachers of a sampler.

    The caller keeps `sampler.client.router` up to date, and runs `sampler.teachers.watch`.
    """
    allow_many_connections()
    max_length = config.model.context_length
    chat = await asyncio.to_thread(checked_chat, config)
    async with (
        InferenceClient(config.model.name, config.rollout, chat, max_length) as client,
        Gateway(client) as gateway,
        Teachers(config, chat.tokenizer, max_length) as teachers,
    ):
        client.logins = dict(map(split_login, config.inference.urls))
        yield GroupSampler(gateway, scoring, config, teachers)
