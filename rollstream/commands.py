"""What each command does. `rollstream/cli.py` has their arguments."""

import logging
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rollstream import supervising
from rollstream.check import check_config
from rollstream.common.config_files import as_run_name, load_config, load_record
from rollstream.common.model_files import with_context_length
from rollstream.common.network import as_published
from rollstream.common.tuning import collect_less_often
from rollstream.control import exporting, rescoring, rewinding
from rollstream.control.offline_eval import evaluate_model
from rollstream.control.scoring import score_lines
from rollstream.control.sft import sft as train_supervised
from rollstream.dashboard import config_at, serving
from rollstream.launch import intake
from rollstream.launch.planning import Plan
from rollstream.launch.preflight import checked_data
from rollstream.monitor import console
from rollstream.monitor.audit import audit as audit_run
from rollstream.monitor.audit import failed_tasks
from rollstream.monitor.console import print_json, say
from rollstream.monitor.status import status_of
from rollstream.pipeline.sources import image_settings, read_rows
from rollstream.pipeline.spool import IdScheme
from rollstream.pipeline.tasks import Backlog
from rollstream.planner import GIB, report
from rollstream.processes import process
from rollstream.processes.children import PYTHON
from rollstream.processes.process import on_ctrl_c
from rollstream.rollout.rewards.function import warning_of_zeros
from rollstream.schemas.config import Config
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.exports import ExportFormat
from rollstream.schemas.run_folder import refuse_url
from rollstream.slurm import job_script, lead, refuse_unfit, submit
from rollstream.starting import Start, archive
from rollstream.state import base_model, ownership
from rollstream.state.folder import refuse_overwriting
from rollstream.state.migrations import row_digest
from rollstream.state.resume import reopen
from rollstream.workers import main_of

log = logging.getLogger(__name__)


def init(path: Path) -> int:
    starter = Path(__file__).with_name("starter.toml").read_text(encoding="utf-8")
    # A file's name is the run's by default, and many projects have one of these.
    if path.stem in ("config", "rollstream", "run", "train"):
        name = as_run_name(path.resolve().parent.name or path.stem)[:100]
        starter = starter.replace('# name = "my-run"', f'name = "{name}"'.ljust(17))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(starter)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}. Name your data in it, then run `rollstream check {path}`.")
    return 0


async def check(config: Config, arguments: Namespace) -> int:
    verdicts = set()
    async for part, verdict, details in check_config(config):
        say(f"{part:9}{verdict:8}{details}")
        verdicts.add(verdict)
    return 2 if "failed" in verdicts else 0


async def plan(config: Config, arguments: Namespace) -> None:
    planned = _plan_for(base_model.as_stored(config), arguments)
    if arguments.json:
        print_json(planned.figures())
        sys.stdout.flush()
    else:
        say(planned.description())
    planned.accepted()
    if not arguments.json and (changes := planned.faster()):
        say(f"# By estimate, these machines are faster with {report.as_toml(changes)[0]}.")


def _plan_for(config: Config, arguments: Namespace) -> Plan:
    """The plan for the machines that the arguments describe, by default like this one."""
    count, gib, nodes = arguments.gpus, arguments.gpu_memory, arguments.nodes or 0
    if (count is None) != (gib is None):
        raise InputError("Give --gpus and --gpu-memory together, as in --gpus 8 --gpu-memory 80.")
    if not count:
        if arguments.host_memory:
            raise InputError("--host-memory needs --gpus and --gpu-memory.")
        return Plan.here(config, nodes=nodes)
    if not nodes and config.learner.nodes > 1:
        raise InputError(
            f"learner.nodes is {config.learner.nodes}, and --gpus counts the GPUs of one machine. "
            "Say how many machines the run has: --nodes N --gpus G is G GPUs on each of N."
        )
    host_memory = int(arguments.host_memory * GIB) if arguments.host_memory else None
    return Plan.imagined(config, count, int(gib * GIB), nodes, host_memory)


async def status(config: Config, arguments: Namespace) -> None:
    found = await status_of(config, may_start_redis=True)
    if arguments.json:
        print_json(found)
    else:
        console.print_status(config, found)


async def dashboard(config: Config, arguments: Namespace) -> None:
    stop, monitor = on_ctrl_c(), config.monitor
    port = monitor.port if arguments.port is None else arguments.port
    configs = [config, *(config_at(each, arguments.set) for each in arguments.files)]
    async with serving(configs, arguments.host or monitor.host, port) as url:
        print(f"Dashboard: {as_published(url)}", flush=True)
        await stop.wait()


