"""Heat maps, such as that of scores by layer and attribute."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from probing.report.figures.style import HEAT, house_style, panels, save, shorten, text_width
from probing.schema.results import Result
from probing.stats.aggregates import group_by, mean_at, most_steps

_MOST_VECTOR_CELLS = 2000


@house_style()
def draw_layers(results: Sequence[Result], title: str, folder: Path, name: str, *, pdf: bool = False) -> None:
    """Final LBNMI by layer and attribute, averaged over the results that share a cell."""
    steps = most_steps(results)
    attributes = sorted({result.attribute for result in results})
    layers = sorted({result.layer for result in results})
    scores = np.full((len(attributes), len(layers)), np.nan)
    for (attribute, layer), cell in group_by(results, lambda each: (each.attribute, each.layer)).items():
        scores[attributes.index(attribute), layers.index(layer)] = mean_at(cell, "lbnmi", steps)

    size = (max(1.5, 0.42 * len(layers)), max(1.3, 0.3 * len(attributes)))
    figure, axes = heat_grid(title, attributes, size, bottom=0.55)
    axes.set_xticks(range(len(layers)), list(map(str, layers)))
    axes.set_xlabel("Layer")
    top = max(0.1, float(np.nanmax(scores)))
    fill_cells(axes, scores, top=top, scale=f"LBNMI at {steps} dimensions")
    for (row, column), score in np.ndenumerate(scores):
        if not np.isnan(score):
            _write(axes, row, column, f"{score:.2f}", shade=score / top)
    save(figure, folder, name, pdf=pdf)


def heat_grid(
    title: str, rows: list[str], size: tuple[float, float], *, bottom: float
) -> tuple[Figure, Axes]:
    labels = [shorten(row, 24) for row in rows]
    figure, (axes,) = panels(title, size=size, left=text_width(labels) + 0.3, right=1.0, bottom=bottom)
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure, axes


def fill_cells(
    axes: Axes, cells: NDArray[np.float64], *, top: float, scale: str, signed: bool = False
) -> None:
    """Colour the cells from 0, or from -top if signed, and add the colour bar."""
    down, across = (np.arange(count + 1) - 0.5 for count in cells.shape)
    colours, bottom = ("RdBu_r", -top) if signed else (HEAT, 0)
    as_picture = cells.size > _MOST_VECTOR_CELLS
    mesh = axes.pcolormesh(across, down, cells, cmap=colours, vmin=bottom, vmax=top, rasterized=as_picture)
    axes.invert_yaxis()
    inch = axes.figure.dpi / axes.bbox.width
    bar = axes.inset_axes((1 + 0.15 * inch, 0, 0.12 * inch, 1))
    axes.figure.colorbar(mesh, cax=bar, label=scale, ticks=MaxNLocator(5, integer=True))


def _write(axes: Axes, row: int, column: int, text: str, *, shade: float) -> None:
    axes.text(
        column, row, text, ha="center", va="center", fontsize=7, color="black" if shade > 0.5 else "white"
    )
