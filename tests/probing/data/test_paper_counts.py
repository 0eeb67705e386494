"""The paper's Appendix F, token for token."""

import csv

import pytest

from probing.data.eligibility import Eligibility, build_tasks
from probing.data.languages import PAPER_LANGUAGES
from probing.operations.context import Context
from probing.operations.inputs import inspect_request
from tests.support.treebanks import load, settings_for

COMPLETE = {"Afrikaans", "Belarusian", "English", "Hungarian", "Irish", "Latin", "Lithuanian", "Turkish"}
NOT_IN_TEST_DATA = {"Arabic", "Czech", "Hindi"}


@pytest.fixture(scope="module")
def appendix(test_data):
    with (test_data / "expected/counts.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_the_languages_are_the_papers(appendix):
    ours = {(language.long_code, language.name) for language in PAPER_LANGUAGES}
    assert ours == {(line["code"], line["language"]) for line in appendix}


@pytest.mark.parametrize("name", sorted({language.name for language in PAPER_LANGUAGES} - NOT_IN_TEST_DATA))
def test_counts_match(name, appendix, test_data):
    dropping = {"long_sentences": "drop"} if name == "Irish" else {}
    inspection = inspect_request(
        settings_for(test_data / f"ud/r2.1/UD_{name}", schema="unimorph", **dropping), Context()
    )

    splits = ("train", "dev") if name in COMPLETE else ("dev",)
    expected = {
        (line["attribute"], line["value"], split): int(line[split])
        for line in appendix
        for split in splits
        if line["language"] == name
    }
    assert expected
    counted = {key: inspection.counts[key[0]][key[1]][key[2]].tokens for key in expected}
    assert counted == expected

    if name in COMPLETE:
        examples = {
            (task.attribute, value, split): int((getattr(task, split).labels == number).sum())
            for task in build_tasks(
                load(test_data / f"ud/r2.1/UD_{name}", schema="unimorph", **dropping), Eligibility()
            )
            for number, value in enumerate(task.values)
            for split in splits
        }
        assert examples == expected
        eligible = {
            (attribute, value) for attribute, values in inspection.eligible.items() for value in values
        }
        assert eligible == {key[:2] for key in expected}
