"""Conversations as they are published, pairs of texts, and what today's templates and checkpoints do."""

import json

import numpy as np
import pandas
import pytest
import torch
import transformers

import probing
from probing.data.inputs import PAIR, Spans, conversation_in
from probing.encoders.encoder import Site
from probing.operations.context import Context
from probing.schema.probe_request import TextFormat
from tests.support.chat import TEMPLATE, labelled_texts, save_chat_model
from tests.support.models import save_tiny_model

TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n" + "%s<|end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n%s{% endif %}"
FULL = "{{ tools | tojson }}" + TURNS.replace(
    "%s", "{{ m.reasoning_content }} {{ m.content }} {{ m.tool_calls }}"
)
CALL = [{"type": "function", "function": {"name": "see", "arguments": {"a": 7}}}]
CHAT = [
    {"role": "user", "content": "the dog"},
    {"role": "assistant", "content": None, "tool_calls": CALL},
    {"role": "tool", "content": "a cat"},
    {"role": "assistant", "content": "the bird", "reasoning_content": "ox sees elk"},
]


def reader(model, **text_format):
    return Context().open(model, text_format=TextFormat(**text_format)).in_conversation().tokenizer()


def test_reasoning_tools_and_calls_get_the_templates_own_ids_from_a_file_or_parquet(tmp_path):
    model = save_chat_model(tmp_path, FULL)
    expected = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(CHAT, tools=CALL)[
        "input_ids"
    ]
    pandas.DataFrame({"messages": [CHAT], "tools": [CALL]}).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": CHAT, "tools": CALL}))
    context = Context(in_memory={"frame": pandas.read_parquet(tmp_path / "rows.parquet")})
    for location in ("frame", str(tmp_path / "rows.jsonl")):
        assert reader(model).said(context.texts(location, "text").text(0))[0] == expected


def test_content_in_parts_may_be_an_array():
    parts = np.array([{"type": "text", "text": "the "}, {"type": "text", "text": "dog"}])
    assert conversation_in([{"role": "user", "content": parts}]).messages[0].content == "the dog"


def test_a_mean_pools_the_messages_and_not_the_template(tmp_path):
    spans = Spans.of_whole_texts(["the dog"])
    marked = reader(save_chat_model(tmp_path), chat=True).marked(spans, 0, "mean")
    assert marked[marked.index("⟦") : marked.index("⟧")].replace("·", "") == "⟦the dog"


def test_a_role_or_reasoning_that_the_template_drops_is_refused(tmp_path):
    model = save_chat_model(tmp_path, TEMPLATE.replace("in messages", "in messages if m.role != 'developer'"))
    rows = labelled_texts()
    told = [
        [{"role": "developer", "content": text}, {"role": "user", "content": "see"}] for text in rows.text
    ]
    with pytest.raises(probing.DimprobeError, match="drops the messages of the role developer"):
        probing.activations(rows.assign(text=told), model=model, quiet=True)
    thought = [
        [CHAT[0], {"role": "assistant", "content": "see", "reasoning_content": text}] for text in rows.text
    ]
    with pytest.raises(probing.DimprobeError, match="drops the reasoning"):
        probing.activations(rows.assign(text=thought), model=model, quiet=True)


