import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probing.data.tables.formats import tables_in_memory
from probing.edit import pairs as reading
from probing.edit.pairs import Columns, pairs_in
from probing.edit.prompts import aligned
from probing.errors import DimprobeError
from tests.support.circuit import agreement_pairs


def read(data, label_column=None, *, ids=False, **named):
    columns = Columns(named | ({"label": label_column} if label_column else {}), ids)
    tables = columns.read_tables(data) if isinstance(data, str) else tables_in_memory(data)
    return pairs_in(tables, columns, 0, masked=False)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("pairs.jsonl", lambda table, path: table.to_json(path, orient="records", lines=True)),
        ("pairs.json", lambda table, path: table.to_json(path, orient="records", indent=1)),
        (
            "pairs.csv",
            lambda table, path: table.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
        ),
        (
            "pairs.tsv",
            lambda table, path: table.iloc[:, ::-1].to_csv(path, sep="\t", index=False, encoding="utf-16"),
        ),
        (
            "pairs.xlsx",
            lambda table, path: table.rename(columns=lambda name: name.title().replace("_", " ")).to_excel(
                path
            ),
        ),
    ],
)
def test_every_way_of_saving_gives_the_same_pairs(name, save, tmp_path):
    save(agreement_pairs(), tmp_path / name)
    found, clean = read(str(tmp_path / name)), read(agreement_pairs())
    assert (found.train, found.test, found.method) == (clean.train, clean.test, "interchange")


def _spans(texts):
    return [[first, *(f" {word}" for word in rest)] for first, *rest in texts.str.split()]


def test_other_headings_and_shapes_give_the_same_pairs(tmp_path):
    table, clean = agreement_pairs(), read(agreement_pairs())
    spans = table.assign(prefix=_spans(table.prefix), other_prefix=_spans(table.other_prefix))
    spans.set_axis(["base", "src", "base_label", "src_label"], axis=1).to_csv(tmp_path / "gym.csv")
    for found in (
        read(str(tmp_path / "gym.csv")),
        read(table.assign(prefix=table.prefix.str.split(), answer=[str([each]) for each in table.answer])),
        read(table.set_axis(["clean", "corrupted", "correct", "incorrect"], axis=1)),
        read(
            table.set_axis(["a", "prefix", "c", "D"], axis=1),
            prefix="a",
            other_prefix="prefix",
            answer="c",
            other_answer="d",
        ),
    ):
        assert (found.train, found.test) == (clean.train, clean.test)
    assert read(table.drop(columns="other_prefix").assign(src="news")).method == "ablation"
    with pytest.raises(DimprobeError, match="None is twin") as refusal:
        read(table, other_prefix="twin")
    assert refusal.value.field == "other_prefix_column"


def test_answers_are_ids_where_a_heading_or_the_request_says_so(tmp_path):
    table = agreement_pairs().assign(answer=7.0, other_answer=[[8, 9], [8]] * 30)
    table.set_axis(["clean", "corrupted", "correct_idx", "incorrect_idx"], axis=1).to_csv(
        tmp_path / "ids.csv"
    )
    for found in (read(str(tmp_path / "ids.csv")), read(table, ids=True)):
        assert {(pair.answer, pair.other_answer) for pair in found.train} == {((7,), (8, 9)), ((7,), (8,))}
    assert {pair.other_answer for pair in read(table).train} == {("8", "9"), "8"}


def test_a_split_keeps_a_pair_with_its_mirror_image():
    table = agreement_pairs()
    mirrored = table.set_axis(["other_prefix", "prefix", "other_answer", "answer"], axis=1)
    pairs = read(pandas.concat([table, mirrored]))
    assert (len(pairs.train), len(pairs.test)) == (96, 24)
    assert not {pair.prefix for pair in pairs.train} & {pair.prefix for pair in pairs.test}


def test_classes_follow_the_answers_whichever_prefix_comes_first():
    table = agreement_pairs()
    pairs = read(pandas.concat([table, table.replace({"sees": "is", "see": "are"})]))
    assert pairs.classes == ["is, sees", "are, see"]
    assert all((pair.label == "are, see") == pair.prefix.endswith("s") for pair in pairs.train + pairs.test)


def test_answers_that_take_no_two_sides_give_no_classes():
    table = agreement_pairs()
    table.loc[:1, ["answer", "other_answer"]] = [["sees", "saw"], ["saw", "see"]]
    assert read(table).classes == []
    assert read(table.assign(number=["one", "many"] * 30), "Number").classes == ["many", "one"]


@pytest.mark.parametrize(
    ("change", "label_column", "message"),
    [
        (
            lambda table: table.rename(columns={"answer": "verb"}),
            None,
            "has the columns prefix, other_prefix, verb",
        ),
        (lambda table: table[:5], None, "at least 10"),
        (lambda table: table.assign(answer=[[["a"]]] * 60), None, "row 1: answer holds an object or nested"),
        (
            lambda table: table.rename(columns={"answer": "correct_idx"}),
            None,
            "'sees' in correct_idx is no token id",
        ),
        (lambda table: table, "tense", "None is tense"),
        (lambda table: table, "prefix", "one of two values"),
    ],
)
def test_a_bad_table_is_refused(change, label_column, message):
    with pytest.raises(DimprobeError, match=message):
        read(change(agreement_pairs()), label_column)


def test_too_many_pairs_are_refused(monkeypatch):
    monkeypatch.setattr(reading, "MAX_PAIRS", 59)
    with pytest.raises(DimprobeError, match="over 59 pairs"):
        read(agreement_pairs())


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ("tAn", "tBCn", [0, 2, 3]),
        ("tBCn", "tAn", [0, 1, 1, 2]),
        ("tAn", "tAsn", [0, 2, 3]),
        ("tAs", "tA", [0, 1, 1]),
    ],
)
def test_a_word_stands_against_the_end_of_its_counterpart(own, other, expected):
    assert aligned(list(own), list(other)) == expected


@given(*[st.lists(st.integers(0, 3), min_size=1, max_size=8)] * 2)
def test_every_token_has_a_source_and_the_last_has_the_last(own, other):
    sources = aligned(own, other)
    assert sources == sorted(sources)
    assert (len(sources), sources[0] >= 0, sources[-1]) == (len(own), True, len(other) - 1)
