import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from safetensors.torch import load_file

import probing
from probing.edit.pairs import Pair
from probing.edit.prompts import Prompter
from probing.edit.reruns import Editable, PatchedBatch
from probing.encoders.encoder import Site
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.progress import no_progress
from tests.support.chat import save_chat_model
from tests.support.circuit import COLUMNS, UNUSED, USED, agreement_pairs, save_circuit
from tests.support.embedding import encoder_for
from tests.support.models import PYTHIA, save_tiny_model

LENS = json.loads(Path(__file__).with_name("lens_patching.json").read_text())
SAES = Path(__file__).parents[1] / "encoders/references"


def patch(pairs, model, **fields):
    return probing.patch(pairs, model=model, quiet=True, **{"k": 4, "bootstrap": 50} | fields)


@pytest.fixture(scope="module")
def circuit(tmp_path_factory):
    return save_circuit(tmp_path_factory.mktemp("circuit"))


def test_a_planted_circuit_is_found_exactly(circuit):
    outcome = patch(agreement_pairs(), circuit, site="mlp", layers=[2])
    (result,) = outcome.results
    effect, loudest, chance = (result.rankings[name] for name in ("effect", "mean_difference", "random"))

    assert (outcome.train_pairs, result.pairs, result.wrong, result.warnings) == (48, 12, 0, [])
    assert effect.dimensions[:3] == USED
    assert effect.dimension_names[0] == "L2.mlp.11"
    assert effect.recovery == pytest.approx([3 / 6, 5 / 6, 1, 1], abs=0.02)
    assert (effect.flipped[1], result.whole.flipped, result.whole.recovery) == (
        1,
        1,
        pytest.approx(1, abs=0.01),
    )
    assert effect.recovery_intervals[0][0] < effect.recovery[0] < effect.recovery_intervals[0][1]
    # What is encoded need not be used.
    assert sorted(loudest.dimensions[:2]) == UNUSED
    assert (loudest.recovery[1], loudest.flipped[1]) == (pytest.approx(0, abs=1e-5), 0)
    assert loudest.nmi[1] > 0.9
    assert chance.recovery[-1] == pytest.approx(0, abs=1e-5)


def test_the_probe_stays_on_the_cpu_if_the_request_says_so(circuit, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    (result,) = patch(agreement_pairs(), circuit, site="mlp", layers=[2], k=1, device="cpu").results
    assert ("probe" in result.rankings, result.warnings) == (True, [])


@pytest.mark.parametrize("instructions", ["avx2", "amx_bf16"])
def test_bfloat16_on_a_cpu_without_it_warns(circuit, monkeypatch, caplog, instructions):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {instructions: True})
    outcome = patch(agreement_pairs(), circuit, layers=[2], k=1, precision="bfloat16", device="cpu")
    for said in (caplog.text, " ".join(outcome.notes)):
        assert ("no bfloat16 instructions" in said) == (instructions == "avx2")


def test_the_advice_for_two_sets_in_a_folder_names_only_options_of_patching(circuit, tmp_path):
    for name in ("a_train", "a_dev", "a_test", "b_train", "b_dev", "b_test"):
        agreement_pairs().to_csv(tmp_path / f"{name}.csv")
    with pytest.raises(DimprobeError, match=r"These are 2 datasets\. Give each a folder of its own\.$"):
        patch(tmp_path, circuit)


def test_the_map_shows_where_to_look_and_a_weak_site_is_called_weak(circuit, tmp_path):
    outcome = patch(agreement_pairs(), circuit, site="mlp", layers="all", k=1)
    assert list(outcome.example.values())[1] == "the"
    cells = [list(result.by_position.values()) for result in outcome.results]
    np.testing.assert_allclose(cells, [[0, 0, 0], [0, 0, 1], [0, 0, 0]], atol=0.01)
    assert [any("to mean anything" in text for text in each.warnings) for each in outcome.results] == [
        True,
        False,
        True,
    ]
    report = (outcome.save(tmp_path) / "report.html").read_text()
    assert (report.count("<img"), report.count("to mean anything")) == (4, 2)
    assert len(pandas.read_csv(tmp_path / "curves.csv")) == len(outcome.to_dataframe()) == 15


@pytest.mark.parametrize("site", ["mlp", "residual", "attention"])
def test_pythia_agrees_with_transformer_lens(site):
    pairs = {
        split: pandas.DataFrame([row.split("|") for row in rows], columns=COLUMNS)
        for split, rows in LENS["pairs"].items()
    }
    (result,) = patch(pairs, PYTHIA, site=site, layers=[5], k=5).results
    effect = result.rankings["effect"]
    assert effect.dimensions == LENS[site]["dimensions"]
    assert [*effect.recovery, result.whole.recovery] == pytest.approx(LENS[site]["recovery"], abs=1e-3)
    assert [*effect.flipped, result.whole.flipped] == LENS[site]["flipped"]


