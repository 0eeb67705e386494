"""Test words on two dimensions, under the probe's contours, and where each sits in the picture."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from probing.data.values import in_order
from probing.report.figures.drawing import (
    Block,
    colour,
    compose,
    dimension_label,
    marker,
    result_title,
    save_as,
)
from probing.schema.fields import Record
from probing.schema.results import MASSES, Plane, Result
from probing.wording import shorten


class HoverWord(Record):
    x: float
    y: float
    """Pixels from the picture's top left corner."""
    form: str
    value: str


class HoverMap(Record):
    """The file `NAME.json` beside the scatter `NAME.png`."""

    format_version: Literal[1] = 1
    width: int
    height: int
    dimensions: list[int]
    names: list[str] = []
    """The dimensions' printed names. Older files have none."""
    words: list[HoverWord]


@dataclass(frozen=True)
class Scatter:
    image: bytes
    hover: HoverMap

    @classmethod
    def read(cls, folder: Path, name: str = "scatter") -> Self:
        hover = HoverMap.model_validate_json((folder / f"{name}.json").read_bytes())
        return cls((folder / f"{name}.png").read_bytes(), hover)


def draw_scatter(result: Result, plane: Plane, folder: Path, name: str) -> None:
    """Write the scatter plot and its hover map. With a single dimension, each value gets a row and intervals."""
    dimensions, labels, points = plane.dimensions, np.array(plane.labels), np.array(plane.points)
    if len(dimensions) == 1:
        points = np.column_stack([points, labels + np.random.default_rng(0).uniform(-0.3, 0.3, len(labels))])

    total = result.tokens["test"]
    count = f"All {total:,}" if len(labels) == total else f"A sample of {len(labels):,} of the {total:,}"
    note = f"{count} test {result.unit}s."
    if plane.contours:
        note += f" Lines hold {' and '.join(f'{mass:.0%}' for mass in MASSES)} of each value's fit."

    def panel(axes: Axes) -> None:
        for value in in_order(result.values) or result.strata:
            v = result.strata.index(value)
            axes.plot(*points[labels == v].T, marker(v), color=colour(v), ms=3.2, mew=0, alpha=0.6)
            axes.plot([], [], marker(v), color=colour(v), ms=5, mew=0, label=shorten(value, 24))
        _label(axes, plane.names)
        _draw_contours(axes, plane)

    figure = compose(result_title(result), Block([panel], height=3.4, cut=False, note=note), width=4.6)
    (axes,) = figure.axes
    save_as(figure, folder / f"{name}.png")

    width, height = int(figure.bbox.width), int(figure.bbox.height)
    places = axes.transData.transform(points).tolist()
    words = [
        HoverWord(x=round(x, 1), y=round(height - y, 1), form=form, value=result.strata[label])
        for (x, y), form, label in zip(places, plane.forms, labels, strict=True)
    ]
    hover = HoverMap(width=width, height=height, dimensions=dimensions, names=plane.names, words=words)
    (folder / f"{name}.json").write_text(hover.model_dump_json(), encoding="utf-8")


def _draw_contours(axes: Axes, plane: Plane) -> None:
    for lines, thickness in zip(plane.contours, (1.8, 0.8), strict=False):
        if len(plane.dimensions) == 1:
            lines = [[[end, v + 0.4] for (end,) in ends] for v, ends in enumerate(lines)]
        colours = [colour(v) for v in range(len(lines))]
        axes.add_collection(LineCollection(lines, colors=colours, linewidths=thickness, zorder=3))
    axes.autoscale_view()


def _label(axes: Axes, dimensions: list[str]) -> None:
    names = list(map(dimension_label, dimensions))
    axes.set(xlabel=names[0], ylabel="".join(names[1:]))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if len(dimensions) == 2:
        axes.yaxis.set_major_locator(MaxNLocator(5))
    else:
        axes.set_yticks([])
        axes.invert_yaxis()
