"""The API's side of passing files to and from a worker that does not share its disk.

    GET /internal/jobs/JOB/inputs/NAME   a zip of an upload, or of a job's files
    PUT /internal/jobs/JOB/files         a zip that replaces the job's files

Both carry the lease in a header, and answer 409 once it has ended.
"""

import tempfile
from pathlib import Path
from typing import IO

from tasks.backend import Backend
from tasks.job import is_job_id
from tasks.packing import pack, unpack
from tasks.table.leases import Lease
from tasks.table.rows import storable

LEASE_HEADER = "Dimprobe-Lease"


def pack_input(backend: Backend, job_id: str, lease: str, name: str) -> IO[bytes]:
    _checked(backend, job_id, lease)
    return pack(stored_folder(backend, name), backend.scratch)


def receive_files(backend: Backend, job_id: str, lease: str, stream: IO[bytes]) -> None:
    held = _checked(backend, job_id, lease)
    with tempfile.TemporaryDirectory(dir=backend.scratch) as staging:
        unpack(stream, Path(staging, "files"), backend.scratch)
        backend.artifacts.save(held, Path(staging, "files"))


def stored_folder(backend: Backend, name: str) -> Path:
    """Where an upload, or a job's files, lie in this home folder."""
    return (
        backend.artifacts.folder(backend.jobs.get(name)) if is_job_id(name) else backend.uploads.folder(name)
    )


def _checked(backend: Backend, job_id: str, token: str) -> Lease:
    lease = Lease(backend.jobs.get(job_id).id, storable(token) or "")
    backend.leases.renew(lease)
    return lease
