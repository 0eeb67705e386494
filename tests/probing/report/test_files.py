import json
from typing import get_args

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from safetensors import safe_open
from scipy import special, stats

import probing
from probing.checks.finding import contour
from probing.errors import DimprobeError
from probing.report.figures.drawing import colour, marker
from probing.report.figures.scatter import HoverMap
from probing.report.rows import read_token_scores
from probing.schema.probe_request import Estimator
from probing.schema.results import Result
from tests.support.planted import PLANTED


def test_result_json_reads_back(planted):
    assert Result.model_validate_json((planted.files / "result.json").read_bytes()) == planted.result


def test_token_scores_give_the_curves_again(planted):
    scores = read_token_scores((planted.files / "test_scores.csv").read_text(encoding="utf-8"))
    result = planted.result
    assert scores.correct.mean(1) == pytest.approx(result.curves.accuracy)
    mi = result.entropy + scores.log_probabilities.mean(1) / np.log(2)
    assert mi == pytest.approx(result.curves.mi, abs=1e-6)
    assert [token[:2] for token in scores.tokens[2:4]] == [("test-0", "3"), ("test-1", "1")]
    assert {"'=1+1", '"a,b"', "שלום"} <= {token[2] for token in scores.tokens}


@pytest.mark.parametrize("length", [0, 30, -40])
def test_a_cut_score_file_is_refused(planted, length):
    with pytest.raises(DimprobeError, match="not a whole test_scores"):
        read_token_scores((planted.files / "test_scores.csv").read_text(encoding="utf-8")[:length])


@pytest.mark.parametrize("estimator", get_args(Estimator))
def test_the_stored_probe_reproduces_every_test_score(run_planted, estimator):
    run = run_planted({"Case": ["Acc", "Gen", "Nom"]}, estimator=estimator)
    scores = read_token_scores((run.files / "test_scores.csv").read_text(encoding="utf-8"))
    (result,) = probing.load(run.root).results
    vectors = np.array([run.vectors[word].round(5) for *_, word, _ in scores.tokens], np.float32)
    true = [result.values.index(value) for *_, value in scores.tokens]
    found = result.probe.prefix_log_proba(vectors)
    assert found[:, np.arange(len(true)), true] == pytest.approx(scores.log_probabilities, rel=1e-5, abs=1e-9)
    assert np.array_equal(found.argmax(2) == true, scores.correct)


def test_the_stored_arrays_mean_what_the_docs_say(run_planted):
    run = run_planted({"Case": ["Acc", "Gen", "Nom"]}, estimator="map")
    with safe_open(run.files / "probe.safetensors", "numpy") as file:
        metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    scores = read_token_scores((run.files / "test_scores.csv").read_text(encoding="utf-8"))
    index = int(scores.log_probabilities[-1].argmin())
    *_, word, value = scores.tokens[index]
    point = run.vectors[word][json.loads(metadata["dimensions"])]
    densities = [
        stats.multivariate_normal(mean, covariance).logpdf(point)
        for mean, covariance in zip(arrays["means"], arrays["covariances"], strict=True)
    ]
    temperature = arrays["temperatures"][-1]
    expected = special.log_softmax(arrays["log_priors"] + np.array(densities) / temperature)
    assert metadata["format_version"] == "1"
    assert scores.log_probabilities[-1, index] == pytest.approx(
        expected[json.loads(metadata["values"]).index(value)], abs=1e-3
    )


def test_a_brief_card_has_the_words_at_the_ends_of_the_planted_dimension(planted):
    ends = planted.result.cards[0]
    activations = {form: vector[PLANTED["Number"]] for form, vector in planted.vectors.items()}
    ascending = sorted(activations, key=activations.get)
    assert ends.name == str(PLANTED["Number"])
    assert [word.form for word in ends.lowest] == ascending[:10]
    assert [word.form for word in ends.highest] == ascending[::-1][:10]
    assert ends.highest[0].activation == pytest.approx(activations[ascending[-1]], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("curves", {"NMI", "Best so far (LBNMI, LBA)", "Majority", "Bands: 95% intervals"}),
        ("controls", {"random labels", "Selectivity"}),
        ("rankings", {"greedy", "random", "probeless", "blend probe", "linear probe"}),
        ("stability", {"Share of 2 resamples"}),
        ("scatter", {"Dimension 3", "$\\bad{$", "_Sing"}),
        ("scatter_5_3", {"Dimension 5", "Dimension 3"}),
    ],
)
def test_each_figure_is_saved_once_with_its_labels(planted, name, labels):
    assert labels <= planted.figures[f"{name}.png"]
    assert not {".svg", ".pdf"} & {path.suffix for path in planted.files.iterdir()}
    assert imread(planted.files / f"{name}.png").std() > 0


def test_hover_places_lie_on_the_pictures_dots(planted):
    hover = HoverMap.model_validate_json((planted.files / "scatter.json").read_bytes())
    picture = imread(planted.files / "scatter.png")[..., :3]
    assert picture.shape[:2] == (hover.height, hover.width)
    palette = np.array([to_rgb(colour(0)), to_rgb(colour(1)), (1, 1, 1)])
    palette[:2] = 0.6 * palette[:2] + 0.4
    seen = [
        np.linalg.norm(palette - picture[int(word.y), int(word.x)], axis=1).argmin() for word in hover.words
    ]
    # A few dots lie under another value's dot or contour.
    assert np.mean(np.equal(seen, [planted.result.values.index(word.value) for word in hover.words])) > 0.9


@pytest.mark.parametrize("size", [1, 2])
def test_a_contour_holds_its_mass(size):
    mean, covariance = np.array([1.0, -2.0])[:size], np.array([[2.0, 1.2], [1.2, 1.0]])[:size, :size]
    draws = stats.multivariate_normal(mean, covariance, seed=0).rvs(40_000).reshape(-1, size)
    assert draws.var(0) == pytest.approx(covariance.diagonal(), rel=0.1)

    def distances(points):
        return np.einsum("ni,ij,nj->n", points - mean, np.linalg.inv(covariance), points - mean)

    edge = distances(contour(mean, covariance, 0.9))
    assert edge == pytest.approx(edge[0])
    assert np.mean(distances(draws) < edge[0]) == pytest.approx(0.9, abs=0.005)


def test_one_dimension_and_forty_values_are_drawn_from_a_stated_sample(run_planted):
    values = [f"V{number:02}" for number in range(40)]
    run = run_planted({"Case": values}, k=1)
    texts = run.figures["scatter.png"]
    assert set(values) <= texts
    assert any(text.startswith("A sample of 800 of the 1,200 test words") for text in texts)
    assert len({(colour(index), marker(index)) for index in range(40)}) == 40


def test_a_score_file_may_hold_a_very_long_text_but_no_word_for_a_number():
    header, text = "sentence,sentence_id,position,word,value,log_p_1,correct_1\n", "long " * 250_000
    assert read_token_scores(f"{header}0,a,1,{text},x,-0.5,1\n").tokens == [("a", "1", text, "x")]
    with pytest.raises(DimprobeError, match="not a whole test_scores"):
        read_token_scores(f"{header}0,a,1,word,x,#NAME?,1\n")
