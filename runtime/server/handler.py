"""One request that needs the engine, from its first byte to its line in the log."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...functional.core.errors import InputError
from ..system.devices import is_out_of_memory
from .answers import DONE, Answer, cached_tokens, dumps, event
from .catalog import Catalog
from .engine_loop import EngineLoop, Report, Ticket
from .grammar import Grammars
from .jobs import Decisions, Generation, Job
from .metrics import Metrics
from .protocol import MAX_BODY_BYTES, Refusal

log = logging.getLogger("deltafold")

T = TypeVar("T")

MAX_HELD_BYTES = 4 << 30  # the bodies and decoded images of all open requests
BODY_SECONDS = 60.0
POOL_THREADS = 4
CLIENT_LEFT = 499  # as nginx logs it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(value: Any, status: int = 200) -> Response:
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(status)
    return Response(dumps(value), status, headers, "application/json")


class Service:
    """What all handlers share. Only the event loop's thread changes it, except for `refusal`."""

    def __init__(self, catalog: Catalog, grammars: Grammars, loop: EngineLoop, capacity: int) -> None:
        self.catalog = catalog
        self.grammars = grammars
        self.loop = loop
        self.capacity = capacity  # in choices, running or waiting
        self.metrics = Metrics(loop, catalog.base.name)
        self.pool = ThreadPoolExecutor(POOL_THREADS, "requests")
        self.refusal: Refusal | None = None  # set once no more requests are admitted
        self.choices = 0
        self.held_bytes = 0
        self.handlers: dict[Ticket, tuple[Handler, int]] = {}  # with the ticket's index in its job

    def deliver(self, reports: list[Report]) -> None:
        for ticket, count, finish_reason in reports:
            if ticket in self.handlers:  # otherwise its request has ended since the report was sent
                handler, index = self.handlers[ticket]
                handler.on_report(index, count, finish_reason)

    def abandon(self) -> None:
        """End every handler with `refusal`, since the engine will report no more."""
        for handler, _ in self.handlers.values():
            handler.fail(self.refusal)


