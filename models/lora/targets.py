"""Where an adapter can go, and which of those places a list of targets means."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ... import functional as F
from .. import stored_names, transformer
from ..config import Config
from ..encoder_configs import ENCODERS
from ..projections import projections

_MIXERS = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
_SCOPES = {
    "attention": lambda site: site.name in _MIXERS,
    "language-linear": lambda site: not site.routed and site.name != "shared_expert_gate",
    "all-linear": lambda site: not site.routed,
    "experts": lambda site: site.routed,
}
_ENCODER_SCOPES = {"vision": ("vision",), "time-series": ("time_series",), "encoders": tuple(ENCODERS)}
_REFUSED = {
    "embed": "merging it would also change a tied head",
    "head": "merging it would also change a tied embedding",
    "router": "PEFT has no layout for it",
}


@dataclass(frozen=True)
class Site:
    """One projection as it is stored, which one A and B pair adapts."""

    path: str  # of the joined projection that holds it
    weight: F.Param
    piece: stored_names.Piece

    @property
    def module(self) -> str:
        return self.piece.module

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def routed(self) -> bool:
        return len(self.weight.shape) == 3

    @property
    def encoder(self) -> str | None:
        return stored_names.encoder_of(self.module)

    @property
    def refusal(self) -> str | None:
        reason = _REFUSED.get(self.path.rpartition(".")[2])
        if self.encoder and not self.weight.parts:
            reason = "an encoder's tables, convolutions and windows take none"
        return reason and f"LoRA on {self.module} is not supported: {reason}"


def sites(config: Config) -> list[Site]:
    return [
        Site(path, projection["weight"], piece)
        for path, projection in projections(transformer.spec(config)).items()
        if len(projection["weight"].shape) > 1
        for piece in stored_names.pieces(f"{path}.weight", projection["weight"])
    ]


def select(config: Config, targets: str | Sequence[str]) -> list[Site]:
    """The sites that `targets` name, in the model's order. Each target must match."""
    entries = [targets] if isinstance(targets, str) else targets
    words = [word for entry in entries for word in re.split(r"[,\s]+(?![^{]*\})", entry) if word]
    if not words:
        raise F.InputError(f"LoRA needs at least one target, such as {' or '.join(_SCOPES)}")
    every, chosen = sites(dataclasses.replace(config, tied_head=False)), set()  # so that the head has its own name
    for word in words:
        matched = [site for site in every if _matches(word, site)]
        if not re.search("visual|time_series", word):  # so that `q_proj` means the same with and without encoders
            matched = [site for site in matched if not site.encoder] or matched
        if not matched and word in _ENCODER_SCOPES:
            raise F.InputError(
                f"the LoRA target {word!r} names an encoder that this model lacks, or was loaded without"
            )
        usable = {site.module for site in matched if not site.refusal}
        if matched and not usable and word not in _SCOPES:
            raise F.InputError(f"{matched[0].refusal}. Remove {word!r} from the targets.")
        if not usable:
            known = dict.fromkeys(site.name for site in every if not site.refusal and _matches("all-linear", site))
            cure = f"Use a scope ({', '.join(_SCOPES)}), a pattern, or some of: {', '.join(known)}."
            if not known:
                cure = "In a layer's spec, a projection is a dict with a `weight` whose rows are named by F.Part."
            raise F.InputError(f"the LoRA target {word!r} matches no projection of this model. {cure}")
        chosen |= usable
    return [site for site in every if site.module in chosen]


def _matches(target: str, site: Site) -> bool:
    # MTP heads and routed experts are adapted only on request.
    if site.module.startswith("mtp.") and "mtp" not in target:
        return False
    if target in _ENCODER_SCOPES:
        return site.encoder in _ENCODER_SCOPES[target]
    if target in _SCOPES:
        return _SCOPES[target](site) and not site.encoder
    if site.routed and not re.search("experts|gate_up_proj", target):
        return False
    spellings = stored_names.spellings(site.module)
    return any(fnmatchcase(f".{name}", f"*.{target}") or _is_full_match(target, name) for name in spellings)


def _is_full_match(pattern: str, name: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, name))
    except re.error:  # a glob, then
        return False
