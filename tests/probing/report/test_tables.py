import csv
import io
import subprocess
import sys

import pytest

from probing.report.rows import summary_rows, tidy_rows, to_csv, to_dataframe
from probing.schema.curves import Intervals
from probing.schema.results import Control
from tests.support.planted import curves_of, result_of


def test_a_dataframe_has_a_row_per_result_and_step():
    intervals = Intervals(low=curves_of([0.0, 0.3, 0.2]), high=curves_of([0.2, 0.5, 0.4]), resamples=9)
    frame = to_dataframe(
        tidy_rows([result_of(intervals=intervals), result_of([-1.0], layer=2, model_labelled=True)])
    )
    assert frame[["layer", "step", "dimension", "nmi", "lbnmi", "model_labelled"]].to_numpy().tolist() == [
        [1, 1, 10, 0.1, 0.1, False],
        [1, 2, 11, 0.4, 0.4, False],
        [1, 3, 12, 0.3, 0.4, False],
        [2, 1, 10, -1.0, 0.0, True],
    ]
    assert frame.nmi_high[:3].tolist() == [0.2, 0.5, 0.4]
    assert frame.nmi_low.isna().tolist() == [False, False, False, True]


def test_a_control_gets_columns_for_as_many_steps_as_it_has():
    control = Control(
        dimensions=[1, 2], curves=curves_of([0.01, 0.02]), majority_accuracy=0.5, selectivity=[0.1, 0.2]
    )
    results = [result_of(controls={"untrained": control}), result_of([0.5])]
    frame = to_dataframe(tidy_rows(results))[["untrained_nmi", "untrained_selectivity"]]
    assert frame.fillna(-1).to_numpy().tolist() == [[0.01, 0.1], [0.02, 0.2], [-1, -1], [-1, -1]]
    assert summary_rows(results)[0]["untrained_nmi"] is None


def test_a_summary_row_holds_the_last_step():
    (row,) = summary_rows([result_of(dimensions_to_reach={"50": 2})])
    assert (row["nmi"], row["lbnmi"], row["dimensions"], row["dimensions_to_50"]) == (0.3, 0.4, "10 11 12", 2)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=cmd()", "'=cmd()"),
        ("+1", "'+1"),
        ("-1+1", "'-1+1"),
        (" @x", "' @x"),
        ("\tx", "'\tx"),
        ('a,"b"\n=c', 'a,"b"\n=c'),
        ("a\r=c", "a\r=c"),
        ("Склон", "Склон"),
    ],
)
def test_csv_keeps_text_as_text_and_numbers_as_numbers(name, cell):
    (row,) = csv.DictReader(io.StringIO(to_csv(tidy_rows([result_of([-0.5], attribute=name)]))))
    assert (row["attribute"], row["nmi"]) == (cell, "-0.5")


def test_tables_and_study_requests_import_nothing_heavy():
    code = (
        "import sys, probing.report.rows, probing.outcomes.folders, probing.studies.summary, probing.studies.plan;"
        "print(*{'torch', 'matplotlib', 'pandas', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
