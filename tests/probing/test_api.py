"""The library as a notebook uses it."""

import copy
import json
import pickle
import shutil

import numpy as np
import pandas
import peft
import pytest
import torch
import transformers

import probing
from probing import DimprobeError
from probing.data.reading import spans_of_texts
from probing.encoders.hf.transformer import Transformer
from probing.report.rows import read_token_scores
from tests.support.embedding import reference_vectors, run_python
from tests.support.models import random_sentences, save_tiny_model
from tests.support.planted import write_treebank, write_vectors
from tests.support.treebanks import conllu, load, row, write

REQUEST = {"attributes": ["Number"], "min_types": 2, "k": 4, "layers": [2], "bootstrap": 0, "quiet": True}
TEXT = [["the", "dogs", "see", "a", "bird"], ["cats"]]


@pytest.fixture(scope="module")
def treebank(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("dataset")
    nouns = {
        noun + ending: number
        for noun in ("dog", "cat", "bird")
        for ending, number in (("", "Sing"), ("s", "Plur"))
    }
    for split in ("train", "dev", "test"):
        sentences = [
            [row(n, form, f"Number={nouns[form]}") for n, form in enumerate(random.choice(list(nouns), 4), 1)]
            for _ in range(30)
        ]
        write(folder, conllu(*sentences), f"{split}.conllu")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), head="AutoModelForMaskedLM")


@pytest.fixture(scope="module")
def by_name(treebank, folder):
    return probing.run(treebank, model=folder, **REQUEST)


@pytest.fixture
def held(folder):
    """The arguments for a model in memory."""
    return {
        "model": transformers.AutoModelForMaskedLM.from_pretrained(folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=["query", "value"], init_lora_weights=False, lora_dropout=0.5, lora_alpha=400
    )
    return peft.get_peft_model(model, config)


def same(first, second):
    (one,), (other,) = first.results, second.results
    return one.dimensions == other.dimensions and one.curves.nmi == pytest.approx(other.curves.nmi, abs=1e-3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.bert,
        lambda model: model.train(),
        torch.nn.DataParallel,
        torch.compile,
    ],
    ids=["head", "bare", "training", "parallel", "compiled"],
)
def test_a_model_in_memory_selects_what_it_does_by_name(treebank, held, by_name, wrap, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path))
    outcome = probing.run(treebank, **held | {"model": wrap(held["model"])}, **REQUEST)
    assert same(outcome, by_name)
    pandas.testing.assert_frame_equal(outcome.predict(TEXT), by_name.predict(TEXT), atol=1e-3)


def test_one_item_stands_for_a_list_of_it(treebank, folder):
    outcome = probing.run(treebank, model=folder, **REQUEST | {"layers": 1, "attributes": "Number"})
    assert [(result.attribute, result.layer) for result in outcome.results] == [("Number", 1)]
    assert probing.run(treebank, model=folder, **REQUEST | {"layers": "all"}).settings.layers == "all"


def test_a_model_is_left_as_it_was_found(treebank, held):
    model, tokenizer = with_lora(held["model"]).train(), held["tokenizer"]
    model.base_model.model.bert.embeddings.eval()
    tokenizer("a dog", truncation=True, max_length=3)

    def state():
        modules = [
            (each.training, len(each._forward_hooks), len(each._forward_pre_hooks), type(each))
            for each in model.modules()
        ]
        weights = [(each.requires_grad, each.dtype, each.sum().item()) for each in model.parameters()]
        return (
            modules,
            weights,
            model.config.to_dict(),
            tokenizer.backend_tokenizer.to_str(),
            torch.get_rng_state().tolist(),
        )

    before = copy.deepcopy(state())
    probing.run(treebank, model=model, tokenizer=tokenizer, **REQUEST, controls=["untrained"])
    assert state() == before
    model(**tokenizer("the dog", return_tensors="pt")).logits.sum().backward()
    assert any(each.grad is not None for each in model.parameters())


