"""Hugging Face model folders and PEFT adapter folders."""

from .loading import Checkpoint, load
from .saving import export, save, save_adapter
from .source import Source, base_of, describe

__all__ = ["Checkpoint", "Source", "base_of", "describe", "export", "load", "save", "save_adapter"]
