"""Prints docs/configuration.md from the config's schema. Run it with `make docs`."""

import ast
import inspect
import itertools
import json
from typing import Annotated, Literal, get_args, get_origin

import msgspec

from rollstream.schemas.config import Config
from rollstream.schemas.config.reward import RewardPart
from rollstream.schemas.config.section import SourcedSection
from rollstream.state.resume import FIXED

INTRODUCTION = """\
# Configuration

<!-- Generated from schemas/ by `make docs`. -->

A run is one TOML file, and `rollstream init` writes a starter. Only `model.path` is required.
Paths are relative to the file that they are written in.

Every command takes `--set section.key=value`, where the value is TOML or a bare string:

```sh
rollstream check config.toml --set learner.lr=1e-5 --set 'data.train=["train.jsonl"]'
```

Keys marked † cannot change when a run resumes. Keys marked ‡ can be
[set for one source](environments.md#several-environments-in-one-run). A "planned" default is chosen
for your hardware, and `rollstream plan` shows it.

`extends = "base.toml"`, at the top of a file, takes every key of that file which this one does not
set. It may be a list, in which later files win, and may name a [built-in recipe](algorithms.md).
Tables merge key by key, and lists are replaced. `run.name` and `run.dir` are never inherited.
"""


def descriptions(section: type) -> dict[str, str]:
    [body] = [node.body for node in ast.parse(inspect.getsource(section)).body]
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def choices(kind: object) -> list[str]:
    if get_origin(kind) is Literal:
        return [json.dumps(each) for each in get_args(kind)]
    return choices(get_args(kind)[0]) if get_origin(kind) is Annotated else []


def table(name: str, section: type) -> str:
    described = descriptions(SourcedSection) | descriptions(section)
    lines = [f"## [{name}]", "", inspect.getdoc(section), ""]
    lines += ["| Key | Default | Meaning |", "|---|---|---|"]
    for field in msgspec.structs.fields(section):
        default, text = getattr(section(), field.name), described[field.name]
        text, _, told = text.partition(" Default: ")
        is_unset = default is None or "Required" in text
        shown = told.removesuffix(".") or ("" if is_unset else f"`{json.dumps(default)}`")
        if options := choices(field.type):
            text += " One of " + ", ".join(f"`{each}`" for each in options) + "."
        mark = " †" if field.name in FIXED.get(name, ()) else ""
        if field.name == "sources" and issubclass(section, SourcedSection):
            text = text.replace("SECTION", name)
        elif issubclass(section, SourcedSection) and field.name not in section.run_wide:
            mark += " ‡"
        lines.append(f"| `{field.name}`{mark} | {shown} | {text} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    tables = []
    for section in msgspec.structs.fields(Config):
        tables.append(table(section.name, section.type))
        if section.name == "reward":
            tables.append(table("reward.fn.NAME", RewardPart))
    print(INTRODUCTION, *tables, sep="\n", end="")
