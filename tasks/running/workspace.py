"""All that a kind of job is given to run with."""

import shutil
from pathlib import Path

from probing.progress import Progress
from probing.schema.fields import Input, parse_settings
from tasks.backend import Backend
from tasks.inputs import confined, pointing_at, reference
from tasks.job import Job
from tasks.kinds.registry import kind_named
from tasks.running.files import files_for
from tasks.running.patience import patiently
from tasks.table.leases import Lease
from tasks.uploads import is_upload_id, read_upload


class Workspace:
    def __init__(
        self,
        backend: Backend,
        job: Job,
        lease: Lease,
        scratch: Path,
        progress: Progress,
        *,
        allow_pickle: bool = False,
    ) -> None:
        self.folder = scratch / "files"
        """Empty at first. What is in it at the end becomes the job's artifacts."""
        self.folder.mkdir()
        self.progress = progress
        self.allow_pickle = allow_pickle
        self._backend = backend
        self._job = job
        self._files = files_for(backend, job, lease, scratch)

    def run(self) -> str:
        """Run the job, store its files, and return its outcome as JSON."""
        kind = kind_named(self._job.kind)
        outcome = kind.run(parse_settings(kind.settings_model, self._job.settings), self)
        self.progress("saving", 0, 1)
        self.save_checkpoint()
        return outcome.model_dump_json()

    def locate(self, named: Input) -> str:
        """An input as the library reads it on this machine. Pass this method to `Kind.with_inputs`."""
        if name := reference(named):
            folder = self.fetch(name)
            return pointing_at(named, read_upload(folder)[1] if is_upload_id(name) else folder)
        # Checked again, because links can change while a job waits, and this machine may allow less.
        data_dirs = self._backend.config.data_dirs
        return confined(named, data_dirs) if data_dirs else named.text

    def upload_name(self, text: str) -> str | None:
        """What the user called this upload. None if `text` is not an upload's id."""
        return read_upload(self.fetch(text))[0].name if is_upload_id(text) else None

    def fetch(self, name: str) -> Path:
        """The folder of an upload, or of another job's files. Do not write in it."""
        return patiently(lambda: self._files.fetch(name))

    def save_checkpoint(self) -> None:
        """Store the folder as it is now, all or nothing, for a later attempt to restore."""
        patiently(lambda: self._files.save(self.folder))

    def restore_checkpoint(self) -> None:
        """Fill the folder with what an earlier attempt saved, if one did."""
        if self._job.snapshot:
            shutil.copytree(self.fetch(self._job.id), self.folder, dirs_exist_ok=True)

    def members(self) -> list[tuple[Job, str | None]]:
        """Each member, with its outcome's JSON if it succeeded."""
        return patiently(lambda: self._backend.jobs.members_with_outcomes(self._job.id))
