"""Continuous batching: requests join and leave between steps."""

import dataclasses
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ... import functional as F
from ... import models
from ...functional.batches.batch import MAX_LOOKAHEAD
from ...functional.core.dispatch import resolve, say_once
from ...functional.core.run import Exchange
from ...functional.ops.linear import Params
from ...models.config import CacheSizes
from ...models.encoders import require_encoders
from ...models.inference.cache import PAGE_MULTIPLE
from ...models.inference.prompt_media import PromptMedia
from ..checkpoint.loading import processor_of
from ..checkpoint.peft_reading import read_adapter
from ..settings import checked_number
from .prefixes import Key, Prefixes
from .request import Mask, Prompt, Request, check_adjustments, check_settings, encode_prompt, token_ids
from .runner import Runner
from .scheduler import Scheduler, pages_for
from .steps import Steps
from .stop_strings import stop_strings
from .storage import affordable_tokens, require_room
from .weights import Weights

if TYPE_CHECKING:
    from ..checkpoint import Checkpoint

TOKENS_PER_REQUEST = 2048  # sizes the cache where the caller does not
DEFAULT_PREFILL_TOKENS = 4096


class Engine:
    """Generates for up to `max_batch` requests at once; the others wait.

    The engine shares the parameters' memory. If they are updated in place, as by `F.step(..., donate=True)`, every
    later request uses the new values of all leaves. Update them only while `busy` is false, or call `set_params`.

    Args:
        ckpt: The model. Under tensor parallelism, every rank makes the same calls, with its own parameters here.
        drafts: The tokens that the model's MTP head guesses in each round.
        max_batch: The most requests that run at once.
        cache_tokens: Requests and cached prefixes share pages for this many tokens; by default 2,048 for each request.
            `"auto"` takes what the device's free memory allows.
        page_size: The tokens in a page; by default what the back end prefers.
        prefill_tokens: The most prompt tokens in one step, which bounds its memory and the pause that others see.
        graphs: On CUDA, whether to replay each round, and each short prefill, as one graph.
        run: The back end, and under tensor parallelism the plan's exchange.
        prefix_cache: Whether a prompt's start is reused by later prompts that have it too.
        adapters: By name, LoRA trees or folders for requests to choose among. One replaces an attached adapter.
        keep_routes: Whether a finished request's `routes` tell which experts each of its tokens went to.
        sampled_logprobs: Whether `logprobs` are those with which tokens were drawn, after temperature and all else.
    """

    def __init__(
        self,
        ckpt: "Checkpoint",
        *,
        drafts: int = 0,
        max_batch: int = 8,
        cache_tokens: int | str | None = None,
        page_size: int | None = None,
        prefill_tokens: int = DEFAULT_PREFILL_TOKENS,
        graphs: bool = True,
        run: F.Run = F.Run(),
        prefix_cache: bool = True,
        adapters: Mapping[str, Any] | None = None,
        keep_routes: bool = False,
        sampled_logprobs: bool = False,
    ) -> None:
        config, params = ckpt.config, ckpt.params
        max_batch = checked_number("max_batch", max_batch, int, least=1)
        self._prefill_tokens = checked_number("prefill_tokens", prefill_tokens, int, least=1)
        sizes = cache_sizes(ckpt, max_batch, drafts, page_size, prefix_cache, run)
        sizes = dataclasses.replace(sizes, keeps_routes=keep_routes and config.experts > 0)
        self._is_on_mesh = type(run.exchange) is not Exchange
        if cache_tokens == "auto":
            if self._is_on_mesh:
                raise F.InputError("on a mesh, all ranks need the same cache. Give cache_tokens as a number.")
            cache_tokens = affordable_tokens(config, params, sizes, max_batch, prefill_tokens, run)
        cache_tokens = max_batch * TOKENS_PER_REQUEST if cache_tokens is None else cache_tokens
        self.cache_tokens = checked_number("cache_tokens", cache_tokens, int, least=1)
        _warn_of_limits(config, params, drafts)
        self._config, self._tokenizer = config, ckpt.tokenizer
        self._processor = processor_of(config, ckpt.source)

        pages = pages_for(self.cache_tokens, drafts, sizes.page_size)
        sizes = dataclasses.replace(sizes, pages=pages + 1)
        require_room(config, params, sizes, max_batch, run)
        on_triton = params["norm"].device.type == "cuda" and resolve(run.backend, "cuda") == "triton"
        graphs = graphs and on_triton and sizes.dtype != torch.float64 and not run.exchange.waits_for_device
        if not isinstance(adapters or {}, Mapping) or not all(isinstance(name, str) for name in adapters or ()):
            raise F.InputError(f"adapters must be a dict from names to trees or folders, not {reprlib.repr(adapters)}")
        weights = Weights(params, {name: self._adapter(each) for name, each in (adapters or {}).items()}, graphs)
        length = min(self.cache_tokens, config.max_positions) + drafts
        runner = Runner(config, weights, sizes, length, max_batch, graphs, run, sampled_logprobs)
        if prefix_cache and not runner.copier.is_possible:
            say_once("No prefix is reused, because a layer's cache is not declared as models.State or models.Paged.")
        prefixes = Prefixes(sizes.slots - 1, pages, sizes.page_size, min(drafts, 1), runner.copier.has_states)
        shares = prefix_cache and runner.copier.is_possible
        self._scheduler = Scheduler(max_batch, prefixes, sizes.page_size, drafts, shares)
        self._steps: Steps | None = Steps(runner, self._scheduler, self._prefill_tokens, looks_ahead=graphs)
        self._was_idle = False

    @property
    def busy(self) -> bool:
        """Whether any request is running or waiting."""
        return bool(self._scheduler.running or self._scheduler.waiting)

    @property
    def free_pages(self) -> int:
        """The pages that no request holds. Some may keep a prefix until they are needed."""
        return self._scheduler.prefixes.available_pages

    @property
    def load(self) -> dict[str, int]:
        """How many requests are `running` and `waiting`, and how many `preemptions` there have been."""
        scheduler = self._scheduler
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
        }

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
        min_p: float = 0.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        mask: Mask | None = None,
        adapter: str | None = None,
        media: Sequence[F.Media] | None = None,
        cache_salt: str | None = None,
    ) -> Request:
        """Queue a request. One that can never run raises `InputError`, and leaves the others alone.

        Args:
            prompt: A string, which is taken as it is; token ids; or a list of messages, which may hold media.
            max_new_tokens: The most tokens to generate.
            stop_tokens: Ids that end the request; by default the tokenizer's `stop_tokens`.
            temperature: 0 is greedy; above 0 samples.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the likeliest tokens whose probabilities add up to this.
            seed: Decides the samples, whatever else is in the batch.
            stop: Strings that end the request as soon as its text has one. They are no part of `text`.
            min_p: Sample among the tokens that have at least this share of the likeliest one's probability.
            presence_penalty: Subtracted once from the logit of each token that has been generated.
            frequency_penalty: Subtracted from a token's logit for each time that it has been generated.
            repetition_penalty: Divides the positive logits of tokens that have occurred, and multiplies negative ones.
            logprobs: With a number, the request's `logprobs` are filled, and its `top_logprobs` with so many tokens.
            prompt_logprobs: The same for `prompt_logprobs` and `prompt_top_logprobs`. No prefix is then reused.
            mask: `mask(tokens)` gives the tokens that may follow these new ones: None for all, V booleans, or int32
                words of 32 bits. With drafts, it is also asked about tokens that are then rejected.
            adapter: The name of one of the engine's `adapters`.
            media: For a prompt of token ids, the `F.Media` that its placeholders stand for.
            cache_salt: Only requests with the same salt share prefixes.
        """
        runner = self._open().runner
        check_settings(max_new_tokens, temperature, top_k, top_p, seed)
        penalties = presence_penalty, frequency_penalty, repetition_penalty
        check_adjustments(min_p, *penalties, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
        if not isinstance(adapter, str | None) or adapter not in runner.weights.numbers:
            raise F.InputError(
                f"this engine has no adapter {reprlib.repr(adapter)}. Give it in Engine(adapters={{NAME: ...}})."
            )
        if not (mask is None or callable(mask)) or not isinstance(cache_salt, str | None):
            raise F.InputError("`mask` must be a function of the new tokens, and `cache_salt` a string.")
        if not isinstance(media, Sequence | None):
            raise F.InputError(f"`media` must be a list of F.Media, not a {type(media).__name__}.")
        vocabulary, tokenizer = self._config.vocab_size, self._tokenizer
        encoded = encode_prompt(prompt, tokenizer, self._processor, vocabulary)
        check_fits(len(encoded.ids), max_new_tokens, self._config.max_positions, self.cache_tokens)
        if stop_tokens is None:
            stops = frozenset(() if tokenizer is None else tokenizer.stop_tokens)
        else:
            stops = frozenset(token_ids(stop_tokens, vocabulary, "stop_tokens"))
        items = media or list(map(self._processor.decode, encoded.items))
        placed = PromptMedia(encoded.ids, items) if items else None
        require_encoders(self._config, runner.weights.params, items)
        request = Request(
            encoded.ids, max_new_tokens, stops, float(temperature), top_k, float(top_p), int(seed), tokenizer,
            stop=stop_strings(stop, tokenizer), min_p=float(min_p), presence_penalty=float(presence_penalty),
            frequency_penalty=float(frequency_penalty), repetition_penalty=float(repetition_penalty), mask=mask,
            adapter=adapter, media=placed, top_count=logprobs, prompt_top_count=prompt_logprobs,
        )  # fmt: skip
        self._was_idle |= not self.busy
        self._scheduler.waiting[request] = _key(request, cache_salt)
        return request

    def step(self) -> list[Request]:
        """A round for the running requests, then a prefill of new ones. Returns those that got tokens or failed.

        If the step itself fails or is interrupted, the cache is in doubt, so the admitted requests are cancelled.
        Waiting ones stay.
        """
        steps = self._open()
        try:
            if self._was_idle and steps.runner.weights.has_changed(steps.runner.run):
                self._replace_weights()
            self._was_idle = False
            return steps.take()
        except BaseException:
            for request in list(self._scheduler.running):
                self.cancel(request)
            self._scheduler.forget_prefixes()
            raise

    def warm_up(self) -> None:
        """Compile and capture all that requests could need, so that none waits for it and memory grows no more."""
        self._open().runner.warm_up(self._prefill_tokens)

    def set_params(self, params: Params) -> None:
        """Use these parameters from the next round on. No cached prefix survives; running requests read theirs again.

        Leaves that were updated in place, and adapters, need no new graph. Other leaves are copied into memory of the
        engine's own, since the old ones are the caller's. Only the first such call captures the graphs anew.
        """
        old, new = (_base_leaves(tree) for tree in (self._open().runner.weights.given, params))
        if different := [path for path in old | new if old.get(path) != new.get(path)]:
            raise F.InputError(
                f"set_params needs leaves of the same shapes, dtypes and device as before, but {different[0]} was "
                f"{old.get(different[0], 'missing')} and is {new.get(different[0], 'missing')}. Make a new engine."
            )
        self._replace_weights(params)

    def set_adapter(self, name: str, adapter: Any) -> None:
        """Give one of the engine's `adapters` another tree or folder. Otherwise it is like `set_params`."""
        if not isinstance(name, str) or name not in self._open().runner.weights.numbers:
            raise F.InputError(f"this engine has no adapter {name!r}. The names are fixed when an engine is made.")
        self._replace_weights(None, {name: self._adapter(adapter)})

    def cancel(self, request: Request) -> None:
        """Stop `request` and free its slot and pages. It keeps its tokens. One that has ended is left as it is."""
        if self._scheduler.release(request):
            request.finish_reason, request.media = "cancelled", None

    def close(self) -> None:
        """Cancel every request, and free the cache and the graphs. Dropping the engine frees them too."""
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            self.cancel(request)
        self._steps = None

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def _open(self) -> Steps:
        if self._steps is None:
            raise F.InputError("this engine is closed. Make a new one.")
        return self._steps

    def _adapter(self, adapter: Any) -> Params:
        if isinstance(adapter, dict):
            return adapter
        if not isinstance(adapter, str | os.PathLike) or self._is_on_mesh:
            raise F.InputError(f"an adapter must be a tree, or on one device a folder, not {reprlib.repr(adapter)}")
        return read_adapter(adapter, self._config)[1]

    def _replace_weights(self, params: Params | None = None, adapters: Mapping[str, Params] | None = None) -> None:
        runner = self._open().runner
        if runner.weights.replace(params, adapters):
            runner.forget_graphs()
        self._scheduler.forget_prefixes()
        for request in self._scheduler.waiting:
            if request.media is not None:
                request.media.forget()


def _key(request: Request, salt: str | None) -> Key:
    """The prefix cache's key. Placeholders are replaced by their item's hash, so that different images never match."""
    tokens = np.array(request.prompt, np.int64)
    for item, places in zip(request.media.items, request.media.places, strict=True) if request.media else ():
        words = np.frombuffer(item.digest(), np.int64) | np.int64(-1 << 63)  # negative, and so like no token
        tokens[places] = np.resize(words, len(places))
    return Key((request.adapter, salt), tokens)


def _base_leaves(params: Any) -> dict[str, str]:
    if not isinstance(params, dict):
        raise F.InputError(f"set_params takes a tree of parameters, not a {type(params).__name__}")
    leaves = F.tree.paths(models.lora.split(params)[1])
    return {path: f"{leaf.dtype} {list(leaf.shape)} on {leaf.device}" for path, leaf in leaves.items()}


def _warn_of_limits(config: models.Config, params: Params, drafts: int) -> None:
    if drafts > 1 and (heads := len(params["mtp"])) > 1:
        say_once(
            f"This model has {heads} separate MTP heads, and only the first drafts. The text is right, "
            "but later drafts are accepted less often than training suggested. One shared head drafts best."
        )
    if config.bidirectional_prompt:
        say_once("This model was trained to read a prompt in both directions, but generation reads it causally.")


def cache_sizes(
    ckpt: "Checkpoint", max_batch: int, drafts: int, page_size: int | None, prefix_cache: bool, run: F.Run
) -> CacheSizes:
    """The cache's sizes, but with one page. Beyond `max_batch` it has a spare slot, and some for snapshots."""
    check_drafts(drafts, len(ckpt.params.get("mtp", ())))
    page_size = default_page_size(ckpt, run) if page_size is None else page_size
    if checked_number("page_size", page_size, int, least=1, most=1 << 20) % PAGE_MULTIPLE:
        raise F.InputError(f"page_size={page_size} must be a multiple of {PAGE_MULTIPLE}.")
    snapshots = max(4, max_batch // 8) if prefix_cache else 0
    return CacheSizes(max_batch + snapshots + 1, 1, page_size, drafts, ckpt.params["embed"]["weight"].dtype)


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
