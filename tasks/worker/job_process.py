"""One attempt at a job, and the process in which a worker's attempts run, so that a model stays loaded."""

import logging
import os
import pkgutil
import re
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from probing.errors import DimprobeError
from probing.io.disk import cache_folder
from tasks.config import Config, configure_logs
from tasks.job import Job, LeaseLostError, is_disk_full
from tasks.kinds import KINDS
from tasks.stores import Stores, patiently
from tasks.table.job_store import Lease, Position
from tasks.worker.workspace import Workspace

log = logging.getLogger(__name__)

_REMEDY = "Ask for fewer layers or a smaller model, or run it where there is more memory."
KILLED_FOR_MEMORY = f"The job ran out of memory, and the kernel killed it. {_REMEDY}"
# Torch raises a plain RuntimeError on the CPU, and cuBLAS and OpenMP have words of their own.
_NO_MEMORY = re.compile(r"out of memory|can(?:not|'t) allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)


@dataclass(frozen=True)
class Order:
    job: Job
    lease: Lease
    scratch: Path


class Stop:
    """Asks the job's process to leave its job at the next report of progress."""


class Stopped:
    """The job's process left its job unfinished."""


@dataclass(frozen=True)
class Success:
    outcome: str


@dataclass(frozen=True)
class Failure:
    message: str
    field: str | None = None
    expected: bool = False
    """False if the process may be left unfit for another job."""


def explain(error: Exception, job_id: str) -> Failure:
    """What to tell the user. The traceback of anything unforeseen goes to the log."""
    if isinstance(error, DimprobeError):
        return Failure(str(error), error.field, expected=True)
    shortage = _shortage(error)
    # A run without the service prints only warnings and worse, and a shortage is no bug to show there.
    level = logging.INFO if shortage else logging.ERROR
    log.log(level, "The job raised %s", type(error).__name__, exc_info=error, extra={"job_id": job_id})
    return Failure(
        shortage
        or f"The job met an internal error ({type(error).__name__}). The log has its traceback, under job {job_id}."
    )


def _shortage(error: Exception) -> str | None:
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return f"The job ran out of {'GPU memory' if 'CUDA' in str(error) else 'memory'}. {_REMEDY}"
    if is_disk_full(error):
        return "The disk is full where the job ran. Free some space, as with `dimprobe cache prune`."
    return None


def memory_kills() -> int:
    """How many processes Linux has killed for want of memory. It tells such a death from a `kill -9`."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0


def was_killed_for_memory(status: int, kills_before: int, kills_after: int) -> bool:
    return status == -signal.SIGKILL and kills_after > kills_before


def describe_exit(status: int) -> str:
    if status < 0:
        return f"The process that ran it was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"The process that ran it exited with status {status}."


_REPORT_PERIOD = 0.1


class _Interrupted(BaseException):
    """Not an `Exception`, so that no library swallows it."""


class _Reporter:
    """The job's progress callback, and its chance to stop without being killed."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._stage = ""
        self._sent_at = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage == self._stage and done < total and time.monotonic() < self._sent_at + _REPORT_PERIOD:
            return
        if self._pipe.poll():
            raise _Interrupted
        self._pipe.send(Position(stage, int(done), int(total)))
        self._stage, self._sent_at = stage, time.monotonic()


def _run(stores: Stores, order: Order, pipe: Connection) -> Success | Failure | Stopped:
    configure_logs(job_id=order.job.id)
    try:
        return Success(Workspace(stores, order.job, order.lease, order.scratch, _Reporter(pipe)).run())
    except (_Interrupted, LeaseLostError):
        return Stopped()
    except Exception as error:
        return explain(error, order.job.id)
    finally:
        configure_logs()


def main(config: Config, pipe: Connection) -> None:
    with suppress(OSError):
        # When memory runs out, let Linux take this process and not the worker, which can then say so.
        Path("/proc/self/oom_score_adj").write_text("800")
    stores = patiently(lambda: Stores(config))
    for kind in KINDS.values():  # Loaded now, so that the first job need not wait for torch.
        pkgutil.resolve_name(kind.operation)
    # The process then leaves the worker's folder, where one called `sample` would hide the sample.
    os.environ["DIMPROBE_CACHE"] = str(cache_folder())
    os.chdir(stores.scratch)
    with suppress(EOFError, ConnectionError):
        while True:
            if not isinstance(order := pipe.recv(), Stop):
                pipe.send(_run(stores, order, pipe))
