"""`F.jit`: run a pure function's Python once, and from then on replay its kernels as a CUDA graph."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor

from .core import tree
from .core.capture import MOST_KEYS, Constants, DeviceKey, capture_stream, constants
from .core.compat import transforming
from .core.dispatch import say_once
from .core.run import Run

MOST_GRAPHS = 48


class _Graph:
    """`f` for arguments of one signature.

    It reads the `resident` arguments where they lie, as it must for parameters. The others are copied for each call.
    """

    def __init__(self, f: Callable[..., Any], structure: tree.Structure, leaves: list[Any], resident: set[int]) -> None:
        self.addresses = {index: leaves[index].data_ptr() for index in resident}
        self._copies: dict[int, Tensor] = {}
        self._keys: dict[int, DeviceKey] = {}
        self._device = next(leaf.device for leaf in leaves if isinstance(leaf, Tensor))
        inputs = list(leaves)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and index not in resident:
                inputs[index] = self._copies[index] = torch.empty_like(leaf)
            elif isinstance(leaf, Run) and leaf.key is not None:
                self._keys[index] = DeviceKey(torch.empty(MOST_KEYS, dtype=torch.int32, device=self._device))
                inputs[index] = dataclasses.replace(leaf, key=self._keys[index])  # type: ignore[arg-type]
        self._record = lambda: self._keep_results(f, structure, inputs, resident)

    def _keep_results(
        self, f: Callable[..., Any], structure: tree.Structure, inputs: list[Any], resident: set[int]
    ) -> None:
        args, kwargs = tree.unflatten(structure, inputs)
        results, self._structure = tree.flatten(f(*args, **kwargs))
        places = {id(inputs[index]): index for index in (*resident, *self._keys)}
        # An argument that comes back, as a donated one does, is noted by its place so that the graph does not hold it.
        self._returned = {number: places[id(result)] for number, result in enumerate(results) if id(result) in places}
        self._results = [None if number in self._returned else result for number, result in enumerate(results)]

    def capture(self, pool: Any) -> None:
        self._graph, stream = torch.cuda.CUDAGraph(), capture_stream(self._device)
        with torch.cuda.device(self._device):
            self._constants = Constants(torch.cuda.current_stream())
            stream.wait_stream(self._constants.stream)
            with torch.cuda.stream(stream):
                square = torch.ones(16, 16, dtype=torch.bfloat16, device=self._device)
                torch.addmm(square[0], square, square) @ square  # so that cuBLAS's workspaces lie outside the pool
                # "relaxed" lets Triton load a kernel that only these shapes need.
                self._graph.capture_begin(pool, capture_error_mode="relaxed")
                try:
                    with _capturing(self._constants):
                        self._record()
                finally:
                    del self._record
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # that a graph is empty
                        self._graph.capture_end()
            self._constants.fill()

    def __call__(self, leaves: list[Any]) -> Any:
        for index, copy in self._copies.items():
            copy.copy_(leaves[index])
        for index, key in self._keys.items():
            key.refill(leaves[index].key)
        self._graph.replay()
        # The next replay of any graph in the pool overwrites the results.
        results = [result.clone() if isinstance(result, Tensor) else result for result in self._results]
        for number, index in self._returned.items():
            results[number] = leaves[index]
        return tree.unflatten(self._structure, results)


@contextmanager
def _capturing(sent: Constants) -> Iterator[None]:
    """Make torch refuse a wait for the device before CUDA sees it, which would spoil the capturing stream."""
    token, mode = constants.set(sent), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        constants.reset(token)


class Jitted:
    """Made by `F.jit`."""

    def __init__(self, f: Callable[..., Any]) -> None:
        update_wrapper(self, f, updated=())
        self._f, self._name = f, getattr(getattr(f, "func", f), "__name__", "a function")
        self._graphs: dict[Hashable, _Graph] = {}
        self._pool: Any = None
        self._largest = 0  # the most bytes of copied arguments that the pool has served
        self._earlier: dict[int, weakref.ref[Tensor]] | None = None  # the last call's tensors, by their ids
        self._signatures: set[Hashable] = set()
        self._gave_up = False

    def release(self) -> None:
        """Give the graphs' memory back. Later calls capture them again."""
        had_graphs = self._pool is not None
        self._graphs.clear()
        self._pool, self._largest = None, 0
        if had_graphs:
            torch.cuda.empty_cache()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        if self._gave_up or not self._replayable(list(tensors.values())):
            return self._f(*args, **kwargs)
        earlier, self._earlier = self._earlier, {id(tensor): weakref.ref(tensor) for tensor in tensors.values()}
        if earlier is None:  # the first call compiles kernels and sets up libraries, which a capture cannot always do
            return self._f(*args, **kwargs)
        try:
            signature = structure, _modes(), tuple(map(_signature, leaves))
            graph = self._graphs.get(signature)
        except TypeError as error:
            self._give_up(f"an argument that is no tensor must be hashable, but there is an {error}")
            return self._f(*args, **kwargs)
        if graph is None:
            resident = {index for index, x in tensors.items() if id(x) in earlier and earlier[id(x)]() is x}
            graph = self._capture(signature, structure, leaves, resident)
        else:
            resident = {index for index, address in graph.addresses.items() if leaves[index].data_ptr() == address}
            if len(resident) < len(graph.addresses):
                del graph
                graph = self._capture(signature, structure, leaves, resident)
        return self._f(*args, **kwargs) if graph is None else graph(leaves)

    def _replayable(self, tensors: list[Tensor]) -> bool:
        devices = {tensor.device for tensor in tensors}
        if not any(device.type == "cuda" for device in devices) or torch.cuda.is_current_stream_capturing():
            return False
        if len(devices) > 1:
            reason = f"its tensors are on several devices: {', '.join(sorted(map(str, devices)))}"
        elif transforming() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            reason = "it is being differentiated or mapped. Put F.jit outside the transform"
        else:
            return True
        say_once(f"F.jit runs {self._name} without a graph, because {reason}.")
        return False

    def _capture(
        self, signature: Hashable, structure: tree.Structure, leaves: list[Any], resident: set[int]
    ) -> _Graph | None:
        self._signatures.add(signature)
        if len(self._signatures) > MOST_GRAPHS:
            self._give_up(
                f"it was called with more than {MOST_GRAPHS} different shapes or values that are not tensors. "
                "Pad batches with F.pad_batches, and pass changing numbers as tensors"
            )
            return None
        size = sum(x.nbytes for index, x in enumerate(leaves) if isinstance(x, Tensor) and index not in resident)
        # Smaller shapes fit into the blocks of larger ones, but larger ones would add blocks of their own to the pool.
        if signature in self._graphs or size > self._largest:
            self.release()
        if self._pool is None:
            torch.cuda.empty_cache()  # of the first call's activations, which the pool could not use
            self._pool, self._largest = torch.cuda.graph_pool_handle(), size
        graph = _Graph(self._f, structure, leaves, resident)
        try:
            graph.capture(self._pool)
        except (RuntimeError, TypeError) as error:  # nothing has run, so a fault of `f` itself will show again
            reason = "it waits for the device" if "synchroniz" in str(error) else str(error).partition("\n")[0]
        else:
            self._graphs[signature] = graph
            return graph
        del graph
        self._give_up(f"it cannot be captured: {reason}")
        return None

    def _give_up(self, reason: str) -> None:
        say_once(f"F.jit runs {self._name} without a graph from now on, because {reason.rstrip('.')}.")
        self._gave_up = True
        self.release()


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    if isinstance(leaf, Run) and leaf.key is not None:
        return dataclasses.replace(leaf, key=0)
    return type(leaf), leaf


def jit(f: Callable[..., Any]) -> Jitted:
    """`f`, which on an NVIDIA GPU replays a captured graph instead of running its Python. Elsewhere it is just `f`.

    `f` must be pure. Its first call runs as usual, and later ones capture a graph for each combination of shapes and of
    values that are not tensors. `F.pad_batches` keeps those few, and the `key` of an `F.Run` argument may change
    freely. A tensor that is passed again and again, as parameters are, is read where it lies; any other is copied in.
    Results are copied out, so they stay valid. What cannot be captured is logged once, and runs without a graph.
    """
    return Jitted(f)
