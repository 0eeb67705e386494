"""Patching across layers and by head, and the pair files that people have."""

import json
from functools import partial

import numpy as np
import pandas
import pytest
import torch
import transformers
from safetensors.torch import save_file

import probing
from probing.edit.patching import _doubts
from probing.errors import DimprobeError
from probing.schema.edits import WholeSite
from tests.support.circuit import COLUMNS, USED, agreement_pairs, save_circuit
from tests.support.models import PYTHIA, save_tiny_model

patch = partial(probing.patch, quiet=True, bootstrap=50)


def as_both(pairs):
    return {"train": pairs, "test": pairs}


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    """Two thirds of agreement pass from L1.mlp.7 to L3.mlp.30, and a third through L3.mlp.45. Layer 2 only encodes."""
    folder = save_circuit(tmp_path_factory.mktemp("relay"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    first, second, third = (block.mlp for block in model.model.layers)
    number, constant, verb, passed = range(4)
    model.model.embed_tokens.weight[:, passed] = 0
    second.down_proj.weight[:, USED] = 0
    for mlp, neuron, source, sink, weight in (
        (first, 7, number, passed, 0.005),
        (third, 30, passed, verb, 0.004),
        (third, 45, number, verb, 0.002),
    ):
        mlp.gate_proj.weight[neuron], mlp.up_proj.weight[neuron] = 0, 0
        mlp.gate_proj.weight[neuron, constant] = 1
        mlp.up_proj.weight[neuron, source] = 1 if source == number else 6.7
        mlp.down_proj.weight[sink, neuron] = weight
    model.save_pretrained(folder)
    return folder


def test_a_circuit_planted_across_two_layers_is_found_exactly(relay, tmp_path):
    outcome = patch(agreement_pairs(), model=relay, site="mlp", layers="all", joint=True, k=4)
    (result,) = outcome.results
    effect, chance = result.rankings["effect"], result.rankings["random"]

    assert (outcome.position, result.layer_widths, result.warnings) == ("all", {1: 64, 2: 64, 3: 64}, [])
    assert (sorted(effect.dimension_names[:2]), effect.dimension_names[2]) == (
        ["L1.mlp.7", "L3.mlp.30"],
        "L3.mlp.45",
    )
    # Either link of the chain moves the answer, but it takes both to preserve it.
    assert effect.recovery == pytest.approx([2 / 3, 2 / 3, 1, 1], abs=0.04)
    assert effect.faithfulness == pytest.approx([0, 2 / 3, 1, 1], abs=0.04)
    assert effect.smallest == {"recovery": 3, "faithfulness": 3}
    assert [chance.recovery[-1], chance.faithfulness[-1]] == pytest.approx([0, 0], abs=1e-3)
    assert chance.smallest == {"recovery": None, "faithfulness": None}
    assert [each[0] for each in result.circuit_by_position] == pytest.approx(
        [2 / 3, 2 / 3, 1 / 3, 0], abs=0.05
    )
    assert [card.name for card in result.cards] == effect.dimension_names
    assert "sees" in next(card for card in result.cards if card.name == "L3.mlp.45").promotes[0]
    shared = set(effect.dimensions) & set(result.rankings["probe"].dimensions)
    report = (outcome.save(tmp_path) / "report.html").read_text()
    assert report.count('class="card"') == 4
    assert f"The probe also chose {len(shared)} of them" in report
    assert f"recover {result.rankings['probe'].recovery[-1]:z.2f}, and as many at random" in report
    assert (report.count("<img"), report.count("3 of them reach 0.8")) == (2, 1)


def test_a_joint_results_dimensions_are_patched_across_their_layers_together(relay, tmp_path):
    texts = agreement_pairs()[["prefix", "answer"]].set_axis(["text", "label"], axis=1)
    stored = probing.run(
        texts, model=relay, site="mlp", layers=[1, 3], joint=True, pooling="last", k=2, quiet=True
    )
    planted = stored.results[0].model_copy(update={"dimensions": [64 + 45, 7]})
    folder = stored.save(tmp_path)
    (folder / planted.folder / "result.json").write_text(planted.model_dump_json())
    (result,) = patch(agreement_pairs(), model=relay, from_result=folder, k=2).results

    assert result.rankings["probe"].dimension_names == ["L3.mlp.45", "L1.mlp.7"]
    assert result.rankings["probe"].recovery == pytest.approx([1 / 3, 1], abs=0.04)
    with pytest.raises(DimprobeError, match="that were probed"):
        patch(agreement_pairs(), model=relay, from_result=folder, layers="all")


@pytest.mark.parametrize("position", ["last", "all"])
def test_heads_and_sets_of_answers_are_what_plain_hooks_give(position, tmp_path):
    folder = save_tiny_model(tmp_path, "gpt2", head="AutoModelForCausalLM", initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    every = [f"L{layer}.head{head}" for layer in (1, 2, 3) for head in (0, 1)]

    def run(prefix, pair, heads=(), sources=None):
        states, spots = {}, slice(-1 if position == "last" else 0, None)

        def hook(layer, _module, inputs):
            state = states[layer] = inputs[0][0].view(-1, 2, 16)
            for head in (head for head in (0, 1) if f"L{layer}.head{head}" in heads):
                state[spots, head] = sources[layer][spots, head]

        blocks = enumerate(model.transformer.h, 1)
        hooks = [block.attn.c_proj.register_forward_pre_hook(partial(hook, layer)) for layer, block in blocks]
        scores = model(torch.tensor([tokenizer(prefix)["input_ids"][:-1]])).logits[0, -1].softmax(0)
        for each in hooks:
            each.remove()
        good, bad = (scores[tokenizer.convert_tokens_to_ids(answers)].sum() for answers in pair[2:])
        return (good / bad).log().item(), states

    def mean(heads, side=0):
        return np.mean([run(pair[side], pair, heads, run(pair[1], pair)[1])[0] for pair in pairs])

    pairs = [
        (f"{opening} {noun} by a", f"{opening} {noun}s by a", ["sees", "a", "b"], ["see", "c"])
        for opening in ("the", "see the")
        for noun in ("dog", "cat", "bird")
    ]
    pairs = [p if run(p[0], p)[0] > run(p[1], p)[0] else (*p[:2], *p[:1:-1]) for p in pairs]
    table = as_both(pandas.DataFrame(pairs, columns=COLUMNS))
    (result,) = patch(
        table, model=folder, unit="head", layers="all", joint=True, position=position, k=2
    ).results
    effect, clean = result.rankings["effect"], mean([])
    rest = set(every) - set(effect.dimension_names)

    assert (result.width, [every[head] for head in effect.dimensions]) == (6, effect.dimension_names)
    assert effect.recovery[-1] == pytest.approx(
        (clean - mean(effect.dimension_names)) / (clean - mean([], 1)), abs=1e-3
    )
    assert effect.faithfulness[-1] == pytest.approx(
        (mean(rest) - mean(every)) / (clean - mean(every)), abs=1e-3
    )


def test_a_folder_of_saes_is_patched_as_one_circuit(relay, tmp_path):
    """Each SAE's features are the positive and negative parts of the neurons, so the circuit is known."""
    both = torch.cat([torch.eye(64), -torch.eye(64)])
    weights = {
        "W_enc": both.T.contiguous(),
        "W_dec": both,
        "b_enc": torch.zeros(128),
        "b_dec": torch.zeros(64),
    }
    for block in (0, 2):
        (folder := tmp_path / f"blocks.{block}").mkdir()
        save_file(weights, folder / "sae_weights.safetensors")
        about = {"hook_name": f"blocks.{block}.mlp.hook_post"}
        config = {"architecture": "standard", "d_in": 64, "d_sae": 128, "metadata": about}
        (folder / "cfg.json").write_text(json.dumps(config))
    (result,) = patch(agreement_pairs(), model=relay, sae=tmp_path, joint=True, k=6).results
    effect = result.rankings["effect"]

    planted = [(1, 7), (3, 30), (3, 45)]
    assert set(effect.dimension_names) == {
        f"L{layer}.sae.{at + part}" for layer, at in planted for part in (0, 64)
    }
    assert [effect.recovery[-1], effect.faithfulness[-1]] == pytest.approx([1, 1], abs=0.04)


def test_heads_lie_only_at_the_attention_site(relay):
    with pytest.raises(DimprobeError, match="heads lie at the site attention"):
        patch(agreement_pairs(), model=relay, unit="head", site="mlp")


def pronouns(other="queen"):
    verbs = ["left", "smiled", "slept", "won", "lost", "ran"]
    rows = [(f"The king {verb} because", f"The {other} {verb} because", "he", "she") for verb in verbs]
    return pandas.DataFrame(rows, columns=COLUMNS)


def whole(pairs, **fields):
    outcome = patch(as_both(pairs), model=PYTHIA, layers=[4], k=1, **fields)
    return outcome.results[0].whole.recovery, " ".join(outcome.notes)


def test_a_start_token_and_token_ids_are_read_as_what_they_are():
    plain, start = pronouns(), "<|endoftext|>"
    spelt = plain.assign(prefix=start + plain.prefix, other_prefix=start + plain.other_prefix)
    numbers = plain.assign(answer=344, other_answer=703)
    expected = pytest.approx(whole(plain)[0], abs=1e-4)
    for pairs, fields, note in (
        (spelt, {}, "read as the start token: 24"),
        (spelt, {"start_token": False}, "read as the start token"),
        (numbers, {"answer_ids": True}, "344 is 'he', 703 is 'she'"),
    ):
        recovery, notes = whole(pairs, **fields)
        assert (recovery, note in notes) == (expected, True)
    with pytest.raises(DimprobeError, match="has only 50,304 tokens"):
        whole(numbers.assign(answer=60_000), answer_ids=True)


def test_a_full_stop_follows_its_word_with_no_space():
    verbs = ["hired", "greeted", "blamed", "saw", "liked"]
    rows = [
        (f"We forgot who the cook {verb}", f"We forgot that the cook {verb}", ".", " him") for verb in verbs
    ]
    pairs = pandas.DataFrame(rows, columns=COLUMNS)
    assert whole(pairs)[0] == whole(pairs, add_space=False)[0] != whole(pairs.assign(answer=" ."))[0]


def test_a_neutral_other_prefix_makes_no_pair_wrong():
    outcome = patch(as_both(pronouns("person")), model=PYTHIA, layers=[5], k=1)
    assert (outcome.results[0].wrong, "count as neutral" in outcome.notes[-1]) == (0, True)


@pytest.mark.parametrize(
    ("recovery", "interval", "said"),
    [(0.05, (0.01, 0.1), ["too little"]), (0.5, (-1, 2), ["too uncertain"]), (7.57, (3, 9), ["far above 1"])],
)
def test_a_doubt_says_which_it_is(recovery, interval, said):
    site = WholeSite(recovery=recovery, flipped=0, recovery_interval=interval, flipped_interval=None)
    (doubt,) = _doubts(site, wrong=0, pairs=30, resamples=100)
    assert [words for words in ("too little", "too uncertain", "far above 1") if words in doubt] == said
