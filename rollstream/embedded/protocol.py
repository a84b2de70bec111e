"""The JSON bodies of vLLM's routes, and the limits that vLLM puts on them."""

from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from rollstream.rollout.protocol import INVALID_LOGPROB, VersionSpan
from rollstream.schemas.messages import TokenId

PauseMode = Literal["abort", "wait", "keep"]
FinishReason = Literal["stop", "length", "abort"]

# Sampling fields that are not implemented, each with the value at which it does nothing.
NEUTRAL = {
    "min_p": 0,
    "min_tokens": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "bad_words": [],
    "allowed_token_ids": None,
    "structured_outputs": None,
    "prompt_logprob_token_ids": None,
}


class RequestError(Exception):
    """A request that is answered with this status and message. The server goes on."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class SamplingParams(Struct):
    n: Annotated[int, Meta(ge=1)] = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    prompt_logprob_start: Annotated[int, Meta(ge=0)] | None = None
    routed_experts_prompt_start: Annotated[int, Meta(ge=0)] = 0
    detokenize: bool = True
    skip_special_tokens: bool = True
    logit_bias: dict[TokenId, float] | None = None

    def __post_init__(self) -> None:
        if self.temperature == 0 and self.n > 1:
            raise ValueError(f"n must be 1 when using greedy sampling, got {self.n}")
        if self.stop_strings and not self.detokenize:
            raise ValueError("stop strings need detokenize to be true")
        if "" in self.stop_strings:
            raise ValueError("stop cannot contain an empty string")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class ContentPart(Struct):
    type: str
    url: str | None = None
    uuid: str | None = None


class Generate(Struct):
    token_ids: Annotated[list[TokenId], Meta(min_length=1)]
    sampling_params: SamplingParams
    model: str | None = None
    cache_salt: str | None = None
    stream: bool = False
    content_parts: list[ContentPart] | None = None
    return_token_ids: bool = False


class Detokenize(Struct):
    tokens: list[Annotated[int, Meta(ge=0, lt=2**32)]]


class AdapterName(Struct):
    lora_name: Annotated[str, Meta(min_length=1)]


class LoadAdapter(AdapterName):
    lora_path: str
    load_inplace: bool = False


class Logprob(Struct, omit_defaults=True):
    token_id: int
    logprob: float
    top_logprobs: list["Logprob"] = []

    @classmethod
    def of(cls, token_id: int, logprob: float) -> Self:
        return cls(token_id, logprob if logprob > INVALID_LOGPROB else INVALID_LOGPROB)


class Logprobs(Struct):
    content: list[Logprob]


class RankedLogprob(Struct):
    logprob: float
    rank: int


PromptLogprobs = list[dict[int, RankedLogprob] | None]
"""For each token of the prompt, by token id."""


class Choice(Struct):
    index: int
    finish_reason: FinishReason
    stop_reason: int | str | None
    token_ids: list[int]
    weight_versions: list[VersionSpan]
    logprobs: Logprobs | None
    sampling_mask: list[list[int]] | None = None
    routed_experts: bytes | None = None


class Pause(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class Sleep(Struct):
    level: Annotated[int, Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"


class Rpc(Struct):
    method: str
    kwargs: dict[str, str] = {}


class NewVersion(Struct):
    new_version: str


class InitTransfer(Struct):
    init_info: dict[str, object]


class UpdateWeights(Struct):
    update_info: dict[str, object]


class FinishUpdate(Struct):
    weight_version: str | None = None


class InitInfo(Struct):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=16)] = 2**30


class PatchInit(Struct):
    patch_dir: str
    base_version: int = 0


class PatchUpdate(Struct):
    version: int


class CheckWeights(Struct):
    action: Literal["checksum"]


class UpdateInfo(Struct):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]
