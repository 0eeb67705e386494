"""What must hold for any table: its splits keep groups apart, and it reads back as it was saved."""

import tempfile
from pathlib import Path

import pandas
from hypothesis import given, settings
from hypothesis import strategies as st

from probing.data.dataset import SPLITS
from tests.probing.data.test_tables import load_in_memory, values
from tests.support.treebanks import load

LABELS = st.sampled_from(["yes", "no", "1", "Not sure"])
ROWS = st.lists(
    st.tuples(st.integers(0, 30), LABELS, st.integers(0, 15), st.sampled_from(SPLITS)),
    min_size=1,
    max_size=80,
)
SEEDS = st.integers(0, 2**32 - 1)


def splits_of_each(keys, dataset):
    return pandas.Series(dataset.split).where(dataset.split >= 0).groupby(list(keys)).nunique()


@settings(max_examples=60)
@given(ROWS, SEEDS, st.booleans())
def test_no_group_is_in_two_splits(rows, seed, with_own_splits):
    frame = pandas.DataFrame(rows, columns=["text", "label", "author", "split"])
    frame["text"] = [f"Text {number}" for number in frame.text]
    dataset = load_in_memory(
        frame if with_own_splits else frame.iloc[:, :3], group_column="author", seed=seed
    )
    assert splits_of_each(frame.author, dataset).max() == 1
    assert dataset.skipped.keys() <= {"an earlier split has a copy, or the same prompt"}


@settings(max_examples=60)
@given(ROWS, SEEDS)
def test_no_text_is_in_two_drawn_splits_however_it_is_typed(rows, seed):
    spellings = ["Text {}", "text {}", "Text {} ", "TEXT\u00a0{}"]
    texts = [(spellings[variant % 4].format(number), label) for number, label, variant, _ in rows]
    dataset = load_in_memory(pandas.DataFrame(texts, columns=["text", "label"]), seed=seed)
    assert splits_of_each((row[0] for row in rows), dataset).max() == 1


PIECES = st.lists(st.sampled_from([*"a,;|\"'#=[]\\ é字😀", "\n", "\n\n", '""', "text", "1.0"]), max_size=8)
TEXTS = st.builds(lambda before, after: f"{''.join(before)}two words{''.join(after)}", PIECES, PIECES)
SAVERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, sep=";", lineterminator="\r\n"),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
}


@settings(max_examples=200)
@given(st.lists(st.tuples(TEXTS, LABELS), min_size=3, max_size=12), st.sampled_from(list(SAVERS)))
def test_a_table_reads_back_as_it_was_saved(rows, name):
    frame = pandas.DataFrame(rows, columns=["text", "label"])
    with tempfile.TemporaryDirectory() as folder:
        SAVERS[name](frame, Path(folder, name))
        dataset = load(Path(folder, name))
    assert list(zip(dataset.spans.written, values(dataset), strict=True)) == rows
    assert dataset.digest == load_in_memory(frame).digest
