"""The commands that need no service."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support.models import PYTHIA, save_tiny_model
from tests.support.servers import free_port
from tests.support.stack import DIMPROBE, TELLING_DIMENSION, tiny_request

SMALL = ["-k", 3, "--min-types", 5, "--bootstrap", 0]
AFTER_THE_ANSWER = {"matplotlib", "jinja2"}
# Another process loads MLflow meanwhile.
NEVER_IN_A_REPEAT = {"mlflow", "pandas", "alembic", "torch", "sklearn", "transformers", "numba", "celery"}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """A treebank `tiny` and its vectors `tiny.npy`, in the working folder."""
    monkeypatch.chdir(tmp_path)
    tiny_request(tmp_path)


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.splitlines()[-1].split())


def modules_after_command(*arguments):
    return modules_after(
        f"from service.cli import main\nmain({list(map(str, arguments))}, standalone_mode=False)"
    )


def modules_at_the_answer_and_the_end(*arguments):
    """The answer counts once it has left the process's buffers."""
    script = f"""
import io, sys
from service.cli import main

class Pipe(io.BytesIO):
    def write(self, content):
        self.modules = list(sys.modules)
        return len(content)

sys.stdout = io.TextIOWrapper(pipe := Pipe(), "utf-8")
main({list(map(str, arguments))}, standalone_mode=False)
sys.stdout.flush()
print(*pipe.modules, file=sys.__stdout__)
print(*sys.modules, file=sys.__stdout__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [set(line.split()) for line in done.stdout.splitlines()]


def test_help_imports_nothing_heavy():
    heavy = {"torch", "transformers", "mlflow", "matplotlib"}
    for_others = {"pandas", "flask", "sqlalchemy", "celery", *heavy}
    assert not modules_after_command("--help") & {"pydantic", "numpy", "requests", *for_others}
    assert not modules_after_command("run", "--help") & for_others
    assert not modules_after_command("status", "--help") & for_others
    every_help = "from service.cli import main\nfor name in main.list_commands(None):\n"
    assert not modules_after(every_help + "    main([name, '--help'], standalone_mode=False)") & heavy


def test_the_api_and_the_client_never_import_torch(tmp_path):
    modules = modules_after(
        "from pathlib import Path\n"
        "import service.launch.stack, service.cli.remote\n"
        "from service.client import Client\n"
        "from tests.support.api import App, serving\n"
        f"with serving(App(Path({str(tmp_path)!r})).flask) as url:\n"
        "    Client(url).submit('sample').cancel()\n"
        "    Client(url).study('paper').cancel()"
    )
    assert "flask" in modules
    assert not modules & {"torch", "transformers", "matplotlib", "mlflow"}


def test_inspect_counts_and_explains(dimprobe, lithuanian):
    document = json.loads(dimprobe("inspect", lithuanian, "--schema", "unimorph", "--json").stdout)
    assert document["eligible"]["Case"] == ["GEN", "NOM"]
    genitive = document["counts"]["Case"]["GEN"]["train"]
    assert genitive["tokens"] == 356
    table = dimprobe("inspect", lithuanian, "--schema", "unimorph").stdout
    assert "Eligible: Case (GEN, NOM)" in table
    assert f"356/{genitive['types']}" in table
    assert "needs 100 distinct forms" in table
    assert "dev has 66, test has 60" in table


@pytest.mark.usefixtures("tiny")
def test_run_prints_json_alone_or_a_table_and_copies_its_files(dimprobe):
    command = ["run", "tiny", "--model", "tiny.npy", *SMALL[:-1], 50]
    done = dimprobe(*command, "--json", "--out", "first")
    [result] = json.loads(done.stdout)["results"]
    assert (done.exit_code, result["dimensions"][0], len(result["run_id"])) == (0, TELLING_DIMENSION, 32)

    table = dimprobe(*command, "--out", "second").stdout
    assert table.startswith(
        f"One dimension, number {TELLING_DIMENSION} of layer 0, gives NMI {result['curves']['nmi'][0]:.2f};"
    )
    [row] = [
        line.split() for line in table.splitlines() if line.startswith(f"{TELLING_DIMENSION} and 2 more")
    ]
    assert [row[-4], *row[-2:]] == [
        f"{result['curves'][name][-1]:.3f}" for name in ("nmi", "auroc", "accuracy")
    ]
    assert row[-3] == "–".join(f"{result['intervals'][end]['nmi'][-1]:.2f}" for end in ("low", "high"))

    [pair] = json.loads(dimprobe("compare", "first", f"second/{result['folder']}", "--json").stdout)["pairs"]
    assert (pair["test"]["nmi"]["estimate"], pair["test"]["nmi"]["p_value"]) == (0, 1)
    assert "1.0000" in dimprobe("compare", "first", "second", "--figure", "both.svg").stdout
    assert "tiny.npy, layer 0, run 2" in Path("both.svg").read_text()

    other = Path(shutil.copytree(f"first/{result['folder']}", "first/left-over"), "result.json")
    other.write_text(json.dumps(result | {"attribute": "Case", "data_hash": "another treebank's"}))
    assert dimprobe("compare", "first", "second").exit_code == 0, "outcome.json says which results belong"
    Path("first/outcome.json").unlink()
    assert "more than one probe" in dimprobe("compare", "first", "second").stderr


@pytest.mark.usefixtures("tiny")
def test_a_repeat_comes_from_the_cache_which_can_be_listed_and_pruned(dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    save_tiny_model(tmp_path / "my-model")
    command = ["run", "tiny", "--model", "my-model", "--layer", 2, *SMALL]
    assert dimprobe(*command).exit_code == 0
    at_answer, at_end = modules_at_the_answer_and_the_end(*command)
    assert at_answer & {"scipy", *AFTER_THE_ANSWER, *NEVER_IN_A_REPEAT} == {"scipy"}
    assert at_end & {*AFTER_THE_ANSWER, *NEVER_IN_A_REPEAT} == AFTER_THE_ANSWER

    [entry] = json.loads(dimprobe("cache", "--json").stdout)["entries"]
    assert (entry["model"], entry["words"], entry["layers"]) == (str(tmp_path / "my-model"), 360, [2])
    assert json.loads(dimprobe("cache", "prune", "--unused-days", 1, "--json").stdout) == {"removed": []}
    assert entry["key"][:8] in dimprobe("cache").stdout
    assert entry["key"][:8] in dimprobe("cache", "prune").stdout
    assert dimprobe("cache").stdout.startswith("0 bytes of")


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_result_records_where_its_cached_vectors_were_made(dimprobe, tmp_path, monkeypatch, device):
    def recorded(device):
        answer = dimprobe("run", "tiny", "--model", "my-model", "--device", device, "--json", *SMALL).stdout
        return json.loads(answer)["results"][0]["software"]["device"]

    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    save_tiny_model(tmp_path / "my-model")
    assert recorded(device) == recorded("auto") == device
    [manifest] = tmp_path.glob("cache/vectors/*/entry.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"device": "cuda"}))
    assert recorded("cpu") == "cuda"


@pytest.mark.usefixtures("tiny")
def test_what_fails_after_the_answer_is_reported(dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    command = ["run", "tiny", "--model", "tiny.npy", *SMALL]
    unlogged = dimprobe(*command)
    assert (unlogged.exit_code, unlogged.stdout.count("On the test split")) == (0, 1)
    assert "not in MLflow yet" in unlogged.output.partition("On the test split")[2]

    monkeypatch.setattr("probing.report.pages.draw_result", Mock(side_effect=MemoryError))
    undrawn = dimprobe(*command)
    assert (undrawn.exit_code, undrawn.stdout) == (2, unlogged.stdout)
    assert "memory" in undrawn.output.partition("On the test split")[2].partition("Error:")[2]


def test_a_label_prints_in_a_locale_that_lacks_its_letters(tmp_path):
    rows = "".join(f"text number {at},{('żal', 'joy')[at % 2]}\n" for at in range(60))
    (tmp_path / "rows.csv").write_text(f"text,label\n{rows}", encoding="utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    done = subprocess.run([*DIMPROBE, "inspect", tmp_path / "rows.csv"], env=environment, capture_output=True)
    assert (done.returncode, rb"\u017cal" in done.stdout) == (0, True)


@pytest.mark.usefixtures("tiny")
def test_a_reader_that_leaves_early_costs_no_files(dimprobe, monkeypatch):
    monkeypatch.setattr("service.cli.place.show", Mock(side_effect=OSError(errno.EPIPE, "Broken pipe")))
    assert "Error" not in dimprobe("run", "tiny", "--model", "tiny.npy", *SMALL, "--out", "files").stderr
    assert Path("files/report.html").exists()


@pytest.mark.usefixtures("tiny")
def test_a_study_goes_on_past_a_failure_and_resumes(dimprobe):
    Path("mine.toml").write_text(
        'datasets = ["tiny"]\nmodels = ["tiny.npy", "late.npy"]\nk = 3\nmin_types = 5\nbootstrap = 0\n'
    )
    first = json.loads(dimprobe("study", "mine.toml", "--json").stdout)
    assert [failure["series"] for failure in first["summary"]["failed"]] == ["late.npy"]

    Path("late.npy").write_bytes(Path("tiny.npy").read_bytes())
    second = dimprobe("study", "mine.toml", "--out", "files")
    assert "mine: 2 results" in second.stdout
    again = json.loads(dimprobe("study", "mine.toml", "--json").stdout)
    assert again["results"][0] == first["results"][0]
    assert first["results"][0]["run_id"] in Path("files/results.csv").read_text()


def test_a_dry_run_of_the_papers_study(dimprobe, test_data):
    plan = json.loads(dimprobe("study", "paper", "--dry-run", "--json").stdout)
    assert len(plan["probes"]) == 72
    local = dimprobe("study", "paper", "--dry-run", "--ud-folder", test_data / "ud/r2.1").stdout
    assert "Probes: 16." in local
    assert "Skipped: Czech" in local
    assert "cc.lt.300.bin" in local


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize(
    ("line", "available"),
    [
        ("run tinny", "Did you mean tiny"),
        ("inspect tinny --json", "a UD name"),
        ("run sample --attribute Tens", "Tense"),
        ("run tiny --min-types 5 --model ./absent --json", "fasttext:LANG"),
        ("run tiny --min-types 5 --model tiny.npy --layer 3", "only layer is 0"),
        ("run sample --estimator best", "'blend'"),
        ("run sample --layer top", "last, all"),
        ("run sample --atribute Tense", "--attribute"),
        ("run sample -k 0", "greater than or equal to 1"),
        ("study absent.toml", "paper"),
        ("study paper --wait", "--submit"),
        ("compare tiny tiny", "--out"),
        ("run tiny --model tiny/en-ud-dev.conllu", "numpy.save"),
        ("probe sample", "inspect, run"),
        ("run tiny -k 2 -k 3", "-k takes one value"),
        ("serve --port 8123 --mlflow-port 8123", "--mlflow-port"),
    ],
)
def test_a_mistake_gets_one_message_that_says_what_is_available(dimprobe, line, available):
    done = dimprobe(*line.split())
    assert (done.exit_code, done.stdout, done.stderr.count("Error:")) == (2, "", 1)
    assert available in done.stderr.partition("Error:")[2]


def test_runs_help_lists_at_most_20_options_and_one_flag_lists_the_rest(dimprobe):
    short, whole = (
        set(re.findall(r"^  (--?[\w-]+)", dimprobe("run", flag).stdout, re.MULTILINE))
        for flag in ("--help", "--help-all")
    )
    assert {"--model", "--help-all"} <= short < whole
    assert len(short) <= 20
    assert "--prior-dof" in whole - short


@pytest.mark.slow
def test_a_run_with_no_options_prints_at_most_25_lines_and_leads_with_its_answer(dimprobe, test_data):
    lines = dimprobe("run", test_data / "labelled/nusax-english", "--model", PYTHIA).output.splitlines()
    assert re.match(r"(One neuron,|\d+ neurons, led by) L\d\.mlp\.\d+, gives? NMI 0\.\d\d", lines[0])
    assert len(lines) <= 25
