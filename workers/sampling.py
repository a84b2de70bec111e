"""Wires the rollout code to a run's servers and scorers."""

import importlib
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pipeline.scoring import ScoringClient
from pipeline.store import Store
from rollout.chat import Chat
from rollout.client import InferenceClient
from rollout.groups import GroupSampler
from rollout.model_files import inspect_model
from rollout.tuning import allow_many_connections
from schemas.config import Config
from workers.process import background


def import_transformers_without_torch() -> None:
    """transformers imports torch wherever it finds it, at a cost of seconds and 300 MB."""
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("transformers.models.auto.tokenization_auto")
    finally:
        del sys.modules["torch"]


@asynccontextmanager
async def open_sampler(config: Config, store: Store) -> AsyncIterator[GroupSampler]:
    """The caller keeps `sampler.client.router` up to date."""
    allow_many_connections()
    max_length = inspect_model(config.model).max_length
    scoring = ScoringClient(store, config.run.lease)
    async with (
        InferenceClient(config, Chat(config.model), max_length) as client,
        background(scoring.collect()),
    ):
        yield GroupSampler(config, client, scoring.score)
