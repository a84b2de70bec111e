"""Several agents in one episode, each compared only with itself."""

from statistics import fmean

import openai
import pytest

from rollstream.learner.advantages import of_group
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.errors import TaskError
from rollstream.workers.advantage_fn import AdvantageFn
from tests.rollout.episodes import Script, scripted, user
from tests.rollout.test_gateway import FINE, connect


def games(*plays):
    """Each episode takes the next of these: the agents of its turns, and what it returns."""
    remaining = iter(plays)

    async def workflow(episode, row):
        agents, rewards = next(remaining)
        for agent in agents:
            await episode.chat([user(agent)], agent=agent)
        return rewards

    return workflow


async def played(*plays, **settings):
    async with scripted(Script(FINE), group_size=len(plays), **settings) as rig:
        group = await rig.roll_out(games(*plays))
    assert not AdvantageFn(rig.config).is_filtered(group)
    return group


def advantages(group, kind):
    return [each.tolist() for each in of_group(group, LearnerConfig(advantage=kind))]


async def test_a_zero_sum_game_gives_each_agent_its_own_advantage():
    group = await played(
        ("aba", {"a": 1, "b": -1}), ("ab", {"a": -1, "b": 1}), ("a", {"a": 3, "b": -3})
    )
    # The mean of a is 1. That of b is 0, since it took no turn in the third.
    assert advantages(group, "dr_grpo") == [[0, -1, 0], [-2, 1], [2]]
    assert group.trajectories[0].rewards == {"workflow": 0, "workflow/a": 1, "workflow/b": -1}


async def test_an_agents_returns_run_over_its_own_turns():
    group = await played(("aba", {"a": [1, 2], "b": 4}), ("baa", {"a": [0, 0], "b": [2]}))
    assert advantages(group, "per_turn") == [[1.5, 1, 1], [-1, -1.5, -1]]


async def test_at_a_limit_each_agent_gets_its_lowest_reward():
    plays = ("ab", {"a": 1, "b": -1}), ("ab", {"a": -2, "b": 2}), ("aba", None)
    group = await played(*plays, max_turns=2, reward="")
    assert group.trajectories[2].agent_rewards == {"a": -2, "b": -1}


@pytest.mark.parametrize(
    ("rewards", "reason"),
    [
        ({"a": 1}, "none to 'b'"),
        ({"a": [1, 2], "b": 0}, "2 rewards for 1 turns"),
        ({"a": 1e30, "b": -1e30}, "not within"),
        ({"a": 1, "b": 1, 3: 1}, "line of text"),
    ],
)
async def test_rewards_that_do_not_fit_the_agents_are_refused(rewards, reason):
    async with scripted(Script(FINE)) as rig:
        with pytest.raises(TaskError, match=reason):
            await rig.sample(games(("ab", rewards)))


async def test_a_key_says_whose_turn_a_call_is():
    async def ask(episode, key):
        async with connect(episode.base_url, key) as client:
            await client.chat.completions.create(model="any", messages=[user("Hi")])

    async def workflow(episode, row):
        for agent in ("critic é", "solver", "critic é"):
            await ask(episode, episode.api_key_for(agent))
        with pytest.raises(openai.AuthenticationError):
            await ask(episode, episode.api_key + ".7")
        return {"solver": 1, "critic é": 0}

    async with scripted(Script(FINE)) as rig:
        (trajectory,) = await rig.sample(workflow)
    assert trajectory.turn_agents == ["critic é", "solver", "critic é"]


# One player scores its digit, and the other 9 less its own. The higher score wins.
GAME = """
async def play(episode, row):
    async def digit(agent, prompt):
        reply = await episode.chat([{"role": "user", "content": prompt}], agent=agent)
        return int(reply["content"]) if reply["content"].strip().isdigit() else None

    high, low = await digit("high", "1"), await digit("low", "2")
    lead = (-1 if high is None else high) - (-1 if low is None else 9 - low)
    won = (lead > 0) - (lead < 0)
    return {"high": won, "low": -won}
"""


@pytest.mark.long
def test_both_players_of_a_zero_sum_game_learn(tiny_run):
    run = tiny_run(
        run={"steps": 20},
        rollout={"workflow": "game.py:play"},
        learner={"groups_per_step": 4, "filter_zero_variance": False},
    )
    (run.config.parent / "game.py").write_text(GAME)
    run.finish(run.start())

    def mean_digits(steps):
        lines = [each for each in run.rollouts() if each["step"] in steps]
        assert {(each["reward"], *each["turn_agents"]) for each in lines} == {(0, "high", "low")}
        said = ([each["messages"][turn]["content"].strip() for each in lines] for turn in (1, 3))
        return [fmean(int(each) for each in own if each.isdigit()) for own in said]

    (high_before, low_before), (high, low) = mean_digits(range(3)), mean_digits(range(18, 21))
    assert high > high_before + 1.5 and low < low_before - 1.5
