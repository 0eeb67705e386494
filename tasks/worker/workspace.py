"""All that a job is given to run with. Its files are on a disk shared with the API, or go through the API."""

import math
import pkgutil
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

import requests
import urllib3

from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.outcomes.base import Outcome
from probing.outcomes.probe import ProbeOutcome
from probing.progress import Progress
from probing.schema.fields import Input, parse_settings
from probing.schema.probe_request import ProbeSettings
from probing.studies.request import StudySettings
from tasks.config import ApiAccess
from tasks.job import Job, LeaseLostError, NotFoundError, is_job_id
from tasks.kinds import kind_named, settings_of
from tasks.network import LEASE_HEADER, session_for
from tasks.planning import settings_from_anywhere
from tasks.storage.artifacts import pack, staging, unpack
from tasks.storage.inputs import confined, is_upload_id, pointing_at, read_upload, reference
from tasks.stores import ApiDownError, Stores, patiently
from tasks.table.job_store import Lease

# Checkpoints bring results to MLflow early. Each copies every file so far, so they are at least _CHECKPOINT_SECONDS
# apart, and take at most one part in _WORK_PER_CHECKPOINT of the time.
_CHECKPOINT_SECONDS, _WORK_PER_CHECKPOINT = 3, 20
# Where somebody waits for the answer, the first checkpoint and its figures may be put off for this long.
_AWAITED_SECONDS = 60


class Workspace(Context):
    def __init__(
        self,
        stores: Stores,
        job: Job,
        lease: Lease,
        scratch: Path,
        progress: Progress,
        allow_pickle: bool = False,
        on_answer: Callable[[Outcome], None] | None = None,
    ) -> None:
        super().__init__(job.settings.get("device", "cpu"), allow_pickle, progress, job_id=job.id)
        self.folder = scratch / "files"
        """Empty at first. What is in it at the end becomes the job's artifacts."""
        self.folder.mkdir()
        self._stores = stores
        self.job = job
        self._checkpoint_at = math.inf
        self._on_answer = on_answer
        self._lease = lease
        self._fetched: dict[str, Path] = {}
        self._api = None if stores.artifacts.is_reserved(job) else _ThroughApi(stores.config, lease, scratch)

    def run(self) -> str:
        """Do the job's work, store its files, and return its outcome as JSON."""
        operation = pkgutil.resolve_name(kind_named(self.job.kind).operation)
        try:
            outcome = operation(settings_of(self.job.kind, self.job.settings), self)
            outcome = outcome if self.job.local else outcome.in_field_names()
            self.announce(outcome)
            self.progress("saving", 0, 1)
            outcome.write(self.folder)
        except DimprobeError as error:
            error.args = (self._in_users_words(str(error)),)
            raise
        self.save_checkpoint()
        return outcome.model_dump_json()

    def announce(self, outcome: Outcome) -> None:
        on_answer, self._on_answer = self._on_answer, None
        if on_answer:
            on_answer(outcome)

    def locate(self, named: Input) -> str:
        if name := reference(named):
            folder = self.fetch(name)
            return pointing_at(named, read_upload(folder)[1] if is_upload_id(name) else folder)
        # Checked again, because links can change while a job waits, and this machine may allow less.
        data_dirs = self._stores.config.data_dirs
        return confined(named, data_dirs) if data_dirs else named.text

    def upload_name(self, text: str) -> str | None:
        return read_upload(self.fetch(text))[0].name if is_upload_id(text) else None

    def fetch(self, name: str) -> Path:
        """The folder of an upload, or of another job's files. Do not write in it."""
        folder = patiently(lambda: self._api.fetch(name) if self._api else self._stores.folder(name))
        self._fetched[name] = folder
        return folder

    def save_checkpoint(self) -> None:
        """Store the folder as it is now, all or nothing, for a later attempt to restore."""
        patiently(lambda: self._api.save(self.folder) if self._api else self._save_on_disk())

    def restore_checkpoint(self) -> Path:
        if self.job.snapshot:
            shutil.copytree(self.fetch(self.job.id), self.folder, dirs_exist_ok=True)
        self._checkpoint_at = time.monotonic() + (
            _AWAITED_SECONDS if self._on_answer else _CHECKPOINT_SECONDS
        )
        return self.folder

    def offer_checkpoint(self, write: Callable[[Path], object]) -> bool:
        if time.monotonic() < self._checkpoint_at:
            return False
        write(self.folder)
        started = time.monotonic()
        self.save_checkpoint()
        self._checkpoint_at = started + max(
            _CHECKPOINT_SECONDS, _WORK_PER_CHECKPOINT * (time.monotonic() - started)
        )
        return True

    def request_of(self, result: str) -> ProbeSettings | None:
        if not is_job_id(result):
            return None
        request = settings_from_anywhere(patiently(partial(self._stores.jobs.get, result)))
        return request if isinstance(request, ProbeSettings) else None

    def parent_study(self) -> tuple[str, StudySettings] | None:
        """A rerun of a member belongs to the study that the original did."""
        job = self.job
        with suppress(NotFoundError):  # The original was deleted.
            while earlier := job.parent_id or job.rerun_of:
                found = patiently(partial(self._stores.jobs.get, earlier))
                if job.parent_id:
                    return found.id, parse_settings(StudySettings, found.settings, stored=True)
                job = found
        return None

    def member_outcomes(self) -> list[ProbeOutcome | DimprobeError]:
        return [
            ProbeOutcome.model_validate_json(outcome).stored_in(partial(self.fetch, job.id))
            if outcome
            else DimprobeError(job.error or "It was cancelled.", field=job.error_field)
            for job, outcome in patiently(lambda: self._stores.jobs.members_with_outcomes(self.job.id))
        ]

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
