"""Embedding's speed and memory.

python -m benchmarks.embedding [bfloat16|mlp|memory|sae|static|host]... or --cuda

Every timed call is `embed` with an empty cache, so it includes tokenising, pooling and writing to disk.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas
import torch
from safetensors.numpy import save_file

import probing
from benchmarks.harness import Row, best_of_rounds, best_time, peak_megabytes, print_rows, treebank
from probing.devices import precision_notes
from probing.encoders.hf.runner import Runner
from probing.schema.probe_request import MBERT
from tests.support.embedding import embed_with, encoder_for
from tests.support.models import PYTHIA
from tests.support.treebanks import load

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# A multiplication and an addition for each weight of mBERT's 12 blocks. Attention's own products are left
# out, so the limit is a little higher than any implementation can reach.
MBERT_FLOPS_PER_TOKEN = 2 * 12 * (4 * 768 * 768 + 2 * 768 * 3072)


Sentences = list[list[str]]


def measure(*names: str) -> Iterator[Row]:
    parts = {
        "bfloat16": _bfloat16,
        "mlp": _mlp_site,
        "memory": _peak_memory,
        "sae": _wide_sae,
        "static": _static_vectors,
        "host": _without_the_model,
    }
    for name in names or parts:
        yield from parts[name]()


def measure_cuda() -> list[Row]:
    """A random model of mBERT's shape on generated sentences, so that nothing is downloaded."""
    with tempfile.TemporaryDirectory() as model:
        sentences = _save_random_bert(model)
        _embedding_time(sentences[:2000], model=model, device="cuda")
        one_at_a_time = _one_at_a_time(model, "cuda")
        sample = sentences[:300]
        baseline = _tokens(sample) / best_time(lambda: one_at_a_time(sample), 2)
        rows = []
        for precision in ("float32", "tf32", "bfloat16"):
            seconds = min(
                _embedding_time(sentences, model=model, device="cuda", precision=precision) for _ in "12"
            )
            rate = _tokens(sentences) / seconds
            share = rate / _gpu_limit(precision)
            measured = f"{rate / baseline:.0f}× ({rate:,.0f} sub-tokens/s, {share:.0%} of the matrix product's limit)"
            work = f"mBERT's shape on {torch.cuda.get_device_name()}, {precision}"
            rows.append(Row(work, "2× one sentence at a time", measured, rate >= 2 * baseline))
    return rows


def _bfloat16() -> Iterator[Row]:
    if precision_notes("bfloat16", "cpu"):
        return
    _embedding_time(_sentences("UD_Lithuanian")[:2], device="cpu")
    for name in ("Lithuanian", "Hungarian"):
        embedding = partial(_embedding_time, _sentences(f"UD_{name}"), device="cpu")
        exact, rounded = best_of_rounds(embedding, partial(embedding, precision="bfloat16"), rounds=2)
        measured = f"{exact / rounded:.2f}× ({rounded:.1f} s against {exact:.1f} s)"
        yield Row(f"mBERT in bfloat16, {name}", "faster than float32", measured, rounded < exact)


def _mlp_site() -> Iterator[Row]:
    sentences = _sentences("UD_Lithuanian")
    _embedding_time(sentences[:2], PYTHIA, layers=[4])
    residual, mlp = best_of_rounds(
        *(partial(_embedding_time, sentences, PYTHIA, layers=[4], site=site) for site in ("residual", "mlp"))
    )
    yield Row(
        "Pythia-70m's MLP neurons at layer 4",
        "under 1.2× its residual there",
        f"{mlp / residual:.2f}×",
        mlp < 1.2 * residual,
    )


def _without_the_model() -> Iterator[Row]:
    """All that the host does for a GPU: tokenising, packing, pooling, checking, and writing the cache to disk."""
    sentences, state, tokens = _sentences("UD_Turkish"), torch.randn(2**13, 4096), []
    _embedding_time(sentences[:2], device="cpu")

    def read(_: Runner, ids: torch.Tensor, mask: torch.Tensor, sites: Any, take: Any) -> Any:
        tokens.append(int(mask.sum()))
        return [take(site, state[: ids.numel()].view(*ids.shape, -1)) for site in sites]

    def write_as_much() -> float:
        block = state[:1024].numpy().data
        with tempfile.TemporaryFile() as file:
            blocks = [block] * (sum(map(len, sentences)) // 1024)
            return best_time(lambda: (file.writelines(blocks), os.fsync(file.fileno())), 1)

    with (
        patch.object(Runner, "read", read),
        patch.object(Runner, "widths", lambda _, sites: dict.fromkeys(sites, state.shape[1])),
    ):
        seconds, disk = best_of_rounds(partial(_embedding_time, sentences, device="cpu"), write_as_much)
    rate = sum(tokens) / 3 / seconds
    measured = f"{rate:,.0f} sub-tokens/s; {seconds / disk:.1f}× the time of only writing as many bytes"
    yield Row(
        "One layer 4,096 wide, with a forward pass that costs nothing",
        "50,000 sub-tokens/s",
        measured,
        rate >= 50_000,
    )


def _wide_sae() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as fresh_process,
    ):
        encoder = np.random.default_rng(0).standard_normal((512, 65_536), np.float32) / 512**0.5
        weights = {
            "W_enc": encoder,
            "W_dec": encoder.T.copy(),
            "b_enc": np.zeros(65_536, "f4"),
            "b_dec": np.zeros(512, "f4"),
        }
        save_file(weights, Path(folder, "sae_weights.safetensors"))
        configuration = {
            "architecture": "topk",
            "k": 32,
            "d_in": 512,
            "metadata": {"hook_name": "blocks.0.hook_resid_post"},
        }
        Path(folder, "cfg.json").write_text(json.dumps(configuration))
        peak, stored = fresh_process.submit(_probe_features, folder).result()
    yield Row(
        "Embedding and probing 20,000 texts of 10 words on a random SAE's 65,536 features (k = 32), Pythia-70m",
        "peak memory under 2 GB",
        f"{peak / 1000:.2f} GB, and {stored:.0f} MB in the cache",
        peak < 2000,
    )


