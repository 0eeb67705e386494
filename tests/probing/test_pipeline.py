"""Whole requests, without the service."""

import numpy as np
import pytest

from benchmarks.expected_curves import departures
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.probe import resolve
from probing.pipeline import embed, findings
from probing.progress import no_progress
from probing.schema.fields import parse_settings
from probing.schema.probe_request import ProbeSettings
from tests.support.models import MINILM, save_tiny_model
from tests.support.treebanks import load

PLANTED = [3, 17, 20]


def run(progress=no_progress, **request):
    experiment, vectors = embed(
        resolve(parse_settings(ProbeSettings, request), Context(progress=progress)), progress
    )
    return [finding.result for finding in findings(experiment, vectors, progress)]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A request on vectors in which three dimensions carry the sample's Number."""
    dataset = load("sample")
    vectors = np.random.default_rng(0).standard_normal((len(dataset.spans.forms), 40)).astype(np.float32)
    plural = np.array([labels.get("Number") == "Plur" for labels in dataset.labels])
    vectors[:, PLANTED] += 1.6 * plural[:, None]
    file = tmp_path_factory.mktemp("planted") / "vectors.npy"
    np.save(file, vectors)
    return {"dataset": "sample", "model": str(file), "attributes": ["number"], "k": 3}


def test_the_paper_preset_gives_the_expected_curves(lithuanian, test_data):
    results = run(dataset=str(lithuanian), preset="paper")
    assert (
        departures(
            [result.model_dump() for result in results], test_data / "expected/curves/UD_Lithuanian.json"
        )
        == []
    )
    assert all("'blend'" in result.warnings[0] for result in results)


def test_the_default_beats_the_papers_probe_on_a_small_treebank(lithuanian):
    request = {"dataset": str(lithuanian), "attributes": ["Number"]}
    default, paper = (run(**request, **more)[0] for more in ({}, {"estimator": "map"}))
    assert default.curves.nmi[-1] > max(0.5, paper.curves.lbnmi[-1])


def test_a_result_and_its_progress(planted):
    reports = []
    (result,) = run(lambda *report: reports.append(report), **planted)
    assert (result.attribute, result.values, sorted(result.dimensions)) == (
        "Number",
        ["Plur", "Sing"],
        PLANTED,
    )
    assert result.intervals.low.nmi[-1] < result.curves.nmi[-1] < result.intervals.high.nmi[-1]
    shares = [done / total for stage, done, total in reports if stage == "probing"]
    assert (shares[0], shares[-1], sorted(shares)) == (0, 1, shares)


def test_rivals_controls_and_stability(planted):
    rivals = ["random", "probeless", "one_vs_rest", "linear", "rotation"]
    options = {"rankings": rivals, "given_dimensions": [17, 0], "controls": ["random_labels"], "stability": 3}
    reports = []
    (result,) = run(lambda *report: reports.append(report), **planted, **options)
    # The checks share the one bar, which never runs backward.
    stages, done, totals = zip(*reports[[stage for stage, *_ in reports].index("probing") :], strict=True)
    assert (set(stages), set(totals), list(done)) == ({"probing"}, {done[-1]}, sorted(done))
    rankings, best = result.rankings, result.curves.nmi[-1]

    assert list(rankings) == ["greedy", *rivals, "given"]
    assert rankings["greedy"].curves == result.curves
    for name in ("greedy", "probeless", "one_vs_rest", "linear"):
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


def test_stability_tells_planted_dimensions_from_those_that_luck_chose(planted):
    (result,) = run(**planted | {"k": 6}, stability=8)
    assert sorted(result.dimensions[:3]) == PLANTED
    assert result.stability.frequency[:3] == [1, 1, 1]
    assert np.mean(result.stability.frequency[3:]) < 0.7


