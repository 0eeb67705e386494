"""A result in a few sentences, which claim no more than its intervals and paired tests support."""

from collections.abc import Sequence

from probing.schema.curves import Score
from probing.schema.results import Baseline, Result
from probing.stats.replicates import Estimate, estimate

# The first dimensions suffice once they reach this share of the score of them all.
_SUFFICIENT = 0.95
# An interval of the leading score that is wider than this says little.
_WIDE = 0.3
_SELDOM = 0.5


def sufficient(result: Result) -> int:
    """How few of the selected dimensions come within 5% of the score of them all."""
    curve = getattr(result.curves, result.headlines[0].name)
    if curve[-1] <= 0:
        return len(curve)
    return next(count for count, score in enumerate(curve, 1) if score >= _SUFFICIENT * curve[-1])


def verdict(result: Result) -> str:
    """How few dimensions hold the label, and which is first."""
    total, noun, first = len(result.dimensions), noun_of(result), result.dimension_names[0]
    scores = [each for each in result.headlines if each.name in ("lbnmi", "lba")] or result.headlines[:1]
    curve, doubt = getattr(result.curves, scores[0].name), _against_chance(result)
    count = total if doubt else sufficient(result)
    if first.isdigit():
        first = f"number {first} of {result.layer_phrase}"
    subject = f"One {noun}, {first}, gives" if count == 1 else f"{count} {noun}s, led by {first}, give"
    figures = " and ".join(
        f"{each.label} {getattr(result.curves, each.name)[count - 1]:z.2f}" for each in scores
    )
    if doubt or total == 1:
        return f"{subject} {figures}{doubt}."
    if count == total:
        return f"{subject} {figures}; the first alone gives {curve[0]:z.2f}."
    gain, rest = round(curve[-1], 2) - round(curve[count - 1], 2), total - count
    adds = f"{'add' if rest > 1 else 'adds'} {f'{gain:.2f}' if gain > 0.005 else 'nothing'}"
    return f"{subject} {figures}; {rest} more {adds}."


def in_context(result: Result, among: int = 1) -> str:
    """The score of all the dimensions with its interval, against the baselines; and the chief doubt."""
    scores, total = result.curves.against_chance, len(result.dimensions)
    lead, *others = (estimate(result.curves, result.intervals, score.name) for score in scores)
    interval = "" if lead.low is None else f" (95% interval {lead.low:z.2f} to {lead.high:z.2f})"
    figures = f"{scores[0].label} {lead.mean:z.2f}{interval}"
    figures += "".join(
        f" and {score.label} {each.mean:z.2f}" for score, each in zip(scores[1:], others, strict=True)
    )
    subject = "It gives" if total == 1 else f"All {total} give"
    if among > 1:
        subject = f"At the best of {among} layers on {'test' if result.on_dev is None else 'dev'}, {subject.lower()}"
    sentences = [
        f"{subject} {figures}.",
        _against_baselines(result, scores),
        _chief_doubt(result, lead, among),
    ]
    return " ".join(filter(None, sentences))


def noun_of(result: Result) -> str:
    if result.sae:
        return "SAE feature"
    return {"mlp": "neuron", "residual": "dimension"}.get(result.site, f"{result.site} dimension")


def _against_chance(result: Result) -> str:
    """The end of a sentence, unless the leading score is clearly above chance or has no interval."""
    if not result.intervals:
        return ""
    scores, lows = result.curves.against_chance, result.intervals.low
    clear = [score for score in scores if getattr(lows, score.name)[-1] > (score.chance or 0)]
    if scores[0] in clear:
        return ""
    if result.lower_bounds:
        return f"; the raw {scores[0].label} is not clearly above chance"
    if clear:
        return f"; only {clear[0].label} is clearly above chance"
    return ", which is not clearly above chance"


def _against_baselines(result: Result, scores: Sequence[Score]) -> str:
    whole = (
        f"all {result.shortlist:,} shortlisted {noun_of(result)}s" if result.shortlist else "the whole vector"
    )
    rivals = {"dense": f"a linear probe on {whole}", "text": "the spelling alone"}
    clauses = [
        f"{_comparison(baseline, scores)} {rivals[name]} "
        f"({', '.join(f'{score.label} {baseline.scores[score.name]:z.2f}' for score in scores)})"
        for name, baseline in result.baselines.items()
    ]
    return f"That is {', and '.join(clauses)}." if clauses else ""


def _comparison(baseline: Baseline, scores: Sequence[Score]) -> str:
    """By the leading score. Where that shows nothing, by another, which is then named."""
    if not baseline.differences:
        return "untested against"
    for score in scores:
        if sign := baseline.differences[score.name].sign:
            return f"{'better' if sign > 0 else 'worse'}{'' if score == scores[0] else f' in {score.label}'} than"
    return "not clearly different from"


def _chief_doubt(result: Result, lead: Estimate, among: int) -> str:
    """The first that applies, from the gravest down."""
    text = result.baselines.get("text")
    if lead.low is None or lead.high is None:
        return "Without an interval, this may be chance."
    if lead.high - lead.low > _WIDE:
        return f"Only {result.scored:,} examples were scored, so the figures are rough."
    if result.model_labelled:
        return "The labels are a tagger's, not annotators'."
    if among > 1 and result.on_dev is None:
        return "Choosing the layer on test flatters it; a dev score would choose fairly."
    if text and not (text.differences and text.differences[result.curves.lead.name].sign > 0):
        return "So this does not show that these dimensions hold more than the spelling tells."
    if result.folds and 2 * sum(share < _SELDOM for share in result.folds.recurrence) > len(
        result.dimensions
    ):
        return f"Most of these {noun_of(result)}s recur in under half of the folds, so others would serve."
    if not text:
        return "No text baseline was run, so the spelling alone may do as well."
    return "That the label can be read there does not show that the model uses it."
