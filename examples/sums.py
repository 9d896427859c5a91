"""Teach SmolLM2-135M-Instruct to answer a sum at once and stop: by GRPO, by DPO, or from a teacher that has learned it.

    python examples/sums.py grpo runs/grpo
    python examples/sums.py dpo runs/dpo
    python examples/sums.py distill runs/distill runs/grpo/adapter

Each takes a few minutes on one CPU core. An answer is good if it ends within 16 tokens and its last integer is the sum.
The untuned model mostly rambles on, so the gain is one of form. It is no evidence of better arithmetic.
"""

import random
import re
import sys
import time
from pathlib import Path

from deltafold import runtime

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 16
COMMON = {"model": MODEL, "lora_rank": 16, "lr": 2e-4, "schedule": "constant", "warmup": 0, "save_every": 0}
OPTIONS = {
    "grpo": {"steps": 12, "batch": 2, "group": 8, "max_new_tokens": LIMIT},
    "dpo": {"steps": 16, "batch": 4, "sft_weight": 1.0},
    "distill": {"teacher": MODEL, "steps": 12, "batch": 8, "max_new_tokens": LIMIT},
}

TERMS = random.Random(0).sample([(a, b) for a in range(1, 16) for b in range(1, 16)], 225)
HELD_OUT, TRAINING = TERMS[:64], TERMS[64:]


def question(a: int, b: int) -> list[dict]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]


def prompts() -> list[dict]:
    return [{"prompt": question(a, b), "total": a + b} for a, b in TRAINING]


def pairs() -> list[dict]:
    return [
        {
            "prompt": question(a, b),
            "chosen": [{"role": "assistant", "content": f"{a} + {b} = {a + b}."}],
            "rejected": [
                {"role": "assistant", "content": f"To add {a} and {b}, we simply add the two numbers together."}
            ],
        }
        for a, b in TRAINING
    ]


def is_right(text: str, total: int) -> bool:
    return re.findall(r"\d+", text)[-1:] == [str(total)]


def right(completions: list, total: list[int], **_: object) -> list[float]:
    return [float(is_right(answer["content"], wanted)) for (answer,), wanted in zip(completions, total, strict=True)]


def brief(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [0.5 * (len(ids) < LIMIT) for ids in completion_ids]


def good_answers(adapter: Path | None = None) -> str:
    """Of the held-out sums: one answer to each, sampled at temperature 1, and one greedy answer."""
    model, counts = runtime.load(MODEL, "float32", adapter=adapter), []
    for temperature in 1.0, 0.0:
        answers = runtime.generate(model, [question(a, b) for a, b in HELD_OUT], LIMIT, temperature=temperature)
        ended = [
            (answer.text, a + b)
            for answer, (a, b) in zip(answers, HELD_OUT, strict=True)
            if answer.finish_reason == "stop"
        ]
        counts.append(f"{sum(is_right(*each) for each in ended)} good and {len(ended)} ended")
    return f"of {len(HELD_OUT)} sampled, {counts[0]}; greedy, {counts[1]}"


def train(method: str, out: str, teacher: str | None = None) -> Path:
    if method == "grpo":
        settings = runtime.Settings(out=out, **COMMON, **OPTIONS[method])
        return runtime.train(settings, data=prompts(), objective=runtime.GRPO([right, brief])).folder
    settings = runtime.Settings(out=out, objective=method, teacher_adapter=teacher, **COMMON, **OPTIONS[method])
    return runtime.train(settings, data=pairs() if method == "dpo" else prompts()).folder


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in OPTIONS or len(sys.argv) != (4 if sys.argv[1] == "distill" else 3):
        sys.exit(__doc__)
    print("before:", good_answers())
    start = time.process_time()
    adapter = train(*sys.argv[1:])
    print(f"training took {time.process_time() - start:.0f} s of CPU time")
    print("after:", good_answers(adapter))
