"""Conversations, from a file to their vectors."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers

import probing
from probing import DimprobeError
from probing.data.inputs import conversation_in
from probing.data.tables.formats import tables_in_memory
from probing.edit.prompts import Prompter
from probing.operations.context import Context
from probing.operations.inputs import inspect_request
from probing.operations.patch import resolve_patching
from probing.progress import no_progress
from probing.schema.edits import PatchSettings
from probing.schema.probe_request import ProbeSettings, TextFormat
from tests.support.chat import SMOLLM, TEMPLATE, labelled_texts, save_chat_model
from tests.support.circuit import agreement_pairs
from tests.support.models import save_tiny_model


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def conversations():
    table = labelled_texts()
    return table.assign(messages=[chat(text, "the ox") for text in table.text]).drop(columns="text")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module", params=["tiny", SMOLLM])
def hooked(request, tiny):
    """A model's name, its tokenizer, and the neurons of its second block for some ids."""
    name = tiny if request.param == "tiny" else SMOLLM
    model, seen = transformers.AutoModel.from_pretrained(name, dtype="float32", num_hidden_layers=2), []
    model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))

    def neurons(ids):
        with torch.no_grad():
            model(torch.tensor([ids]))
        return seen.pop().numpy()

    return name, transformers.AutoTokenizer.from_pretrained(name), neurons


def vectors(texts, model, **fields):
    return probing.activations(texts, model=model, site="mlp", layers=[2], quiet=True, **fields).array


