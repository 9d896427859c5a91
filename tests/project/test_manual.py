import re
import runpy
from pathlib import Path

import pytest

from deltafold import functional as F
from deltafold import models, parallel, runtime

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def python_in(page):
    return "\n".join(code for language, code in CODE.findall((ROOT / page).read_text()) if language == "python")


def run_page(page, folder):
    (folder / "page.py").write_text(python_in(page))
    return runpy.run_path(str(folder / "page.py"))


def test_the_readme_s_script_learns(tmp_path, capsys):
    run_page("README.md", tmp_path)
    first, *_, last = map(float, capsys.readouterr().out.split())
    assert first > 5 and last < first / 2


@pytest.mark.parametrize("page", ["docs/python-api.md", "docs/extending.md", "docs/optimizers.md"])
def test_a_page_s_python_runs(page, tmp_path):
    if "import triton" in python_in(page):
        pytest.importorskip("triton")
    assert F.global_norm(run_page(page, tmp_path)["params"]).isfinite()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_and_file_that_a_page_mentions_exists(page):
    text = page.read_text()
    packages = {"F": F, "models": models, "parallel": parallel, "runtime": runtime}
    names = set(re.findall(r"(?<![\w./-])(F|models|parallel|runtime)\.(\w+)", text))
    assert {(package, name) for package, name in names if name not in packages[package].__all__} == set()
    files = re.findall(r"`((?:functional|models|parallel|runtime|tests|benchmarks|examples)/[a-z0-9_/.-]*)[ `]", text)
    assert [name for name in files if not (ROOT / name).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_within_the_project_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", CODE.sub("", page.read_text())):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
