"""Treebanks as a tagger sees them: which sentences it learns from, stops on and is scored on, and their vectors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from probing.data.conllu import FEATS, FORM, ID, NO_VALUE, UPOS, ConlluSentence, Row, read_sentences
from probing.data.inputs import Spans
from probing.data.labels import is_converted
from probing.data.languages import language_code
from probing.data.lines import fault
from probing.data.sources import find_files, paths_of
from probing.encoders.cache import cached_vectors
from probing.encoders.encoder import NO_VECTOR, OpenEncoder
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError, blaming
from probing.io.disk import digest_of
from probing.progress import Progress
from probing.schema.tagger_jobs import TaggerDesign, TaggerSettings
from probing.tagger.card import UPOS_CATEGORY, Blueprint, Bundle, FrozenModel, Sentence


def add_vectors(
    sentences: Sequence[Sentence],
    design: TaggerDesign,
    open_encoder: OpenEncoder,
    progress: Progress,
    start_token: bool = True,
) -> tuple[list[Sentence], FrozenModel, list[str]]:
    """The sentences with vectors from `design.encoder`, what that model turned out to be, and notes."""
    assert design.encoder is not None
    spans = Spans.of_words(sentence.forms for sentence in sentences)
    with (
        blaming("encoder", ("model",)),
        blaming("encoder_revision", ("revision",)),
        blaming("encoder_layer", ("layers",)),
    ):
        encoder = open_encoder(design.encoder, design.encoder_revision, start_token=start_token)
        (site,) = encoder.sites("last" if design.encoder_layer is None else [design.encoder_layer])
        vectors = cached_vectors(encoder, spans, [site], progress)
    table, notes = vectors.at[site], vectors.notes
    if missing := np.count_nonzero(vectors.row_of_span == NO_VECTOR):
        notes.append(f"Words given the mean vector ({vectors.coverage.missing_reason}): {missing:,}.")
    embedded = [
        replace(sentence, vectors=partial(_look_up, table, rows))
        for sentence, rows in zip(sentences, np.split(vectors.row_of_span, spans.starts[1:-1]), strict=True)
    ]
    return (
        embedded,
        FrozenModel(
            revision=encoder.revision, layer=site.layer, width=table.shape[1], start_token=start_token
        ),
        notes,
    )


def as_in_training(
    sentences: Sequence[Sentence], blueprint: Blueprint, open_encoder: OpenEncoder, progress: Progress
) -> tuple[Sequence[Sentence], list[str]]:
    """Sentences ready for a trained tagger, and notes. LSTMs need only the forms."""
    design, trained_on = blueprint.design, blueprint.frozen
    if trained_on is None or design.encoder is None:
        return sentences, []
    if parse_source(design.encoder).on_hub:
        # A branch may have moved since.
        design = design.model_copy(update={"encoder_revision": trained_on.revision})
    embedded, found, notes = add_vectors(sentences, design, open_encoder, progress, trained_on.start_token)
    if found != trained_on:
        raise DimprobeError(
            f"The tagger's encoder, {design.encoder}, has changed since training (revision "
            f"{found.revision[:12]}, not {trained_on.revision[:12]}). Restore it, or train the tagger again."
        )
    return embedded, notes


def _look_up(table: NDArray[np.floating], rows: NDArray[np.int64]) -> NDArray[np.float32]:
    vectors = np.full((len(rows), table.shape[1]), np.nan, dtype=np.float32)
    vectors[rows != NO_VECTOR] = table[rows[rows != NO_VECTOR]]
    return vectors


@dataclass(frozen=True)
class Treebank:
    language: str | None
    splits: dict[str, list[Sentence]]
    """Those that exist and have labels, in the order train, dev, test."""
    notes: list[str]


def read_treebank(treebank: str, language: str | None, progress: Progress, *, field: str) -> Treebank:
    splits: dict[str, list[Sentence]] = {}
    unlabelled = 0
    with blaming(field):
        files = find_files(treebank, progress=progress)
        for done, (split, paths) in enumerate(files.items()):
            progress("reading", done, len(files))
            sentences = [_labelled(path, parsed) for path in paths for parsed in read_sentences(path)]
            if labelled := [sentence for sentence in sentences if any(sentence.bundles)]:
                splits[split] = labelled
            unlabelled += len(sentences) - len(labelled)
    if not splits:
        raise DimprobeError(
            f"No word of {treebank} has a UPOS or a feature. Give a treebank with labels.", field=field
        )
    notes = (
        [f"Sentences of the {field} with no label at all were left out: {unlabelled:,}."]
        if unlabelled
        else []
    )
    return Treebank(language_code(language, paths_of(files)), splits, notes)


def word_rows(sentence: ConlluSentence) -> list[Row]:
    """The rows that carry labels: neither multiword ranges nor empty nodes."""
    return [row for row in sentence.rows if row[ID].isdigit()]


def _labelled(path: Path, sentence: ConlluSentence) -> Sentence:
    rows = word_rows(sentence)
    for row in rows:
        if is_converted(row[FEATS]):
            raise fault(
                path,
                sentence.line + sentence.rows.index(row),
                f"FEATS is {row[FEATS][:80]!r}, but a tagger learns UD's Name=Value pairs. Give the "
                "treebank as it was before its conversion to UniMorph.",
            )
    return Sentence([row[FORM] for row in rows], [bundle_of(row[UPOS], row[FEATS]) for row in rows])


@lru_cache(maxsize=1 << 14)
def bundle_of(upos: str, feats: str) -> Bundle:
    """A feature with several values, such as PronType=Int,Rel, has that list as its one value."""
    values = defaultdict(set)
    if upos != NO_VALUE:
        values[UPOS_CATEGORY].add(upos)
    if feats != NO_VALUE:
        for name, _, listed in (feature.partition("=") for feature in feats.split("|")):
            values[name].update(listed.split(","))
    return {
        name: ",".join(sorted(found, key=lambda value: (value.lower(), value)))
        for name, found in values.items()
    }


MAX_DEV_SENTENCES = 500
_UPSAMPLED_SENTENCES, _MOST_REPEATS = 1000, 10


@dataclass(frozen=True)
class TrainingData:
    source_language: str
    target_language: str
    source: list[Sentence]
    target: list[Sentence]
    dev: list[Sentence]
    test: list[Sentence]
    frozen: FrozenModel | None
    notes: list[str]

    def parts(self) -> dict[str, list[Sentence]]:
        return {"source": self.source, "target": self.target, "dev": self.dev, "test": self.test}

    def by_language(self, upsample: int | None) -> dict[str, list[Sentence]]:
        """One epoch's sentences, with the target's repeated. Two treebanks of one language are pooled."""
        repeats = upsample or max(1, min(_MOST_REPEATS, round(_UPSAMPLED_SENTENCES / len(self.target))))
        groups = {self.source_language: self.source} if self.source else {}
        return groups | {self.target_language: groups.get(self.target_language, []) + self.target * repeats}

    def digest(self) -> str:
        parts = self.parts().values()
        return digest_of([[(sentence.forms, sentence.bundles) for sentence in part] for part in parts])


def load_training_data(
    settings: TaggerSettings, open_encoder: OpenEncoder, progress: Progress
) -> TrainingData:
    target = read_treebank(settings.target, settings.target_language, progress, field="target")
    notes = [*target.notes]
    small, dev, test = _split_target(target.splits, settings.target_size, notes)

    source: list[Sentence] = []
    source_language = None
    if settings.source:
        treebank = read_treebank(settings.source, settings.source_language, progress, field="source")
        notes += treebank.notes
        source_language = treebank.language
        source = _choose_source(treebank.splits, dev + test, settings.source_size, notes)

    frozen = None
    if settings.encoder:
        # A transformer is slow, so it reads only what is used. A file of vectors may follow the whole treebank.
        is_slow = parse_source(settings.encoder).kind == "transformer"
        needed = small + dev + test if is_slow else [*chain(*target.splits.values())]
        embedded, frozen, embedding_notes = add_vectors(needed, settings, open_encoder, progress)
        with_vectors = dict(zip(map(id, needed), embedded, strict=True))
        small, dev, test = ([with_vectors[id(sentence)] for sentence in part] for part in (small, dev, test))
        notes += [f"Target: {note}" for note in embedding_notes]
        if source:
            source, _, embedding_notes = add_vectors(source, settings, open_encoder, progress)
            notes += [f"Source: {note}" for note in embedding_notes]
    languages = source_language or "source", target.language or "target"
    return TrainingData(*languages, source, small, dev, test, frozen, notes)


def _split_target(
    splits: dict[str, list[Sentence]], size: int | None, notes: list[str]
) -> tuple[list[Sentence], list[Sentence], list[Sentence]]:
    """The small training set, the sentences to stop on and the test set. No sentence is in two."""
    first, *others = splits
    available = splits[first]
    small, rest = available[:size], available[size or len(available) :]
    if first != "train":
        notes.append(f"The target has no train split, so training uses the start of its {first} split.")
    if size and size > len(available):
        notes.append(
            f"The target's {first} split has only {len(available):,} of the {size:,} sentences asked for."
        )

    dev = splits["dev"] if "dev" in others else rest
    if not dev:
        if len(small) < 2:
            raise DimprobeError(
                "The target has one labelled sentence. Give at least two: one to learn from and one to stop on.",
                field="target",
            )
        held_out = max(1, len(small) // 10)
        small, dev = small[:-held_out], small[-held_out:]
        notes.append(f"The target has no sentences to spare, so its last {held_out:,} decide when to stop.")
    if "test" not in others:
        notes.append("The target has no separate test split, so there are scores on dev only.")
    return small, dev[:MAX_DEV_SENTENCES], splits["test"] if "test" in others else []


def _choose_source(
    splits: dict[str, list[Sentence]], held_out: list[Sentence], size: int | None, notes: list[str]
) -> list[Sentence]:
    if "train" not in splits:
        notes.append(f"The source has no train split, so training uses its {' and '.join(splits)}.")
    available = splits.get("train") or [sentence for part in splits.values() for sentence in part]
    scored = {tuple(sentence.forms) for sentence in held_out}
    unseen = [sentence for sentence in available if tuple(sentence.forms) not in scored]
    if leaked := len(available) - len(unseen):
        notes.append(f"Source sentences that are also in the target's dev or test were left out: {leaked:,}.")
    return unseen[:size]
