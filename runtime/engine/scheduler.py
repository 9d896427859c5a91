"""Decides which requests run, and gives them slots and pages. It holds no tensors."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from .prefixes import Copy, Hit, Key, Node, Prefixes
from .request import Request

MAX_PIECES = 64  # in one prefill, which holds a few copies of each one's recurrent state
# A chat's next prompt may leave this one at its last assistant header, since templates drop the reasoning that the
# header opens. A snapshot this many tokens before the end lies before that header, whatever the template.
HEADER_TOKENS = 32
LEAST_GAIN = 32  # tokens. To save fewer is not worth a snapshot, or a wait for one


@dataclass(eq=False)
class Slot:
    """A running request's place in the cache."""

    request: Request
    key: Key
    index: int
    ids: list[int]  # what is prefilled: the prompt, and after a preemption all new tokens but the last
    read: int  # how much of that is cached, or has been given to a prefill
    shared: list[Node]  # the first of its pages
    pages: list[int] = field(default_factory=list)
    stops: set[int] = field(default_factory=set)  # where a prefill is to end, for a snapshot
    in_flight: int = 0  # the most tokens that the device may have chosen, and the request not yet received

    @property
    def unread(self) -> int:
        """The tokens that the next prefill could take."""
        return min(stop for stop in (*self.stops, len(self.ids)) if stop > self.read) - self.read

    @property
    def is_prefilled(self) -> bool:
        return self.read == len(self.ids)


class Chunk(NamedTuple):
    """The part of a prompt that one prefill reads."""

    slot: Slot
    start: int
    stop: int

    @property
    def following(self) -> int | None:
        """The token after it, unless that is to be chosen."""
        ids, tokens = self.slot.ids, self.slot.request.tokens
        return ids[self.stop] if self.stop < len(ids) else tokens[-1] if tokens else None


def pages_for(tokens: int, drafts: int, page_size: int) -> int:
    """The pages of a request of `tokens` in all. Its last round may write `drafts` more before it is cut short."""
    return (tokens + drafts + page_size - 1) // page_size


