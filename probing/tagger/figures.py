"""Learning curves, and heat maps of the learned tables."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray

from probing.outcomes.tagger import TaggerOutcome
from probing.report.figures.drawing import (
    COLUMN,
    GREY,
    Block,
    compose,
    draw_line,
    draw_matrix,
    line_style,
    save_as,
    score_axes,
)
from probing.schema.tagger_jobs import SCORE_NAMES
from probing.tagger.card import Vocabulary
from probing.tagger.factor_graph import FactorGraphHead
from probing.tagger.network import Tagger, load_tagger
from probing.wording import shorten

_CELL_INCHES, _LARGEST_INCHES = 0.11, 30


def draw_tagger(outcome: TaggerOutcome, folder: Path) -> None:
    """The figures of the tagger that is in `folder`."""
    _draw_learning_curves(outcome, folder)
    _draw_tables(load_tagger(folder, torch.device("cpu")), folder)


def _draw_learning_curves(outcome: TaggerOutcome, folder: Path) -> None:
    def panel(label: str, curves: dict[str, list[float]], axes: Axes) -> None:
        for index, (name, curve) in enumerate(curves.items()):
            draw_line(axes, curve, **line_style(index, name) if name else {"color": GREY})
        axes.axvline(outcome.best_epoch, color=GREY, linewidth=0.6)
        score_axes(axes, "Epoch", label)

    dev = {
        name: [each.dev.headline()[metric] for each in outcome.epochs] for metric, name in SCORE_NAMES.items()
    }
    loss = {"": [epoch.loss for epoch in outcome.epochs]}
    title = (
        f"Tagger for {shorten(outcome.languages[-1])}; the weights of epoch {outcome.best_epoch} were kept"
    )
    panels = [partial(panel, "Training loss, nats per word", loss), partial(panel, "Score on dev", dev)]
    save_as(compose(title, Block(panels, height=1.9, cut=False)), folder / "learning.png")


def _draw_tables(tagger: Tagger, folder: Path) -> None:
    """The target language's tables, each the shared one plus its own. The baseline has none."""
    head, design, vocabulary = tagger.head, tagger.blueprint.design, tagger.blueprint.vocabulary
    if not isinstance(head, FactorGraphHead):
        return
    pairs, transitions = head.tables(-1).detach().cpu().numpy()
    category = head.graph.category.cpu().numpy()
    language = shorten(vocabulary.languages[-1])
    if design.pairwise and len(vocabulary.categories) > 1:
        cells = np.where(category[:, None] > category, pairs.T, np.nan)
        _draw_table(
            cells, vocabulary, f"Pairwise factors for {language}: two labels of one word", folder, "pairwise"
        )
    if design.transitions:
        cells = np.where(category[:, None] == category, transitions, np.nan)
        title = f"Transition factors for {language}: a word's label (row) and the next word's (column)"
        _draw_table(cells, vocabulary, title, folder, "transitions")


def _draw_table(
    cells: NDArray[np.float64], vocabulary: Vocabulary, title: str, folder: Path, name: str
) -> None:
    labels = [
        shorten(f"{category}={value}", 24)
        for category, values in vocabulary.categories.items()
        for value in ("_", *values)
    ]
    side = min(_LARGEST_INCHES, max(2, _CELL_INCHES * len(labels)))
    top, edges = float(np.nanmax(np.abs(cells))) or 1, np.cumsum(vocabulary.sizes)[:-1] - 0.5

    def panel(axes: Axes) -> None:
        draw_matrix(axes, cells, labels, labels, scale=(-top, top), label="Log-weight", rotation=90)
        axes.hlines(edges, -0.5, len(labels) - 0.5, color=GREY, linewidth=0.3)
        axes.vlines(edges, -0.5, len(labels) - 0.5, color=GREY, linewidth=0.3)

    save_as(compose(title, Block([panel], 1, side, side), width=COLUMN), folder / f"{name}.png")
