"""Fill in the options that were left open, and refuse those that could have no effect on this model."""

import codecs
import dataclasses
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ...models.projections import projections
from ..checkpoint import Source, describe
from ..checkpoint.dtypes import dtype_name
from ..checkpoint.peft_reading import read_adapter, with_adapted_encoders
from ..data.dataset import steps_in
from ..settings import RULES, USUAL_LENGTH, Resolved, Settings, flag
from ..system.devices import check_fp8_matmuls, choose_dtype
from ..system.user_code import import_code
from .given import Given

_LORA = ("lora_alpha", "lora_dropout", "lora_targets")
_MTP = tuple(name for name in RULES if name.startswith("mtp_") and name != "mtp_depth")
_EXPERTS = ("balance_weight", "balance_pooled", "router_z_weight")
_USUAL = {"batch": 1, "accumulate": 1, "warmup": 0.05, "schedule": "cosine", "lora_rank": 0, "save_every": 500}
_MAX_TEMPLATE_BYTES = 1 << 20


def open_model(settings: Settings, weights: bool = True) -> Source:
    """The model that the settings name, with their chat template. No weights are read yet."""
    import_code(settings.imports or ())
    source = with_adapted_encoders(
        describe(settings.model, weights, settings.adapter, settings.revision), settings.adapter
    )
    return with_given_inputs(source.with_seed(settings.seed), settings)


def with_given_inputs(source: Source, settings: Settings) -> Source:
    """`source` with the settings' chat template and their ways of showing media."""
    source = dataclasses.replace(source, processor=source.processor.changed(settings.max_pixels, settings.video_prompt))
    template = _read_template(settings)
    if template is None:
        return source
    if source.tokenizer is None:
        raise F.InputError(f"--chat-template needs a tokenizer, and {source.name or 'the model'} has none.")
    return dataclasses.replace(source, tokenizer=source.tokenizer.with_template(template))


def with_needed_encoders(source: Source, settings: Settings, needed: Collection[str]) -> Source:
    """`source` with the encoders that the data needs, and any that its adapter changes. No other is loaded."""
    unused = settings.given("max_pixels", "video_prompt") if "vision" not in needed else []
    if unused := unused or (settings.given("train_encoders") if not needed else []):
        raise F.InputError(f"{unused[0]} has no effect: the data has no media that it concerns. Leave it out.")
    return with_adapted_encoders(source.with_encoders(needed), settings.adapter)


def new_adapter_spec(config: models.Config, settings: Settings, rank: int = 16) -> Tree:
    """`--train-encoders` adapts the encoders whole, unless `--lora-targets` chooses among their projections."""
    spec = partial(models.lora.spec, config, rank, settings.lora_alpha, settings.lora_dropout or 0.0)
    adapter = spec(str(settings.lora_targets))
    if config.encoders.keys() & adapter.keys():
        if not settings.train_encoders:
            raise F.InputError("--lora-targets names a part of an encoder, and those are frozen. Add --train-encoders.")
    elif settings.train_encoders:
        return spec(f"{settings.lora_targets},encoders")
    return adapter


