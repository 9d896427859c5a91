"""Pairs, prompts, rewards and small models for the tests of dpo, grpo and distill."""

import dataclasses
import json
from pathlib import Path

from deltafold import models, runtime
from support.runs import WORDS, small_model

REWARDS = Path(__file__).with_name("reward_functions.py")
STOPS = range(0, 256, 5)
PAIRS = [
    {"prompt": f"Say {word}", "chosen": word * (1 + n % 3), "rejected": WORDS[n - 1] + "!" * n}
    for n, word in enumerate(WORDS[:7])
]
PROMPTS = [
    {"prompt": [{"role": "user", "content": word * (1 + n % 3)}], "number": n} for n, word in enumerate(WORDS[:7])
]


def talkative_model(folder, preset="tiny", seed=5):
    """A model with decided logits and many stop tokens, so that its answers end at different lengths."""
    ckpt = runtime.load(small_model(folder.with_name(f"{folder.name}-plain"), preset))
    config = dataclasses.replace(ckpt.config, init_std=0.2)
    runtime.save(runtime.Checkpoint(ckpt.config, models.init(config, seed=seed), ckpt.tokenizer), folder)
    stops = {"eos_token_id": [*ckpt.tokenizer.stop_tokens, *STOPS]}
    (folder / "generation_config.json").write_text(json.dumps(stops | {"top_p": 0.8, "top_k": 20}))
    return folder


def samples(out, *names):
    lines = [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]
    return [tuple(line[name] for name in names) for line in lines] if names else lines
