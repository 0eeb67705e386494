"""Real models against a reference that shares no code with the product."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from probing.data.inputs import Spans
from probing.encoders.encoder import NO_VECTOR
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.models import StoredModel
from probing.encoders.naming import parse_source
from probing.schema.probe_request import MBERT
from tests.support.embedding import (
    assert_close,
    embed_with,
    largest_error,
    layers_of,
    reference_vectors,
    too_long,
)
from tests.support.models import PYTHIA, word_vectors

# Name, blocks, and the sub-tokens of words that fit in one input.
MODELS = [
    (MBERT, 12, 510),
    ("FacebookAI/xlm-roberta-base", 12, 510),
    ("FacebookAI/roberta-base", 12, 510),
    ("openai-community/gpt2", 12, 1023),
    ("google-t5/t5-small", 6, 511),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 30, 8191),
    (PYTHIA, 6, 2047),
]
START_TOKENS = {"openai-community/gpt2": 50256, "HuggingFaceTB/SmolLM2-135M-Instruct": 1, PYTHIA: 0}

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
    exact, rounded = (
        reference_vectors(checkpoint.folder, SENTENCES, start=START_TOKENS.get(model), dtype=dtype)
        for dtype in ("float64", "float32")
    )

    assert list(layers_of(everything)) == list(range(depth + 1))
    for vectors, layer in [(middle, depth // 2), *((everything, layer) for layer in range(depth + 1))]:
        # Each CPU's kernels round differently, and Pythia's upper layers magnify that a hundredfold.
        own_rounding = largest_error(rounded[: layer + 1], exact[: layer + 1])
        assert_close(word_vectors(vectors, layer), exact[layer], max(10 * own_rounding, 1e-5))
    assert too_long([["the"] * capacity, ["the"] * (capacity + 1)], model) == [1]

    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    reserved = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    for pieces in StoredModel(checkpoint).tokenizer().learn(SPECIAL_LOOKING, {}).values():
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


def test_the_start_token_takes_the_attention_sink_off_the_first_word():
    started, bare = (
        word_vectors(embed_with(PYTHIA, SENTENCES[:1], layers=[3], start_token=on), 3) for on in (True, False)
    )
    first, others = np.linalg.norm([started[0], bare[0]], axis=1), np.linalg.norm(started[1:], axis=1)
    assert first[0] < 2 * np.median(others) < first[1]
    assert_close(bare, reference_vectors(Checkpoint(parse_source(PYTHIA)).folder, SENTENCES[:1])[3])


@pytest.mark.parametrize("model", ["openai-community/gpt2", PYTHIA])
@pytest.mark.parametrize("site", ["residual", "mlp", "attention"])
def test_sites_agree_with_transformer_lens(model, site):
    expected = load_file(Path(__file__).with_name("references") / "transformer_lens.safetensors")[
        f"{model} {site}"
    ]
    found = word_vectors(
        embed_with(model, [["The", "dogs", "near", "the", "house", "are"]], layers=[3], site=site), 3
    )
    assert_close(found[:, ::16], expected, 1e-3)


@pytest.mark.parametrize("model", [MBERT, "FacebookAI/xlm-roberta-base", PYTHIA])
def test_spans_of_a_text_as_written_get_their_own_sub_tokens(model):
    from transformers import AutoModel, AutoTokenizer

    text, folder = "She didn't  visit São Paulo (twice).", Checkpoint(parse_source(model)).folder
    places = np.array([[0, len(text)], [18, 27], [18, 21], [29, 34]])
    spans = Spans([text[start:stop] for start, stop in places], np.array([0, 4]), [text], places)
    encoded = AutoTokenizer.from_pretrained(folder)(text, return_special_tokens_mask=True)
    opening = [START_TOKENS[model]] if model in START_TOKENS else []
    output = AutoModel.from_pretrained(folder, dtype=torch.float32)(
        torch.tensor([opening + encoded["input_ids"]]), output_hidden_states=True
    )
    states = output.hidden_states[2][0, len(opening) :].detach().numpy()
    expected = [states[np.equal(encoded["special_tokens_mask"], 0)].mean(0)]
    expected += [
        states[encoded.char_to_token(start) : encoded.char_to_token(stop - 1) + 1].mean(0)
        for start, stop in places[1:]
    ]
    assert_close(word_vectors(embed_with(model, spans, layers=[2]), 2), np.array(expected))