def test_ten_of_pythias_neurons_make_its_verbs_agree(test_data):
    train, test = (test_data / f"pairs/agreement/simple_{split}.json" for split in ("train", "test"))
    outcome = patch(train, PYTHIA, test_file=test, site="mlp", layers=[5], k=10)
    (result,) = outcome.results
    assert (result.pairs, outcome.skipped, outcome.classes) == (120, {}, ["plural", "singular"])
    assert result.rankings["effect"].recovery[9] >= 0.6
    assert abs(result.rankings["random"].recovery[9]) < 0.05


@pytest.mark.parametrize("model", [PYTHIA, "google-bert/bert-base-multilingual-cased"])
def test_blimp_runs_by_ablation(test_data, model):
    pairs = pandas.read_json(test_data / "pairs/blimp/anaphor_gender_agreement.jsonl", lines=True, nrows=50)
    outcome = patch(pairs, model, k=2)
    assert (outcome.method, outcome.position) == ("ablation", "last" if model == PYTHIA else "all")
    assert outcome.results[0].whole.flipped > outcome.results[0].rankings["random"].flipped[-1]


class ByHand:
    """One input at a time, with a hook of its own, through the whole model."""

    def __init__(self, folder, head, path):
        self.model = getattr(transformers, head).from_pretrained(folder).requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.module = self.model.get_submodule(path)
        self.masked = head == "AutoModelForMaskedLM"

    def run(self, prefix, answer, edit=None):
        """The answer's log-probability, and the state at the last position."""
        before, ids = (self.tokenizer(text)["input_ids"][:-1] for text in (prefix, answer))
        ids, last = ids[1:], len(before) - (not self.masked)
        tokens = before + ([4] * len(ids) + [3] if self.masked else ids)
        seen = []

        def hook(_module, _inputs, output):
            state = output.view(len(tokens), -1)
            seen.append(state[last].clone())
            state[last] = edit(state[last]) if edit else state[last]

        with self.module.register_forward_hook(hook):
            scores = self.model(torch.tensor([tokens])).logits[0].log_softmax(1)
        return sum(scores[at, token].item() for at, token in enumerate(ids, last)), seen[0]

    def d(self, prefix, pair, mix=None):
        """`mix` makes a state from its own and the other prefix's."""
        good, bad = (
            self.run(prefix, answer, mix and partial(mix, other=self.run(pair[1], answer)[1]))[0]
            for answer in pair[2:]
        )
        return good - bad

    def agreeable(self):
        """Prefixes and answers of unequal lengths, each way round that this random model happens to prefer."""
        prefixes = [
            ("the dog", "the dogs"),
            ("the ox", "the cats"),
            ("a cat", "the lynx"),
            ("see the bird", "birds"),
        ]
        pairs = [
            (*both, *answers)
            for both in prefixes
            for answers in [("sees", "see"), ("ran", "see"), ("go", "is")]
        ]
        return [
            pair if self.d(pair[0], pair) > self.d(pair[1], pair) else (*pair[:2], *pair[:1:-1])
            for pair in pairs
        ]

    def recovery(self, pairs, mix):
        clean, other, patched = np.mean(
            [[self.d(p[0], p), self.d(p[1], p), self.d(p[0], p, mix)] for p in pairs], 0
        )
        return (clean - patched) / (clean - other)


def both_splits(pairs, columns=COLUMNS):
    return dict.fromkeys(("train", "test"), pandas.DataFrame(pairs, columns=columns))


def taking(dimensions, width):
    return lambda own, other: torch.where(
        torch.isin(torch.arange(width), torch.tensor(dimensions)), other, own
    )


