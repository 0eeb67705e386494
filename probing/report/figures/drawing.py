"""What all figures are made of: fonts, colours, grids of panels, lines with intervals and matrices; and saving."""

import base64
import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import ascii_lowercase
from typing import Any
from unicodedata import east_asian_width

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, MaxNLocator
from numpy.typing import NDArray

from probing.errors import DimprobeError
from probing.schema.cards import Spread
from probing.schema.curves import Score
from probing.schema.results import Control, Ranking, Result
from probing.stats.aggregates import Estimate
from probing.wording import shorten

_ADVICE = "Install one that does, such as fonts-wqy-microhei for Chinese or Noto for other scripts."


def supply_fonts(figure: Figure) -> None:
    """Give each text the fonts that it needs. Where there is none, warn, and say so on the figure."""
    lacking = set()
    for text in figure.findobj(Text):
        letters = foreign_letters(text.get_text())
        families = list(text.get_fontfamily())
        for family, codes in _machine_fonts() if letters else ():
            if covered := {each for each in letters if ord(each) in codes}:
                letters -= covered
                text.set_fontfamily(families := list(dict.fromkeys([*families, family])))
        lacking |= letters
    if lacking:
        remark = f"No font here has U+{ord(min(lacking)):04X}"
        warnings.warn(f"{remark} ({min(lacking)}), so figures show boxes. {_ADVICE}", stacklevel=1)
        if not any(text.get_gid() == "fonts" for text in figure.texts):
            note = f"{remark}: install one that has."
            figure.text(0.995, 0.002, note, ha="right", va="bottom", size=6, color="#D55E00", gid="fonts")


def foreign_letters(text: str) -> set[str]:
    """The letters that Matplotlib's own font lacks."""
    if text.isascii():
        return set()
    own = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return {each for each in text if each.isprintable() and not own.get_char_index(ord(each))}


@cache
def _machine_fonts() -> list[tuple[str, frozenset[int]]]:
    """The machine's upright fonts, those with most letters first. Matplotlib's own list may be out of date."""
    found = {}
    for path in sorted(font_manager.findSystemFonts()):
        # The font is damaged, or holds pictures such as emoji.
        with suppress(OSError, RuntimeError, NotImplementedError):
            font = FT2Font(path)
            entry = font_manager.ttfFontProperty(font)
            if entry.style == "normal" and entry.name not in found and entry.weight in (400, 500, "normal"):
                font_manager.fontManager.addfont(path)
                found[entry.name] = frozenset(font.get_charmap())
    return sorted(found.items(), key=lambda pair: -len(pair[1]))


# Okabe and Ito's palette for colour-blind readers, less its yellow, which is too faint for a line.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#666666"
DPI = 160

_MARKERS = ("o", "^", "s", "D", "v", "P")
_DASHES = ("-", "--", "-.", ":")
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "figure.constrained_layout.h_pad": 0.07,
    "axes.titley": 1.0,  # This spares Matplotlib measuring every label to place the title.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.borderaxespad": 0,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "text.parse_math": False,  # A value such as $x$ is text.
    "text.usetex": False,
    "text.hinting": "no_hinting",  # Hinting slows every PNG.
    "savefig.bbox": None,
    "svg.fonttype": "none",
    "svg.hashsalt": "dimprobe",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
# Without dates, the same figure gives the same file.
_SAVING: dict[str, dict[str, Any]] = {
    ".pdf": {"metadata": {"CreationDate": None}},
    ".svg": {"metadata": {"Date": None}},
    ".png": {"pil_kwargs": {"compress_level": 3}},
}


@contextmanager
def house_style() -> Iterator[None]:
    """Decorates what draws or saves a figure."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # `supply_fonts` warns once, where these would for every letter.
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Show the figure in Jupyter, which otherwise does so only once pyplot has been imported."""
        return as_png(self)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def marker(index: int) -> str:
    """A marker. Together with `colour` it is distinct for 42 values, since 6 and 7 share no factor."""
    return _MARKERS[index % len(_MARKERS)]


def line_style(index: int, label: str = "") -> dict[str, Any]:
    """The style of a line. Lines differ in their dashes too, for print in grey."""
    return {"color": colour(index), "ls": _DASHES[index % len(_DASHES)], "label": label}


