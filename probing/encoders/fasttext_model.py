"""fastText's binary models: fetching the official ones, and looking words up."""

import gzip
import io
import mmap
import struct
import zlib
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import fasttext
import numpy as np
from filelock import FileLock

from probing.encoders.encoder import reading
from probing.encoders.naming import fasttext_file, fasttext_url
from probing.encoders.static import FormVectors, StaticVectors
from probing.errors import DimprobeError
from probing.io.disk import file_digest, replacing, waiting_for
from probing.io.downloads import DeniedDownloadError, NoSuchDownloadError, download
from probing.progress import Progress

_MAGIC = struct.pack("<i", 793712314)
_DICTIONARY = struct.Struct("<64x i 16x q")  # After the settings: the entries, and the pruned n-grams.
_MATRIX = struct.Struct("<? q q")  # Whether quantised, rows, columns.


@dataclass(frozen=True)
class FastText(StaticVectors):
    def look_up(self, forms: list[str], progress: Progress) -> FormVectors:
        """A form outside the vocabulary is built from its character n-grams."""
        _check_whole(self.path)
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
    """Fetched only once its content is needed, since it is gigabytes."""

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
    """Given a file that is cut short, fastText loops for ever or returns whatever was in memory."""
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
