"""A broken reward is told within a minute, however slow it is, and a sound one seldom."""

import random
from types import SimpleNamespace

import pytest

from rollstream.schemas.config import Config
from rollstream.schemas.config.reward import TeacherConfig
from rollstream.schemas.messages import Failure, Group, Row
from rollstream.state import dry_spell
from rollstream.state.dry_spell import DrySpell

ROW = Row("Hi")


def group(*rewards, filtered=False):
    return Group("a.0", ROW, [SimpleNamespace(reward=each) for each in rewards], filtered=filtered)


BROKEN = {
    "raises": (Config(), Failure("a.0", ROW, "KeyError: answer"), "KeyError: answer"),
    "filtered": (Config(), group(0, 0, filtered=True), "at a reward of 0"),
    "unfiltered": (Config().with_learner(filter_zero_variance=False), group(1, 1), "the reward 1"),
    "critic": (Config().with_learner(advantage="gae"), group(0), "the reward 0"),
}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(dry_spell, "time", clock)
    return clock


def sound_groups(count):
    rng = random.Random(0)
    return [group(1, 1, filtered=True) if rng.random() < 0.3 else group(0, 1) for _ in range(count)]


@pytest.mark.parametrize("seconds", [0.01, 0.8, 8])
@pytest.mark.parametrize("earlier", [0, 1000])
@pytest.mark.parametrize("kind", BROKEN)
def test_the_cause_is_given_within_a_minute_until_it_is_mended(clock, kind, earlier, seconds):
    config, entry, cause = BROKEN[kind]
    spell = DrySpell(config)
    for each in sound_groups(earlier):
        spell.add(each)
    while not spell.warning and clock.now < 60:
        clock.now += seconds
        spell.add(entry)
    assert cause in spell.warning and clock.now < 60 and spell.is_suspect
    spell.add(group(0, 1))
    assert not spell.warning and not spell.is_suspect


def test_a_sound_run_with_slow_groups_is_seldom_warned_of(clock):
    spell, warnings = DrySpell(Config()), 0
    for each in sound_groups(2000):
        clock.now += 10
        spell.add(each)
        warnings += bool(spell.warning)
    assert warnings <= 4


def test_a_teacher_needs_no_reward():
    config = Config(teacher=TeacherConfig(url="http://teacher"))
    spell = DrySpell(config.with_learner(filter_zero_variance=False))
    for _ in range(200):
        spell.add(group(0, 0))
    assert not spell.warning
