"""Decides which requests run, and gives them slots and pages. It holds no tensors."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from .request import Request


@dataclass(eq=False)
class Slot:
    """A running request's place in the cache. It holds every page that it could need, so it is never evicted."""

    request: Request
    index: int
    pages: list[int]
    read: int = 0  # the prompt's tokens that have been given to a prefill


class Chunk(NamedTuple):
    """The part of a prompt that one prefill reads."""

    slot: Slot
    start: int
    stop: int

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.slot.request.prompt)


def pages_for(tokens: int, drafts: int, page_size: int) -> int:
    """The pages of a request of `tokens` in all. Its last round may write `drafts` more before it is cut short."""
    return (tokens + drafts + page_size - 1) // page_size


class Scheduler:
    """First come, first served: a long request at the head of the queue is not overtaken, so none starves."""

    def __init__(self, slots: int, pages: int, page_size: int, drafts: int) -> None:
        self.page_size = page_size
        self.drafts = drafts
        self.free_slots = list(range(slots))
        self.free_pages = list(range(pages))
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that any request can leave at once
        self.running: dict[Request, Slot] = {}

    def admit(self) -> list[Slot]:
        """Admit waiting requests while a slot and enough pages are free."""
        admitted = []
        while self.waiting and self.free_slots:
            request = next(iter(self.waiting))
            count = pages_for(len(request.prompt) + request.max_new_tokens, self.drafts, self.page_size)
            if count > len(self.free_pages):
                break
            del self.waiting[request]
            self.running[request] = Slot(request, self.free_slots.pop(), self.free_pages[-count:])
            del self.free_pages[-count:]
            admitted.append(self.running[request])
        return admitted

    def decoding(self) -> list[Slot]:
        return [slot for slot in self.running.values() if slot.request.tokens]

    def take_chunks(self, budget: int) -> list[Chunk]:
        """The next prefill: unread parts of prompts, oldest first, with at most `budget` tokens in all."""
        chunks = []
        for slot in self.running.values():
            if count := min(len(slot.request.prompt) - slot.read, budget):
                chunks.append(Chunk(slot, slot.read, slot.read + count))
                slot.read += count
                budget -= count
        return chunks

    def release(self, request: Request) -> bool:
        """Forget `request`, and free what it holds. Says whether it was here."""
        if slot := self.running.pop(request, None):
            self.free_slots.append(slot.index)
            self.free_pages += slot.pages
        elif request in self.waiting:
            del self.waiting[request]
        else:
            return False
        return True
