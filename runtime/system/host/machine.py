"""Every access to the host goes through one value, so that a test can pass a made-up machine."""

import os
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .cpu_sets import parse_cpu_list


def _run_tool(*command: str) -> str | None:
    try:
        done = subprocess.run(
            command,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=20,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


def _allowed_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")  # holds proc/ and sys/
    run: Callable[..., str | None] = _run_tool  # a tool's output; None if it is missing or fails
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    allowed: frozenset[int] = field(default_factory=_allowed_cpus)  # what the container or launcher grants

    def read(self, path: str) -> str:
        """The file's text, or nothing where it is absent or hidden from us."""
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return ""

    def read_cpus(self, path: str) -> tuple[int, ...]:
        try:
            return parse_cpu_list(self.read(path))
        except ValueError:
            return ()

    def numbers_in(self, folder: str) -> list[int]:
        """The entries that are named by a number, such as processes or interrupts."""
        try:
            return sorted(int(name) for name in os.listdir(self.root / folder) if name.isdecimal())
        except OSError:
            return []
