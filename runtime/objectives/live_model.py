"""The model in the middle of a run, as a callback and an objective's `prepare` see it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ... import functional as F
from ... import models, parallel
from ...functional.core.numerics import fold
from ...functional.core.tree import Tree
from ..checkpoint import Checkpoint, Source
from ..engine import generate
from ..engine.request import Prompt, Request
from ..settings import Resolved


class LiveModel:
    """The model after `step` steps. It has the fields of a `Checkpoint`, so `runtime.generate` takes it too.

    The next step overwrites its tensors, so clone those that you keep. On a mesh, `params` and `generate` are
    collectives: every rank must use them at the same steps.
    """

    def __init__(
        self, step: int, source: Source, settings: Resolved, shards: Callable[[], Tree], plan: parallel.Plan | None
    ) -> None:
        self.step = step
        self.source = source
        self.tokenizer = source.tokenizer
        self.processor = source.processor
        self._settings = settings
        self._shards = shards
        self.plan = plan

    @cached_property
    def config(self) -> models.Config:
        """Without the MTP heads that the run does not load."""
        config = self.source.config
        return config.with_mtp_heads(min(len(config.mtp_blocks), self._settings.mtp_depth))

    @cached_property
    def params(self) -> Tree:
        """All the parameters, whole, with any adapter attached. On one rank they are the tensors that train."""
        return self._shards() if self.plan is None else parallel.gather(self.plan, self._shards())

    @property
    def shards(self) -> Tree:
        """This rank's part of the parameters: the tensors that train, and the frozen ones."""
        return self._shards()

    def for_decoding(self, shards: Tree) -> tuple[Tree, F.Run]:
        """What this rank's engine computes with. On a mesh, the weights are gathered."""
        run = F.Run(self._settings.backend)
        return (shards, run) if self.plan is None else self.plan.local(shards, run)

    def generate(self, prompts: Sequence[Prompt], max_new_tokens: int = 32, **options: Any) -> list[Request]:
        """`runtime.generate` from this model. Unless it is given, the seed follows from the run's and the step."""
        params, run = self.for_decoding(self.shards)
        options = {"seed": fold(self._settings.seed, "sampling", self.step), "run": run, **options}
        return generate(
            Checkpoint(self.config, params, self.tokenizer, self.source), prompts, max_new_tokens, **options
        )
