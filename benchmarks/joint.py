"""The search of every neuron at once: how much it finds, how long it takes, and how much it stores.

python -m benchmarks.joint [six | wait | scale | all28]...
"""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers

import probing
from benchmarks.estimators import TUNED_ON, UNTOUCHED
from benchmarks.harness import (
    Row,
    best_of_rounds,
    best_time,
    empty_cache,
    peak_megabytes,
    print_rows,
    treebank,
)
from probing.operations.context import Context
from probing.operations.probe import resolve
from probing.pipeline import Experiment, embed, findings
from probing.schema.probe_request import MBERT, ProbeSettings
from probing.schema.results import Result
from tests.support.wide import WideModel, save_wide_model

SMALL = ("UD_Belarusian", "UD_Lithuanian")
THREE = ["Case", "Number", "Gender"]
# By default only two cases are common enough to be probed.
WITH_ACCUSATIVE = {"values": ["Acc", "Gen", "Nom", "Plur", "Sing", "Fem", "Masc"], "min_types": 20}
BATCH_SIZES = (16, 32)


def measure(*names: str) -> Iterator[Row]:
    parts = {"six": _six_attributes, "wait": _wait, "scale": _scale, "all28": _all_attributes}
    for name in names or ("six", "wait", "scale"):
        yield from parts[name]()


def _experiment(name: str, **fields: object) -> Experiment:
    return resolve(ProbeSettings.model_validate({"dataset": str(treebank(name)), **fields}), Context())


def _results(experiment: Experiment) -> list[Result]:
    return [finding.result for finding in findings(*embed(experiment))]


def _at_ten(results: list[Result]) -> float:
    return fmean(result.curves.nmi[9] for result in results)


def _shuffled(experiment: Experiment) -> Experiment:
    labels = experiment.dataset.labels
    labelled = [span for span, own in enumerate(labels) if own]
    source = dict(zip(labelled, np.random.default_rng(0).permutation(labelled), strict=True))
    shuffled = [labels[source.get(span, span)] for span in range(len(labels))]
    shared = {task.attribute: task.values for task in experiment.tasks()}
    wanted = replace(experiment.wanted, shared=shared)
    return replace(experiment, dataset=replace(experiment.dataset, labels=shuffled), wanted=wanted)


def _six_attributes() -> Iterator[Row]:
    def results(
        change: Callable[[Experiment], Experiment] = lambda same: same, **fields: Any
    ) -> list[Result]:
        experiments = (change(_experiment(name, attributes=THREE, **fields)) for name in SMALL)
        return [result for experiment in experiments for result in _results(experiment)]

    for cases, fields in (("two", {}), ("three", WITH_ACCUSATIVE)):
        joint = _at_ten(results(preset="neurons", **fields))
        default = _at_ten(results(layers="last", **fields))
        work = (
            f"Mean NMI at 10 neurons: Case ({cases} values), Number and Gender of Belarusian and Lithuanian"
        )
        yield Row(work, "0.68", f"{joint:.3f}, against {default:.3f} in the last layer", joint >= 0.68)
    control = results(_shuffled, preset="neurons")
    scores = [score for result in control for score in result.curves.nmi]
    measured = f"{_at_ten(control):.3f}; from {min(scores):.3f} to {max(scores):.3f} at any step"
    yield Row("The first of those, with shuffled labels", "about 0", measured, max(map(abs, scores)) < 0.03)


def _all_attributes() -> Iterator[Row]:
    """With the paper's labels, as in `benchmarks.estimators`."""
    found = []
    for language in (*TUNED_ON, *UNTOUCHED):
        found += _results(
            _experiment(f"UD_{language}", preset="neurons", schema="unimorph", long_sentences="drop")
        )
        print(language, len(found), f"{_at_ten(found):.3f}", file=sys.stderr, flush=True)
    at_twenty = fmean(result.curves.nmi[-1] for result in found)
    measured = f"{_at_ten(found):.3f}, and {at_twenty:.3f} at 20"
    yield Row(f"Mean NMI at 10 neurons: {len(found)} attributes of seven treebanks", "none", measured, True)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))


def _wait() -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MBERT)
    model = transformers.AutoModel.from_pretrained(MBERT)
    with empty_cache():
        probing.activations(["Load the model."], layers="last", quiet=True)
    for name in SMALL:
        sentences, sizes, cards = probing.treebank_sentences(treebank(name)), [], []

        @torch.inference_mode()
        def bare(size: int, sentences: list[list[str]] = sentences) -> None:
            inputs = sorted(tokenizer(sentences, is_split_into_words=True)["input_ids"], key=len)
            for start in range(0, len(inputs), size):
                model(**tokenizer.pad({"input_ids": inputs[start : start + size]}, return_tensors="pt"))

        def answer(name: str = name, sizes: list[int] = sizes, cards: list[float] = cards) -> float:
            """A command prints its answer before it makes the cards, so those are timed apart."""
            with empty_cache() as cache:
                start = time.perf_counter()
                outcome = probing.run(
                    treebank(name), preset="neurons", attributes=THREE, cards=False, quiet=True
                )
                seconds = time.perf_counter() - start
                cards.append(best_time(partial(outcome.cards, quiet=True), 1))
                sizes.append(_size(cache))
            return seconds

        timers = [lambda size=size: best_time(lambda: bare(size), 1) for size in BATCH_SIZES]
        ours, *bares = best_of_rounds(answer, *timers, rounds=2)
        language, ratio = name.removeprefix("UD_"), ours / min(bares)
        measured = f"{ratio:.2f}× ({ours:.1f} s against {min(bares):.1f} s)"
        measured += f"; {(ours + min(cards)) / min(bares):.2f}× with the cards"
        yield Row(
            f"Three attributes of {language}, from an empty cache",
            "1.2× a bare forward pass",
            measured,
            ratio <= 1.2,
        )
        share = sizes[0] / (4 * 36_864 * sum(map(len, sentences)))
        yield Row(
            "Their cache",
            "a quarter of every neuron's",
            f"{share:.0%} ({sizes[0] / 1e6:.0f} MB)",
            share <= 0.25,
        )


def _scale() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as fresh_process,
    ):
        wide = save_wide_model(folder, layers=30, neurons=15_000, examples=20_000, planted=6, gap=0.8)
        names, memory, disk = fresh_process.submit(_search, wide).result()
    found = len(set(names) & set(wide.planted))
    yield Row(
        "20,000 examples on a generated model's 450,000 neurons",
        "the 6 planted ones, in 4 GB of memory and 4 GB of disk",
        f"{found} of the first 6; at most {memory / 1e9:.1f} GB of memory and {disk / 1e9:.1f} GB of disk",
        found == 6 and max(memory, disk) < 4e9,
    )


def _search(wide: WideModel) -> tuple[list[str], float, int]:
    sizes, done = [0], threading.Event()
    with empty_cache() as cache:

        def watch() -> None:
            while not done.wait(0.2):
                with suppress(FileNotFoundError):
                    sizes.append(_size(cache))

        threading.Thread(target=watch, daemon=True).start()
        (result,) = probing.run(wide.table, model=wide.folder, preset="neurons", quiet=True).results
        done.set()
    return result.dimension_names[:6], peak_megabytes() * 1e6, max(sizes)


if __name__ == "__main__":
    print_rows(measure(*sys.argv[1:]))
