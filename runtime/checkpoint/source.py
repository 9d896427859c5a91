"""What a preset, a model folder or a hub repository holds, found without reading its weights."""

import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ... import functional as F
from ... import models, parallel
from ...functional.batches.batch import MAX_LOOKAHEAD
from ...models import fp8, stored_names
from ...models.encoder_configs import ENCODERS
from ...models.families import PRESET_ENCODERS, PRESETS, composed, config_json
from ...models.families.encoders_json import TITLES
from ..media import Processor
from ..system.devices import DTYPES
from ..system.files import blaming, check_version, read_json
from ..text.tokenizer import Tokenizer, with_template_in
from . import hub
from .dtypes import STORED
from .state import MANIFEST, StoredState, check_if_saved_state
from .trained import folder_fingerprint, has_fingerprint, read_origin
from .weight_files import SINGLE, ShardReader, Stored, model_headers, read_index

log = logging.getLogger("deltafold")

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """Where a model comes from, and how it is stored there."""

    name: str  # a preset, a hub id or an absolute path
    config: models.Config
    tokenizer: Tokenizer | None
    folder: Path | None = None  # None for a preset
    settings: Mapping[str, Any] | None = field(default=None, repr=False)  # config.json, as read
    tensors: Mapping[str, Stored] = field(default_factory=dict, repr=False)  # by canonical name, if the files are here
    adapter_folder: Path | None = None
    seed: int | None = None  # of a preset's weights, once it is settled: a checkpoint or an adapter brings its own
    # Of a run's checkpoint: the saved state that has each trained leaf.
    trained: Mapping[str, StoredState] = field(default_factory=dict, repr=False)
    naming: stored_names.Naming = field(default=composed.NAMING, repr=False)  # with no files, any that is unambiguous
    repository: str | None = None  # the hub id, if `folder` is a snapshot of one
    revision: str | None = None  # that snapshot's commit; on ModelScope, the branch, tag or commit that was asked for
    # It knows every encoder that is stored. `config` has only those that are to be loaded.
    processor: Processor = field(default=Processor(), repr=False)
    own_encoders: tuple[str, ...] = field(default=(), repr=False)  # those that it always has, if it has no folder

    @classmethod
    def in_memory(cls, config: models.Config, tokenizer: Tokenizer | None = None, seed: int | None = None) -> "Source":
        return cls(
            "", config, tokenizer, seed=seed, processor=Processor(config.encoders), own_encoders=(*config.encoders,)
        )

    def with_encoders(self, names: Iterable[str]) -> "Source":
        """The same model with these encoders and no others."""
        encoders = {name: self.config.encoders.get(name) or self.processor.encoders.get(name) for name in names}
        if missing := [name for name, encoder in encoders.items() if encoder is None]:
            raise F.InputError(f"the {missing[0]} encoder cannot be loaded: {self.processor.refusal(missing[0])}.")
        return dataclasses.replace(self, config=self.config.with_encoders(encoders))

    @property
    def unstored_encoders(self) -> set[str]:
        """Those that a saved copy must get from parameters, since they cannot be copied from the model's folder."""
        trained = {path.partition(".")[0] for path in self.trained} & ENCODERS.keys()
        return trained | (set() if self.folder else set(self.own_encoders))

    @property
    def is_preset(self) -> bool:
        return self.folder is None and not self.trained

    @property
    def is_multimodal(self) -> bool:
        return bool(self.settings and self.settings.get("text_config"))

    @property
    def weight_folders(self) -> list[Path]:
        """Where its weights lie: the model folder, and then the checkpoints of the runs that trained it further."""
        checkpoints = dict.fromkeys(state.folder for state in self.trained.values())
        return [self.folder, *checkpoints] if self.folder else list(checkpoints)

    def has_fingerprint(self, recorded: str) -> bool:
        return has_fingerprint(self.weight_folders, recorded) if self.weight_folders else recorded == self.name

    def with_seed(self, seed: int) -> "Source":
        return dataclasses.replace(self, seed=seed) if self.seed is None else self

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights that are not FP8."""
        embedding = self.tensors.get(stored_names.EMBEDDING)
        if embedding and STORED.get(embedding.dtype, fp8.DTYPE) != fp8.DTYPE:
            return STORED[embedding.dtype]
        if self.settings is None:
            return torch.float32
        declared = DTYPES.get(str(config_json.declared_dtype(self.settings)), fp8.DTYPE)
        return torch.bfloat16 if declared == fp8.DTYPE else declared

    @property
    def fp8(self) -> bool:
        if self.tensors:
            return any(STORED.get(stored.dtype) == fp8.DTYPE for stored in self.tensors.values())
        return self.settings is not None and config_json.is_fp8(self.settings)

    def pieces(self, path: str, param: F.Param, may_fuse: bool = True) -> list[stored_names.Piece]:
        """How a leaf is stored here. Routed experts that this source lacks are fused only if its family's are."""
        whole = stored_names.pieces(path, param, naming=self.naming)
        if len(param.shape) < 3 or whole[0].name in self.tensors:
            return whole
        apart = stored_names.pieces(path, param, fused=False, naming=self.naming)
        if any(piece.name in self.tensors for piece in apart):
            return apart
        return whole if may_fuse and self.naming.fused_experts else apart

    def stored_name(self, name: str) -> str:
        """A canonical name as this source spells it, or would."""
        if name in self.tensors:
            return self.tensors[name].name
        norm = self.tensors.get("model.norm.weight")
        if norm and name.startswith(stored_names.TEXT_PREFIX) and not stored_names.encoder_of(name):
            return norm.name.removesuffix("norm.weight") + name.removeprefix(stored_names.TEXT_PREFIX)
        return name


