"""All that a job is given to run with. Its files are on a disk shared with the API, or pass through the API."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import requests
import urllib3
from pydantic import BaseModel

from probing.errors import DimprobeError
from probing.progress import Progress
from probing.resolve.loader import Loader
from probing.schema.fields import Input, Settings
from tasks.config import ApiAccess
from tasks.job import Job, LeaseLostError, NotFoundError
from tasks.kinds.registry import settings_of
from tasks.kinds.repeats import settings_from_anywhere
from tasks.network import LEASE_HEADER, session_for
from tasks.storage.inputs import confined, pointing_at, reference
from tasks.storage.packing import pack, staging, unpack
from tasks.storage.uploads import is_upload_id, read_upload
from tasks.stores import ApiDownError, Stores, patiently
from tasks.table.leases import Lease

Work = Callable[[Any, "Workspace"], BaseModel]


class Workspace:
    def __init__(
        self,
        stores: Stores,
        job: Job,
        lease: Lease,
        scratch: Path,
        progress: Progress,
        allow_pickle: bool = False,
        on_answer: Callable[[BaseModel], None] | None = None,
        draws_later: bool = False,
    ) -> None:
        self.folder = scratch / "files"
        """Empty at first. What is in it at the end becomes the job's artifacts."""
        self.folder.mkdir()
        self.progress = progress
        self.loader = Loader(job.settings.get("device", "cpu"), allow_pickle, progress)
        self._stores = stores
        self.job = job
        self.is_awaited = on_answer is not None
        self.draws_later = draws_later
        """Whether a probe may succeed before its figures are drawn."""
        self._on_answer = on_answer
        self._lease = lease
        self._fetched: dict[str, Path] = {}
        self._api = None if stores.artifacts.is_reserved(job) else _ThroughApi(stores.config, lease, scratch)

    def run(self, work: Work) -> str:
        """Do the job's work, store its files, and return its outcome as JSON."""
        try:
            outcome = work(settings_of(self.job.kind, self.job.settings), self)
        except DimprobeError as error:
            error.args = (self._in_users_words(str(error)),)
            raise
        self.announce(outcome)
        self.save_checkpoint()
        return outcome.model_dump_json()

    def announce(self, outcome: BaseModel) -> None:
        """Only files are left to make. Whoever waits is given the outcome, once."""
        on_answer, self._on_answer = self._on_answer, None
        if on_answer:
            on_answer(outcome)
        self.progress("saving", 0, 1)

    def locate(self, named: Input) -> str:
        """An input as the library reads it on this machine. Pass this method to `Settings.with_inputs`."""
        if name := reference(named):
            folder = self.fetch(name)
            return pointing_at(named, read_upload(folder)[1] if is_upload_id(name) else folder)
        # Checked again, because links can change while a job waits, and this machine may allow less.
        data_dirs = self._stores.config.data_dirs
        return confined(named, data_dirs) if data_dirs else named.text

    def upload_name(self, text: str) -> str | None:
        """What the user called this upload. None if `text` is not an upload's id."""
        return read_upload(self.fetch(text))[0].name if is_upload_id(text) else None

    def fetch(self, name: str) -> Path:
        """The folder of an upload, or of another job's files. Do not write in it."""
        folder = patiently(lambda: self._api.fetch(name) if self._api else self._stores.folder(name))
        self._fetched[name] = folder
        return folder

    def save_checkpoint(self) -> None:
        """Store the folder as it is now, all or nothing, for a later attempt to restore."""
        patiently(lambda: self._api.save(self.folder) if self._api else self._save_on_disk())

    def restore_checkpoint(self) -> None:
        """Fill the folder with what an earlier attempt saved, if one did."""
        if self.job.snapshot:
            shutil.copytree(self.fetch(self.job.id), self.folder, dirs_exist_ok=True)

    def request_of(self, job_id: str) -> Settings:
        """Another job's, with any relative paths starting where its command ran."""
        return settings_from_anywhere(patiently(partial(self._stores.jobs.get, job_id)))

    def parent(self) -> Job | None:
        """The study that the job belongs to, or that the job which it repeats did."""
        job = self.job
        with suppress(NotFoundError):  # The original was deleted.
            while earlier := job.parent_id or job.rerun_of:
                found = patiently(partial(self._stores.jobs.get, earlier))
                if job.parent_id:
                    return found
                job = found
        return None

    def members(self) -> list[tuple[Job, str | None]]:
        """Each member, with its outcome's JSON if it succeeded."""
        return patiently(lambda: self._stores.jobs.members_with_outcomes(self.job.id))

    def _in_users_words(self, message: str) -> str:
        """The message with uploads and jobs as the user knows them, and not by where this machine keeps them."""
        for name, folder in self._fetched.items():
            if is_upload_id(name):
                upload, content = read_upload(folder)
                message = message.replace(str(content), content.name if content.is_file() else upload.name)
            message = message.replace(str(folder), name)
        return message

    def _save_on_disk(self) -> None:
        with staging(self.folder.parent) as copy:
            self._stores.artifacts.save(self._lease, shutil.copytree(self.folder, copy, dirs_exist_ok=True))


class _ThroughApi:
    def __init__(self, api: ApiAccess, lease: Lease, scratch: Path) -> None:
        if not api.url:
            raise DimprobeError(
                "The worker that took this job shares no home folder with the API, and does not know its address. "
                "Set DIMPROBE_URL and DIMPROBE_TOKEN on the worker."
            )
        self._url = f"{api.url.rstrip('/')}/internal/jobs/{lease.job_id}"
        self._session = session_for(api.url)
        self._headers = {LEASE_HEADER: lease.token} | (
            {"Authorization": f"Bearer {api.token}"} if api.token else {}
        )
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
