"""`rollstream check`: tries each part of a config with the code that `train` starts with."""

import asyncio
import copy
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext
from itertools import cycle, islice

from rollstream.common.media import hashes_in
from rollstream.common.text import redacted
from rollstream.dashboard import serving
from rollstream.launch.local_redis import check_queue, live_url, redis_program, refuse_unseen_redis
from rollstream.launch.planning import Plan
from rollstream.launch.preflight import checked_data, refuse_folder, reserving, verified_checkpoint
from rollstream.launch.servers import refuse_unservable, vllm_executable
from rollstream.launch.services import rehearse_learner
from rollstream.learner.advantages import own_function
from rollstream.learner.schedule import learning_rate
from rollstream.monitor.concerns import concerns
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import connect
from rollstream.planner import Placement, report
from rollstream.planner.choice import with_engine
from rollstream.rollout.admin import AdminError, ServerAdmin, admin_session, base_url
from rollstream.rollout.admission import check_protocol, check_sampling
from rollstream.rollout.chat.messages import HARMONY
from rollstream.rollout.chat.renderer import Chat, checked_chat
from rollstream.rollout.sampler import load_workflow, load_workflows_of_sources
from rollstream.rollout.teacher import Teachers
from rollstream.schemas.config import Config
from rollstream.schemas.config.rollout import GIVE_REWARDS
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Group, Reply, Row, Score, Trajectory, TurnRecord, packed
from rollstream.state import base_model, ownership, resume, room
from rollstream.state.checkpoints import Checkpoints
from rollstream.state.folder import holder
from rollstream.workers.advantage_fn import AdvantageFn
from rollstream.workers.scorer.pool import RewardPool

# The first this many rows of each source go through the chat template.
SAMPLE = 200
TEACHER_TIMEOUT = 120.0
WRONG = "No idea."
# Rewards differ in how they want an answer marked.
_FORMS = {
    "the answer itself": "{}",
    "the answer in a box": "The answer is $\\boxed{{{}}}$.",
    "the answer after ####": "#### {}",
    'the answer after "Answer:"': "Answer: {}",
    "the answer in a box after reasoning": "<think>\nLet me see.\n</think>\n$\\boxed{{{}}}$",
    "the answer in tags": "<think>\nLet me see.\n</think>\n<answer>{}</answer>",
}

Judgement = tuple[str, str]
"""One of "ok", "warning" and "failed", and the details."""
Finding = tuple[str, str, str]
"""The part that was checked, followed by its judgement."""


async def check_config(config: Config) -> AsyncIterator[Finding]:
    checks = _Checks(config)
    parts = ("config", "model", "data", "template", "workflow", "reward", "advantage")
    for part in (*parts, "learner", "machine", "redis", "servers", "teacher"):
        try:
            async for verdict, details in getattr(checks, part)():
                yield part, verdict, details
        except (InputError, TaskError, AdminError) as error:
            yield part, "failed", str(error)


