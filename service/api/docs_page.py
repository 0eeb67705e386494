"""The OpenAPI document, and Swagger UI's page for it."""

from importlib import resources
from typing import Any

from flask import Blueprint, Response, current_app, redirect, render_template, send_from_directory
from flask_openapi3 import OpenAPI

# Swagger UI styles its elements inline, draws its icons from data: URLs, and shows a picture from a blob.
_DOCS_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
)


def docs_blueprint() -> Blueprint:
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
