"""Static vectors as text: fastText's and word2vec's .vec, with a header, and GloVe's, without."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from probing.encoders.static import FormVectors, StaticVectors
from probing.errors import DimprobeError
from probing.progress import Progress

_MAX_LINE_BYTES = 2**21
_HEADER = re.compile(rb"(\d{1,10}) ([1-9]\d{0,4})")
_DECIMAL = re.compile(rb"-?\d+\.\d+(e[-+]?\d+)?")


@dataclass(frozen=True)
class WordList(StaticVectors):
    def look_up(self, forms: list[str], progress: Progress) -> FormVectors:
        """One pass over the file, converting only the lines of these forms."""
        path = self.path
        lines = _lines(path, progress)
        first = next(lines, None)
        if first is None:
            raise DimprobeError(
                f"{path} is empty. It should hold a word and its vector on each line.", field="model"
            )
        if header := _HEADER.fullmatch(first[1]):
            width = int(header[2])
        else:
            width, lines = first[1].count(b" "), chain([first], lines)

        row_of = {form.encode(): row for row, form in enumerate(forms)}
        vectors = np.zeros((len(forms), width), dtype=np.float32)
        known = np.zeros(len(forms), dtype=bool)
        listed = repeats = 0
        for number, line in lines:
            listed += 1
            word = _word_of(line, width, path, number)
            if (row := row_of.get(word)) is None:
                continue
            if known[row]:
                repeats += 1
                continue
            try:
                with np.errstate(over="ignore"):  # The caller refuses infinities, naming the word.
                    vectors[row] = [float(field) for field in line[len(word) + 1 :].split(b" ")]
            except ValueError:
                raise _bad_line(path, number, "a value is not a number") from None
            known[row] = True

        notes = (
            [f"Repeated words in {path.name}, whose first vector was used: {repeats:,}."] if repeats else []
        )
        if header and listed != int(header[1]):
            notes.append(
                f"Warning: {path.name} announces {int(header[1]):,} words and holds {listed:,}. If it was cut short, "
                "copy or download it again."
            )
        return FormVectors(vectors, known, has_vector=known, notes=tuple(notes))


def _word_of(line: bytes, width: int, path: Path, number: int) -> bytes:
    spaces = line.count(b" ")
    if not spaces:
        raise _bad_line(path, number, "there are no spaces")
    if spaces == width:
        return line[: line.index(b" ")]
    # A word may hold spaces, so the numbers are counted from the right.
    word = line.rsplit(b" ", width)[0]
    if spaces < width or _DECIMAL.fullmatch(word.rpartition(b" ")[2]):
        raise _bad_line(path, number, f"there are {spaces} values instead of {width}")
    return word


def _lines(path: Path, progress: Progress) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    size = path.stat().st_size
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
        try:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                if len(line) == _MAX_LINE_BYTES:
                    raise _bad_line(path, number, f"the line is over {_MAX_LINE_BYTES >> 20} MiB long")
                if number % 20_000 == 1:
                    progress("reading vectors", raw.tell(), size)
                if text := line.removeprefix(codecs.BOM_UTF8 if number == 1 else b"").rstrip():
                    yield number, text
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise DimprobeError(
                f"{path} is cut short, or is not gzip. Copy or download it again.", field="model"
            ) from None
    progress("reading vectors", size, size)


def _bad_line(path: Path, number: int, cause: str) -> DimprobeError:
    return DimprobeError(
        f"{path}, line {number}: {cause}. Each line should be UTF-8 text: a word and its vector, separated "
        "by single spaces.",
        field="model",
    )
