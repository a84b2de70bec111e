"""Run folders for the dashboard to read, written by the learner's own `Records`."""

import json
import time
from array import array
from contextlib import asynccontextmanager

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollstream.common.config_files import load_config, to_toml
from rollstream.dashboard import serving
from rollstream.pipeline.log import GroupBatch
from rollstream.schemas.messages import Group, Row, Segment, Trajectory
from rollstream.state.checkpoints import Checkpoint, Checkpoints
from rollstream.state.folder import ensure_id
from rollstream.state.jsonl import append_lines
from rollstream.state.records import Records, rollout_lines, summarise
from tests.support.browser import visit

HOSTILE = '</pre><img src=x onerror="window.hit=1"><script>window.hit=1</script>&amp;'


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


TOKENIZER = byte_tokenizer()
METRICS = {
    **dict.fromkeys(("filtered_groups", "requeued_groups", "failed_groups"), 0),
    **dict.fromkeys(("publish_seconds", "checkpoint_seconds", "eval_seconds"), 0),
    **{"step_seconds": 4, "wait_seconds": 3, "train_seconds": 1, "trained_groups": 1},
    **{"truncated_share": 0, "stale_share": 0, "logprob_gap": 0.01, "staleness_counts": [1, 3]},
}


def group(task_id, rewards=(0.0, 1.0), source="sums", prompt="1+1?", reply="two", version=0):
    """Each reply's last token is one version newer than the rest, and far less likely."""
    context, sampled = TOKENIZER.encode("Q: ").ids, TOKENIZER.encode(reply).ids
    segment = Segment(
        array("i", context + sampled).tobytes(),
        len(context),
        array("f", [-0.125] * (len(sampled) - 1) + [-4.0]).tobytes(),
        array("i", [version] * (len(sampled) - 1) + [version + 1]).tobytes(),
    )
    replies = [
        Trajectory([segment], reply, len(sampled), reward=each, rewards={"exact": each})
        for each in rewards
    ]
    return Group(task_id, Row(prompt, "2", source=source), replies)


def tool_episode(task_id):
    """Two turns, the second in a context of its own, and an integer that no double holds."""
    made, later = group(task_id, (1.0,), reply="Let me see."), group("", reply="Done.", version=7)
    made.row.answer = {"product": 2**53 + 3}
    call = {"function": {"name": "multiply", "arguments": {"a": 2**53 + 1}}}
    (episode,) = made.trajectories
    episode.segments += later.trajectories[0].segments
    episode.completion = "Done."
    episode.messages = [
        {"role": "user", "content": made.row.prompt},
        {"role": "assistant", "content": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "content": "overflow"},
        {"role": "assistant", "content": "Done."},
    ]
    return made


class Folder:
    def __init__(self, path, *overrides):
        (path / "model").mkdir(parents=True, exist_ok=True)
        TOKENIZER.save(str(path / "model" / "tokenizer.json"))
        file = path / "demo.toml"
        file.write_text('[run]\nsave_rollouts = "tokens"\n[model]\npath = "./model"\n')
        self.config = load_config(file, overrides)
        self.path = self.config.folder

    def step(self, step, *entries, **metrics):
        """Each entry is `(outcome, group or failure)`."""
        self.path.mkdir(parents=True, exist_ok=True)
        records = Records(self.config.run_folder)
        entries = entries or [("trained", group(f"task-{step}"))]
        batch = GroupBatch("0-0", list(entries))
        records.write_entries(batch, step, 0, self.config)
        line = {"step": step, "time": time.time(), **METRICS, **summarise(batch, {})}
        append_lines(records.run.metrics, [line | metrics])

    def steps(self, steps, **metrics):
        """Metrics alone. A function gives each step's value."""
        lines = (
            {"step": step}
            | METRICS
            | {k: v(step) if callable(v) else v for k, v in metrics.items()}
            for step in steps
        )
        self.append("metrics.jsonl", *lines)

    def save_config(self, config=None):
        self.path.mkdir(parents=True, exist_ok=True)
        self.config.run_folder.config.write_text(to_toml(config or self.config))

    def checkpoint(self, step, **fields):
        run, model = self.config.run_folder, {"path": self.config.model.path}
        self.append("history.jsonl")
        made = Checkpoint(run_id=ensure_id(run), step=step, settings={"model": model}, **fields)
        Checkpoints(run).commit(made, keep=1)
        return made

    def evaluation(self, step, versions, *groups, **figures):
        lines = (line for each in groups for line in rollout_lines("held_out", each, step, "text"))
        self.append("eval.jsonl", {"step": step, "versions": versions, "failed": 0} | figures)
        append_lines(self.config.run_folder.held_out_of(step), lines)

    def append(self, name, *lines):
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / name).open("a") as file:
            file.writelines(json.dumps({"time": time.time()} | line) + "\n" for line in lines)


@asynccontextmanager
async def opened(browser, *folders, **options):
    async with (
        serving([each.config for each in folders]) as url,
        visit(browser, url, **options) as page,
    ):
        yield page


async def polled(page):
    """Waits until the page has asked for the status three times, and so has had time to act."""
    for _ in range(3):
        await page.wait_for_event("response", lambda each: "/api/comparison" in each.url)