def describe(
    source: Location, weights: bool = False, adapter: Location | None = None, revision: str | None = None
) -> Source:
    """The config, tokenizer and folder of a model.

    Args:
        source: A preset, a model folder, a hub id or a run's `checkpoints/step-N`.
        weights: Whether the weight files must be there: a hub repository's are fetched, and every header is checked.
        adapter: An adapter's folder or hub id. It brings what it was trained with: its chat template if it has one,
            and the seed of a preset or the commit of a hub model.
        revision: A branch, tag or commit of a hub model.
    """
    if revision is not None and not (isinstance(revision, str) and revision):
        raise F.InputError(f"the revision must name a branch, a tag or a commit, not {revision!r}")
    folder = None if adapter is None else locate_adapter(adapter)
    settings = {} if folder is None else read_json(folder / ADAPTER_CONFIG)
    trained_on = settings.get("revision") if settings.get("base_model_name_or_path") == source else None
    if revision is None and hub.is_hub_id(source) and hub.is_recorded_revision(str(source), trained_on):
        revision = trained_on
    found = _describe_model(source, weights, revision)
    if revision not in (None, found.revision) and not hub.is_hub_id(source):
        raise F.InputError(f"the revision {revision!r} cannot apply to {source}: only a hub model has revisions")
    if folder is None:
        return found
    if found.adapter_folder and found.adapter_folder.resolve() != folder.resolve():
        raise F.InputError(
            f"{source} brings its own adapter. If {adapter} was trained further from that, give {found.name} as the "
            "model. To apply both, export the first."
        )
    if found.is_preset and (drawn := re.fullmatch(r"seed-(-?\d{1,99})", str(trained_on))):
        found = found.with_seed(int(drawn[1]))
    tokenizer = found.tokenizer and with_template_in(folder, found.tokenizer)
    processor = found.processor.with_folder(folder)
    return dataclasses.replace(found, adapter_folder=folder, tokenizer=tokenizer, processor=processor)


def base_of(adapter: Location) -> str:
    """The model to load an adapter with, when none is given: the one that it was trained on."""
    folder = locate_adapter(adapter)
    if os.path.exists(folder / MANIFEST):  # a run's checkpoint finds its base, and checks that it is unchanged
        return str(folder)
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise F.InputError(f"{folder / ADAPTER_CONFIG} does not name its base model. Give that with --model.")
    if not (base in PRESETS or hub.is_hub_id(base) or os.path.isdir(base)):
        raise F.InputError(f"{adapter} was trained on {base!r}, which is not here. Give its place with --model.")
    log.info("the adapter's base model is %r", base)
    return base


