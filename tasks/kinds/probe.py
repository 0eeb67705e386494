"""A probe: one dataset and one model, with all its layers and attributes."""

from dataclasses import asdict
from pathlib import Path, PurePath

from probing.encoders.naming import parse_source
from probing.io.disk import digest_of, write_record
from probing.report.rows import Row, linear_curves, prediction_rows, tidy_rows
from probing.schema.applications import ApplyOutcome, ApplySettings
from probing.schema.curves import Curves, Intervals, with_maxima
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome, Result
from probing.stats.aggregates import steps_up_to
from tasks.kinds.kind import SOME_ID, Finished, Kind
from tasks.tracking.runs import Run, key

_MILESTONES = (1, 2, 5, 10, 20, 50)


class ProbeKind(Kind[ProbeSettings, ProbeOutcome]):
    name = "probe"
    route = "/probes"
    description = "Which dimensions of one model encode the attributes of one dataset."
    example = {"dataset": "sample", "attributes": ["Tense"], "k": 10}
    settings_model = ProbeSettings
    outcome_model = ProbeOutcome

    def device(self, settings: ProbeSettings) -> str:
        gains_from_gpu = (
            parse_source(settings.model).uses_gpu or settings.labels_from or settings.engine == "triton"
        )
        return "cpu" if settings.device == "auto" and not gains_from_gpu else settings.device

    def title(self, settings: ProbeSettings) -> str:
        return f"{PurePath(settings.treebank).name[:100]} · {PurePath(settings.model).name[:100]}"

    def variant(self, settings: ProbeSettings) -> str:
        usual = ProbeSettings(treebank=settings.treebank, preset=settings.preset).model_dump()
        chosen = settings.model_dump(exclude={"model", "missing_attributes", "dev_score", "device", "engine"})
        return ", ".join(
            f"{name}={'+'.join(map(str, value)) if isinstance(value, list) else PurePath(str(value)).name}"
            for name, value in chosen.items()
            if value != usual[name] or (name == "preset" and value)
        )

    def rows(self, outcome: ProbeOutcome) -> list[Row]:
        return tidy_rows(outcome.results)

    def outcome_so_far(self, settings: ProbeSettings, checkpoint: Path) -> ProbeOutcome:
        results = [Result.model_validate_json(file.read_bytes()) for file in checkpoint.glob("*/result.json")]
        return ProbeOutcome(
            settings=settings, results=sorted(results, key=lambda each: (each.attribute, each.layer))
        )

    def log_children(self, finished: Finished[ProbeOutcome], parent: Run) -> ProbeOutcome:
        outcome, results = finished.outcome, []
        for position, result in enumerate(outcome.results):
            # A later attempt may find other data or weights, and its result is then another.
            identity = f"{result.folder}/{digest_of([result.data_hash, result.model_revision])[:8]}"
            run = parent.child(identity, f"{result.attribute} · {result.place} · {finished.title}", position)
            results.append(result.model_copy(update={"run_id": run.id}))
            write_record(finished.folder / result.folder / "result.json", results[-1])
            if not run.is_complete:
                with run.ending():
                    _log_result(run, result, outcome.settings)
                    run.artifacts(finished.folder / result.folder)
        return outcome.model_copy(update={"results": results})

    def log(self, finished: Finished[ProbeOutcome], run: Run) -> None:
        outcome = finished.outcome
        for result in outcome.results:
            run.tags(
                result.model_dump(include={"dataset", "treebank", "language", "model_revision", "data_hash"})
            )
            run.tags({"model_labelled": str(result.model_labelled).lower()})
            for name in (score.summary.name for score in result.curves.headlines):
                run.curve(key(name, result.attribute, layer_key(result)), getattr(result.curves, name))
        run.metrics({key("skipped", reason): count for reason, count in outcome.skipped.items()})
        run.artifacts(finished.folder, subfolders=False)