@pytest.mark.parametrize(
    ("family", "site", "layer", "path"),
    [
        ("gpt2", "mlp", 2, "transformer.h.1.mlp.act"),
        ("gpt_neox", "residual", 3, "gpt_neox.final_layer_norm"),
        ("llama", "residual", 1, "model.layers.0"),
        ("gemma2", "module:layers.*.mlp", 2, "model.layers.1.mlp"),
        ("opt", "mlp", 2, "model.decoder.layers.1.activation_fn"),
        ("bert", "mlp", 2, "bert.encoder.layer.1.intermediate"),
    ],
)
def test_patching_is_what_a_hook_does_one_input_at_a_time(family, site, layer, path, tmp_path):
    head = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
    options = {"opt": {"ffn_dim": 64, "init_std": 0.3}, "gemma2": {"num_key_value_heads": 2, "head_dim": 16}}
    folder = save_tiny_model(tmp_path, family, head=head, initializer_range=0.3, **options.get(family, {}))
    by_hand = ByHand(folder, head, path)
    pairs = by_hand.agreeable()
    (result,) = patch(both_splits(pairs), folder, site=site, layers=[layer]).results
    effect = result.rankings["effect"]

    assert effect.recovery[-1] == pytest.approx(
        by_hand.recovery(pairs, taking(effect.dimensions, result.width)), abs=1e-3
    )
    assert result.whole.recovery == pytest.approx(by_hand.recovery(pairs, lambda _, other: other), abs=1e-3)
    assert effect.recovery[-1] > 0.02
    editable = Editable(encoder_for(folder).language_model(no_progress), [Site(layer, site)])
    assert editable.below, "what lies below the site is run once"
    assert editable.narrows
    assert editable.caches == (family != "bert")


