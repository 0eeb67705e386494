import math

import numpy as np
import pytest
import torch
import transformers

from probing.data.dataset import Dataset, LabelledSpans, Task
from probing.data.inputs import Spans
from probing.edit.intervention import intervene
from probing.encoders.encoder import Layout, Site
from probing.errors import DimprobeError
from probing.probe.classes.target import Classes
from probing.probe.examples import Examples, Splits, sums_by_value
from tests.support.embedding import embed_with, encoder_for
from tests.support.models import save_tiny_model

NOUNS = {"dog": "dog", "dogs": "dog", "cat": "cat", "cats": "cat", "bird": "bird", "oxen": "ox"}
SENTENCES = [["the", noun, "sees"] for noun in NOUNS] + [["see", "cats"], ["see", "the", "dog"]]
NUMBER = 7  # The dimension that the planted model keeps it in.


def run(model, dimensions, layer, sentences=SENTENCES, words=100, seed=0, device="cpu"):
    """An intervention on Number, with these sentences in each split. Returns it and the probe's examples."""
    spans = Spans.of_words(sentences * 3)
    forms = spans.forms
    split = np.repeat(np.arange(3, dtype=np.int8), len(forms) // 3)
    dataset = Dataset("x", None, "", spans, [NOUNS.get(form, form) for form in forms], [], split, [])
    singular = np.array([form == NOUNS.get(form) for form in forms], dtype=np.int64)
    nouns = [np.flatnonzero((split == part) & np.isin(forms, list(NOUNS))) for part in range(3)]
    task = Task("Number", ["Plur", "Sing"], *(LabelledSpans(words, singular[words]) for words in nouns))
    vectors = embed_with(model, sentences * 3, layers=[layer], device=device).at[Site(layer)]
    parts = zip(nouns, ("train", "dev", "test"), strict=True)
    splits = Splits(
        Classes(task.values), *(Examples(vectors, words, singular[words], name) for words, name in parts)
    )
    encoder, (counts, sums, _) = encoder_for(model, device=device), sums_by_value([splits.train])
    layout = Layout({Site(layer): splits.train.width}, encoder.namer)
    return intervene(encoder, layout, dataset, task, sums / counts, dimensions, words, seed), splits


def effects(intervention):
    return {(effect.change, effect.dimensions): effect for effect in intervention.effects}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A masked model that copies its input, and tells "dog" from "dogs" by one dimension alone."""
    folder = save_tiny_model(tmp_path_factory.mktemp("planted"), head="AutoModelForMaskedLM")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).requires_grad_(False)
    vocabulary = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    for name, weight in model.named_parameters():
        if "LayerNorm" not in name:
            weight.zero_()
    model.cls.predictions.transform.dense.weight.copy_(torch.eye(32))
    for form in ("dog", "dogs", "cat", "cats"):
        vector = model.bert.embeddings.word_embeddings.weight[vocabulary[form]]
        vector[0 if NOUNS[form] == "dog" else 1] = 1
        vector[NUMBER] = 0.5 if form == NOUNS[form] else -0.5
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_shifting_the_dimension_that_a_model_uses_changes_the_value(planted, layer):
    result, _ = run(planted, [NUMBER], layer)

    assert (result.model_kind, result.words) == ("masked", 6)
    assert result.skipped == {
        "not one sub-token": 1,
        "its lemma has no form of one sub-token with another value": 1,
    }
    shifted = effects(result)["shift", "selected"]
    assert (shifted.other_value, shifted.other_word, shifted.standard_error) == (1, 0, 0)
    assert effects(result)["shift", "random"].other_value < 0.4
    # The overall mean leans to the singular here, so erasing turns the three plurals.
    erased = effects(result)["erase", "selected"]
    assert (erased.other_value, erased.standard_error) == (0.5, pytest.approx(math.sqrt(0.25 / 5)))


def test_a_dimension_that_the_model_ignores_changes_nothing(planted):
    result = effects(run(planted, [20], 3)[0])
    for change in ("erase", "shift"):
        assert (result[change, "selected"].other_value, result[change, "selected"].other_word) == (0, 0)
    assert result["shift", "whole"].other_value == 1, "the positive control"


def test_another_lemma_counts_as_another_word(planted):
    sentences = [["dog"], ["dogs"]] * 3 + [["cat"], ["cats"]]
    erased = effects(run(planted, [0, 1], 3, sentences)[0])["erase", "selected"]
    assert (erased.other_value, erased.other_word) == (0, 0.25)


def test_words_that_the_model_gets_wrong_anyway_are_counted_and_not_used(planted):
    model = transformers.AutoModelForMaskedLM.from_pretrained(planted).requires_grad_(False)
    model.cls.predictions.bias[5] = 1000
    stubborn = save_tiny_model(f"{planted}-stubborn")
    model.save_pretrained(stubborn)
    result, _ = run(stubborn, [NUMBER], 3)
    assert (result.words, result.effects) == (0, [])
    assert result.skipped["the unchanged model predicts another word"] == 6


@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize(
    ("model_type", "blocks", "norm"), [("gpt2", "h", "ln_f"), ("llama", "layers", "norm")]
)
def test_a_causal_models_loss_matches_one_edit_at_a_time(model_type, blocks, norm, layer, tmp_path):
    folder = save_tiny_model(tmp_path, model_type, head="AutoModelForCausalLM", initializer_range=0.3)
    dimensions = [3, 17, 8]
    result, splits = run(folder, dimensions, layer)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    below = getattr(model.base_model, norm) if layer == 3 else getattr(model.base_model, blocks)[layer - 1]
    train = torch.tensor(splits.train.columns(dimensions)).float()
    plural, singular = (train[splits.train.labels == value].mean(0) for value in (0, 1))

    def bits(noun, change):
        tokens = torch.tensor([tokenizer(f"the {noun} sees")["input_ids"][:-1]])

        def hook(_module, _inputs, state):
            state[0, 2:-1, dimensions] = change(state[0, 2:-1, dimensions], noun)

        with below.register_forward_hook(hook):
            return -model(tokens).logits[0, -2].log_softmax(0)[tokens[0, -1]].item() / math.log(2)

    changes = {
        "erase": lambda word, _: train.mean(0),
        "shift": lambda word, noun: word + (plural - singular) * (1 if NOUNS[noun] == noun else -1),
    }
    assert (result.model_kind, result.words, result.skipped) == ("causal", 6, {"nothing follows it": 2})
    for name, change in changes.items():
        expected = [bits(noun, change) - bits(noun, lambda word, _: word) for noun in NOUNS]
        effect = effects(result)[name, "selected"]
        assert abs(effect.loss_change) > 1e-3
        assert effect.loss_change == pytest.approx(np.mean(expected), abs=1e-4)
        assert effect.standard_error == pytest.approx(np.std(expected, ddof=1) / math.sqrt(6), abs=1e-4)


def test_the_sample_has_the_size_asked_for_and_follows_the_seed(tmp_path):
    folder = save_tiny_model(tmp_path, "opt", head="AutoModelForCausalLM", ffn_dim=64)
    long = [*SENTENCES, ["the"] * 70 + ["dog"] + ["sees"] * 70]
    first, again, other = (run(folder, [1, 2], 2, long, words=4, seed=seed)[0] for seed in (0, 0, 1))
    assert first.words == 4
    assert first == again != other
    assert run(folder, [1, 2], 3, long)[0].words == 7


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("bart", {"encoder_ffn_dim": 8, "decoder_layers": 1}, "needs a masked or causal language model"),
        ("bert", {}, "lacks .* of the weights of a BertForMaskedLM"),
        ("albert", {"head": "AutoModelForMaskedLM"}, "only layer 3 can be changed"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(model_type, options, message, tmp_path):
    with pytest.raises(DimprobeError, match=message):
        run(save_tiny_model(tmp_path, model_type, **options), [0], 1)


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(planted):
    assert run(planted, [NUMBER], 2, device="cuda")[0] == run(planted, [NUMBER], 2)[0]
