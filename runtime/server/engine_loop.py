"""The engine's thread: it takes orders between steps, and reports progress in batches."""

import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from ... import parallel
from ...functional.core.errors import InputError
from ..engine import Engine, Request
from ..engine.request import Mask
from ..system.devices import is_out_of_memory
from .grammar import Constraint, Grammars

# Each report of a stream costs a write, during which the event loop holds the GIL that the engine needs to launch its
# kernels. Beyond this many a second, streams get their tokens several at a time. First and last tokens never wait.
REPORTS_PER_SECOND = 2000
IDLE_SECONDS = 0.1  # the other ranks wait for orders in a collective, which must not time out

_numbers = count()


@dataclass(eq=False)
class Ticket:
    """The keywords of `Engine.submit`, or with `is_scoring` those of a pass over decision prompts."""

    keywords: dict[str, Any]
    constraint: Constraint | None = None
    mask: Mask | None = None
    is_scoring: bool = False
    number: int = field(default_factory=lambda: next(_numbers))
    # The engine's thread sets these before its first report.
    request: Request | None = None
    scores: Any = None
    error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A matcher cannot be pickled, so the other ranks compile their own."""
        return Ticket, (self.keywords, self.constraint, None, self.is_scoring, self.number)


class Report(NamedTuple):
    """A request goes on growing in the engine's thread, so readers stay within these `tokens`."""

    ticket: Ticket
    tokens: int
    finish_reason: str | None


Order = Ticket | int | None  # start this, cancel the ticket of this number, or stop


class EngineLoop:
    """Any thread may `send`. Every rank calls `run`, and rank 0's orders reach them all before each step."""

    def __init__(
        self, engine: Engine, grammars: Grammars, score: Callable[..., Any], mesh: parallel.Mesh | None = None
    ) -> None:
        self.pages = engine.free_pages
        self.load = {**engine.load, "free_pages": self.pages}  # as of the last step, for other threads
        self._engine = engine
        self._grammars = grammars
        self._score = score
        self._mesh = mesh
        self._inbox: queue.SimpleQueue[Sequence[Order]] = queue.SimpleQueue()
        self._requests: dict[int, Request] = {}
        self._tickets: dict[Request, Ticket] = {}
        self._scoring: deque[Ticket] = deque()
        self._urgent: list[Report] = []
        self._advanced: dict[Request, None] = {}
        self._next_report = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._scoring)

    def send(self, orders: Sequence[Order]) -> None:
        self._inbox.put(orders)

    def run(self, report: Callable[[list[Report]], None]) -> None:
        """Until an order says to stop. A failure that leaves the engine in doubt is raised."""
        while True:
            for order in self._orders():
                if order is None:
                    for number in list(self._requests):
                        self._cancel(number)
                    return
                if isinstance(order, Ticket):
                    self._start(order)
                else:
                    self._cancel(order)
            if self._scoring:
                self._score_one(self._scoring.popleft())
            if self._engine.busy:
                self._step()
            self.load = {**self._engine.load, "free_pages": self._engine.free_pages}
            if reports := self._due_reports():
                report(reports)

    def _orders(self) -> list[Order]:
        orders: list[Order] = []
        if self._mesh is None or self._mesh.rank == 0:
            try:
                if not self._engine.busy and not self._scoring:
                    orders += self._inbox.get(timeout=IDLE_SECONDS)
                while True:
                    orders += self._inbox.get_nowait()
            except queue.Empty:
                pass
        if self._mesh is None:
            return orders
        shared = self._mesh.broadcast(orders)
        return orders if self._mesh.rank == 0 else shared

    def _start(self, ticket: Ticket) -> None:
        if ticket.is_scoring:
            self._scoring.append(ticket)
            return
        if ticket.constraint is not None and ticket.mask is None:
            (ticket.mask,) = self._grammars.masks(ticket.constraint, 1)
        try:
            ticket.request = request = self._engine.submit(**ticket.keywords, mask=ticket.mask)
        except InputError as error:
            self._fail(ticket, error)
        else:
            self._requests[ticket.number], self._tickets[request] = request, ticket
        ticket.keywords = {}  # which may hold images

    def _cancel(self, number: int) -> None:
        if (request := self._requests.get(number)) is not None:
            self._engine.cancel(request)
            self._forget(request)
        elif self._scoring:
            self._scoring = deque(ticket for ticket in self._scoring if ticket.number != number)

    def _forget(self, request: Request) -> Ticket:
        ticket = self._tickets.pop(request)
        del self._requests[ticket.number]
        self._advanced.pop(request, None)
        return ticket

    def _fail(self, ticket: Ticket, error: Exception | None) -> None:
        ticket.error = error and error.with_traceback(None)  # whose frames would hold on to tensors
        self._urgent.append(Report(ticket, 0, "error"))

    def _survives(self, error: Exception) -> bool:
        """On a mesh, one rank's failure leaves the others inside a collective."""
        return self._mesh is None and is_out_of_memory(error)

    def _score_one(self, ticket: Ticket) -> None:
        try:
            ticket.scores = self._score(**ticket.keywords)
        except Exception as error:
            if not self._survives(error):
                raise
            self._fail(ticket, error)
        else:
            self._urgent.append(Report(ticket, 0, "stop"))

    def _step(self) -> None:
        try:
            advanced = self._engine.step()
        except Exception as error:
            if not self._survives(error):
                raise
            for request in [request for request in self._tickets if request.finish_reason is not None]:
                self._fail(self._forget(request), error)
            return
        for request in advanced:
            if request.finish_reason is None:
                if request.rounds:
                    self._advanced[request] = None
                else:
                    self._urgent.append(Report(self._tickets[request], len(request.tokens), None))
            elif request not in self._tickets:  # it is listed twice if it got tokens and then failed
                continue
            elif request.error is not None:
                self._fail(self._forget(request), request.error)
            else:
                self._urgent.append(Report(self._forget(request), len(request.tokens), request.finish_reason))

    def _due_reports(self) -> list[Report]:
        reports, self._urgent = self._urgent, []
        if self._advanced and (now := time.monotonic()) >= self._next_report:
            reports += [Report(self._tickets[request], len(request.tokens), None) for request in self._advanced]
            self._next_report = now + len(self._advanced) / REPORTS_PER_SECOND
            self._advanced.clear()
        return reports
