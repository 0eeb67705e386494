"""A probe's results in sentences and tables, which claim no more than its intervals and paired tests allow."""

from collections.abc import Iterable, Sequence

from probing.data.values import in_order
from probing.report.rows import checks_of, linear_curves
from probing.report.view import Cell, Table
from probing.schema.curves import Score
from probing.schema.results import Baseline, Control, Ranking, Result
from probing.stats.aggregates import Estimate, estimate, score_at
from probing.wording import COMPARISONS, SURFACES, listing

# The first dimensions suffice once they reach this share of the score of them all.
_SUFFICIENT = 0.95
# An interval of the leading score that is wider than this says little.
_WIDE = 0.3
_SELDOM = 0.5


def sufficient(result: Result) -> int:
    """How few of the selected dimensions come within 5% of what they all score above chance."""
    score = _quoted(result)[0]
    gains = [each - (score.chance or 0) for each in getattr(result.curves, score.name)]
    if gains[-1] <= 0:
        return 1 if result.is_above_chance else len(gains)
    return next(count for count, gain in enumerate(gains, 1) if gain >= _SUFFICIENT * gains[-1])


def _quoted(result: Result) -> list[Score]:
    return [each for each in result.headlines if each.name in ("lbnmi", "lba")] or [result.deciding]


def verdict(result: Result) -> str:
    """How few dimensions hold the label, and which is first."""
    total, noun, first = len(result.dimensions), noun_of(result), result.dimension_names[0]
    scores = _quoted(result)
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
    gain, rest = curve[-1] - curve[count - 1], total - count
    adds = f"{'add' if rest > 1 else 'adds'} {f'{gain:.2f}' if gain > 0.005 else 'nothing'}"
    return f"{subject} {figures}; {rest} more {adds}."


def in_context(result: Result, among: int = 1) -> str:
    """The score of all the dimensions with its interval, against the baselines; and the chief doubt."""
    scores = list(dict.fromkeys([result.deciding, *result.curves.against_chance]))
    total = len(result.dimensions)
    lead, *others = (estimate(result.curves, result.intervals, score.name) for score in scores)
    interval = "" if lead.low is None else f" (95% interval {lead.low:z.2f} to {lead.high:z.2f})"
    figures = f"{scores[0].label} {lead.mean:z.2f}{interval}"
    figures += "".join(
        f" and {score.label} {each.mean:z.2f}" for score, each in zip(scores[1:], others, strict=True)
    )
    subject = "It gives" if total == 1 else f"All {total} give"
    if among > 1:
        which = f"deepest of {among} layers" if result.on_dev is None else f"best of {among} layers on dev"
        subject = f"At the {which}, {subject.lower()}"
    sentences = [
        f"{subject} {figures}.",
        _against_baselines(result, scores),
        _chief_doubt(result, lead),
    ]
    return " ".join(filter(None, sentences))


def noun_of(result: Result) -> str:
    return noun_at(result.site, bool(result.sae))


def noun_at(site: str, has_sae: bool) -> str:
    """What a dimension at this site is called."""
    if has_sae:
        return "SAE feature"
    return {"mlp": "neuron", "experts": "neuron", "residual": "dimension"}.get(site, f"{site} dimension")


def _against_chance(result: Result) -> str:
    """The end of a sentence, unless the result is clearly above chance or has no interval."""
    if not result.intervals or result.is_above_chance:
        return ""
    return (
        "; the raw scores are not clearly above chance"
        if result.lower_bounds
        else ", which is not clearly above chance"
    )


def _against_baselines(result: Result, scores: Sequence[Score]) -> str:
    whole = (
        f"all {result.shortlist:,} shortlisted {noun_of(result)}s" if result.shortlist else "the whole vector"
    )
    rivals = {"dense": f"a linear probe on {whole}", "text": f"{SURFACES[result.medium]} alone"}
    clauses = [
        f"{_comparison(result, baseline)} {rivals[name]} "
        f"({', '.join(f'{score.label} {baseline.scores[score.name]:z.2f}' for score in scores)})"
        for name, baseline in result.baselines.items()
    ]
    return f"That is {', and '.join(clauses)}." if clauses else ""


