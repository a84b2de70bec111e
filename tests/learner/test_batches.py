import numpy as np
import pytest
import torch

from benchmarks.learner_step import REWRITES, distinct_prefixes, rewritten
from rollstream.learner.advantages import advantages
from rollstream.learner.batch import (
    is_usable,
    pack_share,
    prepare,
    prepare_supervised,
    stale_metrics,
)
from rollstream.learner.model.policy import layout_of
from rollstream.learner.packing import ATTENTION_BUDGETS
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.messages import NOT_SAMPLED
from tests.learner.reference import VERSION, group, random_groups, random_trees, segment


def sampled_at(*versions):
    return group([[segment([2], [3] * len(versions), versions)]], [1.0])


def micro_batches(groups, ranks=1, packs=True, **settings):
    batch = prepare(groups, VERSION, LearnerConfig(**settings), ranks, packs)
    return [micro for share in list(map(pack_share, batch.plans)) for micro in share]


@pytest.mark.parametrize(
    ("versions", "within_two", "unbounded"),
    [
        ([5, 5], True, True),
        ([3, NOT_SAMPLED, 4], True, True),
        ([2, 5], False, True),
        ([0, 0], False, True),
        ([5, 6], False, False),
        ([NOT_SAMPLED], True, True),
        ([], True, True),
    ],
)
def test_a_group_is_usable_whole_or_not_at_all(versions, within_two, unbounded):
    assert is_usable(sampled_at(*versions), 5, 2) is within_two
    assert is_usable(sampled_at(*versions), 5, LearnerConfig().max_staleness) is unbounded


def test_unsampled_tokens_are_not_taken_for_young_ones_at_version_zero():
    batch = prepare([sampled_at(0, NOT_SAMPLED, 0)], 0, LearnerConfig(), 1, True)
    assert (batch.metrics["trained_tokens"], batch.metrics["staleness_max"]) == (2, 0)


def test_tokens_of_any_age_are_trained_and_their_counts_stay_short():
    groups = [sampled_at(0, 4900, NOT_SAMPLED, 4998, 5000), sampled_at(5000)]
    metrics = prepare(groups, 5000, LearnerConfig(), 1, True).metrics
    assert (metrics["trained_tokens"], metrics["staleness_max"]) == (5, 5000)
    assert metrics["staleness_mean"] == (5000 + 100 + 2) / 5
    assert metrics["staleness_counts"] == [2, 0, 1, *[0] * 60, 2]


def test_the_tokens_of_groups_that_are_left_out_are_counted():
    found = stale_metrics([sampled_at(5, 5, 5)], [sampled_at(0, NOT_SAMPLED)])
    assert found == {"stale_tokens": 1, "stale_share": 0.25}


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [7.0]])
def test_equal_rewards_have_exactly_no_advantage(rewards):
    assert advantages(rewards).tolist() == [0.0] * len(rewards)


def test_advantages_are_standardised_within_the_group():
    assert advantages([1, 0, 0, 0]) == pytest.approx(np.array([3, -1, -1, -1]) / 4 / 0.500001)


def test_prompt_is_stored_once_and_repeated_only_where_the_group_is_split():
    groups = [group([[segment([2] * 10, [3] * 6)] for _ in range(4)], [0, 1, 0, 1])]
    assert [len(m.token_ids) for m in micro_batches(groups)] == [30]
    assert [len(m.token_ids) for m in micro_batches(groups, pack_tokens=29)] == [20, 20]
    assert [len(m.token_ids) for m in micro_batches(groups, pack_tokens=4)] == [15] * 4
    assert [len(m.token_ids) for m in micro_batches(groups, packs=False)] == [15] * 4


def test_many_replies_to_a_long_prompt_do_not_outgrow_attention():
    groups = [group([[segment([2] * 89, [3, 3])] for _ in range(16)], range(16))]
    layouts = [layout_of(m, torch.device("cpu")) for m in micro_batches(groups, pack_tokens=100)]
    sizes = [len(piece.gather) for layout in layouts for piece in layout.pieces()]
    assert sum(sizes) == 16 * 90 and max(sizes) <= ATTENTION_BUDGETS * 100


def test_groups_that_are_cheap_to_part_attend_in_one_piece():
    groups = [group([[segment([n] * 40, [3, 3])] for _ in range(8)], range(8)) for n in range(9)]
    micros = micro_batches(groups, pack_tokens=200)
    assert sum(len(micro.token_ids) for micro in micros) == 9 * 48
    assert max(len(micro.gather) for micro in micros) <= ATTENTION_BUDGETS * 200


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_is_stored_once_and_each_target_follows_its_own_context(seed):
    groups = random_trees(seed)
    [micro] = micro_batches(groups)
    assert len(micro.token_ids) == distinct_prefixes(groups)
    previous = layout_of(micro, torch.device("cpu")).previous.tolist()

    def context(place):
        return [*context(previous[place]), micro.token_ids[place]] if place >= 0 else []

    expected, read = [], 0
    for part in (s for each in groups for made in each.trajectories for s in made.segments):
        ids = np.frombuffer(part.token_ids, "<i4").tolist()
        expected += [ids[: end + 1] for end in range(part.start, len(ids))]
        read += len(ids) - 1
    pairs = zip(micro.predictors, micro.targets, strict=True)
    assert sorted([*context(place), target] for place, target in pairs) == sorted(expected)
    assert micro.uses().sum() == read


