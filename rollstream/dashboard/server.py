"""The dashboard's routes, and its gauges for Prometheus.

They share the supervisor's event loop, so files are read on threads.
"""

import asyncio
import ipaddress
import re
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Gauge, generate_latest

from rollstream.dashboard import held_out, settings
from rollstream.dashboard.guard import Guard
from rollstream.dashboard.replies import for_page
from rollstream.dashboard.run import WatchedRun, watch
from rollstream.dashboard.search import Place, Search
from rollstream.dashboard.table import LAST_STEP, Window
from rollstream.processes.process import background, wait_at_most
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.messages import Role
from rollstream.state.evaluations import at_measured_step
from rollstream.state.jsonl import last_line, with_nans

T = TypeVar("T")

STATIC = Path(__file__).with_name("static")
STATIC_FILES = {file.relative_to(STATIC).as_posix() for file in STATIC.rglob("*.*")}
FAREWELL_SECONDS = 10
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

# The label that takes the keys of each table in a line.
_LABELS = {
    "rewards": "name",
    "stats": "name",
    "waste": "cause",
    "pass_at": "k",
    "pass_at_stderr": "k",
}


class Dashboard:
    """Each route under /api is about the run numbered `run` in its query, by default the first."""

    def __init__(self, runs: list[WatchedRun]) -> None:
        self.runs = runs
        self._pages: dict[web.WebSocketResponse, asyncio.Event] = {}
        self._is_ending = False

    def routes(self) -> list[web.RouteDef]:
        api: list[Handler] = [self.status, self.series, self.groups, self.group, self.sources]
        api += [self.comparison, self.farewell, self.image]
        api += [self.evaluations, self.held_out_prompts, self.held_out_replies]
        return [
            web.get("/", self.page),
            web.get("/static/{name:.+}", self.static),
            web.get("/metrics", self.metrics),
            *(web.get(f"/api/{handler.__name__}", handler) for handler in api),
        ]

    async def page(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(STATIC / "index.html")

    async def static(self, request: web.Request) -> web.StreamResponse:
        if (name := request.match_info["name"]) not in STATIC_FILES:
            raise web.HTTPNotFound
        return web.FileResponse(STATIC / name)

    async def status(self, request: web.Request) -> web.Response:
        run = self._run(request)
        status = await run.status()
        return await _answer(lambda: status | run.about(status, self.runs))

    async def metrics(self, request: web.Request) -> web.Response:
        async def latest(run: WatchedRun) -> tuple[str, dict[str, Any], dict[str, Any]]:
            evaluation = await asyncio.to_thread(last_line, run.folder.evaluations)
            return run.label, await run.status(), evaluation

        text = exposition(await asyncio.gather(*map(latest, self.runs)))
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def series(self, request: web.Request) -> web.Response:
        every = [run.curves for run in self.runs]
        return await _answer(self._run(request).curves.within, _query(request, Window), every)

    async def groups(self, request: web.Request) -> web.Response:
        run = self._run(request)
        run.is_searched.set()
        return await _answer(run.rollouts.find, _query(request, Search))

    async def group(self, request: web.Request) -> web.Response:
        return await _answer(_group, self._run(request), _query(request, Place))

    async def image(self, request: web.Request) -> web.StreamResponse:
        name, folder = request.query.get("hash", ""), self._run(request).folder.images
        for kind in ("png", "jpeg") if re.fullmatch("[0-9a-f]{32}", name) else ():
            if (file := folder / f"{name}.{kind}").exists():
                return web.FileResponse(file)
        raise web.HTTPNotFound

    async def sources(self, request: web.Request) -> web.Response:
        return await _answer(self._run(request).rollouts.sources)

    async def comparison(self, request: web.Request) -> web.Response:
        labels, configs = [run.label for run in self.runs], [run.config for run in self.runs]
        return await _answer(lambda: {"runs": labels, "settings": settings.differences(configs)})

    async def evaluations(self, request: web.Request) -> web.Response:
        return await _answer(held_out.evaluations, self._run(request).folder)

    async def held_out_prompts(self, request: web.Request) -> web.Response:
        asked = _query(request, held_out.Comparison)
        return await _answer(held_out.prompts, self._run(request).folder, asked)

    async def held_out_replies(self, request: web.Request) -> web.Response:
        asked = _query(request, held_out.Comparison)
        return await _answer(held_out.replies, self._run(request).folder, asked)

    async def farewell(self, request: web.Request) -> web.StreamResponse:
        """An open page keeps this socket, since a background tab's timers may sleep for minutes."""
        page, gone = web.WebSocketResponse(max_msg_size=1024), asyncio.Event()
        await page.prepare(request)
        self._pages[page] = gone
        try:
            if self._is_ending:
                await page.send_str("ending")
            await page.receive()
        finally:
            del self._pages[page]
            gone.set()
        return page

    async def announce_end(self) -> None:
        """Tells the open pages that the dashboard ends. Each hangs up when it has loaded all."""
        self._is_ending, pages = True, dict(self._pages)
        for page in pages:
            with suppress(ConnectionError):
                await page.send_str("ending")
        await asyncio.gather(*(gone.wait() for gone in pages.values()))

    def _run(self, request: web.Request) -> WatchedRun:
        by_number = {str(number): run for number, run in enumerate(self.runs)}
        if run := by_number.get(request.query.get("run", "0")):
            return run
        raise web.HTTPBadRequest(text=f"run must be from 0 to {len(self.runs) - 1}.")


def _group(run: WatchedRun, place: Place) -> dict[str, Any]:
    if not (group := run.rollouts.read(place)):
        raise web.HTTPNotFound(text="There is no such group. A resume may have written it again.")
    replies = for_page(group, tokens=place.tokens)
    return {"replies": replies, "note": run.token_texts.add_to(replies)}


@asynccontextmanager
async def serving(
    configs: Config | list[Config], host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[str]:
    """Serves the dashboard for as long as the block, and gives the URL to open.

    One config is the run that the block trains: an error in the block is shown as its end, and
    its rollouts are indexed only once someone looks at them.
    """
    runs = watch(configs if isinstance(configs, list) else [configs])
    if isinstance(configs, list):
        for run in runs:
            run.is_searched.set()
    else:
        runs[0].is_own = True
    dashboard = Dashboard(runs)
    async with _listening(dashboard, host, port) as url:
        try:
            async with background(*(run.keep_index() for run in runs)):
                yield url
        except Exception as error:
            runs[0].error = str(error) if isinstance(error, RollstreamError) else repr(error)
            raise
        finally:
            runs[0].is_own = False
            await wait_at_most(FAREWELL_SECONDS, dashboard.announce_end())
            for run in runs:
                await asyncio.to_thread(run.rollouts.close)


@asynccontextmanager
async def _listening(dashboard: Dashboard, host: str, port: int) -> AsyncIterator[str]:
    if not 0 <= port <= 65535:
        raise InputError(f"The dashboard's port must be from 0 to 65535, not {port}.")

    guard = Guard(host)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(HEADERS)

    app = web.Application(middlewares=[guard.check])
    app.on_response_prepare.append(add_headers)
    app.add_routes(dashboard.routes())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or "127.0.0.1", port).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"The dashboard cannot listen on {host}:{port}: {error}. "
                "Choose another host or port; port 0 is any free one."
            ) from None
        address, port = runner.addresses[0][:2]
        yield _url(address, port) + guard.listen_on(address)
    finally:
        await runner.cleanup()


