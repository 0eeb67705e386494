"""Static vectors, one for each distinct form: fastText's models, and word lists as of word2vec and GloVe."""

import codecs
import gzip
import io
import mmap
import re
import struct
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from scipy.sparse import csr_array

from probing.data.inputs import Spans
from probing.data.reading import spans_of_texts
from probing.encoders.encoder import (
    NO_VECTOR,
    Coverage,
    FileEncoder,
    Site,
    Store,
    Vectors,
    check_finite,
    reading,
)
from probing.encoders.naming import fasttext_file, fasttext_url
from probing.errors import DimprobeError
from probing.io.disk import file_digest, replacing, waiting_for
from probing.io.downloads import DeniedDownloadError, NoSuchDownloadError, download
from probing.progress import Progress


@dataclass(frozen=True)
class FormVectors:
    vectors: NDArray[np.float32]  # (forms, width)
    known: NDArray[np.bool_]  # (forms,) in the vocabulary
    has_vector: NDArray[np.bool_]  # (forms,) known, or built from character n-grams
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class StaticVectors(FileEncoder):
    @abstractmethod
    def look_up(self, forms: list[str], progress: Progress) -> FormVectors: ...

    @property
    def layers(self) -> list[int]:
        return [0]

    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        numbers = {form: number for number, form in enumerate(dict.fromkeys(spans.forms))}
        form_of_span = np.fromiter(map(numbers.__getitem__, spans.forms), np.int64)
        found = (self.look_up if spans.written is None else self._mean_of_words)(list(numbers), progress)
        if not found.has_vector.any():
            raise DimprobeError(
                f"{self.name} has a vector for none of the text's {len(numbers):,} forms. Check that it is for "
                "this language, and in UTF-8.",
                field="model",
            )
        (site,) = sites
        first_spans = np.unique(form_of_span, return_index=True)[1]
        check_finite(found.vectors, first_spans, self.name, site, spans, "Correct the file.")
        store.open({site: (len(numbers), found.vectors.shape[1])})
        store.write(site, 0, found.vectors)
        rows = np.where(found.has_vector[form_of_span], form_of_span, NO_VECTOR)
        notes = [
            *found.notes,
            *(_unknown_words(found, np.bincount(form_of_span)) if spans.written is None else []),
        ]
        return store.finish(Coverage(rows, "not in the vectors' vocabulary", notes))

    def _mean_of_words(self, phrases: list[str], progress: Progress) -> FormVectors:
        """Each phrase's vector is the mean over those of its words that have one."""
        words = spans_of_texts(phrases)
        forms, form_of_word = np.unique(np.array(words.forms, object), return_inverse=True)
        found = self.look_up(forms.tolist(), progress)
        counts = csr_array(
            (found.has_vector[form_of_word].astype(np.float32), form_of_word, words.starts),
            (len(phrases), len(forms)),
        )
        sizes = counts.sum(axis=1)
        notes = (*found.notes, *_unknown_words(found, np.bincount(form_of_word, minlength=len(forms))))
        return FormVectors(counts @ found.vectors / sizes.clip(min=1)[:, None], sizes > 0, sizes > 0, notes)


def _unknown_words(found: FormVectors, frequency: np.ndarray) -> list[str]:
    fates = {
        "given vectors from their character n-grams": ~found.known & found.has_vector,
        "left out": ~found.has_vector,
    }
    return [
        f"Words outside the vectors' vocabulary, {fate}: {frequency[forms].sum():,} of {frequency.sum():,} "
        f"({forms.sum():,} of {len(forms):,} forms)."
        for fate, forms in fates.items()
        if forms.any()
    ]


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


_MAGIC = struct.pack("<i", 793712314)
_DICTIONARY = struct.Struct("<64x i 16x q")  # After the settings: the entries, and the pruned n-grams.
_MATRIX = struct.Struct("<? q q")  # Whether quantised, rows, columns.


