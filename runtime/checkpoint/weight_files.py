"""The safetensors files of a folder: read any part of any tensor, and write tensors as they come."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...functional import InputError
from ..system.files import read_json, write_json
from .weight_checksums import TensorChecksums, save_with_checksums

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")
MAX_INDEX_BYTES = 128 << 20
SHARD_BYTES = 2 << 30
OPEN_FILES = 2  # a mapped file's pages count as the process's memory for as long as it is open


class Stored(NamedTuple):
    """A tensor's entry in its file's header."""

    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]


def read_index(folder: Path) -> dict[str, str] | None:
    """The file of each tensor, if the weights are sharded. As in transformers, a single file comes first."""
    path = folder / INDEX
    if (folder / SINGLE).is_file() or not path.exists():
        return None
    files = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
        raise InputError(f"{path} needs a weight_map from tensor names to file names")
    for file in set(files.values()):
        parts = PurePosixPath(file.replace("\\", "/")).parts
        if not parts or parts[0].startswith("/") or ".." in parts or not file.isprintable() or len(file) > 255:
            raise InputError(f"{path} points to {reprlib.repr(file)}, which is not a file inside its folder")
    return files


def model_headers(folder: Path) -> dict[str, Stored]:
    """Every tensor of a model folder, by its stored name."""
    index = read_index(folder)
    if index is None:
        others = sorted(path.name for path in folder.iterdir() if path.name.endswith(WEIGHT_SUFFIXES))
        if others and SINGLE not in others:
            raise InputError(
                f"{folder} has neither {SINGLE} nor {INDEX}, only {others[0]}. "
                "Weights are read from safetensors alone, and shards need their index."
            )
        return header(folder / SINGLE)
    found: dict[str, Stored] = {}
    for file in sorted(set(index.values())):
        found |= {name: entry for name, entry in header(folder / file).items() if index.get(name, file) == file}
    if missing := [name for name in index if name not in found]:
        raise InputError(f"{folder / INDEX} puts {missing[0]!r} in {index[missing[0]]}, which does not hold it")
    return found


def header(path: Path) -> dict[str, Stored]:
    file = _open(path)
    TensorChecksums(path)  # checks the header
    entries = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {name: Stored(name, path, entry.get_dtype(), tuple(entry.get_shape())) for name, entry in entries.items()}


def _open(path: Path) -> Any:
    try:
        if not path.is_file():
            raise InputError(f"the weight file {path} is missing. Download or copy it again.")
        with path.open("rb") as file:
            if file.read(24).startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        return safe_open(path, "pt")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({str(error)[:200]}). Download or copy it again.") from None


class ShardReader:
    """Opens files as their tensors are asked for, and checks what it reads if the file has checksums.

    Results may be views of a mapped file: copy what is kept.
    """

    def __init__(self) -> None:
        self._files: dict[Path, tuple[Any, TensorChecksums]] = {}

    def read(self, stored: Stored, index: tuple[slice, ...] | None = None) -> Tensor:
        opened = self._files.pop(stored.file, None) or (_open(stored.file), TensorChecksums(stored.file))
        file, checksums = self._files[stored.file] = opened
        if len(self._files) > OPEN_FILES:
            del self._files[next(iter(self._files))]
        try:
            entry = file.get_slice(stored.name)
            if (entry.get_dtype(), tuple(entry.get_shape())) != (stored.dtype, stored.shape):
                raise InputError(f"{stored.name!r} in {stored.file} has changed since the model was opened")
            checksums.check(file, stored.name, index[0] if index else slice(None))
            return file.get_tensor(stored.name) if index is None else entry[index]
        except SafetensorError as error:
            raise InputError(f"cannot read {stored.name!r} from {stored.file}: {error}") from None


def write_file(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_with_checksums(path, tensors)
    path.chmod(mode)  # the library's temporary file is private to its owner


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write tensors that share no memory, holding one shard of them at a time."""
    contents = []
    total = 0
    for number, shard in enumerate(_grouped(tensors)):
        write_file(folder / f"{number}.shard", shard)
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0.shard").rename(folder / SINGLE)
        return
    index: dict[str, str] = {}
    for number, held in enumerate(contents):
        file = f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / f"{number}.shard").rename(folder / file)
        index |= dict.fromkeys(held, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": index})


def _grouped(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