class ApplyKind(Kind[ApplySettings, ApplyOutcome]):
    name = "application"
    route = "/applications"
    description = "Predict the values of new words with a stored probe."
    example = {"result": SOME_ID, "file": f"upload-{SOME_ID}"}
    settings_model = ApplySettings
    outcome_model = ApplyOutcome

    def title(self, settings: ApplySettings) -> str:
        return f"predictions · {PurePath(settings.file).name[:100]}"

    def rows(self, outcome: ApplyOutcome) -> list[Row]:
        return prediction_rows(outcome.predictions, outcome.unit)

    def log(self, finished: Finished[ApplyOutcome], run: Run) -> None:
        run.tags({"model_labelled": "true"})
        run.metrics({"predictions": len(finished.outcome.predictions)})
        run.artifacts(finished.folder)


def layer_key(result: Result) -> str:
    """As in `layer 12` or `layers 1-4 7`: a key can hold neither a dash nor a comma."""
    return result.layer_phrase.replace("–", "-").replace(",", "")


def _log_result(run: Run, result: Result, settings: ProbeSettings) -> None:
    """A curve's step is the number of dimensions."""
    identity = result.model_dump(include={"attribute", "site", "language", "model_revision", "data_hash"})
    identity["layer"] = result.layer_label
    run.params(settings.model_dump(mode="json") | identity)
    run.params({"values": result.values, "dimensions": result.dimensions, "width": result.width})
    run.params({key("software", name): value for name, value in result.software or ()})
    run.dataset(result.dataset, result.data_hash, settings.treebank)
    run.tags({"dimension_names": result.dimension_names or None})
    run.metrics({"sae_explained_variance": result.sae.explained_variance if result.sae else None})
    run.params({key("fitted", name): value for name, value in result.fitted.items()})
    run.tags(identity | result.model_dump(include={"dataset", "treebank", "model", "estimator"}))
    run.tags(
        {"model_labelled": str(result.model_labelled).lower(), "warnings": " ".join(result.warnings) or None}
    )

    _log_curves(run, [], result.dimensions, result.curves, result.intervals)
    _log_summaries(run, result)
    if result.layer_widths:
        run.curve("dimension_layer", result.dimension_layers)
    for name, control in result.controls.items():
        _log_curves(run, ["control", name], control.dimensions, control.curves, control.intervals)
        run.curve(key("control", name, "selectivity"), control.selectivity)
        run.metrics({key("control", name, "majority_accuracy"): control.majority_accuracy})
    for name, ranking in result.rankings.items():
        _log_curves(run, ["ranking", name], ranking.dimensions, ranking.curves, ranking.intervals)
        for score, curve in linear_curves(ranking).items():
            run.curve(key("ranking", name, f"linear_{score.name}"), curve, ranking.linear_steps)
    for name, baseline in result.baselines.items():
        run.metrics({key("baseline", name, score): figure for score, figure in baseline.scores.items()})
        run.metrics(
            {key("baseline", name, f"{score}_p"): gap.p_value for score, gap in baseline.differences.items()}
        )
    if result.folds:
        run.curve("recurrence", result.folds.recurrence)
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
        for metric, values in version.named().items():
            run.curve(key(*prefix, metric + suffix), values)


def _log_summaries(run: Run, result: Result) -> None:
    names = [score.name for score in with_maxima(result.curves.headlines)]
    for step in steps_up_to(len(result.dimensions), _MILESTONES):
        run.metrics({f"{name}_at_{step}": getattr(result.curves, name)[step - 1] for name in names})
    run.metrics(
        result.model_dump(include={"entropy", "majority_accuracy", "full_accuracy", "constant_dimensions"})
    )
    run.metrics({f"dimensions_to_{share}": count for share, count in result.dimensions_to_reach.items()})
    run.metrics({key("tokens", split): count for split, count in result.tokens.items()})
    for value, scores in result.per_value.items():
        run.metrics({key("value", value, name): score for name, score in asdict(scores).items()})
