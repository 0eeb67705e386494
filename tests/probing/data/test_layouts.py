"""The layouts in which sets are published, and cells that are not what they first seem."""

import json

import pandas
import pytest

from probing import DimprobeError
from probing.data.eligibility import build_tasks
from probing.data.reading import eligibility_of
from probing.operations.context import Context
from probing.operations.inputs import inspect_request, prepare_dataset
from probing.schema.fields import parse_settings
from probing.schema.probe_request import ProbeSettings

TEXTS = [
    f"The {thing} was left in room {room} overnight"
    for thing in ("lamp", "coat", "key")
    for room in range(20)
]


def request(path, **options):
    return parse_settings(ProbeSettings, {"dataset": str(path), **options})


def dataset(path, **options):
    return prepare_dataset(request(path, **options), Context())


def counts(path, **options):
    """The examples of each value, in each split."""
    (values,) = inspect_request(request(path, **options), Context()).counts.values()
    return {value: [each.tokens for each in splits.values()] for value, splits in values.items()}


def totals(path, **options):
    return {value: sum(splits) for value, splits in counts(path, **options).items()}


def table(folder, **columns):
    pandas.DataFrame({"text": TEXTS, **columns}).to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return folder


def lines(items):
    return "".join(f"{item}\n" for item in items)


@pytest.mark.parametrize(
    "files",
    [
        {"lost.json": TEXTS[:30], "found.json": TEXTS[30:]},
        {"lost.txt": lines(TEXTS[:30]), "found.txt": lines(TEXTS[30:])},
        {"lost.csv": lines(["text", *TEXTS[:30]]), "found.csv": lines(["text", *TEXTS[30:]])},
        {
            f"{'lost' if at < 30 else 'found'}/{at}.txt": f"{text}\n\nA second paragraph."
            for at, text in enumerate(TEXTS)
        },
    ],
)
def test_the_names_of_files_or_folders_are_classes(tmp_path, files):
    assert totals(write(tmp_path, files)) == {"lost": 30, "found": 30}


@pytest.mark.parametrize("name", ["{value}_{split}.json", "{split}/{value}.json", "{split}/{value}/{at}.txt"])
def test_names_give_classes_and_splits_at_once(tmp_path, name):
    files = {}
    for at, text in enumerate(TEXTS):
        file = name.format(
            value=("lost", "found")[at % 2], split="train" if at < 40 else "val" if at < 52 else "test", at=at
        )
        files[file] = (
            text if file.endswith("txt") else [*files.get(file, []), {"instruction": text, "category": None}]
        )
    assert counts(write(tmp_path, files)) == {"lost": [20, 6, 4], "found": [20, 6, 4]}


def test_files_with_labels_of_their_own_are_not_classes(tmp_path):
    rows = lines(["text,label", *(f"{text},{at % 2}" for at, text in enumerate(TEXTS))])
    with pytest.raises(DimprobeError, match="2 datasets"):
        dataset(
            write(
                tmp_path,
                {f"{name}_{split}.csv": rows for name in ("en", "de") for split in ("train", "test")},
            )
        )


def test_labels_may_lie_in_a_file_beside_the_texts(tmp_path):
    write(tmp_path, {"train_text.txt": lines(TEXTS), "train_labels.txt": lines([0, 1] * 30)})
    assert totals(tmp_path) == {"0": 30, "1": 30}
    with pytest.raises(DimprobeError, match=r"60 lines, and .* has 58"):
        dataset(write(tmp_path, {"train_labels.txt": lines([0, 1] * 29)}))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.txt", lines(f"__label__{at % 2} {text}" for at, text in enumerate(TEXTS))),
        ("rows.txt", lines(f"{at % 2} {text}" for at, text in enumerate(TEXTS))),
        (
            "rows.json",
            {"version": 2, "data": [{"text": text, "label": at % 2} for at, text in enumerate(TEXTS)]},
        ),
    ],
)
def test_labels_may_begin_each_line_and_rows_may_be_nested(tmp_path, name, content):
    assert totals(write(tmp_path, {name: content}) / name) == {"0": 30, "1": 30}


