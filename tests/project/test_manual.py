import re
import runpy
from pathlib import Path

import pytest

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.models.families import composed
from support.ranks import quick_start
from support.serving import KEY, serving

ROOT = Path(__file__).parents[2]
README, TUTORIAL, SERVING = ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/serving.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def scripts_in(page):
    """A page's Python blocks continue one another, but one that starts with `# NAME.py` is a script of its own."""
    scripts = {}
    for language, code in CODE.findall(page.read_text()):
        if language == "python":
            name = named[1] if (named := re.match(r"# (\w+\.py)\n", code)) else "page.py"
            scripts[name] = f"{scripts.get(name, '')}{code}\n"
    return scripts


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Runs code as a user's script in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(composed, "_layers", dict(composed._layers))  # two pages may register one name

    def run(code, name="page.py"):
        if "import triton" in code:
            pytest.importorskip("triton")
        (tmp_path / name).write_text(code)
        with quick_start():
            runpy.run_path(str(tmp_path / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_readme_s_script_learns(run_script):
    first, *_, last = map(float, run_script(scripts_in(README)["page.py"]).split())
    assert first > 5 and last < first / 2


def test_the_tutorial_s_losses_are_the_same_on_each_mesh(run_script):
    alone, sharded = scripts_in(TUTORIAL).values()
    expected = [float(loss) for loss in run_script(alone).split()]
    assert expected[-1] < expected[0] - 1 and '"fsdp=2"' in sharded
    for axis in "fsdp", "tp", "sp":
        losses = run_script(sharded.replace('"fsdp=2"', f'"{axis}=2"')).split()
        assert list(map(float, losses)) == pytest.approx(expected, abs=1.5e-3)  # they are printed to three places


def test_the_serving_page_s_client_gets_an_answer(run_script, tmp_path, monkeypatch):
    (code,) = scripts_in(SERVING).values()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tmp_path, "--model", "tiny", "--name", "support", "--cache-tokens", 64) as server:
        code, count = re.subn(r'"http://127.0.0.1:8000/v1", api_key="\w+"', f"{server.url!r}, api_key={KEY!r}", code)
        assert count == 1
        run_script(code)
        assert server.metric("request_success_total") == 1


OTHER_PAGES = [page for page in PAGES if scripts_in(page) and page not in (README, TUTORIAL, SERVING)]


@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: page.name)
def test_a_page_s_python_runs(page, run_script):
    for name, code in scripts_in(page).items():
        run_script(code, name)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\(docs/([\w.-]+)\)", README.read_text(), re.MULTILINE)
    assert listed[0] == TUTORIAL.name and {page.name for page in (ROOT / "docs").glob("*.md")} <= set(listed)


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
