"""What is not the label must not pass for it, and a verdict must claim no more than is there."""

import numpy as np
import pandas
import pytest
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score

import probing
import probing.pipeline
from probing.report.verdict import in_context, verdict
from probing.report.view import views_of
from probing.schema.curves import Curves, Difference, Intervals
from probing.schema.results import Baseline
from probing.stats.scores import differences
from tests.support.models import MINILM
from tests.support.planted import result_of


@pytest.fixture
def random():
    return np.random.default_rng(0)


def texts(count, lengths=(6, 7)):
    generator = np.random.default_rng(1)
    words = ["".join(letters) for letters in generator.choice(list("abcdefghijklmnop"), (300, 5))]
    return [" ".join(generator.choice(words, generator.integers(*lengths))) for _ in range(count)]


@pytest.fixture
def run(tmp_path):
    def run(vectors, options=None, **columns):
        np.save(tmp_path / "vectors.npy", np.asarray(vectors, np.float32))
        frame = pandas.DataFrame({"text": texts(np.shape(vectors)[-2]), **columns})
        return probing.run(frame, model=tmp_path / "vectors.npy", quiet=True, **options or {})

    return run


def chats(prompts):
    replies = texts(len(prompts), (3, 4))
    return [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


ALIKE = np.repeat(texts(80), 4).tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"text": [text + end for text, end in zip(ALIKE, ["", ".", "!", " ."] * 80, strict=True)]},
        {"group": np.repeat([f"g{at}" for at in range(80)], 4)},
        {"text": chats(ALIKE)},
        {"text": ALIKE, "split": ["train", "train", "dev", "test"] * 80},
    ],
    ids=["punctuation", "a column headed group", "a shared prompt", "copies across its own splits"],
)
def test_a_random_label_that_near_copies_share_is_not_found(run, random, columns):
    vectors = np.repeat(random.normal(size=(80, 64)), 4, axis=0) + 0.01 * random.normal(size=(320, 64))
    outcome = run(vectors, label=np.repeat(random.integers(2, size=80), 4), **columns)
    assert "not clearly above chance" in outcome.verdict
    assert outcome.results[0].curves.nmi[-1] < 0.05
    assert ("Left out: 160 texts" in outcome.verdict) == ("split" in columns)


def test_the_text_baseline_knows_length(run, random):
    written = texts(300, (5, 15))
    lengths = np.array([len(text.split()) for text in written])
    vectors = random.normal(size=(300, 8))
    vectors[:, 0] += lengths / 2
    (result,) = run(vectors, text=written, label=lengths > 9).results
    assert result.baselines["text"].scores["nmi"] > result.curves.nmi[-1] > 0.3


def test_the_dense_baseline_is_near_a_logistic_regression_on_ordered_classes(run, random):
    labels, vectors = random.integers(5, size=900), random.normal(size=(900, 64))
    vectors[:, :8] += 1.8 * labels[:, None]
    split = np.array(["train"] * 540 + ["dev"] * 60 + ["test"] * 300)
    (result,) = run(vectors, label=labels, split=split).results
    rival = LogisticRegressionCV(Cs=5, scoring="neg_log_loss", max_iter=500).fit(vectors[:600], labels[:600])
    nmi = 1 - log_loss(labels[600:], rival.predict_proba(vectors[600:])) / np.log(5)
    assert result.baselines["dense"].scores["nmi"] > nmi - 0.05


def test_nothing_is_better_than_a_baseline_unless_it_is_above_chance():
    def curves(nmi, auroc):
        return Curves.of({"mi": [nmi], "nmi": [nmi], "auroc": [auroc]})

    gaps = {"nmi": Difference(0.1, 0.02, 0.2, 0.01), "auroc": Difference(0.1, 0.02, 0.2, 0.01)}
    unlucky = Baseline(examples=9, nmi=-0.1, auroc=0.38, intervals={"auroc": (0.3, 0.45)}, differences=gaps)
    intervals = Intervals(low=curves(-0.02, 0.41), high=curves(0.02, 0.55), resamples=1000)
    result = result_of((0,), curves=curves(0, 0.48), intervals=intervals, baselines={"text": unlucky})
    assert "not clearly above chance" in verdict(result)
    assert "better" not in in_context(result)


