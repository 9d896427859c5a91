"""Count what a training step and a decoded token would launch on an NPU. It needs no device.

    make ascend-env && .venv-ascend/bin/python benchmarks/ascend_launches.py [PRESET] [--list]

A launch is a Triton kernel, or a torch operator that is neither a view nor an allocation.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from deltafold import models
from support.ascend import workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="qwen3.5-4b")
    parser.add_argument("--list", action="store_true", help="give each operator's count too")
    args = parser.parse_args()
    config = models.preset(args.preset)
    for name, record in ("a LoRA step", workloads.lora_step(config)), ("a token", workloads.token(config)):
        print(f"{args.preset}, {name}: {record.launches.total():,} launches, {record.waits} waits for the device")
        for operator, count in record.launches.most_common(None if args.list else 0):
            print(f"{count:7} {operator}")


if __name__ == "__main__":
    main()
