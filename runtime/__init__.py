"""Everything with effects: devices, checkpoints, data, the trainer, the engine, decisions and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpoint import Checkpoint, load, save, save_adapter
    from .checkpoint.state import load_state, save_state
    from .data import batches
    from .decisions.evaluation import calibrate, compare, decide
    from .diagnostics.doctor import diagnose
    from .engine import Engine, generate
    from .objectives.grpo import GRPO
    from .objectives.protocol import Objective
    from .settings import Settings
    from .system.launch import spawn
    from .text import Tokenizer
    from .training.evaluation import evaluate
    from .training.trainer import train

# Names load on first use, so that `deltafold --help` does not wait for torch.
_HOMES = {
    "Checkpoint": "checkpoint",
    "load": "checkpoint",
    "save": "checkpoint",
    "save_adapter": "checkpoint",
    "save_state": "checkpoint.state",
    "load_state": "checkpoint.state",
    "Settings": "settings",
    "Objective": "objectives.protocol",
    "GRPO": "objectives.grpo",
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
__all__ = [
    "GRPO", "Checkpoint", "Engine", "Objective", "Settings", "Tokenizer", "batches", "calibrate", "compare", "decide",
    "diagnose", "evaluate", "generate", "load", "load_state", "save", "save_adapter", "save_state", "spawn", "train",
]  # fmt: skip


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
