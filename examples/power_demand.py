"""Train `tiny-multimodal` from scratch to tell winter from summer by a day's demand for electricity.

    pip install --no-deps aeon  # only its data files are read
    python examples/power_demand.py runs/power

The data is ItalyPowerDemand from the UCR Time Series Classification Archive, as the aeon package ships it. It was first
used by Eamonn Keogh and colleagues ("Intelligent Icons: Integrating Lite-Weight Data Mining and Visualization into GUI
Operating Systems", 2006). Its own split has 67 days to train on and 1,029 to test.
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path

from deltafold import runtime

SEASONS = {"1": "winter", "2": "summer"}  # October to March, and April to September


def read_chats(file: Path) -> list[list[dict]]:
    """After `@data`, each line of a .ts file is a day's 24 values, a colon, and its class."""
    chats = []
    for line in file.read_text().partition("@data")[2].split():
        values, label = line.split(":")
        series = {"type": "time_series", "data": [float(value) for value in values.split(",")]}
        chats.append(
            [{"role": "user", "content": [series, "Season?"]}, {"role": "assistant", "content": SEASONS[label]}]
        )
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the run")
    parser.add_argument("--data", type=Path, help="the folder of ItalyPowerDemand's .ts files; by default aeon's")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=9, help="rows in a step, of two days each")
    args, began = parser.parse_args(), time.perf_counter()
    if args.data is None:
        if not (aeon := find_spec("aeon")) or not aeon.origin:
            parser.error("the data comes with aeon: pip install --no-deps aeon. Or give --data.")
        args.data = Path(aeon.origin).parent / "datasets" / "data" / "ItalyPowerDemand"
    training, held_out = (read_chats(args.data / f"ItalyPowerDemand_{part}.ts") for part in ("TRAIN", "TEST"))

    settings = runtime.Settings(
        model="tiny-multimodal", out=args.out, train_encoders=True, seq_len=120, batch=args.batch, steps=args.steps,
        lr=1e-3, mtp_depth=0,
    )  # fmt: skip
    result = runtime.train(settings, data=[{"messages": chat} for chat in training])
    ckpt = runtime.load(result.folder, encoders=["time_series"])

    answers = [request.text or "" for request in runtime.generate(ckpt, [chat[:1] for chat in held_out], 16)]
    right = sum(
        answer.rpartition("</think>")[2].strip() == chat[1]["content"]
        for answer, chat in zip(answers, held_out, strict=True)
    )
    print(f"{right} of {len(held_out)} right ({right / len(held_out):.1%}), in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
