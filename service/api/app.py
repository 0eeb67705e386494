"""The Flask app's factory."""

import logging
import time
from importlib.metadata import version

from flask import Flask, Response, g, request
from flask_openapi3 import APIBlueprint, Info, OpenAPI, Tag

from service.api.access import control_access
from service.api.datasets import uploads_blueprint
from service.api.deletions import deletions_blueprint
from service.api.docs_page import docs_blueprint
from service.api.exchange import exchange_blueprint
from service.api.inspections import inspections_blueprint
from service.api.jobs import any_job_blueprint, job_blueprint
from service.api.limits import Limits
from service.api.problems import answer_errors_with_problems, invalid_parameter
from service.api.routing import SECURITY_SCHEMES, backend, problems, reply
from service.documents import Health, PartHealth, Problem, Readiness
from tasks.kinds.registry import KINDS
from tasks.queue.backend import Backend
from tasks.queue.readiness import check_all

_PURPOSE = "Find which dimensions of a language model encode a label, and whether the model uses them."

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
        uploads_blueprint("/treebanks", "Another name for /datasets."),
        inspections_blueprint(),
        any_job_blueprint(),
        deletions_blueprint(),
        _health_blueprint(),
    ):
        app.register_api(blueprint)
    app.register_blueprint(docs_blueprint())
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


def _health_blueprint() -> APIBlueprint:
    """These need no token."""
    blueprint = APIBlueprint("health", __name__, abp_tags=[Tag(name="health")], abp_responses=problems(403))

    @blueprint.get("/healthz", operation_id="healthz", responses={200: Health})
    def healthz() -> Response:
        """See that the API process answers"""
        return reply(Health())

    @blueprint.get("/readyz", operation_id="readyz", responses={200: Readiness, 503: Readiness})
    def readyz() -> Response:
        """See whether a job would run now, and what is down"""
        found = check_all(backend())
        checks = {name: PartHealth(ok=ok, detail=detail) for name, (ok, detail) in found.items()}
        down = [name for name, check in checks.items() if not check.ok]
        return reply(Readiness(ready=not down, down=down, checks=checks), 503 if down else 200)

    return blueprint
