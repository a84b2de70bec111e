"""The `[learner]` section."""

from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta

from schemas.section import Count, Natural, NonNegative, Positive, Section

Beta = Annotated[float, Meta(ge=0, lt=1)]


class LearnerConfig(Section, frozen=True):
    """How groups become new weights."""

    ranks: Count | None = None
    """Processes on each machine. Default: one for each of the learner's GPUs, or 1."""
    gpus: list[Natural] = []
    """The learner's GPUs, counted among the visible ones. Default: chosen, and printed."""
    nodes: Count = 1
    """Machines that the learner spans; each runs `rollstream learner`."""
    rendezvous: str = ""
    """`host:port` of the first learner machine, where the others meet it."""
    node_rank: Natural = 0
    """Which of the learner's machines this is. Machine 0 also runs the syncer."""
    timeout: Positive = 600.0
    """Seconds that a rank waits for the others before the learner starts again."""

    groups_per_step: Count = 32
    """Usable groups in a batch."""
    run_ahead: Natural = 4
    """Batches that generation may run ahead of the served weights. 0 is synchronous."""
    max_staleness: Natural = 8
    """Tokens sampled more versions ago than this are masked."""
    filter_zero_variance: bool = True
    """Leave a group whose rewards are all equal out of the batch."""

    loss: Literal["dppo", "ppo"] = "dppo"
    """The policy loss."""
    clip_low: NonNegative = 0.2
    """How far a token may fall: in probability for `dppo`, in ratio for `ppo`."""
    clip_high: NonNegative = 0.2
    """How far a token may rise, likewise."""
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient is scaled down to this norm."""

    pack_tokens: Count = 8192
    """Token budget of a micro-batch. A longer sequence trains alone, uncut."""
    compile: bool | None = None
    """Compile each layer and the logprob head. Default: on GPUs."""
    activation_checkpointing: bool = False
    """Compute each layer's activations again in the backward pass, to save memory."""
    offload_optimizer: bool = False
    """Keep AdamW's state in host memory."""

    checkpoint_every: Count = 25
    """Steps between checkpoints."""
    keep_checkpoints: Count = 2
    """Checkpoints kept on disk."""
    max_log_mib: Positive = 1024.0
    """Size of the trained part of the trajectory log that forces a checkpoint, which trims it."""

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""
        return self
