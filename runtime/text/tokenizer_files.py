"""What a Hugging Face folder's files say about its special tokens, its stop tokens and its chat template."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from ...functional.core.errors import InputError
from ..system.files import parse_json, read_bytes, read_json, write_json

MAX_FILE_BYTES = 256 << 20
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_GENERATION_CONFIG = "generation_config.json"
_SETTINGS = ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json")  # a later one overrides
_VOCABULARY = ("tokenizer.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model")


def read_files(folder: Path) -> dict[str, bytes]:
    names = (*_VOCABULARY, *_SETTINGS, TEMPLATE, TOOL_TEMPLATE)
    return {name: read_bytes(folder / name, MAX_FILE_BYTES) for name in names if (folder / name).is_file()}


def merged_settings(files: Mapping[str, bytes], folder: Path) -> dict[str, Any]:
    settings = {}
    for name in _SETTINGS:
        settings.update(parse_json(files.get(name, b"{}"), folder / name))
    return settings


def own_class(settings: dict[str, Any]) -> str | None:
    """The tokenizer class that the folder's own code defines, if transformers would run one."""
    classes = settings.get("auto_map")
    if isinstance(classes, dict):
        classes = classes.get("AutoTokenizer")
    named = settings.get("tokenizer_class")
    listed = [
        *(classes if isinstance(classes, list) else [classes]),
        named if str(named).startswith("InternS") else None,
    ]
    return next((name[:200] for name in listed if isinstance(name, str)), None)


def named_tokens(settings: dict[str, Any], folder: Path) -> dict[str, str]:
    """`eos_token` and the like."""
    entries = {name: entry for name, entry in settings.items() if name.endswith("_token") and entry}
    return {name: _content(entry, folder) for name, entry in entries.items() if isinstance(entry, str | dict)}


def _content(entry: Any, folder: Path) -> str:
    content = entry.get("content") if isinstance(entry, dict) else entry
    if not isinstance(content, str):
        raise InputError(f"{folder / 'tokenizer_config.json'} has a malformed token: {json.dumps(entry)[:100]}")
    return content


def register_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    """Add the tokens that only tokenizer_config.json lists, as transformers does."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    try:
        for _, entry in sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
            if entry["content"] not in known:
                flags = {flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry}
                backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
                known.add(entry["content"])
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        entries = list(extra.values() if isinstance(extra, dict) else extra)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise InputError(f"{folder / 'tokenizer_config.json'} has a malformed token: {error}") from None
    listed = [*named_tokens(settings, folder).values(), *(_content(entry, folder) for entry in entries)]
    backend.add_special_tokens([token for token in listed if token not in known])


def template_sources(files: Mapping[str, bytes], settings: dict[str, Any], folder: Path) -> dict[str, str]:
    """Jinja text under "default" and perhaps "tool_use". As in transformers, a Jinja file comes before any JSON."""
    sources = {}
    if TEMPLATE in files:
        for name, file in ("default", TEMPLATE), ("tool_use", TOOL_TEMPLATE):
            try:
                if file in files:
                    sources[name] = files[file].decode("utf-8-sig")
            except UnicodeError:
                raise InputError(f"{folder / file} is not UTF-8 text. Save it as UTF-8") from None
        return sources
    if (listed := _listed_templates(settings.get("chat_template"))) is None:
        raise InputError(f"{folder / 'tokenizer_config.json'} has a malformed chat_template")
    return listed


def _listed_templates(value: Any) -> dict[str, str] | None:
    """The templates of a JSON file's `chat_template`, or None if it is malformed."""
    entries = [{"name": "default", "template": value}] if value and isinstance(value, str) else value or []
    if not isinstance(entries, list):
        return None
    if not all(isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in entries):
        return None
    return {entry["name"]: entry["template"] for entry in entries if entry.get("name") in ("default", "tool_use")}


def keep_one_template(folder: Path, templates: dict[str, str]) -> None:
    """Take every other template out of the folder's files, since each program looks in another of them first."""
    if "default" not in templates:
        return
    for path in (folder / name for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json")):
        settings = read_json(path, MAX_FILE_BYTES) if path.is_file() else {}
        if settings.get("chat_template") and _listed_templates(settings.pop("chat_template")) != templates:
            if path.name == "chat_template.json":
                path.unlink()
            else:
                write_json(path, settings)
    for name, path in ("default", folder / TEMPLATE), ("tool_use", folder / TOOL_TEMPLATE):
        if path.is_file() and name not in templates:
            path.unlink()
        elif path.is_file() and read_bytes(path).decode("utf-8-sig", "replace") != templates[name]:
            path.write_bytes(templates[name].encode())


def configured_stop_tokens(folder: Path) -> tuple[list[int], list[int]]:
    """The `eos_token_id` that were set for generation, and those that come from config.json."""
    chosen: list[int] = []
    inherited: list[int] = []
    for path in filter(Path.is_file, (folder / _GENERATION_CONFIG, folder / "config.json")):
        config = read_json(path)
        is_chosen = path.name == _GENERATION_CONFIG and not config.get("_from_model_config")
        for section in (config, config.get("text_config")):
            (chosen if is_chosen else inherited).extend(_eos_ids(section, path))
    return chosen, inherited


def _eos_ids(section: Any, path: Path) -> list[int]:
    value = section.get("eos_token_id") if isinstance(section, dict) else None
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < 1 << 31 for token in tokens):
        raise InputError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return tokens


def write_stop_tokens(folder: Path, tokens: Iterable[int]) -> None:
    """Into generation_config.json, where transformers and vLLM look. A file that has them already is left alone."""
    path = folder / _GENERATION_CONFIG
    settings = read_json(path) if path.is_file() else {}
    listed = _eos_ids(settings, path)
    chosen = [] if settings.pop("_from_model_config", False) else listed
    if set(ends := list(dict.fromkeys([*tokens, *chosen]))) != set(listed) and ends:
        write_json(path, settings | {"eos_token_id": ends})
