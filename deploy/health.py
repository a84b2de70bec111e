"""A container's health check: `health.py CONFIG ROLE...` passes if this host runs each role.

A heartbeat comes from the role's own event loop and lasts for `run.lease`, so it shows that the
process runs and reaches Redis.
"""

import asyncio
import socket
import sys

from rollstream.common.config_files import load_config
from rollstream.pipeline.registry import Registry
from rollstream.pipeline.store import connect
from rollstream.schemas.errors import InputError
from rollstream.state.resume import has_finished


async def complaint(config_file: str, roles: list[str]) -> str | None:
    config = load_config(config_file)
    async with connect(config.redis.url, config.run.name) as store:
        if roles == ["server"] and await has_finished(config, store):
            # It has let go of its GPUs.
            return None
        registry = Registry(store)
        here = [each for each in await registry.processes() if each.host == socket.gethostname()]
        if absent := set(roles) - {each.role for each in here}:
            return f"No heartbeat from this host's {' or '.join(sorted(absent))}."
        for process in here:
            if process.role == "server" and "server" in roles:
                if not process.url:
                    return "A server is still starting."
                if (server := await registry.server(process.url)).failures:
                    return f"{server.url} is out of use: {server.reason}"
    return None


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(complaint(sys.argv[1], sys.argv[2:])))
    except InputError as error:
        sys.exit(str(error))
