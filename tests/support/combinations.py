"""A run with any choice of features, on models so small that it takes a fraction of a second."""

import dataclasses
import random
from itertools import combinations

import torch

from deltafold import functional as F
from deltafold import models, runtime
from support.decision_cases import case
from support.decoding_models import perturbed
from support.media import chat, small_multimodal, wave, write_image, write_records
from support.post_training import REWARDS

FEATURES = {
    "objective": ("lm", "decision", "dpo", "grpo", "distill"),
    "mesh": ("fsdp=2", "sp=2", "tp=2", "fsdp=2,ep=2"),
    "layers": ("dense", "experts", "own"),
    "media": (None, "frozen", "trained"),
    "weights": ("plain", "quantised", "stored in FP8"),
    "lora": (False, True),
    "matmul": (None, "float8"),
    "optimizer": ("adamw", "muon"),
    "remat": (False, True),
    "drafts": (0, 1),
    "backend": ("auto", "reference"),
    "resumed": (False, True),
}
REFUSED = {  # by the words of the message
    "spreads experts, but this model has none": [(("mesh", "fsdp=2,ep=2"), ("layers", "dense"))],
    "--drafts has no effect": [(("objective", name), ("drafts", 1)) for name in ("lm", "decision", "dpo")],
    "decisions train an adapter": [(("objective", "decision"), ("lora", False))],
    "float8 is for frozen weights": [(("weights", "quantised"), ("lora", False))],
}


def pairs_in(run):
    return set(combinations(run.items(), 2))


def pairwise_cover(seed):
    """Runs among which any two choices meet, unless they are refused together."""
    rng, refused = random.Random(seed), {pair for pairs in REFUSED.values() for pair in pairs}
    drawn = [{name: rng.choice(choices) for name, choices in FEATURES.items()} for _ in range(1000)]
    pool = [(run, pairs) for run in drawn if not (pairs := pairs_in(run)) & refused]
    unmet, cover = set().union(*(pairs for _, pairs in pool)), []
    while unmet:
        run, _ = max(pool, key=lambda entry: len(entry[1] & unmet))
        for name in FEATURES:  # each choice in turn becomes the one that adds the most
            others = [other for choice in FEATURES[name] if not pairs_in(other := run | {name: choice}) & refused]
            run = max(others, key=lambda other: len(pairs_in(other) & unmet))
        cover.append(run)
        unmet -= pairs_in(run)
    return cover


def leaky_spec(config):
    def projection(name, shape, axes):
        return {"weight": F.Param(shape, axes, F.normal(0.1), parts=(F.Part(name, shape[0]),))}

    wide, narrow = 2 * config.hidden_size, config.hidden_size
    return {
        "up": projection("in_proj", (wide, narrow), ("mlp", "embed")),
        "down": projection("out_proj", (narrow, wide), ("embed", "mlp")),
    }


def leak(params, x, state, continues, run):
    """A running sum that fades, between two projections that `tp` cuts."""
    states = []
    for value, goes_on in zip(F.linear(params["up"], x, run=run).unbind(1), continues.unbind(1), strict=True):
        states.append(state := 0.9 * state * goes_on[:, None] + value)
    return F.linear(params["down"], torch.stack(states, 1).tanh(), run=run), state


def leaky(config, params, x, context, run):
    return leak(params, x, x.new_zeros(()), context.positions > 0, run)[0]


def leaky_step(config, params, x, cache, place, run):
    y, cache["sum"] = leak(params, x, cache["sum"], place.positions > 0, run)
    return y


def leaky_cache(config, params, sizes, run):
    return {"sum": models.State((len(params["up"]["weight"]),))}


LEAKY = models.register(models.Layer("leaky", leaky_spec, leaky, leaky_step, leaky_cache))


def model_with(layers):
    """Both encoders and an MTP head. Each projection's halves are multiples of 16, as FP8 matmuls need."""
    ckpt = small_multimodal("tiny" if layers == "dense" else "tiny-moe")
    config = ckpt.config if layers == "dense" else dataclasses.replace(ckpt.config, shared_expert_size=32)
    if layers == "own":
        config = dataclasses.replace(config, blocks=((LEAKY, models.MOE), (models.ATTENTION, LEAKY)))
    return runtime.Checkpoint(config, perturbed(models.init(config)), ckpt.tokenizer)


def write_files(folder):
    """Each model in float32 and in block FP8, a teacher, and each objective's records with and without media."""
    for layers in FEATURES["layers"]:
        runtime.save(ckpt := model_with(layers), folder / layers)
        runtime.save(ckpt, folder / f"{layers}-fp8", "float8")
    runtime.save(dataclasses.replace(ckpt, params=perturbed(ckpt.params, 1)), folder / "teacher")
    write_image(folder / "a.png", 64, 64), write_image(folder / "b.png", 32, 96)
    shown = [("<image>", {"images": ["a.png"]}), ("", {}), ("<image>", {"images": ["b.png"]})]
    shown.append(("<time_series>", {"time_series": wave(40).tolist()}))
    for name, media in ("text", [("", {})] * 4), ("media", shown):
        asked = [(f"{mark}Is {'it ' * n}{n}?", columns) for n, (mark, columns) in enumerate(media)]
        records = {
            "lm": [chat(text, "It is, or so I have been told.", **columns) for text, columns in asked],
            "decision": [
                case(str(n), {"x": 1 + n, "y": 2}) | {"images": columns.get("images", [])}
                for n, (_, columns) in enumerate(asked)
            ],
            "dpo": [{"prompt": text, "chosen": "Yes", "rejected": "Never", **columns} for text, columns in asked],
            "prompts": [{"prompt": text, **columns} for text, columns in asked],
        }
        for kind, values in records.items():
            write_records(folder / f"{kind}-{name}.jsonl", *values)


def is_exact(run):
    """Whether every product is in float32."""
    return run["weights"] != "quantised" and not run["matmul"]


def settings_of(run, folder, out):
    """Two steps of two examples, for two ranks."""
    objective, samples = run["objective"], run["objective"] in ("grpo", "distill")
    own = {
        "lm": {"seq_len": 80},
        "decision": {"lora_targets": "all-linear"} if run["lora"] else {},
        "grpo": {"reward": f"{REWARDS}:even_share", "group": 3, "beta": 0.1, "updates": 1 + is_exact(run)},
        "distill": {"teacher": folder / "teacher"},
    }
    rate = 2e-3 if objective == "grpo" else 1e-2  # four larger updates would magnify rounding a thousandfold
    return runtime.Settings(
        model=folder / (run["layers"] + "-fp8" * (run["weights"] == "stored in FP8")),
        data=folder / f"{'prompts' if samples else objective}-{'media' if run['media'] else 'text'}.jsonl",
        max_pixels=4096 if run["media"] else None,
        train_encoders=run["media"] == "trained",
        dtype="float8" if run["weights"] == "quantised" else None,
        lora_rank=2 if run["lora"] else 0,
        max_new_tokens=4 if samples else None,
        drafts=run["drafts"] or None,
        batch=1 if "fsdp" in run["mesh"] else 2,
        **{name: run[name] for name in ("objective", "mesh", "matmul", "optimizer", "remat", "backend")},
        # A large epsilon keeps Adam from turning the rounding of a gradient near zero into a whole step.
        **{"accumulate": 1, "steps": 2, "lr": rate, "eps": 1e-3, "warmup": 0, "device": "cpu", "out": out},
        **own.get(objective, {}),
    )
