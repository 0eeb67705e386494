"""From what a user calls a treebank to the files of each split."""

import difflib
import os
import re
from pathlib import Path

from probing.data.releases import Release
from probing.data.sample.treebank import sample_folder
from probing.errors import DimprobeError
from probing.io.downloads import without_password
from probing.progress import Progress, no_progress
from probing.schema.probe_request import CorpusSettings

SAMPLE = "sample"

Files = dict[str, list[Path]]
"""By split, in the order train, dev, test. A split with no file is absent."""

# The first kind that a folder holds is its data, since a treebank may keep tables and notes beside it.
_DATA_FILES = [
    re.compile(rf"(?!\.|readme|licen[cs]e).+\.{suffix}(?:\.gz)?", re.IGNORECASE)
    for suffix in ("conllu?", "tsv", "txt")
]
_SPLIT_NAMES = {"train": "train(?:ing)?", "dev": "dev(?:el)?|val(?:id(?:ation)?)?", "test": "test"}
_SPLIT_IN_NAME = re.compile(
    # The last such word counts, as in my-test-ud-train.conllu.
    "(?P<prefix>.*)(?<![a-z])(?:"
    + "|".join(f"(?P<{split}>{pattern})" for split, pattern in _SPLIT_NAMES.items())
    + ")(?![a-z])",
    re.IGNORECASE,
)


def is_named_treebank(text: str) -> bool:
    """Whether this is `sample` or a UD name. A path that exists wins over a name."""
    return (text == SAMPLE or Release.parse(text) is not None) and not os.path.exists(text)  # noqa: PTH110


def treebank_name(text: str) -> str:
    """What results call it. A UD name gains its release."""
    if is_named_treebank(text):
        return str(Release.parse(text) or SAMPLE)
    return Path(os.path.abspath(_as_path(text))).name  # noqa: PTH100 (resolving would follow links)


def pending_download(settings: CorpusSettings) -> str | None:
    """The address that reading this treebank would still have to fetch."""
    release = Release.parse(settings.treebank) if is_named_treebank(settings.treebank) else None
    return without_password(release.url) if release and not release.folder.is_dir() else None


def find_files(settings: CorpusSettings, progress: Progress = no_progress) -> Files:
    """The files that would be read, downloaded if need be. A lone file counts as train."""
    given = {"dev": settings.dev_file, "test": settings.test_file}
    extra = {split: [_existing_file(text, f"{split}_file")] for split, text in given.items() if text}
    if is_named_treebank(settings.treebank):
        _refuse_extra(extra)
        release = Release.parse(settings.treebank)
        return _files_in(release.fetch(progress) if release else sample_folder())
    path = _as_path(settings.treebank)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        _refuse_extra(extra)
        return _files_in(path)
    files = {"train": [_existing_file(settings.treebank, "treebank")], **extra}
    if len({paths[0].resolve() for paths in files.values()}) < len(files):
        raise DimprobeError(
            "The same file is given for two splits, which would score the probe on its own training data. "
            "Give the file once, and it is split by sentence.",
            field=f"{next(reversed(extra))}_file",
        )
    return files


def unread_files(settings: CorpusSettings, files: Files) -> list[Path]:
    """Data files in the treebank's folder whose names show no split."""
    folder = _as_path(settings.treebank)
    if not folder.is_dir():
        return []
    return [path for path in _data_files(folder) if not any(path in paths for paths in files.values())]


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _refuse_extra(extra: Files) -> None:
    if extra:
        raise DimprobeError(
            "A dev or test file goes with a single train file, not with a folder or a name. Give the train "
            "file as the treebank.",
            field=f"{next(iter(extra))}_file",
        )


def _existing_file(text: str, field: str) -> Path:
    path = _as_path(text)
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if os.path.exists(path):  # noqa: PTH110
        raise DimprobeError(f"{path} is not a regular file. Give a CoNLL-U or TSV file.", field=field)
    try:
        nearby = [entry.name for entry in path.parent.iterdir()]
    except OSError:
        nearby = []
    close = difflib.get_close_matches(path.name, nearby, n=3)
    hint = f" Did you mean {' or '.join(str(path.parent / name) for name in close)}?" if close else ""
    kinds = (
        " A treebank is a folder, a CoNLL-U or TSV file, a UD name (UD_Turkish-IMST, UD_Turkish-IMST@2.1), "
        f"an upload's id, or {SAMPLE}."
    )
    raise DimprobeError(f"{path} does not exist.{hint}{kinds if field == 'treebank' else ''}", field=field)


def _data_files(folder: Path) -> list[Path]:
    try:
        names = {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise DimprobeError(f"Cannot read {folder}: {error.strerror}.", field="treebank") from None
    names -= {f"{name}.gz" for name in names}  # a file wins over its own gzip
    kinds = ([folder / name for name in sorted(names) if kind.fullmatch(name)] for kind in _DATA_FILES)
    return next(filter(None, kinds), [])


def _files_in(folder: Path) -> Files:
    paths = _data_files(folder)
    if not paths:
        entries = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
        raise DimprobeError(
            f"{folder} holds no .conllu or .tsv file, plain or gzip. It holds {_some(entries) or 'nothing'}. "
            "Give one treebank's own folder, or one file.",
            field="treebank",
        )
    if len(paths) == 1:
        return {"train": paths}
    named = {path: found for path in paths if (found := _SPLIT_IN_NAME.match(path.name))}
    if len({found["prefix"].casefold() for found in named.values()}) != 1:
        raise DimprobeError(
            f"Cannot tell one train, dev and test split from the names in {folder}: "
            f"{_some([path.name for path in paths])}. Name them like x-train.conllu, x-dev.conllu and "
            "x-test.conllu, or give the train file with --dev-file and --test-file.",
            field="treebank",
        )
    files = {split: [path for path, found in named.items() if found[split]] for split in _SPLIT_NAMES}
    files = {split: paths for split, paths in files.items() if paths}
    return files if len(files) > 1 else {"train": list(named)}


def _some(names: list[str], limit: int = 12) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
