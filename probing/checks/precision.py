"""What embedding in tf32 or bfloat16 does to the selection."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probing.checks.probed import Probed, splits_of
from probing.data.dataset import LabelledSpans, Spans
from probing.encoders.cache.filling import cached_vectors
from probing.encoders.encoder import NO_VECTOR, Coverage, Encoder, Site, Vectors
from probing.probe.selection import select
from probing.progress import Progress
from probing.schema.results import PrecisionEffect

# Float32 for every word would cost more than the faster arithmetic saves.
SAMPLE_WORDS = 20_000


def exact_sample(
    exact: Encoder, spans: Spans, sites: Sequence[Site], seed: int, progress: Progress
) -> Vectors:
    """Spans outside the sample have no vector."""
    sampled = np.random.default_rng(seed).random(spans.text_count) < SAMPLE_WORDS / len(spans)
    vectors = cached_vectors(exact, spans.of_texts(np.flatnonzero(sampled)), sites, progress)
    rows = np.full(len(spans), NO_VECTOR)
    rows[spans.spread(sampled)] = vectors.row_of_span
    return Vectors(vectors.at, Coverage(rows))


def precision_effect(probed: Probed, fast: Vectors, exact: Vectors) -> PrecisionEffect:
    """Select twice on the sample's examples: once with each arithmetic."""

    def sampled(examples: LabelledSpans) -> LabelledSpans:
        return examples.take(exact.row_of_span[examples.spans] != NO_VECTOR)

    task = probed.task
    task = replace(task, train=sampled(task.train), dev=sampled(task.dev), test=sampled(task.test))
    rough, fine = (
        select(splits_of(task, vectors, probed.site), probed.probe.options) for vectors in (fast, exact)
    )
    agree = [a == b for a, b in zip(rough.dimensions, fine.dimensions, strict=False)]
    return PrecisionEffect(
        tokens=len(task.train.spans) + len(task.dev.spans) + len(task.test.spans),
        same_first=[*agree, False].index(False),
        shared=len(set(rough.dimensions) & set(fine.dimensions)),
        nmi_change=rough.curves.nmi[-1] - fine.curves.nmi[-1],
    )
