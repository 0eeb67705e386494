"""The paper's 36 languages, and how to tell a file's language."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Language(NamedTuple):
    code: str
    """ISO 639-1, as in UD's file names."""
    long_code: str
    """ISO 639-3, as in the paper."""
    name: str
    treebank: str
    """Today's name for what UD 2.1 called plain UD_<name>."""


_TABLE = """
    af afr Afrikaans AfriBooms, ar ara Arabic PADT, eu eus Basque BDT, be bel Belarusian HSE,
    bg bul Bulgarian BTB, ca cat Catalan AnCora, hr hrv Croatian SET, cs ces Czech PDT,
    da dan Danish DDT, nl nld Dutch Alpino, en eng English EWT, et est Estonian EDT,
    fi fin Finnish TDT, fr fra French GSD, de deu German GSD, he heb Hebrew HTB,
    hi hin Hindi HDTB, hu hun Hungarian Szeged, ga gle Irish IDT, it ita Italian ISDT,
    la lat Latin Perseus, lv lav Latvian LVTB, lt lit Lithuanian HSE, fa fas Persian Seraji,
    pl pol Polish PDB, pt por Portuguese Bosque, ro ron Romanian RRT, ru rus Russian GSD,
    sr srp Serbian SET, sk slk Slovak SNK, sl slv Slovenian SSJ, es spa Spanish GSD,
    sv swe Swedish Talbanken, tr tur Turkish IMST, uk ukr Ukrainian IU, ur urd Urdu UDTB
"""
PAPER_LANGUAGES = tuple(Language(*entry.split()) for entry in _TABLE.split(","))

_BY_ANY_NAME = {
    name.casefold(): language
    for language in PAPER_LANGUAGES
    for name in (language.code, language.long_code, language.name)
}
_UD_FILE = re.compile(r"([a-z]{2,3})(?:_\w+)?-u[dm]-")
_UD_FOLDER = re.compile(r"UD_(\w+)")


def find_language(name: str) -> Language | None:
    """By either code or by its English name, in any letter case."""
    return _BY_ANY_NAME.get(name.casefold())


def language_code(given: str | None, paths: Iterable[Path]) -> str | None:
    """The given language, or else the one that UD's names for files and folders show."""
    if given:
        language = find_language(given)
        return language.code if language else given
    for path in paths:
        if in_file := _UD_FILE.match(path.name):
            return "nn" if path.name.startswith("no_nynorsk") else in_file[1]
        in_folder = _UD_FOLDER.match(path.absolute().parent.name)
        if in_folder and (language := find_language(in_folder[1])):
            return language.code
    return None