def test_the_date_is_pinned_and_recorded(tmp_path):
    model = save_chat_model(tmp_path, "{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    tokenizer = reader(model, chat=True)
    assert tokenizer.decode(tokenizer.prompt("see")).startswith("01 Jan 2025")
    (result,) = probing.run(labelled_texts(), model=model, chat=True, layers=1, k=1, quiet=True).results
    assert result.text_format.date == "2025-01-01"


@pytest.mark.parametrize("chat", [False, True])
def test_texts_that_are_already_templated_are_read_once(tmp_path, chat):
    model, texts = save_chat_model(tmp_path), ["the dog", "a cat sees"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    templated = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )
        for text in texts
    ]
    options = {"model": model, "pooling": "last", "quiet": True}
    expected = probing.activations(texts, chat=True, **options).array
    np.testing.assert_allclose(
        probing.activations(templated, chat=chat, **options).array, expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("reply", "prompt"),
    [("", "<think>\n"), ("{% if m.role == 'assistant' %}<think>\n</think>\n\n{% endif %}", "")],
    ids=["an open thought", "an empty thought in each reply"],
)
def test_a_reasoning_models_answer_begins_after_its_thought(tmp_path, reply, prompt):
    model = save_chat_model(
        tmp_path, TURNS.replace("%s", reply + "{{ m.content }}") + PROMPT.replace("%s", prompt)
    )
    tokenizer, thinking = reader(model, chat=True), reader(model, template_options={"enable_thinking": True})
    assert tokenizer.decode(tokenizer.prompt("see")).endswith("</think>\n\n")
    assert thinking.decode(thinking.prompt("see")).endswith(f"assistant\n{prompt}")


def test_a_control_token_that_is_not_marked_special_stays_text_in_a_message(tmp_path):
    model = save_chat_model(tmp_path, "<｜User｜>" + TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<｜User｜>"])
    tokenizer.save_pretrained(model)
    assert reader(model).prompt("see <｜User｜> dog").count(len(tokenizer) - 1) == 1


def test_two_texts_are_the_tokenizers_pair(tmp_path):
    model = save_tiny_model(tmp_path)
    pair = transformers.AutoTokenizer.from_pretrained(model)("the dog", "cats see birds", return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(model)(**pair).last_hidden_state[0]
    found = probing.activations(
        [f"the dog{PAIR}cats see birds"], model=model, layers="last", quiet=True
    ).array
    np.testing.assert_allclose(found[0], states[[1, 2, 4, 5, 6]].mean(0), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [("glm4", {"num_key_value_heads": 2, "head_dim": 16}), ("granite", {"residual_multiplier": 0.3})],
)
def test_the_branches_add_up_to_the_residual(tmp_path, family, options):
    model = save_tiny_model(tmp_path, family, head="AutoModelForCausalLM", initializer_range=0.2, **options)
    runner = Context().open(model).language_model(lambda *_: None).runner
    sites = [Site(1), Site(2, "attention_output"), Site(2, "residual_mid"), Site(2, "mlp_output"), Site(2)]
    before, attention, middle, mlp, after = (
        runner.read(runner.collator.sample(), [site], lambda _, state: state.clone())[0] for site in sites
    )
    torch.testing.assert_close(before + attention, middle)
    torch.testing.assert_close(middle + mlp, after)


def test_gemma_2_keeps_its_soft_cap(tmp_path):
    shape = {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "attn_logit_softcapping": 0.1,
        "initializer_range": 0.5,
    }
    model = save_tiny_model(tmp_path, "gemma2", head="AutoModelForCausalLM", **shape)
    assert Context().open(model).language_model(lambda *_: None).model.config._attn_implementation == "eager"


def test_in_bfloat16_the_head_is_in_float32(tmp_path):
    model = save_tiny_model(tmp_path, "llama", head="AutoModelForCausalLM")
    runner = Context().open(model, precision="bfloat16").language_model(lambda *_: None).runner
    logits = runner.logits(runner.collator.sample())
    assert (logits != logits.bfloat16()).float().mean() > 0.9


def test_a_stored_head_wins_where_the_configurations_disagree_on_tying(tmp_path, monkeypatch):
    encoder = Context().open(save_tiny_model(tmp_path, "llama", head="AutoModelForCausalLM"))
    model, head = encoder._model(), encoder.language_model(lambda *_: None)
    inner = transformers.LlamaConfig(tie_word_embeddings=True)
    monkeypatch.setattr(model.config, "get_text_config", lambda: inner)
    assert torch.equal(model.unembedding(head.runner, lambda *_: None), head.model.lm_head.weight)
