"""A fitted monitor, and what it made of some texts."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PrivateAttr
from safetensors import SafetensorError, safe_open

from probing.errors import DimprobeError
from probing.io.disk import replacing, write_record
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row, to_dataframe, write_csv
from probing.report.verdict import noun_at
from probing.report.view import Cell, Table, View, with_bounds
from probing.schema.fields import Record
from probing.schema.monitoring import Detection, FlaggedPassage, MonitorSettings, WatchedText
from probing.schema.probe_request import TextFormat
from probing.wording import counted_as, excerpt, listing

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from probing.edit.watching import LiveScores
    from probing.operations.context import Context

MONITOR_FILE, WATCHED_FILE = "monitor.safetensors", "monitoring.json"
SCORERS = {"monitor": "The monitor", "dense": "Dense probe", "text": "Text baseline"}
_HIGHEST_SHOWN, _PASSAGE_SHOWN = 5, 70


class Monitor(Record):
    """A few named dimensions with a weight each, a window and a threshold. It needs no dataset."""

    format_version: Literal[1] = 1
    attribute: str
    value: str
    model: str
    model_revision: str
    start_token: bool
    text_format: TextFormat
    site: str
    sae: str | None
    layer_widths: dict[int, int]
    dimensions: list[int]
    """Counted through those layers, laid end to end."""
    dimension_names: list[str]
    weights: list[float]
    offset: float
    """A sub-token adds `weights · activations − offset` to each window that holds it."""
    window: int
    special_tokens: list[int]
    """These add nothing while a model is watched."""
    threshold: float
    """A text is flagged if any window scores above this."""
    false_positive_rate: float
    calibration_texts: int
    _new_context: Callable[[], Any] | None = PrivateAttr(None)

    def score(self, texts: Any, *, quiet: bool = True) -> "pandas.DataFrame":
        """A row for each text, with its score, whether it is flagged, and the passage at fault.

        Args:
            texts: A file, a table in memory, or a list of texts or of conversations, of any length.
            quiet: Show no progress bar.
        """
        from probing.operations.monitor import score_texts  # noqa: PLC0415 (torch)

        return to_dataframe(_rows(score_texts(self, texts, self._new_context and self._new_context(), quiet)))

    def watching(self, model: Any, *, stop: bool = False) -> "AbstractContextManager[LiveScores]":
        """Within the `with` block, every pass of a model of your own is scored, as in its `generate`.

        Args:
            model: A causal Hugging Face model in memory, of the shape that was probed.
            stop: End each generation as soon as it is flagged.
        """
        from probing.operations.monitor import watch_model  # noqa: PLC0415 (torch)

        return watch_model(self, model, stop=stop)

    def continued_in(self, new_context: "Callable[[], Context] | None") -> Self:
        self._new_context = new_context
        return self

    def save(self, file: str | os.PathLike[str]) -> Path:
        """Write it as one small safetensors file, which `probing.load` reads."""
        if (path := Path(file).expanduser()).exists():
            self.load(path)  # Only a monitor is replaced.
        import numpy as np  # noqa: PLC0415 (the client needs no NumPy)
        from safetensors.numpy import save  # noqa: PLC0415

        header = {"format_version": "1", "monitor": self.model_dump_json(exclude={"weights"})}
        with replacing(path) as draft:
            draft.write_bytes(save({"weights": np.array(self.weights)}, header))
        return path

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "numpy") as file:
                return cls(
                    **json.loads(file.metadata()["monitor"]), weights=file.get_tensor("weights").tolist()
                )
        except (OSError, LookupError, TypeError, ValueError, SafetensorError):
            raise DimprobeError(f"{path} is not a whole saved monitor. Choose another file.") from None

    def __repr__(self) -> str:
        return (
            f"A monitor for {self.value} on {listing(self.dimension_names, 3)} of {self.model}, over windows of "
            f"{self.window} sub-tokens, at {100 * self.false_positive_rate:g}% false positives."
        )

    __str__ = __repr__


def _rows(texts: Sequence[WatchedText]) -> list[Row]:
    return [
        {
            "text": number,
            "score": each.score,
            "flagged": each.flagged,
            "start": each.peak[0],
            "end": each.peak[1],
        }
        | each.model_dump(include={"passage", "label"}, exclude_none=True)
        for number, each in enumerate(texts, 1)
    ]


class MonitorOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: MonitorSettings
    dataset: str
    """What the watched texts are called."""
    model: str
    monitor: Monitor
    threshold: float
    texts: list[WatchedText]
    """In the order given."""
    passages: list[FlaggedPassage]
    """Of the flagged texts that score highest."""
    detection: dict[str, Detection] = {}
    """If the texts have labels: for "monitor", and for the baselines "dense" and "text"."""
    warnings: list[str] = []

    def view(self) -> View:
        monitor, flagged = self.monitor, sum(each.flagged for each in self.texts)
        verdict = (
            f"{flagged:,} of {counted_as(len(self.texts), 'text')} flagged for {monitor.value}, at a threshold set for "
            f"{100 * monitor.false_positive_rate:g}% false positives."
        )
        if own := self.detection.get("monitor"):
            interval = (
                " (95% interval {:.2f} to {:.2f})".format(*own.recall_interval) if own.recall_interval else ""
            )
            verdict += (
                f" Recall is {own.recall:.2f}{interval}, with {own.false_positive_rate:.1%} of ordinary texts flagged; "
                f"the dense probe's is {self.detection['dense'].recall:.2f}, and the text baseline's "
                f"{self.detection['text'].recall:.2f}."
            )
        noun = counted_as(len(monitor.dimensions), noun_at(monitor.site, bool(monitor.sae)))
        heading = f"{self.dataset} · {self.model}: {noun}, over windows of {monitor.window} sub-tokens"
        return View(
            [verdict],
            heading,
            [each for each in (self._scores(), self._highest()) if each.rows],
            self.warnings,
            self.notes,
        )

    def _scores(self) -> Table:
        return Table(
            [
                {
                    "Scorer": SCORERS[name],
                    "Recall": with_bounds(each.recall, each.recall_interval),
                    "False\npositives": with_bounds(each.false_positive_rate, each.false_positive_interval),
                    "AUROC": each.auroc,
                }
                for name, each in self.detection.items()
            ],
            caption=f"Each has its own threshold, from the same {self.monitor.calibration_texts:,} calibration texts.",
        )

    def _highest(self) -> Table:
        shown = {each.text: self.texts[each.text - 1] for each in self.passages[:_HIGHEST_SHOWN]}
        rows: list[dict[str, Cell]] = [
            {
                "Text": number,
                "Score": text.score,
                "Passage": excerpt(" ".join(text.passage.split()), _PASSAGE_SHOWN),
            }
            for number, text in shown.items()
        ]
        return Table(rows, f"The highest, against a threshold of {self.threshold:.2f}")

    def rows(self) -> list[Row]:
        """One for each text."""
        return _rows(self.texts)

    def figures(self) -> "dict[str, Figure]":
        from probing.report.figures.monitor import monitor_figure  # noqa: PLC0415 (Matplotlib)

        return {"monitor.pdf": monitor_figure(self, SCORERS)}

    def write(self, folder: Path) -> None:
        write_record(folder / WATCHED_FILE, self)
        write_csv(folder / "scores.csv", self.rows())
        self.monitor.save(folder / MONITOR_FILE)
        self._write_report("monitor.html", folder, f"Monitor for {self.monitor.value}")

    def metrics(self) -> Metrics:
        found: Metrics = {
            ("threshold",): self.threshold,
            ("flagged",): sum(each.flagged for each in self.texts),
        }
        scores = ("recall", "false_positive_rate", "auroc")
        return found | {
            (score, name): getattr(each, score) for name, each in self.detection.items() for score in scores
        }

    def tags(self) -> dict[str, Any]:
        return self.monitor.model_dump(include={"attribute", "model_revision"})
