"""Large models' ways, in tiny ones."""

import pytest
import torch
import transformers

from probing.edit.edits import Edit
from probing.edit.reruns import Editable, Rerun
from probing.encoders.encoder import Site
from probing.encoders.hf.preprocessing import TokenCollator
from probing.encoders.hf.runner import Runner
from probing.progress import no_progress
from tests.support.embedding import embed_with, encoder_for
from tests.support.models import SENTENCES, save_tiny_model, save_tiny_tokenizer

GEMMA4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 100,
    "hidden_size_per_layer_input": 4,
}
DEEPSEEK = {
    "v_head_dim": 12,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
}


@pytest.mark.parametrize(
    ("family", "options", "widths"),
    [("gemma4_text", GEMMA4, [8, 8, 16]), ("deepseek_v3", DEEPSEEK, [12] * 3)],
)
def test_a_heads_width_is_that_of_its_layer(family, options, widths, tmp_path):
    encoder = encoder_for(save_tiny_model(tmp_path, family, num_key_value_heads=2, **options))
    for layer, width in enumerate(widths, 1):
        assert encoder.namer(Site(layer, "attention"))(2 * width - 1) == f"L{layer}.head1.{width - 1}"


def test_a_note_says_that_experts_beside_the_neurons_are_left_out(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    folder = save_tiny_model(tmp_path, "gemma4_text", num_key_value_heads=2, **GEMMA4, **experts)
    notes = [
        " ".join(embed_with(folder, SENTENCES, layers=[2], site=site).notes) for site in ("mlp", "residual")
    ]
    assert ["none of the experts'" in each for each in notes] == [True, False]


def test_mistral_3_is_edited_as_a_hook_would(tmp_path):
    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "head_dim": 16,
        "intermediate_size": 64,
    }
    text = {"model_type": "mistral", "vocab_size": save_tiny_tokenizer(tmp_path), "num_key_value_heads": 2}
    config = transformers.Mistral3Config(
        text_config=shape | text | {"initializer_range": 0.3}, vision_config=shape | {"model_type": "pixtral"}
    )
    torch.manual_seed(0)
    model = transformers.Mistral3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    editable = Editable(encoder_for(str(tmp_path)).language_model(no_progress), [Site(1, "mlp")])
    run = Rerun(editable, [[5, 6, 7]], [(0, 1)], [(0, 2)])

    def hook(_module, inputs):
        inputs[0][0, 1, 3] = 50

    with model.model.language_model.layers[0].mlp.down_proj.register_forward_pre_hook(hook):
        expected = model(torch.tensor([[5, 6, 7]])).logits[:, 2]
    torch.testing.assert_close(
        run.logits(Edit("set", [3], torch.tensor([50.0]))), expected, atol=1e-4, rtol=1e-4
    )
    assert not torch.allclose(run.unchanged, expected, atol=1e-3)


@pytest.mark.parametrize(("family", "ignores"), [("llama", True), ("bert", True), ("convbert", False)])
def test_rounding_in_a_deep_bfloat16_model_is_no_leak_of_padding(family, ignores):
    shape = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 64, "embedding_size": 64}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=20, num_hidden_layers=32, initializer_range=0.2, **shape
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    assert Runner(model, 32, TokenCollator()).ignores_padding == ignores
