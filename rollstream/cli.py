"""The command line's grammar. The commands themselves are imported only once one is chosen."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from rollstream import embedded
from rollstream.common.tuning import importing


def _number(kind: type, low: int, high: float = math.inf, hint: str = "") -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        what, top = "a whole number" if kind is int else "a number", f"to {high}"
        raise argparse.ArgumentTypeError(
            f"expected {what} from {low} {'up' if high == math.inf else top}{hint}, not {text!r}"
        )

    return parse


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([KMGT])(I?)B", text.upper())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, not {text!r}")
    return math.ceil(float(found[1]) * (1024 if found[3] else 1000) ** ("KMGT".index(found[2]) + 1))


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="rollstream",
        description="Fully asynchronous reinforcement learning for language models.",
        epilog="Exit codes: 0 done, 2 bad input or config, 1 anything else.",
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, roles: tuple[str, ...] = ()) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary)
        if roles:
            each.add_argument("role", choices=roles)
        each.add_argument("config", metavar="CONFIG", help="the run's TOML file")
        each.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="SECTION.KEY=VALUE",
            help="override a setting with a TOML value or a bare string",
        )
        return each

    def flag(each: argparse._ActionsContainer, name: str, summary: str) -> None:
        each.add_argument(name, action="store_true", help=summary)

    init = commands.add_parser("init", help="write a commented starter config")
    init.add_argument("config", nargs="?", default="rollstream.toml", metavar="CONFIG")
    command("check", "try the config, data, template, reward, Redis and servers")
    plan = command("plan", "say what goes on each GPU, whether it fits, and how fast it may be")
    plan.add_argument(
        "--nodes", type=_number(int, 1, 1024), metavar="N", help="machines, as for `slurm`"
    )
    plan.add_argument(
        "--gpus", type=_number(int, 1, 1024), metavar="G", help="on each machine; default: visible"
    )
    gib = _number(float, 1, 4096, ", such as 80")
    plan.add_argument("--gpu-memory", type=gib, metavar="GIB", help="of each GPU")
    plan.add_argument(
        "--host-memory", type=_number(float, 1, 2**20), metavar="GIB", help="of each machine"
    )
    flag(plan, "--json", "print one JSON object")

    train = command("train", "run everything on this machine; again to resume")
    flag(train, "--fresh", "archive the earlier run and start anew")

    slurm = command("slurm", "submit the run as one Slurm job, which resumes by itself")
    slurm.add_argument("--nodes", type=_number(int, 1), required=True, metavar="N")
    flag(slurm, "--dry-run", "print the job's script, and submit nothing")
    flag(slurm, "--in-job", argparse.SUPPRESS)
    slurm.epilog = "What follows `--` goes to sbatch, as in: -- --gpus-per-node=8 --time=4:00:00"

    enqueue = command("enqueue", "add prompts to a run, live or not yet started")
    enqueue.add_argument(
        "files", nargs="*", metavar="FILE", help="a file, folder, glob, hf:ID:SUBSET:SPLIT, or -"
    )
    enqueue.add_argument("--epochs", type=_number(int, 1), metavar="N", help="default: data.epochs")
    flag(enqueue, "--close", "take no more prompts, and end when these are done")
    flag(enqueue, "--dry-run", "print one task a line, and add nothing")
    flag(enqueue, "--skip-invalid", "count bad rows instead of stopping at the first")

    command("serve", "run inference servers and register them")
    for each in (train, command("learner", "run the learner and its syncer")):
        flag(
            each,
            "--refresh",
            "sample all untrained replies again, after a change that a resume cannot see",
        )
        each.add_argument(
            "--from",
            dest="origin",
            metavar="CHECKPOINT",
            help="begin with another run's weights, optimizer and remaining data",
        )
    command("worker", "run one rollout worker or scorer", roles=("rollout", "scorer"))

    tinker = command("tinker", "serve Tinker's API, for scripts that use its SDK")
    port = _number(int, 0, 65535)
    tinker.add_argument("--port", type=port, metavar="N", help="default: tinker.port")

    summary = "serve a model as the teacher for distillation, without vLLM"
    embedded.add_arguments(commands.add_parser("teacher", help=summary, description=summary))

    status = command("status", "say what a run is doing and what it waits for")
    flag(status, "--json", "print one JSON object")
    audit = command("audit", "account for every enqueued task")
    flag(audit, "--json", "print one JSON object")
    requeue = command("requeue", "give failed tasks another attempt")
    requeue.add_argument("tasks", nargs="*", metavar="TASK_ID", help="default: all that failed")
    flag(requeue, "--dry-run", "list the failed tasks with their reasons")
    score = command("score", "try the reward on rows that have a `completion`")
    score.add_argument("file", metavar="FILE")
    rescore = command("rescore", "score the run's saved replies anew, and say where to go back to")
    flag(rescore, "--json", "print one JSON object")

    dashboard = command("dashboard", "serve a web page about live or finished runs")
    dashboard.add_argument(
        "files", nargs="*", metavar="OTHER", help="runs to compare. Any may be given by its folder"
    )
    dashboard.add_argument("--host", help="default: monitor.host")
    dashboard.add_argument("--port", type=int, help="default: monitor.port")
    checkpoint: dict[str, Any] = {
        "metavar": "STEP_OR_FOLDER",
        "help": "a step of this run, `best`, or a checkpoint folder",
    }
    evaluate = command("eval", "score data.eval on model.path or a checkpoint, and print JSON")
    evaluate.add_argument("--checkpoint", **checkpoint)
    sft = command("sft", "train on conversations, with the loss on assistant turns")
    flag(sft, "--fresh", "archive the earlier run and start anew")
    export = command("export", "write a checkpoint, by default the latest, as a model folder")
    export.add_argument("output", metavar="FOLDER")
    export.add_argument("--checkpoint", **checkpoint)
    part = export.add_mutually_exclusive_group()
    flag(part, "--adapter", "write the LoRA adapter alone, not the merged model")
    flag(part, "--critic", "write the critic, for another run's critic.path")
    export.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="default: float32"
    )
    export.add_argument(
        "--max-shard-size",
        type=_size,
        default="5GB",
        metavar="SIZE",
        help="of each file of a whole model's weights, such as 500MB or 2GiB (default: 5GB)",
    )
    return root


def main() -> NoReturn:
    words, given = sys.argv[1:], argparse.Namespace(sbatch=[])
    if words[:1] == ["slurm"] and "--" in words:
        words, given.sbatch = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments, unplaced = parser().parse_known_args(words, given)
    # argparse drops the values of a `*` argument that come after an option.
    listed = getattr(arguments, "files", getattr(arguments, "tasks", None))
    if unplaced and (listed is None or any(each.startswith("--") for each in unplaced)):
        parser().error(f"unrecognized arguments: {' '.join(unplaced)}")
    if listed is not None:
        listed += unplaced
    if arguments.command == "teacher":
        # It belongs to no run, so it has no config and needs none of the other commands' imports.
        from rollstream.embedded.__main__ import run

        run(arguments, is_teacher=True)
    with importing():
        from rollstream.commands import dispatch

    sys.exit(dispatch(arguments))
