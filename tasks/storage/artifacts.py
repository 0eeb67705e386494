"""Each job's files in the API's home folder, and their way there from a worker.

Files arrive as a whole snapshot under a new name, and count only once the job's row names it. So a crash
leaves no half-written checkpoint, and a worker that lost its lease overwrites nothing.
"""

import html
import os
import re
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, TYPE_CHECKING

from filelock import FileLock

from probing.errors import DimprobeError
from tasks.job import Job, LeaseLostError, NotFoundError, State, WrongStateError

if TYPE_CHECKING:
    from tasks.table.job_store import Lease, LeaseStore

_STAGING, _IN_USE = ".dimprobe-staging-", "in-use.lock"


def files_under(folder: Path) -> dict[str, Path]:
    """A folder's files by their relative names, in order. Drafts are left out, and may vanish meanwhile."""
    paths: list[Path] = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not fnmatchcase(name, ".*.draft-*")]
        paths += (Path(parent, name) for name in names)
    plain = (path for path in paths if path.is_file() and not path.is_symlink())
    return dict(sorted((path.relative_to(folder).as_posix(), path) for path in plain))


@contextmanager
def staging(place: Path) -> Iterator[Path]:
    """An empty folder to fill and hand to a store, which may move it away. What is left of it is deleted."""
    with (
        tempfile.TemporaryDirectory(prefix=_STAGING, dir=place, ignore_cleanup_errors=True) as parent,
        FileLock(Path(parent, _IN_USE)),
    ):
        folder = Path(parent, "files")
        folder.mkdir()
        yield folder


def sweep_staging(place: Path) -> None:
    """Delete the staging folders of processes that were killed. The system has released their locks."""
    for parent in place.glob(f"{_STAGING}*"):
        with suppress(OSError), FileLock(parent / _IN_USE).acquire(blocking=False):
            shutil.rmtree(parent)


def leaves_its_folder(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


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
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                    raise zipfile.BadZipFile("it is compressed")
                if any(map(leaves_its_folder, archive.namelist())):
                    raise zipfile.BadZipFile("a name leaves its folder")
                folder.mkdir(parents=True, exist_ok=True)
                archive.extractall(folder)
        except zipfile.BadZipFile as error:
            raise DimprobeError(
                f"The files did not arrive as a plain zip: {error}. Send them again."
            ) from None


# A link in a report. Users' text is escaped there, so only the report's own links match.
_LINK = re.compile(r'<a href="([^"]+)"([^>]*)>(.*?)</a>', re.DOTALL)


def with_addresses(page: str, readdress: Callable[[str], str]) -> str:
    def rewrite(link: re.Match[str]) -> str:
        return f'<a href="{html.escape(readdress(html.unescape(link[1])))}"{link[2]}>{link[3]}</a>'

    return _LINK.sub(rewrite, page)


def without_links(page: str) -> str:
    """The page without links, since MLflow's frame can follow none. A link to a file becomes that file's location."""

    def as_text(link: re.Match[str]) -> str:
        return link[3] if link[1].startswith("#") else f"{link[3]} <small>({link[1]})</small>"

    return _LINK.sub(as_text, page)


REPORT = "report.html"


class ArtifactStore:
    def __init__(self, root: Path, leases: "LeaseStore") -> None:
        self._root = root
        self._leases = leases

    def place(self, job_id: str) -> Path:
        """The folder that holds all of a job's snapshots."""
        return self._root / job_id

    def reserve(self, job_id: str) -> None:
        self.place(job_id).mkdir(parents=True, exist_ok=True)

    def is_reserved(self, job: Job) -> bool:
        """Whether the job has a folder here, which is so only in the home through which it was submitted."""
        return self.place(job.parent_id or job.id).is_dir()

    def save(self, lease: "Lease", staged: Path) -> None:
        """Move a folder in, as the job's files."""
        for path in files_under(staged).values():
            # The row that will name these files survives a power cut, so they must too.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        self.reserve(lease.job_id)
        # Besides the last snapshot, these are any that a killed attempt left unnamed.
        earlier = [
            path for path in self.place(lease.job_id).iterdir() if path.is_dir() and path.name[0] != "."
        ]
        snapshot = staged.rename(self.place(lease.job_id) / uuid.uuid4().hex)
        try:
            self._leases.save_snapshot(lease, snapshot.name)
        except LeaseLostError:
            shutil.rmtree(snapshot, ignore_errors=True)
            raise
        for folder in earlier:
            shutil.rmtree(folder, ignore_errors=True)

    def discard(self, job_id: str) -> None:
        shutil.rmtree(self.place(job_id), ignore_errors=True)

    def report(self, job: Job) -> Path | None:
        """The job's report, if it has succeeded and its kind writes one."""
        file = self.place(job.id) / (job.snapshot or "") / REPORT
        return file if job.state == State.SUCCEEDED and file.is_file() else None

    def folder(self, job: Job) -> Path:
        """The job's latest files, finished or not."""
        if not (job.snapshot and (self.place(job.id) / job.snapshot).is_dir()):
            raise NotFoundError(f"Job {job.id} has no files in this home folder. Check DIMPROBE_HOME.")
        return self.place(job.id) / job.snapshot

    def names(self, job: Job) -> list[str]:
        return list(self._finished_files(job))

    def path(self, job: Job, name: str) -> Path:
        # Looked up, never joined: no name can reach outside the folder.
        files = self._finished_files(job)
        if name not in files:
            raise NotFoundError(f"Job {job.id} has no artifact {name!r}. It has: {', '.join(files)}.")
        return files[name]

    def _finished_files(self, job: Job) -> dict[str, Path]:
        if job.state != State.SUCCEEDED:
            raise WrongStateError(f"Job {job.id} has no artifacts: its state is {job.state}.")
        return files_under(self.folder(job))