class _Checks:
    """One method for each part. Later parts use what earlier ones have worked out."""

    def __init__(self, config: Config) -> None:
        self.settings = self.given = base_model.as_stored(config)
        self.chat: Chat | None = None
        self.rows: list[Row] = []
        self.scored: list[tuple[Row, list[Score]]] = []
        self.placement: Placement | None = None

    async def config(self) -> AsyncIterator[Judgement]:
        refuse_folder(self.settings)
        latest = Checkpoints(self.settings.run_folder).latest()
        if latest or self.given.model.adapter:
            base = base_model.to_go_on_from(self.given.folder, self.given)
            self.settings = self.given = base.pin(self.given)
        checkpoint = verified_checkpoint(self.settings, latest.kind if latest else "train")
        learning_rate(self.settings.learner, 1, self.settings.run.steps)
        resume.load_user_code(self.settings)
        yield "ok", f"resumes from step {checkpoint.step}" if checkpoint else "a new run"
        for concern in concerns(with_engine(self.settings)):
            yield "warning", concern

    async def model(self) -> AsyncIterator[Judgement]:
        plan = Plan.here(self.settings)
        placement = self.placement = plan.placement
        self.settings = placement.config
        if plan.is_refused:
            raise InputError(plan.refusal())
        yield "ok", str(placement)
        if not placement.fits:
            yield "warning", report.shortfall(placement)
        if shortage := room.shortage(self.settings, plan.checkpoint_bytes()):
            yield "warning", shortage

    async def data(self) -> AsyncIterator[Judgement]:
        counts = {"train": Counter[str](), "eval": Counter[str]()}
        samples: dict[str, list[Row]] = {"train": [], "eval": []}

        def note(purpose: str, row: Row) -> None:
            counts[purpose][row.source] += 1
            if counts[purpose][row.source] <= SAMPLE:
                samples[purpose].append(copy.copy(row))

        with checked_data(self.given, note) as (decided, _):
            self.rows = samples["train"] + samples["eval"]
        if self.placement and decided.model.images != self.settings.model.images:
            self.placement = Plan.here(decided).accepted()
            self.settings = self.placement.config
        for purpose, sources in counts.items():
            listing = ", ".join(f"{count:,} rows in {name}" for name, count in sources.items())
            none = "none, so `train` waits for `enqueue`" if purpose == "train" else "none"
            yield "ok", f"{purpose}: {listing or none}"

    async def template(self) -> AsyncIterator[Judgement]:
        if not self.placement:
            return
        warnings: list[str] = []
        chat = self.chat = checked_chat(self.settings, warnings.append)
        context = self.settings.model.max_length or 0
        async for finding in try_prompts(chat, self.rows or [Row("Hello")], context):
            yield finding
        for warning in warnings:
            yield "warning", warning

    async def workflow(self) -> AsyncIterator[Judgement]:
        rollout = self.settings.rollout
        load_workflow(rollout)
        unused = ", which gives the rewards: reward.fn is not used"
        for source in ("", *load_workflows_of_sources(rollout)):
            name, label = rollout.of(source).workflow, source and f"{source}: "
            yield "ok", label + name + (unused if name in GIVE_REWARDS else "")

    async def reward(self) -> AsyncIterator[Judgement]:
        if self.settings.reward.fn == "none":
            yield "ok", "none"
            return
        async with RewardPool(self.settings) as pool:
            # A workflow may give rewards itself, or build what the reward reads.
            rows = [row for row in self.rows if not self.settings.rollout.of(row.source).has_turns]
            await pool.probe()
            if not rows:
                yield "ok", "it loads"
            for row in {row.source: row for row in reversed(rows)}.values():
                if self.settings.only_distils(row.source):
                    yield "ok", f"{row.source}: none, so it learns from its teacher alone"
                    continue
                findings, scores = await try_reward(self.settings, pool, row, self._encode)
                self.scored.append((row, scores))
                for finding in findings:
                    yield finding

    def _encode(self, text: str) -> list[int]:
        return self.chat.encode(text) if self.chat else []

    async def advantage(self) -> AsyncIterator[Judgement]:
        if own_function(self.settings.learner):
            async for finding in try_advantage(self.settings, self.rows, self.scored):
                yield finding

    async def learner(self) -> AsyncIterator[Judgement]:
        if self.placement:
            await rehearse_learner(self.placement)
            models = "the model, its critic" if self.settings.has_critic else "the model"
            yield "ok", f"it takes {models}, and the loss {self.settings.learner.loss}"

    async def machine(self) -> AsyncIterator[Judgement]:
        monitor = self.settings.monitor
        if holder(self.settings.run_folder.lock("supervisor")):
            yield "warning", "the run is live, and `train` starts no second one in its folder"
        elif self.placement:
            dashboard = serving(self.settings, monitor.host, monitor.port)
            with reserving(self.placement):
                async with dashboard if monitor.dashboard else nullcontext():
                    pass
            yield "ok", "no other run has its GPUs, servers or dashboard's port"

    async def redis(self) -> AsyncIterator[Judgement]:
        placement = self.placement
        on_gpus = bool(placement and (placement.learner_gpus or placement.server_gpus))
        await refuse_unseen_redis(self.settings)
        unwise = await check_queue(self.settings, on_gpus=on_gpus)
        if url := live_url(self.settings):
            async with connect(url, self.settings.run.name) as store:
                await ownership.prove(self.settings, store, "lead")
                processes = await Registry(store).processes()
            yield "ok", f"{redacted(url)}, with {len(processes)} processes of this run"
        else:
            yield "ok", f"`train` starts {redis_program() or 'the embedded queue'}"
        for concern in unwise:
            yield "warning", concern

    async def servers(self) -> AsyncIterator[Judgement]:
        inference, model = self.settings.inference, self.settings.model
        if self.placement and self.placement.replicas:
            refuse_unservable(self.settings)
            program = inference.engine == "vllm" and vllm_executable(self.settings)
            yield "ok", f"`train` starts {program or 'the embedded server'}"
        async with admin_session() as http:
            for url in inference.urls:
                admin, warnings = ServerAdmin(http, base_url(url)), list[str]()
                try:
                    async with asyncio.timeout(30):
                        await check_protocol(admin, self.settings)
                        # A paused server would answer only once a run has given it weights.
                        if await admin.is_serving(5):
                            await check_sampling(admin, self.settings, model.name, warnings.append)
                    yield ("warning", warnings[0]) if warnings else ("ok", url)
                except (AdminError, TimeoutError) as error:
                    yield "failed", f"{url}: {str(error) or 'no answer in time'}"

    async def teacher(self) -> AsyncIterator[Judgement]:
        if self.placement and any(each.url for each in self.settings.teacher.variants):
            async for finding in try_teachers(self.settings):
                yield finding


