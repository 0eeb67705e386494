"""Where a command finds past jobs: at the API, or with no server in the home folder."""

from contextlib import AbstractContextManager, nullcontext

from service.client import Client, connection
from tasks.addresses import answers
from tasks.config import Config
from tasks.job import is_job_id


def is_at_home(url: str | None, job_id: str | None = None) -> bool:
    """Without `--url`, that is so for a local job, and for all if no API is named or at the usual address."""
    config = Config()
    if url or not (config.home / "jobs").is_dir():
        return False
    if job_id and is_job_id(job_id):
        from service.cli.home_jobs import is_local  # noqa: PLC0415 (Flask, Celery and SQLAlchemy)

        if is_local(job_id):
            return True
    return not (config.url or answers(f"{connection.DEFAULT_URL}/healthz"))


def history(url: str | None, job_id: str | None = None) -> AbstractContextManager[Client]:
    if not is_at_home(url, job_id):
        return nullcontext(Client(url))
    from service.cli.home_jobs import private_api  # noqa: PLC0415 (Flask, Celery and SQLAlchemy)

    return private_api()
