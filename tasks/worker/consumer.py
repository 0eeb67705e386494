"""A worker, one to a GPU: Celery brings it job ids, and its supervisor runs them one at a time."""

import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from celery import signals
from celery.exceptions import SecurityWarning
from filelock import FileLock, Timeout
from sqlalchemy.exc import OperationalError

from probing.errors import DimprobeError
from tasks.config import Config
from tasks.job import QUEUES
from tasks.logs import configure_logs
from tasks.queue.backend import Backend
from tasks.queue.broker import TASK, make_celery
from tasks.worker.supervisor import Supervisor

log = logging.getLogger(__name__)


def run_worker(
    config: Config, queues: Sequence[str] | None = None, gpu: int | None = None, gpus: int = 1
) -> None:
    """Work until SIGTERM or Ctrl-C, and then hand the current job back. Call it from the main thread.

    By default a worker that gets a GPU takes both queues, and any other takes `cpu`.
    """
    if unknown := set(queues or ()) - set(QUEUES):
        raise DimprobeError(
            f"There is no queue {min(unknown)!r}. Choose from: {', '.join(QUEUES)}.", field="queue"
        )
    configure_logs()
    has_no_use_for_gpu = bool(queues) and "gpu" not in (queues or ()) and gpu is None
    with take_gpus([] if has_no_use_for_gpu else visible_gpus(), gpu, gpus) as taken:
        queues = queues or (QUEUES if taken else ["cpu"])
        if "gpu" in queues and not taken:
            raise DimprobeError(
                "The gpu queue needs a GPU, and this machine has none that PyTorch can use and no other worker holds. "
                "Leave out --queue to take the cpu queue.",
                field="queue",
            )
        name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        with (
            closing(Backend(config)) as backend,
            closing(Supervisor(backend, name, {"CUDA_VISIBLE_DEVICES": ",".join(taken)})) as supervisor,
        ):
            backend.clear_scratch()
            presence = threading.Thread(
                target=_stay_listed, args=(backend, name, queues, supervisor.stopping)
            )
            presence.start()
            log.info("Worker %s takes the queues %s", name, ", ".join(queues))
            try:
                _consume(config, queues, supervisor)
            finally:
                supervisor.stopping.set()
                presence.join()


def _consume(config: Config, queues: Sequence[str], supervisor: Supervisor) -> None:
    app = make_celery(config)
    app.set_current()

    @app.task(name=TASK)
    def look_at_job(job_id: str) -> None:
        supervisor.look_at(job_id)

    signals.worker_shutting_down.connect(lambda **_: supervisor.stopping.set(), weak=False)
    # With any receiver here, Celery leaves our logging alone.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    # Its warning about root recommends an option that `dimprobe worker` lacks.
    warnings.simplefilter("ignore", SecurityWarning)
    # The solo pool runs the task in this thread, and so takes no message that another worker could use.
    app.Worker(
        pool_cls="solo",
        concurrency=1,
        queues=list(queues),
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()


def _stay_listed(backend: Backend, name: str, queues: Sequence[str], stopping: threading.Event) -> None:
    while not stopping.is_set():
        with suppress(OperationalError):
            backend.roster.sign_in(name, queues)
        stopping.wait(backend.config.lease_seconds / 3)
    with suppress(OperationalError):
        backend.roster.sign_out(name)


def visible_gpus() -> list[str]:
    """The GPUs that PyTorch can use, as CUDA_VISIBLE_DEVICES would name them."""
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []
    # In another process: the worker itself never loads torch, and a build without CUDA must count as none.
    ask = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(ask, capture_output=True, text=True, check=True).stdout.split()[-1])
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(n) for n in range(count)]


@contextmanager
def take_gpus(gpus: Sequence[str], first: int | None, count: int = 1) -> Iterator[list[str]]:
    """Hold `count` GPUs from `first` on, or else any that no other worker on this machine holds, if there are some."""
    if first is not None and first + count > len(gpus):
        have = f"GPUs 0 to {len(gpus) - 1}" if gpus else "no CUDA GPU"
        raise DimprobeError(
            f"There is no GPU {first + count - 1}: PyTorch finds {have} on this machine.", field="gpu"
        )
    taken: list[str] = []
    with ExitStack() as locks:
        for gpu in gpus if first is None else gpus[first : first + count]:
            lock = FileLock(
                Path(tempfile.gettempdir(), f"dimprobe-{os.getuid()}-gpu-{gpu.replace('/', '-')}.lock")
            )
            try:
                locks.enter_context(lock.acquire(blocking=False))
            except Timeout:
                if first is not None:
                    raise DimprobeError(
                        f"Another worker has GPU {gpus.index(gpu)}. Stop it, or choose another GPU.",
                        field="gpu",
                    ) from None
                continue
            taken.append(gpu)
            if len(taken) == count:
                break
        if count > max(len(taken), 1):
            raise DimprobeError(
                f"Only {len(taken)} of this machine's GPUs are free. Ask for fewer, or stop a worker.",
                field="gpus",
            )
        yield taken
