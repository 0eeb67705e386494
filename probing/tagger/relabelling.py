"""A probe's labels from a tagger instead of from the treebank."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from probing.data.conllu.blocks import ConlluSentence, read_sentences
from probing.data.conllu.syntax import DEPREL, FEATS, MISC
from probing.data.conllu.tsv import is_tsv
from probing.data.conllu.words import NO_VALUE
from probing.data.dataset import Corpus
from probing.data.labels.labelling import Labelling, label_sentences
from probing.data.sources import find_files
from probing.devices import resolve_device
from probing.encoders.hf.checkpoint import find_checkpoint
from probing.encoders.naming import anchored, parse_source
from probing.io.disk import digest_of
from probing.progress import Progress, no_progress
from probing.schema.probe_request import ProbeSettings
from probing.tagger.card import TaggerCard, read_card
from probing.tagger.network.tagger import TaggedWord, load_tagger
from probing.tagger.tagging import label_columns, tag_sentences, unlabelled_sentence
from probing.tagger.training_data import word_rows
from probing.tagger.vocabulary import UPOS


def relabel(
    corpus: Corpus, settings: ProbeSettings, progress: Progress = no_progress, *, allow_pickle: bool = False
) -> Corpus:
    """Replace every label with the tagger's, where it is confident, and filter by its parts of speech."""
    assert settings.labels_from is not None
    folder = Path(settings.labels_from)
    card = read_card(folder, field="labels_from")
    language = card.vocabulary.choose_language(corpus.language)
    tagger = load_tagger(folder, resolve_device(settings.device), field="labels_from")
    sentences = list(_syntactic_words(corpus, settings))
    tagged, notes = tag_sentences(tagger, sentences, language, settings.device, progress, allow_pickle)

    # A schema can derive a label from what a word lacks, so leaving out doubtful labels could create wrong
    # ones. A label counts only if the whole prediction and its confident part both give it.
    whole = _apply_schema(sentences, tagged, 0, corpus, settings)
    sure = _apply_schema(sentences, tagged, settings.min_confidence, corpus, settings)
    labels = [dict(one.items() & other.items()) for one, other in zip(whole.labels, sure.labels, strict=True)]
    given, kept = sum(map(len, whole.labels)), sum(map(len, labels))
    summary = (
        f"Model-labelled: the labels are a tagger's predictions for language {language}. Of {given:,}, the "
        f"{kept:,} with a confidence of at least {settings.min_confidence:g} were kept."
    )
    relabelled = replace(
        corpus,
        labels=[*labels],
        digest=digest_of([corpus.digest, card.weights_sha256, language, settings.min_confidence]),
        notes=(*corpus.notes, summary, *notes),
        warnings=(*corpus.warnings, *_circularity_warnings(card, settings)),
        on_request=whole.on_request,
        removed=whole.removed,
    )
    return relabelled.without_words(sure.other_pos, "another part of speech")


def _circularity_warnings(card: TaggerCard, settings: ProbeSettings) -> list[str]:
    """A warning if the labels were computed from the very vectors that are being probed."""
    probed = parse_source(settings.model)
    if probed.kind == "tagger" and probed.path:
        revision = read_card(probed.path, field="model").weights_sha256
    elif probed.kind == "transformer" and card.frozen:
        revision = find_checkpoint(probed, settings.revision).revision
    else:
        revision = None
    used = {card.weights_sha256, *([card.frozen.revision] if card.frozen else [])}
    if revision not in used and anchored(settings.model) != card.design.encoder:
        return []
    return [
        f"The tagger that made the labels used {settings.model}, the model being probed, so the "
        "scores overstate what the model encodes. Take the labels from a tagger with another encoder."
    ]


def _syntactic_words(corpus: Corpus, settings: ProbeSettings) -> Iterator[ConlluSentence]:
    """The corpus joins the parts of a multiword token, and the tagger needs them apart."""
    paths = [path for group in find_files(settings).values() for path in group]
    if is_tsv(paths[0]):
        yield from (unlabelled_sentence(0, forms) for forms in corpus.sentences())
    else:
        yield from (sentence for path in paths for sentence in read_sentences(path))


def _apply_schema(
    sentences: Sequence[ConlluSentence],
    tagged: Sequence[TaggedWord],
    threshold: float,
    corpus: Corpus,
    settings: ProbeSettings,
) -> Labelling:
    """Label the words as if the treebank held the predictions that reach `threshold`, and nothing else."""
    predictions = iter(tagged)

    def rewritten(sentence: ConlluSentence) -> ConlluSentence:
        copy = replace(sentence, rows=[[*row[:MISC], NO_VALUE] for row in sentence.rows])
        for row in word_rows(copy):
            word = next(predictions)
            sure = {name: value for name, value in word.bundle.items() if word.confidence[name] >= threshold}
            row[UPOS], row[FEATS], row[DEPREL] = *label_columns(sure), NO_VALUE
        return copy

    return label_sentences(map(rewritten, sentences), settings, corpus.language)
