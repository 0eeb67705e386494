"""Mixtures of experts, hybrids and quantised checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import probing
from probing import DimprobeError
from tests.support.chat import labelled_texts
from tests.support.circuit import agreement_pairs
from tests.support.embedding import assert_close
from tests.support.models import save_tiny_model

ROUTED = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "head_dim": 16, "initializer_range": 0.2}
LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 12},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 12},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 12},
    "qwen3_next": {
        "num_experts": 4,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 10,
        **LINEAR,
    }
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
}
TEXTS = ["the dog sees the birds", "cats see a lynx"]
TABLE = labelled_texts().drop_duplicates("text")


def save_mixture(folder, family):
    return save_tiny_model(folder, family, head="AutoModelForCausalLM", **ROUTED | FAMILIES[family])


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_neurons_are_those_of_a_plain_hook_and_0_where_a_token_is_not_routed(tmp_path, family):
    model, tokenizer = load(save_mixture(tmp_path, family))
    mixture, seen = model.model.layers[2].mlp, {}
    mixture.experts.register_forward_pre_hook(lambda _, args: seen.update(routed=args))
    if family == "qwen3_next":
        mixture.shared_expert.down_proj.register_forward_pre_hook(lambda _, args: seen.update(shared=args[0]))
    expected = []
    for text in TEXTS:
        model(torch.tensor([tokenizer.encode(text)]))
        (hidden, chosen, _), experts, parts = seen["routed"], mixture.experts, []
        for expert, weight in enumerate(experts.gate_up_proj):
            if family == "gpt_oss":
                neurons = experts._apply_gate(hidden @ weight + experts.gate_up_proj_bias[expert])
            else:
                gate, up = (hidden @ weight.T).chunk(2, 1)
                neurons = torch.nn.functional.silu(gate) * up
            parts.append(neurons * (chosen == expert).any(1, keepdim=True))
        expected.append(torch.cat([*parts, seen.get("shared", hidden[:, :0])], 1)[1:-1].mean(0))

    found = probing.activations(TEXTS, model=str(tmp_path), quiet=True)
    in_last = [name.startswith("L3.") for name in found.names]
    assert_close(found.array[:, in_last], torch.stack(expected).numpy())
    assert found.names[-1] == ("L3.shared.9" if family == "qwen3_next" else "L3.expert3.11")


@pytest.mark.parametrize(
    ("family", "name"), [*((each, "L2.expert1.5") for each in FAMILIES), ("qwen3_next", "L2.shared.5")]
)
def test_ablating_a_neuron_to_zero_is_cutting_its_weights(tmp_path, family, name):
    folder = save_mixture(tmp_path, family)
    (result,) = probing.ablate(
        TABLE, model=folder, dimensions=name, values="cat", to="zero", quiet=True
    ).results
    model, tokenizer = load(folder)
    mixture, is_cut = model.model.layers[1].mlp, []
    weights = mixture.shared_expert.down_proj.weight if "shared" in name else mixture.experts.down_proj[1]
    weights = weights if family == "gpt_oss" else weights.T

    def loss():
        losses = []
        for text in TABLE.text[(TABLE.split == "test") & (TABLE.label == "cat")]:
            tokens = torch.tensor(tokenizer.encode(text)[:-1])
            # The start token is never ablated, so it is read before the cut.
            start = model(tokens[None, :1], use_cache=True)
            kept = weights[5].clone()
            weights[5] *= not is_cut
            rest = model(tokens[None, 1:-1], past_key_values=start.past_key_values)
            weights[5] = kept
            logits = torch.cat([start.logits[0], rest.logits[0]]).double()
            losses += torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none").tolist()
        return np.mean(losses)

    before = loss()
    is_cut.append(True)
    assert result.rankings["given"].loss_change[0] == pytest.approx(loss() - before, abs=2e-5)
    assert abs(loss() - before) > 1e-4
    assert result.cards[0].name == name


def test_a_neuron_planted_in_one_expert_is_found_with_no_options(tmp_path):
    model, tokenizer = load(save_mixture(tmp_path, "mixtral"))
    block, (bird,) = model.model.layers[0], tokenizer.encode("bird", add_special_tokens=False)
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[bird, 0] = 0.05
    block.self_attn.o_proj.weight[0] = 0
    block.mlp.gate.weight[2, 0] = 100
    block.mlp.experts.gate_up_proj[2, [7, 12 + 7]] = 10 * torch.eye(32)[0]
    block.mlp.experts.down_proj[2, :, 7] = 0
    # But for that one dimension, a bird is a cat.
    model.model.embed_tokens.weight[bird, 1:] = model.model.embed_tokens.weight[
        tokenizer.get_vocab()["cat"], 1:
    ]
    model.save_pretrained(tmp_path)
    table = labelled_texts(240).drop_duplicates("text").query("label != 'dog'")
    (result,) = probing.run(table[["text", "label"]], model=str(tmp_path), quiet=True).results
    assert (result.dimension_names[0], result.curves.auroc[0]) == ("L1.expert2.7", 1)
    assert result.cards[0].triggers[0] == "bird"


def test_a_hybrid_has_heads_in_both_kinds_of_block(tmp_path):
    model, tokenizer = load(save_mixture(tmp_path, "qwen3_next"))
    first, second, seen = *model.model.layers[:2], []
    for module in (first.linear_attn.out_proj, second.self_attn.o_proj):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, 1:-1].mean(0)))
    model(torch.tensor([tokenizer.encode(TEXTS[0])]))
    found = probing.activations(TEXTS, model=str(tmp_path), site="attention", layers=[1, 2], quiet=True)
    assert_close(found.array[0], torch.cat(seen).numpy())
    assert (found.names[31], found.names[63]) == ("L1.head3.7", "L2.head1.15")


@pytest.mark.parametrize("options", [{"site": "mlp"}, {"unit": "head"}])
def test_a_hybrids_experts_and_heads_can_be_patched(tmp_path, options):
    model = save_mixture(tmp_path, "qwen3_next")
    # This random model happens to prefer the wrong verbs.
    pairs = agreement_pairs().rename(columns={"answer": "other_answer", "other_answer": "answer"})
    (result,) = probing.patch(pairs, model=model, joint=True, k=2, quiet=True, **options).results
    assert result.site == ("attention" if "unit" in options else "experts")
    assert result.rankings["effect"].recovery[-1] != 0


def quantised(folder, settings):
    config = Path(save_tiny_model(folder, "llama", head="AutoModelForCausalLM"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return str(folder)


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "optimum|gptqmodel"),
    ],
)
def test_a_quantised_checkpoint_names_the_package_that_it_needs(tmp_path, settings, package):
    with pytest.raises(DimprobeError, match=f"(?i)not installed.*({package})"):
        probing.activations(TEXTS, model=quantised(tmp_path, settings), quiet=True)


def test_an_fp8_checkpoint_gives_the_vectors_that_transformers_does(tmp_path):
    from safetensors.torch import load_file, save_file

    folder = quantised(tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    tensors = load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([side // 32 for side in tensors[name].shape], 0.01)
        tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, file)
    model, tokenizer = load(folder)
    expected = model.model(torch.tensor([tokenizer.encode(TEXTS[0])])).last_hidden_state[0, 1:-1].mean(0)
    assert_close(
        probing.activations(TEXTS, model=folder, layers="last", quiet=True).array[0], expected.numpy(), 0.02
    )
