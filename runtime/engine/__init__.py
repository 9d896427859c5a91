"""Generating text: a tensor-free scheduler, a runner that owns the cache, and the engine that joins them."""

from .completion import generate
from .engine import Engine
from .request import Request

__all__ = ["Engine", "Request", "generate"]
