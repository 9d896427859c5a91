"""Train and decode the Qwen3.5 family as pure functions on PyTorch.

Use it as `from deltafold import functional as F, models, parallel, runtime`.
"""

__version__ = "0.2.0"
