"""An exception costs its episode, and a limit is the policy's doing."""

import asyncio
import itertools
import threading

import openai
import pytest

from rollstream.rollout import playing
from rollstream.rollout.sampler import GroupFailed, GroupSampler, failure_of
from rollstream.rollout.workflows.tools import ToolsWorkflow
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Row, Score, Task
from tests.rollout.episodes import END, REWRITING, Script, encode, scripted, turns
from tests.rollout.workflows.test_workflows import Events, environment, going_on

FINE = f"Fine{END}"
TOKENS = len(encode(FINE))
TASK = Task("task", Row("Hi"))


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(playing, "RETRY_PAUSE", 0)


def raising_in(tries):
    """Plays two turns, and raises in these tries, which are counted as they begin."""
    numbers = itertools.count()

    async def workflow(episode, row):
        number = next(numbers)
        await turns(2)(episode, row)
        if number in tries:
            raise ConnectionError("sandbox went away")
        return number

    return workflow


async def test_an_episode_that_raises_is_tried_again_alone_and_its_transcript_is_kept():
    script = Script(FINE)
    async with scripted(script, group_size=3, episode_retries=2) as rig:
        group = await rig.roll_out(raising_in({1, 3}))
    assert [each.reward for each in group.trajectories] == [0, 4, 2]
    assert len({request["sampling_params"]["seed"] for request in script.requests}) == 10
    assert group.wasted == {"exception": 4 * TOKENS}
    for failed in group.failed_episodes:
        assert "ConnectionError: sandbox went away" in failed.reason
        assert [each["content"] for each in failed.trajectory.messages] == [
            *("Hi", "Fine", "More", "Fine")
        ]
    assert len(group.failed_episodes) == 2


async def test_a_group_goes_on_without_an_episode_that_always_raises():
    async with scripted(Script(FINE), group_size=3, episode_retries=1) as rig:
        group = await rig.roll_out(raising_in({0, 3}))
    assert [each.reward for each in group.trajectories] == [1, 2]


async def test_one_episode_left_fails_the_task_with_every_transcript():
    async with scripted(Script(FINE), group_size=3) as rig:
        with pytest.raises(GroupFailed, match=r"Only one of 3 .* sandbox went away") as raised:
            await rig.roll_out(raising_in({0, 1}))
    failure = failure_of(TASK, raised.value)
    assert [len(each.trajectory.messages) for each in failure.failed_episodes] == [4, 4, 4]
    assert failure.wasted == {"exception": 4 * TOKENS, "failed_task": 2 * TOKENS}


async def test_a_reward_that_raises_costs_only_its_episode():
    counts, together = iter([1, 2, 3]), []

    async def score(row, replies):
        if any(reply.tokens == 2 * TOKENS for reply in replies):
            raise TaskError("The reward raised.")
        together.append(len(replies))
        return [Score(reply.tokens, {"part": 0}) for reply in replies]

    async with scripted(Script(FINE), group_size=3) as rig:
        rig._score = score
        group = await rig.roll_out(lambda episode, row: turns(next(counts))(episode, row))
    assert [each.reward for each in group.trajectories] == [TOKENS, 3 * TOKENS]
    assert [each.reason for each in group.failed_episodes] == ["The reward raised."]
    assert (together[-1], group.wasted) == (2, {"exception": 2 * TOKENS})


async def too_many_turns(episode, row):
    await turns(9)(episode, row)


async def hanging(episode, row):
    await episode.chat(episode.prompt)
    await asyncio.Future()


def one_is(limited, others_give):
    numbers = itertools.count()

    async def workflow(episode, row):
        if not next(numbers):
            return await limited(episode, row)
        await episode.chat(episode.prompt)
        return others_give

    return workflow


@pytest.mark.parametrize("limited", [too_many_turns, hanging])
@pytest.mark.parametrize(
    ("named", "others_give", "expected"),
    [("exact", 1, 0.25), ("", None, 0.25), ("", 1, 0), ("", -3, -3)],
)
async def test_an_episode_at_a_limit_gets_only_a_reward_that_was_chosen(
    limited, named, others_give, expected
):
    limits = {"max_turns": 2, "episode_timeout": 0.1}
    async with scripted(Script(FINE), group_size=2, reward=named, **limits) as rig:
        group = await rig.roll_out(one_is(limited, others_give))
    first = group.trajectories[0]
    assert (first.reward, first.truncated, group.failed_episodes) == (expected, True, [])
    assert bool(rig.scored) == (expected == 0.25)


