"""Functions that turn pure functions into other pure functions."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from . import tree
from .autodiff import as_node, captures, pull_back
from .compat import transforming, vmapping
from .errors import InputError
from .numerics import widen
from .run import Run
from .tree import Tree


def value_and_grad(f: Callable[..., Any], has_aux: bool = False) -> Callable[..., tuple[Any, Tree]]:
    """Differentiate the scalar `f(params, ...)` by its first argument.

    The result returns `(value, grads)`, or `((value, aux), grads)` when `f` returns `(value, aux)`. Inside another
    transform, or if a tensor already requires a gradient, it is `torch.func.grad_and_value`. Otherwise it runs on plain
    autograd, which does not record the backward pass and so needs a third of the memory.
    """

    def nested(params: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        grads, value = torch.func.grad_and_value(f, has_aux=has_aux)(params, *args, **kwargs)
        return value, grads

    def with_grad(params: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        leaves, structure = tree.flatten(params)
        if not all(_is_differentiable(leaf) for leaf in leaves):
            path = next(path for path, leaf in tree.paths(params).items() if not _is_differentiable(leaf))
            raise InputError(
                f"cannot differentiate {path!r}: it is not a floating-point tensor of 16 bits or more. "
                "Keep frozen leaves out of the first argument with F.tree.partition."
            )
        if transforming() or (torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves)):
            return nested(params, *args, **kwargs)
        inputs = [leaf.detach().requires_grad_() for leaf in leaves]
        with torch.enable_grad():
            result = f(tree.unflatten(structure, inputs), *args, **kwargs)
        value = scalar_of(result, has_aux)
        if torch.is_grad_enabled() and captures(inputs, [value]):
            return nested(params, *args, **kwargs)
        grads = tree.unflatten(structure, pull_back([value], [torch.ones_like(value)], inputs))
        return tree.map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, result), grads

    return with_grad


def scalar_of(result: Any, has_aux: bool) -> Tensor:
    value = result[0] if has_aux and isinstance(result, tuple) else result
    if not isinstance(value, Tensor) or value.ndim or has_aux != isinstance(result, tuple):
        raise InputError("value_and_grad needs a function that returns a scalar, or (scalar, aux) with has_aux=True")
    return value


def check_weighted_together(batches: Iterable[Any]) -> None:
    places = [batch.context.first_token for batch in batches if hasattr(batch, "context")]
    if len(set(places)) < len(places):
        raise InputError(
            "these micro-batches were weighted one by one, so their sum would not be the step's mean. "
            "Pass them through F.normalize(batches) first."
        )


def add_values(first: Tree, second: Tree) -> Tree:
    """The sum of two micro-batches' values and metrics. A leaf that is `None` in both stays so."""

    def add(path: str, a: Any, b: Any) -> Any:
        if (a is None) != (b is None):
            raise InputError(f"the result {path!r} is None for some micro-batches only, so it cannot be added up")
        return None if a is None else a + b

    return tree.map_with_path(add, first, second)


def _is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.element_size() > 1


def accumulate(grad_fn: Callable[..., tuple[Any, Tree]]) -> Callable[..., tuple[Any, Tree]]:
    """Make `grad_fn(params, batch)` take a list of micro-batches, and add up its values and gradients.

    The batches must come from one `F.normalize` or `F.split`, whose weights make the plain sum the step's mean.
    Sums of 16-bit gradients are kept in float32.
    """

    def over(params: Tree, batches: Iterable[Any], *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        batches = list(batches)
        if not batches:
            raise InputError("accumulate needs at least one micro-batch")
        check_weighted_together(batches)
        values, total = grad_fn(params, batches[0], *args, **kwargs)
        for count, batch in enumerate(batches[1:]):
            if count == 0:
                total = tree.map(lambda grad: widen(grad).clone() if widen(grad) is grad else widen(grad), total)
            value, grads = grad_fn(params, batch, *args, **kwargs)
            values = add_values(values, value)
            total = tree.map(torch.add if transforming() else Tensor.add_, total, grads)
            del grads
        return values, total

    return over


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    """Keep only the arguments of `f`, and run it again in the backward. Closing over a trainable tensor raises."""

    @wraps(f)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return as_node(lambda args, kwargs: f(*args, **kwargs), args, kwargs, recompute=True)

    return recomputed


def scan(
    block: Callable[..., Tree], carry: Tree, layers: Sequence[Tree], shared: Tree = None, *, run: Run = Run()
) -> Tree:
    """`carry = block(layer, carry, shared)` for each layer in turn. Returns the last carry.

    Args:
        block: one layer's function. Without `shared` it is called as `block(layer, carry)`.
        carry: the first layer's input.
        layers: each layer's parameters.
        shared: the tensors that every layer reads. Closing over a trainable one raises.
        run: `run.remat` recomputes each layer, and on a mesh `run` gathers each layer's weights just before their use.
    """
    step = block if shared is not None else lambda layer, carry, _: block(layer, carry)
    if run.scan is not None:
        return run.scan(step, carry, layers, shared, run)
    loop = partial(_loop, remat(step) if run.remat else step)
    # The reference stays plain torch. And a node would run once for each mapped element, where the plain loop lets
    # vmap batch the matmuls.
    plain = run.backend == "reference" or vmapping()
    return loop(carry, layers, shared) if plain else as_node(loop, carry, list(layers), shared)


def _loop(block: Callable[..., Tree], carry: Tree, layers: Sequence[Tree], shared: Tree) -> Tree:
    for layer in layers:
        carry = block(layer, carry, shared)
    return carry
