"""Checksums in the header of a safetensors file, where other programs pass over them.

A program that edits the weights may well copy the header's metadata, and with it checksums that no longer hold. They
therefore count only if the header ends in more spaces than the safetensors library pads it with. The format allows
those, and saving the file again drops them.
"""

import json
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from ...functional import InputError
from ..system.checksums import THREADS, json_checksum
from ..system.files import check_version

PIECE_BYTES = 2 << 20  # tensors are hashed in pieces, so that a rank checks little more than its shard
_OF_TENSORS = "deltafold_tensor_checksums"  # the tensors' in order of name, parted by spaces; their pieces' by commas
_OF_HEADER = "deltafold_header_checksum"
_VERSION_KEY, _VERSION = "deltafold_checksums_version", 1
_PADDING = 16
_METADATA = "__metadata__"


def save_with_checksums(path: Path, tensors: Mapping[str, Tensor]) -> None:
    pieces = [_pieces(tensors[name].detach().cpu()) for name in sorted(tensors)]
    hashes = iter(_hashes([piece for of_tensor in pieces for piece in of_tensor]))
    of_tensors = " ".join(",".join(next(hashes) for _ in of_tensor) for of_tensor in pieces)
    room = json_checksum(None) + " " * _PADDING
    metadata = {"format": "pt", _VERSION_KEY: str(_VERSION), _OF_TENSORS: of_tensors}
    save_file(dict(tensors), path, metadata=metadata | {_OF_HEADER: room})

    spelled = _spelled_header(path)
    header = json.loads(spelled)
    header[_METADATA] = metadata | {_OF_HEADER: _header_checksum(header)}
    with path.open("r+b") as file:
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(len(spelled)))


class TensorChecksums:
    """Those of a file that the library has opened, if it has any that count. A damaged header is refused."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unchecked: dict[str, dict[int, str]] = {}
        spelled = _spelled_header(path)
        if not (spelled.endswith(b" " * _PADDING) and b'"deltafold_' in spelled):
            return
        header = json.loads(spelled)
        metadata = header.get(_METADATA) or {}
        if metadata.get(_OF_HEADER) != _header_checksum(header):
            if re.fullmatch("[1-9][0-9]{0,8}", version := metadata.get(_VERSION_KEY, "")):
                check_version({"version": int(version)}, path, _VERSION)  # a newer release may hash in another way
            raise self._damage("its header")
        for name, hashes in zip(sorted(header.keys() - {_METADATA}), metadata[_OF_TENSORS].split(" "), strict=False):
            self._unchecked[name] = dict(enumerate(hashes.split(","))) if hashes else {}

    def check(self, file: Any, name: str, rows: slice) -> None:
        """Check the pieces of a tensor that hold these `rows`, each only once."""
        if not (unchecked := self._unchecked.get(name)):
            return
        tensor = file.get_tensor(name)  # a view of the mapped file
        count = len(tensor) if tensor.ndim else 1
        start, stop = (row * (tensor.nbytes // count) for row in rows.indices(count)[:2])
        numbers = [number for number in range(start // PIECE_BYTES, -(-stop // PIECE_BYTES)) if number in unchecked]
        pieces = _pieces(tensor)
        if _hashes([pieces[number] for number in numbers]) != [unchecked[number] for number in numbers]:
            raise self._damage(repr(name))
        for number in numbers:
            del unchecked[number]

    def _damage(self, part: str) -> InputError:
        return InputError(
            f"{self._path} is damaged: the checksum does not match for {part}. Copy the file again. If you changed it "
            "in place on purpose, load and save it with the safetensors library, which drops the check."
        )


def _spelled_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(int.from_bytes(file.read(8), "little"))


def _header_checksum(header: Mapping[str, Any]) -> str:
    """Covers the tensors' entries and checksums. Other metadata is the user's to change."""
    entries = {name: entry for name, entry in header.items() if name != _METADATA}
    return json_checksum([entries, (header.get(_METADATA) or {}).get(_OF_TENSORS)])


def _pieces(tensor: Tensor) -> list[np.ndarray]:
    content = tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0)
    return [content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES)]


def _hashes(pieces: list[Any]) -> list[str]:
    if len(pieces) < 4:  # not worth starting threads for
        return list(map(xxh3_64_hexdigest, pieces))
    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as threads:
        return list(threads.map(xxh3_64_hexdigest, pieces))
