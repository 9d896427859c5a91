"""Tune SmolLM2-135M-Instruct to route requests to the ten domains of CLINC150, and compare it with the base model.

    python examples/clinc150.py oos-eval/data runs/clinc150

The first path is your copy of the data, with `data_small.json` and `domains.json`: github.com/clinc/oos-eval.
Further options go to `deltafold train`, in place of those below.

CLINC150 is by Stefan Larson and colleagues ("An Evaluation Dataset for Intent Classification and Out-of-Scope
Prediction", EMNLP-IJCNLP 2019) and the crowd workers who wrote its requests, under CC BY 3.0. The files made here are
extracts, with each intent replaced by its domain: keep this credit with them.
"""

import argparse
import csv
import json
import time
from pathlib import Path

from deltafold.runtime.cli import main as deltafold

TRAINING = {
    "objective": "decision",
    "lora-targets": "layers.1[2-9].*_proj,layers.2[0-9].*_proj",  # the upper 18 of 30, which shortens the backward
    "lora-dropout": 0,  # no request is seen twice
    "lr": 1e-3,
    "warmup": 0.03,
    "schedule": "linear",
    "batch": 4,
    "accumulate": 2,
    "steps": 240,
}


def make_records(data: Path, out: Path) -> None:
    """train.jsonl, and test.jsonl with every tenth test row, each by way of a plain table."""
    splits, domains = (json.loads((data / name).read_text("utf-8")) for name in ("data_small.json", "domains.json"))
    domain_of = {intent: domain.replace("_", " ") for domain, intents in domains.items() for intent in intents}
    options = [f"--option={domain}" for domain in dict.fromkeys(domain_of.values())]
    held_out = {text for text, _ in splits["val"] + splits["test"]}  # four of these are in the training split too
    tables = {"train": [row for row in splits["train"] if row[0] not in held_out], "test": splits["test"][::10]}
    out.mkdir(parents=True)
    for name, rows in tables.items():
        table = out / f"{name}.csv"
        with table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *((text, domain_of[intent]) for text, intent in rows)])
        deltafold(["records", f"--data={table}", "--question=Which domain?", *options, f"--out={out / name}.jsonl"])


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with data_small.json and domains.json")
    parser.add_argument("out", type=Path, help="a new folder for the records, the run and the comparison")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given, further = parser.parse_known_args(args)
    out, model = given.out, f"--model={given.model}"
    if not (given.data / "data_small.json").is_file() or not (given.data / "domains.json").is_file():
        parser.error(f"{given.data} does not hold data_small.json and domains.json")
    if out.exists():
        parser.error(f"{out} already exists: name a new folder")
    make_records(given.data, out)

    replaced = {option.partition("=")[0] for option in further}
    settings = [f"--{name}={value}" for name, value in TRAINING.items() if f"--{name}" not in replaced]
    wall, cpu = time.perf_counter(), time.process_time()
    deltafold(["train", model, f"--data={out}/train.jsonl", f"--out={out}/run", *settings, *further])
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"Training took {wall / 60:.1f} minutes, and {cpu / 60:.1f} minutes of CPU time.")
    deltafold(["compare", model, f"--adapter={out}/run/adapter", f"--data={out}/test.jsonl", f"--out={out}/comparison"])


if __name__ == "__main__":
    main()
