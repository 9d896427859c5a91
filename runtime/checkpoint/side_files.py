"""What a saved model holds beside its weights and config: files from its source, and a model card of its own."""

import logging
import re
import shutil
from pathlib import Path

import yaml

from ...functional import InputError
from ..system.files import read_bytes
from . import modelscope
from .source import CONFIG, Source
from .weight_files import WEIGHT_SUFFIXES

log = logging.getLogger("deltafold")

CARD = "README.md"
FROM_ADAPTER = ("decision_config.json", "training_cases.json")
MAX_SIDE_FILE_BYTES = 256 << 20
_LICENCE_KEYS = ("license", "license_name", "license_link")


def copy_side_files(source: Source, folder: Path) -> None:
    """Copy generation and preprocessor settings, licences and the like. The source's card describes another model."""
    if source.folder is not None and source.folder.is_dir():
        _copy_top_level(source.folder, folder)
        weight_files = {stored.file for stored in source.tensors.values()}
        for path in sorted(set(source.folder.glob("*.safetensors")) - weight_files):
            log.warning("%s is not among the model's weight files, and was not copied", path)
    elif source.folder is not None:
        log.warning("%s is gone, so its side files are not in the saved model", source.folder)
    for name in FROM_ADAPTER:
        if source.adapter_folder is not None and (source.adapter_folder / name).is_file():
            shutil.copyfile(source.adapter_folder / name, folder / name)


def _copy_top_level(source: Path, folder: Path) -> None:
    # The hub's cache links each file of a snapshot to a blob two levels up.
    homes = (source.resolve(), source.resolve().parent.parent / "blobs")
    for path in sorted(source.iterdir()):
        if path.name.startswith((".", "adapter_")) or path.name.endswith((*WEIGHT_SUFFIXES, ".index.json")):
            continue
        if not path.is_file() or path.name in (CONFIG, CARD):
            continue
        if path.stat().st_size > MAX_SIDE_FILE_BYTES:
            log.warning("%s is larger than %d MiB, and was not copied", path, MAX_SIDE_FILE_BYTES >> 20)
        elif not any(path.resolve().is_relative_to(home) for home in homes):
            log.warning("%s links to a file outside its folder, and was not copied", path)
        else:
            shutil.copyfile(path, folder / path.name)


def has_card(source: Source) -> bool:
    return source.folder is not None and (source.folder / CARD).is_file()


def model_card(source: Source, facts: dict[str, str], library: str) -> str:
    """A short card: where the model came from, `facts` about it, and its source's licence.

    A local source is named by its folder alone, since a card gets published and a path may be private.
    """
    inherited = _card_metadata(source.folder / CARD) if source.folder and has_card(source) else {}
    metadata = {"library_name": library, **{key: inherited[key] for key in _LICENCE_KEYS if key in inherited}}
    origin = {}
    if source.repository is not None:
        metadata["base_model"] = source.repository.removeprefix(modelscope.PREFIX)
        origin["Made from"] = f"{_code(source.repository)} at revision {_code(str(source.revision))}"
    elif source.folder is not None:
        origin["Made from"] = f"the folder {_code(source.folder.name)}"
        if "base_model" in inherited:
            metadata["base_model"] = inherited["base_model"]
    else:
        origin["Made from"] = "random weights"
    if source.trained:
        origin["Trained up to"] = _code(source.weight_folders[-1].name)
    lines = [
        *("---", yaml.safe_dump(metadata, sort_keys=False).strip(), "---", ""),
        *("# Model card", ""),
        *("This model was saved by deltafold. The card and the scores of its source need not hold for it.", ""),
        *(f"- {name}: {value}" for name, value in (origin | facts).items()),
    ]
    return "\n".join(lines) + "\n"


def _card_metadata(path: Path) -> dict[str, str]:
    """The entries of a card's YAML header that are text."""
    try:
        header = re.match(r"\s*---\r?\n(.*?)\n---", read_bytes(path).decode("utf-8-sig", "replace"), re.DOTALL)
        entries = yaml.safe_load(header[1]) if header else None
    except (InputError, yaml.YAMLError, ValueError, RecursionError):
        log.warning("the header of %s cannot be read, so the new model card names no licence", path)
        return {}
    return {key: value for key, value in entries.items() if isinstance(value, str)} if isinstance(entries, dict) else {}


def _code(name: str) -> str:
    """A name as a Markdown code span, which nothing in the name can end."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
