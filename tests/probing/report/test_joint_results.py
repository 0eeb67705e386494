"""A joint result is never shown as if it were of one layer."""

import re

import probing
from probing.outcomes.probe import ProbeOutcome
from probing.report.figures.result import answer_figure
from probing.report.rows import summary_rows, tidy_rows
from probing.schema.results import Baseline
from probing.stats.aggregates import Estimate
from probing.studies.request import StudySettings
from probing.studies.summary import Transfer
from tests.support.planted import result_of, study_of, text_in

NAMES = ["L77.mlp.5", "L75.mlp.0", "L76.mlp.99"]


def joint(**fields):
    widths = dict.fromkeys((75, 76, 77), 100)
    place = {"layer": 77, "layer_widths": widths, "width": 300, "dimensions": [205, 0, 199]}
    return result_of([0.1, 0.4, 0.3], **place, dimension_names=NAMES, **fields)


def test_a_row_has_its_dimensions_layer_and_a_summary_has_them_all():
    assert [(row["layer"], row["layers"]) for row in tidy_rows([joint()])] == [
        (layer, "75–77") for layer in (77, 75, 76)
    ]
    assert summary_rows([joint()])[0]["layer"] == "75–77"
    assert "layers" not in tidy_rows([result_of()])[0]


def test_the_figure_has_the_curve_its_baselines_and_where_each_dimension_lies():
    curve, places = answer_figure([joint(baselines={"text": Baseline(examples=9, nmi=0.25)})]).axes
    assert [list(line.get_ydata()) for line in curve.lines[:2]] == [[0.1, 0.4, 0.3], [0.25, 0.25]]
    (dots,) = places.collections
    assert dots.get_offsets().tolist() == [[1, 77], [2, 75], [3, 76]]
    assert list(dots.get_sizes().argsort()) == [2, 0, 1]


def test_nothing_of_a_study_names_the_deepest_layer_alone(planted, tmp_path):
    settings = StudySettings(datasets=list("abc"))
    results = [joint(folder=planted.result.folder, warnings=["Few examples."])]
    outcome = study_of(
        settings, [ProbeOutcome(settings=each, results=results) for each in settings.members()]
    )
    scores = dict.fromkeys(("unchanged", "refitted", "own", "random"), Estimate(mean=0.2))
    place = {"series": outcome.results[0].series, "layer": 77, "attribute": "Number", "seed": 0}
    outcome.summary.transfers.append(
        Transfer(**place, source="a", target="b", values=[], same_values=True, **scores)
    )
    outcome.with_members(dict.fromkeys(range(3), probing.load(planted.root))).write(tmp_path)

    texts = {
        "terminal": str(outcome),
        "probe": str(ProbeOutcome(settings=settings.members()[0], results=results)),
        "report": re.sub("<[^>]*>", " ", (tmp_path / "report.html").read_text(encoding="utf-8")),
    }
    for name in ("results.csv", "table.csv", "table.tex", "overlap.csv", "transfer.csv"):
        texts[name] = (tmp_path / name).read_text(encoding="utf-8").replace("--", "–")
    texts |= {name: text_in(figure) for name, figure in outcome.figures().items()}
    assert len(texts) > 10
    assert [name for name, text in texts.items() if "75–77" not in text and "overview" not in name] == []
    assert [name for name, text in texts.items() if re.search(r"(?<![\w.–])77\b", text)] == []