def _comparison(result: Result, baseline: Baseline) -> str:
    if not baseline.differences:
        return "untested against"
    return COMPARISONS[_sign(result, baseline)]


def _sign(result: Result, baseline: Baseline) -> int:
    """1 if the result clearly beats the baseline, −1 if it clearly loses, and 0 otherwise.

    The winner must also be above chance, since of two probes that know nothing one can still be the less lucky.
    """
    difference, by_rank = baseline.differences.get(result.deciding.name), result.curves.by_rank
    if not (difference and difference.sign):
        return 0
    baseline_is_above = baseline.intervals[by_rank.name][0] > (by_rank.chance or 0)
    return difference.sign if (result.is_above_chance if difference.sign > 0 else baseline_is_above) else 0


def _chief_doubt(result: Result, lead: Estimate) -> str:
    """The gravest doubt that applies to this result."""
    text = result.baselines.get("text")
    if lead.low is None or lead.high is None:
        return "Without an interval, this may be chance."
    if lead.high - lead.low > _WIDE:
        return f"Only {result.scored:,} examples were scored, so the figures are rough."
    if text and _sign(result, text) <= 0:
        return f"So this does not show that these dimensions hold more than {SURFACES[result.medium]} tell."
    if result.folds and 2 * sum(share < _SELDOM for share in result.folds.recurrence) > len(
        result.dimensions
    ):
        return f"Most of these {noun_of(result)}s recur in under half of the folds, so others would serve."
    if not text:
        return f"No text baseline was run, so {SURFACES[result.medium]} alone may do as well."
    return "That the label can be read there does not show that the model uses it."


MODEL_LABELLED = (
    "These results are model-labelled: their labels came from a tagger or from a model's answers."
)

_MOST_VALUES = 8

_INTERVAL = "95% interval"


def _baseline_name(result: Result, name: str) -> str:
    return SURFACES[result.medium] if name == "text" and result.medium != "text" else f"{name} baseline"


def baselines_table(results: Sequence[Result]) -> Table:
    """The paired tests."""
    rows: list[dict[str, Cell]] = [
        {
            **_identity(result),
            "Baseline": _baseline_name(result, name).removesuffix(" baseline"),
            "Score": score.label,
            "Difference": gap.estimate,
            "95% interval": f"{gap.low:z.3f} to {gap.high:z.3f}",
            "p": gap.p_value,
        }
        for result in results
        for name, baseline in result.baselines.items()
        for score in result.curves.against_chance
        if (gap := baseline.differences.get(score.name))
    ]
    return Table(rows, "The selected dimensions minus each baseline, on the same examples:")


def check_cells(check: Control | Ranking) -> dict[str, Cell]:
    scores = check.curves.headlines
    cells: dict[str, Cell] = {
        each.label: estimate(check.curves, check.intervals, each.name) for each in scores
    }
    if isinstance(check, Control) and check.selectivity:
        cells["Selectivity"] = check.selectivity[-1]
    return cells


def controls_table(result: Result) -> Table:
    references = [score.reference for score in result.curves.headlines if score.reference]
    return Table(
        [
            {"Control": name.replace("_", " "), **check_cells(control)}
            | {each.label: getattr(control, each.name) for each in references}
            for name, control in result.controls.items()
        ]
    )


def rankings_table(result: Result) -> Table:
    return Table(
        [
            {"Ranking": name, "Dimensions": len(ranking.dimensions), **check_cells(ranking)}
            | {f"{score.label}, linear probe": curve[-1] for score, curve in linear_curves(ranking).items()}
            for name, ranking in result.rankings.items()
        ]
    )


def explained(score: Score) -> str:
    return f"{score.label} is {score.meaning}."


