"""Continuous batching, on the one thread that touches the model."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import numpy as np

from rollstream.embedded.adapters import Adapters
from rollstream.embedded.attention import Cache, CachedPrompt, NewTokens
from rollstream.embedded.model import Model
from rollstream.embedded.protocol import PauseMode, RequestError
from rollstream.embedded.sampling import Sequence, sample
from rollstream.embedded.threads import ThreadCount
from rollstream.embedded.weights import WeightLoader

# A step admits no more once it has this many prompt tokens, so a pause never waits long.
PREFILL_TOKENS = 512


class Scheduler:
    """Each step admits the sequences that fit, and gives every running one a token.

    A sequence holds slots for its longest reply from the start, so none is ever preempted.
    """

    def __init__(self, model: Model, max_sequences: int, cache_bytes: int) -> None:
        self.model, self.max_sequences = model, max_sequences
        tokens = min(cache_bytes // model.cache_bytes_per_token(), max_sequences * model.max_length)
        self.cache = Cache(max(tokens, model.max_length))
        self.adapters = Adapters(model.network)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self, version: str) -> None:
        self._retire()
        prefills: dict[CachedPrompt, NewTokens] = {}
        prompts = self._admit(prefills)
        # One forward pass for each adapter. Sequences share a prompt only under the same one.
        for adapter in dict.fromkeys(sequence.adapter for sequence in self.running):
            sequences = [sequence for sequence in self.running if sequence.adapter == adapter]
            with self.adapters.applied(adapter):
                self._advance(sequences, prompts, prefills, version)
        self._retire()

    def _advance(
        self,
        sequences: list[Sequence],
        prompts: dict[Sequence, CachedPrompt],
        prefills: dict[CachedPrompt, NewTokens],
        version: str,
    ) -> None:
        """Gives each sequence a token. Those that start now are in `prompts`, and come last."""
        decodes = [
            NewTokens(s.tokens[-1:], s.slots[: len(s.tokens)], s.images)
            for s in sequences
            if s not in prompts
        ]
        starting = [prompts[sequence] for sequence in sequences[len(decodes) :]]
        prefills = {prompt: new for prompt, new in prefills.items() if prompt in starting}
        rows = []
        if decodes or prefills:
            rows = list(self.model.logits(self.cache, decodes, list(prefills.values())))
        for prompt, logits in zip(prefills, rows[len(decodes) :], strict=True):
            prompt.logits = logits.clone()
        rows[len(decodes) :] = [prompt.logits for prompt in starting if prompt.logits is not None]
        draws = [1 - sequence.random.random() for sequence in sequences]
        tokens = sample(rows, [sequence.params for sequence in sequences], draws)
        for sequence, (token, mask) in zip(sequences, tokens, strict=True):
            sequence.score_prompt()
            sequence.keep_experts(self.cache.experts)
            sequence.append(token, version, mask)

    def abort(self) -> None:
        for sequence in (*self.running, *self.waiting):
            sequence.finish("abort")
        self.waiting.clear()
        self._retire()

    def clear_cache(self) -> None:
        """Forget all keys and values. Running sequences compute theirs again."""
        for sequence in reversed(self.running):
            self.cache.release(sequence.slots)
            self.waiting.appendleft(sequence)
        self.running.clear()
        self.cache.forget_prompts()

    def _admit(self, prefills: dict[CachedPrompt, NewTokens]) -> dict[Sequence, CachedPrompt]:
        """Start waiting sequences. Returns their prompts, and adds new ones to `prefills`."""
        prompts = {}
        budget = PREFILL_TOKENS
        while self.waiting and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            if sequence.reply.cancelled():
                self.waiting.popleft()
                continue
            tokens = np.array(sequence.tokens)
            prompt = self.cache.find(sequence.salt, tokens)
            if prompt and (prompt.logits is not None or prompt in prefills):
                shared = prompt.slots
            elif budget > 0:
                prompt, shared = None, self.cache.longest_prefix(sequence.salt, tokens[:-1])
            else:
                break
            slots = self.cache.extend(shared, sequence.max_length)
            if slots is None:
                break
            if not prompt:
                prompt = CachedPrompt(tokens, slots[: len(tokens)])
                self.cache.remember(sequence.salt, prompt)
                prefills[prompt] = NewTokens(
                    sequence.tokens[len(shared) :], prompt.slots, sequence.images
                )
                budget -= len(tokens) - len(shared)
            sequence.slots = slots
            self.running.append(self.waiting.popleft())
            prompts[sequence] = prompt
        return prompts

    def _retire(self) -> None:
        running = []
        for sequence in self.running:
            if sequence.reply.done():
                self.cache.release(sequence.slots)
            else:
                running.append(sequence)
        self.running = running


class Engine:
    """Steps the scheduler, and runs commands such as a pause or an update between the steps.

    Other threads read its flags, and reach every method but `run` through `submit`.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.weights = WeightLoader(scheduler.model)
        self.paused = False
        self.asleep: set[str] = set()
        """Of "weights" and "kv_cache", those that are not in memory."""
        self._rejecting = False
        self._held: list[Sequence] = []
        self._commands: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._drained: list[Future[None]] = []

    def submit(self, command: Callable[[], Any]) -> Future[Any]:
        result: Future[Any] = Future()
        # A command runs even if its caller hangs up.
        result.set_running_or_notify_cancel()
        self._commands.put((command, result))
        return result

    def run(self) -> None:
        threads = ThreadCount()
        while True:
            while not (self._can_step() and self._commands.empty()):
                command, result = self._commands.get()
                try:
                    result.set_result(command())
                except Exception as error:
                    result.set_exception(error)
                self._report_drained()
            threads.adjust()
            self.scheduler.step(self.weights.version)
            self._report_drained()

    def add(self, sequences: list[Sequence]) -> None:
        if self._rejecting:
            raise RequestError(503, "Generation is paused. Retry after it resumes.")
        if (adapter := sequences[0].adapter) and adapter not in self.scheduler.adapters.folders:
            raise RequestError(404, f"The model `{adapter}` does not exist.")
        (self._held if self.paused else self.scheduler.waiting).extend(sequences)

    def pause(self, mode: PauseMode) -> Future[None]:
        self._rejecting = mode != "keep"
        return self.stop(mode)

    def stop(self, mode: PauseMode) -> Future[None]:
        """Hold new requests back. The result is set once generation has stopped."""
        self.paused = True
        stopped: Future[None] = Future()
        stopped.set_running_or_notify_cancel()
        if mode == "abort":
            self._release_held()
            self.scheduler.abort()
        if mode == "wait":
            self._drained.append(stopped)
        else:
            stopped.set_result(None)
        return stopped

    def resume(self) -> None:
        self.paused = self._rejecting = False
        self._release_held()

    def sleep(self, level: int) -> None:
        self.scheduler.clear_cache()
        self.scheduler.cache.layers.clear()
        if "weights" not in self.asleep:
            self.weights.offload(discard=level == 2)
        self.asleep = {"weights", "kv_cache"}

    def wake_up(self, tags: list[str]) -> bool:
        """As in vLLM, a tag that is not asleep wakes nothing, and a full wake also resumes."""
        waking = set(tags or self.asleep) - {"scheduling"}
        if waking <= self.asleep:
            if "weights" in waking:
                self.weights.restore()
            self.asleep = self.asleep - waking
        if not self.asleep:
            self.resume()
        return not self.asleep

    def change_weights(self, change: Callable[[Any], None], source: Any) -> None:
        self.scheduler.cache.forget_logits()
        change(source)

    def unload_adapter(self, name: str) -> None:
        scheduler = self.scheduler
        sequences = (*scheduler.running, *scheduler.waiting, *self._held)
        if any(each.adapter == name and not each.reply.done() for each in sequences):
            raise RequestError(409, f"Requests are using the adapter '{name}'.")
        scheduler.adapters.unload(name)

    def _can_step(self) -> bool:
        is_draining = bool(self._drained)
        return self.scheduler.busy and not self.asleep and (is_draining or not self.paused)

    def _release_held(self) -> None:
        self.scheduler.waiting.extend(self._held)
        self._held.clear()

    def _report_drained(self) -> None:
        while self._drained and not self.scheduler.busy:
            self._drained.pop().set_result(None)
