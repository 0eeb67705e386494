"""A tiny model in which three known neurons make verbs agree, and pairs to find them with."""

from itertools import product

import pandas
import torch
import transformers

from tests.support.models import save_tiny_model

COLUMNS = ["prefix", "other_prefix", "answer", "other_answer"]
USED, UNUSED = [11, 40, 57], [3, 20]
"""Neurons of layer 2. All encode number, and the unused ones most loudly."""


def agreement_pairs():
    rows = [
        (f"{opening} {noun}", f"{opening} {noun}s", "sees", "see")
        for opening, noun in product(
            ["the", *(f"{letter} the" for letter in "abcdefghijklmnopqrs")], ["dog", "cat", "bird"]
        )
    ]
    return pandas.DataFrame(rows[::2] + [(b, a, d, c) for a, b, c, d in rows[1::2]], columns=COLUMNS)


def save_circuit(folder):
    folder = save_tiny_model(folder, "llama", head="AutoModelForCausalLM")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    token = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    embeddings, mlp = model.model.embed_tokens.weight, model.model.layers[1].mlp
    for block in model.model.layers:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    number, constant, verb = 0, 1, 2
    embeddings[:, [number, constant, verb]] = torch.tensor([0.0, 1, 0])
    for noun in ("dog", "cat", "bird"):
        embeddings[[token[noun], token[f"{noun}s"]], number] = torch.tensor([0.2, -0.2])
    mlp.gate_proj.weight[USED + UNUSED, constant] = 1
    mlp.up_proj.weight[USED + UNUSED, number] = torch.tensor([1.0, 1, 1, 5, 5])
    mlp.down_proj.weight[verb, USED] = torch.tensor([0.003, 0.002, 0.001])
    model.lm_head.weight.zero_()
    model.lm_head.weight[[token["sees"], token["see"]], verb] = torch.tensor([5.0, -5])
    model.save_pretrained(folder)
    return folder
