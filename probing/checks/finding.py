"""What is kept of one attribute in one search once its fit, which may hold gigabytes, is let go."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from probing.checks.presence import fit_presence, save_presence
from probing.checks.rounds import Probed
from probing.edit.basis import basis_of
from probing.probe import saved
from probing.probe.classes.target import Classifier
from probing.probe.examples import Fitted, Outline
from probing.probe.linear import DIRECTION_FILE, Direction
from probing.probe.numbers.fitting import NumberScores
from probing.probe.saved import PROBE_FILE
from probing.report.rows import write_token_scores
from probing.schema.edits import BASIS_FILE, SteeringBasis
from probing.schema.probe_request import ProbeOptions
from probing.schema.results import MASSES, Plane, Plots, Points, Result, TokenScores, Trends
from probing.stats.intervals import Floats
from probing.wording import excerpt

_TRENDS = 6
_POINTS = 800
_POINTS_PER_RARE_VALUE = 20
_MOST_OUTLINED_VALUES = 20  # More would hide the dots.
_HOVER_CHARACTERS = 50


def plots_of(probed: Probed, pairs: Sequence[tuple[int, int]]) -> Plots:
    fitted, shown = probed.fitted, _sample(probed.splits.test.labels)
    test, preview = probed.splits.test.take(shown), probed.dataset.spans.preview
    is_outlined = len(probed.splits.target.values) <= _MOST_OUTLINED_VALUES

    def plane(dimensions: list[int]) -> Plane:
        points, outline = test.columns(dimensions), is_outlined and fitted.model.outline(dimensions)
        return Plane(
            dimensions=dimensions,
            names=probed.features.layout.names(dimensions),
            forms=[excerpt(preview(span), _HOVER_CHARACTERS) for span in probed.task.test.spans[shown]],
            labels=test.labels.tolist(),
            points=points.tolist(),
            contours=[_contours(outline, mass, points) for mass in MASSES] if outline else [],
        )

    planes = [plane(list(dimensions)) for dimensions in (fitted.dimensions[:2], *pairs)]
    return Plots(planes=planes, trends=_trends(fitted))


def contour(mean: Floats, covariance: Floats, mass: float) -> Floats:
    """The ellipse, or in one dimension the interval's two ends, that holds `mass` of a Gaussian.

    The squared Mahalanobis distance in `t` dimensions follows χ²(t).
    """
    squared_radius = special.chdtri(len(mean), 1 - mass)
    angles = np.linspace(0, 2 * np.pi, 73)
    sphere = (
        np.column_stack([np.cos(angles), np.sin(angles)]) if len(mean) == 2 else np.array([[-1.0], [1.0]])
    )
    variances, directions = np.linalg.eigh(covariance)
    return mean + (sphere * np.sqrt(squared_radius * variances.clip(0))) @ directions.T


def _contours(fit: Outline, mass: float, points: Floats) -> list[Points]:
    """Each value's contour in the model's units. A blend's ellipses bend, since it is fitted to squashed dimensions."""
    lines = [contour(*each, mass) for each in zip(fit.means, fit.covariances, strict=True)]
    if fit.unmap:
        # A feature that is never negative has no room for a line below zero.
        lines = [fit.unmap(line).clip(np.where(points.min(0) >= 0, 0, -np.inf)) for line in lines]
    return [line.tolist() for line in lines]


def _trends(fitted: Fitted) -> Trends | None:
    if not isinstance(scores := fitted.scores, NumberScores):
        return None
    return Trends(
        truths=scores.numbers.tolist(),
        predictions=scores.predictions[-1].tolist(),
        numbers=fitted.splits.test.quantities.tolist(),
        activations=fitted.splits.test.columns(fitted.dimensions[:_TRENDS]).T.tolist(),
    )


def _sample(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """The examples to draw: a stratified sample that keeps some of every rare value."""
    generator = np.random.default_rng(0)
    chosen = []
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        chosen.append(members[: max(_POINTS_PER_RARE_VALUE, _POINTS * len(members) // len(labels))])
    return np.sort(np.concatenate(chosen))


@dataclass(frozen=True)
class Finding:
    result: Result
    options: ProbeOptions
    fit: Classifier
    scores: TokenScores
    plots: Plots
    basis: SteeringBasis
    direction: Direction | None
    """The weights of the dense baseline, if it was run."""
    presence: "Classifier | None"

    @classmethod
    def of(
        cls,
        result: Result,
        probed: Probed,
        direction: Direction | None,
        plot_pairs: Sequence[tuple[int, int]],
    ) -> Self:
        basis = basis_of(probed.task, probed.splits.train, result.dimensions)
        presence = fit_presence(probed.task, probed.dataset, probed.features)
        scores, plots = _token_scores(probed), plots_of(probed, plot_pairs)
        return cls(result, probed.options, probed.fitted.probe, scores, plots, basis, direction, presence)

    def write(self, folder: Path) -> None:
        """Write the result's files, except result.json and its figures."""
        result = self.result
        about = {name: str(getattr(result, name)) for name in ("attribute", "model", "model_revision")}
        about |= {"layer": str(result.layer_label), "model_labelled": json.dumps(result.model_labelled)}
        saved.to_file(
            folder / PROBE_FILE, self.fit, self.options.parameters, result.values, result.width, about
        )
        (folder / BASIS_FILE).write_text(
            self.basis.model_dump_json(exclude={"examples", "held_out"}), encoding="utf-8"
        )
        (folder / DIRECTION_FILE).unlink(missing_ok=True)
        if self.direction:
            self.direction.save(folder / DIRECTION_FILE)
        if self.presence:
            save_presence(self.presence, result.width, folder)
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
