import gzip

import pytest

from probing.data.eligibility import build_tasks
from probing.errors import DimprobeError
from probing.preparation import Loader, prepare_dataset
from probing.requested_data import eligibility_of
from tests.support.treebanks import conllu, load, reading_of, row, settings_for, write

CLEAN = 'Dogs\tliving thing\nsay\t_\n"\tmark\n\n#\tmark\n26 000\t_\nstones\tdead, cold\n'


def test_words_labels_and_sentences(tmp_path):
    dataset = load(write(tmp_path, CLEAN, "words.tsv"))
    assert dataset.spans.by_text() == [["Dogs", "say", '"'], ["#", "26 000", "stones"]]
    values = [labels.get("Label") for labels in dataset.labels]
    assert values == ["living thing", None, "mark", "mark", None, "dead, cold"]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="unicode-text"),
        pytest.param(CLEAN.replace('"', '""""').replace("dead, cold", '"dead, cold"'), id="quoted"),
        pytest.param(CLEAN.replace("\n\n", '\n""\t""\n'), id="quoted-blank-row"),
        pytest.param(CLEAN.replace("\n", "\t\t\n"), id="empty-columns"),
        pytest.param(CLEAN.replace("\t_", "\t"), id="empty-labels"),
        pytest.param(CLEAN.replace("say\t_", "say"), id="no-label"),
        pytest.param(CLEAN.replace("\t", " \t "), id="padded"),
        pytest.param(CLEAN.replace("living ", "living\u00a0"), id="no-break-space"),
        pytest.param("# a comment\n" + CLEAN, id="comment"),
        pytest.param("word\tLabel\n" + CLEAN, id="header"),
        pytest.param("Token\tLabel\n\n" + CLEAN, id="header-apart"),
        pytest.param(gzip.compress(CLEAN.encode()), id="gzip"),
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, content):
    clean = load(write(tmp_path, CLEAN, "words.tsv"))
    assert reading_of(load(write(tmp_path, content, "words.txt"))) == reading_of(clean)


def test_a_header_names_the_attribute_but_a_first_word_is_not_mistaken_for_one(tmp_path):
    named = load(write(tmp_path, "word\tAnimacy\n" + CLEAN, "words.tsv"))
    assert named.labels[0] == {"Animacy": "living thing"}
    assert "read as a header" in named.notes[0]
    assert load(write(tmp_path, "word\tmark\n" + CLEAN, "words.tsv")).spans.forms[:2] == ["word", "Dogs"]


def test_with_no_blank_line_each_word_stands_alone_and_can_be_probed(tmp_path):
    lines = "".join(f"w{number}\t{'AB'[number % 2]}\n" for number in range(12_000))
    settings = settings_for(write(tmp_path, lines, "words.tsv"), schema="unimorph", attributes=["label"])
    dataset = prepare_dataset(settings, Loader())
    assert dataset.spans.by_text()[:2] == [["w0"], ["w1"]]
    assert "read as a list of words" in dataset.notes[0]
    (task,) = build_tasks(dataset, eligibility_of(settings))
    assert (task.attribute, task.values, len(task.test.spans)) == ("Label", ["A", "B"], 1200)


def test_conllu_is_recognised_under_any_name(tmp_path):
    assert load(write(tmp_path, conllu([row(1, "a", "Case=Nom")]), "words.tsv")).labels[0]["Case"] == "Nom"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tX\nb Y\n", "line 2: 'b Y' has spaces but no tab"),
        ("a\tX\nb\tY\tZ\n", "line 2: expected 2 tab-separated columns"),
        ("a\tX\n\tY\n", "line 2: a label with no word"),
        ("My words\t\n\nword\tCase\na\tX\n", "line 3: a header must be the first row"),
        ("Case\tword\nX\ta\n", "line 1: the header puts the word second"),
        ("a,X\nb,Y\n", "line 1: no word has a label.*not a comma"),
        ("word\tlabel\n", "line 1: no word has a label"),
        ("a\tX\n\n" + "b\tY\n" * 10_001, "line 3: this sentence is over the limit"),
    ],
    ids=["spaces", "columns", "no-word", "title", "swapped", "commas", "only-header", "long"],
)
def test_faults(tmp_path, content, message):
    with pytest.raises(DimprobeError, match=f"words.tsv, {message}"):
        load(write(tmp_path, content, "words.tsv"))


@pytest.mark.parametrize(
    ("dev", "message"),
    [("word\tCase\na\tX\n", "different attributes: Animacy, Case"), (conllu([row(1, "a")]), "one format")],
)
def test_splits_must_agree(tmp_path, dev, message):
    write(tmp_path, "word\tAnimacy\n" + CLEAN, "train.tsv")
    write(tmp_path, dev, "dev.tsv")
    with pytest.raises(DimprobeError, match=message):
        load(tmp_path)