def locate_adapter(location: Location) -> Path:
    folder = hub.locate(location, "a PEFT adapter's folder or hub id")
    if os.path.exists(folder / ADAPTER_CONFIG):
        check_if_saved_state(folder)
        return folder
    hint = f" Did you mean {folder / 'adapter'}?" if os.path.exists(folder / "adapter" / ADAPTER_CONFIG) else ""
    if os.path.exists(folder / CONFIG) or os.path.exists(folder / MANIFEST):
        hint = " Give it as the model."
    raise F.InputError(f"{folder} has no {ADAPTER_CONFIG}, so it is not an adapter's folder.{hint}")


def _describe_model(source: Location, weights: bool, revision: str | None) -> Source:
    if isinstance(source, str) and source in PRESETS:
        if os.path.exists(os.path.join(source, CONFIG)):
            log.warning("%s means the preset. For the folder of that name, write ./%s", source, source)
        config = models.preset(source)
        tokenizer = Tokenizer.byte_level(media=bool(config.encoders))
        processor = Processor(PRESET_ENCODERS[source], usual_video_prompt=_usual_video_prompt(source))
        return Source(source, config, tokenizer, processor=processor, own_encoders=(*config.encoders,))
    expected = f"a model folder, a hub id such as owner/name, or a preset: {', '.join(PRESETS)}"
    folder = hub.locate(source, expected, revision)
    repository = str(source) if hub.is_hub_id(source) else None
    if os.path.exists(folder / MANIFEST) and not os.path.exists(folder / CONFIG):
        return _describe_trained(folder, weights)
    _require_config(folder)
    settings = read_json(folder / CONFIG)
    with blaming(folder / CONFIG):
        family = config_json.family_of(settings)
    if family.version is not None:
        check_version(settings, folder / CONFIG, family.version)
    with blaming(folder / CONFIG):
        config = config_json.from_json(settings)
    if weights and repository:
        hub.download_weights(repository, folder, revision)
    index = read_index(folder)
    present = all(os.path.isfile(folder / file) for file in (set(index.values()) if index else [SINGLE]))
    tensors = _by_canonical_name(model_headers(folder)) if weights or present else {}
    if held := list(tensors) or [stored_names.canonical(name) for name in index or ()]:
        config = _with_stored_heads(config, stored_names.mtp_heads(held), folder, weights)
    if config.tied_head and stored_names.HEAD in tensors:
        if stored_names.EMBEDDING not in tensors:
            tensors[stored_names.EMBEDDING] = tensors.pop(stored_names.HEAD)
        elif not _are_equal(tensors[stored_names.HEAD], tensors[stored_names.EMBEDDING]):
            if weights:
                log.warning("%s ties the head to the embedding, but stores two different ones: using both", folder)
            config = dataclasses.replace(config, tied_head=False)
    name = repository or str(folder)
    return Source(
        name,
        config,
        Tokenizer.from_folder(folder),
        folder,
        settings,
        tensors,
        naming=family.naming,
        repository=repository,
        revision=repository and hub.revision_of(repository, folder, revision),
        processor=_processor(name, folder, settings, held),
    )


def _processor(model: str, folder: Path, settings: Mapping[str, Any], tensors: list[str]) -> Processor:
    """An encoder that cannot be used is refused only when it is needed, so that it never stops work on text."""
    encoders, refusals = {}, {}
    stored = set(map(stored_names.encoder_of, tensors))
    for name in ENCODERS:
        try:
            encoder = config_json.encoder_from_json(settings, name)
            if tensors and name not in stored:
                raise F.InputError(f"its weight files lack the {TITLES[name]}")
            encoders[name] = encoder
        except F.InputError as error:
            refusals[name] = f"the model {model} cannot read that: {str(error).rstrip('.')}"
    return Processor(encoders, refusals, (folder,), _usual_video_prompt(str(settings.get("model_type"))))


def _usual_video_prompt(model_type: str) -> str:
    return "flat" if model_type.startswith("intern") else "nested"


def fingerprint(source: Source, mesh: parallel.Mesh | None = None) -> str:
    """Changes with any byte of the weights or the config. With a `mesh`, all ranks call this and share the reading."""
    return " ".join(folder_fingerprint(folder, mesh) for folder in source.weight_folders) or source.name


