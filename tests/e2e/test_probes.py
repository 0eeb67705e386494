"""From an HTTP request, through Redis and a worker, to MLflow."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from safetensors.numpy import save_file

import probing
from service.client import JobFailedError
from tests.support.models import PYTHIA, save_tiny_model, train_fasttext
from tests.support.served import curve_in_mlflow
from tests.support.stack import DIMPROBE, tiny_request


def test_lithuanian_gives_the_expected_curves_in_the_api_and_in_mlflow(served, paper_job, test_data):
    expected = json.loads((test_data / "expected/curves/UD_Lithuanian.json").read_text())
    outcome = paper_job.results()
    assert served.redis.client().info("commandstats")["cmdstat_lpush"]["calls"] >= 1
    assert outcome.results[0].dimensions[:3] == [633, 329, 465]
    for result, curves in zip(outcome.results, expected, strict=True):
        assert (result.attribute, result.values, result.layer) == (curves["attribute"], curves["values"], 12)
        # Every margin here is above the 1e-5 within which rounding could change a choice.
        assert result.dimensions == curves["dimensions"]
        assert result.curves.nmi == pytest.approx(curves["nmi"], abs=1e-3, rel=1e-3)
        # Float32 vectors round differently in other batches, which can tip a token at even odds.
        flipped = np.abs(np.subtract(result.curves.accuracy, curves["accuracy"])) * result.tokens["test"]
        assert flipped.sum() < 1.1
        assert result.curves.lbnmi == [0] * 50
        assert "blend" in " ".join(result.warnings)
        for metric in ("nmi", "accuracy"):
            assert curve_in_mlflow(served.mlflow_url, result.run_id, metric) == getattr(result.curves, metric)
        run = MlflowClient(served.mlflow_url).get_run(result.run_id)
        assert (run.info.status, run.data.tags["mlflow.parentRunId"]) == ("FINISHED", outcome.run_id)
        assert (run.data.params["estimator"], run.data.params["schema"]) == ("map", "unimorph")


def test_the_pooled_estimator_finds_what_the_papers_misses(served, paper_job, lithuanian):
    command = [*DIMPROBE, "submit", lithuanian, "--preset", "paper", "--estimator", "blend"]
    done = subprocess.run([*command, "--url", served.url, "--wait", "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert [result["attribute"] for result in results] == ["Case", "Gender", "Number"]
    for result in results:
        assert result["dataset"] == "UD_Lithuanian"
        lbnmi = curve_in_mlflow(served.mlflow_url, result["run_id"], "lbnmi")
        nmi = curve_in_mlflow(served.mlflow_url, result["run_id"], "nmi")
        assert lbnmi == np.maximum.accumulate(np.maximum(nmi, 0)).tolist() == result["curves"]["lbnmi"]
        assert lbnmi[0] < lbnmi[9] < lbnmi[49]
        assert lbnmi[49] > 0.25

    pairs = served.client.paired_test(next(served.client.jobs("probe")), paper_job)
    assert [pair.test.nmi.p_value < 0.01 and pair.test.nmi.low > 0 for pair in pairs] == [True] * 3


def test_fasttext_runs_through_to_mlflow(served, lithuanian, tmp_path):
    sentences = probing.treebank_sentences(lithuanian)
    model = train_fasttext(sentences, tmp_path, epochs=30)
    [result] = served.client.submit(lithuanian, model=model, attributes=["case"], k=10).wait().results
    assert (result.attribute, result.width, result.layer) == ("Case", 20, 0)
    assert result.curves.lba[-1] > result.majority_accuracy + 0.05
    assert curve_in_mlflow(served.mlflow_url, result.run_id, "lba") == result.curves.lba


@pytest.mark.parametrize(("site", "prefix", "width"), [("mlp", "L2.mlp.", 2048), (None, "L2.sae.", 1024)])
def test_whole_texts_at_a_site_or_an_uploaded_sae_run_through_to_mlflow(
    served, test_data, tmp_path, site, prefix, width
):
    # Each feature is one side of one dimension, so this SAE reconstructs exactly.
    sides = np.hstack([np.eye(512), -np.eye(512)]).astype(np.float32)
    weights = {
        "W_enc": sides,
        "W_dec": sides.T.copy(),
        "b_enc": np.zeros(1024, "f4"),
        "b_dec": np.zeros(512, "f4"),
    }
    save_file(weights, tmp_path / "sae_weights.safetensors")
    configuration = {
        "architecture": "standard",
        "d_in": 512,
        "metadata": {"sae_lens_version": "6.0.0", "hook_name": "blocks.1.hook_resid_post"},
    }
    (tmp_path / "cfg.json").write_text(json.dumps(configuration))
    where = {"site": site, "layers": [2]} if site else {"sae": tmp_path}
    job = served.client.submit(test_data / "labelled/nusax-english", model=PYTHIA, k=10, **where)
    [result] = job.wait().results

    assert (result.width, result.dimension_names[0]) == (width, f"{prefix}{result.dimensions[0]}")
    assert result.curves.nmi[-1] > 0.2
    assert curve_in_mlflow(served.mlflow_url, result.run_id, "nmi") == result.curves.nmi
    logged = MlflowClient(served.mlflow_url).get_run(result.run_id).data.metrics
    assert logged.get("sae_explained_variance") == (None if site else pytest.approx(1, abs=1e-4))


def test_an_uploaded_folder_of_saes_is_searched_jointly_and_predicts(served, tmp_path):
    model = save_tiny_model(served.data / "sae-model", "gpt_neox", hidden_size=16)
    saes = Path(__file__).parents[1] / "probing/encoders/references/sparsify"
    options = {"model": model, "sae": saes, "layers": [1, 2], "joint": True, "attributes": ["Number"], "k": 5}
    job, local = served.client.submit("sample", **options), probing.run("sample", **options)
    [result] = job.wait().results
    assert (result.widths, result.sae.name[:7]) == ({1: 32, 2: 32}, "upload-")
    assert (result.dimension_names, result.sae.revision) == (
        local.results[0].dimension_names,
        local.results[0].sae.revision,
    )
    text = " ".join(word for sentence in probing.treebank_sentences("sample")[:5] for word in sentence)
    (tmp_path / "new.txt").write_text(text)
    predicted = served.client.apply(job, tmp_path / "new.txt").wait().to_dataframe()
    assert predicted.p_Plur.tolist() == pytest.approx(
        local.predict(text).p_Plur.tolist(), abs=1e-3, nan_ok=True
    )


def test_numbers_of_words_run_through_to_mlflow_and_predict(served, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((1200, 8)).astype(np.float32)
    rows = [
        f"w{word}\t{number:.3f}\n" + "\n" * (word % 6 == 5) for word, number in enumerate(vectors[:, 5] * 10)
    ]
    (tmp_path / "words.tsv").write_text("word\tfrequency\n" + "".join(rows))
    lines = (f"w{word} {' '.join(map(str, vector))}\n" for word, vector in enumerate(vectors))
    (tmp_path / "words.vec").write_text("1200 8\n" + "".join(lines))
    assert served.client.inspect(tmp_path / "words.tsv").numeric == ["frequency"]
    job = served.client.submit(
        tmp_path / "words.tsv", model=tmp_path / "words.vec", k=2, controls=["random_labels"]
    )
    [result] = job.wait().results
    assert (result.unit, result.dimensions[0], result.entropy) == ("word", 5, None)
    assert result.curves.r2[0] > 0.98
    assert curve_in_mlflow(served.mlflow_url, result.run_id, "r2") == result.curves.r2
    assert "metric=%22r2%22" in job.status().curves_url
    logged = MlflowClient(served.mlflow_url).get_run(result.run_id).data.metrics
    assert not [name for name in logged if "nmi" in name or "accuracy" in name]
    (tmp_path / "new.txt").write_text("w3 w4\n")
    predicted = served.client.apply(job, tmp_path / "new.txt").wait().to_dataframe()
    assert predicted.value.tolist() == pytest.approx(vectors[3:5, 5] * 10, abs=0.5)


def test_a_decoder_runs_through_to_mlflow(served):
    job = served.client.submit(
        "sample", model="distilbert/distilgpt2", layers=[1], attributes=["Tense"], k=10
    )
    [result] = job.wait().results
    assert (result.width, result.layer) == (768, 1)
    assert result.curves.lbnmi[-1] > 0.2
    assert curve_in_mlflow(served.mlflow_url, result.run_id, "lbnmi") == result.curves.lbnmi


@pytest.mark.parametrize(
    ("field", "value", "available"),
    [
        ("dataset", "tinny", "Did you mean"),
        ("attributes", ["Tense"], "Number"),
        ("model", "./absent", "fasttext:LANG"),
    ],
)
def test_a_mistake_that_only_a_worker_can_see_fails_the_job(served, field, value, available):
    request = {**tiny_request(served.data / field), field: value}
    if field != "attributes":
        request[field] = str(served.data / field / value)
    job = served.client.submit(**request, upload=False)
    with pytest.raises(JobFailedError, match=available) as failure:
        job.wait()
    assert (failure.value.field, failure.value.status.attempts) == (field, 1)
