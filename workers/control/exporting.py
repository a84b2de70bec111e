"""From a checkpoint to a folder that `from_pretrained` loads. It needs no GPU and no run."""

from pathlib import Path

from msgspec.structs import replace

from learner.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from schemas.config import Config
from schemas.errors import InputError
from workers.learning import resume
from workers.supervision.children import Child, role_command, role_environment
from workers.supervision.services import ONLY_RANK


def find_checkpoint(config: Config, wanted: str | None) -> tuple[Path, Checkpoint]:
    """`wanted` is a checkpoint's folder, or a step of this run. Default: the run's latest."""
    checkpoints = Checkpoints(config.folder)
    if wanted is None:
        if not (latest := checkpoints.latest()):
            raise InputError(f"{config.folder} has no checkpoint. Train first, or name one.")
        folder = checkpoints.path(latest.step)
    else:
        folder = checkpoints.path(int(wanted)) if wanted.isdecimal() else Path(wanted).absolute()
    if checkpoint := read_checkpoint(folder):
        return folder, checkpoint
    kept = ", ".join(path.name for path in checkpoints.complete()) or "none"
    raise InputError(f"{folder} is not a complete checkpoint. This run has: {kept}.")


async def export(config: Config, wanted: str | None, output: Path, *, adapter: bool) -> int:
    """Returns the checkpoint's step."""
    folder, checkpoint = find_checkpoint(config, wanted)
    config = resume.for_replay(config, checkpoint)
    for key, old, _ in resume.changes(config, checkpoint):
        if key in ("model.path", "model.revision"):
            raise InputError(f"{folder} was trained with {key} = {old!r}. Set that to read it.")
    if adapter and not config.learner.lora_rank:
        raise InputError(f"{folder} was trained without LoRA, so it has no adapter.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists already. Name a new or an empty folder.")
    # Nothing is trained, so neither the user's loss nor a reference model need be at hand.
    learner = replace(
        config.learner, loss="dppo", kl_coef=0, dual_clip=None, lr_schedule="constant"
    )
    config = replace(config, learner=learner, model=replace(config.model, dtype="float32"))
    source = str(folder) if checkpoint.step else ""
    command = role_command(
        "control.exporting", source, str(output), "adapter" if adapter else "model"
    )
    environment = role_environment(config) | ONLY_RANK | {"CUDA_VISIBLE_DEVICES": ""}
    async with Child(command, environment, config.folder / "logs" / "export.log") as child:
        if await child.wait():
            raise child.error("The export")
    return checkpoint.step


async def main(config: Config, checkpoint: str, output: str, what: str) -> None:
    from workers.learning.training import Training

    training = await Training.start(config)
    if checkpoint:
        await training.call("load", Path(checkpoint))
    await training.export(Path(output), merged=what == "model")
