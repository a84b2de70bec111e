"""A placement in words and figures, and the changes that would make it fit or run faster."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec

from rollstream.common.model_files import ModelShape
from rollstream.learner.sync import transport_of
from rollstream.planner.choice import spread_over
from rollstream.planner.fitting import Placement, named
from rollstream.planner.hardware import GIB, Gpu, shared
from rollstream.planner.memory import (
    ServerMemory,
    checkpoint_bytes,
    micro_batch_tokens,
    trained_parameters,
)
from rollstream.planner.throughput import Lengths, in_flight
from rollstream.schemas.config import Config, with_settings
from rollstream.schemas.errors import InputError
from rollstream.state.checkpoints import LATEST_KEPT
from rollstream.state.room import SPARE_SHARE

Overrides = dict[str, Any]

# The keys that are chosen unless they are set, with their unset values.
CHOSEN: Overrides = {
    "learner.activation_checkpointing": None,
    "learner.offload_optimizer": None,
    "learner.replicate": None,
    "learner.gpus": [],
    "learner.ranks": None,
    "inference.gpus": [],
    "inference.replicas": None,
    "inference.tensor_parallel": None,
}
# More GPUs than this come as further machines, over which a run is laid out differently.
GPUS_IN_A_MACHINE = 8
_LORA: Overrides = {"learner.lora_rank": 16}


def settings(placement: Placement, gpus: list[Gpu]) -> Overrides:
    """What was decided, as `--set` takes it."""
    config, position = placement.config, {gpu: i for i, gpu in enumerate(gpus)}
    serving = placement.serving or placement
    keys = ("model.dtype", *CHOSEN, "inference.engine", "inference.transport")
    decided = {key: attrgetter(key)(config) for key in keys} | {
        "learner.gpus": [position[gpu] for gpu in placement.learner_gpus],
        "inference.gpus": [position[gpu] for gpu in serving.server_gpus],
        "inference.replicas": len(serving.replicas),
        "inference.tensor_parallel": serving.config.inference.tensor_parallel,
    }
    if config.learner.nodes == 1:
        del decided["learner.replicate"]
    flags = {tuple(replica.memory_flags) for replica in serving.replicas}
    if len(flags) == 1 and config.inference.engine == "vllm":
        decided["inference.args"] = list(flags.pop())
    return decided


def figures(placement: Placement, gpus: list[Gpu], nodes: int, model: ModelShape) -> dict[str, Any]:
    """What `plan --json` prints."""
    machines, speed = _machines(placement, nodes), placement.throughput
    return {
        "fits": placement.fits,
        "nodes": nodes,
        "gpus": len(gpus),
        "gib": [_gib(sum(each.memory.get(gpu, {}).values())) for each in machines for gpu in gpus],
        "host_gib": [_gib(sum(each.host_memory.values())) for each in machines],
        "shm_gib": _gib(shared(placement.host_memory)),
        "tokens_per_second": speed and _roughly(speed.tokens_per_second),
        "limit": speed and speed.limit,
        "server_tokens_per_second": speed and speed.servers and _roughly(speed.servers),
        "learner_tokens_per_second": speed and speed.learner and _roughly(speed.learner),
        "cached_sequences": _cached(machines, model, placement.longest),
        "sequences_in_flight": in_flight(placement.config, nodes),
        "settings": settings(placement, gpus),
    }


def describe(
    placement: Placement,
    gpus: list[Gpu],
    model: ModelShape,
    nodes: int = 1,
    critic: ModelShape | None = None,
) -> str:
    toml = "\n".join(as_toml(settings(placement, gpus)))
    if not gpus:
        advice = "No GPU is visible. To plan for some, add --gpus N --gpu-memory GIB."
        return f"{placement}\n\n{advice}\n\n{toml}"
    learning = placement.config.learner.nodes
    cluster = f"One machine with {counted(len(gpus), 'GPU')}."
    if nodes > 1:
        roles = f"{learning} for the learner, and {nodes - learning} for servers"
        cluster = (
            f"{nodes} machines with {counted(len(gpus), 'GPU')} each, {nodes * len(gpus)} in all: "
            f"{roles if placement.serving else 'the learner is on all of them'}."
        )
    paragraphs = [[cluster, str(placement)], _speed(placement, nodes, model)]
    memory = [*_memory(placement, gpus), *_learner_notes(placement, model, critic)]
    if placement.serving:
        paragraphs.append(["On each of the learner's machines:", *memory])
        paragraphs.append(["On each of the servers' machines:", *_memory(placement.serving, gpus)])
    else:
        paragraphs.append(memory)
    return "\n\n".join([*("\n".join(lines) for lines in paragraphs if lines), toml])


def _speed(placement: Placement, nodes: int, model: ModelShape) -> list[str]:
    if not (speed := placement.throughput):
        return []
    lengths = Lengths.assumed(placement.config.rollout, placement.longest)
    lines = [
        f"Expected: {_roughly(speed.tokens_per_second):,} reply tokens/s, limited by the "
        f"{speed.limit}."
    ]
    if speed.servers and speed.learner:
        lines.append(
            f"The servers could sample {_roughly(speed.servers):,}, and the learner train on "
            f"{_roughly(speed.learner):,}{', but they take turns' if speed.in_turn else ''}."
        )
    lines.append(
        f"This is an estimate, which no run on a GPU has checked. It assumes H100s, vLLM, no "
        f"filtered groups, prompts of {lengths.prompt:,} tokens and replies of {lengths.reply:,}."
    )
    if speed.servers:
        machines = _machines(placement, nodes)
        lines.append(
            f"The caches hold {_cached(machines, model, placement.longest):,} sequences of "
            f"{placement.longest:,} tokens, or {_cached(machines, model, lengths.context):,} of "
            f"{lengths.context:,}. Up to {in_flight(placement.config, nodes):,} are in flight."
        )
    return lines


def _memory(placement: Placement, gpus: list[Gpu]) -> list[str]:
    alike: dict[tuple[Any, ...], list[Gpu]] = {}
    for gpu in gpus:
        alike.setdefault((gpu.memory, *placement.memory.get(gpu, {}).items()), []).append(gpu)
    lines = []
    for (memory, *parts), group in alike.items():
        used, usable = sum(size for _, size in parts), group[0].usable
        lines.append(
            f"{named(group)}: {used / GIB:.1f} GiB of {usable / GIB:.1f} usable "
            f"({memory / GIB:.4g} in all)"
        )
        lines += [f"{size / GIB:8.1f}  {name}" for name, size in parts]
    host, on_host = placement.host, placement.host_memory
    if on_host:
        limit = f" of {_gib(host.memory)}" if host.memory else ", not checked without --host-memory"
        if host.shared_memory and shared(on_host):
            limit += f" (/dev/shm holds {_gib(host.shared_memory)})"
        lines.append(f"Host memory: {_gib(sum(on_host.values()))} GiB{limit}")
        lines += [f"{size / GIB:8.1f}  {name}" for name, size in on_host.items()]
    return lines


def _learner_notes(placement: Placement, model: ModelShape, critic: ModelShape | None) -> list[str]:
    if not placement.learner_gpus:
        return []
    config, longest = placement.config, placement.longest
    lines = [
        f"Activations are for {micro_batch_tokens(config.learner, longest):,} tokens at once, and "
        f"sequences of up to {longest:,}. learner.pack_tokens and model.max_length set these."
    ]
    if (ranks := config.learner.context_parallel) > 1:
        lines.append(f"Each of {ranks} context ranks has its part of those tokens.")
    if config.learner.replay_routing:
        size = model.layers * model.active_experts * (1 if model.experts <= 256 else 2)
        lines.append(f"Each token's experts take {size} bytes of the log, in Redis.")
    snapshot = trained_parameters(config.learner, model) * config.model.value_bytes
    for name, size in transport_of(config).disk_space(snapshot).items():
        lines.append(f"Run folder: about {_gib(size)} GiB for {name}.")
    size, keep = checkpoint_bytes(config, model, critic), config.learner.keep_checkpoints
    latest = keep or LATEST_KEPT
    older = "" if keep else f" Older ones take at most {SPARE_SHARE:.0%} of the room that is left."
    lines.append(
        f"Run folder: about {_gib((latest + 1) * size)} GiB for the latest "
        f"{counted(latest, 'checkpoint')} and the next, at {_gib(size)} each.{older}"
    )
    return lines


def shortfall(placement: Placement) -> str:
    """Why a placement does not fit."""
    lacks = _lacks(placement) + (_lacks(placement.serving) if placement.serving else [])
    return " ".join([f"By estimate, {placement.config.model.path} does not fit.", *lacks])


def _lacks(placement: Placement) -> list[str]:
    host, on_host, lacks = placement.host, placement.host_memory, []
    if placement.excess:
        fullest = max(placement.memory, key=placement.excess_on)
        parts = placement.memory[fullest]
        lacks.append(
            f"At best GPU {fullest.index} needs {_gib(sum(parts.values()))} GiB, and "
            f"{_gib(fullest.usable)} are usable. The largest parts: {_largest(parts)}."
        )
    if host.memory and placement.host_excess:
        lacks.append(
            f"It needs {_gib(sum(on_host.values()))} GiB of host memory, and may use "
            f"{_gib(host.memory)}. The largest parts: {_largest(on_host)}."
        )
    if host.shared_memory and host.shared_excess(on_host):
        lacks.append(
            f"It needs {shared(on_host) / GIB:.3g} GiB in /dev/shm, which holds "
            f"{host.shared_memory / GIB:.3g}. In a container, that is shm_size."
        )
    return lacks


def _largest(parts: dict[str, int]) -> str:
    by_size = sorted(parts, key=parts.__getitem__, reverse=True)
    return ", ".join(f"{name} {_gib(parts[name])}" for name in by_size[:4])


def _machines(placement: Placement, nodes: int) -> list[Placement]:
    """Each machine's own placement."""
    learning = min(nodes, placement.config.learner.nodes)
    return [placement] * learning + [placement.serving or placement] * (nodes - learning)