def text_width(labels: Sequence[str]) -> float:
    """An estimate of the longest label's width in inches, without the cost of measuring it."""
    lines = (line for label in labels for line in label.splitlines())
    return 0.066 * max(
        (sum(1 + (east_asian_width(each) == "W") for each in line) for line in lines), default=0
    )


def dimension_label(name: str) -> str:
    return f"Dimension {name}" if name.isdigit() else shorten(name)


def result_title(result: Result) -> str:
    labels = " (model-labelled)" if result.model_labelled else ""
    estimator = f", {result.estimator}" if result.values else ""  # A numeric label has only one estimator.
    return (
        f"{shorten(result.attribute)} in {shorten(result.dataset)}{labels}\n"
        f"{shorten(result.model_name)}, {shorten(result.place)}{estimator}"
    )


def as_png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    _render(figure, picture, ".png", DPI)
    return picture.getvalue()


def as_html(figure: Figure) -> str:
    picture = base64.b64encode(as_png(figure)).decode()
    return f'<img alt="A figure of the results" src="data:image/png;base64,{picture}">'


def save_as(figure: Figure, path: Path, dpi: int = DPI) -> None:
    """Save in the format that the path's suffix names."""
    if path.suffix.lower() not in _SAVING:
        raise DimprobeError(f"Cannot tell a format from {path.name}. End it in {', '.join(_SAVING)}.")
    _render(figure, path, path.suffix.lower(), dpi)


def save_figures(figures: Mapping[str, Figure], folder: Path) -> dict[str, bytes]:
    """Write each figure under its name, in one format. Returns each as a PNG for a page, by its name's stem."""
    pictures = {}
    for name, figure in figures.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        save_as(figure, path)
        pictures[path.stem] = path.read_bytes() if path.suffix == ".png" else as_png(figure)
    return pictures


@house_style()
def _render(figure: Figure, target: Path | io.BytesIO, suffix: str, dpi: int) -> None:
    supply_fonts(figure)
    if layout := figure.get_layout_engine():
        # Left to `savefig`, the layout would take a whole extra drawing of the figure, for each format.
        layout.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(target, format=suffix[1:], dpi=dpi, **_SAVING[suffix])


# All lengths are in inches.
PAGE, COLUMN = 6.3, 3.15
_LINE = 0.15
# What a panel's title, ticks and labels add to its height and to its width, and what a colour bar does.
_AROUND, _COLOUR_BAR = 0.55, 0.7
_LOWEST_SCORE = -1.0

Panel = Callable[[Axes], object]


@dataclass(frozen=True)
class Block:
    """A grid of panels, with one legend under it for everything that has a label."""

    panels: Sequence[Panel]
    columns: int = 2
    height: float = 1.5
    """The height of a panel, without its labels."""
    width: float = 0
    """The least that a panel needs. Panels widen to fill the figure."""
    shares: Sequence[float] | None = None
    """The columns' relative widths, where they differ. `width` is then their mean."""
    shared: bool = False
    """Whether panels with the same label take one vertical scale."""
    cut: bool = True
    """Whether to cut the scale at −1, since one overconfident curve at −20 would flatten the rest."""
    note: str = ""


@house_style()
def compose(title: str, *blocks: Block, width: float = PAGE, lettered: bool = False) -> Figure:
    """A figure of the blocks, one under another. It is wider than `width` only where its content needs that."""
    blocks = tuple(block for block in blocks if block.panels)
    figure = NotebookFigure(dpi=DPI, layout="constrained")
    stack = figure.add_gridspec(len(blocks), 1)
    parts = [figure.add_subfigure(stack[row]) for row in range(len(blocks))]
    grids = [_draw(block, part) for block, part in zip(blocks, parts, strict=True)]
    if lettered:
        # Three or more panels on one scale read as one picture, and get no letters.
        distinct = [
            axes
            for b, grid in zip(blocks, grids, strict=True)
            if not (b.shared and grid[2:])
            for axes in grid
        ]
        for letter, axes in zip(ascii_lowercase, distinct if len(distinct) > 1 else [], strict=False):
            axes.set_title(f"({letter}) {axes.get_title('left')}")
    width = max(width, text_width([title]) + _LINE, *map(_least_width, blocks, grids))
    heights = [
        _height(block, grid) + _add_legend(part, grid, block.note, width)
        for block, grid, part in zip(blocks, grids, parts, strict=True)
    ]
    stack.set_height_ratios(heights)
    if title:
        figure.suptitle(title, x=0.06 / width, ha="left", size="medium")
    figure.set_size_inches(width, sum(heights) + _LINE * len(title.splitlines()))
    return figure


