"""A probe's outcome as tables and remarks."""

from collections.abc import Sequence

from probing.data.values import in_order
from probing.encoders.naming import parse_source
from probing.report.probe.answer import answers
from probing.report.rows import checks_of, linear_curves
from probing.report.view import Cell, Table, View, left_out
from probing.schema.curves import Score
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Control, Folds, Ranking, Result
from probing.stats.aggregates import most_steps, steps_up_to
from probing.stats.replicates import estimate
from probing.wording import listing

MODEL_LABELLED = "These results are model-labelled: their labels came from a tagger."
EARLY_STEPS = (2, 10)
_MOST_VALUES = 8
_HINT = "This searched the last layer only. To search every neuron of the model, add {}."


def probe_view(
    results: Sequence[Result],
    settings: ProbeSettings | None,
    skipped: dict[str, int],
    notes: Sequence[str],
    unit: str,
) -> View:
    remarks = [*left_out(skipped, unit), *notes]
    if not results:
        return View(
            "", [], ["None of the attributes asked for is eligible, so there are no results."], remarks
        )
    first = results[0]
    labels = f"{settings.label_schema} labels" if settings and unit == "word" else f"labelled {unit}s"
    method = f"{first.estimator} estimator" if any(result.values for result in results) else "regression"
    checks = [
        _identity(result) | {"Control or ranking": name} | check_cells(check)
        for result in results
        for name, check in checks_of(result).items()
    ]
    return View(
        f"{first.dataset} · {first.model_name} · {labels} · {method}",
        [
            scores_table(results),
            *(table for table in (baselines_table(results), Table(checks)) if table.rows),
        ],
        _findings(results),
        remarks
        + [f"Warning ({r.attribute}, {r.layer_phrase}): {text}" for r in results for text in r.warnings],
        (_HINT.format("--preset neurons"), _HINT.format('preset="neurons"'))
        if settings and _left_to_defaults(settings, first)
        else None,
    )


def scores_table(results: Sequence[Result]) -> Table:
    steps = most_steps(results)
    leads = dict.fromkeys(result.curves.lead for result in results)
    rows = []
    for result in results:
        rows.append(_identity(result) | score_cells(result, steps))
        rows += [_baseline_cells(result, name, steps) for name in result.baselines]
    where = "On every example, in folds" if all(each.folds for each in results) else "On the test split"
    where += " or in folds" * (len({bool(each.folds) for each in results}) > 1)
    return Table(rows, caption="\n".join([f"{where}, @n with up to n dimensions.", *map(explained, leads)]))


def _baseline_cells(result: Result, name: str, steps: int) -> dict[str, Cell]:
    baseline = result.baselines[name]
    cells = _identity(result) | {"First\ndimensions": f"({name} baseline)"}
    cells |= {f"{score.label}\n@{steps}": baseline.scores[score.name] for score in result.curves.headlines}
    return cells | {"95%\ninterval": _range(*baseline.intervals.get(result.curves.lead.name, (None, None)))}


def _range(low: float | None, high: float | None) -> str | None:
    return None if low is None else f"{low:z.2f}–{high:z.2f}"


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


def score_cells(result: Result, steps: int) -> dict[str, Cell]:
    """Every headline score with `steps` dimensions."""
    curves, lead = result.curves.named(), result.curves.lead
    cells: dict[str, Cell] = {"First\ndimensions": " ".join(result.names[:2])}
    if result.on_dev is not None:
        cells[f"Dev\n{lead.label}"] = result.on_dev
    # Only one more column fits in 80: the running maximum or, where there is none, an earlier step.
    step = steps if lead.best else steps_up_to(steps, EARLY_STEPS)[-2:][0]
    cells[f"{lead.summary.label}\n@{step}"] = curves[lead.summary.name][:step][-1]
    for score in result.curves.headlines:
        last = estimate(result.curves, result.intervals, score.name)
        cells[f"{score.label}\n@{steps}"] = last.mean
        if score == lead:
            cells["95%\ninterval"] = _range(last.low, last.high)
        if score.reference:
            cells[score.reference.label] = getattr(result, score.reference.name)
    return cells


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
    return "\n".join(f"{each.label} is {each.meaning}." for each in (score, score.best) if each)


def listed_values(result: Result) -> str:
    return listing(in_order(result.values), _MOST_VALUES)


def with_values(attribute: str, values: str) -> str:
    return f"{attribute} ({values})" if values else attribute


def _left_to_defaults(settings: ProbeSettings, result: Result) -> bool:
    """Whether a Hugging Face model was probed with no word on where to look."""
    chose = settings.layers != "last" or settings.site or settings.sae or settings.preset or settings.joint
    return not chose and not result.model_file and parse_source(settings.model).kind == "transformer"


def _identity(result: Result) -> dict[str, Cell]:
    return {"Attribute": result.attribute, "Layer": result.layer_label}


def _findings(results: Sequence[Result]) -> list[str]:
    tasks = dict.fromkeys(with_values(each.attribute, listed_values(each)) for each in results)
    findings, first = [*answers(results), f"Probed: {'; '.join(tasks)}."], results[0]
    if first.sae and (share := first.sae.explained_variance) is not None:
        which = "The poorest SAE" if first.layer_widths else "The SAE"
        findings.append(f"{which} reconstructs {max(share, 0):.0%} of the variance at {first.layer_phrase}.")
    if len(results) == len(tasks):
        findings += (_recurrence(result, result.folds) for result in results if result.folds)
    if any(result.model_labelled for result in results):
        findings.append(MODEL_LABELLED)
    if any(result.stability or result.intervention for result in results):
        findings.append("Stability and interventions are in the report, and in each result's JSON.")
    return findings


def _recurrence(result: Result, folds: Folds) -> str:
    shares = zip(result.names, folds.recurrence, strict=True)
    counts = listing([f"{name} ({share * folds.count:.0f})" for name, share in shares], _MOST_VALUES)
    return f"How many of the {folds.count} folds selected each again for {result.attribute}: {counts}."
