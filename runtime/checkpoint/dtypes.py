"""The dtypes that weights can be loaded and saved as."""

import torch

from ...functional import InputError
from ...models import fp8
from ..system.devices import DTYPES

STORED = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": fp8.DTYPE,
}


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    parsed = DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if parsed is None or (isinstance(parsed, torch.dtype) and parsed in STORED.values()):
        return parsed
    raise InputError(f"weights cannot have the dtype {dtype!r}. Choose one of: {', '.join(DTYPES)}.")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_finite(x: torch.Tensor) -> bool:
    """In one pass and with no mask as large as `x`: both extremes are NaN if any value is."""
    return not x.numel() or bool(torch.stack(x.aminmax()).isfinite().all())
