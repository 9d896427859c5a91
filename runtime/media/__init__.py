"""Images, video and time series: their sizes from headers, their tokens in a prompt, and their decoded values."""

from .processor import Item, Processor

__all__ = ["Item", "Processor"]
