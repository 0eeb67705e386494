"""The lines of a text file, however it was compressed, encoded and ended, within limits."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import webencodings
from xopen import xopen

from probing.errors import DimprobeError, dataset_error

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_FILE_LINES = 20_000_000
MAX_LINE_CHARACTERS = 1_000_000
MAX_SENTENCE_LINES = 10_000
MAX_SENTENCE_CHARACTERS = 4_000_000

_PIECE_BYTES = 1 << 15  # Small pieces stay in the CPU's cache while they are parsed.


def fault(path: Path, line: int, cause: str) -> DimprobeError:
    return dataset_error(f"{path}, line {line}: {cause}")


def read_lines(path: Path) -> Iterator[str]:
    """Each line without its ending. A line of white space comes as an empty one."""
    for text in read_pieces(path):
        yield from ("" if line.isspace() else line for line in text.split("\n")[:-1])


def read_text(path: Path) -> str:
    """All of it, however long its lines are, and with their endings as they were saved."""
    try:
        return "".join(_decode(path, translate=False))
    except UnicodeDecodeError as error:
        raise fault(path, 1, f"the file is not valid {error.encoding.upper()}. Save it as UTF-8.") from None


def text_size(path: Path, limit: int) -> int:
    """The uncompressed size in bytes, counted only until it passes `limit`. A damaged file is left for its reader."""
    with suppress(Exception), xopen(path, "rb", threads=0) as file:
        # A compressed file stops at its end, and a plain one goes past it.
        reached = file.seek(limit)
        return limit + 1 if file.read(1) else reached if reached < limit else path.stat().st_size
    return 0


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
    if unfinished:
        yield unfinished + "\n"


def _check_piece(path: Path, number: int, carried: int, text: str, lines: int) -> None:
    # A piece is much shorter than the limit, so only the line that began before it can be too long.
    if carried + (text.index("\n") if lines else len(text)) > MAX_LINE_CHARACTERS:
        cause = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
        raise fault(path, number, cause)
    if number + lines - 1 > MAX_FILE_LINES:
        raise fault(path, number, f"the file is over the limit of {MAX_FILE_LINES:,} lines. Use less of it.")
    if "\0" in text:
        number += text.count("\n", 0, text.index("\0"))
        raise fault(path, number, "this is binary data, not text. Unpack the file, or save it as UTF-8 text.")


def _decode(path: Path, *, translate: bool = True) -> Iterator[str]:
    """UTF-8, or UTF-16 after its byte order mark."""
    newlines = io.IncrementalNewlineDecoder(None, translate=translate)
    yield from map(newlines.decode, webencodings.iter_decode(_unpacked(path), "utf-8", "strict")[0])
    yield newlines.decode("", final=True)


def _unpacked(path: Path) -> Iterator[bytes]:
    cause = f"it is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB of text in a file. Use less of it"
    try:
        if text_size(path, MAX_FILE_BYTES) <= MAX_FILE_BYTES:
            with xopen(path, "rb", threads=0) as file:
                yield from iter(partial(file.read, _PIECE_BYTES), b"")
            return
    except Exception as error:  # Each kind of compression has errors of its own.
        cause = (
            getattr(error, "strerror", None)
            or "it is compressed, and cut off or damaged. Download or copy it again"
        )
    raise dataset_error(f"Cannot read {path}: {cause}.")
