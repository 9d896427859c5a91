"""Evidence that a decision run changed the language model's adapter, and nothing else."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree

_BLOCK = 1 << 24  # elements


def audit_trainable(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """`models.lora.audit` of the leaves with these paths and shapes, which must lie in blocks or the tower."""
    found = models.lora.audit({path: torch.empty(shape, device="meta") for path, shape in shapes.items()})
    if outside := [path for path in found["tensors"] if not path.startswith(("layers.", "vision."))]:
        raise F.InputError(
            f"{outside[0]} would train, but decisions tune only the language model's blocks. Change --lora-targets"
        )
    return found


def checksums(frozen: Tree) -> dict[str, str]:
    """A checksum of each leaf's bits. It is summed on the leaf's device, so that the weights need not leave it."""
    return {path: _checksum(leaf) for path, leaf in F.tree.paths(frozen).items()}


def require_unchanged(before: dict[str, str], frozen: Tree) -> None:
    after = checksums(frozen)
    if changed := [path for path in before | after if before.get(path) != after.get(path)]:
        raise RuntimeError(
            f"{len(changed)} frozen weights changed in training, first {changed[0]}: discard the adapter"
        )


def _checksum(leaf: Tensor) -> str:
    words = leaf.reshape(-1).view(torch.int8 if leaf.element_size() == 1 else torch.int16)
    # Odd factors are invertible modulo 2 ** 32, so no change of a single word leaves the sum as it was.
    factors = 2 * torch.arange(min(len(words), _BLOCK), dtype=torch.int32, device=leaf.device) + 1
    sums = [(block * factors[: len(block)]).sum(dtype=torch.int32) for block in words.split(_BLOCK)]
    return hashlib.sha256(repr(torch.stack(sums).tolist()).encode()).hexdigest()
