"""Putting a result's files into a folder of the user's, without losing or mixing anything."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from probing.errors import DimprobeError
from probing.io.disk import hash_file

MANIFEST = ".dimprobe-files.json"
"""The name and the hash of each file that dimprobe wrote in a folder."""


def deliver(folder: str | os.PathLike[str], write: Callable[[Path], object]) -> Path:
    """Have `write` fill an empty folder, and then put its files in place of those that dimprobe wrote here before.

    Nothing changes unless all the files could be written. A file that dimprobe did not write, or that has been edited
    since, is never replaced or removed.
    """
    target = Path(folder).expanduser()
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".dimprobe-draft-", dir=target) as scratch:
            draft = Path(scratch)
            write(draft)
            _swap(draft, target)
    except OSError as error:
        raise DimprobeError(
            f"Cannot write to {target}: {error.strerror or error}. Choose another folder."
        ) from error
    return target


def _swap(draft: Path, target: Path) -> None:
    files = (path for path in draft.rglob("*") if path.is_file() and path != draft / MANIFEST)
    new = {path.relative_to(draft).as_posix(): _hash(path) for path in files}
    old = _unchanged_files(target)
    for name in sorted(new.keys() - old):
        in_the_way = [path for path in (target / name).parents if os.path.lexists(path) and not path.is_dir()]
        if os.path.lexists(target / name) and _hash(target / name) != new[name]:
            in_the_way.append(target / name)
        if in_the_way:
            raise DimprobeError(
                f"{in_the_way[0]} is in the way, and is not known to be dimprobe's own, so nothing was written. Move "
                "it, or choose another folder."
            )
    # All that takes space on the disk comes before the first change.
    (draft / MANIFEST).write_text(json.dumps(new, indent=1), encoding="utf-8")
    for name in new:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    for name in old:
        (target / name).unlink()
    for name in (MANIFEST, *new):
        (draft / name).replace(target / name)
    for emptied in sorted({parent for name in old for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # It still holds something.
            (target / emptied).rmdir()


def _unchanged_files(target: Path) -> set[str]:
    try:
        listed = dict(json.loads((target / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()
    # A folder may come from somebody else, whose manifest must not reach outside it.
    inside = (name for name in listed if (target / name).resolve().is_relative_to(target.resolve()))
    return {name for name in inside if listed[name] and _hash(target / name) == listed[name]}


def _hash(path: Path) -> str | None:
    return hash_file(path) if path.is_file() else None
