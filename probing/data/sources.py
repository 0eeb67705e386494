"""From what a user calls a dataset (a path, a UD name or a name on the Hub) to the files of each split."""

import difflib
import gzip
import os
import re
import shlex
import shutil
import tarfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import quote

from probing.data.languages import find_language
from probing.data.lines import MAX_FILE_BYTES
from probing.data.sample import sample_folder
from probing.errors import DimprobeError, dataset_error
from probing.io.disk import Environment, cache_folder, caching, replacing
from probing.io.downloads import NoSuchDownloadError, Repository, download, stored_folder, without_password
from probing.progress import Progress, no_progress
from probing.schema.fields import IN_MEMORY
from probing.wording import listing

Files = dict[str, list[Path]]
"""The files of each split, in the order train, dev, test. A split with no file is absent."""

# The first kind that a folder holds is its data, since a CoNLL-U dataset may keep tables and notes beside it.
_SUFFIXES = "conllu? tsv txt conllup|cupt csv jsonl|ndjson parquet arrow|feather xlsx iob2?|bio json"
_KINDS = [
    re.compile(rf"(?!\.|readme|licen[cs]e).+\.(?:{suffix})(?:\.gz)?", re.IGNORECASE)
    for suffix in _SUFFIXES.split()
]
# Files that Hugging Face and Excel keep beside the data, and names that count as data only if nothing else does.
_NOT_DATA = re.compile(r"(?:state|dataset_(?:infos?|dict))\.json|cache-.*\.arrow|~\$.*")
_SIDE_FILES = {"labels.txt", "classes.txt", "notes.txt", "requirements.txt"}
_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")
_SPLIT_NAMES = {"train": "training|train", "dev": "devel|dev|validation|valid|val", "test": "testing|test"}
SPLIT_WORDS = {word: split for split, words in _SPLIT_NAMES.items() for word in words.split("|")}
SPLIT_CODES = {"tr": "train", "va": "dev", "te": "test", "development": "dev"}
"""Abbreviated names of splits. They apply only to a table's cells, since a folder called tr holds Turkish."""
_SPLIT_IN_NAME = re.compile(
    # The last such word counts, as in my-test-ud-train.conllu.
    "(?P<prefix>.*)(?<![a-z])(?:"
    + "|".join(f"(?P<{split}>{pattern})" for split, pattern in _SPLIT_NAMES.items())
    + ")(?![a-z])",
    re.IGNORECASE,
)
_MOST_LISTED = 12


def split_named(name: str) -> str | None:
    """The split that a word such as `Validation` stands for."""
    return SPLIT_WORDS.get(name.strip().lower())


