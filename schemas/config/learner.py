"""The `[learner]` section."""

from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from rollstream.schemas.config.section import (
    ALL_COMMANDS,
    NOT_TINKER,
    RL_ONLY,
    Count,
    IdleWhile,
    Natural,
    NonNegative,
    Positive,
    Section,
    anchor,
    anchor_model,
)

Beta = Annotated[float, Meta(ge=0, lt=1)]
UpToOne = Annotated[float, Meta(ge=0, le=1)]
FromOne = Annotated[float, Meta(ge=1, le=1e12)]

# Names the file through which one machine's ranks meet, in place of a TCP port.
STORE_VARIABLE = "ROLLSTREAM_RANK_STORE"
# Names the file with the key by which ranks sign their messages.
RANK_KEY_VARIABLE = "ROLLSTREAM_RANK_KEY_FILE"
# Lists, for each of the learner's GPUs, the bytes that a rank's tensors must leave to others.
ROOM_VARIABLE = "ROLLSTREAM_ROOM_OF_OTHERS"

ADVANTAGE_NAMES = ("grpo", "dr_grpo", "rloo", "per_turn", "gae")
LOSS_NAMES = (
    *("dppo", "ppo", "cispo", "gspo", "decoupled_ppo"),
    *("importance_sampling", "reinforce", "sft"),
)
DUAL_CLIP_LOSSES = ("ppo", "gspo", "decoupled_ppo")

NEEDS_NODES = IdleWhile("learner.nodes is 1", lambda config: config.learner.nodes == 1)
NEEDS_LORA = IdleWhile(
    "learner.lora_rank is 0",
    lambda config: (
        not (config.learner.lora_rank or (config.has_critic and config.critic.lora_rank))
    ),
)
NEEDS_IMAGES = IdleWhile("the model takes no images", lambda config: config.model.images is False)
NEEDS_TEACHER = IdleWhile("teacher.url is empty", lambda config: not config.teacher.url)
NEEDS_RL_LOSS = IdleWhile('learner.loss is "sft"', lambda config: config.learner.loss == "sft")
NEEDS_DECAY = IdleWhile(
    'learner.lr_schedule is "constant"', lambda config: config.learner.lr_schedule == "constant"
)
NEEDS_KL = IdleWhile(
    "learner.kl_coef is 0",
    lambda config: not (config.learner.kl_coef or ":" in config.learner.loss),
)
NEEDS_FILTER = IdleWhile(
    "learner.filter_zero_variance is false", lambda config: not config.learner.filter_zero_variance
)
NEEDS_PER_TURN = IdleWhile(
    'learner.advantage is not "per_turn"', lambda config: config.learner.advantage != "per_turn"
)
NOT_WITH_CRITIC = IdleWhile("a critic keeps every group", lambda config: config.has_critic)
NOT_WITH_TEACHER = IdleWhile("a teacher keeps every group", lambda config: config.teacher.url)
NEEDS_CLIPPING = IdleWhile(
    'learner.loss is "importance_sampling" or "reinforce"',
    lambda config: config.learner.loss in ("importance_sampling", "reinforce"),
)
NOT_WITH_CISPO = IdleWhile('learner.loss is "cispo"', lambda config: config.learner.loss == "cispo")


