import pytest

from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.progress import no_progress
from probing.schema.tagger_jobs import TaggerSettings
from probing.tagger.training_data import load_training_data
from tests.support.taggers import conllu, write_treebank


def load(**request):
    return load_training_data(TaggerSettings(**{"preset": "paper", **request}), Context().open, no_progress)


@pytest.mark.parametrize(
    ("splits", "size", "expected", "note"),
    [
        ({"train": 30, "dev": 7, "test": 5}, 10, (10, 7, 5), None),
        ({"train": 30, "dev": 7, "test": 5}, 1000, (30, 7, 5), "only 30 of the 1,000"),
        ({"dev": 30, "test": 5}, 10, (10, 20, 5), "start of its dev"),
        ({"dev": 30, "test": 5}, None, (27, 3, 5), "last 3 decide when to stop"),
        ({"train": 30, "test": 5}, 10, (10, 20, 5), None),
        ({"train": 30}, None, (27, 3, 0), "scores on dev only"),
    ],
)
def test_the_target_is_split_without_overlap(tmp_path, splits, size, expected, note):
    data = load(target=write_treebank(tmp_path, "xt", splits), target_size=size)
    assert (len(data.target), len(data.dev), len(data.test)) == expected
    assert len({tuple(sentence.forms) for sentence in data.target + data.dev + data.test}) == sum(expected)
    assert note in " ".join(data.notes) if note else not data.notes


def test_a_source_without_train_gives_its_dev_and_test(test_data):
    source, target = (str(test_data / "ud/r2.1" / name) for name in ("UD_Danish", "UD_Swedish"))
    data = load(source=source, target=target, target_size=100)
    assert {name: len(part) for name, part in data.parts().items()} == {
        "source": 564 + 565,
        "target": 100,
        "dev": 404,
        "test": 1219,
    }
    assert {language: len(group) for language, group in data.by_language(None).items()} == {
        "da": 1129,
        "sv": 1000,
    }
    assert len(data.by_language(3)["sv"]) == 300


def test_a_source_never_holds_the_target_s_test_sentences(tmp_path):
    treebank = write_treebank(tmp_path, "xt", {"dev": 30, "test": 5})
    data = load(source=treebank, target=treebank, target_size=10)
    assert data.source == data.target
    assert "also in the target's dev or test were left out: 25" in " ".join(data.notes)
    assert list(data.by_language(None)) == ["xt"]


def test_labels_are_ud_s_own(tmp_path):
    path = tmp_path / "some.conllu"
    labelled = [("who", "PRON", "Case=Nom|PronType=Rel,Int"), ("!", "_", "_")]
    path.write_text(conllu([labelled, [("blank", "_", "_")], labelled]))
    data = load(target=str(path), target_language="English")
    assert data.target[0].bundles == [{"UPOS": "PRON", "Case": "Nom", "PronType": "Int,Rel"}, {}]
    assert data.target_language == "en"
    assert "no label at all were left out: 1." in data.notes[0]


@pytest.mark.parametrize(
    ("sentences", "message"),
    [
        ([[("a", "_", "_")]], "No word of .* has a UPOS or a feature"),
        ([[("a", "X", "_")]], "one labelled sentence"),
        ([[("a", "X", "_"), ("b", "NOUN", "N;PL")]], "line 2: FEATS is 'N;PL'"),
        ([[("a", "X\tX", "_")]], "line 1: expected 10"),
    ],
)
def test_a_target_that_cannot_be_learned_is_refused(tmp_path, sentences, message):
    (tmp_path / "bad.conllu").write_text(conllu(sentences))
    with pytest.raises(DimprobeError, match=message) as caught:
        load(target=str(tmp_path / "bad.conllu"))
    assert caught.value.field == "target"


def test_a_missing_source_is_blamed_on_its_field(tmp_path):
    with pytest.raises(DimprobeError, match="does not exist") as caught:
        load(target="sample", source=str(tmp_path / "nowhere"))
    assert caught.value.field == "source"
