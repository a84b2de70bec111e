"""The learner on two network namespaces that share only a cable and the run folder."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.needs import missing
from tests.support.tiny import write_copy_task
from workers.supervision.local_redis import redis_program

ADDRESSES = ("10.77.0.1", "10.77.0.2")
PARTITION = """table inet partition {
    chain input { type filter hook input priority 0; iifname "cable" drop; }
}"""


class Machine:
    """Its namespace has no name, so the kernel removes it with its last process."""

    def __init__(self, cleanup):
        self.holder = cleanup.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo made; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        if not self.holder.stdout.readline():
            missing("the right to create network namespaces")
        self.prefix = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def run(self, command, input=None):
        subprocess.run([*self.prefix, *command.split()], input=input, text=True, check=True)


@pytest.fixture
def machines(tmp_path):
    """Two of them. The first runs Redis, which the test itself reaches through a socket file."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "nft"))):
        missing("util-linux, iproute2 and nftables")
    with ExitStack() as cleanup:
        first, second = Machine(cleanup), Machine(cleanup)
        first.run(f"ip link add cable type veth peer name cable netns {second.holder.pid}")
        for machine, address in zip((first, second), ADDRESSES, strict=True):
            machine.run(f"ip address add {address}/24 dev cable")
            machine.run("ip link set cable up")
            machine.run("ip link set lo up")
        redis = subprocess.Popen(
            [
                *(*first.prefix, redis_program() or missing("redis-server")),
                *("--bind", ADDRESSES[0], "--protected-mode", "no", "--save", ""),
                *("--unixsocket", "redis.sock"),
            ],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        cleanup.enter_context(redis)
        cleanup.callback(redis.kill)
        assert any(b"ready to accept" in line.lower() for line in redis.stdout)
        yield first, second


def test_a_learner_on_two_machines_finishes_after_a_partition_heals(machines, tiny_run, tmp_path):
    run = tiny_run(
        env={"GLOO_SOCKET_IFNAME": "cable"},
        run={"lease": 4, "max_restarts": 30},
        data={"train": []},
        redis={"url": f"unix://{tmp_path}/redis.sock"},
        learner={
            "nodes": 2,
            "rendezvous": f"{ADDRESSES[0]}:29500",
            "timeout": 10,
            "groups_per_step": 8,
            "checkpoint_every": 2,
        },
    )
    first, second = machines
    over_cable = f"redis.url=redis://{ADDRESSES[0]}"
    nodes = [
        run.start("train", set=[over_cable], prefix=first.prefix),
        run.start("learner", set=[over_cable, "learner.node_rank=1"], prefix=second.prefix),
    ]
    run.call("enqueue", write_copy_task(tmp_path / "before.jsonl", 80, seed=1))
    run.wait_for_step(3)

    restarts = [node.output().count("Starting it again") for node in nodes]
    for machine in machines:
        machine.run("nft -f -", PARTITION)
    run.call("enqueue", write_copy_task(tmp_path / "during.jsonl", 80, seed=2), "--close")
    for node, before in zip(nodes, restarts, strict=True):
        run.wait(lambda node=node, n=before: node.output().count("Starting it again") > n)
    cut_off_at = run.step()
    for machine in machines:
        machine.run("nft flush ruleset")

    for node in nodes:
        assert "Finished" in run.finish(node)
    assert run.step() > cut_off_at
    assert [line["step"] for line in run.metrics()] == list(range(1, run.step() + 1))
    audit = run.audit()
    assert audit["trained"] + audit["filtered"] == audit["enqueued"] == 160
    assert len(list(max(run.folder.glob("checkpoints/step-*")).glob("**/*.distcp"))) == 2
