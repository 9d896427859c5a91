"""The rules that keep the packages apart, and what a wheel holds."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ["functional", "models", "parallel", "runtime"]
# For each folder that has folders in it, its members from the top down. A member imports only from later levels, so
# those that share a level know nothing of each other. A folder's `__init__.py` is left to the test for cycles.
LEVELS = {
    "": ["runtime", "models parallel", "functional"],
    "functional": ["testing graphs module", "backends", "optim", "ops", "batches", "core"],
    "functional.backends": ["cuda ascend cpu", "triton"],
    "models": [
        "families testing", "inference losses", "mtp lora fp8", "transformer projections stored_names",
        "layers encoders", "auxiliary", "config", "encoder_configs",
    ],
    "parallel": ["vmap transforms", "fsdp plans", "tensor", "sharding", "comm"],
    "runtime": [
        "cli", "server", "diagnostics decisions", "training", "objectives", "engine", "checkpoint data", "media",
        "text", "system", "settings",
    ],
}  # fmt: skip
EFFECTS = (
    r"(open$|print$|input$|io\b|os\.(?!environ\b)|pathlib|shutil|tempfile|subprocess|socket|urllib|safetensors"
    r"|huggingface_hub|torch\.(load|save|distributed)\b|(np|numpy)\.(load|save|memmap|fromfile))"
)


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


SOURCES = {module_name(path): path for package in PACKAGES for path in sorted((ROOT / package).rglob("*.py"))}


def names_in(source, package="deltafold"):
    """Every module or name that code imports, in full, every dotted attribute that it reads, and what it calls."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield node.func.id


@cache
def names_used(module):
    return set(names_in(SOURCES[module].read_text(), f"deltafold.{module.rpartition('.')[0]}"))


def imported_by(module):
    """The source files that a module imports from, inside its functions too."""
    for name in names_used(module):
        if name.startswith("deltafold."):
            words = name.split(".")[1:]
            homes = (
                ".".join([*words[:size], *last]) for size in range(len(words), 0, -1) for last in ([], ["__init__"])
            )
            yield from islice((home for home in homes if home in SOURCES), 1)


def imports_within(folder):
    """For each file or folder in `folder`, its neighbours that it imports from."""
    prefix, graph = f"{folder}." if folder else "", {}
    for module in (module for module in SOURCES if module.startswith(prefix)):
        member = module.removeprefix(prefix).split(".")[0]
        found = {home.removeprefix(prefix).split(".")[0] for home in imported_by(module) if home.startswith(prefix)}
        graph.setdefault(member, set()).update(found - {member})
    return graph


FOLDERS = sorted({module.rpartition(".")[0] for module in SOURCES})


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_point_down(folder):
    depths = {member: depth for depth, level in enumerate(LEVELS[folder]) for member in level.split()}
    graph = imports_within(folder)
    graph.pop("__init__", None)
    assert graph.keys() == depths.keys()
    upward = [(member, used) for member in graph for used in graph[member] if depths.get(used, -1) <= depths[member]]
    assert upward == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_folder_has_an_import_cycle(folder):
    graph = imports_within(folder)
    assert sorted(TopologicalSorter(graph).static_order()) == sorted(graph)


def test_kernels_import_nothing_from_their_back_end():
    for back_end in "cuda", "ascend":
        assert imports_within(f"functional.backends.{back_end}")["kernels"] == set()


def test_the_pure_packages_have_no_files_and_no_ranks():
    pure = [module for module in SOURCES if module.startswith(("functional.", "models."))]
    assert [(module, name) for module in pure for name in names_used(module) if re.match(EFFECTS, name)] == []


@pytest.mark.parametrize("code", ["open('x')", "os.remove('x')", "import io", "from pathlib import Path", "np.save(x)"])
def test_the_search_for_effects_finds_them(code):
    assert any(re.match(EFFECTS, name) for name in names_in(code))


PRIVATE = (
    r"(torch|triton|jinja2|typer)(\.\w+)*\._(?!_)|torch\.func\.debug_unwrap|.*\._schema$"
    r"|triton\.(runtime|tools\.ragged_tma)"
)
# Each of these says why it needs a library's private API, and on which releases that was tried.
MAY_USE_PRIVATE = {
    "functional.core.compat": r"torch|.*\._schema",
    "functional.backends.cuda.kernels.ragged": "triton",
    "runtime.checkpoint.torch_checkpointer": r"torch\.distributed\.checkpoint",
}


def test_private_api_stays_in_its_modules():
    found = {(module, name) for module in SOURCES for name in names_used(module) if re.match(PRIVATE, name)}
    assert any(module == "functional.core.compat" for module, _ in found)
    assert {(module, name) for module, name in found if not re.match(MAY_USE_PRIVATE.get(module, "$"), name)} == set()


def test_only_one_module_uses_torch_s_checkpointer():
    users = {module for module in SOURCES for name in names_used(module) if "distributed.checkpoint" in name}
    assert users == {"runtime.checkpoint.torch_checkpointer"}


def test_models_name_no_device():
    names = re.compile(r"(?<![a-z])(cuda|gpu|npu|ascend|triton)(?![a-z])", re.IGNORECASE)
    assert [path.name for path in (ROOT / "models").rglob("*.py") if names.search(path.read_text())] == []


def test_the_wheel_holds_every_subpackage_and_nothing_else(tmp_path):
    source = tmp_path / "any name"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    expected = {"__init__.py", "__main__.py", "py.typed"}
    expected |= {path.relative_to(source).as_posix() for name in PACKAGES for path in (source / name).rglob("*.*")}
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == {f"deltafold/{name}" for name in expected}
