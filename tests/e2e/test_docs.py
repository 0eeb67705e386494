"""The examples in the README and the docs: those that need nothing from outside are run, and all are parsed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import nbclient
import nbformat
import pytest

from probing.data.sources import find_files
from service.cli import main
from tests.support.requirements import program

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
NEEDS_THE_OUTSIDE = re.compile(
    r"UD_[A-Z]|ud-treebanks|number\.toml|mbert/ xlmr/|docker|\bmake |^dimprobe (serve|worker)|benchmarks",
    re.MULTILINE,
)


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def offline_examples(page):
    return [(language, code) for language, code in examples(page) if not NEEDS_THE_OUTSIDE.search(code)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if offline_examples(page)], ids=lambda page: page.name
)
def test_offline_examples_run(page, served, tmp_path):
    (sample_file, *_) = find_files("sample")["train"]
    shutil.copytree(sample_file.parent, tmp_path / "my-treebank")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in offline_examples(page):
        environment = os.environ | {"PATH": path, "DIMPROBE_URL": served.url}
        if "cache prune" in code:
            environment["DIMPROBE_CACHE"] = str(tmp_path / "cache")
        if " jq " in code:
            program("curl"), program("jq")
        shell = ["bash", "-e", "-o", "pipefail"] if language == "sh" else [sys.executable]
        command = [*shell, "-c", code.replace("http://127.0.0.1:8000", served.url)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_every_command_shown_exists_with_its_options(page):
    for language, code in examples(page):
        if language == "python":
            compile(code, page.name, "exec")
        for line in re.findall(r"^dimprobe ([^>#\n]+)", code, re.MULTILINE):
            command, arguments = main, shlex.split(line)
            while isinstance(command, click.Group) and arguments:
                command = command.get_command(click.Context(command), arguments.pop(0))
                assert command, line
            command.make_context("dimprobe", arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            }


def test_the_notebook_runs_and_shows_a_table_and_a_figure(tmp_path):
    notebook = nbformat.read(PROJECT / "docs/notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(
        "<table" in page and "data:image/png" in page
        for page in (each.get("text/html", "") for each in shown)
    )
    assert any("image/png" in each for each in shown)
