"""The process in which a worker's jobs run, one after another, so that a model stays loaded."""

import os
import pkgutil
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from probing.io.environment import cache_folder
from tasks.config import Config
from tasks.job import LeaseLostError
from tasks.kinds import KINDS
from tasks.logs import configure_logs
from tasks.stores import Stores, patiently
from tasks.table.leases import Position
from tasks.worker.attempts import Failure, Order, Stop, Stopped, Success, explain
from tasks.worker.workspace import Workspace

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
    # Away from the folder in which the worker was started, where one called `sample` would hide the sample.
    os.environ["DIMPROBE_CACHE"] = str(cache_folder())
    os.chdir(stores.scratch)
    with suppress(EOFError, ConnectionError):
        while True:
            if not isinstance(order := pipe.recv(), Stop):
                pipe.send(_run(stores, order, pipe))
