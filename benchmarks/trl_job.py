"""What TRL is asked to train, how it is tuned, and the command that starts it.

TRL runs in vLLM's environment, so this file and the other `trl_` files import nothing of
Rollstream's.
"""

import argparse
import json
import os
import runpy
import shutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
# The name of each set-up as a part of a benchmark. On a GPU only `trl` runs.
SET_UPS = {
    "trl-generate": "generate",
    "trl-batching": "batching",
    "trl": "colocate",
    "trl-async": "async",
}
ON_VLLM = ("trl", "trl-async")
# If it is killed instead, `trl-async` leaves the semaphores of its queues in /dev/shm.
SECONDS_TO_END = 15


class Tuning(NamedTuple):
    """The settings that a user of TRL would try. Each benchmark has its best as defaults."""

    threads: int = 0
    """The trainer's. 0 is every core that the server does not have."""
    micro_batch: int = 8
    """Replies in a forward pass of `GRPOTrainer`."""
    batch_tokens: int = 256
    """`batching`: tokens in a forward pass while it generates."""
    correction: bool = False
    """`colocate`: importance sampling against vLLM's logprobs, which costs a forward pass."""
    server_threads: int = 1
    """`async`, as are all below: vLLM's threads."""
    rows: int = 4
    """Packed rows in a step. With `row_tokens`, this is the batch."""
    row_tokens: int = 1024
    in_flight: int = 96
    """Replies that are generated at once. More batch better, and are older when trained."""
    max_staleness: int = 8
    """How many steps generation may run ahead, and the age above which a reply is dropped."""
    score_centering: bool = False
    """On in TRL by default. It costs 8 logprobs a token."""


class Job(NamedTuple):
    set_up: str
    model: str
    rows: list[dict[str, Any]]
    """Each has a `prompt` of messages, and an `answer`."""
    reward: str
    """`file.py:function`, which takes `completion`, `answer` and `truncated`."""
    steps: int
    groups: int
    group_size: int
    max_tokens: int
    max_length: int
    lr: float
    seed: int
    vllm_options: dict[str, Any]
    """On a CPU: arguments of vLLM's engine, which Rollstream's server gets too."""
    tuning: Tuning

    def write(self, folder: Path) -> None:
        (folder / "job.json").write_text(
            json.dumps(self._asdict() | {"tuning": self.tuning._asdict()})
        )

    @staticmethod
    def read(folder: Path) -> "Job":
        fields = json.loads((folder / "job.json").read_text())
        return Job(**fields | {"tuning": Tuning(**fields["tuning"])})


@cache
def function_at(name: str) -> Callable[..., float]:
    file, _, function = name.rpartition(":")
    return runpy.run_path(file)[function]


def as_flags(options: dict[str, Any]) -> list[str]:
    return [_flag(name.replace("_", "-"), value) for name, value in options.items()]


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


def executable(name: str) -> Path:
    if not (found := shutil.which(os.path.expanduser(name))):
        raise argparse.ArgumentTypeError(f"{name} is not an executable")
    return Path(found).absolute()


def tuning_change(text: str) -> tuple[str, int | bool]:
    name, _, value = text.partition("=")
    if name not in Tuning._fields:
        raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(Tuning._fields)}")
    kind, parsed = type(Tuning._field_defaults[name]), json.loads(value)
    if type(parsed) is not kind or parsed < 0:
        wanted = "true or false" if kind is bool else "a whole number"
        raise argparse.ArgumentTypeError(f"{name} must be {wanted}")
    return name, parsed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--vllm", type=executable, metavar="EXECUTABLE", help="of vLLM's CPU build")
    add("--trl-path", default="", help="a folder made by `pip install --target`")
    add("--trl-python", help="that runs TRL; default: the one beside --vllm, else this one")
    add(
        "--tune",
        type=tuning_change,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"a setting of TRL: {', '.join(Tuning._fields)}",
    )


def launch(
    job: Job, folder: Path, arguments: argparse.Namespace, cores: int, *, on_gpu: bool = False
) -> tuple[list[str], dict[str, str]]:
    """Writes the job into `folder`. Returns the command that trains it, and its environment."""
    job.write(folder)
    beside_vllm = arguments.vllm and arguments.vllm.with_name("python")
    python = arguments.trl_python or beside_vllm or sys.executable
    path = [arguments.trl_path, ROOT / "vllm-cpu/plugins", ROOT, os.environ.get("PYTHONPATH")]
    free_cores = cores - job.tuning.server_threads * (job.set_up == "async")
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "OMP_NUM_THREADS": str(job.tuning.threads or max(1, free_cores)),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    if on_gpu:
        # As Rollstream's learner has it.
        environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    else:
        # As Rollstream starts vLLM on a CPU.
        environment |= {
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "TORCHDYNAMO_DISABLE": "1" if job.vllm_options["enforce_eager"] else "0",
        }
    return [str(python), "-P", "-m", "benchmarks.trl_grpo", str(folder)], environment
