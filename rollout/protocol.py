"""The request and reply of vLLM's `/inference/v1/generate`, and the checks of a reply."""

import hashlib
import io
import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import msgspec
import numpy as np
import orjson
from msgspec import Struct

from rollstream.common.media import Attachment, data_url
from rollstream.schemas.config.rollout import MASK_TOP_K
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import (
    NO_CANDIDATE,
    Label,
    Media,
    Routing,
    continued,
    pack_candidate,
    packed,
)

# vLLM's stand-in for NaN and -inf, which JSON lacks.
INVALID_LOGPROB = -9999.0
# uvicorn closes a connection that has been idle for 5 seconds.
KEEP_ALIVE = 3.0


class Sampling(Struct, frozen=True):
    """vLLM's sampling parameters. All are sent, or the model's generation config might fill in."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    seed: int | None = None
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    n: int = 1
    logprobs: int = 0
    detokenize: bool = False
    stop_token_ids: tuple[int, ...] = ()
    """Ids that end a reply, besides the model's EOS ids."""
    skip_special_tokens: bool = True
    """Whether they are left out of the text that is searched for `stop`."""
    logit_bias: dict[int, float] | None = None

    def for_masking_server(self) -> Self:
        """Under `--return-sampling-mask`, vLLM refuses greedy requests and those without top_k."""
        if not self.temperature:
            return msgspec.structs.replace(self, temperature=1.0, top_k=1)
        return self if self.top_k > 0 else msgspec.structs.replace(self, top_k=MASK_TOP_K)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def encode_request(
    model: str,
    token_ids: Sequence[int],
    sampling: Sampling,
    salt: str,
    images: Sequence[Attachment] = (),
) -> bytes:
    """`token_ids` have one placeholder for each of `images`, which the server expands."""
    if sampling.stop:
        sampling = msgspec.structs.replace(sampling, detokenize=True)
    request: dict[str, Any] = {"model": model, "token_ids": token_ids, "cache_salt": salt}
    if isinstance(token_ids, array):
        # An episode sends its whole context for each turn, and this makes no object for an id.
        ids = np.frombuffer(token_ids, np.int32)
        request["token_ids"] = msgspec.Raw(orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY))
    if images:
        request |= {"content_parts": list(map(_content_part, images)), "return_token_ids": True}
    return msgspec.json.encode(request | {"sampling_params": sampling})


def _content_part(image: Attachment) -> dict[str, str]:
    part = {"type": "image_url", "uuid": image.hash}
    return part if image.is_uploaded else part | {"url": data_url(image.data)}


class _Logprob(Struct, gc=False):
    logprob: float


class _Logprobs(Struct):
    content: Sequence[_Logprob]


class VersionSpan(Struct):
    """Output tokens [start, end) were sampled under this weight label."""

    version: str
    start: int
    end: int


class ReceivedChoice(Struct):
    token_ids: list[int]
    finish_reason: str
    weight_versions: list[VersionSpan] | None = None
    logprobs: _Logprobs | None = None
    stop_reason: str | int | None = None
    sampling_mask: list[list[int]] | None = None
    routed_experts: bytes | None = None

    def checked_masks(self) -> tuple[bytes, bytes]:
        """The masks' sizes and their ids, as a segment stores them."""
        masks = self.sampling_mask
        if not masks:
            return b"", b""
        hold_their_tokens = all(map(operator.contains, masks, self.token_ids))
        if len(masks) != len(self.token_ids) or not hold_their_tokens:
            raise TaskError("The server's sampling masks do not match the tokens that it sampled.")
        return packed("i", list(map(len, masks))), packed("i", list(chain.from_iterable(masks)))

    def checked_logprobs(self) -> list[float]:
        logprobs = [each.logprob for each in self.logprobs.content] if self.logprobs else []
        if len(logprobs) != len(self.token_ids):
            raise TaskError(
                f"The server gave {len(logprobs)} logprobs for {len(self.token_ids)} tokens."
            )
        if logprobs and min(logprobs) <= INVALID_LOGPROB:
            raise TaskError("The server gave a logprob of NaN or -inf; its weights may be broken.")
        return logprobs


class _Candidate(Struct, gc=False):
    token_id: int
    logprob: float


class _RankedLogprob(_Logprob, gc=False):
    top_logprobs: list[_Candidate] = []


class _RankedLogprobs(_Logprobs):
    content: Sequence[_RankedLogprob]


class RankedChoice(ReceivedChoice):
    """A choice with the likeliest tokens in each place, which take long to decode."""

    logprobs: _RankedLogprobs | None = None

    def top_logprobs(self, k: int) -> bytes:
        """`CANDIDATE`[tokens, k], the likeliest first."""
        places = self.logprobs.content if self.logprobs else ()
        return b"".join(_likeliest(place.top_logprobs, k) for place in places)


_BY_LOGPROB = operator.attrgetter("logprob")


def _likeliest(candidates: list[_Candidate], k: int) -> bytes:
    # The server also lists the sampled token, and those that `top_k` or `top_p` ruled out.
    best = sorted(candidates, key=_BY_LOGPROB, reverse=True)[:k]
    kept = [pack_candidate(c.token_id, c.logprob) for c in best if c.logprob > INVALID_LOGPROB]
    return b"".join(kept) + NO_CANDIDATE * (k - len(kept))


class _GenerateResponse(Struct):
    choices: Sequence[ReceivedChoice]


class _RankedResponse(_GenerateResponse):
    choices: Sequence[RankedChoice]


