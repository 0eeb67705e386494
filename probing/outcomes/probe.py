"""What a probe found, and what a Python caller can go on to do with it."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from pydantic import PrivateAttr

from probing.data.values import typed_values
from probing.errors import DimprobeError
from probing.io.disk import write_record
from probing.outcomes.base import Metrics, Outcome, skipped_metrics
from probing.outcomes.cards import CardsOutcome
from probing.outcomes.monitor import Monitor
from probing.outcomes.steer import SteerOutcome
from probing.report.rows import Row, linear_curves, summary_rows, tidy_rows, to_dataframe
from probing.report.verdict import (
    MODEL_LABELLED,
    in_context,
    listed_values,
    scores_table,
    verdict,
    with_values,
)
from probing.report.view import View, left_out, paragraphs, views_of
from probing.schema import migrations
from probing.schema.applications import ApplySettings, TransferSettings
from probing.schema.cards import CardsSettings
from probing.schema.curves import with_maxima
from probing.schema.edits import BlockSettings, SteerSettings
from probing.schema.fields import Settings, Unit, migrating
from probing.schema.monitoring import CalibrationSettings
from probing.schema.probe_request import CorpusSettings, ProbeSettings
from probing.schema.results import Control, Ranking, Result
from probing.schema.signatures import takes
from probing.stats.aggregates import group_by, leading, score_at, steps_up_to
from probing.wording import counted_as

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from probing.checks.finding import Finding
    from probing.operations.context import Context

SUMMARY_FILE = "outcome.json"
_MILESTONES = (1, 2, 5, 10, 20, 50)
_MOST_PICTURED_ATTRIBUTES = 6

Found = TypeVar("Found")


class ProbeOutcome(Outcome):
    """What `run` found, `load` read back, or the client fetched."""

    format_version: Literal[3] = 3
    settings: ProbeSettings
    results: list[Result]
    """One for each attribute and layer, or in a joint search for each attribute."""
    unit: Unit = "word"
    skipped: dict[str, int] = {}
    """Examples left out, by reason."""
    skipped_attributes: dict[str, str] = {}
    """Why each named attribute that has no result was left out. `notes` says the same."""

    _migrate = migrating(migrations.probe_outcome_2, migrations.outcome_3)
    # The fitted probes and their scores, by the result's folder, for results whose files are not written yet.
    _findings: dict[str, Any] = PrivateAttr({})
    # Where each result's files were read from. That may be the outcome's own folder, or one that was renamed.
    _places: dict[str, Path] = PrivateAttr({})

    # Makes the context for a later operation, with whatever the first call held in memory.
    _new_context: Callable[[], Any] | None = PrivateAttr(None)

    def view(self) -> View:
        results, remarks = self.results, [*left_out(self.skipped, self.unit), *self.notes]
        if not results:
            return View(
                ["None of the attributes asked for is eligible, so there are no results."],
                "",
                [],
                [],
                remarks,
            )
        groups = group_by(results, lambda result: result.attribute)
        verdicts, findings = [], []
        for attribute, layers in groups.items():
            prefix = f"{attribute}: " if len(groups) > 1 else ""
            verdicts.append(prefix + verdict(leading(layers)))
            findings.append(prefix + in_context(leading(layers), len(layers)))
        first = results[0]
        if self.unit != "word" and (lost := sum(self.skipped.values())):
            reason = max(self.skipped, key=self.skipped.__getitem__)
            mostly = "mostly: " if len(self.skipped) > 1 else ""
            verdicts[-1] += f" Left out: {counted_as(lost, self.unit)} ({mostly}{reason})."
        if first.sae and (share := first.sae.explained_variance) is not None:
            which = "The poorest SAE" if first.layer_widths else "The SAE"
            findings.append(
                f"{which} reconstructs {max(share, 0):.0%} of the variance at {first.layer_phrase}."
            )
        if any(result.model_labelled for result in results):
            findings.append(MODEL_LABELLED)
        if any(result.stability or result.intervention for result in results):
            findings.append("Stability and interventions are in the report, and in each result's JSON.")
        tasks = "; ".join(dict.fromkeys(with_values(each.attribute, listed_values(each)) for each in results))
        where = f", {first.place}" if len(results) == len(groups) else ""
        heading = f"{tasks} in {first.dataset} · {first.model_name}{where}"
        remarks += [
            f"Warning ({r.attribute}, {r.layer_phrase}): {text}" for r in results for text in r.warnings
        ]
        return View(verdicts, heading, [scores_table(results)], findings, remarks)

    def rows(self) -> list[Row]:
        """One for each attribute, layer and step."""
        return tidy_rows(self.results)

    def summary(self) -> "pandas.DataFrame":
        """One row per result, with the scores of its last step."""
        return to_dataframe(summary_rows(self.results))

    def plot(self) -> "Figure":
        """The leading score against the number of dimensions: a panel per attribute, a line per layer."""
        from probing.report.figures.result import comparison_figure  # noqa: PLC0415 (Matplotlib)

        return comparison_figure(self.results)

    def figures(self) -> "dict[str, Figure]":
        """The figures of the whole outcome. Each result's own are in its folder."""
        from probing.report.figures.result import (  # noqa: PLC0415 (Matplotlib)
            answer_figure,
            layer_map_figure,
        )

        figures = {"answer.pdf": answer_figure(self.results)} if self.results else {}
        if 1 < len({result.attribute for result in self.results}) < len(self.results):
            figures["layers.png"] = layer_map_figure(self.results)
        return figures

    def metrics(self) -> Metrics:
        """Each result also has a run of its own, with `result_metrics`."""
        found = skipped_metrics(self.skipped)
        for result in self.results:
            for score in with_maxima(result.curves.headlines):
                found[score.name, result.attribute, layer_key(result)] = getattr(result.curves, score.name)
        return found

    def tags(self) -> dict[str, Any]:
        names = {"dataset", "language", "model_revision", "data_hash", "model_labelled"}
        return self.results[0].model_dump(include=names) if self.results else {}

    def data_used(self) -> dict[str, str]:
        return {result.dataset: result.data_hash for result in self.results}

    @property
    def findings(self) -> "dict[str, Finding]":
        """By the result's folder, the fitted probes that are held in memory."""
        return self._findings

    def read_from(self, folder: Path, places: dict[str, Path]) -> Self:
        self._places = places
        return self.stored_in(lambda: folder)

    def files_of(self, result: Result) -> Path:
        return self._places.get(result.folder) or self.files() / result.folder

    def write(self, folder: Path) -> None:
        write_results(self.results, self._findings, folder)
        summary = self.model_dump(mode="json", exclude={"results", "verdict", "run_id"})
        summary["folders"] = [result.folder for result in self.results]
        (folder / SUMMARY_FILE).write_text(json.dumps(summary, indent=1), encoding="utf-8")
        self.write_report(folder)

    def write_report(self, folder: Path) -> None:
        from probing.report.pages import probe_page  # noqa: PLC0415 (Matplotlib)

        name = self.results[0].dataset if self.results else self.settings.dataset
        self._write_report("probe.html", folder, f"Probe of {name}", **probe_page(self, folder))

    def predict(
        self,
        texts: Any,
        *,
        attributes: str | Sequence[str] = (),
        layers: int | Sequence[int] = (),
        quiet: bool = True,
        typed: bool = False,
    ) -> "pandas.DataFrame":
        """One row per result and example: a word, a span or a whole text, as in the data that was probed.

        Args:
            texts: A table in memory, strings, lists of words, or for spans `(text, start, end)`.
            attributes: Use only the results for these attributes. Default: all.
            layers: Use only the results at these layers. Default: all.
            quiet: Show no progress bar.
            typed: Turn labels that were numbers or truth values back into those. Otherwise they are strings.
        """
        from probing.operations.apply import apply  # noqa: PLC0415 (scikit-learn)

        fields = {
            "file": [texts] if isinstance(texts, str) else texts,
            "attributes": attributes,
            "layers": layers,
        }
        outcome = self.follow_up(apply, ApplySettings, fields, quiet)
        for note in outcome.notes:
            warnings.warn(note, stacklevel=2)
        rows = outcome.rows()
        if typed:
            own = {result.attribute: typed_values(result.values) for result in self.results}
            rows = [row | {"value": own[row["attribute"]].get(row["value"], row["value"])} for row in rows]
        return to_dataframe(rows)

    def cards(
        self,
        texts: Any = None,
        *,
        dimensions: str | Sequence[str] = (),
        attributes: str | Sequence[str] = (),
        layers: int | Sequence[int] = (),
        dataset: Any = None,
        quiet: bool = False,
    ) -> CardsOutcome:
        """What each result's first 20 dimensions do. Cards that the run did not make are made now.

        Args:
            texts: Other text to show them on: a file, a table in memory, or a list.
            dimensions: Show these instead, by name. Each card then says where it ranks by itself.
            attributes: Use only the results for these attributes. Default: all.
            layers: Use only the results at these layers. Default: all.
            dataset: The data that was probed, if it was in memory when the results were saved, or has moved.
            quiet: Show no progress bar.
        """
        from probing.operations.cards import cards  # noqa: PLC0415 (scikit-learn)

        fields = {
            "dimensions": dimensions,
            "card_corpus": texts,
            "attributes": attributes,
            "layers": layers,
            "dataset": dataset,
        }
        return self.follow_up(cards, CardsSettings, fields, quiet)

    @takes(SteerSettings, without={"result", "model", "device"})
    def steer(
        self, prompts: Any, *, loss_text: Any = None, dataset: Any = None, quiet: bool = False, **options: Any
    ) -> SteerOutcome:
        """Generate from the prompts, steered toward a value by the neurons with most effect, beside controls.

        Args:
            prompts: A file, a table in memory, or a list of texts or of conversations.
            loss_text: Texts on which to measure the rise in loss, given likewise. Default: some of the test split.
            dataset: The data that was probed, if it was in memory when the results were saved, or has moved.
            quiet: Show no progress bar.
        """
        from probing.operations.steer import steer  # noqa: PLC0415 (torch)

        for name in sorted(options.keys() & {"result", "model", "device"}):
            raise DimprobeError(f"{name} is that of these results. Give it to `load` or `run`.", field=name)
        return self.follow_up(
            steer,
            SteerSettings,
            {"prompts": prompts, "loss_text": loss_text, "dataset": dataset, **options},
            quiet,
        )

    @takes(BlockSettings)
    def steering(self, model: Any, **options: Any) -> AbstractContextManager[None]:
        """Within the `with` block, the probe's dimensions are moved in a model of your own, on every pass.

        What `steer` returns has the same method, for the dimensions with most effect.

        Args:
            model: A causal Hugging Face model in memory, of the shape that was probed.
        """
        from probing.operations.steer import steering_block  # noqa: PLC0415 (torch)

        context = self._context()
        with context.python_call(BlockSettings, options, quiet=True) as request:
            return steering_block(self, model, request, context)

    @takes(CorpusSettings, without={"dataset"})
    def transfer(self, data: Any, *, quiet: bool = True, **options: Any) -> "pandas.DataFrame":
        """Each probe's scores, unchanged, on a second labelled dataset, below those on its own.

        Args:
            data: The second dataset, given as it is to `run`. Its labels are read as the first one's were.
            quiet: Show no progress bar.
        """
        from probing.operations.transfer import transfer  # noqa: PLC0415 (scikit-learn)

        outcome = self.follow_up(transfer, TransferSettings, options | {"dataset": data}, quiet)
        for note in outcome.notes:
            warnings.warn(note, stacklevel=2)
        return to_dataframe([*outcome.own, *outcome.results])

    @takes(CalibrationSettings, without={"result", "model", "device"})
    def monitor(
        self, calibration: Any, *, dataset: Any = None, quiet: bool = False, **options: Any
    ) -> Monitor:
        """A monitor on as many dimensions, which finds a value anywhere in long texts, or while a model writes.

        Args:
            calibration: Ordinary texts, as long as those to be watched: a file, a table in memory, or a list.
            dataset: The data that was probed, if it was in memory when the results were saved, or has moved.
            quiet: Show no progress bar.
        """
        from probing.operations.monitor import fit_monitor  # noqa: PLC0415 (torch)

        fields = options | {"calibration": calibration, "dataset": dataset}
        return self.follow_up(fit_monitor, CalibrationSettings, fields, quiet).continued_in(self._new_context)

    def continued_in(self, new_context: "Callable[[], Context]") -> Self:
        self._new_context = new_context
        return self

    def _context(self) -> "Context":
        from probing.operations.context import Context  # noqa: PLC0415 (the encoders)

        return self._new_context() if self._new_context else Context()

    def follow_up(
        self,
        operation: "Callable[[Any, Context], Found]",
        kind: type[Settings],
        fields: dict[str, Any],
        quiet: bool,
    ) -> Found:
        context = self._context()
        with context.python_call(
            kind, {"device": context.device} | fields | {"result": self}, quiet
        ) as request:
            return operation(request, context)

    def _pictures(self) -> list[str]:
        from probing.report.figures.drawing import as_html  # noqa: PLC0415
        from probing.report.figures.result import answer_figure  # noqa: PLC0415 (Matplotlib)
        from probing.report.pages import cards_html  # noqa: PLC0415

        groups = list(group_by(self.results, lambda result: result.attribute).values())[
            :_MOST_PICTURED_ATTRIBUTES
        ]
        pictures = (
            [as_html(answer_figure([result for group in groups for result in group]))] if groups else []
        )
        for best in map(leading, groups):
            if best.has_full_cards:
                pictures.append(
                    paragraphs([f"{best.attribute}, {best.place}"]) + cards_html(views_of(best), opened=1)
                )
        return pictures


