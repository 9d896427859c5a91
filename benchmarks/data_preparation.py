"""Time and peak memory of data preparation, at growing file sizes.

    python benchmarks/data_preparation.py --megabytes 100 1000 --shape chat

Each size runs in a fresh process with an empty cache, and covers hashing, reading, the chat template, tokenising,
writing and packing. The files are made from the standard library's help text, so nothing is downloaded.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

PROSE = " ".join(" ".join(topics.values()).split())


def write_file(path: Path, shape: str, size: int) -> None:
    """Chats of one to three exchanges, or texts; about 2.5 KB a record."""
    rng = random.Random(0)

    def passage(longest: int) -> str:
        start = rng.randrange(len(PROSE) - longest)
        return PROSE[start : start + rng.randint(20, longest)]

    def exchange() -> list[dict[str, str]]:
        return [{"role": "user", "content": passage(500)}, {"role": "assistant", "content": passage(1800)}]

    with path.open("w") as file:
        while size > 0:
            turns = [turn for _ in range(rng.randint(1, 3)) for turn in exchange()] if shape == "chat" else None
            size -= file.write(json.dumps({"messages": turns} if turns else {"text": passage(5000)}) + "\n")


def measure(path: Path, tokenizer_folder: str | None, length: int) -> dict[str, float]:
    os.environ["DELTAFOLD_CACHE"] = str(path.parent)
    from deltafold.runtime.data import prepare
    from deltafold.runtime.text import Tokenizer

    tokenizer = Tokenizer.from_folder(tokenizer_folder) if tokenizer_folder else Tokenizer.byte_level()

    def timed() -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        prepare(path, tokenizer, length=length).batch(0, rows=8, seed=0)
        return time.perf_counter() - wall, time.process_time() - cpu

    (wall, cpu), (_, cached_cpu) = timed(), timed()
    dataset = prepare(path, tokenizer, length=length)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "records": dataset.counts.records,
        "tokens": dataset.counts.tokens,
        "rows_filled": round(dataset.counts.tokens / (len(dataset) * length), 4),
        "wall_s": round(wall, 1),
        "cpu_s": round(cpu, 1),
        "cached_cpu_s": round(cached_cpu, 1),
        "peak_memory_mb": round(peak / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--shape", choices=["chat", "text"], default="chat")
    parser.add_argument("--tokenizer", help="a model's folder (default: the presets' byte-level tokenizer)")
    parser.add_argument("--seq-len", type=int, default=8192)
    options = parser.parse_args()
    for megabytes in options.megabytes:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            path = Path(folder, "data.jsonl")
            write_file(path, options.shape, megabytes * 10**6)
            result = process.submit(measure, path, options.tokenizer, options.seq_len).result()
        print(json.dumps({"shape": options.shape, "megabytes": megabytes, **result}), flush=True)


if __name__ == "__main__":
    main()
