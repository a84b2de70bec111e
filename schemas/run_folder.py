"""Where everything lies in a run folder. docs/architecture.md says what each file holds."""

import re
import time
from datetime import UTC, datetime
from pathlib import Path

from rollstream.schemas.errors import InputError


def refuse_url(folder: str | Path, what: str) -> None:
    """Raises InputError if a folder to write is a URL: `s3://x` would become a folder `s3:`."""
    # A Path has already made one slash of the two.
    if re.match(r"\s*[A-Za-z][\w+.:-]+:/", str(folder)):
        raise InputError(
            f"{what}: {folder} is a URL, and only folders can be written. Name a folder, on a "
            "mounted file system if other machines need it."
        )


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.id = root / "run-id"
        self.id_scheme = root / "id-scheme"
        self.config = root / "config.toml"
        self.configs = root / "configs"
        self.started_config = self.configs / "started.toml"
        self.inputs = root / "inputs.json"
        self.file_uses = root / "file-uses"
        self.origin_steering = root / "origin-steering.json"
        self.base_model = root / "pinned-model.json"
        self.metrics = root / "metrics.jsonl"
        self.evaluations = root / "eval.jsonl"
        self.held_out = root / "eval"
        self.history = root / "history.jsonl"
        self.rollouts = root / "rollouts"
        self.search_index = root / "search-index"
        self.images = self.rollouts / "images"
        self.long_rows = self.rollouts / "rows"
        self.rescorings = root / "rescorings"
        self.checkpoints = root / "checkpoints"
        self.snapshots = root / "weights"
        self.patch_number = root / "patch-number"
        self.model = root / "model"
        self.incarnation = root / "incarnation"
        self.finished = root / "finished"
        self.error = root / "error.txt"
        self.logs = root / "logs"
        self.locks = root / "locks"
        self.stop_request = self.locks / "stop"
        self.ending = self.locks / "ending"
        self.redis = root / "redis"
        self.redis_settings = self.redis / "redis.conf"
        self.redis_url = self.redis / "url"
        self.queue_counts = self.redis / "counts.json"
        self.inbox = root / "inbox"
        self.inbox_closed = self.inbox / "closed"
        self.tinker_model = root / "tinker/base-model"
        self.tinker_checkpoint = root / "tinker/checkpoint"
        self.tinker_saved = root / "tinker/saved"
        self.tinker_draft = root / "tinker/draft"

    @property
    def outputs(self) -> list[Path]:
        """What a run may replace or delete."""
        records = [self.metrics, self.evaluations, self.held_out, self.history, self.rollouts]
        weights = [self.checkpoints, self.snapshots, self.model]
        state = [
            self.config,
            self.configs,
            self.inputs,
            self.file_uses,
            self.incarnation,
            self.patch_number,
            self.finished,
            self.error,
            self.search_index,
        ]
        return [*weights, *records, *state]

    @staticmethod
    def steps_in(folder: Path, ending: str = "") -> list[int]:
        """The steps that have a file or folder there. A user's `step-000010-copy` is not one."""
        names = (each.name.removesuffix(ending) for each in folder.glob(f"step-*{ending}"))
        found = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", name, re.ASCII) for name in names)
        return sorted(int(each[1]) for each in found if each)

    def config_from(self, step: int) -> Path:
        return self.configs / f"step-{step:06d}.toml"

    def rollouts_of(self, step: int) -> Path:
        return self.rollouts / f"step-{step:06d}.jsonl"

    def rollouts_after(self, step: int) -> list[Path]:
        steps = self.steps_in(self.rollouts, ".jsonl")
        return [self.rollouts_of(each) for each in steps if each > step]

    def pending_of(self, step: int) -> Path:
        return self.rollouts / f"step-{step:06d}.pending"

    def pending_files(self) -> list[Path]:
        return [self.pending_of(each) for each in self.steps_in(self.rollouts, ".pending")]

    def held_out_of(self, step: int) -> Path:
        return self.held_out / f"step-{step:06d}.jsonl"

    def held_out_steps(self) -> list[int]:
        """The steps with saved replies, or with an evaluation that was begun."""
        steps = (file.stem.removeprefix("step-") for file in self.held_out.glob("step-*"))
        return sorted({int(step) for step in steps if step.isdecimal()})

    def evaluation_journal(self, step: int) -> Path:
        return self.held_out / f"step-{step:06d}.unfinished"

    def long_row(self, name: str) -> Path:
        return self.long_rows / f"{name}.json"

    def new_rescoring(self) -> Path:
        """Named by the time in UTC, so the latest sorts last."""
        return self.rescorings / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def new_inbox_file(self, epochs: int) -> Path:
        return self.inbox / f"{time.time_ns()}-{epochs}.rows"

    def inbox_files(self) -> list[tuple[Path, int]]:
        """Each file of rows with its number of epochs, oldest first. Other files are not ours."""
        files = sorted(self.inbox.glob("*.rows"))
        names = [(file, re.fullmatch(r"\d+-(\d+)", file.stem)) for file in files]
        return [(file, int(name[1])) for file, name in names if name]

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def lock(self, role: str) -> Path:
        return self.locks / role

    def sink(self, name: str) -> Path:
        return self.root / name
