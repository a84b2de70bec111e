"""The `[rollout]` section."""

from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta

from schemas.section import Count, Fraction, Natural, Positive, Section


class RolloutConfig(Section, frozen=True):
    """How a prompt becomes a group of replies."""

    workers: Count = 1
    """Rollout workers that `train` starts."""
    group_size: Count = 8
    """Replies to each prompt."""
    max_tokens: Count = 1024
    """Most tokens in one reply."""
    # vLLM raises a lower temperature to 0.01, which the learner would not know.
    temperature: Annotated[float, Meta(ge=0.01, le=2)] = 1.0
    """Sampling temperature. The learner uses the same."""
    top_p: Fraction = 1.0
    """Nucleus sampling. Below 1 it biases the importance ratio, and the config warns."""
    top_k: Annotated[int, Meta(ge=-1)] = 0
    """Sample from this many tokens; 0 or -1 is all. It biases the ratio as `top_p` does."""
    stop: list[Annotated[str, Meta(min_length=1)]] = []
    """Strings that end a reply."""
    concurrency: Count = 512
    """Most groups that one worker has in flight."""
    request_timeout: Positive = 1800.0
    """Seconds after which a request is abandoned and sent again."""
    retries: Natural = 2
    """Times that a healthy server may fail or time out on one request before its task fails."""
    max_failure_streak: Count = 64
    """Failed tasks in a row that stop the run."""

    def relative_to(self, folder: Path) -> Self:
        """This section with its paths made absolute."""
        return self
