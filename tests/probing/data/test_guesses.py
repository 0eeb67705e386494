"""Tables that invite a wrong guess: each is read rightly, or the doubt is said."""

import json

import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest
from pyarrow import parquet

import probing
from probing.data.dataset import UNUSED
from probing.data.tables import formats
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import inspect_request
from tests.probing.data.test_tables import FRAME, MOODS, TEXTS, load_in_memory, saved, values
from tests.support.treebanks import load, reading_of, settings_for, write

SPLIT_NAMES = ["train", "dev", "test"] * 10


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        (
            "a.csv",
            "text,label\na b,x\n",
            "texts are in text, and their labels in label. The first example is 'a b', with label 'x'",
        ),
        (
            "a.tsv",
            "The\t_\ndog\tliving\n\n",
            "words are in Column 1, and their labels in Column 2. The first example is 'dog'",
        ),
        (
            "a.csv",
            "text,start,end,label\nSee Ada,4,7,PER\n",
            "spans, with offsets in start and end. The first example is 'Ada'",
        ),
        (
            "a.jsonl",
            '{"tokens": ["Ask", "Ada"], "tags": ["V", "N"]}',
            "The first example is 'Ask', with tags 'V'",
        ),
    ],
)
def test_the_reading_is_always_noted_with_an_example(tmp_path, name, content, note):
    dataset = load(write(tmp_path, content, name))
    assert note in dataset.notes[0]
    assert dataset.warnings == ()


@pytest.mark.parametrize("codes", [("tr", "va", "te"), ("TRAINING", "Development", "testing")])
def test_splits_in_a_column_with_no_heading(tmp_path, codes):
    content = "".join(f'{codes[n % 3]}\t{MOODS[n]}\tText {n} "\n' for n in range(30))
    assert load(write(tmp_path, content, "a.txt")).split.tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize("heading", ["split", "set"])
@pytest.mark.parametrize("blank", [None, " "])
def test_a_row_with_no_split_is_skipped(heading, blank):
    dataset = load_in_memory(FRAME.assign(**{heading: [blank, *SPLIT_NAMES[1:]]}))
    assert (dataset.split.tolist(), dataset.skipped) == ([UNUSED, 1, 2] + [0, 1, 2] * 9, {"no split": 1})


@pytest.mark.parametrize(
    "column",
    [{"set": ["extra", *SPLIT_NAMES[1:]]}, {"set": ["test", "", ""] * 10}],
)
def test_splits_that_cannot_be_followed_are_not_ignored_in_silence(column):
    dataset = load_in_memory(FRAME.assign(**column))
    assert [f"{next(iter(column))} seems to hold splits" in warning for warning in dataset.warnings] == [True]
    assert dataset.skipped == {}


@pytest.mark.parametrize("count", ["words", "tokens"])
@pytest.mark.parametrize("texts", [TEXTS, [f"Name{n}" for n in range(30)]])
def test_a_count_is_not_the_text(tmp_path, count, texts):
    rows = [["review", count, "target"], *zip(texts, ["n/a", 4, 5] + [3, 4, 5] * 9, MOODS, strict=True)]
    dataset = load(write(tmp_path, saved(rows), "a.csv"))
    assert dataset.spans.forms == texts
    assert dataset.warnings == ()


def test_numerals_may_still_be_the_words(tmp_path):
    content = "id,word,label\n" + "".join(f"ex{n},{n},{'xy'[n % 2]}\n" for n in range(30))
    assert load(write(tmp_path, content, "a.csv")).spans.forms[:2] == ["0", "1"]


def test_another_plausible_label_or_text_is_named_until_one_is_chosen():
    frame = pandas.DataFrame(
        {"question": TEXTS[::-1], "sentence": TEXTS, "target": list("ab") * 15, "mood": MOODS}
    )
    text, label = load_in_memory(frame).warnings
    assert ("question could be the text" in text, "mood could be the label" in label) == (True, True)
    assert load_in_memory(frame, text_column="sentence", label_columns=["target"]).warnings == ()


@pytest.mark.parametrize(
    "content",
    [
        'text,start,end,label\r\n"Hi,\r\nAnna here",5,9,PER\r\n',
        'text\tbegin\tend\tlabel\r\n"Hi,\r\nAnna here"\t5\t9\tPER\r\n',
        "text,spans\r\n\"Hi,\r\nAnna here\",\"[[0, 2, 'X'], [5, 9, 'PER']]\"\r\n",
    ],
)
def test_offsets_count_a_cell_as_it_was_saved(tmp_path, content):
    assert load(write(tmp_path, content, "a.csv")).spans.forms[-1] == "Anna"


