import warnings

import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from matplotlib.figure import Figure

from probing.report.figures import drawing

RARE = "\N{EGYPTIAN HIEROGLYPH A001}"


@pytest.fixture
def install(monkeypatch):
    """Make these files the machine's fonts."""

    def install(*paths):
        monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, paths)))
        monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
        drawing._machine_fonts.cache_clear()

    yield install
    drawing._machine_fonts.cache_clear()


def labelled():
    figure = Figure()
    figure.subplots().set_yticks([0], [f"a {RARE}"])
    return figure


def test_a_label_is_drawn_with_a_font_of_the_machine(install, tmp_path):
    font = TTFont(font_manager.findfont("DejaVu Sans"))
    font["cmap"].getcmap(3, 10).cmap[ord(RARE)] = "A"
    for record in font["name"].names:
        record.string = "Spare" if record.nameID in (1, 4, 6, 16) else record.string
    font.save(tmp_path / "spare.ttf")
    (tmp_path / "damaged.ttf").write_text("no font")
    install(tmp_path / "damaged.ttf", tmp_path / "spare.ttf")
    figure = labelled()
    with warnings.catch_warnings(action="error"):  # matplotlib warns of every box that it draws.
        drawing.supply_fonts(figure)
        figure.savefig(tmp_path / "x.png")
    assert "Spare" in figure.axes[0].get_yticklabels()[0].get_fontfamily()


def test_without_a_font_both_the_caller_and_the_reader_are_told(install):
    install()
    figure = labelled()
    with pytest.warns(UserWarning, match=r"No font here has U\+13000.*Install"):
        drawing.supply_fonts(figure)
    assert "U+13000" in figure.texts[0].get_text()
