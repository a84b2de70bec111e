"""Reads a config file, the files that it extends and `--set` overrides into a checked `Config`.

All that the files alone decide is decided here: paths become absolute, and defaults that depend on
other keys are filled in. What depends on the machine or the model is left to `launch/planning.py`.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import tomli_w
from msgspec.structs import replace

from rollstream.common.free_form import (
    DECLARED_OPTIONS,
    NOT_SAVED,
    Tables,
    first_not_saved,
    withheld,
)
from rollstream.common.imports import allow_imports_from
from rollstream.common.text import remember_secrets, without_secrets
from rollstream.schemas.config import SETTINGS, SOURCED, Config
from rollstream.schemas.config.learner import DUAL_CLIP_LOSSES
from rollstream.schemas.config.section import anchor_model
from rollstream.schemas.errors import InputError
from rollstream.schemas.exports import AdapterFolder, is_adapter, read_adapter
from rollstream.schemas.run_folder import RunFolder, refuse_url

REDIS_URL_VARIABLE = "ROLLSTREAM_REDIS_URL"
_TEMPLATE_FILES = (".jinja", ".j2")
RECIPES = Path(__file__).with_name("recipes")
MOST_FILES = 32
# A config that inherited these would resume its base's run, and not start its own.
NOT_INHERITED = (("run", "name"), ("run", "dir"))
# Keys of earlier releases, with what to do instead. The configs that those saved still have them.
REMOVED = {
    ("inference", "relay"): (
        'Delete it. Over a slow network, set inference.transport to "delta" instead.'
    ),
}
_PATTERNS_IN_WORDS = {
    "run.name": "letters, digits, `_`, `.` and `-`, with no space, and not `.` or `-` first",
    "monitor.wandb": '"project" or "team/project"',
    **dict.fromkeys(("reward.url", "teacher.url"), "a URL that starts with http:// or https://"),
}
_REWARD_OPTIONS = "A reward's options go in [reward.fn.NAME.kwargs], in place of `fn = NAME`"

Key = tuple[str, ...]
"""The names that lead through the tables to one value, such as `("learner", "lr")`."""


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a config file. Each override is `section.key=value`."""
    config = load_record(path, overrides)
    if key := first_not_saved(msgspec.to_builtins(config)):
        raise InputError(
            f"{path}: the run did not save {key}, which might hold a secret. Use the config that "
            "the run was started with, or give the value with --set."
        )
    return config


