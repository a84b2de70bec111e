"""A verifiers taskset: guess a digit in three tries. It knows nothing of Rollstream."""

import re

import verifiers.v1 as vf
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import ProgramResult, Runtime

__all__ = ["ChatHarness", "GuessEnv", "GuessTaskset"]

TRIES = 3
HTTP = DefaultAsyncHttpxClient(trust_env=False)


def guess_in(reply: str | None) -> int:
    digits = re.findall(r"\d", reply or "")
    return int(digits[-1]) if digits else -1


class GuessData(vf.TaskData):
    digit: int


class GuessTask(vf.Task[GuessData, vf.State, vf.TaskConfig]):
    @vf.reward
    async def found(self, trace: vf.Trace) -> float:
        return float(guess_in(trace.last_reply) == self.data.digit)


class GuessTaskset(vf.Taskset[GuessTask, vf.TasksetConfig]):
    def load(self) -> list[GuessTask]:
        prompt = f"Guess my digit, from 0 to 9. You have {TRIES} tries. Reply with one digit."
        return [GuessTask(GuessData(prompt=prompt, digit=n), self.config.task) for n in range(10)]


class GuessEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class GuessEnv(vf.Env[GuessEnvConfig]):
    async def run(self, task: GuessTask, agents: vf.Agents) -> None:
        async with agents.player.interaction(task) as game:
            segment = await game.turn()
            for _ in range(TRIES - 1):
                guess = guess_in(segment.last_reply)
                if segment.terminated or guess == task.data.digit:
                    break
                segment = await game.turn("Higher." if guess < task.data.digit else "Lower.")


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """One call a turn, in this process. verifiers' own harnesses first install a program."""

    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> ProgramResult:
        if isinstance(data.prompt, str):
            messages = [{"role": "user", "content": data.prompt}]
        else:
            messages = [message_to_wire(message) for message in data.prompt]
        client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=HTTP)
        await client.chat.completions.create(model=ctx.model, messages=messages)
        return ProgramResult(exit_code=0, stdout="", stderr="")
