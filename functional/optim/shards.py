"""How an optimizer learns that a leaf is one rank's shard, and what keeps an unsuitable optimizer off shards.

Shards are plain tensors, so `parallel` records here which tensors they are. A record ends with its tensor.
"""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core import tree
from ..core.errors import InputError

MatrixMap = Callable[[str, Tensor], Tensor]


class ShardPlan(Protocol):
    """The part of a `parallel.Plan` that optimizers need. Paths are the plan's. All ranks call a method together."""

    def placement(self, path: str) -> Any: ...

    def whole_shape(self, path: str, shard: Tensor) -> tuple[int, ...]: ...

    def whole(self, path: str, shard: Tensor) -> Tensor: ...

    def shard_of(self, path: str, whole: Tensor) -> Tensor: ...

    def joint_norm(self, leaves: Iterable[tuple["ShardOrigin | None", Tensor]]) -> Tensor: ...

    def on_any_rank(self, flag: Tensor) -> Tensor: ...

    def map_matrices(
        self, f: MatrixMap, leaves: Iterable[tuple[str, "ShardOrigin | None", Tensor]]
    ) -> Iterator[tuple[str, Tensor]]: ...


class ShardOrigin(NamedTuple):
    """Says that a tensor is this rank's part of the leaf at `path` in `plan`."""

    plan: ShardPlan
    path: str


_SHARDS: dict[int, tuple[ShardOrigin, weakref.ref[Tensor]]] = {}  # by the tensor's id


def mark(tensor: Tensor, shard: ShardOrigin) -> None:
    key, forget = id(tensor), _SHARDS.pop
    _SHARDS[key] = shard, weakref.ref(tensor, lambda _: forget(key, None))


def find_shards(*trees: tree.Tree) -> dict[str, ShardOrigin | None]:
    """Each path of these trees, with its origin if any of them has a shard there. Without shards it is empty."""
    if not _SHARDS:
        return {}
    leaves = [item for values in trees if values is not None for item in tree.paths(values).items()]
    shards = {path: record[0] for path, leaf in leaves if (record := _SHARDS.get(id(leaf)))}
    return {path: shards.get(path) for path, _ in leaves} if shards else {}


# Reductions are known by their smaller results. These functions mix elements although their results need not be.
_MIXING = re.compile(
    r"_*r?(matmul|mm|mv|bmm|addmm|baddbmm|einsum|tensordot|linear|linalg_\w+|svd\w*|qr|pinverse|fft_\w+|(arg)?sort"
    r"|cum\w+|softmax|normalize|renorm|layer_norm|rms_norm|roll|flip)_*"
)
# And these may give smaller results without mixing any.
_SELECTING = re.compile(r"new_\w+|to|type_as|__getitem__|masked_select|nonzero|where")


class ElementwiseCheck(TorchFunctionMode):
    """Watches an update run on shards, and refuses it if it mixed a shard's elements without asking any other rank.

    A tensor counts as a shard if it has the number of elements of one.
    """

    def __init__(self, shards: dict[str, Tensor]) -> None:
        super().__init__()
        self._sizes = {shard.numel(): path for path, shard in shards.items() if shard.numel() > 1}
        self._mixed: tuple[str, str] | None = None  # the first function that did, and a leaf of that size
        self._communicated = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._communicated |= (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        shards = [x for x in _tensors([*args, *(kwargs or {}).values()]) if x.numel() in self._sizes]
        if shards and self._mixed is None and (outputs := _tensors([result])):
            name, path = getattr(func, "__name__", ""), self._sizes[shards[0].numel()]
            if _MIXING.fullmatch(name) or (not _SELECTING.fullmatch(name) and _reduces(shards, outputs)):
                self._mixed = name.strip("_"), path
            elif outputs[0].numel() > shards[0].numel():  # as when all gradients are joined into one vector
                self._sizes.setdefault(outputs[0].numel(), path)
        return result

    def finish(self) -> None:
        if self._mixed and not self._communicated:
            name, path = self._mixed
            raise InputError(
                f"this optimizer is not elementwise: it applies `{name}` to this rank's shard of a leaf such as "
                f"{path!r}, so its result would depend on the mesh. Use plan.norm(grads) for a norm, or work on "
                "plan.whole(path, shard). In an F.Update, use info.norm, or info.whole and info.shard_of."
            )


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


def _reduces(inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    if max(x.numel() for x in outputs) >= max(x.numel() for x in inputs):
        return False
    is_view = outputs[0].untyped_storage().data_ptr() == inputs[0].untyped_storage().data_ptr()
    return not is_view
