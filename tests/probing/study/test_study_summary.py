import csv
from statistics import fmean
from types import SimpleNamespace

import pytest

from probing.errors import DimprobeError
from probing.progress import no_progress
from probing.report.figures.study_figures import draw_bars
from probing.report.study_report import write_study_files
from probing.schema.results import ProbeOutcome
from probing.study.study_request import StudySettings
from probing.study.summary import StudyOutcome, combine_runs
from tests.support.browser import open_tab
from tests.support.planted import PLANTED, result_of, run_into, write_treebank, write_vectors


def summarise_study(settings, runs, folder, read_artifact):
    outcome = combine_runs(settings, runs)
    write_study_files(outcome, folder, read_artifact, no_progress)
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
        treebanks=[
            {"treebank": str(root / "one"), "name": "$one_$"},
            {"treebank": str(root / "two"), "name": "=<script>"},
            str(root / "absent"),
            {"treebank": "other", "skip": "not annotated yet"},
        ],
        models=[write_vectors(root / "words.vec", vectors)],
        attributes=["number", "Case"],
        estimator="pooled",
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
    outcome = summarise_study(
        settings, runs, root / "files", lambda i, name: (root / str(i) / name).read_bytes()
    )
    return SimpleNamespace(outcome=outcome, files=root / "files")


def combined(request, results_of):
    settings = StudySettings(**request)
    runs = [ProbeOutcome(settings=member, results=results_of(member)) for member in settings.members()]
    return combine_runs(settings, runs)


def test_what_is_missing_is_reported_and_the_rest_is_averaged(finished):
    summary, results = finished.outcome.summary, finished.outcome.results
    assert [(each.treebank, each.reason[:18]) for each in summary.skipped] == [
        ("other", "not annotated yet"),
        ("=<script>", "Case does not have"),
    ]
    assert [(each.treebank, "does not exist" in each.reason) for each in summary.failed] == [("absent", True)]
    (means,) = summary.means
    assert means.results == 3
    assert means.lbnmi[2] == pytest.approx(fmean(result.curves.lbnmi[1] for result in results))
    assert StudyOutcome.model_validate_json(finished.outcome.model_dump_json()) == finished.outcome


def test_both_treebanks_find_the_planted_dimension(finished):
    (family,) = finished.outcome.summary.overlaps
    assert family.attribute == "Number"
    assert PLANTED["Number"] in family.pairs[0].dimensions
    with (finished.files / "overlap.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (row["second"], float(row["p_holm"])) == ("'=<script>", family.pairs[0].p_holm)


def test_every_figure_comes_in_three_formats(finished):
    names = [
        "mean_curves",
        "by_attribute",
        "by_treebank",
        "raw_nmi_words_vec",
        "overlap_words_vec_number_layer_0",
    ]
    assert {path.name for path in (finished.files / "figures").iterdir()} == {
        f"{name}.{kind}" for name in names for kind in ("png", "svg", "pdf")
    }
    assert ">$one_$<" in (finished.files / "figures/by_treebank.svg").read_text(encoding="utf-8")


def test_the_tidy_table_names_each_results_place_in_the_study(finished):
    with (finished.files / "curves.csv").open(encoding="utf-8") as file:
        places = [(row["series"], row["treebank_name"]) for row in csv.DictReader(file)]
    assert places == [("words.vec", "$one_$")] * 6 + [("words.vec", "'=<script>")] * 3


def test_the_report_in_a_browser(finished):
    with open_tab() as tab:
        page = tab.page
        page.set_content((finished.files / "report.html").read_text(encoding="utf-8"))
        assert page.inner_text("h1") == "Study: <b>Числа"
        assert "=<script>: Case does not have" in page.inner_text("#skipped")
        assert "does not exist" in page.inner_text("#failed")
        assert f"{finished.outcome.summary.means[0].lbnmi[3]:.3f}" in page.inner_text("#means")
        assert page.locator("script, b").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
        word = page.locator(".word", has_text="слово").last
        word.locator("circle").hover()
        assert word.locator("text").is_visible()
        assert [url for url in tab.requests if not url.startswith("data:")] == []


def test_overlap_is_tested_only_within_one_model_layer_and_estimator():
    request = {
        "treebanks": list("abc"),
        "models": ["bert", "/v/{treebank}.vec"],
        "estimators": ["map", "pooled"],
    }
    outcome = combined(
        request,
        lambda member: [result_of(model=member.model, model_revision=member.model, layer=n) for n in (1, 2)],
    )
    assert [(each.series, each.layer, len(each.pairs)) for each in outcome.summary.overlaps] == [
        ("bert, map", 1, 3),
        ("bert, map", 2, 3),
        ("bert, pooled", 1, 3),
        ("bert, pooled", 2, 3),
    ]
    assert len(outcome.summary.means) == 8


def test_layers_get_a_heat_map_of_means_and_the_deepest_is_compared(finished, tmp_path):
    settings = StudySettings(treebanks=["a", "b"], models=["bert"])
    runs = [
        ProbeOutcome(
            settings=member,
            results=[result_of([0.9], layer=1, warnings=["Odd."]), result_of([last], layer=2)],
        )
        for member, last in zip(settings.members(), [0.2, 0.6], strict=True)
    ]
    scatter = finished.files.parent / "0" / "Number-layer0"
    summarise_study(
        settings, runs, tmp_path, lambda _, name: (scatter / name.rpartition("/")[2]).read_bytes()
    )
    heat_map = (tmp_path / "figures/layers_bert.svg").read_text(encoding="utf-8")
    assert (heat_map.count(">0.90<"), heat_map.count(">0.40<")) == (1, 1)
    assert "a, bert, Number, layer 1: Odd." in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ">bert, layer 2<" in (tmp_path / "figures/mean_curves.svg").read_text(encoding="utf-8")


def test_bars_name_all_36_languages_best_first(tmp_path):
    names = [f"language{number:02}" for number in range(36)]
    outcome = combined(
        {"treebanks": names},
        lambda member: [result_of([int(member.treebank[-2:]) / 40], model_labelled=True)],
    )
    draw_bars(outcome.results, lambda result: result.treebank_name, "Bars", tmp_path, "bars")
    figure = (tmp_path / "bars.svg").read_text(encoding="utf-8")
    assert sorted(names, key=figure.index) == names[::-1]
    assert "Bars (model-labelled)" in figure


def test_a_study_in_which_everything_failed_still_says_why(tmp_path):
    outcome = summarise_study(StudySettings(treebanks=["a"]), ["out of memory"], tmp_path, read_artifact=None)
    assert outcome.results == []
    assert "out of memory" in (tmp_path / "report.html").read_text(encoding="utf-8")
