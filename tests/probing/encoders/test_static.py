import gzip
from pathlib import Path

import fasttext
import numpy as np
import pytest

from probing.data.inputs import Spans
from probing.data.languages import language_code
from probing.encoders import static
from probing.encoders.encoder import NO_VECTOR
from probing.errors import DimprobeError
from probing.studies.plan import plan_study
from probing.studies.request import StudySettings
from tests.support.embedding import embed_with, layers_of
from tests.support.models import train_fasttext, word_vectors
from tests.support.treebanks import file_server, load

TEXT = [["the", "26 000", "The"], ["a\u2009b", "the", "7"]]
LINES = "7 1 2\nthe 0.5 -1e-2\n26 000 3 4\nunused 9 9\na\u2009b 5 6\n"


@pytest.fixture(scope="module")
def sentences(lithuanian):
    return load(str(lithuanian)).spans.by_text()


@pytest.fixture(scope="module")
def binary(sentences, tmp_path_factory):
    """Trained on the first hundred sentences, so that the rest have unknown words."""
    return train_fasttext(sentences[:100], tmp_path_factory.mktemp("fasttext"))


def test_a_binary_model_gives_get_word_vector_with_one_row_a_form(binary, sentences, capfd):
    embedding = embed_with(binary, sentences)
    assert capfd.readouterr() == ("", "")

    model = fasttext.load_model(str(binary))
    words = [word for sentence in sentences for word in sentence]
    assert np.array_equal(word_vectors(embedding, 0), [model.get_word_vector(word) for word in words])
    assert len(layers_of(embedding)[0]) == len(set(words))
    vocabulary = set(model.words)
    unknown = [word for word in words if word not in vocabulary]
    (note,) = embedding.notes
    assert f"n-grams: {len(unknown):,} of {len(words):,} ({len(set(unknown)):,} of" in note


def test_without_n_grams_an_unknown_word_has_no_vector(sentences, tmp_path):
    model = train_fasttext(sentences[:50], tmp_path, minn=0, maxn=0)
    assert embed_with(model, [[sentences[0][0], "zzz"]]).row_of_span.tolist() == [0, NO_VECTOR]


@pytest.mark.parametrize(("kept", "message"), [(0, "not a fastText"), (50, "cut"), (900, "cut"), (-1, "cut")])
def test_a_binary_model_that_is_cut_short_is_refused(binary, tmp_path, kept, message):
    (tmp_path / "cut.bin").write_bytes(binary.read_bytes()[:kept])
    with pytest.raises(DimprobeError, match=message):
        embed_with(tmp_path / "cut.bin", TEXT)


def test_official_vectors_are_fetched_once(binary, monkeypatch):
    study = StudySettings(datasets=["sample"], models=["fasttext:lt"])
    archive = gzip.compress(binary.read_bytes(), 1)
    with file_server({"/cc.lt.300.bin.gz": [archive[:-100], archive]}) as (url, asked):
        monkeypatch.setenv("DIMPROBE_FASTTEXT_URL", url)
        with pytest.raises(DimprobeError, match="damaged, and has been deleted"):
            embed_with("fasttext:lt", TEXT)
        assert plan_study(study).downloads == [f"{url}/cc.lt.300.bin.gz"]

        for text in (TEXT, TEXT[:1]):
            fetched = word_vectors(embed_with("fasttext:lt", text), 0)
            assert np.array_equal(fetched, word_vectors(embed_with(binary, text), 0))
        assert len(asked) == 2
        assert plan_study(study).downloads == []
        with pytest.raises(DimprobeError, match="no fastText vectors for 'xx'"):
            embed_with("fasttext:xx", TEXT)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("fasttext.vec", ("5 2\n" + LINES.replace("\n", " \n")).encode()),
        ("glove.txt", LINES.encode()),
        ("windows.txt", (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("packed.vec.gz", gzip.compress(("5 2\n" + LINES).encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    embedding = embed_with(tmp_path / name, TEXT)

    assert embedding.row_of_span.tolist() == [0, 1, NO_VECTOR, 3, 0, 4]
    assert np.array_equal(
        layers_of(embedding)[0][[0, 1, 3, 4]], np.float32([[0.5, -0.01], [3, 4], [5, 6], [1, 2]])
    )
    assert embedding.notes == ["Words outside the vectors' vocabulary, left out: 1 of 6 (1 of 5 forms)."]


def test_a_repeat_reads_no_file_unless_the_file_has_changed(tmp_path, monkeypatch):
    path = tmp_path / "glove.txt"
    for first in (1, 2):
        path.write_text(f"the {first} 0\nthe 9 9\n")
        assert layers_of(embed_with(path, [["the"]]))[0].tolist() == [[first, 0]]
    monkeypatch.setattr(static.WordList, "look_up", lambda *_: pytest.fail("read again"))
    (repeats,) = embed_with(path, [["the"]], pooling="last").notes
    assert repeats == "Repeated words in glove.txt, whose first vector was used: 1."


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.vec", b"", "is empty"),
        ("a.vec", b"2 2\nthe 1 2\nother 1\n", "line 3: there are 1 values instead of 2"),
        ("a.txt", b"a 1.0 2.0\nthe 1.0 2.0 3.0\n", "line 2: there are 3 values instead of 2"),
        ("a.txt", b"the\t1\t2\n", "line 1: there are no spaces"),
        ("a.txt", b"the 1 two\n", "line 1: a value is not a number"),
        ("a.txt", b"the 1 2\n7 1 nan\n", "NaN or infinite value at layer 0 for the word '7' in sentence 2"),
        ("a.txt", b"the 1 1e99\n", "NaN or infinite"),
        ("a.txt", b"le 1 2\n", "none of the text's 5 forms"),
        ("a.vec.gz", gzip.compress(LINES.encode())[:-9], "cut short"),
        ("a.vec.gz", gzip.compress(b"0" * 2**22), "line 1: the line is over 2 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_text_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DimprobeError, match=message):
        embed_with(tmp_path / name, TEXT)


def test_a_wrong_count_in_the_header_is_a_warning(tmp_path):
    (tmp_path / "a.vec").write_text("2 2\nthe 1 2\n")
    assert "announces 2 words and holds 1" in embed_with(tmp_path / "a.vec", [["the"]]).notes[0]


def test_a_text_is_the_mean_of_its_known_words(tmp_path):
    (tmp_path / "a.vec").write_text("the 1 2\ndog 4 8\n")
    vectors = embed_with(tmp_path / "a.vec", Spans.of_whole_texts(["the dog, the end", "nothing", "dog"]))
    assert vectors.row_of_span.tolist() == [0, NO_VECTOR, 2]
    assert word_vectors(vectors, 0)[[0, 2]].tolist() == [[2, 4], [4, 8]]
    assert "left out: 3 of 7" in vectors.notes[0]


def test_a_language_that_the_host_forbids_is_one_that_it_lacks(monkeypatch):
    with file_server({"/cc.xx.300.bin.gz": [403]}) as (url, _):
        monkeypatch.setenv("DIMPROBE_FASTTEXT_URL", url)
        with pytest.raises(DimprobeError, match="no fastText vectors for 'xx'"):
            embed_with("fasttext:xx", TEXT)


def test_nynorsk_has_vectors_of_its_own():
    assert [language_code(None, [Path(f"no_{name}-ud-train.conllu")]) for name in ("nynorsk", "bokmaal")] == [
        "nn",
        "no",
    ]
