"""`apply`: a stored probe on new text, by route, client and command."""

import io
import json

import pandas
import pytest
from click.testing import CliRunner

import probing
from probing.operations import apply
from service.cli import main
from service.client import Client
from tests.support.api import App, assert_problem, serving
from tests.support.planted import write_treebank, write_vectors

SINGULAR, PLURAL = "слово0testNumber1x3", "слово0testNumber0x3"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A finished probe whose data and vectors are uploads, and a file of new text."""
    folder = tmp_path_factory.mktemp("lab")
    app = App(folder)
    vectors = write_treebank(folder / "bank", {"Number": ["Plur", "Sing"], "Case": ["@Acc", "Nom"]})
    app.model, app.text = write_vectors(folder / "words.vec", vectors), folder / "new.txt"
    app.text.write_text(f"{PLURAL} unheard\r\n\r\n{SINGULAR}\r\n", encoding="utf-16")
    with serving(app.flask) as url:
        app.client = Client(url, quiet=True)
        app.probe = app.client.submit(folder / "bank", model=app.model, min_types=5, k=2, bootstrap=0)
        app.run(app.probe.id)
        yield app
    app.backend.close()


def test_the_route_predicts_what_the_library_does(lab, tmp_path):
    job = lab.client.apply(lab.probe, lab.text, attributes=["number"])
    lab.run(job.id)
    outcome = job.results()
    table = outcome.to_dataframe()

    assert table[["text", "word", "value"]].fillna("").to_numpy().tolist() == [
        [1, PLURAL, "Plur"],
        [1, "unheard", ""],
        [3, SINGULAR, "Sing"],
    ]
    assert "no prediction" in outcome.notes[-1]
    with pytest.warns(UserWarning, match="vocabulary"):
        expected = probing.load(lab.probe.download(tmp_path), model=lab.model).predict(
            [f"{PLURAL} unheard", "", SINGULAR], attributes=["Number"]
        )
    pandas.testing.assert_frame_equal(table, expected)
    assert job.csv() == job.artifact("predictions.csv").decode()


@pytest.mark.parametrize("by_id", [True, False])
def test_the_command_takes_a_served_jobs_id_or_a_folder(lab, tmp_path, by_id):
    result = lab.probe.id if by_id else str(lab.probe.download(tmp_path))
    done = CliRunner().invoke(main, ["apply", result, str(lab.text)], env={"DIMPROBE_HOME": str(lab.home)})
    assert done.exit_code == 0, done.output
    table = pandas.read_csv(io.StringIO(done.stdout))
    assert table.query("attribute == 'Number'").value.dropna().tolist() == ["Plur", "Sing"]
    assert set(table.query("attribute == 'Case'").value.dropna()) <= {"'@Acc", "Nom"}


def test_only_a_finished_probe_can_be_applied(lab):
    request = {"file": lab.client.upload(lab.text).id}
    assert_problem(
        lab.post("/applications", request | {"result": lab.submit()}), 422, "holds no result", field="result"
    )
    assert_problem(
        lab.post("/applications", request | {"result": "/etc"}), 422, "outside the folders", field="result"
    )


def test_a_stored_result_cannot_name_a_model_outside_the_data_folders(lab):
    stored = lab.probe.download(lab.data / "planted") / "Number-layer0"
    result = json.loads((stored / "result.json").read_text())
    (stored / "result.json").write_text(json.dumps(result | {"model": lab.model}))
    with pytest.raises(probing.DimprobeError, match="outside the folders"):
        lab.run(lab.client.apply(str(stored), lab.text).id)


def test_too_many_predictions_are_refused_before_embedding(lab, monkeypatch):
    monkeypatch.setattr(apply, "MAX_PREDICTIONS", 5)
    with pytest.raises(probing.DimprobeError, match="3 words and 2 results make more than the 5"):
        lab.run(lab.client.apply(lab.probe, lab.text).id)
