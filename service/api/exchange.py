"""How a worker that has no disk in common with the API gets its inputs and hands in its files."""

from flask import Blueprint, Response, g, request, send_file

from service.api.context import backend
from tasks.exchange import LEASE_HEADER, pack_input, receive_files


def exchange_blueprint() -> Blueprint:
    """Not public, and open only to the holder of a job's lease."""
    blueprint = Blueprint("exchange", __name__, url_prefix="/internal/jobs/<job_id>")

    @blueprint.get("/inputs/<reference>")
    def send_input(job_id: str, reference: str) -> Response:
        return send_file(pack_input(backend(), job_id, _lease(job_id), reference), mimetype="application/zip")

    @blueprint.put("/files")
    def take_files(job_id: str) -> Response:
        receive_files(backend(), job_id, _lease(job_id), request.stream)
        return Response(status=204)

    return blueprint


def _lease(job_id: str) -> str:
    g.job_id = job_id
    return request.headers.get(LEASE_HEADER, "")
