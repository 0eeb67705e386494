"""A second probe, of whether a word has an attribute at all. Without it a probe of Tense gives every comma a tense."""

from pathlib import Path

import numpy as np

from probing.data.dataset import OTHER_POS, UNUSED, Dataset, LabelledSpans, Task
from probing.data.values import numbered
from probing.encoders.reader import Features
from probing.probe import saved
from probing.probe.classes.target import Classifier
from probing.schema.probe_request import ProbeOptions

PRESENCE_FILE = "presence.safetensors"
VALUES = ["absent", "present"]
_OPTIONS = ProbeOptions(k=40, device="cpu")
# The probe learns from as many words without the attribute as with it, within these limits.
_FEWEST, _MOST = 20, 1000


def presence_task(task: Task, dataset: Dataset) -> Task | None:
    """Words with the attribute and words without, from the same sentences. None if nearly all words have it."""
    if dataset.unit != "word":
        return None
    generator, texts = np.random.default_rng(0), dataset.spans.spread(np.arange(dataset.spans.input_count))
    present = np.sort(generator.permutation(task.train.spans)[:_MOST])
    # Words of another part of speech are in no split, but have vectors.
    is_readable = (dataset.split != UNUSED) | (dataset.skipped.keys() <= {OTHER_POS})
    beside = np.flatnonzero(np.isin(texts, texts[present]) & is_readable).tolist()
    lacking = [span for span in beside if task.attribute not in dataset.labels[span]]
    if (count := min(len(lacking), len(present))) < _FEWEST:
        return None
    # A form is drawn by the root of its frequency, or the commonest function words would crowd out all others.
    forms = numbered(dataset.spans.forms[span] for span in lacking)
    turns = generator.exponential(np.sqrt(np.bincount(forms))[forms])
    drawn = (
        np.array(lacking)[np.argsort(turns, kind="stable")[:count]],
        generator.permutation(present)[:count],
    )
    examples = LabelledSpans(np.concatenate(drawn), np.repeat([0, 1], count))
    examples = examples.take(examples.spans.argsort())
    return Task(task.attribute, VALUES, examples, examples.take(slice(0)), examples.take(slice(0)))


def fit_presence(task: Task, dataset: Dataset, features: Features) -> "Classifier | None":
    if not (own := presence_task(task, dataset)):
        return None
    splits = features.splits(own)
    return splits.target.learn(splits.train, splits.dev, _OPTIONS)[1]


def save_presence(probe: Classifier, width: int, folder: Path) -> None:
    saved.to_file(folder / PRESENCE_FILE, probe, _OPTIONS.parameters, VALUES, width, {})


def load_presence(folder: Path) -> "saved.AnyProbe | None":
    with saved.refusing_damage(file := folder / PRESENCE_FILE):
        return saved.from_file(file)[0] if file.exists() else None
