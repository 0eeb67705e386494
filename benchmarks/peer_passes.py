"""`python peer_passes.py TOOL MODEL INPUTS OUT` times a peer's reading of every MLP neuron, and saves the vectors.

It imports nothing of dimprobe's, since the peers have an environment of their own. Each peer gets the same token ids,
in batches sorted by length, computes no logits, and is timed after a batch that warms it up.
"""

import json
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import transformers

BATCH = 16
NEURONS = re.compile(r".*(mlp\.(c_proj|down_proj|dense_4h_to_h)|layer\.\d+\.output\.dense)")


def hooks(name):
    model, states = transformers.AutoModel.from_pretrained(name, dtype="float32").eval(), []
    for path, module in model.named_modules():
        if NEURONS.fullmatch(path):
            module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))

    def read(ids, mask):
        states.clear()
        model(input_ids=ids, attention_mask=mask, use_cache=False)
        return states

    return read


def nnsight(name):
    import nnsight

    model = nnsight.NNsight(transformers.AutoModel.from_pretrained(name, dtype="float32").eval())
    modules = [module for path, module in model.named_modules() if NEURONS.fullmatch(path)]

    def read(ids, mask):
        states = []
        with model.trace(input_ids=ids, attention_mask=mask, use_cache=False) as tracer:
            for module in modules:
                states.append(module.input)
            tracer.stop()
        return states

    return read


def transformer_lens(name):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    depth, states = model.cfg.n_layers, []

    def keep(state, hook):
        states.append(state)
        if len(states) == depth:
            raise StopIteration

    for layer in range(depth):
        model.blocks[layer].mlp.out.hook_in.add_hook(keep)

    def read(ids, mask):
        states.clear()
        with suppress(StopIteration):
            model(ids, attention_mask=mask, return_type=None)
        return states

    return read


@torch.no_grad()
def vectors(read, inputs):
    """Each input is its token ids, and the start and the stop of those that are averaged."""
    order, found = sorted(range(len(inputs)), key=lambda row: len(inputs[row][0])), {}
    for first in range(0, len(order), BATCH):
        rows = order[first : first + BATCH]
        ids, mask, weights = torch.zeros(3, len(rows), len(inputs[rows[-1]][0]))
        for place, (tokens, start, stop) in enumerate(inputs[row] for row in rows):
            ids[place, : len(tokens)], mask[place, : len(tokens)] = torch.tensor(tokens), 1
            weights[place, start:stop] = 1 / (stop - start)
        pooled = [(weights[:, None] @ state)[:, 0] for state in read(ids.long(), mask.long())]
        found.update(zip(rows, torch.cat(pooled, 1).numpy(), strict=True))
    return np.stack([found[row] for row in range(len(inputs))])


if __name__ == "__main__":
    tool, name, inputs_file, out = sys.argv[1:]
    reader, given = globals()[tool](name), json.loads(Path(inputs_file).read_text())
    vectors(reader, given[:BATCH])
    began = time.perf_counter()
    read_vectors = vectors(reader, given)
    print(time.perf_counter() - began)
    np.save(out, read_vectors)
