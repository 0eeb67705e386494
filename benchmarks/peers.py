"""All MLP neurons from an empty cache, against plain hooks, TransformerLens and nnsight, on the same token ids.

`python -m benchmarks.peers [WORK…]` installs the peers into build/peers, unless PEERS_PYTHON names an interpreter that
has them. dimprobe's time also covers tokenising and writing the vectors to its cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas

import probing
from benchmarks.harness import Row, best_of_rounds, best_time, data_folder, empty_cache, print_rows
from probing.data.inputs import Spans
from probing.encoders.hf.preprocessing import windows_of
from probing.operations.context import Context
from probing.schema.probe_request import MBERT, TextFormat

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORK = {
    "GPT-2": (GPT2, False, 2.0),
    "pythia-70m": ("EleutherAI/pythia-70m", False, 2.0),
    "SmolLM2": (SMOLLM, False, 2.0),
    "mBERT": (MBERT, False, 1.8),
    "chats": (SMOLLM, True, 4.0),
}
PEERS = {"hooks": "plain hooks", "transformer_lens": "TransformerLens", "nnsight": "nnsight"}
REQUIREMENTS = ["transformer-lens==4.5.0", "nnsight==0.8.1"]
TEXTS, PROMPTS, LONGEST_PROMPT = 400, 300, 50


def measure(*names: str) -> Iterator[Row]:
    python = _peers_python()
    for name in names or (*WORK, "run"):
        yield _whole_run(python) if name == "run" else _against_peers(python, name)


def _peers_python() -> str:
    if given := os.environ.get("PEERS_PYTHON"):
        return given
    project = Path(__file__).parents[1]
    python = project / "build/peers/bin/python"
    if not python.exists():
        venv.create(python.parents[1], with_pip=True)
    # TransformerLens needs an older transformers than ours.
    pins = (project / "requirements.lock").read_text().splitlines(keepends=True)
    constraints = python.parents[1] / "constraints.txt"
    constraints.write_text(
        "".join(each for each in pins if not each.startswith(("transformers=", "huggingface")))
    )
    subprocess.run([python, "-m", "pip", "install", "-q", "-c", constraints, *REQUIREMENTS], check=True)
    return str(python)


def _texts(dataset: str) -> list[str]:
    return [
        text
        for file in sorted(data_folder("labelled", dataset).glob("*.csv"))
        for text in pandas.read_csv(file).text
    ]


def _peer(python: str, tool: str, model: str, texts: list[str], chat: bool) -> tuple[float, np.ndarray]:
    """Its seconds and its vectors."""
    spans = Spans.of_whole_texts(texts)
    tokenizer = Context().open(model, text_format=TextFormat(chat=chat)).reading(spans).tokenizer()
    windows = [next(windows_of(text, tokenizer)) for text in tokenizer.tokenise(spans, range(len(texts)), {})]
    inputs = [(window.content, window.pieces[0].start, window.pieces[0].stop) for window in windows]
    with tempfile.TemporaryDirectory() as folder:
        given, vectors = Path(folder, "inputs.json"), Path(folder, "vectors.npy")
        given.write_text(json.dumps(inputs))
        script = Path(__file__).with_name("peer_passes.py")
        printed = subprocess.check_output([python, "-P", script, tool, model, given, vectors], text=True)
        return float(printed.split()[-1]), np.load(vectors)


def _against_peers(python: str, name: str) -> Row:
    model, chat, target = WORK[name]
    texts = _texts("nusax-english")[:TEXTS]
    if chat:
        short = [text for text in _texts("banking77") if len(text) <= LONGEST_PROMPT]
        texts = np.random.default_rng(0).choice(short, PROMPTS, replace=False).tolist()
    request = {"model": model, "chat": chat, "device": "cpu", "quiet": True}
    ours = []
    seconds = {}
    errors = []
    with empty_cache():
        probing.activations(texts[:16], **request)

    def read() -> None:
        nonlocal vectors
        vectors = probing.activations(texts, **request).array

    vectors = np.zeros(0)
    for tool in os.environ.get("PEERS", " ".join(PEERS)).split():
        with empty_cache():
            ours.append(best_time(read, 1))
        seconds[PEERS[tool]], theirs = _peer(python, tool, model, texts, chat)
        errors.append(np.linalg.norm(theirs - vectors) / np.linalg.norm(theirs))
    ratio = min(seconds.values()) / np.median(ours)
    others = ", ".join(f"{tool} {taken:.1f} s" for tool, taken in seconds.items())
    measured = f"{ratio:.2f}× ({np.median(ours):.1f} s; {others}), relative error {max(errors):.0e}"
    work = (
        f"{len(texts)} short prompts in SmolLM2's template" if chat else f"{name}, {len(texts)} NusaX texts"
    )
    return Row(work, f"{target:g}× the fastest peer", measured, ratio >= target and max(errors) < 1e-4)


def _whole_run(python: str) -> Row:
    texts, request = _texts("nusax-english"), {"model": GPT2, "device": "cpu", "quiet": True}
    with empty_cache():
        probing.activations(texts[:16], **request)

    def run() -> float:
        with empty_cache(), tempfile.TemporaryDirectory() as out:
            return best_time(
                lambda: probing.run(data_folder("labelled", "nusax-english"), **request).save(out), 1
            )

    ours, plain = best_of_rounds(run, lambda: _peer(python, "hooks", GPT2, texts, False)[0], rounds=1)
    work = f"A whole default run of GPT-2 on {len(texts):,} NusaX texts, with its report"
    return Row(
        work,
        "Less than a plain pass",
        f"{ours / plain:.2f}× its time ({ours:.1f} s against {plain:.1f} s)",
        ours < plain,
    )


if __name__ == "__main__":
    print_rows(measure(*sys.argv[1:]))