def suffix_of(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


def files_in(folder: Path) -> Files:
    paths = data_files(folder)
    if not paths:
        entries = [entry.name for entry in _entries(folder) if not entry.name.startswith(".")]
        raise dataset_error(
            f"{folder} holds no .conllu or .tsv file, nor any other table. It holds "
            f"{listing(entries, _MOST_LISTED) or 'nothing'}. Give one dataset's own folder, or one file."
        )
    if len(paths) == 1 or all(_SHARD.fullmatch(flat_name(folder, path)) for path in paths):
        return {"train": paths}
    by_prefix: dict[str, Files] = {}
    for split in _SPLIT_NAMES:
        for path in paths:
            if (found := _SPLIT_IN_NAME.match(flat_name(folder, path))) and found[split]:
                by_prefix.setdefault(found["prefix"].casefold(), {}).setdefault(split, []).append(path)
    if len(by_prefix) != 1:
        raise dataset_error(
            f"Cannot tell one train, dev and test split from the names in {folder}: "
            f"{listing([path.name for path in paths], _MOST_LISTED)}. {_how_to_choose(list(by_prefix.values()))}"
        )
    (files,) = by_prefix.values()
    return files if len(files) > 1 else {"train": files.popitem()[1]}


def _how_to_choose(datasets: list[Files]) -> str:
    whole = next((files for files in datasets if "train" in files and len(files) > 1), {})
    if whole.keys() == {"train", "test"} and len(paths := whole["train"] + whole["test"]) == 2:
        words = [str(paths[0]), "--test-file", str(paths[1])]
        return f"These are {len(datasets)} datasets. Give the files of one: {shlex.join(words)}"
    if whole:  # Not every command takes a dev file.
        return f"These are {len(datasets)} datasets. Give each a folder of its own."
    return (
        "Give one file, which is then split; or the train file with --test-file; or name them like "
        "x-train.csv, x-dev.csv and x-test.csv."
    )


def data_files(folder: Path) -> list[Path]:
    below = [path for path in _entries(folder) if path.is_dir() and _holds_splits(path)]
    paths = [path for place in (folder, *below) for path in _entries(place) if path.is_file()]
    return list(data_in(folder, paths).values())


def data_in(folder: Path, paths: list[Path]) -> dict[str, Path]:
    """The data files of a folder: its own, or else those in `data/` or in subfolders named for splits.

    Each is listed under the name that it would have if they were all in one folder.
    """
    own = [path for path in paths if path.parent == folder]
    lower = [
        path for path in paths if path.parent != folder == path.parent.parent and _holds_splits(path.parent)
    ]
    lower = _data_among(lower)
    # Beside split files in a subfolder, a text file that is not named for train lists their labels or the like.
    asides = {"json", "txt"} if any(_is_train(flat_name(folder, path)) for path in lower) else {"json"}
    plainly_data = [
        path
        for path in own
        if path.name not in _SIDE_FILES and (suffix_of(path) not in asides or _is_train(path.name))
    ]
    chosen = _data_among(own) if _data_among(plainly_data) or not lower else lower
    return {flat_name(folder, path): path for path in chosen}


def _data_among(paths: list[Path]) -> list[Path]:
    """The files of one format: CoNLL-U if there is any, or else the first format with a train file, or else the
    first.
    """
    packed = {f"{path}.gz" for path in paths}  # a file wins over its own gzip
    paths = [path for path in paths if str(path) not in packed and not _NOT_DATA.fullmatch(path.name)]
    paths = [path for path in paths if any(kind.fullmatch(path.name) for kind in _KINDS)]
    paths = [path for path in paths if path.name not in _SIDE_FILES] or paths
    kinds = [[path for path in paths if kind.fullmatch(path.name)] for kind in _KINDS]
    with_splits = [kind for kind in kinds if any(_is_train(path.name) for path in kind)]
    return next(filter(None, [kinds[0], *with_splits, *kinds]), [])


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise dataset_error(f"Cannot read {folder}: {error.strerror}.") from None


def _holds_splits(folder: Path) -> bool:
    return folder.name == "data" or split_named(folder.name) is not None


def _is_train(name: str) -> bool:
    return bool((found := _SPLIT_IN_NAME.match(name)) and found["train"])


def split_in_name(name: str) -> str | None:
    """The split that a word within a name stands for, as in seg_train."""
    found = _SPLIT_IN_NAME.match(name)
    return next(split for split in _SPLIT_NAMES if found[split]) if found else None


def split_in(folder: Path, path: Path) -> str | None:
    """The split that a file's name shows, or one of the folders that lead to it."""
    *folders, name = path.relative_to(folder).parts
    return next(filter(None, map(split_named, folders)), split_in_name(name))


def name_without_split(path: Path) -> str:
    """A file's name without its suffix, and without any word for a split: `calm` for calm_train.json."""
    stem = path.name.removesuffix(".gz").rpartition(".")[0]
    found = _SPLIT_IN_NAME.match(stem)
    return (found["prefix"] + stem[found.end() :] if found else stem).strip("-_. ")


def folder_at(location: str) -> Path | None:
    """The folder that a dataset's location names, if it names one."""
    return _as_path(location) if os.path.isdir(_as_path(location)) else None  # noqa: PTH112 (never raises)


def flat_name(folder: Path, path: Path) -> str:
    """A file's name, with its split if only its subfolder shows that."""
    in_split = path.parent != folder and split_named(path.parent.name)
    return f"{path.parent.name}-{path.name}" if in_split else path.name


_PART = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(
    rf"hf:({_PART}/{_PART})((?:/{_PART}){{0,4}})(?:@({_PART}(?:/{_PART}){{0,3}}))?", re.ASCII
)


@dataclass(frozen=True)
class HubDataset:
    repository: str
    subset: str
    """A folder in the repository, or nothing."""
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """`hf:OWNER/NAME`, then perhaps `/SUBSET` and `@REVISION`."""
        found = _HUB_NAME.fullmatch(text)
        return cls(found[1], found[2].lstrip("/"), found[3]) if found else None

    def __str__(self) -> str:
        return f"hf:{Path(self.repository, self.subset)}" + (f"@{self.revision}" if self.revision else "")

    @property
    def url(self) -> str:
        return Repository(self.repository, "dataset").url

    @property
    def folder(self) -> Path:
        return cache_folder() / "datasets-v1" / quote(str(self), safe="")

    def fetch(self, progress: Progress) -> Path:
        """The folder of the dataset's data files, downloaded once. It appears whole or not at all."""
        if self.folder.is_dir():
            return self.folder
        hub = Repository(self.repository, "dataset", self.revision)
        commit, sizes = hub.listing()
        files = self._data_files(list(map(Path, sizes)))
        if (size := sum(sizes[path.as_posix()] for path in files.values())) > MAX_FILE_BYTES:
            raise dataset_error(
                f"{self} has {size / 2**30:.1f} GiB of data, over the limit of 1 GiB. Save a part and give that."
            )
        with caching(self.folder), replacing(self.folder) as draft:
            draft.mkdir()
            for done, (name, path) in enumerate(files.items()):
                progress("downloading the dataset", done, len(files))
                hub.download(path.as_posix(), commit, local_dir=draft.with_name("parts")).rename(draft / name)
        return self.folder

    def _data_files(self, paths: list[Path]) -> dict[str, Path]:
        roots = Path(self.subset), Path("data", self.subset)
        for root in roots:
            if files := data_in(root, paths):
                return files
        # A folder that is named for a split belongs to the subset above it.
        folders = {path.parents[bool(split_named(path.parent.name))] for path in paths}
        below = sorted(folder for folder in folders if set(roots) & set(folder.parents))
        subsets = {folder: files for folder in below if (files := data_in(folder, paths))}
        if len(subsets) == 1:
            return subsets.popitem()[1]
        if not subsets:
            raise dataset_error(
                f"{self} holds no tables, and a dataset's own loading code is never run. See its files at {self.url}."
            )
        raise dataset_error(
            f"{self} has {len(subsets)} subsets, such as {', '.join(map(str, list(subsets)[:12]))}. Name one: "
            f"{replace(self, subset=str(next(iter(subsets))))}."
        )


DEFAULT_RELEASE = "2.17"
PAPER_RELEASE = "2.1"
_RENAMED = {"UD_Czech-PDT": "UD_Czech-PDTC"}
_UD_NAME = re.compile(
    r"UD_(?P<language>[A-Za-z_]+)(?P<part>-[A-Za-z0-9_]+)?(?:@r?(?P<release>[0-9]+\.[0-9]+))?"
)
_WANTED_MEMBER = re.compile(r"\w[\w.-]*\.conllu|(?:README|LICENSE)(?:\.\w+)?", re.ASCII)
_MAX_UNPACKED_BYTES = 4 * MAX_FILE_BYTES


@dataclass(frozen=True)
class Release:
    repository: str
    number: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (name := _UD_NAME.fullmatch(text)):
            return None
        if name["part"]:
            return cls(f"UD_{name['language']}{name['part']}", name["release"] or DEFAULT_RELEASE)
        # Names with no second part ended with 2.1. Their repositories were renamed and kept the old tags.
        language = find_language(name["language"])
        repository = f"{language.name}-{language.treebank}" if language else name["language"]
        return cls(f"UD_{repository}", name["release"] or PAPER_RELEASE)

    def __str__(self) -> str:
        return f"{self.repository}@{self.number}"

    @property
    def url(self) -> str:
        repository = _RENAMED.get(self.repository, self.repository)
        return f"{Environment().ud_url.rstrip('/')}/{repository}/archive/refs/tags/r{self.number}.tar.gz"

    @property
    def folder(self) -> Path:
        return stored_folder(f"{self.repository}-r{self.number}")

    def fetch(self, progress: Progress) -> Path:
        """The folder of its files, which appears whole or not at all."""
        if self.folder.is_dir():
            return self.folder
        archive = self.folder.with_name(f"{self.folder.name}.tar.gz")
        try:
            download(self.url, archive, progress)
        except NoSuchDownloadError:
            raise dataset_error(
                f"There is no {self.repository} in UD {self.number} ({without_password(self.url)} was not "
                "found), and no folder of that name here. Names are case-sensitive and look like "
                "UD_Turkish-IMST or UD_Turkish-IMST@2.1; universaldependencies.org lists them."
            ) from None
        # The archive stays: another process may have been waiting for it.
        with caching(self.folder), replacing(self.folder) as draft:
            draft.mkdir()
            self._unpack(archive, draft)
        return self.folder

    def _unpack(self, archive: Path, folder: Path) -> None:
        try:
            _copy_members(archive, folder)
        except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            archive.unlink(missing_ok=True)
            raise dataset_error(
                f"{without_password(self.url)} is not a treebank's archive: {error}. Try again, or check "
                "DIMPROBE_UD_URL."
            ) from None


def _copy_members(archive: Path, folder: Path) -> None:
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if member.offset_data + member.size > _MAX_UNPACKED_BYTES:
                raise tarfile.TarError(f"it unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB")
            # Only the top folder is the release. Only a checked base name is used, and no link.
            parts = PurePosixPath(member.name).parts
            wanted = member.isfile() and len(parts) == 2 and _WANTED_MEMBER.fullmatch(parts[1])
            if wanted and (source := tar.extractfile(member)):
                with (folder / parts[1]).open("wb") as target:
                    shutil.copyfileobj(source, target)
        stream.seek(_MAX_UNPACKED_BYTES)  # gzip's checksum is verified at the end, which tar stops short of
    if not any(folder.glob("*.conllu")):
        raise tarfile.TarError("it holds no .conllu file")


SAMPLE = "sample"
_SAMPLE_NOTE = (
    "The sample corpus is generated by dimprobe from its own word lists. It is for trying the tool, and "
    "says little about real English."
)


def remote_dataset(text: str) -> Release | HubDataset | None:
    """The UD release or Hub dataset that this text names, judged by its spelling alone."""
    return Release.parse(text) or HubDataset.parse(text)


def is_named(text: str) -> bool:
    """Whether this is `sample`, a UD name or a Hub name. A path that exists wins over a name."""
    return (text == SAMPLE or remote_dataset(text) is not None) and not os.path.exists(text)  # noqa: PTH110


def dataset_name(text: str) -> str:
    """What results call it. A UD name gains its release."""
    if is_named(text):
        return str(remote_dataset(text) or SAMPLE)
    if text.endswith(IN_MEMORY):
        return text
    return Path(os.path.abspath(_as_path(text))).name  # noqa: PTH100 (resolving would follow links)


def pending_download(location: str) -> str | None:
    """The address that reading this dataset would still have to fetch."""
    remote = remote_dataset(location) if is_named(location) else None
    return without_password(remote.url) if remote and not remote.folder.is_dir() else None


def find_files(
    location: str, dev_file: str | None = None, test_file: str | None = None, progress: Progress = no_progress
) -> Files:
    """The files that would be read, downloaded if need be. A lone file counts as train."""
    given = {"dev": dev_file, "test": test_file}
    extra = {split: [_existing_file(text, f"{split}_file")] for split, text in given.items() if text}
    if is_named(location):
        _refuse_extra(extra)
        remote = remote_dataset(location)
        return files_in(remote.fetch(progress) if remote else sample_folder())
    path = _as_path(location)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        _refuse_extra(extra)
        return files_in(path)
    files = {"train": [_existing_file(location, "dataset")], **extra}
    if len({paths[0].resolve() for paths in files.values()}) < len(files):
        raise DimprobeError(
            "The same file is given for two splits, which would score the probe on its own training data. "
            "Give the file once, and it is split by sentence.",
            field=f"{next(reversed(extra))}_file",
        )
    return files


def paths_of(files: Files) -> list[Path]:
    return [path for paths in files.values() for path in paths]


def unread_files(location: str, files: Files) -> list[Path]:
    """Data files in the dataset's folder whose names show no split."""
    folder = _as_path(location)
    return [path for path in data_files(folder) if path not in paths_of(files)] if folder.is_dir() else []


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _refuse_extra(extra: Files) -> None:
    if extra:
        raise DimprobeError(
            "A dev or test file goes with a single train file, not with a folder or a name. Give the train "
            "file as the dataset.",
            field=f"{next(iter(extra))}_file",
        )


def _existing_file(text: str, field: str) -> Path:
    path = _as_path(text)
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if os.path.exists(path):  # noqa: PTH110
        raise DimprobeError(f"{path} is not a regular file. Give a CoNLL-U file or a table.", field=field)
    try:
        nearby = [entry.name for entry in path.parent.iterdir()]
    except OSError:
        nearby = []
    close = difflib.get_close_matches(path.name, nearby, n=3)
    hint = f" Did you mean {' or '.join(str(path.parent / name) for name in close)}?" if close else ""
    kinds = (
        " A dataset is a folder, a CoNLL-U file, a table, a UD name (UD_Turkish-IMST, UD_Turkish-IMST@2.1), "
        f"hf:OWNER/NAME on the Hugging Face Hub, an upload's id, or {SAMPLE}."
    )
    raise DimprobeError(f"{path} does not exist.{hint}{kinds if field == 'dataset' else ''}", field=field)


def source_notes(location: str, files: Files) -> list[str]:
    hub = HubDataset.parse(location)
    if is_named(location) and not hub:
        return [_SAMPLE_NOTE] if location == SAMPLE else []
    unread = ", ".join(path.name for path in unread_files(str(hub.folder) if hub else location, files))
    return [f"Not read, since the name shows no split: {unread}."] if unread else []
