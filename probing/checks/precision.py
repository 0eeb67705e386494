"""What embedding in tf32 or bfloat16 does to the selection."""

from dataclasses import dataclass, replace

import numpy as np

from probing.checks.probed import Probed, vectors_for
from probing.data.dataset import Corpus, LabelledWords
from probing.encoders.embed import embed
from probing.encoders.encoder import NO_VECTOR, Embedding
from probing.probe.selection import select
from probing.progress import Progress
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import PrecisionEffect

# Float32 for every word would cost more than the faster arithmetic saves.
SAMPLE_WORDS = 20_000


@dataclass(frozen=True)
class PrecisionCheck:
    fast: Embedding
    exact: Embedding
    """In float32. Words outside the sample have no vector."""

    def effect(self, probed: Probed, layer: int, settings: ProbeSettings) -> PrecisionEffect:
        """Select twice on the sample's examples: once with each arithmetic."""

        def sampled(examples: LabelledWords) -> LabelledWords:
            kept = self.exact.row_of_word[examples.words] != NO_VECTOR
            return LabelledWords(examples.words[kept], examples.labels[kept])

        task = probed.task
        task = replace(task, train=sampled(task.train), dev=sampled(task.dev), test=sampled(task.test))
        fast, exact = (
            select(vectors_for(task, embedding, layer), settings.probe_options())
            for embedding in (self.fast, self.exact)
        )
        agree = [a == b for a, b in zip(fast.dimensions, exact.dimensions, strict=False)]
        return PrecisionEffect(
            tokens=len(task.train.words) + len(task.dev.words) + len(task.test.words),
            same_first=[*agree, False].index(False),
            shared=len(set(fast.dimensions) & set(exact.dimensions)),
            nmi_change=fast.curves.nmi[-1] - exact.curves.nmi[-1],
        )


def prepare_precision_check(
    corpus: Corpus, fast: Embedding, settings: ProbeSettings, progress: Progress, allow_pickle: bool
) -> PrecisionCheck:
    lengths = np.diff(corpus.sentence_starts)
    sampled = np.random.default_rng(settings.seed).random(len(lengths)) < SAMPLE_WORDS / len(corpus.forms)
    sentences = [sentence for sentence, wanted in zip(corpus.sentences(), sampled, strict=True) if wanted]
    in_float32 = settings.model_copy(update={"precision": "float32"})
    exact = embed(sentences, in_float32, progress=progress, allow_pickle=allow_pickle)
    row_of_word = np.full(len(corpus.forms), NO_VECTOR)
    row_of_word[np.repeat(sampled, lengths)] = exact.row_of_word
    return PrecisionCheck(fast, replace(exact, row_of_word=row_of_word))
