"""The Flask app's factory, with its health checks, its OpenAPI document and Swagger UI's page."""

import logging
import time
from importlib import resources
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
from flask_openapi3 import APIBlueprint, Info, OpenAPI, Tag
from sqlalchemy.exc import DBAPIError

from probing import __version__
from service.api import routing
from service.api.datasets import inspections_blueprint, uploads_blueprint
from service.api.jobs import any_job_blueprint, deletions_blueprint, exchange_blueprint, job_blueprint
from service.api.routing import (
    SECURITY_SCHEMES,
    Limits,
    answer_errors_with_problems,
    control_access,
    invalid_parameter,
    reply,
)
from service.documents import Health, PartHealth, Problem, Readiness
from tasks.kinds import KINDS
from tasks.queue.backend import NO_WORKER, Backend
from tasks.queue.broker import BrokerDownError
from tasks.table.database import reason
from tasks.tracking.runs import server_answers

log = logging.getLogger(__name__)


def check_all(backend: Backend) -> dict[str, tuple[bool, str]]:
    """For each part, whether it is well, and a detail. None holds an address or a password: anyone may ask."""
    checks = {"database": _database, "broker": _broker, "mlflow": _mlflow, "workers": _workers}
    found = {}
    for name, check in checks.items():
        try:
            found[name] = check(backend)
        except DBAPIError as error:
            log.warning("The job database does not answer: %s", reason(error))
            found[name] = False, "The job database does not answer."
    return found


def _database(backend: Backend) -> tuple[bool, str]:
    return True, f"{backend.jobs.queue_length()} queued."


def _broker(backend: Backend) -> tuple[bool, str]:
    name = "Redis" if backend.config.broker_url else "The SQLite queue"
    try:
        backend.dispatcher.depth()
    except BrokerDownError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return False, "Redis's certificate is not trusted. Add ?ssl_ca_certs=FILE to DIMPROBE_BROKER_URL."
        return False, f"{name} does not answer. Jobs are accepted, and start when it is back."
    return True, f"{name} answers."


def _mlflow(backend: Backend) -> tuple[bool, str]:
    config = backend.config
    if config.tracks_on_server and not server_answers(config):
        return False, "MLflow does not answer. Results are kept, and logged when it is back."
    waiting, error = backend.outbox.backlog()
    if error:
        return False, f"Logging to MLflow fails, with {waiting} waiting. See the API's log."
    return True, f"{waiting} waiting to be logged."


def _workers(backend: Backend) -> tuple[bool, str]:
    alive = backend.roster.alive()
    if not alive:
        return False, NO_WORKER
    return True, f"{len(alive)} running, on {' and '.join(sorted(backend.roster.served_queues()))}."


def health_blueprint() -> APIBlueprint:
    """The health routes need no token."""
    blueprint = APIBlueprint("health", __name__, abp_tags=[Tag(name="health")])

    @blueprint.get("/healthz", operation_id="healthz", responses={200: Health})
    def healthz() -> Response:
        """See that the API process answers"""
        return reply(Health())

    @blueprint.get("/readyz", operation_id="readyz", responses={200: Readiness, 503: Readiness})
    def readyz() -> Response:
        """See whether a job would run now, and what is down"""
        found = check_all(routing.backend())
        checks = {name: PartHealth(ok=ok, detail=detail) for name, (ok, detail) in found.items()}
        down = [name for name, check in checks.items() if not check.ok]
        return reply(Readiness(ready=not down, down=down, checks=checks), 503 if down else 200)

    return blueprint


_PURPOSE = "Find which dimensions of a language model encode a label, and whether the model uses them."
# Swagger UI styles its elements inline, draws its icons from data: URLs, and shows a picture from a blob.
_DOCS_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
)


def create_app(backend: Backend, limits: Limits) -> Flask:
    app = OpenAPI(
        __name__,
        info=Info(title="dimprobe", version=__version__, description=_PURPOSE),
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
    control_access(app, str(backend.config.with_secrets().token))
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
