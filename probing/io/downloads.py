"""Fetching files from a URL or the Hugging Face Hub: once, whole, and with an explanation for each failure."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import huggingface_hub
import requests
import tenacity
import urllib3
from filelock import FileLock
from huggingface_hub import constants

from probing.errors import DimprobeError, first_line
from probing.io.disk import cache_folder, caching, replacing, waiting_for
from probing.progress import Progress, no_progress

ATTEMPTS, FIRST_PAUSE_SECONDS = 4, 1
_TIMEOUTS = (10, 60)  # seconds to connect, and between two pieces
_PIECE_BYTES = 1 << 18
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


class DeniedDownloadError(DimprobeError):
    """The server refused. That is also how a bucket that may not be listed says that it lacks a file."""


class NoSuchDownloadError(DimprobeError):
    """The server has no such file. The caller knows which name to suspect."""


class UnreachableError(DimprobeError):
    """The Hub gave no answer at all, as when there is no network."""


class _PassingError(Exception):
    """A transient failure, which is worth another attempt."""


_PASSING_CAUSES: dict[type[Exception], str] = {
    _PassingError: "",
    requests.Timeout: "the server did not answer in time",
    urllib3.exceptions.TimeoutError: "the server did not answer in time",
    requests.exceptions.SSLError: "the server's certificate is not trusted (REQUESTS_CA_BUNDLE names others to trust)",
    requests.ConnectionError: "the server could not be reached",
    urllib3.exceptions.HTTPError: "the connection broke off",
}


def download(url: str, destination: Path, progress: Progress = no_progress) -> Path:
    """Fetch `url` unless `destination` exists. A second process waits for the first."""
    if destination.exists():
        return destination
    lock = FileLock(destination.with_name(destination.name + ".lock"))
    with caching(destination), waiting_for(lock, "waiting for another download", progress):
        if not destination.exists():
            with replacing(destination, alone=True) as draft:
                _fetch_with_retries(url, draft, progress)
    return destination


def _retrying(when: tenacity.retry_base) -> tenacity.Retrying:
    return tenacity.Retrying(
        retry=when,
        wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS, exp_base=3),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        reraise=True,
    )


def _fetch_with_retries(url: str, partial: Path, progress: Progress) -> None:
    try:
        _retrying(tenacity.retry_if_exception_type(tuple(_PASSING_CAUSES)))(_fetch, url, partial, progress)
    except tuple(_PASSING_CAUSES) as error:
        cause = next(cause for kind, cause in _PASSING_CAUSES.items() if isinstance(error, kind))
        raise DimprobeError(
            f"Cannot download {without_password(url)}: {cause or error}, in {ATTEMPTS} attempts. Check the "
            "network, or fetch the file by other means and give its path."
        ) from None
    except requests.RequestException as error:
        raise DimprobeError(
            f"Cannot download {without_password(url)}: the address is not usable ({type(error).__name__}). Correct it."
        ) from None


def _fetch(url: str, partial: Path, progress: Progress) -> None:
    with requests.get(url, stream=True, timeout=_TIMEOUTS, headers={"Accept-Encoding": "identity"}) as reply:
        _check_status(url, reply.status_code)
        total = reply.raw.length_remaining or 0
        done = 0
        with partial.open("wb") as file:
            # Undecoded: some servers call a .gz file's own compression a content encoding.
            for piece in reply.raw.stream(_PIECE_BYTES, decode_content=False):
                done += file.write(piece)
                # Where the size is not announced, keep the bar short of its end.
                progress("downloading", done, total or done + _PIECE_BYTES)
    progress("downloading", done, done)


def _check_status(url: str, status: int) -> None:
    if status in _PASSING_STATUSES:
        raise _PassingError(f"the server answered {status}")
    if status in (404, 410):
        raise NoSuchDownloadError(f"There is no file at {without_password(url)} ({status}). Check the name.")
    if status != 200:
        raise (DeniedDownloadError if status == 403 else DimprobeError)(
            f"Cannot download {without_password(url)}: the server answered {status}. Fetch the file by "
            "other means and give its path."
        )


def without_password(url: str) -> str:
    """The URL without its password, since messages are stored and shown."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


