"""What a model wrote while it was steered, and what that cost in loss."""

from contextlib import AbstractContextManager
from math import copysign
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PrivateAttr
from safetensors.numpy import save_file

from probing.io.disk import write_record
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, with_interval, write_csv
from probing.report.verdict import noun_at
from probing.report.view import Cell, Table, View, with_bounds
from probing.schema.edits import COSTS, EffectEdit, SteerResult, SteerSettings, merit
from probing.schema.results import Software
from probing.stats.aggregates import group_by
from probing.wording import counted_as, excerpt, listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEERING_FILE = "steering.json"

_FIRST_GENERATION = 50  # characters
_PROMPTS_SHOWN = 20
_WAYS = {
    "effect": "{} by effect",
    "selected": "the probe's {}",
    "random": "{} at random",
    "dense": "the dense direction",
    "instruction": "the instruction",
}


class SteerOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: SteerSettings
    dataset: str
    attribute: str
    model: str
    model_revision: str
    software: Software
    dimension_names: list[str]
    """The probe's."""
    shift: list[float] | None
    """What is added to each of those at strength 1. None where they are erased."""
    effect: EffectEdit | None = None
    """None in an outcome from before that method."""
    dense_layer: int | None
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
        """Of the methods that were run, besides none."""
        count = len(self.dimension_names)
        names = {
            "effect": f"{count} by effect",
            "selected": f"The probe's {count}",
            "random": f"{count} at random",
            "dense": f"Dense, at layer {self.dense_layer}",
            "instruction": "The instruction",
        }
        return {
            method: name
            for method, name in names.items()
            if any(each.method == method for each in self.results)
        }

    def best(self, method: str = "effect") -> SteerResult:
        """A method's result at the strength that moves the text furthest without breaking it."""
        own = [each for each in self.results if each.method == method]
        return max(own[::-1], key=lambda each: merit(each, self.results[0], self.settings))

    def side_by_side(self) -> dict[str, list[SteerResult]]:
        """Every method's result at each strength or cost, beside those that have none, under a heading."""
        by_method = group_by(self.results, lambda each: each.method)
        fixed = [*by_method.pop("none"), *by_method.pop("instruction", [])]
        points = list(zip(*by_method.values(), strict=True))
        if self.settings.sweep or not self.effect:
            return {f"Strength {own[0].strength:g}": [*fixed, *own] for own in points}
        return {
            f"At a rise in loss of {cost:g} nats": [*fixed, *own]
            for cost, own in zip(COSTS, points, strict=True)
        }

    def steering(self, model: Any, *, strength: float | None = None) -> AbstractContextManager[None]:
        """Within the `with` block, a model of your own is steered by the dimensions with most effect.

        Args:
            model: A causal Hugging Face model in memory, of the shape that was steered.
            strength: Default: the one that steered best here.
        """
        from probing.operations.steer import effect_block  # noqa: PLC0415 (torch)

        return effect_block(self, model, strength)

    def view(self) -> View:
        remarks = list(self.notes)
        if not self.settings.judge:
            remarks.append("Nothing scored what was written. Name a judge for that.")
        heading = (
            f"{self.dataset}, {self.model}: {self.aim}\n"
            f"{len(self.results[0].generations):,} generations a point, from {len(self.prompts):,} prompts"
        )
        named = [f"By effect: {listing(self.effect.dimension_names, 5)}."] if self.effect else []
        if self.dense_layer is not None:
            named.append(f"The dense direction is at layer {self.dense_layer}.")
        return View([self._verdict()], heading, [self._table()], named, remarks)

    def _verdict(self) -> str:
        """Each method at its best strength, the best method first."""
        unsteered, names = self.results[0], self.method_names
        points = list(map(self.best, names))
        if self.judge_label:
            points.sort(key=lambda each: merit(each, unsteered, self.settings), reverse=True)
        first, *others = points
        way = _WAYS[first.method].format(counted_as(len(self.dimension_names), self._noun))
        action = (
            f"Erasing with {way}"
            if self.settings.erase
            else f"Steering toward {self.settings.toward} with {way}"
        )
        cost = f"for a rise in loss of {first.loss_change:z.2f} nats"
        if first.judged_share is None:
            changed = sum(map(str.__ne__, first.generations, unsteered.generations))
            return f"{action} changes {changed:,} of {len(first.generations):,} generations, {cost}."
        shares = f"from {unsteered.judged_share:.2f} to {first.judged_share:.2f}"
        verdict = f"{action} takes the share judged {self.judge_label} {shares}, {cost}."
        if not others:
            return verdict
        low, high = (round(end, 6) for end in first.judged_interval or (0, 1))
        lead = (
            "does best, though not clearly" if low <= (others[0].judged_share or 0) <= high else "does best"
        )
        rivals = (
            f"{_WAYS[each.method].format(f'{self._noun}s')}, {each.judged_share:.2f} for {each.loss_change:z.2f}"
            for each in others
        )
        return f"{verdict} That {lead}: with {'; with '.join(rivals)}."

    @property
    def _noun(self) -> str:
        return noun_at(self.effect.site, bool(self.effect.sae)) if self.effect else "dimension"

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
            "methods at equal loss, not at equal strength."
        )
        return Table(lines, caption=caption)

    def path_of(self, method: str, sign: float) -> list[SteerResult]:
        """A method's results at its strengths of one sign, from no steering outwards."""
        own = (each for each in self.results if each.method == method and copysign(1, each.strength) == sign)
        return [self.results[0], *sorted(own, key=lambda each: abs(each.strength))]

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
        return self.model_dump(
            include={"attribute", "model", "dataset", "model_revision", "judge_label", "judge_revision"}
        )
