"""Choosing a device and a dtype, and what can be asked of any device."""

import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from ... import models
from ...functional.backends.triton.gpus import AMPERE, gpu_of, require_fp8_matmuls
from ...functional.core.dispatch import say_once
from ...functional.core.errors import InputError

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float8": torch.float8_e4m3fn,
}

# Dense bfloat16 TFLOP/s from the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "B200": 2250,
    "A100": 312, "A800": 312, "L40S": 362, "RTX 4090": 165,
}  # fmt: skip

# What the vendor's own training scripts for Qwen3.5 set. torch_npu reads them as it starts the device.
NPU_DEFAULTS = {
    "TASK_QUEUE_ENABLE": "2",  # a second thread prepares and launches the operators
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",  # less fragmentation when lengths change
    "MULTI_STREAM_MEMORY_REUSE": "2",  # memory that a collective has used is free sooner
    "ACLNN_CACHE_LIMIT": "100000",  # remembered operator plans, one for each shape
}


def parse_device(name: str | torch.device) -> tuple[str, str | None]:
    """The kind and the number that `name` spells, whether or not this host has such a device."""
    match = re.fullmatch(r"(auto|cpu)|(cuda|npu)(?::(\d{1,4}))?", str(name))
    if not match:
        raise InputError(f"--device {str(name)!r} is unknown. Use auto, cpu, cuda or npu, or a number as in cuda:1.")
    return match[1] or match[2], match[3]


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device that `name` means for this rank. `auto` takes an NPU, else a GPU, else the CPU."""
    kind, number = parse_device(name)
    if kind == "auto":
        kind = next((kind for kind in ("npu", "cuda") if device_count(kind)), "cpu")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "npu":
        for variable, value in NPU_DEFAULTS.items():
            os.environ.setdefault(variable, value)
    count = device_count(kind)
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if not count:
        needs = "torch_npu and the CANN toolkit" if kind == "npu" else "a CUDA build of torch and a driver"
        raise InputError(f"--device {name}: no {kind} device was found. It needs {needs}; or use --device cpu.")
    if index >= count:
        cure = f"Use {kind}:0 to {kind}:{count - 1}" if number else f"Start at most {count} local ranks"
        raise InputError(f"--device {name}: there is no {kind}:{index} on this host. {cure}.")
    return torch.device(kind, index)


def device_count(kind: str) -> int:
    """How many `cuda` or `npu` devices can be used. Only asking for `npu` imports torch_npu."""
    if kind == "npu" and not hasattr(torch, "npu"):
        if find_spec("torch_npu") is None:
            return 0
        try:
            import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            raise InputError(
                f"torch_npu is installed but does not load ({error}). Source CANN's set_env.sh, or use --device cpu."
            ) from error
    module = getattr(torch, kind)
    return module.device_count() if module.is_available() else 0


def check_fp8_matmuls(config: models.Config, device: torch.device) -> None:
    require_fp8_matmuls(device)
    if not models.fp8.gains_from_matmuls(config):
        say_once("--matmul float8 changes nothing: no projection of this model is wide enough to gain from it.")


def choose_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """The dtype that `name` means. Without one: bfloat16, but float32 on the CPU and on GPUs older than Ampere."""
    if name is None:
        lacks_bfloat16 = device.type == "cuda" and 0 < gpu_of(device).capability < AMPERE
        return torch.float32 if device.type == "cpu" or lacks_bfloat16 else torch.bfloat16
    if name not in (*DTYPES, *DTYPES.values()):
        raise InputError(f"--dtype {name!r} is unknown. Choose one of: {', '.join(DTYPES)}.")
    return DTYPES[name] if isinstance(name, str) else name


def device_module(device: torch.device) -> Any:
    """`torch.cpu`, `torch.cuda` or `torch.npu`."""
    return getattr(torch, device.type)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "CPU, 1 thread" if torch.get_num_threads() == 1 else f"CPU, {torch.get_num_threads()} threads"
    return device_module(device).get_device_name(device)


def peak_flops(device: torch.device) -> float | None:
    """The device's dense bfloat16 FLOP/s, where they are published."""
    name = device_name(device)
    # No further digit may follow: an RTX A1000 is no A100.
    return next((tflops * 1e12 for model, tflops in _PEAK_TFLOPS.items() if re.search(rf"{model}(?!\d)", name)), None)


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: in tensors on an accelerator, and by the whole process on the CPU."""
    if device.type != "cpu":
        return device_module(device).max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory(device: torch.device) -> None:
    if device.type != "cpu":
        device_module(device).reset_peak_memory_stats(device)


def is_out_of_memory(error: BaseException) -> bool:
    """torch_npu and the CPU's allocator raise a plain RuntimeError, so the words count too."""
    said = isinstance(error, RuntimeError) and re.search(r"out of memory|can't allocate memory", str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(said)


class OutOfMemory(torch.OutOfMemoryError):
    """Memory ran out, and the message says which options would help."""

    @classmethod
    def advising(cls, cause: BaseException, remedies: list[str]) -> "OutOfMemory":
        asked = re.search(r"[Tt]ried to allocate ([\d.]+ \w+)", str(cause))
        heading = f"out of memory{f' while asking for {asked[1]} more' if asked else ''}. What would help:"
        return cls("\n  ".join([heading, *remedies]))


def memory_advice(error: BaseException) -> str:
    """What to tell a user whose command ran out of memory."""
    remedies = [
        "fewer or shorter inputs at once",
        "--dtype bfloat16, or --dtype float8",
        "--nproc N, to spread the weights over N devices",
    ]
    return str(error if isinstance(error, OutOfMemory) else OutOfMemory.advising(error, remedies))
