"""The embedded server's process: one of a run's servers, or `rollstream teacher`."""

import argparse
import asyncio
import gc
import os
import signal
import sys
import traceback
from typing import NoReturn

import uvloop
from aiohttp import web

from rollstream.common.tuning import allow_many_connections, collect_less_often, importing
from rollstream.embedded import add_arguments
from rollstream.rollout.guard.rollstream_guard import ADDRESS_VARIABLE, SECRET_VARIABLE
from rollstream.schemas.errors import InputError


async def serve(arguments: argparse.Namespace, *, is_teacher: bool) -> None:
    collect_less_often()
    # Imported here, so that a bad flag is reported without waiting for torch.
    with importing():
        from transformers.utils.logging import disable_progress_bar

        from rollstream.common.matmul import use_onednn
        from rollstream.embedded.engine import Engine, Scheduler
        from rollstream.embedded.model import load_model
        from rollstream.embedded.routes import Routes

    disable_progress_bar()
    use_onednn()
    model = load_model(
        arguments.model,
        arguments.dtype,
        arguments.max_model_len,
        arguments.revision,
        arguments.trust_remote_code,
        arguments.images,
    )
    if arguments.float32_head:
        model.use_float32_head()
    if arguments.enable_return_routed_experts:
        model.record_experts()
    engine = Engine(Scheduler(model, arguments.max_num_seqs, arguments.kv_cache_memory_bytes))
    name = arguments.served_model_name or arguments.model
    routes = Routes(engine, name, arguments.seed, arguments.return_sampling_mask)
    # A full collection would otherwise walk all of torch's and transformers' objects.
    gc.freeze()
    host, port = arguments.host, arguments.port
    secret, address = os.getenv(SECRET_VARIABLE, ""), os.getenv(ADDRESS_VARIABLE, host)
    application = routes.application(secret, address, is_teacher=is_teacher)
    runner = web.AppRunner(application, handler_cancellation=True, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=10_240).start()
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}") from error
    print(f"The embedded server is listening on {host}:{port}.", flush=True)
    await asyncio.to_thread(engine.run)


def run(arguments: argparse.Namespace, *, is_teacher: bool) -> NoReturn:
    # There is nothing to save, and an orderly exit would wait for a step or a broadcast.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    allow_many_connections()
    try:
        uvloop.run(serve(arguments, is_teacher=is_teacher))
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"The embedded server stopped: {error}")
    sys.exit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m rollstream.embedded")
    add_arguments(parser)
    run(parser.parse_args(), is_teacher=False)
