"""What ablating a model's dimensions cost each value of a label."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from probing.io.disk import write_record
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, with_interval, write_csv
from probing.report.view import Cell, Table, View, with_bounds
from probing.schema.ablation import AblateSettings, AblationRanking, AblationResult
from probing.schema.fields import Interval
from probing.schema.names import papers_spelling
from probing.schema.results import Software
from probing.stats.aggregates import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ABLATION_FILE = "ablation.json"
_SETTINGS = {"others": "its mean on the other values", "zero": "zero", "mean": "its mean"}


class AblateOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: AblateSettings
    dataset: str
    data_hash: str
    model: str
    model_revision: str
    software: Software
    noun: str
    """What was ranked, such as "neuron" or "head"."""
    width: int
    """How many of those there are."""
    scored: str = "sub-token"
    """What the loss is a mean over. For a classifier, "picture" or "recording"."""
    results: list[AblationResult]

    @property
    def setting(self) -> str:
        """What each dimension was set to, in words."""
        has_others = self.results[0].other_examples > 0
        return _SETTINGS["mean" if self.settings.to == "others" and not has_others else self.settings.to]

    def name_of(self, result: AblationResult) -> str:
        """The value, with its attribute if there are several."""
        if not result.other_examples:
            return "these texts"
        is_plain = len({each.attribute for each in self.results}) == 1 and result.value[:1].isalpha()
        return result.value if is_plain else f"{result.attribute} {result.value}"

    def view(self) -> View:
        heading = (
            f"{self.dataset} · {self.model}: {self.width:,} {self.noun}s, each ablated to {self.setting}"
        )
        caption = f"The rise in loss on held-out examples, in nats for each {self.scored}."
        rows = [self._row(result, name) for result in self.results for name in result.rankings]
        return View(
            list(map(self._verdict, self.results)),
            heading,
            [Table(rows, caption=caption)],
            remarks=self.notes,
        )

    def _verdict(self, result: AblationResult) -> str:
        lead, name = result.rankings[result.lead], self.name_of(result)
        first, count, rise = lead.dimension_names[0], len(lead.dimension_names), lead.loss_change[-1]
        subject = first if count == 1 else f"{count} {self.noun}s, led by {first},"
        sentence = f"Ablating {subject} changes the loss on {name} by {rise:+z.2f} nats"
        if lead.other_loss_change:
            sentence += f", and on the others by {lead.other_loss_change[-1]:+z.2f}"
        if not lead.loss_intervals:
            sentence += ", on too few texts for an interval"
        elif lead.loss_intervals[-1][0] <= 0:
            sentence += ", which is no clear rise"
        rivals = [
            f"{words} {result.rankings[rival].loss_change[-1]:+z.2f}"
            for rival, words in (("probe", "the probe's give"), ("random", "random ones"))
            if rival in result.rankings
        ]
        return f"{sentence}; {', and '.join(rivals)}."

    def _row(self, result: AblationResult, name: AblationRanking) -> dict[str, Cell]:
        ranking = result.rankings[name]
        row: dict[str, Cell] = {
            "Value": self.name_of(result),
            "Ranking": name,
            "First": ranking.dimension_names[0],
        }
        row["First\nalone"] = ranking.loss_change[0]
        row[f"All\n{len(result.rankings[result.lead].loss_change)}"] = _last(
            ranking.loss_change, ranking.loss_intervals
        )
        if ranking.other_loss_change:
            row["On the\nothers"] = _last(ranking.other_loss_change, ranking.other_loss_intervals)
        return row

    def leading_table(self, result: AblationResult) -> Table:
        """The first ranking, one by one."""
        ranking = result.rankings[result.lead]
        columns: dict[str, Sequence[Cell] | None] = {
            "Name": ranking.dimension_names,
            "In papers": list(map(papers_spelling, ranking.dimension_names)),
            "Rank by effect": ranking.ranks,
            "AUROC": ranking.aurocs,
            "Estimated alone": ranking.estimates,
            "Measured, with those above": ranking.loss_change,
        }
        shown = {heading: cells for heading, cells in columns.items() if cells and cells[0] is not None}
        return Table([dict(zip(shown, row, strict=True)) for row in zip(*shown.values(), strict=True)])

    def rows(self) -> list[Row]:
        """One for each value, ranking and step."""
        return [
            {
                "attribute": result.attribute,
                "value": result.value,
                "ranking": name,
                "step": at + 1,
                "dimension_name": dimension,
            }
            | with_interval("loss_change", own.loss_change[at], _at(own.loss_intervals, at))
            | with_interval(
                "other_loss_change", _at(own.other_loss_change, at), _at(own.other_loss_intervals, at)
            )
            | {"estimate": own.estimates[at], "rank": own.ranks[at], "auroc": _at(own.aurocs, at)}
            for result in self.results
            for name, own in result.rankings.items()
            for at, dimension in enumerate(own.dimension_names)
        ]

    def figures(self) -> "dict[str, Figure]":
        from probing.report.figures.ablation import ablation_figure  # noqa: PLC0415 (Matplotlib)

        return {"ablation.pdf": ablation_figure(self)}

    def write(self, folder: Path) -> None:
        write_record(folder / ABLATION_FILE, self)
        write_csv(folder / "ablation.csv", self.rows())
        self._write_report("ablate.html", folder, f"Ablation on {self.dataset}")

    def metrics(self) -> Metrics:
        return {
            (curve, self.name_of(result), name): getattr(ranking, curve)
            for result in self.results
            for name, ranking in result.rankings.items()
            for curve in ("loss_change", "other_loss_change")
        }

    def tags(self) -> dict[str, Any]:
        return self.model_dump(include={"model_revision", "data_hash"})

    def data_used(self) -> dict[str, str]:
        return {self.dataset: self.data_hash}


def _at(curve: Sequence[Any] | None, step: int) -> Any:
    return curve[step] if curve else None


def _last(curve: list[float], intervals: list[Interval] | None) -> Estimate:
    return with_bounds(curve[-1], _at(intervals, -1))
