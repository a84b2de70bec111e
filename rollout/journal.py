"""Records a task's turns and episodes as they end, and gives them back when it starts again.

A recorded reply is returned only for the very request that it answered. It is then still a true
sample for that context, with its logprobs and versions.

Records outlive a change of the reward. They are dropped when the workflow's code or options change,
with `--refresh`, and when a task has crashed four workers without getting further.
"""

import hashlib
import zlib
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rollstream.common.media import Attachment
from rollstream.common.prefixes import common_length, experts_of
from rollstream.rollout.protocol import Completion, Sampling
from rollstream.schemas.journal import EpisodeRecord, JournalKey, JournalRecord, RecordedTurn
from rollstream.schemas.messages import Routing, packed


class TaskJournal:
    """One task's records. Whoever made it stores what gathers in `unsaved`."""

    def __init__(self, stored: Mapping[JournalKey, JournalRecord] | None = None) -> None:
        self.episodes: dict[int, EpisodeRecord] = defaultdict(EpisodeRecord)
        self.unsaved: dict[JournalKey, JournalRecord | None] = {}
        """None stands for a record to delete."""
        self.saves_ends = True
        """If not, an episode that ends keeps its turns on record, as if it were unfinished."""
        self.has_advanced = False
        """Whether some episode has got further than in any earlier attempt."""
        self._turns: dict[int, dict[int, RecordedTurn]] = defaultdict(dict)
        for key, record in sorted((stored or {}).items()):
            if isinstance(record, RecordedTurn):
                self._turns[key.episode][key.turn] = record
            else:
                self.episodes[key.episode] = record

    def begin_try(self, episode: int) -> "TurnJournal":
        return TurnJournal(self, episode, self._turns.pop(episode, {}))

    def end_try(self, turns: "TurnJournal", record: EpisodeRecord) -> None:
        """Puts the episode's record in place of its turns."""
        record = replace(record, unused_tokens=record.unused_tokens + turns.unused_tokens)
        self.episodes[turns.episode] = record
        if self.saves_ends:
            self.unsaved |= {JournalKey(turns.episode, turn): None for turn in range(turns.stored)}
            self.unsaved[JournalKey(turns.episode)] = record
        self.has_advanced = True

    def mark_saved(self, changes: Mapping[JournalKey, JournalRecord | None]) -> None:
        """Takes out of `unsaved` what has not changed again meanwhile."""
        for key, record in changes.items():
            if self.unsaved[key] is record:
                del self.unsaved[key]


def request_digest(context: bytes, sampling: Sampling, images: Sequence[Attachment]) -> bytes:
    settings = repr((replace(sampling, seed=None), [each.hash for each in images]))
    digest = hashlib.sha256(context)
    digest.update(settings.encode())
    return digest.digest()[:16]


class TurnJournal:
    """The turns of one try of an episode."""

    def __init__(
        self, journal: TaskJournal, episode: int, earlier: dict[int, RecordedTurn]
    ) -> None:
        self.episode, self._journal = episode, journal
        self.stored = self.found = max(earlier, default=-1) + 1
        """How many turns are on record, and how many were when the try began."""
        self._earlier = earlier
        self._unused: dict[bytes, list[RecordedTurn]] = defaultdict(list)
        for turn in earlier.values():
            self._unused[turn.request].append(turn)
        self._count, self._last = 0, (b"", b"")

    @property
    def unused_tokens(self) -> int:
        return sum(len(turn.token_ids) // 4 for each in self._unused.values() for turn in each)

    def replay(self, request: bytes, images: Sequence[Attachment]) -> Completion | None:
        """A recorded reply to this request, if one is left."""
        if not self._unused.get(request):
            return None
        turn = self._unused[request][0]
        prompt = self._last[0][: turn.shared[0]] + turn.expanded_prompt
        experts = self._last[1][: turn.shared[1]] + experts_of(turn.routing)
        # Calls that run at once may have ended in another order then.
        if zlib.crc32(prompt + experts) != turn.checksum:
            return None
        del self._unused[request][0]
        shown = zip(turn.media, images, strict=True)
        return Completion(
            token_ids=array("i", turn.token_ids).tolist(),
            logprobs=array("f", turn.logprobs),
            versions=array("i", turn.versions),
            finish_reason=turn.finish_reason,
            stop_reason=turn.stop_reason,
            text=turn.text,
            mask_sizes=turn.mask_sizes,
            mask_ids=turn.mask_ids,
            top_logprobs=turn.top_logprobs,
            routing=turn.routing and replace(turn.routing, ids=experts),
            expanded_prompt=prompt,
            media=[replace(place, data=image.data) for place, image in shown],
        )

    def add(self, request: bytes, completion: Completion, routing: Routing | None) -> None:
        """Records a reply, sampled or replayed. `routing` is that of its whole segment."""
        prompt, experts = completion.expanded_prompt, experts_of(routing)
        shared = common_length(self._last[0], prompt), common_length(self._last[1], experts)
        turn = RecordedTurn(
            request=request,
            token_ids=packed("i", completion.token_ids),
            logprobs=completion.logprobs.tobytes(),
            versions=completion.versions.tobytes(),
            finish_reason=completion.finish_reason,
            stop_reason=completion.stop_reason,
            text=completion.text,
            mask_sizes=completion.mask_sizes,
            mask_ids=completion.mask_ids,
            media=[replace(each, data=b"") for each in completion.media],
            expanded_prompt=prompt[shared[0] :],
            routing=routing and replace(routing, ids=experts[shared[1] :]),
            shared=shared,
            checksum=zlib.crc32(prompt + experts),
            top_logprobs=completion.top_logprobs,
        )
        if turn != self._earlier.get(self._count):
            self._journal.unsaved[JournalKey(self.episode, self._count)] = turn
        self._count, self._last = self._count + 1, (prompt, experts)
        if self._count > self.stored:
            self.stored, self._journal.has_advanced = self._count, True
