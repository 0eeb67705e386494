"""`/deletions`: several jobs and uploads at once, by id or by age."""

from flask import Response
from flask_openapi3 import APIBlueprint

from probing.schema.fields import parse_settings
from service.api.limits import read_json
from service.api.routing import api_blueprint, backend, json_body, problems, reply
from service.documents import Deletion, DeletionRequest
from tasks.deletion import delete


def deletions_blueprint() -> APIBlueprint:
    blueprint = api_blueprint("/deletions", "Several jobs and uploads at once, by id or by age.")

    @blueprint.post(
        "",
        responses={200: Deletion, **problems(400, 404, 409, 413, 415)},
        openapi_extensions=json_body(blueprint, DeletionRequest, {"older_than_days": 365, "dry_run": True}),
    )
    def remove() -> Response:
        """Delete jobs and uploads, with their files and their MLflow runs"""
        request = parse_settings(DeletionRequest, read_json())
        return deleting(request.ids, request.older_than_days, dry_run=request.dry_run)

    return blueprint


def deleting(ids: list[str], days: float | None = None, *, dry_run: bool) -> Response:
    deleted, kept = delete(backend(), ids, days, dry_run=dry_run)
    return reply(Deletion(dry_run=dry_run, deleted=deleted, kept=kept))
