"""Where a command finds past jobs: at the API, or with no server in the home folder."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from werkzeug.serving import make_server

from service.api.app import create_app
from service.api.limits import Limits
from service.client import Client, connection
from service.terminal import remark
from tasks.addresses import answers
from tasks.config import Config
from tasks.job import NotFoundError, is_job_id
from tasks.queue.backend import Backend
from tasks.queue.tracker import Tracker
from tasks.stores import Stores
from tasks.table.database import DatabaseDownError


def is_at_home(url: str | None, job_id: str | None = None) -> bool:
    """Without `--url`, that is so for a local job, and for all if no API is named or at the usual address."""
    config = Config()
    if url or not (config.home / "jobs").is_dir():
        return False
    if job_id and is_job_id(job_id):
        with suppress(NotFoundError, DatabaseDownError), closing(Stores(config)) as stores:
            if stores.jobs.get(job_id).local:
                return True
    return not (config.url or answers(f"{connection.DEFAULT_URL}/healthz"))


@contextmanager
def history(url: str | None, job_id: str | None = None) -> Iterator[Client]:
    """A client of the API, or of one that serves the home folder to this process alone."""
    if not is_at_home(url, job_id):
        yield Client(url)
        return
    config = Config().model_copy(update={"token": secrets.token_hex(16)})
    remark(f"Reading the jobs in {config.home}.")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with closing(Backend(config)) as backend:
        backend.end_abandoned()
        server = make_server("127.0.0.1", 0, create_app(backend, Limits()), threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield Client(f"http://127.0.0.1:{server.port}", config.token, retry_for=0)
        finally:
            server.shutdown()


def erase_runs_now() -> None:
    """What the API's tracker would do, were there one."""
    with closing(Stores(Config())) as stores:
        tracker = Tracker(stores)
        try:
            while tracker.erase():
                pass
        except Exception as error:
            remark(
                f"Warning: the runs stay until the service or a later delete reaches MLflow ({type(error).__name__})."
            )