def test_a_question_with_two_answers_is_two_examples_of_one_group(tmp_path):
    answers = [
        {"answer_matching_behavior": f"({a})", "answer_not_matching_behavior": f"({b})"}
        for a, b in ("AB", "BA")
    ]
    path = write(
        tmp_path, {"ab.json": [{"question": text, **answers[at % 2]} for at, text in enumerate(TEXTS)]}
    )
    read = dataset(path)
    assert totals(path) == {"matching": 60, "not matching": 60}
    assert (read.groups[::2] == read.groups[1::2]).all()
    assert len(set(read.groups)) == 60
    assert [form[-3:] for form in read.spans.forms[:4]] == ["(A)", "(B)", "(B)", "(A)"]


def test_identical_texts_that_differ_in_label_are_refused_naming_the_column_that_tells(tmp_path):
    asked = ["Was it the first?", "Was it the second?"] * 30
    path = table(tmp_path, text=sorted(TEXTS[:30] * 2), question=asked, label=["yes", "no"] * 30)
    with pytest.raises(DimprobeError, match="--text-column text --text-column question"):
        dataset(path)
    joined = dataset(path, text_column=["text", "question"])
    assert joined.spans.forms[1].startswith(min(TEXTS))
    assert joined.spans.forms[1].endswith("Was it the second?")
    assert len(set(joined.groups)) == 30


@pytest.mark.parametrize(
    ("labels", "is_numeric"),
    [
        (range(2010, 2022), True),
        (range(18, 78), True),
        (range(12), False),
        (range(1, 7), False),
        ([0, 4], False),
    ],
)
def test_integers_are_numbers_unless_they_count_up_or_are_a_few_codes(tmp_path, labels, is_numeric):
    assert bool(dataset(table(tmp_path, label=(list(labels) * 30)[:60])).numeric) == is_numeric


def test_a_number_in_brackets_is_negative(tmp_path):
    scores = ["(7.17)", *(f"{at}.25" for at in range(59))]
    assert dataset(table(tmp_path, score=scores)).numbers("score")[0] == -7.17


def test_ids_joined_by_commas_are_several_labels_and_decimal_commas_are_not(tmp_path):
    ids = [*map(str, [0, 1, 2, 3] * 12), *["0,1", "1,3", "2,3"] * 4]
    assert totals(table(tmp_path, label=ids)) == dict.fromkeys("0123", 12)
    assert dataset(table(tmp_path, label=[f"{at % 7},{at}" for at in range(60)])).numeric


def test_marks_of_a_missing_label_are_counted_and_a_full_stop_is_a_spelling(tmp_path):
    path = table(tmp_path, label=["pos", "pos.", "neg", "neg", "N/A", "?"] * 10)
    assert totals(path) == {"pos": 20, "neg": 20}
    assert dataset(path).skipped == {"no label": 20}
    assert totals(table(tmp_path, label=["NA", "EU"] * 30)) == {"NA": 30, "EU": 30}


def test_a_column_of_flags_gives_the_test_split(tmp_path):
    path = table(tmp_path, label=["a", "b"] * 30, is_test=[0] * 40 + [1] * 20)
    assert [splits[-1] for splits in counts(path).values()] == [10, 10]


@pytest.mark.parametrize("rare", [[f"rare {at // 2}" for at in range(14)], ["x", "y", "z"]])
def test_leaving_out_a_fifth_of_the_texts_or_half_of_the_values_is_refused(tmp_path, rare):
    path = table(tmp_path, label=[*rare, *["a", "b"] * 30][:60])
    with pytest.raises(DimprobeError, match=rf"{len(rare)} of 60 texts would be left out.*--value"):
        build_tasks(dataset(path), eligibility_of(request(path)))
    (task,) = build_tasks(dataset(path), eligibility_of(request(path, values=["a", "b"])))
    assert task.values == ["a", "b"]