@dataclass(frozen=True)
class FastText(StaticVectors):
    def look_up(self, forms: list[str], progress: Progress) -> FormVectors:
        """A form outside the vocabulary is built from its character n-grams."""
        _check_whole(self.path)
        import fasttext  # noqa: PLC0415 (a compute node may lack it)

        progress("loading the model", 0, 1)
        try:
            with redirect_stderr(io.StringIO()):  # Some versions print a warning on every load.
                model = fasttext.load_model(str(self.path))
        except (ValueError, RuntimeError) as error:
            raise DimprobeError(f"fastText cannot load {self.path}: {error}", field="model") from None
        progress("loading the model", 1, 1)
        vectors = np.array([model.get_word_vector(form) for form in forms])
        known = np.array([model.get_word_id(form) >= 0 for form in forms])
        return FormVectors(vectors, known, has_vector=known | vectors.any(axis=1))


@dataclass(frozen=True)
class OfficialFastText(FastText):
    """fastText's official vectors, fetched only once their content is needed, since they are gigabytes."""

    language: str = field(compare=False)
    progress: Progress = field(compare=False)

    @cached_property
    def revision(self) -> str:
        with reading(self.name):
            return file_digest(fetch_official(self.language, self.progress))


def fetch_official(language: str, progress: Progress) -> Path:
    """The Common Crawl vectors of a language, downloaded and unpacked once."""
    model = fasttext_file(language)
    archive = model.with_name(model.name + ".gz")
    if model.exists():
        return model
    with waiting_for(FileLock(model.with_suffix(".lock")), "waiting for another download", progress):
        if not model.exists():
            try:
                download(fasttext_url(language), archive, progress)
            except (NoSuchDownloadError, DeniedDownloadError):
                raise DimprobeError(
                    f"There are no fastText vectors for {language!r}. The 157 languages and their codes are "
                    "listed at https://fasttext.cc/docs/en/crawl-vectors.html.",
                    field="model",
                ) from None
            _unpack(archive, model, progress)
    return model


def _unpack(archive: Path, model: Path, progress: Progress) -> None:
    size = archive.stat().st_size
    try:
        with (
            archive.open("rb") as packed,
            gzip.open(packed) as unpacked,
            replacing(model, alone=True) as draft,
            draft.open("wb") as file,
        ):
            while piece := unpacked.read(2**24):
                file.write(piece)
                progress("unpacking", packed.tell(), size)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        archive.unlink()
        raise DimprobeError(
            f"The download of {archive.name} was damaged, and has been deleted. Run this again.",
            field="model",
        ) from None
    archive.unlink()


def _check_whole(path: Path) -> None:
    """Refuse a truncated file, on which fastText would loop for ever or return whatever was in memory."""
    with path.open("rb") as file:
        if file.read(4) != _MAGIC:
            raise DimprobeError(
                f"{path} is not a fastText model. Unpack a .gz first, save word2vec's vectors as text (.vec), "
                "and for a Hugging Face model name its folder.",
                field="model",
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if _declared_size(content, path) > len(content):
                raise DimprobeError(f"{path} is cut short. Copy or download it again.", field="model")


def _declared_size(content: mmap.mmap, path: Path) -> int:
    past_the_end = len(content) + 1
    try:
        entries, pruned = _DICTIONARY.unpack_from(content)
        at = _DICTIONARY.size
        for _ in range(entries):
            if (word_end := content.find(b"\0", at)) < 0:
                return past_the_end
            at = word_end + 10  # The terminator, a count and a type.
        at += 8 * max(pruned, 0)
        for _ in ("input", "output"):
            quantised, rows, columns = _MATRIX.unpack_from(content, at)
            if quantised:
                raise DimprobeError(f"{path} is quantised. Use the full model.", field="model")
            at += _MATRIX.size + 4 * abs(rows * columns)
    except (struct.error, OverflowError):
        return past_the_end
    return at
