"""Warnings before a run starts: of settings that have no effect, and of ones seldom meant."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

import msgspec

from rollstream.pipeline.sources import source_name
from rollstream.rollout.rewards.built_in import Length
from rollstream.schemas.config import SETTINGS, Config, InferenceConfig, Setting
from rollstream.schemas.config.section import IdleWhile, IgnoredBy, RunKind


def concerns(config: Config) -> Iterable[str]:
    """Settings that are allowed but seldom meant, each with its reason."""
    if config.rollout.limits_vocabulary and not config.rollout.sampling_masks:
        yield (
            "rollout.top_p and rollout.top_k renormalise the sampler's logprobs over the kept "
            "tokens. Without rollout.sampling_masks the learner's cover the whole vocabulary, so "
            "importance ratios will be biased below 1, and logprob_gap will show it."
        )
    if config.learner.batches_ahead < config.learner.run_ahead:
        yield (
            "learner.run_ahead is above learner.max_staleness, so generation runs only "
            f"{config.learner.batches_ahead} batches ahead, and the learner waits for slow groups."
        )
    if config.learner.recompute_logprobs and config.learner.batches_ahead:
        other = ', or use the loss "decoupled_ppo" without it' * (
            config.learner.loss != "decoupled_ppo"
        )
        yield (
            "With learner.recompute_logprobs, nothing corrects for stale rollouts. Set "
            f"learner.run_ahead to 0, or turn it off{other}."
        )
    if config.learner.score_centering and config.learner.loss in ("dppo", "ppo", "gspo"):
        yield (
            "learner.score_centering undoes much of the clipping of the loss "
            f'"{config.learner.loss}", which may then collapse. Use "reinforce" with it.'
        )
    if config.model.float32_head:
        yield from _float32_head(config.inference)
    yield from idle_settings(config)
    yield from _advantages(config)
    yield from _without_reward(config)
    yield from _length_out_of_reach(config)
    data = config.data
    known = {source_name(source) for source in data.train + data.eval}
    named = set(data.weights).union(*(part.sources for part in config.reward.parts.values()))
    named = named.union(*config.source_tables.values())
    # No error, since `enqueue` may yet bring a source of this name.
    for name in sorted(named - known) if data.train else ():
        yield f"No source is named {name!r}. The sources are: {', '.join(sorted(known))}."
    for name in sorted(config.eval.sources.keys() & known - set(map(source_name, data.eval))):
        yield f"eval.sources.{name} has no effect, since that source is not in data.eval."
    for source in set(data.train) & set(data.eval):
        yield f"{source} is in both data.train and data.eval, so it is not held out."


def _float32_head(inference: InferenceConfig) -> Iterable[str]:
    arguments = " ".join(inference.args).replace("_", "-")
    if "--hf-overrides" in arguments and "head-dtype" not in arguments:
        yield (
            "--hf-overrides in inference.args replaces the one that model.float32_head sets. "
            'Add "head_dtype": "float32" to yours.'
        )
    if inference.urls:
        yield (
            "model.float32_head does not reach the servers at inference.urls. Start them with "
            """--hf-overrides '{"head_dtype": "float32"}'."""
        )


def _without_reward(config: Config) -> Iterable[str]:
    if config.rollout.has_turns:
        return
    learner, is_none = config.learner, config.reward.fn == "none"
    has_own_code = ":" in learner.loss or ":" in learner.advantage

    def unrewarded(sources: list[str]) -> list[str]:
        return sorted({x for x in map(source_name, sources) if is_none or config.only_distils(x)})

    # With no data, the rows that `enqueue` brings are of a source that has no name yet.
    trained = unrewarded(config.data.train) or [""] * is_none
    untaught = [x for x in trained if not (config.teacher.of(x).url and learner.teacher_coef)]
    if untaught and not has_own_code:
        rows = ", ".join(untaught) or "the data"
        yield f"With no reward, and no teacher that has any weight, {rows} has nothing to learn."
    if held_out := unrewarded(config.data.eval):
        yield (
            f"With no reward, all of {', '.join(held_out)} in data.eval will score 0. To measure a "
            "reward and not train on it, write fn = { math = { weight = 0 } }."
        )


def _length_out_of_reach(config: Config) -> Iterable[str]:
    context = config.model.max_length
    if not context or config.rollout.has_turns:
        return
    for name, part in config.reward.parts.items():
        if part.fn != "length":
            continue
        scored = [config.rollout.of(source) for source in part.sources] or config.rollout.variants
        limit = min(each.max_tokens for each in scored)
        try:
            penalty = msgspec.convert({"limit": limit} | part.kwargs, Length)
        except msgspec.ValidationError:
            continue  # Loading the reward says what is wrong.
        if not penalty(context):
            yield (
                f'The reward "{name}" is always 0: its penalty starts past model.max_length = '
                f"{context}. Lower rollout.max_tokens, or the part's own limit or start."
            )


def _advantages(config: Config) -> Iterable[str]:
    learner, is_own = config.learner, ":" in config.learner.advantage
    single_turn = not config.rollout.has_turns
    sources = list(map(source_name, config.data.train)) or [""]
    is_taught = all(config.teacher.of(source).url for source in sources)
    if config.rollout.group_size == 1 and not (is_own or is_taught or config.has_critic):
        yield "rollout.group_size is 1. A reply with nothing to compare it to has advantage 0."
    if learner.advantage == "per_turn" and single_turn:
        yield 'learner.advantage "per_turn" is the same as "dr_grpo" in episodes of one turn.'
    parts = [*config.reward.parts, *([] if single_turn else ["workflow"])]
    # A part's own details, which only its results show, are named PART/KEY.
    is_part = any(f"{learner.filter_by}/".startswith(f"{name}/") for name in parts)
    if learner.filter_by and learner.filter_zero_variance and not is_part:
        yield (
            f"learner.filter_by is {learner.filter_by!r}, but the reward's parts are: "
            f"{', '.join(parts)}. Groups will be filtered by their whole reward."
        )


def idle_settings(config: Config, command: RunKind = "train") -> Iterator[str]:
    """Warnings of settings that differ from their defaults and have no effect.

    The marks on a setting's declaration, `IgnoredBy` and `IdleWhile`, say when that is so.
    """
    defaults = Config()
    idle: dict[str, list[str]] = defaultdict(list)
    variants = [config.for_source(name) for name in ("", *chain(*config.source_tables.values()))]
    for key, setting in SETTINGS.items():
        if attrgetter(key)(config) == attrgetter(key)(defaults):
            continue
        section, name = key.split(".")
        if all(reasons := [_why_idle(setting, each, command) for each in variants]):
            idle[reasons[0]].append(key)
        elif name == "sources":
            for source, table in config.source_tables[section].items():
                for own in table:
                    setting = SETTINGS[f"{section}.{own}"]
                    if reason := _why_idle(setting, config.for_source(source), command):
                        idle[reason].append(f"{key}.{source}.{own}")
    for reason, keys in idle.items():
        yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect {reason}."


def _why_idle(setting: Setting, config: Config, command: RunKind) -> str:
    ignoring = [mark.commands for mark in setting.marks if isinstance(mark, IgnoredBy)]
    if ignoring and command in ignoring[-1]:
        return f"in `{command}`"
    # Tinker's clients choose their own LoRA rank, so the conditions of `[learner]` do not apply.
    if command == "tinker" and ignoring:
        return ""
    reasons = (x.reason for x in setting.marks if isinstance(x, IdleWhile) and x.holds(config))
    return next((f"while {reason}" for reason in reasons), "")
