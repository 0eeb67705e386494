"""Every error leaves the API as an RFC 9457 problem document."""

import logging
from http import HTTPStatus

from flask import Flask, Response, request
from pydantic import ValidationError
from sqlalchemy.exc import OperationalError
from werkzeug.exceptions import HTTPException

from probing.errors import REPLACED, DimprobeError
from probing.schema.fields import in_field_names
from probing.schema.probe_request import ProbeSettings
from service.documents import Problem
from tasks.job import LeaseLostError, NotFoundError, QueueFullError, WrongStateError, is_disk_full
from tasks.kinds import KINDS

MEDIA_TYPE = "application/problem+json"
_RETRY_SECONDS = "5"
_DISK_FULL = "The server's disk is full, and nothing was stored. Free some space, as with `dimprobe delete`."
_STATUSES = {NotFoundError: 404, WrongStateError: 409, LeaseLostError: 409, QueueFullError: 429}

log = logging.getLogger(__name__)


class Refusal(DimprobeError):  # noqa: N818
    """An error with an HTTP status of its own."""

    def __init__(self, status: int, message: str, *, field: str | None = None) -> None:
        super().__init__(message, field=field)
        self.status = status


def problem(status: int, detail: str, field: str | None = None) -> Response:
    detail, field = _encodable(detail), field and _encodable(field)
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, field=field)
    response = Response(document.model_dump_json(), status, mimetype=MEDIA_TYPE)
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        response.headers["Retry-After"] = _RETRY_SECONDS
    return response


def _encodable(text: str) -> str:
    """A lone surrogate in a request is legal JSON, but cannot be echoed as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def invalid_parameter(error: ValidationError) -> Response:
    """The answer to a query, header or form that does not fit its model."""
    fault = error.errors()[0]
    field = str(fault["loc"][0]) if fault["loc"] else None
    if field in REPLACED:
        return problem(422, f"The parameter {field} was removed. Use {REPLACED[field]}.", field)
    return problem(422, f"{field}: {fault['msg']}.", field)


def in_api_words(message: str) -> str:
    return in_field_names(message, ProbeSettings, *(kind.settings_model for kind in KINDS.values()))


def answer_errors_with_problems(app: Flask) -> None:
    @app.errorhandler(HTTPException)
    def from_flask(error: HTTPException) -> Response:
        if "/treebanks/" in f"{request.path}/" and error.code == 404:
            return problem(404, "The route /treebanks was removed. Use /datasets.")
        response = problem(error.code or 500, error.description or error.name)
        response.headers.extend((name, value) for name, value in error.get_headers() if name == "Allow")
        return response

    @app.errorhandler(Exception)
    def from_us(error: Exception) -> Response:
        if is_disk_full(error):
            log.error("The disk is full")
            return problem(507, _DISK_FULL)
        if isinstance(error, DimprobeError):
            status = error.status if isinstance(error, Refusal) else _STATUSES.get(type(error), 422)
            return problem(status, in_api_words(str(error)), error.field)
        if isinstance(error, OperationalError):
            log.error("The job table does not answer: %s", error.orig)
            return problem(503, "The job table's database does not answer. Try again shortly.")
        log.exception("%s %s failed", request.method, request.path)
        return problem(500, "The server met an error of its own. Its log has the details.")
