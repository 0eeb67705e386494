import gzip

import pytest

from probing.data.eligibility import build_tasks
from probing.data.reading import eligibility_of
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset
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
    assert load(write(tmp_path, "Word\tmark\n" + CLEAN, "words.tsv")).spans.forms[:2] == ["Word", "Dogs"]


@pytest.mark.parametrize("heading", ["=1+1", "mark"])
def test_a_heading_may_be_any_text_even_one_of_the_values(tmp_path, heading):
    dataset = load(write(tmp_path, f"word\t{heading}\n{CLEAN}", "words.tsv"))
    assert (dataset.spans.forms[0], dataset.labels[0]) == ("Dogs", {heading: "living thing"})


def test_with_no_blank_line_each_word_stands_alone_and_can_be_probed(tmp_path):
    lines = "".join(f"w{number}\t{'AB'[number % 2]}\n" for number in range(12_000))
    settings = settings_for(write(tmp_path, lines, "words.tsv"), schema="unimorph", attributes=["label"])
    dataset = prepare_dataset(settings, Context())
    assert dataset.spans.by_text()[:2] == [["w0"], ["w1"]]
    assert "read as a list of words" in dataset.notes[1]
    (task,) = build_tasks(dataset, eligibility_of(settings))
    assert (task.attribute, task.values, len(task.test.spans)) == ("Label", ["A", "B"], 1200)


def test_conllu_is_recognised_under_any_name(tmp_path):
    assert load(write(tmp_path, conllu([row(1, "a", "Case=Nom")]), "words.tsv")).labels[0]["Case"] == "Nom"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tX\nb Y\n", ", line 2: expected 2 columns but found fewer, in a row that begins 'b Y'"),
        ("a\tX\nb\tY\tZ\n", ", line 2: expected 2 columns but found 3"),
        ("a\tX\n\tY\n", ", line 2: a label with no word"),
        ("a\t\nb\t_\n", ", line 1: no word has a label"),
        ("word\tlabel\n", " has a header and no rows"),
        ("a\tX\n\n" + "b\tY\n" * 10_001, ", line 3: this sentence is over the limit"),
    ],
    ids=["spaces", "columns", "no-word", "no-label", "only-header", "long"],
)
def test_faults(tmp_path, content, message):
    with pytest.raises(DimprobeError, match=f"words.tsv{message}"):
        load(write(tmp_path, content, "words.tsv"))


@pytest.mark.parametrize(
    ("dev", "message"),
    [("word\tCase\na\tX\n", "no column Animacy.*It has word, Case"), (conllu([row(1, "a")]), "one format")],
)
def test_splits_must_agree(tmp_path, dev, message):
    write(tmp_path, "word\tAnimacy\n" + CLEAN, "train.tsv")
    write(tmp_path, dev, "dev.tsv")
    with pytest.raises(DimprobeError, match=message):
        load(tmp_path)


SENTENCES = [[(f"w{n}{at}", ["Nom", "Acc"][at % 2]) for at in range(3)] for n in range(4)]


def columns(layout, top=""):
    return top + "".join("".join(layout.format(*word) + "\n" for word in words) + "\n" for words in SENTENCES)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(columns("{};{}"), id="semicolons"),
        pytest.param(columns("{},{}").replace("\n\n", "\n,\n"), id="commas"),
        pytest.param(columns("{} {}"), id="spaces"),
        pytest.param(columns("{}\t{}", "My words\n\n"), id="title"),
        pytest.param(columns("{}\t{}", "My words\t\n\nword\tLabel\n"), id="title-and-header"),
        pytest.param(columns("{}\t{}\tchecked"), id="third-column"),
        pytest.param(
            columns("{}\t{}\tabout {0}".replace("{}\t{}", "{0}\t{1}"), "word\tLabel\tnote\n"), id="notes"
        ),
        pytest.param(columns("{1}\t{0}"), id="swapped"),
        pytest.param(columns("{1}\t{0}", "Label\tWord\n"), id="swapped-header"),
        pytest.param(columns("{}\t{}").replace("Nom", "NOM", 1), id="letter-case"),
        pytest.param(columns("{}\t{}").replace("\n\n", "\n\t\n"), id="lone-tab"),
        pytest.param(
            columns("{}\t{}", "-DOCSTART-\tO\n\n").replace("\n\nw2", "\n-DOCSTART-\tO\nw2"), id="documents"
        ),
    ],
)
def test_other_layouts_give_the_clean_files_reading(tmp_path, content):
    clean = load(write(tmp_path, columns("{}\t{}"), "clean.tsv"))
    assert clean.spans.by_text() == [[form for form, _ in words] for words in SENTENCES]
    assert reading_of(load(write(tmp_path, content, "words.tsv"))) == reading_of(clean)


def test_two_columns_keep_the_hash_and_the_folds_of_the_first_release(tmp_path):
    dataset = load(write(tmp_path, CLEAN, "words.tsv"))
    assert dataset.digest == "675ed3282138c94d909cfc44541a902792b0e382a58d316422c79455d4746fad"
    assert dataset.groups is None


