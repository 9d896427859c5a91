"""Continuous batching: requests join and leave between steps."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ... import functional as F
from ...functional.batches.batch import MAX_LOOKAHEAD
from ...functional.core.dispatch import resolve, say_once
from ..settings import checked_number
from .request import Prompt, Request, check_settings, encode_prompt, token_ids
from .runner import Runner
from .scheduler import Scheduler, pages_for
from .stop_strings import stop_strings

if TYPE_CHECKING:
    from ..checkpoint import Checkpoint

TOKENS_PER_REQUEST = 2048  # sizes the cache where the caller does not


class Engine:
    """Generates for up to `max_batch` requests at once; the others wait.

    The engine shares the parameters' memory. If they are updated in place, as by `F.step(..., donate=True)`, every
    later request uses the new values of all leaves. Update them only while `busy` is false.

    Args:
        ckpt: The model. Under tensor parallelism, every rank makes the same calls, with its own parameters here.
        drafts: The tokens that the model's MTP head guesses in each round.
        max_batch: The most requests that run at once.
        cache_tokens: The running requests share pages for this many tokens; by default 2,048 for each.
        page_size: The tokens in a page; by default what the back end prefers.
        prefill_tokens: The most prompt tokens in one step, which bounds its memory and the pause that others see.
        graphs: On CUDA, whether to replay each round as one graph.
        run: The back end, and under tensor parallelism the plan's exchange.
    """

    def __init__(
        self,
        ckpt: "Checkpoint",
        *,
        drafts: int = 0,
        max_batch: int = 8,
        cache_tokens: int | None = None,
        page_size: int | None = None,
        prefill_tokens: int = 4096,
        graphs: bool = True,
        run: F.Run = F.Run(),
    ) -> None:
        page_size = default_page_size(ckpt, run) if page_size is None else page_size
        max_batch = checked_number("max_batch", max_batch, int, least=1)
        page_size = checked_number("page_size", page_size, int, least=1, most=1 << 20)
        self._prefill_tokens = checked_number("prefill_tokens", prefill_tokens, int, least=1)
        cache_tokens = max_batch * TOKENS_PER_REQUEST if cache_tokens is None else cache_tokens
        self._cache_tokens = checked_number("cache_tokens", cache_tokens, int, least=1)
        check_drafts(drafts, heads := len(ckpt.params.get("mtp", ())))
        if drafts > 1 and heads > 1:
            say_once(
                f"This model has {heads} separate MTP heads, and only the first drafts. The text is right, "
                "but later drafts are accepted less often than training suggested. One shared head drafts best."
            )
        if ckpt.config.bidirectional_prompt:
            say_once("This model was trained to read a prompt in both directions, but generation reads it causally.")
        self._config = ckpt.config
        self._tokenizer = ckpt.tokenizer
        pages = pages_for(self._cache_tokens, drafts, page_size)
        length = min(self._cache_tokens, ckpt.config.max_positions)
        self._runner: Runner | None = Runner(
            ckpt.config, ckpt.params, max_batch, pages, length, page_size, drafts, graphs, run
        )
        self._scheduler = Scheduler(max_batch, pages, page_size, drafts)

    @property
    def busy(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def free_pages(self) -> int:
        return len(self._scheduler.free_pages)

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = 32,
        *,
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stop: str | Iterable[str] | None = None,
    ) -> Request:
        """Queue a request. One that can never run raises `InputError`, and leaves the others alone.

        Args:
            prompt: A string, which is taken as it is; token ids; or a list of messages.
            max_new_tokens: The most tokens to generate.
            stop_tokens: Ids that end the request; by default the tokenizer's `stop_tokens`.
            temperature: 0 is greedy; above 0 samples.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the likeliest tokens whose probabilities add up to this.
            seed: Decides the samples, whatever else is in the batch.
            stop: Strings that end the request as soon as its text has one. They are no part of `text`.
        """
        self._open_runner()
        check_settings(max_new_tokens, temperature, top_k, top_p, seed)
        vocabulary = self._config.vocab_size
        tokenizer = self._tokenizer
        ids = encode_prompt(prompt, tokenizer, vocabulary)
        check_fits(len(ids), max_new_tokens, self._config.max_positions, self._cache_tokens)
        if stop_tokens is None:
            stops = frozenset(() if tokenizer is None else tokenizer.stop_tokens)
        else:
            stops = frozenset(token_ids(stop_tokens, vocabulary, "stop_tokens"))
        request = Request(
            ids,
            max_new_tokens,
            stops,
            float(temperature),
            top_k,
            float(top_p),
            int(seed),
            tokenizer,
            stop=stop_strings(stop, tokenizer),
        )
        self._scheduler.waiting[request] = None
        return request

    def step(self) -> list[Request]:
        """A round for the running requests, then a prefill of new ones. Returns those that got tokens.

        If it fails or is interrupted, the cache is in doubt, so the admitted requests are cancelled. Waiting ones stay.
        """
        runner = self._open_runner()
        scheduler = self._scheduler
        advanced = []
        try:
            if slots := scheduler.decoding():
                for slot, tokens in zip(slots, runner.round(slots), strict=True):
                    slot.request.rounds += 1
                    advanced.append(self._deliver(slot.request, tokens))
            if admitted := scheduler.admit():
                runner.admit(admitted)
            if chunks := scheduler.take_chunks(self._prefill_tokens):
                firsts = zip(chunks, runner.prefill(chunks), strict=True)
                advanced += [self._deliver(chunk.slot.request, [token]) for chunk, token in firsts if chunk.is_last]
        except BaseException:
            for request in list(scheduler.running):
                self.cancel(request)
            raise
        return advanced

    def cancel(self, request: Request) -> None:
        """Stop `request` and free its slot and pages. It keeps its tokens. One that has ended is left as it is."""
        if self._scheduler.release(request):
            request.finish_reason = "cancelled"

    def close(self) -> None:
        """Cancel every request, and free the cache and the graphs. Dropping the engine frees them too."""
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            self.cancel(request)
        self._runner = None

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise F.InputError("this engine is closed. Make a new one.")
        return self._runner

    def _deliver(self, request: Request, tokens: list[int]) -> Request:
        request.receive(tokens)
        if request.finish_reason is not None:
            self._scheduler.release(request)
        return request


def default_page_size(ckpt: "Checkpoint", run: F.Run) -> int:
    """Ascend's paged attention takes pages of a multiple of 128."""
    return 128 if resolve(run.backend, ckpt.params["norm"].device.type) == "ascend" else 64


def check_drafts(drafts: int, heads: int) -> None:
    checked_number("drafts", drafts, int, least=0)
    if drafts > MAX_LOOKAHEAD:
        raise F.InputError(f"drafts must be at most {MAX_LOOKAHEAD}, not {drafts}. From 1 to 4 is usual.")
    if drafts and not heads:
        raise F.InputError(
            f"drafts={drafts} needs a multi-token prediction (MTP) head, and this model has none. Use 0."
        )


def check_fits(prompt: int, new: int, context: int, cache_tokens: int | None) -> None:
    for limit, name in (context, "the model's context"), (cache_tokens, "the cache (cache_tokens)"):
        if limit is not None and prompt + new > limit:
            cure = f"Ask for at most {limit - prompt} new tokens" if prompt < limit else "Shorten the prompt"
            raise F.InputError(f"{prompt} prompt tokens and {new} new ones exceed {name} of {limit}. {cure}.")
