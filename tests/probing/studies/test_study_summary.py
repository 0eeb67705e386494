import csv
from statistics import fmean
from types import SimpleNamespace

import pytest
from matplotlib.image import imread

from probing.errors import DimprobeError
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.study import StudyOutcome
from probing.report.figures.drawing import DPI, save_as
from probing.report.figures.study import Overview, bars_figure
from probing.report.study_tables import MainTable, as_latex
from probing.studies.request import StudySettings
from tests.support.browser import open_tab
from tests.support.planted import (
    PLANTED,
    result_of,
    run_into,
    study_of,
    text_in,
    write_treebank,
    write_vectors,
)


def summarise_study(settings, runs, folder):
    members = {number: run for number, run in enumerate(runs) if not isinstance(run, str)}
    outcome = study_of(settings, runs).with_members(members)
    outcome.save(folder)
    return outcome


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two real probes and a failure. Only the first treebank has Case."""
    root = tmp_path_factory.mktemp("study")
    number = {"Number": ["Plur", "Sing"]}
    vectors = write_treebank(root / "one", {**number, "Case": ["Acc", "Nom"]})
    vectors |= write_treebank(root / "two", number, seed=1)
    settings = StudySettings(
        name="<b>Числа",
        datasets=[
            {"dataset": str(root / "one"), "name": "$one_$"},
            {"dataset": str(root / "two"), "name": "=<script>"},
            str(root / "absent"),
            {"dataset": "other", "skip": "not annotated yet"},
        ],
        models=[write_vectors(root / "words.vec", vectors)],
        attributes=["number", "Case"],
        estimator="blend",
        k=3,
        min_types=5,
        bootstrap=0,
    )
    runs = []
    for index, member in enumerate(settings.members()):
        try:
            runs.append(run_into(root / str(index), member))
        except DimprobeError as error:
            runs.append(str(error))
    outcome = summarise_study(settings, runs, root / "files")
    return SimpleNamespace(outcome=outcome, files=root / "files")


def combined(request, results_of):
    settings = StudySettings(**request)
    runs = [ProbeOutcome(settings=member, results=results_of(member)) for member in settings.members()]
    return study_of(settings, runs)


def test_what_is_missing_is_reported_and_the_rest_is_averaged(finished):
    summary, results = finished.outcome.summary, finished.outcome.results
    assert [(each.dataset, each.reason[:25]) for each in summary.skipped] == [
        ("other", "not annotated yet"),
        ("=<script>", "Case does not have two va"),
    ]
    assert [(each.dataset, "does not exist" in each.reason) for each in summary.failed] == [("absent", True)]
    (means,) = summary.means
    assert means.results == 3
    assert means.lbnmi[2] == pytest.approx(fmean(result.curves.lbnmi[1] for result in results))
    assert (
        StudyOutcome.model_validate_json((finished.files / "study.json").read_text()).model_dump()
        == finished.outcome.model_dump()
    )


def test_both_treebanks_find_the_planted_dimension(finished):
    (family,) = finished.outcome.summary.overlaps
    assert family.attribute == "Number"
    assert PLANTED["Number"] in family.pairs[0].dimensions
    with (finished.files / "overlap.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (row["second"], float(row["p_holm"])) == ("'=<script>", family.pairs[0].p_holm)


def test_each_figure_is_one_pdf_and_none_is_a_mean_over_one_thing(finished):
    names = [
        "overview_number",
        "overview_case",
        "mean_curves",
        "by_attribute",
        "by_dataset",
    ]
    assert {path.name for path in (finished.files / "figures").iterdir()} == {f"{name}.pdf" for name in names}
    assert "$one_$" in text_in(finished.outcome.figures()["figures/by_dataset.pdf"])


def test_the_tidy_table_names_each_results_place_in_the_study(finished):
    with (finished.files / "curves.csv").open(encoding="utf-8") as file:
        places = [(row["series"], row["dataset_name"]) for row in csv.DictReader(file)]
    assert places == [("words.vec", "$one_$")] * 6 + [("words.vec", "'=<script>")] * 3


def test_the_report_in_a_browser(finished):
    with open_tab() as tab:
        page = tab.page
        page.set_content((finished.files / "report.html").read_text(encoding="utf-8"))
        assert page.inner_text("h1") == "Study: <b>Числа"
        assert "=<script>: Case does not have" in page.inner_text("#skipped")
        assert "does not exist" in page.inner_text("#failed")
        assert f"{finished.outcome.summary.means[0].lbnmi[3]:.3f}" in page.inner_text("#means")
        assert "Number (Plur, Sing), words.vec" in page.inner_text("#main")
        links = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
        assert all((finished.files / link).is_file() for link in links if link != "#reports")
        assert len({link for link in links if link.startswith("probes/")}) == 2
        assert page.locator("script, b").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
        word = page.locator(".word", has_text="слово").last
        word.locator("circle").hover()
        assert word.locator("text").is_visible()
        assert [url for url in tab.requests if not url.startswith("data:")] == []


def test_overlap_is_tested_only_within_one_model_layer_and_estimator():
    request = {
        "datasets": list("abc"),
        "models": ["bert", "/v/{dataset}.vec"],
        "estimators": ["map", "blend"],
    }
    outcome = combined(
        request,
        lambda member: [result_of(model=member.model, model_revision=member.model, layer=n) for n in (1, 2)],
    )
    assert [(each.series, each.layer, len(each.pairs)) for each in outcome.summary.overlaps] == [
        ("bert, map", 1, 3),
        ("bert, map", 2, 3),
        ("bert, blend", 1, 3),
        ("bert, blend", 2, 3),
    ]
    assert len(outcome.summary.means) == 8


def test_the_correction_is_over_every_layer_and_attribute():
    places = [{"layer": layer, "attribute": name} for layer in range(13) for name in ("Case", "Number")]
    outcome = combined({"datasets": ["a", "b"]}, lambda _: [result_of(**place) for place in places])
    pairs = [pair for family in outcome.summary.overlaps for pair in family.pairs]
    assert [pair.p_holm / pair.p_value for pair in pairs] == pytest.approx([26] * 26)
    # Both attributes chose the same dimensions, so the overlap says nothing of either.
    assert {(pair.significant, pair.specific) for pair in pairs} == {(True, False)}


def test_a_p_value_too_small_for_a_float_is_still_reported():
    results = [
        result_of([0.5] * 600, attribute=name, dimensions=list(range(start, start + 600)), width=4096)
        for name, start in (("Case", 0), ("Number", 600))
    ]
    outcome = combined({"datasets": ["a", "b"]}, lambda _: results)
    assert outcome.summary.overlaps[0].pairs[0].p_favoured == 0
    assert "any attribute favours: at layer 1." in next(MainTable(outcome).findings("Case"))


def test_each_dataset_gets_the_layer_that_is_best_on_dev_not_on_test():
    def results(member):
        dev = {"a": [0.5, 0.1, 0.2], "b": [0.1, 0.5, 0.2], "old": [None] * 3}[member.dataset]
        return [result_of([0.1 + n / 4], layer=n, dev_nmi=score) for n, score in enumerate(dev)]

    table = MainTable(combined({"datasets": ["a", "b", "old"]}, results))
    assert [(row["layer"], row["nmi"]) for row in table.rows()] == [("0", 0.1), ("1", 0.35), ("2", 0.6)]


@pytest.mark.parametrize(("tests", "layers"), [("xx", "1"), ("xy", "0 1")])
def test_seeds_choose_a_layer_together_only_on_one_test_split(tests, layers):
    def results(member):
        dev = [[0.5, 0.4], [0.1, 0.6]][member.seed]
        return [result_of(layer=n, dev_nmi=dev[n], test_hash=tests[member.seed]) for n in (0, 1)]

    (row,) = MainTable(combined({"datasets": ["a"], "seeds": [0, 1]}, results)).rows()
    assert (row["layer"], row["seeds"]) == (layers, 2)


def test_unlike_values_are_marked_wherever_they_are_compared(tmp_path):
    outcome = combined({"datasets": ["a", "b"]}, lambda m: [result_of(values=["Gen", m.dataset])])
    table = MainTable(outcome)
    assert outcome.summary.means[0].same_values is outcome.summary.overlaps[0].pairs[0].same_values is False
    assert [(row["values"], row["same_values"]) for row in table.rows()] == [
        ("Gen a", False),
        ("Gen b", False),
    ]
    assert "values differ" in as_latex(table)
    assert "b (Gen, b) &" in as_latex(table)
    assert "Overlap, values differ" in text_in(
        Overview(outcome.results, table.chosen, outcome.summary).figure()
    )


def test_a_name_stays_text_in_latex(finished):
    assert r"\$one\_\$ & 0 &" in (finished.files / "table.tex").read_text(encoding="utf-8")


def test_thirty_datasets_fit_a_page(tmp_path):
    names = [f"language{number:02}" for number in range(30)]
    outcome = combined({"datasets": names}, lambda _: [result_of(layer=n, dev_nmi=n) for n in range(3)])
    figure = Overview(outcome.results, MainTable(outcome).chosen, outcome.summary).figure()
    save_as(figure, tmp_path / "x.png")
    height, width = (side / DPI for side in imread(tmp_path / "x.png").shape[:2])
    assert width == 6.3
    assert height < 9
    assert set(names) <= set(text_in(figure).split())


def test_bars_name_all_36_languages_best_first(tmp_path):
    names = [f"language{number:02}" for number in range(36)]
    outcome = combined(
        {"datasets": names},
        lambda member: [result_of([int(member.dataset[-2:]) / 40], model_labelled=True)],
    )
    save_as(bars_figure(outcome.results, lambda result: result.dataset_name, "Bars"), tmp_path / "bars.svg")
    figure = (tmp_path / "bars.svg").read_text(encoding="utf-8")
    assert sorted(names, key=figure.index) == names[::-1]
    assert "Bars (model-labelled)" in figure


def test_a_study_in_which_everything_failed_still_says_why(tmp_path):
    outcome = summarise_study(StudySettings(datasets=["a"]), ["out of memory"], tmp_path)
    assert outcome.results == []
    assert "out of memory" in (tmp_path / "report.html").read_text(encoding="utf-8")
