"""Waiting out an outage, so that a restart of the database or the API costs no finished work."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy.exc import OperationalError

from tasks.table.database import DatabaseDownError

log = logging.getLogger(__name__)

T = TypeVar("T")


class ApiDownError(Exception):
    """The API did not answer a worker."""


def patiently(step: Callable[[], T], give_up: Callable[[], bool] = lambda: False) -> T:
    pause = 0.2
    while True:
        try:
            return step()
        except (OperationalError, DatabaseDownError, ApiDownError) as error:
            if give_up():
                raise
            log.warning("Trying again in %.1f s: %s", pause, str(error).partition("\n")[0])
        time.sleep(pause)
        pause = min(2 * pause, 5)
