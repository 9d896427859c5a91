"""Configs, parameters and the model functions. No I/O, and no device names."""

from .config import Config, Layer
from .decoder import hidden, init, logits, spec
from .layers import ATTENTION, DELTA_NET, MLP
from .losses import LossOptions, loss, token_logprobs
from .moe import MOE
from .qwen import preset

__all__ = [
    "ATTENTION",
    "DELTA_NET",
    "MLP",
    "MOE",
    "Config",
    "Layer",
    "LossOptions",
    "hidden",
    "init",
    "logits",
    "loss",
    "preset",
    "spec",
    "token_logprobs",
]
