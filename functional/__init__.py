"""Trees, transforms, the sequence context, operators and optimizers. No I/O, and no torch.distributed."""

import sys

from . import testing
from .batches.batch import Batch, normalize, split
from .batches.media import Media
from .batches.packing import pack, pack_rows, unpack
from .batches.padding import pad_batches
from .core import tree
from .core.autodiff import Kernel
from .core.context import Context
from .core.errors import InputError
from .core.params import Param, Part, constant, init, normal
from .core.run import Run
from .core.transforms import accumulate, remat, scan, value_and_grad
from .graphs import jit
from .module import as_module
from .ops.attention import attention
from .ops.cached_recurrence import cached_conv, cached_delta_rule
from .ops.convolution import causal_conv
from .ops.delta_rule import gated_delta_rule
from .ops.linear import embed, linear
from .ops.losses import linear_cross_entropy, linear_logprobs
from .ops.norms import add_rms_norm, gated_rms_norm, l2_norm, rms_norm
from .ops.paged_attention import cached_attention
from .ops.rope import RopeScaling, norm_rope, rotary_angles
from .ops.swiglu import swiglu
from .optim.adamw import adamw
from .optim.buffers import apply_updates
from .optim.clipping import clip_by_global_norm
from .optim.combinators import average_weights, averaged, chain, partition
from .optim.muon import muon
from .optim.precision import master_weights, stochastic_rounding
from .optim.protocol import Optimizer, Update
from .optim.schedules import schedule
from .optim.sgd import sgd
from .optim.step import step
from .optim.step_info import global_norm

sys.modules[f"{__name__}.tree"] = tree  # as `os.path` does, so that `from deltafold.functional.tree import ...` works

__all__ = [
    "Batch",
    "Context",
    "InputError",
    "Kernel",
    "Media",
    "Optimizer",
    "Param",
    "Part",
    "RopeScaling",
    "Run",
    "Update",
    "accumulate",
    "adamw",
    "add_rms_norm",
    "apply_updates",
    "as_module",
    "attention",
    "average_weights",
    "averaged",
    "cached_attention",
    "cached_conv",
    "cached_delta_rule",
    "causal_conv",
    "chain",
    "clip_by_global_norm",
    "constant",
    "embed",
    "gated_delta_rule",
    "gated_rms_norm",
    "global_norm",
    "init",
    "jit",
    "l2_norm",
    "linear",
    "linear_cross_entropy",
    "linear_logprobs",
    "master_weights",
    "muon",
    "norm_rope",
    "normal",
    "normalize",
    "pack",
    "pack_rows",
    "pad_batches",
    "partition",
    "remat",
    "rms_norm",
    "rotary_angles",
    "scan",
    "schedule",
    "sgd",
    "split",
    "step",
    "stochastic_rounding",
    "swiglu",
    "testing",
    "tree",
    "unpack",
    "value_and_grad",
]
