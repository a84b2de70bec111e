"""Runs Harbor's trials for `harbor.py`. It runs by its path, in Harbor's own Python.

Importing Harbor takes seconds, so one *host* does that, and forks a *keeper* for each socket that
arrives on its standard input. The keeper forks a *runner*, which plays the trial, and then removes
whatever that has left. When the socket closes, the trial is cancelled.

A container does not end with the process that started it. So the host leaves its parent's tree of
processes, in order to be there to remove it when that whole tree is killed.
"""

import asyncio
import fcntl
import gc
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

TrialData = dict[str, Any]

# Seconds that a cancelled trial gets to stop its sandbox, and that Docker gets for one command.
GRACE = 120
# Seconds for what Harbor does without a time limit of its own, such as copying files.
SLACK = 600
NO_TIMEOUT = 1e9
KEY_VARIABLE = "ROLLSTREAM_EPISODE_KEY"
OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
STOP_AGENT, CANCEL = signal.SIGUSR1, signal.SIGTERM

# Those that the gateway serves, each with the provider by which LiteLLM knows it.
API_FORMATS = {
    "openai_chat_completions": "openai",
    "openai_responses": "openai",
    "anthropic_messages": "anthropic",
}
SET_BY_US = {
    *("agent.model_name", "agent.base_url", "agent.model_api_key_name", "agent.max_timeout_sec"),
    *("agent.override_timeout_sec", "environment.delete", "verifier.disable"),
}
_PROJECT = '{{.Label "com.docker.compose.project"}}'
# How to list each kind of thing that Compose makes, with its project's name, and to remove it.
LEFTOVERS = (
    (["ps", "--all", "--format", "{{.ID}} " + _PROJECT], ["rm", "--force", "--volumes"]),
    (["network", "ls", "--format", "{{.ID}} {{.Name}}"], ["network", "rm"]),
    (["volume", "ls", "--format", "{{.Name}} {{.Name}}"], ["volume", "rm"]),
    (["images", "--format", "{{.Repository}} {{.Repository}}"], ["rmi"]),
)


class TrialSettings:
    """What all trials share. Raises if Harbor would refuse it."""

    def __init__(self, options: TrialData) -> None:
        from harbor.agents.factory import AgentFactory
        from harbor.environments.docker.docker import DockerEnvironment
        from harbor.environments.factory import EnvironmentFactory
        from harbor.models.trial import config

        self.agent = _table(config.AgentConfig, "agent", "name", options)
        self.environment = _table(config.EnvironmentConfig, "environment", "type", options)
        self.verifier = _table(config.VerifierConfig, "verifier", "import_path", options)
        self.agent_class = AgentFactory.get_agent_class_from_config(self.agent)
        self._refuse_unreachable(options["gateway_is_local"])
        example = dict(base_url="http://localhost/v1", api_key="key", untrained_model="untrained")
        AgentFactory.run_preflight(self.agent_for(example | dict(max_length=4096, max_tokens=1)))
        sandbox = self.environment
        kind = EnvironmentFactory.get_environment_class(sandbox.type, sandbox.import_path)
        kind.preflight(kwargs=sandbox.kwargs)
        self.engine = list(kind.runtime().engine) if issubclass(kind, DockerEnvironment) else []
        self.prefix = f"rollstream-{Path(self.engine[0]).name if self.engine else 'trial'}-"

    def _refuse_unreachable(self, gateway_is_local: bool) -> None:
        from harbor.agents.installed.base import BaseInstalledAgent

        sandbox = self.environment
        may_share_network = sandbox.import_path or sandbox.extra_docker_compose
        is_apart = not may_share_network and sandbox.type.value != "singularity"
        if gateway_is_local and is_apart and issubclass(self.agent_class, BaseInstalledAgent):
            raise ValueError(
                f"{self.agent_class.name()} calls the model from inside its sandbox. Set "
                "rollout.gateway_host to an address that it reaches, such as 172.17.0.1 in Docker."
            )

    def agent_for(self, episode: TrialData) -> Any:
        """The agent's config, pointed at this episode's gateway."""
        agent, kind = self.agent.model_copy(deep=True), self.agent_class
        url, key = episode["base_url"], episode["api_key"]
        # The episode's own clock is the limit, since it leaves out the waits for the model.
        agent.override_timeout_sec, agent.model_name = NO_TIMEOUT, "policy"
        ours = {KEY_VARIABLE: key, "ANTHROPIC_DEFAULT_HAIKU_MODEL": episode["untrained_model"]}
        agent.env = OFFLINE | agent.env | ours
        if not kind.capabilities.base_url and not kind.__module__.startswith("harbor."):
            agent.env |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": key}
            agent.env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}
            return agent
        spoken = kind.MODEL_CONNECTION.supported_api_formats if kind.capabilities.base_url else []
        formats = [each for each in spoken if each.value in API_FORMATS]
        if not formats:
            raise ValueError(f"{kind.name()} cannot call a model by OpenAI's or Anthropic's API.")
        agent.model_api_format = agent.model_api_format or formats[0]
        agent.model_name = f"{API_FORMATS.get(agent.model_api_format.value)}/policy"
        agent.base_url, agent.model_api_key_name = url, KEY_VARIABLE
        if kind.name() == "terminus-2":
            agent.kwargs = _terminus_defaults(episode) | agent.kwargs
        return agent