def test_an_sae_moves_the_state_by_the_decoded_difference(tmp_path):
    head = "AutoModelForCausalLM"
    folder = save_tiny_model(tmp_path, "gpt_neox", head=head, hidden_size=16, initializer_range=0.5)
    by_hand = ByHand(folder, head, "gpt_neox.layers.1")
    weights = load_file(SAES / "saelens/standard/sae_weights.safetensors")
    pairs = by_hand.agreeable()
    (result,) = patch(both_splits(pairs), folder, sae=SAES / "saelens/standard").results
    effect = result.rankings["effect"]

    def swap(own, other):
        mine, theirs = (
            ((x - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu() for x in (own, other)
        )
        return own + (theirs - mine)[effect.dimensions] @ weights["W_dec"][effect.dimensions]

    assert (result.width, result.layer, effect.dimension_names[0][:7]) == (32, 2, "L2.sae.")
    assert effect.recovery[-1] == pytest.approx(by_hand.recovery(pairs, swap), abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@pytest.mark.parametrize("position", ["all", "differing"])
def test_the_whole_embedding_of_what_differs_recovers_everything(family, position, tmp_path):
    head = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
    folder = save_tiny_model(tmp_path, family, head=head, initializer_range=0.3)
    by_hand = ByHand(folder, head, "")
    by_hand.module = by_hand.model.get_input_embeddings()
    pairs = [
        (f"the {noun} by a cat", f"the {noun}s by a cat", "go", verb)
        for noun in ("dog", "bird", "cat")
        for verb in ("see", "ran")
    ]
    pairs = [p if by_hand.d(p[0], p) > by_hand.d(p[1], p) else (*p[:2], *p[:1:-1]) for p in pairs]
    everywhere, last = (
        patch(both_splits(pairs), folder, layers=[0], position=each, k=1).results[0]
        for each in (position, "last")
    )
    assert (everywhere.whole.recovery, last.whole.recovery) == pytest.approx((1, 0), abs=1e-3)


def test_ablation_sets_the_mean_of_the_training_pairs(circuit):
    pairs = agreement_pairs().drop(columns="other_prefix")
    sentences = pandas.DataFrame(
        {"good": pairs.prefix + " " + pairs.answer, "bad": pairs.prefix + " " + pairs.other_answer}
    )
    singular = pairs[pairs.answer == "sees"]
    balanced, as_sentences, lopsided = (
        patch({"train": train, "test": test}, circuit, site="mlp", layers=[2], position="last").results[0]
        for train, test in (
            (pairs, singular),
            (sentences, sentences[pairs.answer == "sees"]),
            (singular, singular),
        )
    )
    assert balanced.rankings["effect"].dimensions[:3] == USED
    assert [each.whole.recovery for each in (balanced, as_sentences, lopsided)] == pytest.approx(
        [1, 1, 0], abs=0.1
    )
    assert (list(balanced.rankings), list(as_sentences.rankings)) == (
        ["effect", "probe", "mean_difference", "random"],
        ["effect", "random"],
    )


def test_pairs_that_are_unusable_or_wrong_are_counted(circuit):
    odd = [
        ("the dog", "the dogs", "see", "sees"),
        ("the dog", "The Dog", "sees", "see"),
        ("the dog", "the dogs", "sees", "Sees"),
        ("the dog", "the dogs", "ж", "see"),
        ("the dog", "the dogs", "", "see"),
        ("the " * 70 + "dog", "the dogs", "sees", "see"),
    ]
    test = pandas.concat([agreement_pairs(), pandas.DataFrame(odd, columns=COLUMNS)])
    outcome = patch({"train": agreement_pairs(), "test": test}, circuit, k=1)
    assert (outcome.results[0].pairs, outcome.results[0].wrong) == (61, 1)
    assert outcome.skipped == dict.fromkeys(
        [
            "a cell is empty",
            "the model reads both prefixes alike",
            "the model reads both answers alike",
            "an answer holds the model's unknown token",
            "too long for the model",
        ],
        1,
    )
    assert any("also among the training pairs" in note for note in outcome.notes)


def test_a_model_in_memory_is_patched_alike_and_left_as_it_was(circuit):
    model = transformers.AutoModelForCausalLM.from_pretrained(circuit).train()
    held = patch(
        agreement_pairs(),
        model,
        tokenizer=transformers.AutoTokenizer.from_pretrained(circuit),
        site="mlp",
        layers=[2],
    )
    assert held.results == patch(agreement_pairs(), circuit, site="mlp", layers=[2]).results
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert "mean_difference" in repr(held)
    assert "<img" in held._repr_html_()


def test_a_stored_probe_gives_its_ranking_only_at_its_own_place(circuit, tmp_path):
    texts = agreement_pairs()[["prefix", "answer"]].set_axis(["text", "label"], axis=1)
    stored = probing.run(texts, model=circuit, site="mlp", layers=[2], pooling="last", k=3, quiet=True)
    (result,) = patch(agreement_pairs(), circuit, from_result=stored.save(tmp_path)).results
    assert (result.layer, result.site, result.rankings["probe"].dimensions) == (
        2,
        "mlp",
        stored.results[0].dimensions,
    )
    for elsewhere in ({"site": "residual"}, {"layers": [1]}):
        with pytest.raises(DimprobeError, match="that were probed"):
            patch(agreement_pairs(), circuit, from_result=tmp_path, **elsewhere)


@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        (
            lambda pairs: pairs.rename(columns={"answer": "other_answer", "other_answer": "answer"}),
            {},
            "not swapped",
        ),
        (lambda pairs: pairs.drop(columns="other_prefix"), {"position": "differing"}, "no sub-tokens differ"),
        (
            lambda pairs: pairs.assign(answer="see", other_answer="see"),
            {},
            r"0 test pairs. Left out \(the model reads both answers alike\): 60",
        ),
        (lambda pairs: pairs, {"layers": [9]}, "has no layer 9"),
        (lambda pairs: pairs, {"sae": SAES / "sparsify/layers.2.mlp"}, "is a transcoder"),
    ],
)
def test_what_cannot_be_answered_is_refused(circuit, change, fields, message):
    with pytest.raises(DimprobeError, match=message):
        patch(change(agreement_pairs()), circuit, **fields)


def test_a_model_that_predicts_no_words_is_refused(tmp_path):
    with pytest.raises(DimprobeError, match="masked or causal"):
        patch(agreement_pairs(), save_tiny_model(tmp_path, "t5", d_kv=8, d_ff=8))


@pytest.mark.cuda
def test_cuda_finds_the_same_circuit(circuit):
    (result,) = patch(agreement_pairs(), circuit, site="mlp", layers=[2], device="cuda").results
    assert result.rankings["effect"].dimensions[:3] == USED


def test_a_batch_that_runs_out_of_memory_while_it_is_patched_comes_again_in_halves(tmp_path, monkeypatch):
    patch = partial(
        probing.patch,
        agreement_pairs(),
        model=save_circuit(tmp_path),
        site="mlp",
        layers=[2],
        k=3,
        quiet=True,
    )
    expected, effects = patch().results[0].rankings["effect"], PatchedBatch.effects

    def scarce(batch):
        if len(batch.trials) > 5:
            raise torch.OutOfMemoryError
        return effects(batch)

    monkeypatch.setattr(PatchedBatch, "effects", scarce)
    assert patch().results[0].rankings["effect"].dimensions == expected.dimensions


@pytest.mark.parametrize("prefix", ["the dog\n", "the dog ("])
def test_an_answer_follows_a_line_break_or_a_bracket_with_no_space(tmp_path, prefix):
    model = Context().open(save_chat_model(tmp_path)).language_model(no_progress)
    ((prompt,),) = (
        trial.prompts for trial in Prompter(model).trials([Pair(prefix, "a", "7")], "last", Counter())
    )
    assert model.tokenizer.decode(prompt.tokens[1:]) == prefix
    assert [model.tokenizer.decode(choice) for choice, _ in prompt.answer_tokens] == ["a", "7"]
