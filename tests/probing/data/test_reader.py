import gzip
import re
from itertools import groupby

import conllu as reference
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probing.data import lines as text
from probing.data.conllu import read_sentences
from probing.errors import DimprobeError
from tests.support.treebanks import conllu, load, reading_of, row, span, write

CLEAN = conllu(
    ["# sent_id = one", row(1, "Šunys", "Case=Nom|Number=Plur"), row(2, "loja", "Tense=Pres", upos="VERB")],
    ["# sent_id = two", span("1-2", "dalla"), row(1, "da"), row(2, "la", "Gender=Fem"), row(3, "𐌰")],
    [row(1, "end", misc="SpaceAfter=No")],
)

# The line at which each of the validator's invalid files is refused. The others do no harm to words or labels.
REFUSED = {
    "columns-format-minimal": 4,
    "columns-format": 4,
    "duplicate-id": 5,
    "empty-field": 4,
    "empty-head": 4,
    "id-starting-from-2": 9,
    "id-with-extra-0": 4,
    "invalid-line": 5,
    "invalid-range": 5,
    "invalid-word-id": 4,
    "invalid-word-interval": 5,
    "misordered-multiword": 7,
    "misplaced-comment-mid": 6,
    "misplaced-comment": 4,
    "misplaced-range": 7,
    "misplaced-word-interval": 7,
    "nan-id": 9,
    "nonsequential-id": 5,
    "out-of-bounds-range": 7,
    "overlapping-multiword": 7,
    "overlapping-range": 7,
    "overlapping-word-interval": 7,
    "reversed-word-interval": 5,
    "tanl-broken": 16,
    "word-id-sequence-2": 4,
    "word-id-sequence": 5,
}


def surface_words(source):
    """Each sentence's forms, by the conllu package."""
    sentences = []
    for tokens in reference.parse(re.sub(r"[ \t]+$", "", source, flags=re.MULTILINE)):
        ranges = [token["id"] for token in tokens if isinstance(token["id"], tuple) and token["id"][1] == "-"]
        parts = {number for first, _, last in ranges for number in range(first, last + 1)}
        ids = {*ranges, *range(1, len(tokens) + 1)} - parts
        sentences.append([token["form"] for token in tokens if token["id"] in ids])
    return [forms for forms in sentences if forms]


def refusal(path):
    with pytest.raises(DimprobeError) as caught:
        load(path)
    return str(caught.value)


def test_the_validators_valid_files_are_read(test_data):
    paths = sorted((test_data / "conllu-cases/valid").iterdir())
    assert len(paths) == 9
    for path in paths:
        if path.stem == "empty-file":
            assert refusal(path).startswith(f"{path}, line 1: the file is empty")
        else:
            assert load(path).spans.by_text() == surface_words(path.read_text("utf-8")), path.name


def test_the_validators_invalid_files_are_read_correctly_or_refused_with_their_line(test_data):
    paths = sorted((test_data / "conllu-cases/invalid-level1").iterdir())
    assert len(paths) == 40
    for path in paths:
        if path.stem in REFUSED:
            assert refusal(path).startswith(f"{path}, line {REFUSED[path.stem]}: ")
        else:
            assert load(path).spans.by_text() == surface_words(path.read_text("utf-8")), path.name


def test_a_real_file_is_kept_line_for_line(test_data):
    path = test_data / "ud/r2.1/UD_Turkish/tr-ud-dev.conllu"
    source = path.read_text("utf-8")
    sentences = list(read_sentences(path))
    assert conllu(*([*sentence.comments, *map("\t".join, sentence.rows)] for sentence in sentences)) == source
    lines = source.split("\n")
    assert all(lines[sentence.line - 1] == "\t".join(sentence.rows[0]) for sentence in sentences)
    assert load(path).spans.by_text() == surface_words(source)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(("\ufeff" + CLEAN).encode("utf-16-be"), id="utf-16-be"),
        pytest.param(CLEAN[:-1], id="no-final-blank-line"),
        pytest.param(CLEAN[:-2], id="no-final-line-feed"),
        pytest.param("\n\n" + CLEAN.replace("\n\n", "\n\n\n\n"), id="extra-blank-lines"),
        pytest.param(CLEAN.replace("\n\n", "\n \t\u00a0\n"), id="white-space-lines"),
        pytest.param(CLEAN.replace("\n", "\t\t\n"), id="trailing-tabs"),
        pytest.param(gzip.compress(CLEAN.replace("\n", "\r\n").encode("utf-16")), id="gzip"),
    ],
)
@pytest.mark.parametrize("piece_bytes", [3, 1 << 16])
def test_files_as_people_have_them_read_as_the_clean_file_does(tmp_path, monkeypatch, content, piece_bytes):
    clean = load(write(tmp_path, CLEAN))
    monkeypatch.setattr(text, "_PIECE_BYTES", piece_bytes)
    other = load(write(tmp_path, content))
    assert clean.spans.by_text() == [["Šunys", "loja"], ["dalla", "𐌰"], ["end"]]
    assert reading_of(other) == reading_of(clean)
    assert other.text_ids == ["one", "two", "3"]


