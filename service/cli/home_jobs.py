"""The jobs of the home folder, with no server. This loads the API and the stores, which takes a second."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from werkzeug.serving import make_server

from service.api.app import create_app
from service.api.jobs import LINKS_TO_FILES
from service.api.routing import Limits
from service.client.client import Client
from service.terminal import remark
from tasks.config import Config
from tasks.job import Job, NotFoundError
from tasks.queue.backend import Backend
from tasks.queue.tracker import Tracker, draw_if_undrawn
from tasks.stores import Stores
from tasks.table.database import DatabaseDownError


def is_local(job_id: str) -> bool:
    with suppress(NotFoundError, DatabaseDownError), closing(Stores(Config())) as stores:
        return stores.jobs.find(job_id).local
    return False


def finished(job_id: str) -> tuple[Job, str]:
    """A job that has succeeded, and its outcome's JSON."""
    with closing(Stores(Config())) as stores:
        job = stores.jobs.find(job_id)
        return job, stores.jobs.outcome(job.id)


def catch_up(job_id: str, with_mlflow: bool) -> None:
    """Finish what a typed command left to a background process, which may have been killed."""
    with closing(Stores(Config())) as stores:
        job = stores.jobs.find(job_id)
        draw_if_undrawn(stores, job)
        if with_mlflow and job.local and job.state.is_final and not job.logged:
            Tracker(stores).finish(job.id)


@contextmanager
def private_api() -> Iterator[Client]:
    """A client of an API that serves this process alone."""
    config = Config().model_copy(update={"token": secrets.token_hex(16)})
    remark(f"Reading the jobs in {config.home}.")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with closing(Backend(config)) as backend:
        backend.end_abandoned()
        app = create_app(backend, Limits())
        app.config[LINKS_TO_FILES] = True
        server = make_server("127.0.0.1", 0, app, threaded=True)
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