def write_results(results: Sequence[Result], findings: "Mapping[str, Finding]", root: Path) -> None:
    """Write each result into its own folder. One without a finding has had its other files written before."""
    from probing.report.pages import draw_result  # noqa: PLC0415 (Matplotlib)

    for result in results:
        folder = root / result.folder
        folder.mkdir(exist_ok=True)
        write_record(folder / "result.json", result)
        if finding := findings.get(result.folder):
            finding.write(folder)
            draw_result(result, finding.plots, folder)


def layer_key(result: Result) -> str:
    """As in `layer 12` or `layers 1-4 7`: a metric's name can hold neither an en dash nor a comma."""
    return result.layer_phrase.replace("–", "-").replace(",", "")


def result_metrics(result: Result) -> Metrics:
    """The metrics of the result's own MLflow run. A curve's step is the number of dimensions."""
    found = _curves((), result)
    for step in steps_up_to(len(result.dimensions), _MILESTONES):
        for score in with_maxima(result.curves.headlines):
            found[(f"{score.name}_at_{step}",)] = score_at(result, score.name, step)
    for name in ("entropy", "majority_accuracy", "full_accuracy", "constant_dimensions"):
        found[(name,)] = getattr(result, name)
    found |= {
        ("sae_explained_variance",): result.sae.explained_variance if result.sae else None,
        ("dimension_layer",): result.dimension_layers if result.layer_widths else None,
        ("recurrence",): result.folds.recurrence if result.folds else None,
        ("stability",): result.stability.frequency if result.stability else None,
    }
    found |= {(f"dimensions_to_{share}",): count for share, count in result.dimensions_to_reach.items()}
    found |= {("tokens", split): count for split, count in result.tokens.items()}
    for value, scores in result.per_value.items():
        found |= {("value", value, name): score for name, score in vars(scores).items()}
    for name, control in result.controls.items():
        found |= _curves(("control", name), control)
        found |= {
            ("control", name, each): getattr(control, each) for each in ("selectivity", "majority_accuracy")
        }
    for name, ranking in result.rankings.items():
        found |= _curves(("ranking", name), ranking)
        for score, curve in linear_curves(ranking).items():
            found["ranking", name, f"linear_{score.name}"] = dict(
                zip(ranking.linear_steps, curve, strict=True)
            )
    for name, baseline in result.baselines.items():
        found |= {("baseline", name, score): figure for score, figure in baseline.scores.items()}
        found |= {
            ("baseline", name, f"{score}_p"): gap.p_value for score, gap in baseline.differences.items()
        }
    if result.intervention:
        found["intervention", "words"] = result.intervention.words
        for effect in result.intervention.effects:
            figures = effect.model_dump(exclude={"change", "dimensions"}).items()
            found |= {
                ("intervention", effect.change, effect.dimensions, name): each for name, each in figures
            }
    return found


def _curves(prefix: tuple[str, ...], scored: Result | Control | Ranking) -> Metrics:
    versions = {"": scored.curves}
    if scored.intervals:
        versions |= {"_low": scored.intervals.low, "_high": scored.intervals.high}
    found: Metrics = {(*prefix, "dimension"): scored.dimensions}
    for suffix, curves in versions.items():
        found |= {(*prefix, name + suffix): curve for name, curve in curves.named().items()}
    return found
