"""Each expected value here was worked out by hand."""

from array import array

import numpy as np
import pytest

from rollstream.learner.advantages import has_advantages, of_batch, per_turn
from rollstream.learner.batch import pack_share, prepare
from rollstream.rollout.protocol import Completion
from rollstream.rollout.trajectory import TrajectoryBuilder
from rollstream.rollout.workflows.own_reward import give_reward
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.messages import NOT_SAMPLED, Group, Row, decode, encode, packed
from tests.learner.reference import VERSION, group, segment


def played(*turns):
    """Each turn is its context, its reply and its reward, then perhaps its tokens' versions."""
    builder = TrajectoryBuilder()
    for context, reply, _, *versions in turns:
        versions = array("i", versions or [VERSION] * len(reply))
        logprobs = array("f", [-1] * len(reply))
        builder.add(packed("i", context), Completion(reply, logprobs, versions, "stop"))
    give_reward(builder.trajectory, [turn[2] for turn in turns])
    return builder.trajectory


def by_target(groups, ranks=1, **settings):
    """Each trained token's advantage and weight. Every token has an id of its own."""
    shares = list(
        map(pack_share, prepare(groups, VERSION, LearnerConfig(**settings), ranks, True).plans)
    )
    return {
        int(target): (float(advantage), float(weight))
        for share in shares
        for micro in share
        for target, advantage, weight in zip(
            micro.targets, micro.per_token["advantage"], micro.weights, strict=True
        )
    }


def rewarded(*rewards):
    return group([[segment([2], [3])] for _ in rewards], rewards)


@pytest.mark.parametrize(
    ("discount", "expected"),
    [
        # Returns: [3, 2, 2], [1, 1], [2]. The longest episode's last turn has no rival.
        (1.0, [[1, 0.5, 0], [-1, -0.5], [0]]),
        # Returns: [1.5, 1, 2], [0.5, 1], [2].
        (0.5, [[1 / 6, 0, 0], [-5 / 6, 0], [2 / 3]]),
        (0.0, [[0, -0.5, 0], [-1, 0.5], [1]]),
    ],
)
def test_a_turn_is_compared_with_the_same_turn_of_the_others(discount, expected):
    found = per_turn([[1, 0, 2], [0, 1], [2]], discount)
    assert [each.tolist() for each in found] == [pytest.approx(each) for each in expected]


def test_one_reward_for_the_episode_belongs_to_its_last_turn():
    episode = played(([2], [3], 0.25), ([2, 3, 4], [5], 0.5))
    episode.reward = 2.0
    assert episode.turn_rewards == [0.25, 1.75]
    # As an earlier release stored them, episodes have no turns, and count as one.
    (found,) = of_batch([rewarded(1, 0, 0, 0)], LearnerConfig(advantage="per_turn"))
    assert np.concatenate(found).tolist() == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("budget", [1, 9, 8192])
def test_each_token_gets_its_turns_advantage_however_it_is_packed(ranks, budget):
    # The second turn starts a segment, and the third goes back to the first with no gap between.
    first = played(
        ([2], [10, 11], 1.0, 0, VERSION),
        ([3], [12], 0.0),
        ([2, 10, 11], [13, 14], 4.0),
        ([3, 12, 4, 4], [15], 0.0),
    )
    second = played(
        ([2], [20], 0.0), ([2, 20, 4], [], 2.0), ([2, 20, 4], [21], 1.0), ([5], [22, 23], 0.5)
    )
    stored = decode(encode(Group("task", Row("prompt"), [first, second])), Group)
    settings = dict(advantage="per_turn", turn_discount=0, pack_tokens=budget)
    found = {token: each[0] for token, each in by_target([stored], ranks, **settings).items()}
    assert found == {
        **{10: 0.5, 11: 0.5, 12: -1, 13: 1.5, 14: 1.5, 15: -0.25},
        **{20: -0.5, 21: -1.5, 22: 0.25, 23: 0.25},
    }


def test_batch_normalisation_divides_all_groups_by_one_deviation():
    settings = LearnerConfig(advantage="dr_grpo", normalize_advantages=True)
    # Centred: [1, -1] and [-7, 7], whose sample variance is 100 / 3.
    found = np.array(of_batch([rewarded(2, 0), rewarded(100, 114)], settings)).ravel()
    assert found == pytest.approx(np.array([1, -1, -7, 7]) * 3**0.5 / 10)
    assert (
        np.array(of_batch([rewarded(3, 3), rewarded(1, 1)], settings)).tolist() == [[[0], [0]]] * 2
    )
    assert of_batch([], settings) == []


def test_batch_normalisation_spans_the_updates_of_a_batch():
    groups = [
        group([[segment([2], [first])], [segment([2], [first + 1])]], rewards)
        for first, rewards in ((10, [2, 0]), (20, [100, 114]))
    ]
    settings = dict(advantage="dr_grpo", normalize_advantages=True)
    found = by_target(groups, updates_per_batch=2, **settings)
    assert found[10][0] == by_target(groups, **settings)[10][0] == pytest.approx(3**0.5 / 10)


@pytest.mark.parametrize("ranks", [1, 2])
def test_prompt_level_averaging_gives_each_group_an_equal_part(ranks):
    groups = [
        group([[segment([2], [10, 11]), segment([3], [12])], [segment([2], [13])]], [0, 1]),
        group([[segment([2], [20])], [segment([2], [21], versions=NOT_SAMPLED)]], [0, 1]),
        group([[segment([2], [30], versions=NOT_SAMPLED)]], [0]),
    ]
    found = by_target(groups, ranks, normalize_by="prompt", pack_tokens=3)
    weights = {token: each[1] for token, each in found.items()}
    assert weights == {10: 1 / 8, 11: 1 / 8, 12: 1 / 8, 13: 1 / 8, 20: 1 / 2}


def test_stored_advantages_count_only_under_the_function_that_gave_them():
    stored = group([[segment([2], [10])], [segment([2], [11])]], [0, 1])
    mine = LearnerConfig(advantage="/here/credit.py:mine")
    assert not has_advantages(stored, mine)
    stored.advantage_function = "credit.py:mine"
    stored.trajectories[0].advantages, stored.trajectories[1].advantages = [3.0], [-4.0]
    assert has_advantages(stored, mine) and has_advantages(stored, LearnerConfig())
    assert not has_advantages(stored, LearnerConfig(advantage="/here/credit.py:other"))
    assert by_target([stored], advantage=mine.advantage)[10][0] == 3
    assert by_target([stored], advantage="dr_grpo")[10][0] == -0.5
