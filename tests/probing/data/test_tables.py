"""Whole texts and spans, from every kind of table."""

import csv
import io
import json
from collections import Counter

import datasets
import numpy as np
import pandas
import pytest

from probing.data.eligibility import build_tasks
from probing.data.reading import eligibility_of
from probing.data.tables import formats
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import inspect_request, prepare_dataset
from tests.support.treebanks import load, reading_of, settings_for, write

TEXTS = [f"Text {n}, with a comma; and more" for n in range(28)] + ['"Quoted," she said.', "Two\nlines here"]
MOODS = ["glad"] * 20 + ["sad"] * 10
ROWS = [[n, text, mood] for n, (text, mood) in enumerate(zip(TEXTS, MOODS, strict=True))]
HEADER = ["id", "text", "label"]
FRAME = pandas.DataFrame(ROWS, columns=HEADER)


def saved(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def values(dataset):
    return [next(iter(labels.values()), None) for labels in dataset.labels]


def sizes(dataset):
    return Counter(zip(dataset.split.tolist(), values(dataset), strict=True))


def load_in_memory(data, **options):
    return prepare_dataset(
        settings_for("memory", **options), Context(in_memory={"memory": formats.tables_in_memory(data)})
    )


@pytest.fixture
def clean(tmp_path):
    return load(write(tmp_path, saved(), "clean.csv"))


def test_each_row_is_one_example_and_missing_splits_are_stratified(clean):
    assert (clean.unit, clean.spans.written, values(clean)) == ("text", TEXTS, MOODS)
    assert sizes(clean) == {
        (0, "glad"): 14, (1, "glad"): 3, (2, "glad"): 3, (0, "sad"): 4, (1, "sad"): 3, (2, "sad"): 3,
    }  # fmt: skip


LAYOUTS = {
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "crlf": saved(lineterminator="\r\n"),
    "all-quoted": saved(quoting=csv.QUOTE_ALL),
    "utf-16": saved(delimiter="\t").encode("utf-16"),
    "title": saved([["My moods"], [], HEADER, *ROWS]),
    "export-details": saved([["Exported", "today", ""], ["Text", "all", ""], HEADER, *ROWS]),
    "sep-line": "sep=;\n" + saved(delimiter=";"),
    "reversed": saved([row[::-1] for row in (HEADER, *ROWS)]),
    "heading-case": saved([["ID ", "TEXT ", "Label "], *ROWS]),
    "other-headings": saved([["Nr", "Satz", "Stimmung"], *ROWS]),
    "no-header": saved(ROWS),
    "label-first": saved([[mood, text] for _, text, mood in ROWS], delimiter="\t"),
    "empty-rows": saved([HEADER, *ROWS[:5], [], *ROWS[5:], ["", "", ""]]),
    "empty-column": saved([[*row, ""] for row in (HEADER, *ROWS)]),
    "extra-column": saved([[*HEADER, "source"], *([*row, "ab"[row[0] % 2]] for row in ROWS)]),
    "padded": "id, text, label\n"
    + "".join(f'{n}, "{text.replace(chr(34), chr(34) * 2)}", {mood}\n' for n, text, mood in ROWS),
    "index": FRAME.to_csv(),
    "joined": saved([HEADER, *ROWS[:5], HEADER, *ROWS[5:]]),
    "label-case": saved().replace("glad", " GLAD ", 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_saved_in_another_way_reads_the_same(tmp_path, clean, layout):
    dataset = load(write(tmp_path, LAYOUTS[layout], "moods.csv"))
    assert (dataset.spans.written, values(dataset), dataset.digest) == (TEXTS, MOODS, clean.digest)
    assert dataset.split.tolist() == clean.split.tolist()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.jsonl.gz", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("a.json", lambda path: FRAME.to_json(path, orient="records", indent=1)),
        ("a.parquet", FRAME.to_parquet),
        ("a.xlsx", lambda path: FRAME.to_excel(path, startrow=2, startcol=1, index=False)),
        (
            "a",
            lambda path: (
                datasets.Dataset.from_pandas(FRAME)
                .class_encode_column("label")
                .save_to_disk(path, num_shards=2)
            ),
        ),
    ],
)
def test_other_formats(tmp_path, clean, name, save):
    save(tmp_path / name)
    assert reading_of(load(tmp_path / name)) == reading_of(clean)


def test_data_in_memory(clean):
    shuffled = (
        datasets.Dataset.from_pandas(FRAME[::-1]).class_encode_column("label").select(range(29, -1, -1))
    )
    for data in (FRAME, FRAME.astype({"label": "category"}), shuffled):
        assert reading_of(load_in_memory(data)) == reading_of(clean)
    assert load_in_memory({"test": FRAME[:2], "train": FRAME[2:]}).split.tolist()[-2:] == [2, 2]
    with pytest.raises(DimprobeError, match="Cannot read a list"):
        load_in_memory(TEXTS)


def test_saved_splits_of_tagged_words_get_their_names(tmp_path):
    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER", "I-PER"]))
    part = datasets.Dataset.from_dict(
        {"id": ["a"], "tokens": [["Ask", "Ada", "King"]], "ner_tags": [[0, 1, 2]]}
    )
    part = part.cast_column("ner_tags", tags)
    datasets.DatasetDict(train=part, validation=part, test=part).save_to_disk(tmp_path)
    dataset = load(tmp_path)
    assert (dataset.unit, dataset.split.tolist()) == ("word", [0, 0, 0, 1, 1, 1, 2, 2, 2])
    assert dataset.labels[:3] == [{}, {"ner_tags": "PER"}, {"ner_tags": "PER"}]


def test_stray_quotation_marks_in_a_tsv_are_text(tmp_path):
    lines = ['"who goes there', "a quiet line of verse", 'and so it ends"', '"stay," he said, at last']
    for count in (3, 4):
        content = "".join(f"{n}\t{line}\t{n % 2 - 1}\n" for n, line in enumerate(lines[:count]))
        dataset = load(write(tmp_path, content, "verse.tsv"))
        assert (dataset.spans.forms, values(dataset)) == (lines[:count], ["-1", "0", "-1", "0"][:count])


def test_texts_without_spaces_are_texts(tmp_path):
    content = "".join(f"{n % 2}\t这是第{n}个没有空格的句子。\n" for n in range(6))
    assert load(write(tmp_path, content, "a.tsv")).unit == "text"


@pytest.mark.parametrize(
    "record",
    [
        {
            "spans": [
                {"start": 13, "end": 17, "label": "LOC"},
                {"start": 0, "end": 8, "label": "PER", "text": "Ada King"},
            ]
        },
        {"label": [[0, 8, "PER"], [13, 17, "LOC"]]},
        {"entities": {"start": [0, 13], "end": [8, 17], "type": ["PER", "LOC"]}, "tokens": ["Ada"]},
    ],
)
def test_character_spans(tmp_path, record):
    dataset = load(write(tmp_path, json.dumps({"text": "Ada King saw Rome.", **record}), "a.jsonl"))
    assert (dataset.unit, dataset.spans.forms, values(dataset)) == (
        "span",
        ["Ada King", "Rome"],
        ["PER", "LOC"],
    )


def test_a_span_in_each_row_and_lists_in_a_csv_file(tmp_path):
    spans = load(
        write(tmp_path, "text,start,end,label\nAda saw Rome,0,3,PER\nAda saw Rome,8,12,LOC\n", "a.csv")
    )
    assert (spans.spans.forms, len(set(spans.groups))) == (["Ada", "Rome"], 1)
    lists = pandas.DataFrame({"tokens": [["Ask", "Ada"]], "tags": [["V", "N"]]}).to_csv()
    assert load(write(tmp_path, lists, "b.csv")).labels == [{"tags": "V"}, {"tags": "N"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "premise,hypothesis,label\na b,c d,x\ne f,g h,y\n", "premise or hypothesis.*--text-column"),
        ("a.csv", "text,mood,topic\na b,x,p\nc d,x,p\ne f,y,q\n", "mood or topic.*--label-column"),
        ("a.csv", "id,text\n1,a b\n2,c d\n", "no column that is plainly a label"),
        ("a.csv", "text,label\na b,x\nc, d,y\ne f,x\n", "line 3: expected 2 columns but found 3"),
        ("a.csv", "text,label\na b,x\nc d\ne,y\nf g,x\n", "line 3: expected 2 columns but found fewer"),
        ("a.csv", 'text,label\na b,x\n"c d,y\ne f,x\n', "line 3: a quotation mark opens a cell"),
        ("a.csv", "a b, c;x\nd e, f;y\n", "both commas and semicolons"),
        ("a.csv", "text,label,label\na b,x,y\n", "two columns headed label"),
        ("a.csv", "text,label,split\na b,x,train\nc d,y,later\n", "line 3: split is 'later'"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text" + ",x" * 1000, "limit of 1,000 columns"),
        ("a.jsonl", '{"text": "a b", "label": 1}\n{"text": "c', "line 2: this is not valid JSON"),
        ("a.jsonl", '{"text": "a \\ud83d", "label": 1}', "line 1: this is not valid JSON"),
        ("a.jsonl", "[1]", "line 1: expected an object"),
        (
            "a.jsonl",
            '{"text": "a b", "spans": {"start": [0, 2], "end": [1, 3], "label": ["x"]}}',
            "line 1: the spans' lists differ in length: start has 2, end has 2, label has 1",
        ),
        (
            "a.jsonl",
            '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a", "b"], "tags": ["O"]}',
            "line 2: there are 2",
        ),
        ("a.jsonl", '{"text": "a b", "spans": [[2, 4, "x"]]}', "not within its text of 3"),
        (
            "a.jsonl",
            '{"text": "ab c", "spans": [{"start": 0, "end": 1, "text": "ab"}]}',
            "the span says 'ab'",
        ),
        ("a.parquet", "text,label", "Cannot read .* as parquet"),
        ("a.xlsx", "text,label", "Cannot read .* as xlsx"),
    ],
    ids=range(20),
)
def test_what_is_ambiguous_or_broken_is_refused(tmp_path, name, content, message):
    with pytest.raises(DimprobeError, match=message):
        load(write(tmp_path, content, name))


def test_a_small_file_of_too_many_rows_is_refused(tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(formats, "MAX_FILE_LINES", 29)
    with pytest.raises(DimprobeError, match="over the limit of 1 GiB or 29 rows"):
        load(tmp_path / "a.parquet")


def test_named_columns_and_rows_that_lack_something():
    frame = FRAME.assign(other=TEXTS[::-1], stars=[1.0, 2.0, None] * 10)
    frame.loc[0, "other"], frame.loc[2, "label"] = " ", None
    dataset = load_in_memory(frame, text_column="OTHER", label_columns=["label", "5"])
    assert (dataset.spans.forms[1], dataset.labels[1]) == (TEXTS[-2], {"label": "glad", "stars": "2"})
    assert dataset.skipped == {"no text": 1, "no label": 1}
    with pytest.raises(DimprobeError, match=r"has no column mood. Its columns are: id") as caught:
        load_in_memory(frame, group_column="mood")
    assert caught.value.field == "group_column"


def test_spellings_of_a_value(tmp_path):
    labels = ["Café", "Café", "CAFÉ", "Cafe\u0301", "Café?", "-1", "1"]
    frame = pandas.DataFrame({"text": TEXTS[:7], "label": labels})
    dataset = load_in_memory(frame)
    assert values(dataset) == ["Café"] * 4 + labels[4:]
    assert "'CAFÉ' (1)" in " ".join(dataset.notes)
    assert ["'Café?' (1)" in warning and "-1" not in warning for warning in dataset.warnings] == [True]
    assert values(load_in_memory(frame, values=["Café", "CAFÉ"]))[:3] == labels[:3]


def test_only_named_values_are_probed(tmp_path):
    path = write(tmp_path, FRAME.assign(label=list("abc") * 10).to_csv(), "a.csv")
    assert inspect_request(settings_for(path, values=["A", "c"]), Context()).eligible == {"label": ["a", "c"]}
    with pytest.raises(DimprobeError, match="no value d"):
        inspect_request(settings_for(path, values=["a", "d"]), Context())
    assert (
        "--min-examples 3 would do"
        in inspect_request(settings_for(path, min_examples=4), Context()).notes[-1]
    )


def test_a_split_column_is_followed_and_a_leak_is_counted():
    frame = FRAME.assign(Split=["train", "Validation", "test"] * 10)
    frame.loc[1, "text"] = TEXTS[0]
    dataset = load_in_memory(frame)
    assert dataset.split.tolist() == [0, -1, 2, *[0, 1, 2] * 9]
    assert list(dataset.skipped.values()) == [1]
    assert not load_in_memory(frame.drop(columns="Split")).skipped


@pytest.mark.parametrize("given", [{}, {"split": ["train", "dev", "test"] * 40}])
def test_a_group_stays_in_one_split_and_reaches_the_folds(given):
    columns = {"text": [f"a {n}" for n in range(120)], "label": list("xy") * 60, "by": np.arange(120) // 6}
    dataset = load_in_memory(pandas.DataFrame(columns | given), group_column="by")
    assert len(set(zip(columns["by"], dataset.split, strict=True))) == 20
    assert ["drawn anew" in warning for warning in dataset.warnings] == [True] * bool(given)
    (task,) = build_tasks(dataset, eligibility_of(settings_for("memory")))
    assert set(Counter(task.train.groups).values()) == {6}
    assert task.train.groups.tolist() != sorted(task.train.groups)


def test_a_folder_of_tables_beside_a_list_of_values(tmp_path):
    for name in ("train.csv", "valid.csv", "test.csv"):
        write(tmp_path, saved(), name)
    write(tmp_path, "glad\nsad\n", "labels.txt")
    assert len(load(tmp_path).spans) == 90


def test_a_further_column_in_one_split_does_not_replace_its_texts():
    splits = {"train": FRAME, "dev": FRAME, "test": FRAME.assign(sentence="Another one", Label="other")}
    dataset = load_in_memory(splits)
    assert (dataset.spans.forms, values(dataset)) == (TEXTS * 3, MOODS * 3)
