"""A worker, one to a GPU: Celery brings it job ids, and its supervisor sees each through, one at a time.

The work is in another process, so the lease is renewed whatever a kernel does with the interpreter's lock,
and a job can be stopped in the middle of any call.
"""

import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from celery import signals
from celery.exceptions import SecurityWarning
from celery.worker import state as celery_state
from filelock import FileLock, Timeout
from sqlalchemy.exc import OperationalError

from probing.errors import DimprobeError
from probing.progress import in_words
from tasks.config import Config, configure_logs
from tasks.job import QUEUES, Job, LeaseLostError, NotFoundError
from tasks.queue.backend import Backend
from tasks.queue.broker import TASK, BrokerDownError, make_celery
from tasks.queue.child import Child
from tasks.storage.artifacts import staging
from tasks.stores import patiently
from tasks.table.database import reason
from tasks.table.job_store import Lease, Position
from tasks.worker.job_process import (
    KILLED_FOR_MEMORY,
    Failure,
    Order,
    Stop,
    Stopped,
    Success,
    describe_exit,
    memory_kills,
    was_killed_for_memory,
)

# Counting GPUs goes through NVML, and succeeds even where CUDA cannot start.
_CODE = "import torch; print(torch.cuda.device_count(), torch.cuda.is_available(), torch.version.cuda)"
_QUESTION = [sys.executable, "-P", "-c", _CODE]
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}


def visible_gpus() -> list[str]:
    """The GPUs that PyTorch can use, as CUDA_VISIBLE_DEVICES would name them."""
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []
    # In another process: the worker itself never loads torch, and a build without CUDA must count as none.
    answer = subprocess.run(_QUESTION, capture_output=True, text=True, check=True).stdout
    found, usable, cuda = answer.split()[-3:]
    if (count := int(found)) and usable != "True":
        driver = _OLDEST_DRIVER.get(cuda.partition(".")[0])
        raise DimprobeError(
            f"This machine has a GPU, but PyTorch cannot start CUDA {cuda} on it. That needs "
            f"{f'NVIDIA driver {driver} or later' if driver else 'a recent NVIDIA driver'}; nvidia-smi shows "
            "yours. Upgrade the driver, install a PyTorch built for an older CUDA, or work on the CPU with "
            "`dimprobe worker --queue cpu`."
        )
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
            lock = Path(tempfile.gettempdir(), f"dimprobe-{os.getuid()}-gpu-{gpu.replace('/', '-')}.lock")
            try:
                locks.enter_context(FileLock(lock).acquire(blocking=False))
            except Timeout:
                if first is not None:
                    held = f"Another worker has GPU {gpus.index(gpu)}. Stop it, or choose another GPU."
                    raise DimprobeError(held, field="gpu") from None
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


log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK = 0.1
_GRACE = 1.0
"""Seconds in which a job may stop by itself, which keeps its model loaded, before it is killed."""


