"""How a running job gets stored files and stores its own: on a shared disk, or through the API."""

import shutil
import tempfile
from pathlib import Path
from typing import IO, Protocol, cast

import requests
import urllib3

from probing.errors import DimprobeError
from tasks.addresses import session_for
from tasks.backend import Backend
from tasks.exchange import LEASE_HEADER, stored_folder
from tasks.job import Job, LeaseLostError
from tasks.packing import pack, unpack
from tasks.running.patience import ApiDownError
from tasks.table.leases import Lease


class Files(Protocol):
    def fetch(self, name: str) -> Path:
        """The folder of an upload or of a job's files, for reading only."""

    def save(self, folder: Path) -> None:
        """Store a copy as this job's files."""


def files_for(backend: Backend, job: Job, lease: Lease, scratch: Path) -> Files:
    if backend.artifacts.is_reserved(job):
        return _OnDisk(backend, lease, scratch)
    if not backend.config.api_url:
        raise DimprobeError(
            "The worker that took this job shares no home folder with the API, and does not know its address. "
            "Set DIMPROBE_URL and DIMPROBE_TOKEN on the worker."
        )
    return _ThroughApi(backend.config.api_url, backend.config.token, lease, scratch)


class _OnDisk:
    def __init__(self, backend: Backend, lease: Lease, scratch: Path) -> None:
        self._backend = backend
        self._lease = lease
        self._scratch = scratch

    def fetch(self, name: str) -> Path:
        return stored_folder(self._backend, name)

    def save(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as staging:
            self._backend.artifacts.save(self._lease, shutil.copytree(folder, Path(staging, "files")))


class _ThroughApi:
    def __init__(self, api_url: str, token: str | None, lease: Lease, scratch: Path) -> None:
        self._url = f"{api_url.rstrip('/')}/internal/jobs/{lease.job_id}"
        self._session = session_for(api_url)
        self._headers = {LEASE_HEADER: lease.token} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._lease = lease
        self._scratch = scratch

    def fetch(self, name: str) -> Path:
        folder = self._scratch / "inputs" / name
        if not folder.exists():
            with self._request("GET", f"inputs/{name}") as response:
                response.raw.decode_content = True
                try:
                    unpack(cast(IO[bytes], response.raw), folder, self._scratch)
                except urllib3.exceptions.HTTPError as error:
                    raise ApiDownError(f"The API stopped sending {name}: {error}") from error
        return folder

    def save(self, folder: Path) -> None:
        with pack(folder, self._scratch) as packed:
            self._request("PUT", "files", packed).close()

    def _request(self, method: str, route: str, body: IO[bytes] | None = None) -> requests.Response:
        try:
            response = self._session.request(
                method,
                f"{self._url}/{route}",
                data=body,
                headers=self._headers,
                stream=True,
                timeout=(10, 300),
            )
        except (requests.ConnectionError, requests.Timeout) as error:
            raise ApiDownError(f"The API does not answer: {error}") from error
        if response.ok:
            return response
        with response:
            if response.status_code == 409:
                raise LeaseLostError(self._lease.job_id)
            if response.status_code in (502, 503, 504):
                raise ApiDownError(f"The API answered {response.status_code}.")
            raise DimprobeError(
                f"The API answered {response.status_code} when the worker asked to {method} {route}: "
                f"{response.text[:500]} Check DIMPROBE_URL and DIMPROBE_TOKEN on the worker."
            )
