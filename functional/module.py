"""A pure function and its parameters as a `torch.nn.Module`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from torch import Tensor, nn

from .core import tree
from .core.errors import InputError
from .core.tree import Tree
from .ops.weight_formats import quantized_leaves


class FunctionModule(nn.Module):
    """Made by `F.as_module`."""

    def __init__(self, f: Callable[..., Any], params: Tree) -> None:
        super().__init__()
        self._f = f
        leaves, self._structure = tree.flatten(params)
        self._paths = list(tree.paths(params))
        if len(self._paths) < len(leaves):
            raise InputError("two leaves of the parameters have the same dotted path")
        quantized = quantized_leaves(params)
        made: dict[int, Tensor] = {}  # so that a tied weight stays one parameter
        for path, leaf in zip(self._paths, leaves, strict=True):
            if not isinstance(leaf, Tensor):
                raise InputError(f"a module holds only tensors, but {path!r} is a {type(leaf).__name__}")
            trains = leaf.is_floating_point() and path not in quantized
            try:
                self._hold(path, made.setdefault(id(leaf), nn.Parameter(leaf.detach()) if trains else leaf))
            except KeyError as error:
                raise InputError(f"a torch module cannot hold a leaf at {path!r}: {error.args[0]}") from None

    def _hold(self, path: str, leaf: Tensor) -> None:
        *parents, name = path.split(".")
        owner: nn.Module = self
        for parent in parents:
            if parent not in dict(owner.named_children()):
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        if isinstance(leaf, nn.Parameter):
            owner.register_parameter(name, leaf)
        else:
            owner.register_buffer(name, leaf)

    def tree(self) -> Tree:
        """The parameters as they are now, in the structure in which they were given."""
        return tree.unflatten(self._structure, [reduce(getattr, path.split("."), self) for path in self._paths])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._f(self.tree(), *args, **kwargs)


def as_module(f: Callable[..., Any], params: Tree) -> FunctionModule:
    """An `nn.Module` whose call is `f(params, ...)`, for `torch.optim` and other trainers.

    Its parameters are named by the leaves' paths, and share their memory, so training the module changes `params`.
    Integers and quantised weights become buffers. `module.tree()` gives the tree again.
    """
    return FunctionModule(f, params)
