"""Waiting for a database or an API that is down."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tenacity
from sqlalchemy.exc import OperationalError

from tasks.table.database import DatabaseDownError

log = logging.getLogger(__name__)


T = TypeVar("T")


class ApiDownError(Exception):
    """The API did not answer a worker."""


def patiently(step: Callable[[], T], give_up: Callable[[], bool] = lambda: False) -> T:
    """Wait out an outage, so that a restart of the database or the API costs no finished work."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((OperationalError, DatabaseDownError, ApiDownError)),
        wait=tenacity.wait_exponential(0.2, max=5),
        stop=lambda _: give_up(),
        before_sleep=_log_outage,
        reraise=True,
    )(step)


def _log_outage(state: tenacity.RetryCallState) -> None:
    # Only the first line: the rest is the statement, with its values.
    cause = str(state.outcome and state.outcome.exception()).partition("\n")[0]
    log.warning("Trying again in %.1f s: %s", state.upcoming_sleep, cause)
