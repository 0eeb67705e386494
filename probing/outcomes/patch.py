"""What patching found: how much of the model's behaviour each ranking's first units carry."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from probing.io.disk import write_record
from probing.outcomes.base import Metrics, Outcome, skipped_metrics
from probing.report.rows import Row, with_interval, write_csv
from probing.report.view import Cell, Table, View, left_out, with_bounds
from probing.schema import migrations
from probing.schema.edits import SCORES, Method, PatchedRanking, PatchResult, PatchSettings, Position
from probing.schema.fields import Interval, migrating
from probing.schema.results import Software
from probing.stats.aggregates import steps_up_to
from probing.wording import counted_as, listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PATCH_FILE = "patching.json"


class PatchOutcome(Outcome):
    format_version: Literal[2] = 2
    settings: PatchSettings
    name: str
    """The name of the pairs' file or folder."""
    data_hash: str
    model_revision: str
    software: Software
    method: Method
    position: Position
    train_pairs: int
    classes: list[str]
    example: dict[int, str] = {}
    """One pair's sub-tokens, at the positions that are mapped."""
    results: list[PatchResult]
    skipped: dict[str, int]

    _migrate = migrating(migrations.outcome_2)

    def view(self) -> View:
        first = self.results[0]
        best = max(self.results, key=lambda result: result.rankings["effect"].recovery[-1])
        verdict = circuit_sentences(best)
        if len(self.results) > 1:
            verdict[0] = f"Of {len(self.results)} layers, layer {best.layer} does most. {verdict[0]}"
        heading = (
            f"{self.name}, {self.settings.model}: {self.method} at position {self.position}\n"
            f"{self.train_pairs:,} training pairs; {first.pairs:,} test pairs, of which the model gets "
            f"{first.wrong:,} wrong"
        )
        warnings = (f"Warning ({each.place}): {text}" for each in self.results for text in each.warnings)
        return View(
            [" ".join(verdict[:2])],
            heading,
            [Table(patch_lines(result), title=result.place) for result in self.results],
            verdict[2:],
            [*left_out(self.skipped, "pair"), *self.notes, *warnings],
        )

    def rows(self) -> list[Row]:
        """For each layer: the whole site, and then each step of each ranking."""
        rows = []
        for result in self.results:
            place, whole = {"layer": result.layer, "site": result.site}, result.whole
            rows.append(
                place
                | {
                    "ranking": "whole",
                    "step": result.width,
                    "dimension": None,
                    "dimension_name": None,
                    "nmi": None,
                }
                | with_interval("recovery", whole.recovery, whole.recovery_interval)
                | with_interval("flipped", whole.flipped, whole.flipped_interval)
                | with_interval("faithfulness", None, None)
            )
            for name, ranking in result.rankings.items():
                rows += [place | {"ranking": name} | step for step in _patched_steps(ranking)]
        return rows

    def figures(self) -> "dict[str, Figure]":
        """The map by layer and position, if there is one, and then each result's curves."""
        from probing.report.figures.edits import curves_figure, map_figure  # noqa: PLC0415 (Matplotlib)

        figures = {"map.png": map_figure(self)} if self.example else {}
        return figures | {f"layer{result.layer}.pdf": curves_figure(self, result) for result in self.results}

    def write(self, folder: Path) -> None:
        write_record(folder / PATCH_FILE, self)
        write_csv(folder / "curves.csv", self.rows())
        self._write_report("patch.html", folder, f"Patching on {self.name}", sentences=circuit_sentences)

    def metrics(self) -> Metrics:
        first = self.results[0]
        found = skipped_metrics(self.skipped) | {("test_pairs",): first.pairs, ("wrong",): first.wrong}
        for result in self.results:
            layer = _layer_key(result)
            found |= {
                (score, "whole", layer): getattr(result.whole, score) for score in ("recovery", "flipped")
            }
            for name, ranking in result.rankings.items():
                found["dimension", name, layer] = ranking.dimensions
                found |= {("smallest", score, name, layer): size for score, size in ranking.smallest.items()}
                found |= {(score, name, layer): getattr(ranking, score) for score in (*SCORES, "nmi")}
        return found

    def tags(self) -> dict[str, Any]:
        warnings = {f"warnings/{_layer_key(each)}": " ".join(each.warnings) or None for each in self.results}
        return self.model_dump(include={"method", "position", "model_revision", "data_hash"}) | warnings

    def data_used(self) -> dict[str, str]:
        return {self.name: self.data_hash}


