"""Configs, parameters and the model functions. No I/O, and no device names."""

from . import fp8, lora, testing
from .config import Config, Layer, Paged, State
from .families import preset
from .families.composed import register
from .inference.cache import decode, init_cache, prefill, rollback
from .layers import ATTENTION, DELTA_NET, MLP, MOE
from .losses.candidates import candidate_logits, candidate_loss
from .losses.language_model import LossOptions, loss, token_logprobs
from .losses.policy import distillation_loss, group_advantages, policy_loss
from .losses.preference import preference_loss
from .mtp import add_mtp
from .transformer import embed, hidden, hidden_states, init, logits, spec

__all__ = [
    "ATTENTION",
    "DELTA_NET",
    "MLP",
    "MOE",
    "Config",
    "Layer",
    "LossOptions",
    "Paged",
    "State",
    "add_mtp",
    "candidate_logits",
    "candidate_loss",
    "decode",
    "distillation_loss",
    "embed",
    "fp8",
    "group_advantages",
    "hidden",
    "hidden_states",
    "init",
    "init_cache",
    "logits",
    "lora",
    "loss",
    "policy_loss",
    "preference_loss",
    "prefill",
    "preset",
    "register",
    "rollback",
    "spec",
    "testing",
    "token_logprobs",
]