def origin(name: str, source: Source, heads: int, mesh: parallel.Mesh | None = None) -> dict[str, Any]:
    """What a checkpoint keeps, under the key `origin`, to find the frozen part of its model again."""
    return {
        "model": name,
        "revision": source.revision,
        "seed": source.seed,
        "fingerprint": fingerprint(source, mesh),
        "mtp_heads": heads,
        "template": source.tokenizer and source.tokenizer.given_template,
        "encoders": " ".join(source.config.encoders),
    }


def _describe_trained(folder: Path, weights: bool) -> Source:
    """A run's `checkpoints/step-N` as a model: the model that the run began with, under the leaves that it trained."""
    stored = StoredState(folder)
    began = read_origin(stored)
    try:
        base = describe(str(began["model"]), weights, revision=began.get("revision"))
    except RecursionError:
        raise F.InputError(f"{folder} names itself as the model that it began with") from None
    except F.InputError as error:
        raise F.InputError(f"{folder} needs the model that its run began with, at the same place: {error}") from None
    if (weights or base.tensors) and not base.has_fingerprint(began["fingerprint"]):
        raise F.InputError(f"{folder} was trained from {began['model']}, which has changed since. Put it back.")
    config = base.config.with_mtp_heads(began["mtp_heads"])
    tokenizer = base.tokenizer
    if tokenizer and began["template"] is not None:
        tokenizer = tokenizer.with_template(began["template"])
    processor = base.processor.with_folder(folder)
    source = dataclasses.replace(base.with_seed(began["seed"]), config=config, tokenizer=tokenizer, processor=processor)
    if (folder / ADAPTER_CONFIG).exists():
        return dataclasses.replace(source, adapter_folder=folder)
    trained = {path.removeprefix("params."): stored for path in stored.tensors if path.startswith("params.")}
    # A preset has no files from which to copy the frozen encoders that the run used.
    encoders = tuple(dict.fromkeys([*base.own_encoders, *str(began.get("encoders", "")).split()]))
    source = dataclasses.replace(source, name=str(folder), trained={**base.trained, **trained}, own_encoders=encoders)
    return source.with_encoders(source.unstored_encoders)


def _require_config(folder: Path) -> None:
    if os.path.exists(folder / CONFIG):
        return
    if os.path.exists(folder / ADAPTER_CONFIG):
        raise F.InputError(f"{folder} holds an adapter. Give it as the adapter, and its base model as the model.")
    hint = f" Did you mean {folder / 'model'}?" if os.path.exists(folder / "model" / CONFIG) else ""
    if os.path.exists(folder / "adapter" / ADAPTER_CONFIG):
        hint = f" Give {folder / 'adapter'} as the adapter, and its base model as the model."
    raise F.InputError(f"{folder} has no {CONFIG}, so it is not a model folder.{hint}")


def _by_canonical_name(headers: Mapping[str, Stored]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for stored in headers.values():
        if (other := tensors.setdefault(stored_names.canonical(stored.name), stored)) is not stored:
            raise F.InputError(f"{stored.file.parent} holds one weight twice: {other.name!r} and {stored.name!r}")
    return tensors


def _with_stored_heads(config: models.Config, heads: int, folder: Path, warn: bool) -> models.Config:
    """transformers drops `mtp.*` when it saves but keeps the setting, so the tensors decide."""
    declared = len(config.mtp_blocks)
    if heads > MAX_LOOKAHEAD:
        raise F.InputError(f"{folder} holds {heads} MTP heads; the limit is {MAX_LOOKAHEAD}")
    if heads < declared and warn:
        log.warning("%s declares %d MTP heads but stores %d: loading those that it stores", folder, declared, heads)
    return config.with_mtp_heads(heads)


def _are_equal(first: Stored, second: Stored) -> bool:
    reader = ShardReader()
    alike = (first.dtype, first.shape) == (second.dtype, second.shape) and len(first.shape) == 2
    return alike and torch.equal(reader.read(first).view(torch.uint8), reader.read(second).view(torch.uint8))
