"""Where to steer: the aim among a label's values, and the edit by which each method moves toward it.

effect:    the dimensions that both go with the value and make its texts likelier
selected:  the probe's dimensions, by the value's mean less the others'
random:    the edit by effect, on other dimensions of the same layers, drawn anew for each prompt
dense:     the difference of means over the whole residual at one layer
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from probing.edit.basis import Sample
from probing.edit.edits import Edit, Editor
from probing.edit.loss import Moments, balanced, gradients_of, passages_of
from probing.encoders.encoder import Layout, Site
from probing.encoders.hf.models import LanguageModel
from probing.errors import DimprobeError
from probing.progress import Progress
from probing.schema.results import Result
from probing.stats.intervals import Floats
from probing.wording import listing

_MOST_LISTED = 20
_EXAMPLES = 600
_RANDOM_DRAWS = 32
# This share of the median variance is added to each, so that a dimension with next to no gradient is not blown up.
_ADDED_VARIANCE = 0.01


@dataclass(frozen=True)
class Aim:
    """Where to steer, as weights on the values' means. Their sum is the shift to add or, to erase, the point to set."""

    weights: Floats  # (values,)
    erases: bool = False

    @classmethod
    def of(cls, toward: str | None, result: Result, counts: list[int]) -> Self:
        """The aim for a value, a number, "low" or "high". With None, it erases."""
        shares = np.array(counts) / sum(counts)
        if toward is None:
            return cls(shares, erases=True)
        if not result.values and toward.casefold() not in ("low", "high"):
            return cls(_along_the_line(toward, result, shares))
        value = place_of_value(toward, result, "toward")
        weights = -shares / (1 - shares[value])
        weights[value] = 1
        return cls(weights)

    def edit(self, dimensions: list[int] | None, means: Floats, site: Site) -> Edit:
        """The edit at strength 1. `means` is (values, dimensions)."""
        values = self.weights @ means
        if self.erases and site.has_threshold:
            # The mean over all the values would switch a neuron on for those that leave it off.
            values = np.take_along_axis(means, abs(means).argmin(0)[None], 0)[0]
        return Edit("set" if self.erases else "add", dimensions, torch.tensor(values).float())


def place_of_value(value: str, result: Result, field: str) -> int:
    """A value's place among a result's, or for a number that of its lowest or highest range."""
    if not result.values and value.casefold() in ("low", "high"):
        return 0 if value.casefold() == "low" else -1
    alike = [each for each in result.values if each.casefold() == value.casefold()]
    if value not in result.values and len(alike) != 1:
        known = listing(result.values or ["low", "high"], _MOST_LISTED)
        raise DimprobeError(
            f"{result.attribute} has no value {value!r}. Its values are {known}.", field=field
        )
    return result.values.index(value if value in result.values else alike[0])


def _along_the_line(toward: str, result: Result, shares: Floats) -> Floats:
    """Weights that move from the mean label to this number, along the least-squares line through the ranges' means."""
    try:
        number = float(toward)
    except ValueError:
        number = math.nan
    low, high = result.ranges[0].low, result.ranges[-1].high
    if not low <= number <= high:
        raise DimprobeError(
            f"{result.attribute} is a number from {low:g} to {high:g}. Give one of those, high or low; to go "
            "further, raise the strength.",
            field="toward",
        )
    labels = np.array([each.mean for each in result.ranges])
    centred = labels - shares @ labels
    return (number - shares @ labels) * shares * centred / (shares @ centred**2)


