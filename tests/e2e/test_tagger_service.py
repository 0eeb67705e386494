"""Train, tag and probe through the API."""

import json

import conllu
import pytest
from click.testing import CliRunner
from mlflow import MlflowClient

from service.cli import main
from service.client import JobFailedError, ServiceError
from tests.support.models import MINILM
from tests.support.served import curve_in_mlflow
from tests.support.servers import wait_for
from tests.support.taggers import SMALL

EPOCHS = 6


@pytest.fixture(scope="module")
def client(served):
    return served.client


@pytest.fixture(scope="module")
def training(served, client):
    """A training that was stopped after its first checkpoint, and retried."""
    job = client.train_tagger(
        "sample", target_size=200, upsample=1, batch_size=8, epochs=EPOCHS, patience=EPOCHS, **SMALL
    )
    checkpoints = f"jobs/{job.id}/*/checkpoint.safetensors"
    wait_for(lambda: any(served.home.glob(checkpoints)) or job.status().state.is_final, "a checkpoint")
    assert not job.status().state.is_final, job.last_status.error
    job.cancel()
    wait_for(lambda: job.status().state == "cancelled", "the job to stop")
    job.retry()
    job.wait()
    return job


def test_a_retried_training_resumes(training):
    outcome = training.results()
    assert any(note.startswith("Training resumed after epoch") for note in outcome.notes)
    assert [epoch.epoch for epoch in outcome.epochs] == list(range(1, EPOCHS + 1))
    assert outcome.test.micro_f1 > 0.9
    assert "checkpoint.safetensors" not in training.artifacts()
    assert [row.split(",")[0] for row in training.csv().splitlines()] == ["split", "dev", "test"]


def test_mlflow_gets_the_curves_the_scores_the_heat_maps_and_the_model(served, training):
    outcome, mlflow = training.results(), MlflowClient(served.mlflow_url)
    run = mlflow.get_run(outcome.run_id)
    loss, f1 = (
        curve_in_mlflow(served.mlflow_url, outcome.run_id, name) for name in ("loss", "epoch_dev_micro_f1")
    )
    assert [*zip(loss, f1, strict=True)] == [(epoch.loss, epoch.dev.micro_f1) for epoch in outcome.epochs]
    assert run.data.metrics["test_accuracy"] == outcome.test.accuracy
    assert run.data.metrics["test_f1/Tense"] == outcome.test.category_f1["Tense"]
    assert (run.info.status, run.data.params["target_size"]) == ("FINISHED", "200")
    names = {artifact.path for artifact in mlflow.list_artifacts(outcome.run_id)}
    assert names >= {"learning.png", "pairwise.png", "transitions.png", "model.safetensors", "tagger.json"}


def test_the_tagger_is_scored_and_tags_an_uploaded_text(served, client, training, tmp_path):
    assert client.evaluate_tagger(training.id, "sample").wait().scores == training.results().test
    (tmp_path / "text.txt").write_text("The dogs walked .\n")
    arguments = ["tagger", "tag", training.id, str(tmp_path / "text.txt"), "--submit", "--url", served.url]
    (sentence,) = conllu.parse(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    assert [word["upos"] for word in sentence] == ["DET", "NOUN", "VERB", "PUNCT"]
    assert [job.last_status.state for job in client.jobs("tagging")] == ["succeeded"]


def test_a_probe_takes_the_tagger_s_labels_and_says_so(served, client, training):
    small = {"attributes": ["Number"], "k": 3, "min_types": 20, "bootstrap": 0, "estimator": "blend"}
    job = client.submit("sample", model=MINILM, labels_from=training.id, **small)
    outcome = job.wait()
    (result,) = outcome.results
    assert result.model_labelled
    assert result.curves.accuracy[-1] > result.majority_accuracy
    assert not any("the model being probed" in note for note in result.warnings)
    assert json.loads(job.artifact(f"{result.folder}/result.json"))["model_labelled"]
    assert b"model-labelled" in job.artifact("report.html").lower()
    assert "model_labelled" in job.csv().splitlines()[0]
    assert MlflowClient(served.mlflow_url).get_run(result.run_id).data.tags["model_labelled"] == "true"

    own = client.submit(
        "sample", model=f"tagger:{training.id}", layers="last", labels_from=training.id, **small
    ).wait()
    assert (own.results[0].width, own.results[0].layer) == (2 * SMALL["lstm_width"], 1)
    assert any("the model being probed" in note for note in own.results[0].warnings)


def test_mistakes_name_their_field(client, training):
    with pytest.raises(JobFailedError, match="does not know the language 'fi'") as failed:
        client.evaluate_tagger(training.id, "sample", language="fi").wait()
    assert failed.value.field == "language"
    with pytest.raises(ServiceError, match="holds no trained tagger") as refused:
        client.evaluate_tagger(failed.value.status.id, "sample")
    assert refused.value.field == "tagger"
