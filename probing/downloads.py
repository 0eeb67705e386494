"""Fetching a large file once, so that no reader ever sees half of it."""

import time
from pathlib import Path

import requests
import urllib3
from filelock import FileLock

from probing.errors import DimprobeError
from probing.locks import waiting_for
from probing.progress import Progress, no_progress
from probing.urls import without_password

RETRY_DELAYS = (1.0, 3.0, 9.0)
_TIMEOUTS = (10, 60)  # seconds to connect, and between two pieces
_PIECE_BYTES = 1 << 18
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


class NotFoundError(DimprobeError):
    """The server has no such file. The caller knows which name to suspect."""


class _PassingError(Exception):
    """A failure that another attempt may not meet."""


def download(url: str, destination: Path, progress: Progress = no_progress) -> Path:
    """Fetch `url` unless `destination` exists. A second process waits for the first."""
    if destination.exists():
        return destination
    partial = destination.with_name(destination.name + ".part")
    lock = FileLock(destination.with_name(destination.name + ".lock"))
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with waiting_for(lock, "waiting for another download", progress):
            try:
                if not destination.exists():
                    _fetch_with_retries(url, partial, progress)
                    partial.replace(destination)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise DimprobeError(
            f"Cannot write {destination}: {error.strerror}. Free some space, or set DIMPROBE_CACHE to "
            "another folder."
        ) from None
    return destination


def _fetch_with_retries(url: str, partial: Path, progress: Progress) -> None:
    for delay in (0.0, *RETRY_DELAYS):
        time.sleep(delay)
        try:
            return _fetch(url, partial, progress)
        except _PassingError as error:
            cause = str(error)
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            cause = "the server did not answer in time"
        except requests.exceptions.SSLError:
            cause = "the server's certificate is not trusted (REQUESTS_CA_BUNDLE names others to trust)"
        except requests.ConnectionError:
            cause = "the server could not be reached"
        except urllib3.exceptions.HTTPError:
            cause = "the connection broke off"
        except requests.RequestException as error:
            raise DimprobeError(
                f"Cannot download {without_password(url)}: the address is not usable "
                f"({type(error).__name__}). Correct it."
            ) from None
    raise DimprobeError(
        f"Cannot download {without_password(url)}: {cause}, in {len(RETRY_DELAYS) + 1} attempts. Check the "
        "network, or fetch the file by other means and give its path."
    )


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
        raise NotFoundError(f"There is no file at {without_password(url)} ({status}). Check the name.")
    if status != 200:
        raise DimprobeError(
            f"Cannot download {without_password(url)}: the server answered {status}. Fetch the file by "
            "other means and give its path."
        )
