"""Train a small TopK sparse autoencoder on Pythia-70m's layer 4, and save it in SAELens's format.

    python -m benchmarks.small_sae FOLDER

It reads the English treebank's training text, so it has seen no text that a benchmark probes.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import embedding_bag, normalize
from transformers import AutoModel, AutoTokenizer

from benchmarks.harness import treebank
from probing import treebank_sentences

MODEL, LAYER = "EleutherAI/pythia-70m", 4
WIDTH, ACTIVE = 4096, 32
_TRAINING_SENTENCES = 12_000
_TOKENS, _CONTEXT, _EPOCHS, _BATCH = 96_000, 64, 4, 512


@torch.no_grad()
def residuals() -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).float()
    model.layers, model.final_layer_norm = model.layers[:LAYER], torch.nn.Identity()
    sentences = treebank_sentences(treebank("UD_English"))[:_TRAINING_SENTENCES]
    ids = torch.tensor(tokenizer(" ".join(" ".join(words) for words in sentences)).input_ids)
    windows = ids.unfold(0, _CONTEXT, _CONTEXT)
    windows = windows[torch.randperm(len(windows))[: _TOKENS // _CONTEXT]]
    # The start token takes the attention sink, and is left out.
    windows = torch.nn.functional.pad(windows, (1, 0), value=tokenizer.bos_token_id)
    return torch.cat([model(batch).last_hidden_state[:, 1:].flatten(0, 1) for batch in windows.split(16)])


def train(vectors: torch.Tensor) -> dict[str, torch.Tensor]:
    centre = vectors.mean(0)
    vectors = vectors - centre
    # Features that start at data points all fire, so none has to be revived.
    decoder = normalize(vectors[torch.randperm(len(vectors))[:WIDTH]]).requires_grad_()
    encoder, bias = (0.2 * decoder).detach().requires_grad_(), torch.zeros(WIDTH, requires_grad=True)
    optimiser = torch.optim.Adam([encoder, bias, decoder], 2e-3, fused=True)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(vectors)).split(_BATCH):
            batch = vectors[rows]
            strengths, features = torch.addmm(bias, batch, encoder.T).topk(ACTIVE, sorted=False)
            rebuilt = embedding_bag(features, decoder, per_sample_weights=strengths.relu(), mode="sum")
            unexplained = (rebuilt - batch).square().sum() / batch.square().sum()
            optimiser.zero_grad()
            unexplained.backward()
            optimiser.step()
            decoder.data = normalize(decoder.data)
        print(f"Variance left unexplained: {unexplained.item():.2f}", file=sys.stderr)
    return {"W_enc": encoder.T, "b_enc": bias, "W_dec": decoder, "b_dec": centre}


def write_small_sae(folder: Path) -> None:
    torch.manual_seed(0)
    weights = {name: tensor.detach().contiguous() for name, tensor in train(residuals()).items()}
    config = {
        "architecture": "topk",
        "d_in": len(weights["b_dec"]),
        "d_sae": WIDTH,
        "k": ACTIVE,
        "dtype": "float32",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "rescale_acts_by_decoder_norm": False,
        "metadata": {
            "sae_lens_version": "6.0.0",
            "model_name": MODEL,
            "hook_name": f"blocks.{LAYER - 1}.hook_resid_post",
            "prepend_bos": True,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(config, indent=1))


if __name__ == "__main__":
    write_small_sae(Path(sys.argv[1]))
