"""Every block of code in the README and the docs is run, in its page's order, unless NOT_RUN says why not.

A `text` block is a script if it holds a command, and a Python block's output if it follows one directly.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import textwrap
from importlib.util import find_spec
from pathlib import Path

import click
import nbclient
import nbformat
import pytest

from probing.data.sample import write_reviews
from service.cli import main
from service.documents import Problem
from tests.support.models import PYTHIA
from tests.support.reader import reader_with
from tests.support.requirements import program

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]

# Of a script with such a line, only the syntax and the names of commands, options and targets are checked.
NOT_RUN = {
    r"make ": "CI itself is `make test`; the other targets install, take an hour or need a GPU",
    r"docker ": "there is no Docker here; test_compose.py runs the services and the backup scripts without it",
    r"dimprobe (serve|worker)": "it runs until Ctrl-C, at fixed addresses; these tests start one on free ports",
}

SMALL_TAGGER = {
    "epochs": 4,
    "upsample": 2,
    "learning_rate": 0.02,
    "lstm_layers": 1,
    "lstm_width": 24,
    "character_width": 12,
}
# The only changes to what is printed. Large models are shrunk in reader.py.
SHRUNK = {
    r'(?m)^layers = ("all"|\[[\d, ]+\])': "layers = [8]",
    r"(?m)^seeds = \[[\d, ]+\]": "seeds = [0]",
    r"tagger train": r"\g<0>" + "".join(f" --{k.replace('_', '-')} {v}" for k, v in SMALL_TAGGER.items()),
    r"(train_tagger\([^)]*?),?\s*\)": rf"\1, **{SMALL_TAGGER})",
    r"--labels-from": r"--min-types 5 \g<0>",
    r"labels_from=": r"min_types=5, \g<0>",
    r"/srv/": "srv/",
    r"dimprobe (ablate(?!.*--dimension)) ": r"dimprobe \1 -k 2 ",
    r"probing\.ablate\(": r"\g<0>k=2, data=",
    r"openai-community/gpt2": PYTHIA,
    r", judge=judge": "",  # The demo runs with its judge, in test_launcher.py.
}

LINE_START = r"(?m)^\s*(?:[A-Z_]+=\S+ )*"
FENCE = re.compile(r"^( *)(?:```|~~~)(.*?)\n(.*?)^\1(?:```|~~~)\n", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    """The language and the code of each, less those that show only data or a diagram."""
    text, python_ended = page.read_text(), None
    for fence in FENCE.finditer(text):
        language, code = fence[2], textwrap.dedent(fence[3])
        if language != "text":
            yield language, code
        elif re.search(rf"{LINE_START}(\$|dimprobe|mlflow|python|curl|docker|make) ", code):
            yield "sh", code
        elif python_ended == fence.start() - 1:
            yield "output", code
        python_ended = fence.end() if language == "python" else None


def excuses(language, code):
    return [line for line in NOT_RUN if language == "sh" and re.search(LINE_START + line, code)]


def shrunk(code):
    for pattern, replacement in SHRUNK.items():
        code = re.sub(pattern, replacement, code)
    return code


def words_and_numbers(text):
    return [float(word) if re.fullmatch(r"-?\d+\.\d+", word) else word for word in text.split()]


def check_without_running(script):
    subprocess.run(["bash", "-n", "-c", script], check=True)
    for line in re.findall(rf"{LINE_START}dimprobe ([^>|#\n]+)", script.replace("\\\n", "")):
        command, arguments = main, shlex.split(line)
        while isinstance(command, click.Group) and arguments:
            command = command.get_command(click.Context(command), arguments.pop(0))
            assert command, line
        command.make_context("dimprobe", arguments)
    for target in re.findall(rf"{LINE_START}make (\S+)", script):
        assert f"\n{target}:" in (PROJECT / "Makefile").read_text()


def check_compose_override(file):
    secrets = dict.fromkeys(
        ["DIMPROBE_TOKEN", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "DIMPROBE_MLFLOW_PASSWORD"], "unused"
    )
    options = ["--env-file", os.devnull, "--profile", "gpu", "-f", "docker-compose.yml", "-f", file]
    subprocess.run(
        [program("docker-compose"), *options, "config", "-q"], cwd=PROJECT, env=secrets, check=True
    )


@pytest.fixture(scope="module")
def reader(tmp_path_factory, test_data):
    code = "".join(code for page in PAGES for _, code in blocks(page))
    treebanks = set(re.findall(r"UD_[A-Za-z]+(?:-\w+)?(?:@\d+\.\d+)?", code))
    with reader_with(treebanks, tmp_path_factory.mktemp("reader"), test_data) as reader:
        yield reader


@each_page
def test_every_block_works(page, reader, tmp_path):
    shutil.copytree(reader.files, tmp_path, dirs_exist_ok=True)
    if page.name == "README.md":
        write_reviews(tmp_path)  # As `make demo` does.
    printed, earlier = "", {job.id for job in reader.service.client.jobs()}
    for language, code in blocks(page):
        match language:
            case "sh" if excuses(language, code):
                check_without_running(code)
            case "sh" | "python":
                printed = reader.run(language, shrunk(code), tmp_path)
            case "output":
                shown = words_and_numbers(code)
                assert words_and_numbers(printed)[: len(shown)] == pytest.approx(shown, abs=0.02), printed
            case "toml":  # A study, whose first line is a comment with the file's name.
                name = re.match(r"# (\S+\.toml)\n", code)[1]
                (tmp_path / name).write_text(code)
                reader.run("sh", f"dimprobe study {name} --dry-run", tmp_path)
                (tmp_path / name).write_text(shrunk(code))
            case "yaml":
                (tmp_path / "override.yml").write_text(code)
                check_compose_override(tmp_path / "override.yml")
            case "json":
                assert Problem.model_validate_json(code).model_dump() == json.loads(code)
            case _:
                pytest.fail(f"Nothing here checks a block marked {language!r}:\n{code}")
    # A block may queue a job and not wait for it, and a study succeeds without some of its probes.
    for job in reader.service.client.jobs():
        if job.id not in earlier:
            job.wait()


def test_every_excuse_is_still_needed():
    assert {line for page in PAGES for block in blocks(page) for line in excuses(*block)} == set(NOT_RUN)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("sh", "dimprobe inspect nothing | cat\ntrue"),
        ("sh", "curl -s http://127.0.0.1:8000/api/v1/nothing"),
        ("python", "import probing; probing.nothing"),
    ],
)
def test_a_broken_block_is_noticed(language, code, reader, tmp_path):
    with pytest.raises(AssertionError, match="nothing"):
        reader.run(language, code, tmp_path)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            }


@each_page
def test_the_modules_that_a_page_says_to_run_exist(page):
    for module in re.findall(r"python -m ([\w.]+)", page.read_text()):
        assert find_spec(module), module


def test_the_notebook_runs_and_shows_a_table_and_a_figure(tmp_path):
    notebook = nbformat.read(PROJECT / "docs/notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(
        "<table" in page and "data:image/png" in page
        for page in (each.get("text/html", "") for each in shown)
    )
    assert any("image/png" in each for each in shown)
