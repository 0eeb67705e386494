"""How often a verdict claims a finding in pure noise, and how often it finds a faint label that is really there."""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas

import probing
from benchmarks.harness import empty_cache, print_table

TEXTS, LAYERS, WIDTH = 300, 4, 1024
FAINT = 0.64
"""The gap between the values' means on one dimension, in standard deviations, that gives an NMI of 0.07."""


def claims(seed: int, gap: float) -> tuple[bool, bool]:
    """Whether the default run on random texts and vectors says "above chance", and whether it says "better"."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=TEXTS)
    vectors = generator.standard_normal((LAYERS, TEXTS, WIDTH), np.float32)
    vectors[generator.integers(LAYERS), :, generator.integers(WIDTH)] += gap * labels
    words = ["".join(letters) for letters in generator.choice(list("abcdefghijklmnop"), (200, 5))]
    texts = [" ".join(generator.choice(words, generator.integers(4, 12))) for _ in labels]
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder, "vectors.npy"), vectors)
        view = probing.run(pandas.DataFrame({"text": texts, "label": labels}), model=file, quiet=True).view()
    return "not clearly above chance" not in view.verdict[0], bool(re.search(r"better\b", view.findings[0]))


def row(name: str, gap: float, runs: int) -> list[object]:
    found = np.array([claims(seed, gap) for seed in range(runs)])
    return [name, runs, *(f"{share:.1%}" for share in (*found.mean(0), found.any(1).mean()))]


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 250
    with empty_cache():
        cases = (row(*case, runs) for case in (("Noise", 0.0), ("NMI 0.07", FAINT)))
        print_table(["Label", "Runs", "Above chance", "Better than a baseline", "Either"], cases)
