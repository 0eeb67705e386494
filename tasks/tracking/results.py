"""One attribute at one layer, as an MLflow run. A curve's step is the number of dimensions."""

from dataclasses import asdict

from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Curves, Intervals, Result
from probing.stats.aggregates import steps_up_to
from tasks.tracking.keys import key
from tasks.tracking.runs import Run

_MILESTONES = (1, 2, 5, 10, 20, 50)
_SUMMARISED = ("lbnmi", "lba", "nmi", "accuracy")


def log_result(run: Run, result: Result, settings: ProbeSettings) -> None:
    identity = result.model_dump(include={"attribute", "layer", "language", "model_revision", "data_hash"})
    run.params(settings.model_dump(mode="json") | identity)
    run.params({"values": result.values, "dimensions": result.dimensions, "width": result.width})
    run.params({key("fitted", name): value for name, value in result.fitted.items()})
    run.tags(identity | result.model_dump(include={"treebank", "model", "estimator"}))
    run.tags(
        {"model_labelled": str(result.model_labelled).lower(), "warnings": " ".join(result.warnings) or None}
    )

    _log_curves(run, [], result.dimensions, result.curves, result.intervals)
    _log_summaries(run, result)
    for name, control in result.controls.items():
        _log_curves(run, ["control", name], control.dimensions, control.curves, control.intervals)
        run.curve(key("control", name, "selectivity"), control.selectivity)
        run.metrics({key("control", name, "majority_accuracy"): control.majority_accuracy})
    for name, ranking in result.rankings.items():
        _log_curves(run, ["ranking", name], ranking.dimensions, ranking.curves, ranking.intervals)
        run.curve(key("ranking", name, "linear_nmi"), ranking.linear_nmi, ranking.linear_steps)
        run.curve(key("ranking", name, "linear_accuracy"), ranking.linear_accuracy, ranking.linear_steps)
    if result.stability:
        run.curve("stability", result.stability.frequency)
    if effect_of_precision := result.precision_effect:
        run.metrics({key("precision", name): figure for name, figure in effect_of_precision})
    if result.intervention:
        run.metrics({"intervention/words": result.intervention.words})
        for effect in result.intervention.effects:
            scores = effect.model_dump(exclude={"change", "dimensions"})
            run.metrics(
                {
                    key("intervention", effect.change, effect.dimensions, name): score
                    for name, score in scores.items()
                }
            )


def _log_curves(
    run: Run, prefix: list[str], dimensions: list[int], curves: Curves, intervals: Intervals | None
) -> None:
    run.curve(key(*prefix, "dimension"), dimensions)
    versions = {"": curves, **({"_low": intervals.low, "_high": intervals.high} if intervals else {})}
    for suffix, version in versions.items():
        for metric, values in asdict(version).items():
            run.curve(key(*prefix, metric + suffix), values)


def _log_summaries(run: Run, result: Result) -> None:
    for step in steps_up_to(len(result.dimensions), _MILESTONES):
        run.metrics({f"{name}_at_{step}": getattr(result.curves, name)[step - 1] for name in _SUMMARISED})
    run.metrics(
        result.model_dump(include={"entropy", "majority_accuracy", "full_accuracy", "constant_dimensions"})
    )
    run.metrics({f"dimensions_to_{share}": count for share, count in result.dimensions_to_reach.items()})
    run.metrics({key("tokens", split): count for split, count in result.tokens.items()})
    for value, scores in result.per_value.items():
        run.metrics({key("value", value, name): score for name, score in asdict(scores).items()})
