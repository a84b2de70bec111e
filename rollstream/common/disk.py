"""Makes what was written survive a loss of power."""

import os
from collections.abc import Iterable
from pathlib import Path


def flush_to_disk(path: Path) -> None:
    """Waits until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_files(files: Iterable[Path]) -> None:
    """As `flush_to_disk`, for these files and their names."""
    folders = set()
    for file in files:
        flush_to_disk(file)
        folders.add(file.parent)
    for folder in folders:
        flush_to_disk(folder)