async def try_prompts(chat: Chat, rows: list[Row], context: int) -> AsyncIterator[Judgement]:
    """Renders the rows as a rollout worker does, and compares their lengths with `context`."""
    prompts = [await chat.prompt_ids(row) for row in rows]
    for row, prompt in zip(rows, prompts, strict=True):
        chat.check_placeholders(prompt, len(hashes_in(row.prompt)))
    longest, first = max(map(len, prompts)), chat.tokenizer.decode(prompts[0])
    yield "ok", f"up to {longest} tokens in {len(rows)} prompts; the first is {first!r:.400}"
    if chat.tokenizer.chat_template:
        yield "ok", _describe_template(chat)
    if too_long := sum(len(prompt) >= context for prompt in prompts):
        verdict = "failed" if too_long == len(prompts) else "warning"
        yield verdict, f"{too_long} of them do not fit model.max_length = {context}."


def _describe_template(chat: Chat) -> str:
    ends, markers = sorted(chat.ends.tokens), chat.template.markers
    facts = [f"a turn ends at {', '.join([*ends, 'or an EOS']) if ends else 'an EOS'}"]
    closed = "" if markers == HARMONY else f"...{markers.close}"
    facts.append(f"reasoning is {markers.open.strip()}{closed}")
    if chat.template.writes_calls and not chat.parser.call_fault:
        facts.append(f"a call is {chat.parser.formats[0].example!r}")
    return "; ".join(facts)


