"""Token accuracy and F1. Labels are compared as text, so a value never seen in training is an error."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from probing.devices import resolve_device
from probing.encoders.encoder import OpenEncoder
from probing.errors import DimprobeError
from probing.outcomes.tagger import EvaluationOutcome
from probing.progress import Progress, no_progress
from probing.schema.tagger_jobs import CONFIDENT, EvaluationSettings, TaggingScores
from probing.tagger.card import Bundle, Sentence
from probing.tagger.network import Tagger, load_tagger
from probing.tagger.training_data import as_in_training, read_treebank


def evaluate_tagger(
    settings: EvaluationSettings, open_encoder: OpenEncoder, progress: Progress = no_progress
) -> EvaluationOutcome:
    tagger = load_tagger(Path(settings.tagger), resolve_device(settings.device))
    treebank = read_treebank(settings.dataset, settings.language, progress, field="dataset")
    language = tagger.blueprint.vocabulary.choose_language(treebank.language)
    split = settings.split or [*treebank.splits][-1]
    if split not in treebank.splits:
        raise DimprobeError(
            f"{settings.dataset} has no labelled {split} split. It has: {', '.join(treebank.splits)}. "
            "A single file counts as train.",
            field="split",
        )
    sentences, notes = as_in_training(treebank.splits[split], tagger.blueprint, open_encoder, progress)
    scores = score_sentences(tagger, sentences, language, progress)
    return EvaluationOutcome(
        settings=settings, language=language, split=split, scores=scores, notes=treebank.notes + notes
    )


def score_sentences(
    tagger: Tagger, sentences: Sequence[Sentence], language: str, progress: Progress
) -> TaggingScores:
    gold = [bundle for sentence in sentences for bundle in sentence.bundles]
    tagged = tagger.predict(sentences, language, progress)
    scores = score(gold, [word.bundle for word in tagged], tagger.blueprint.vocabulary.bundles)
    confident = [
        truth.get(category) == value
        for truth, word in zip(gold, tagged, strict=True)
        for category, value in word.bundle.items()
        if word.confidence[category] >= CONFIDENT
    ]
    share = len(confident) / max(1, sum(len(word.bundle) for word in tagged))
    return scores.model_copy(
        update={"confident_share": share, "confident_precision": fmean(confident) if confident else None}
    )


def score(gold: Sequence[Bundle], predicted: Sequence[Bundle], seen: Iterable[Bundle]) -> TaggingScores:
    """`seen` are the bundles of training. At least one gold word must have a label."""
    words = list(zip(gold, predicted, strict=True))
    wanted = Counter(pair for bundle in gold for pair in bundle.items())
    given = Counter(pair for bundle in predicted for pair in bundle.items())
    right = Counter(pair for truth, guess in words for pair in truth.items() & guess.items())
    pairs = sorted(wanted | given)

    def f1(among: list[tuple[str, str]]) -> float:
        return 2 * sum(right[pair] for pair in among) / sum(wanted[pair] + given[pair] for pair in among)

    known = {frozenset(bundle.items()) for bundle in seen}
    new = [truth == guess for truth, guess in words if frozenset(truth.items()) not in known]
    return TaggingScores(
        words=len(words),
        accuracy=fmean(truth == guess for truth, guess in words),
        micro_f1=f1(pairs),
        macro_f1=fmean(f1([pair]) for pair in pairs),
        weighted_f1=fmean([f1([pair]) for pair in pairs], [wanted[pair] for pair in pairs]),
        category_f1={
            category: f1([pair for pair in pairs if pair[0] == category]) for category in dict(pairs)
        },
        new_bundles=len(new),
        new_bundles_right=sum(new),
    )
