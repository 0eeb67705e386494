"""What a stored probe predicts for new text."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, write_csv
from probing.report.view import View
from probing.schema.applications import ApplySettings, Prediction
from probing.schema.fields import Unit
from probing.stats.aggregates import group_by
from probing.wording import counted_as, listing


class ApplyOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: ApplySettings
    predictions: list[Prediction]
    unit: Unit = "word"
    """What each prediction is of."""

    def view(self) -> View:
        verdict = []
        for attribute, own in group_by(self.predictions, lambda each: each.attribute).items():
            counts = Counter(each.value for each in own if isinstance(each.value, str)).most_common()
            values = listing([f"{count:,} {value}" for value, count in counts], 5)
            total = f"{attribute}: {counted_as(len(own), 'prediction')}"
            verdict.append(f"{total}, of which {values}." if values else f"{total}.")
        return View(verdict, "", [], remarks=self.notes)

    def rows(self) -> list[Row]:
        """One for each result and example. `text` is the text's number, so a whole text is under `full_text`."""
        return [
            {
                **{name: cell for name, cell in vars(each).items() if name != "probabilities"},
                "probability": max(each.probabilities.values(), default=None),
                **{f"p_{value}": probability for value, probability in each.probabilities.items()},
                **({"full_text": each.word} if self.unit == "text" else {}),
                **({"file_name": each.word} if self.unit in ("picture", "recording") else {}),
            }
            for each in self.predictions
        ]

    def write(self, folder: Path) -> None:
        write_csv(folder / "predictions.csv", self.rows())

    def metrics(self) -> Metrics:
        return {("predictions",): len(self.predictions)}

    def tags(self) -> dict[str, Any]:
        return {"model_labelled": True}
