"""Whole requests, without the service."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks.expected_curves import departures
from probing.checks import precision
from probing.data.reading import load_corpus
from probing.errors import DimprobeError
from probing.pipeline import run_probe
from probing.schema.fields import parse_settings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result
from tests.support.models import MINILM, save_tiny_model

PLANTED = [3, 17, 20]


def run(folder, progress=lambda *_: None, **request):
    return run_probe(parse_settings(ProbeSettings, request), folder, progress)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A request on vectors in which three dimensions carry the sample's Number."""
    corpus = load_corpus(ProbeSettings(treebank="sample"))
    vectors = np.random.default_rng(0).standard_normal((len(corpus.forms), 40)).astype(np.float32)
    plural = np.array([labels.get("Number") == "Plur" for labels in corpus.labels])
    vectors[:, PLANTED] += 1.6 * plural[:, None]
    file = tmp_path_factory.mktemp("planted") / "vectors.npy"
    np.save(file, vectors)
    return {"treebank": "sample", "model": str(file), "attributes": ["number"], "k": 3}


def test_the_paper_preset_gives_the_expected_curves(lithuanian, test_data, tmp_path):
    outcome = run(tmp_path, treebank=str(lithuanian), preset="paper")
    assert departures(outcome.model_dump()["results"], test_data / "expected/curves/UD_Lithuanian.json") == []
    assert all("'pooled'" in result.warnings[0] for result in outcome.results)


def test_the_default_beats_pooled_on_a_small_treebank(lithuanian, tmp_path):
    request = {"treebank": str(lithuanian), "attributes": ["Number"]}
    default, pooled = (run(tmp_path, **request, **more).results[0] for more in ({}, {"estimator": "pooled"}))
    assert default.curves.nmi[-1] > pooled.curves.nmi[-1] > 0.25


def test_a_result_its_files_and_its_progress(planted, tmp_path):
    reports = []
    (result,) = run(tmp_path, lambda *report: reports.append(report), **planted).results
    assert (result.attribute, result.values, sorted(result.dimensions)) == (
        "Number",
        ["Plur", "Sing"],
        PLANTED,
    )
    assert result.intervals.low.nmi[-1] < result.curves.nmi[-1] < result.intervals.high.nmi[-1]
    assert Result.model_validate_json((tmp_path / result.folder / "result.json").read_text()) == result
    assert load_file(tmp_path / result.folder / "probe.safetensors")["covariances"].shape == (2, 3, 3)
    shares = [done / total for stage, done, total in reports if stage == "probing"]
    assert (shares[0], shares[-1], sorted(shares)) == (0, 1, shares)


def test_rivals_controls_and_stability(planted, tmp_path):
    rivals = ["random", "probeless", "linear", "rotation"]
    options = {"rankings": rivals, "given_dimensions": [17, 0], "controls": ["random_labels"], "stability": 3}
    reports = []
    (result,) = run(tmp_path, lambda *report: reports.append(report), **planted, **options).results
    # The checks share the one bar, which never runs backward.
    stages, done, totals = zip(*reports[[stage for stage, *_ in reports].index("probing") :], strict=True)
    assert (set(stages), set(totals), list(done)) == ({"probing"}, {done[-1]}, sorted(done))
    rankings, best = result.rankings, result.curves.nmi[-1]

    assert list(rankings) == ["greedy", *rivals, "given"]
    assert rankings["greedy"].curves == result.curves
    for name in ("greedy", "probeless", "linear"):
        assert sorted(rankings[name].dimensions) == PLANTED
        assert rankings[name].linear_steps == [1, 2, 3]
        assert rankings[name].linear_nmi[-1] == pytest.approx(best, abs=0.03)
    assert 0 < rankings["rotation"].curves.nmi[-1] < 0.7 * best
    assert rankings["random"].curves.nmi[-1] < 0.7 * best
    assert rankings["given"].dimensions == [17, 0]
    assert 0.15 < rankings["given"].curves.nmi[0] == pytest.approx(rankings["given"].curves.nmi[1], abs=0.01)

    control = result.controls["random_labels"]
    assert abs(control.curves.nmi[-1]) < 0.05
    assert control.selectivity[-1] == result.curves.accuracy[-1] - control.curves.accuracy[-1] > 0.1
    assert result.stability.frequency == [1, 1, 1]


def test_the_control_task_exposes_a_probe_that_memorises_forms(planted, tmp_path):
    forms = load_corpus(ProbeSettings(treebank="sample")).forms
    distinct, index = np.unique(forms, return_inverse=True)
    np.save(tmp_path / "types.npy", np.random.default_rng(1).standard_normal((len(distinct), 400))[index])
    request = {**planted, "model": str(tmp_path / "types.npy"), "k": 50, "controls": ["random_labels"]}
    (seen,) = run(tmp_path, **request).results
    (unseen,) = run(tmp_path, **request, split_by="form", min_types=10).results
    assert seen.controls["random_labels"].intervals.low.nmi[-1] > 0.05
    assert unseen.controls["random_labels"].curves.nmi[-1] < 0.05


def test_an_untrained_model_holds_less(tmp_path):
    request = {"treebank": "sample", "model": MINILM, "layers": [2], "attributes": ["Tense"], "k": 10}
    (result,) = run(tmp_path, **request, controls=["untrained"]).results
    assert result.controls["untrained"].intervals.high.nmi[-1] < result.intervals.low.nmi[-1]


def test_the_effect_of_bfloat16_on_the_selection_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "SAMPLE_WORDS", 5000)
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=256)
    request = {"treebank": "sample", "model": model, "layers": [1], "attributes": ["Number"], "k": 10}
    (result,) = run(tmp_path, **request, precision="bfloat16").results
    effect = result.precision_effect
    assert 0.4 < effect.tokens / sum(result.tokens.values()) < 0.7
    assert 1 <= effect.same_first <= effect.shared <= 10
    assert 0 < abs(effect.nmi_change) < 0.1
    assert f"share {effect.shared} of 10" in result.warnings[-1]


def test_noise_is_not_reported_as_a_finding(planted, tmp_path):
    (result,) = run(tmp_path, **{**planted, "attributes": ["Tense"], "k": 20}).results
    assert max(result.intervals.low.nmi) <= 0
    assert result.curves.lbnmi[-1] == 0 or "not clearly above zero" in json.dumps(result.warnings)


@pytest.mark.parametrize("option", [{"given_dimensions": [2, 40]}, {"plot_pairs": [[40, 1]]}])
def test_a_dimension_that_the_model_lacks(planted, tmp_path, option):
    with pytest.raises(DimprobeError, match=r"names dimension 40.*0 to 39"):
        run(tmp_path, **planted, **option)
