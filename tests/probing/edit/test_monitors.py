"""Monitors, on a tiny model in which the neuron L1.mlp.5 fires on the word "bird" alone."""

import random

import numpy as np
import pandas
import pytest
import torch
import transformers

import probing
from probing import DimprobeError
from probing.data.dataset import LabelledSpans
from probing.data.inputs import Spans
from probing.edit.basis import Sample
from probing.edit.scanning import lens_on
from probing.edit.windows import TrainingSet, TrainingTokens, conformal_threshold, fewest_for
from probing.encoders.reader import layout_of
from probing.operations.context import Context
from probing.progress import no_progress
from tests.support.chat import save_chat_model

WORDS = ["the", "see", "sees", "ox", "elk", "a", "7", "dog", "cat"]


def texts(count, length, *, with_bird=False, seed=0):
    generator, found = random.Random(seed), []
    for _ in range(count):
        words = generator.choices(WORDS, k=length)
        if with_bird:
            words[generator.randrange(1, length)] = "bird"
        found.append(" ".join(words))
    return found


def table(count, length, seed):
    both = texts(count, length, with_bird=True, seed=seed) + texts(count, length, seed=seed + 1)
    return pandas.DataFrame({"text": both, "label": ["bird"] * count + ["other"] * count})


CALIBRATION = texts(120, 200, seed=2)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp("monitored"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    (bird,), block = transformers.AutoTokenizer.from_pretrained(folder).encode(" bird"), model.model.layers[0]
    model.model.embed_tokens.weight[:, 0] = 2.0 * (torch.arange(300) == bird)
    block.self_attn.o_proj.weight[0] = 0
    block.mlp.gate_proj.weight[5] = block.mlp.up_proj.weight[5] = torch.eye(32)[0]
    model.save_pretrained(folder)
    return probing.run(table(150, 8, 0), model=folder, cards=False, folds=0, quiet=True)


@pytest.fixture(scope="module")
def monitor(probe):
    return probe.monitor(CALIBRATION, value="bird", quiet=True)


def test_one_word_is_found_in_texts_longer_than_the_model_takes(probe, tmp_path):
    watched = table(30, 200, 3)
    watched.loc[0, "text"] = watched.text[0].replace("bird", "bird <b>")
    outcome = probing.monitor(probe, watched, value="bird", calibration=CALIBRATION, quiet=True)
    found = [each for each in zip(outcome.texts[:30], watched.text, strict=False) if each[0].flagged]

    assert list(outcome.detection) == ["monitor", "dense", "text"]
    assert outcome.detection["monitor"].recall == len(found) / 30 >= 0.9
    assert outcome.detection["monitor"].false_positive_rate <= 0.1
    assert np.mean(["bird" in text[slice(*each.peak)] for each, text in found]) >= 0.9
    assert outcome.monitor.dimension_names[0] == "L1.mlp.5"
    assert not outcome.warnings
    assert "<b>" not in (outcome.save(tmp_path / "out") / "report.html").read_text().replace(
        "<b>labelled", ""
    )
    assert probing.load(tmp_path / "out").texts == outcome.texts


def test_texts_unlike_the_calibration_are_said_to_be(probe):
    outcome = probing.monitor(probe, texts(60, 3, seed=5), value="bird", calibration=CALIBRATION, quiet=True)
    assert "unlike the calibration" in outcome.warnings[0]


def test_too_few_calibration_texts_are_refused(probe):
    with pytest.raises(DimprobeError, match="needs 99 ordinary texts, and there are 98"):
        probe.monitor([*CALIBRATION[:98], " "], value="bird", quiet=True)


@pytest.mark.parametrize(("rate", "count"), [(0.01, 99), (0.01, 250), (0.05, 19), (0.1, 45)])
def test_the_threshold_keeps_to_its_rate_and_is_no_higher_than_it_must_be(rate, count):
    # The share of uniform scores above the r-th of n is on average 1 − r / (n + 1).
    flagged = 1 - conformal_threshold(np.arange(1.0, count + 1), rate) / (count + 1)
    assert rate - 1 / (count + 1) < flagged <= rate + 1e-12
    assert fewest_for(rate) <= count


def test_a_saved_monitor_needs_no_dataset_and_replaces_no_other_file(monitor, tmp_path):
    some = texts(3, 20, with_bird=True)
    loaded = probing.load(monitor.save(tmp_path / "monitor.safetensors"))
    pandas.testing.assert_frame_equal(loaded.score(some), monitor.score(some))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DimprobeError, match="not a whole saved monitor"):
        monitor.save(tmp_path / "notes.txt")


