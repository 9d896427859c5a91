"""Hand-written kernels and recomputation, as autograd nodes that every `torch.func` transform accepts.

`scan`, `remat` and `Kernel` all rest on `as_node`, which makes a function one node whose inside sees plain tensors. A
transform unwraps the arguments of a custom Function, so the inside can hand pointers to Triton, call collectives, and
run on ordinary autograd, which is many times cheaper a call and frees activations as the backward goes.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from . import tree
from .compat import break_graph, is_batched, is_wrapped, leaf_of, transforming, wrappers
from .errors import InputError
from .run import Run

_CURE = 'Run the model with run=F.Run("reference") and without remat, where it is plain torch.'
NO_SECOND_DERIVATIVE = f"deltafold's scan, remat and kernels have no second derivative. {_CURE}"
NO_FORWARD_MODE = f"deltafold's scan, remat and kernels have no forward-mode derivative. {_CURE}"
NO_WHOLE_GRAPH = f"deltafold's kernels cannot be traced into one graph. {_CURE}"


def as_node(f: Callable[..., Any], *args: Any, recompute: bool = False) -> Any:
    """`f(*args)` as a single node. Arguments and result are trees, and may hold other values than tensors.

    With `recompute`, only the arguments are kept, and `f` runs again in the backward. Under `vmap`, `f` runs once for
    each mapped element, which is right whichever arguments are mapped.
    """
    if not transforming() and not torch.is_grad_enabled():
        return f(*args)
    tensors, template = _take_tensors(args)
    keep = torch.is_grad_enabled() and not recompute
    taped = [keep and _tracked(tensor) for tensor in tensors]
    call = _Call(f, template, taped, torch.is_grad_enabled(), transforming(), _autocast_state(tensors))
    *outputs, _ = _Forward.apply(call, *tensors)
    assert call.result is not None
    return call.result.fill(outputs)


def on_plain_tensors(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)` for an `f` that autograd can follow but a transform cannot, such as one that reads values."""
    return as_node(f, *args) if transforming() else f(*args)


def refuse_whole_graph(run: Run) -> None:
    """Where a tuned back end is about to be traced whole, which it cannot be, say what can."""
    if run.backend != "reference" and torch.compiler.is_compiling():
        if torch.compiler.is_exporting():
            raise InputError(NO_WHOLE_GRAPH)
        break_graph(NO_WHOLE_GRAPH)


def recomputed(f: Callable[..., Tensor], run: Run) -> Callable[..., Tensor]:
    """`f`, run again in the backward to save memory inside an operator's reference.

    Under `F.Run("reference")` every derivative has to work, so torch's checkpoint serves, or under a transform nothing.
    """
    if run.backend != "reference":
        return partial(as_node, f, recompute=True)
    return f if transforming() else partial(checkpoint, f, use_reentrant=False, preserve_rng_state=False)


def _autocast_state(tensors: Sequence[Tensor]) -> dict[str, torch.dtype | None]:
    """What autocast casts to on each kind of device in use, or None where it is off."""
    kinds = ("cpu", *(tensor.device.type for tensor in (*tensors[:1], *tensors[-1:])))
    return {
        kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in kinds
        if torch.amp.is_autocast_available(kind)
    }


_TENSOR = object()


@dataclass
class _Template:
    """A tree with its tensors taken out."""

    structure: tree.Structure
    leaves: list[Any]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        supply = iter(tensors)
        return tree.unflatten(self.structure, [next(supply) if leaf is _TENSOR else leaf for leaf in self.leaves])


def _take_tensors(values: Any) -> tuple[list[Tensor], _Template]:
    leaves, structure = tree.flatten(values)
    template = _Template(structure, [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], template


@dataclass
class _Tape:
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass
class _Call:
    """What the forward leaves for the backward. `vmap` runs several forwards, so each gets a ticket for its tape."""

    f: Callable[..., Any]
    arguments: _Template
    taped: list[bool]
    differentiable: bool
    transformed: bool
    autocast: dict[str, torch.dtype | None]  # the forward's, which a recomputation has to repeat
    result: _Template | None = None
    tapes: list[_Tape | None] = field(default_factory=list)

    def run(self, tensors: Sequence[Tensor], tracked: Sequence[bool]) -> _Tape:
        inputs = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(tensors, tracked, strict=True)]
        with torch.set_grad_enabled(self.differentiable), ExitStack() as modes:
            for kind, dtype in self.autocast.items():
                if dtype is not None or torch.is_autocast_enabled(kind):
                    modes.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            outputs, self.result = _take_tensors(self.f(*self.arguments.fill(inputs)))
        return _Tape(inputs, outputs)


def _tracked(tensor: Tensor) -> bool:
    return any(layer.requires_grad for layer in wrappers(tensor)) if transforming() else tensor.requires_grad


