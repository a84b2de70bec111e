"""Plays a task of a verifiers 0.4 taskset through the episode's URL, and returns its reward.

`python bridge.py TASKSET > train.jsonl` writes a finite taskset's tasks as rows.
"""

import json
import os
import sys
import uuid
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

_tasks = {}


async def run(episode: Any, row: dict, env: dict) -> float:
    environment = load_environment(resolve_env_config(env))
    if not _tasks:
        _tasks.update((task.key, task) for task in environment.taskset)
    # verifiers reads a key only from an environment variable.
    variable = f"EPISODE_API_KEY_{uuid.uuid4().hex}"
    os.environ[variable] = episode.api_key
    try:
        client = vf.EvalClientConfig(base_url=episode.base_url, api_key_var=variable)
        context = vf.ModelContext(model=episode.model, client=client)
        async with environment.serving():
            played = await environment.run_episode(_tasks[row["task_key"]], context)
    finally:
        del os.environ[variable]
    if not played.ok:
        errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
    return sum(trace.reward for trace in played.traces)


if __name__ == "__main__":
    for task in load_environment(resolve_env_config({"taskset": {"id": sys.argv[1]}})).taskset:
        print(json.dumps({"prompt": str(task.data.prompt), "task_key": task.key}))
