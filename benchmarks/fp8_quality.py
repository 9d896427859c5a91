"""What FP8 matmuls cost in held-out loss, on a text of your own.

    python benchmarks/fp8_quality.py TEXT [--model HUB_ID]

Without --model, four layers of the 2B's shapes learn the first half of the text's bytes from scratch, and that model
then learns the second half by LoRA. With one, it learns the whole text by LoRA. Every run is made with and without FP8
matmuls, and scored on the last twentieth of its text.
"""

import argparse
import tempfile
from pathlib import Path

from deltafold import models, runtime
from deltafold.functional.ops import fp8_matmul


def compare(name: str, text: str, folder: Path, model=None, **options) -> Path:
    """Returns what the run without FP8 has trained."""
    cut, results = len(text) * 19 // 20, []
    files = {"data": folder / f"{name}.txt", "eval_data": folder / f"{name}-held-out.txt"}
    for path, part in zip(files.values(), (text[:cut], text[cut:]), strict=True):
        path.write_text(part, encoding="utf-8")
    for matmul in None, "float8":
        place = {"out": folder / f"{name}-{matmul}", **({"model": model} if isinstance(model, str | Path) else {})}
        settings = runtime.Settings(matmul=matmul, save_every=0, log_every=10_000, **files, **place, **options)
        results.append(runtime.train(settings, model=None if "model" in place else model))
    before, plain, cast = results[0].metrics["initial_eval_loss"], *(each.metrics["eval_loss"] for each in results)
    print(
        f"{name}: held-out loss from {before:.4f} to {plain:.4f}, with FP8 {cast:.4f}: {cast / plain - 1:+.2%}",
        flush=True,
    )
    return results[0].folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8")
    options = {"steps": args.steps, "seq_len": args.seq_len, "batch": args.batch, "dtype": "bfloat16"}
    with tempfile.TemporaryDirectory() as name:
        if args.model:
            fp8_matmul.LEAST_GAINFUL_WIDTH = 128  # a small model's projections would gain no speed, and be left alone
            compare("lora", text, Path(name), args.model, lora_rank=16, **options)
            return
        config, half = models.preset("qwen3.5-2b", layers=4, vocab_size=272, mtp_heads=0), len(text) // 2
        trained = compare("full", text[:half], Path(name), config, lr=1e-4, **options)
        compare("lora", text[half:], Path(name), trained, lora_rank=16, **options)


if __name__ == "__main__":
    main()
