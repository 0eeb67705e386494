import pytest
from matplotlib.image import imread
from matplotlib.legend import Legend

from probing.errors import DimprobeError
from probing.report.figures.result import comparison_figure, draw_comparison
from tests.support.planted import result_of


def test_a_model_keeps_its_colour_in_every_panel():
    results = [
        result_of([0.1, 0.2], model="org/one", attribute="Case"),
        result_of([0.3, 0.4], model="org/two", attribute="Case"),
        result_of([0.5, 0.6], model="org/two", attribute="Number", model_labelled=True),
    ]
    figure = comparison_figure(results)
    case, number = figure.axes
    assert [text.get_text() for text in figure.findobj(Legend)[0].texts] == ["one, layer 1", "two, layer 1"]
    assert [list(line.get_ydata()) for line in case.lines] == [[0.1, 0.2], [0.3, 0.4]]
    assert case.lines[0].get_color() != case.lines[1].get_color() == number.lines[0].get_color()
    assert case.get_ylim() == number.get_ylim()
    assert ["model-labelled" in axes.get_title("left") for axes in figure.axes] == [False, True]


def test_the_suffix_chooses_the_format(tmp_path):
    results = [result_of(attribute=f"$\\bad{{{number}$") for number in range(4)]
    for name in ("x.pdf", "x.PNG"):
        draw_comparison(results, tmp_path / name)
    assert (tmp_path / "x.pdf").read_bytes().startswith(b"%PDF")
    assert imread(tmp_path / "x.PNG").shape[1] == 6.3 * 300
    with pytest.raises(DimprobeError, match=r"x\.eps\. End it in \.pdf"):
        draw_comparison(results, tmp_path / "x.eps")
    with pytest.raises(DimprobeError, match="no results"):
        draw_comparison([], tmp_path / "x.pdf")


def test_replicates_are_named_by_what_differs():
    results = [result_of(seed=seed, model="upload-8e30", model_file="mine.npy") for seed in (0, 1)]
    names = [text.get_text() for text in comparison_figure(results).findobj(Legend)[0].texts]
    assert names == ["mine.npy, layer 1, seed 0", "mine.npy, layer 1, seed 1"]
