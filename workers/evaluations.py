"""Starts the evaluator for the learner. It is a process of its own, since it runs users' code."""

from schemas.config import Config
from schemas.messages import Label
from workers.children import Child, role_command, role_environment
from workers.records import read_lines

EVAL_FILE = "eval.jsonl"


class Evaluations:
    def __init__(self, config: Config) -> None:
        self.config = config

    async def run(self, label: Label) -> None:
        """Score the held-out data on exactly these weights, unless that has been done."""
        done = {line["step"] for line in read_lines(self.config.folder / EVAL_FILE)}
        if not self.config.data.eval or label.version in done:
            return
        command = role_command("evaluator", str(label))
        log = self.config.folder / "logs" / "evaluator.log"
        async with Child(command, role_environment(self.config), log) as child:
            if await child.wait():
                raise child.error("The evaluator")
