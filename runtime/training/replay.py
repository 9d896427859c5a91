"""The trainer's step as CUDA graphs, for micro-batches so small that the GPU would wait for Python."""

import logging
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.dispatch import say_once
from ...functional.core.transforms import add_values
from ...functional.core.tree import Tree
from ...models import encoders
from ..objectives.protocol import Loss
from ..settings import Resolved
from .worker import Worker

# Python takes 5 to 8 ms to queue one block's forward and backward. A GPU that needs longer never waits for it.
HOST_SECONDS_A_BLOCK = 5e-3
USUAL_PEAK = 300e12  # FLOP/s, for a GPU whose own is not known
_BUILT_IN = [layer.apply for layer in (models.DELTA_NET, models.ATTENTION, models.MLP, models.MOE)]

Gradients = Callable[[Tree, Tree, Sequence[Any], F.Run], tuple[Loss, Tree]]  # (trainable, frozen, micro-batches, run)
Update = Callable[[Tree, Tree, Tree, Tensor, F.Run], tuple[Tree, Tree, dict[str, Tensor]]]
Stepped = tuple[Loss, Tree, Tree, dict[str, Tensor]]  # with the new trainable leaves, state, and the optimizer's stats


def should_replay(
    config: models.Config, settings: Resolved, worker: Worker, backend: str, flops: float, peak: float | None
) -> bool:
    """Whether graphs gain, and are known to be right, for micro-batches of `flops` on a GPU of `peak` FLOP/s."""
    if not settings.jit or worker.device.type != "cuda" or backend != "triton" or settings.dtype == "float32":
        return False
    in_fp8 = settings.matmul and models.fp8.gains_from_matmuls(config)
    speed = (peak or USUAL_PEAK) * (1 if in_fp8 else 0.5)  # FP8 shortens the GPU's work, and adds to Python's
    if flops / speed > HOST_SECONDS_A_BLOCK * len(config.blocks):
        return False
    if worker.mesh is not None:
        say_once("Steps on a mesh are not captured in a graph. A larger --batch keeps the GPUs busier.", logging.INFO)
        return False
    if settings.train_encoders:
        say_once("Steps that train an encoder are not captured in a graph, since their shapes change.", logging.INFO)
        return False
    # A user's function may read a counter on the host, which a graph would freeze.
    if any(layer.apply not in _BUILT_IN for block in (*config.blocks, *config.mtp_blocks) for layer in block):
        say_once("Steps through layers of your own are not captured in a graph.", logging.INFO)
        return False
    return True


def with_media_encoded(config: models.Config, frozen: Tree, part: Any, run: F.Run) -> Any:
    """A micro-batch whose media have gone through their frozen encoders, so that their shapes stay out of the graph."""
    if isinstance(part, F.Batch):
        return encoders.encoded(config, frozen, part, run)
    return F.tree.map_children(lambda child: with_media_encoded(config, frozen, child, run), part)


def training_step(
    gradients: Gradients, update: Update, trainable: Tree, frozen: Tree, state: Tree, batches: Sequence[Any], run: F.Run
) -> Stepped:
    """One step, which overwrites `trainable` and `state`."""
    values, grads = gradients(trainable, frozen, batches, run)
    return values, *update(trainable, grads, state, values[0], run)


def add_gradients(
    gradients: Gradients, sums: Tree, trainable: Tree, frozen: Tree, batch: Any, run: F.Run
) -> tuple[Loss, Tree]:
    values, grads = gradients(trainable, frozen, [batch], run)
    return values, F.tree.map(Tensor.add_, sums, grads)


class ReplayedStep:
    """`training_step` for padded micro-batches. No gradient leaves a graph, which would have to copy it.

    With one micro-batch the whole step is a graph. With several, each replays a graph that adds to float32 sums, so
    that they need not have the same shape.
    """

    def __init__(self, gradients: Gradients, update: Update) -> None:
        self._update = update
        self._whole = F.jit(partial(training_step, gradients, update))
        self._add = F.jit(partial(add_gradients, gradients))
        self._sums: Tree = None

    def __call__(self, trainable: Tree, frozen: Tree, state: Tree, batches: Sequence[Any], run: F.Run) -> Stepped:
        if len(batches) == 1:
            return self._whole(trainable, frozen, state, batches, run)
        if self._sums is None:
            self._sums = F.tree.map(lambda leaf: torch.empty_like(leaf, dtype=torch.float32), trainable)
        for total in F.tree.leaves(self._sums):
            total.zero_()
        shares = []
        for batch in batches:
            share, self._sums = self._add(self._sums, trainable, frozen, batch, run)
            shares.append(share)
        values = reduce(add_values, shares)
        return values, *self._update(trainable, self._sums, state, values[0], run)

    def release(self) -> None:
        """Give back the memory of the graphs, which other work on the GPU could not use."""
        self._whole.release()
        self._add.release()
        self._sums = None