class LearnerConfig(Section, frozen=True):
    """How groups become new weights."""

    marks = (NOT_TINKER,)

    ranks: Annotated[Count | None, ALL_COMMANDS] = None
    """Processes on each machine. Default: one for each GPU, or 1."""
    gpus: Annotated[list[Natural], ALL_COMMANDS] = []
    """The learner's GPUs, counted among the visible ones. Default: planned."""
    nodes: Count = 1
    """Machines that the learner spans; each runs `rollstream learner`."""
    rendezvous: Annotated[str, NEEDS_NODES] = ""
    """`host:port` of the first learner machine, where the others meet it."""
    node_rank: Natural = 0
    """Which of the learner's machines this is. Machine 0 also runs the syncer."""
    timeout: Annotated[Positive, ALL_COMMANDS] = 600.0
    """Seconds that a rank waits for the others before the learner starts again."""
    replicate: Annotated[bool | None, NEEDS_NODES] = None
    """Give each machine a whole copy of the model. Default: planned."""
    context_parallel: Annotated[Count, ALL_COMMANDS] = 1
    """Ranks that share each sequence's tokens."""
    expert_parallel: Annotated[Count, ALL_COMMANDS] = 1
    """Ranks that share each layer's experts."""

    groups_per_step: Count = 32
    """Usable groups in a batch."""
    run_ahead: Natural = 4
    """Batches that generation may run ahead of the served weights. 0 is synchronous."""
    max_staleness: Natural | None = None
    """The learner waits for slow groups, so that no trained token is older. Default: no bound."""
    filter_zero_variance: bool = True
    """Leave a group whose rewards are all equal out of the batch."""
    filter_by: Annotated[str, RL_ONLY, NEEDS_FILTER, NOT_WITH_TEACHER, NOT_WITH_CRITIC] = ""
    """The part of the reward that this filter looks at. Default: the whole reward."""

    advantage: Annotated[str, RL_ONLY] = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `per_turn`, `gae`, or your own as `file.py:function`."""
    turn_discount: Annotated[UpToOne, RL_ONLY, NEEDS_PER_TURN] = 1.0
    """How much of the next turn's return `per_turn` credits to a turn. 0: only its own reward."""
    normalize_advantages: Annotated[bool, RL_ONLY, NEEDS_RL_LOSS] = False
    """Bring the advantages of each batch to mean 0 and standard deviation 1."""
    normalize_by: Annotated[Literal["token", "sequence", "prompt"] | Count, RL_ONLY] = "token"
    """The loss is a mean over tokens, episodes, groups, or episodes of this fixed length."""
    mask_truncated: Annotated[bool, RL_ONLY] = False
    """Keep truncated episodes out of the loss. Their rewards still count in the advantages."""

    loss: Annotated[str, RL_ONLY] = "dppo"
    """`dppo`, `ppo`, `cispo`, `gspo`, `decoupled_ppo`, `importance_sampling`, `reinforce`, `sft`,
    or your own as `file.py:function`."""
    clip_low: Annotated[NonNegative, RL_ONLY, NEEDS_RL_LOSS, NEEDS_CLIPPING, NOT_WITH_CISPO] = 0.2
    """How far a token may fall: in probability for `dppo`, in ratio for the others."""
    clip_high: Annotated[NonNegative, RL_ONLY, NEEDS_RL_LOSS, NEEDS_CLIPPING] = 0.2
    """How far a token may rise, likewise."""
    recompute_logprobs: Annotated[bool, RL_ONLY, NEEDS_RL_LOSS] = False
    """Take ratios against the learner's own logprobs before the batch, not the sampler's."""
    dual_clip: Annotated[FromOne | None, RL_ONLY, NEEDS_RL_LOSS] = None
    """Ratio above which `ppo`, `gspo` and `decoupled_ppo` clip a negative advantage too."""
    ratio_cap: Annotated[FromOne | None, RL_ONLY, NEEDS_RL_LOSS] = None
    """Truncated importance sampling: the largest importance weight. Default: no limit."""
    token_ratio_bounds: Annotated[tuple[UpToOne, FromOne] | None, RL_ONLY, NEEDS_RL_LOSS] = None
    """`[low, high]`: mask a token whose learner-to-sampler ratio lies outside."""
    sequence_ratio_bounds: Annotated[tuple[UpToOne, FromOne] | None, RL_ONLY, NEEDS_RL_LOSS] = None
    """`[low, high]`: mask an episode whose ratios' geometric mean lies outside."""
    score_centering: Annotated[bool, RL_ONLY, NEEDS_RL_LOSS] = False
    """Subtract the gradient's expectation under the sampler. `loss` then defaults to
    `reinforce`."""
    entropy_coef: Annotated[NonNegative, RL_ONLY, NEEDS_RL_LOSS] = 0.0
    """Weight of a bonus for the policy's entropy."""
    max_logprob_gap: Annotated[NonNegative | None, ALL_COMMANDS] = None
    """A larger `logprob_gap` in the first update stops the run. Default: what rounding explains."""
    kl_coef: Annotated[NonNegative, RL_ONLY, NEEDS_RL_LOSS] = 0.0
    """Weight of the KL divergence from the reference model."""
    reference_model: Annotated[str, RL_ONLY, NEEDS_KL] = ""
    """A Hugging Face id, `ID@REVISION` or a folder, with the same vocabulary. Default: the initial
    weights."""
    teacher_coef: Annotated[NonNegative, RL_ONLY, NEEDS_TEACHER] = 1.0
    """Weight of the KL divergence from the teacher, beside the reward's advantage."""

    replay_routing: Annotated[bool, RL_ONLY] = False
    """Send each token through the experts that the server chose for it."""
    balance_coef: NonNegative = 0.0
    """Weight of the loss that evens out the experts' load. It costs a further forward pass."""

    updates_per_batch: Annotated[Count, RL_ONLY] = 1
    """Optimizer updates in a step, each on its own part of the batch's groups."""
    passes_per_batch: Annotated[Count, RL_ONLY] = 1
    """How many times a step makes those updates, as PPO's epochs do."""
    lr: NonNegative = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: Natural = 0
    """Steps over which the learning rate rises to `lr`."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    schedule_steps: Annotated[Count | None, NEEDS_DECAY] = None
    """Length of the schedule, with its warm-up. Default: `run.steps`."""
    final_lr_share: Annotated[UpToOne, NEEDS_DECAY] = 0.0
    """The share of `lr` at which the schedule ends, and stays."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    # A smaller one would be 0 in float32, and an unused weight's update 0 / 0.
    adam_epsilon: Annotated[float, Meta(ge=1e-30, le=1)] = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient is scaled down to this norm."""

    train_tower: Annotated[bool, NEEDS_IMAGES] = False
    """With images, also train the vision tower and its projector."""
    lora_rank: Natural = 0
    """Train a LoRA adapter of this rank and freeze the model. 0 trains all weights."""
    lora_alpha: Annotated[Count, ALL_COMMANDS, NEEDS_LORA] = 32
    """The adapter's output is scaled by `lora_alpha / lora_rank`."""
    lora_targets: Annotated[list[str], NEEDS_LORA] = []
    """Linear layers to adapt, such as `q_proj`, or `experts`. Default: all linear layers."""

    pack_tokens: Annotated[Count, ALL_COMMANDS] = 8192
    """Token budget of a micro-batch. A longer sequence trains alone, uncut."""
    compile: Annotated[bool | None, ALL_COMMANDS] = None
    """Compile each layer and the logprob head. Default: on GPUs."""
    activation_checkpointing: Annotated[bool | Natural | None, ALL_COMMANDS] = None
    """How many layers run again in the backward pass. `true`: all. Default: planned."""
    offload_optimizer: bool | None = None
    """Keep AdamW's state in host memory. Default: planned."""

    checkpoint_every: Annotated[Count, ALL_COMMANDS] = 25
    """Steps between checkpoints."""
    keep_checkpoints: Count | None = None
    """Keep only this many of the latest checkpoints. Default: two, and some older ones in at most a
    quarter of the free disk."""
    keep_every: Count | None = None
    """Also write a checkpoint every this many steps, and never remove it."""
    max_log_mib: Annotated[Positive, ALL_COMMANDS] = 1024.0
    """MiB of trained rollouts in Redis that force a checkpoint, which frees them."""

    def __post_init__(self) -> None:
        if self.train_tower and self.lora_rank:
            raise ValueError(
                "learner.train_tower needs learner.lora_rank = 0: with LoRA, the servers are sent "
                "only the language model's adapter"
            )
        for key, names in (("loss", LOSS_NAMES), ("advantage", ADVANTAGE_NAMES)):
            name = getattr(self, key)
            if name not in names and ":" not in name:
                raise ValueError(
                    f'learner.{key} is "{name}". Choose from {", ".join(names)}, '
                    'or name your own as "file.py:function"'
                )

    @property
    def local_ranks(self) -> int:
        """The ranks on one machine. Before the run is planned, an unset `ranks` counts as 1."""
        return self.ranks or 1

    @property
    def world_size(self) -> int:
        """The ranks on all machines together."""
        return self.local_ranks * self.nodes

    @property
    def batches_ahead(self) -> int:
        """`run_ahead`, or less where that many batches could not be trained in time."""
        bound = self.max_staleness
        return self.run_ahead if bound is None else min(self.run_ahead, bound)

    @property
    def window(self) -> int:
        """Groups that may be admitted beyond those that the served weights were trained on."""
        return (self.batches_ahead + 1) * self.groups_per_step

    @property
    def adapts_experts(self) -> bool:
        return bool(self.lora_rank) and "experts" in self.lora_targets

    def recomputed_layers(self, layers: int) -> int:
        """How many of a model's `layers` keep only their input for the backward pass."""
        if self.activation_checkpointing is True:
            return layers
        return min(layers, int(self.activation_checkpointing or 0))

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""
        reference = anchor_model(self.reference_model, folder)
        loss, advantage = anchor(self.loss, folder), anchor(self.advantage, folder)
        return replace(self, loss=loss, advantage=advantage, reference_model=reference)
