"""Run both sides of a comparison on one GPU, and print the table. With --out, also draw the chart.

python benchmarks/compare.py [--chats FILE] [--peer-path FOLDER] [--out FOLDER]     # training
python benchmarks/compare.py --vllm FOLDER [--peer-path FOLDER] [--out FOLDER]      # decoding, as in loads.py

The peer needs benchmarks/requirements-peer.txt or vLLM, here or in `--peer-path`.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
WORKLOADS = ["train-0.8b", "lora-4b", "moe-4-layers"]
MIXERS = [f"{kind}-{documents}" for kind in ("mixer", "grouped") for documents in (1, 4, 32)]
LOADS = ["rounds", "mixed", "long", "turn"]
Figures = dict[str, dict[str, Any]]


def start(script: str, arguments: list[str], path: Path | None = None) -> subprocess.Popen[str]:
    search = os.pathsep.join(filter(None, [path and str(path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, str(HERE / script), *arguments]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": search}, stdout=subprocess.PIPE, text=True)


def figures(process: subprocess.Popen[str]) -> Figures:
    found = {}
    for line in process.stdout or ():
        print(line, end="", file=sys.stderr, flush=True)
        if line.startswith('{"name"'):
            found[json.loads(line)["name"]] = json.loads(line)
    if process.wait():
        print(f"{process.args!r} failed; the table leaves out what it did not measure", file=sys.stderr)
    return found


def _is_rate(name: str, figure: dict[str, Any]) -> bool:
    """Whether to compare tokens a second, as for chats and for decoding. Other figures compare milliseconds."""
    return "chats" in name or ("tokens_per_s" in figure and "peak_gib" not in figure)


def pairs(ours: Figures, peer: Figures) -> list[tuple[str, dict[str, Any], dict[str, Any], float]]:
    """Each figure of the peer's, ours for the same work, and how many times as fast ours is."""
    rows = []
    for name, theirs in peer.items():
        if matches := [mine for mine in ours if f"{name} ".startswith(f"{mine} ")]:
            mine = ours[max(matches, key=len)]
            time = "busy_ms" if "busy_ms" in mine else "ms"
            ratio = mine["tokens_per_s"] / theirs["tokens_per_s"] if _is_rate(name, mine) else theirs[time] / mine[time]
            rows.append((name, mine, theirs, ratio))
    return rows


def table(ours: Figures, peer: Figures) -> str:
    """An operator's figures in brackets, and its ratio, leave out the GPU's waits for the host."""

    def cell(name: str, figure: dict[str, Any]) -> str:
        speed = f"{figure['tokens_per_s']:,} tokens/s" if _is_rate(name, figure) else f"{figure['ms']:.3g} ms"
        speed += f", {figure['peak_gib']:.1f} GiB" if "peak_gib" in figure else ""
        return speed + (f" ({figure['busy_ms']:.3g})" if "busy_ms" in figure else "")

    lines = [
        f"| {name} | {cell(name, theirs)} | {cell(name, mine)} | {ratio:.2f} |"
        for name, mine, theirs, ratio in pairs(ours, peer)
    ]
    return "\n".join(["| Workload | Peer | deltafold | Times as fast |", "|---|---|---|---|", *lines])


def chart(ours: Figures, peer: Figures, file: Path, peer_name: str) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    names, _, _, ratios = zip(*reversed(pairs(ours, peer)), strict=True)
    figure, axes = pyplot.subplots(figsize=(7.5, 0.8 + 0.3 * len(names)), layout="constrained")
    axes.bar_label(axes.barh(names, ratios, color="#3b6ea5"), fmt="%.2f", padding=3)
    axes.axvline(1, color="#444", linewidth=1, linestyle="--")
    axes.set_xlabel(f"times as fast as {peer_name}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None})


def training(args: argparse.Namespace) -> tuple[Figures, Figures]:
    chats = ["--chats", args.chats] if args.chats else []
    parts = [*WORKLOADS, *(["padded", "packed"] if chats else []), *MIXERS]
    if not args.warmed:
        for process in [start("peer.py", [part, "--warm", *chats], args.peer_path) for part in parts]:
            figures(process)
    ours = figures(start("training.py", [*WORKLOADS, "mixer", *chats]))
    return ours, figures(start("peer.py", [*parts, *chats], args.peer_path))


def decoding(args: argparse.Namespace) -> tuple[Figures, Figures]:
    return figures(start("loads.py", LOADS)), figures(start("loads.py", [*LOADS, "--vllm", args.vllm], args.peer_path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", help="the output of `deltafold data FILE --json`")
    parser.add_argument("--vllm", metavar="FOLDER", help="compare decoding, with vLLM on this folder's config.json")
    parser.add_argument("--peer-path", type=Path, help="a folder that holds the peer's packages")
    parser.add_argument("--out", type=Path, help="a folder for figures.json and the chart, which needs matplotlib")
    parser.add_argument("--warmed", action="store_true", help="the peer's compile caches are already filled")
    args = parser.parse_args()
    ours, peer = decoding(args) if args.vllm else training(args)
    print(table(ours, peer))
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "figures.json").write_text(json.dumps({"deltafold": ours, "peer": peer}, indent=1))
        file, peer_name = ("decoding.svg", "vLLM") if args.vllm else ("speed.svg", "the peer")
        chart(ours, peer, args.out / file, peer_name)


if __name__ == "__main__":
    main()
