"""Telling CoNLL-U from other text, since a .tsv, .txt or .conll file may be either."""

import re
from itertools import islice
from pathlib import Path

from probing.data.conllu.syntax import COLUMNS, DECLARATION
from probing.data.lines import read_lines

_LINES_TO_SNIFF = 20
_FIRST_ID = re.compile(r"(?:1|1-\d+|0\.1)\s")


def is_conllu(path: Path) -> bool:
    """Also an empty or a damaged one, so that it is refused for the right reason."""
    if ".conllu" in path.name.lower() or DECLARATION.match(next(read_lines(path), "")):
        return True
    rows = _first_rows(path)
    fitting = sum(
        len(COLUMNS) == (len(row.split()) if "\t" not in row else row.rstrip().count("\t") + 1)
        for row in rows
    )
    return not rows or (bool(_FIRST_ID.match(rows[0])) and 2 * fitting > len(rows))


def looks_like_conllu(path: Path) -> bool:
    """Any tab counts, so that a damaged table is refused and not tagged as prose."""
    return ".conll" in path.name.lower() or any("\t" in row.strip() for row in _first_rows(path))


def _first_rows(path: Path) -> list[str]:
    return list(islice((line for line in read_lines(path) if line and line[0] != "#"), _LINES_TO_SNIFF))