def _table(model: Any, section: str, name_key: str, options: TrialData) -> Any:
    """One of Harbor's configs, from its table or from a name alone."""
    table = options[section]
    if isinstance(table, str):
        table = {"import_path" if ":" in table else name_key: table}
    for key in table:
        if f"{section}.{key}" in SET_BY_US:
            raise ValueError(f"{section}.{key} is set by Rollstream.")
        if key not in model.model_fields:
            raise ValueError(f"{section} has no key {key!r}, only {', '.join(model.model_fields)}.")
    if section == "agent" and not {"name", "import_path"} & table.keys():
        table["name"] = "terminus-2"
    file, _, name = str(table.get("import_path")).rpartition(":")
    if file.endswith(".py"):
        sys.path.append(os.path.dirname(file))
        table["import_path"] = f"{Path(file).stem}:{name}"
    return model.model_validate(table)


def _terminus_defaults(episode: TrialData) -> TrialData:
    """It must know the context to summarise in time. Nobody would see a recording."""
    sizes = {"max_input_tokens": episode["max_length"], "max_output_tokens": episode["max_tokens"]}
    costs = {"input_cost_per_token": 0, "output_cost_per_token": 0}
    return {
        "model_info": sizes | costs | {"litellm_provider": "openai"},
        "proactive_summarization_threshold": min(8000, episode["max_length"] // 4),
        "record_terminal_session": False,
    }


def _warm_up_terminus() -> None:
    """Does once what LiteLLM would do in each fork, which is most of a short trial's work."""
    import litellm

    message = {"role": "user", "content": "Hi"}
    litellm.token_counter(model="openai/policy", messages=[message])
    litellm.ModelResponse(choices=[{"message": message}], usage={}).model_dump()


class TrialRunner:
    """Plays one trial, and tells the episode of each phase and of the result."""

    def __init__(self, line: socket.socket, episode: TrialData) -> None:
        self.line, self.episode = line, episode
        self.patience = SLACK
        self.agent_error: TrialData = {}
        self._instruction = episode["instruction"]
        self._is_stopped = asyncio.Event()

    async def run(self, settings: TrialSettings, folder: Path) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        loop.add_signal_handler(STOP_AGENT, self._is_stopped.set)
        loop.add_signal_handler(CANCEL, task.cancel)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [STOP_AGENT, CANCEL])
        try:
            outcome = await self._play(settings, folder)
        except Exception as error:
            outcome = {"fault": f"{type(error).__name__}: {error}"}
        self._tell(phase="end", **outcome, **self.agent_error)

    async def _play(self, settings: TrialSettings, folder: Path) -> TrialData:
        from harbor.models.trial.config import TaskConfig, TrialConfig
        from harbor.trial.trial import Trial

        config = TrialConfig(
            task=TaskConfig(path=self.episode["task"]),
            trials_dir=folder,
            trial_name=folder.name,
            agent=settings.agent_for(self.episode),
            environment=settings.environment,
            verifier=settings.verifier,
        )
        trial = await Trial.create(config)
        for method in ("run", "resume", "load"):
            setattr(trial.agent, method, partial(self._run_agent, getattr(trial.agent, method)))
        steps = [each.verifier.timeout_sec or 0 for each in trial.task.config.steps or ()]
        self.patience += trial.environment_build_timeout_sec + trial.agent_setup_timeout_sec
        self.patience += max([trial.verifier_timeout_sec, *steps])
        self._tell(phase="sandbox")
        result = await trial.run()
        # With a reward, the trial's own exception can only be from stopping its sandbox.
        for part in [*(result.step_results or ()), result]:
            if (error := part.exception_info) and not part.verifier_result:
                printed = "".join(map(_tail, folder.rglob("test-stdout.txt")))
                return {"fault": f"{error.exception_type}: {error.exception_message}{printed}"}
        return {"rewards": result.verifier_result.rewards or {}}

    async def _run_agent(self, run: Callable[..., Awaitable[None]], **arguments: Any) -> None:
        """However the agent ends, the verifier follows. The episode judges the agent's error."""
        from harbor.models.trial.error_policy import policy_for

        if self._is_stopped.is_set():
            return
        # The row's prompt stands for the first step's instruction.
        arguments["instruction"] = self._instruction or arguments["instruction"]
        self._instruction = ""
        self._tell(phase="agent")
        agent = asyncio.ensure_future(run(**arguments))
        stop = asyncio.ensure_future(self._is_stopped.wait())
        try:
            await asyncio.wait([agent, stop], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._tell(phase="sandbox")
            stop.cancel()
            agent.cancel()
            await asyncio.wait([agent], timeout=10)
        if agent.done() and not agent.cancelled() and (error := agent.exception()):
            name = type(error).__name__
            self.agent_error = {
                "agent_error": f"{name}: {str(error)[-2000:]}",
                "is_gradable": policy_for(name).has_valid_reward,
            }

    def _tell(self, **report: Any) -> None:
        _send(self.line, report | {"patience": self.patience})


def _tail(file: Path) -> str:
    # The sandbox wrote it, and could have made it a link to one of this machine's files.
    if file.is_symlink() or not file.is_file():
        return ""
    return f" The verifier printed: {file.read_bytes()[-300:].decode(errors='replace')}"


def keep_trial(line: socket.socket, settings: TrialSettings) -> None:
    """Has a runner play the trial, and leaves nothing of it. Our end of `line` closes last."""
    episode = json.loads(line.makefile("rb").readline())
    host = urlsplit(episode["base_url"]).hostname
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = f"{direct},{host}" if direct else host
    signal.pthread_sigmask(signal.SIG_BLOCK, [STOP_AGENT, CANCEL])
    try:
        folder, (ended, held_by_runner) = _locked_folder(settings.prefix), os.pipe()
        runner = fork(lambda: asyncio.run(TrialRunner(line, episode).run(settings, folder)))
    except OSError as error:
        return _send(line, {"phase": "end", "fault": f"It cannot start: {error}"})
    try:
        os.close(held_by_runner)
        while ended not in select.select([line.fileno(), ended], [], [])[0]:
            if not _receive(line):
                os.kill(runner, CANCEL)
                select.select([ended], [], [], GRACE)
                break
            os.kill(runner, STOP_AGENT)
    finally:
        with suppress(OSError):
            os.killpg(runner, signal.SIGKILL)
        os.waitpid(runner, 0)
        remove_trial(folder, settings.engine)


def _locked_folder(prefix: str) -> Path:
    """It gets its name once it is locked, or another host could take it for abandoned."""
    folder = Path(tempfile.mkdtemp())
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    return folder.rename(folder.with_name(prefix + uuid.uuid4().hex[:16]))


def _send(line: socket.socket, report: TrialData) -> None:
    with suppress(OSError):
        line.sendall(json.dumps(report).encode() + b"\n")


def _receive(line: socket.socket) -> bytes:
    try:
        return line.recv(1)
    except ConnectionError:
        return b""


def remove_trial(folder: Path, engine: list[str]) -> None:
    """If the engine fails, the folder stays, so that the next host tries again."""

    def ask(*arguments: str) -> str:
        return subprocess.check_output([*engine, *arguments], text=True, timeout=GRACE)

    with suppress(OSError, subprocess.SubprocessError):
        for listing, removal in LEFTOVERS if engine else ():
            found = [line.split()[0] for line in ask(*listing).splitlines() if folder.name in line]
            if found:
                ask(*removal, *found)
        shutil.rmtree(folder)


def remove_abandoned(settings: TrialSettings) -> None:
    """Removes the trials whose keepers were killed, as when the machine went down."""
    for folder in Path(tempfile.gettempdir()).glob(settings.prefix + "[0-9a-f]" * 16):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_trial(folder, settings.engine)


def serve(settings: TrialSettings) -> None:
    control = socket.socket(fileno=os.dup(0))
    # The worker waits until these are closed. A trial's errors reach it in the result.
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def start(work: Callable[[], None]) -> None:
        def as_child() -> None:
            # So that the worker notices if the host is gone.
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            work()

        fork(as_child)

    start(partial(remove_abandoned, settings))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as line:
            line.set_inheritable(False)
            line.setblocking(True)
            start(partial(keep_trial, line, settings))


def fork(work: Callable[[], object]) -> int:
    """Does the work in a child, which leads a session of its own."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        work()
    finally:
        os._exit(0)


def main() -> None:
    with socket.socket(fileno=os.dup(0)) as control:
        options = json.loads(control.makefile("rb").readline())
    os.environ.update(OFFLINE)
    gc.disable()  # What the imports make must last anyway.
    try:
        for module in ("harbor.trial.single_step", "harbor.trial.multi_step", "dirhash"):
            import_module(module)
    except ImportError as error:
        sys.exit(f"{error}. Install harbor 0.26 with Python 3.12, and name that as `python`.")
    try:
        settings = TrialSettings(options)
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    if settings.agent_class.name() == "terminus-2":
        _warm_up_terminus()
    gc.freeze()
    gc.enable()
    fork(partial(serve, settings))
    os._exit(0)


if __name__ == "__main__":
    main()
