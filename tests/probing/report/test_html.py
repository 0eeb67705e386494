import html
import shutil

import pytest

from probing.report.figures.result import answer_figure, layer_map_figure, result_figures
from probing.schema.results import Effect, Intervention
from tests.support.browser import open_tab
from tests.support.planted import HOSTILE_WORDS, text_in


@pytest.fixture(scope="module")
def tab():
    with open_tab() as tab:
        yield tab


def report_of(planted, folder, results):
    """The report of other results that have the planted one's files."""
    shutil.copytree(planted.files, folder / planted.result.folder)
    planted.outcome.model_copy(update={"results": results}).write_report(folder)
    return (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("sandbox", ["", "allow-scripts"])
def test_the_report_works_alone_in_a_sandboxed_frame(planted, tab, sandbox):
    report = (planted.root / "report.html").read_text(encoding="utf-8")
    tab.page.set_content(
        f'<iframe sandbox="{sandbox}" width="1200" height="900" srcdoc="{html.escape(report)}">'
    )
    frame = tab.page.frame_locator("iframe")

    assert frame.locator("h1").inner_text() == "Probe of <i>bank"
    assert frame.locator("script, b, i").count() == 0
    extremes = frame.locator(".cards").inner_text()
    assert all(word in extremes for word in [*HOSTILE_WORDS, "слово"])
    assert [frame.locator(part).count() for part in ("img", ".scatter", ".controls", ".rankings")] == [
        4,
        2,
        1,
        1,
    ]
    assert all(picture.bounding_box()["height"] > 200 for picture in frame.locator("img").all())

    word = frame.locator(".scatter").first.locator(".word", has_text="<script>alert(1)</script>")
    assert not word.locator("text").is_visible()
    word.locator("circle").hover()
    assert word.locator("text").is_visible()
    assert [url for url in tab.requests if not url.startswith("data:")] == []
    assert tab.errors == []


@pytest.mark.parametrize(
    ("kind", "scores", "cells"),
    [
        ("masked", {"other_value": 0.25, "other_word": 0.125}, ["0.250 ± 0.010", "0.125"]),
        ("causal", {"loss_change": -0.5}, ["−0.500 ± 0.010"]),
    ],
)
def test_an_intervention_is_a_table(planted, tab, tmp_path, kind, scores, cells):
    effect = Effect(change="shift", dimensions="selected", standard_error=0.01, **scores)
    intervention = Intervention(model_kind=kind, words=7, skipped={"too long": 2}, effects=[effect])
    result = planted.result.model_copy(update={"intervention": intervention})
    tab.page.set_content(report_of(planted, tmp_path, [result]))
    assert tab.page.locator(".intervention td").all_inner_texts() == ["shift", "selected", *cells]
    assert "2 (too long)" in tab.page.inner_text("body")


def test_labels_from_a_tagger_are_marked(planted, tmp_path):
    assert "model-labelled" not in (planted.root / "report.html").read_text(encoding="utf-8")
    result = planted.result.model_copy(update={"model_labelled": True, "rankings": {}, "controls": {}})
    assert "Number (model-labelled)" in report_of(planted, tmp_path, [result])
    for figure in (answer_figure([result]), dict(result_figures(result))["curves"]):
        assert "(model-labelled)" in text_in(figure)


def test_the_page_leads_with_the_answer_and_of_many_layers_shows_the_best_and_lists_the_rest(
    planted, tab, tmp_path
):
    worse = planted.result.model_copy(update={"curves": planted.result.controls["random_labels"].curves})
    results = [
        (planted.result if n == 7 else worse).model_copy(
            update={"layer": n, "dev_nmi": (planted.result if n == 7 else worse).curves.nmi[-1]}
        )
        for n in range(25)
    ]
    report = report_of(planted, tmp_path, results)
    assert len(report) < 1.2 * len((planted.root / "report.html").read_text(encoding="utf-8"))
    tab.page.set_content(report)
    assert tab.page.inner_text(".answer").startswith("One dimension, number 3 of layer 7, gives NMI")
    assert "the best of 25 layers on dev" in tab.page.inner_text("body")
    parts = (".answer", "img", ".card", ".controls", "#overview")
    tops = [tab.page.locator(part).first.bounding_box()["y"] for part in parts]
    assert tops == sorted(tops)
    assert tab.page.locator("#overview table").first.locator("tbody tr").count() == 25
    assert text_in(layer_map_figure(results)).split().count(f"{planted.result.curves.nmi[-1]:.2f}*") == 1
