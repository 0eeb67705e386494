"""Hashing a model's files, replacing a file in one step, and explaining what the disk refuses."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from probing.errors import DimprobeError
from probing.folders import cache_folder

# Below this, hashing again costs less than remembering.
_REMEMBER_FROM_BYTES = 2**22


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that readers see whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Clear what killed writers of this file left. The caller must be its only writer."""
    for draft in path.parent.glob(f".{path.name}.*.draft"):
        draft.unlink()


@contextmanager
def file_errors_explained(model: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DimprobeError(
            f"Could not use {model}: {error}. Check that the model can be read, and that the cache "
            "(DIMPROBE_CACHE) can be written and has space.",
            field="model",
        ) from error


def digest_of(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256 of a file. A large one is read again only once it has been changed or replaced."""
    status = path.stat()
    if status.st_size < _REMEMBER_FROM_BYTES:
        return _hash_file(path)
    state = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    record = cache_folder() / "digests" / digest_of(state)
    if not record.exists():
        with replacing(record) as file:
            file.write(_hash_file(path).encode())
    return record.read_text()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
