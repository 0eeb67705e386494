"""The cache's folders of downloaded and generated treebanks."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from probing.errors import DimprobeError
from probing.folders import cache_folder

_FORMAT_VERSION = 1


def stored_folder(name: str) -> Path:
    return cache_folder() / f"treebanks-v{_FORMAT_VERSION}" / name


def create_whole(folder: Path, fill: Callable[[Path], None]) -> None:
    """Have `fill` write into a scratch folder, and rename that: the folder appears whole or not at all."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, folder.name)
            staged.mkdir()
            fill(staged)
            staged.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # otherwise another process was quicker
            raise DimprobeError(
                f"Cannot write {folder}: {error.strerror}. Free some space, or set DIMPROBE_CACHE to another "
                "folder."
            ) from None
