"""An adapter as the contents of a PEFT folder, in the plain form that inference servers read too."""

import math
from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ... import functional as F
from ... import models
from ...functional.core.dispatch import say_once
from ...functional.core.numerics import widen
from ...functional.ops.linear import Params
from ...models import stored_names
from ...models.lora.targets import Site
from ...models.projections import projections
from .peft_reading import KEY_PREFIX, is_expert_parameter, named_sites
from .source import Source

PEFT_VERSION = "0.22.0"  # whose layout of routed experts is written


def peft_files(
    config: models.Config, adapter: Params, source: Source | None, text_only: bool | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`adapter_config.json`, and the tensors of `adapter_model.safetensors`."""
    every = named_sites(config)
    updates = _checked_updates(adapter, every)
    is_multimodal = source.is_multimodal if source and source.settings else config.vision is not None
    if text_only and any(site.encoder for site in updates):
        raise F.InputError("text_only=True names the modules of a class with no encoder, but this adapter changes one.")
    if text_only and is_multimodal:
        say_once("vLLM applies none of a text_only adapter to a multimodal base. To serve it, leave text_only out.")
    if any(stored_names.in_mtp(site.module) for site in updates):
        say_once("vLLM may skip the part of an adapter that is on the MTP head. To serve it, export it merged.")

    def spelled(module: str) -> str:
        text_name, multimodal_name = stored_names.spellings(module)
        return text_name if (not is_multimodal if text_only is None else text_only) else multimodal_name

    rank, scale, matrices = _with_one_rank_and_scale(updates)
    matrices |= _missing_expert_matrices(matrices, every, rank)
    tensors = {}
    for site, (a, b) in matrices.items():
        key = site.module
        if is_expert_parameter(site):
            # PEFT wraps the experts' module once for each parameter, so the first one ends up inside the second.
            key = key.rpartition(".")[0] + (".base_layer" if site.name == "gate_up_proj" else "")
        if site.routed:
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        tensors[f"{KEY_PREFIX}{spelled(key)}.lora_A.weight"] = a.contiguous().clone()
        tensors[f"{KEY_PREFIX}{spelled(key)}.lora_B.weight"] = b.contiguous().clone()

    adapted = {site.module for site in matrices}
    others = [site.module for site in every if site not in matrices]
    others += [
        name.removesuffix(".weight")
        for name in (source.tensors if source else ())
        if not stored_names.in_backbone(name) and name.rpartition(".")[0] not in adapted
    ]
    # PEFT takes a bare `up_proj` to mean the routed experts' too, since transformers 4 had modules of that name.
    others += [f"experts.{part.name}" for site in every if is_expert_parameter(site) for part in site.piece.parts]
    others = [module for module in others if not module.startswith("mtp.")]

    def targets(routed: bool) -> list[str]:
        chosen = [site for site in matrices if site.routed == routed]
        return sorted({_shortest(site, others) or spelled(site.module) for site in chosen})

    settings = {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name if source else None,
        "revision": _base_revision(source) if source else None,
        "r": rank,
        "lora_alpha": _tidy(scale * rank),
        "lora_dropout": max(update["spec"].dropout for update in updates.values()),
        "rank_pattern": {},
        "alpha_pattern": {},
        "target_modules": targets(routed=False),
        "target_parameters": targets(routed=True) or None,
        "bias": "none",
        "use_rslora": False,
        "fan_in_fan_out": False,
        "inference_mode": True,
    }
    return settings, tensors


Matrices = dict[Site, tuple[Tensor, Tensor]]  # A [..., rank, in] and B [..., out, rank]


def _checked_updates(adapter: Params, every: list[Site]) -> dict[Site, Params]:
    held = {path: projection["lora"] for path, projection in projections(adapter).items()}
    updates = {site: held[site.path][site.name] for site in every if site.name in held.get(site.path, ())}
    if len(updates) != sum(map(len, held.values())):
        raise F.InputError("this adapter was made for another config: some of its projections are not in the model")
    for site, update in updates.items():
        a, b = update["a"], update["b"]
        if a.shape[-2] != b.shape[-1] or (*b.shape[:-1], a.shape[-1]) != tuple(site.piece.shape):
            raise F.InputError(f"this adapter was made for another config: it does not fit {site.module}")
        if not (a.isfinite().all() and b.isfinite().all()):
            raise F.InputError(f"the adapter of {site.module} has values that are not finite; nothing was saved")
    return updates


def _with_one_rank_and_scale(updates: dict[Site, Params]) -> tuple[int, float, Matrices]:
    """The same updates under one `r` and `lora_alpha`, since servers drop `rank_pattern` and `alpha_pattern`.

    Smaller ranks are padded with zeros, and other scales are folded into B, in at least float32.
    """
    rank = max(update["a"].shape[-2] for update in updates.values())
    scale = Counter(update["spec"].scale for update in updates.values()).most_common(1)[0][0]
    matrices = {}
    for site, update in updates.items():
        a, b = update["a"], update["b"]
        if not math.isclose(update["spec"].scale, scale):
            a, b = widen(a), widen(b) * (update["spec"].scale / scale)
        padding = rank - a.shape[-2]
        matrices[site] = pad(a, (0, 0, 0, padding)), pad(b, (0, padding))
    return rank, scale, matrices


def _missing_expert_matrices(matrices: Matrices, every: list[Site], rank: int) -> Matrices:
    """Zeros for `gate_up_proj` or `down_proj` of experts that have only the other adapted. vLLM needs both."""
    adapted = {site.module.rpartition(".")[0]: a for site, (a, _) in matrices.items() if is_expert_parameter(site)}
    zeros = {}
    for site in every:
        like = adapted.get(site.module.rpartition(".")[0])
        if is_expert_parameter(site) and site not in matrices and like is not None:
            experts, outputs, inputs = site.piece.shape
            zeros[site] = like.new_zeros(experts, rank, inputs), like.new_zeros(experts, outputs, rank)
    return zeros


def _base_revision(source: Source) -> str | None:
    if source.is_preset and source.seed is not None:
        return f"seed-{source.seed}"
    return source.revision if source.name == source.repository else None


def _shortest(site: Site, others: list[str]) -> str | None:
    """The shortest end of the site's name that PEFT would match with none of the `others`."""
    words = site.module.split(".")
    if words[0] == "mtp":
        return site.module
    for count in range(3 if site.routed else 1, len(words)):
        ending = ".".join(words[-count:])
        if not any(f".{other}".endswith(f".{ending}") for other in others):
            return ending
    return None


def _tidy(value: float) -> float:
    return round(value) if abs(value - round(value)) < 1e-9 * value else value
