"""The benchmarks count the right tokens, and still run against the code that they measure."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import figures, throughput
from benchmarks.workload import EOS, PROMPT_TOKENS, WORKLOADS, write_workload
from tests.support.needs import missing
from workers.supervision.local_redis import redis_program

ROOT = Path(__file__).parents[2]


def benchmark(name, *args):
    redis_program() or missing("redis-server")
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def metrics(*counts_by_step):
    """A step each second, with its trained tokens by age."""
    return [
        {
            "step": step,
            "time": float(step),
            "staleness_counts": counts,
            "trained_tokens": sum(counts),
            "stale_tokens": 25,
            "reply_tokens_mean": 10,
        }
        for step, counts in enumerate(counts_by_step, 1)
    ]


def test_tokens_that_were_sampled_before_the_window_do_not_raise_the_rate():
    # Version 0 filled a buffer for three steps. Versions 1 and 2 sampled only 60 tokens.
    run = metrics([100], [0, 100], [0, 0, 100], [0, 20, 40])
    window = figures.steady_state(run, warm_up=1, steps=2)
    assert (window["trained_tokens"], window["generated_tokens"]) == (200, 60)
    assert window["tokens_per_second"] == 30
    assert (window["staleness_mean"], window["staleness_max"]) == (1.5, 2)
    assert window["masked_share"] == 0.2


def test_tokens_that_are_trained_after_the_window_do_not_raise_the_rate():
    window = figures.steady_state(metrics([100], [100], [0, 100], [0, 100]), warm_up=1, steps=2)
    assert (window["generated_tokens"], window["tokens_per_second"]) == (300, 100)


def test_gpu_figures_are_judged_against_their_targets():
    ours = {"tokens_per_second": 12_000, "generation_tokens_per_second": 30_000}
    ours |= {"pause_max_seconds": 0.4, "publish_share": 0.02}
    sync = {"tokens_per_second": 6000, "learner_tokens_per_second": 60_000}
    sync |= {"learner_tflops": 450, "learner_gpus": 1}
    results = {"async": ours, "sync": sync, "trl": {"tokens_per_second": 2400}}
    rows = {row.name: row for row in figures.comparisons(results, gpus=1, peak_tflops=1000)}
    assert rows["limit, tokens/s"].value == pytest.approx(20_000)
    missed = {name for name, row in rows.items() if "MISSED" in str(row)}
    assert missed == {"async / limit", "longest pause of a server, s"}
    assert sum(str(row).endswith(": met") for row in rows.values()) == 4


def test_the_workload_ends_replies_at_its_mean_length(tmp_path):
    workload = WORKLOADS["tiny"]
    write_workload(tmp_path, workload)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    prompt = json.loads((tmp_path / "prompts.jsonl").read_text().splitlines()[0])["prompt"]
    messages = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    assert ids.shape == (1, PROMPT_TOKENS)
    with torch.no_grad():
        ending = model(ids).logits.softmax(-1)[..., EOS].mean().item()
    assert 1 / ending == pytest.approx(workload.mean_tokens, rel=0.15)


def test_both_modes_of_the_throughput_benchmark_have_a_valid_config(tmp_path):
    (tmp_path / "model").mkdir()
    arguments = throughput.parser().parse_args(["1.5b", "--folder", str(tmp_path)])
    ours, sync = (throughput.Benchmark(arguments).config(part)[0] for part in ("async", "sync"))
    assert (ours.learner.run_ahead, sync.learner.run_ahead) == (4, 0)
    assert (ours.learner.groups_per_step, ours.learner.max_staleness) == (32, 8)


def test_one_worker_has_4096_requests_in_flight_and_every_token_is_packed():
    result = json.loads(benchmark("overhead", "--only", "in-flight", "--steps", 2))
    assert result["in_flight"] == 4096
    assert result["tokens"] == pytest.approx(2 * 32 * 8 * 40, rel=0.02)
    assert set(result["ns_per_token"]) == {"rollout", "scorer", "redis", "packing"}


def test_the_enqueue_benchmark_counts_what_reached_the_queue():
    result = json.loads(benchmark("enqueue", "--rows", 3000).splitlines()[-1])
    assert result["queued"] == 3000
