"""A source's parameters, one leaf or part of a leaf at a time, so that nobody need hold the whole model."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import product

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.ops.fp8 import BLOCK, dequantize, quantize
from ...functional.ops.weight_formats import side_leaf
from ...models import fp8, stored_names
from ...models.encoder_configs import is_encoder_path
from ...models.projections import projections
from ...models.stored_names import Piece
from .dtypes import STORED, is_finite
from .source import CONFIG, Source
from .trained import read_leaf
from .weight_files import ShardReader, Stored

Ranges = Sequence[tuple[int, int]] | None
Box = tuple[slice, ...]

FP8_MODES = ("keep", "expand", "quantize")
FOR_MATMUL = "matmul"  # a further mode: `keep`, or for a 16-bit model what `models.fp8.quantize` does `for_matmul`


class LeafReader:
    """Checks every name, shape and dtype up front, and then reads on demand. A preset's leaves are drawn from `seed`.

    `spec` is the abstract tree that it gives, with a `scale` beside each weight that comes as FP8.
    """

    def __init__(self, source: Source, dtype: torch.dtype | None, fp8_mode: str = "keep", seed: int = 0) -> None:
        self._source = source
        self._dtype = dtype
        self._seed = seed
        self._files = ShardReader()
        self._fresh_scales: dict[tuple[str, str], Tensor] = {}  # from quantising a weight, until its scale is read
        plain = models.spec(source.config)
        self._plain: dict[str, F.Param] = F.tree.paths(plain)
        self._pieces = self._checked_pieces()
        self._quantize = partial(quantize, power_of_two=fp8_mode == FOR_MATMUL)
        if fp8_mode in ("quantize", FOR_MATMUL) and not source.fp8:
            in_fp8 = fp8.chosen_on_loading(source.config, fp8_mode == FOR_MATMUL)
        else:
            in_fp8 = set(filter(self._is_held_in_fp8, projections(plain)))
        self.spec = fp8.spec(source.config, set() if fp8_mode == "expand" else in_fp8)
        self._params: dict[str, F.Param] = F.tree.paths(self.spec)

    def dtype(self, path: str) -> torch.dtype:
        param = self._params[path]
        common = self._dtype or self._source.dtype
        if param.dtype is not None:
            return param.dtype
        stored = self._stored(self._pieces[path][0])
        if self._dtype is None and stored and len(param.shape) == 1:
            return torch.promote_types(STORED[stored.dtype], common)
        return common

    def read(self, path: str, *ranges: Ranges) -> Tensor:
        """The leaf at `path`, on the CPU.

        `ranges` give, for each leading axis, the `(start, stop)` runs to read and join; None takes the whole axis.
        """
        shape = self._params[path].shape
        dtype = self.dtype(path)
        runs = [(ranges[axis] if axis < len(ranges) else None) or [(0, size)] for axis, size in enumerate(shape)]
        if any(not 0 <= a <= b <= size for axis, size in zip(runs, shape, strict=True) for a, b in axis):
            raise F.InputError(f"the ranges {ranges} do not fit {path}, of shape {list(shape)}")
        out = torch.empty([sum(stop - start for start, stop in axis) for axis in runs], dtype=dtype)
        follows = None if path in self._plain else side_leaf(path)
        is_scale = follows is not None
        weight = follows[1] if follows else path
        for piece in self._pieces[weight]:
            box = (*piece.box[:-1], range(shape[-1])) if is_scale else piece.box
            converts = is_scale or dtype == fp8.DTYPE or self._is_fp8(piece)
            for target, local in _overlaps(runs, box, one_expert_at_a_time=converts and len(shape) == 3):
                if is_scale:
                    out[target] = self._scales(weight, piece, local)
                elif dtype == fp8.DTYPE:
                    out.view(torch.uint8)[target] = self._codes(weight, piece, local).view(torch.uint8)
                else:
                    out[target] = self._values(weight, piece, local)
        if dtype == torch.float16 and not is_finite(out):
            raise F.InputError(f"{path} has values that float16 cannot hold. Load it as bfloat16 or float32.")
        return out

    def _values(self, path: str, piece: Piece, box: Box) -> Tensor:
        if not self._is_fp8(piece):
            return self._raw(path, piece, box)
        blocks, inner = _whole_blocks(piece, box)
        return dequantize(self._raw(path, piece, blocks), self._stored_scales(piece, blocks), torch.float32)[inner]

    def _codes(self, path: str, piece: Piece, box: Box) -> Tensor:
        if self._is_fp8(piece):
            return self._raw(path, piece, box)
        blocks, inner = _whole_blocks(piece, box)
        codes, self._fresh_scales[piece.name, repr(blocks)] = self._quantize(self._raw(path, piece, blocks))
        return codes[inner]

    def _scales(self, path: str, piece: Piece, box: Box) -> Tensor:
        blocks, inner = _whole_blocks(piece, (*box[:-1], slice(box[-1].start * BLOCK, box[-1].stop * BLOCK)))
        if self._is_fp8(piece):
            return self._stored_scales(piece, blocks)[inner[:-1]]
        scales = self._fresh_scales.pop((piece.name, repr(blocks)), None)
        return (self._quantize(self._raw(path, piece, blocks))[1] if scales is None else scales)[inner[:-1]]

    def _raw(self, path: str, piece: Piece, box: Box) -> Tensor:
        """A part of a piece as it is stored, with the axes of its leaf."""
        if stored := self._stored(piece):
            if len(box) == 2 < len(piece.shape) and stored_names.encoder_of(piece.name):  # a convolution's weight
                return self._files.read(stored, box[:1]).flatten(1)[:, box[1]]
            index = box[-len(piece.shape) :] if len(box) >= len(piece.shape) else (box[0], slice(None), box[1])
            return self._files.read(stored, index).reshape([part.stop - part.start for part in box])
        first, *rest = (slice(s.start + b.start, s.start + b.stop) for s, b in zip(piece.box, box, strict=True))
        drawn = self._plain[path].draw(self._seed, path, first.start, first.stop, self._dtype or torch.float32)
        return drawn[(slice(None), *rest)]

    def _stored_scales(self, piece: Piece, blocks: Box) -> Tensor:
        """The scales of whole `blocks`, repeated for each row."""
        stored = self._source.tensors[stored_names.scale_name(self._stored_as(piece))]
        index = (*blocks[:-2], *(slice(part.start // BLOCK, -(-part.stop // BLOCK)) for part in blocks[-2:]))
        scales = self._files.read(stored, index[-len(piece.shape) :]).float()
        if not scales.isfinite().all():
            raise F.InputError(f"{stored.name} in {stored.file} holds scales that are not finite")
        by_row = scales.repeat_interleave(BLOCK, -2)[..., : blocks[-2].stop - blocks[-2].start, :]
        return by_row if by_row.ndim == len(blocks) else by_row[None]

    def _stored_as(self, piece: Piece) -> str:
        return piece.name if piece.name in self._source.tensors else stored_names.shared_with_first_head(piece.name)

    def _stored(self, piece: Piece) -> Stored | None:
        return self._source.tensors.get(self._stored_as(piece)) if self._source.tensors else None

    def _is_fp8(self, piece: Piece) -> bool:
        stored = self._stored(piece)
        return stored is not None and STORED.get(stored.dtype) == fp8.DTYPE

    def _is_held_in_fp8(self, projection: str) -> bool:
        return fp8.quantizable(projection) and all(map(self._is_fp8, self._pieces[f"{projection}.weight"]))

    def _checked_pieces(self) -> dict[str, list[Piece]]:
        source = self._source
        found = {}
        used = {stored_names.HEAD}
        for path, param in self._plain.items():
            found[path] = source.pieces(path, param)
            for piece in found[path] if source.folder else ():
                used.update(self._check(piece))
        for name, stored in source.tensors.items():
            if (
                (stored_names.in_backbone(name) or stored_names.in_mtp(name))
                and name not in used
                and not name.endswith("inv_freq")
            ):
                raise F.InputError(
                    f"{stored.file} holds {stored.name!r}, which has no place in the model that {CONFIG} describes"
                )
        return found

    def _check(self, piece: Piece) -> list[str]:
        """The names of the tensors that store `piece`, once they are known to fit it."""
        name = self._stored_as(piece)
        self._require(name, piece.shape)
        if not self._is_fp8(piece):
            return [name]
        if len(piece.shape) < 2 or len(piece.shape) > len(piece.box):
            raise F.InputError(f"{self._source.stored_name(name)} is stored in FP8, which only projections can be")
        blocks = (*piece.shape[:-2], *(-(-size // BLOCK) for size in piece.shape[-2:]))
        self._require(stored_names.scale_name(name), blocks)
        return [name, stored_names.scale_name(name)]

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        source = self._source
        if (stored := source.tensors.get(name)) is None:
            raise F.InputError(f"{source.folder} lacks the tensor {source.stored_name(name)}, of shape {list(shape)}")
        if stored.shape != shape:
            raise F.InputError(
                f"{stored.name} in {stored.file} has the shape {list(stored.shape)}, but {CONFIG} implies {list(shape)}"
            )
        if stored.dtype not in STORED:
            raise F.InputError(f"{stored.name} in {stored.file} is {stored.dtype}; weights can be {', '.join(STORED)}")


def open_reader(source: Source, dtype: torch.dtype | None, fp8_mode: str, seed: int) -> LeafReader:
    reader = _TrainedReader if source.trained else LeafReader
    return reader(source, dtype, fp8_mode, seed if source.seed is None else source.seed)


class _TrainedReader(LeafReader):
    def __init__(self, source: Source, dtype: torch.dtype | None, fp8_mode: str, seed: int) -> None:
        spec = F.tree.paths(models.spec(source.config))
        trained = {path: state for path, state in source.trained.items() if path in spec or not is_encoder_path(path)}
        for path, state in trained.items():
            if path not in spec or tuple(state.tensors[f"params.{path}"].size) != spec[path].shape:
                raise F.InputError(f"{state.folder} holds {path}, which does not fit the model that it began with")
        self._trained_pieces = {piece.name for path in trained for piece in source.pieces(path, spec[path])}
        self._leaf: Callable[[str], Tensor] = lru_cache(1)(lambda path: read_leaf(source.trained[path], path))
        super().__init__(source, dtype, fp8_mode, seed)

    def _raw(self, path: str, piece: Piece, box: Box) -> Tensor:
        if piece.name not in self._trained_pieces:
            return super()._raw(path, piece, box)
        return self._leaf(path)[piece.slices][box]

    def _is_fp8(self, piece: Piece) -> bool:
        return piece.name not in self._trained_pieces and super()._is_fp8(piece)

    def _check(self, piece: Piece) -> list[str]:
        if piece.name not in self._trained_pieces:
            return super()._check(piece)
        return [piece.name, stored_names.scale_name(piece.name)]


def _overlaps(
    runs: Sequence[Sequence[tuple[int, int]]], box: tuple[range, ...], one_expert_at_a_time: bool
) -> Iterator[tuple[Box, Box]]:
    """Where the wanted `runs` meet a piece's `box`: each meeting's place in the result, and in the piece."""
    axes = []
    for axis, (wanted, span) in enumerate(zip(runs, box, strict=True)):
        meetings = []
        offset = 0
        for start, stop in wanted:
            low, high = max(start, span.start), min(stop, span.stop)
            step = 1 if one_expert_at_a_time and axis == 0 else max(1, high - low)
            for first in range(low, high, step):
                in_result = offset + first - start
                in_piece = first - span.start
                meetings.append((slice(in_result, in_result + step), slice(in_piece, in_piece + step)))
            offset += stop - start
        axes.append(meetings)
    for meeting in product(*axes):
        yield tuple(target for target, _ in meeting), tuple(local for _, local in meeting)


def _whole_blocks(piece: Piece, box: Box) -> tuple[Box, Box]:
    """`box` widened to the FP8 blocks that it touches, and its place inside them."""
    outer = [
        slice(part.start // BLOCK * BLOCK, min(-(-part.stop // BLOCK) * BLOCK, size))
        for part, size in zip(box[-2:], piece.shape[-2:], strict=True)
    ]
    inner = [slice(b.start - o.start, b.stop - o.start) for b, o in zip(box[-2:], outer, strict=True)]
    return (*box[:-2], *outer), (*(slice(None) for _ in box[:-2]), *inner)
