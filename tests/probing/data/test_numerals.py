"""Columns of numbers, as people write them."""

import numpy as np
import pandas
import pytest

from probing.data.eligibility import Eligibility, build_tasks
from probing.data.inspection import inspect_dataset
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset
from probing.schema.fields import parse_settings
from probing.schema.probe_request import ProbeSettings

LATITUDES = np.random.default_rng(0).uniform(-80, 80, 200).round(3).tolist()


@pytest.fixture
def read(tmp_path):
    def dataset(cells, heading="latitude", text="The town of number {}", **fields):
        texts = [text.format(row) for row in range(len(cells))]
        pandas.DataFrame({"place": texts, heading: cells}).to_csv(tmp_path / "places.csv", index=False)
        request = parse_settings(ProbeSettings, {"dataset": str(tmp_path / "places.csv"), **fields})
        return prepare_dataset(request, Context())

    return dataset


def with_cells(changes, cells=LATITUDES):
    return [changes.get(row, cell) for row, cell in enumerate(cells)]


def test_many_decimals_are_numbers_and_are_split_by_quantile(read):
    assert read(with_cells({3: "NA"}), text="Town{}").numeric == ("latitude",)
    dataset = read(LATITUDES)
    (task,) = build_tasks(dataset, Eligibility())
    assert dataset.numbers("latitude").tolist() == LATITUDES
    fifths = np.searchsorted(np.quantile(LATITUDES, [0.2, 0.4, 0.6, 0.8]), task.test.numbers)
    assert np.bincount(fifths).tolist() == [4] * 5
    assert np.array_equal(task.test.numbers, np.array(LATITUDES)[task.test.spans])


def test_years_are_numbers_and_few_decimals_stay_classes_unless_asked(read):
    years = [1950 + row % 58 for row in range(600)]
    assert read(years, "year").numeric == ("year",)
    assert not read(years, "year", label_type="class").numeric
    stars = read([row % 10 / 2 for row in range(200)], "stars")
    assert not stars.numeric
    assert not stars.warnings
    assert not read(LATITUDES, label_type="class").numeric
    assert not read(LATITUDES, values=[str(LATITUDES[0])]).numeric


def test_the_refusal_of_distinct_integers_gives_advice_that_works(read):
    views = np.random.default_rng(0).permutation(200).tolist()
    with pytest.raises(DimprobeError, match="add --label-type number"):
        build_tasks(read(views, "views"), Eligibility())
    assert build_tasks(read(views, "views", label_type="number"), Eligibility())[0].is_numeric


@pytest.mark.parametrize(
    "written",
    [lambda x: str(x).replace(".", ","), lambda x: f"{x:.5e}", lambda x: f" {x:+} ".replace("-", "−")],
)
def test_other_ways_of_writing_give_the_clean_dataset(read, written):
    clean, other = read(LATITUDES), read(list(map(written, LATITUDES)))
    assert other.digest == clean.digest
    assert np.array_equal(other.split, clean.split)


def test_missing_and_stray_cells_are_counted_and_the_first_stray_row_is_named(read):
    dataset = read(with_cells({3: "", 4: "NA", 10: "unknown", 11: "inf", 12: "51,5"}))
    assert dataset.skipped == {"no label": 4}
    assert dataset.numbers("latitude")[12] == 51.5
    assert "latitude: cells that are blank or marked as missing, left out: 2." in dataset.notes
    assert "latitude: numbers with a decimal comma: 1." in dataset.notes
    assert (
        "12: latitude is 'unknown', which is no number. Such cells were left out: 2." in dataset.warnings[0]
    )


def test_a_comma_that_could_part_thousands_is_read_so_only_on_evidence(read):
    with pytest.raises(DimprobeError, match=r"7: latitude is '51,847', which could be 51\.847 or 51847"):
        read(with_cells({5: "51,847"}))
    views = [f"{row**2 * 37:,}" for row in range(200)]
    assert read(views, "views", label_type="number").numbers("views")[[10, 199]].tolist() == [
        3700,
        199**2 * 37,
    ]
    with pytest.raises(DimprobeError, match="could be"):
        read(views[:100], "views", label_type="number")


def test_iso_dates_are_years(read):
    days = with_cells(
        {0: "2001-01-01", 1: "2000-07-02T12:00:00Z", 2: "1999"}, [f"{1800 + n}-03-01" for n in range(200)]
    )
    assert read(days, "date").numbers("date")[:3].tolist() == [2001, 2000.5, 1999]


def test_what_cannot_be_numbers_is_refused(read):
    with pytest.raises(DimprobeError, match="2: mood is 'glad', which is no number"):
        read(["glad", "sad"] * 20, "mood", label_type="number")
    with pytest.raises(DimprobeError, match="values are classes"):
        read(LATITUDES, label_type="number", values=["1"])
    with pytest.raises(DimprobeError, match="do not vary"):
        build_tasks(read([7] * 50, "label", label_type="number"), Eligibility())
    with pytest.raises(DimprobeError, match="CoNLL-U"):
        prepare_dataset(
            parse_settings(ProbeSettings, {"dataset": "sample", "label_type": "number"}), Context()
        )


def test_a_missing_number_near_the_top_is_not_taken_for_the_header(read):
    assert read(with_cells({3: "NA"}), text="Town {}").numeric == ("latitude",)


def test_inspection_counts_ranges(read):
    found = inspect_dataset(read(LATITUDES), Eligibility())
    assert found.numeric == ["latitude"]
    assert not found.left_out
    assert found.eligible["latitude"][0].startswith(f"{min(LATITUDES):.4g} to ")
    assert sum(each.tokens for splits in found.counts["latitude"].values() for each in splits.values()) == 200