def test_an_adapter_counts_while_it_is_on(treebank, held, by_name, tmp_path):
    model = with_lora(held["model"]).train()
    request = {**REQUEST, "tokenizer": held["tokenizer"]}
    adapted = probing.run(treebank, model=model, **request)
    with model.disable_adapter():
        assert same(probing.run(treebank, model=model, **request), by_name)
    assert not same(adapted, by_name)

    model.merge_and_unload().save_pretrained(save_tiny_model(tmp_path))
    assert same(adapted, probing.run(treebank, model=tmp_path, **REQUEST))


def test_a_model_trained_further_gets_no_stale_vectors(treebank, held, tmp_path):
    before = probing.run(treebank, **held, **REQUEST)
    # A word that the sample input of the cache's key does not hold.
    word = held["tokenizer"].convert_tokens_to_ids("birds")
    held["model"].bert.embeddings.word_embeddings.weight.data[word] *= -3
    after = probing.run(treebank, **held, **REQUEST)

    held["model"].save_pretrained(save_tiny_model(tmp_path))
    assert same(after, probing.run(treebank, model=tmp_path, **REQUEST))
    assert not same(after, before)
    with pytest.raises(DimprobeError, match="has changed since the probe was fitted"):
        before.predict(TEXT)


def zero_from_the_fifth_token(state):
    return state * (torch.arange(state.shape[1]) < 4)[:, None]


def hook(model):
    model.layers[0].register_forward_hook(lambda _module, _inputs, state: zero_from_the_fifth_token(state))


def replace_forward(model):
    usual = model.layers[0].mlp.forward
    model.layers[0].mlp.forward = lambda state: zero_from_the_fifth_token(usual(state))


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        (hook, False),
        (replace_forward, False),
        (lambda model: setattr(model.config, "sliding_window", 3), True),
    ],
    ids=["hook", "forward", "configuration"],
)
def test_a_change_that_short_inputs_hide_gets_no_stale_vectors(
    treebank, tmp_path, monkeypatch, change, is_kept
):
    def vectors(cache):
        monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / cache))
        array = probing.activations(treebank, model=model, tokenizer=tokenizer, layers=[2]).array
        return array, len(list((tmp_path / cache).rglob("entry.json")))

    folder = save_tiny_model(tmp_path / "model", "mistral", num_key_value_heads=2)
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.BertTokenizer)
    )
    before, _ = vectors("used")
    assert vectors("used")[1] == 1, "an unchanged model is found in the cache"
    change(model)
    (after, entries), (fresh, _) = vectors("used"), vectors("empty")
    assert not np.allclose(before, fresh, atol=1e-5)
    np.testing.assert_allclose(after, fresh, atol=1e-6)
    assert entries == 1 + is_kept


def test_a_model_in_bfloat16_runs_as_it_is(treebank, held, by_name):
    (result,) = probing.run(treebank, **held | {"model": held["model"].bfloat16()}, **REQUEST).results
    assert result.curves.nmi[-1] == pytest.approx(by_name.results[0].curves.nmi[-1], abs=0.1)
    assert held["model"].dtype == torch.bfloat16


