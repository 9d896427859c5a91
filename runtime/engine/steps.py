"""One step of an engine: launch a round and a prefill, and hand their results to the requests."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...models.inference.choosing import NO_TOKEN, NOT_A_NUMBER
from .request import Request, Scores, as_bitmask
from .runner import HostCopy, Runner
from .scheduler import Chunk, Scheduler, Slot

_NAN = "the model's logits are NaN. In float16, use bfloat16; otherwise check its weights."


class _Round(NamedTuple):
    slots: list[Slot]
    result: HostCopy


class Steps:
    """If it `looks_ahead`, the next round is launched before this one's tokens are read, so the device never waits.

    A request that has ended is then in one more round, whose tokens are dropped. Masks depend on the latest tokens,
    so no round is launched ahead while a request has one.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler, prefill_tokens: int, looks_ahead: bool) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.looks_ahead = looks_ahead
        self._prefill_tokens = prefill_tokens
        self._drafts = runner.cache["sizes"].drafts
        config = runner.config
        self._producible = as_bitmask(~np.isin(np.arange(config.vocab_size), config.placeholder_tokens))
        self._ahead: _Round | None = None
        self._failed: list[Request] = []

    def take(self) -> list[Request]:
        """The requests that got tokens, and then those that failed."""
        current, self._ahead, self._failed = self._ahead, None, []
        if current is None or not any(map(self.scheduler.holds, current.slots)):
            current = self._start_round(is_ahead=False)
        chunks, prefill = self._start_prefill()
        if self.looks_ahead and all(request.mask is None for request in self.scheduler.running):
            self._ahead = self._start_round(is_ahead=True)
        advanced = self._finish_round(current) if current else []
        advanced += self._finish_prefill(chunks, prefill) if prefill else []
        return advanced + self._failed

    def _start_round(self, is_ahead: bool) -> _Round | None:
        slots = self.scheduler.next_round(is_ahead)
        if masks := self._follow_and_mask(slots):
            slots = list(filter(self.scheduler.holds, slots))
        if self._drafts and any(mask is not None for mask in masks.values()):
            for slot, drafts in zip(slots, self.runner.round(slots, "drafts").wait(), strict=False):
                self._mask_drafts(slot, masks.get(slot), drafts)
        for slot in slots:
            slot.in_flight += self._drafts + 1
        return _Round(slots, self.runner.round(slots)) if slots else None

    def _follow_and_mask(self, slots: list[Slot]) -> dict[Slot, Tensor | None]:
        """Bring the device up to date, with the masks of these slots' next tokens. One that failed is None."""
        self.runner.follow(self.scheduler)
        masks = {slot: self._mask_after(slot, []) for slot in slots if slot.request.mask is not None}
        self.runner.set_masks({(slot, 0): mask for slot, mask in masks.items() if mask is not None})
        return masks

    def _mask_drafts(self, slot: Slot, mask: Tensor | None, drafts: list[int]) -> None:
        """Set the mask after each draft, as far as the round could get. `mask` is the one before them."""
        request, masks = slot.request, {}
        for place, draft in enumerate(drafts, 1):
            is_last = draft in request.stop_tokens or len(request.tokens) + place >= request.max_new_tokens
            if mask is None or is_last or not (int(mask[draft // 32]) >> (draft % 32)) & 1:
                break
            if (mask := self._mask_after(slot, drafts[:place])) is not None:
                masks[slot, place] = mask
        self.runner.set_masks(masks)

    def _mask_after(self, slot: Slot, drafts: list[int]) -> Tensor | None:
        try:
            return slot.request.allowed_after(drafts, self._producible, self.runner.config.vocab_size)
        except Exception as error:
            self._fail(slot.request, error)
            return None

    def _start_prefill(self) -> tuple[list[Chunk], HostCopy | None]:
        chunks = self.scheduler.next_prefill(self._prefill_tokens)
        self._follow_and_mask([chunk.slot for chunk in chunks if chunk.following is None])
        chunks = [chunk for chunk in chunks if self.scheduler.holds(chunk.slot)]
        for chunk in chunks:
            chunk.slot.in_flight += chunk.following is None
        return chunks, self.runner.prefill(chunks) if chunks else None

    def _finish_round(self, finished: _Round) -> list[Request]:
        advanced = []
        for slot, *row in zip(finished.slots, *finished.result.wait(), strict=False):
            if self.scheduler.holds(slot):
                slot.in_flight -= self._drafts + 1
                slot.request.rounds += 1
                advanced += self._deliver(slot, Scores(*row))
        return advanced

    def _finish_prefill(self, chunks: list[Chunk], result: HostCopy) -> list[Request]:
        advanced = []
        chosen, prompt_scores = result.wait()
        for number, (chunk, *row) in enumerate(zip(chunks, *chosen, strict=False)):
            slot, scores = chunk.slot, Scores(*row)
            if scores.tokens == [NOT_A_NUMBER]:
                self._fail(slot.request, FloatingPointError(_NAN))
                continue
            self.scheduler.publish(chunk)
            if number in prompt_scores:
                slot.request.receive_prompt_scores(chunk.start, [Scores(*block) for block in prompt_scores[number]])
            if chunk.following is None:
                slot.in_flight -= 1
                advanced += self._deliver(slot, scores)
        return advanced

    def _deliver(self, slot: Slot, scores: Scores) -> list[Request]:
        request, tokens = slot.request, scores.tokens
        # A round's row ends with NO_TOKEN after a rejected draft, or with NOT_A_NUMBER. Both are negative.
        count = len(tokens) if min(tokens) >= 0 else next(place for place, token in enumerate(tokens) if token < 0)
        request.receive(tokens[:count], scores)
        if request.finish_reason is not None:
            if self.runner.cache["sizes"].keeps_routes:
                request.routes = self.runner.routes(slot, len(request.prompt) + len(request.tokens) - 1)
            request.media = None
            self.scheduler.release(request)
        elif count < len(tokens) and tokens[count] != NO_TOKEN:
            self._fail(request, FloatingPointError(_NAN))
            return []
        return [request]

    def _fail(self, request: Request, error: Exception) -> None:
        self.scheduler.release(request)
        request.finish_reason, request.error, request.media = "error", error, None
        self._failed.append(request)
