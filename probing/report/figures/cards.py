"""Cards for print: each dimension's top texts, shaded, beside its spread by value."""

import base64
import io
import unicodedata
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from probing.errors import DimprobeError
from probing.report.figures.drawing import (
    COLOURS,
    GREY,
    Block,
    Panel,
    compose,
    dimension_label,
    draw_spreads,
    foreign_letters,
)
from probing.report.view import LEVELS, CardView, Shaded
from probing.schema.cards import Snippet
from probing.wording import excerpt, visible

_TEXTS, _ELSEWHERE, _ENTRIES = 4, 2, 6
# A line is this many cells of a monospaced font, whose letters are 0.6 of its size wide.
_CELLS, _SIZE = 76, 6.5
_TEXT_WIDTH, _SPREAD_WIDTH = _CELLS * 0.602 * _SIZE / 72, 1.1  # inches


def cards_figure(views: Sequence[CardView], title: str = "") -> Figure:
    if not views:
        raise DimprobeError("There are no cards to draw. Choose at least one.")
    return compose(title, *map(_block, views))


def _block(view: CardView) -> Block:
    card, letters = view.card, _CELLS - 8
    lines = [view.runs(snippet, letters) for snippet in card.top[:_TEXTS]]
    if card.elsewhere:
        lines += [
            [Shaded("In other text:")],
            *(view.runs(each, letters) for each in card.elsewhere.top[:_ELSEWHERE]),
        ]
    # A multilingual vocabulary would otherwise ask for fonts that the user's own text does not need.
    drawable = [entry for entry in card.promotes if not foreign_letters(entry)]
    promotes = ", ".join(visible(entry).strip() for entry in drawable[:_ENTRIES])
    if promotes:
        lines.append([Shaded(excerpt(f"Promotes: {promotes}", letters))])
    heading = ": ".join(filter(None, [dimension_label(card.name), excerpt(view.verdict, 60)]))
    title = "\n".join(filter(None, [heading, " ".join(view.facts)]))
    panels: list[Panel] = [
        partial(_thumbnails, title, card.top[:_TEXTS]) if view.is_pictured else partial(_texts, title, lines)
    ]
    if card.by_value:
        panels.append(partial(draw_spreads, spreads=view.spreads))
    shares = (_TEXT_WIDTH, _SPREAD_WIDTH)[: len(panels)]
    height, width = 0.15 * max(len(lines), len(view.spreads), 1), fmean(shares)
    return Block(panels, height=height, width=width, shares=shares)


def _thumbnails(title: str, snippets: Sequence[Snippet], axes: Axes) -> None:
    for place, snippet in enumerate(snippets):
        picture = Image.open(io.BytesIO(base64.b64decode(snippet.picture or "")))
        axes.imshow(
            picture, extent=(place, place + 0.96 * min(picture.width / picture.height / 2, 1), 0, 0.48)
        )
    axes.set(title=title, xlim=(0, _TEXTS), ylim=(0, 0.48), xticks=[], yticks=[], anchor="N")
    axes.spines[:].set_visible(False)


def _texts(title: str, lines: list[list[Shaded]], axes: Axes) -> None:
    axes.set(title=title, xlim=(0, _CELLS), ylim=(max(len(lines), 1) - 0.5, -0.5), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    for row, runs in enumerate(lines):
        directions = (unicodedata.bidirectional(letter) for run in runs for letter in run.text)
        is_mirrored = next((each for each in directions if each in ("L", "R", "AL")), "L") != "L"
        used = 0
        for run in runs:
            text = excerpt(run.text, _CELLS - 8)
            cells, indent = _cells(text), len(text) - len(text.lstrip())
            if used + cells > _CELLS:
                break
            left = _CELLS - used - cells if is_mirrored else used + indent
            used += cells
            if run.level:
                shade = to_rgba(COLOURS[4 if run.level > 0 else 5], 0.9 * abs(run.level) / LEVELS)
                axes.add_patch(Rectangle((left, row - 0.42), max(cells - indent, 1), 0.84, lw=0, color=shade))
            if run.is_example:
                axes.plot([left, left + cells - indent], [row + 0.4] * 2, color="black", lw=0.7)
            ink = GREY if len(runs) == 1 and run.activation is None else "black"
            axes.text(
                left, row + 0.2, text.strip(), family=["monospace", "sans-serif"], size=_SIZE, color=ink
            )


def _cells(text: str) -> int:
    marks = ("Mn", "Me", "Cf")
    return sum(
        (unicodedata.category(each) not in marks) + (unicodedata.east_asian_width(each) in "WF")
        for each in text
    )
