"""Rounds and short prefills as CUDA graphs: one launch in place of hundreds."""

from collections.abc import Callable
from typing import Any

import torch

from ... import functional as F
from ...functional.core.capture import capture_stream
from ...functional.core.tree import Tree

# Beyond the last of these, a GPU takes longer over a prefill than Python does to launch it.
PREFILL_TOKENS = (64, 128, 256, 384, 512, 768, 1024, 1536)
PREFILL_PIECES = 5  # of which at least the last is padding


def padded_size(rows: int) -> int:
    """The batch size of the graph that serves `rows`: 1, 2, 4, 8, 16, and then four sizes to each doubling."""
    step = max(8, 1 << max((rows - 1).bit_length() - 3, 0))
    return 1 << (rows - 1).bit_length() if rows <= 8 else -(-rows // step) * step


class Graph:
    """`function(inputs)` for inputs of the shapes of `dummy`, which it first runs on."""

    def __init__(self, function: Callable[[Tree], Tree], dummy: Tree, device: torch.device, pool: Any) -> None:
        inputs = F.tree.map(lambda leaf: leaf.to(device), dummy)
        self._inputs = F.tree.leaves(inputs)
        self._graph = torch.cuda.CUDAGraph()
        stream = capture_stream(device)
        with torch.cuda.device(device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(inputs)  # compiles kernels and sets up libraries, which a capture may not do
                stream.synchronize()
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._result = function(inputs)
                finally:
                    self._graph.capture_end()

    def __call__(self, inputs: Tree) -> Tree:
        """The result for `inputs`, which are on the host. It is valid until any graph of the pool runs again."""
        for target, source in zip(self._inputs, F.tree.leaves(inputs), strict=True):
            target.copy_(source.pin_memory(), non_blocking=True)
        self._graph.replay()
        return self._result
