"""What every route shares: who may call it, how much it may be asked, its errors and its OpenAPI description."""

import hashlib
import hmac
import json
import logging
from collections import Counter
from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import unquote

from flask import Flask, Response, current_app, request
from flask_openapi3 import APIBlueprint, Tag
from itsdangerous import TimestampSigner
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator
from pydantic.json_schema import JsonSchemaMode
from pydantic_settings import NoDecode
from sqlalchemy.exc import OperationalError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from probing.errors import REPLACED, DimprobeError
from probing.io.disk import Variables
from probing.schema.fields import Input, Name, Role, in_field_names
from service.documents import API_PREFIX, Deletion, Problem
from tasks.job import LeaseLostError, NotFoundError, QueueFullError, WrongStateError, is_disk_full
from tasks.kinds import KINDS
from tasks.queue.backend import Backend
from tasks.stores import delete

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
    # A browser that followed a link gets plain words.
    if request.accept_mimetypes["text/html"] > request.accept_mimetypes[MEDIA_TYPE]:
        response = Response(detail, status, mimetype="text/plain")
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


def in_api_words(message: str, kind: str | None = None) -> str:
    """Options are spelt as the fields of this kind of job, or of the one whose route was called, or else of any."""
    path = request.path.removeprefix(API_PREFIX)
    own = [each for each in KINDS.values() if each.name == kind or (not kind and path == each.route)]
    return in_field_names(message, *(each.settings_model for each in (*own, *KINDS.values())))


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


_OPEN_BLUEPRINTS = ("health", "docs")
LINK_SECONDS = 600


def control_access(app: Flask, token: str) -> None:
    app.extensions["token"] = token

    @app.before_request
    def admit() -> None:
        if request.blueprint not in _OPEN_BLUEPRINTS and not _is_signed(token):
            _require_token(token)

    @app.after_request
    def restrain_browsers(response: Response) -> Response:
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers.setdefault("Content-Security-Policy", "default-src 'none'; frame-ancestors 'none'")
        return response


def signed(address: str) -> str:
    """A link that a browser can open, though it cannot send the token. It is good for this path alone."""
    path = unquote(address).removeprefix(request.script_root)
    return f"{address}?signature={_signer(current_app.extensions['token'], path).sign('').decode()}"


def _signer(token: str, path: str) -> TimestampSigner:
    return TimestampSigner(token, salt=path, key_derivation="hmac", digest_method=hashlib.sha256)


def _is_signed(token: str) -> bool:
    if request.method not in ("GET", "HEAD") or "signature" not in request.args:
        return False
    if not _signer(token, request.path).validate(request.args["signature"], max_age=LINK_SECONDS):
        detail = (
            f"This link has expired, as each does after {LINK_SECONDS // 60} minutes, or it is wrong. "
            "The job's status has a new one."
        )
        raise Refusal(401, detail, field="signature")
    return True


def _require_token(token: str) -> None:
    scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(offered.strip().encode(), token.encode()):
        detail = (
            "This server needs its token, which `dimprobe secrets` prints for the user who runs it. "
            "Set DIMPROBE_TOKEN, or send 'Authorization: Bearer TOKEN'."
        )
        raise Refusal(401, detail, field="Authorization")


MAX_BODY_BYTES = 10**6
MAX_JSON_DEPTH = 16
MAX_UPLOAD_FILES = 500