async def train(config: Config, arguments: Namespace) -> int:
    # The log would hide the token.
    async with _dashboard(config, partial(print, file=sys.stderr, flush=True)) as started:
        start = Start(arguments.fresh, arguments.refresh, _origin(arguments))
        ending = await supervising.train(config, start=start, started=started)
    return console.report_ending(config, ending)


async def slurm(config: Config, arguments: Namespace) -> int:
    if arguments.in_job:
        async with _dashboard(config, log.info) as started:
            ending = await lead(config, started)
        return console.report_ending(config, ending)
    refuse_unfit(config, arguments.nodes)
    command = [*PYTHON, "-m", "rollstream", "slurm", str(Path(arguments.config).absolute())]
    command += [f"--nodes={arguments.nodes}", "--in-job", *(f"--set={s}" for s in arguments.set)]
    script = job_script(config, arguments.nodes, command, arguments.sbatch)
    if arguments.dry_run:
        print(script)
        return 0
    # A mistake should not have to wait in the queue to be found.
    refuse_overwriting(config)
    if supervising.is_supervised(config):
        raise InputError(f"The run in {config.folder} is live already.")
    with checked_data(config):
        config.run_folder.logs.mkdir(parents=True, exist_ok=True)
    submit(script, arguments.sbatch)
    log.info("Its log will be %s", config.run_folder.log("slurm"))
    return 0


@asynccontextmanager
async def _dashboard(
    config: Config, show: Callable[[str], object]
) -> AsyncIterator[Callable[[], object]]:
    """Serves the dashboard if the config asks for it. Gives a function that shows its address."""
    monitor = config.monitor
    async with (
        serving(config, monitor.host, monitor.port) if monitor.dashboard else nullcontext() as url
    ):
        yield partial(show, f"Dashboard: {url}") if url else lambda: None


async def sft(config: Config, arguments: Namespace) -> int:
    if arguments.fresh:
        await archive(config)
    return console.report_ending(config, await train_supervised(config))


async def evaluate(config: Config, arguments: Namespace) -> int:
    result = await evaluate_model(config, arguments.checkpoint)
    print_json(result)
    return 0 if result["prompts"] else 1


async def export(config: Config, arguments: Namespace) -> None:
    refuse_url(arguments.output, "export")
    output = Path(arguments.output).absolute()
    form = ExportFormat(arguments.dtype, arguments.max_shard_size)
    step = await exporting.export(
        config,
        arguments.checkpoint,
        output,
        adapter=arguments.adapter,
        critic=arguments.critic,
        form=form,
    )
    say(f"Wrote step {step} to {output}")


async def learner(config: Config, arguments: Namespace) -> int:
    start = Start(refresh=arguments.refresh, origin=_origin(arguments))
    return console.report_ending(config, await supervising.learn(config, start))


async def serve(config: Config, arguments: Namespace) -> None:
    await supervising.serve(config)


async def tinker(config: Config, arguments: Namespace) -> None:
    if arguments.port is not None:
        config = replace(config, tinker=replace(config.tinker, port=arguments.port))
    await supervising.serve_tinker(config)


async def worker(config: Config, arguments: Namespace) -> None:
    config = supervising.attached(config)
    role, run = arguments.role, config.run_folder
    keys = ["reward.fn"] if role == "scorer" else ["rollout.workflow", "learner.advantage"]
    code = ownership.digests(config, keys)
    async with supervising.joining(config, code) as store, AsyncExitStack() as stack:
        if role == "rollout":
            base = await stack.enter_async_context(base_model.following(config, store))
            config = with_context_length(base.pin(config))
        run.logs.mkdir(parents=True, exist_ok=True)
        process.log_to(logging.FileHandler(run.log(role + supervising.log_suffix())))
        await main_of(role)(config)


def _origin(arguments: Namespace) -> Path | None:
    return Path(arguments.origin).absolute() if arguments.origin else None


async def enqueue(config: Config, arguments: Namespace) -> None:
    if not arguments.files and not arguments.close:
        raise InputError("Name a file to enqueue, or give --close.")
    skipped = 0

    def skip(error: InputError) -> None:
        nonlocal skipped
        skipped += 1
        if skipped <= 5:
            log.warning("Skipped: %s", error)

    epochs = arguments.epochs or config.data.epochs
    scheme = IdScheme.AS_READ if arguments.dry_run else await intake.id_scheme_of(config)
    rows = read_rows(
        _from_here(arguments.files),
        config.data,
        skip if arguments.skip_invalid else None,
        images=image_settings(config.model),
        digest=row_digest(scheme),
    )
    with intake.spooled(rows, scheme) as spool:
        if arguments.dry_run:
            for _ in range(epochs):
                for row in spool.read():
                    print_json(row)
        else:
            added, known = await intake.enqueue(config, spool, epochs, close=arguments.close)
            repeats = f"; the run had {known:,} already" if known else ""
            closed = " The run is closed." if arguments.close else ""
            say(f"Enqueued {added:,} tasks{repeats}.{closed}")
    if skipped:
        log.warning("Skipped %d invalid rows.", skipped)
    # The `code` reward finds tests in other columns too.
    if spool.unanswered and all(part.fn != "code" for part in config.reward.parts.values()):
        log.info("%d rows have no answer. data.answer_column names one.", spool.unanswered)