def test_the_control_task_exposes_a_probe_that_memorises_forms(planted, tmp_path):
    forms = load("sample").spans.forms
    distinct, index = np.unique(forms, return_inverse=True)
    np.save(tmp_path / "types.npy", np.random.default_rng(1).standard_normal((len(distinct), 400))[index])
    request = {**planted, "model": str(tmp_path / "types.npy"), "k": 50, "controls": ["random_labels"]}
    (seen,) = run(**request)
    (unseen,) = run(**request, split_by="form", min_types=10)
    assert seen.controls["random_labels"].intervals.low.nmi[-1] > 0.05
    assert unseen.controls["random_labels"].curves.nmi[-1] < 0.05


def test_an_untrained_model_holds_less():
    request = {"dataset": "sample", "model": MINILM, "layers": [2], "attributes": ["Tense"], "k": 10}
    (result,) = run(**request, controls=["untrained"])
    assert result.controls["untrained"].intervals.high.nmi[-1] < result.intervals.low.nmi[-1]


def test_noise_that_scores_above_zero_by_luck_gets_a_warning_and_a_finding_gets_none(planted, tmp_path):
    lucky = []
    for seed in range(12):
        np.save(
            tmp_path / "noise.npy",
            np.random.default_rng(seed).standard_normal(np.load(planted["model"]).shape),
        )
        (result,) = run(**planted | {"model": str(tmp_path / "noise.npy"), "estimator": "map"})
        assert result.intervals.low.nmi[-1] <= 0
        lucky += [result] * (result.curves.lbnmi[-1] > 0)
    assert lucky
    assert all("not clearly above zero" in " ".join(result.warnings) for result in lucky)
    assert run(**planted)[0].warnings == []


@pytest.mark.parametrize(("precomputed", "note"), [(True, "do not apply"), (False, "ran in float32")])
def test_a_precision_that_has_no_effect_says_so(planted, tmp_path, precomputed, note):
    model = planted["model"] if precomputed else save_tiny_model(tmp_path)
    experiment = resolve(
        ProbeSettings(**planted | {"model": model, "layers": "last", "precision": "tf32", "device": "cpu"}),
        Context(),
    )
    assert note in experiment.dataset.notes[-1]


@pytest.mark.parametrize("instructions", ["avx2", "avx512_bf16", "amx_bf16", "bf16"])
def test_bfloat16_on_a_cpu_without_it_warns_before_the_work(
    planted, tmp_path, monkeypatch, caplog, instructions
):
    request = planted | {"model": save_tiny_model(tmp_path), "precision": "bfloat16", "device": "cpu"}
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {instructions: True})
    experiment = resolve(ProbeSettings(**request), Context())
    assert experiment.encoder.identity()["precision"] == "bfloat16"
    for said in (caplog.text, " ".join(experiment.dataset.notes)):
        assert ("no bfloat16 instructions" in said) == (instructions == "avx2")


@pytest.mark.parametrize("option", [{"given_dimensions": [2, 40]}, {"plot_pairs": [[40, 1]]}])
def test_a_dimension_that_the_model_lacks(planted, option):
    with pytest.raises(DimprobeError, match=r"names dimension 40.*0 to 39"):
        run(**planted, **option)


def test_the_dev_score_owes_nothing_to_test_and_is_no_training_score(planted, tmp_path):
    dataset, vectors = load("sample"), np.load(planted["model"])
    noise = np.random.default_rng(1).standard_normal(vectors.shape).astype(np.float32)

    def scores(blanked):
        np.save(tmp_path / f"{blanked}.npy", np.where((dataset.split == blanked)[:, None], noise, vectors))
        (result,) = run(**planted | {"model": str(tmp_path / f"{blanked}.npy")}, dev_score=True, bootstrap=0)
        return result.dev_nmi, result.curves.nmi[-1]

    (dev, test), (blank_dev, whole_test) = scores(blanked=2), scores(blanked=1)
    assert min(dev, whole_test) > 0.3
    assert max(test, blank_dev) < 0


def test_a_skipped_attribute_is_reported(planted):
    request = parse_settings(
        ProbeSettings, planted | {"attributes": ["Number", "Tennse", "Case"], "missing_attributes": "skip"}
    )
    outcome = resolve(request, Context()).outcome(request, [])
    assert list(outcome.skipped_attributes) == ["Tennse", "Case"]
    assert any("Did you mean Tense?" in note for note in outcome.notes)
