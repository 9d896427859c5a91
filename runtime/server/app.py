"""The routes, and the key that guards them."""

import hmac
import logging
import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .catalog import Model
from .handler import Handler, Service, json_response
from .jobs import Job, Reader
from .protocol import Body, Refusal

log = logging.getLogger("deltafold")


def application(service: Service, key: str | None) -> ASGIApp:
    catalog, reader, started = service.catalog, Reader(service.catalog, service.grammars), int(time.time())

    def card(model: Model) -> Body:
        parent = model.adapter and catalog.base.name
        facts = {"created": started, "owned_by": "deltafold", "parent": parent, "max_model_len": catalog.context}
        return {"id": model.name, "object": "model", **facts}

    def work(path: str, read: Callable[[bytes], Job]) -> Route:
        async def endpoint(_: Request) -> Any:
            return Handler(service, path, read)

        return Route(path, endpoint, methods=["POST"])

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, catalog.models.values()))})

    async def one_model(request: Request) -> Response:
        return json_response(card(reader.model(request.path_params["name"])))

    async def health(_: Request) -> Response:
        return json_response({"status": "ok"}) if service.refusal is None else json_response(service.refusal.body, 503)

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def refused(refusal: Refusal) -> Response:
        service.metrics.responses.labels(refusal.status).inc()
        log.info("refused with %d", refusal.status)  # the path is the client's text
        return json_response(refusal.body, refusal.status)

    async def on_error(_: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}. This server has: {listed}.")
        return refused(error)

    routes = [
        work("/v1/chat/completions", reader.chat),
        work("/v1/completions", reader.completion),
        work("/v1/decisions", reader.decisions),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    listed = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
    app = Starlette(routes=routes, exception_handlers={HTTPException: on_error, Refusal: on_error})
    app.router.redirect_slashes = False  # a redirect would repeat the client's Host header

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_key = scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), (key or "").encode())
        if has_key or scope["path"] == "/health":
            await app(scope, receive, send)
        else:
            message = "The key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
            await refused(Refusal(401, message, None, "invalid_api_key"))(scope, receive, send)

    return app if key is None else guarded