@pytest.mark.parametrize("stop", [False, True])
def test_scores_while_generating_are_those_of_the_finished_text(monitor, stop):
    model = transformers.AutoModelForCausalLM.from_pretrained(monitor.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        monitor.model, padding_side="left", pad_token="<|end|>"
    )
    prompts = ["<|start|>the dog", "<|start|>a cat sees the"]
    replies = [" sees the bird a ox elk", " ox a dog see the cat"]
    inputs, forced = tokenizer(prompts, padding=True, return_tensors="pt"), tokenizer(replies).input_ids
    start, steps = inputs.input_ids.shape[1], min(map(len, forced))

    def next_tokens(row, so_far):
        return [forced[row][len(so_far) - start]]

    with monitor.watching(model, stop=stop) as live:
        written = model.generate(
            **inputs, max_new_tokens=steps, prefix_allowed_tokens_fn=next_tokens, pad_token_id=1
        )
    # The model never reads the last sub-token.
    finished = monitor.score(tokenizer.batch_decode(written[:, :-1], skip_special_tokens=True))

    assert live.highest == pytest.approx(list(finished.score), abs=1e-3)
    assert live.flagged == list(finished.flagged) == [True, False]
    assert torch.equal(written[1, start:], torch.tensor(forced[1][:steps]))
    assert (written[0, -1] == 1) == stop


def test_transfer_gives_both_baselines_and_every_row(probe):
    other = table(40, 12, 7)
    outcome = probing.transfer(probe, other, quiet=True)
    (row,), predicted = outcome.results, probe.predict(list(other.text))
    assert min(row["auroc"], row["dense_auroc"], row["text_auroc"]) > 0.9
    assert list(outcome.to_dataframe().p_bird) == pytest.approx(list(predicted.p_bird), abs=1e-4)

    swapped = probing.transfer(probe, other.assign(label=other.label[::-1].to_numpy()), quiet=True)
    assert swapped.results[0]["auroc"] == pytest.approx(1 - row["auroc"])
    assert "not clearly above chance" in swapped.verdict


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_a_way_of_generating_that_a_monitor_cannot_follow_is_refused(monitor, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(monitor.model)
    inputs = transformers.AutoTokenizer.from_pretrained(monitor.model)("a cat a cat a", return_tensors="pt")
    with monitor.watching(model), pytest.raises(DimprobeError, match="one text for each row"):
        model.generate(**inputs, max_new_tokens=6, pad_token_id=1, **options)


def test_the_calibration_is_read_from_the_column_that_is_named_for_the_texts(probe):
    def with_titles(bodies):
        return pandas.DataFrame({"text": "a", "body": bodies})

    watched, calibration = with_titles(texts(20, 8, seed=6)), with_titles(texts(99, 8, seed=7))
    named = probing.monitor(
        probe, watched, value="bird", calibration=calibration, text_column="body", quiet=True
    )
    assert named.threshold == probe.monitor(list(calibration.body), value="bird", quiet=True).threshold


def test_no_sub_token_of_an_example_is_also_learnt_as_ordinary(probe):
    rows = table(40, 4, 8)
    examples = LabelledSpans(np.arange(80), (rows.label == "other").to_numpy(np.int64))
    training = TrainingSet.of(Sample(Spans.of_whole_texts(list(rows.text)), examples, []), 0, is_chat=False)
    encoder = Context().open(probe.results[0].model)
    lens = lens_on(encoder, layout_of(encoder, encoder.sites([1], "mlp"), no_progress), [5], no_progress)
    tokens = TrainingTokens.read(training, lens, {}, no_progress)
    own = {at for start, stop in tokens.own for at in range(start, stop)}
    assert (len(tokens.own), own & set(tokens.ordinary)) == (40, set())
