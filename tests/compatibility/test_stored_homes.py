"""What earlier releases stored still opens, whole."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from mlflow import MlflowClient
from safetensors.numpy import load

from probing.report.rows import read_token_scores
from probing.schema.results import Result
from service.client import Client
from tasks.queue.tracker import draw_if_undrawn
from tests.compatibility.write_home import HOMES
from tests.support.api import App, serving
from tests.support.jobs import add_job, make_backend
from tests.support.stack import TELLING_DIMENSION


@pytest.fixture(scope="module", params=sorted(HOMES.iterdir()), ids=lambda archive: archive.stem)
def old(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    shutil.unpack_archive(request.param, folder / "home")
    app = App(folder)
    with serving(app.flask) as url:
        app.client = Client(url, quiet=True)
        app.stored = {
            (job.last_status.kind, job.last_status.state): job
            for job in app.client.jobs()
            if not job.last_status.parent_id
        }
        yield app
    app.backend.close()


RENAMED = {
    "treebank": "dataset",
    "treebanks": "datasets",
    "treebank_name": "dataset_name",
    "weights_type": "precision",
}
MIGRATED = {("estimator", "pooled"): "blend", ("folds", None): "auto", ("share_values", None): True}


def holds(new, stored):
    """Later versions may add fields, and rename them, but nothing stored may be lost."""
    if isinstance(stored, dict):
        return all(holds_field(new, key, value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(new) == len(stored) and all(map(holds, new, stored))
    return new == stored


def holds_field(new, key, value):
    if key == "extreme_words" and new["cards"] and not new["cards"][0]["brief"]:
        return True  # Full cards show the same ends, over all the splits.
    if key == "extreme_words":
        return holds(new["cards"], [{end: each[end] for end in ("highest", "lowest")} for each in value])
    if key == "notes":
        return new[key][: len(value)] == value
    # A verdict is worded anew from the rest each time.
    if key in ("format_version", "verdict") or (
        key in ("precision_effect", "cards", "intervene") and not value
    ):
        return True
    now = new[RENAMED.get(key, key)]
    return holds(now, value) or any((key, value, now) == (*old, to) for old, to in MIGRATED.items())


def test_a_probe_and_its_files(old):
    job = old.stored["probe", "succeeded"]
    (result,) = job.results().results
    stored = job.artifact(f"{result.folder}/result.json")
    assert result.dimensions[0] == TELLING_DIMENSION
    assert Result.model_validate_json(stored).curves == result.curves
    assert holds(result.model_dump(mode="json"), json.loads(stored))
    arrays = load(job.artifact(f"{result.folder}/probe.safetensors"))
    assert arrays["gaussians.means" if result.estimator == "blend" else "means"].shape == (2, 3)
    assert old.client.paired_test(job, job)[0].test.tokens == result.tokens["test"]


def test_a_stored_probe_predicts_its_own_test_scores(old):
    job = old.stored["probe", "succeeded"]
    (result,), inputs = job.results().results, job.last_status.settings
    applied = old.client.apply(job, inputs["dataset"], model=inputs["model"])
    old.run(applied.id)
    scores = read_token_scores(job.artifact(f"{result.folder}/test_scores.csv").decode())
    by_place = {(each.text, each.position): each.probabilities for each in applied.results().predictions}
    found = [
        by_place[sentence + 1, int(position)][value]
        for sentence, (_, position, _, value) in zip(scores.sentences, scores.tokens, strict=True)
    ]
    assert np.log(found) == pytest.approx(scores.log_probabilities[-1], rel=1e-5, abs=1e-9)


def test_a_study_and_a_failure(old):
    assert len(old.stored["study", "succeeded"].results().to_dataframe()) == 3
    assert old.stored["study", "succeeded"].last_status.name == "study"
    assert old.stored["probe", "failed"].last_status.error_field == "attributes"


def test_a_queued_job_runs_on_the_stored_uploads_and_a_removed_estimator_becomes_blend(old):
    job = old.stored["probe", "queued"]
    old.run(job.id)
    (new,), (stored,) = job.results().results, old.stored["probe", "succeeded"].results().results
    assert (new.estimator, new.dimensions[0], new.data_hash) == ("blend", TELLING_DIMENSION, stored.data_hash)
    assert new.curves.nmi == pytest.approx(
        stored.curves.nmi, abs=1e-6 if stored.estimator == "blend" else 0.03
    )


def test_a_tagger_still_tags(old, tmp_path):
    (tmp_path / "text.txt").write_text("The dogs walked .\n")
    job = old.client.tag(old.stored["tagger", "succeeded"].id, tmp_path / "text.txt")
    old.run(job.id)
    rows = [line.split("\t") for line in job.artifact("tagged.conllu").decode().splitlines() if "\t" in line]
    assert [row[3] for row in rows] == ["DET", "NOUN", "VERB", "PUNCT"]


def test_the_mlflow_runs_after_the_documented_upgrade(old):
    store = old.backend.config.tracking_uri
    subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", store], check=True, capture_output=True)
    (result,) = old.stored["probe", "succeeded"].results().results
    history = MlflowClient(store).get_metric_history(result.run_id, "lbnmi")
    assert [point.value for point in sorted(history, key=lambda point: point.step)] == result.curves.lbnmi


def test_stored_jobs_link_to_their_curves(old):
    job = old.stored["probe", "succeeded"]
    assert job.results().results[0].run_id in old.backend.jobs.get(job.id).curves_link("http://mlflow")


@pytest.mark.parametrize("archive", [HOMES / "format-5.zip"], ids=lambda archive: archive.stem)
def test_figures_that_were_put_off_are_drawn(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    with closing(make_backend(tmp_path)) as backend:
        (job,) = (job for job in backend.jobs.page().jobs if job.name == "undrawn")
        assert "undrawn.json" in backend.artifacts.names(job)
        draw_if_undrawn(backend, job)
        names = set(backend.artifacts.names(job))
    assert names & {"undrawn.json", "report.html", "Number-layer0/scatter.png"} == {
        "report.html",
        "Number-layer0/scatter.png",
    }


def test_the_first_releases_local_jobs_join_the_history_in_their_order(tmp_path):
    """Their table had the format of the service's, so the stored one serves for both."""
    shutil.unpack_archive(HOMES / "format-1.zip", tmp_path / "home")
    table = (tmp_path / "home/jobs.db").rename(tmp_path / "aside.db")
    with closing(make_backend(tmp_path / "home")) as backend:
        newer = add_job(backend)
    with closing(sqlite3.connect(table)) as stored:
        ids = [job_id for (job_id,) in stored.execute("SELECT id FROM jobs ORDER BY number DESC")]
        outcomes = dict(stored.execute("SELECT job_id, document FROM outcomes"))
        # Whatever the clock says today.
        stored.execute("UPDATE jobs SET created_at = number").connection.commit()
    for _ in ("once", "and again, as after a crash"):
        shutil.copy(table, tmp_path / "home/local-jobs.db")
        with closing(make_backend(tmp_path / "home")) as backend:
            found = backend.jobs.page().jobs
            assert [(job.id, job.local) for job in found] == [
                (newer.id, False),
                *((each, True) for each in ids),
            ]
            assert {job_id: backend.jobs.outcome(job_id) for job_id in outcomes} == outcomes
