"""Labels from a model's answers. The circuit answers "sees" to a singular noun, and "see" to a plural."""

import pandas
import pytest

import probing
from probing import DimprobeError
from probing.operations.answer import is_right
from tests.support.chat import save_judge
from tests.support.circuit import agreement_pairs, save_circuit

QUESTIONS = agreement_pairs().prefix.to_frame("question").assign(accepted="look | SEES")
IS_PLURAL = QUESTIONS.question.str.endswith("s")


@pytest.fixture(scope="module")
def circuit(tmp_path_factory):
    return save_circuit(tmp_path_factory.mktemp("answering"))


def ask(model, questions=QUESTIONS, **options):
    return probing.answer(questions, model=model, quiet=True, **{"max_new_tokens": 1, "samples": 1} | options)


@pytest.mark.parametrize(
    ("reply", "accepted", "expected"),
    [
        ("It is BOGOTA.", "Bogotá", True),
        ("Washington DC, I think", "Washington, D.C.", True),
        ("Ndjamena", "N'Djamena", True),
        ("About 1000.", "1,000", True),
        ("首都は東京です", "東京", True),
        ("Nigeria", "Niger", False),
        ("3.14", "14", False),
        ("Anything", "?", False),
    ],
)
def test_matching_ignores_case_accents_and_punctuation_but_not_the_ends_of_words(reply, accepted, expected):
    assert is_right(reply, [accepted]) == expected


@pytest.mark.parametrize("name", ["answers.csv", "answers.jsonl"])
def test_the_table_is_one_that_run_reads_as_model_labelled(circuit, tmp_path, name):
    outcome = ask(circuit, answer_column="accepted")
    assert list(outcome.to_dataframe().label == "wrong") == list(IS_PLURAL)

    file = outcome.save_table(outcome.save_table(tmp_path / name))
    (result,) = probing.run(file, model=circuit, pooling="last", cards=False, quiet=True).results
    assert (result.values, result.model_labelled, result.warnings) == (["right", "wrong"], True, [])
    assert result.curves.auroc[0] == 1


def test_a_judge_gives_its_own_labels(circuit, tmp_path):
    labels = ask(circuit, QUESTIONS[["question"]], judge=save_judge(tmp_path)).to_dataframe().label
    assert list(labels == "SEE") == list(IS_PLURAL)


def test_questions_whose_replies_disagree_are_left_out_and_counted(circuit):
    questions = pandas.concat([QUESTIONS, pandas.DataFrame({"question": ["the ox"], "accepted": [""]})])
    outcome = ask(circuit, questions, answer_column="accepted", samples=4, temperature=0.3)
    mixed = sum(len(set(each.labels)) > 1 for each in outcome.answers)
    assert mixed == len(QUESTIONS) - len(outcome.rows()) > 0
    assert outcome.verdict.endswith(f"replies disagree: {mixed}.")
    assert "no answer, left out: 1." in outcome.notes[0]


def test_the_questions_are_never_written_over(circuit, tmp_path):
    QUESTIONS.to_csv(file := tmp_path / "questions.csv", index=False)
    with pytest.raises(DimprobeError, match="is not a table of answers"):
        ask(circuit, file, answer_column="accepted").save_table(file)
    assert pandas.read_csv(file).equals(QUESTIONS)


def test_a_question_that_looks_like_a_formula_is_inert_in_the_table_and_probed_as_it_was_asked(
    circuit, tmp_path
):
    questions = QUESTIONS.assign(question="- " + QUESTIONS.question)
    file = ask(circuit, questions, answer_column="accepted").save_table(tmp_path / "answers.csv")
    assert pandas.read_csv(file).text[0].startswith("'- ")
    assert list(probing.activations(file, model=circuit, quiet=True).examples.text) == list(
        questions.question
    )