def decode_reply(body: bytes, *, is_ranked: bool = False) -> Sequence[ReceivedChoice]:
    kind = _RankedResponse if is_ranked else _GenerateResponse
    try:
        return msgspec.json.decode(body, type=kind).choices
    except msgspec.DecodeError as error:
        raise TaskError(f"The server's reply lacks sound tokens or logprobs: {error}") from None


class Placeholder(Struct):
    """The tokens of an expanded prompt that stand for one image."""

    offset: int
    length: int


class _ExpandedPrompt(Struct):
    prompt_token_ids: list[int] | None = None
    mm_placeholders: dict[str, list[Placeholder]] | None = None


def expanded_prompt(body: bytes, images: Sequence[Attachment]) -> tuple[list[int], list[Media]]:
    """The ids that the model really read, and where the images are among them."""
    reply = msgspec.json.decode(body, type=_ExpandedPrompt)
    places = (reply.mm_placeholders or {}).get("image", [])
    if not reply.prompt_token_ids or len(places) != len(images):
        raise TaskError(f"The server did not place the prompt's {len(images)} images.")
    return reply.prompt_token_ids, [
        Media(image.hash, place.offset, place.length, image.data)
        for image, place in zip(images, places, strict=True)
    ]


def error_text(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body[:500].decode(errors="replace")


class UnknownWeights(Exception):
    """The reply came from weights that the syncer has not confirmed."""


@dataclass
class Completion:
    """Sampled tokens, each with its logprob and the version of the weights that gave it."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    versions: "array[int]" = field(default_factory=lambda: array("i"))
    finish_reason: str = "abort"
    """"stop" or "length", once it is complete."""
    stop_reason: str | int | None = None
    text: str = ""
    mask_sizes: bytes = b""
    mask_ids: bytes = b""
    """The ids that each token was chosen from, and how many there were, as in a `Segment`."""
    top_logprobs: bytes = b""
    """`CANDIDATE`[tokens, `Sampling.logprobs`]: the likeliest tokens in each place."""
    routing: Routing | None = None
    """The experts chosen for each token, of the prompt and of the reply."""
    expanded_prompt: bytes = b""
    """If the prompt has images: its int32 ids, with all the tokens of each."""
    media: list[Media] = field(default_factory=list)

    @property
    def stop_string(self) -> str:
        """The one that ended the reply, if any. A `stop_reason` may also be a token's id."""
        return self.stop_reason if isinstance(self.stop_reason, str) else ""

    @classmethod
    def of(cls, choice: ReceivedChoice, confirmed: Label, prompt_tokens: int) -> Self:
        """Converts a reply. Raises UnknownWeights unless its weights are `confirmed` or newer."""
        versions = array("i")
        for span in choice.weight_versions or ():
            try:
                label = Label.parse(span.version)
            except ValueError:
                raise UnknownWeights(span.version) from None
            if label < confirmed or span.start != len(versions):
                raise UnknownWeights(span.version)
            versions += array("i", [label.version]) * (span.end - span.start)
        if len(versions) != len(choice.token_ids):
            raise UnknownWeights("no label")
        logprobs = array("f", packed("f", choice.checked_logprobs()))
        made = cls(choice.token_ids, logprobs, versions, choice.finish_reason, choice.stop_reason)
        made.mask_sizes, made.mask_ids = choice.checked_masks()
        if file := choice.routed_experts:
            tokens = prompt_tokens + len(choice.token_ids)
            made.routing = read_routing(file, tokens, is_aborted=choice.finish_reason == "abort")
        return made

    def cut(self, most: int, prompt_tokens: int) -> None:
        """Shortens the completion, as if the request's `max_tokens` had been `most`."""
        if len(self.token_ids) <= most:
            return
        row_bytes = len(self.top_logprobs) // len(self.token_ids)
        self.top_logprobs = self.top_logprobs[: most * row_bytes]
        for values in (self.token_ids, self.logprobs, self.versions):
            del values[most:]
        self.mask_sizes = self.mask_sizes[: 4 * most]
        self.mask_ids = self.mask_ids[: 4 * sum(array("i", self.mask_sizes))]
        if self.routing:
            ran = self.routing.first(prompt_tokens + most - 1)
            self.routing = msgspec.structs.replace(self.routing, ids=ran)
        self.finish_reason, self.stop_reason = "length", None

    def extend(self, rest: Self) -> None:
        if rest.mask_sizes:
            self.mask_sizes = (
                self.mask_sizes.ljust(4 * len(self.token_ids), b"\0") + rest.mask_sizes
            )
            self.mask_ids += rest.mask_ids
        self.routing = continued(self.routing, rest.routing)
        self.token_ids += rest.token_ids
        self.logprobs += rest.logprobs
        self.versions += rest.versions
        self.top_logprobs += rest.top_logprobs
        self.finish_reason, self.stop_reason = rest.finish_reason, rest.stop_reason


def read_routing(file: bytes, tokens: int, is_aborted: bool) -> Routing:
    """Reads vLLM's `routed_experts`, a NumPy file of shape [tokens, layers, experts per token].

    `tokens` counts the prompt and the reply. An aborted request may not have run them all.
    """
    try:
        ids = np.lib.format.read_array(io.BytesIO(file))
    except ValueError as error:
        raise TaskError(f"The server's routed experts cannot be read: {error}") from None
    is_sound = ids.ndim == 3 and all(ids.shape[1:]) and ids.dtype in ("u1", "<u2")
    if not is_sound or (len(ids) != tokens - 1 and not is_aborted):
        raise TaskError(
            f"The server gave routed experts of {ids.dtype} {list(ids.shape)} for {tokens} tokens."
        )
    return Routing(ids.shape[1], ids.shape[2], ids.itemsize, ids[: tokens - 1].tobytes())
