"""Whole runs whose weights go through vLLM's own NCCL receiver, with gloo in NCCL's place."""

import psutil
import pytest

from tests.support.receiver import over_gloo

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(700)]


class HeldRun:
    """A run that trains for as long as it is fed, and whose broadcasts can be held up."""

    def __init__(self, tiny_run, command, folder, tensor_parallel, model, args=()):
        self.folder, self.batches = folder, 0
        inference = over_gloo(command, "held_broadcast", HELD_BROADCAST=str(folder))
        inference["args"] += args
        self.run = tiny_run(
            run={"stall_timeout": 10},
            model={"path": str(model)},
            data={"train": []},
            rollout={"temperature": 0.7, "max_tokens": 3},
            reward={"fn": "length"},
            learner={
                "run_ahead": 0,
                "groups_per_step": 4,
                "lr": 1e-2,
                "filter_zero_variance": False,
            },
            inference=inference | {"tensor_parallel": tensor_parallel},
        )
        self.process = self.run.start()

    def train(self, steps):
        rows = self.folder / f"rows-{self.batches}.jsonl"
        prompts = [f"{self.batches % 10} {index % 10} {index // 10}" for index in range(4 * steps)]
        rows.write_text("".join(f'{{"prompt": "{each}"}}\n' for each in prompts))
        self.run.call("enqueue", rows)
        self.batches += steps
        self.run.wait(lambda: self.run.step() == self.batches, timeout=300)
        self.run.wait(lambda: self.is_served() or (self.folder / "held").exists())

    def is_served(self):
        servers = [each for each in self.run.status()["servers"] if each["state"] == "ready"]
        return any(each["weights"]["label"][1] == self.batches for each in servers)

    def kill_in_a_broadcast(self, role):
        (self.folder / "hold").touch()
        self.train(1)
        [pid] = self.run.pids(role)
        psutil.Process(pid).kill()
        self.run.wait(lambda: not psutil.pid_exists(pid))
        (self.folder / "held").unlink()

    def finish(self):
        self.run.call("enqueue", "--close")
        output = self.run.finish(self.process)
        metrics, audit = self.run.metrics(), self.run.audit()
        assert [each["step"] for each in metrics] == list(range(1, self.batches + 1))
        assert {each["staleness_max"] for each in metrics} == {0}
        # Weights that never changed would agree too.
        assert min(each["grad_norm"] for each in metrics[:2]) > 0
        assert max(each["logprob_gap"] for each in metrics) < 1e-3
        assert (audit["trained"], audit["lost"], audit["doubled"]) == (4 * self.batches, [], [])
        assert self.run.processes() == []
        return output


def test_training_goes_on_after_either_side_is_killed_in_a_broadcast(
    tiny_run, vllm_command, tmp_path, tiny_model
):
    run = HeldRun(tiny_run, vllm_command, tmp_path, 1, tiny_model)
    run.train(3)
    assert "out of use" not in run.run.log("syncer")
    run.kill_in_a_broadcast("syncer")
    run.train(2)
    run.kill_in_a_broadcast("server")
    run.train(2)
    output = run.finish()
    assert output.count("server-0 cannot be given weights") == 1
    assert output.count("server-0 was killed") == 1


def test_a_compiled_server_samples_from_each_new_version(
    tiny_run, vllm_command, tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    run = HeldRun(tiny_run, vllm_command, tmp_path, 1, tiny_model, ["--no-enforce-eager"])
    run.train(3)
    run.finish()
    assert any((tmp_path / "kernels").rglob("*.main.so")), "nothing was compiled"


def test_a_server_of_two_workers_outlives_an_idle_syncer_and_is_replaced_after_a_broken_update(
    tiny_run, vllm_command, tmp_path, tiny_model
):
    run = HeldRun(tiny_run, vllm_command, tmp_path, 2, tiny_model)
    run.train(3)
    [syncer] = run.run.pids("syncer")
    psutil.Process(syncer).kill()
    run.train(3)
    assert run.process.output().count("server-0 is up") == 1
    assert "out of use" not in run.run.log("syncer")
    # After a broken update, its workers' replies can no longer be trusted.
    run.kill_in_a_broadcast("syncer")
    run.train(2)
    assert run.finish().count("server-0 cannot be given weights") == 1
