from types import SimpleNamespace

import pytest

from rollstream.embedded import threads


@pytest.mark.parametrize(
    ("most", "cores", "counts_by_others_use"),
    [
        (2, 2, {0: 2, 0.4: 1, 2: 1, 0.1: 2}),
        (8, 8, {8: 4, 2: 6, 0: 8}),
        (4, 8, {4: 4, 7: 2, 0: 4}),
        (1, 2, {0: 1, 2: 1}),
    ],
)
def test_threads_follow_the_idle_cores(monkeypatch, most, cores, counts_by_others_use):
    now = SimpleNamespace(clock=0, ours=0, idle=0, threads=most)

    def cpu_times(percpu):
        # The last core is not ours to use, and always idle.
        return [SimpleNamespace(idle=now.idle / cores)] * cores + [SimpleNamespace(idle=now.clock)]

    clocks = SimpleNamespace(monotonic=lambda: now.clock, process_time=lambda: now.ours)
    monkeypatch.setattr(threads, "time", clocks)
    monkeypatch.setattr(threads.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setattr(threads.torch, "get_num_threads", lambda: now.threads)
    monkeypatch.setattr(threads.torch, "set_num_threads", lambda n: setattr(now, "threads", n))
    count = threads.ThreadCount()
    for used, expected in counts_by_others_use.items():
        ours = min(now.threads, cores - used)
        now.clock += 1
        now.ours += ours
        now.idle += cores - used - ours
        count.adjust()
        assert now.threads == expected
