"""`/healthz` and `/readyz`, which need no token."""

from flask import Response
from flask_openapi3 import APIBlueprint, Tag

from service.api.context import backend
from service.api.openapi import problems, reply
from service.documents import Health, PartHealth, Readiness
from tasks.readiness import check_all


def health_blueprint() -> APIBlueprint:
    blueprint = APIBlueprint("health", __name__, abp_tags=[Tag(name="health")], abp_responses=problems(403))

    @blueprint.get("/healthz", operation_id="healthz", responses={200: Health})
    def healthz() -> Response:
        """See that the API process answers"""
        return reply(Health())

    @blueprint.get("/readyz", operation_id="readyz", responses={200: Readiness, 503: Readiness})
    def readyz() -> Response:
        """See whether a job would run now, and what is down"""
        checks = {check.name: PartHealth(ok=check.ok, detail=check.detail) for check in check_all(backend())}
        down = [name for name, check in checks.items() if not check.ok]
        return reply(Readiness(ready=not down, down=down, checks=checks), 503 if down else 200)

    return blueprint
