"""A run's settings by `section.key` and without secrets, and those in which runs differ."""

import tomllib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollstream.common.config_files import to_toml
from rollstream.common.free_form import withheld
from rollstream.common.text import without_secrets
from rollstream.dashboard.replies import fingerprint
from rollstream.schemas.config import Config

# These settings say where a run is, and not what it does.
PLACES = ("run.name", "run.dir", "run.import_path", "redis.url", "monitor.host", "monitor.port")
# These may hold keys under any name.
PRIVATE = ("inference.args", "inference.env")
# A run's first start fills these in, or adds `@COMMIT` to them.
DECIDED_AT_START = ("model.images", "model.revision", "learner.reference_model", "critic.path")

Settings = dict[str, Any]


class Period(NamedTuple):
    since: int
    """The step at which the value replaced the one before it. 0 for a run's first value."""
    value: str
    """As JSON. Empty if it is not set."""


def as_given(config: Config) -> Settings:
    return _flattened(tomllib.loads(to_toml(config)))


def of_last_start(config: Config) -> Settings | None:
    run = config.run_folder
    return _saved(run.started_config) or _saved(run.config)


def differences(configs: list[Config]) -> dict[str, list[list[Period]]]:
    """Each setting in which the runs differ at any step, with its values in each run."""
    saved = list(map(_by_first_step, configs))
    histories = [own or {0: as_given(config)} for own, config in zip(saved, configs, strict=True)]
    keys = {key for history in histories for settings in history.values() for key in settings}
    found = {}
    for key in sorted(keys.difference(PLACES)):
        by_run = [_periods(history, key) for history in histories]
        started = [periods for periods, own in zip(by_run, saved, strict=True) if own]
        compared = {
            tuple(periods)
            for periods, own in zip(by_run, saved, strict=True)
            if own or not any(_may_become(key, periods[0], other[0]) for other in started)
        }
        if len(compared) > 1:
            hidden = [[Period(0, "(not shown)")]] * len(configs)
            found[key] = hidden if key.startswith(PRIVATE) else by_run
    return found


def _by_first_step(config: Config) -> dict[int, Settings]:
    """The settings that trained the run, or else those it started with. Empty if it never did."""
    run = config.run_folder
    files = {step: run.config_from(step) for step in run.steps_in(run.configs, ".toml")}
    found = {step: _saved(file) for step, file in (files or {0: run.config}).items()}
    return {step: settings for step, settings in found.items() if settings}


def _periods(history: dict[int, Settings], key: str) -> list[Period]:
    periods: list[Period] = []
    for step, settings in history.items():
        value = msgspec.json.encode(settings[key]).decode() if key in settings else ""
        if not periods or periods[-1].value != value:
            periods.append(Period(step if periods else 0, value))
    return periods


def _may_become(key: str, given: Period, decided: Period) -> bool:
    is_pinned = decided.value.startswith(given.value.removesuffix('"') + "@")
    return key in DECIDED_AT_START and (not given.value or is_pinned)


def _saved(file: Path) -> Settings | None:
    return _read(file, fingerprint(file))


@lru_cache(maxsize=256)
def _read(file: Path, _fingerprint: object) -> Settings | None:
    try:
        # An earlier release may have saved what counts as a secret now.
        saved = without_secrets(withheld(tomllib.loads(file.read_text(encoding="utf-8"))))
    except (OSError, ValueError):
        return None
    # It also lacks the settings that came later.
    completed = {name: table | saved.get(name, {}) for name, table in _defaults().items()}
    return _flattened(completed) if saved else None


@cache
def _defaults() -> dict[str, Any]:
    return tomllib.loads(to_toml(Config()))


def _flattened(table: dict[str, Any], prefix: str = "") -> Settings:
    found: Settings = {}
    for key, value in table.items():
        if isinstance(value, dict):
            found |= _flattened(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value
    return found
