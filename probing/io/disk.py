"""Where files are kept, writing them whole or not at all, their hashes, and locks between processes."""

import glob
import hashlib
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import platformdirs
from filelock import AcquireReturnProxy, BaseFileLock, Timeout
from pydantic import AfterValidator, BaseModel, PositiveFloat, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from probing.errors import DimprobeError
from probing.progress import Progress

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Variables(BaseSettings):
    """A field is read from DIMPROBE_FIELD. Empty counts as unset, which is what compose makes of a missing one."""

    model_config = SettingsConfigDict(
        env_prefix="DIMPROBE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            # Without the value, which may hold a password.
            reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it")
            raise DimprobeError(
                f"DIMPROBE_{str(fault['loc'][0]).upper()}: {reason}. Correct or unset it."
            ) from None


class Environment(Variables):
    home: Folder | None = None
    cache: Folder | None = None
    cache_limit_gb: PositiveFloat = 100
    ud_url: str = "https://github.com/UniversalDependencies"
    fasttext_url: str = "https://dl.fbaipublicfiles.com/fasttext/vectors-crawl"


def home_folder() -> Path:
    """All state worth a backup: the job table, MLflow's store, uploads and artifacts."""
    return Environment().home or platformdirs.user_data_path("dimprobe")


def cache_folder() -> Path:
    """Vectors and downloads, which can be made again."""
    given = Environment()
    folder = given.cache or (given.home / "cache" if given.home else platformdirs.user_cache_path("dimprobe"))
    with suppress(OSError):  # Whatever then writes to it explains the failure.
        make_private(folder)
    return folder


def make_private(folder: Path) -> None:
    """Create a folder if need be, and close it to other users, since it will hold texts."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # A folder such as /tmp is the whole machine's, and another user's is theirs to close.
    if status.st_mode & 0o077 and not status.st_mode & stat.S_ISVTX and status.st_uid == os.geteuid():
        folder.chmod(status.st_mode & 0o700)


Answer = TypeVar("Answer")

# Below this, hashing again costs less than remembering.
_REMEMBER_FROM_BYTES = 2**22
_MOST_ANSWER_BYTES = 100 * 10**6


@contextmanager
def replacing(path: Path, *, alone: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which then appears at `path` whole or not at all.

    A file replaces an existing one, but a folder does not. A writer that is `alone` also clears the drafts of killed
    ones.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.draft-"
    for abandoned in path.parent.glob(f"{glob.escape(prefix)}*") if alone else ():
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        if draft.is_file():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        try:
            draft.replace(path)
        except OSError:
            if not (draft.is_dir() and path.is_dir()):
                raise


def write_record(path: Path, record: BaseModel) -> None:
    """Write a record as JSON, atomically, since somebody may be reading the file."""
    with replacing(path, alone=True) as draft:
        draft.write_text(record.model_dump_json(indent=1), encoding="utf-8")


@contextmanager
def caching(path: Path) -> Iterator[None]:
    """Explain a failure to write this part of the cache."""
    try:
        yield
    except OSError as error:
        raise DimprobeError(
            f"Cannot write {path}: {error.strerror}. Free some space, or set DIMPROBE_CACHE to another folder."
        ) from None


def remembered(question: object, compute: Callable[[], Answer]) -> Answer:
    """The result of `compute`, cached on disk under the key `question`. JSON must be able to hold both."""
    record = cache_folder() / "answers" / digest_of(question)
    with suppress(FileNotFoundError, NotADirectoryError):
        return json.loads(record.read_text())
    answer = json.dumps(compute())
    prune_answers(_MOST_ANSWER_BYTES)
    with caching(record), replacing(record) as draft:
        draft.write_text(answer)
    return json.loads(answer)


class CachedAnswer(NamedTuple):
    written: float
    size: int
    file: Path


def list_answers() -> list[CachedAnswer]:
    """What `remembered` has stored, the oldest first. It may quote texts."""
    answers = []
    for file in (cache_folder() / "answers").glob("[0-9a-f]*"):
        with suppress(FileNotFoundError):  # Another process pruned it.
            status = file.stat()
            answers.append(CachedAnswer(status.st_mtime, status.st_size, file))
    return sorted(answers)


def prune_answers(keep_bytes: float, older_than_days: float = 0) -> int:
    """Remove the oldest answers, and return the bytes freed."""
    answers, freed = list_answers(), 0
    excess = sum(answer.size for answer in answers) - keep_bytes
    for written, size, file in answers:
        if freed < excess and written <= time.time() - older_than_days * 86_400:
            file.unlink(missing_ok=True)
            freed += size
    return freed


def digest_of(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256 of a file. A large one is read again only once it has been changed or replaced."""
    status = path.stat()
    if status.st_size < _REMEMBER_FROM_BYTES:
        return hash_file(path)
    state = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return remembered(state, lambda: hash_file(path))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def waiting_for(lock: BaseFileLock, stage: str, progress: Progress) -> AcquireReturnProxy:
    """Hold the lock for a `with` block. Meanwhile `stage` is reported, which lets `progress` raise."""
    while True:
        try:
            return lock.acquire(timeout=0.5)
        except Timeout:
            progress(stage, 0, 1)
