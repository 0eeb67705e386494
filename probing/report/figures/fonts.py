"""Finding, among the machine's fonts, the letters that matplotlib's own font lacks."""

import warnings
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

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
    """Those that matplotlib's own font lacks."""
    if text.isascii():
        return set()
    own = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return {each for each in text if each.isprintable() and not own.get_char_index(ord(each))}


@cache
def _machine_fonts() -> list[tuple[str, frozenset[int]]]:
    """Upright ones, the fullest first. matplotlib's own list dates from its first run, so it may lack some."""
    found = {}
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError, NotImplementedError):  # Damaged, or pictures such as emoji.
            font = FT2Font(path)
            entry = font_manager.ttfFontProperty(font)
            if entry.style == "normal" and entry.name not in found and entry.weight in (400, 500, "normal"):
                font_manager.fontManager.addfont(path)
                found[entry.name] = frozenset(font.get_charmap())
    return sorted(found.items(), key=lambda pair: -len(pair[1]))
