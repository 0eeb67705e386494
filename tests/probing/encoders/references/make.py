"""Writes the files beside it with the libraries that they stand for. All weights are random.

Run it in an environment of its own, after `pip install sae-lens eai-sparsify`, which bring TransformerLens.
The files here are from sae-lens 6.57.2, eai-sparsify 1.3.3 and transformer-lens 4.5.0.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file

HERE = Path(__file__).parent
WIDTH, FEATURES = 16, 32
HOOK = "blocks.1.hook_resid_post"


def randomised(module):
    for name, weight in module.named_parameters():
        weight.copy_(torch.rand_like(weight) if name == "threshold" else 0.4 * torch.randn_like(weight))
    return module


def with_saelens(inputs):
    variants = {
        "standard": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, {}),
        "no-subtraction": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, {"apply_b_dec_to_input": False}),
        "layer-norm": (
            sae_lens.StandardSAE,
            sae_lens.StandardSAEConfig,
            {"normalize_activations": "layer_norm"},
        ),
        "constant-norm": (
            sae_lens.StandardSAE,
            sae_lens.StandardSAEConfig,
            {"normalize_activations": "constant_norm_rescale"},
        ),
        "jumprelu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig, {}),
        "gated": (sae_lens.GatedSAE, sae_lens.GatedSAEConfig, {}),
        "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, {"k": 4}),
        "topk-rescaled": (
            sae_lens.TopKSAE,
            sae_lens.TopKSAEConfig,
            {"k": 4, "rescale_acts_by_decoder_norm": True},
        ),
    }
    for name, (kind, config, options) in variants.items():
        metadata = SAEMetadata(hook_name=HOOK, prepend_bos=True)
        randomised(kind(config(d_in=WIDTH, d_sae=FEATURES, metadata=metadata, **options))).save_model(
            HERE / "saelens" / name
        )
    # The flat configuration from before version 6, which SAELens still reads.
    shutil.copytree(HERE / "saelens/topk", HERE / "saelens/before-6")
    flat = {
        "d_in": WIDTH,
        "d_sae": FEATURES,
        "dtype": "float32",
        "hook_point": HOOK,
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": 4},
    }
    (HERE / "saelens/before-6/cfg.json").write_text(json.dumps(flat))
    for folder in sorted((HERE / "saelens").iterdir()):
        sae = sae_lens.SAE.load_from_disk(folder)
        features = sae.encode(inputs)
        yield folder, features, sae.decode(features)


def with_sparsify(inputs):
    variants = {"layers.0": {}, "layers.1": {"activation": "groupmax"}, "layers.2.mlp": {"transcode": True}}
    for hookpoint, options in variants.items():
        sae = randomised(
            sparsify.SparseCoder(WIDTH, sparsify.SparseCoderConfig(expansion_factor=2, k=4, **options))
        )
        sae.save_to_disk(HERE / "sparsify" / hookpoint)
        values, indices, _ = sae.encode(inputs)
        features = torch.zeros(len(inputs), FEATURES).scatter(1, indices, values)
        yield HERE / "sparsify" / hookpoint, features, features @ sae.W_dec + sae.b_dec


def as_gemma_scope(inputs):
    """Gemma Scope is files and a formula, with no library of its own."""
    shapes = {"W_enc": (WIDTH, FEATURES), "b_enc": (FEATURES,), "W_dec": (FEATURES, WIDTH), "b_dec": (WIDTH,)}
    weights = {name: 0.4 * torch.randn(shape) for name, shape in shapes.items()} | {
        "threshold": torch.rand(FEATURES)
    }
    before = inputs @ weights["W_enc"] + weights["b_enc"]
    features = before * (before > weights["threshold"])
    first = HERE / "gemma-scope-pt-res/layer_1/width_32"
    second = HERE / "gemma-scope-2/attn_out/layer_1_width_32"
    for folder in (first, second):
        folder.mkdir(parents=True)
        yield folder, features.clone(), features @ weights["W_dec"] + weights["b_dec"]
    np.savez(first / "params.npz", **weights)
    save_file({name.lower(): weight for name, weight in weights.items()}, second / "params.safetensors")
    (second / "config.json").write_text(
        json.dumps({"hf_hook_point_in": "model.layers.1.self_attn.o_proj.input"})
    )


def with_transformer_lens():
    """Every 16th dimension, at layer 3, for a text whose words are one token each."""
    from transformer_lens.model_bridge import TransformerBridge

    hooks = {"residual": "hook_resid_post", "mlp": "mlp.hook_post", "attention": "attn.hook_z"}
    for name in ("openai-community/gpt2", "EleutherAI/pythia-70m"):
        model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
        _, cache = model.run_with_cache(model.to_tokens(" The dogs near the house are", prepend_bos=True))
        for site, hook in hooks.items():
            yield f"{name} {site}", cache[f"blocks.2.{hook}"][0, 1:].flatten(1)[:, ::16].contiguous()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for folder in filter(Path.is_dir, HERE.iterdir()):
        shutil.rmtree(folder)
    expected = {"inputs": 2 * torch.randn(12, WIDTH) + 0.5}
    for make in (with_saelens, with_sparsify, as_gemma_scope):
        for folder, features, reconstruction in make(expected["inputs"]):
            name = folder.relative_to(HERE).as_posix()
            expected |= {f"{name} features": features, f"{name} reconstruction": reconstruction}
    save_file(expected, HERE / "saes.safetensors")
    save_file(dict(with_transformer_lens()), HERE / "transformer_lens.safetensors")
