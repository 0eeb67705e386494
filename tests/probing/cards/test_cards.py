"""Cards against plain hooks, plain algebra and planted truths."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import probing
from probing.card_maker import cards_on
from probing.data.inputs import Spans
from probing.encoders.encoder import Address, Site
from probing.encoders.hf.transformer import Transformer
from probing.errors import DimprobeError
from probing.progress import no_progress
from probing.schema.probe_request import ProbeSettings
from probing.stats.ranks import spearman, value_aurocs
from probing.studies.request import StudySettings
from tests.support.embedding import encoder_for
from tests.support.models import PYTHIA, random_sentences, save_tiny_model
from tests.support.planted import text_in, write_treebank, write_vectors

GPT2 = "openai-community/gpt2"
TEXTS = [
    "The food was  great,\nand cheap.",
    "Due to the lack of 猫 we left 🙂.",
    "שלום עולם",
    "the dog sees birds",
]
QUICK = {"quiet": True, "bootstrap": 0, "cards": True}
# By family: the blocks, the projection that takes the neurons, that which takes the heads, and the final norm.
PARTS = {
    "gpt2": ("h", "mlp.c_proj", "attn.c_proj", "ln_f"),
    "gpt_neox": ("layers", "mlp.dense_4h_to_h", "attention.dense", "final_layer_norm"),
    "llama": ("layers", "mlp.down_proj", "self_attn.o_proj", "norm"),
}


def hooked(model, path, ids, *, output=False):
    seen, module = [], model.base_model.get_submodule(path)
    with (
        module.register_forward_hook(lambda _, args, out: seen.append(out if output else args[0])),
        torch.no_grad(),
    ):
        model.base_model(torch.tensor([ids]))
    return seen[0][0]


def tiny_llama(folder, **shape):
    name = save_tiny_model(folder, "llama", head="AutoModelForCausalLM", tie_word_embeddings=False, **shape)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    model.model.norm.weight.uniform_(0.1, 3)
    model.save_pretrained(name, max_shard_size="20KB")
    return name


def logits_of(model, written):
    norm = model.base_model.get_submodule(PARTS[model.config.model_type][3])
    centred = written - written.mean() * isinstance(norm, torch.nn.LayerNorm)
    return model.get_output_embeddings().weight @ (norm.weight * centred)


def assert_vocabulary(card, logits, tokenizer):
    for entries, signed in ((card.promotes, logits), (card.suppresses, -logits)):
        tokens = signed[: len(tokenizer)].topk(10).indices.tolist()
        spellings = [tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in tokens]
        spellings += tokenizer.convert_ids_to_tokens(tokens)
        assert {entry.strip() for entry in entries} <= {each.strip().removeprefix("##") for each in spellings}


@pytest.mark.parametrize("name", [GPT2, PYTHIA, "llama"])
def test_activations_match_a_plain_hook_and_vocabulary_matches_plain_algebra(name, tmp_path):
    name = tiny_llama(tmp_path) if name == "llama" else name
    places = [(3, "mlp", 5), (2, "attention", 17), (2, "mlp", 40), (1, "residual", 9)]
    addresses = [Address(Site(layer, site), index, f"{layer}{site}") for layer, site, index in places]
    cards = cards_on(addresses, encoder_for(name), Spans.of_whole_texts(TEXTS), no_progress)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    blocks, mlp, attention, _ = PARTS[model.config.model_type]
    for card, (layer, site, index) in zip(cards, places, strict=True):
        path = (
            f"{blocks}.{layer}"
            if site == "residual"
            else f"{blocks}.{layer - 1}.{mlp if site == 'mlp' else attention}"
        )
        snippets = [*card.top, *card.middle, *card.bottom]
        assert sorted("".join(each.tokens) for each in snippets) == sorted(TEXTS)
        for snippet in snippets:
            ids = tokenizer("".join(snippet.tokens), add_special_tokens=False)["input_ids"]
            expected = hooked(model, path, [model.config.bos_token_id, *ids])[1:, index]
            assert snippet.activations == pytest.approx(expected.tolist(), rel=1e-3, abs=1e-4)
        assert max(card.top[0].activations) == max(max(each.activations) for each in snippets)

        if site == "residual":
            written = torch.eye(model.config.hidden_size)[index]
        else:
            weight = model.base_model.get_submodule(path).weight
            written = weight[index] if name == GPT2 else weight[:, index]
        assert_vocabulary(card, logits_of(model, written), tokenizer)


def test_vocabulary_is_listed_for_many_late_neurons_and_for_few_that_write_noise(tmp_path):
    def share_listed(name):
        addresses = [Address(Site(6, "mlp"), index, str(index)) for index in range(200)]
        return np.mean(
            [bool(promoted) for promoted, _ in encoder_for(name).lens(addresses, no_progress).vocabulary(10)]
        )

    model = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA)
    noise = torch.Generator().manual_seed(1)
    model.base_model.layers[5].mlp.dense_4h_to_h.weight.data.normal_(generator=noise)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(PYTHIA).save_pretrained(tmp_path)
    # The comparison with plain algebra is empty where nothing is listed, so it is made on these too.
    trained = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype="float32").requires_grad_(False)
    addresses = [Address(Site(6, "mlp"), index, str(index)) for index in range(50)]
    cards = cards_on(addresses, encoder_for(PYTHIA), Spans.of_whole_texts(TEXTS), no_progress)
    assert any(card.promotes for card in cards)
    for card, written in zip(cards, trained.base_model.layers[5].mlp.dense_4h_to_h.weight.T, strict=False):
        assert_vocabulary(
            card, logits_of(trained, written), transformers.AutoTokenizer.from_pretrained(PYTHIA)
        )
    assert share_listed(PYTHIA) > 0.1 > 0.02 > share_listed(str(tmp_path))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """Texts longer than an input. One neuron fires on "bird", which half of them have, late."""
    folder = tmp_path_factory.mktemp("zoo")
    name = save_tiny_model(
        folder, "gpt2", head="AutoModelForCausalLM", n_inner=16, activation_function="relu"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    bird, cats = transformers.AutoTokenizer.from_pretrained(name).convert_tokens_to_ids(["bird", "cats"])
    embeddings, mlp = model.transformer.wte.weight, model.transformer.h[0].mlp
    embeddings[bird, 0] = embeddings[cats, 1] = 1
    mlp.c_fc.weight[:, 7:9], mlp.c_fc.bias[7:9] = torch.eye(32)[:, :1], torch.tensor([-4.5, -4])
    mlp.c_proj.weight[7] = torch.eye(32)[1]
    model.save_pretrained(name)
    words = (
        np.random.default_rng(0)
        .choice(["the", "dog", "dogs", "cat", "sees", "see"], (120, 140))
        .astype(object)
    )
    words[::2, 110] = "bird"
    frame = pandas.DataFrame({"text": list(map(" ".join, words)), "label": ["winged", "plain"] * 60})
    frame.to_csv(folder / "zoo.csv", index=False)
    return {"data": folder / "zoo.csv", "model": name, "site": "mlp", "layers": 1, "k": 2, **QUICK}


def test_a_planted_neurons_card_shows_its_trigger_however_late_in_the_text(zoo, tmp_path):
    (tmp_path / "other.txt").write_text("dogs see\n\na bird sees cats\nthe cat\n")
    card = probing.run(**zoo, card_corpus=tmp_path / "other.txt").results[0].cards[0]

    (other,) = {"L1.mlp.7", "L1.mlp.8"} - {card.name}
    assert (card.serves, card.auroc, card.triggers, card.stand_ins[0].name) == ("winged", 1, ["bird"], other)
    assert (card.fires, card.token_fires) == (0.5, pytest.approx(1 / 280, rel=0.5))
    assert (len(card.top), {each.value for each in card.bottom}) == (5, {"plain"})
    for snippet in card.top:
        peak = int(np.argmax(snippet.activations))
        assert (snippet.tokens[peak], snippet.start + peak, snippet.value) == (" bird", 110, "winged")
        assert sum(snippet.activations) / 140 == pytest.approx(snippet.activation, rel=1e-4)
    assert ["".join(each.tokens) for each in card.elsewhere.top] == ["a bird sees cats"]
    assert card.elsewhere.token_fires == 1 / 8
    planted = Address(Site(1, "mlp"), 7, "L1.mlp.7")
    (alone,) = cards_on([planted], encoder_for(zoo["model"]), Spans.of_whole_texts(["bird"]), no_progress)
    assert alone.promotes[0] == " cats"


def test_a_repeat_needs_no_model_and_cards_made_later_are_the_same(zoo, tmp_path, monkeypatch):
    without = probing.run(**zoo | {"cards": False})
    assert all(card.brief for card in without.results[0].cards)
    later = list(probing.load(without.save(tmp_path)).cards())
    monkeypatch.setattr(Transformer, "_model", None)
    assert later == probing.run(**zoo).results[0].cards == list(without.cards())
    assert len(later) == 2


def test_later_cards_need_the_probed_data_or_other_text(zoo, tmp_path):
    frame = pandas.read_csv(zoo["data"])
    loaded = probing.load(probing.run(**zoo | {"data": frame, "cards": False}).save(tmp_path))
    with pytest.raises(DimprobeError, match="Give it as `dataset`, or give other text"):
        loaded.cards()
    with pytest.raises(DimprobeError, match="not the data that was probed"):
        loaded.cards(dataset=frame[1:])
    with pytest.raises(DimprobeError, match="no text"):
        loaded.cards([" "])
    assert loaded.cards(dataset=frame)[0].serves == "winged"
    unlabelled = loaded.cards(["the dog", "<b> bird"])
    assert (unlabelled[0].serves, unlabelled[0].triggers) == (None, ["bird"])
    assert "&lt;b&gt;" in unlabelled._repr_html_()
    assert "L1.mlp." in text_in(unlabelled.plot())
    assert (unlabelled.save(tmp_path / "cards") / "label-layer1.pdf").exists()


def test_a_masked_models_words_are_read_in_their_whole_sentences(tmp_path):
    name = save_tiny_model(tmp_path, head="AutoModelForMaskedLM")
    (result,) = probing.run(
        "sample", model=name, site="mlp", joint=True, attributes="Tense", k=22, **QUICK
    ).results
    assert [card.name for card in result.cards] == result.dimension_names[:20]
    assert [card.added for card in result.cards] == pytest.approx(np.diff(result.curves.nmi, prepend=0)[:20])
    for card in result.cards:
        assert len(card.highest) == 10
        assert card.top[0].activation > card.middle[0].activation > card.bottom[0].activation
        for snippet in (each for each in card.top if each.example[0]):
            assert np.mean(snippet.activations[slice(*snippet.example)]) == pytest.approx(
                snippet.activation, abs=1e-5
            )
    assert result.cards[0].top[0].rank == 1
    texts = {each.text for card in result.cards for each in (*card.top, *card.middle, *card.bottom)}
    assert len(texts) < 20 * 9 / 1.5, "cards share their texts"


def test_an_saes_features_are_encoded_token_by_token_and_link_to_neuronpedia(tmp_path):
    name = tiny_llama(tmp_path / "model", hidden_size=16)
    sae = shutil.copytree(
        Path(__file__).parents[1] / "encoders/references/saelens/standard", tmp_path / "sae"
    )
    config = json.loads((sae / "cfg.json").read_text())
    config["metadata"]["neuronpedia_id"] = "tiny/1-res"
    (sae / "cfg.json").write_text(json.dumps(config))
    texts = list(dict.fromkeys(map(" ".join, random_sentences(200))))
    frame = pandas.DataFrame({"text": texts, "label": ["dog" in text for text in texts]})
    outcome = probing.run(frame, model=name, sae=sae, k=2, **QUICK)

    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    weights = load_file(sae / "sae_weights.safetensors")
    card, feature = outcome.results[0].cards[0], outcome.results[0].dimensions[0]
    states = hooked(model, "layers.1", tokenizer("".join(card.top[0].tokens))["input_ids"], output=True)[1:-1]
    expected = ((states - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu()[:, feature]
    assert card.top[0].activations == pytest.approx(expected.tolist(), abs=1e-5)
    assert_vocabulary(card, logits_of(model, weights["W_dec"][feature]), tokenizer)
    assert f'<a href="https://www.neuronpedia.org/tiny/1-res/{feature}"' in outcome.cards()._repr_html_()


def test_a_numbers_card_has_a_correlation_and_a_spread_by_range(zoo):
    counts = np.arange(120) % 30
    frame = pandas.DataFrame(
        {
            "text": [f"{'bird ' * n}{'dog ' * (30 - n)}{100 + row}" for row, n in enumerate(counts)],
            "label": -counts,
        }
    )
    outcome = probing.run(**zoo | {"data": frame}, label_type="number")
    (result,), card = outcome.results, outcome.cards()[0]
    assert (card.serves, card.auroc, card.top[0].value) == (None, None, "-29")
    assert card.correlation == pytest.approx(-1, abs=0.02)
    assert list(card.by_value) == [each.name for each in result.ranges]
    assert "falls with the label" in outcome._repr_html_()


def test_a_conversations_card_peaks_in_the_turns_that_were_pooled(zoo, tmp_path):
    model = shutil.copytree(zoo["model"], tmp_path / "chat")
    template = "{% for m in messages %}[CLS] {{ m.content }} [SEP] {% endfor %}{{ '[CLS]' if add_generation_prompt }}"
    (model / "chat_template.jinja").write_text(template)
    chats = [
        [{"role": "user", "content": f"bird {number}"}, {"role": "assistant", "content": f"the {word} sees"}]
        for number, word in enumerate(["bird", "dog"] * 40)
    ]
    frame = pandas.DataFrame({"messages": chats, "label": ["winged", "plain"] * 40})
    outcome = probing.run(**zoo | {"data": frame, "model": model}, tokens="assistant")
    card = outcome.cards(["a bird", "cats"])[0]
    reply = slice(*card.top[0].example)
    assert "".join(card.top[0].tokens[reply]).split()[:3] == ["the", "bird", "sees"]
    assert np.mean(card.top[0].activations[reply]) == pytest.approx(card.top[0].activation, rel=1e-4)
    assert "a bird" in "".join(card.elsewhere.top[0].tokens)


def test_static_vectors_get_what_applies_to_them(tmp_path):
    model = write_vectors(
        tmp_path / "words.vec", write_treebank(tmp_path / "bank", {"Number": ["Plur", "Sing"]})
    )
    request = {"data": tmp_path / "bank", "model": model, "min_types": 5, "k": 2, **QUICK}
    card = probing.run(**request).results[0].cards[0]
    assert (card.top[0].tokens[1], card.promotes, card.fires) == (card.highest[0].form, [], None)
    assert card.auroc > 0.9
    with pytest.raises(DimprobeError, match="Only a Hugging Face model has sub-tokens"):
        probing.run(**request, card_corpus=model)


def test_a_dimensions_own_scores_match_scikit_learn_and_scipy_with_ties():
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=200)
    activations = (generator.normal(size=200) + labels).round().clip(0)
    expected = {value: roc_auc_score(labels == label, activations) for label, value in enumerate("abc")}
    assert value_aurocs(activations, labels, "abcd") == pytest.approx(expected)
    assert spearman(activations, labels) == pytest.approx(spearmanr(activations, labels).statistic)


def test_the_preset_asks_for_cards_except_in_a_study():
    request = {"preset": "neurons"}
    assert ProbeSettings(dataset="sample", **request).cards
    studies = (StudySettings(datasets=["sample"], **request, **more) for more in ({}, {"cards": True}))
    assert [study.members()[0].cards for study in studies] == [False, True]