def captures(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether `outputs` depend on a differentiated tensor besides the leaves `inputs`."""
    known = {id(tensor) for tensor in inputs}
    captured = any(_is_followed(out) for out in outputs if id(out) not in known and (is_wrapped(out) or out.is_leaf))
    pending: list[Any] = [out.grad_fn for out in outputs if out.grad_fn is not None]
    seen = set(pending)
    while pending and not captured:
        node = pending.pop()
        leaf = leaf_of(node)
        captured = leaf is not None and id(leaf) not in known
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return captured


def refuse_captured(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if captures(inputs, outputs):
        raise InputError(_CAPTURED)


_CAPTURED = (
    "a function given to scan, remat or kernel closes over a tensor that is being differentiated or mapped, and its "
    "gradient would be lost. Pass that tensor as an argument (for scan, in `shared`)."
)


class _WatchForCaptured(TorchFunctionMode):
    """Inside a node the transform is suspended, and torch would treat a tensor that it follows as a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not transforming():
            for arg in (*args, *(kwargs or {}).values()):
                for value in arg if isinstance(arg, list | tuple) else (arg,):
                    if isinstance(value, Tensor) and is_wrapped(value) and _is_followed(value):
                        raise InputError(_CAPTURED)
        return func(*args, **(kwargs or {}))


def _is_followed(tensor: Tensor) -> bool:
    return any(layer.requires_grad or is_batched(layer) for layer in wrappers(tensor))


class _BackwardOnly(Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)


class _LoopedFunction(_BackwardOnly):
    @classmethod
    def vmap(cls, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[tuple[Tensor, ...], int]:
        def element(index: int) -> list[Any]:
            pairs = zip(args, in_dims, strict=True)
            return [arg.select(dim, index) if isinstance(dim, int) else arg for arg, dim in pairs]

        results = [cls.apply(*element(index)) for index in range(info.batch_size)]
        return tuple(torch.stack(column) for column in zip(*results, strict=True)), 0


class _Forward(_LoopedFunction):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _WatchForCaptured() if call.transformed else nullcontext():
            tape = call.run(tensors, call.taped)
        refuse_captured(tape.inputs, tape.outputs)
        call.tapes.append(tape if any(call.taped) else None)
        return *(output.detach() for output in tape.outputs), torch.tensor(len(call.tapes) - 1, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[-1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = _Needs(ctx.needs_input_grad[1:])
        grads = iter(_Backward.apply(ctx.call, needs, *ctx.saved_tensors, *cotangents[:-1]))
        return None, *(next(grads) if need else None for need in needs.flags)


@dataclass
class _Needs:
    flags: Sequence[bool]


class _Backward(_LoopedFunction):
    @staticmethod
    def forward(call: _Call, needs: _Needs, ticket: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        tensors, cotangents = rest[: len(needs.flags)], rest[len(needs.flags) :]
        tape, call.tapes[int(ticket)] = call.tapes[int(ticket)], None
        # A tape serves once. A second backward, as `jacrev` runs, computes the forward again.
        if tape is None or any(need and not taped for need, taped in zip(needs.flags, call.taped, strict=True)):
            tape = call.run(tensors, needs.flags)
        wanted = [tensor for tensor, need in zip(tape.inputs, needs.flags, strict=True) if need]
        return pull_back(tape.outputs, cotangents, wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError(NO_SECOND_DERIVATIVE)


def pull_back(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Gradients of `inputs` on plain autograd. Those that no output depends on get zeros."""
    pairs = [(out, dy) for out, dy in zip(outputs, cotangents, strict=True) if dy is not None and out.requires_grad]
    grads: Sequence[Tensor | None] = [None] * len(inputs)
    if pairs and inputs:
        with torch.autograd.set_multithreading_enabled(False):  # Python runs slower on a device's autograd thread
            grads = torch.autograd.grad([out for out, _ in pairs], inputs, [dy for _, dy in pairs], allow_unused=True)
    return tuple(torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, grads, strict=True))


Saved = tuple[Any, ...]
Needs = Sequence[bool]
Grads = Sequence[Tensor | None]


@dataclass(frozen=True)
class Kernel:
    """A differentiable function from two halves that only ever see plain tensors.

    `forward(*args)` returns `(result, saved)`: a tensor or a tuple of tensors, and a tuple for the backward.
    `backward(saved, needs, *cotangents)` returns the gradients of the leading arguments, in order. `needs[i]` says
    whether argument `i` wants one; the cotangent of an unused result is `None`. Second derivatives raise.
    """

    forward: Callable[..., tuple[Any, Saved]]
    backward: Callable[..., Grads]

    def __call__(self, *args: Any) -> Any:
        if transforming():
            return as_node(partial(_Apply.apply, self), *args)
        return _Apply.apply(self, *args) if torch.is_grad_enabled() else self.forward(*args)[0]


class _Apply(_BackwardOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *args: Any) -> Any:
        result, saved = kernel.forward(*args)
        ctx.kernel = kernel
        ctx.constants = [None if isinstance(value, Tensor) else value for value in saved]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(NO_SECOND_DERIVATIVE)
        needs = ctx.needs_input_grad[1:]
        grads: Grads = ()
        if any(cotangent is not None for cotangent in cotangents):
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            grads = ctx.kernel.backward(tuple([c if t is None else t for t, c in pairs]), needs, *cotangents)
        if any(needs[len(grads) :]) and grads:
            raise NotImplementedError(f"this kernel has gradients only for its first {len(grads)} arguments")
        return None, *[grads[index] if need and grads else None for index, need in enumerate(needs)]
