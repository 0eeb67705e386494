"""Labels that are numerals stay numerals: in predictions, in CSV files and in their order."""

import numpy as np
import pandas
import pytest

import probing
from probing.data.values import not_a_formula
from probing.report.rows import read_token_scores

LABELS = [-20, -10, -1, 5, 10] * 20
FRAME = pandas.DataFrame({"text": [f"Text {n}" for n in range(100)], "label": LABELS})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("integers")
    noise = np.random.default_rng(0).normal(size=(100, 5))
    np.save(folder / "a.npy", noise + 20 * np.eye(5)[np.arange(100) % 5])
    probing.run(FRAME, model=folder / "a.npy", k=5, quiet=True).save(folder / "out")
    return folder


def test_predictions_come_back_in_the_labels_type_for_one_layer(folder):
    outcome = probing.load(folder / "out", model=folder / "a.npy")
    assert outcome.predict(FRAME, layers=0, typed=True).value.tolist() == LABELS
    assert outcome.predict(FRAME).value.tolist() == list(map(str, LABELS))
    assert "-20, -10, -1, 5, 10" in str(outcome)


def test_scores_hold_plain_numerals_and_pair_with_those_of_earlier_releases(folder):
    (path,) = folder.glob("out/*/test_scores.csv")
    text = path.read_text()
    assert ('"-1"' in text, "'" in text) == (True, False)
    assert read_token_scores(text.replace('"-', "\"'-")).tokens == read_token_scores(text).tokens


def test_only_a_numeral_may_begin_with_a_minus():
    cells = ["-1", "-0.5", "-1e-05", "-1+A1", "-A1", "-1\n=A1"]
    assert list(map(not_a_formula, cells)) == [*cells[:3], *(f"'{cell}" for cell in cells[3:])]