def load_record(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Reads a config in order to look at its run. A saved one may lack what running it needs."""
    path = Path(path).absolute()
    tables, origins = _read_tables(path)
    for override in overrides:
        origins = _without_key(origins, _apply(override, tables))
    run = tables.setdefault("run", {})
    run.setdefault("name", as_run_name(path.stem))
    if tables.get("learner", {}).get("score_centering"):
        # It takes the place of clipping, whose effect it would undo.
        tables["learner"].setdefault("loss", "reinforce")

    def origin_of(key: Key) -> str:
        if len(key) == 1:  # A rule that spans a section's keys.
            return f"{path}:"
        is_set = any(each[: len(key)] == key[: len(each)] for each in map(_key_of, overrides))
        files = (file for each, file in origins.items() if each[: len(key)] == key)
        return "--set" if is_set else f"{next(files, path)}:"

    _check_sources(tables, origin_of)
    try:
        _anchor_inherited(tables, {key: file for key, file in origins.items() if file != path})
        config = _anchored(msgspec.convert(tables, Config), path.parent)
    except msgspec.ValidationError as error:
        raise _invalid(error, (), origin_of) from None
    bases = [file for file in reversed(origins.values()) if file.parent != RECIPES]
    config = _completed(config, [file.parent for file in (path, *bases)])
    remember_secrets(config)
    config = _with_adapter(config, tables.get("learner", {}), path.parent)
    _check_values(config, path)
    for folder in config.run.import_path:
        allow_imports_from(folder)
    return config


def _invalid(
    error: msgspec.ValidationError, table: Key, origin_of: Callable[[Key], str]
) -> InputError:
    """The error for a bad value, which was found in the table at this key."""
    problem, _, rest = str(error).partition(" - at `$.")
    key = (*table, *rest.rstrip("`").split("."))
    name = ".".join(key)
    if choices := _choices(key):
        problem += f". Choose from {', '.join(choices)}"
    if "matching regex" in problem and _setting_of(key) in _PATTERNS_IN_WORDS:
        problem = f"Expected {_PATTERNS_IN_WORDS[_setting_of(key)]}"
    if name.startswith("reward.fn") and "unknown field" in problem:
        problem += f". {_REWARD_OPTIONS}"
    if problem.startswith("Expected `array`"):
        problem += '. Write a list in brackets, as in ["a.jsonl"] or [0, 1]'
    return InputError(f"{origin_of(key)} {name}: {problem}.")


def _check_sources(tables: Tables, origin_of: Callable[[Key], str]) -> None:
    """Checks each `[SECTION.sources.NAME]` as its section, whose types its values then have."""
    for section, kind in SOURCED.items():
        sources = tables.get(section, {}).get("sources")
        allowed = [key for key in kind.__struct_fields__ if key not in ("sources", *kind.run_wide)]
        for source, table in sources.items() if isinstance(sources, dict) else ():
            at = (section, "sources", source)
            if not (source and isinstance(table, dict)):
                raise InputError(
                    f"{origin_of(at)} {'.'.join(at)}: expected the table of a named source, as in "
                    f"[{section}.sources.NAME]."
                )
            for key in (key for key in table if key not in allowed):
                reason = f"A source takes {', '.join(allowed)}"
                if key in kind.run_wide:
                    reason = f"{section}.{key} holds for the whole run: {kind.run_wide[key]}"
                elif isinstance(table[key], dict):
                    reason += f'. A name with a dot needs quotes, as in "{source}.{key}"'
                raise InputError(
                    f"{origin_of((*at, key))} {'.'.join(at)}.{key} cannot be set. {reason}."
                )
            try:
                checked = msgspec.convert(table, kind)
            except msgspec.ValidationError as error:
                raise _invalid(error, at, origin_of) from None
            sources[source] = {key: getattr(checked, key) for key in table}


def as_run_name(text: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", text)


def to_toml(config: Config) -> str:
    """The config as a file that `load_record` reads, without anything that may be a secret."""
    tables = withheld(msgspec.to_builtins(config))
    public = without_secrets(tables)
    # The names of rewards and sources, and a template's variables, only look like settings.
    for section in SOURCED:
        sources = tables[section]["sources"].items()
        public[section]["sources"] = {name: without_secrets(own) for name, own in sources}
    parts = tables["reward"]["fn"]
    if isinstance(parts, dict):
        public["reward"]["fn"] = {name: without_secrets(part) for name, part in parts.items()}
    if config.model.chat_template:
        public["model"]["chat_template"] = config.model.chat_template
    return tomli_w.dumps(public)


def without_secret(override: str, config: Config) -> str:
    """One of the config's overrides, with `NOT_SAVED` if it has a value that `to_toml` omits."""

    def is_public(value: Any) -> bool:
        if isinstance(value, dict | list):
            return all(map(is_public, value.values() if isinstance(value, dict) else value))
        return str(value) in public or isinstance(value, bool)

    (key, _, text), public = override.partition("="), to_toml(config)
    return override if is_public(_parsed(text)) else f"{key}={NOT_SAVED}"


def _parsed(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text


def _key_of(override: str) -> Key:
    """As in TOML, a name with a dot in it stands in quotes."""
    names = re.split(r'\.(?=(?:[^"]*"[^"]*")*[^"]*$)', override.partition("=")[0].strip())
    return tuple(name.strip('"') for name in names)


def _apply(override: str, tables: Tables) -> Key:
    key, equals, text = override.partition("=")
    *parents, last = _key_of(override)
    if not equals or not parents:
        raise InputError(f"--set {override}: expected section.key=value.")
    _check_keys({parents[0]: {[*parents, last][1]: None}}, "--set")
    for name in parents:
        tables = tables.setdefault(name, {})
        if not isinstance(tables, dict):
            raise InputError(f"--set {key}: {name} is not a table.")
    value = _parsed(text)
    # A name or a commit may well look like a number or a date.
    takes_text = _type_of((*parents, last)) in (str, str | None)
    tables[last] = text if takes_text and not isinstance(value, str) else value
    return (*parents, last)


def _setting_of(key: Key) -> str:
    """The name under which the key is declared, also where it is set for one source."""
    return ".".join((key[0], *key[3:]) if key[1:2] == ("sources",) else key)


def _type_of(key: Key) -> Any:
    name = _setting_of(key)
    return SETTINGS[name].type if name in SETTINGS else None


def _choices(key: Key) -> tuple[str, ...]:
    return get_args(_type_of(key)) if get_origin(_type_of(key)) is Literal else ()


def _anchor_inherited(tables: Tables, origins: dict[Key, Path]) -> None:
    """Makes each inherited path absolute, relative to the file in which it is written."""
    config = msgspec.convert(tables, Config)
    for file in set(origins.values()):
        anchored = msgspec.to_builtins(_anchored(config, file.parent))
        for key in (key for key, origin in origins.items() if origin == file):
            value = _value_at(anchored, key)
            if value is not None and _value_at(tables, key) is not None:
                _set_value(tables, key, value)


def _anchored(config: Config, folder: Path) -> Config:
    """The config with every relative path taken as relative to `folder`."""

    def absolute(path: str) -> str:
        return path and os.path.normpath(folder / Path(path).expanduser())

    run, model, inference = config.run, config.model, config.inference
    refuse_url(run.dir, "run.dir")
    model = replace(model, path=anchor_model(model.path, folder), adapter=absolute(model.adapter))
    if model.chat_template and model.chat_template.endswith(_TEMPLATE_FILES):
        model = replace(model, chat_template=absolute(model.chat_template))
    if "/" in inference.command:
        inference = replace(inference, command=absolute(inference.command))
    return replace(
        config,
        run=replace(
            run, dir=absolute(run.dir), import_path=[absolute(p or ".") for p in run.import_path]
        ),
        model=model,
        data=config.data.relative_to(folder),
        reward=config.reward.relative_to(folder),
        rollout=config.rollout.relative_to(folder),
        learner=config.learner.relative_to(folder),
        critic=config.critic.relative_to(folder),
        inference=inference,
    )


def _completed(config: Config, folders: list[Path]) -> Config:
    """Fills in defaults that depend on other keys. `folders` hold the config and its bases."""
    run, template = config.run, config.model.chat_template
    if template and template.endswith(_TEMPLATE_FILES):
        try:
            template = Path(template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"model.chat_template: cannot read {template}: {error}.") from None
    # A space would hide from `redacted` where the URL ends.
    redis_url = (config.redis.url or os.getenv(REDIS_URL_VARIABLE, "")).strip().replace(" ", "%20")
    run = replace(
        run,
        dir=run.dir or os.path.normpath(folders[0] / "runs" / run.name),
        import_path=run.import_path or list(dict.fromkeys(map(os.path.normpath, folders))),
    )
    only_distils = not config.reward.fn and all(each.url for each in config.teacher.variants)
    return replace(
        config,
        run=run,
        reward=replace(config.reward, fn="none") if only_distils else config.reward,
        model=replace(config.model, chat_template=template),
        learner=replace(config.learner, run_ahead=0) if config.inference.sleep else config.learner,
        eval=replace(config.eval, exact=config.eval.exact or bool(config.eval.keep_best)),
        redis=replace(config.redis, url=redis_url),
    )


def _check_values(config: Config, path: Path) -> None:
    learner, inference = config.learner, config.inference
    rules = {
        "model.path is required: a Hugging Face id or a folder": bool(config.model.path),
        "learner.ranks must be a multiple of the number of learner.gpus": not (
            learner.gpus and learner.ranks and learner.ranks % len(learner.gpus)
        ),
        "the number of inference.gpus must be a multiple of inference.tensor_parallel": not (
            len(inference.gpus) % (inference.tensor_parallel or 1)
        ),
        "learner.rendezvous must be host:port": not learner.rendezvous
        or bool(re.fullmatch(r".+:\d+", learner.rendezvous)),
        "learner.lora_rank must be at most 512, which is vLLM's limit": learner.lora_rank <= 512,
        "learner.dual_clip needs the loss ppo, gspo, decoupled_ppo or your own": (
            not learner.dual_clip or ":" in learner.loss or learner.loss in DUAL_CLIP_LOSSES
        ),
        "learner.node_rank must be below learner.nodes": learner.node_rank < learner.nodes,
        "redis.url must start with redis://, rediss:// or unix://": not config.redis.url
        or config.redis.url.startswith(("redis://", "rediss://", "unix://")),
    }
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"{path}: {rule}.")


def _read_tables(path: Path) -> tuple[Tables, dict[Key, Path]]:
    """The merged tables, and for each key the file that set it last."""
    merged: Tables = {}
    origins: dict[Key, Path] = {}
    for count, (file, tables) in enumerate(_layers(path, ()), 1):
        if count > MOST_FILES:
            raise InputError(f"{path} extends more than the limit of {MOST_FILES - 1} files.")
        for key, value in _values(tables):
            if file == path or key not in NOT_INHERITED:
                _set_value(merged, key, value)
                origins = _without_key(origins, key) | {key: file}
    return merged, origins


def _without_key(origins: dict[Key, Path], key: Key) -> dict[Key, Path]:
    """`origins` without the entries that setting `key` overwrites: those above it and below it."""
    return {old: file for old, file in origins.items() if old[: len(key)] != key[: len(old)]}


def _value_at(tables: Any, key: Key) -> Any:
    for name in key:
        tables = tables.get(name) if isinstance(tables, dict) else None
    return tables


def _set_value(tables: Tables, key: Key, value: Any) -> None:
    for name in key[:-1]:
        if not isinstance(tables.get(name), dict):
            tables[name] = {}
        tables = tables[name]
    tables[key[-1]] = value


def _check_keys(tables: Tables, where: object) -> None:
    sections = Config.__struct_fields__
    for section, table in tables.items():
        if not isinstance(table, dict):
            raise InputError(f"{where}: unknown key {section!r}. {_advice('', section)}")
        if section not in sections:
            near = difflib.get_close_matches(section, sections, n=1)
            advice = f"Did you mean {near[0]}?" if near else f"They are {', '.join(sections)}."
            raise InputError(f"{where}: unknown section {section!r}. {advice}")
        for name in table:
            if (section, name) in REMOVED:
                raise InputError(f"{where}: {section}.{name} was removed. {REMOVED[section, name]}")
            if f"{section}.{name}" not in SETTINGS:
                raise InputError(
                    f"{where}: unknown key {f'{section}.{name}'!r}. {_advice(section, name)}"
                )


def _advice(section: str, name: str) -> str:
    """What to tell a user about an unknown key. A key is suggested only if it is a close match."""
    if difflib.get_close_matches(name, ["extends"], cutoff=0.8):
        return "`extends` stands at the top of the file, before any section."
    if section == "reward" and name in (*DECLARED_OPTIONS, "kwargs", "request", "api_key"):
        return f"{_REWARD_OPTIONS}."
    keys = [key.split(".") for key in SETTINGS]
    own = [each for part, each in keys if part == section]
    words = set(name.split("_"))
    near = [
        *(f"{part}.{each}" for part, each in keys if each == name),
        *(f"{section}.{each}" for each in difflib.get_close_matches(name, own, cutoff=0.75)),
        *(f"{section}.{each}" for each in own if words <= set(each.split("_"))),
    ]
    return f"Did you mean {near[0]}?" if near else "docs/configuration.md lists the keys."


def _layers(path: Path, extended_by: tuple[Path, ...]) -> Iterator[tuple[Path, Tables]]:
    """Each config file with its tables, after the files that it extends."""
    if path.resolve() in extended_by or len(extended_by) >= MOST_FILES:
        raise InputError(f"{path} extends itself, or lies over {MOST_FILES} files deep.")
    tables = _read(path)
    bases = tables.pop("extends", [])
    if _was_saved_by_a_run(path):
        for section, name in REMOVED:
            tables.get(section, {}).pop(name, None)
    _check_keys(tables, path)
    for base in bases if isinstance(bases, list) else [bases]:
        yield from _layers(_base_file(base, path), (*extended_by, path.resolve()))
    yield path, tables


def _was_saved_by_a_run(path: Path) -> bool:
    beside, above = RunFolder(path.parent), RunFolder(path.parent.parent)
    if path == beside.config:
        return beside.id.exists()
    return path.parent == above.configs and above.id.exists()


def _base_file(base: object, config: Path) -> Path:
    if not isinstance(base, str):
        raise InputError(f'{config}: extends takes a file or a list of files, as in "base.toml".')
    recipes = {file.stem: file for file in sorted(RECIPES.glob("*.toml"))}
    file = recipes.get(base) or config.parent / Path(base).expanduser()
    if not file.is_file():
        built_in = f" Built in are {', '.join(recipes)}." if recipes else ""
        raise InputError(f"{config} extends {file}, which is not a file.{built_in}")
    return file


def _read(path: Path) -> Tables:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Text that is copied from a web page often has these, and they look like plain spaces.
        hint = " It has no-break spaces: replace them with plain ones." if "\xa0" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None


def _values(tables: Tables, above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields each key with its value.

    An empty table counts as a value, and so clears a base's. An empty section does not.
    """
    for name, value in tables.items():
        if isinstance(value, dict) and (value or not above):
            yield from _values(value, (*above, name))
        else:
            yield (*above, name), value


def _with_adapter(config: Config, given: Collection[str], project: Path) -> Config:
    """If the model is a LoRA adapter's folder, takes the base model and LoRA settings from it.

    `given` are the keys of `[learner]` that the user has set, in a config file in `project`.
    """
    model, learner = config.model, config.learner
    names_adapter = not model.is_on_hub and is_adapter(Path(model.path))
    folder = Path(model.path if names_adapter else model.adapter)
    # A run's saved config must still open once its first adapter is gone.
    if not (names_adapter or (model.adapter and folder.exists())):
        return config
    if names_adapter and model.adapter:
        raise InputError("model.path is an adapter. With model.adapter, name the base model there.")
    adapter = read_adapter(folder)
    if names_adapter:
        base, revision = _base_of(adapter, folder, project), model.revision or adapter.revision
        model = replace(model, path=base, revision=revision, adapter=str(folder))
    targets = sorted({each.rpartition(".")[2] for each in learner.lora_targets})
    if targets and targets != adapter.targets:
        raise _mismatch("lora_targets", adapter.targets, folder)
    if "lora_rank" in given and learner.lora_rank != adapter.rank:
        raise _mismatch("lora_rank", adapter.rank, folder)
    if learner.train_tower:
        raise _mismatch("train_tower", False, folder)
    if "lora_alpha" not in given:
        learner = replace(learner, lora_alpha=max(round(adapter.scale * adapter.rank), 1))
    learner = replace(
        learner, lora_rank=adapter.rank, lora_targets=learner.lora_targets or adapter.targets
    )
    return replace(config, model=model, learner=learner)


def _base_of(adapter: AdapterFolder, folder: Path, project: Path) -> str:
    """The adapter's base model. peft stores a relative path without the folder it starts from."""
    if adapter.base:
        for start in (project, *folder.parents):
            if (start / adapter.base / "config.json").is_file():
                return str((start / adapter.base).resolve())
        if adapter.base[0] not in "./~":
            return adapter.base
    raise InputError(
        f"model.path is an adapter, whose base model {adapter.base!r:.300} is not here. Set "
        f"model.path to that model, and model.adapter to {folder}."
    )


def _mismatch(key: str, value: object, folder: Path) -> InputError:
    return InputError(
        f"Training goes on from the adapter in {folder}, which needs learner.{key} = {value}. "
        "Remove that key. To train other weights, merge the adapter into its base model first."
    )
