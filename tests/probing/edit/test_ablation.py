"""Ablation, against plain hooks and against a model whose mechanism is known."""

import re

import numpy as np
import pandas
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy

import probing
from probing import DimprobeError
from probing.data.inputs import Spans
from probing.edit.loss import passages_of
from probing.operations.context import Context
from probing.progress import no_progress
from tests.support.chat import labelled_texts, save_chat_model, save_sae
from tests.support.circuit import UNUSED, USED, agreement_pairs, save_circuit
from tests.support.models import PYTHIA, save_tiny_model

TABLE = labelled_texts().drop_duplicates("text")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("ablation"))


def ablate(data=TABLE, **options):
    return probing.ablate(data, quiet=True, **{"k": 3} | options)


@pytest.mark.parametrize("to", ["others", "zero", "mean"])
def test_losses_and_estimates_are_those_of_a_plain_hook(tiny, to):
    (result,) = ablate(model=tiny, values="cat", to=to).results
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    learnt, test = TABLE[TABLE.split != "test"], TABLE[TABLE.split == "test"]
    source = learnt[learnt.label != "cat"] if to == "others" else learnt
    means = probing.activations(list(source.text), model=tiny, pooling="none", quiet=True).array.mean(0) * (
        to != "zero"
    )

    def loss(texts, names=(), share=1.0):
        def hook(block, state):
            state = state.clone()
            for index in (int(name.split(".")[2]) for name in names if name.startswith(f"L{block + 1}.")):
                state[:, 1:, index] += share * (float(means[64 * block + index]) - state[:, 1:, index])
            return state

        handles = [
            each.mlp.down_proj.register_forward_pre_hook(lambda _, args, block=block: hook(block, args[0]))
            for block, each in enumerate(model.model.layers)
        ]
        inputs = [torch.tensor([0, *tokenizer.encode(text)]) for text in texts]
        with torch.no_grad():
            logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in inputs]).double()
        for handle in handles:
            handle.remove()
        return float(cross_entropy(logits, torch.cat([ids[1:] for ids in inputs])))

    own, others = test.text[test.label == "cat"], test.text[test.label != "cat"]
    assert list(result.rankings) == ["effect", "probe", "random"]
    for ranking in result.rankings.values():
        for count in (1, 3):
            names = ranking.dimension_names[:count]
            assert ranking.loss_change[count - 1] == pytest.approx(loss(own, names) - loss(own), abs=1e-4)
            assert ranking.other_loss_change[count - 1] == pytest.approx(
                loss(others, names) - loss(others), abs=1e-4
            )
    effect, seen = result.rankings["effect"], learnt.text[learnt.label == "cat"]
    slope = (
        loss(seen, effect.dimension_names[:1], 0.01) - loss(seen, effect.dimension_names[:1], -0.01)
    ) / 0.02
    assert effect.estimates[0] == pytest.approx(slope, rel=0.02)


def test_a_planted_neuron_is_found_beside_a_decoy_that_reads_as_well_and_feeds_nothing(tmp_path):
    pairs = agreement_pairs()
    table = pandas.DataFrame({"text": pairs.prefix + " " + pairs.answer, "label": pairs.answer})
    decoys = [f"L2.mlp.{index}" for index in UNUSED]
    model = save_circuit(tmp_path)
    for result in ablate(table, model=model, dimensions=decoys).results:
        effect, given = result.rankings["effect"], result.rankings["given"]
        assert effect.dimension_names == [f"L2.mlp.{index}" for index in USED[:2]]
        assert effect.loss_change[-1] > 0.05
        assert given.loss_change == [0, 0]
        assert abs(given.aurocs[0] - 0.5) >= abs(effect.aurocs[0] - 0.5) - 0.02
        assert result.hurt == sorted(result.hurt, key=lambda each: -each.loss_change)


def test_pythias_german_neuron_comes_first(test_data):
    rows = pandas.read_csv(test_data / "labelled/sib200-languages/languages.csv").groupby("language").head(30)
    (result,) = ablate(rows, model=PYTHIA, values="German", dimensions="L3N669").results
    assert (
        result.rankings["effect"].dimension_names
        == result.rankings["given"].dimension_names
        == ["L4.mlp.669"]
    )
    assert result.rankings["given"].loss_change[0] > 0.15 > 2 * result.rankings["given"].other_loss_change[0]
    assert result.cards[0].in_papers == "L3N669"


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"unit": "head"}, r"L\d\.head\d"),
        ({"site": "residual", "layers": [1, 3]}, r"L[13]\.residual\.\d+"),
        ({"chat": True}, r"L\d\.mlp\.\d+"),
        ({"data": "sample", "attributes": "Tense", "examples": 12}, r"L\d\.mlp\.\d+"),
        ({"data": TABLE.assign(label=np.arange(len(TABLE)) + 0.5), "values": "high"}, r"L\d\.mlp\.\d+"),
    ],
    ids=["heads", "the residual", "chats", "words", "numbers"],
)
def test_it_takes_what_run_takes(tiny, tmp_path, options, first):
    outcome = ablate(model=tiny, **options)
    effect = outcome.results[0].rankings["effect"]
    assert re.fullmatch(first, effect.dimension_names[0])
    assert effect.estimates[0] > 0 != effect.loss_change[0]
    assert probing.load(outcome.save(tmp_path)).results == outcome.results
    assert effect.dimension_names[0] in (tmp_path / "report.html").read_text()


