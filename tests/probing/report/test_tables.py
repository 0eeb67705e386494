import csv
import io
import subprocess
import sys

import pytest

from probing.report.tables import summary_rows, tidy_rows, to_csv, to_dataframe
from probing.results import Intervals
from tests.support.planted import curves_of, result_of


def test_a_dataframe_has_a_row_per_result_and_step():
    intervals = Intervals(low=curves_of([0.0, 0.3, 0.2]), high=curves_of([0.2, 0.5, 0.4]), resamples=9)
    frame = to_dataframe([result_of(intervals=intervals), result_of([-1.0], layer=2, model_labelled=True)])
    assert frame[["layer", "step", "dimension", "nmi", "lbnmi", "model_labelled"]].to_numpy().tolist() == [
        [1, 1, 10, 0.1, 0.1, False],
        [1, 2, 11, 0.4, 0.4, False],
        [1, 3, 12, 0.3, 0.4, False],
        [2, 1, 10, -1.0, 0.0, True],
    ]
    assert frame.nmi_high[:3].tolist() == [0.2, 0.5, 0.4]
    assert frame.nmi_low.isna().tolist() == [False, False, False, True]


def test_a_summary_row_holds_the_last_step():
    (row,) = summary_rows([result_of(dimensions_to_reach={"50": 2})])
    assert (row["nmi"], row["lbnmi"], row["dimensions"], row["dimensions_to_50"]) == (0.3, 0.4, "10 11 12", 2)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=cmd()", "'=cmd()"),
        ("+1", "'+1"),
        ("-1", "'-1"),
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
        "import sys, probing.report.tables, probing.report.token_scores, probing.study.loading, "
        "probing.study.outcome, probing.study.plan;"
        "print(*{'torch', 'matplotlib', 'pandas', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
