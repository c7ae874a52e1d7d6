"""Every example of the current and the released documentation must run, and every link must resolve."""

import re
import shutil
import tomllib
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt
from support.docs_runner import ROOT, ExampleRunner, create_workspace

from allm.recipes.sweep_config import load_sweep

README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
CURRENT_PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL_PAGES]
RELEASED_PAGES = sorted(ROOT.glob("tests/fixtures/released/examples/*.md"))


def format_page_id(page):
    return page.relative_to(ROOT).as_posix().removeprefix("tests/fixtures/")


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def iter_links(page):
    for token in parse_page(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                yield urlsplit(child.attrs.get("href") or child.attrs["src"])


def collect_anchors(page):
    """Return the heading anchors that GitHub generates."""
    tokens = parse_page(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture(scope="module")
def workspace(base_model_factory, model_directory, tmp_path_factory):
    return create_workspace(tmp_path_factory.mktemp("workspace"), base_model_factory, model_directory)


@pytest.mark.parametrize("page", [*CURRENT_PAGES, *RELEASED_PAGES], ids=format_page_id)
def test_page_examples_run(page, workspace, fake_hub, tmp_path, monkeypatch):
    for program in ("curl", "jq"):
        if f"{program} " in page.read_text() and not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace", symlinks=True))
    monkeypatch.setattr("allm.baselines.enf.datasets.SIMULATED_CORPUS", {"train": (4, 15), "validation": (4, 15)})
    code_blocks = [token for token in parse_page(page) if token.type in ("fence", "code_block")]
    with ExampleRunner() as runner:
        for block in code_blocks:
            print(f"{page.name}, line {block.map[0] + 1}")
            if block.info == "sh":
                runner.run_shell(block.content)
            elif block.info == "python":
                runner.run_python(block.content)
            elif block.info == "toml":
                tomllib.loads(block.content)
            elif block.info == "yaml" and re.search(r"^(grid|cells):", block.content, re.M):
                (tmp_path / "sweep.yaml").write_text(block.content)
                load_sweep(str(tmp_path / "sweep.yaml"))
            else:
                command = re.search(r"^(allm|python|accelerate|torchrun|make|pip|import) ", block.content, re.M)
                assert not command, "Mark the code block as sh or python, so that it runs."


@pytest.mark.parametrize(
    "script",
    [
        "allm detect runs/mine call.mp3 --jsno",
        "allm detect runs/mine absent.mp3 | cat",
        "python -m allm.eval.bench.explain runs/mine --jsno",
        "pip install 'allm[serve]'",
        "make tset && true\ntrue",
    ],
)
def test_invalid_example_fails(script, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    with pytest.raises(AssertionError):
        ExampleRunner().run_shell(script)


@pytest.mark.parametrize("page", [*CURRENT_PAGES, *ROOT.glob("allm/**/*.md")], ids=format_page_id)
def test_relative_links_and_anchors_resolve(page):
    for link in iter_links(page):
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists(), link.path
            assert not link.fragment or link.fragment in collect_anchors(target), link.geturl()


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=format_page_id)
def test_quoted_source_paths_exist(page):
    paths = re.findall(r"`((?:allm|baselines|eval|prompts|recipes|scripts|tests)/[\w./-]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_every_page():
    linked_paths = {link.path for link in iter_links(README)}
    page_paths = {format_page_id(page) for page in MANUAL_PAGES if page.name != "index.md"}
    assert page_paths - linked_paths == set()
