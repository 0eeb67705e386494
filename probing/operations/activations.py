"""A model's vectors for a dataset, with the names of their columns and the examples of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
from numpy.typing import NDArray

from probing.data.dataset import SPLITS, UNUSED, Dataset
from probing.data.inputs import Inputs, Spans
from probing.data.media import Media
from probing.encoders.cache import cached_vectors
from probing.encoders.encoder import NO_VECTOR, Encoder, Layout, Site, Vectors
from probing.encoders.reader import features_at, layout_of
from probing.errors import DimprobeError
from probing.progress import Progress
from probing.report.view import left_out


@dataclass(frozen=True, repr=False, eq=False)
class Activations:
    """What `activations` read."""

    array: Any
    """(examples, columns). An SAE's features are a SciPy sparse array."""
    names: list[str]
    """Each column's name, such as L3.mlp.559."""
    examples: pandas.DataFrame
    """A row for each of the array's: its text, and its split, group and labels if it has them."""
    notes: list[str]
    """How the data was read, and what was left out."""

    def __repr__(self) -> str:
        shape = f"{len(self.examples):,} examples × {len(self.names):,} columns, {self.names[0]} to {self.names[-1]}"
        return "\n".join([shape, *self.notes])


def read_activations(
    data: Dataset | Inputs,
    encoder: Encoder,
    sites: Sequence[Site],
    given: Sequence[int | str],
    progress: Progress,
) -> Activations:
    """The activations of the `given` dimensions, or else of all. Bare spans are whole texts with no labels."""
    spans = data if isinstance(data, Inputs) else data.spans

    def choose(layout: Layout) -> NDArray[np.int64]:
        return np.array(layout.named(given, encoder.name) or range(layout.width))

    def encode(narrowed: Sequence[Site]) -> Vectors:
        # Whole sites share their cache with `run`.
        return cached_vectors(encoder, spans, narrowed if given else sites, progress)

    features, dimensions = features_at(encoder, sites, encode, choose, progress)
    vectors, lacking = features.vectors, features.vectors.row_of_span == NO_VECTOR
    if isinstance(data, Inputs):
        kept = np.flatnonzero(~lacking)
        examples = pandas.DataFrame({"text": list(map(spans.preview, kept.tolist()))})
        notes = left_out(
            {vectors.coverage.missing_reason: int(lacking.sum())} if lacking.any() else {}, "text"
        )
    else:
        data = data.without_spans(lacking, vectors.coverage.missing_reason)
        kept = np.flatnonzero(data.split != UNUSED)
        examples = _examples(data, kept)
        notes = [*left_out(data.skipped, data.unit), *data.notes, *data.warnings]
    rows = vectors.row_of_span[kept]
    array = features.matrix[:, dimensions][rows] if features.is_sparse else features.read(rows, dimensions)
    names = features.layout.names(dimensions.tolist() if given else None)
    return Activations(array, names, examples, [*notes, *vectors.notes])


def read_subtokens(
    spans: Spans, encoder: Encoder, sites: Sequence[Site], given: Sequence[int | str], progress: Progress
) -> Activations:
    """The same with a row for each sub-token of each text, and no pooling."""
    if not encoder.has_subtokens:
        raise DimprobeError(f"{encoder.name} has no sub-tokens. Leave out pooling.", field="pooling")
    layout = layout_of(encoder, sites, progress)
    dimensions = layout.named(given, encoder.name) or list(range(layout.width))
    lens, blocks, rows = encoder.lens(list(map(layout.address, dimensions)), progress), [], []
    for trace in lens.traces(spans, range(spans.input_count)):
        blocks.append(trace.activations)
        tokens = lens.speller.spelt(spans, trace.text, trace.tokenised.tokens)
        rows += [(trace.text + 1, position, token) for position, token in enumerate(tokens, 1)]
        progress("embedding", trace.text + 1, spans.input_count)
    examples = pandas.DataFrame(rows, columns=["text", "position", "token"])
    return Activations(np.concatenate(blocks), layout.names(dimensions), examples, [])


def _examples(dataset: Dataset, kept: NDArray[np.int64]) -> pandas.DataFrame:
    spans, texts = dataset.spans, dataset.spans.input_of(kept)
    whole = list(map(str, spans.files if isinstance(spans, Media) else spans.as_texts().texts()))
    columns: dict[str, Any] = {"text": [whole[text] for text in texts]}
    if dataset.unit in ("word", "span"):
        columns |= {
            dataset.unit: list(map(spans.preview, kept.tolist())),
            "position": kept - spans.starts[texts] + 1,
        }
    columns |= {"split": np.array(SPLITS)[dataset.split[kept]], "group": dataset.group_of(kept)}
    labels = pandas.DataFrame([dict(dataset.labels[span]) for span in kept])
    labels.columns = [f"{name}_label" if name in columns else name for name in labels]
    return pandas.DataFrame(columns).join(labels)
