"""Resolves a config for this machine or for imagined ones, and says whether the run may start."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rollstream.common.model_files import ModelShape, inspect_model
from rollstream.launch.cores import usable_cores
from rollstream.planner import Gpu, Host, Placement, place, report, visible_gpus
from rollstream.planner.choice import (
    CORES_PER_REPLICA,
    MOST_REPLICAS_ON_A_GPU,
    MeshError,
    without_learner,
)
from rollstream.planner.memory import checkpoint_bytes
from rollstream.planner.report import Remedies
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.errors import InputError
from rollstream.state.base_model import with_images_decided

log = logging.getLogger(__name__)


@dataclass
class Plan:
    """A user's config with the hardware to run it on. `placement.config` is the resolved one.

    It reads no more of a model than its config.json.
    """

    config: Config
    gpus: list[Gpu]
    """The GPUs of one machine. `cores` and `host` also describe one machine."""
    cores: int
    learns: bool = True
    host: Host = field(default_factory=Host)
    nodes: int = 0
    """The run's machines. By default, the learner's."""
    servers_elsewhere: int = 0
    """The servers on further machines, to which the syncer also sends weights."""

    def __post_init__(self) -> None:
        self.config = with_images_decided(self.config)
        self.nodes = self.nodes or (self.config.learner.nodes if self.learns else 1)

    @classmethod
    def here(cls, config: Config, *, nodes: int = 0, servers_elsewhere: int = 0) -> "Plan":
        """For this machine, or for `nodes` like it."""
        gpus, cores = visible_gpus(), usable_cores()
        return cls(config, gpus, cores, True, Host.here(), nodes, servers_elsewhere)

    @classmethod
    def imagined(
        cls, config: Config, count: int, memory: int, nodes: int = 0, host_memory: int | None = None
    ) -> "Plan":
        """For `nodes` machines, each with `count` GPUs, vLLM and enough cores."""
        if config.inference.engine == "auto":
            config = config.with_inference(engine="vllm")
        gpus = [Gpu(index, memory) for index in range(count)]
        cores = count * MOST_REPLICAS_ON_A_GPU * CORES_PER_REPLICA
        return cls(config, gpus, cores, host=Host(host_memory), nodes=nodes)

    @cached_property
    def placement(self) -> Placement:
        return self._place(self.config, self.gpus, self.nodes)

    @property
    def is_refused(self) -> bool:
        return self.config.run.check_memory and not self.placement.fits

    @property
    def is_accepted(self) -> bool:
        """Whether the run fits, and these GPUs suit the learner's mesh."""
        try:
            return not self.is_refused
        except MeshError:
            return False

    def description(self) -> str:
        model, _, critic = self._shapes
        return report.describe(self.placement, self.gpus, model, self.nodes, critic)

    def checkpoint_bytes(self) -> int:
        model, _, critic = self._shapes
        return checkpoint_bytes(self.placement.config, model, critic)

    def figures(self) -> dict[str, Any]:
        return report.figures(self.placement, self.gpus, self.nodes, self._shapes[0])

    def refusal(self) -> str:
        return self._remedies.refusal()

    def faster(self) -> report.Overrides:
        return self._remedies.faster()

    def accepted(self) -> Placement:
        if self.is_refused:
            raise InputError(self.refusal())
        if not self.placement.fits:
            log.warning("%s", report.shortfall(self.placement))
        return self.placement

    def for_serving_alone(self) -> "Plan":
        """The same GPUs with no room kept for a learner."""
        return Plan(without_learner(self.config), self.gpus, self.cores, False, self.host)

    @property
    def _remedies(self) -> Remedies:
        return Remedies(self.placement, self.config, self.gpus, self.nodes, self._place)

    def _place(self, config: Config, gpus: list[Gpu], nodes: int) -> Placement:
        model, reference, critic = self._shapes
        return place(
            config,
            model,
            gpus,
            self.cores,
            learns=self.learns,
            reference=reference,
            critic=critic,
            host=self.host,
            nodes=nodes,
            servers_elsewhere=self.servers_elsewhere,
        )

    @cached_property
    def _shapes(self) -> tuple[ModelShape, ModelShape | None, ModelShape | None]:
        """Those of the model, and of a reference model and a critic that are other models."""
        config = self.config

        def other(path: str, key: str) -> ModelShape | None:
            is_needed = path and self.gpus and self.learns
            return inspect_model(ModelConfig.named(path), key) if is_needed else None

        return (
            inspect_model(config.model),
            other(config.learner.reference_model, "learner.reference_model"),
            other(config.critic.path if config.has_critic else "", "critic.path"),
        )


def plan(config: Config, servers_elsewhere: int = 0) -> Placement:
    return Plan.here(config, servers_elsewhere=servers_elsewhere).accepted()


def plan_serving(config: Config, gpus: list[Gpu], cores: int) -> Placement:
    """The placement for `serve`, which cannot know if a learner will start on its machine."""
    # Servers with GPUs of their own, open to the network, keep no room for a learner unless told.
    is_remote = bool(config.inference.gpus) and not config.inference.on_loopback
    whole = Plan(config, gpus, cores, learns=not is_remote, host=Host.here())
    with suppress(MeshError):
        # The learner checks its own host memory, since its container may have other limits.
        if whole.placement.learner_gpus and not whole.placement.excess:
            return whole.placement
    return (whole if whole.is_accepted else whole.for_serving_alone()).accepted()