def test_a_p_value_agrees_with_its_interval(random):
    found = [
        differences({"nmi": random.normal(gap, 0.2, 60)}, {"nmi": np.zeros(60)}, np.arange(60), 2000)["nmi"]
        for gap in np.linspace(0, 0.2, 30)
    ]
    excludes_zero = [each.low > 0 or each.high < 0 for each in found]
    assert [each.p_value < 0.05 for each in found] == excludes_zero
    assert 5 < sum(excludes_zero) < 25


def test_the_headline_layer_is_chosen_without_test(run, random):
    labels, vectors = random.integers(2, size=300), random.normal(size=(3, 300, 4))
    split = np.array(["train"] * 180 + ["dev"] * 60 + ["test"] * 60)
    vectors[0, :, 0] += labels * np.where(split == "test", 1.5, 1)
    vectors[1, :, 0] += labels * np.where(split == "test", 0, 3)
    outcome = run(vectors, {"layers": "all"}, label=labels, split=split)
    assert outcome.results[0].curves.nmi[-1] > outcome.results[1].curves.nmi[-1]
    assert "of layer 1" in outcome.verdict


def test_under_folds_a_card_uses_every_example_and_claims_no_direction_in_noise(run, random):
    labels, vectors = random.integers(2, size=200), random.normal(size=(200, 500))
    vectors[:, 7] += 1.2 * labels
    (result,) = run(vectors, label=labels).results
    first, *others = views_of(result)
    assert first.card.auroc == pytest.approx(roc_auc_score(labels, vectors[:, 7].astype(np.float32)))
    assert first.verdict.startswith("high on 1")
    assert all(view.verdict.startswith("not clearly") for view in others)
    (result,) = run(vectors, score=random.normal(size=200)).results
    assert all(view.verdict.startswith("no clear trend") for view in views_of(result))


def test_after_a_shift_in_the_shares_auroc_leads(run, random):
    split = np.array(["train"] * 500 + ["dev"] * 100 + ["test"] * 300)
    labels = random.random(900) < np.where(split == "test", 0.5, 0.12)
    vectors = random.normal(size=(900, 8))
    vectors[:, 0] += 1.5 * labels
    assert "gives AUROC 0.8" in run(vectors, label=labels, split=split).verdict


@pytest.mark.parametrize(("rows", "code"), [([399], 20_000), (list(range(7, 400, 50)), -999)])
def test_a_total_or_a_code_among_numbers_is_named_and_ranks_lead(run, random, rows, code):
    vectors = random.normal(size=(400, 8))
    scores = (50 + 10 * vectors[:, 0] + 2 * random.normal(size=400)).round(2)
    scores[rows] = code
    outcome = run(vectors, score=scores)
    assert "gives Spearman 0.9" in outcome.verdict
    assert "better than spelling" in outcome.view().findings[0]
    assert f"row {rows[0] + 1} ({code})" in outcome.results[0].warnings[0]


def test_vectors_that_change_during_a_run_fail_it(run, random, tmp_path, monkeypatch):
    checked = probing.pipeline.checked

    def overwriting(*arguments):
        np.save(tmp_path / "vectors.npy", random.normal(size=(100, 8)).astype(np.float32))
        return checked(*arguments)

    monkeypatch.setattr("probing.pipeline.checked", overwriting)
    with pytest.raises(probing.DimprobeError, match="changed while it was being probed"):
        run(random.normal(size=(100, 8)), label=[0, 1] * 50)


def test_a_word_that_lacks_the_attribute_gets_no_value(tmp_path):
    outcome = probing.run("sample", model=MINILM, attributes="Tense", layers=4, k=10, quiet=True)
    for each in (outcome, probing.load(outcome.save(tmp_path))):
        rows = each.predict(["The farmers walked near the river."])
        assert rows.dropna(subset="value")[["word", "value"]].to_numpy().tolist() == [["walked", "Past"]]
