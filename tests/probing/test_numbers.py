"""A numeric label from the table to the report, on a real model whose telling neurons are known."""

import json
import re

import numpy as np
import pandas
import pytest
import safetensors.numpy
from sklearn.metrics import r2_score

import probing
from probing.errors import DimprobeError
from probing.outcomes.comparison import paired_tests
from tests.support.wide import save_wide_model

CLASS_FIELDS = {"entropy", "majority_accuracy", "per_value", "confusion"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_wide_model(tmp_path_factory.mktemp("wide"), layers=2, neurons=300, examples=700, gap=0)


@pytest.fixture(scope="module")
def table(wide):
    """The planted neurons hold most of the variance of `height`."""
    evidence = safetensors.numpy.load_file(f"{wide.folder}/model.safetensors")["transformer.wte.weight"][
        :700, :3
    ]
    height = 50 + evidence.sum(1) + np.random.default_rng(1).normal(0, 0.55, 700)
    return pandas.DataFrame({"sentence": wide.table["text"], "height": height, "label": wide.table["label"]})


@pytest.fixture(autouse=True)
def small_shortlist(tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    for module in ("probing.probe.prefilter", "probing.encoders.reader"):
        monkeypatch.setattr(f"{module}.SHORTLIST", 100)


def run(wide, table, **fields):
    request = {"site": "mlp", "joint": True, "k": 3, "label_columns": "height", "quiet": True} | fields
    return probing.run(table, model=wide.folder, **request)


def test_a_joint_search_with_every_check_is_saved_loaded_and_applied(wide, table, tmp_path):
    rankings = ["random", "linear", "probeless", "one_vs_rest"]
    checks = {"controls": ["random_labels"], "rankings": rankings, "stability": 2, "dev_score": True}
    outcome = run(wide, table, preset="neurons", folds=3, **checks)
    (result,) = outcome.results
    assert set(result.dimension_names) == set(wide.planted)
    assert result.intervals.low.r2[-1] > 0.75 < result.dev_r2
    assert result.folds.recurrence == result.stability.frequency == [1, 1, 1]
    assert abs(result.controls["random_labels"].curves.r2[-1]) < 0.03
    assert result.baselines["dense"].r2 > 0.7
    assert result.baselines["text"].r2 < 0.03 < result.baselines["text"].differences["r2"].low
    assert result.rankings["linear"].linear_r2[-1] > 0.7 > result.rankings["random"].curves.r2[-1]
    assert "R²" in str(outcome)
    assert "NMI" not in str(outcome)

    folder = outcome.save(tmp_path / "out")
    stored = json.loads((folder / result.folder / "result.json").read_text())
    assert stored["curves"].keys() == {"mi", "lbmi", "r2", "spearman"}
    assert not CLASS_FIELDS & {*stored, *stored["controls"]["random_labels"]}
    assert {"predicted", "trends"} < {path.stem for path in (folder / result.folder).glob("*.png")}
    assert "NMI" not in re.sub(r"base64,\S+", "", (folder / "report.html").read_text())
    predicted = probing.load(folder).predict(table["sentence"].tolist())["value"]
    assert r2_score(table["height"], predicted) > 0.8
    assert outcome.transfer(table, label_columns=["height"])["r2"][1] == pytest.approx(
        r2_score(table["height"], predicted)
    )
    with pytest.raises(DimprobeError, match="label_type='number'"):
        outcome.transfer(
            table.assign(height=table["height"] > table["height"].mean()), label_columns=["height"]
        )


def test_compare_finds_the_better_of_two_and_no_difference_from_itself(wide, table, tmp_path):
    few, all_three = (probing.load(run(wide, table, **fields).save(tmp_path / name)) for name, fields in
                      (("few", {"layers": 1, "joint": False}), ("all", {})))  # fmt: skip
    (better,), (same,) = paired_tests(all_three, few), paired_tests(few, few)
    gap = all_three.results[0].curves.r2[-1] - few.results[0].curves.r2[-1]
    assert better.test.r2.estimate == pytest.approx(gap, abs=1e-5)
    assert (better.test.r2.sign, better.test.spearman.sign, same.test.r2.sign) == (1, 1, 0)
    assert better.test.nmi is None


def test_a_study_averages_numbers_apart_from_classes_and_transfers_them(wide, table, tmp_path):
    halves = {"first": table[:350], "second": table[350:]}
    request = {"site": "mlp", "joint": True, "k": 3, "label_columns": ["height", "label"], "transfer": True}
    study = probing.study(datasets=halves, model=wide.folder, quiet=True, **request)
    classes, numbers = study.summary.means
    assert (numbers.lbnmi, classes.r2, classes.results) == ({}, {}, 2)
    own = [each.curves.r2[-1] for each in study.results if each.attribute == "height"]
    assert numbers.r2[3] == pytest.approx(np.mean(own))
    transfers = [each for each in study.summary.transfers if each.attribute == "height"]
    assert len(transfers) == 2
    assert all(each.unchanged.mean > 0.6 > each.random.mean for each in transfers)
    assert "R²" in (study.save(tmp_path / "study") / "report.html").read_text()


@pytest.mark.parametrize("option", [{"estimator": "map"}, {"criterion": "accuracy"}, {"diagonal": True}])
def test_what_is_only_for_classes_is_refused_by_name(wide, table, option):
    with pytest.raises(
        DimprobeError, match=rf"{next(iter(option))} \(.*\) is for classes, and height holds numbers"
    ):
        run(wide, table, **option)
