"""The config file's schema."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args, get_origin

from msgspec import Meta, field
from msgspec.structs import fields, replace

from rollstream.schemas.config.critic import LR_FACTOR, CriticConfig
from rollstream.schemas.config.learner import NEEDS_IMAGES, LearnerConfig
from rollstream.schemas.config.reward import RewardConfig, TeacherConfig
from rollstream.schemas.config.rollout import DataConfig, RolloutConfig
from rollstream.schemas.config.section import (
    NOT_TINKER,
    RL_ONLY,
    Count,
    Fraction,
    IdleWhile,
    Natural,
    Port,
    Positive,
    Section,
    SourcedSection,
)
from rollstream.schemas.config.tinker import TinkerConfig
from rollstream.schemas.run_folder import RunFolder

Transport = Literal["nccl", "ipc", "disk", "gloo", "delta"]

NEEDS_EVAL_DATA = IdleWhile("data.eval is empty", lambda config: not config.data.eval)
NEEDS_DELTA = IdleWhile(
    'inference.transport is not "delta"', lambda config: config.inference.transport != "delta"
)
NEEDS_VLLM = IdleWhile(
    "the server is the embedded one",
    lambda config: config.inference.engine == "embedded" and config.inference.starts_servers,
)
NEEDS_OWN_SERVERS = IdleWhile(
    "every server is at inference.urls",
    lambda config: config.inference.urls and not config.inference.starts_servers,
)


class RunConfig(Section, frozen=True):
    """The run as a whole."""

    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z", max_length=100)] = "default"
    """Names the run in Redis: letters, digits, `_`, `.`, `-`. Default: the config file's name."""
    dir: str = ""
    """The run folder. Default: `runs/NAME`."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Seeds shuffling, sampling and the learner."""
    steps: Annotated[Count | None, NOT_TINKER] = None
    """Stop after this step. Default: when the data ends."""
    save_rollouts: Annotated[Literal["text", "tokens", "off"], NOT_TINKER] = "text"
    """What `rollouts/` holds. `tokens` adds ids, logprobs and versions."""
    import_path: list[str] = []
    """Folders searched last for your own modules. Default: the config file's folder."""
    lease: Positive = 10.0
    """Seconds of silence after which a process's tasks go to others."""
    stall_timeout: Positive = 30.0
    """Seconds after which a frozen process or an unhealthy server is replaced."""
    drain_timeout: Positive = 60.0
    """Seconds that a worker or server gets to finish after SIGTERM."""
    max_restarts: Natural = 8
    """Most restarts of one process with no step between them."""
    check_memory: bool = True
    """Refuse a run that is estimated not to fit in memory."""


MAX_PIXELS = 2**20
# An image file's header is checked against this before any pixel is decoded.
MAX_SOURCE_PIXELS = 2**26


class ModelConfig(Section, frozen=True):
    """The model to train."""

    path: str = ""
    """A Hugging Face id, a model's folder, or a LoRA adapter's folder. Required."""
    revision: str | None = None
    """A branch, tag or commit on the hub. Default: `main` at the first start."""
    adapter: str = ""
    """The folder of a LoRA adapter to train further, with `path` as its base model."""
    trust_remote_code: bool = False
    """Run the model repository's own Python code."""
    served_name: str | None = None
    """The name that servers know the model by. Default: `path`."""
    max_length: Annotated[int, Meta(ge=2)] | None = None
    """Most tokens in a prompt and its replies together. Default: the model's."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Precision of generation and of the learner's compute. `auto`: bfloat16 on GPUs only."""
    float32_head: bool = False
    """Keep the logits in float32, in the learner and the run's own servers."""
    chat_template: Annotated[str | None, NOT_TINKER] = None
    """A Jinja template, or a `.jinja` file, in place of the tokenizer's."""
    chat_template_kwargs: Annotated[dict[str, Any], NOT_TINKER] = {}
    """Passed to the chat template, such as `enable_thinking`."""
    rendered_prompts: Annotated[bool | None, NOT_TINKER] = None
    """Use text prompts as they are, with no chat template. Default: if they have chat markup."""
    images: bool | None = None
    """Load the vision tower. Default: if the data has images, or the model is only for them."""
    max_image_pixels: Annotated[
        int, Meta(ge=1024, le=MAX_SOURCE_PIXELS), NOT_TINKER, NEEDS_IMAGES
    ] = MAX_PIXELS
    """A larger image is scaled down to this many pixels."""

    @classmethod
    def named(cls, name: str) -> "ModelConfig":
        """From a folder, a Hugging Face id, or `ID@REVISION`."""
        path, _, revision = (name, "", "") if Path(name).is_absolute() else name.partition("@")
        return cls(path=path, revision=revision or None)

    @property
    def is_on_hub(self) -> bool:
        return not Path(self.path).is_absolute()

    @property
    def tokenizer_path(self) -> str:
        """An adapter's own tokenizer comes first: it has the chat template that was trained."""
        has_own = self.adapter and Path(self.adapter, "tokenizer_config.json").is_file()
        return self.adapter if has_own else self.path

    @property
    def name(self) -> str:
        return self.served_name or self.path

    @property
    def context_length(self) -> int:
        """`max_length` of a resolved config, such as a run's processes are given."""
        assert self.max_length, "model.max_length is not resolved"
        return self.max_length

    @property
    def value_bytes(self) -> int:
        """The size of one number of `dtype`, once `auto` is decided."""
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def hub_options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


