"""Tokenizers and chat templates."""

from .tokenizer import Tokenizer

__all__ = ["Tokenizer"]
