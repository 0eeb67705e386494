"""A probe's results as tables."""

from collections.abc import Iterable, Sequence

from probing.data.values import in_order
from probing.report.rows import checks_of, linear_curves
from probing.report.verdict import sufficient
from probing.report.view import Cell, Table
from probing.schema.curves import Score
from probing.schema.results import Control, Ranking, Result
from probing.stats.aggregates import score_at
from probing.stats.replicates import estimate
from probing.wording import listing

MODEL_LABELLED = "These results are model-labelled: their labels came from a tagger."

_MOST_VALUES = 8

_INTERVAL = "95% interval"
_BASELINES = {"dense": "dense baseline", "text": "text baseline"}


def baselines_table(results: Sequence[Result]) -> Table:
    """The paired tests."""
    rows: list[dict[str, Cell]] = [
        {
            **_identity(result),
            "Baseline": name,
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
            {"Probe on": _BASELINES[name], **scores, _INTERVAL: _range(*baseline.intervals.get(lead, ()))}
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
    """A ranking may be shorter than the result."""
    cells: dict[str, Cell] = {}
    for score in scores:
        found = estimate(scored.curves, scored.intervals, score.name, min(count, len(scored.dimensions)))
        cells[score.label] = found.mean
        if score == scores[0]:
            cells[_INTERVAL] = _range(found.low, found.high)
    return cells


def _shown(result: Result) -> Iterable[tuple[Score, Score]]:
    """Each raw score, with the one that stands for it."""
    return zip(result.curves.headlines, result.headlines, strict=True)


def _first(result: Result, count: int) -> str:
    first = result.dimension_names[0]
    return first if count == 1 else f"{first} and {count - 1} more"


def _range(low: float | None = None, high: float | None = None) -> str | None:
    return None if low is None else f"{low:z.2f}–{high:z.2f}"
