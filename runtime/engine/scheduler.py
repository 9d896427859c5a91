"""Who runs when, and in which slot and pages. No tensors."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from .request import Request


@dataclass(eq=False)
class Seat:
    """An admitted request. It holds every page that it could need, so it never waits again and is never evicted."""

    request: Request
    slot: int
    pages: list[int]
    read: int = 0  # the prompt's tokens that have been given to a prefill


class Piece(NamedTuple):
    """The part of a prompt that one prefill reads."""

    seat: Seat
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.seat.request.prompt)


def pages_for(tokens: int, drafts: int, page_size: int) -> int:
    """The pages of a request of `tokens` in all. Its last round may write `drafts` more before it is cut short."""
    return -(-(tokens + drafts) // page_size)


class Scheduler:
    """First come, first served: a long request at the head of the queue is not overtaken, so none starves."""

    def __init__(self, slots: int, pages: int, page_size: int, drafts: int) -> None:
        self.page_size, self.drafts = page_size, drafts
        self.free_slots, self.free_pages = list(range(slots)), list(range(pages))
        self.waiting: deque[Request] = deque()
        self.seats: dict[Request, Seat] = {}

    def admit(self) -> list[Seat]:
        """Seat waiting requests while a slot and enough pages are free."""
        admitted = []
        while self.waiting and self.free_slots:
            request = self.waiting[0]
            count = pages_for(len(request.prompt) + request.max_new_tokens, self.drafts, self.page_size)
            if count > len(self.free_pages):
                break
            self.seats[request] = Seat(self.waiting.popleft(), self.free_slots.pop(), self.free_pages[-count:])
            del self.free_pages[-count:]
            admitted.append(self.seats[request])
        return admitted

    def decoding(self) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.request.tokens]

    def take_pieces(self, budget: int) -> list[Piece]:
        """The next prefill: unread parts of prompts, oldest first, with at most `budget` tokens in all."""
        pieces = []
        for seat in self.seats.values():
            if count := min(len(seat.request.prompt) - seat.read, budget):
                pieces.append(Piece(seat, seat.read, seat.read + count))
                seat.read, budget = seat.read + count, budget - count
        return pieces

    def release(self, request: Request) -> bool:
        """Forget `request`, and free what it holds. Says whether it was here."""
        if seat := self.seats.pop(request, None):
            self.free_slots.append(seat.slot)
            self.free_pages += seat.pages
        elif request in self.waiting:
            self.waiting.remove(request)
        else:
            return False
        return True
