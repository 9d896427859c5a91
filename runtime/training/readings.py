"""Bring a step's numbers to the host without making the host wait."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...functional.core.dispatch import say_once
from ..system.devices import device_module

# The trainer's own columns of metrics.jsonl, beside those that start with `eval_`.
_TAKEN = frozenset((
    "step", "epoch", "loss", "grad_norm", "lr", "skipped", "tokens", "seconds", "tokens_per_s", "tflops", "mfu",
    "memory_gib", "initial_eval_loss",
))  # fmt: skip


def without_clashes(metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A loss's metrics, with `user_` before each name that would overwrite one of the trainer's."""
    renamed = {}
    for name, value in metrics.items():
        logged = str(name)
        while logged in _TAKEN or logged.startswith("eval_") or (logged != name and logged in metrics):
            logged = f"user_{logged}"
        if logged != str(name):
            say_once(f"The trainer has a metric of its own called {name!r}, so yours is logged as {logged!r}.")
        renamed[logged] = value
    return renamed


class Moment:
    """The time at which the device gets as far as the work queued up to now."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type != "cpu":
            self._event = device_module(device).Event(enable_timing=True)
            self._event.record(device_module(device).current_stream(device))

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits until the device has got here."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


def _by_depth(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each MTP depth: the total variation from the acceptance, or a bound on that from the cross-entropy."""
    if "mtp_acceptance" in values:
        return {"mtp_tv": 1 - values["mtp_acceptance"]}
    if "mtp_ce" not in values or "ce" not in values:
        return {}
    # If the main head fits the data, a head's extra loss is its divergence from it. That bounds their overlap, by
    # Pinsker's inequality when it is small and by Bretagnolle and Huber's when it is large.
    divergence = (values["mtp_ce"] - values["ce"]).clamp(min=0)
    return {"mtp_implied_acceptance": torch.maximum(1 - (divergence / 2).sqrt(), (-divergence).exp() / 2)}


class Reading:
    """A step's metrics on their way to the host, in one copy."""

    def __init__(
        self, step: int, values: Mapping[str, Tensor], start: Moment, tokens: int, flops: float, peak: float | None
    ) -> None:
        self.step = step
        self._start = start
        self._tokens = tokens
        self._flops = flops
        self._peak = peak
        self._shapes = {name: value.shape for name, value in values.items()}
        joined = torch.cat([value.float().flatten() for value in values.values()])
        self._host = torch.empty(joined.shape, pin_memory=joined.device.type != "cpu").copy_(joined, non_blocking=True)
        self.end = Moment(joined.device)

    def wait(self) -> dict[str, Any]:
        """The metrics as numbers and lists. Read them after the next step is queued, and the device never idles."""
        seconds = self.end.seconds_since(self._start)
        pieces = self._host.split([shape.numel() for shape in self._shapes.values()])
        values = {name: piece.view(shape) for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)}
        load = values.get("expert_load")
        if load is not None and load.ndim == 2:  # [routers, experts] is too much for a line a step
            values |= {"expert_load": load.amax(-1) * load.shape[-1], "idle_experts": (load == 0).float().mean()}
        values |= _by_depth(values)
        return {
            "step": self.step,
            **{name: value.tolist() for name, value in values.items()},
            "tokens": self._tokens,
            "seconds": seconds,
            "tokens_per_s": self._tokens / seconds,
            "tflops": self._flops / seconds / 1e12,
            **({"mfu": self._flops / seconds / self._peak} if self._peak else {}),
        }
