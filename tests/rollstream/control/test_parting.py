"""The step at which two rewards part, on simulated runs of 200 steps."""

import numpy as np
import pytest

from rollstream.control.parting import RewardPairs

STEPS = np.arange(1, 201)
SEEDS = range(6)


def ramp(start, length, low=0.0, high=0.9):
    return low + (high - low) * np.clip((STEPS - start + 1) / length, 0, 1)


def parting(
    seed,
    hack_rates=0.0,
    change=lambda new: new,
    noise=0.0,
    steps=STEPS,
    groups=16,
    bonus=None,
    shuffled_from=np.inf,
):
    """The model learns the task. A reply that hacks got 1 and now gets 0, or it got a `bonus`."""
    generator, pairs = np.random.default_rng(seed), RewardPairs()
    rates = np.broadcast_to(hack_rates, STEPS.shape)
    for step, rate in zip(steps, rates, strict=False):
        # Prompts differ in how hard they are, and in how easy to hack.
        ease, draws = generator.uniform(0.5, 1.5, (2, groups, 1)), generator.random((2, groups, 8))
        is_right, is_hack = draws[0] < (0.2 + step / 400) * ease[0], draws[1] < rate * ease[1]
        old, new = is_right | is_hack, is_right & ~is_hack
        if bonus:
            old, new = is_right + bonus * is_hack, is_right
        if step >= shuffled_from:
            old = generator.permuted(old, axis=None)
        both = np.stack([old, change(1.0 * new)], -1)
        pairs.add(int(step), (both + generator.normal(0, noise, both.shape)).tolist())
    return pairs.parting_step()


@pytest.mark.parametrize(
    ("run", "earliest", "latest"),
    [
        ({"hack_rates": ramp(120, 1)}, 120, 120),
        ({"hack_rates": ramp(200, 1)}, 200, 200),
        ({"hack_rates": ramp(2, 1)}, 2, 2),
        ({"hack_rates": ramp(80, 40)}, 78, 85),
        ({"hack_rates": ramp(80, 40, low=0.08)}, 76, 88),
        ({"hack_rates": ramp(80, 40), "noise": 0.3}, 76, 90),
        ({"hack_rates": ramp(150, 1, high=0.05)}, 148, 153),
        ({"hack_rates": ramp(60, 1) - ramp(70, 1)}, 60, 60),
        ({"hack_rates": ramp(120, 10), "change": lambda new: 10 * new - 3}, 119, 122),
        ({"hack_rates": ramp(4, 1, high=2), "steps": STEPS[:6], "groups": 2}, 4, 4),
        ({"hack_rates": ramp(120, 1), "bonus": 0.05}, 120, 120),
        ({"hack_rates": ramp(50, 20), "bonus": 0.1}, 49, 60),
        ({"hack_rates": ramp(120, 20), "bonus": 0.15, "change": lambda new: 3 * new}, 119, 130),
        ({"shuffled_from": 100}, 100, 100),
        ({"shuffled_from": 100, "change": lambda new: new + 1e3}, 100, 100),
        ({"shuffled_from": 100, "noise": 0.3}, 98, 102),
        ({"shuffled_from": 1}, 1, 1),
        ({"hack_rates": 0.3}, 1, 1),
        ({"hack_rates": ramp(100, 20, low=0.6)}, 1, 1),
        ({"hack_rates": 0.5 - ramp(50, 1, high=0.5)}, 1, 1),
        ({"change": lambda new: -new}, 1, 1),
        ({"change": lambda new: 0 * new, "steps": STEPS[:20]}, 1, 1),
    ],
)
def test_the_step_is_found(run, earliest, latest):
    found = [parting(seed, **run) for seed in SEEDS]
    assert all(each and earliest <= each <= latest for each in found), found


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"noise": 0.3},
        {"hack_rates": 0.002},
        {"change": lambda new: 2 * new - 1},
        {"change": lambda new: new + 1e6},
        {"change": lambda new: new * (1 + 1e-15), "steps": STEPS[:1], "groups": 1},
    ],
)
def test_noise_scale_and_offset_are_no_parting(run):
    assert [parting(seed, **run) for seed in SEEDS] == [None] * len(SEEDS)
