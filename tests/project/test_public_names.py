"""The public API and the command line, as one listing that a change cannot alter unnoticed.

After a deliberate change, write the listing again:  python tests/project/test_public_names.py
Each release's listing is kept beside it, and never changes.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
import typer

import deltafold
from deltafold import functional, models, parallel, runtime
from deltafold.functional.core.run import Exchange
from deltafold.functional.ops.cache_place import CachePlace
from deltafold.functional.optim.step_info import StepInfo
from deltafold.models.encoder_configs import TimeSeries, Vision
from deltafold.parallel.sharding.placement import Placement
from deltafold.runtime.cli import application
from deltafold.runtime.engine.request import Request

LISTING = Path(__file__).with_name("public_names.txt")
DOCS = Path(__file__).parents[2] / "docs"
# A script is handed these objects and never makes one. Their other members serve the library, and may change.
OF_A_MESH = {
    "mesh": (parallel.Mesh, ["barrier", "collect", "device", "device_mesh", "rank", "sum"]),
    "plan": (parallel.Plan, ["include", "init", "local", "mesh", "norm", "placements", "whole"]),
    "plan.placements[path]": (Placement, ["ranges", "shape"]),
    "run.exchange": (Exchange, ["fetch", "heads"]),
}
HANDED_OUT = OF_A_MESH | {
    "config.vision": (Vision, ["image", "video"]),
    "config.time_series": (TimeSeries, ["series"]),
    "item": (functional.Media, ["token", "token_count"]),
    "info": (StepInfo, ["is_shard", "norm", "param", "shard_of", "whole"]),
    "place": (CachePlace, ["context", "positions", "rotary_positions"]),
    "request": (
        Request,
        [
            "cached_tokens", "error", "finish_reason", "logprobs", "prompt_logprobs", "prompt_top_logprobs", "text",
            "tokens", "tokens_per_round", "top_logprobs",
        ],
    ),
}  # fmt: skip
# Members and arguments of public classes that only the library uses, and that may change too.
INTERNAL = {
    "F.Context": {"padding"},
    "F.Param": {"optional"},
    "F.RopeScaling": {"scale"},
    "F.Run": {"adapters"},
    "models.Config": {"encoders", "for_layer", "placeholder_tokens", "with_encoders"},
    "runtime.Engine": {"keep_routes", "load", "sampled_logprobs"},
    "runtime.GRPO": set(vars(runtime.GRPO)) - {"rewards"},
    "runtime.Objective": {
        "annotate", "audit", "datasets", "encoders", "fingerprints", "finish", "for_rank", "scored_tokens",
    },
    "runtime.Tokenizer": {"has_vocabulary_of"},
}  # fmt: skip


def arguments(function, internal=()):
    def shown(parameter):
        default = parameter.default
        plain = isinstance(default, str | int | float | tuple | torch.dtype | None) or default is parameter.empty
        return parameter.replace(annotation=parameter.empty, default=default if plain else ...)

    parameters = inspect.signature(function).parameters
    listed = inspect.Signature([shown(parameter) for name, parameter in parameters.items() if name not in internal])
    return str(listed).replace("Ellipsis", "...")


def described(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from described(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value) or value is parallel.Schedule:
        yield name + arguments(value)
    elif inspect.isclass(value) and not issubclass(value, Exception | parallel.Mesh | parallel.Plan | functional.Media):
        internal = INTERNAL.get(name, ())
        yield name + arguments(value, internal)
        for member, method in sorted(vars(value).items()):
            is_public = not member.startswith("_") and member not in internal
            if is_public and isinstance(method, property | classmethod | type(described)):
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


def parameters_of(line):
    """The positional parameters in order, and the keyword-only ones. Each is its name, or `name=default`."""
    listed = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0].args
    defaults = [None] * (len(listed.args) - len(listed.defaults)) + listed.defaults + listed.kw_defaults
    named = [
        argument.arg + (f"={ast.unparse(default)}" if default else "")
        for argument, default in zip([*listed.args, *listed.kwonlyargs], defaults, strict=True)
    ]
    variadic = {stars + rest.arg for stars, rest in (("*", listed.vararg), ("**", listed.kwarg)) if rest}
    return named[: len(listed.args)], {*named[len(listed.args) :], *variadic}


def accepts_every_call_of(line, released):
    if "(" not in released or "(" not in line:
        return line == released
    (positional, keywords), (old_positional, old_keywords) = parameters_of(line), parameters_of(released)
    added = [*positional[len(old_positional) :], *keywords - old_keywords]
    is_kept = positional[: len(old_positional)] == old_positional and old_keywords <= keywords
    return is_kept and all("=" in parameter for parameter in added)


@pytest.mark.parametrize(
    ("line", "accepts"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=1, d=0, *, e=0, c=2)", True),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, b=3, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=1)", False),
        ("f", False),
    ],
)
def test_a_signature_may_only_gain_trailing_arguments_with_defaults(line, accepts):
    assert accepts_every_call_of(line, "f(a, b=1, *, c=2)") == accepts


@pytest.mark.parametrize("release", ["0.1.0"])
def test_every_name_of_a_release_is_kept(release):
    now = {line.partition("(")[0]: line for line in listing()}
    released = LISTING.with_name(f"public_names-{release}.txt").read_text().splitlines()
    assert [line for line in released if not accepts_every_call_of(now.get(line.partition("(")[0], ""), line)] == []


def test_the_version_is_the_same_everywhere():
    root = DOCS.parent
    assert f'\nversion = "{deltafold.__version__}"\n' in (root / "pyproject.toml").read_text()
    assert re.findall(r"^## (\S+)", (root / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == deltafold.__version__


def test_the_manual_names_just_the_supported_members():
    page = (DOCS / "parallelism.md").read_text()
    for name, (_, members) in OF_A_MESH.items():
        assert sorted(set(re.findall(rf"(?<![\w.]){re.escape(name)}\.(\w+)", page))) == members


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
