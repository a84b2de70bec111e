"""What config sections are made of: bounded numbers, and marks that say when a setting matters."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
# The upper bounds keep out `inf`, which TOML can spell.
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]

RunKind = Literal["train", "sft", "tinker"]
"""A way to train. `check`, `eval` and the controllers count as `train`."""


@dataclass(frozen=True)
class IgnoredBy:
    """Marks a setting, in `Annotated`, that these commands do not read."""

    commands: tuple[RunKind, ...]


@dataclass(frozen=True)
class IdleWhile:
    """Marks a setting, in `Annotated`, that has no effect while `holds` is true of the `Config`."""

    reason: str
    """Completes the warning "KEY has no effect while ..."."""
    holds: Callable[[Any], object]


RL_ONLY = IgnoredBy(("sft", "tinker"))
SFT_ONLY = IgnoredBy(("train", "tinker"))
NOT_TINKER = IgnoredBy(("tinker",))
ALL_COMMANDS = IgnoredBy(())


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the config file. The string under each field is its entry in the manual."""

    marks: ClassVar[tuple[IgnoredBy | IdleWhile, ...]] = ()
    """These apply to every field. A field's own `IgnoredBy` replaces the section's."""


class SourcedSection(Section, frozen=True, kw_only=True):
    """A section in which a source of data may have values of its own."""

    run_wide: ClassVar[dict[str, str]] = {}
    """The keys that no source may set, each with the reason."""

    sources: dict[str, dict[str, Any]] = {}
    """`[SECTION.sources.NAME]` holds the keys marked ‡, for that source alone."""

    def of(self, source: str) -> Self:
        """The settings that hold for this source's rows."""
        return replace(self, sources={}, **self.sources.get(source, {})) if self.sources else self

    @property
    def variants(self) -> list[Self]:
        """All settings that a row may get: the section's own, and then each source's."""
        return [replace(self, sources={}), *map(self.of, self.sources)]


def anchor_model(name: str, folder: Path) -> str:
    """A model's id as it is, or its folder taken as relative to `folder`."""
    path = folder / Path(name).expanduser()
    return os.path.normpath(path) if name and (name[0] in "./~" or path.is_dir()) else name


def anchor(reference: str, folder: Path) -> str:
    """An import string such as `file.py:name`, with its file taken as relative to `folder`."""
    where, _, name = reference.rpartition(":")
    return f"{folder / Path(where).expanduser()}:{name}" if where.endswith(".py") else reference
