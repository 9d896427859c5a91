"""Trees, transforms, the sequence context, operators and optimizers. No I/O, and no torch.distributed."""

from . import testing, tree
from .batch import Batch, normalize, split
from .context import Context
from .errors import InputError
from .kernel import Kernel
from .ops.attention import attention, norm_rope
from .ops.convolution import causal_conv
from .ops.delta_rule import gated_delta_rule
from .ops.linear import embed, linear
from .ops.losses import linear_cross_entropy, linear_logprobs
from .ops.norms import add_rms_norm, gated_rms_norm, l2_norm, rms_norm
from .ops.swiglu import swiglu
from .optimizers import (
    Optimizer,
    adamw,
    apply_updates,
    chain,
    clip_by_global_norm,
    global_norm,
    master_weights,
    sgd,
    stochastic_rounding,
)
from .packing import pack, pack_rows, unpack
from .params import Param, Part, constant, init, normal
from .run import Run
from .schedules import schedule
from .stepping import step
from .transforms import accumulate, remat, scan, value_and_grad

__all__ = [
    "Batch", "Context", "InputError", "Kernel", "Optimizer", "Param", "Part", "Run", "accumulate", "adamw",
    "add_rms_norm", "apply_updates", "attention", "causal_conv", "chain", "clip_by_global_norm", "constant", "embed",
    "gated_delta_rule", "gated_rms_norm", "global_norm", "init", "l2_norm", "linear", "linear_cross_entropy",
    "linear_logprobs", "master_weights", "norm_rope", "normal", "normalize", "pack", "pack_rows", "remat", "rms_norm",
    "scan", "schedule", "sgd", "split", "step", "stochastic_rounding", "swiglu", "testing", "tree", "unpack",
    "value_and_grad",
]  # fmt: skip
