"""Compose a new hybrid from deltafold's layers and one of your own, and train it:  python examples/new_hybrid.py"""

from functools import partial

from deltafold import functional as F
from deltafold import models

VERSES = [
    b"Row, row, row your boat, gently down the stream.",
    b"Merrily, merrily, merrily, merrily, life is but a dream.",
    b"Rain, rain, go away, come again another day.",
]


def gated_conv_spec(config):
    size = config.hidden_size
    return {
        "up": {"weight": F.Param((2 * size, size), (None, "embed"), parts=(F.Part("up_proj", 2 * size),))},
        "taps": F.Param((size, config.conv_width), (None, None), F.normal(0.5)),
        "down": {"weight": F.Param((size, size), ("embed", None), parts=(F.Part("down_proj", size),))},
    }


def gated_conv(config, params, x, context, run):
    """A short convolution inside each document, times a gate: [B, T, D] -> [B, T, D]."""
    signal, gate = F.linear(params["up"], x, run=run).chunk(2, -1)
    mixed = F.causal_conv(signal, params["taps"], context, run=run)
    return F.linear(params["down"], mixed * gate.sigmoid(), run=run)


GATED_CONV = models.Layer("gated_conv", gated_conv_spec, gated_conv)

# fmt: off
CONFIG = models.Config(
    vocab_size=256, hidden_size=64, tied_head=True,
    blocks=((GATED_CONV, models.MLP), (models.DELTA_NET,), (models.ATTENTION, models.MOE)),
    mlp_size=128,
    delta_key_heads=2, delta_value_heads=4, delta_key_dim=16, delta_value_dim=16,
    heads=4, kv_heads=2, head_dim=16, rotary_dim=8,
    experts=4, experts_per_token=2, expert_size=32, shared_expert_size=32,
)
# fmt: on


def main(steps=40):
    params = models.init(CONFIG, seed=0)
    documents = [list(verse) for verse in VERSES]
    F.testing.assert_packing_invariant(partial(models.logits, CONFIG, params), documents)

    batch = F.pack(documents, length=96)
    grad_fn = F.value_and_grad(partial(models.loss, CONFIG), has_aux=True)
    optimizer = F.chain(F.clip_by_global_norm(1.0), F.adamw(F.schedule(1e-2, steps, warmup=steps // 10)))
    state = optimizer.init(params)
    for step in range(steps):
        (_, metrics), grads = grad_fn(params, batch)
        params, state, _ = F.step(optimizer, params, grads, state, donate=True)
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step + 1:3}  cross-entropy {metrics['ce']:.3f}")


if __name__ == "__main__":
    main()