@pytest.mark.cuda
def test_a_model_on_a_gpu_stays_there(treebank, held, by_name):
    assert same(
        probing.run(treebank, **held | {"model": held["model"].cuda()}, device="cpu", **REQUEST), by_name
    )
    assert held["model"].device.type == "cuda"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda held: {"model": held["model"]}, "needs its tokenizer"),
        (lambda held: held | {"model": "gpt2"}, "comes with its own tokenizer"),
        (lambda held: held | {"model": torch.nn.Linear(2, 2)}, "Linear holds no Hugging Face models"),
        (
            lambda held: held | {"model": torch.nn.Sequential(held["model"], copy.deepcopy(held["model"]))},
            "several",
        ),
        (lambda held: held | {"revision": "main"}, "Only a model on the Hugging Face Hub"),
        (lambda held: held["tokenizer"].add_tokens(["zebra"]) and held, "pass its own tokenizer"),
        (
            lambda held: (
                held
                | {
                    "model": peft.get_peft_model(
                        held["model"],
                        peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2),
                    )
                }
            ),
            "learns a prompt",
        ),
    ],
)
def test_a_model_that_would_be_misread_is_refused(treebank, held, change, message):
    with pytest.raises(DimprobeError, match=message):
        probing.run(treebank, **change(held), **REQUEST)


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_predictions_are_the_probes_on_independent_vectors(treebank, folder, pooling, tmp_path):
    probing.run(treebank, model=folder, pooling=pooling, **REQUEST).save(tmp_path)
    outcome = probing.load(tmp_path)
    table = outcome.predict(["The giraffes see.", "", "cats"])

    vectors = reference_vectors(folder, [["The", "giraffes", "see", "."], ["cats"]], pooling)[2]
    probe = outcome.results[0].probe
    assert table[["text", "position", "word"]].to_numpy().tolist() == [
        [1, 1, "The"], [1, 2, "giraffes"], [1, 3, "see"], [1, 4, "."], [3, 1, "cats"],
    ]  # fmt: skip
    assert table[["p_Plur", "p_Sing"]].to_numpy() == pytest.approx(probe.predict_proba(vectors), abs=1e-3)
    assert table.value.tolist() == probe.predict(vectors).tolist()
    assert table.probability.tolist() == table[["p_Plur", "p_Sing"]].max(axis=1).tolist()


def test_predicting_the_test_split_gives_the_test_scores(treebank, by_name, tmp_path):
    scores = read_token_scores((by_name.save(tmp_path) / "Number-layer2/test_scores.csv").read_text())
    table = by_name.predict(load(treebank / "test.conllu").spans.by_text())
    found = [row[f"p_{value}"] for (_, row), (*_, value) in zip(table.iterrows(), scores.tokens, strict=True)]
    assert found == pytest.approx(np.exp(scores.log_probabilities[-1]), abs=1e-3)


def test_a_saved_outcome_reads_back_whole_and_replaces_an_older_one(by_name, treebank, folder, tmp_path):
    probing.run(treebank, model=folder, **REQUEST | {"layers": [1], "estimator": "map"}).save(
        tmp_path / "out"
    )
    loaded = probing.load(probing.load(by_name.save(tmp_path / "out")).save(tmp_path / "copy"))
    assert [each.model_dump() for each in loaded.results] == [each.model_dump() for each in by_name.results]
    assert (loaded.settings, loaded.notes, loaded.skipped) == (
        by_name.settings,
        by_name.notes,
        by_name.skipped,
    )
    assert not (tmp_path / "out/Number-layer1").exists()
    assert (
        pickle.loads(pickle.dumps(loaded.results[0].probe)).dimensions_.tolist()
        == by_name.results[0].dimensions
    )


def test_a_folder_from_the_first_release_takes_its_pooling_from_its_report(treebank, folder, tmp_path):
    outcome = probing.run(treebank, model=folder, pooling="last", **REQUEST)
    (outcome.save(tmp_path) / "outcome.json").unlink()
    stored = tmp_path / "Number-layer2/result.json"
    stored.write_text(
        json.dumps(
            {name: value for name, value in json.loads(stored.read_text()).items() if name != "pooling"}
        )
    )
    pandas.testing.assert_frame_equal(probing.load(tmp_path).predict("giraffes"), outcome.predict("giraffes"))

    (tmp_path / "report.html").unlink()
    with pytest.warns(UserWarning, match="mean, was assumed"):
        probing.load(tmp_path).predict("giraffes")


