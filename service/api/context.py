"""What the routes of the running app share."""

from flask import current_app

from service.api.limits import Limits
from tasks.backend import Backend


def backend() -> Backend:
    return current_app.extensions["backend"]


def limits() -> Limits:
    return current_app.extensions["limits"]
