"""How the learner and the servers share a machine's cores.

Without GPUs, each side has threads for all cores, and so takes what the other leaves. The servers
go first. Their many small operations leave gaps, which the learner's large ones fill well. The
other way round, every small operation would wait for a thread that has lost its core.

The embedded server uses half of its threads while the learner is at work. vLLM cannot change their
number, so it gets only half if the two work at the same time.
"""

import os
import sys

from rollstream.common.tuning import NICENESS_VARIABLE
from rollstream.planner import Placement

LEARNER_NICENESS = 10
# Threads that outnumber the cores would otherwise spin against each other, at ten times the cost.
# Waking one takes longer than a decoding step's operations, so it first spins briefly.
SLEEPING_THREADS = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "2000"}
# glibc would otherwise give a step's tensors back to the system, and fault them in again.
KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TOP_PAD_": str(2**28)}
# A decoding step reads all weights and caches, and with small pages waits for their addresses too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def variables(
    placement: Placement, name: str, on_gpu: bool, cores: int, beside_learner: bool = False
) -> dict[str, str]:
    """The environment variables that set the threads of the service with this name.

    `beside_learner` is for a server that shares its machine with the learner's RL loop.
    """
    config, servers = placement.config, len(placement.replicas)
    ranks = config.learner.local_ranks
    if name == "syncer" or (on_gpu and name != "learner"):
        return {"OMP_NUM_THREADS": "1"}
    if on_gpu:
        return _threads(cores // (ranks + servers + 1))
    peers = ranks if name == "learner" else servers * (config.inference.tensor_parallel or 1)
    if beside_learner and config.inference.engine == "vllm" and config.learner.batches_ahead:
        peers *= 2
    priority = {NICENESS_VARIABLE: str(LEARNER_NICENESS)} if name == "learner" and servers else {}
    return _threads(cores // peers) | SLEEPING_THREADS | KEPT_MEMORY | HUGE_PAGES | priority


def _threads(count: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(1, count))}