@pytest.mark.parametrize("turns", [12, 30])
@pytest.mark.parametrize("rewrite", REWRITES)
def test_rewritten_history_is_read_about_once_while_a_groups_tree_fits(rewrite, turns):
    groups = list(rewritten(rewrite, turns, vocabulary=1000))
    tree = max(distinct_prefixes([each]) for each in groups)
    for budget in (tree, tree * 4 // 3, tree * 5 // 3, 2 * tree):
        batch = prepare(groups, 0, LearnerConfig(pack_tokens=budget), 1, True)
        assert batch.metrics["processed_tokens"] <= 1.2 * distinct_prefixes(groups)


@pytest.mark.parametrize(("alike", "spans"), [(3, [24, 20]), (15, [24, 20]), (16, [24, 4])])
def test_replies_share_no_few_tokens_that_are_equal_by_chance(alike, spans):
    replies = [[3] * alike + [n] * (21 - alike) for n in (4, 5)]
    [micro] = micro_batches([group([[segment([2] * 4, each)] for each in replies], [0, 1])])
    assert micro.spans == spans


def test_groups_and_supervised_examples_share_a_system_prompt():
    examples = [segment([2] * 30 + [n], [3, 3]) for n in range(4)]
    supervised = prepare_supervised(examples, LearnerConfig(), 1, True)
    [micro] = micro_batches([group([[each]], [1.0]) for each in examples])
    assert len(micro.token_ids) == supervised.metrics["processed_tokens"] == 30 + 4 * 2


def test_equal_replies_do_not_outgrow_the_head():
    groups = [group([[segment([2], [3] * 40)]] * 8, range(8))]
    assert [len(micro.targets) for micro in micro_batches(groups, pack_tokens=100)] == [80] * 4


def test_each_stored_token_is_one_query_and_attends_to_its_whole_sequence():
    replies = [[4, 5, 6], [7], [8, 9]]
    (micro,) = micro_batches([group([[segment([2, 3], r)] for r in replies], [0, 1, 2])])
    assert micro.token_ids.tolist() == [2, 3, 8, 4, 5]
    assert micro.position_ids.tolist() == [0, 1, 2, 2, 3]
    assert (micro.spans, micro.lengths) == ([3, 2], [3, 4])
    assert micro.token_ids[micro.gather].tolist() == [2, 3, 8, 2, 3, 4, 5]


@pytest.mark.parametrize("ranks", [1, 2, 3, 64])
@pytest.mark.parametrize("budget", [1, 12, 50, 8192])
def test_every_token_is_dealt_once_within_the_budget(ranks, budget):
    batch = prepare(random_groups(count=6), VERSION, LearnerConfig(pack_tokens=budget), ranks, True)
    assert (
        len(list(map(pack_share, batch.plans))) == ranks
        and len({len(share) for share in list(map(pack_share, batch.plans))}) == 1
    )
    micros = [micro for share in list(map(pack_share, batch.plans)) for micro in share]
    assert sum(len(micro.targets) for micro in micros) == batch.metrics["trained_tokens"]
    assert sum(micro.weights.sum() for micro in micros) == pytest.approx(1)
    assert all(len(micro.token_ids) <= budget or len(micro.lengths) == 1 for micro in micros)


def test_ranks_get_about_equally_many_tokens():
    shares = prepare(random_groups(count=200), VERSION, LearnerConfig(pack_tokens=900), 4, True)
    loads = [
        sum(len(micro.token_ids) for micro in share)
        for share in list(map(pack_share, shares.plans))
    ]
    assert max(loads) < 1.1 * min(loads)


@pytest.mark.parametrize("groups", [[], [sampled_at(NOT_SAMPLED)]])
def test_batch_without_loss_tokens_has_no_micro_batches(groups):
    batch = prepare(groups, VERSION, LearnerConfig(), 2, True)
    assert list(map(pack_share, batch.plans)) == [[], []] and batch.metrics["trained_tokens"] == 0


def test_rank_zero_packs_nothing_and_sends_each_segment_to_one_rank(monkeypatch):
    with monkeypatch.context() as patched:
        for name in ("pack", "sample_of"):
            patched.delattr(f"rollstream.learner.batch.{name}")
        batch = prepare(random_groups(count=6), VERSION, LearnerConfig(pack_tokens=30), 3, True)
    sent = [each for share in batch.plans for micro in share for each in micro.selections]
    assert len({id(each.segment) for each in sent}) == len(sent)
    micros = [micro for share in batch.plans for micro in pack_share(share)]
    assert sum(len(micro.targets) for micro in micros) == batch.metrics["trained_tokens"]
    stored = sum(len(micro.token_ids) for micro in micros if len(micro.targets))
    assert stored == batch.metrics["processed_tokens"]
