"""Tables through the API, the client and the command line, and the two names of a dataset."""

import gzip
import json

import datasets
import numpy as np
import pandas
import pytest

import probing
from service.client import Client
from tests.support.api import assert_problem
from tests.support.models import save_tiny_model

ANIMALS = ["dog", "cat", "bird", "dogs", "cats", "birds"]
FRAME = pandas.DataFrame(
    [
        {"review": f"the {first} {verb} a {second}", "title": f"a {first} {second} {verb}", "mood": mood}
        for verb, mood in (("see", "calm"), ("the the", "<wild>"))
        for first in ANIMALS
        for second in ANIMALS
    ]
)
REQUEST = {"text_column": "review", "k": 3, "layers": [1], "bootstrap": 20}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def client(url):
    return Client(url, quiet=True)


def test_the_route_and_the_command_inspect_alike(app, client, dimprobe, tmp_path):
    FRAME.to_csv(tmp_path / "moods.csv")
    printed = json.loads(
        dimprobe("inspect", tmp_path / "moods.csv", "--text-column", "review", "--json").stdout
    )
    assert client.inspect(tmp_path / "moods.csv", text_column="review").model_dump() == printed
    assert (printed["dataset"], printed["dataset"], printed["unit"]) == ("moods.csv", "moods.csv", "text")
    assert [split["tokens"] for split in printed["counts"]["mood"]["calm"].values()] == [28, 4, 4]
    assert client.inspect(FRAME, text_column="review").data_hash == printed["data_hash"]
    assert app.job_count() == 0


def test_a_saved_dataset_keeps_its_splits_when_uploaded(client, tmp_path):
    parts = {"train": FRAME[:40], "validation": FRAME[40:50], "test": FRAME[50:]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_pandas(part) for name, part in parts.items()})
    saved.save_to_disk(tmp_path / "saved")
    for data in (saved, tmp_path / "saved"):
        assert [size.words for size in client.inspect(data, text_column="review").splits.values()] == [
            40,
            10,
            22,
        ]


def test_the_route_is_guarded_and_bounded(make_app, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    app = make_app(DIMPROBE_MAX_INSPECT_MB="1")
    (app.data / "large.csv.gz").write_bytes(gzip.compress(b"a b,x\n" * 200_000))
    FRAME.to_csv(app.data / "moods.csv")
    for dataset, status, words, field in [
        (str(tmp_path / "other.csv"), 422, "outside the folders", "dataset"),
        ("large.csv.gz", 413, "at most 1 MB", "dataset"),
        ("hf:lab/moods", 422, "has not downloaded", "dataset"),
        ("moods.csv", 422, "review or title", "text_column"),
    ]:
        assert_problem(app.post("/inspections", {"dataset": dataset}), status, words, field=field)


def test_jobs_are_listed_by_dataset_and_its_old_name_is_pointed_to_it(app):
    status = app.get(f"/probes/{app.submit(dataset='sample')}").json
    assert (status["dataset"], status["settings"]["dataset"]) == ("sample", "sample")
    assert [len(app.get(f"/probes?dataset={name}").json["items"]) for name in ("sample", "other")] == [1, 0]
    assert_problem(app.post("/probes", {"treebank": "sample"}), 422, "dataset", field="treebank")
    assert_problem(app.post("/treebanks"), 404, "/datasets")


def test_a_study_of_tables_with_columns_of_their_own(app, client, tmp_path):
    FRAME.to_csv(tmp_path / "moods.csv")
    np.save(
        tmp_path / "v.npy", np.random.default_rng(0).normal(size=(72, 4)) + np.repeat([[0], [9]], 36, axis=0)
    )
    entries = [
        {"dataset": tmp_path / "moods.csv", "text_column": name, "name": name} for name in ("review", "title")
    ]
    study = client.study(datasets=entries, models=[tmp_path / "v.npy"], k=2, bootstrap=0)
    for job in list(client.jobs(parent_id=study.id)):
        app.run(job.id)
    app.backend.leases.follow_members()
    app.run(study.id)
    found = [
        (each.dataset_name, each.text_column, each.curves.accuracy[-1]) for each in study.results().results
    ]
    assert found == [("review", "review", 1), ("title", "title", 1)]


def test_a_probe_of_texts_treats_new_text_as_whole_texts(model, dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "home"))
    outcome = probing.run(FRAME, model=model, quiet=True, **REQUEST)
    assert (outcome.results[0].unit, outcome.results[0].dataset) == ("text", "DataFrame (in memory)")
    page = (outcome.save(tmp_path / "out") / "report.html").read_text()
    assert "Test texts on dimensions" in page
    assert "<wild>" not in page

    predicted = outcome.predict(FRAME.review.tolist())
    assert predicted.full_text.tolist() == predicted.word.tolist() == FRAME.review.tolist()
    assert (predicted.value == FRAME.mood).mean() > 0.9
    pandas.testing.assert_frame_equal(probing.load(tmp_path / "out").predict(FRAME), predicted)
    FRAME.drop(columns="mood").to_csv(tmp_path / "new.csv")
    applied = json.loads(dimprobe("apply", tmp_path / "out", tmp_path / "new.csv", "--json").stdout)
    assert [each["value"] for each in applied["predictions"]] == predicted.value.tolist()


def test_a_probe_of_spans_needs_spans(model):
    texts = [f"{first} see the {second}" for first in ANIMALS for second in ANIMALS]
    spans = [[[0, text.index(" "), "subject"], [text.index("the"), len(text), "object"]] for text in texts]
    frame = pandas.DataFrame({"review": texts, "spans": spans})
    outcome = probing.run(frame, model=model, quiet=True, min_examples=1, **REQUEST)
    predicted = outcome.predict([("cat see the dog", 0, 3), ("cat see the dog", 8, 15)])
    assert predicted[["word", "value"]].to_numpy().tolist() == [["cat", "subject"], ["the dog", "object"]]
    with pytest.raises(probing.DimprobeError, match="marks none"):
        outcome.predict(["cat see the dog"])