class Scheduler:
    """First come, first served. A request holds only the pages that it has filled, and the newest may be preempted.

    What the device must do about each decision is left in `copies`, `assigned` and `admitted`, for the runner to take.
    """

    def __init__(self, max_batch: int, prefixes: Prefixes, page_size: int, drafts: int, shares: bool) -> None:
        self.prefixes = prefixes
        self.waiting: OrderedDict[Request, Key] = OrderedDict()  # a queue that any request can leave at once
        self.running: dict[Request, Slot] = {}
        self.copies: list[Copy] = []
        self.assigned: dict[tuple[int, int], int] = {}  # the page for each slot and place in its row of the table
        self.admitted: list[Slot] = []
        self.preemptions = 0
        self._max_batch = max_batch
        self._page_size = page_size
        self._drafts = drafts
        self._shares = shares

    def holds(self, slot: Slot) -> bool:
        return self.running.get(slot.request) is slot

    def next_round(self, is_ahead: bool) -> list[Slot]:
        """The slots of a round, each with the pages that it may write.

        A round that `is_ahead` starts before the last one's tokens are known. It preempts nobody: it is empty instead.
        """
        chosen = []
        for slot in list(self.running.values()):
            count = len(slot.request.tokens) + slot.in_flight
            if not slot.is_prefilled or count >= slot.request.max_new_tokens or not self.holds(slot):
                continue
            needed = pages_for(len(slot.request.prompt) + count, self._drafts, self._page_size) - len(slot.pages)
            while needed > self.prefixes.available_pages and self.holds(slot):
                if is_ahead:
                    return []
                self.preempt(next(reversed(self.running.values())))
            if self.holds(slot):
                self._grow(slot, needed)
                chosen.append(slot)
        return chosen

    def next_prefill(self, budget: int) -> list[Chunk]:
        """Unread parts of prompts, oldest first, with at most `budget` tokens in all. New requests fill it up."""
        reading = [slot for slot in self.running.values() if not slot.is_prefilled]
        for request, key in list(islice(self.waiting.items(), self._max_batch - len(self.running))):
            if len(reading) >= MAX_PIECES or sum(slot.unread for slot in reading) >= budget:
                break
            reuses = self._shares and not request.needs_prompt_scores
            hit = self.prefixes.find(key) if reuses else Hit()
            if reuses and self._waits_for_one_of(reading, key, hit):
                continue
            if not self._admit(request, key, hit):
                break
            reading.append(self.running[request])
        chunks = []
        for slot in reading:
            if count := min(slot.unread, budget):
                chunks.append(Chunk(slot, slot.read, slot.read + count))
                slot.read += count
                budget -= count
        return chunks

    def _waits_for_one_of(self, reading: list[Slot], key: Key, hit: Hit) -> bool:
        """Whether a prefill that is under way will pass the place where its prompt forks from this one.

        If so, it is told to stop there for a snapshot, which this prompt can then start from.
        """
        for slot in reading:
            shared = key.shared_with(slot.key)
            is_same = shared == len(key.tokens) == len(slot.key.tokens)
            fork = min(shared - self.prefixes.lookahead, len(key.tokens) - 1, len(slot.key.tokens) - 1)
            if fork > slot.read and fork >= hit.length + (1 if is_same else LEAST_GAIN):
                slot.stops.add(fork)
                return True
        return False

    def _admit(self, request: Request, key: Key, hit: Hit) -> bool:
        """Give a waiting request a slot and the pages of its prompt, if there is room."""
        prefixes, ids = self.prefixes, request.prompt + request.tokens[:-1]
        needed = pages_for(len(ids) + 1, self._drafts, self._page_size) - len(hit.pages)
        # One page is left for each request that may grow, or this one would soon be preempted.
        spare = sum(self._most_pages(slot.request) > len(slot.pages) for slot in self.running.values())
        if needed + spare + sum(not node.users for node in hit.pages) > prefixes.available_pages:
            return False
        prefixes.hold(hit.pages)
        if hit.snapshot:  # taking room may still evict it, but nothing overwrites it before it is copied
            prefixes.touch(hit.snapshot)
        slot = self.running[request] = Slot(request, key, prefixes.take_slot(), ids, hit.length, list(hit.pages))
        del self.waiting[request]
        for node in hit.pages:
            self._assign(slot, len(slot.pages), node.page)
        self._grow(slot, needed)
        if (snapshot := hit.snapshot) and snapshot.slot is not None:
            pages = None if snapshot.page is None else (snapshot.page, slot.pages[len(hit.pages)])
            self.copies.append(Copy((snapshot.slot, slot.index), pages))
        if self._shares and prefixes.has_states:
            wanted = hit.matched, len(request.prompt) - HEADER_TOKENS
            slot.stops = {stop for stop in wanted if stop >= hit.length + LEAST_GAIN}
        if not request.tokens:
            request.cached_tokens = hit.length
        self.admitted.append(slot)
        return True

    def publish(self, chunk: Chunk) -> None:
        """Offer other requests what a prefill has computed. Call it only once that is known to be finite."""
        slot = chunk.slot
        shareable = min(chunk.stop, len(slot.key.tokens) - self.prefixes.lookahead) if self._shares else 0
        for place in range(len(slot.shared), shareable // self._page_size):
            slot.shared.append(self.prefixes.share(slot.key, slot.shared, slot.pages[place]))
            if slot.shared[-1].page != slot.pages[place]:
                self._assign(slot, place, slot.shared[-1].page)
        if chunk.stop in slot.stops:
            copy = self.prefixes.snapshot(slot.key, slot.shared, chunk.stop, slot.index, slot.pages)
            self.copies += [copy] if copy else []

    def preempt(self, slot: Slot) -> None:
        """Put a request back at the head of the queue. It keeps its tokens, and reads them again when it goes on."""
        self.release(slot.request)
        self.waiting[slot.request] = slot.key
        self.waiting.move_to_end(slot.request, last=False)
        self.preemptions += 1

    def forget_prefixes(self) -> None:
        """Nothing that is in the cache is used again, not even by the requests that wrote it."""
        for slot in reversed(list(self.running.values())):
            self.preempt(slot)
        self.prefixes.clear()

    def release(self, request: Request) -> bool:
        """Forget `request`, and free what it holds. Says whether it was here."""
        if slot := self.running.pop(request, None):
            self.prefixes.free_slots.append(slot.index)
            self.prefixes.free_pages += slot.pages[len(slot.shared) :]
            self.prefixes.release(slot.shared)
            return True
        return self.waiting.pop(request, None) is not None

    def _most_pages(self, request: Request) -> int:
        return pages_for(len(request.prompt) + request.max_new_tokens - 1, self._drafts, self._page_size)

    def _grow(self, slot: Slot, count: int) -> None:
        for _ in range(count):
            self._assign(slot, len(slot.pages), self.prefixes.take_page())

    def _assign(self, slot: Slot, place: int, page: int | None) -> None:
        assert page is not None
        slot.pages[place : place + 1] = [page]
        self.assigned[slot.index, place] = page
