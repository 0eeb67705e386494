"""Folds, the two baselines and the sentence, where it is known what the vectors and the spelling hold."""

import json

import numpy as np
import pandas
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import probing
from probing.checks import surface
from probing.errors import DimprobeError
from probing.probe.linear import LinearProbe, fit_ridge
from probing.probe.selection import select, splits_from_arrays
from probing.report.rows import read_token_scores
from probing.report.verdict import in_context, verdict
from probing.schema.probe_request import ProbeOptions
from tests.support.wide import save_wide_model

BOTH = ["dense", "text"]


def generated(tmp_path, rows, *, gaps=(), spelt=False, width=60, shares=None, **columns):
    """A table of made-up words, and a file of their vectors whose first dimensions differ by label by `gaps`."""
    generator = np.random.default_rng(0)
    labels = (generator.random(rows) < (0.5 if shares is None else shares)).astype(int)
    vectors = generator.standard_normal((rows, width))
    vectors[:, : len(gaps)] += labels[:, None] * np.array(gaps)
    stems = map("".join, generator.choice(list("abcdefghij"), (rows, 9)))
    words = [stem + ["os", "um"][label] * spelt for stem, label in zip(stems, labels, strict=True)]
    np.save(tmp_path / "vectors.npy", vectors.astype(np.float32))
    table = pandas.DataFrame({"text": words, "label": np.array(["a", "b"])[labels], **columns})
    return table, str(tmp_path / "vectors.npy")


def run(table, model, **fields):
    return probing.run(table, model=model, quiet=True, **{"k": 3} | fields)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_ridge_regression_is_scikit_learns_and_holds_its_folds_out(form):
    generator = np.random.default_rng(0)
    matrix = generator.normal(1, size=(300, 200)).astype(np.float32)
    responses = matrix @ generator.normal(size=(200, 2)) + generator.normal(0, 12, (300, 2))
    folds, usable = np.arange(300) % 5, generator.random((6, 200)) < 0.9
    ridge = fit_ridge(form(matrix), responses, folds, usable, list(range(5)))

    def theirs(fold):
        columns = matrix[:, usable[fold]]
        return Ridge(ridge.penalty).fit(columns[folds != fold], responses[folds != fold]).predict(columns)

    np.testing.assert_allclose(ridge(matrix), theirs(5), atol=0.05)
    assert np.ptp((ridge.held_out_outputs - theirs(2))[folds == 2], axis=0).max() < 0.05


