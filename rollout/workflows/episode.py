"""An episode: one try of the model at a task, of one turn or many.

A workflow asks its `Episode` for replies. The episode enforces the limits, and puts each reply into
its trajectory, its transcript and the task's journal.
"""

import asyncio
from array import array
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollstream.common.media import Attachment, GroupImages, reference
from rollstream.common.prefixes import common_length
from rollstream.rollout.caches import Room
from rollstream.rollout.chat.history import History, MessageTree, nodes_of_reply
from rollstream.rollout.chat.messages import normalise
from rollstream.rollout.chat.tool_calls import Calls
from rollstream.rollout.client import ContextFull, InferenceClient
from rollstream.rollout.journal import TurnJournal, request_digest
from rollstream.rollout.protocol import Completion, Sampling, derive_seed
from rollstream.rollout.trajectory import TrajectoryBuilder
from rollstream.rollout.workflows.clock import EpisodeClock
from rollstream.rollout.workflows.own_reward import checked_agent
from rollstream.rollout.workflows.transcript import Transcript
from rollstream.schemas.errors import TaskError
from rollstream.schemas.messages import Message, Row, Tools, as_messages, copied, text_part

# Most seconds that a workflow gets past its time limit, in which to give a reward.
OVERTIME = 60.0


class LimitReached(Exception):
    """The episode has used up its turns, its tokens, the context or its time."""


class ContextOverflow(LimitReached):
    """One call's context leaves no room for a reply. A shorter call may follow."""

    def __init__(self, tokens: int, max_length: int) -> None:
        super().__init__(f"The conversation has reached model.max_length = {max_length}")
        # Only the server knows how many tokens an image takes.
        self.tokens = max(tokens, max_length)


@dataclass
class Turn:
    message: Message
    calls: Calls
    completion: Completion
    prompt_tokens: int


