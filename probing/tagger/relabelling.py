"""A probe's labels from a tagger instead of from the treebank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from probing.data.conllu.blocks import ConlluSentence, read_sentences
from probing.data.conllu.syntax import DEPREL, FEATS, MISC, UPOS
from probing.data.conllu.words import NO_VALUE
from probing.data.dataset import Dataset
from probing.data.folders import Files
from probing.data.labels.labelling import Labeller, label_sentences
from probing.data.reading import holds_conllu
from probing.data.sources import paths_of
from probing.devices import resolve_device
from probing.encoders.encoder import Encoder, OpenEncoder
from probing.io.disk import digest_of
from probing.progress import Progress
from probing.tagger.card import read_card
from probing.tagger.network.tagger import load_tagger
from probing.tagger.tagging import label_columns, tag_sentences, unlabelled_sentence
from probing.tagger.training_data import word_rows
from probing.tagger.vocabulary import TaggedWord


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
    """The dataset joins the parts of a multiword token, and the tagger needs them apart."""
    if not paths or not holds_conllu(paths[0]):
        return (unlabelled_sentence(0, forms) for forms in dataset.spans.by_text())
    return chain.from_iterable(map(read_sentences, paths))


def _as_predicted(
    sentences: Sequence[ConlluSentence], tagged: Sequence[TaggedWord], threshold: float
) -> Iterator[ConlluSentence]:
    """As if the treebank held the predictions that reach `threshold`, and nothing else."""
    predictions = iter(tagged)
    for sentence in sentences:
        copy = replace(sentence, rows=[[*row[:MISC], NO_VALUE] for row in sentence.rows])
        for row in word_rows(copy):
            word = next(predictions)
            sure = {name: value for name, value in word.bundle.items() if word.confidence[name] >= threshold}
            row[UPOS], row[FEATS], row[DEPREL] = *label_columns(sure), NO_VALUE
        yield copy
