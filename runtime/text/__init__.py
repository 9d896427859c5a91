"""Tokenizers and chat templates. Nothing here needs torch."""

from .tokenizer import Tokenizer

__all__ = ["Tokenizer"]