class Episode:
    """What a workflow is given. docs/environments.md lists the part that is public."""

    LimitReached = LimitReached
    untrained_model = "untrained"
    """An agent's calls for a model of this name are answered, and are no turns of the episode."""

    def __init__(
        self,
        client: InferenceClient,
        sampling: Sampling,
        room: Room,
        row: Row,
        images: GroupImages,
        journal: TurnJournal,
    ) -> None:
        settings = client.settings.of(row.source)
        self.max_tokens = settings.max_tokens
        self._key = partial(client.settings.key_for, row.source)
        self.prompt = as_messages(images.with_data_urls(row.prompt))
        self.model, self.max_length = client.model_name, client.max_length
        self.tokenizer = client.chat.tokenizer
        self.base_url = self.api_key = ""
        self.group_seed = 0
        """The same for all episodes of a task, and for every try of them."""
        self.builder = TrajectoryBuilder()
        self._final_limit = self._overflow = ""
        self.refused_requests = 0
        """Calls through the gateway that were refused for a limit, since the last turn."""
        self.last_refusal = ""
        """Why the gateway last refused a call for what it asked."""
        self.clock = EpisodeClock(settings.episode_timeout, self._time_out)
        self.halted: asyncio.Future[TaskError | None] = asyncio.Future()
        """Ends the workflow, whatever it catches: with a fault, or because its overtime is over."""
        self._client, self._settings, self._images = client, settings, images
        self._sampling, self._room, self._journal = sampling, room, journal
        self._row_chat = client.chat.for_row(row)
        self._chat = self._row_chat.for_messages(row.prompt)
        self._tree, self._history = MessageTree(), History(self._chat)
        self._transcript = Transcript(self.builder.trajectory)
        self._agents: dict[str, int] = {}
        self._given: list[Any] = []
        self._normalised: list[Message] = []
        """The latest call's messages, as they were given and as templates read them."""
        self._rendered: tuple[array[int], list[Message], Tools] | None = None
        self._turns, self._is_in_overtime = 0, False
        # With a token limit, calls run one at a time: each may use what the earlier ones left.
        self._budget_lock = asyncio.Lock() if settings.max_episode_tokens else nullcontext()

    @property
    def limit(self) -> str:
        """The setting that has ended the episode, or that its latest call ran into."""
        return self._final_limit or self._overflow

    @property
    def turns(self) -> int:
        """How many replies the model has given."""
        return self.builder.replies

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return self._chat.template.kwargs

    @property
    def is_spent(self) -> bool:
        """Whether a limit leaves it no further turn, however short the context."""
        return bool(self._final_limit)

    @property
    def is_overdue(self) -> bool:
        """Whether the workflow is being cancelled because its time is up."""
        return self.halted.done() and not self.halted.result()

    def api_key_for(self, agent: str) -> str:
        """A key whose calls are this agent's turns."""
        number = self._agents.setdefault(checked_agent(agent), len(self._agents))
        return f"{self.api_key}.{number}"

    def agent_with(self, key: str) -> str | None:
        """Whose turns the calls with this key are. None if it is not the episode's."""
        keys = {self.api_key_for(agent): agent for agent in list(self._agents)}
        return (keys | {self.api_key: ""}).get(key)

    def render(self, messages: str | list[Message], tools: Tools = None) -> list[int]:
        if isinstance(messages, str):
            # The workflow's own text, which may be rendered already.
            ids, messages = self._row_chat.render(messages, tools), as_messages(messages)
        else:
            messages = normalise(copied(self._images.with_references(messages)))
            ids = self._chat.render(messages, tools)
        self._rendered = array("i", ids), messages, tools
        return ids

    async def with_images_kept(self, messages: list[Message]) -> list[Message]:
        """Stores the messages' images now, in case a file or a canvas is later drawn over."""
        return list(await self._images.referring(messages))

    async def chat(
        self,
        messages: list[Message],
        tools: Tools = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        *,
        agent: str = "",
    ) -> Message:
        """The assistant's next message."""
        return (await self.turn(messages, tools, max_tokens, stop, agent=agent)).message

    async def turn(
        self,
        messages: list[Message],
        tools: Tools = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        *,
        agent: str = "",
        reads_files: bool = True,
        on_rendered: Callable[[], None] = lambda: None,
    ) -> Turn:
        with self.clock.stopped():
            messages = await self._normalise(messages, reads_files)
            path = self._tree.path(messages)
            context = await self._history.context(messages, path, tools)
            images = self._images.shown_in(messages)
            on_rendered()
            completion, request = await self._sample(context, max_tokens, stop, images, agent)
        reply, calls = self._chat.parse(completion.text, tools, request + completion.text.encode())
        trajectory = self.builder.trajectory
        trajectory.tool_calls += len(calls)
        if "tool_calls" in reply:
            trajectory.written[len(trajectory.contexts)] = completion.text
        nodes = nodes_of_reply(path, reply, completion.stop_string)
        self._transcript.add(messages, path, tools, reply, nodes)
        if self._settings.history == "append":
            self._history.add(nodes, tools, context + array("i", completion.token_ids))
        return Turn(reply, calls, completion, len(completion.expanded_prompt) // 4 or len(context))

    async def generate(
        self,
        token_ids: Sequence[int],
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        images: Sequence[Any] = (),
        *,
        agent: str = "",
    ) -> Completion:
        """Sample a reply after `token_ids`, with a placeholder for each image, and record it."""
        context, attached = array("i", token_ids), list(map(self._images.add, images))
        rendered, messages, tools = self._rendered or (None, [], None)
        with self.clock.stopped():
            completion, _ = await self._sample(context, max_tokens, stop, attached, agent)
        reply = {"role": "assistant", "content": completion.text}
        if rendered == context and len(self._images.shown_in(messages)) == len(attached):
            path = self._tree.path(messages)
            nodes = nodes_of_reply(path, reply, completion.stop_string)
            self._transcript.add(messages, path, tools, reply, nodes)
        else:
            self._transcript.add_after(*self._as_messages(context, completion), reply)
            self._transcript.keep_ids(context.tolist(), completion.token_ids, attached)
        return completion

    def _as_messages(
        self, context: "array[int]", completion: Completion
    ) -> tuple[int, list[Message]]:
        """The turn that the latest one continues, and what its context adds, as the user's."""
        read = completion.expanded_prompt or context.tobytes()
        follows, known = self.builder.continued_turn(read)
        text = self._chat.decode(array("i", read[known:]))
        images = [reference(each.hash) for each in completion.media if 4 * each.offset >= known]
        content = [*images, text_part(text)] if images else text
        return follows, [{"role": "user", "content": content}] if len(read) > known else []

    async def _normalise(self, messages: Any, reads_files: bool) -> list[Message]:
        """Copies of the messages as templates read them. Those of the last call are known."""
        if not (isinstance(messages, list | tuple) and messages):
            return normalise(messages)
        known = common_length(self._given, list(messages))
        given, normalised = self._given[:known], self._normalised[:known]
        if new := copied(list(messages[known:])):
            referring = await self._images.referring(new, reads_files=reads_files)
            normalised += normalise(referring, first_number=known + 1)
            # A file or a canvas may have changed by the next call, so such a message equals none.
            pairs = zip(new, referring, strict=True)
            given += [own if own == kept or not reads_files else object() for own, kept in pairs]
        self._given, self._normalised = given, normalised
        return normalised

    async def _sample(
        self,
        context: "array[int]",
        max_tokens: int | None,
        stop: str | Sequence[str],
        images: list[Attachment],
        agent: str,
    ) -> tuple[Completion, bytes]:
        """The recorded or a new reply, and the digest of the request."""
        agent = checked_agent(agent)
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens is {max_tokens}, and must be at least 1")
        async with self._budget_lock:
            budget, ids = self._take_turn(len(context)), context.tobytes()
            sampling = replace(
                self._sampling,
                max_tokens=min(budget, max_tokens or budget),
                stop=(*self._sampling.stop, *([stop] if isinstance(stop, str) else stop)),
                seed=derive_seed(self._sampling.seed, self._turns),
            )
            request = request_digest(ids, sampling, images)
            completion = self._journal.replay(request, images)
            completion = completion or await self._ask(context, sampling, images)
            self._journal.add(request, completion, self.builder.add(ids, completion, agent).routing)
        return completion, request

    async def _ask(
        self, prompt: "array[int]", sampling: Sampling, images: list[Attachment]
    ) -> Completion:
        client = self._client
        try:
            async with client.caches.turn(self._room, prompt) as affinity:
                # Only at their start are a group's episodes likely to show the same images.
                if images and not self.turns and self._settings.group_size > 1:
                    await client.upload(prompt, affinity, images)
                completion = await client.generate(prompt, sampling, affinity, images)
            client.caches.note_reply(self._room, prompt, completion)
            return completion
        except TaskError as error:
            # Only the server knows how many tokens an image takes.
            if isinstance(error, ContextFull) and self.turns:
                self._turns -= 1
                raise self._overflowed(len(prompt)) from None
            self._halt(error)
            raise

    def _take_turn(self, context_length: int) -> int:
        """Counts a turn and returns the most tokens that it may have. Raises LimitReached."""
        settings = self._settings
        left = settings.max_tokens
        if settings.max_episode_tokens:
            left = settings.max_episode_tokens - self.builder.trajectory.tokens
        if self._turns >= settings.max_turns:
            self._final_limit = f"{self._key('max_turns')} = {settings.max_turns}"
        elif left <= 0:
            self._final_limit = f"{self._key('max_episode_tokens')} = {settings.max_episode_tokens}"
        if self._final_limit:
            raise LimitReached(f"The episode has reached {self._final_limit}")
        if self.turns and context_length >= self.max_length:
            raise self._overflowed(context_length)
        self._overflow, self.refused_requests = "", 0
        self._turns += 1
        return min(settings.max_tokens, left)

    def _overflowed(self, tokens: int) -> ContextOverflow:
        self._overflow = f"model.max_length = {self.max_length}"
        return ContextOverflow(tokens, self.max_length)

    def _time_out(self) -> None:
        seconds = self._settings.episode_timeout
        limit = f"{self._key('episode_timeout')} = {seconds:g} seconds"
        if not self.turns:
            self._halt(TaskError(f"The workflow spent over {limit} before the model's first turn."))
        elif self._is_in_overtime:
            self._halt(None)
        else:
            self._final_limit, self._is_in_overtime = self._final_limit or limit, True
            self.clock.extend(min(seconds, OVERTIME))

    def _halt(self, error: TaskError | None) -> None:
        if not self.halted.done():
            self.halted.set_result(error)


Workflow = Callable[[Episode, dict[str, Any]], Awaitable[Any]]