def test_dense_wins_where_the_label_is_spread_out_and_its_direction_is_kept(tmp_path):
    table, model = generated(tmp_path, 3000, gaps=[0.8] * 40)
    outcome = run(table, model, baselines=BOTH)
    (result,) = probing.load(outcome.save(tmp_path / "out")).results
    dense, text = result.baselines.values()
    assert (dense.differences["nmi"].sign, text.differences["nmi"].sign) == (-1, 1)
    assert text.intervals["auroc"][0] < 0.5 < text.intervals["auroc"][1]
    assert "worse than a linear probe on the whole vector" in in_context(result)
    assert "better than spelling and length alone" in in_context(result)
    assert in_context(result) in str(outcome)
    written = json.loads((tmp_path / "out" / result.folder / "result.json").read_text())["baselines"]["dense"]
    assert (written["nmi"], written["auroc"]) == (dense.nmi, dense.auroc)

    direction = result.dense_direction
    along = direction.weights[:, 1] / np.linalg.norm(direction.weights[:, 1])
    assert along[:40].sum() / np.sqrt(40) > 0.95
    tested = probing.activations(table, model=model, quiet=True)
    is_test = (tested.examples.split == "test").to_numpy()
    area = roc_auc_score(
        tested.examples.label[is_test], tested.array[is_test][:, direction.dimensions] @ along
    )
    assert area == pytest.approx(dense.auroc, abs=1e-3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_one_huge_vector_does_not_wreck_the_dense_probe(form):
    generator, labels = np.random.default_rng(0), np.arange(900) % 3
    vectors = generator.exponential(size=(900, 40)) * (generator.random((900, 40)) < 0.3)
    vectors[np.arange(900), labels] += 2
    vectors[5] = 1e9
    parts = [(form(vectors[rows]), labels[rows]) for rows in np.split(np.arange(900), [500, 600])]
    splits = splits_from_arrays(*parts)
    assert LinearProbe.fit(splits).score(splits.test).curves().nmi[0] > 0.5


def test_the_spelling_wins_where_the_vectors_are_noise(tmp_path):
    (result,) = run(*generated(tmp_path, 1000, spelt=True), baselines=BOTH).results
    assert result.baselines["text"].nmi > 0.9
    assert abs(result.baselines["dense"].nmi) < 0.05
    assert "not clearly above chance" in verdict(result)
    assert "worse than spelling and length alone" in in_context(result)


def test_folds_score_every_example_and_count_what_recurs(tmp_path):
    table, model = generated(tmp_path, 300, gaps=[2.3] * 3)
    split, folded = (run(table, model, k=5, folds=folds, baselines=BOTH) for folds in (None, 5))
    (before,), (result,) = split.results, folded.results
    assert any("scores every example" in note for note in split.notes)
    assert result.dimensions == before.dimensions
    assert result.folds.recurrence[:3] == [1, 1, 1] > result.folds.recurrence[3:]
    assert result.intervals.high.nmi[-1] - result.intervals.low.nmi[-1] < 0.3
    scores = read_token_scores(
        (folded.save(tmp_path / "out") / result.folder / "test_scores.csv").read_text()
    )
    assert [word for _, _, word, _ in scores.tokens] == list(table.text)
    assert np.sum(result.confusion) == result.folds.examples == 300
    assert scores.columns["auroc"].mean(1) == pytest.approx(result.curves.auroc)


def test_folds_keep_groups_whole(tmp_path):
    """Each group has a vector and a random label of its own, so a parted group would give its label away."""
    table, model = generated(tmp_path, 400, author=np.arange(400) // 8)
    table["label"] = table.label.to_numpy()[table.author]
    np.save(model, np.load(model)[table.author] + np.load(model) / 20)
    fields = {"label_columns": ["label"], "folds": 5, "k": 20, "baselines": ["dense"]}
    parted, whole = (
        run(table, model, group_column=column, **fields).results[0] for column in (None, "author")
    )
    assert min(parted.curves.nmi[-1], parted.baselines["dense"].nmi) > 0.5
    assert max(whole.curves.nmi[-1], whole.baselines["dense"].nmi) < 0.1


def test_the_preset_uses_folds_on_a_small_drawn_test_and_no_shortlist_sees_them(tmp_path):
    wide = save_wide_model(tmp_path / "model", layers=2, neurons=2000, examples=200, gap=0)
    checks = {"preset": "neurons", "cards": False, "controls": ["random_labels"]}
    (result,) = run(wide.table, wide.folder, **checks).results
    assert (result.folds.count, list(result.baselines), bool(result.shortlist)) == (5, BOTH, True)
    areas = (
        result.curves.auroc[-1],
        result.baselines["dense"].auroc,
        result.controls["random_labels"].curves.auroc[-1],
    )
    assert max(areas) < 0.62
    given = wide.table.assign(split=np.resize(["train", "train", "dev", "test"], 200))
    assert run(given, wide.folder, **checks | {"controls": []}).results[0].folds is None


def test_shifted_shares_are_named_and_corrected(tmp_path):
    split = np.repeat(["train", "dev", "test"], [1000, 200, 1500])
    table, model = generated(
        tmp_path, 2700, gaps=[2], shares=np.where(split == "test", 0.1, 0.5), split=split
    )
    (result,) = run(table, model).results
    (warning,) = result.warnings
    assert "shares differ" in warning
    assert result.curves.nmi[-1] < 0.1
    assert float(warning.rpartition(" ")[2][:-1]) == pytest.approx(0.42, abs=0.07)
    assert result.curves.auroc[-1] == pytest.approx(0.92, abs=0.03)


def test_a_signal_too_weak_to_trust_still_orders_the_examples(tmp_path):
    split = np.repeat(["train", "dev", "test"], [50, 10, 4000])
    (result,) = run(*generated(tmp_path, 4060, gaps=[0.3] * 3, width=3, split=split)).results
    assert abs(result.curves.nmi[-1]) < 0.03
    assert result.curves.auroc[-1] > 0.55


@pytest.mark.parametrize(("folds", "message"), [(1, "at least 2"), (20, "too few examples or groups")])
def test_impossible_folds_are_refused(tmp_path, folds, message):
    table, model = generated(tmp_path, 300, author=np.arange(300) // 20)
    with pytest.raises(DimprobeError, match=message):
        run(table, model, folds=folds, group_column="author")


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("signal", ["spread", "planted", "none"])
def test_imitation_serves_a_spread_signal_and_spoils_no_other(form, signal):
    generator = np.random.default_rng(0)
    vectors, labels = generator.standard_normal((3600, 400)), np.arange(3600) % 3
    if signal == "spread":
        vectors += (np.eye(3)[labels] + generator.normal(0, 0.6, (3600, 3))) @ generator.normal(
            0, 0.3, (3, 400)
        )
    vectors[:, :3] += 1.2 * np.eye(3)[labels] * (signal == "planted")
    splits = splits_from_arrays(
        *((form(vectors[rows]), labels[rows]) for rows in np.split(np.arange(3600), [500, 600]))
    )
    plain, fitted = (select(splits, ProbeOptions(k=16, imitate=imitate)) for imitate in (False, True))
    assert "imitated" not in plain.model.settings
    if signal == "none":
        assert abs(fitted.curves.last) < 0.01
    else:
        assert ("imitated" in fitted.model.settings) == (signal == "spread")
        assert fitted.curves.last >= plain.curves.last > 0.1


def test_the_text_baselines_features_are_scikit_learns():
    texts = ["a a Ab", "the théâtre\tof 犬", "", "theatre of war", "unseen ω words", " "]
    theirs = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 5), lowercase=False, sublinear_tf=True)
    expected = theirs.fit(texts[:4]).transform(texts).toarray()
    ours = surface._ngrams(texts, learnt=4).toarray()
    # The columns come in another order.
    np.testing.assert_allclose(np.sort(ours), np.sort(expected), atol=1e-6)
    np.testing.assert_allclose(ours @ ours.T, expected @ expected.T, atol=1e-6)