def _cached(machines: list[Placement], model: ModelShape, tokens: int) -> int:
    """The sequences of this length that the caches of all servers on GPUs hold at once."""
    return sum(
        replica.estimated_cache
        // ServerMemory(machine.config, model, len(replica.gpus)).sequence(tokens)
        for machine in machines
        for replica in machine.replicas
        if replica.gpus
    )


def _gib(size: int) -> float:
    return round(size / GIB, 1)


def _roughly(rate: float) -> int:
    return round(float(f"{rate:.3g}"))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def as_toml(values: Overrides) -> list[str]:
    return [f"{key} = {msgspec.json.encode(value).decode()}" for key, value in values.items()]


@dataclass(frozen=True)
class Remedies:
    """Finds changes to suggest, and tries each before it names it.

    `placement` is the best for `config` on `nodes` machines with these `gpus`.
    """

    placement: Placement
    config: Config
    gpus: list[Gpu]
    nodes: int
    place: Callable[[Config, list[Gpu], int], Placement]

    def refusal(self) -> str:
        """Says why the placement does not fit, and lists changes that would each make it fit."""
        found = (*self._in_settings(), *self._more_host_memory(), *self._more_gpus())
        remedies = [f"  - {remedy}" for remedy in found]
        advice = ["Each of these would fit:", *remedies] if remedies else ["Use larger GPUs."]
        override = "To start anyway, set run.check_memory = false."
        return "\n".join([shortfall(self.placement), *advice, override])

    def faster(self) -> Overrides:
        """Another number of machines for the learner, if that is clearly faster."""
        if not (self.placement.throughput and self.placement.throughput.servers):
            return {}
        best, fastest = {}, 1.1 * self.placement.throughput.tokens_per_second
        for changes in self._other_learner_nodes():
            other = self._fitting(changes, self.gpus, self.nodes)
            speed = other and other.throughput
            if speed and speed.servers and speed.tokens_per_second > fastest:
                best, fastest = changes, speed.tokens_per_second
        return best

    def _fitting(self, changes: Overrides, gpus: list[Gpu], nodes: int) -> Placement | None:
        try:
            placement = self.place(with_settings(self.config, changes), gpus, nodes)
        except InputError:
            return None
        return placement if placement.fits else None

    def _first(self, ladder: list[Overrides]) -> Overrides:
        return next((each for each in ladder if self._fitting(each, self.gpus, self.nodes)), {})

    def _in_settings(self) -> Iterator[str]:
        unset = self._unset()
        if unset and (keys := self._first([*({key: unset[key]} for key in unset), unset])):
            yield f"leave {', '.join(keys)} unset"
        if self.config.inference.args and self._first([{"inference.args": []}]):
            yield "leave the servers' memory out of inference.args"
        shorter = _shorter(self.placement.config)
        context, expert = (
            [{f"learner.{key}": ranks} for ranks in (2, 4, 8, 16)]
            for key in ("context_parallel", "expert_parallel")
        )
        for ladder in (
            self._other_learner_nodes(),
            context,
            expert,
            shorter,
            [{"inference.transport": "delta"}, {"inference.transport": "disk"}],
            [{"inference.sleep": True}],
            [_LORA, *(_LORA | x for x in shorter)],
        ):
            if changes := self._first(ladder):
                yield " and ".join(as_toml(changes))

    def _more_host_memory(self) -> Iterator[str]:
        machines = [self.placement, self.placement.serving or self.placement]
        if any(each.excess for each in machines):
            return
        needs = []
        if any(each.host_excess for each in machines):
            most = max(sum(each.host_memory.values()) for each in machines)
            needs.append(f"{math.ceil(most / GIB)} GiB of host memory")
        if self.placement.host.shared_excess(self.placement.host_memory):
            needs.append(f"{math.ceil(shared(self.placement.host_memory) / GIB)} GiB of /dev/shm")
        yield " and ".join(needs)

    def _more_gpus(self) -> Iterator[str]:
        """Suggests more GPUs in each machine or, if that is not enough, more machines."""
        # Only the keys that count GPUs stand in the way of using more.
        counts = {
            key: value
            for key, value in self._unset().items()
            if key.endswith(("gpus", "ranks", "replicas"))
        }
        unsetting = [f"{', '.join(counts)} unset"] if counts else []
        gpus = self.gpus
        for count in range(len(self.gpus) + 1, GPUS_IN_A_MACHINE + 1):
            gpus = [Gpu(index, self.gpus[0].memory) for index in range(count)]
            if self._fitting(counts, gpus, self.nodes):
                where = " in each machine" if self.nodes > 1 else ""
                yield ", with ".join([f"{count} such GPUs{where}", *unsetting])
                return
        learning = self.config.learner.nodes
        spare = max(self.nodes - learning, int(self.config.inference.starts_servers))
        for count in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64):
            changes = {"learner.nodes": count}
            if count + spare > self.nodes and self._fitting(counts | changes, gpus, count + spare):
                machines = f"{count + spare} machines with {len(gpus)} such GPUs each"
                yield f"{machines}, with {' and '.join([*as_toml(changes), *unsetting])}"
                return

    def _unset(self) -> Overrides:
        """Undoes those of the user's settings that would otherwise be chosen."""
        config = self.config
        unset = {key: value for key, value in CHOSEN.items() if attrgetter(key)(config) != value}
        # `replicas = 0` says that the servers run elsewhere.
        if not config.inference.starts_servers:
            unset.pop("inference.replicas", None)
        return unset

    def _other_learner_nodes(self) -> list[Overrides]:
        counts = [n for n in range(1, self.nodes + 1) if n != self.config.learner.nodes]
        return [{"learner.nodes": count} for count in spread_over(counts)]


def _shorter(config: Config) -> list[Overrides]:
    """Ever smaller micro-batches, down to where a reply of full length would be cut."""
    limits = {key: attrgetter(key)(config) for key in ("model.max_length", "learner.pack_tokens")}
    reply = max(each.max_tokens for each in config.rollout.variants)
    return [
        {key: tokens for key, limit in limits.items() if limit > tokens}
        for tokens in (2**power for power in range(17, 8, -1))
        if min(reply + 1, limits["model.max_length"]) <= tokens and tokens < max(limits.values())
    ]