@dataclass(frozen=True)
class Directions:
    """What one backward pass over a sample tells of a result's sites, and of the residual at some layers."""

    aim: Aim
    layout: Layout
    """The result's sites, and then any residual that is not among them."""
    width: int
    """How many of its dimensions are the result's."""
    moments: Moments
    residual_scores: dict[Site, Floats]  # (examples, width)
    labels: NDArray[np.int64]  # (examples,)

    @classmethod
    def measure(
        cls,
        model: LanguageModel,
        aim: Aim,
        layout: Layout,
        residuals: Sequence[Site],
        sample: Sample,
        pooling: str,
        progress: Progress,
    ) -> Self:
        editor = Editor(model.runner, [*layout.sites, *residuals])
        labels = balanced(sample.examples, _EXAMPLES, 0)
        passages = passages_of(model, sample.spans, labels, pooling, to_write=True)
        if len({labels[each.example] for each in passages}) < len(aim.weights):
            raise DimprobeError(
                "A value has no example of two sub-tokens or more. Probe longer texts.", field="result"
            )
        whole = replace(layout, widths=editor.widths)
        moments, order = Moments(len(aim.weights), whole.width), []
        scores: dict[Site, list[NDArray[np.float32]]] = {site: [] for site in residuals}
        for found in gradients_of(model.runner, editor, passages, progress):
            moments.add(found, labels)
            order += [labels[each.example] for each in found.passages]
            for site, own in scores.items():
                own.append(found.scores[:, whole.columns(site)].astype(np.float32))
        return cls(
            aim,
            whole,
            layout.width,
            moments,
            {site: np.vstack(own) for site, own in scores.items()},
            np.array(order),
        )

    def edit(self, dimensions: list[int]) -> Edit:
        """The edit of these dimensions by their means."""
        return self.aim.edit(dimensions, self.moments.means[:, dimensions], self.layout.sites[0])

    def by_effect(self, count: int) -> Edit:
        """Let z be a dimension's standardised difference of means, and g and σ² the gap and the variance of its score.

        Those with the largest z · g / σ are moved by g / σ², which is a Newton step on the value's log-likelihood.
        """
        own = slice(self.width)
        if self.aim.erases:
            level = self.aim.edit(None, self.moments.means, self.layout.sites[0]).values.numpy()
            rise = self.moments.rise(level, np.ones(len(self.aim.weights), bool))[own]
            gaps = np.ptp(self.moments.means, axis=0)[own] / np.sqrt(self._gap("pooled")[1])
            return self.edit(np.argsort(-rise * gaps, kind="stable")[:count].tolist())
        (difference, variance), (gap, score_variance) = self._gap("pooled"), self._gap("scores")
        chosen = np.argsort(-difference * gap / np.sqrt(variance * score_variance), kind="stable")[:count]
        step = (gap / score_variance)[chosen]
        # At strength 1 it is as long as the difference of means, like the other methods' edits.
        step *= np.linalg.norm(difference[chosen]) / (np.linalg.norm(step) or 1)
        return Edit("add", chosen.tolist(), torch.tensor(step).float())

    def _gap(self, name: Literal["pooled", "scores"]) -> tuple[Floats, Floats]:
        gap, variance = (each[: self.width] for each in self.moments.gap(name, self.aim.weights))
        return gap, variance + _ADDED_VARIANCE * np.median(variance) + 1e-20

    def residual_means(self, site: Site) -> Floats:
        return self.moments.means[:, self.layout.columns(site)]

    def promising_residuals(self) -> list[Site]:
        """The layers, first that whose dense direction best tells the values apart by their likelihood's slope."""

        def promise(site: Site) -> float:
            means = self.residual_means(site)
            if self.aim.erases:
                # Erasure has no one direction, so the middle layers come first.
                return -abs(2 * site.layer - len(self.residual_scores))
            along = self.residual_scores[site] @ (self.aim.weights @ means)
            by_value = np.bincount(self.labels, along) / np.bincount(self.labels)
            return float(self.aim.weights @ by_value / (along.std() or 1))

        return sorted(self.residual_scores, key=promise, reverse=True)

    def at_random(self, like: Edit, seed: int) -> Callable[[list[int]], Edit]:
        """The random control: a function from a batch's prompt numbers to its edit.

        Prompts get different dimensions, since a single unlucky draw could pass for an effect.
        """
        generator, dimensions = np.random.default_rng(seed), like.dimensions or []
        draws = np.zeros((_RANDOM_DRAWS, len(dimensions)), np.int64)
        for site in self.layout.sites:
            everywhere = np.arange(self.layout.width)[self.layout.columns(site)]
            own, others = np.isin(dimensions, everywhere), np.setdiff1d(everywhere, dimensions)
            for draw in draws:
                draw[own] = generator.choice(
                    others if len(others) >= own.sum() else everywhere, own.sum(), replace=False
                )
        drawn, places = np.unique(draws, return_inverse=True)
        spread = partial(
            torch.zeros(_RANDOM_DRAWS, len(drawn)).scatter, 1, torch.tensor(places).view(draws.shape)
        )
        if self.aim.erases:
            edit, strengths = self.edit(drawn.tolist()), spread(1.0)
        else:
            edit = Edit("add", drawn.tolist(), torch.tensor(1.0))
            strengths = spread(like.values.expand(draws.shape))
        return lambda prompts: replace(edit, strength=strengths[torch.tensor(prompts) % _RANDOM_DRAWS, None])
