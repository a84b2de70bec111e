"""Whether a config may resume a run, under which settings it replays, and whether work is left.

`workers/learner/resuming.py` does the resuming.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from rollstream.common.imports import load
from rollstream.common.model_files import inspect_model
from rollstream.learner.advantages import own_function
from rollstream.pipeline.spool import Spool
from rollstream.pipeline.steering import Steering
from rollstream.pipeline.store import Store
from rollstream.pipeline.tasks import Backlog, count_tasks
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.critic import CriticConfig
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import migrations
from rollstream.state.checkpoints import Checkpoint, Checkpoints, write_atomically
from rollstream.state.checksums import base_weights_of, critic_base_of, first_adapter_of
from rollstream.state.inputs import read_inputs
from rollstream.state.jsonl import read_lines
from rollstream.state.records import retiring_rule

# The checkpoint's weights, and the rollouts that wait in the log, only make sense under these.
FIXED = {
    "run": ("seed",),
    "model": ("path", "revision", "chat_template", "chat_template_kwargs", "images"),
    "rollout": ("group_size", "temperature", "top_p", "top_k"),
    "learner": ("lora_rank", "lora_alpha", "lora_targets", "train_tower"),
    "critic": ("path", "lora_rank"),
}

# Those of them that a branch needs too, since it has the weights and no rollouts.
OF_THE_WEIGHTS = (
    "model.path",
    "model.revision",
    "model.images",
    *(f"{section}.{key}" for section in ("learner", "critic") for key in FIXED[section]),
)

# These say how the learner uses its machines. The others decide what a step computes.
_MECHANICS = {
    *("ranks", "gpus", "nodes", "rendezvous", "node_rank", "timeout", "run_ahead"),
    *("replicate", "context_parallel", "expert_parallel"),
    *("pack_tokens", "compile", "activation_checkpointing", "offload_optimizer"),
    *("checkpoint_every", "keep_checkpoints", "keep_every", "max_log_mib", "max_logprob_gap"),
}


def checkpoint_to_resume(config: Config, kind: str) -> Checkpoint | None:
    """The latest checkpoint, or None for a new run. Raises InputError if it may not be resumed."""
    run = config.run_folder
    if checkpoint := Checkpoints(run).latest():
        Checkpoints(run).refuse_misplaced(checkpoint)
        refuse_changes(config, checkpoint, kind)
        refuse_other_base(config, checkpoint)
    elif run.metrics.exists() and run.metrics.stat().st_size:
        raise InputError(
            f"{run.root} has the records of a run, and no checkpoint to resume from. Choose "
            "another run.name, or set them aside with --fresh."
        )
    return checkpoint


def settings_of(config: Config) -> dict[str, Any]:
    """What a checkpoint keeps of the config."""
    tables = msgspec.json.decode(msgspec.json.encode(config))
    settings = {name: {key: tables[name][key] for key in keys} for name, keys in FIXED.items()}
    settings["run"]["dir"] = config.run.dir
    settings["learner"] = {k: v for k, v in tables["learner"].items() if k not in _MECHANICS}
    if config.learner.lr_schedule != "constant":
        settings["learner"]["schedule_steps"] = config.learner.schedule_steps or config.run.steps
    del settings["critic"]
    if config.has_critic:
        settings["critic"] = tables["critic"] | {"lora_rank": config.of_critic.learner.lora_rank}
    return settings


def changes(config: Config, checkpoint: Checkpoint) -> Iterator[tuple[str, Any, Any]]:
    """Each fixed setting that differs from the checkpoint's, with its old and new value."""
    before, now = checkpoint.settings, settings_of(config)
    for section, keys in FIXED.items():
        # A run may gain or lose its critic.
        for key in keys if section in before and section in now else ():
            old, new = before[section].get(key, now[section][key]), now[section][key]
            if key == "images" and None in (old, new):
                continue
            if key == "revision" and migrations.is_first_commit(old, new):
                continue
            if old != new and not (key == "path" and _moved_together(section, before, now)):
                yield f"{section}.{key}", old, new


