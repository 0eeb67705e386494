"""What is kept of one attribute in one search once its fit, which may hold gigabytes, is let go."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from probing.checks.plots import plots_of
from probing.checks.probed import Probed
from probing.edit.basis import basis_of
from probing.probe import saved
from probing.probe.classes.target import Classifier
from probing.probe.linear import DIRECTION_FILE, Direction
from probing.probe.saved import PROBE_FILE
from probing.report.token_scores import write_token_scores
from probing.schema.plots import Plots
from probing.schema.probe_options import ProbeOptions
from probing.schema.results import Result, TokenScores
from probing.schema.steering import BASIS_FILE, SteeringBasis


@dataclass(frozen=True)
class Finding:
    result: Result
    options: ProbeOptions
    fit: Classifier
    scores: TokenScores
    plots: Plots
    basis: SteeringBasis
    direction: Direction | None
    """Of the dense baseline."""

    @classmethod
    def of(
        cls,
        result: Result,
        probed: Probed,
        direction: Direction | None,
        plot_pairs: Sequence[tuple[int, int]],
    ) -> Self:
        basis = basis_of(probed.dataset.spans, probed.task, probed.splits.train, result.dimensions)
        scores, plots = _token_scores(probed), plots_of(probed, plot_pairs)
        return cls(result, probed.options, probed.fitted.probe, scores, plots, basis, direction)

    def write(self, folder: Path) -> None:
        """The result's files, all but result.json and its figures."""
        result = self.result
        about = {name: str(getattr(result, name)) for name in ("attribute", "model", "model_revision")}
        about |= {"layer": str(result.layer_label), "model_labelled": json.dumps(result.model_labelled)}
        saved.to_file(
            folder / PROBE_FILE, self.fit, self.options.parameters, result.values, result.width, about
        )
        (folder / BASIS_FILE).write_text(self.basis.model_dump_json(), encoding="utf-8")
        (folder / DIRECTION_FILE).unlink(missing_ok=True)
        if self.direction:
            self.direction.save(folder / DIRECTION_FILE)
        write_token_scores(self.scores, folder / "test_scores.csv")


def _token_scores(probed: Probed) -> TokenScores:
    dataset, test = probed.dataset, probed.rounds.scored
    texts = dataset.spans.input_of(test.spans)
    positions = test.spans - dataset.spans.starts[texts] + 1
    rows = np.column_stack([texts, positions, test.spans]).tolist()
    return TokenScores(
        tokens=[
            (dataset.text_ids[text], str(position), dataset.spans.preview(span), label)
            for (text, position, span), label in zip(rows, probed.task.written(test), strict=True)
        ],
        sentences=dataset.group_of(test.spans),
        columns=probed.fitted.scores.stored(),
    )