def test_a_stored_probe_needs_the_model_that_it_was_fitted_on(treebank, held, folder, tmp_path):
    probing.run(treebank, **held, **REQUEST).save(tmp_path / "borrowed")
    with pytest.raises(DimprobeError, match="Give that model"):
        probing.load(tmp_path / "borrowed").predict(TEXT)
    assert len(probing.load(tmp_path / "borrowed", **held).predict(TEXT)) == 6

    probing.run(treebank, model=shutil.copytree(folder, tmp_path / "model"), **REQUEST).save(
        tmp_path / "named"
    )
    save_tiny_model(tmp_path / "model", seed=1)
    with pytest.raises(DimprobeError, match="Restore the model as it was"):
        probing.load(tmp_path / "named").predict(TEXT)
    with pytest.warns(UserWarning, match="Unless the weights are the same"):
        probing.load(tmp_path / "named", model=tmp_path / "model").predict(TEXT)


def test_a_word_without_a_vector_has_no_value_and_is_counted(tmp_path):
    vectors = write_treebank(tmp_path / "<b>", {"Number": ["<i>", "Sing"]})
    outcome = probing.run(
        tmp_path / "<b>", model=write_vectors(tmp_path / "a.vec", vectors), min_types=5, k=2, quiet=True
    )
    with pytest.warns(UserWarning, match="left out: 1 of 2|no prediction .*: 1") as caught:
        table = outcome.predict([["unheard", "слово0testNumber1x0"]])
    assert (table.value.isna().tolist(), table.value[1], len(caught)) == ([True, False], "Sing", 2)

    page = outcome._repr_html_()
    assert ("&lt;i&gt;" in page, "<i>" in page, "data:image/png" in page) == (True, False, True)
    assert outcome.plot()._repr_png_().startswith(b"\x89PNG")
    assert f"{outcome.results[0].curves.nmi[-1]:.3f}" in repr(outcome)


@pytest.mark.parametrize(
    ("texts", "choice", "message"),
    [
        ([], {}, "no words"),
        (["a", None], {}, "Text 2 is None"),
        (["a"], {"layers": [2, 3]}, "results for: Number at layer 2"),
    ],
)
def test_bad_input_to_predict(by_name, texts, choice, message):
    with pytest.raises(DimprobeError, match=message):
        by_name.predict(texts, **choice)


def test_words_keep_their_combining_marks():
    assert spans_of_texts(["हिन्दी, don't!"]).forms == ["हिन्दी", ",", "don't", "!"]


def test_advice_names_fields_and_not_the_command_lines_options(treebank, folder):
    table = pandas.DataFrame({"text": ["a dog", "a cat"] * 9, "mood": [*"ab"] * 9, "size": [*"xy"] * 9})
    with pytest.raises(DimprobeError, match="Choose with label_columns,") as raised:
        probing.run(table, model=folder, quiet=True)
    assert raised.value.field == "label_columns"
    with pytest.raises(DimprobeError, match=r"\. min_types 3 would do"):
        probing.run(treebank, model=folder, quiet=True)


def test_a_notebook_without_widgets_gets_no_warning_about_them():
    code = """
        import sys, warnings, ipykernel.zmqshell
        sys.modules["ipywidgets"] = None
        with warnings.catch_warnings(record=True) as shown:
            from probing import run
        print("tqdm.notebook" in sys.modules, [str(each.message) for each in shown])
    """
    assert run_python(code) == "True []\n"


def test_transfer_and_then_predict_on_the_same_texts_run_the_model_once(tmp_path, monkeypatch):
    texts = list(dict.fromkeys(map(" ".join, random_sentences(300))))
    first, second = (
        pandas.DataFrame({"text": part, "label": ["dog" in text for text in part]})
        for part in (texts[:150], texts[150:])
    )
    outcome = probing.run(first, model=save_tiny_model(tmp_path), layers=1, k=2, quiet=True)
    passes, encode = [], Transformer.encode
    monkeypatch.setattr(Transformer, "encode", lambda *arguments: passes.append(1) or encode(*arguments))
    outcome.transfer(second)
    same = outcome.predict(second)
    assert len(passes) == 1
    fewer = outcome.predict(second[1:])
    assert (len(passes), fewer.value.tolist()) == (2, same.value[1:].tolist())