def test_without_offsets_line_ends_do_not_change_a_text(tmp_path):
    assert load(write(tmp_path, saved().replace("\n", "\r\n"), "a.csv")).spans.written == TEXTS


def test_times_are_doubted_as_offsets_and_an_option_says_that_they_are_none():
    timed = FRAME.assign(start=1, end=3)
    assert "--no-spans" in load_in_memory(timed).warnings[0]
    with pytest.raises(DimprobeError, match="--no-spans"):
        load_in_memory(timed.assign(end=2.5))
    assert reading_of(load_in_memory(timed, spans=False)) == reading_of(load_in_memory(FRAME))


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_vectors_and_images_beside_the_texts_are_not_read(tmp_path, monkeypatch, name):
    bulk = {
        "vector": list(np.ones((30, 768))),
        "image": [{"bytes": b"x" * 5000}] * 30,
        "input_ids": [[1] * 999] * 30,
    }
    frame = pandas.DataFrame(bulk).assign(text=TEXTS, mood_binary=MOODS)
    (frame.to_parquet if name == "a.parquet" else frame.to_feather)(tmp_path / name)
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 100_000)  # less than any one of them
    dataset = load(tmp_path / name, label_columns=["5"])
    assert (dataset.spans.written, values(dataset)) == (TEXTS, MOODS)


def test_spans_with_scores_are_not_taken_for_vectors(tmp_path):
    spans = {"start": [0], "end": [3], "label": ["PER"], "score": [0.5]}
    parquet.write_table(pyarrow.table({"text": ["Ada ran"], "entities": [spans]}), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet").spans.forms == ["Ada"]


def test_cells_that_have_only_a_style_are_not_part_of_a_sheet(tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx", index=False)
    workbook = openpyxl.load_workbook(tmp_path / "a.xlsx")
    for cell in (workbook.active["XFD1"], workbook.active["B99"], workbook.create_sheet()["XFD2"]):
        cell.font = openpyxl.styles.Font(bold=True)
    workbook.save(tmp_path / "a.xlsx")
    assert reading_of(load(tmp_path / "a.xlsx")) == reading_of(load_in_memory(FRAME))


@pytest.mark.parametrize(("classes", "skipped"), [((0, 1), {"no label": 4}), ((-1, 1), {})])
def test_a_test_split_of_minus_ones_is_unlabelled_unless_that_is_a_class(tmp_path, classes, skipped):
    for split, labels in {"train": classes * 15, "test": [-1] * 4}.items():
        rows = (json.dumps({"text": f"{split} {n}", "label": label}) for n, label in enumerate(labels))
        write(tmp_path, "\n".join(rows), f"{split}.jsonl")
    inspection = inspect_request(settings_for(tmp_path), Context())
    assert (inspection.skipped, inspection.eligible) == (skipped, {"label": ["0", "1"]} if skipped else {})


def test_groups_that_differ_in_case_are_one():
    authors = [spelling.format(n) for n in range(10) for spelling in ("ann{}", "Ann{}", "ANN{}")]
    dataset = load_in_memory(FRAME.assign(author=authors), group_column="author")
    assert (dataset.split.reshape(10, 3).std(axis=1).max(), len(set(dataset.groups))) == (0, 10)
    assert "one group: 'ann0' and 'Ann0' and 'ANN0'" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("options", "minimum"),
    [({"min_examples": 5000}, 5000), ({"min_examples": 9, "min_types": 1}, 9), ({"min_types": 1}, 1)],
)
def test_a_minimum_of_examples_is_obeyed(tmp_path, options, minimum):
    assert (
        inspect_request(settings_for(write(tmp_path, saved(), "a.csv"), **options), Context()).min_types
        == minimum
    )


def test_rare_values_are_counted_and_vectors_follow_the_rows(tmp_path):
    labels = [*MOODS[:28], "odd", "rare"]
    FRAME.assign(label=labels, split=["test", "train", "dev"] * 10).to_csv(tmp_path / "a.csv")
    noise = np.random.default_rng(0).normal(size=(30, 3))
    np.save(tmp_path / "a.npy", noise + 50 * np.outer(np.array(labels) == "sad", [0, 1, 0]))
    outcome = probing.run(tmp_path / "a.csv", model=tmp_path / "a.npy", k=1, min_examples=2, quiet=True)
    assert outcome.skipped == {"a rare value of label": 2}
    assert "2 of 30 texts were left out" in " ".join(outcome.notes)
    assert outcome.results[0].dimensions == [1]
    assert outcome.results[0].curves.accuracy[0] > outcome.results[0].majority_accuracy
