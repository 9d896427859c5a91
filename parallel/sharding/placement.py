"""Where one leaf lives. It follows from the leaf's logical axes, the mesh's sizes and the rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product

import torch
from torch import Tensor

from ...functional import InputError, Param, Part, tree
from ...functional.core.tree import Tree
from ...functional.ops.lora import is_adapter_path
from ...functional.ops.weight_formats import side_leaf
from ..comm.layout import Layout, Span, divisors

SPLIT_AXES = ("heads", "mlp")
Index = tuple[slice, ...]


def copies(part: Part, ranks: int) -> int:
    """How many of `ranks` get the same share of `part`: more than one where they outnumber its heads."""
    return ranks // part.heads if 0 < part.heads < ranks else 1


def share(part: Part, ranks: int) -> Part:
    """What each of `ranks` gets of `part`."""
    pieces = ranks // copies(part, ranks)
    return Part(part.name, part.size // pieces, part.heads // pieces)


def share_ranges(parts: tuple[Part, ...], ranks: int, index: int) -> list[range]:
    """Where the shares of rank `index` lie in a dimension that is made of `parts`."""
    ranges = []
    for part, start in zip(parts, accumulate((part.size for part in parts), initial=0), strict=False):
        size, place = share(part, ranks).size, index // copies(part, ranks)
        ranges.append(range(start + place * size, start + (place + 1) * size))
    return ranges


@dataclass(frozen=True)
class Placement:
    """A leaf is cut twice. `ep` and `tp` leave a rank its *local* part, which it computes with. The rows of that part
    are scattered over the ranks of `shards`, and only this *shard* is kept between uses."""

    param: Param
    layout: Layout
    rank: int
    weight_parts: tuple[Part, ...] = ()  # of a bias: the runs of its weight's outputs

    @cached_property
    def split_dim(self) -> int | None:
        """The dimension that `tp` cuts."""
        return next((dim for dim, axis in enumerate(self.param.axes) if axis in SPLIT_AXES), None)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The runs of `split_dim`, each of which is cut by itself."""
        if self.split_dim is None:
            return ()
        if self.param.parts and self.split_dim == len(self.param.shape) - 2:
            return self.param.parts
        return self.weight_parts or (Part("", self.param.shape[self.split_dim]),)

    @cached_property
    def local_parts(self) -> tuple[Part, ...]:
        return tuple(share(part, self.layout.tp) for part in self.parts)

    @property
    def is_expert(self) -> bool:
        return self.param.axes[0] == "experts"

    @property
    def is_table(self) -> bool:
        return self.param.axes[0] == "vocab" and self.split_dim is None

    @cached_property
    def local_ranges(self) -> list[list[range]]:
        """For each dimension, the runs of the whole leaf that make up the local part."""
        ranges = [[range(size)] for size in self.param.shape]
        if self.is_expert:
            experts = (Part("", self.param.shape[0]),)
            ranges[0] = share_ranges(experts, self.layout.ep, self.layout.experts.index(self.rank))
        if self.split_dim is not None and self.layout.tp > 1:
            ranges[self.split_dim] = share_ranges(self.parts, self.layout.tp, self.layout.tensor.index(self.rank))
        return ranges

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.local_ranges)

    @cached_property
    def _holders(self) -> Span:
        """The ranks with this local part, not counting `tp` neighbours that hold a copy of it."""
        stride = 1 if self.is_table else self.layout.tp * (self.layout.ep if self.is_expert else 1)
        return Span(self.layout.ranks // stride, stride)

    @cached_property
    def is_small(self) -> bool:
        """Whether the leaf is not worth sharding. Such leaves' gradients travel together at the end of a step."""
        return len(self.param.shape) == 1 or self.local_shape[0] < self._holders.size // self.layout.dp

    @cached_property
    def shards(self) -> Span | None:
        """The ranks that share the local part's rows. A mesh of one rank still gathers, which checks its back end."""
        size = max(1, self._holders.size // self.layout.dp)
        is_alone = size == 1 and self.layout.ranks > 1
        return None if self.is_small or is_alone else Span(size, self._holders.stride)

    @cached_property
    def replicas(self) -> Span:
        """The ranks that keep this same shard, again without `tp` neighbours."""
        shards = self.shards.size if self.shards else 1
        return Span(self._holders.size // shards, self._holders.stride * shards)

    @cached_property
    def padded_rows(self) -> int:
        """The rows of a full shard. The last ranks' may be short or empty."""
        return math.ceil(self.local_shape[0] / (self.shards.size if self.shards else 1))

    @cached_property
    def rows(self) -> range:
        """The shard's rows within the local part."""
        first = self.shards.index(self.rank) * self.padded_rows if self.shards else 0
        return range(self.local_shape[0])[first : first + self.padded_rows]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.local_shape[1:])

    def _overlaps(self, sizes: list[int]) -> Iterator[tuple[int, range, slice]]:
        """Each run of local rows that the shard meets: its number, and the common rows in it and in the shard."""
        for number, (size, start) in enumerate(zip(sizes, accumulate(sizes, initial=0), strict=False)):
            low, high = max(start, self.rows.start), min(start + size, self.rows.stop)
            if low < high:
                yield number, range(low - start, high - start), slice(low - self.rows.start, high - self.rows.start)

    @cached_property
    def tensor_copies(self) -> list[tuple[slice, int]]:
        """Runs of the shard's rows, each with the number of `tp` neighbours that hold the same values."""
        tp = self.layout.tp
        counts = [copies(part, tp) for part in self.parts] or [1 if self.is_table else tp]
        if len(set(counts)) == 1:
            return [(slice(None), counts[0])]
        return [(rows, counts[number]) for number, _, rows in self._overlaps([part.size for part in self.local_parts])]

    @cached_property
    def ranges(self) -> list[list[range]]:
        """For each dimension, the runs of the whole leaf that make up the shard."""
        first, *others = self.local_ranges
        return [[first[n][rows.start : rows.stop] for n, rows, _ in self._overlaps([*map(len, first)])], *others]

    def boxes(self) -> list[tuple[Index, Index]]:
        """The shard as boxes: each one's index in the whole leaf, and in the shard."""
        by_dim = []
        for runs in self.ranges:
            starts = accumulate(map(len, runs), initial=0)
            by_dim.append([(run, slice(start, start + len(run))) for run, start in zip(runs, starts, strict=False)])
        return [
            (tuple(slice(run.start, run.stop) for run, _ in box), tuple(local for _, local in box))
            for box in product(*by_dim)
        ]

    def take(self, read: Callable[[Index], Tensor], dtype: torch.dtype, device: torch.device | str) -> Tensor:
        """This rank's shard, from a function that reads a box of the whole leaf."""
        shard = torch.empty(self.shape, dtype=dtype, device=device)
        for whole, local in self.boxes():
            shard[local] = read(whole)
        return shard


def place_all(spec: Tree, layout: Layout, rank: int) -> dict[str, Placement]:
    """Every leaf's placement, by path. The bias of a projection is cut as its weight's outputs are."""
    places = {path: Placement(param, layout, rank) for path, param in tree.paths(spec).items()}
    for path, bias in places.items():
        weight = places.get(path.removesuffix("bias") + "weight") if path.rpartition(".")[2] == "bias" else None
        if weight and weight.param.shape[:-1] == bias.param.shape and weight.split_dim == len(bias.param.shape) - 1:
            places[path] = Placement(replace(bias.param, axes=weight.param.axes[:-1]), layout, rank, weight.parts)
    return places


class _SidePlacement(Placement):
    """A side leaf has a column for each block of its weight's inputs. Ranks inside one block hold the same column."""

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        blocks = self.param.shape[-1]
        return (Part("", blocks, blocks),) if self.split_dim == len(self.param.shape) - 1 else super().parts


def followed_weight(path: str) -> str:
    """The path of the weight that the leaf at `path` follows, as FP8's scales do; otherwise the empty string."""
    found = side_leaf(path)
    return found[1] if found else ""


def without_side_leaves(leaves: dict[str, Param]) -> dict[str, Param]:
    """Leaves by path, without those that follow a weight among them."""
    return {path: leaf for path, leaf in leaves.items() if followed_weight(path) not in leaves}


def place_beside(path: str, weight: Placement) -> Placement:
    """The placement of the side leaf at `path`, from that of its weight."""
    found = side_leaf(path)
    assert found is not None
    held_as = found[0]
    block, inputs, local_inputs = held_as.input_block, weight.param.shape[-1], weight.local_shape[-1]
    takes_whole_blocks = local_inputs == inputs or local_inputs % block == 0
    lies_in_one_block = inputs <= block or (block % local_inputs == 0 and inputs % block == 0)
    if not (takes_whole_blocks or lies_in_one_block):
        raise InputError(
            f"tp={weight.layout.tp} would cut the {inputs} quantised inputs of {path!r} inside their blocks of "
            f"{block}. Use a smaller tp, or load the model in bfloat16 and without FP8 matmuls."
        )
    return _SidePlacement(held_as.spec(weight.param)[path.rpartition(".")[2]], weight.layout, weight.rank)


def _fits(path: str, place: Placement, ranks: int) -> bool:
    def cuttable(part: Part) -> bool:
        return part.heads % ranks == 0 or ranks % part.heads == 0 if part.heads else part.size % ranks == 0

    # Key and value heads may be repeated, but the query heads must be divisible by the number of ranks.
    most = max(part.heads for part in place.parts)
    return all(map(cuttable, place.parts)) and not (path.endswith("weight") and most % ranks)


def _check_declared(layout: Layout, path: str, place: Placement, siblings: list[Placement]) -> None:
    """Refuse a leaf whose description shows that cutting it would change the result."""
    axes, dim, name = place.param.axes, place.split_dim or 0, path.rpartition(".")[2]
    uneven = len({part.heads for part in place.parts}) > 1 and dim
    if uneven or sum(axis in SPLIT_AXES for axis in axes) > 1:
        raise InputError(
            f"cannot split {path!r}: a leaf may have only one heads or mlp axis, and that must be its first axis if "
            "its parts have different numbers of heads"
        )
    if layout.tp == 1 and axes[dim] != "heads":
        return
    if name not in ("weight", "bias") and not is_adapter_path(path) and ("embed" in axes or dim):
        raise InputError(
            f"the mesh {layout} would cut the matrix {path!r}, and nothing would join the ranks' results. Store "
            'it as {"weight": ...} and apply it with F.linear, or name its heads or mlp axis None.'
        )
    # Outputs wider than what the next projection reads are several results in one, such as a gate and a value.
    inputs = [other.param.shape[-1] for other in siblings if other.param.axes[-1] == axes[dim]]
    widest = max((part.size for part in place.parts if not part.heads), default=0)
    if name == "weight" and dim < len(axes) - 1 and inputs and widest > max(inputs):
        raise InputError(
            f"the mesh {layout} would cut the {widest} outputs of {path!r} as one run, but the next projection reads "
            f"{max(inputs)}. List what it joins, as in parts=(F.Part('gate', n), F.Part('up', n)); or, if they "
            "alternate, give the F.Part its number of `heads`."
        )


def check(layout: Layout, spec: Tree) -> None:
    """Refuse a mesh that cannot cut this model, naming the sizes that can."""
    leaves = tree.paths(spec)
    places = place_all(without_side_leaves(leaves), layout, 0)
    split = {path: place for path, place in places.items() if place.parts and layout.batch.size > 1}
    heads = {path: place for path, place in split.items() if "heads" in place.param.axes}
    projections = defaultdict(list)  # by the dict that holds them
    for path, place in split.items():
        if path.endswith("weight") and len(place.param.shape) > 1:
            projections[tuple(path.split(".")[:-2])].append(place)
    for path, place in split.items():
        _check_declared(layout, path, place, projections[tuple(path.split(".")[:-2])])
    for name, ranks, cut in ("tp", layout.tp, split), ("sp x tp", layout.batch.size, heads):
        for path, place in cut.items():
            if not _fits(path, place, ranks):
                sizes = [n for n in range(1, 129) if all(_fits(*leaf, n) for leaf in cut.items())]
                counts = sorted({part.heads or part.size for part in place.parts}, reverse=True)
                unit = "heads" if place.parts[0].heads else "features"
                raise InputError(
                    f"the mesh {layout} cannot split the {' and '.join(map(str, counts))} {unit} of {path!r} over "
                    f"{ranks} ranks. For this model {name} can be one of {sizes}; give the other ranks to fsdp."
                )
    for path in (path for path in leaves if path not in places):
        place_beside(path, places[followed_weight(path)])  # refuses a cut inside a quantised block
    experts = math.gcd(*(place.param.shape[0] for place in places.values() if place.is_expert))
    if layout.ep > 1 and not experts:
        raise InputError(f"the mesh {layout} spreads experts, but this model has none. Leave ep out.")
    if experts % layout.ep:
        sizes = [size for size in divisors(experts) if size in layout.expert_sizes()]
        raise InputError(
            f"ep={layout.ep} does not divide the {experts} experts. On this mesh it can be one of {sizes}."
        )