class EvalConfig(SourcedSection, frozen=True):
    """How `data.eval` is scored, at a run's start and end."""

    marks = (NOT_TINKER, NEEDS_EVAL_DATA)
    run_wide = dict.fromkeys(("every", "exact", "keep_best"), "all sources are scored together")

    every: Count | None = None
    """Also score it every this many steps, beside training."""
    exact: bool = False
    """Hold back new weights during an evaluation, so that it measures one version."""
    samples: Count | None = None
    """Replies to each prompt. Default: 1, or `rollout.group_size` if a reward takes a group."""
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    """Sampling temperature; 0 is greedy. Default: `rollout.temperature`."""
    top_p: Fraction | None = None
    """Nucleus sampling. Default: `rollout.top_p`."""
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    """Sample from this many tokens. Default: `rollout.top_k`."""
    max_tokens: Count | None = None
    """Most tokens in one reply. Default: `rollout.max_tokens`."""
    pass_reward: float = 1.0
    """The value of `reward.pass_by` from which a reply passes, for pass@k."""
    keep_best: Annotated[bool | Natural, RL_ONLY] = False
    """Keep the best checkpoint, or this many of the best. It turns `exact` on."""


class CurriculumConfig(Section, frozen=True):
    """Each prompt's pass rate, and when a prompt counts as solved."""

    marks = (NOT_TINKER,)

    pass_reward: float = 1.0
    """The value of `reward.pass_by` from which a training reply passes."""
    recent_groups: Count = 1
    """How many of a prompt's latest groups its pass rate covers."""
    retire_at: Annotated[Fraction | None, RL_ONLY] = None
    """The pass rate from which a prompt's remaining epochs are withdrawn. Default: never."""


class InferenceConfig(Section, frozen=True):
    """The servers that generate, and how new weights reach them."""

    engine: Literal["auto", "vllm", "embedded"] = "auto"
    """`auto`: vLLM where `command` is installed, else the embedded server."""
    command: str = "vllm"
    """vLLM's executable, which may live in another environment."""
    replicas: Natural | None = None
    """Servers to start. Default: planned, or none with `urls`."""
    gpus: Annotated[list[Natural], NEEDS_OWN_SERVERS] = []
    """The servers' GPUs, counted among the visible ones. Default: planned."""
    tensor_parallel: Count | None = None
    """GPUs for each server. Default: planned."""
    args: Annotated[list[str], NEEDS_VLLM, NEEDS_OWN_SERVERS] = []
    """Further arguments for `vllm serve`, which override Rollstream's."""
    env: Annotated[dict[str, str], NEEDS_OWN_SERVERS] = {}
    """Further environment variables for the servers."""
    host: str = "127.0.0.1"
    """The address or name that servers listen on and register. They need the run's secret."""
    port: Annotated[Port, NEEDS_OWN_SERVERS] = 0
    """The first server's port; further replicas count up from it. 0: any free port."""
    urls: list[Annotated[str, Meta(pattern=r"^https?://[^/]+")]] = []
    """Servers started by someone else. Each address that a name resolves to is one server."""
    transport: Literal["auto", Transport] = "auto"
    """`auto` is `nccl` across GPUs, `ipc` on one GPU, and otherwise `disk`. `gloo` is `nccl` for
    CPUs. `delta` sends only the changed weights."""
    verify_every: Annotated[Count, NOT_TINKER, NEEDS_DELTA] = 50
    """With `delta`, the most versions between checks of the servers' weights."""
    sleep: bool = False
    """Servers give up their GPU memory while the learner trains. Sets `run_ahead` to 0."""
    start_timeout: Positive = 1200.0
    """Seconds that a server may take to become healthy."""
    sync_timeout: Positive = 120.0
    """Seconds that one weight update may take."""

    @property
    def starts_servers(self) -> bool:
        return not self.urls if self.replicas is None else self.replicas > 0

    @property
    def on_loopback(self) -> bool:
        return self.host in ("127.0.0.1", "localhost")

    @property
    def is_local(self) -> bool:
        """Whether every server is sure to be on this machine."""
        return self.on_loopback and not self.urls


class RedisConfig(Section, frozen=True):
    """The queue."""

    url: str = ""
    """Such as `redis://:password@host:6379`. Default: `$ROLLSTREAM_REDIS_URL`, else the run's
    own."""
    timeout: Positive = 300.0
    """Seconds that a running process keeps trying to reconnect."""


