"""ESM-2 on tables of generated sequences, with labels for whole ones and for residues."""

import random

import pandas
import pytest
import torch
import transformers

import probing
from tests.support.embedding import assert_close

ESM, RESIDUES, OILY = "facebook/esm2_t6_8M_UR50D", "ACDEFGHIKLMNPQRSTVWY", "AILMFV"


@pytest.fixture(scope="module")
def rows():
    generator = random.Random(0)
    kinds = ["membrane", "soluble"] * 30
    letters = {"membrane": RESIDUES + 3 * OILY, "soluble": RESIDUES}
    sequences = ["".join(generator.choices(letters[kind], k=generator.randint(30, 50))) for kind in kinds]
    oily = ["".join("OW"[each not in OILY] for each in sequence) for sequence in sequences]
    return pandas.DataFrame(
        {"id": [f"P{each}" for each in range(60)], "seq": sequences, "location": kinds, "oily": oily}
    )


@pytest.mark.parametrize(("label", "unit"), [("location", "text"), ("oily", "word")])
def test_a_table_of_sequences_is_probed_with_no_options(rows, tmp_path, label, unit):
    rows[["id", "seq", label]].to_csv(file := tmp_path / "proteins.csv", index=False)
    outcome = probing.run(file, model=ESM, k=5, quiet=True)
    (result,) = outcome.results
    assert (result.attribute, result.unit) == (label, unit)
    assert result.curves.auroc[-1] > 0.85
    assert "".join(result.cards[0].top[0].tokens).replace(" ", "") in set(rows.seq)
    assert len(outcome.predict([rows.seq[0]])) == (1 if unit == "text" else len(rows.seq[0]))

    with torch.no_grad():
        inputs = transformers.AutoTokenizer.from_pretrained(ESM)(rows.seq[0], return_tensors="pt")
        states = transformers.AutoModel.from_pretrained(ESM)(**inputs).last_hidden_state[0, 1:-1].numpy()
    expected = states.mean(0, keepdims=True) if unit == "text" else states
    assert_close(
        probing.activations(file, model=ESM, layers="last", quiet=True).array[: len(expected)], expected
    )
