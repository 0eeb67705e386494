import re

import pytest

from probing.data.eligibility import Eligibility, build_tasks
from probing.data.inspection import inspect_dataset
from probing.data.reading import eligibility_of
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import inspect_request
from tests.support.treebanks import conllu, load, row, settings_for, write


def tasks_of(treebank, **options):
    return build_tasks(load(treebank, **options), eligibility_of(settings_for(treebank, **options)))


def inspection_of(treebank, **options):
    return inspect_request(settings_for(treebank, **options), Context())


def refusal(treebank, **options):
    with pytest.raises(DimprobeError) as caught:
        tasks_of(treebank, **options)
    return str(caught.value)


@pytest.fixture
def small(tmp_path):
    """Nom and Gen have two forms in each split, if `A` and `a` are two. Dat has only one in test."""
    for split, dative in (("train", "f"), ("dev", "f"), ("test", "e")):
        words = zip(
            ["A", "a", "a", "c", "d", "e", dative], ["Nom"] * 3 + ["Gen"] * 2 + ["Dat"] * 2, strict=True
        )
        rows = [row(n, form, f"Case={case}|Gender=Masc") for n, (form, case) in enumerate(words, 1)]
        write(tmp_path, conllu(rows), f"de-ud-{split}.conllu")
    return tmp_path


def test_a_value_needs_enough_forms_in_every_split_and_then_all_its_tokens_count(small):
    (task,) = tasks_of(small, min_types=2)
    assert (task.attribute, task.values) == ("Case", ["Gen", "Nom"])
    assert task.dev.spans.tolist() == [7, 8, 9, 10, 11]
    assert task.dev.labels.tolist() == [1, 1, 1, 0, 0]


def test_inspect_explains_each_value_that_is_left_out(small):
    document = inspection_of(small, min_types=2).model_dump()
    assert document["eligible"] == {"Case": ["Gen", "Nom"]}
    assert document["counts"]["Case"]["Nom"]["test"] == {"tokens": 3, "types": 2}
    assert document["splits"]["dev"] == {"sentences": 1, "words": 7}
    assert document["left_out"] == {
        "Case": {"Dat": "needs 2 distinct forms in each split; test has 1"},
        "Gender": {"Masc": "the only value with enough forms, and a probe needs two"},
    }


def test_names_match_in_any_case_and_only_once(lithuanian):
    tasks = tasks_of(lithuanian, attributes=["NUMBER", "case", "Case"])
    assert [task.attribute for task in tasks] == ["Number", "Case"]


def test_upos_deprel_and_misc_are_probed_only_by_name(test_data):
    treebank = test_data / "ud/recent/UD_Lithuanian-HSE"
    by_default = inspection_of(treebank, min_types=5)
    assert {"UPOS", "DEPREL", "SpaceAfter"} <= set(by_default.on_request)
    assert not by_default.counts.keys() & set(by_default.on_request)
    upos, deprel = tasks_of(treebank, attributes=["upos", "deprel"], min_types=50)
    assert {"NOUN", "VERB"} <= set(upos.values)
    assert {"conj", "nsubj"} <= set(deprel.values)


def test_layered_features_are_features(test_data):
    assert inspection_of(test_data / "ud/r2.1/UD_Hungarian", min_types=20).eligible["Number[psor]"] == [
        "None",
        "Plur",
        "Sing",
    ]


def test_a_key_with_many_values_stays_readable(tmp_path):
    path = write(tmp_path, conllu(*([row(1, "w", misc=f"Gloss=g{number}")] for number in range(500))))
    inspection = inspection_of(path, attributes=["gloss"])
    assert len(inspection.counts["Gloss"]) == 60
    assert any("440 rarer values" in note for note in inspection.notes)


def test_an_unknown_attribute_lists_the_known_ones(small):
    assert "no attribute Cse. Did you mean Case? It has Case, Gender, UPOS, DEPREL." in refusal(
        small, attributes=["Cse"]
    )


def test_an_ineligible_attribute_says_what_would_do(lithuanian):
    message = refusal(lithuanian, attributes=["Case", "Tense"])
    assert message.startswith("Tense cannot be probed in UD_Lithuanian")
    assert "Eligible as it is: Case, Gender, Number" in message
    threshold = int(re.search(r"--min-types (\d+) would do", message)[1])
    assert tasks_of(lithuanian, attributes=["Tense"], min_types=threshold)
    assert refusal(lithuanian, attributes=["Tense"], min_types=threshold + 1)


@pytest.mark.parametrize("attribute", ["gender", "UPOS"])
def test_what_unimorph_removed_names_the_ud_schema(small, attribute):
    assert "use --schema ud" in refusal(small, schema="unimorph", attributes=[attribute])


def test_an_attribute_that_the_conventions_left_too_rare_names_the_ud_schema(lithuanian):
    options = {"schema": "unimorph", "attributes": ["Gender"]}
    assert tasks_of(lithuanian, **options)
    assert "use --schema ud" in refusal(lithuanian, language="lv", **options)


def test_a_study_can_skip_what_is_missing(small):
    options = {"missing_attributes": "skip", "attributes": ["Mood", "Gender", "Case"]}
    assert [task.attribute for task in tasks_of(small, min_types=2, **options)] == ["Case"]
    assert tasks_of(small, **options) == []


def test_nothing_eligible_is_refused_with_the_reason_but_can_be_inspected(test_data):
    dataset = load(test_data / "ud/recent/UD_Vietnamese-VTB")
    with pytest.raises(
        DimprobeError, match=r"Nothing in UD_Vietnamese-VTB is eligible.*--min-types.*UPOS"
    ) as caught:
        build_tasks(dataset, Eligibility())
    inspection = inspect_dataset(dataset, Eligibility())
    assert inspection.eligible == {}
    assert str(caught.value) in inspection.notes


def test_too_little_left_by_a_lemma_split_says_which_threshold_would_do(lithuanian):
    options = {"split_by": "lemma", "pos": ["ADJ"]}
    threshold = int(re.search(r"--min-types (\d+) would do", refusal(lithuanian, **options))[1])
    assert tasks_of(lithuanian, min_types=threshold, **options)
    assert refusal(lithuanian, min_types=threshold + 1, **options)


def test_without_train_the_other_splits_are_counted_whole_but_not_probed(small):
    (small / "de-ud-train.conllu").unlink()
    assert inspection_of(small).model_dump()["counts"]["Case"]["Gen"] == {
        "dev": {"tokens": 2, "types": 2},
        "test": {"tokens": 2, "types": 2},
    }
    assert "has no words in train" in refusal(small, min_types=1)
