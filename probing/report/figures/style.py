"""What all figures share: colours, type, titles and saving."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unicodedata import east_asian_width

import matplotlib
from matplotlib.figure import Figure

from probing.errors import DimprobeError
from probing.report.figures.fonts import supply_fonts
from probing.schema.results import Result
from probing.wording import shorten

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
        """Jupyter shows a plain figure only once pyplot has been imported."""
        return as_png(self)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def marker(index: int) -> str:
    """With `colour`, distinct for 42 values, since 6 and 7 share no factor."""
    return _MARKERS[index % len(_MARKERS)]


def line_style(index: int, label: str = "") -> dict[str, Any]:
    """Lines differ in their dashes too, for print in grey."""
    return {"color": colour(index), "ls": _DASHES[index % len(_DASHES)], "label": label}


def text_width(labels: Sequence[str]) -> float:
    """Inches enough for the longest line, without the cost of measuring."""
    lines = (line for label in labels for line in label.splitlines())
    return 0.066 * max(
        (sum(1 + (east_asian_width(each) == "W") for each in line) for line in lines), default=0
    )


def dimension_label(name: str) -> str:
    return f"Dimension {name}" if name.isdigit() else shorten(name)


def result_title(result: Result) -> str:
    labels = " (model-labelled)" if result.model_labelled else ""
    estimator = f", {result.estimator}" if result.values else ""  # Numbers have only one.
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
    """In the format that the path's suffix names."""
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