async def audit(config: Config, arguments: Namespace) -> int:
    async with intake.open_existing_run(config, "read") as store:
        found = await audit_run(config, store)
    if arguments.json:
        print_json(found)
    else:
        say(
            f"{found.enqueued} enqueued: {found.trained} trained, {found.filtered} filtered, "
            f"{found.failed} failed, {found.pending} pending"
            + (f", {found.withdrawn} withdrawn" if found.withdrawn else "")
        )
        faults = {"lost": found.lost, "doubled": found.doubled, "too stale": found.too_stale}
        for name, tasks in faults.items():
            say(f"{len(tasks)} {name} {' '.join(tasks[:10])}".rstrip())
    return 0 if found.is_clean else 1


async def requeue(config: Config, arguments: Namespace) -> None:
    async with intake.open_existing_run(config, "read" if arguments.dry_run else "write") as store:
        failures, are_in_redis = await failed_tasks(config, store)
        if unknown := set(arguments.tasks) - failures.keys():
            raise InputError(f"Not a failed task of this run: {', '.join(sorted(unknown))}.")
        if arguments.dry_run:
            for task in arguments.tasks or failures:
                print_json({"task_id": task, "reason": failures[task]})
        else:
            tasks = list(dict.fromkeys(arguments.tasks or failures))
            if are_in_redis:
                tasks = await Backlog(store).retry_failed(tasks)
            else:
                await Backlog(store).retry_once_rebuilt(tasks)
            count = len(tasks)
            if count:
                await reopen(config.run_folder, store)
            is_idle = count > 0 and not supervising.is_supervised(config)
            advice = " Start the run again to train them." if is_idle else ""
            say(f"Requeued {count} tasks.{advice}")


async def score(config: Config, arguments: Namespace) -> int:
    [source] = _from_here([arguments.file])
    with warning_of_zeros("`score` takes each line alone; `check` tries a whole group."):
        return await score_lines(config, source)


async def rescore(config: Config, arguments: Namespace) -> int:
    found = await rescoring.rescore(config)
    found = rewinding.with_way_back(found, config, arguments.config, arguments.set)
    rewinding.save(found, config)
    if arguments.json:
        print_json(found)
    else:
        # `say` would mask parts of the command.
        print(rewinding.report(found))
    return 1 if found.errors else 0


def _from_here(sources: list[str]) -> list[str]:
    """Paths on the command line are relative to where it is typed, unlike those in a config."""
    return DataConfig(train=sources).relative_to(Path.cwd()).train


COMMANDS: dict[str, Callable[[Config, Namespace], Awaitable[int | None]]] = {
    "check": check,
    "plan": plan,
    "train": train,
    "slurm": slurm,
    "enqueue": enqueue,
    "serve": serve,
    "learner": learner,
    "tinker": tinker,
    "worker": worker,
    "status": status,
    "audit": audit,
    "requeue": requeue,
    "score": score,
    "rescore": rescore,
    "dashboard": dashboard,
    "eval": evaluate,
    "sft": sft,
    "export": export,
}
# These run no reward, workflow or server, so a run's saved config is enough for them.
LOADERS: dict[str, Callable[[str, list[str]], Config]] = {
    "dashboard": config_at,
    **dict.fromkeys(("status", "audit", "enqueue", "requeue", "export"), load_record),
}


def dispatch(arguments: Namespace) -> int:
    async def main() -> int | None:
        if arguments.command == "init":
            return init(Path(arguments.config))
        load = LOADERS.get(arguments.command, load_config)
        config = load(arguments.config, arguments.set)
        return await COMMANDS[arguments.command](config, arguments)

    console.outlast_readers()
    collect_less_often()
    if arguments.command in ("serve", "learner", "worker") or getattr(arguments, "in_job", False):
        process.log_to(logging.StreamHandler())
    else:
        process.log_to(console.BarSafeHandler(), "%(message)s")
    return process.run(main())
