"""Small models for the decoding tests, and what they generate without a cache."""

import random
from functools import cache, partial

import torch

from deltafold import functional as F
from deltafold import models
from deltafold.models.families.qwen3_5 import qwen3_5
from deltafold.runtime.checkpoint import Checkpoint
from deltafold.runtime.text import Tokenizer

SIZES = {
    "vocab_size": 272, "hidden_size": 32, "heads": 4, "kv_heads": 2, "head_dim": 16, "rotary_dim": 8, "rope_theta": 1e3,
    "delta_key_heads": 2, "delta_value_heads": 4, "delta_key_dim": 16, "delta_value_dim": 8, "mlp_size": 64,
}  # fmt: skip
EXPERTS = {"experts": 4, "experts_per_token": 2, "expert_size": 32, "shared_expert_size": 32}
TEXT = b"a river folds into its delta, drops the silt that it carried, and then wanders by many mouths to the sea. "


def perturbed(params, seed=0):
    """At initialisation states decay at once, norms are neutral and attention is flat, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)

    def leaf(path, x):
        spread = 0.3 if x.ndim == 1 or path.endswith("conv") else 0.7 / x.shape[-1] ** 0.5
        return x + spread * torch.randn(x.shape, generator=generator) - 4 * path.endswith("a_log")

    return F.tree.map_with_path(leaf, params)


def random_model(**changes):
    config = qwen3_5([False, True], **{**SIZES, **changes})
    return Checkpoint(config, perturbed(models.init(config)), Tokenizer.byte_level())


def words(seed, length):
    start = random.Random(seed).randrange(len(TEXT))
    return [TEXT[(start + offset) % len(TEXT)] for offset in range(length)]


@cache
def trained_model():
    """It has half learned TEXT, so some of its drafts are accepted and some are not."""
    ckpt = random_model()
    optimizer, params = F.adamw(1e-2), ckpt.params
    loss = partial(models.loss, ckpt.config, options=models.LossOptions(mtp_depth=2, mtp_weight=0.5))
    state, grad_fn = optimizer.init(params), F.value_and_grad(loss, has_aux=True)
    for step in range(25):
        _, grads = grad_fn(params, F.pack([words((step << 8) + row, 32) for row in range(6)], 32))
        params, state, _ = F.step(optimizer, params, grads, state)
    return Checkpoint(ckpt.config, params, ckpt.tokenizer)


def moved(ckpt, device, dtype=torch.float32):
    def leaf(path, x):
        keeps = x.itemsize == 1 or path.endswith((".scale", ".a_log", "delta_net.norm"))
        return x.to(device) if keeps else x.to(device, dtype)

    return Checkpoint(ckpt.config, F.tree.map_with_path(leaf, ckpt.params), ckpt.tokenizer)


def with_adapter(ckpt):
    adapter = perturbed(models.lora.init(ckpt.config, rank=4, alpha=1), seed=1)
    return Checkpoint(ckpt.config, models.lora.attach(ckpt.params, adapter), ckpt.tokenizer)


def in_fp8(ckpt):
    return Checkpoint(ckpt.config, models.fp8.quantize(ckpt.config, ckpt.params), ckpt.tokenizer)


def forward_logits(ckpt, document, run=F.Run()):
    """[T, V] from the training forward."""
    batch = F.pack([document], device=ckpt.params["norm"].device)
    return models.logits(ckpt.config, ckpt.params, batch, run=run)[0]


def greedy_regret(ckpt, request, run=F.Run()):
    """How far the worst of a request's tokens scores below the training forward's best. Greedy decoding has 0."""
    logits = forward_logits(ckpt, request.prompt + request.tokens[:-1], run)[len(request.prompt) - 1 :].float()
    chosen = logits.gather(1, torch.tensor(request.tokens, device=logits.device)[:, None])[:, 0]
    return float((logits.amax(1) - chosen).max())


def finish(engine):
    while engine.busy:
        engine.step()
