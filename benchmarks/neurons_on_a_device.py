"""A joint search, its cards and steering, each against the bare model, on a random Llama and generated texts.

python -m benchmarks.neurons_on_a_device [cuda|cpu]
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import pandas
import torch
import transformers

import probing
from benchmarks.harness import Row, best_of_rounds, best_time, print_rows
from benchmarks.joint import empty_cache
from tests.support.models import random_sentences, save_tiny_model

# Blocks, width, neurons a block, and texts. On a GPU that is a billion parameters.
_SIZES = {"cuda": (16, 2048, 8192, 8000), "cpu": (4, 256, 1024, 600)}
_BATCH, _NEW_TOKENS = 64, 20


def measure(device: str) -> Iterator[Row]:
    blocks, width, neurons, count = _SIZES[device]
    texts = [" ".join(words) for words in random_sentences(count, longest=12)]
    labels = ["late" if text.split()[-1] > "m" else "early" for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        shape = {"num_hidden_layers": blocks, "hidden_size": width, "intermediate_size": neurons}
        save_tiny_model(folder, "llama", head="AutoModelForCausalLM", num_attention_heads=16, **shape)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")

        def padded(batch: list[str]) -> dict[str, torch.Tensor]:
            inputs = tokenizer(batch, padding=True, return_token_type_ids=False, return_tensors="pt")
            return inputs.to(device)

        @torch.inference_mode()
        def forward() -> None:
            by_length = sorted(texts, key=len)
            for start in range(0, count, _BATCH):
                last = model.base_model(**padded(by_length[start : start + _BATCH])).last_hidden_state
            last.cpu()  # Waits for the device.

        search = partial(probing.run, model=folder, preset="neurons", cards=False, device=device, quiet=True)
        table = pandas.DataFrame({"text": texts, "label": labels})
        bare, found = best_time(forward, 2), []
        with empty_cache():
            probing.activations(texts[:1], layers="last", model=folder, device=device, quiet=True)
            searching = best_time(lambda: found.append(search(table, pooling="last", folds=0)), 1)
            carding = best_time(partial(found[0].cards, quiet=True), 1)

        def generate() -> None:
            lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
            model.generate(**padded(texts[:_BATCH]), **lengths, do_sample=False).cpu()

        def steered() -> float:
            with found[0].steering(model, toward="late", strength=8):
                return best_time(generate, 1)

        plain, steering = best_of_rounds(partial(best_time, generate, 1), steered)
    for work, seconds, baseline, limit, of in (
        (
            f"A joint search of {blocks * neurons:,} neurons on {count:,} texts",
            searching,
            bare,
            3,
            "a bare pass",
        ),
        ("Its cards", carding, searching, 0.5, "the search"),
        (f"Steered generation, a batch of {_BATCH}", steering, plain, 1.15, "plain"),
    ):
        measured = f"{seconds / baseline:.2f}× ({seconds:.2f} s against {baseline:.2f} s)"
        yield Row(f"{work}, {device}", f"{limit}× {of}", measured, seconds <= limit * baseline)


if __name__ == "__main__":
    print_rows(measure(*sys.argv[1:] or ["cuda"]))
