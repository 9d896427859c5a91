"""A server's life: its socket, its two threads, and its end."""

import asyncio
import ipaddress
import logging
import socket
import threading
import time
from contextlib import suppress

import uvicorn

from ... import parallel
from ...functional.core.errors import InputError
from .app import application
from .catalog import Catalog
from .engine_loop import EngineLoop, Report
from .grammar import Grammars
from .handler import Service
from .protocol import Refusal

log = logging.getLogger("deltafold")

STALL_SECONDS = 120  # a client that takes no bytes for so long is dropped
LINGER_SECONDS = 10.0  # at the end, how long clients may take to read answers that are complete


def bind(host: str, port: int, has_key: bool) -> socket.socket:
    """Take the port before the model loads, so that a mistake shows at once. Connections are refused until it runs."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host!r}, port {port}: {reason}. Change --host or --port.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux's; connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    warn_if_open(str(address[0]), has_key)
    return listener


def warn_if_open(address: str, has_key: bool) -> None:
    if not has_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can use this model. Set DELTAFOLD_API_KEY or --api-key.", address)


def _engine_loop(catalog: Catalog, mesh: parallel.Mesh | None) -> tuple[Grammars, EngineLoop]:
    grammars = Grammars(catalog.base.tokenizer, catalog.config.vocab_size)
    return grammars, EngineLoop(catalog.engine, grammars, catalog.score, mesh)


def follow(catalog: Catalog, mesh: parallel.Mesh) -> None:
    """What every rank but the first does: the same calls as that one, until it stops."""
    _engine_loop(catalog, mesh)[1].run(lambda reports: None)


class Server:
    """`run` steps the engine in the caller's thread, which is the one that made it, and speaks HTTP in another."""

    def __init__(
        self,
        catalog: Catalog,
        listener: socket.socket,
        capacity: int,
        key: str | None = None,
        mesh: parallel.Mesh | None = None,
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self._listener = listener
        self.service = Service(catalog, *_engine_loop(catalog, mesh), capacity)
        config = uvicorn.Config(
            application(self.service, key), interface="asgi3", lifespan="off", ws="none", proxy_headers=False,
            log_config=None, log_level="error", access_log=False, server_header=False, timeout_keep_alive=75,
        )  # fmt: skip
        self._http = uvicorn.Server(config)
        self._events = asyncio.new_event_loop()
        try:
            listener.listen(config.backlog)
        except OSError as error:  # another server that was loading at the same time was ready first
            raise InputError(f"cannot listen at {self.url}: {error.strerror}. Change --port.") from None

    def stop(self) -> None:
        """Admit no more, and let `run` return when the open requests have ended. Safe in a signal handler."""
        self.service.refusal = self.service.refusal or Refusal(503, "The server is shutting down.")

    def run(self) -> None:
        thread = threading.Thread(target=self._run_http, name="http", daemon=True)
        thread.start()
        try:
            self.service.loop.run(self._report)
        except BaseException:
            self.service.refusal = Refusal(500, "The engine has stopped. The server's log says why.")
            with suppress(RuntimeError):  # the event loop has ended already
                self._events.call_soon_threadsafe(self.service.abandon)
            raise
        finally:
            thread.join(2.0)
            self.service.pool.shutdown(wait=False, cancel_futures=True)
        if self.service.refusal is None:
            raise RuntimeError("the HTTP thread has failed")

    def _report(self, reports: list[Report]) -> None:
        with suppress(RuntimeError):  # then an order to stop is on its way
            self._events.call_soon_threadsafe(self.service.deliver, reports)

    def _run_http(self) -> None:
        try:
            self._events.run_until_complete(self._serve())
        finally:
            self.service.loop.send([None])
            self._events.close()

    async def _serve(self) -> None:
        """While requests drain, the port stays open, so that `/health` can tell a balancer why the rest are refused."""
        service, serving = self.service, asyncio.ensure_future(self._http.serve([self._listener]))
        last_work = time.monotonic()
        while not serving.done():
            await asyncio.wait([serving], timeout=0.05)
            if service.refusal is None or service.loop.has_work:
                last_work = time.monotonic()
            is_late = time.monotonic() - last_work > LINGER_SECONDS
            self._http.should_exit = service.refusal is not None and (is_late or not service.choices)
            self._http.force_exit = is_late
        serving.result()
