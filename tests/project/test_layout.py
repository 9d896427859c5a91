"""The rules that keep the packages apart, and what a wheel holds."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "functional": {"functional"},
    "models": {"functional", "models"},
    "parallel": {"functional", "parallel"},
    "runtime": {"functional", "models", "parallel", "runtime", "__version__"},
}
INPUT_AND_OUTPUT = r"(pathlib|shutil|subprocess|socket|urllib|safetensors|huggingface_hub|torch\.(load|save))\b"


def names_used(path):
    """Every module or name that a file imports, in full, and every dotted attribute that it reads."""
    package = ".".join(["deltafold", *path.parent.relative_to(ROOT).parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def uses(package, pattern):
    files = sorted((ROOT / package).rglob("*.py"))
    assert files
    return {
        (str(path.relative_to(ROOT)), name) for path in files for name in names_used(path) if re.match(pattern, name)
    }


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    assert {name.split(".")[1] for _, name in uses(package, r"deltafold\.")} == MAY_IMPORT[package]


@pytest.mark.parametrize("package", ["functional", "models"])
def test_the_pure_packages_have_no_files_and_no_ranks(package):
    assert uses(package, INPUT_AND_OUTPUT + r"|torch\.distributed") == set()


def test_models_name_no_device():
    names = re.compile(r"(?<![a-z])(cuda|gpu|npu|ascend|triton)(?![a-z])", re.IGNORECASE)
    assert [path.name for path in (ROOT / "models").rglob("*.py") if names.search(path.read_text())] == []


def test_the_wheel_holds_every_subpackage_and_nothing_else(tmp_path):
    source = tmp_path / "any name"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs"))
    expected = {"__init__.py", "__main__.py", "py.typed"}
    expected |= {path.relative_to(source).as_posix() for name in MAY_IMPORT for path in (source / name).rglob("*.*")}
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == {f"deltafold/{name}" for name in expected}
