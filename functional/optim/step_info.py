"""What an optimizer can ask about the leaves of one step, whether they are whole or shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core import tree
from ..core.compat import foreach_norm, transforming
from ..core.errors import InputError
from ..core.native import on_ascend
from ..core.params import Param
from ..core.run import Run
from ..core.tree import Tree
from .buffers import Norm
from .shards import ElementwiseCheck, MatrixMap, ShardOrigin, ShardPlan

NPU_NORM_BYTES = 256 << 20  # the most temporary memory that `global_norm` takes on an NPU
_passed_on_shards = WeakIdKeyDictionary()  # the functions that `ElementwiseCheck` need not slow down again


def global_norm(grads: Tree) -> Tensor:
    """The L2 norm of all leaves together, in at least float32. For a sharded tree, use `plan.norm`."""
    leaves = tree.leaves(grads)
    if not leaves:
        raise InputError("there are no gradients: the tree of trainable parameters is empty")
    dtypes = [leaf.dtype for leaf in leaves]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    if transforming():
        norms = [torch.linalg.vector_norm(leaf, dtype=dtype) for leaf in leaves]
    else:
        # Only contiguous leaves of one dtype share a launch.
        groups: dict[torch.dtype, list[Tensor]] = {kind: [] for kind in dtypes}
        for leaf, kind in zip(leaves, dtypes, strict=True):
            groups[kind].append(leaf.contiguous())
        norms = [norm for group in groups.values() for norm in _norms(group, dtype)]
    return torch.linalg.vector_norm(torch.stack(norms))


def _norms(leaves: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Norms in `dtype` that together cover these contiguous leaves of one type."""
    if leaves[0].dtype == dtype or not on_ascend(leaves[0]):
        return foreach_norm(leaves, dtype)
    # torch_npu would first copy the whole list to `dtype`, and with a legacy graph operator. So small leaves are
    # joined, to save launches, and large ones are cut.
    room = most = NPU_NORM_BYTES // (dtype.itemsize + leaves[0].itemsize)
    buckets: list[list[Tensor]] = [[]]
    for piece in (piece for leaf in leaves for piece in leaf.view(-1).split(most)):
        if len(piece) > room:
            buckets.append([])
            room = most
        buckets[-1].append(piece)
        room -= len(piece)
    return [
        torch.linalg.vector_norm(bucket[0] if len(bucket) == 1 else torch.cat(bucket), dtype=dtype)
        for bucket in buckets
    ]


class StepInfo:
    """What an `Update` can ask about the leaves of one step, by path. It reports its learning rate by setting `rate`.

    On a mesh, all ranks must call `norm` and `whole` together.
    """

    def __init__(self, shards: Mapping[str, ShardOrigin | None], spec: Tree = None, run: Run = Run()) -> None:
        self._shards = shards
        self.plan: ShardPlan | None = next((shard.plan for shard in shards.values() if shard), None)
        self.run = run
        self.rate: Tensor | float | None = None
        self._spec = spec

    @cached_property
    def _params(self) -> dict[str, Param]:
        return {} if self._spec is None else params_by_path(self._spec)

    def param(self, path: str) -> Param | None:
        """The leaf's `F.Param`, with its whole shape, axes and parts, if `F.step` was given a `spec` that has it."""
        return self._params.get(path)

    def shard(self, path: str) -> ShardOrigin | None:
        if self.plan is not None and path not in self._shards:
            raise InputError(
                f"an optimizer asks about {path!r}, which is not the path of a parameter, so it may or may not be a "
                "shard. On a mesh, keep the leaves under their paths, as F.tree.map and F.partition do."
            )
        return self._shards.get(path)

    def is_shard(self, path: str) -> bool:
        """Whether this rank holds only a part of the leaf."""
        return self.shard(path) is not None

    def whole_shape(self, path: str, x: Tensor) -> tuple[int, ...]:
        shard = self.shard(path)
        return shard.plan.whole_shape(shard.path, x) if shard else tuple(x.shape)

    def whole(self, path: str, x: Tensor) -> Tensor:
        """All of a tensor that is laid out like the leaf, such as its gradient."""
        shard = self.shard(path)
        return shard.plan.whole(shard.path, x) if shard else x

    def shard_of(self, path: str, whole: Tensor) -> Tensor:
        """The inverse of `whole`."""
        shard = self.shard(path)
        return shard.plan.shard_of(shard.path, whole) if shard else whole

    def norm(self, values: Tree) -> Tensor:
        """The L2 norm of a tree with the parameters' paths, or some of them, as if it were whole."""
        if self.plan is None:
            return global_norm(values)
        return self.plan.joint_norm((self.shard(path), leaf) for path, leaf in tree.paths(values).items())

    def measure(self, norm: Norm | None, values: Tree) -> Tensor:
        """`norm(values)` for a norm that the user chose. None stands for the L2 norm."""
        if norm is None:
            return self.norm(values)
        with self.watching(getattr(norm, "__func__", norm), values):  # each lookup makes a new bound method
            return norm(values)

    @contextmanager
    def watching(self, function: object, grads: Tree) -> Iterator[None]:
        """Run `ElementwiseCheck` on a user's `function`, the first time that it meets shards."""
        if self.plan is None or function in _passed_on_shards:
            yield
            return
        # A leaf under an unknown path may be a shard too.
        shards = {path: x for path, x in tree.paths(grads).items() if self._shards.get(path, True)}
        with ElementwiseCheck(shards) as check:
            yield
        check.finish()
        with suppress(TypeError):  # without weak references, it is watched every time
            _passed_on_shards[function] = True

    def map_matrices(self, f: MatrixMap, leaves: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """`f(path, x)` for each leaf, where `x` [..., rows, columns] holds whole matrices. Ranks share the work."""
        if self.plan is None:
            return ((path, f(path, x)) for path, x in leaves)
        return self.plan.map_matrices(f, ((path, self.shard(path), x) for path, x in leaves))


def params_by_path(spec: Tree) -> dict[str, Param]:
    params = tree.paths(spec)
    for param in params.values():
        if not isinstance(param, Param):
            raise InputError(f"`spec` must hold F.Param leaves, not a {type(param).__name__}. Use models.spec(config).")
    return params