class Handler:
    """An ASGI response. It writes whatever is new each time that the client is ready, so a slow one holds up nobody."""

    def __init__(self, service: Service, path: str, read: Callable[[bytes], Job]) -> None:
        self._service = service
        self._path = path
        self._read = read
        self._arrived = time.monotonic()
        self._job: Job | None = None
        self._answer: Answer | None = None
        self._choices = self._bytes = self._unfinished = 0
        self._counts: dict[int, int] = {}
        self._first_tokens: dict[int, float] = {}
        self._progress: dict[int, tuple[int, str | None]] = {}
        self._failure: Refusal | None = None
        self._wakeup = asyncio.Event()
        self._streams = self._has_started = False
        self._count_tokens: Callable[[int], None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, watcher = 200, None
        try:
            self._hold(choices=1)
            content = await self._body(scope, receive)
            watcher = asyncio.ensure_future(self._watch(receive))
            self._job = job = await self._in_pool(self._prepare, content)
            del content
            self._start(job)
            if self._streams:
                await self._stream(send)
            else:
                while self._unfinished:
                    await self._wait()
                await (await self._in_pool(self._whole))(scope, receive, send)
        except Exception as error:
            refusal = _as_refusal(error)
            status = refusal.status
            if self._has_started:
                await send({"type": "http.response.body", "body": (event(refusal.body) + DONE).encode()})
            else:
                await json_response(refusal.body, status)(scope, receive, send)
        finally:
            if watcher is not None:
                watcher.cancel()
            self._close(status)

    def _hold(self, choices: int = 0, size: int = 0) -> None:
        """Count these choices and bytes against the server's limits until `_close`, or refuse the request."""
        service = self._service
        if service.refusal is not None and not self._choices:
            raise _copy(service.refusal)
        if self._choices + choices > service.capacity:
            raise Refusal(400, f"This server holds at most {service.capacity} choices at once. Ask for fewer.", "n")
        if service.choices + choices > service.capacity or service.held_bytes + size > MAX_HELD_BYTES:
            raise Refusal(429, "The server's queue is full. Try again shortly.", None, "queue_full")
        service.choices, self._choices = service.choices + choices, self._choices + choices
        service.held_bytes, self._bytes = service.held_bytes + size, self._bytes + size

    async def _body(self, scope: Scope, receive: Receive) -> bytes:
        declared, parts = int(dict(scope["headers"]).get(b"content-length", 0)), []
        while max(declared, self._bytes) <= MAX_BODY_BYTES:
            try:
                message = await asyncio.wait_for(receive(), self._arrived + BODY_SECONDS - time.monotonic())
            except asyncio.TimeoutError:
                raise Refusal(408, f"The body did not arrive within {BODY_SECONDS:g} seconds.") from None
            if message["type"] == "http.disconnect":
                raise Refusal(CLIENT_LEFT, "The client left.")
            parts.append(message.get("body", b""))
            self._hold(size=len(parts[-1]))
            if not message.get("more_body") and self._bytes <= MAX_BODY_BYTES:
                return b"".join(parts)
        raise Refusal(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.fail(Refusal(CLIENT_LEFT, "The client left."))

    async def _in_pool(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._service.pool, function, *arguments)

    def _prepare(self, content: bytes) -> Job:
        job = self._read(content)
        if isinstance(job, Generation):
            self._answer, self._streams = Answer(job, self._service.grammars), job.options.stream
        return job

    def _start(self, job: Job) -> None:
        service = self._service
        if self._failure is not None:
            raise _copy(self._failure)
        if service.refusal is not None and service.refusal.status == 500:
            raise _copy(service.refusal)
        self._hold(len(job.tickets) - 1, job.media_bytes)
        self._unfinished = len(job.tickets)
        self._count_tokens = service.metrics.new_tokens.labels(job.model.name).inc
        service.handlers.update((ticket, (self, index)) for index, ticket in enumerate(job.tickets))
        service.loop.send(job.tickets)

    def on_report(self, index: int, count: int, finish_reason: str | None) -> None:
        assert self._job is not None and self._count_tokens is not None
        if finish_reason == "error":
            self.fail(_as_refusal(self._job.tickets[index].error))
            return
        if index not in self._counts:
            self._first_tokens[index] = time.monotonic()
        self._count_tokens(count - self._counts.get(index, 0))
        self._counts[index], self._progress[index] = count, (count, finish_reason)
        if finish_reason is not None:
            self._unfinished -= 1
            self._measure(self._job, index, finish_reason)
        if self._streams or not self._unfinished:
            self._wakeup.set()

    def fail(self, refusal: Refusal | None) -> None:
        self._failure = self._failure or refusal
        self._wakeup.set()

    async def _wait(self) -> None:
        await self._wakeup.wait()
        self._wakeup.clear()
        if self._failure is not None:
            raise _copy(self._failure)

    async def _stream(self, send: Send) -> None:
        assert self._answer is not None and isinstance(self._job, Generation)
        is_heavy, is_last = self._job.options.echo or self._job.options.logprobs is not None, False
        while not is_last:
            await self._wait()
            progress, self._progress, is_last = self._progress, {}, not self._unfinished
            text = await self._in_pool(self._answer.events, progress) if is_heavy else self._answer.events(progress)
            text += self._answer.last_events() if is_last else ""
            if not self._has_started:  # only now, so that whatever the engine refuses still gets its own status
                self._has_started = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    def _whole(self) -> Response:
        if self._answer is not None:
            return json_response(self._answer.whole(self._progress))
        job = self._job
        assert isinstance(job, Decisions)
        usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
        return json_response({"object": "list", "model": job.model.name, "data": job.answers(), "usage": usage})

    def _measure(self, job: Job, index: int, finish_reason: str) -> None:
        metrics, name, now = self._service.metrics, job.model.name, time.monotonic()
        if (request := job.tickets[index].request) is None:
            return
        metrics.finished.labels(name, finish_reason).inc()
        metrics.first_token.labels(name).observe(self._first_tokens[index] - self._arrived)
        metrics.latency.labels(name).observe(now - self._arrived)
        if request.rounds:
            metrics.between_tokens.labels(name).observe((now - self._first_tokens[index]) / (len(request.tokens) - 1))
            metrics.drafts.labels(name).inc(request.rounds * self._service.catalog.drafts)
            metrics.accepted.labels(name).inc(max(0, len(request.tokens) - 1 - request.rounds))

    def _close(self, status: int) -> None:
        service, job, details = self._service, self._job, ""
        service.choices -= self._choices
        service.held_bytes -= self._bytes
        service.metrics.responses.labels(status).inc()
        if job is not None and self._count_tokens is not None:
            for ticket in job.tickets:
                del service.handlers[ticket]
            if self._unfinished:
                service.loop.send([ticket.number for ticket in job.tickets])
            cached = cached_tokens(job) if isinstance(job, Generation) else 0
            service.metrics.prompt_tokens.labels(job.model.name).inc(job.prompt_tokens)
            service.metrics.queried_tokens.labels(job.model.name).inc(job.prompt_tokens if self._answer else 0)
            service.metrics.cached_tokens.labels(job.model.name).inc(cached)
            details = f" id={self._answer.head['id']}" if self._answer else ""
            details += f" model={job.model.name} prompt={job.prompt_tokens} cached={cached}"
            details += f" new={sum(self._counts.values())}"
        log.info("POST %s %d %.3fs%s", self._path, status, time.monotonic() - self._arrived, details)


def _copy(refusal: Refusal) -> Refusal:
    """An exception that is kept and also raised would keep every frame that it passed through."""
    error = refusal.body["error"]
    return Refusal(refusal.status, str(refusal), error["param"], error["code"])


def _as_refusal(error: Exception | None) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    if isinstance(error, FloatingPointError):
        return Refusal(500, str(error))
    if error is not None and is_out_of_memory(error):
        log.warning("the device ran out of memory. Lower --max-batch or --cache-tokens.")
        return Refusal(503, "The device ran out of memory. Try again shortly.")
    # Without its message, which may quote the request.
    log.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__ if error else None)))
    return Refusal(500, f"The server failed with {type(error).__name__}. Its log has the place.")
