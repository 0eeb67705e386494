"""The two joins with the probe: a tagger's labels, and its hidden states."""

import io
import shutil
from pathlib import Path

import conllu
import numpy as np
import pytest
import torch

from probing.data.dataset import UNUSED
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset
from probing.schema.probe_request import ProbeSettings
from probing.schema.tagger_jobs import TaggingSettings
from probing.tagger.card import Sentence
from probing.tagger.network import load_tagger
from tests.support.embedding import embed_with, layers_of
from tests.support.models import MINILM
from tests.support.taggers import tag_into
from tests.support.treebanks import load


def relabelled(trained, dataset="sample", **request):
    request = {"dataset": str(dataset), "labels_from": str(trained.folder), "device": "cpu", **request}
    settings, loader = ProbeSettings(**request), Context("cpu")
    return prepare_dataset(settings, loader, loader.open(settings.model) if "model" in request else None)


def agreement(dataset, gold, attribute):
    pairs = zip(dataset.labels, gold.labels, strict=True)
    return np.mean([one.get(attribute) == other.get(attribute) for one, other in pairs])


def test_labels_are_the_tagger_s_above_the_threshold(toy):
    path, output = Path(toy.settings.target, "xt-ud-test.conllu"), io.StringIO()
    tag_into(TaggingSettings(tagger=str(toy.folder), file=str(path), device="cpu"), output)
    words = [word for sentence in conllu.parse(output.getvalue()) for word in sentence]
    confidences = [dict(item.split(":") for item in word["misc"]["Confidence"].split(",")) for word in words]
    # Halfway between two printed confidences, so that rounding decides nothing.
    threshold = sorted({float(value) for word in confidences for value in word.values()})[3] + 0.0005
    expected = [
        {
            name: value
            for name, value in {"UPOS": word["upos"], **(word["feats"] or {})}.items()
            if float(sure[name]) > threshold
        }
        for word, sure in zip(words, confidences, strict=True)
    ]
    dataset, whole = relabelled(toy, path, min_confidence=threshold), relabelled(toy, path, min_confidence=0)
    assert dataset.labels == expected != whole.labels
    assert dataset.digest != whole.digest
    assert f"the {sum(map(len, expected))} with a confidence of at least" in " ".join(dataset.notes)


@pytest.mark.parametrize(("schema", "past"), [("ud", "Past"), ("unimorph", "PST")])
def test_predictions_go_through_the_schema(frozen, schema, past):
    dataset = relabelled(frozen, schema=schema, min_confidence=0.5)
    gold = load("sample", schema=schema)
    assert (dataset.spans.forms, dataset.split.tolist()) == (gold.spans.forms, gold.split.tolist())
    assert agreement(dataset, gold, "Tense") > 0.95
    assert any(labels.get("Tense") == past for labels in dataset.labels)
    assert not any("DEPREL" in labels for labels in dataset.labels)


def test_a_treebank_with_no_labels_gets_them_and_is_filtered_by_them(toy, tmp_path):
    rows = [("1", "solekdt"), ("2-3", "solebmtparaz"), ("2", "solebmt"), ("3", "paraz"), ("4", "ruliz")]
    path = tmp_path / "raw.conllu"
    path.write_text("".join("\t".join([*row, *"_" * 8]) + "\n" for row in rows))
    dataset = relabelled(toy, path, pos=["NOUN"], min_confidence=0)
    assert dataset.spans.forms == ["solekdt", "solebmtparaz", "ruliz"]
    assert [labels.get("Number") for labels in dataset.labels] == ["Plur", "Sing", None]
    assert (dataset.split == UNUSED).tolist() == [False, False, True]


def test_a_list_of_words_gets_labels(toy, tmp_path):
    (tmp_path / "words.tsv").write_text("solekdt\tA\nparaz\tB\n\nsolebmt\tA\nparaz\tB\n")
    dataset = relabelled(toy, tmp_path / "words.tsv", min_confidence=0)
    assert [labels["UPOS"] for labels in dataset.labels] == ["NOUN", "VERB"] * 2


def test_a_treebank_in_another_language_is_refused(toy):
    with pytest.raises(DimprobeError, match="does not know the language 'en', only: xs, xt"):
        relabelled(toy)


def test_probing_the_model_that_made_the_labels_gets_a_warning(toy, english, frozen, tmp_path):
    def warned(trained, model):
        return "the model being probed" in " ".join(relabelled(trained, model=model).warnings)

    assert warned(frozen, MINILM)
    assert warned(english, f"tagger:{shutil.copytree(english.folder, tmp_path / 'copy')}")
    assert not warned(frozen, f"tagger:{english.folder}")
    assert not warned(english, MINILM)


def test_hidden_states_line_up_with_the_words(english):
    sentences = load("sample").spans.by_text()[:200]
    embedding = embed_with(f"tagger:{english.folder}", sentences, layers="all")
    last = load_tagger(english.folder, torch.device("cpu")).encoder.states([Sentence(sentences[-1])])
    assert list(layers_of(embedding)) == [0, 1, 2]
    for vectors, expected in zip(layers_of(embedding).values(), last, strict=True):
        found = vectors[embedding.row_of_span[-len(sentences[-1]) :]]
        np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
    with pytest.raises(DimprobeError, match=r"no layer 3\. Its layers are 0 to 2"):
        embed_with(f"tagger:{english.folder}", sentences, layers=[3])


def test_a_frozen_encoder_has_no_states_of_the_tagger_s_own(frozen):
    with pytest.raises(DimprobeError, match=f"it reads those of {MINILM}"):
        embed_with(f"tagger:{frozen.folder}", [["dogs"]])
