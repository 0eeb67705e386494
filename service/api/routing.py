"""What the routes share: the running app's parts, and pieces of the OpenAPI document, which is served here."""

from importlib import resources
from typing import Any

from flask import Blueprint, Response, current_app, render_template, send_from_directory
from flask_openapi3 import APIBlueprint, OpenAPI, Tag
from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import JsonSchemaMode

from probing.schema.fields import Name
from service.api.limits import Limits
from service.api.problems import MEDIA_TYPE
from service.documents import API_PREFIX
from tasks.queue.backend import Backend

SECURITY_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer", "description": "DIMPROBE_TOKEN, if it is set."}
}
BINARY = {"schema": {"type": "string", "format": "binary"}}

_PROBLEMS = {
    400: "The body cannot be read.",
    401: "The token is missing or wrong.",
    403: "No token is set, and the request came from another machine or site.",
    404: "There is no such thing.",
    409: "The job's state does not allow this.",
    413: "The request is too large.",
    415: "The body is not JSON.",
    422: "A field or a parameter is wrong. `field` names it.",
    429: "The queue is full. Try again after `Retry-After` seconds.",
    503: "The job table's database does not answer.",
    507: "The server's disk is full.",
}
# Swagger UI styles its elements inline, draws its icons from data: URLs, and shows a picture from a blob.
_DOCS_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
)


class Parameters(BaseModel):
    """A misspelt filter is refused: ignoring it would list the wrong things."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Paging(Parameters):
    limit: int = Field(50, ge=1, le=200)
    cursor: Name | None = None
    """`next_cursor` of the page before."""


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
        # The empty alternative says that a server may have no token.
        abp_security=[{"token": []}, {}],
        abp_responses=problems(401, 403, 422, 503),
        operation_id_callback=lambda *, name, bp_name, **_: f"{bp_name}_{name}",
    )


def problems(*statuses: int) -> dict[int, Any]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _PROBLEMS[status], "content": content} for status in statuses}


def json_content(blueprint: APIBlueprint, model: type[BaseModel], mode: JsonSchemaMode) -> dict[str, Any]:
    """For a body that a route reads or writes by itself. A model's two modes differ, so their names do too."""
    suffix = "Request" if mode == "validation" else ""
    schema = model.model_json_schema(mode=mode, ref_template=f"#/components/schemas/{{model}}{suffix}")
    named = {**schema.pop("$defs", {}), model.__name__: schema}
    blueprint.components_schemas.update({name + suffix: part for name, part in named.items()})
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}{suffix}"}}}


def reply(document: BaseModel, status: int = 200) -> Response:
    return Response(document.model_dump_json(), status, mimetype="application/json")


def docs_blueprint() -> Blueprint:
    blueprint = Blueprint("docs", __name__, static_folder="static", template_folder="templates")

    @blueprint.get("/openapi.json")
    def document() -> dict[str, Any]:
        app: OpenAPI = current_app
        return app.api_doc

    @blueprint.get("/")
    def front_door() -> tuple[str, int, dict[str, str]]:
        return "", 302, {"Location": "docs"}

    @blueprint.get("/docs")
    def page() -> tuple[str, dict[str, str]]:
        return render_template("docs.html"), {"Content-Security-Policy": _DOCS_POLICY}

    @blueprint.get("/docs/<path:name>")
    def swagger_file(name: str) -> Response:
        return send_from_directory(str(resources.files("flask_openapi3_swagger") / "templates/swagger"), name)

    return blueprint
