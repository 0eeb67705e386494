"""UDPipe 1's tagger (Straka and Straková, 2017), trained on a tagger's target sentences and scored as it is."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ufal import udpipe

from probing.data.conllu import FEATS, FORM, NO_VALUE, UPOS, read_sentences
from probing.data.sources import find_files, paths_of
from probing.tagger.card import Bundle, Sentence
from probing.tagger.training_data import TrainingData, bundle_of, word_rows

LEMMA = 2


def udpipe_labels(treebank: str, data: TrainingData, sentences: Sequence[Sentence]) -> list[Bundle]:
    """It keeps the best of 10 iterations on the same dev set. Lemmas help it, and XPOS does not."""
    rows_of = {
        tuple(row[FORM] for row in word_rows(sentence)): word_rows(sentence)
        for path in paths_of(find_files(treebank))
        for sentence in read_sentences(path)
    }

    def annotated(part: Sequence[Sentence]) -> udpipe.Sentences:
        converted = udpipe.Sentences()
        for sentence in part:
            each = _unlabelled(sentence)
            for number, row in enumerate(rows_of[tuple(sentence.forms)], start=1):
                word = each.words[number]
                word.lemma, word.upostag = row[LEMMA], row[UPOS]
                word.feats = "" if row[FEATS] == NO_VALUE else row[FEATS]
            converted.append(each)
        return converted

    trained = udpipe.Trainer.train(
        "morphodita_parsito", annotated(data.target), annotated(data.dev), "none", "iterations=10", "none"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.udpipe")
        path.write_bytes(trained)
        model = udpipe.Model.load(str(path))
    labels = []
    for sentence in map(_unlabelled, sentences):
        model.tag(sentence, udpipe.Model.DEFAULT)
        labels += [bundle_of(word.upostag, word.feats or NO_VALUE) for word in sentence.words[1:]]
    return labels


def _unlabelled(sentence: Sentence) -> udpipe.Sentence:
    converted = udpipe.Sentence()
    for form in sentence.forms:
        converted.addWord(form)
    return converted
