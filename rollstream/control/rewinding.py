"""What to do with a rescoring: the checkpoint to go back to, the report, and its file."""

import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollstream.common.config_files import without_secret
from rollstream.common.text import printable
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError
from rollstream.schemas.rescoring import RescoredPoint, RescoredStep, Rescoring
from rollstream.schemas.run_folder import RunFolder
from rollstream.state import folder
from rollstream.state.checkpoints import Checkpoint, Checkpoints, read_checkpoint, write_atomically
from rollstream.state.jsonl import last_line

MOST_ROWS = 40
"""Of a table in the terminal. Beyond that, a row has several steps."""

log = logging.getLogger(__name__)


def with_way_back(
    found: Rescoring, config: Config, config_file: str, overrides: Sequence[str]
) -> Rescoring:
    """Adds the last checkpoint before the rewards part, and the command that trains from there."""
    run = config.run_folder
    latest = _last_checkpoint(run, math.inf)
    began = latest.origin_step if latest else 0
    trained = range(began + 1, last_line(run.metrics).get("step", 0) + 1)
    found = replace(found, unsaved_steps=len({*trained} - {*run.steps_in(run.rollouts, ".jsonl")}))
    if found.parts_at is None:
        return found
    step, ancestry = 0, list(_ancestry(run))
    if len(ancestry) > 1 and found.parts_at == found.steps[0].step:
        found.origin = str(ancestry[1][0].root)
    for earlier, last_step in ancestry:
        if checkpoint := _last_checkpoint(earlier, min(last_step, found.parts_at - 1)):
            step, found.checkpoint = checkpoint.step, str(earlier.checkpoint(checkpoint.step))
            break
    name = _free_name(config, step)
    settings = [each for each in overrides if not each.startswith(("run.name=", "run.dir="))]
    settings += [f"run.name={name}", f"run.dir={config.folder.with_name(name)}"]
    if 0 < (config.run.steps or 0) <= step:
        settings.append(f"run.steps={found.steps[-1].step}")
    words = ["rollstream", "train", str(Path(config_file).absolute())]
    words += ["--from", found.checkpoint] if found.checkpoint else []
    found.command = shlex.join([*words, *chain.from_iterable(("--set", x) for x in settings)])
    return found


def _last_checkpoint(run: RunFolder, most: float) -> Checkpoint | None:
    for step in reversed(Checkpoints(run).steps()):
        with suppress(InputError):  # It is damaged, and an earlier one may be whole.
            if step <= most and (checkpoint := read_checkpoint(run.checkpoint(step))):
                return checkpoint
    return None


def _ancestry(run: RunFolder) -> Iterator[tuple[RunFolder, float]]:
    """The run, and those beside it that it is a branch of, each with the last step that counts."""
    last_step = math.inf
    beside: dict[str, RunFolder] = {}
    with suppress(OSError):
        for other in map(RunFolder, sorted(run.root.parent.iterdir())):
            with suppress(OSError, InputError):
                beside.setdefault(folder.id_of(other), other)
    while True:
        yield run, last_step
        latest = _last_checkpoint(run, math.inf)
        if not (latest and latest.origin_run and latest.origin_run in beside):
            return
        run, last_step = beside.pop(latest.origin_run), min(last_step, latest.origin_step)


def _free_name(config: Config, step: int) -> str:
    name = f"{config.run.name[:80]}-from-{step}"
    names = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(each for each in names if not config.folder.with_name(each).exists())


def save(found: Rescoring, config: Config) -> None:
    """Writes a new file in rescorings/, without any `--set` value that a saved config omits."""
    if found.command:
        words = shlex.split(found.command)
        for index, word in enumerate(words[1:], 1):
            if words[index - 1] == "--set" and not word.startswith("run."):
                words[index] = without_secret(word, config)
        found = replace(found, command=shlex.join(words))
    file = config.run_folder.new_rescoring()
    try:
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, msgspec.json.encode(found) + b"\n")
    except OSError as error:
        log.info("The dashboard will not show this: cannot write %s (%s).", file, error.strerror)


def report(found: Rescoring) -> str:
    """For the terminal. What a model or a reward wrote is escaped, and stays on its line."""
    paragraphs = [
        _table("Step", found.steps),
        _table("Held-out", found.held_out),
        _most_changed(found),
        _caveats(found),
        _verdict(found),
    ]
    return "\n\n".join(filter(None, ("\n".join(map(printable, each)) for each in paragraphs)))


def _table(title: str, points: Sequence[RescoredPoint]) -> Iterator[str]:
    if not points:
        return
    columns = {"Old reward": "old_reward", "New reward": "new_reward"}
    if isinstance(points[0], RescoredStep):
        columns["Flipped"] = "flipped_share"
    yield f"{title:>13}" + "".join(f"{each:>12}" for each in [*columns, "Replies"])
    size = math.ceil(len(points) / MOST_ROWS)
    for start in range(0, len(points), size):
        part = points[start : start + size]
        steps = f"{part[0].step}-{part[-1].step}" if len(part) > 1 else str(part[0].step)
        cells = [_mean_of(part, name) for name in columns.values()]
        cells.append(f"{sum(each.replies for each in part):,}")
        yield f"{steps:>13}" + "".join(f"{each:>12}" for each in cells)


def _mean_of(points: Sequence[RescoredPoint], name: str) -> str:
    known = [each for each in points if getattr(each, name) is not None]
    if not known:
        return "-"
    mean = sum(getattr(x, name) * x.replies for x in known) / sum(x.replies for x in known)
    return f"{mean:.1%}" if name == "flipped_share" else f"{mean:.3f}"


def _most_changed(found: Rescoring) -> Iterator[str]:
    if found.most_changed:
        yield "The replies that differ most:"
    for each in found.most_changed:
        place = f"{'Held-out at step' if each.is_held_out else 'Step'} {each.step}"
        change = f"{each.old_reward:g} -> {each.new_reward:g}"
        yield f"  {place}, task {each.task_id}, episode {each.episode}: {change}"
        yield f"    Prompt: {each.prompt}"
        yield f"    Reply:  {each.completion}"


def _caveats(found: Rescoring) -> Iterator[str]:
    for source, replies in found.live_rewards.items():
        yield (
            f'{replies:,} replies of "{source}" keep the reward "workflow", which only their live '
            "environment can give."
        )
    for reason, replies in found.errors.items():
        yield f"{replies:,} replies are left out: {reason}"
    if found.unsaved_steps:
        yield f"{found.unsaved_steps:,} steps are left out, since rollouts/ has nothing of them."


def _verdict(found: Rescoring) -> Iterator[str]:
    if not any(each.replies for each in found.steps):
        yield "There are no rollouts to tell when the rewards part."
        return
    if found.parts_at is None:
        yield "The old and the new reward never part, beyond noise, scale and offset."
        return
    if found.parts_at == found.steps[0].step:
        yield f"The old and the new reward differ from the first saved step, {found.parts_at}."
    else:
        yield f"The old and the new reward part at step {found.parts_at}."
    if found.origin:
        yield f"It may have begun before this branch. Rescore with --set run.dir={found.origin}"
    if found.checkpoint:
        yield "To train the new reward from the last checkpoint before that:"
    else:
        yield "There is no checkpoint before that. To train the new reward from the start:"
    yield f"  {found.command}"
