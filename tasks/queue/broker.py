"""The Celery app. Its only message is "look at job N": the table decides what that means."""

import json
import sqlite3
import ssl
from collections.abc import Iterator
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
from sqlalchemy import delete, select

from tasks.config import Config
from tasks.job import QUEUES

TASK = "dimprobe.look_at_job"


class BrokerDownError(Exception):
    """The broker did not answer. The sweeper sends what is missing once it does."""


class _DeletingChannel(sqlite_transport.Channel):
    """Kombu only hides the messages it delivers, so its table would grow for ever."""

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
        # The sweeper replaces a lost message. An acknowledgement that failed would stop the worker for good.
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
    """Tries once: nobody waits for a broker that is down."""
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            yield Outlet(app, connection)
    except (KombuError, RedisError, OSError) as error:
        raise BrokerDownError(str(error)) from error
