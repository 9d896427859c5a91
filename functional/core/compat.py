"""Every use of torch's private API, with the reason that no public call will do.

All of it was tried on torch 2.11 and 2.13. A test keeps such calls out of the other modules.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

# `torch.func` walks trees by this registry, which has no public name. Sharing it keeps its trees and ours the same.
TREE_NODES = _pytree.SUPPORTED_NODES


def register_tree_node(
    cls: type,
    split: Callable[[Any], tuple[list[Any], Any]],
    join: Callable[[Iterable[Any], Any], Any],
    child_names: Callable[[Any], Sequence[str]],
) -> None:
    """`split(node)` gives its children and its fixed data, `join` undoes that, and `child_names` reads the latter."""

    def split_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, fixed = split(node)
        return list(zip(map(_pytree.GetAttrKey, child_names(fixed)), children, strict=True)), fixed

    _pytree.register_pytree_node(cls, split, join, flatten_with_keys_fn=split_with_keys)


def transforming() -> bool:
    """Whether a `torch.func` transform is active. There is no public test; `Function.apply` uses this one."""
    return torch._C._are_functorch_transforms_active()


def vmapping() -> bool:
    """Whether one of the active transforms is `vmap`. Only their private stack tells which they are."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in stack)


def wrappers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what lies inside each transform's wrapper. torch offers this only as a help in debugging."""
    yield tensor
    while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        yield (tensor := inner)


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a transform is following this tensor, so that its values cannot be read on the host."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def is_batched(tensor: Tensor) -> bool:
    """Whether this is a wrapper of `vmap`, which no public attribute shows."""
    return torch._C._functorch.is_batchedtensor(tensor)


def leaf_of(node: Any) -> Tensor | None:
    """The leaf whose gradient an autograd node accumulates, if it is such a node. The attribute is undocumented."""
    return getattr(node, "variable", None)


def break_graph(reason: str) -> None:
    """End the graph that `torch.compile` is tracing. With `fullgraph=True` that is an error, which quotes `reason`.

    The public `torch.compiler.disable` would load the compiler, which takes a second, whenever deltafold is imported.
    """
    torch._dynamo.graph_break(msg=reason)


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Each tensor's L2 norm as `dtype`, in one launch. The public `get_total_norm` would round them to bfloat16."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`target.copy_(source)` for each pair, in a launch for dozens of them."""
    torch._foreach_copy_(list(targets), list(sources))


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 `a @ b`, with a scale for each matrix, row and column, or block. It is public from torch 2.10 on."""
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype)


def argument_names(operator: Any) -> set[str]:
    """The arguments of an operator in `torch.ops`. They have no Python signature to inspect."""
    return {argument.name for argument in operator.default._schema.arguments}


# The public name came with torch 2.10.
grouped_mm = getattr(torch.nn.functional, "grouped_mm", None) or getattr(torch, "_grouped_mm", None)


@cache
def _varlen_attn() -> tuple[Callable[..., Tensor], dict[str, bool]] | None:
    """torch's public attention over packed sequences and its keyword for grouped heads, once it takes a window."""
    try:
        function = import_module("torch.nn.attention.varlen").varlen_attn
    except ModuleNotFoundError:
        return None
    keywords = inspect.signature(function).parameters
    if "window_size" not in keywords:
        return None
    return function, {"enable_gqa": True} if "enable_gqa" in keywords else {}


def packed_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, reach: tuple[int, int]) -> Tensor:
    """Flash attention inside the sequences of [N, H, D] that start at `bounds`.

    A token sees `reach` tokens to its left and to its right, where -1 is all. Before torch 2.11 only the private
    operator can do this.
    """
    if public := _varlen_attn():
        varlen_attn, keywords = public
        return varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=reach, **keywords)
    left, right = reach
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        bounds,
        bounds,
        longest,
        longest,
        0.0,
        right == 0,
        False,
        window_size_left=left,
        window_size_right=right,
    )[0]


def version_of(tensor: Tensor) -> int:
    """How often torch has changed it in place. Only raising the counter is public. Inference mode keeps none."""
    return 0 if tensor.is_inference() else tensor._version
