"""What each path answers."""

import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import structlog
from msgspec import to_builtins
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wikibridge.daemon.status.details import Subject, describe
from wikibridge.daemon.status.metrics import exposition
from wikibridge.daemon.status.pacing import Snapshot, UnavailableError
from wikibridge.daemon.status.paging import Selection
from wikibridge.daemon.status.sources import Sources
from wikibridge.daemon.status.timeline import Viewport
from wikibridge.net.addresses import is_loopback
from wikibridge.scheduler import SchedulerError, Steps
from wikibridge.text import printable

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_FAULTS = {msgspec.ValidationError: 400, SchedulerError: 404, UnavailableError: 503}
_LONGEST_TEXT = 1000
_LONGEST_DETAIL = 200_000
"""One line of `checkjob` names all of a job's nodes."""


def create_app(sources: Sources, local_name: str | None) -> ASGIApp:
    """With `local_name`, a request must name this machine by that or by a loopback address."""
    api = _Api(sources)
    routes = [
        *_page_routes(),
        Route("/health", api.health),
        Route("/health/leader", api.leader),
        Route("/metrics", api.metrics),
        Route("/api/overview", api.overview),
        Route("/api/jobs", api.jobs),
        Route("/api/nodes", api.nodes),
        Route("/api/fairshare", api.fairshare),
        Route("/api/timeline", api.timeline),
        Route("/api/reservations", api.reservations),
        Route("/api/details", api.details),
    ]
    handlers = dict.fromkeys((*_FAULTS, Exception), _complain)
    app = Starlette(routes=routes, exception_handlers=handlers)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer: ASGIApp = app
        if local_name and not _is_local(Headers(scope=scope).get("host", ""), local_name):
            answer = PlainTextResponse("Ask for this page as localhost or 127.0.0.1.\n", 421)
        await answer(scope, receive, send_with_headers)

    return guarded


def _is_local(host: str, own_name: str) -> bool:
    """A web site can point its own name at 127.0.0.1, but browsers then send that name."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return not host or name == own_name.lower() or is_loopback(name)


def _page_routes() -> list[Route]:
    def serving(content: bytes, media_type: str) -> Endpoint:
        async def endpoint(_: Request) -> Response:
            return Response(content, media_type=media_type)

        return endpoint

    return [
        Route("/" + file.name.removesuffix("index.html"), serving(file.read_bytes(), media_type))
        for file in files(__package__).joinpath("page").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


async def _complain(request: Request, error: Exception) -> Response:
    for kind, status in _FAULTS.items():
        if isinstance(error, kind):
            return JSONResponse({"error": printable(str(error))}, status)
    structlog.get_logger().error("status request failed", path=request.url.path, exc_info=error)
    return JSONResponse({"error": "this is a bug, and the log has its traceback"}, 500)


class _Api:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    async def health(self, _: Request) -> Response:
        health = self._sources.daemon.health()
        answer = {
            "healthy": health.well,
            "paused": health.paused,
            "state_saved": not health.store_problem,
            "managers": {manager.name: manager.state for manager in health.managers},
        }
        if self._sources.daemon.settings.server.state_db:
            answer["role"] = "standby" if health.standby else "leader"
        return JSONResponse(answer, 200 if health.well else 503)

    async def leader(self, _: Request) -> Response:
        leads = self._sources.daemon.core.store.leads
        return JSONResponse({"leader": leads}, 200 if leads else 503)

    async def metrics(self, _: Request) -> Response:
        sources = self._sources
        queue, nodes = await _if_available(sources.queue), await _if_available(sources.nodes)
        steps = exposition(await sources.overview.get(), queue, nodes)
        text, _cost = await sources.pacer.run(steps, asks=False)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def overview(self, _: Request) -> Response:
        return await self._json(_given(await self._sources.overview.get()))

    async def jobs(self, request: Request) -> Response:
        selection, queue = _query(request, Selection), await self._sources.queue.get()
        self._require_state()
        page, _cost = await self._sources.pacer.run(queue.table.page(selection))
        return await self._json(_given(page))

    async def nodes(self, request: Request) -> Response:
        selection, nodes = _query(request, Selection), await self._sources.nodes.get()
        return await self._json(nodes.table.page(selection), cells=nodes.cells)

    async def fairshare(self, request: Request) -> Response:
        selection, shares = _query(request, Selection), await self._sources.shares.get()
        policy = self._sources.daemon.settings.fairshare.policy
        return await self._json(shares.page(selection), policy=policy)

    async def timeline(self, request: Request) -> Response:
        view = _query(request, Viewport)
        return await self._json((await self._sources.timeline.get()).chart(view))

    async def reservations(self, request: Request) -> Response:
        selection, timeline = _query(request, Selection), await self._sources.timeline.get()
        return await self._json(timeline.reservation_page(selection))

    async def details(self, request: Request) -> Response:
        self._require_state()
        details = await describe(self._sources, _query(request, Subject))
        return await self._json(_given(details), _LONGEST_DETAIL, zone=time.strftime("%Z"))

    def _require_state(self) -> None:
        if not self._sources.daemon.knows_state:
            raise UnavailableError("this daemon is a standby: the leader's page shows the cluster")

    async def _json(
        self, steps: Steps[object], longest: int = _LONGEST_TEXT, **more: object
    ) -> Response:
        """The steps must not use the scheduler."""
        self._require_state()

        def encoded() -> Steps[bytes]:
            value = yield from steps
            yield
            return msgspec.json.encode(
                _fit_to_show(to_builtins(value) | to_builtins(more), longest)
            )

        content, _cost = await self._sources.pacer.run(encoded(), asks=False)
        return Response(content, media_type="application/json")


def _query(request: Request, kind: type[T]) -> T:
    return msgspec.convert(dict(request.query_params), kind, strict=False)


def _given(value: T) -> Steps[T]:
    yield
    return value


async def _if_available(snapshot: Snapshot[T]) -> T | None:
    try:
        return await snapshot.get()
    except UnavailableError:
        return None


def _fit_to_show(value: object, longest: int) -> object:
    """Cut long texts, and spell out what is invisible, reverses a line, or is not Unicode."""
    if isinstance(value, str):
        return printable(value[:longest]) + "…" * (len(value) > longest)
    if isinstance(value, dict):
        return {
            _fit_to_show(key, longest): _fit_to_show(each, longest) for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_fit_to_show(each, longest) for each in value]
    return value
