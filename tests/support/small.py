"""Models small enough for Triton's interpreter, with weights that hide no fault."""

import torch

from deltafold import functional as F
from deltafold import models
from deltafold.models.families.qwen3_5 import qwen3_5


def hybrid(experts=0, mtp_heads=0):
    """One GatedDeltaNet block and one attention block."""
    sizes = {"experts": experts, "experts_per_token": 2, "expert_size": 16, "shared_expert_size": 16}
    return qwen3_5(
        [False, True], mtp_heads, vocab_size=40, hidden_size=32, heads=2, kv_heads=1, head_dim=16, rotary_dim=8,
        delta_key_heads=1, delta_value_heads=2, delta_key_dim=16, delta_value_dim=16,
        **(sizes if experts else {"mlp_size": 48}),
    )  # fmt: skip


def lively(config, seed=0, dtype=torch.float32, device="cpu"):
    """Random norms, and a decay slow enough for the state to cross chunks and boundaries."""
    generator = torch.Generator().manual_seed(seed)

    def disturbed(path, leaf):
        spread = 0.3 if leaf.ndim == 1 or path.endswith("conv") else 0.5 * leaf.shape[-1] ** -0.5
        return (leaf + spread * torch.randn(leaf.shape, generator=generator) - 5 * path.endswith("a_log")).to(leaf)

    return F.tree.map(lambda leaf: leaf.to(device), F.tree.map_with_path(disturbed, models.init(config, seed, dtype)))


def documents(lengths, vocabulary=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]