def refuse_changes(config: Config, checkpoint: Checkpoint, kind: str = "train") -> None:
    """Raises InputError if the checkpoint is another command's, or a fixed setting differs."""
    if checkpoint.kind != kind:
        raise InputError(
            f"{config.folder} belongs to `rollstream {checkpoint.kind}`. Choose another run.name "
            f"or run.dir, and set model.path to {config.run_folder.model} to go on from it."
        )
    for key, old, new in changes(config, checkpoint):
        raise InputError(
            f"{key} cannot change when a run resumes: it was {old!r:.200} and is now "
            f"{new!r:.200}. Put it back, or start again with --fresh."
        )


def refuse_other_base(config: Config, checkpoint: Checkpoint) -> None:
    """Raises InputError if the run still needs its initial weights, and they have changed.

    It needs them at step 0, for whatever is frozen, and as the default reference model.
    """
    model, learner = config.model, config.learner
    needs_initial = not checkpoint.step or (learner.kl_coef and not learner.reference_model)
    has_frozen_tower = checkpoint.settings["model"].get("images") and not learner.train_tower
    expected = checkpoint.base_weights
    needs_base = needs_initial or learner.lora_rank or has_frozen_tower
    if expected and needs_base and base_weights_of(model) not in ("", expected):
        on_hub = ", or set model.revision to their commit" * model.is_on_hub
        raise InputError(
            f"The weights of model.path, {model.path}, are not those that this run was trained "
            f"from. Put those back{on_hub}, or start again with --fresh."
        )
    adapted = checkpoint.critic_base if "critic" in checkpoint.settings else ""
    if adapted and critic_base_of(config) not in ("", adapted):
        raise InputError(
            f"The weights of {config.of_critic.model.path} are not those that the critic's adapter "
            "was trained on. Put those back, or start again with --fresh."
        )
    if needs_initial and first_adapter_of(model) != checkpoint.first_adapter:
        raise InputError(
            f"The adapter to start from, {model.adapter or 'none'}, is not the one that this run "
            "began with. Put that back, or start again with --fresh."
        )


def load_user_code(config: Config) -> None:
    """Raises InputError if the code or a model that a step needs is no longer there."""
    learner = config.learner
    if config.has_critic and config.critic.path:
        inspect_model(ModelConfig.named(config.critic.path), "critic.path")
    if ":" in learner.loss:
        load(learner.loss, "learner.loss")
    if learner.reference_model:
        inspect_model(ModelConfig.named(learner.reference_model), "learner.reference_model")


def sampling_of(config: Config) -> dict[str, Any]:
    """The settings that rollout workers must share with the learner. Paths may differ."""
    settings = settings_of(config)
    keys = [("rollout", key) for key in FIXED["rollout"]]
    keys += [("model", "chat_template"), ("model", "chat_template_kwargs")]
    shared = {f"{section}.{key}": settings[section][key] for section, key in keys}
    # Workers filter no group for a critic.
    built_in = "gae" if config.has_critic else "a built-in"
    return shared | {
        "learner.advantage": own_function(config.learner) or built_in,
        "learner.score_centering": config.learner.score_centering,
        "model.images": bool(config.model.images),
        "teacher.url": "set" if config.teacher.url else "not set",
        "teacher.sources": {
            source: "taught" if own["url"] else "not taught"
            for source, own in config.teacher.sources.items()
            if bool(own.get("url", config.teacher.url)) != bool(config.teacher.url)
        },
    }


