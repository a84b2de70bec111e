"""The reward that a workflow returns: for the episode, for each turn, or either for each agent."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from rollstream.common.user_code import finite_reward
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Trajectory, TurnRecord
from rollstream.schemas.saved_reply import SavedReply

# Its name among a trajectory's `rewards`.
OWN_REWARD = "workflow"

OfTurns = float | list[float]
Rewarded = OfTurns | dict[str, OfTurns]


def checked_reward(value: Any) -> Rewarded:
    """What a workflow returned, as plain values. Raises TaskError."""
    if isinstance(value, Mapping):
        return {checked_agent(agent): _of_turns(each) for agent, each in value.items()}
    return _of_turns(value)


def checked_agent(name: Any) -> str:
    if not (isinstance(name, str) and name.isprintable()):
        raise TaskError(f"An agent's name must be a line of text, not {reprlib.repr(name)}.")
    return "".join(name)


def give_reward(made: Trajectory, value: Rewarded) -> None:
    if not isinstance(value, dict):
        made.reward = _spread(value, made.turns, "the model's")
        made.rewards = {OWN_REWARD: made.reward}
        return
    if left_out := sorted(set(made.turn_agents) - value.keys()):
        raise TaskError(
            f"The workflow gave rewards to {reprlib.repr(list(value))} and none to "
            f"{left_out[0]!r}, who took a turn. Name each call's agent, and reward each."
        )
    made.agent_rewards = {
        agent: _spread(each, [turn for turn in made.turns if turn.agent == agent], f"{agent}'s")
        for agent, each in value.items()
    }
    made.reward = sum(made.agent_rewards.values())
    parts = {f"{OWN_REWARD}/{agent}": each for agent, each in made.agent_rewards.items()}
    made.rewards = {OWN_REWARD: made.reward} | parts


def give_lowest_reward(made: Trajectory, rewarded: list[Trajectory]) -> None:
    """For an episode that a limit left without any: 0, or the others' lowest if that is lower."""
    if not any(each.agent_rewards for each in rewarded):
        return give_reward(made, min([0.0, *(each.reward for each in rewarded)]))
    lowest: dict[str, OfTurns] = {
        agent: min(0.0, *(each.agent_rewards.get(agent, 0.0) for each in rewarded))
        for agent in made.turn_agents
    }
    give_reward(made, lowest)


def lowest_rewarded(rewarded: list[Trajectory]) -> list[Trajectory]:
    """Those few that decide what `give_lowest_reward` gives: the lowest in all, and by agent."""
    lowest = [min(rewarded, key=lambda each: each.reward)] if rewarded else []
    for agent in {agent for each in rewarded for agent in each.agent_rewards}:
        lowest.append(min(rewarded, key=lambda each: each.agent_rewards.get(agent, math.inf)))
    return lowest


def has_own_reward(made: Trajectory | SavedReply) -> bool:
    return bool(made.agent_rewards) or made.rewards.keys() == {OWN_REWARD}


def _of_turns(value: Any) -> OfTurns:
    if isinstance(value, list | tuple):
        return [finite_reward(each, "The workflow") for each in value]
    return finite_reward(value, "The workflow")


def _spread(value: OfTurns, turns: list[TurnRecord], whose: str) -> float:
    """Gives each turn its reward, if there is a list. Returns the total."""
    if not isinstance(value, list):
        return value
    if len(value) != len(turns):
        raise TaskError(
            f"The workflow gave {len(value)} rewards for {len(turns)} turns. Return a number, or a "
            f"list with one for each of {whose} replies."
        )
    for turn, reward in zip(turns, value, strict=True):
        turn.reward = reward
    return sum(value)
