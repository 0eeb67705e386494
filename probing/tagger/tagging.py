"""Using a tagger: on a file, to write CoNLL-U, or on a dataset, to give a probe its labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TextIO

from probing.data.conllu import (
    COLUMNS,
    DEPREL,
    FEATS,
    FORM,
    MISC,
    NO_VALUE,
    UPOS,
    ConlluSentence,
    looks_like_conllu,
    read_sentences,
)
from probing.data.dataset import Dataset
from probing.data.labels import Labeller, label_sentences
from probing.data.lines import MAX_SENTENCE_LINES, fault, read_lines
from probing.data.reading import holds_conllu
from probing.data.sources import Files, paths_of
from probing.devices import resolve_device
from probing.encoders.encoder import Encoder, OpenEncoder
from probing.errors import blaming
from probing.io.disk import digest_of
from probing.outcomes.tagger import TaggingOutcome
from probing.progress import Progress, no_progress
from probing.schema.tagger_jobs import TaggingSettings
from probing.tagger.card import UPOS_CATEGORY, Bundle, Sentence, TaggedWord, read_card
from probing.tagger.network import Tagger, load_tagger
from probing.tagger.training_data import as_in_training, word_rows

CONFIDENCE_KEY = "Confidence"


def tag_file(
    settings: TaggingSettings, output: TextIO, open_encoder: OpenEncoder, progress: Progress = no_progress
) -> TaggingOutcome:
    """Replace UPOS and FEATS, and add the confidences to MISC. Nothing is written if the file has a fault."""
    tagger = load_tagger(Path(settings.tagger), resolve_device(settings.device))
    language = tagger.blueprint.vocabulary.choose_language(settings.language)
    path = Path(settings.file)
    with blaming("file"):
        is_conllu = settings.format == "conllu" or (settings.format == "auto" and looks_like_conllu(path))
        sentences = list(read_sentences(path) if is_conllu else _read_text(path))
    tagged, notes = tag_sentences(tagger, sentences, language, open_encoder, progress)

    words = iter(tagged)
    for sentence in sentences:
        for row in word_rows(sentence):
            word = next(words)
            row[UPOS], row[FEATS] = label_columns(word.bundle)
            row[MISC] = _with_confidence(row[MISC], word)
        output.write("\n".join([*sentence.comments, *map("\t".join, sentence.rows)]) + "\n\n")
    return TaggingOutcome(
        settings=settings, language=language, sentences=len(sentences), words=len(tagged), notes=notes
    )


def tag_sentences(
    tagger: Tagger,
    sentences: Iterable[ConlluSentence],
    language: str,
    open_encoder: OpenEncoder,
    progress: Progress,
) -> tuple[list[TaggedWord], list[str]]:
    """The labels of every word row, in order, and notes."""
    forms = [Sentence([row[FORM] for row in word_rows(sentence)]) for sentence in sentences]
    ready, notes = as_in_training(forms, tagger.blueprint, open_encoder, progress)
    if tagger.calibration_for(language) is None:
        notes.append(
            f"The confidences for {language} are not calibrated, and so overstate. To calibrate them, train a "
            "tagger with this language as its target."
        )
    return tagger.predict(ready, language, progress), notes


def label_columns(bundle: Bundle) -> tuple[str, str]:
    """UPOS and FEATS. UD sorts features without regard to letter case."""
    features = [f"{name}={bundle[name]}" for name in sorted(bundle, key=str.lower) if name != UPOS_CATEGORY]
    return bundle.get(UPOS_CATEGORY, NO_VALUE), "|".join(features) or NO_VALUE


def unlabelled_sentence(line: int, forms: Sequence[str]) -> ConlluSentence:
    blank = [NO_VALUE] * (len(COLUMNS) - 2)
    rows = [[str(number), form, *blank] for number, form in enumerate(forms, start=1)]
    comments = [f"# sent_id = {line}", f"# text = {' '.join(forms)}"]
    return ConlluSentence(line, comments, rows)


def _with_confidence(misc: str, word: TaggedWord) -> str:
    """A MISC column with the word's confidences, in place of any that an earlier tagger left."""
    items = [] if misc == NO_VALUE else misc.split("|")
    items = [item for item in items if not item.startswith(f"{CONFIDENCE_KEY}=")]
    if word.confidence:
        listed = ",".join(f"{name}:{probability:.3f}" for name, probability in word.confidence.items())
        items.append(f"{CONFIDENCE_KEY}={listed}")
    return "|".join(items) or NO_VALUE


