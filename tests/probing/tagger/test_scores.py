import random

import pytest
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from probing.tagger.evaluation import score


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_scikit_learn(seed):
    chance = random.Random(seed)

    def bundles(values):
        return [{name: chance.choice(values) for name in "AB" if chance.random() < 0.7} for _ in range(200)]

    gold, predicted = bundles("wxxy"), bundles("xxyz")
    binarizer = MultiLabelBinarizer()
    truth, guess = binarizer.fit_transform([bundle.items() for bundle in gold + predicted]).reshape(
        2, 200, -1
    )
    expected = {f"{kind}_f1": f1_score(truth, guess, average=kind) for kind in ("micro", "macro", "weighted")}
    expected["accuracy"] = accuracy_score(truth, guess)
    assert score(gold, predicted, seen=[]).headline() == pytest.approx(expected)


def test_absences_count_for_accuracy_and_not_for_f1():
    noun = {"UPOS": "NOUN"}
    plural = {"UPOS": "NOUN", "Number": "Plur"}
    dual = {"UPOS": "NOUN", "Number": "Dual"}
    scores = score([noun, noun, plural, dual], [noun, plural, plural, plural], seen=[noun])
    assert scores.accuracy == 0.5
    assert scores.category_f1 == {"Number": pytest.approx(2 / 5), "UPOS": 1}
    assert (scores.new_bundles, scores.new_bundles_right) == (2, 1)
