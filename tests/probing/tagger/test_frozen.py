import shutil

import pytest

from probing.errors import DimprobeError
from probing.schema.tagger_jobs import EvaluationSettings, TaggerSettings
from probing.tagger.card import enclose_encoder
from tests.support.models import MINILM
from tests.support.taggers import SMALL, conllu, evaluate, train


def test_a_frozen_transformer_stands_in_for_the_lstms(frozen):
    assert frozen.outcome.test.micro_f1 > 0.85
    again = evaluate(EvaluationSettings(tagger=str(frozen.folder), dataset="sample", device="cpu"))
    assert again.scores.headline() == pytest.approx(frozen.outcome.test.headline(), abs=0.005)


def test_a_layer_that_the_encoder_lacks_is_blamed_on_its_field(frozen, tmp_path):
    with pytest.raises(DimprobeError, match="Its layers are 0 to 6") as caught:
        train(TaggerSettings(target="sample", encoder=MINILM, encoder_layer=7), tmp_path)
    assert caught.value.field == "encoder_layer"


def test_a_file_of_vectors_must_stay_the_same_or_be_enclosed(tmp_path):
    treebank, vectors, folder = tmp_path / "words.conllu", tmp_path / "words.vec", tmp_path / "tagger"
    treebank.write_text(conllu([[("dog", "NOUN", "_"), ("ran", "VERB", "_"), ("up", "ADV", "_")]] * 40))
    vectors.write_text("2 2\ndog 1 0\nran 0 1\n")
    changes = {"architecture": "baseline", "learning_rate": 0.1, "epochs": 1}
    outcome = train(TaggerSettings(target=str(treebank), encoder=str(vectors), **SMALL | changes), folder)
    assert outcome.dev.accuracy == 1
    assert any("given the mean vector" in note and note.endswith(": 40.") for note in outcome.notes)

    enclose_encoder(shutil.copytree(folder, tmp_path / "enclosed"))
    moved = (tmp_path / "enclosed").rename(tmp_path / "moved")
    vectors.write_text("2 2\ndog 0 1\nran 1 0\n")
    assert evaluate(EvaluationSettings(tagger=str(moved), dataset=str(treebank))).scores.accuracy == 1
    with pytest.raises(DimprobeError, match=r"words\.vec, has changed since training"):
        evaluate(EvaluationSettings(tagger=str(folder), dataset=str(treebank)))
