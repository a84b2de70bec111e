"""Collects what the model sampled, each reply with its context, into a trajectory."""

from array import array
from itertools import compress

from rollstream.rollout.protocol import Completion
from rollstream.schemas.messages import (
    NOT_SAMPLED,
    Reply,
    Segment,
    Trajectory,
    TurnRecord,
    continued,
    packed,
)


class TrajectoryBuilder:
    def __init__(self) -> None:
        self.trajectory = Trajectory(segments=[], completion="", tokens=0)
        self.replies = 0

    def add(self, context: bytes, completion: Completion, agent: str = "") -> Segment:
        """Records a reply to `context`, which is packed int32 ids.

        If the context continues an earlier segment, that segment grows. Otherwise a new one starts.
        Returns the segment.
        """
        context, media = completion.expanded_prompt or context, completion.media
        trajectory, sampled = self.trajectory, packed("i", completion.token_ids)
        for index, segment in reversed(list(enumerate(trajectory.segments))):  # noqa: B007
            if (
                context.startswith(segment.token_ids)
                and media[: len(segment.media)] == segment.media
            ):
                # Tokens that a tool or the user added. Each id has 4 bytes.
                observed = (len(context) - len(segment.token_ids)) // 4
                segment.logprobs += packed("f", [0]) * observed
                segment.versions += packed("i", [NOT_SAMPLED]) * observed
                break
        else:
            segment = Segment(context, start=len(context) // 4, logprobs=b"", versions=b"")
            index = len(trajectory.segments)
            trajectory.segments.append(segment)
        start = len(segment.versions) // 4
        trajectory.truncated = completion.finish_reason == "length"
        turn = TurnRecord(index, start, len(completion.token_ids), 0.0, agent, trajectory.truncated)
        trajectory.turns.append(turn)
        if completion.mask_sizes:
            earlier = segment.mask_sizes.ljust(len(segment.versions), b"\0")
            segment.mask_sizes = earlier + completion.mask_sizes
            segment.mask_ids += completion.mask_ids
        segment.top_logprobs += completion.top_logprobs
        segment.routing = continued(segment.routing, completion.routing)
        segment.token_ids, segment.media = context + sampled, media
        segment.logprobs += completion.logprobs.tobytes()
        segment.versions += completion.versions.tobytes()
        trajectory.completion = completion.text
        trajectory.tokens += len(completion.token_ids)
        self.replies += 1
        return segment

    def continued_turn(self, context: bytes) -> tuple[int, int]:
        """The latest turn with whose context and reply `context` begins, or -1, and their bytes."""
        for number, turn in reversed(list(enumerate(self.trajectory.turns))):
            segment = self.trajectory.segments[turn.segment]
            end = 4 * (segment.start + turn.start + turn.tokens)
            if context.startswith(memoryview(segment.token_ids)[:end]):
                return number, end
        return -1, 0


def reply_of(made: Trajectory) -> Reply:
    """The parts of a trajectory that a reward can read. It also works on a stored trajectory."""
    versions = [array("i", segment.versions) for segment in made.segments]
    ids, newest = array("i"), 0
    for turn in made.turns:
        segment, end = made.segments[turn.segment], turn.start + turn.tokens
        ids.frombytes(
            segment.token_ids[4 * (segment.start + turn.start) : 4 * (segment.start + end)]
        )
        newest = max([newest, *versions[turn.segment][turn.start : end][-1:]])
    # The first release kept no record of turns.
    for segment, own in zip(made.segments, versions, strict=True) if not made.turns else ():
        after_start = array("i", segment.token_ids)[segment.start :]
        ids.extend(compress(after_start, (each != NOT_SAMPLED for each in own)))
        newest = max([newest, *own])
    return Reply(made.completion, made.tokens, made.truncated, made.messages, ids.tobytes(), newest)
