"""Configs, parameters and the model functions. No I/O, and no device names."""

from . import fp8, lora
from .candidates import candidate_logits, candidate_loss
from .config import Config, Layer
from .decoder import hidden, init, logits, spec
from .decoding import decode, init_cache, prefill, rollback
from .layers import ATTENTION, DELTA_NET, MLP
from .losses import LossOptions, loss, token_logprobs
from .moe import MOE
from .mtp import add_mtp
from .qwen import preset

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
