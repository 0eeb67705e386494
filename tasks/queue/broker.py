"""The Celery app. Each waiting job has one message, "look at job N", and the table decides what that means."""

import json
import logging
import sqlite3
import ssl
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from queue import Empty
from typing import Any

from celery import Celery
from filelock import FileLock
from kombu import Queue
from kombu.exceptions import KombuError
from kombu.transport import sqlalchemy as sqlite_transport
from redis import RedisError
from sqlalchemy import Engine, Row, delete, select, update

from tasks.config import Config
from tasks.job import QUEUES
from tasks.table.database import NOW, WAITING, SqlStore, jobs
from tasks.table.job_store import Roster

TASK = "dimprobe.look_at_job"


class BrokerDownError(Exception):
    """The broker did not answer. The sweeper sends what is missing once it does."""


class _DeletingChannel(sqlite_transport.Channel):
    """A channel that deletes the messages it delivers. Kombu's only hides them, so its table would grow for ever."""

    def _get(self, queue: str) -> Any:
        messages = self.message_cls.__table__
        oldest = select(messages.c.id).filter_by(queue_id=self._get_or_create(queue).id)
        try:
            # Reading first keeps an idle worker from taking the write lock on every poll.
            message_id = self.session.scalar(oldest.order_by(messages.c.id).limit(1))
            taken = delete(messages).filter_by(id=message_id).returning(messages.c.payload)
            payload = message_id and self.session.scalar(taken)
        finally:
            self.session.commit()
        if not payload:
            raise Empty
        return json.loads(payload)


class SqliteTransport(sqlite_transport.Transport):
    Channel = _DeletingChannel
    polling_interval = 0.1


def make_celery(config: Config) -> Celery:
    app = Celery("dimprobe", set_as_current=False)
    app.conf.update(
        task_ignore_result=True,
        task_default_queue="cpu",
        # Messages are not acknowledged, since an acknowledgement that failed would stop the worker for good. The
        # sweeper replaces a lost message.
        task_queues=[Queue(name, routing_key=name, no_ack=True) for name in QUEUES],
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
    )
    if config.broker_url:
        # Without these, a publish can hang on a dead connection.
        timeouts = {"socket_timeout": 3, "socket_connect_timeout": 2}
        app.conf.update(broker_url=config.broker_url, broker_transport_options=timeouts)
        if config.broker_url.startswith("rediss://"):
            # Left alone, Kombu would take any certificate.
            app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
    else:
        _use_sqlite(app, config.home / "broker.db")
    return app


def _use_sqlite(app: Celery, path: Path) -> None:
    app.conf.update(
        broker_url=f"sqlite:///{path}",
        broker_transport=f"{__name__}:{SqliteTransport.__name__}",
        broker_transport_options={"connect_args": {"timeout": 30}},
    )
    # Kombu creates its tables and queues on first use, and two processes would race.
    with FileLock(f"{path}.lock"), closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        with app.connection_for_write() as connection:
            for queue in QUEUES:
                connection.default_channel.queue_declare(queue)


class Outlet:
    """An open connection to the broker."""

    def __init__(self, app: Celery, connection: Any) -> None:
        self._app = app
        self._channel = connection.channel()
        self._producer = app.amqp.Producer(self._channel, auto_declare=False)

    def send(self, job_id: str, queue: str) -> None:
        self._app.send_task(
            TASK, [job_id], queue=queue, producer=self._producer, retry=False, ignore_result=True
        )

    def depth(self, queue: str) -> int:
        return self._channel.queue_declare(queue).message_count


@contextmanager
def connect(app: Celery) -> Iterator[Outlet]:
    """Connect to the broker, trying only once so that nobody waits for one that is down."""
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            yield Outlet(app, connection)
    except (KombuError, RedisError, OSError) as error:
        raise BrokerDownError(str(error)) from error


log = logging.getLogger(__name__)

_WAITING_JOBS = (
    select(jobs.c.id, jobs.c.device, jobs.c.queue, jobs.c.sent_at)
    .where(WAITING, ~jobs.c.local)
    .order_by(jobs.c.number)
)


def queue_for(device: str, served: set[str]) -> str:
    """The queue for a job. One that merely prefers a GPU waits for one only while a GPU worker is alive."""
    return "gpu" if device == "cuda" or (device == "auto" and "gpu" in served) else "cpu"


class Dispatcher(SqlStore):
    def __init__(self, engine: Engine, roster: Roster, celery: Celery) -> None:
        super().__init__(engine)
        self._roster = roster
        self._celery = celery

    def send_new(self, root_id: str) -> None:
        """Announce a job, or its members. If the broker is down they stay for the sweeper."""
        family = (jobs.c.id == root_id) | (jobs.c.parent_id == root_id)
        unsent = self._read(_WAITING_JOBS.where(family, jobs.c.sent_at.is_(None))).all()
        if not unsent:
            return
        served = self._roster.served_queues()
        try:
            with connect(self._celery) as outlet:
                for job in unsent:
                    self._send(outlet, job, queue_for(job.device, served))
        except BrokerDownError as error:
            log.warning("The broker is down, so the job waits: %s", error, extra={"job_id": root_id})

    def send_missing(self, grace: float) -> int:
        """Send what was never sent, what belongs on another queue, and what the broker lost.

        Re-sending every waiting job would flood a long queue. But a queue is first in, first out: if it holds
        n messages fewer than it has jobs, those of the n oldest are gone. A message younger than `grace`
        seconds may just be on its way to a worker.
        """
        waiting = self._read(_WAITING_JOBS.add_columns((NOW - jobs.c.sent_at).label("age"))).all()
        if not waiting:
            return 0
        served = self._roster.served_queues()
        count = 0
        with connect(self._celery) as outlet:
            for queue in QUEUES:
                belong = [job for job in waiting if queue_for(job.device, served) == queue]
                sent = [job for job in belong if job.sent_at is not None and job.queue == queue]
                sent.sort(key=lambda job: job.sent_at)
                lost = sent[: max(0, len(sent) - outlet.depth(queue))]
                unsent = [job for job in belong if job.sent_at is None or job.queue != queue]
                for job in [job for job in lost if job.age > grace] + unsent:
                    self._send(outlet, job, queue)
                    count += 1
        return count

    def depth(self, queues: Sequence[str] = QUEUES) -> int:
        """How many messages wait. Raises `BrokerDownError` unless the broker answers."""
        with connect(self._celery) as outlet:
            return sum(map(outlet.depth, queues))

    def _send(self, outlet: Outlet, job: Row[Any], queue: str) -> None:
        # The row is updated first, so that of two senders only one goes on. If the message is then not sent, the
        # sweeper finds it missing like any other lost one.
        as_read = (jobs.c.id == job.id) & jobs.c.ready & (jobs.c.sent_at == job.sent_at)
        if self._change(update(jobs).where(as_read).values(queue=queue, sent_at=NOW)):
            outlet.send(job.id, queue)
