"""A folder as one stream, to pass between the API and a worker."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO

from probing.errors import DimprobeError


def files_under(folder: Path) -> dict[str, Path]:
    """By their names relative to the folder, in order."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return dict(sorted((path.relative_to(folder).as_posix(), path) for path in paths))


def pack(folder: Path, scratch: Path) -> IO[bytes]:
    """A zip file, open at its start. It is gone once closed."""
    packed = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for name, path in files_under(folder).items():
            archive.write(path, name)
    packed.seek(0)
    return packed


def unpack(stream: IO[bytes], folder: Path, scratch: Path) -> None:
    """Undo `pack`. Refusing compressed entries keeps the files no larger than what was sent."""
    with tempfile.TemporaryFile(dir=scratch) as packed:
        shutil.copyfileobj(stream, packed)
        try:
            with zipfile.ZipFile(packed) as archive:
                entries = archive.infolist()
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
                    raise zipfile.BadZipFile("it is compressed")
                if any(
                    entry.filename.startswith("/") or ".." in entry.filename.split("/") for entry in entries
                ):
                    raise zipfile.BadZipFile("a name leaves its folder")
                folder.mkdir(parents=True, exist_ok=True)
                archive.extractall(folder)
        except zipfile.BadZipFile as error:
            raise DimprobeError(
                f"The files did not arrive as a plain zip: {error}. Send them again."
            ) from None
