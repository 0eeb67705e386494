"""A worker: Celery brings it job ids, and its supervisor runs them one at a time."""

import logging
import os
import secrets
import socket
import threading
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress

from celery import signals
from celery.exceptions import SecurityWarning
from sqlalchemy.exc import OperationalError

from probing.errors import DimprobeError
from tasks.backend import Backend
from tasks.broker import TASK, make_celery
from tasks.config import Config
from tasks.gpus import take_gpu, visible_gpus
from tasks.job import QUEUES
from tasks.logs import configure_logs
from tasks.running.supervisor import Supervisor

log = logging.getLogger(__name__)


def run_worker(config: Config, queues: Sequence[str] | None = None, gpu: int | None = None) -> None:
    """Work until SIGTERM or Ctrl-C, and then hand the current job back. Call it from the main thread.

    By default a worker that gets a GPU takes both queues, and any other takes `cpu`.
    """
    if unknown := set(queues or ()) - set(QUEUES):
        raise DimprobeError(
            f"There is no queue {min(unknown)!r}. Choose from: {', '.join(QUEUES)}.", field="queue"
        )
    configure_logs()
    has_no_use_for_gpu = bool(queues) and "gpu" not in (queues or ()) and gpu is None
    with take_gpu([] if has_no_use_for_gpu else visible_gpus(), gpu) as taken:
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
            closing(Supervisor(backend, name, {"CUDA_VISIBLE_DEVICES": taken or ""})) as supervisor,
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