def listed_values(result: Result) -> str:
    return listing(in_order(result.values), _MOST_VALUES)


def with_values(attribute: str, values: str) -> str:
    return f"{attribute} ({values})" if values else attribute


def _identity(result: Result) -> dict[str, Cell]:
    return {"Attribute": result.attribute, "Layer": result.layer_label}


def scores_table(results: Sequence[Result]) -> Table:
    """A lone result has rows for its first dimensions, its baselines and its checks. Several have a row each."""
    rows = _rows_of(results[0]) if len(results) == 1 else list(map(_row_among_others, results))
    in_folds = {bool(each.folds) for each in results}
    where = "On every example, in folds" if in_folds == {True} else "On the test split"
    if len(in_folds) > 1:
        where += " or in folds"
    leads = dict.fromkeys(each for result in results for each in (result.curves.lead, result.headlines[0]))
    return Table(rows, caption=" ".join([f"{where}.", *map(explained, leads)]))


def _rows_of(result: Result) -> list[dict[str, Cell]]:
    total, lead = len(result.dimensions), result.curves.lead.name
    counts = dict.fromkeys([1, sufficient(result), total])
    rows = [{"Probe on": _first(result, count)} | score_cells(result, count) for count in counts]
    for name, baseline in result.baselines.items():
        scores = {shown.label: baseline.scores[raw.name] for raw, shown in _shown(result)}
        rows.append(
            {
                "Probe on": _baseline_name(result, name),
                **scores,
                _INTERVAL: _range(*baseline.intervals.get(lead, ())),
            }
        )
    for name, check in checks_of(result).items():
        if name != "greedy":
            rows.append({"Probe on": name.replace("_", " ")} | _cells(check, result.headlines, total))
    return rows


def _row_among_others(result: Result) -> dict[str, Cell]:
    """Each baseline and control is a column, of its leading score."""
    total, lead = len(result.dimensions), result.curves.lead
    row = _identity(result) | {"Probe on": _first(result, total)} | score_cells(result, total)
    for name, baseline in result.baselines.items():
        row[f"{name.capitalize()} {lead.label}"] = baseline.scores[lead.name]
    for name, control in result.controls.items():
        row[f"{name.replace('_', ' ').capitalize()} {lead.label}"] = getattr(control.curves, lead.name)[-1]
    return row


def score_cells(result: Result, count: int) -> dict[str, Cell]:
    """The headline scores of the first `count` dimensions."""
    cells = _cells(result, result.headlines, count)
    if result.lower_bounds:  # A running maximum hides a fall in the raw score.
        cells[result.curves.lead.label] = score_at(result, result.curves.lead.name, count)
    if result.on_dev is not None and count >= len(result.dimensions):
        cells[f"Dev {result.curves.lead.label}"] = result.on_dev
    return cells


def _cells(scored: Result | Control | Ranking, scores: Sequence[Score], count: int) -> dict[str, Cell]:
    """Cells for the scores of the first `count` dimensions, or of all if a ranking is shorter."""
    cells: dict[str, Cell] = {}
    for score in scores:
        found = estimate(scored.curves, scored.intervals, score.name, min(count, len(scored.dimensions)))
        cells[score.label] = found.mean
        if score == scores[0]:
            cells[_INTERVAL] = _range(found.low, found.high)
    return cells


def _shown(result: Result) -> Iterable[tuple[Score, Score]]:
    """Each raw score with the one that is shown for it, which under the paper's preset is its running maximum."""
    return zip(result.curves.headlines, result.headlines, strict=True)


def _first(result: Result, count: int) -> str:
    first = result.dimension_names[0]
    return first if count == 1 else f"{first} and {count - 1} more"


def _range(low: float | None = None, high: float | None = None) -> str | None:
    if low is None:
        return None
    return f"{low:z.2f} to {high:z.2f}" if low < -0.005 else f"{low:z.2f}–{high:z.2f}"
