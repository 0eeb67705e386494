"""What a model wrote while it was steered, and what that cost in loss."""

from itertools import pairwise
from math import copysign, sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PrivateAttr
from safetensors.numpy import save_file

from probing.io.disk import write_record
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, with_interval, write_csv
from probing.report.view import Cell, Table, View, with_bounds
from probing.schema.edits import SteerResult, SteerSettings
from probing.schema.results import Software
from probing.stats.aggregates import group_by
from probing.wording import counted_as, excerpt

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEERING_FILE = "steering.json"
_WIDEST_STEP = 4
"""No share is interpolated between strengths further apart than this factor, since a line would understate it."""

_FIRST_GENERATION = 50  # characters
_PROMPTS_SHOWN = 20
# The verdict passes over strengths that raise the loss by more nats than this, since they break the text.
_TOLERABLE_LOSS = 0.5


class SteerOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: SteerSettings
    dataset: str
    attribute: str
    model: str
    model_revision: str
    software: Software
    dimension_names: list[str]
    shift: list[float] | None
    """What is added to each of those at strength 1. None where they are erased."""
    dense_layer: int
    judge_label: str | None
    judge_revision: str | None
    prompts: list[str]
    loss: float
    """Of the unsteered model on the held-out text, in nats for each sub-token."""
    loss_tokens: int
    results: list[SteerResult]
    """First the unsteered model's."""

    # What each method adds at strength 1, for steering.safetensors.
    _vectors: dict[str, Any] = PrivateAttr({})

    @property
    def aim(self) -> str:
        return f"{self.attribute} {'erased' if self.settings.erase else f'toward {self.settings.toward}'}"

    @property
    def method_names(self) -> dict[str, str]:
        return {
            "selected": f"The {len(self.dimension_names)} selected",
            "random": "As many at random",
            "dense": f"Dense, at layer {self.dense_layer}",
        }

    def view(self) -> View:
        remarks = list(self.notes)
        if not self.settings.judge:
            remarks.append("Nothing scored what was written. Add --judge for that.")
        heading = (
            f"{self.dataset}, {self.model}: {self.aim}, on {len(self.dimension_names)} dimensions\n"
            f"{len(self.results[0].generations):,} generations a point, from {len(self.prompts):,} prompts"
        )
        return View([self._verdict()], heading, [self._table()], remarks=remarks)

    def _verdict(self) -> str:
        """A sentence about the strength that moves the text furthest at a tolerable loss."""
        unsteered, own = self.results[0], [each for each in self.results if each.method == "selected"]

        def changed(point: SteerResult) -> int:
            return sum(map(str.__ne__, point.generations, unsteered.generations))

        def effect(point: SteerResult) -> tuple[float, float]:
            moved = (point.judged_share or 0) - (unsteered.judged_share or 0)
            return abs(moved) if self.judge_label else changed(point), -point.loss_change

        tolerable = [each for each in own if each.loss_change <= _TOLERABLE_LOSS]
        best = max(tolerable, key=effect) if tolerable else min(own, key=lambda each: each.loss_change)
        moved = counted_as(len(self.dimension_names), "dimension")
        action = (
            f"Erasing {moved}" if self.settings.erase else f"Moving {moved} toward {self.settings.toward}"
        )
        action += f" at strength {best.strength:g}"
        cost = f"for a rise in loss of {best.loss_change:z.2f} nats"
        if best.judged_share is None:
            return f"{action} changes {changed(best):,} of {len(best.generations):,} generations, {cost}."
        controls = (
            f"{name} {each.judged_share:.2f} for {each.loss_change:z.2f}"
            for method, name in (("random", "random ones give"), ("dense", "the dense direction"))
            for each in self.results
            if (each.method, each.strength) == (method, best.strength)
        )
        shares = f"from {unsteered.judged_share:.2f} to {best.judged_share:.2f}"
        return (
            f"{action} takes the share judged {self.judge_label} {shares}, {cost}. "
            f"At that strength {', and '.join(controls)}."
        )

    def _table(self) -> Table:
        lines: list[dict[str, Cell]] = []
        for each in self.results:
            line: dict[str, Cell] = {"Method": each.method, "Strength": f"{each.strength:g}"}
            line["Loss\nchange"] = with_bounds(each.loss_change, each.loss_interval)
            if each.judged_share is not None:
                line[f"Judged\n{self.judge_label}"] = with_bounds(each.judged_share, each.judged_interval)
            line["First generation"] = excerpt(" ".join(each.generations[0].split()), _FIRST_GENERATION)
            lines.append(line)
        caption = (
            f"The loss is {self.loss:.2f} nats unsteered, on {self.loss_tokens:,} held-out sub-tokens. Compare "
            "methods at equal loss, as the report does, and not at equal strength."
        )
        return Table(lines, caption=caption)

    def at_equal_loss(self) -> Table:
        """Each judged strength of the selected dimensions, beside what the controls would give at its loss."""
        lines: list[dict[str, Any]] = [
            {
                "Strength": f"{each.strength:g}",
                "Loss\nchange": each.loss_change,
                "Selected": each.judged_share,
            }
            | {method.title(): self.share_at_loss_of(each, method) for method in ("random", "dense")}
            for each in self.results
            if each.method == "selected" and each.strength and each.judged_share is not None
        ]
        caption = "A control's share is interpolated between nearby strengths, and missing elsewhere."
        return Table(lines, f"The share judged {self.judge_label}, at equal loss", caption)

    def path_of(self, method: str, sign: float) -> list[SteerResult]:
        """A method's results at its strengths of one sign, from no steering outwards."""
        own = (each for each in self.results if each.method == method and each.strength * sign > 0)
        return [self.results[0], *sorted(own, key=lambda each: abs(each.strength))]

    def share_at_loss_of(self, point: SteerResult, method: str) -> float | None:
        """The share that another method would reach at this point's loss, or None if its strengths do not bracket
        that.

        It is interpolated in the root of the loss, since an edit's effect is linear in its strength and its loss
        quadratic.
        """

        def root(result: SteerResult) -> float:
            return copysign(sqrt(abs(result.loss_change)), result.loss_change)

        for weaker, stronger in pairwise(self.path_of(method, point.strength)):
            low, high = root(weaker), root(stronger)
            is_close = not weaker.strength or stronger.strength / weaker.strength <= _WIDEST_STEP
            if low <= root(point) <= high and low < high and is_close:
                assert weaker.judged_share is not None
                assert stronger.judged_share is not None
                along = (root(point) - low) / (high - low)
                return (1 - along) * weaker.judged_share + along * stronger.judged_share
        return None

    def rows(self) -> list[Row]:
        """One for each generation, with the scores of its method and strength."""
        samples = self.settings.samples
        return [
            {"method": each.method, "strength": each.strength}
            | with_interval("loss_change", each.loss_change, each.loss_interval)
            | with_interval("judged_share", each.judged_share, each.judged_interval)
            | {"prompt": self.prompts[at // samples], "sample": at % samples + 1, "generation": text}
            | {"judged": each.judged[at] if each.judged else None}
            for each in self.results
            for at, text in enumerate(each.generations)
        ]

    def figures(self) -> "dict[str, Figure]":
        from probing.report.figures.edits import steering_figure  # noqa: PLC0415 (Matplotlib)

        return {"steering.pdf": steering_figure(self)}

    def with_vectors(self, vectors: dict[str, Any]) -> Self:
        self._vectors = vectors
        return self

    def write(self, folder: Path) -> None:
        write_record(folder / STEERING_FILE, self)
        write_csv(folder / "generations.csv", self.rows())
        if self._vectors:
            about = {"format_version": "1", "aim": self.aim} | self.model_dump(
                include={"model", "model_revision"}
            )
            save_file(self._vectors, folder / "steering.safetensors", about)
        self._write_report(
            "steer.html", folder, f"Steering: {self.aim}", prompts=self.prompts[:_PROMPTS_SHOWN]
        )

    def metrics(self) -> Metrics:
        """MLflow's steps are whole numbers, so the strength is a curve like the others."""
        found: Metrics = {("loss",): self.loss}
        names = (
            ["strength", "loss_change", "judged_share"] if self.judge_label else ["strength", "loss_change"]
        )
        by_strength = sorted(self.results, key=lambda each: each.strength)
        for method, own in group_by(by_strength, lambda each: each.method).items():
            found |= {(name, method): [getattr(each, name) for each in own] for name in names}
        return found

    def tags(self) -> dict[str, Any]:
        return self.model_dump(include={"attribute", "model_revision", "judge_label", "judge_revision"})
