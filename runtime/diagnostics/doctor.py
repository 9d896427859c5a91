"""What this machine has, which implementation serves each operator, and whether they give the right numbers."""

import logging
import math
import os
import platform
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from importlib import metadata
from typing import Any

import torch

from ... import __version__, models
from ... import functional as F
from ...functional.core import dispatch
from ...functional.testing import operator_calls
from ...models.testing import layer_calls
from ..checkpoint import Checkpoint
from ..checkpoint.dtypes import dtype_name
from ..engine.completion import generate
from ..settings import Settings
from ..system.devices import choose_device, choose_dtype, device_count, device_module, device_name
from ..training.train_step import Stepper

_PACKAGES = ("torch", "triton", "torch_npu", "triton-ascend", "numpy", "safetensors", "tokenizers", "huggingface_hub")
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "ASCEND_RT_VISIBLE_DEVICES", "ASCEND_HOME_PATH"),
    *("PYTORCH_NPU_ALLOC_CONF", "CPU_AFFINITY_CONF", "TRITON_INTERPRET", "OMP_NUM_THREADS"),
)
_STEPS, _NEW_TOKENS, _LENGTHS = 3, 8, (70, 5, 53)


@dataclass
class Check:
    """`error` is the largest one found, in what `worst` names. A check that raised has `failure` instead."""

    name: str
    limit: float
    passed: bool = False
    error: float | None = None
    worst: str | None = None
    failure: str | None = None
    notes: list[str] = field(default_factory=list)  # such as a back end declining, so that the reference ran
    skipped: bool = False  # the back end did not serve the call, so the reference was compared with itself


def diagnose(
    device: str = "auto", backend: str = "auto", dtype: str = "bfloat16", check: bool = False
) -> dict[str, Any]:
    """`deltafold doctor --json`: the `survey`, and with `check` also `checks`, `passed` and `skipped`."""
    report = survey(device, backend)
    if not check:
        return report
    results = [asdict(result) for result in run_checks(device, backend, dtype)]
    passed, skipped = all(result["passed"] for result in results), sum(result["skipped"] for result in results)
    return {**report, "dtype": dtype, "checks": results, "passed": passed, "skipped": skipped}


def survey(device_choice: str, backend: str) -> dict[str, Any]:
    """Versions, devices and operators. A broken accelerator stack is reported here, not raised."""
    F.Run(backend)
    with _collected_warnings() as notes:
        devices = [name for kind in ("npu", "cuda") for name in _devices(kind, notes)]
        device = choose_device("cpu" if device_choice == "auto" and notes else device_choice)
        if backend == "auto" and (lack := dispatch.native_lack(device.type)):
            notes.append(lack)
            backend = "reference"
        served_by = dispatch.resolve(backend, device.type)
        tuned = dispatch.implementations(served_by, device.type)
    return {
        "versions": {
            "deltafold": __version__,
            "python": platform.python_version(),
            "system": platform.platform(),
            **{name: _version(name) for name in _PACKAGES},
            "cuda": torch.version.cuda,
        },
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "devices": {**dict(devices), "cpu": device_name(torch.device("cpu"))},
        "device": str(device),
        "backend": served_by,
        "operators": {name: served_by if name in tuned else "reference" for name in sorted(dispatch.REFERENCES)},
        "notes": notes,
    }


def run_checks(device_choice: str, backend: str, dtype_choice: str) -> Iterator[Check]:
    """Each training operator against its reference, forward and backward; then steps of training and decoding."""
    device = choose_device(device_choice)
    dtype = choose_dtype(dtype_choice, device)
    if dtype not in (torch.bfloat16, torch.float32):
        raise F.InputError(
            f"--dtype {dtype_choice} cannot be checked, because it cannot train. Use bfloat16 or float32."
        )
    limit, inputs = operator_calls.TOLERANCES[dtype], cache(partial(layer_calls.samples, device, dtype))
    names = layer_calls.samples("meta", dtype)
    common = {"steps": _STEPS, "lr": 1e-3, "warmup": 0, "schedule": "constant"}
    runs = {
        "training: experts, MTP": (_small("tiny-moe"), common),
        "training: LoRA, remat, TV": (
            _small("tiny"),
            {**common, "lora_rank": 8, "remat": True, "mtp_depth": 2, "mtp_loss": "tv"},
        ),
    }
    # Large weights give every layer a say. Each token takes all experts, so that no rounding can change a route.
    decodes = {
        "decoding": (_small("tiny", tied_head=False, init_std=0.1), 0),
        "decoding: experts, drafts": (_small("tiny-moe", experts=2, init_std=0.1), 2),
    }
    with nullcontext() if device.type == "cpu" else device_module(device).device(device):
        for name in names:
            yield _checked(name, limit, lambda name=name: operator_calls.errors(inputs()[name], backend))  # type: ignore[misc]
        for name, (config, options) in runs.items():  # errors add up over layers and steps
            yield _checked(name, 5 * limit, partial(_training_errors, config, options, device, backend, dtype))
        for name, (config, drafts) in decodes.items():
            yield _checked(name, 10 * limit, partial(_decoding_errors, config, drafts, device, backend, dtype))