def _probe_features(sae: str) -> tuple[float, float]:
    words = list(chain.from_iterable(_sentences("UD_English")))
    texts = [" ".join(words[start : start + 10]) for start in range(0, 200_000, 10)]
    table = pandas.DataFrame({"text": texts, "label": [" the " in text for text in texts]})
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DIMPROBE_CACHE"] = cache
        probing.run(table, model=PYTHIA, sae=sae, k=10, quiet=True)
        return peak_megabytes(), sum(file.stat().st_size for file in Path(cache).rglob("*")) / 1e6


def _peak_memory() -> Iterator[Row]:
    sentences = _sentences("UD_Turkish")
    sample = sentences[: len(sentences) // 10]
    measured = []
    for text in (sample, sample * 10):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
            measured.append(fresh_process.submit(_peak_and_output_megabytes, text).result())
    peak, output = np.subtract(measured[1], measured[0])
    yield Row(
        "Peak memory at 10× the corpus, MiniLM's 7 layers",
        "grows by less than the output",
        f"{peak:+.0f} MB, for {output:+.0f} MB of output",
        bool(peak < output),
    )


def _peak_and_output_megabytes(sentences: Sentences) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DIMPROBE_CACHE"] = cache
        embedding = embed_with(MINILM, sentences, layers="all")
    return peak_megabytes(), sum(vectors.nbytes for vectors in embedding.at.values()) / 1e6


def _static_vectors() -> Iterator[Row]:
    sentences = _sentences("UD_Turkish")
    forms = {form for sentence in sentences for form in sentence}
    values = " ".join(f"{value:.4f}" for value in np.random.default_rng(0).normal(size=300))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vectors.vec")
        path.write_text("".join([f"{len(forms)} 300\n", *(f"{form} {values}\n" for form in forms)]), "utf-8")
        once, tenfold = (
            min(_embedding_time(text, model=str(path)) for _ in range(3))
            for text in (sentences, sentences * 10)
        )
    work = "Embedding with static vectors, 10× the tokens and the same forms"
    yield Row(work, "under 2× the time", f"{tenfold / once:.2f}×", tenfold < 2 * once)


def _sentences(name: str) -> list[list[str]]:
    return load(str(treebank(name))).spans.by_text()


def _embedding_time(sentences: Sentences, model: str = MBERT, **options: Any) -> float:
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, DIMPROBE_CACHE=cache):
        encoder_for(model).sites(
            "last"
        )  # A model is hashed and measured once in its life, not for each text.
        start = time.perf_counter()
        embed_with(model, sentences, **options)
        return time.perf_counter() - start


def _one_at_a_time(folder: Path | str, device: str) -> Callable[[Sentences], None]:
    """The usual loop: tokenise a sentence, run the model, and average each word's sub-tokens."""
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder).to(device)

    @torch.inference_mode()
    def run(sentences: Sentences) -> None:
        for sentence in sentences:
            inputs = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
            owners = np.array(inputs.word_ids())
            states = model(**inputs.to(device)).last_hidden_state[0].cpu().numpy()
            np.stack([states[owners == word].mean(axis=0) for word in set(owners) - {None}])

    return run


def _gpu_limit(precision: str) -> float:
    """mBERT's sub-tokens a second if it ran at the speed of one large matrix product."""
    size = 8192
    matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16 if precision == "bfloat16" else None)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    seconds = best_time(lambda: (matrix @ matrix)[0, 0].item(), 5)
    matmul.fp32_precision = before
    return 2 * size**3 / seconds / MBERT_FLOPS_PER_TOKEN


def _save_random_bert(folder: str) -> list[list[str]]:
    """Returns 20,000 sentences with a treebank's spread of lengths, whose words have two sub-tokens each."""
    from transformers import BertConfig, BertModel, BertTokenizer

    stems, endings = [f"w{number}" for number in range(5000)], list("abcdefghij")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *stems, *(f"##{ending}" for ending in endings)]
    BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    BertModel(BertConfig(vocab_size=len(tokens))).save_pretrained(folder)
    forms = np.array([stem + ending for stem in stems for ending in endings])
    random = np.random.default_rng(0)
    return [random.choice(forms, 1 + int(length)).tolist() for length in random.gamma(3, 6, 20_000)]


def _tokens(generated: Sentences) -> int:
    return sum(2 * len(sentence) + 2 for sentence in generated)


if __name__ == "__main__":
    print_rows(measure_cuda() if "--cuda" in sys.argv[1:] else measure(*sys.argv[1:]))
