"""Scoring a trained tagger against a treebank."""

from collections.abc import Sequence
from pathlib import Path

from probing.devices import resolve_device
from probing.errors import DimprobeError
from probing.progress import Progress, no_progress
from probing.tagger.frozen import as_in_training
from probing.tagger.model import Tagger
from probing.tagger.records import EvaluationOutcome, Scores
from probing.tagger.scores import score
from probing.tagger.settings import EvaluationSettings
from probing.tagger.storage import load_tagger
from probing.tagger.treebanks import read_treebank
from probing.tagger.vocabulary import Sentence


def evaluate_tagger(
    settings: EvaluationSettings, progress: Progress = no_progress, *, allow_pickle: bool = False
) -> EvaluationOutcome:
    tagger = load_tagger(Path(settings.tagger), resolve_device(settings.device))
    treebank = read_treebank(settings.treebank, settings.language, progress, field="treebank")
    language = tagger.blueprint.vocabulary.choose_language(treebank.language)
    split = settings.split or [*treebank.splits][-1]
    if split not in treebank.splits:
        raise DimprobeError(
            f"{settings.treebank} has no labelled {split} split. It has: {', '.join(treebank.splits)}. "
            "A single file counts as train.",
            field="split",
        )
    sentences, notes = as_in_training(
        treebank.splits[split], tagger.blueprint, settings.device, progress, allow_pickle
    )
    scores = score_sentences(tagger, sentences, language, progress)
    return EvaluationOutcome(
        settings=settings, language=language, split=split, scores=scores, notes=treebank.notes + notes
    )


def score_sentences(
    tagger: Tagger, sentences: Sequence[Sentence], language: str, progress: Progress
) -> Scores:
    gold = [bundle for sentence in sentences for bundle in sentence.bundles]
    predicted = [word.bundle for word in tagger.predict(sentences, language, progress)]
    return score(gold, predicted, tagger.blueprint.vocabulary.bundles)
