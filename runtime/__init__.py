"""Everything with effects: devices, checkpoints, data, the trainer, the engine, decisions and the command line."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `deltafold --help` does not wait for torch.
_HOMES = {
    "Checkpoint": "checkpoint",
    "load": "checkpoint",
    "save": "checkpoint",
    "save_adapter": "checkpoint",
    "save_state": "checkpoint.state",
    "load_state": "checkpoint.state",
    "Settings": "settings",
    "train": "training.trainer",
    "evaluate": "training.evaluation",
    "decide": "decisions.evaluation",
    "compare": "decisions.evaluation",
    "calibrate": "decisions.evaluation",
    "diagnose": "diagnostics.doctor",
    "batches": "data",
    "Tokenizer": "text",
    "spawn": "system.launch",
    "Engine": "engine",
    "generate": "engine",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
