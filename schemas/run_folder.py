"""Where everything lies in a run folder.

- `checkpoints/step-N/`: `state.json`, written last: format, log position, id (as `stamp`),
  settings, a checksum of itself, of each other file and of the base model, and for SFT one of the
  data. Also the tensors in torch's distributed format, of which step 0 has none, and a file that
  starts with the history so far. All but the latest checkpoints share that file through hard links.
  The latest `state.json` lists the *spare* ones, which go when the disk lacks room
  (`rollstream/state/room.py`).
- `metrics.jsonl`, `eval.jsonl`, `rollouts/`: the records of each step.
- `rollouts/images/`: each image that a saved rollout or held-out reply shows, named by its hash.
- `rollouts/rows/`: the columns of rows that are too long to repeat in each saved rollout.
- `eval/`: held-out replies, and what an unfinished evaluation has done so far.
- `history.jsonl`: a line for each task that is trained, filtered or failed, with its pass rate.
- `rescorings/`: the result of each `rollstream rescore`.
- `search-index/`: the dashboard's index of `rollouts/`, which it builds again if it is deleted.
- `weights/`: snapshots and patches for the `disk` and `delta` transports, while the run is live.
- `patch-number`: the highest number under which a server was given a patch.
- `model/`: the final weights, config and tokenizer.
- `config.toml`, `configs/`: the resolved config without secrets and free-form values
  (`rollstream/common/free_form.py`): of the latest step, and from each step at which it changed.
- `inputs.json`: the ids of the data files' rows and digests of the reward, workflow and advantage,
  by which a resume notices a change. Those that cover a free-form value are keyed
  (`rollstream/state/digest_key.py`). Also the changes that are still to be applied.
- `file-uses`: whether the user's code has read or written each file that its kwargs name.
  `inputs.json` has digests of those that it has not written (`rollstream/state/named_files.py`).
- `origin-steering.json`: in a branch: the drops and repeats that it took over.
- `pinned-model.json`: a hub model's commit and the revision that named it, or under LoRA a checksum
  of a folder's weights (`rollstream/state/base_model.py`).
- `logs/`: a log for each process, which its parent masks (`rollstream/processes/masked_log.py`).
- `run-id`: the id by which commands prove that the run in Redis is this folder's.
- `id-scheme`: how rows get their ids (`pipeline/spool.py`, `IdScheme`). Checkpoints and Redis's
  `state` have it too. A run without it began under an older release, and keeps that release's ids.
- `incarnation`, `locks/`: the count of learner starts, a lock for each role that must be alone, a
  request to stop, and the key by which ranks sign their messages.
- `finished`, `error.txt`: how the run last ended, for `status`.
- `redis/`: if the run has a Redis of its own: the append-only files, which `redis-server` and the
  embedded queue (`pipeline/embedded_redis.py`) both read. Also its address while it runs, and its
  counts of tasks while it does not.
- `tinker/`: under `rollstream tinker`: the base model's name, the learner's `checkpoint/`, and in
  `saved/` a folder for each save of a client.
- `inbox/`: the enqueued rows that a branch took over, or that an earlier release was given without
  Redis.
"""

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