def _draw(block: Block, part: SubFigure) -> list[Axes]:
    columns = min(block.columns, len(block.panels))
    cells = part.add_gridspec(math.ceil(len(block.panels) / columns), columns, width_ratios=block.shares)
    grid = [part.add_subplot(cells[place]) for place in range(len(block.panels))]
    for axes, panel in zip(grid, block.panels, strict=True):
        panel(axes)
    is_shared = block.shared and len({axes.get_ylabel() for axes in grid}) == 1
    if is_shared:
        _share_scale(grid, columns)
    for group in [grid] if is_shared else [[axes] for axes in grid]:
        if block.cut and min(axes.dataLim.ymin for axes in group) < _LOWEST_SCORE:
            _cut(group)
    return grid


def _share_scale(grid: list[Axes], columns: int) -> None:
    """Only the outer panels keep their labels."""
    limits = [axes.get_ylim() for axes in grid]
    scale = sorted((np.min(limits), np.max(limits)), reverse=bool(grid[0].yaxis_inverted()))
    labelled = (len(grid) - 1) // columns // 2 * columns  # The first panel of the middle row.
    for place, axes in enumerate(grid):
        axes.set(ylim=scale, ylabel=axes.get_ylabel() if place == labelled else "")
        axes.tick_params(labelleft=place % columns == 0)
        if place + columns < len(grid):
            axes.set_xlabel("")


def _cut(group: list[Axes]) -> None:
    for axes in group:
        axes.set_ylim(_LOWEST_SCORE, min(max(axes.get_ylim()[1], 0.1), 1.05))
        if (lowest := axes.dataLim.ymin) < _LOWEST_SCORE:
            note = f"Cut: falls to {lowest:.1f}".replace("-", "−")
            axes.text(0.02, 0.02, note, transform=axes.transAxes, size=6.5, color=GREY)


def _least_width(block: Block, grid: list[Axes]) -> float:
    if not block.width:
        return 0
    row = grid[: block.columns]
    names = sum(_named_ticks(axes.yaxis) for axes in (row[:1] if block.shared else row))
    return names + sum(
        block.width + (_COLOUR_BAR if axes.get_gid() == "matrix" else 0) + 2 * _LINE for axes in row
    )


def _height(block: Block, grid: list[Axes]) -> float:
    first = grid[0]
    slanted = _named_ticks(first.xaxis) if first.xaxis.get_tick_params().get("rotation") else 0
    further_lines = sum(text.count("\n") for text in (first.get_title("left"), first.get_xlabel()))
    return math.ceil(len(grid) / block.columns) * (block.height + _AROUND + slanted + _LINE * further_lines)


def _named_ticks(axis: Axis) -> float:
    """The length of the longest label, where the ticks have names and not numbers."""
    is_named = isinstance(axis.get_major_locator(), FixedLocator)
    return text_width([label.get_text() for label in axis.get_majorticklabels()]) if is_named else 0


def _add_legend(part: SubFigure, grid: list[Axes], note: str, width: float) -> float:
    """With the note as its title. Returns its height."""
    # Matplotlib's own search would pass over a value such as _Sing.
    drawn = (each for axes in grid for each in (*axes.lines, *axes.patches, *axes.collections))
    labelled = {str(each.get_label() or ""): each for each in drawn}
    keys = {label: each for label, each in labelled.items() if not re.match("$|_child|_nolegend", label)}
    lines = textwrap.wrap(note, int(width * 18))
    if not (keys or lines):
        return 0
    across = max(1, min(len(keys), int(width / (0.9 * text_width(list(keys)) + 0.45))))
    legend = part.legend(
        keys.values(),
        keys,
        loc="outside lower center",
        ncols=across,
        title="\n".join(lines),
        title_fontsize=7,
    )
    legend.get_title().set_color(GREY)
    return _LINE * (0.7 + math.ceil(len(keys) / across) + len(lines))


