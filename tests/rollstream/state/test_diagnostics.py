import pytest

from rollstream.common.config_files import load_config
from rollstream.schemas.config import Config, EvalConfig
from rollstream.schemas.messages import Process
from rollstream.state.diagnostics import bottleneck
from rollstream.state.diagnostics import diagnose as diagnose_under
from rollstream.state.evaluations import Result
from rollstream.workers.evaluator import summarise

HEALTHY = {
    **{"reward_mean": 0.5, "truncated_share": 0.1, "stale_share": 0.001, "logprob_gap": 0.02},
    **{"trained_groups": 32, "filtered_groups": 10, "requeued_groups": 0, "failed_groups": 1},
    **{"step_seconds": 10, "train_seconds": 9.5, "wait_seconds": 0.2, "publish_seconds": 0.3},
    **{"checkpoint_seconds": 0, "eval_seconds": 0, "step": 26},
}
BOUNDED = Config().with_learner(max_staleness=8)


def diagnose(history):
    return diagnose_under(history, BOUNDED.with_rollout(workflow="tools"))


@pytest.mark.parametrize(
    ("change", "symptom", "advice"),
    [
        ({"filtered_groups": 300}, "filtered", "too easy or too hard"),
        ({"truncated_share": 0.8}, "truncated", "rollout.max_tokens"),
        ({"truncated_share": 0.8}, "truncated", "rollout.max_turns"),
        (
            {"sources": {"a": {"replies": 7, "reply_tokens_mean": 1, "waste": {"exception": 3}}}},
            "waste",
            "30% of those of a (15 in tries that raised)",
        ),
        ({"failed_groups": 20}, "failed", "requeue --dry-run"),
        ({"requeued_groups": 8}, "stale", "learner.max_staleness"),
        ({"logprob_gap": 0.5}, "gap", "from 0.020 to 0.500"),
    ],
)
def test_each_symptom_is_named_alone_with_its_cause(change, symptom, advice):
    assert diagnose([HEALTHY] * 20) == {}
    found = diagnose([HEALTHY] * 20 + [HEALTHY | change] * 5)
    assert list(found) == [symptom] and advice in found[symptom]


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({}, "more GPUs"),
        ({"train_seconds": 6, "wait_seconds": 4}, "Add servers"),
        ({"train_seconds": 6, "wait_seconds": 4, "filtered_groups": 300}, "Filtering"),
        ({"train_seconds": 6, "checkpoint_seconds": 4}, "learner.checkpoint_every"),
    ],
)
def test_the_bottleneck_names_what_to_change(change, advice):
    assert advice in bottleneck([HEALTHY | change], Config())


def test_a_wait_for_the_bound_on_staleness_asks_for_no_more_servers():
    waiting = HEALTHY | {"wait_seconds": 8, "train_seconds": 1}
    assert "Add servers" in bottleneck([waiting | {"postponed_groups": 0}], Config())
    assert "max_staleness" in bottleneck([waiting | {"postponed_groups": 3}], BOUNDED)


@pytest.mark.parametrize(
    ("share", "advice"), [(0.9, "Tools hold"), (0.2, "Add servers"), (None, "Episodes hold")]
)
def test_a_workflow_gets_more_servers_only_if_its_episodes_wait_for_them(share, advice):
    config = Config().with_rollout(workflow="tools")
    waiting = HEALTHY | {"wait_seconds": 8, "train_seconds": 1}
    assert advice in bottleneck([waiting], config, [Process("rollout", 1, "", tool_share=share)])


@pytest.mark.parametrize(
    ("part", "settings", "advice"),
    [
        ("eval", ["eval.every=5"], "That was the baseline. Training waits for no later one."),
        ("eval", ["eval.exact=true"], "That was the baseline. Training waits for no later one."),
        ("eval", ["eval.every=5", "eval.exact=true"], "or turn eval.exact off."),
        ("eval", ["eval.every=5", "eval.keep_best=true"], "for which training must wait."),
        ("eval", ["eval.every=5", "inference.sleep=true"], "Raise eval.every."),
        ("checkpoint", ["learner.checkpoint_every=99"], "Raise learner.max_log_mib."),
        ("checkpoint", ["learner.keep_every=5"], "checkpoint_every and learner.keep_every."),
        ("checkpoint", ["eval.every=5", "eval.keep_best=true"], "and eval.every."),
        ("wait", ["learner.run_ahead=0"], "Add servers or raise learner.run_ahead."),
        ("wait", ["learner.run_ahead=0", "learner.max_staleness=0"], "and learner.max_staleness."),
        ("wait", ["inference.sleep=true"], "sleep off, so that generation can run ahead."),
    ],
)
def test_advice_names_only_what_would_help_under_these_settings(tmp_path, part, settings, advice):
    (file := tmp_path / "config.toml").write_text('model.path = "a/b"\ndata.eval = ["e.jsonl"]')
    slow = HEALTHY | {"train_seconds": 1, f"{part}_seconds": 8}
    assert bottleneck([slow], load_config(file, settings)).endswith(advice)


def test_no_servers_are_advised_where_something_else_is_short():
    waiting = HEALTHY | {"wait_seconds": 8, "train_seconds": 1}
    assert "Add scorers" in bottleneck([waiting], Config(), waits_for_rewards=True)
    assert "servers" not in bottleneck([waiting], Config(), has_enough_servers=True)
    assert "Failed tasks" in bottleneck([waiting | {"failed_groups": 99}], Config())


def test_a_warning_names_no_setting_that_is_not_in_use():
    sick = HEALTHY | {"truncated_share": 0.8, "requeued_groups": 8, "logprob_gap": 0.5}
    found = diagnose_under([HEALTHY] * 20 + [sick] * 5, Config())
    assert list(found) == ["truncated", "stale", "gap"]
    assert not any(
        key in str(found) for key in ("max_turns", "max_staleness", "top_p", "run_ahead")
    )


def test_the_gap_of_the_first_stale_step_is_no_symptom():
    first, second = HEALTHY | {"logprob_gap": 0}, HEALTHY | {"logprob_gap": 0.2}
    assert diagnose([first, second | {"staleness_max": 1}]) == {}
    assert "gap" in diagnose([first, second | {"staleness_max": 0}])


def test_a_loss_that_measures_no_gap_has_no_symptom():
    assert diagnose([{key: HEALTHY[key] for key in HEALTHY.keys() - {"logprob_gap"}}] * 2) == {}


def test_pass_at_k_and_standard_errors_are_over_prompts():
    groups = [1, 0, 0, 0], [1, 1, 0.5, 0], [0, 0, 0, 0]
    results = [Result(0, "", each, [{"math": value} for value in each]) for each in groups]
    result = summarise(results, Config(eval=EvalConfig(samples=4)))
    assert result["pass_at"] == pytest.approx({"1": 3 / 12, "2": (1 / 2 + 5 / 6) / 3, "4": 2 / 3})
    assert result["pass_at_stderr"]["4"] == pytest.approx(1 / 3)
    assert result["reward_mean"] == pytest.approx(3.5 / 12)
    assert result["reward_stderr"] == pytest.approx(0.18162, abs=1e-5)