def test_the_digest_follows_the_annotation(tmp_path):
    assert load(write(tmp_path, CLEAN)).digest != load(write(tmp_path, CLEAN.replace("Nom", "Gen"))).digest


def test_odd_forms_stay_as_they_are(tmp_path):
    forms = ["_", "#", "26 000", "two  spaces", "\u00ad", "\u200b", "a\u2028b", "a\x85b", '"', " "]
    lines = [row(number, form, f"Place={number}") for number, form in enumerate(forms, 1)]
    dataset = load(write(tmp_path, conllu(lines)))
    assert dataset.spans.forms == forms
    assert [labels["Place"] for labels in dataset.labels] == [str(n) for n in range(1, len(forms) + 1)]


def test_a_range_of_one_word_is_read_with_a_warning(tmp_path):
    dataset = load(
        write(tmp_path, conllu([row(1, "a")], [row(1, "b"), span("2-2", "C"), row(2, "c", "Case=Nom")]))
    )
    assert dataset.spans.forms == ["a", "b", "C"]
    assert dataset.labels[2]["Case"] == "Nom"
    assert "words.conllu, line 4: the multiword range 2-2 covers one word" in dataset.notes[0]


def test_empty_nodes_are_dropped_and_counted(tmp_path):
    dataset = load(write(tmp_path, conllu([row("0.1", "x"), row(1, "a"), row("1.1", "y"), row(2, "b")])))
    assert dataset.spans.forms == ["a", "b"]
    assert dataset.notes[0].endswith("dropped: 2.")


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (CLEAN.replace("\t", " "), 2, "spaces stand where tabs should"),
        (CLEAN.replace("loja\tloja", "loja  loja"), 3, "spaces stand where tabs should"),
        (CLEAN.replace("\tSpaceAfter=No", ""), 11, "expected 10 tab-separated columns but found 9"),
        (CLEAN.replace("SpaceAfter=No", "_\t_"), 11, "but found 11"),
        (conllu([row(1, "a")[:-2], row(2, "2") + "\t_"]), 1, "but found 9"),
        (CLEAN.replace("Tense=Pres", ""), 3, "the FEATS column is empty"),
        (CLEAN.replace("Tense=Pres", "Tense=Pres|Plur"), 3, "FEATS 'Tense=Pres|Plur' is malformed"),
        (CLEAN.replace("Tense=Pres", '"Tense=Past,Pres"'), 3, "is malformed"),
        (CLEAN.replace("\n\n", "\n", 1), 4, "a comment inside a sentence"),
        (conllu([row(1, "a"), row(1, "b")]), 2, "put a blank line between sentences"),
        (conllu([row("0.1", "a")]), 1, "only empty nodes"),
        (CLEAN.replace("𐌰", "x").encode("cp1257"), 2, "byte 0xD0 is not valid UTF-8"),
        (CLEAN.encode("utf-16")[:-3], 11, "cut off or in another encoding"),
        (CLEAN.replace("Šunys", "x").replace("𐌰", "x").encode("utf-16-le"), 1, "save it as UTF-8"),
        (b"PK\x03\x04\x14\x00\x00\x00", 1, "binary data"),
        (conllu(["# text withheld", row(1, "_"), row(2, "_")]), 2, "text is withheld"),
        ("", 1, "the file is empty"),
        ("\ufeff\n# only a comment\n \n", 1, "the file is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_reported_with_file_line_and_cause(tmp_path, content, line, cause):
    path = write(tmp_path, content)
    message = refusal(path)
    assert message.startswith(f"{path}, line {line}: ")
    assert cause in message


@pytest.mark.parametrize("damage", [lambda packed: packed[:-30], lambda packed: packed[:-8] + b"12345678"])
def test_a_damaged_gzip_file_is_refused(tmp_path, damage):
    path = write(tmp_path, damage(gzip.compress(CLEAN.encode())))
    assert refusal(path).startswith(f"Cannot read {path}: it is compressed, and cut off or damaged")


@pytest.mark.parametrize("bad", [b"2\tshort", b"\xff"])
def test_the_line_is_right_deep_in_a_file(tmp_path, bad):
    path = write(tmp_path, CLEAN.encode() * 1000 + row(1, "a").encode() + b"\n" + bad + b"\n")
    assert refusal(path).startswith(f"{path}, line {CLEAN.count(chr(10)) * 1000 + 2}: ")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x" * (text.MAX_LINE_CHARACTERS + 1), "line 1: the line is over the limit of 1,000,000 characters"),
        (
            "\n# a\n" + (row(1, "a") + "\n") * 30_000,
            "line 3: this sentence is over the limit of 10,000 lines",
        ),
        (conllu([row(1, "a")] * (text.MAX_SENTENCE_LINES + 1)), "line 1: this sentence is over the limit"),
        (("#" * 100_000 + "\n") * 50, "line 1: this sentence is over the limit"),
        ("\n" * (text.MAX_FILE_LINES + 1), "the file is over the limit of 20,000,000 lines"),
    ],
    ids=["line", "endless-sentence", "sentence", "comments", "lines"],
)
def test_limits(tmp_path, content, cause, pack):
    assert cause in refusal(write(tmp_path, pack(content.encode())))


