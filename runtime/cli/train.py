"""`deltafold train`."""

import json
import os

from ..settings import Settings
from ..system.signals import exiting_on_second_signal
from ..system.terminal import is_first_rank
from .options import AsJson, takes_settings


@takes_settings(
    first=("model", "data", "out", "lora_rank", "epochs", "steps", "lr", "seq_len", "batch", "eval_split", "remat",
           "resume"),
    adapter="A PEFT LoRA folder, or a LoRA run's checkpoints/step-N, to train further.",
)  # fmt: skip
def train(settings: Settings, as_json: AsJson = False) -> None:
    """Train a model, or a LoRA adapter for it. With no options, a tiny model learns a built-in text."""
    from ..training import trainer

    with exiting_on_second_signal():
        result = trainer.train(settings)
    if as_json and is_first_rank():
        folders = {"out": result.out, "folder": result.folder, "best": result.best}
        print(json.dumps(result.metrics | {name: str(path) for name, path in folders.items() if path}))
    elif result.settings.data is None and result.folder.name == "model" and "RANK" not in os.environ:
        from ..engine.streaming import show_sample

        show_sample(result.folder, result.settings.device)
