"""Train `tiny-multimodal` from scratch to read handwritten digits, and ask it about images that it has not seen.

    pip install 'deltafold[media]' scikit-learn
    python examples/digits.py runs/digits

The images are the copy in scikit-learn of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak
(1998), from the UCI Machine Learning Repository.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from deltafold import runtime

HELD_OUT = 360


def write_chats(out: Path) -> list[dict]:
    """Write each digit as a PNG file, and a chat about it. Returns the chats that train.jsonl leaves out."""
    digits, chats = load_digits(), []
    (out / "images").mkdir(parents=True)
    for number in np.random.default_rng(0).permutation(len(digits.images)):
        name = f"images/{number}.png"
        Image.fromarray((digits.images[number] * 255 / 16).astype(np.uint8)).save(out / name)
        turns = [
            {"role": "user", "content": "<image>Digit?"},
            {"role": "assistant", "content": str(digits.target[number])},
        ]
        chats.append({"messages": turns, "images": [name]})
    (out / "train.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats[HELD_OUT:]))
    return chats[:HELD_OUT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the data and the run")
    parser.add_argument("--steps", type=int, default=300)
    args, began = parser.parse_args(), time.perf_counter()
    held_out = write_chats(args.out)

    settings = runtime.Settings(
        model="tiny-multimodal", data=args.out / "train.jsonl", out=args.out / "run", train_encoders=True,
        max_pixels=32 * 32, seq_len=100, batch=8, steps=args.steps, lr=1e-3, mtp_depth=0,
    )  # fmt: skip
    ckpt = runtime.load(runtime.train(settings).folder, encoders=["vision"])

    questions = [
        [{"role": "user", "content": [{"type": "image", "image": args.out / chat["images"][0]}, "Digit?"]}]
        for chat in held_out
    ]
    answers = [request.text or "" for request in runtime.generate(ckpt, questions, 16)]
    right = sum(
        answer.rpartition("</think>")[2].strip() == chat["messages"][1]["content"]
        for answer, chat in zip(answers, held_out, strict=True)
    )
    print(f"{right} of {len(held_out)} right ({right / len(held_out):.1%}), in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