class MonitorConfig(Section, frozen=True):
    """Where a run shows its progress."""

    marks = (NOT_TINKER,)

    dashboard: bool = True
    """`train` serves the dashboard, and Prometheus metrics at its `/metrics`."""
    host: str = "127.0.0.1"
    """The address that the dashboard listens on. Off loopback, it asks for a token."""
    port: Port = 0
    """The dashboard's port. 0: any free port."""
    tensorboard: bool = False
    """Write metrics to `tensorboard/` in the run folder. Needs the `tensorboard` extra."""
    wandb: Annotated[str, Meta(pattern=r"^(([^/\\#?%:]+/)?[^/\\#?%:]+)?\Z")] = ""
    """Send metrics to a Weights & Biases `project` or `team/project`. Needs the `wandb` extra."""


class Config(Section, frozen=True):
    """All settings of a run, as a user wrote them or, in a run's processes, as they were resolved.

    `load_config` gives the first. `launch/planning.py` then decides each `auto`.
    """

    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    inference: InferenceConfig = field(default_factory=InferenceConfig)
    redis: RedisConfig = field(default_factory=RedisConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    tinker: TinkerConfig = field(default_factory=TinkerConfig)

    @property
    def adapter_name(self) -> str:
        return f"{self.model.name}-adapter" if self.learner.lora_rank else ""

    @property
    def has_critic(self) -> bool:
        return self.learner.advantage == "gae"

    @property
    def of_critic(self) -> Self:
        """The config in which `model` and `learner` describe the critic, and not the policy."""
        critic, learner, model = self.critic, self.learner, self.model
        rank = learner.lora_rank if critic.lora_rank is None else critic.lora_rank
        if critic.path not in ("", model.path):
            named = ModelConfig.named(critic.path)
            model = replace(model, path=named.path, revision=named.revision)
        if critic.path or rank != learner.lora_rank:
            model = replace(model, adapter="")
        lr = LR_FACTOR * learner.lr if critic.lr is None else critic.lr
        learner = replace(learner, lora_rank=rank, lr=lr, train_tower=False)
        return replace(self, model=model, learner=learner)

    def without_critic(self) -> Self:
        """For work on the policy alone, such as SFT or an export."""
        return self.with_learner(advantage="grpo") if self.has_critic else self

    @property
    def folder(self) -> Path:
        return Path(self.run.dir)

    @property
    def run_folder(self) -> RunFolder:
        return RunFolder(self.folder)

    @property
    def source_tables(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By section and then by source, the keys that are set for one source."""
        return {name: getattr(self, name).sources for name in SOURCED}

    def for_source(self, source: str) -> Self:
        """The config as it holds for this source's rows."""
        return replace(self, **{name: getattr(self, name).of(source) for name in SOURCED})

    def only_distils(self, source: str) -> bool:
        """Whether the source has a teacher, and the user has named no reward for it."""
        return bool(self.teacher.of(source).url) and not self.reward.is_set_for(source)

    def with_run(self, **changes: Any) -> Self:
        return replace(self, run=replace(self.run, **changes))

    def with_model(self, **changes: Any) -> Self:
        return replace(self, model=replace(self.model, **changes))

    def with_rollout(self, **changes: Any) -> Self:
        return replace(self, rollout=replace(self.rollout, **changes))

    def with_learner(self, **changes: Any) -> Self:
        return replace(self, learner=replace(self.learner, **changes))

    def with_critic(self, **changes: Any) -> Self:
        return replace(self, critic=replace(self.critic, **changes))

    def with_inference(self, **changes: Any) -> Self:
        return replace(self, inference=replace(self.inference, **changes))

    def with_redis(self, url: str) -> Self:
        return replace(self, redis=replace(self.redis, url=url))


class Setting(NamedTuple):
    """What the declaration of one key says."""

    type: Any
    """Without its `Annotated`."""
    marks: tuple[Any, ...]
    """Its section's marks, and then all that its own `Annotated` holds."""


def _declared(section: Any, annotation: Any) -> Setting:
    kind, *marks = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    return Setting(kind, (*section.marks, *marks))


SETTINGS = {
    f"{section.name}.{key.name}": _declared(section.type, key.type)
    for section in fields(Config)
    for key in fields(section.type)
}
"""By key, such as `learner.lr`."""

SOURCED: dict[str, type[SourcedSection]] = {
    each.name: each.type for each in fields(Config) if issubclass(each.type, SourcedSection)
}
"""The sections that have `[SECTION.sources.NAME]`."""


def with_settings(config: Config, settings: dict[str, Any]) -> Config:
    """A copy with keys set as `--set` names them. For changes that are also shown to the user."""
    for key, value in settings.items():
        section, name = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
    return config