class Limits(Variables):
    max_upload_mb: PositiveInt = 1000
    max_unpacked_mb: PositiveInt = 2000
    max_inspect_mb: PositiveInt = 32
    allowed_models: Annotated[tuple[str, ...], NoDecode] = ()
    """Names or shell patterns. Empty allows every model."""

    @field_validator("allowed_models", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        return list(filter(None, map(str.strip, given.split(",")))) if isinstance(given, str) else given

    def check_model(self, named: Input) -> None:
        if named.role not in (Role.MODEL, Role.SAE) or not self.allowed_models:
            return
        model = named.text
        matches = any(fnmatchcase(model, pattern) for pattern in self.allowed_models)
        # A pattern's `*` would match a way back out of the folder that it names.
        if not matches or ".." in model.split("/"):
            raise DimprobeError(
                f"This server does not allow the model {model!r}. It allows: {', '.join(self.allowed_models)}.",
                field=named.field,
            )


def read_json() -> Any:
    if not request.is_json:
        raise Refusal(415, "Send JSON, with 'Content-Type: application/json'.", field="Content-Type")
    too_large = Refusal(413, f"A request holds at most {MAX_BODY_BYTES:,} bytes. Upload data to /datasets.")
    # One byte more, since a body of no stated length is cut at the limit and not refused.
    request.max_content_length = MAX_BODY_BYTES + 1
    try:
        body = request.get_data()
    except RequestEntityTooLarge:
        raise too_large from None
    if len(body) > MAX_BODY_BYTES:
        raise too_large
    too_deep = DimprobeError(f"The JSON is more than {MAX_JSON_DEPTH} levels deep. No request needs that.")
    try:
        document = json.loads(body, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except DimprobeError:
        raise
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from None
    if _is_too_deep(document):
        raise too_deep
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise DimprobeError(f"{name}: given twice. Give it once.", field=name)
    return members


def _is_too_deep(value: Any, levels_left: int = MAX_JSON_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels_left == 0 or any(_is_too_deep(child, levels_left - 1) for child in children)


SECURITY_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer", "description": "`dimprobe secrets` prints it."}
}

_PROBLEMS = {
    400: "The body cannot be read.",
    401: "The token is missing or wrong.",
    404: "There is no such thing.",
    409: "The job's state does not allow this.",
    413: "The request is too large.",
    415: "The body is not JSON.",
    422: "A field or a parameter is wrong. `field` names it.",
    429: "The queue is full, or the server busy. Try again after `Retry-After` seconds.",
    503: "The job table's database does not answer.",
    507: "The server's disk is full.",
}


class Parameters(BaseModel):
    """The base of query parameters. A misspelt filter is refused, since ignoring it would list the wrong things."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Paging(Parameters):
    limit: int = Field(50, ge=1, le=200)
    cursor: Name | None = None
    """`next_cursor` of the page before."""


class IdPath(Parameters):
    id: str


class DryRun(Parameters):
    dry_run: bool = False
    """Only say what would be deleted."""


def backend() -> Backend:
    return current_app.extensions["backend"]


def limits() -> Limits:
    return current_app.extensions["limits"]


def api_blueprint(route: str, description: str) -> APIBlueprint:
    """A blueprint for one resource, such as `/probes`, behind the token."""
    name = route.strip("/").replace("/", "_")
    return APIBlueprint(
        name,
        __name__,
        url_prefix=API_PREFIX + route,
        abp_tags=[Tag(name=route, description=description)],
        abp_security=[{"token": []}],
        abp_responses=problems(401, 422, 503),
        operation_id_callback=lambda *, name, bp_name, **_: f"{bp_name}_{name}",
    )


def problems(*statuses: int) -> dict[int, Any]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _PROBLEMS[status], "content": content} for status in statuses}


def json_content(blueprint: APIBlueprint, model: type[BaseModel], mode: JsonSchemaMode) -> dict[str, Any]:
    """Document a body that a route reads or writes by itself. A model has one schema for each mode."""
    suffix = "Request" if mode == "validation" else ""
    schema = model.model_json_schema(mode=mode, ref_template=f"#/components/schemas/{{model}}{suffix}")
    named = {**schema.pop("$defs", {}), model.__name__: schema}
    blueprint.components_schemas.update({name + suffix: part for name, part in named.items()})
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}{suffix}"}}}


def json_body(blueprint: APIBlueprint, model: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    """A route's `openapi_extensions`."""
    content = json_content(blueprint, model, "validation")
    content["application/json"]["example"] = example
    return {"requestBody": {"required": True, "content": content}}


def reply(document: BaseModel, status: int = 200) -> Response:
    return Response(document.model_dump_json(), status, mimetype="application/json")


def deleting(ids: list[str], days: float | None = None, *, dry_run: bool) -> Response:
    deleted, kept = delete(backend(), ids, days, dry_run=dry_run)
    return reply(Deletion(dry_run=dry_run, deleted=deleted, kept=kept))