def _url(address: str, port: int) -> str:
    if ipaddress.ip_address(address).is_unspecified:
        address = socket.gethostname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _query(request: web.Request, kind: type[T]) -> T:
    query: dict[str, Any] = dict(request.query)
    # msgspec takes only JSON's numbers, and people write .5 too.
    for name in query.keys() & {"min_reward", "max_reward"}:
        with suppress(ValueError):
            query[name] = float(query[name])
    for name in query.keys() & {"first", "last", "step"}:
        with suppress(ValueError):
            query[name] = int(min(max(float(query[name]), 0), LAST_STEP))
    try:
        return msgspec.convert(query, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise web.HTTPBadRequest(
            text=f"The address has a value that is not valid: {error}"
        ) from None


async def _answer(find: Callable[..., object], *args: object) -> web.Response:
    body = await asyncio.to_thread(lambda: msgspec.json.encode(find(*args)))
    return web.Response(body=body, content_type="application/json")


def exposition(runs: Iterable[tuple[str, dict[str, Any], dict[str, Any]]]) -> bytes:
    """The text of /metrics. Each run is given as its name, its status and its last evaluation."""
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()

    def add(run: str, name: str, about: str, value: object, /, **labels: str) -> None:
        if isinstance(value, int | float):
            if name not in gauges:
                gauges[name] = Gauge(name, about, ["run", *labels], "rollstream", registry=registry)
            gauges[name].labels(run=run, **labels).set(value)

    for run, status, evaluation in runs:
        # Its `step` stays as the file has it, beside the versions that were measured.
        labelled = evaluation and at_measured_step(evaluation) | evaluation
        _add_run(partial(add, run), status, labelled)
    return generate_latest(registry)


def _add_run(add: Callable[..., None], status: dict[str, Any], evaluation: dict[str, Any]) -> None:
    for prefix, line in (("", with_nans(status["metrics"])), ("eval_", evaluation)):
        about = f"From the last line of {'eval' if prefix else 'metrics'}.jsonl."
        for name, value in line.items():
            add(prefix + name, about, value)
        for name, label in _LABELS.items():
            for key, value in line.get(name, {}).items():
                add(prefix + name, about, value, **{label: key})
        for source, fields in line.get("sources", {}).items():
            for name, value in fields.items():
                add(f"{prefix}source_{name}", about, value, source=source)

    add("state", "1, with the run's state as a label.", 1, state=status["state"])
    add("warnings", "Warnings that status shows now.", len(status["warnings"]))
    for name, count in status["queue"].items():
        add(f"queue_{name}", "The queue, as status shows it.", count)
    roles = Counter(each["role"] for each in status["processes"])
    for role in get_args(Role):
        add("processes", "Live processes.", roles[role], role=role)
    for service, count in status["restarts"].items():
        add("restarts", "Times that a service was started again.", count, service=service)
    for each in status["servers"]:
        url, weights = each["url"], each["weights"]
        add("server_ready", "1 if the server takes requests.", each["state"] == "ready", url=url)
        add("server_version", "The server's weights.", weights and weights["label"][1], url=url)
