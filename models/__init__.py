"""Configs, parameters and the model functions. No I/O, and no device names."""

from . import fp8, lora
from .config import Config, Layer
from .families import preset
from .inference.cache import decode, init_cache, prefill, rollback
from .layers import ATTENTION, DELTA_NET, MLP, MOE
from .losses.candidates import candidate_logits, candidate_loss
from .losses.language_model import LossOptions, loss, token_logprobs
from .mtp import add_mtp
from .transformer import hidden, init, logits, spec

__all__ = [
    "ATTENTION",
    "DELTA_NET",
    "MLP",
    "MOE",
    "Config",
    "Layer",
    "LossOptions",
    "add_mtp",
    "candidate_logits",
    "candidate_loss",
    "decode",
    "fp8",
    "hidden",
    "init",
    "init_cache",
    "logits",
    "lora",
    "loss",
    "prefill",
    "preset",
    "rollback",
    "spec",
    "token_logprobs",
]