@pytest.mark.parametrize(
    ("earlier", "expected"), [([], 0), ([1], 0), ([-3, 1], -3), ([None], 0.25)]
)
async def test_in_a_group_of_one_a_limit_never_pays_and_fails_no_task(earlier, expected):
    async def play(episode, row):
        await episode.chat(episode.prompt)
        return next(rewards)

    rewards = iter(earlier)
    async with scripted(Script(FINE), group_size=1, reward="", max_turns=2) as rig:
        sampler = GroupSampler(rig.gateway, rig._score, rig.config)
        for sampler.workflow in [*[play] * len(earlier), too_many_turns]:
            group = await sampler.roll_out(TASK)
    assert [(each.reward, each.truncated) for each in group.trajectories] == [(expected, True)]


async def test_a_group_that_nothing_rewards_fails_in_training_and_counts_in_an_evaluation():
    async with scripted(Script(FINE), group_size=2, reward="", max_turns=2) as rig:
        with pytest.raises(TaskError, match=r"rollout\.max_turns = 2.*set reward\.fn"):
            await rig.roll_out(too_many_turns)
        sampler = GroupSampler(rig.gateway, rig._score, rig.config)
        sampler.workflow, sampler.compares_episodes = too_many_turns, False
        group = await sampler.roll_out(TASK)
    assert [each.reward for each in group.trajectories] == [0, 0] and not rig.scored


async def test_a_workflow_that_runs_out_of_time_can_give_its_own_reward():
    async def workflow(episode, row):
        try:
            while True:
                await episode.chat(episode.prompt)
                await asyncio.sleep(0.02)
        except episode.LimitReached as limit:
            return -1 if "rollout.episode_timeout" in str(limit) else 0

    async with scripted(Script(FINE), episode_timeout=0.3) as rig:
        (trajectory,) = await rig.sample(workflow)
    assert (trajectory.reward, trajectory.truncated) == (-1, True)


async def test_an_environment_whose_step_hangs_keeps_its_rewards_so_far():
    release, steps = threading.Event(), itertools.count()

    def step():
        return going_on() if next(steps) < 2 else release.wait()

    async with scripted(Script(FINE), **environment(episode_timeout=0.3)) as rig:
        (trajectory,) = await rig.sample(log=Events().logger(), step=step)
    release.set()
    assert (trajectory.turn_rewards, trajectory.truncated) == ([0.5, 0.5, 0], True)


async def test_an_environment_that_hangs_as_it_closes_keeps_its_reward():
    release = threading.Event()

    def log(event, *_):
        if event == "close":
            release.wait()

    async with scripted(Script(FINE), **environment(episode_timeout=0.3)) as rig:
        (trajectory,) = await rig.sample(log=log, step=lambda: {"reward": 1, "done": True})
    release.set()
    assert trajectory.reward == 1


async def test_an_agent_is_told_of_a_limit_and_a_broken_grader_is_still_a_failure():
    refusals = []

    async def workflow(episode, row):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            with pytest.raises(openai.BadRequestError) as refusal:
                for _ in range(3):
                    await client.chat.completions.create(model="any", messages=episode.prompt)
        refusals.append((refusal.value.code, episode.refused_requests))
        raise ConnectionError("The grader has gone") if row["breaks"] else refusal.value

    async with scripted(Script(FINE), max_turns=1) as rig:
        (trajectory,) = await rig.sample(workflow, breaks=False)
        with pytest.raises(TaskError, match="grader has gone"):
            await rig.sample(workflow, breaks=True)
    assert trajectory.truncated and refusals == [("context_length_exceeded", 2)] * 2


async def test_a_wait_for_a_core_is_not_the_episodes_time():
    call = '<tool_call>{"name": "python", "arguments": {"code": "1"}}</tool_call>' + END
    workflow = ToolsWorkflow(ToolsWorkflow.Options(["python"]))
    workflow._cores, workflow._functions["python"] = asyncio.Semaphore(0), lambda code: code
    asyncio.get_running_loop().call_later(1.2, workflow._cores.release)
    async with scripted(Script(call, FINE), REWRITING, episode_timeout=0.5) as rig:
        (trajectory,) = await rig.sample(workflow)
    assert (len(trajectory.turns), trajectory.truncated) == (2, False)


async def test_a_timeout_before_the_first_turn_is_a_failure():
    async with scripted(Script(FINE), episode_timeout=0.01) as rig:
        with pytest.raises(TaskError, match="before the model's first turn"):
            await rig.sample(lambda episode, row: asyncio.Future())
