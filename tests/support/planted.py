"""Tiny generated treebanks, with word vectors in which known dimensions carry each attribute."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text

import probing
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.study import StudyOutcome
from probing.schema.curves import Curves
from probing.schema.results import Result, ValueScores
from probing.studies.summary import combine_runs

WIDTH = 24
PLANTED = {"Number": 3, "Case": 7}
HOSTILE_WORDS = ["<script>alert(1)</script>", "=1+1", '"a,b"', "$x_$", "</svg><b>", "שלום"]


def write_treebank(folder, attributes, *, words_per_value=30, seed=0):
    """Write the three splits into `folder`, and return their words' vectors.

    `attributes` maps an attribute to its values. Each word has one attribute, and the n-th value lies
    3n higher on that attribute's planted dimension. The hostile words lie at the very top.
    """
    generator = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    vectors = {}
    for split in ("train", "dev", "test"):
        words = []
        for attribute, values in attributes.items():
            for number, value in enumerate(values):
                forms = [f"слово{seed}{split}{attribute}{number}x{i}" for i in range(words_per_value)]
                hostile = HOSTILE_WORDS if (split, attribute, value) == ("test", "Number", values[-1]) else []
                for form in forms + hostile:
                    vectors[form] = generator.normal(size=WIDTH)
                    vectors[form][PLANTED[attribute]] += 3 * number + 6 * (form in hostile)
                    words.append((form, f"{attribute}={value}"))
        generator.shuffle(words)
        lines = []
        for start in range(0, len(words), 3):
            lines.append(f"# sent_id = {split}-{start // 3}\n")
            for position, (form, features) in enumerate(words[start : start + 3], 1):
                lines.append(f"{position}\t{form}\t{form}\tNOUN\t_\t{features}\t{position - 1}\tdep\t_\t_\n")
            lines.append("\n")
        (folder / f"xx-ud-{split}.conllu").write_text("".join(lines), encoding="utf-8")
    return vectors


def write_vectors(path, vectors):
    lines = [f"{form} {' '.join(f'{x:.5f}' for x in vector)}\n" for form, vector in vectors.items()]
    path.write_text(f"{len(vectors)} {WIDTH}\n" + "".join(lines), encoding="utf-8")
    return str(path)


def curves_of(nmi):
    """Curves with this raw NMI, for labels of one bit."""
    bound = np.maximum.accumulate(np.maximum(nmi, 0)).tolist()
    accuracy = [0.5 + max(score, 0) / 2 for score in nmi]
    return Curves(list(nmi), list(nmi), bound, bound, accuracy, np.maximum.accumulate(accuracy).tolist())


def result_of(nmi=(0.1, 0.4, 0.3), **fields):
    """A result written by hand, for code that only reads results."""
    scores = ValueScores(precision=0.75, recall=0.75, f1=0.75, tokens=4)
    defaults = {
        "dataset": "UD_Test",
        "language": "xx",
        "model": "model",
        "model_revision": "abc",
        "data_hash": "def",
        "attribute": "Number",
        "layer": 1,
        "values": ["Plur", "Sing"],
        "tokens": {"train": 8, "dev": 8, "test": 8},
        "width": 768,
        "constant_dimensions": 0,
        "estimator": "blend",
        "fitted": {},
        "dimensions": list(range(10, 10 + len(nmi))),
        "curves": curves_of(nmi),
        "entropy": 1.0,
        "majority_accuracy": 0.5,
        "full_accuracy": None,
        "per_value": {"Plur": scores, "Sing": scores},
        "confusion": [[3, 1], [1, 3]],
        "folder": "Number-layer1",
    }
    fields = defaults | fields
    return Result(**{"dimension_names": list(map(str, fields["dimensions"])), **fields})


def run_into(folder, settings):
    """Probe in this process, and leave the files in `folder`. Returns the outcome as a job would store it."""
    request = settings.model_dump()
    outcome = probing.run(request.pop("dataset"), quiet=True, **request)
    outcome.save(folder)
    results = [Result(**result.model_dump()) for result in outcome.results]
    return ProbeOutcome(
        settings=settings, results=results, skipped=outcome.skipped, notes=outcome.notes
    ).stored_in(lambda: folder)


def text_in(figure):
    """All that is written on a Matplotlib figure."""
    return " ".join(text.get_text() for text in figure.findobj(Text))


@contextmanager
def saved_figures():
    """The texts on each figure that is saved to a file meanwhile, by the file's name."""
    texts, savefig = {}, Figure.savefig

    def recorded(figure, target, **options):
        savefig(figure, target, **options)
        if isinstance(target, Path):
            texts[target.name] = {text.get_text() for text in figure.findobj(Text)}

    with mock.patch.object(Figure, "savefig", recorded):
        yield texts


def study_of(settings, runs):
    """The outcome of a study whose members gave these outcomes, or failed for these reasons."""
    results, summary = combine_runs(settings, runs)
    return StudyOutcome(settings=settings, results=results, summary=summary)