def test_the_longest_sentence_is_read(tmp_path):
    lines = [row(number, "a") for number in range(1, text.MAX_SENTENCE_LINES + 1)]
    assert len(load(write(tmp_path, conllu(lines))).spans.forms) == text.MAX_SENTENCE_LINES


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_is_too_large_is_refused_before_it_is_parsed(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 100_000)
    assert "GiB of text in a file" in refusal(write(tmp_path, pack(b"not CoNLL-U\n\n" * 10_000)))


FORMS = st.text("ab_# é\u00ad-.1", min_size=1, max_size=3)
TOKENS = st.tuples(FORMS, st.sampled_from(["Nom", "Gen"]), st.integers(1, 3), st.booleans())
SENTENCES = st.lists(st.lists(TOKENS, min_size=1, max_size=4), min_size=1, max_size=4)
DAMAGE = st.tuples(st.floats(0, 1), st.integers(0, 3), st.sampled_from(["", *"\t\n #-.12_|=", "\n\n"]))


def written(sentences):
    blocks = []
    for tokens in sentences:
        lines, number = ["# a comment"], 0
        for form, case, parts, has_empty_node in tokens:
            if parts > 1:
                lines.append(span(f"{number + 1}-{number + parts}", form))
            lines += [row(number + part, form, f"Case={case}") for part in range(1, parts + 1)]
            number += parts
            if has_empty_node:
                lines.append(row(f"{number}.1", "elided", "Case=Voc"))
        blocks.append(lines)
    return conllu(*blocks, [row(1, "last", "Case=Nom")])


def read_by_the_book(source):
    """Forms and Case labels, a line at a time. Raises where a line or the numbering is unsound."""
    sentences = []
    for filled, lines in groupby(source.split("\n"), lambda line: bool(line.strip())):
        words, number, range_end = [], 0, 0
        for line in lines if filled else []:
            if line.startswith("#") and not words:
                continue
            word_id, form, _, _, _, feats, _, _, _, _ = line.rstrip(" \t").split("\t")
            cases = {item[5:] for item in feats.split("|") if item.startswith("Case=")}
            if "-" in word_id:
                first, range_end = map(int, word_id.split("-"))
                assert first == number + 1
                words.append((form, set()))
            elif "." not in word_id:
                number += 1
                assert word_id == str(number)
                if number > range_end:
                    words.append((form, set()))
                words[-1][1].update(cases)
        assert number >= range_end
        sentences.append([(form, cases.pop() if len(cases) == 1 else None) for form, cases in words])
    return [words for words in sentences if words]


def forms_and_cases(dataset):
    cases = (labels.get("Case") for labels in dataset.labels)
    return [[(form, next(cases)) for form in forms] for forms in dataset.spans.by_text()]


@settings(max_examples=300)
@given(SENTENCES, st.lists(DAMAGE, min_size=1, max_size=2), st.sampled_from([7, 1 << 16]))
def test_any_file_is_read_correctly_or_refused_with_a_line(tmp_path_factory, sentences, damage, piece_bytes):
    folder, source = tmp_path_factory.getbasetemp(), written(sentences)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_PIECE_BYTES", piece_bytes)
        whole = forms_and_cases(load(write(folder, source)))
        assert whole[:-1] == [[token[:2] for token in tokens] for tokens in sentences]

        for place, removed, inserted in damage:
            at = int(place * len(source))
            source = source[:at] + inserted + source[at + removed :]
        path = write(folder, source)
        try:
            outcome = forms_and_cases(load(path))
        except DimprobeError as error:
            outcome = str(error)
    if isinstance(outcome, str):
        place = re.match(rf"{re.escape(str(path))}, line (\d+): ", outcome)
        assert place, outcome
        assert int(place[1]) <= source.count("\n") + 1
    else:
        assert outcome == read_by_the_book(source)
