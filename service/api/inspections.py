"""`/inspections`: what a dataset offers to probe, answered at once and so only for small ones."""

import threading
from dataclasses import replace

from flask import Response
from flask_openapi3 import APIBlueprint

from probing.data.folders import Files
from probing.data.inspection import Inspection, inspect_dataset
from probing.data.sources import find_files, paths_of, pending_download
from probing.data.tables.formats import unpacked_size
from probing.errors import DimprobeError
from probing.operations.corpus import dataset_of, eligibility_of
from probing.schema.fields import Input, parse_settings
from probing.schema.probe_request import CorpusSettings
from service.api.limits import read_json
from service.api.problems import Refusal
from service.api.routing import api_blueprint, backend, json_body, json_content, limits, problems, reply
from tasks.storage.inputs import confined
from tasks.storage.uploads import is_upload_id

_PATIENCE_SECONDS = 2


def inspections_blueprint() -> APIBlueprint:
    blueprint = api_blueprint("/inspections", "What a dataset offers to probe, before any work is queued.")
    answer = json_content(blueprint, Inspection, "serialization")
    # One at a time, so that the other threads stay free for the other routes.
    turn = threading.Lock()

    @blueprint.post(
        "",
        responses={200: {"content": answer}, **problems(400, 413, 415, 429)},
        openapi_extensions=json_body(blueprint, CorpusSettings, {"dataset": "sample"}),
    )
    def inspect() -> Response:
        """Inspect a dataset
        Its splits, attributes and values, and which of them a probe would keep. Nothing is stored.
        """
        request = parse_settings(CorpusSettings, read_json())
        located = request.with_inputs(_locate)
        if not turn.acquire(timeout=_PATIENCE_SECONDS):
            raise Refusal(429, "Another dataset is being inspected. Try again in a moment.")
        try:
            dataset = dataset_of(located, _small_files(located))
            if is_upload_id(request.dataset):
                dataset = replace(dataset, name=backend().uploads.get(request.dataset).name)
            return reply(inspect_dataset(dataset, eligibility_of(request)))
        finally:
            turn.release()

    return blueprint


def _locate(named: Input) -> str:
    backend().check_reference(named)
    if is_upload_id(named.text):
        return str(backend().uploads.path(named.text))
    return confined(named, backend().config.data_dirs)


def _small_files(request: CorpusSettings) -> Files:
    elsewhere = "Run `dimprobe inspect` on your own machine"
    if pending_download(request.dataset):
        raise DimprobeError(
            f"This server has not downloaded {request.dataset}, and downloads only for a job. {elsewhere}.",
            field="dataset",
        )
    files = find_files(request.dataset, request.dev_file, request.test_file)
    megabytes = limits().max_inspect_mb
    if sum(unpacked_size(path, megabytes * 10**6) for path in paths_of(files)) > megabytes * 10**6:
        raise Refusal(
            413,
            f"This route reads at most {megabytes} MB, unpacked. {elsewhere}, or raise DIMPROBE_MAX_INSPECT_MB "
            "on the server.",
            field="dataset",
        )
    return files
