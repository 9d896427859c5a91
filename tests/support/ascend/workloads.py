"""Record the Triton launches of real-sized models, on meta tensors."""

import dataclasses
from functools import partial

import torch

from deltafold import functional as F
from deltafold import models
from deltafold.models import lora
from deltafold.models.inference import cache as decoding


def on_meta(spec, dtype):
    return F.tree.map(lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype or dtype, device="meta"), spec)


def train_and_decode(name, dtype):
    """Everything that training, scoring and decoding do to one block of each kind."""
    config = models.preset(name, layers=4)
    config = dataclasses.replace(config, blocks=config.blocks[-2:])
    params, adapter = on_meta(models.spec(config), dtype), on_meta(lora.spec(config, dropout=0.1), torch.float32)
    batch = F.pack([[0] * length for length in (30000, 2700, 1, 32000)], 32768, device="meta")

    def adapted_logprobs(adapter):
        return models.token_logprobs(config, lora.attach(params, adapter), batch, run=F.Run(key=1)).sum()

    loss = partial(models.loss, config, options=models.LossOptions(mtp_loss="tv"))
    _, grads = F.value_and_grad(loss, has_aux=True)(params, batch)
    F.value_and_grad(adapted_logprobs)(adapter)
    for precision in (F.master_weights, F.stochastic_rounding):
        optimizer = precision(F.adamw(1e-4))
        F.step(optimizer, params, grads, optimizer.init(params), donate=True)

    with torch.no_grad():
        run = decoding.for_decoding(F.Run())
        cache = decoding.init_cache(config, params, 256, 4096, drafts=3, page_size=128)
        for start in (0, 100):
            tokens, place = decoding.place_prefill(config, cache, [[0] * 100, [0] * 900], [0, 1], [start] * 2, run)
            decoding.extend(config, params, cache, tokens, place, run)
        for sequences, count in ((1, 1), (256, 4)):
            slots = torch.arange(sequences, device="meta")
            place = decoding.place_step(config, cache, slots, slots, count, run)
            decoding.extend(config, params, cache, place.positions, place, run)
