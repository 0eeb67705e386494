from itertools import combinations

import numpy as np
import pytest

from probing.data.dataset import UNUSED
from probing.errors import DimprobeError
from tests.support.treebanks import conllu, load, row, write


def sentences_per_split(dataset):
    by_sentence = dataset.split[dataset.spans.starts[:-1]]
    assert np.array_equal(np.repeat(by_sentence, np.diff(dataset.spans.starts)), dataset.split)
    return np.bincount(by_sentence).tolist()


def test_a_single_file_is_split_by_sentence_with_the_seed(tmp_path):
    path = write(tmp_path, conllu(*([row(1, f"w{number}"), row(2, "x")] for number in range(100))))
    dataset, other = load(path), load(path, seed=1)
    assert sentences_per_split(dataset) == [80, 10, 10]
    assert np.array_equal(dataset.split, load(path).split)
    assert not np.array_equal(dataset.split, other.split)
    assert dataset.spans.forms == other.spans.forms
    assert "10 became dev and 10 became test, drawn with seed 1" in other.notes[0]


def test_a_missing_dev_split_comes_from_train_alone(test_data):
    folder = test_data / "ud/recent/UD_Latin-Perseus"
    dataset = load(folder)
    test_forms = load(folder / "la_perseus-ud-test.conllu.gz").spans.forms
    assert [dataset.spans.forms[word] for word in np.flatnonzero(dataset.split == 2)] == test_forms
    train, dev, _ = sentences_per_split(dataset)
    assert dev == round((train + dev) / 10)
    assert any("no dev split" in note for note in dataset.notes)


@pytest.mark.parametrize("unit", ["lemma", "form"])
def test_no_type_is_in_two_splits(lithuanian, unit):
    dataset = load(lithuanian, split_by=unit)
    texts = dataset.lemmas if unit == "lemma" else dataset.spans.forms
    types = [
        {texts[word].casefold() for word in np.flatnonzero(dataset.split == split)} for split in range(3)
    ]
    assert not any(one & other for one, other in combinations(types, 2))
    assert [len(each) / sum(map(len, types)) for each in types] == pytest.approx([0.6, 0.2, 0.2], abs=0.01)
    assert dataset.spans.by_text() == load(lithuanian).spans.by_text()
    assert np.array_equal(dataset.split, load(lithuanian, split_by=unit).split)
    assert not np.array_equal(dataset.split, load(lithuanian, split_by=unit, seed=1).split)


def test_a_few_words_with_no_lemma_are_left_out_and_counted(tmp_path):
    dataset = load(
        write(tmp_path, conllu([row(1, "a"), row(2, "b", lemma="_"), row(3, "_")])), split_by="lemma"
    )
    assert (dataset.split == UNUSED).tolist() == [False, True, False]
    assert dataset.skipped == {"no lemma": 1}


def test_a_treebank_with_no_lemmas_cannot_be_split_by_them(tmp_path):
    with pytest.raises(
        DimprobeError, match=r"2 of its 2 words have no lemma\. Use --split-by form"
    ) as caught:
        load(write(tmp_path, "a\tX\nb\tY\n", "words.tsv"), split_by="lemma")
    assert caught.value.field == "split_by"
