"""Universal Dependencies treebanks by name and release, downloaded once."""

import gzip
import re
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from probing.data.languages import find_language
from probing.data.lines import MAX_FILE_BYTES
from probing.errors import dataset_error
from probing.io.disk import caching, replacing
from probing.io.downloads import NoSuchDownloadError, download, stored_folder, without_password
from probing.io.environment import Environment
from probing.progress import Progress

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
