"""What shows a result loops over the curves that it has."""

from dataclasses import dataclass

from probing.outcomes.probe import ProbeOutcome
from probing.report.figures.result import comparison_figure
from probing.report.pages import draw_result
from probing.report.rows import tidy_rows
from probing.schema import curves
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Control, Plots
from tests.support.planted import result_of, text_in


@dataclass(frozen=True, kw_only=True)
class OtherCurves(curves.Curves):
    fit: list[float]


def test_a_score_that_no_report_knows_of_is_shown_everywhere(monkeypatch, tmp_path):
    monkeypatch.setattr(curves, "HEADLINES", (*curves.HEADLINES, curves.Score("fit", "Fit", "made up")))
    other = OtherCurves([0.5, 0.6], [], [], [], [], [], fit=[0.25, 0.625])
    control = Control.model_construct(dimensions=[1, 2], curves=other, majority_accuracy=None, selectivity=[])
    no_classes = {"values": [], "per_value": {}, "confusion": [], "entropy": None, "majority_accuracy": None}
    results = [
        result_of([0, 0], layer=layer, folder=str(layer)).model_copy(
            update={"curves": other, "controls": {"untrained": control}, **no_classes}
        )
        for layer in (1, 2)
    ]
    (tmp_path / "1").mkdir()
    draw_result(results[0], Plots(), tmp_path / "1")
    outcome = ProbeOutcome(settings=ProbeSettings(dataset="sample"), results=[])
    outcome = outcome.model_copy(update={"results": results})
    outcome.write_report(tmp_path)

    texts = [(tmp_path / "report.html").read_text(encoding="utf-8").replace("base64,", "\n#"), str(outcome)]
    for text in (*texts, *map(text_in, outcome.figures().values())):
        shown = "".join(line for line in text.splitlines() if not line.startswith("#"))
        assert ("Fit" in shown, "NMI" in shown, "Majority" in shown) == (True, False, False)
    assert comparison_figure(results).axes[0].get_ylabel() == "Fit"
    row = tidy_rows(results)[1]
    assert (row["fit"], row["mi"], row["untrained_fit"], "nmi" in row) == (0.625, 0.6, 0.625, False)