def _read_template(settings: Settings) -> str | None:
    if settings.chat_template is None:
        return None
    path = Path(settings.chat_template)
    try:
        if not path.exists():
            raise F.InputError(f"--chat-template {path} does not exist. Give a Jinja file.")
        if not path.is_file() or path.stat().st_size > _MAX_TEMPLATE_BYTES:
            raise F.InputError(f"--chat-template {path} must be a Jinja file of at most 1 MiB.")
        with path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text(encoding="utf-16" if is_wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise F.InputError(f"--chat-template {path} cannot be read as UTF-8 or UTF-16 text: {error}") from None


def with_defaults(settings: Settings, source: Source, device: torch.device, given: Given = Given()) -> Resolved:
    """Settings that stay the same when they are given again. Only the steps may still be open: they need the data."""
    config = source.config
    settings = _filled(settings, {"adapter": source.adapter_folder})
    if settings.adapter:
        settings = _without_the_adapters_options(settings, config)
    objective = given.objective_for(settings, source)
    settings = _filled(settings, objective.defaults())
    if "mtp_depth" not in objective.lm_options:
        settings = _filled(settings, {"mtp_depth": 0})
    adapts = bool(settings.lora_rank or settings.adapter)
    if settings.lora_rank:
        lora = {"lora_alpha": 2 * settings.lora_rank, "lora_dropout": 0, "lora_targets": "all-linear"}
        settings = _filled(settings, lora)
    settings = _filled(
        settings,
        {
            **_USUAL,
            "dtype": "bfloat16" if settings.precision == "lean" else dtype_name(choose_dtype(None, device)),
            "seq_len": row_length(settings, config),
            "lr": _usual_rate(source, small_part=adapts or settings.mtp_only),
        },
    )
    if settings.mtp_depth is None:  # only then, because it may read the whole adapter
        settings = dataclasses.replace(settings, mtp_depth=settings.mtp_heads or int(_heads_train(settings, config)))
    _check_precision(settings, frozen_base=adapts or settings.mtp_only)
    if settings.matmul:
        check_fp8_matmuls(config, device)
    check_heads(settings, config, adapts)
    if not adapts and (named := settings.given(*_LORA)):
        raise F.InputError(f"{named[0]} has no effect without an adapter. Add --lora-rank 16.")
    if not config.experts and (named := settings.given(*_EXPERTS)):
        raise F.InputError(f"{named[0]} has no effect: this model has no experts. Leave it out.")
    if settings.final_lr and settings.schedule == "constant":
        raise F.InputError("--final-lr has no effect with --schedule constant. Leave out one of the two.")
    if settings.eval_every and not (settings.eval_data or settings.eval_split):
        raise F.InputError("--eval-every has nothing to evaluate: this run has no held-out data.")
    return cast(Resolved, settings)


def _without_the_adapters_options(settings: Settings, config: models.Config) -> Settings:
    """An adapter has its own rank and targets. Options may repeat them, as its run's settings.yaml does."""
    named = [name for name in ("lora_rank", *_LORA) if getattr(settings, name) is not None]
    if named in ([], ["lora_rank"]) and not settings.lora_rank:
        return settings
    leaves = F.tree.paths(adapter := read_adapter(str(settings.adapter), config)[1])
    pairs = [pair for projection in projections(adapter).values() for pair in projection["lora"].values()]
    held = {
        "lora_rank": [pair["a"].shape[-2] for pair in pairs],
        "lora_alpha": [pair["spec"].scale * pair["a"].shape[-2] for pair in pairs],
        "lora_dropout": [pair["spec"].dropout for pair in pairs],
    }
    for name in named:
        value = getattr(settings, name)
        if name == "lora_targets":
            is_same = F.tree.paths(new_adapter_spec(config, settings)).keys() == leaves.keys()
        else:
            is_same = all(math.isclose(value, each) for each in held[name]) or (name == "lora_rank" and not value)
        if not is_same:
            raise F.InputError(
                f"{flag(name)} {value} cannot change the adapter {settings.adapter}. Leave out one of the two."
            )
    return dataclasses.replace(settings, lora_rank=None, lora_alpha=None, lora_dropout=None, lora_targets=None)


def row_length(settings: Settings, config: models.Config) -> int:
    return settings.seq_len or min(USUAL_LENGTH, config.max_positions)


def with_steps(settings: Resolved, steps_per_epoch: int) -> Resolved:
    steps = settings.steps or steps_in(settings.epochs or 1, steps_per_epoch)
    return dataclasses.replace(settings, steps=steps, epochs=None)


def _filled(settings: Settings, values: dict[str, Any]) -> Settings:
    return dataclasses.replace(settings, **{k: value for k, value in values.items() if getattr(settings, k) is None})


def _heads_train(settings: Settings, config: models.Config) -> bool:
    if settings.adapter:
        return "mtp" in read_adapter(settings.adapter, config)[1]
    return "mtp" in str(settings.lora_targets) if settings.lora_rank else bool(config.mtp_blocks)


def _usual_rate(source: Source, small_part: bool) -> float:
    if source.folder is None:
        return rate_for_random_weights(source.config)
    return 2e-4 if small_part else 1e-5


def rate_for_random_weights(config: models.Config) -> float:
    """Wider models want lower rates."""
    return float(f"{min(3e-3, 0.4 / config.hidden_size):.1g}")


def _check_precision(settings: Settings, frozen_base: bool) -> None:
    if settings.dtype == "float16":
        raise F.InputError("--dtype float16 cannot train: its gradients underflow. Use bfloat16 or float32.")
    if settings.dtype == "float8" and not frozen_base:
        raise F.InputError("--dtype float8 is for frozen weights. Add --lora-rank or --mtp-only, or use bfloat16.")
    if settings.dtype == "float32" and settings.precision == "lean":
        raise F.InputError("--precision lean trains bfloat16 weights. Leave out --dtype float32.")


def check_heads(settings: Settings, config: models.Config, adapts: bool) -> None:
    stored = len(config.mtp_blocks)
    heads = max(stored, settings.mtp_heads or 0)
    depth = settings.mtp_depth or 0
    given = settings.given(*_MTP)
    if not heads and (depth or given):
        asked = given[0] if given else f"--mtp-depth {depth}"
        raise F.InputError(f"{asked}: this model has no MTP head. Add --mtp-heads 1 to train a new one.")
    if given and not depth:
        raise F.InputError(f"{given[0]} has no effect at --mtp-depth 0. Set --mtp-depth 1 or more.")
    if settings.mtp_heads and settings.mtp_heads < stored:
        raise F.InputError(f"--mtp-heads {settings.mtp_heads}: the model has {stored} already. Use --mtp-depth.")
    if heads > stored and adapts:
        raise F.InputError("--mtp-heads: an adapter cannot hold a new head. Train the head first, with --mtp-only.")
    if heads > stored and heads > depth:
        raise F.InputError(f"--mtp-heads {heads} adds heads that --mtp-depth {depth} would never train. Raise that.")
    if 1 < heads < depth:
        raise F.InputError(
            f"--mtp-depth {depth} needs one shared head or {depth} separate ones, and there are {heads}."
        )
    if settings.mtp_only and not settings.mtp_weight:
        raise F.InputError("--mtp-only with --mtp-weight 0 would learn nothing. Raise the weight.")
