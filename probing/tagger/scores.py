"""Token accuracy and F1. Labels are compared as text, so a value never seen in training is an error."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from probing.tagger.records import Scores
from probing.tagger.vocabulary import Bundle


def score(gold: Sequence[Bundle], predicted: Sequence[Bundle], seen: Iterable[Bundle]) -> Scores:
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
    return Scores(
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
