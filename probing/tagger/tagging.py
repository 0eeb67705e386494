"""Tagging a file, and writing it as CoNLL-U with each label's confidence."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from probing.data.conllu.blocks import ConlluSentence, read_sentences
from probing.data.conllu.syntax import COLUMNS, FEATS, FORM, MISC, UPOS, looks_like_conllu
from probing.data.conllu.words import NO_VALUE
from probing.data.lines import MAX_SENTENCE_LINES, fault, read_lines
from probing.devices import resolve_device
from probing.encoders.encoder import OpenEncoder
from probing.errors import blaming
from probing.outcomes.tagger import TaggingOutcome
from probing.progress import Progress, no_progress
from probing.schema.tagger_jobs import TaggingSettings
from probing.tagger.frozen import as_in_training
from probing.tagger.network.tagger import Tagger, load_tagger
from probing.tagger.training_data import word_rows
from probing.tagger.vocabulary import UPOS_CATEGORY, Bundle, Sentence, TaggedWord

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
    """An earlier tagger's confidences go, with the labels that they belonged to."""
    items = [] if misc == NO_VALUE else misc.split("|")
    items = [item for item in items if not item.startswith(f"{CONFIDENCE_KEY}=")]
    if word.confidence:
        listed = ",".join(f"{name}:{probability:.3f}" for name, probability in word.confidence.items())
        items.append(f"{CONFIDENCE_KEY}={listed}")
    return "|".join(items) or NO_VALUE


def _read_text(path: Path) -> Iterator[ConlluSentence]:
    """A sentence's id is the number of its line."""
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
