"""Host topology: which cores and interrupts are near which device."""

from .binding import bound_to_device

__all__ = ["bound_to_device"]
