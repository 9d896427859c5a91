"""TMA descriptors that clip a tile at the end of its document.

Triton ships these as a helper beside its language, with no promise that they stay. They were tried on Triton 3.6.
"""

from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

__all__ = ["create_ragged_descriptor", "to_ragged_indices"]
