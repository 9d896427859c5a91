"""From parameters to the named tensors of a model folder, one leaf at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.ops.fp8 import BLOCK, dequantize, quantize
from ...functional.ops.linear import Params
from ...functional.ops.lora import is_adapted, low_rank_updates
from ...functional.ops.weight_formats import FP8, format_of, weight_entries
from ...models import fp8, stored_names
from ...models.lora import merged_weight
from ...models.projections import projections
from ...models.stored_names import Piece
from .dtypes import STORED, dtype_name, is_finite
from .source import Source
from .weight_files import ShardReader, Stored, model_headers

Named = Iterator[tuple[str, Tensor]]
Convert = Callable[[Params, tuple[slice, ...]], tuple[Tensor, ...]]
Fetch = Callable[[str, Any], Tensor]


class StoredTensors:
    """Iterates over what a folder should hold: the model's tensors, merged and cast, then those only its source has.

    `fetch(path, leaf)` gives a whole leaf. With no `dtype`, tensors take their source's, except that FP8 weights that
    were expanded, trained or adapted take 16 bits: quantising them again would round a small update away.
    """

    def __init__(
        self, config: models.Config, params: Params, source: Source, dtype: torch.dtype | None, fetch: Fetch, run: F.Run
    ) -> None:
        self._config = config
        self._source = source
        # transformers' multimodal classes look for the text model under another name.
        self._nests_text = config.vision is not None and not source.tensors
        self._fetch = fetch
        self._run = run
        self._leaves = F.tree.paths(params)
        self._projections = projections(params)
        self._spec: dict[str, F.Param] = F.tree.paths(models.spec(config))
        self._files = ShardReader()
        self._asked = None if dtype == fp8.DTYPE else dtype
        self._quantizes = dtype == fp8.DTYPE
        backbone = (held for path, held in self._projections.items() if not path.startswith("mtp."))
        as_held = FP8 in map(format_of, backbone) and not any(map(is_adapted, self._projections.values()))
        self.fp8 = self._quantizes or (dtype is None and as_held)
        self.dtype = self._asked or (source.dtype if source.folder else self._leaves["embed.weight"].dtype)
        if self._quantizes and not source.fp8 and self.dtype.itemsize > 2:
            self.dtype = self._asked = torch.bfloat16
        self.unquantized = ["lm_head"]  # the modules that an FP8 folder keeps wider; complete after iterating

    def __iter__(self) -> Named:
        for name, tensor in self._named():
            if tensor.ndim > 1 and tensor.dtype != fp8.DTYPE and not name.endswith("_scale_inv"):
                module = name.rpartition(".")[0]
                if module not in self.unquantized[-2:] and module != "lm_head":
                    self.unquantized.append(module)
            yield name, tensor

    def _named(self) -> Named:
        written: set[str] = set()
        for path, param in self._spec.items():
            owner = path.removesuffix(".weight")
            held = self._projections.get(owner)
            if held is None:
                whole = {"weight": self._fetch(path, self._leaves[path])}
            else:
                whole = F.tree.map_with_path(lambda key, leaf: self._fetch(f"{owner}.{key}", leaf), held)  # noqa: B023
            pieces = self._pieces(path, param)
            written.update(piece.name for piece in pieces)
            yield from self._leaf(whole, param, pieces, owner)
        yield from self._carried(written)

    def _pieces(self, path: str, param: F.Param) -> list[Piece]:
        # Newly quantised experts go apart, as in the published FP8 models: transformers ignores a fused one's scales.
        if self.fp8 and not self._source.fp8:
            return stored_names.pieces(path, param, fused=False, naming=self._source.naming)
        return self._source.pieces(path, param, may_fuse=not self.fp8)

    def _leaf(self, whole: Params, param: F.Param, pieces: list[Piece], owner: str) -> Named:
        plain = whole.keys() == {"weight"}
        low_rank_updates(whole)  # pieces cut from a misfit would look right
        for piece in pieces:
            name = stored_names.spellings(piece.name)[1] if self._nests_text else self._source.stored_name(piece.name)
            stored = self._source.tensors.get(piece.name)
            if self._writes_fp8(owner, whole, stored):
                yield from self._quantized(name, whole, piece)
                continue
            dtype = self._dtype_of(param, stored)
            values = _by_expert(whole, piece, lambda part, box: (_values(part, box, self._run).to(dtype),))[0]  # noqa: B023
            if not is_finite(values):
                raise F.InputError(f"{name} has values that are not finite in {dtype_name(dtype)}; nothing was saved")
            if plain and stored and self._is_rounded_source(stored, values, whole["weight"].dtype):
                values = self._read(stored).clone()
            yield name, values
            if (
                piece.name == stored_names.EMBEDDING
                and self._config.tied_head
                and stored_names.HEAD in self._source.tensors
            ):
                yield self._source.stored_name(stored_names.HEAD), values.clone()

    def _writes_fp8(self, owner: str, whole: Params, stored: Stored | None) -> bool:
        if not self.fp8 or owner not in self._projections:
            return False
        if not self._quantizes:
            return format_of(whole) is FP8
        if stored and self._source.fp8:
            return STORED[stored.dtype] == fp8.DTYPE and owner != "embed"
        return format_of(whole) is FP8 or fp8.worth_quantizing(owner, self._spec[f"{owner}.weight"])

    def _dtype_of(self, param: F.Param, stored: Stored | None) -> torch.dtype:
        original = STORED[stored.dtype] if stored and STORED[stored.dtype] != fp8.DTYPE else None
        if param.dtype is not None and (self._asked is None or self._asked.itemsize < param.dtype.itemsize):
            return original or param.dtype
        return self._asked or original or self.dtype

    def _is_rounded_source(self, stored: Stored, values: Tensor, held: torch.dtype) -> bool:
        """Whether `values` are just the source's, rounded on loading. If so, the source's are written instead."""
        exact = torch.promote_types(held, values.dtype) == held
        if exact or (STORED[stored.dtype], stored.shape) != (values.dtype, values.shape):
            return False
        return self._moved(stored) is not None and torch.equal(self._read(stored).to(held).to(values.dtype), values)

    def _quantized(self, name: str, whole: Params, piece: Piece) -> Named:
        codes, scales = _by_expert(whole, piece, partial(_codes_and_scales, run=self._run))
        if not scales.isfinite().all():
            raise F.InputError(f"{name} has values that are not finite; nothing was saved")
        stored = self._source.tensors.get(stored_names.scale_name(piece.name))
        narrow = scales.to(STORED[stored.dtype]) if stored else scales
        yield name, codes.view(fp8.DTYPE)
        yield stored_names.scale_name(name), narrow if torch.equal(narrow.float(), scales) else scales

    def _carried(self, written: set[str]) -> Named:
        """The source's encoders and MTP heads that the parameters lack, and its unknown tensors, byte for byte."""
        tensors = self._source.tensors
        for name, stored in tensors.items():
            weight = name.removesuffix("_scale_inv")  # a scale shares the fate of its weight
            ours = stored_names.in_backbone(name) or (stored_names.in_mtp(name) and self._config.mtp_blocks)
            if weight in written or (ours and not name.endswith("inv_freq")):
                continue
            scale = tensors.get(stored_names.scale_name(name))
            if scale and not self.fp8:
                yield stored.name, self._expanded(stored, scale)
            elif self.fp8 or weight == name or weight not in tensors:
                yield stored.name, self._read(stored).clone()

    @cached_property
    def _on_disk(self) -> dict[str, Stored]:
        try:
            return model_headers(self._source.folder) if self._source.folder else {}
        except (F.InputError, OSError):  # it matters only if a tensor is needed, and `_read` then names that
            return {}

    def _moved(self, stored: Stored) -> Stored | None:
        """Where a tensor of the source is now: a save over the source may have put it in another file."""
        now = self._on_disk.get(stored.name)
        return now if now and (now.dtype, now.shape) == (stored.dtype, stored.shape) else None

    def _read(self, stored: Stored) -> Tensor:
        if (now := self._moved(stored)) is None:
            raise F.InputError(
                f"{stored.name!r} is copied from {self._source.folder}, which no longer holds it. Restore that folder."
            )
        return self._files.read(now)

    def _expanded(self, stored: Stored, scale: Stored) -> Tensor:
        blocks = (*stored.shape[:-2], *(-(-size // BLOCK) for size in stored.shape[-2:]))
        if STORED.get(stored.dtype) != fp8.DTYPE or len(blocks) < 2 or scale.shape != blocks:
            raise F.InputError(f"{scale.name} in {scale.file} is not the block scale of an FP8 {stored.name}")
        by_row = self._read(scale).float().repeat_interleave(BLOCK, -2)[..., : stored.shape[-2], :]
        return dequantize(self._read(stored), by_row, self.dtype)


def _by_expert(whole: Params, piece: Piece, convert: Convert) -> list[Tensor]:
    """`convert` a piece into new tensors on the CPU. Experts go one at a time, which keeps float32 copies small."""

    def converted(projection: Params, box: tuple[slice, ...]) -> list[Tensor]:
        if len(box) < 3:
            return [result.to("cpu", copy=True) for result in convert(projection, box)]
        experts = (F.tree.map(itemgetter(expert), projection) for expert in range(box[0].start, box[0].stop))
        columns = zip(*(converted(expert, box[1:]) for expert in experts), strict=True)
        return [torch.stack(column) if len(piece.shape) > 2 else column[0] for column in columns]

    values, *scales = converted(whole, piece.slices)
    return [tensor.contiguous() for tensor in (values.reshape(piece.shape), *scales)]


def _within(projection: Params, rows: slice) -> Params:
    """The projection that some whole parts of a joined one make up."""
    part: Params = F.tree.map(lambda leaf: leaf[rows], weight_entries(projection))
    for name, pair in projection.get("lora", {}).items():
        start = pair["spec"].start
        low, high = max(start, rows.start), min(start + len(pair["b"]), rows.stop)
        if low < high:
            spec = type(pair["spec"])(low - rows.start, pair["spec"].scale)
            part.setdefault("lora", {})[name] = {
                "a": pair["a"],
                "b": pair["b"][low - start : high - start],
                "spec": spec,
            }
    return part


def _values(projection: Params, box: tuple[slice, ...], run: F.Run) -> Tensor:
    part = _within(projection, box[0])
    return part["weight"] if part.keys() == {"weight"} else merged_weight(part, run)


def _codes_and_scales(projection: Params, box: tuple[slice, ...], run: F.Run) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and one scale a block. Weights that are FP8 already, in these blocks, keep their bytes."""
    part = _within(projection, box[0])
    if format_of(part) is FP8 and not is_adapted(part) and _is_constant_within_blocks(part["scale"]):
        return part["weight"].view(torch.uint8), part["scale"][::BLOCK]
    values = merged_weight(part, run)
    codes, scales = quantize(values.cpu() if values.device.type == "npu" else values)
    scales = scales if is_finite(values) else scales * torch.nan
    return codes.view(torch.uint8), scales[::BLOCK]


def _is_constant_within_blocks(scales: Tensor) -> bool:
    """Whether every `BLOCK` rows share their scales, as a file requires. In memory each row has its own."""
    return scales[::BLOCK].repeat_interleave(BLOCK, 0)[: len(scales)].equal(scales)