@pytest.mark.parametrize("words", [['""', "b"], ['"', "b", '"'], ['"a', 'b"'], ["#", "#b"]])
@pytest.mark.parametrize("separator", ["\t", " "])
def test_quotation_marks_and_hashes_are_words(tmp_path, words, separator):
    content = "".join(f"{word}{separator}O\n" for word in ["a", *words]) + f"\nc{separator}B-x\n"
    assert load(write(tmp_path, content, "words.conll")).spans.by_text() == [["a", *words], ["c"]]


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER B-PER O B-LOC",
        "I-PER I-PER B-PER O I-LOC",
        "B-PER E-PER S-PER O S-LOC",
        "B-PER L-PER U-PER O U-LOC",
    ],
)
def test_tags_give_entity_types_on_words_or_on_whole_entities(tmp_path, tags):
    rows = zip(["Ada", "King", "Tom", "in", "Rome"], tags.split(), strict=True)
    path = write(tmp_path, "Hi\tO\n\n" + "".join(f"{word}\t{tag}\n" for word, tag in rows), "ner.tsv")
    assert [labels.get("Label") for labels in load(path).labels] == [None, "PER", "PER", "PER", None, "LOC"]
    assert load(path, values=["O", "PER"]).labels[0] == {"Label": "O"}
    entities = load(path, entities=True)
    assert (entities.unit, entities.spans.written) == ("span", ["Ada King Tom in Rome"])
    assert entities.spans.forms == ["Ada King", "Tom", "Rome"]
    assert [labels["Label"] for labels in entities.labels] == ["PER", "PER", "LOC"]


def test_each_of_several_columns_is_an_attribute(tmp_path):
    rows = "Ada NNP B-NP B-PER\nsaw VBD B-VP O\nRome NNP B-NP B-LOC\n\nTom NNP B-NP B-PER\nran VBD B-VP O\n"
    path = write(tmp_path, f"-DOCSTART- -X- -X- O\n\n{rows}", "eng.train")
    assert load(path).labels[:2] == [
        {"Column 2": "NNP", "Column 3": "NP", "Column 4": "PER"},
        {"Column 2": "VBD", "Column 3": "VP"},
    ]
    assert load(path, label_columns=["4"]).labels[2] == {"Column 4": "LOC"}


def test_numbered_columns_with_comments(tmp_path):
    sentence = (
        "# sent_id = {0}\n# text = Ask {0}\n1\tAsk\tO\t-\t-\n2\t{0}\tB-PER\t-\tann\n3\tnow\tO\t-\t-\n\n"
    )
    dataset = load(write(tmp_path, "".join(map(sentence.format, ["Ada", "Tom"])), "x.iob2"))
    assert dataset.spans.by_text() == [["Ask", "Ada", "now"], ["Ask", "Tom", "now"]]
    assert dataset.labels[:2] == [{}, {"Label": "PER"}]


def test_a_column_of_sentence_numbers(tmp_path):
    content = "Sentence #,Word,Tag\nSentence: 1,Ask,O\n,Ada,B-per\nSentence: 2,Rome,B-geo\n,fell,O\n"
    assert load(write(tmp_path, content, "ner.csv")).spans.by_text() == [["Ask", "Ada"], ["Rome", "fell"]]


def test_conllu_plus_is_read_by_its_declared_columns(tmp_path):
    head = "# global.columns = ID FORM UPOS PARSEME:MWE MY:TAG\n# sent_id = a\n"
    rows = "1\tShe\tPRON\t*\ta|b c\n2\tgave\tVERB\t1:VPC\t_\n3\tup\tADP\t1\t_\n"
    dataset = load(write(tmp_path, head + rows, "x.cupt"))
    assert dataset.labels == [
        {"UPOS": "PRON", "MY:TAG": "a|b c"},
        {"UPOS": "VERB", "PARSEME:MWE": "VPC"},
        {"UPOS": "ADP", "PARSEME:MWE": "VPC"},
    ]
    assert (dataset.text_ids, dataset.on_request) == (["a"], ("UPOS", "DEPREL"))
    with pytest.raises(DimprobeError, match="line 6: expected the 5 tab-separated columns"):
        load(write(tmp_path, f"{head}{rows}4\tnow\n", "x.conllu"))


def test_joined_conllu_files_with_byte_order_marks(tmp_path):
    parts = [
        conllu(["# sent_id = a", row(1, "a")]),
        conllu(["# sent_id = b", row(1, "b")]),
        conllu([row(1, "c")]),
    ]
    joined = load(write(tmp_path, "".join(f"\ufeff{part}" for part in parts), "joined.conllu"))
    assert reading_of(joined) == reading_of(load(write(tmp_path, "".join(parts))))


def test_a_value_called_word_makes_no_header(tmp_path):
    dataset = load(write(tmp_path, "Dogs\tword\nbark\tword\n.\tmark\n\nYes\tword\n", "a.tsv"))
    assert dataset.spans.forms == ["Dogs", "bark", ".", "Yes"]


def test_comments_with_tabs_above_numbered_words(tmp_path):
    sentence = "#\tsource\n1\tAsk\tO\n2\t{}\tB-PER\n3\tnow\tO\n\n"
    dataset = load(write(tmp_path, "".join(map(sentence.format, ["Ada", "Tom"])), "a.tsv"))
    assert dataset.spans.forms == ["Ask", "Ada", "now", "Ask", "Tom", "now"]
