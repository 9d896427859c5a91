"""The checks of `doctor --check` on one device: operators, doubtful uses of torch's own, training and decoding."""

import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch

from ... import functional as F
from ... import models
from ...functional.core import dispatch
from ...functional.testing import operator_calls
from ...functional.testing.operator_calls import Sample
from ...models.testing import layer_calls
from ..checkpoint import Checkpoint
from ..checkpoint.dtypes import dtype_name
from ..engine.completion import generate
from ..settings import Settings
from ..system.devices import choose_device, choose_dtype, device_module
from ..training.train_step import Stepper
from .doubtful_calls import doubtful_calls

PASSED, FAILED = "passed", "failed"
NOT_CHECKED = "not checked"  # the back end declined a call, so its own code never ran
NO_KERNEL = "no kernel"  # on the CPU, the reference would have been compared with itself

_STEPS, _NEW_TOKENS, _LENGTHS, _TIMED_CALLS = 3, 8, (70, 5, 53), 3


@dataclass
class Check:
    """`error` is the largest one found, in what `worst` names. A check that raised has `failure` instead."""

    name: str
    limit: float
    status: str = FAILED
    error: float | None = None
    worst: str | None = None
    failure: str | None = None
    notes: list[str] = field(default_factory=list)  # why a back end declined
    milliseconds: float | None = None  # of a forward and its backward
    reference_milliseconds: float | None = None


def run_checks(device_choice: str, backend: str, dtype_choice: str) -> Iterator[Check]:
    """Each check as it ends. All compare with the reference in float32 on the CPU."""
    device = choose_device(device_choice)
    dtype = choose_dtype(dtype_choice, device)
    if dtype not in (torch.bfloat16, torch.float32):
        raise F.InputError(
            f"--dtype {dtype_choice} cannot be checked, because it cannot train. Use bfloat16 or float32."
        )
    limit = operator_calls.TOLERANCES[dtype]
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
        for calls in layer_calls.samples, doubtful_calls:
            samples_on = cache(partial(calls, dtype=dtype))
            for name in samples_on(torch.device("cpu")):
                yield _check_call(name, limit, samples_on, device, backend)
        for name, (config, options) in runs.items():  # errors add up over layers and steps
            yield checked(name, 5 * limit, partial(_training_errors, config, options, device, backend, dtype), device)
        for name, (config, drafts) in decodes.items():
            yield checked(name, 10 * limit, partial(_decoding_errors, config, drafts, device, backend, dtype), device)


def checked(name: str, limit: float, measure: Callable[[], dict[str, float]], device: torch.device | None) -> Check:
    """Judge the errors that `measure` finds. `device` is that of the operators which it calls, if it calls any."""
    with dispatch.recording() as calls:
        try:
            errors = measure()
        except Exception:  # the report must go on, and say where this one broke
            return Check(name, limit, failure=traceback.format_exc(-4).rstrip(), notes=list(calls.declined.values()))
    notes = list(calls.declined.values())
    if broken := [what for what, error in errors.items() if not math.isfinite(error)]:
        return Check(name, limit, failure=f"{broken[0]} is not finite", notes=notes)
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > limit:
        status = FAILED
    elif calls.declined:
        status = NOT_CHECKED
    else:
        status = NO_KERNEL if device == torch.device("cpu") and not calls.served else PASSED
    return Check(name, limit, status, errors[worst], worst, notes=notes)


def _check_call(
    name: str, limit: float, samples_on: Callable[[torch.device], dict[str, Sample]], device: torch.device, backend: str
) -> Check:
    def measure() -> dict[str, float]:
        return operator_calls.errors(samples_on(device)[name], backend, samples_on(torch.device("cpu"))[name])

    check = checked(name, limit, measure, device)
    if check.status == PASSED:
        try:
            check.milliseconds = _milliseconds(samples_on(device)[name], backend, device)
            check.reference_milliseconds = _milliseconds(samples_on(device)[name], "reference", device)
        except Exception:  # this is the first time that the reference runs on the device
            check.status, check.failure = FAILED, traceback.format_exc(-4).rstrip()
    return check


def _milliseconds(sample: Sample, backend: str, device: torch.device) -> float:
    times = []
    for _ in range(_TIMED_CALLS):
        device_module(device).synchronize(device)
        began = time.perf_counter()
        operator_calls.forward_and_backward(sample, F.Run(backend))
        device_module(device).synchronize(device)
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def _small(preset: str, **changes: Any) -> models.Config:
    """One block of each kind, with the released models' head sizes, for which the kernels are tuned."""
    sizes: dict[str, Any] = {"delta_key_heads": 1, "delta_value_heads": 2, "delta_key_dim": 128, "delta_value_dim": 128}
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