def _moved_together(section: str, before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the section's model lies where it did, as seen from the run folder."""
    old, new = (
        each[section]["path"] and os.path.relpath(each[section]["path"], each["run"]["dir"])
        for each in (before, now)
    )
    return old == new


def for_replay(config: Config, checkpoint: Checkpoint) -> Config:
    """The config under which a step computes what it did before, on today's machines."""
    mechanics = {key: getattr(config.learner, key) for key in _MECHANICS}
    learner = msgspec.convert(checkpoint.settings["learner"] | mechanics, LearnerConfig)
    critic = msgspec.convert(checkpoint.settings.get("critic", {}), CriticConfig)
    if config.has_critic:
        critic = replace(critic, path=config.critic.path)  # It may have moved with the run.
    return replace(config, learner=learner, critic=critic)


Ending = Literal["finished", "stopped", "already finished"]


class Finished(msgspec.Struct):
    """The content of the run folder's `finished` file, which may also be empty, as under SFT."""

    epochs_used_up: int = 0
    """`data.epochs`, if no task was left."""
    retiring_rule: str = ""
    """Under another rule, retired prompts may have tasks left."""


async def mark_finished(config: Config, store: Store) -> None:
    tasks = await count_tasks(store, await store.counters())
    is_used_up = tasks.closed and not (tasks.waiting or tasks.leased or tasks.logged)
    finished = Finished(config.data.epochs if is_used_up else 0, retiring_rule(config))
    write_atomically(config.run_folder.finished, msgspec.json.encode(finished))


async def has_finished(config: Config, store: Store) -> bool:
    """As Redis says, or as the run folder does if this Redis has never seen the learner."""
    counters = await store.counters()
    if "incarnation" in counters:
        return bool(counters.get("finished"))
    return config.run_folder.finished.exists()


async def reopen(run: RunFolder, store: Store) -> None:
    """Marks a finished run as having more to do."""
    await Backlog(store).reopen()
    run.finished.unlink(missing_ok=True)


def has_reached_its_steps(config: Config) -> bool:
    """Whether it finished at `run.steps` or later, with nothing left to write."""
    return 0 < (config.run.steps or 0) <= _finished_step(config)


def has_used_up(config: Config, data: Spool) -> bool:
    """Whether it finished with no task left, and this data brings none."""
    run = config.run_folder
    if not _finished_step(config) or not (inputs := read_inputs(run)):
        return False
    finished = msgspec.json.decode(run.finished.read_bytes() or b"{}", type=Finished)
    has_new_reward = config.curriculum.retire_at and inputs.differs_from(config)
    if has_new_reward or finished.retiring_rule not in ("", retiring_rule(config)):
        return False  # Retired prompts may come back.
    return data.ids() <= inputs.rows and config.data.epochs <= finished.epochs_used_up


def _finished_step(config: Config) -> int:
    """The step at which the run finished, with its model written and evaluated, or else 0."""
    run = config.run_folder
    checkpoint = Checkpoints(run).latest()
    if not (checkpoint and run.finished.exists() and run.model.is_dir() and run.history.exists()):
        return 0
    refuse_changes(config, checkpoint)
    evaluated = {line["step"] for line in read_lines(run.evaluations)}
    return checkpoint.step if checkpoint.step in evaluated or not config.data.eval else 0


class OriginSteering(msgspec.Struct):
    """The drops and repeats that a branch takes over from the run that it began in."""

    dropped: set[str]
    repeats: dict[str, int]
    """By row of `data.train`, its epochs beyond `data.epochs`."""

    def write(self, run: RunFolder) -> None:
        write_atomically(run.origin_steering, msgspec.json.encode(self))


async def steer_as_origin(config: Config, store: Store) -> None:
    """Applies a branch's `OriginSteering` to its filled queue. Doing it twice changes nothing."""
    file = config.run_folder.origin_steering
    if not file.exists():
        return
    try:
        carried = msgspec.json.decode(file.read_bytes(), type=OriginSteering)
    except msgspec.DecodeError as error:
        raise InputError(f"{file} is damaged: {error}. Remove it to resume.") from None
    steering, by_missing = Steering(store), defaultdict(list)
    epochs = await steering.epochs()
    for row_id in sorted(epochs.keys() & carried.repeats):
        by_missing[config.data.epochs + carried.repeats[row_id] - epochs[row_id]].append(row_id)
    for missing, row_ids in by_missing.items():
        if missing > 0:
            await steering.repeat(row_ids, missing)
    await steering.withdraw(carried.dropped, "dropped")