def _layer_key(result: PatchResult) -> str:
    return "joint" if result.layer_widths else f"layer {result.layer}"


def circuit_sentences(result: PatchResult) -> list[str]:
    """What the units with most effect recover, what the probe's do, and whether the former suffice by themselves."""
    effect = result.rankings["effect"]
    is_neuron = result.unit == "dimension" and result.site in ("mlp", "experts")
    unit = "feature" if result.sae_revision else "neuron" if is_neuron else result.unit
    count, enough = len(effect.dimensions), effect.smallest.get("recovery")
    which = f"{counted_as(count, unit)} by effect, led by {effect.dimension_names[0]}"
    reaching = f"; {enough} of them reach{'es' if enough == 1 else ''} 0.8" if enough and count > 1 else ""
    sentences = [
        f"Patching {which}, recovers {effect.recovery[-1]:z.2f} of the model's preference{reaching}."
    ]
    chance = result.rankings["random"].recovery
    if probe := result.rankings.get("probe"):
        size = min(len(probe.recovery), len(chance))
        own, drawn = probe.recovery[size - 1], chance[size - 1]
        sentences.append(f"The probe's own {size} recover {own:z.2f}, and as many at random {drawn:z.2f}.")
    else:
        sentences.append(f"As many at random recover {chance[-1]:z.2f}.")
    if effect.faithfulness:
        sentences.append(
            f"Keeping only those by effect, with the rest patched, preserves {effect.faithfulness[-1]:z.2f}."
        )
    if (shared := result.also_probed) is not None:
        names = f": {listing(shared, 5)}" if shared else ""
        sentences.append(f"The probe also chose {len(shared)} of them{names}.")
    return sentences


def patch_lines(result: PatchResult) -> list[dict[str, Cell]]:
    """The whole site, and a few sizes of each ranking. A column that no ranking has is left out."""
    size, whole = f"{result.unit.title()}s", result.whole
    lines: list[dict[str, Cell]] = [
        {
            "Ranking": "whole",
            size: result.width,
            "NMI": None,
            "Recovery": with_bounds(whole.recovery, whole.recovery_interval),
            "Flipped": with_bounds(whole.flipped, whole.flipped_interval),
        }
    ]
    for name, each in result.rankings.items():
        for step in steps_up_to(len(each.dimensions), (10,)):
            line: dict[str, Cell] = {
                "Ranking": name,
                size: step,
                "NMI": each.nmi[step - 1] if each.nmi else None,
            }
            line |= {score.title(): with_bounds(*point) for score, point in _points(each, step - 1).items()}
            lines.append(line | {"First": " ".join(each.dimension_names[:3])})
    filled = {heading for line in lines for heading, cell in line.items() if cell is not None}
    return [{heading: cell for heading, cell in line.items() if heading in filled} for line in lines]


def _points(ranking: PatchedRanking, at: int) -> dict[str, tuple[float, Interval | None]]:
    curves = {score: (getattr(ranking, score), getattr(ranking, f"{score}_intervals")) for score in SCORES}
    return {
        score: (curve[at], intervals and intervals[at])
        for score, (curve, intervals) in curves.items()
        if curve
    }


def _patched_steps(ranking: PatchedRanking) -> Iterator[Row]:
    for at, dimension in enumerate(ranking.dimensions):
        row: Row = {"step": at + 1, "dimension": dimension, "dimension_name": ranking.dimension_names[at]}
        row["nmi"] = ranking.nmi[at] if ranking.nmi else None
        points = _points(ranking, at)
        for score in SCORES:
            row |= with_interval(score, *points.get(score, (None, None)))
        yield row