async def try_reward(
    config: Config, pool: RewardPool, row: Row, encode: Callable[[str], Sequence[int]]
) -> tuple[list[Judgement], list[Score]]:
    """Checks that the reward prefers the row's own answer to a reply that has none.

    Returns verdicts with their details, and the two scores. `encode` gives a text's token ids.
    """

    async def score(*texts: str) -> list[Score]:
        ids = map(encode, texts)
        replies = [
            Reply(text, len(each), token_ids=packed("i", each))
            for text, each in zip(texts, ids, strict=True)
        ]
        return await pool.score(row, replies)

    parts = config.reward.parts.values()
    applying = {part.fn for part in parts if not part.sources or row.source in part.sources}
    # For `math`, all of a list is the answer. For the others, any item of it is.
    has_alternatives = isinstance(row.answer, list) and row.answer and "math" not in applying
    answer = row.answer[0] if has_alternatives else row.answer
    # A code row's answer is its tests, so no right reply is known.
    is_known = not (answer is None or "code" in applying or isinstance(answer, dict))
    tried = []
    for name, form in _FORMS.items():
        texts = form.format(answer if is_known else "pass"), WRONG
        scores = await score(*texts)
        right, wrong = (each.reward for each in scores)
        tried.append(f'{name} scores {right:g}, and "{WRONG}" {wrong:g}')
        if right > wrong or not is_known:
            findings = [("ok", tried[-1] if is_known else f'"{WRONG}" scores {wrong:g}')]
            break
    else:
        findings = [("warning", f"{tried[0]}. It does no better in a box, in tags or after ####.")]

    if config.data.eval and config.eval.of(row.source).samples == 1 and pool.batch_parts:
        advice = "If the reward compares replies, set eval.samples to 2 or more."
        try:
            alone = [(await score(text))[0].reward for text in texts]
            if alone != [right, wrong]:
                change = (
                    f"score {right:g} and {wrong:g} as a group, and {alone[0]:g} and {alone[1]:g}"
                )
                findings.append(("warning", f"two replies {change} alone. {advice}"))
        except TaskError as error:
            findings.append(("warning", f"on a single reply, {error} {advice}"))
    return [(verdict, f"{row.source}: {details}") for verdict, details in findings], scores


async def try_advantage(
    config: Config, rows: list[Row], scored: list[tuple[Row, list[Score]]]
) -> AsyncIterator[Judgement]:
    """Calls the user's advantage function on made-up groups.

    `scored` has what the reward gave a right and a wrong reply to some of the rows.
    """
    advantage_fn = AdvantageFn(config)
    firsts = {row.source: row for row in reversed(rows or [Row("Hello")])}.values()
    real = {row.source: scores for row, scores in scored}
    for row in firsts:
        rollout = config.rollout.of(row.source)
        names = [*config.reward.parts, *(["workflow"] if rollout.has_turns else [])]
        made_up = [Score(reward, dict.fromkeys(names, reward)) for reward in (1.0, 0.0)]
        scores = real.get(row.source, made_up)
        turns = min(2, rollout.max_turns) if rollout.has_turns else 1
        # A group of equal rewards is where a division by their deviation fails.
        for kind, some in (("mixed", scores), ("equal", scores[-1:])):
            episodes = islice(cycle(some), config.rollout.group_size)
            group = Group("", row, [_episode(score, turns, i) for i, score in enumerate(episodes)])
            rewards = [each.reward for each in group.trajectories]
            try:
                await advantage_fn.assign(group, row)
            except TaskError as error:
                yield "failed", f"{error} It was tried on made-up episodes with rewards {rewards}."
                return
            if kind == "mixed":
                first = group.trajectories[:2]
                pairs = (f"{each.reward:g} gets {_listed(each.advantages)}" for each in first)
                yield "ok", f"{row.source}: a reward of {', and one of '.join(pairs)}"


def _episode(score: Score, turns: int, index: int) -> Trajectory:
    records = [TurnRecord(segment=turn, start=0, tokens=index + 1) for turn in range(turns)]
    tokens = turns * (index + 1)
    return Trajectory([], "", tokens, reward=score.reward, rewards=score.rewards, turns=records)


def _listed(values: list[float]) -> str:
    return " then ".join(f"{value:.3g}" for value in values)


async def try_teachers(config: Config) -> AsyncIterator[Judgement]:
    """Examines each teacher as a rollout worker does, but waits for none."""
    config = config.with_rollout(request_timeout=TEACHER_TIMEOUT)
    tokenizer = Chat(config.model).tokenizer
    async with Teachers(config, tokenizer, config.model.max_length or 0) as teachers:
        for teacher in teachers.all:
            api, teacher.guard.waits = teacher.api, False
            try:
                await teacher.guard.confirm()
            except InputError as error:
                yield "failed", str(error)
            else:
                same = f"with the same {len(tokenizer):,} tokens"
                yield "ok", f"{api.where} serves {api.model}, {same}"
