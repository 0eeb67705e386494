import pytest
import torch
from torch.testing import assert_close

from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.card import Blueprint, Sentence, Vocabulary
from probing.tagger.network import Tagger

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
NOUN, VERB = {"UPOS": "NOUN", "Case": "Nom"}, {"UPOS": "VERB", "Tense": "Past"}
SENTENCES = [
    Sentence(["ran"], [VERB]),
    Sentence(["dogs", "barked", "cats", "ran", "dogs"], [NOUN, VERB, NOUN, VERB, NOUN]),
    Sentence(["rats", "danced"], [NOUN, VERB]),
]


def random_tagger(device="cpu", **design):
    torch.manual_seed(0)
    vocabulary = Vocabulary.of({"aa": SENTENCES, "bb": SENTENCES})
    design = TaggerDesign(lstm_width=6, character_width=4, **design)
    tagger = Tagger(Blueprint(design=design, vocabulary=vocabulary))
    for parameter in tagger.head.parameters():
        torch.nn.init.normal_(parameter)
    return tagger.to(device, torch.float64)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["factor_graph", "baseline"])
def test_longer_sentences_in_the_batch_change_nothing(architecture, device):
    tagger = random_tagger(device, architecture=architecture)
    alone = [word for sentence in SENTENCES for word in tagger.predict([sentence], "bb")]
    for word, expected in zip(tagger.predict(SENTENCES, "bb"), alone, strict=True):
        assert word.bundle == expected.bundle
        assert word.confidence == pytest.approx(expected.confidence, abs=1e-10)
    losses = [tagger.loss([sentence], "bb") * len(sentence.forms) for sentence in SENTENCES]
    assert_close(tagger.loss(SENTENCES, "bb") * 8, sum(losses))


def test_states_are_those_of_plain_lstms_run_on_one_word_and_one_sentence():
    tagger = random_tagger().eval()
    encoder, alphabet = tagger.encoder, tagger.blueprint.vocabulary.characters

    def spell(form):
        steps, _ = encoder.character_lstm(
            encoder.characters(torch.tensor([alphabet.find(c) + 1 for c in form]))
        )
        return torch.cat([steps[-1, :6], steps[0, 6:]])

    expected = [torch.stack([spell(form) for form in SENTENCES[1].forms])]
    for lstm in encoder.word_lstms:
        expected.append(lstm(expected[-1])[0])
    assert_close([layer[1:6] for layer in encoder.states(SENTENCES)], expected)


def test_the_gradient_reaches_the_encoder_and_only_its_own_language():
    tagger = random_tagger()
    tagger.loss(SENTENCES, "bb").backward()
    untouched = {
        name for name, weights in tagger.named_parameters() if weights.grad is None or not weights.grad.any()
    }
    assert untouched == {"head.unary.0.weight", "head.unary.0.bias", "head.language_tables.0"}
    assert_close(tagger.head.shared_tables.grad, tagger.head.language_tables[1].grad)


@pytest.mark.parametrize("pairwise", [False, True])
@pytest.mark.parametrize("transitions", [False, True])
def test_switches_turn_factors_off(pairwise, transitions):
    tagger = random_tagger(pairwise=pairwise, transitions=transitions)
    loss = tagger.loss(SENTENCES, "aa")
    (gradient,) = torch.autograd.grad(loss, tagger.head.shared_tables, materialize_grads=True)
    assert [bool(matrix.any()) for matrix in gradient] == [pairwise, transitions]


def test_prediction_turns_dropout_off():
    tagger = random_tagger(dropout=0.5)
    assert tagger.train().loss(SENTENCES, "aa") != tagger.loss(SENTENCES, "aa")
    assert tagger.train().predict(SENTENCES, "aa") == tagger.train().predict(SENTENCES, "aa")


def test_the_baseline_s_confidence_sums_over_bundles():
    other = {"UPOS": "NOUN", "Case": "Acc"}
    vocabulary = Vocabulary.of({"aa": [Sentence(["a", "a", "a"], [other, NOUN, VERB])]})
    tagger = Tagger(
        Blueprint(design=TaggerDesign(architecture="baseline", lstm_width=2), vocabulary=vocabulary)
    )
    assert vocabulary.bundles == [other, NOUN, VERB]
    tagger.head.output.weight.data.zero_()
    tagger.head.output.bias.data = torch.tensor([0.25, 0.4, 0.35]).log()
    (word,) = tagger.predict([Sentence(["a"])], "aa")
    assert word.bundle == NOUN
    assert word.confidence == pytest.approx({"UPOS": 0.65, "Case": 0.4})


def test_unseen_characters_and_odd_words_are_tagged():
    forms = ["犬", "🐕‍🦺", "", "dog" * 5000]
    assert len(random_tagger().predict([Sentence(forms), Sentence([])], "aa")) == len(forms)