def test_a_word_is_changed_alone_and_scored_on_what_follows(tiny):
    model = Context().open(tiny).language_model(no_progress)
    (passage,) = passages_of(model, Spans.of_words([["the", "dog", "sees", "cat"]]), [1], "mean")
    assert model.tokenizer.decode([passage.tokens[at] for at in passage.changed]) == " dog"
    assert model.tokenizer.decode(passage.targets) == " sees cat"


def test_a_masked_model_is_scored_on_what_is_masked(tmp_path):
    name = save_tiny_model(tmp_path, head="AutoModelForMaskedLM", initializer_range=0.3)
    model = Context().open(name).language_model(no_progress)
    (passage,) = passages_of(model, Spans.of_words([["the", "dog", "sees"]]), [1], "mean")
    assert model.tokenizer.decode(passage.tokens) == "[CLS] the [MASK] sees [SEP]"
    assert (passage.changed, passage.scored, model.tokenizer.decode(passage.targets)) == ([2], [2], "dog")
    assert ablate(model=name, values="dog").results[0].rankings["effect"].loss_change[0] != 0


def test_an_saes_features_are_ablated_through_its_decoder(tiny, tmp_path):
    (result,) = ablate(model=tiny, sae=save_sae(tmp_path), values="cat").results
    effect = result.rankings["effect"]
    assert effect.dimension_names[0].startswith("L1.sae.")
    assert effect.estimates[0] > 0 != effect.loss_change[0]


def test_a_stored_probe_gives_its_model_its_site_and_its_dimensions(tiny):
    probe = probing.run(TABLE, model=tiny, site="mlp", layers=2, k=3, quiet=True)
    (result,) = ablate(from_result=probe, values="cat").results
    assert result.rankings["probe"].dimension_names == probe.results[0].dimension_names
    assert result.rankings["effect"].dimension_names[0].startswith("L2.")


def test_named_neurons_need_no_labels(tiny):
    outcome = ablate(list(TABLE.text), model=tiny, dimensions=["L0N3", "blocks.2.mlp.hook_post.7"])
    given = outcome.results[0].rankings["given"]
    assert (given.dimension_names, given.other_loss_change) == (["L1.mlp.3", "L3.mlp.7"], None)
    assert outcome.plot()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"values": "fox"}, "The values are bird, cat, dog"),
        ({"dimensions": "L9.mlp.1"}, "L1.mlp.0 to L3.mlp.63"),
        ({"dimensions": "neuron 7"}, "as L4.mlp.669"),
        ({"dimensions": ["L1.mlp.0", "L0N0"]}, "list each once"),
        ({"model": None}, "give a model"),
    ],
)
def test_a_bad_request_is_refused(tiny, options, cause):
    with pytest.raises(DimprobeError, match=cause):
        ablate(**{"model": tiny} | options)


def test_activations_and_cards_take_names_alone(tiny):
    texts = list(TABLE.text[:9])
    pooled, tokens = (
        probing.activations(texts, model=tiny, dimensions=["L1N5", "L3.mlp.2"], pooling=pooling, quiet=True)
        for pooling in ("mean", "none")
    )
    assert pooled.names == tokens.names == ["L2.mlp.5", "L3.mlp.2"]
    assert tokens.examples.groupby("text").token.sum().tolist() == texts
    np.testing.assert_allclose(
        pandas.DataFrame(tokens.array).groupby(tokens.examples.text).mean(), pooled.array, atol=1e-5
    )
    (card,) = probing.cards("L1N5", model=tiny, card_corpus=texts, quiet=True)
    assert card.top[0].activation == pytest.approx(tokens.array[:, 0].max(), abs=1e-5)
    assert "assorted" in probing.cards("L1N5", model=tiny, quiet=True).notes[0]


def test_a_result_says_where_any_neuron_ranks_by_itself(tiny):
    probe = probing.run(TABLE, model=tiny, k=2, quiet=True)
    (card,) = probe.cards(dimensions="L1N5", quiet=True)
    train = TABLE[TABLE.split == "train"]
    neurons = probing.activations(list(train.text), model=tiny, quiet=True).array
    strengths = [abs(roc_auc_score(train.label == card.serves, column) - 0.5) for column in neurons.T]
    assert card.rank[1] == 192
    assert (
        sum(each > strengths[69] + 1e-9 for each in strengths)
        < card.rank[0]
        <= sum(each > strengths[69] - 1e-9 for each in strengths)
    )
