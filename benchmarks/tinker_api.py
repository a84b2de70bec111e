"""What `rollstream tinker` adds to a call of the real SDK, idle and with many samples in flight.

A call is one token from a tiny model on the embedded server. What is added is its time through the
SDK, less the median time of the same request sent straight to a server. An `optim_step` without a
gradient computes nothing, so all of its time counts.

To hold samples in flight, twice that many go to two paused replicas. One then resumes and serves
the timed calls. The front end needs a core of its own, or the figures measure the wait for one.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import psutil
import tinker

import rollstream
from benchmarks.workload import Shape, Workload, write_workload
from rollstream.common.config_files import load_config
from rollstream.common.tuning import allow_many_connections
from rollstream.launch.intake import open_existing_run
from rollstream.pipeline.registry import Registry
from rollstream.rollout.admin import request_headers

WORKLOAD = Workload(Shape("llama", 256, 64, 128, 2, 2, 1), 128, 48, 256, 8)
WARM_UP = 3
PROMPT = list(range(2, 130))
CONFIG = """
model = {path = "./model", served_name = "tiny", max_length = 256}
inference = {engine = "embedded", replicas = 2}
tinker = {port = 0}
"""


@contextmanager
def serving(config: Path) -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "rollstream", "tinker", str(config)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if found := re.search(r"TINKER_BASE_URL=(\S+)", line):
                    yield found[1]
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The server did not start.")
        finally:
            process.send_signal(signal.SIGINT)


def until(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 300
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise SystemExit("Timed out.")
        time.sleep(0.5)
    return value


async def secrets_by_port(config: Path) -> dict[int, str]:
    async with open_existing_run(load_config(config), "read") as store:
        servers = await Registry(store).servers()
    return {int(each.url.rpartition(":")[2]): each.secret for each in servers}


def post(connection: HTTPConnection, secret: str, path: str, body: Any = None) -> None:
    connection.request("POST", path, json.dumps(body or {}).encode(), request_headers(secret))
    reply = connection.getresponse()
    if (content := reply.read()) and reply.status != 200:
        raise SystemExit(f"{path}: {content!r}")


def milliseconds(call: Callable[[], Any], count: int) -> list[float]:
    times = []
    for _ in range(count + WARM_UP):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return times[WARM_UP:]


def summary(times: list[float], less: float = 0) -> dict[str, float]:
    high = quantiles(times, n=20, method="inclusive")[-1]
    return {"median": round(median(times) - less, 1), "p95": round(high - less, 1)}


def measure(config: Path, url: str, in_flight: int, calls: int) -> dict[str, Any]:
    status = rollstream.attach(load_config(config)).status
    until(lambda: [each.state for each in status().servers] == ["ready"] * 2)
    secrets = asyncio.run(secrets_by_port(config))
    ports = list(secrets)
    [front_end] = [psutil.Process(each.pid) for each in status().processes if each.role == "tinker"]

    def tell(port: int, path: str) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            post(connection, secrets[port], path)

    def open_requests(*ports: int) -> int:
        return sum(bool(c.raddr) and c.raddr.port in ports for c in front_end.net_connections())

    with tinker.ServiceClient(base_url=url) as service:
        client = service.create_lora_training_client("tiny", rank=8).result()
        sampler = client.save_weights_and_get_sampling_client().result()
        prompt, params = tinker.ModelInput.from_ints(PROMPT), tinker.SamplingParams(max_tokens=1)
        [saved] = load_config(config).run_folder.tinker_saved.iterdir()
        body = {"model": saved.name, "token_ids": PROMPT}
        body["sampling_params"] = {"max_tokens": 1, "logprobs": 0}

        def added() -> dict[str, Any]:
            start = sum(front_end.cpu_times()[:2])
            through = milliseconds(lambda: sampler.sample(prompt, 1, params).result(), calls)
            busy = 1000 * (sum(front_end.cpu_times()[:2]) - start) / (calls + WARM_UP)
            with closing(HTTPConnection("127.0.0.1", ports[1])) as server:
                generate = partial(post, server, secrets[ports[1]], "/inference/v1/generate", body)
                direct = milliseconds(generate, calls)
            # Without a gradient a step computes nothing, so all of its time is added.
            step = milliseconds(lambda: client.optim_step(tinker.AdamParams()).result(), calls)
            sample = summary(through, median(direct)) | {"front_end_cpu": round(busy, 1)}
            return {"sample": sample, "optim_step": summary(step)}

        idle = added()
        for port in ports:
            tell(port, "/pause?mode=keep")
        futures = [sampler.sample(prompt, 1, params) for _ in range(2 * in_flight)]
        # Each has the SDK's poll and the request to its server. Counting files is far cheaper.
        until(lambda: front_end.num_fds() >= 2 * len(futures))
        until(lambda: open_requests(*ports) >= len(futures))
        # One replica holds its half, so further calls go to the other.
        tell(ports[1], "/resume")
        until(lambda: sum(each.future().done() for each in futures) >= in_flight)
        loaded = added()
        held = sum(not each.future().done() for each in futures)
        tell(ports[0], "/resume")
        answered = sum(len(each.result().sequences) for each in futures)
    counts = {"most_in_flight": len(futures), "answered": answered, "held_meanwhile": held}
    return counts | {"added_ms_idle": idle, "added_ms_meanwhile": loaded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--in-flight", type=int, default=2048, help="held while calls are timed")
    parser.add_argument("--calls", type=int, default=200)
    options = parser.parse_args()
    os.environ |= {"TINKER_TELEMETRY": "0", "TINKER_API_KEY": "tml-benchmark"}
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        write_workload(Path(folder), WORKLOAD)
        config = Path(folder, "tinker.toml")
        config.write_text(CONFIG)
        with serving(config) as url:
            os.environ["TINKER_BASE_URL"] = url
            print(json.dumps(measure(config, url, options.in_flight, options.calls)))


if __name__ == "__main__":
    main()
