"""One trajectory in the making: what was sampled, and in which context."""

from array import array
from dataclasses import dataclass

from msgspec.structs import replace

from rollout.client import InferenceClient
from rollout.wire import Completion, Sampling, derive_seed
from schemas.messages import NOT_SAMPLED, Segment, Trajectory


@dataclass
class _OpenSegment:
    token_ids: list[int]
    start: int
    logprobs: "array[float]"
    versions: "array[int]"

    def close(self) -> Segment:
        token_ids = array("i", self.token_ids).tobytes()
        return Segment(token_ids, self.start, self.logprobs.tobytes(), self.versions.tobytes())


class Episode:
    def __init__(self, client: InferenceClient, sampling: Sampling, session: str) -> None:
        self.client = client
        self.sampling = sampling
        self.session = session
        self._segments: list[_OpenSegment] = []
        self._completions: list[Completion] = []

    async def generate(self, token_ids: list[int]) -> Completion:
        """Sample a reply after `token_ids`, and record it for training."""
        seed = derive_seed(self.sampling.seed, len(self._completions))
        sampling = replace(self.sampling, seed=seed)
        completion = await self.client.generate(token_ids, sampling, self.session)
        self._record(token_ids, completion)
        return completion

    def _record(self, context: list[int], completion: Completion) -> None:
        """A context that continues the last segment extends it. Any other starts a new one."""
        last = self._segments[-1] if self._segments else None
        if last is None or context[: len(last.token_ids)] != last.token_ids:
            last = _OpenSegment(context, len(context), array("f"), array("i"))
            self._segments.append(last)
        observed = len(context) - len(last.token_ids)
        last.token_ids = context + completion.token_ids
        last.logprobs += array("f", [0]) * observed + completion.logprobs
        last.versions += array("i", [NOT_SAMPLED]) * observed + completion.versions
        self._completions.append(completion)

    def trajectory(self) -> Trajectory:
        last = self._completions[-1]
        return Trajectory(
            segments=[segment.close() for segment in self._segments],
            completion=last.text,
            tokens=sum(len(completion.token_ids) for completion in self._completions),
            truncated=last.finish_reason == "length",
        )