def _checked(name: str, limit: float, measure: Callable[[], dict[str, float]]) -> Check:
    with dispatch.recording() as calls:
        try:
            errors = measure()
        except Exception:  # the report must go on, and say where this one broke
            return Check(name, limit, failure=traceback.format_exc(-4).rstrip(), notes=list(calls.declined.values()))
    notes = list(calls.declined.values())
    if broken := [what for what, error in errors.items() if not math.isfinite(error)]:
        return Check(name, limit, failure=f"{broken[0]} is not finite", notes=notes)
    worst = max(errors, key=errors.__getitem__)
    passed = errors[worst] <= limit
    skipped = passed and (name in calls.declined or not calls.served)
    return Check(name, limit, passed, errors[worst], worst, notes=notes, skipped=skipped)


def _small(preset: str, **changes: Any) -> models.Config:
    """One block of each kind, with the released models' head sizes, for which the kernels are tuned."""
    sizes = {"delta_key_heads": 1, "delta_value_heads": 2, "delta_key_dim": 128, "delta_value_dim": 128}
    config = models.preset(preset, heads=2, kv_heads=1, head_dim=256, rotary_dim=64, **sizes, **changes)
    return replace(config, blocks=config.blocks[-2:])


def _documents() -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in _LENGTHS]


def _training_errors(
    config: models.Config, options: dict[str, Any], device: torch.device, backend: str, dtype: torch.dtype
) -> dict[str, float]:
    """Losses, gradient norms and the fall of the loss, against the reference in float32 on the CPU."""
    batch = F.pack(_documents(), 80)

    def curve(**where: Any) -> dict[str, float]:
        stepper = Stepper(config, Settings(**options, **where))
        steps = [reading.wait() for reading in [stepper.step(batch) for _ in range(_STEPS)]]
        figures = {f"{name} of step {step['step']}": step[name] for step in steps for name in ("loss", "grad_norm")}
        return figures | {"the fall of the loss": steps[0]["loss"] - steps[-1]["loss"]}

    expected = curve(device="cpu", backend="reference", dtype="float32")
    found = curve(device=str(device), backend=backend, dtype=dtype_name(dtype))
    return {name: abs(found[name] / value - 1) for name, value in expected.items()}


def _decoding_errors(
    config: models.Config, drafts: int, device: torch.device, backend: str, dtype: torch.dtype
) -> dict[str, float]:
    """How far each greedy token's logit lies below the best, in standard deviations of the reference's logits.

    Tokens themselves may differ at a near tie.
    """
    params, prompts = models.init(config, dtype=dtype), _documents()
    model = Checkpoint(config, F.tree.map(lambda leaf: leaf.to(device), params))
    done = generate(model, prompts, _NEW_TOKENS, drafts, stop_tokens=(), run=F.Run(backend))
    batch = F.pack([prompt + request.tokens for prompt, request in zip(prompts, done, strict=True)])
    logits = models.logits(config, F.tree.map(torch.Tensor.float, params), batch, run=F.Run("reference"))
    errors = {}
    for prompt, request, rows in zip(prompts, done, F.unpack(batch, logits), strict=True):
        for number, (token, row) in enumerate(zip(request.tokens, rows[len(prompt) - 1 : -1], strict=True), 1):
            errors[f"token {number} after a prompt of {len(prompt)}"] = float((row.max() - row[token]) / row.std())
    return errors


def _devices(kind: str, notes: list[str]) -> list[tuple[str, str]]:
    try:
        found = [torch.device(kind, index) for index in range(device_count(kind))]
        sizes = [device_module(device).get_device_properties(device).total_memory for device in found]
    except (F.InputError, RuntimeError) as error:
        notes.append(str(error))
        return []
    return [(str(d), f"{device_name(d)}, {size / 2**30:.0f} GiB") for d, size in zip(found, sizes, strict=True)]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Take the log's warnings into the report, such as those of a back end that loads only in part."""
    notes: list[str] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            notes.append(record.getMessage())
        return False

    dispatch.log.addFilter(divert)
    try:
        yield notes
    finally:
        dispatch.log.removeFilter(divert)
