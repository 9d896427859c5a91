"""An adapter as the contents of a PEFT folder."""

from collections import Counter
from typing import Any

from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.ops.linear import Params
from ...models import stored_names
from ...models.lora.targets import Site, sites
from ...models.projections import projections
from .peft_reading import KEY_PREFIX
from .source import Source

PEFT_VERSION = "0.22.0"  # whose layout of routed experts is written


def peft_files(
    config: models.Config, adapter: Params, source: Source | None, text_only: bool | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`adapter_config.json`, and the tensors of `adapter_model.safetensors`."""
    if text_only is None:
        text_only = not (source and source.is_multimodal)
    held, every = {path: own["lora"] for path, own in projections(adapter).items()}, sites(config)
    pairs = {site: held[site.path][site.name] for site in every if site.name in held.get(site.path, ())}
    if len(pairs) != sum(map(len, held.values())):
        raise F.InputError("this adapter was made for another config: some of its projections are not in the model")

    def spelled(module: str) -> str:
        return stored_names.spellings(module)[0 if text_only else 1]

    tensors, modules = {}, {site.module for site in pairs}
    for site, pair in pairs.items():
        a, b, key = pair["a"], pair["b"], site.module
        if a.shape[-2] != b.shape[-1] or (*b.shape[:-1], a.shape[-1]) != tuple(site.piece.shape):
            raise F.InputError(f"this adapter was made for another config: it does not fit {key}")
        if not (a.isfinite().all() and b.isfinite().all()):
            raise F.InputError(f"the adapter of {key} has values that are not finite; nothing was saved")
        if site.routed:
            # PEFT wraps the experts' module once for each parameter, so the first one ends up inside the second.
            owner = key.rpartition(".")[0]
            key = owner + (".base_layer" if site.name == "gate_up_proj" and f"{owner}.down_proj" in modules else "")
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        tensors[f"{KEY_PREFIX}{spelled(key)}.lora_A.weight"] = a.contiguous().clone()
        tensors[f"{KEY_PREFIX}{spelled(key)}.lora_B.weight"] = b.contiguous().clone()

    ranks = {spelled(site.module): pair["a"].shape[-2] for site, pair in pairs.items()}
    alphas = {spelled(site.module): _tidy(pair["spec"].scale * pair["a"].shape[-2]) for site, pair in pairs.items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    others = [site.module for site in every if site.module not in modules and not site.module.startswith("mtp.")]
    unused = (name for name in (source.tensors if source else ()) if not stored_names.in_backbone(name))
    others += [name.removesuffix(".weight") for name in unused if not name.startswith("mtp.")]

    def targets(routed: bool) -> list[str]:
        chosen = [site for site in pairs if site.routed == routed]
        return sorted({_shortest(site, others) or spelled(site.module) for site in chosen})

    settings = {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name if source else None,
        "revision": f"seed-{source.seed}" if source and source.is_preset and source.seed is not None else None,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(pair["spec"].dropout for pair in pairs.values()),
        "rank_pattern": {module: value for module, value in ranks.items() if value != rank},
        "alpha_pattern": {module: value for module, value in alphas.items() if value != alpha},
        "target_modules": targets(routed=False),
        "target_parameters": targets(routed=True) or None,
        "bias": "none",
        "use_rslora": False,
        "fan_in_fan_out": False,
        "inference_mode": True,
    }
    return settings, tensors


def _shortest(site: Site, others: list[str]) -> str | None:
    """The shortest end of the site's name that PEFT would match with none of the `others`."""
    words = site.module.split(".")
    if words[0] == "mtp":
        return site.module
    for count in range(3 if site.routed else 1, len(words)):
        ending = ".".join(words[-count:])
        if not any(other.endswith(f".{ending}") for other in others):
            return ending
    return None


def _tidy(value: float) -> float:
    return round(value) if abs(value - round(value)) < 1e-9 * value else value
