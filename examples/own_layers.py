"""Two new layers, from their formulas to a model that answers.

pytest examples/own_layers.py
python examples/own_layers.py RUN     # trains on two ranks. After any interruption, add --resume
deltafold generate --import examples/own_layers.py --model RUN/model --prompt "Capital of Kenya?"
"""

import sys
from functools import partial

import torch

from deltafold import functional as F
from deltafold import models, runtime


def projection(inputs, **outputs):
    parts = tuple(F.Part(name, size) for name, size in outputs.items())
    return {"weight": F.Param((sum(outputs.values()), inputs), (None, "embed"), F.normal(inputs**-0.5), parts=parts)}


def gru_spec(config):
    size = config.hidden_size
    return {"inputs": projection(size, gate_proj=size, value_proj=size), "out": projection(size, out_proj=size)}


def recur(params, x, state, continues, run):
    """A minimal GRU, `h = (1 - z) h + z v`, over `x` [B, T, D]. Returns its output and the last state [B, D]."""
    gates, values = F.linear(params["inputs"], x, run=run).chunk(2, -1)
    states = []
    for t in range(x.shape[1]):
        state = torch.lerp(state * continues[:, t, None], values[:, t], gates[:, t].sigmoid())
        states.append(state)
    return F.linear(params["out"], torch.stack(states, 1), run=run), state


def gru(config, params, x, context, run):
    return recur(params, x, torch.zeros_like(x[:, 0]), context.positions > 0, run)[0]  # documents start from zeros


def gru_step(config, params, x, cache, place, run):
    y, cache["h"] = recur(params, x, cache["h"], place.positions > 0, run)
    return y


def gru_cache(config, params, sizes, run):
    return {"h": models.State((config.hidden_size,))}  # deltafold resets it, and takes rejected drafts back


def local_spec(config):
    size, width = config.hidden_size, config.heads * config.head_dim
    return {"qkv": projection(size, q_proj=width, k_proj=width, v_proj=width), "out": projection(width, o_proj=size)}


def attend(config, params, x, positions, attention, run):
    """Attention over the last `config.window` tokens, with rotary positions."""
    q, k, v = F.linear(params["qkv"], x, run=run).unflatten(-1, (3, config.heads, -1)).unbind(2)
    cos, sin = F.rotary_angles(positions, config.head_dim, 1e4)
    q, k = F.norm_rope(q, None, cos, sin, run=run), F.norm_rope(k, None, cos, sin, run=run)
    return F.linear(params["out"], attention(q, k, v, window=config.window, run=run).flatten(2), run=run)


def local(config, params, x, context, run):
    return attend(config, params, x, context.rotary_positions, partial(F.attention, context=context), run)


def local_step(config, params, x, cache, place, run):
    return attend(config, params, x, place.rotary_positions, partial(F.cached_attention, cache=cache, place=place), run)


def local_cache(config, params, sizes, run):
    return {name: models.Paged((config.heads, config.head_dim)) for name in ("keys", "values")}


GRU = models.register(models.Layer("gru", gru_spec, gru, gru_step, gru_cache))
LOCAL = models.register(models.Layer("local", local_spec, local, local_step, local_cache, settings={"window": 16}))
BLOCKS = (GRU, models.MLP), (LOCAL.with_settings(window=32), models.MLP), (LOCAL, models.MLP)
CONFIG = models.Config(vocab_size=272, hidden_size=64, blocks=BLOCKS, mlp_size=128, heads=4, kv_heads=4, head_dim=16)


def test_the_hybrid_is_causal_and_keeps_documents_apart():
    logits = partial(models.logits, CONFIG, models.init(CONFIG))
    F.testing.assert_causal(logits, list(b"A short document"))
    F.testing.assert_packing_invariant(logits, [list(b"One document"), list(b"and another")])


def test_the_hybrid_decodes_as_it_trains():
    models.testing.assert_decodes(CONFIG, models.init(CONFIG), length=48)


def main(out, resume):
    capitals = {"Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Vietnam": "Hanoi"}
    turns = [(f"Capital of {country}?", city) for country, city in capitals.items()]
    chats = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    settings = runtime.Settings(
        out=out, resume=resume, optimizer="muon", lr=1e-2, steps=40, save_every=10, batch=2, seq_len=64, nproc=2
    )
    runtime.train(settings, model=CONFIG, data=chats)


if __name__ == "__main__":
    main(sys.argv[1], resume="--resume" in sys.argv)
