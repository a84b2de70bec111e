"""vLLM's CPU build, set up alike for every trainer that is compared on it."""

from pathlib import Path
from typing import Any

from benchmarks.trl_job import as_flags
from tests.support.receiver import over_gloo

VLLM_OPTIONS = {
    "worker_extension_cls": "over_gloo.Extension",
    "kv_cache_memory_bytes": 2**30,
    # With the default of 128 tokens, a group's replies would not share a short prompt's cache.
    "block_size": 32,
    "enforce_eager": True,
}


def on_vllm(executable: Path, options: dict[str, Any], **environment: str) -> dict[str, Any]:
    """The `inference` section of a Rollstream run whose server has these options."""
    return over_gloo(str(executable), **environment) | {"args": as_flags(options)}
