"""The lines of a text file, however it was compressed, encoded and ended, within limits."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from probing.errors import DimprobeError

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_FILE_LINES = 20_000_000
MAX_LINE_CHARACTERS = 1_000_000
MAX_SENTENCE_LINES = 10_000
MAX_SENTENCE_CHARACTERS = 4_000_000

_PIECE_BYTES = 1 << 15  # Its cells then stay in the processor's cache.
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_BEST_RATIO = 1032


def fault(path: Path, line: int, cause: str) -> DimprobeError:
    return DimprobeError(f"{path}, line {line}: {cause}", field="treebank")


def read_lines(path: Path) -> Iterator[str]:
    """Each line without its ending. A line of white space comes as an empty one."""
    for text in read_pieces(path):
        yield from ("" if line.isspace() else line for line in text.split("\n")[:-1])


def long_sentence(path: Path, line: int) -> DimprobeError:
    return fault(
        path,
        line,
        f"this sentence is over the limit of {MAX_SENTENCE_LINES:,} lines or {MAX_SENTENCE_CHARACTERS:,} "
        "characters. Put a blank line after each sentence.",
    )


def read_pieces(path: Path) -> Iterator[str]:
    """The text, many whole lines at a time, each ending in a line feed."""
    number, unfinished = 1, ""
    try:
        for text in _decode(path):
            lines, newline, rest = text.rpartition("\n")
            count = text.count("\n")
            _check_piece(path, number, len(unfinished), text, count)
            if newline:
                yield unfinished + lines + newline
                unfinished = ""
            unfinished += rest
            number += count
    except UnicodeDecodeError as error:
        number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise fault(
            path,
            number,
            f"byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}, so the file is "
            "cut off or in another encoding. Save it as UTF-8.",
        ) from None
    except EOFError:
        raise fault(path, number, "the gzip file is cut off here. Download or copy it again.") from None
    except (gzip.BadGzipFile, zlib.error):
        raise fault(path, number, "the gzip file is damaged. Download or copy it again.") from None
    except OSError as error:
        raise DimprobeError(f"Cannot read {path}: {error.strerror}.", field="treebank") from None
    if unfinished:
        yield unfinished + "\n"


def _check_piece(path: Path, number: int, carried: int, text: str, lines: int) -> None:
    # A piece is much shorter than the limit, so only the line that began before it can be too long.
    if carried + (text.index("\n") if lines else len(text)) > MAX_LINE_CHARACTERS:
        cause = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters. Put one word on a line."
        raise fault(path, number, cause)
    if number + lines - 1 > MAX_FILE_LINES:
        raise fault(path, number, f"the file is over the limit of {MAX_FILE_LINES:,} lines. Use less of it.")
    if "\0" in text:
        number += text.count("\n", 0, text.index("\0"))
        raise fault(path, number, "this is binary data, not text. Unpack the file, or save it as UTF-8 text.")


def _decode(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        compressed = file.peek().startswith(_GZIP_MAGIC)
        _check_size(path, compressed)
        stream = gzip.GzipFile(fileobj=file) if compressed else file
        # Tells UTF-8, -16 and -32 apart, by the byte order mark or by where the zero bytes fall.
        encoding = json.detect_encoding(stream.peek(4))
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        while piece := stream.read1(_PIECE_BYTES):
            yield decoder.decode(piece)
        yield decoder.decode(b"", final=True)


def _check_size(path: Path, compressed: bool) -> None:
    size = path.stat().st_size
    if compressed and size <= MAX_FILE_BYTES < size * _GZIP_BEST_RATIO:
        size = _unpacked_size(path)
    if size > MAX_FILE_BYTES:
        raise DimprobeError(
            f"{path} is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB of text in a file. Use less of it.",
            field="treebank",
        )


def _unpacked_size(path: Path) -> int:
    """Up to just past the limit. Unpacking alone is far quicker than parsing that much."""
    with gzip.open(path) as stream:
        try:
            return stream.seek(MAX_FILE_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return 0  # reading will meet the same damage, and knows its line
