"""The Flask app."""

import logging
import time
from importlib.metadata import version

from flask import Flask, Response, g, request
from flask_openapi3 import Info, OpenAPI

from service.api.access import control_access
from service.api.exchange import exchange_blueprint
from service.api.health import health_blueprint
from service.api.limits import Limits
from service.api.openapi import SECURITY_SCHEMES, docs_blueprint
from service.api.probes import probes_blueprint, studies_blueprint
from service.api.problems import answer_errors_with_problems, invalid_parameter
from service.api.status import any_job_blueprint
from service.api.taggers import evaluations_blueprint, taggers_blueprint, taggings_blueprint
from service.api.treebanks import treebanks_blueprint
from service.documents import Problem
from tasks.backend import Backend

log = logging.getLogger(__name__)


def create_app(backend: Backend, limits: Limits) -> Flask:
    app = OpenAPI(
        __name__,
        info=Info(
            title="dimprobe",
            version=version("dimprobe"),
            description="Find the dimensions of a language model that encode Tense, Case or Gender.",
        ),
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
    for make_blueprint in (
        probes_blueprint,
        studies_blueprint,
        taggers_blueprint,
        evaluations_blueprint,
        taggings_blueprint,
        treebanks_blueprint,
        any_job_blueprint,
        health_blueprint,
    ):
        app.register_api(make_blueprint())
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
            about = {"job_id": g.job_id} if "job_id" in g else {}
            log.info(
                "%s %s",
                request.method,
                request.path,
                extra={**fields, **about, "client": request.remote_addr},
            )
        return response
