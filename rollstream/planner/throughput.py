"""The cost model: how many reply tokens a second the servers sample and the learner trains on.

It is an estimate, which no run on a GPU has checked. It takes every GPU for an H100 or H200, and
every server for vLLM. The constants marked "fitted" make it agree with the rates of vLLM alone and
of a learner alone, for one 1.5B model on one H200. The others are reasoned from the hardware.

It assumes that no group is filtered, and that rewards and tools take no time. Filtering, like
replies that are longer than assumed, calls for more servers than it plans.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollstream.common.mesh_rules import shard_count
from rollstream.common.model_files import ModelShape
from rollstream.learner.sync import transport_of
from rollstream.planner.hardware import GIB, Gpu
from rollstream.planner.memory import trained_parameters
from rollstream.schemas.config import Config, RolloutConfig

# What one GPU reaches in a second: FLOP (fitted), and bytes read from its own memory.
FLOPS = 400e12
MEMORY_BANDWIDTH = 2.7e12
# The speed of a learner that is not compiled, as a share of one that is (fitted).
EAGER_SPEED = 0.7
# Bytes a second between the GPUs of a machine, to or from host memory, and between machines.
NVLINK, PCIE, NETWORK = 200e9, 20e9, 50e9
# Seconds in a server's step: for a layer's kernels to start, and for an all-reduce to begin.
LAYER_LATENCY, ALL_REDUCE_LATENCY = 50e-6, 20e-6
# Seconds that sampling takes on the GPU for one logit, and a server's CPU for one token (fitted).
LOGIT_SECONDS, CPU_SECONDS = 64e-12, 95e-6

ASSUMED_PROMPT = 256
ASSUMED_SHARE_OF_LIMIT = 1 / 4


class Lengths(NamedTuple):
    """The assumed lengths, in tokens. The replies of an episode count as one."""

    prompt: int
    reply: int
    """The mean length of a reply."""
    longest_reply: int

    @classmethod
    def assumed(cls, rollout: RolloutConfig, longest: int) -> "Lengths":
        limit = rollout.most_sampled(longest)
        reply = max(1, round(ASSUMED_SHARE_OF_LIMIT * limit))
        return cls(min(ASSUMED_PROMPT, longest - reply), reply, limit)

    @property
    def context(self) -> int:
        """What the average token attends to: with exponential lengths, a whole mean reply."""
        return self.prompt + self.reply


class ServerSet(NamedTuple):
    """The servers that share one GPU, or with tensor parallelism one set of GPUs."""

    replicas: int
    sequences: int
    """The most sequences that each generates at once, as its cache and its flags allow."""
    cache_read: int
    """Bytes of the cache that one sequence takes, and so reads in each step, on each GPU."""
    beside_learner: bool = False


class Throughput(NamedTuple):
    """Reply tokens a second that each side could do. None for a side that is not in the plan."""

    servers: float | None
    learner: float | None
    in_turn: bool = False
    """Each side waits while the other works, as with `learner.run_ahead = 0`."""

    @property
    def tokens_per_second(self) -> float:
        rates = [rate for rate in (self.servers, self.learner) if rate]
        return 1 / sum(1 / rate for rate in rates) if self.in_turn else min(rates)

    @property
    def limit(self) -> str:
        if self.servers and (not self.learner or self.servers < self.learner):
            return "servers"
        return "learner"


def in_flight(config: Config, machines: int) -> int:
    """The most sequences that may be admitted at once. Each machine has rollout workers."""
    rollout = config.rollout
    groups = min(config.learner.window, machines * rollout.workers * rollout.concurrency)
    return groups * rollout.group_size


@dataclass(frozen=True)
class CostModel:
    config: Config
    model: ModelShape
    lengths: Lengths
    gpu: Gpu
    machines: int = 1
    """The number of machines in the whole run."""
    critic: ModelShape | None = None

    def throughput(self, learner_gpus: int, sets: Counter[ServerSet]) -> Throughput:
        """The rates of the learner's GPUs and of the servers, on all machines together."""
        learner = self.learner_rate(learner_gpus) if learner_gpus else None
        if not sets:
            return Throughput(None, learner)
        in_turn = not self.config.learner.batches_ahead
        replicas = sum(each.replicas * count for each, count in sets.items())
        batch = self._generating / replicas
        sampled, learner_share = 0.0, 1.0
        for each, count in sets.items():
            rate, busy = self.sampling_rate(each, min(batch, each.sequences))
            if learner and each.beside_learner and not in_turn:
                # A GPU gives equal time to each process with work, and none to one that waits.
                learner_share = min(learner_share, max(1 / (each.replicas + 1), 1 - busy))
                fair_rate = rate / busy * each.replicas / (each.replicas + 1)
                balanced_rate = 1 / (busy / rate + sets.total() / learner)
                rate = min(rate, max(fair_rate, balanced_rate))
            sampled += count * rate
        seconds = self._step_tokens / sampled + self._pause_seconds(replicas, learner_gpus)
        if in_turn:
            # The batch waits for its longest reply, which ends alone.
            seconds += self.lengths.longest_reply * self._decode_seconds(1, 0)
        return Throughput(self._step_tokens / seconds, learner and learner * learner_share, in_turn)

    def sampling_rate(self, servers: ServerSet, batch: float) -> tuple[float, float]:
        """Tokens a second with `batch` sequences on each replica, and the GPU's busy share.

        A replica's CPU works while its GPU does, and the replicas take turns on the GPU.
        """
        on_gpu = servers.replicas * self._decode_seconds(batch, servers.cache_read)
        seconds = max(on_gpu, batch * CPU_SECONDS)
        return servers.replicas * batch / seconds, on_gpu / seconds

    def learner_rate(self, gpus: int) -> float:
        """Reply tokens a second, with those GPUs to itself."""
        seconds = self._training_seconds(gpus)
        if self.critic:
            of_critic = replace(self, config=self.config.of_critic, model=self.critic)
            seconds += of_critic._training_seconds(gpus)
        return self._step_tokens / seconds

    def _training_seconds(self, gpus: int) -> float:
        """What a step takes for this one model."""
        settings, lengths = self.config.learner, self.lengths
        # A group's prompt goes through the model once.
        tokens = self._step_tokens + settings.groups_per_step * lengths.prompt
        on_a_gpu = max(tokens / gpus, lengths.longest_reply / settings.context_parallel)
        flops = FLOPS * (EAGER_SPEED if settings.compile is False else 1)
        # FSDP's traffic overlaps the computation.
        traffic = settings.passes_per_batch * self._fsdp_seconds(gpus)
        seconds = on_a_gpu * max(self.training_flop() / flops, traffic)
        if settings.offload_optimizer:
            # Both of AdamW's float32 moments come to the GPU and go back.
            moved = (
                16
                * trained_parameters(self.config.learner, self.model)
                / shard_count(settings, gpus)
            )
            seconds += settings.passes_per_batch * settings.updates_per_batch * moved / PCIE
        return seconds

    def training_flop(self) -> float:
        """The FLOP to train on one token: for each weight, 2 forward and 2 for each gradient."""
        model, settings = self.model, self.config.learner
        layers, head = 2 * self._layer_weights(1), 2 * model.logits * model.hidden
        in_window = min(self.lengths.context, model.window)
        full_layers = model.layers - model.linear_layers - model.sliding_layers
        attended = full_layers * self.lengths.context + model.sliding_layers * in_window
        attention = 4 * model.heads * model.head_size * attended
        backward = (1 if settings.lora_rank else 2) * (layers + head) + 2 * attention
        recomputed = settings.recomputed_layers(model.layers) / max(1, model.layers)
        forward = layers + head + attention
        each_pass = forward + backward + recomputed * (layers + attention)
        if model.has_head:
            each_pass += (bool(settings.kl_coef) + bool(settings.balance_coef)) * forward
        # A critic's values, like the old logprobs, take one forward pass before the first update.
        at_first = forward if settings.recompute_logprobs or not model.has_head else 0
        return max(1, at_first + settings.passes_per_batch * each_pass)

    def _decode_seconds(self, batch: float, cache_read: int) -> float:
        """What one replica's step takes on its GPUs."""
        model, size = self.model, self.config.model.value_bytes
        width, head = self.config.inference.tensor_parallel or 1, model.vocabulary * model.hidden
        reading = (self._layer_weights(batch) + head) * size / MEMORY_BANDWIDTH
        multiplying = 2 * batch * (self._layer_weights(1) + head) / FLOPS
        layer = LAYER_LATENCY
        if width > 1:
            layer += 2 * (ALL_REDUCE_LATENCY + 2 * batch * model.hidden * size / self._link)
        return (
            max(reading, multiplying) / width
            + batch * (cache_read / MEMORY_BANDWIDTH + model.vocabulary * LOGIT_SECONDS)
            + max(1, model.layers) * layer
        )

    def _layer_weights(self, tokens: float) -> float:
        """The layers' weights that so many tokens use between them: of experts, only some."""
        model = self.model
        unused = (1 - model.active_experts / model.experts) ** tokens if model.experts else 0
        return model.layers * (model.layer_parameters - unused * model.expert_parameters)

    def _pause_seconds(self, replicas: int, learner_gpus: int) -> float:
        """Servers stand still in each step while they load the weights."""
        size = trained_parameters(self.config.learner, self.model) * self.config.model.value_bytes
        if not transport_of(self.config).uses_nccl:
            return size / PCIE
        # Every server's copy leaves from the same GPU.
        is_local = learner_gpus and self.machines == 1
        return size / PCIE + replicas * size / (self._link if is_local else NETWORK)

    def _fsdp_seconds(self, gpus: int) -> float:
        """FSDP's traffic for one token. A micro-batch gathers twice and sums float32 gradients."""
        model, settings = self.model, self.config.learner
        if gpus == 1:
            return 0
        staying = model.layers * model.expert_parameters * (1 - 1 / settings.expert_parallel)
        gathered = max(0, model.parameters - staying)
        summed = min(gathered, trained_parameters(self.config.learner, model))
        moved = 2 * gathered * self.config.model.value_bytes + 4 * summed
        link = self._link if settings.nodes == 1 or settings.replicate else NETWORK
        return moved / link * settings.context_parallel / settings.pack_tokens

    @property
    def _link(self) -> float:
        """Bytes a second between a machine's GPUs. Smaller cards are taken to have no NVLink."""
        return NVLINK if self.gpu.memory >= 70 * GIB else PCIE

    @property
    def _step_tokens(self) -> int:
        config = self.config
        return config.learner.groups_per_step * config.rollout.group_size * self.lengths.reply

    @property
    def _generating(self) -> int:
        """The sequences in flight, less the batch that the learner has."""
        settings = self.config.learner
        groups = max(1, settings.batches_ahead) * settings.groups_per_step
        return min(groups * self.config.rollout.group_size, in_flight(self.config, self.machines))
