"""Writes `releases/`: stand-ins with random weights, in the layouts and configurations of published SAEs.

`releases.safetensors` holds what each release's loader makes of them. Run it in an environment of its own, after
`pip install sae-lens eai-sparsify dictionary-learning`. The files here are from sae-lens 6.60.9, eai-sparsify 1.3.3,
dictionary-learning 0.1.0 and transformer-lens 4.5.0.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import sae_lens
import sparsify
import torch
from dictionary_learning import dictionary, utils
from huggingface_hub.errors import EntryNotFoundError
from sae_lens.loading.pretrained_saes_directory import (
    get_config_overrides,
    get_norm_scaling_factor,
    get_repo_id_and_folder_name,
)
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
ROOT = HERE / "releases"
WIDTH, FEATURES = 16, 32
SIZES = {"d_in": WIDTH, "d_sae": FEATURES}
PLAIN = {"W_enc": (WIDTH, FEATURES), "b_enc": (FEATURES,), "W_dec": (FEATURES, WIDTH), "b_dec": (WIDTH,)}
LINEAR = {
    "encoder.weight": (FEATURES, WIDTH),
    "encoder.bias": (FEATURES,),
    "decoder.weight": (WIDTH, FEATURES),
    "decoder.bias": (WIDTH,),
}


def random(shapes):
    return {name: 0.4 * torch.randn(shape) for name, shape in shapes.items()}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            (torch.save if path.suffix == ".pt" else save_file)(content, path)


def download(repo_id, filename, subfolder="", **_):
    if not (path := ROOT / repo_id.partition("/")[2] / subfolder / filename).exists():
        raise EntryNotFoundError(filename)
    return str(path)


def from_saelens_list(release, sae_id, files, inputs, **sizes):
    """Through SAELens's list of releases, with its loader and overrides for this one."""
    repository, folder = get_repo_id_and_folder_name(release, sae_id)
    location = ROOT / repository.partition("/")[2] / folder
    write(location.parent if location.name in files else location, files)
    overrides = get_config_overrides(release, sae_id) | SIZES | {"dtype": "float32"} | sizes
    with (
        patch("sae_lens.loading.pretrained_sae_loaders.hf_hub_download", download),
        patch("sae_lens.saes.sae.get_config_overrides", lambda *_: overrides),
    ):
        sae = sae_lens.SAE.from_pretrained(release, sae_id)
    centred = (sae.cfg.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights", False)
    features = sae.encode(inputs - centred * inputs.mean(1, keepdim=True))
    return location, features, sae.decode(features)


def with_saelens(inputs):
    def flat(**cfg):
        return {"cfg.json": SIZES | {"dtype": "float32"} | cfg, "sae_weights.safetensors": random(PLAIN)}

    hook = "blocks.1.hook_resid_pre"
    files = flat(model_name="gpt2-small", hook_point=hook, context_size=128)
    yield from_saelens_list("gpt2-small-res-jb", hook, files, inputs)

    hook = "blocks.8.hook_resid_pre"
    files = flat(model_name="mistral-7b", hook_name=hook, context_size=256, apply_b_dec_to_input=False)
    yield from_saelens_list("mistral-7b-res-wg", hook, files, inputs)

    for hook in ("blocks.0.hook_resid_post", "blocks.1.hook_resid_post"):
        files = flat(
            architecture="standard", model_name="pythia-70m-deduped", hook_name=hook, context_size=128
        )
        yield from_saelens_list("pythia-70m-deduped-res-sm", hook, files, inputs)

    hook = "blocks.1.hook_resid_mid"
    top_k = {
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": 4},
        "normalize_activations": "layer_norm",
    }
    files = flat(architecture="standard", model_name="gpt2-small", hook_name=hook, context_size=64, **top_k)
    yield from_saelens_list("gpt2-small-resid-mid-v5-32k", hook, files, inputs)

    files = {"params.npz": random(PLAIN) | {"threshold": torch.rand(FEATURES) / 2}}
    yield from_saelens_list("gemma-scope-2b-pt-res", "embedding/width_4k/average_l0_6", files, inputs)

    cfg = {"model_type": "topk_sae", "base_model": "Qwen/Qwen3-1.7B-Base", "k": 4, "hook_point": "resid_post"}
    for layer in range(2):
        weights = random(PLAIN | {"W_enc": (FEATURES, WIDTH), "W_dec": (WIDTH, FEATURES)})
        files = {"config.json": cfg, f"layer{layer}.sae.pt": weights}
        yield from_saelens_list(
            "qwen-scope-3-1.7b-base-w32k-l50", f"layer{layer}", files, inputs, activation_fn_kwargs={"k": 4}
        )


def as_llama_scope(inputs):
    for release, sae_id, layer in [
        ("llama_scope_lxr_8x", "l15r_8x", 15),
        ("llama_scope_lxr_8x", "l16r_8x", 16),
        ("llama_scope_r1_distill", "l15r_800m_slimpajama", 15),
    ]:
        hook = f"blocks.{layer}.hook_resid_post"
        average = WIDTH**0.5 / get_norm_scaling_factor(release, sae_id)
        cfg = {"hook_point_in": hook, "hook_point_out": hook, "d_model": WIDTH, "expansion_factor": 2}
        cfg |= {
            "act_fn": "jumprelu",
            "norm_activation": "dataset-wise",
            "apply_decoder_bias_to_pre_encoder": False,
        }
        if "r1" in release:
            more = {
                "log_jumprelu_threshold": torch.randn(FEATURES) + 2,
                f"dataset_average_activation_norm.{hook}": torch.tensor(average),
            }
            files = {"config.json": cfg, "sae_weights.safetensors": random(LINEAR) | more}
        else:
            cfg |= {"d_sae": FEATURES, "jump_relu_threshold": 3.5, "sparsity_include_decoder_norm": True}
            cfg |= {"dataset_average_activation_norm": {"in": average, "out": average}}
            files = {"hyperparams.json": cfg, "checkpoints/final.safetensors": random(LINEAR)}
        yield from_saelens_list(release, sae_id, files, inputs)


def with_dictionary_learning(inputs):
    variants = {
        dictionary.AutoEncoder: (),
        dictionary.AutoEncoderNew: (),
        dictionary.GatedAutoEncoder: (),
        dictionary.JumpReluAutoEncoder: (),
        utils.AutoEncoderTopK: (4,),
        utils.BatchTopKSAE: (4,),
        utils.MatryoshkaBatchTopKSAE: (4, [8, 24]),
    }
    for kind, options in variants.items():
        weights = kind(WIDTH, FEATURES, *options).state_dict()
        for name, weight in weights.items():
            if weight.is_floating_point():
                weight.copy_(
                    1 + torch.rand_like(weight) if name == "threshold" else 0.4 * torch.randn_like(weight)
                )
        trainer = {"dict_class": kind.__name__, "k": 4, "layer": 1, "submodule_name": "resid_post_layer_1"}
        cfg = {
            "trainer": trainer | {"lm_name": "EleutherAI/pythia-70m-deduped"},
            "buffer": {"io": "out", "ctx_len": 128},
        }
        folder = ROOT / "saebench" / kind.__name__
        write(folder, {"config.json": cfg, "ae.pt": weights})
        sae, _ = utils.load_dictionary(folder, "cpu")
        yield folder, sae.encode(inputs), sae.decode(sae.encode(inputs))


def with_sparsify(inputs):
    """A transcoder from before the key `transcode`. It reconstructs nothing."""
    folder = ROOT / "skip-transcoder/layers.1.mlp"
    cfg = {"expansion_factor": 2, "num_latents": FEATURES, "k": 4, "skip_connection": True, "d_in": WIDTH}
    shapes = {
        name: shape
        for name, shape in (LINEAR | PLAIN).items()
        if name.startswith(("encoder", "W_dec", "b_dec"))
    }
    write(folder, {"cfg.json": cfg, "sae.safetensors": random(shapes | {"W_skip": (WIDTH, WIDTH)})})
    values, indices, _ = sparsify.SparseCoder.load_from_disk(folder).encode(inputs)
    yield folder, torch.zeros(len(inputs), FEATURES).scatter(1, indices, values), None


def with_transformer_lens():
    """Every 16th dimension of GPT-2, for a text whose words are one token each."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu", dtype=torch.float32)
    _, cache = model.run_with_cache(model.to_tokens(" The dogs near the house are", prepend_bos=True))
    return {hook: cache[hook][0, 1:, ::16].contiguous() for hook in ("hook_embed", "blocks.2.hook_resid_mid")}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shutil.rmtree(ROOT, ignore_errors=True)
    inputs, expected = load_file(HERE / "saes.safetensors")["inputs"], {}
    for make in (with_saelens, as_llama_scope, with_dictionary_learning, with_sparsify):
        for location, features, reconstruction in make(inputs):
            name = location.relative_to(HERE).as_posix()
            expected[f"{name} features"] = features
            if reconstruction is not None:
                expected[f"{name} reconstruction"] = reconstruction
    save_file(expected | with_transformer_lens(), HERE / "releases.safetensors")
