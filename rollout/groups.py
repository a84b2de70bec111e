"""From a task to its scored trajectories."""

import copy
import uuid
from typing import Any

from msgspec.structs import replace

from rollout.chat import tools_of
from rollout.client import InferenceClient, all_or_first_error
from rollout.episode import Episode
from rollout.wire import Sampling, derive_seed, packed
from rollout.workflows.history import normalise
from rollout.workflows.loading import load_workflow
from rollout.workflows.playing import Outcome, Workflow, play
from schemas.config import Config
from schemas.errors import TaskError
from schemas.messages import Reply, Row, Scoring, Segment, Task, Trajectory

# Replies in one request, which saves both ends CPU. vLLM takes at most its --max-num-seqs.
MOST_AT_ONCE = 8


def check_workflow(config: Config) -> None:
    """Raises InputError for a workflow that cannot be loaded, or that refuses its kwargs."""
    load_workflow(config.rollout)


class GroupSampler:
    def __init__(self, config: Config, client: InferenceClient, scoring: Scoring) -> None:
        self.client = client
        self.scoring = scoring
        self.config = config
        rollout = config.rollout
        self.workflow = load_workflow(rollout)
        self.sampling = Sampling(
            rollout.max_tokens,
            rollout.temperature,
            rollout.top_p,
            rollout.top_k,
            tuple(rollout.stop),
        )

    async def sample(self, task: Task) -> list[Trajectory]:
        """Raises TaskError if any episode or reward fails: a group is whole or it is nothing."""
        samplings = [
            replace(self.sampling, seed=derive_seed(self.config.run.seed, task.id, i))
            for i in range(self.config.rollout.group_size)
        ]
        # One session for the whole group, so that one server's cache holds their common prompt.
        session = uuid.uuid4().hex
        try:
            if self.workflow:
                trajectories, unscored = await self._play(
                    self.workflow, task.row, samplings, session
                )
            else:
                trajectories, unscored = await self._ask_once(task.row, samplings, session)
        finally:
            self.client.finish_session(session)
        if unscored:
            scores = await self.scoring(task.row, list(unscored.values()))
            for i, score in zip(unscored, scores, strict=True):
                trajectories[i].reward, trajectories[i].rewards = score.reward, score.rewards
        return trajectories

    async def _ask_once(
        self, row: Row, samplings: list[Sampling], session: str
    ) -> tuple[list[Trajectory], dict[int, Reply]]:
        """The trajectories, and by their index the replies that need a score."""
        asked = row.prompt if isinstance(row.prompt, str) else normalise(row.prompt)
        prompt = self.client.render_chat_completion(asked, tools_of(row.extra))
        # vLLM refuses several greedy replies in one request.
        size = MOST_AT_ONCE if self.sampling.temperature else 1
        requests = [
            replace(samplings[i], n=len(samplings[i : i + size]))
            for i in range(0, len(samplings), size)
        ]
        replies = await all_or_first_error(
            self.client.generate_many(prompt, each, session) for each in requests
        )
        completions = [completion for reply in replies for completion in reply]
        prefix = packed("i", prompt)
        trajectories, unscored = [], {}
        for i, each in enumerate(completions):
            ids = packed("i", each.token_ids)
            logprobs, versions = each.logprobs.tobytes(), each.versions.tobytes()
            segment = Segment(prefix + ids, len(prompt), logprobs, versions)
            tokens, truncated = len(each.token_ids), each.finish_reason == "length"
            trajectories.append(Trajectory([segment], each.text, tokens, truncated))
            unscored[i] = Reply(each.text, tokens, truncated, token_ids=ids)
        return trajectories, unscored

    async def _play(
        self, workflow: Workflow, row: Row, samplings: list[Sampling], session: str
    ) -> tuple[list[Trajectory], dict[int, Reply]]:
        async def play_one(sampling: Sampling) -> tuple[Episode, Outcome]:
            columns = self._columns(row)
            episode = Episode(self.client, self.config.rollout, sampling, session, row.prompt)
            with self.client.gateway.admit(episode):
                return episode, await play(workflow, episode, columns)

        played = await all_or_first_error(map(play_one, samplings))
        _check_rewards_agree([outcome for _, outcome in played])
        trajectories, unscored = [], {}
        for i, (episode, outcome) in enumerate(played):
            trajectories.append(each := episode.trajectory())
            if outcome.reward is None:
                ids = b"".join(packed("i", turn.token_ids) for turn in episode.completions)
                unscored[i] = Reply(
                    each.completion, each.tokens, each.truncated, each.messages, ids
                )
            else:
                each.reward, each.rewards = outcome.reward, {"workflow": outcome.reward}
        return trajectories, unscored

    def _columns(self, row: Row) -> dict[str, Any]:
        """The row as a dict that one episode may change."""
        # The reader took these out of their columns, and environments still look for them there.
        data = self.config.data
        asked = ("question", "problem") if isinstance(row.prompt, str) else ("messages",)
        aliases = dict.fromkeys(filter(None, (*asked, data.prompt_column)), row.prompt)
        if row.answer is not None:
            names = filter(None, ("ground_truth", "solution", data.answer_column))
            aliases |= dict.fromkeys(names, row.answer)
        return copy.deepcopy({"answer": row.answer} | aliases | row.extra | {"prompt": row.prompt})


def _check_rewards_agree(outcomes: list[Outcome]) -> None:
    """The scorers' reward for an interrupted episode is no match for its siblings' own."""
    interruptions = [outcome.interruption for outcome in outcomes if outcome.interruption]
    if interruptions and any(outcome.reward is not None for outcome in outcomes):
        raise TaskError(
            f"At a limit, the workflow raised {interruptions[0]} and so gave no reward. "
            "Catch that and return one."
        )
