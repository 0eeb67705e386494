"""The Flask app's factory, with its OpenAPI document and Swagger UI's page."""

import logging
import time
from importlib import resources
from importlib.metadata import version
from typing import Any

from flask import (
    Blueprint,
    Flask,
    Response,
    current_app,
    g,
    redirect,
    render_template,
    request,
    send_from_directory,
)
from flask_openapi3 import Info, OpenAPI

from service.api.access import control_access
from service.api.datasets import uploads_blueprint
from service.api.exchange import exchange_blueprint
from service.api.health import health_blueprint
from service.api.inspections import inspections_blueprint
from service.api.jobs import any_job_blueprint, deletions_blueprint, job_blueprint
from service.api.limits import Limits
from service.api.problems import answer_errors_with_problems, invalid_parameter
from service.api.routing import SECURITY_SCHEMES
from service.documents import Problem
from tasks.kinds import KINDS
from tasks.queue.backend import Backend

_PURPOSE = "Find which dimensions of a language model encode a label, and whether the model uses them."
# Swagger UI styles its elements inline, draws its icons from data: URLs, and shows a picture from a blob.
_DOCS_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
)

log = logging.getLogger(__name__)


def create_app(backend: Backend, limits: Limits) -> Flask:
    app = OpenAPI(
        __name__,
        info=Info(title="dimprobe", version=version("dimprobe"), description=_PURPOSE),
        security_schemes=SECURITY_SCHEMES,
        validation_error_model=Problem,
        validation_error_callback=invalid_parameter,
        doc_ui=False,
        static_folder=None,
    )
    app.extensions.update(backend=backend, limits=limits)
    app.json.sort_keys = False
    app.url_map.merge_slashes = False
    _log_requests(app)
    control_access(app, backend.config.token)
    answer_errors_with_problems(app)
    for blueprint in (
        *map(job_blueprint, KINDS.values()),
        uploads_blueprint("/datasets", "Your own datasets, and files of vectors or text."),
        inspections_blueprint(),
        any_job_blueprint(),
        deletions_blueprint(),
        health_blueprint(),
    ):
        app.register_api(blueprint)
    app.register_blueprint(_docs_blueprint())
    app.register_blueprint(exchange_blueprint())
    return app


def _log_requests(app: Flask) -> None:
    @app.before_request
    def start_clock() -> None:
        g.started = time.monotonic()

    @app.after_request
    def log_request(response: Response) -> Response:
        # Clients poll, and health checks repeat: successful reads would bury everything else.
        if request.method != "GET" or (response.status_code >= 400 and request.path != "/readyz"):
            fields = {"status": response.status_code, "seconds": round(time.monotonic() - g.started, 3)}
            fields |= {"job_id": g.job_id} if "job_id" in g else {}
            log.info("%s %s", request.method, request.path, extra={**fields, "client": request.remote_addr})
        return response


def _docs_blueprint() -> Blueprint:
    blueprint = Blueprint("docs", __name__, static_folder="static", template_folder="templates")

    @blueprint.get("/openapi.json")
    def document() -> dict[str, Any]:
        app: OpenAPI = current_app
        return app.api_doc

    blueprint.add_url_rule("/", "front_door", lambda: redirect("docs"))

    @blueprint.get("/docs")
    def page() -> tuple[str, dict[str, str]]:
        return render_template("docs.html"), {"Content-Security-Policy": _DOCS_POLICY}

    @blueprint.get("/docs/<path:name>")
    def swagger_file(name: str) -> Response:
        return send_from_directory(str(resources.files("flask_openapi3_swagger") / "templates/swagger"), name)

    return blueprint