@dataclass(frozen=True)
class Download:
    path: Path
    size: int
    last_used: datetime
    """The time of the last read, as far as the file system records it, which is usually once a day."""

    def remove(self) -> bool:
        """Delete it. It is renamed first, so that nobody finds half of it."""
        with tempfile.TemporaryDirectory(prefix=".", dir=self.path.parent) as aside:
            self.path.rename(Path(aside, self.path.name))
        return True


def list_downloads() -> list[Download]:
    """Datasets and fastText's vectors, the most recently used first. What is still arriving is left out."""
    found = []
    for folder in ("treebanks-v1", "datasets-v1", "fasttext"):
        for path in (cache_folder() / folder).glob("[!.]*"):
            if path.suffix == ".lock":
                continue
            files = [each.stat() for each in (path, *path.rglob("*")) if each.is_file()]
            used = max((max(file.st_atime, file.st_mtime) for file in files), default=0)
            found.append(
                Download(path, sum(file.st_size for file in files), datetime.fromtimestamp(used, UTC))
            )
    return sorted(found, key=lambda each: each.last_used, reverse=True)


def stored_folder(name: str) -> Path:
    """Where a downloaded or generated treebank is kept."""
    return cache_folder() / "treebanks-v1" / name


_LISTING_SECONDS = 20
_FIELDS = {"transformers model": "model", "SAE": "sae", "dataset": "dataset"}


@dataclass(frozen=True)
class Repository:
    name: str
    holds: Literal["transformers model", "SAE", "dataset"]
    revision: str | None = None
    advice: Callable[[], str] = str
    """What else the user may have meant, for when the name fails."""

    @property
    def url(self) -> str:
        return f"{constants.ENDPOINT}/{'datasets/' if self.holds == 'dataset' else ''}{self.name}"

    def listing(self) -> tuple[str | None, dict[str, int]]:
        """The revision's commit, and its files. Only a dataset's come with their sizes in bytes."""
        is_dataset = self.holds == "dataset"
        look_up = huggingface_hub.dataset_info if is_dataset else huggingface_hub.model_info
        about = self.ask(
            look_up, self.name, revision=self.revision, files_metadata=is_dataset, timeout=_LISTING_SECONDS
        )
        return about.sha, {file.rfilename: file.size or 0 for file in about.siblings or []}

    def download(self, file: str, commit: str | None, **options: Any) -> Path:
        kind = "dataset" if self.holds == "dataset" else None
        return Path(
            self.ask(
                huggingface_hub.hf_hub_download, self.name, file, repo_type=kind, revision=commit, **options
            )
        )

    def ask(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call the Hub, and again if it answers that it is busy or broken."""
        is_passing = tenacity.retry_if_exception(lambda error: _status_of(error) in _PASSING_STATUSES)
        with self.explained():
            return _retrying(is_passing)(call, *arguments, **options)

    @contextmanager
    def explained(self) -> Iterator[None]:
        from huggingface_hub import errors  # noqa: PLC0415 (it loads an HTTP client)

        field = _FIELDS[self.holds]
        try:
            yield
        except errors.RevisionNotFoundError:
            raise DimprobeError(
                f"{self.name} has no revision {self.revision!r}. Its branches and tags are listed at {self.url}.",
                field="revision" if field == "model" else field,
            ) from None
        except errors.GatedRepoError:
            message = f"{self.name} is gated. Accept its terms at {self.url}, and set HF_TOKEN."
            raise DimprobeError(message, field=field) from None
        except Exception as error:  # The client passes on those of the network and the disk.
            problem = (
                f"Could not fetch {self.name!r} from {self.url} ({first_line(error)}). Check the network."
            )
            status = _status_of(error)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                problem = f"The Hugging Face Hub has no {self.holds} {self.name!r}, or it is private (set HF_TOKEN)."
            kind = DimprobeError if status else UnreachableError
            raise kind(f"{problem} {self.advice()}".strip(), field=field) from error


def _status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if the server gave one."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status_of(error.__cause__) if error else None)
