"""Rounds as CUDA graphs: one launch in place of hundreds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...functional.core.capture import capture_stream


def padded_size(rows: int) -> int:
    """The batch size of the graph that serves `rows`: 1, 2, 4, and the multiples of 8."""
    return 1 << (rows - 1).bit_length() if rows <= 8 else -(-rows // 8) * 8


class RoundGraph:
    """`advance(slots)` for up to `size` slots. The rows that are left over run on the `spare` slot."""

    def __init__(
        self, advance: Callable[[Tensor], Tensor], size: int, spare: int, device: torch.device, pool: Any
    ) -> None:
        self._spare = spare
        self._chosen = [spare] * size
        self._slots = torch.tensor(self._chosen, device=device)
        self._graph = torch.cuda.CUDAGraph()
        stream = capture_stream(device)
        with torch.cuda.device(device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                advance(self._slots)  # compiles kernels and sets up libraries, which a capture may not do
                stream.synchronize()
                self._graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._result = advance(self._slots)
                finally:
                    self._graph.capture_end()

    def __call__(self, slots: list[int]) -> Tensor:
        """The result for `slots`, valid until any graph of the pool runs again."""
        chosen = slots + [self._spare] * (len(self._chosen) - len(slots))
        if chosen != self._chosen:
            self._slots.copy_(torch.tensor(chosen))
            self._chosen = chosen
        self._graph.replay()
        return self._result[: len(slots)]