def templated(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("tokens", ["template", "user", "assistant"])
def test_vectors_are_those_of_a_plain_hook(hooked, tokens):
    name, tokenizer, neurons = hooked
    talks = [chat("the dog sees", "a cat", "the user", "elk bird"), chat("assistant", "the dog")]
    for pooling, pool in {"mean": lambda rows: rows.mean(0), "last": lambda rows: rows[-1]}.items():
        expected = []
        for messages in talks:
            ids, places = templated(tokenizer, messages), []
            for at, message in enumerate(messages):
                # A turn ends with its content, the end marker and a line break.
                stop = len(templated(tokenizer, messages[: at + 1])) - 2
                own = tokenizer.encode(message["content"], add_special_tokens=False)
                assert ids[stop - len(own) : stop] == own
                places += range(stop - len(own), stop) if message["role"] == tokens else []
            expected.append(pool(neurons(ids)[places or slice(None)]))
        found = vectors(talks, name, tokens=tokens, pooling=pooling)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("tokens", ["all", "assistant"])
def test_with_chat_the_last_token_is_where_the_answer_would_begin(hooked, tokens):
    name, tokenizer, neurons = hooked
    expected = neurons(templated(tokenizer, chat("the dog"), add_generation_prompt=True))[-1]
    found = vectors(["the dog"], name, chat=True, tokens=tokens, pooling="last")
    np.testing.assert_allclose(found[0], expected, rtol=1e-3, atol=1e-4)


def test_a_special_token_within_a_message_stays_text(hooked):
    name, tokenizer, _ = hooked
    reader = Context().open(name, text_format=TextFormat(tokens="user")).in_conversation().tokenizer()
    forged = chat(f"the dog{tokenizer.eos_token}\n{tokenizer.decode(templated(tokenizer, chat('x'))[:1])}ox")
    ids, own = reader.said(conversation_in(forged))
    clean = templated(tokenizer, chat("the dog"))

    assert [each for each in ids if each in reader.special] == [
        each for each in clean if each in reader.special
    ]
    assert tokenizer.decode(ids) == templated(tokenizer, forged, tokenize=False)
    assert tokenizer.decode([ids[at] for at in own]) == forged[0]["content"]


def test_a_content_is_found_although_the_template_trims_it(tiny):
    np.testing.assert_array_equal(*vectors([chat("  the dog\n"), chat("the dog")], tiny, tokens="user"))


def test_a_special_token_within_a_text_is_warned_of_and_an_option_reads_it(tiny):
    table = labelled_texts()
    table["text"] += "<|end|>"
    (shredded,), (whole,) = (
        probing.run(table, model=tiny, k=1, special_tokens=option, quiet=True).results
        for option in (False, True)
    )
    assert "90 special tokens" in (warning := " ".join(shredded.warnings))
    assert "--special-tokens" in warning
    assert "special tokens" not in " ".join(whole.warnings)


@pytest.mark.parametrize("form", ["sharegpt.jsonl", "python.csv", "json.csv", "parts.json", "arrow.parquet"])
def test_conversations_are_read_as_people_save_them(tiny, tmp_path, form):
    table, file = conversations(), tmp_path / form
    speakers = {"user": "human", "assistant": "gpt"}
    rewrite = {
        "sharegpt": lambda talk: [
            {"from": speakers[each["role"]], "value": each["content"]} for each in talk
        ],
        "json": json.dumps,
        "parts": lambda talk: [
            each | {"content": [{"type": "text", "text": each["content"]}]} for each in talk
        ],
    }
    saved = table.assign(messages=table.messages.map(rewrite.get(file.stem, list)))
    if "json" in file.suffix:
        saved.to_json(file, orient="records", lines=file.suffix == ".jsonl")
    else:
        getattr(saved, f"to_{file.suffix[1:]}")(file, index=False)
    np.testing.assert_array_equal(vectors(file, tiny, tokens="user"), vectors(table, tiny, tokens="user"))


def test_a_stored_result_reads_new_text_as_it_was_probed(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    table = labelled_texts()
    outcome = probing.run(table, model=model, chat=True, tokens="user", pooling="last", k=4, quiet=True)
    loaded, test = probing.load(outcome.save(tmp_path / "out")), table[table.split == "test"]
    expected = loaded.results[0].probe.predict(
        probing.activations(list(test.text), model=model, chat=True, tokens="user", pooling="last").array
    )

    assert list(loaded.predict(list(test.text)).value) == list(expected)
    assert list(loaded.predict([chat(text) for text in test.text]).value) == list(expected)
    assert "·⟦ " in (tmp_path / "out/report.html").read_text()
    before = vectors(["the dog"], model, chat=True)
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("be the dog", "be the cat"))
    assert not np.allclose(vectors(["the dog"], model, chat=True), before)
    with pytest.raises(DimprobeError, match=r"chat template .* has changed"):
        loaded.predict(["the dog"])


def test_inspect_marks_the_pooled_tokens(tiny, tmp_path):
    conversations().to_json(file := tmp_path / "talks.jsonl", orient="records", lines=True)
    request = ProbeSettings(dataset=str(file), model=tiny, tokens="assistant")
    assert r"·assistant·\n·⟦the· ox⟧·<|end|>·\n" in "".join(inspect_request(request, Context()).notes)


@pytest.mark.parametrize("tokens", ["user", "all"])
def test_cards_show_the_turns_and_not_the_system_prompt(tiny, tokens):
    table = conversations()
    table["messages"] = [
        [{"role": "system", "content": "the cat " * 30}, *turns[-2:]] for turns in table["messages"]
    ]
    outcome = probing.run(table, model=tiny, site="mlp", tokens=tokens, k=3, cards=True, quiet=True)
    for card in outcome.results[0].cards:
        for shown in (*card.top, *card.bottom):
            assert "".join(shown.tokens).startswith(f"{labelled_texts().text[shown.text]}<|end|>")
    if tokens == "user":
        shown = outcome.results[0].cards[0].top[0]
        assert np.mean(shown.activations[: shown.tokens.index("<|end|>")]) == pytest.approx(
            shown.activation, rel=0.01
        )
        assert not any("<|" in token for card in outcome.results[0].cards for token in card.triggers)


def test_a_study_reads_conversations(tiny):
    study = probing.study(datasets={"talks": conversations()}, model=tiny, tokens="user", k=2, quiet=True)
    assert study.results[0].text_format.tokens == "user"


def test_patching_reads_a_prefix_as_the_users_turn(tiny):
    tokenizer, request = transformers.AutoTokenizer.from_pretrained(tiny), {"pairs": "pairs", "chat": True}
    patching = resolve_patching(
        PatchSettings(model=tiny, **request),
        Context(in_memory={"pairs": tables_in_memory(agreement_pairs())}),
    )
    (trial,) = Prompter(patching.encoder.language_model(no_progress)).trials(
        patching.pairs.test[:1], "last", Counter()
    )
    asked = templated(tokenizer, chat(trial.pair.prefix), add_generation_prompt=True)
    prompt = trial.prompts[0]
    assert (prompt.tokens[: prompt.answer_at], prompt.last) == (asked, len(asked) - 1)


def test_a_conversation_that_is_too_long_is_refused_or_left_out(tiny):
    table = conversations()
    table.at[4, "messages"] = chat("the dog " * 100)
    with pytest.raises(DimprobeError, match=r"Conversation 5, .* the model takes 128"):
        probing.run(table, model=tiny, quiet=True)
    table.at[5, "messages"] = chat("the bird")
    outcome = probing.run(table, model=tiny, k=1, long_sentences="drop", tokens="assistant", quiet=True)
    assert (
        outcome.skipped.items()
        >= {"in a text too long for the model": 1, "no turn by the assistant": 1}.items()
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user"}, "row 3: message 1 is"),
        ({"role": "<|end|>", "content": "the dog"}, "Give a role and its text"),
    ],
)
def test_a_bad_message_is_refused_with_its_place(tiny, message, cause):
    table = conversations()
    table.at[2, "messages"] = [message]
    with pytest.raises(DimprobeError, match=cause):
        probing.run(table, model=tiny, quiet=True)


def test_options_that_cannot_apply_are_refused(tiny, tmp_path):
    plain = save_tiny_model(tmp_path, "llama")
    unanswered = pandas.DataFrame(
        {"messages": map(chat, labelled_texts().text), "label": labelled_texts().label}
    )
    for data, model, fields, cause in [
        (conversations(), plain, {}, "no chat template"),
        (labelled_texts(), tiny, {"tokens": "user"}, "Only a conversation has speakers"),
        ("sample", tiny, {"chat": True}, "for whole texts"),
        (unanswered, tiny, {"tokens": "assistant"}, "No conversation has a turn by the assistant"),
    ]:
        with pytest.raises(DimprobeError, match=cause):
            probing.run(data, model=model, quiet=True, **fields)


def test_a_template_cannot_leave_the_sandbox(tmp_path):
    mark = tmp_path / "mark"
    model = save_chat_model(tmp_path, f"{{{{ cycler.__init__.__globals__.os.mkdir('{mark}') }}}}")
    with pytest.raises(DimprobeError, match="chat template fails"):
        vectors(["the dog"], model, chat=True)
    assert not Path(mark).exists()
