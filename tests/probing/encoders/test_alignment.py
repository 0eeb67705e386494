"""Real models against a reference that shares no code with the product."""

import numpy as np
import pytest

from probing.encoders.encoder import NO_VECTOR
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.models import StoredModel
from probing.encoders.naming import parse_source
from probing.schema.probe_request import MBERT
from tests.support.embedding import assert_close, embed_with, layers_of, reference_vectors, too_long
from tests.support.models import word_vectors

# Name, blocks, and the sub-tokens of words that fit in one input.
MODELS = [
    (MBERT, 12, 510),
    ("FacebookAI/xlm-roberta-base", 12, 510),
    ("FacebookAI/roberta-base", 12, 510),
    ("openai-community/gpt2", 12, 1024),
    ("google-t5/t5-small", 6, 511),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 30, 8192),
]
SENTENCES = [
    ["Unbelievably", ",", "she", "did", "n't", "pay", "26 000", "."],
    ["Vaikai", "žaidžia", "kieme", "#"],
    ["_"],
]
SPECIAL_LOOKING = ["[SEP]", "[CLS]", "<s>", "</s>", "<mask>", "<pad>", "<|endoftext|>", "a<extra_id_0>b"]


@pytest.mark.parametrize(("model", "depth", "capacity"), MODELS)
def test_model_agrees_with_one_sentence_at_a_time(model, depth, capacity, capfd):
    from transformers import AutoTokenizer

    # The middle layer comes from a pass that stops there, and must not have been through a final norm.
    middle = embed_with(model, SENTENCES, layers=[depth // 2])
    everything = embed_with(model, SENTENCES, layers="all")
    assert capfd.readouterr().out == ""
    checkpoint = Checkpoint(parse_source(model))
    expected = reference_vectors(checkpoint.folder, SENTENCES)

    assert list(layers_of(everything)) == list(range(depth + 1))
    assert_close(word_vectors(middle, depth // 2), expected[depth // 2])
    assert_close(np.stack([word_vectors(everything, layer) for layer in layers_of(everything)]), expected)
    assert too_long([["the"] * capacity, ["the"] * (capacity + 1)], model) == [1]

    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    reserved = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    for pieces in StoredModel(checkpoint).tokenizer.learn(SPECIAL_LOOKING, {}).values():
        assert len(pieces) > 1
        assert reserved.isdisjoint(pieces)


def test_words_without_a_sub_token_shift_nobody():
    plain = embed_with(MBERT, [["Dogs", "often", "bark"], ["Yes"]], layers=[2])
    gappy = embed_with(
        MBERT, [["\u200b", "Dogs", "\xad", "often", "bark", " "], ["\ufffd"], ["Yes"]], layers=[2]
    )

    has_vector = gappy.row_of_span != NO_VECTOR
    assert has_vector.tolist() == [False, True, False, True, True, False, False, True]
    assert gappy.coverage.missing_reason == "no sub-token"
    assert_close(word_vectors(gappy, 2)[has_vector], word_vectors(plain, 2))
