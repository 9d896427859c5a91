"""Hugging Face model folders and PEFT adapter folders."""

from .loading import Checkpoint, load
from .saving import export, save, save_adapter
from .source import Source, describe

__all__ = ["Checkpoint", "Source", "describe", "export", "load", "save", "save_adapter"]
