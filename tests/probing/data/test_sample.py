from collections import defaultdict

import conllu
import pytest

from probing.data.eligibility import Eligibility
from probing.data.inspection import inspect_dataset
from probing.data.sources import find_files
from tests.support.treebanks import load


@pytest.mark.parametrize(
    ("schema", "eligible"),
    [
        ("ud", {"Number": ["Plur", "Sing"], "Tense": ["Past", "Pres"]}),
        ("unimorph", {"Number": ["PL", "SG"], "Tense": ["PRS", "PST"]}),
    ],
)
def test_it_can_be_probed_and_says_that_it_is_generated(schema, eligible):
    inspection = inspect_dataset(load("sample", schema=schema), Eligibility())
    assert inspection.eligible == eligible
    assert (inspection.dataset, inspection.language) == ("sample", "en")
    assert "generated" in inspection.notes[0]


def test_it_is_the_same_everywhere(tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path))
    dataset = load("sample")
    assert (len(dataset.spans.forms), dataset.digest[:16]) == (9106, "98e334b34b2866e3")


@pytest.mark.parametrize(
    ("attribute", "forms"), [("Tense", {"cut", "hit", "read"}), ("Number", {"sheep", "aircraft"})]
)
def test_some_forms_need_their_context(attribute, forms):
    dataset, values = load("sample"), defaultdict(set)
    for form, labels in zip(dataset.spans.forms, dataset.labels, strict=True):
        values[form].update([labels[attribute]] if attribute in labels else [])
    assert all(len(values[form]) == 2 for form in forms)


def test_no_test_sentence_is_in_train():
    dataset = load("sample")
    splits = dataset.split[dataset.spans.starts[:-1]]
    train, _, test = (
        {tuple(words) for words, at in zip(dataset.spans.by_text(), splits, strict=True) if at == split}
        for split in range(3)
    )
    assert not train & test


def test_each_sentence_is_a_tree_that_spells_its_text_and_whose_verbs_agree():
    (path,) = find_files("sample")["dev"]
    agreements = 0
    for tokens in conllu.parse(path.read_text("utf-8")):
        assert [token["deprel"] for token in tokens if token["head"] == 0] == ["root"]
        assert tokens.to_tree().to_list() == tokens
        spelled = "".join(token["form"] + ("" if token["misc"] else " ") for token in tokens)
        assert spelled.rstrip() == tokens.metadata["text"]
        for subject in tokens.filter(deprel="nsubj", feats__Number=lambda number: number is not None):
            verb = tokens[subject["head"] - 1]["feats"]
            if verb["VerbForm"] == "Fin":
                assert verb["Number"] == subject["feats"]["Number"]
                agreements += 1
    assert agreements > 200
