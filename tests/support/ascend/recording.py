"""Record all that the Ascend back end would ask of a device, with meta tensors standing for the device's."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from deltafold import functional as F
from deltafold.functional.core import dispatch
from deltafold.runtime.training import readings

from .simulation import acting_as_npu
from .stand_ins import RESULT_SHAPES

# The host does these alone. Views are known by their schemas.
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
NOT_VALUES = {"index", "indices", "mask", "condition", "atten_mask", "block_table", "group_list", "sorted_indices"}
DTYPE_NAMES = {
    torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64", torch.bool: "bool",
}  # fmt: skip


def dtype_name(dtype):
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def on_device(values):
    return [x for x in F.tree.leaves(values) if isinstance(x, Tensor) and x.is_meta]


class Recording(TorchDispatchMode):
    """A launch is a Triton kernel, or a torch operator that is neither a view nor an allocation.

    `launches` counts them by name, `dtypes` has the types of each operator's values, `kernels` the Triton variants, and
    `waits` is how often the host read from the device. Every value that it reads is `reads`.
    """

    def __init__(self, reads=0):
        super().__init__()
        self.reads = reads
        self.dtypes, self.kernels = defaultdict(set), {}
        self.restart_counts()

    def restart_counts(self):
        self.launches, self.waits = Counter(), 0

    def note_kernel(self, launch):
        self.launches[f"triton::{launch.variant.kernel.__name__}"] += 1
        self.kernels.setdefault(launch.variant)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        name = operator.overloadpacket.__name__
        result = self._result(operator, name, named, args, kwargs)
        if not operator.is_view and name not in ALLOCATIONS and on_device([named, result]):
            values = on_device([value for key, value in named.items() if key not in NOT_VALUES])
            self.launches[operator.name()] += 1
            self.dtypes[operator.name()] |= {dtype_name(x.dtype) for x in values or on_device(result)}
            if name in ("_to_copy", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"):
                self.dtypes[operator.name()] |= {dtype_name(x.dtype) for x in on_device(result)}
        return result

    def _result(self, operator, name, named, args, kwargs):
        if operator.namespace == "npu":
            return RESULT_SHAPES[name](*args, **kwargs)
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.waits += 1
            return torch.tensor(self.reads, dtype=args[0].dtype).item()
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.waits += 1
            return torch.full(args[0].shape, self.reads, dtype=kwargs.get("dtype") or args[0].dtype)
        if name == "copy_" and args[1].is_meta and not args[0].is_meta:
            self.waits += not named.get("non_blocking")
            return args[0].fill_(self.reads)
        return operator(*args, **kwargs)


@contextmanager
def recording(reads=0, may_decline=False):
    """A `Recording` of what runs inside. An operator that falls back to its reference is an error."""
    record = Recording(reads)
    with (
        acting_as_npu("meta", record.note_kernel),
        mock.patch.object(readings, "device_module"),  # for its events
        dispatch.recording() as calls,
        record,
    ):
        yield record
    assert may_decline or not calls.declined, "\n".join(calls.declined.values())