def _read_text(path: Path) -> Iterator[ConlluSentence]:
    """Sentences from plain text, one on each line. A sentence's id is the number of its line."""
    empty = True
    for number, line in enumerate(read_lines(path), start=1):
        forms = line.split()
        if len(forms) > MAX_SENTENCE_LINES:
            raise fault(path, number, f"over {MAX_SENTENCE_LINES:,} words. Put one sentence on each line.")
        if forms:
            empty = False
            yield unlabelled_sentence(number, forms)
    if empty:
        raise fault(path, 1, "the file holds no words. Put one tokenised sentence on each line.")


@dataclass(frozen=True)
class TaggerLabels:
    folder: Path
    min_confidence: float
    device: str
    open_encoder: OpenEncoder

    def relabel(self, dataset: Dataset, files: Files, labeller: Labeller, progress: Progress) -> Dataset:
        """Replace every label with the tagger's, where it is confident, and filter by its parts of speech."""
        card = read_card(self.folder, field="labels_from")
        language = card.vocabulary.choose_language(dataset.language)
        tagger = load_tagger(self.folder, resolve_device(self.device), field="labels_from")
        sentences = list(_syntactic_words(dataset, paths_of(files)))
        tagged, notes = tag_sentences(tagger, sentences, language, self.open_encoder, progress)

        # A schema can derive a label from what a word lacks, so leaving out doubtful labels could create wrong
        # ones. A label counts only if the whole prediction and its confident part both give it.
        whole, sure = (
            label_sentences(dataset.name, _as_predicted(sentences, tagged, threshold), labeller)
            for threshold in (0, self.min_confidence)
        )
        labels = [
            dict(one.items() & other.items()) for one, other in zip(whole.labels, sure.labels, strict=True)
        ]
        given, kept = sum(map(len, whole.labels)), sum(map(len, labels))
        summary = (
            f"Model-labelled: the labels are a tagger's predictions for language {language}. Of {given:,}, the "
            f"{kept:,} with a confidence of at least {self.min_confidence:g} were kept."
        )
        relabelled = replace(
            dataset,
            labels=[*labels],
            digest=digest_of([dataset.digest, card.weights_sha256, language, self.min_confidence]),
            model_labelled=True,
            on_request=whole.on_request,
            removed=whole.removed,
        )
        return relabelled.noting(summary, *notes).without_spans(sure.other_pos, "another part of speech")

    def circularity_warnings(self, probed: Encoder) -> tuple[str, ...]:
        """A warning if the labels were computed from the very vectors that are being probed."""
        card = read_card(self.folder, field="labels_from")
        if (
            probed.revision not in (card.weights_sha256, card.frozen and card.frozen.revision)
            and probed.name != card.design.encoder
        ):
            return ()
        return (
            f"The tagger that made the labels used {probed.name}, the model being probed, so the scores overstate "
            "what the model encodes. Take the labels from a tagger with another encoder.",
        )


def _syntactic_words(dataset: Dataset, paths: list[Path]) -> Iterator[ConlluSentence]:
    """The syntactic words, read again: the dataset joins the parts of a multiword token, and the tagger needs them
    apart.
    """
    if not paths or not holds_conllu(paths[0]):
        return (unlabelled_sentence(0, forms) for forms in dataset.spans.as_texts().by_text())
    return chain.from_iterable(map(read_sentences, paths))


def _as_predicted(
    sentences: Sequence[ConlluSentence], tagged: Sequence[TaggedWord], threshold: float
) -> Iterator[ConlluSentence]:
    """The sentences relabelled with only the predictions whose confidence reaches `threshold`."""
    predictions = iter(tagged)
    for sentence in sentences:
        copy = replace(sentence, rows=[[*row[:MISC], NO_VALUE] for row in sentence.rows])
        for row in word_rows(copy):
            word = next(predictions)
            sure = {name: value for name, value in word.bundle.items() if word.confidence[name] >= threshold}
            row[UPOS], row[FEATS], row[DEPREL] = *label_columns(sure), NO_VALUE
        yield copy