class Supervisor:
    def __init__(self, backend: Backend, name: str, runner_environment: dict[str, str]) -> None:
        self.stopping = threading.Event()
        self.is_busy = False
        self.messages_seen = 0
        self._backend = backend
        self._name = name
        self._environment = runner_environment
        # A renewal is also how a cancellation is noticed.
        self._renew_period = min(0.5, backend.config.lease_seconds / 4)
        self._runner = self._start_runner()

    def close(self) -> None:
        self._runner.kill()

    def look_at(self, job_id: str) -> None:
        """Run the job, if it is still there to be claimed."""
        self.messages_seen += 1
        self.is_busy = True
        try:
            if not self.stopping.is_set():
                self._claim_and_run(job_id)
        finally:
            self.is_busy = False

    def _claim_and_run(self, job_id: str) -> None:
        claimed = self._write(lambda: self._backend.leases.claim(job_id, self._name))
        if claimed is None:
            self._warn_if_unknown(job_id)
            return
        job, lease = claimed
        log.info("Started attempt %d", job.attempts, extra={"job_id": job.id})
        self._ensure_runner()
        try:
            self._follow_study(job)
            with staging(self._backend.scratch) as scratch:
                self._attend(Order(job, lease, scratch))
        except LeaseLostError:
            log.info("Stopped: cancelled, or given to another worker", extra={"job_id": job.id})
        self._follow_study(job)
        self._write(lambda: self._backend.dispatcher.send_new(job.parent_id or job.id))
        if not self.stopping.is_set():
            self._ensure_runner()

    def _attend(self, order: Order) -> None:
        job, lease, leases = order.job, order.lease, self._backend.leases
        kills_before = memory_kills()
        try:
            ending = self._watch(order)
        except (EOFError, ConnectionError):
            status = self._runner.kill()
            if was_killed_for_memory(status, kills_before, memory_kills()):
                ending = Failure(KILLED_FOR_MEMORY)
            elif self.stopping.is_set():
                ending = Stopped()
            else:
                log.error(describe_exit(status), extra={"job_id": job.id})
                self._write(lambda: leases.lose(lease, describe_exit(status)))
                return
        except BaseException:
            self._stop_job()
            raise

        if isinstance(ending, Success):
            self._write(lambda: leases.succeed(lease, ending.outcome))
            log.info("Succeeded", extra={"job_id": job.id})
        elif isinstance(ending, Failure):
            if not ending.expected:
                self._runner.kill()
            self._write(lambda: leases.fail(lease, ending.message, ending.field))
            log.warning("Failed: %s", ending.message, extra={"job_id": job.id})
        else:
            self._write(lambda: leases.hand_back(lease))
            log.info("Handed back", extra={"job_id": job.id})

    def _watch(self, order: Order) -> Success | Failure | Stopped:
        pipe = self._runner.pipe
        started = renewed = time.monotonic()
        position = None
        pipe.send(order)
        while True:
            if pipe.poll(_TICK):
                if not isinstance(message := pipe.recv(), Position):
                    return message
                position = message
            if self.stopping.is_set():
                self._runner.kill()
                return Stopped()
            if time.monotonic() > started + order.job.time_limit:
                self._stop_job()
                return Failure(_over_time(order.job, position), "time_limit", expected=True)
            if time.monotonic() > renewed + self._renew_period:
                self._renew(order.lease, position)
                renewed = time.monotonic()

    def _renew(self, lease: Lease, position: Position | None) -> None:
        try:
            self._backend.leases.renew(lease, position)
        except OperationalError as error:
            # Work on: if the job is given away meanwhile, the table will refuse this worker's result.
            log.warning("Cannot renew the lease: %s", reason(error), extra={"job_id": lease.job_id})

    def _stop_job(self) -> None:
        deadline = time.monotonic() + _GRACE
        with suppress(EOFError, OSError):
            self._runner.pipe.send(Stop())
            while (left := deadline - time.monotonic()) > 0 and self._runner.pipe.poll(left):
                message = self._runner.pipe.recv()
                if isinstance(message, Success | Stopped):
                    return
                if isinstance(message, Failure):
                    break
        self._runner.kill()

    def _warn_if_unknown(self, job_id: str) -> None:
        try:
            self._backend.jobs.get(job_id)
        except NotFoundError:
            log.warning(
                "The broker named a job that this worker's database lacks. "
                "Unless it was deleted, give the worker the same DIMPROBE_DATABASE_URL as the API.",
                extra={"job_id": job_id},
            )

    def _follow_study(self, job: Job) -> None:
        """Update the job's study now, without waiting for the sweeper to do it."""
        if job.parent_id:
            self._write(self._backend.leases.follow_members)

    def _ensure_runner(self) -> None:
        if not self._runner.is_alive:
            self._runner.kill()
            self._runner = self._start_runner()

    def _start_runner(self) -> Child:
        return Child("tasks.worker.job_process", self._backend.config, self._environment)

    def _write(self, step: Callable[[], T]) -> T:
        return patiently(step, give_up=self.stopping.is_set)


def _over_time(job: Job, position: Position | None) -> str:
    stage = in_words(position.stage) if position else "starting"
    return (
        f"The job passed its time limit of {job.time_limit:g} seconds, at the stage '{stage}'. "
        "Ask for less, or raise the request's time_limit or the service's DIMPROBE_TIME_LIMIT."
    )


_LOOKS_PER_LEASE = 3


def run_worker(
    config: Config, queues: Sequence[str] | None = None, gpu: int | None = None, gpus: int = 1
) -> None:
    """Work until SIGTERM or Ctrl-C, and then hand the current job back. Call it from the main thread.

    By default a worker that gets a GPU takes both queues, and any other takes `cpu`.
    """
    configure_logs()
    has_no_use_for_gpu = queues and "gpu" not in queues and gpu is None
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
            presence = _Presence(backend, name, queues, supervisor)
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
    while not supervisor.stopping.is_set():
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
        celery_state.should_stop = None


class _Presence(threading.Thread):
    """Keeps a worker on the roster while it takes messages, and starts Celery anew once it does not."""

    def __init__(self, backend: Backend, name: str, queues: Sequence[str], supervisor: Supervisor) -> None:
        super().__init__(name="presence")
        self._backend = backend
        self._worker = name
        self._queues = queues
        self._supervisor = supervisor
        self._messages_seen = 0
        self._stalls = 0

    def run(self) -> None:
        config, roster, stopping = self._backend.config, self._backend.roster, self._supervisor.stopping
        outage = None
        while not stopping.is_set():
            try:
                with suppress(OperationalError):
                    if self._is_consuming():
                        roster.sign_in(self._worker, self._queues)
                    else:
                        roster.sign_out(self._worker)
                outage = None
            except BrokerDownError as error:
                # Its entry on the roster is left to expire, so that a short outage sends no GPU's jobs to the CPUs.
                if not outage:
                    log.warning("The broker is down: %s", error)
                outage = error
            stopping.wait(config.sweep_seconds / 2 if outage else config.lease_seconds / _LOOKS_PER_LEASE)
        with suppress(OperationalError):
            roster.sign_out(self._worker)

    def _is_consuming(self) -> bool:
        """Whether Celery still takes messages.

        A silently dead connection shows as messages that wait beside an idle worker.
        """
        before, self._messages_seen = self._messages_seen, self._supervisor.messages_seen
        is_active = self._supervisor.is_busy or self._messages_seen > before
        is_stalled = not is_active and self._backend.dispatcher.depth(self._queues) > 0
        self._stalls = self._stalls + 1 if is_stalled else 0
        if self._stalls and self._stalls % _LOOKS_PER_LEASE == 0:
            log.warning("Messages wait, and none arrives here. Connecting to the broker again.")
            celery_state.should_stop = 0
        return self._stalls < _LOOKS_PER_LEASE