_MOST_DOTS = 5
_MOST_VECTOR_CELLS = 2000


def draw_line(
    axes: Axes, scores: Sequence[float], bounds: Any = None, places: Sequence[float] = (), **style: Any
) -> None:
    """Draw scores against `places`, by default the steps from 1. `bounds` are the lows and highs of an interval."""
    places = places or range(1, len(scores) + 1)
    style.setdefault("marker", ("o" if len(scores) <= _MOST_DOTS else ""))
    (line,) = axes.plot(places, scores, **style)
    if bounds is not None and len(places) > 1:
        axes.fill_between(places, *bounds, color=line.get_color(), alpha=0.14, lw=0)
    elif bounds is not None:
        axes.vlines(places, *bounds, color=line.get_color(), lw=0.8)


def draw_curve(axes: Axes, scored: Result | Control | Ranking, score: Score, **style: Any) -> None:
    ends = scored.intervals and (scored.intervals.low, scored.intervals.high)
    bounds = [getattr(end, score.name) for end in ends] if ends else None
    draw_line(axes, getattr(scored.curves, score.name), bounds, **style)


def draw_estimates(axes: Axes, estimates: Mapping[Any, Estimate], **style: Any) -> None:
    """Draw estimates by their places, which are layers, steps of training or numbers of dimensions."""
    places = sorted(estimates)
    mean, *bounds = np.array(
        [[each.mean, each.low, each.high] for each in map(estimates.__getitem__, places)], float
    ).T
    draw_line(axes, mean, bounds, places, **style)


def score_axes(axes: Axes, across: str, score: str) -> None:
    """A score against something that is counted."""
    axes.set(xlabel=across, ylabel=score)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
    axes.grid(axis="y", visible=True)


def step_axes(axes: Axes, steps: int, score: str) -> None:
    score_axes(axes, "Dimensions", score)
    axes.set_xlim(0, steps + max(0.5, steps / 50))


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Label the rows, with the first at the top."""
    axes.set_yticks(range(len(names)), [shorten(name, 24) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def draw_spreads(axes: Axes, spreads: Mapping[str, Spread]) -> None:
    """A row for each value, with the median, the middle 50% and the middle 90%."""
    for row, spread in enumerate(spreads.values()):
        lowest, low, median, high, highest = spread.percentiles
        axes.hlines([row, row], [lowest, low], [highest, high], color=colour(0), linewidth=[1, 5])
        axes.plot(median, row, "o", color="white", markeredgecolor=colour(0), markersize=4)
    name_rows(axes, list(spreads))
    axes.xaxis.set_major_locator(MaxNLocator(3))


def draw_matrix(
    axes: Axes,
    cells: NDArray[np.float64],
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    scale: tuple[float, float],
    label: str,
    text: Callable[[int, int], str] | None = None,
    rotation: int = 0,
) -> None:
    """Draw a heat map. Negative cells get a diverging scale. `text` gives what to write at a row and a column."""
    (low, high), (down, across) = scale, (np.arange(count + 1) - 0.5 for count in cells.shape)
    mesh = axes.pcolormesh(across, down, cells, cmap="RdBu_r" if low < 0 else "cividis", vmin=low, vmax=high)
    mesh.set_rasterized(cells.size > _MOST_VECTOR_CELLS)
    name_rows(axes, rows)
    axes.tick_params(axis="x", rotation=rotation)
    axes.set_xticks(range(len(columns)), columns, ha="right" if 0 < rotation < 90 else "center")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_gid("matrix")
    axes.figure.colorbar(mesh, ax=axes, label=label, extend="min" if (cells < low).any() else "neither")
    for (row, column), cell in np.ndenumerate(cells) if text else ():
        if text and not np.isnan(cell) and (written := text(row, column).replace("-", "−")):
            is_dark = abs(cell) > 0.6 * high if low < 0 else cell <= (low + high) / 2
            axes.text(
                column,
                row,
                written,
                ha="center",
                va="center",
                size=6.5,
                color="white" if is_dark else "black",
            )
