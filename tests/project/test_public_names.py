"""The public API and the command line, as one listing that a change cannot alter unnoticed.

After a deliberate change, write the listing again:  python tests/project/test_public_names.py
"""

import dataclasses
import inspect
import re
from pathlib import Path

import torch
import typer

from deltafold import functional, models, parallel, runtime
from deltafold.functional.core.run import Exchange
from deltafold.parallel.sharding.placement import Placement
from deltafold.runtime.cli import application

LISTING = Path(__file__).with_name("public_names.txt")
# A script is handed these objects and never makes one. Their other members serve the library, and may change.
HANDED_OUT = {
    "mesh": (parallel.Mesh, ["barrier", "collect", "device", "device_mesh", "rank", "sum"]),
    "plan": (parallel.Plan, ["include", "init", "local", "mesh", "norm", "placements", "whole"]),
    "plan.placements[path]": (Placement, ["ranges", "shape"]),
    "run.exchange": (Exchange, ["fetch", "heads"]),
}


def arguments(function):
    def shown(parameter):
        default = parameter.default
        plain = isinstance(default, str | int | float | tuple | torch.dtype | None) or default is parameter.empty
        return parameter.replace(annotation=parameter.empty, default=default if plain else ...)

    listed = inspect.Signature([shown(parameter) for parameter in inspect.signature(function).parameters.values()])
    return str(listed).replace("Ellipsis", "...")


def described(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from described(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value) or value is parallel.Schedule:
        yield name + arguments(value)
    elif inspect.isclass(value) and not issubclass(value, Exception | parallel.Mesh | parallel.Plan):
        yield name + arguments(value)
        for member, method in sorted(vars(value).items()):
            if not member.startswith("_") and isinstance(method, property | classmethod | type(described)):
                is_field = dataclasses.is_dataclass(value) and member in value.__dataclass_fields__
                yield from () if is_field else described(f"{name}.{member}", getattr(method, "__func__", method))
    else:
        yield name


def listing():
    packages = {"F": functional, "models": models, "parallel": parallel, "runtime": runtime}
    lines = [line for name, package in packages.items() for line in described(name, package)]
    for name, (kind, members) in HANDED_OUT.items():
        held = {**inspect.get_annotations(kind), **vars(kind)}
        lines += [f"{name}.{own}{arguments(held[own]) if inspect.isfunction(held[own]) else ''}" for own in members]
    for name, command in sorted(typer.main.get_command(application()).commands.items()):
        flags = sorted(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))
        lines += [f"deltafold {name} {flag}" for flag in flags]
    return lines


def test_nothing_public_changed():
    assert listing() == LISTING.read_text().splitlines(), __doc__


def test_the_manual_names_just_the_supported_members():
    page = (Path(__file__).parents[2] / "docs/parallelism.md").read_text()
    for name, (_, members) in HANDED_OUT.items():
        assert sorted(set(re.findall(rf"(?<![\w.]){re.escape(name)}\.(\w+)", page))) == members


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
