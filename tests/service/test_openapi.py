"""schemathesis against the OpenAPI document. No worker runs, so no generated name is ever fetched."""

import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.api import App, serving
from tests.support.secrets import BEARER
from tests.support.stack import tiny_request

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    """An app with an upload, and with a probe and a study that have succeeded."""
    app = App(tmp_path_factory.mktemp("openapi"), DIMPROBE_LEASE_SECONDS="3600")
    request = tiny_request(app.data)
    study = app.submit(
        "/studies", datasets=[request.pop("dataset")], models=[request.pop("model")], **request
    )
    [probe] = app.backend.jobs.members(study)
    app.run(probe.id)
    app.backend.leases.follow_members()
    app.run(study)
    upload = app.post("/datasets", data={"files": (io.BytesIO(b"x"), "x.conllu")}).json["id"]
    app.ids = {"probes": probe.id, "studies": study, "jobs": study, "datasets": upload}
    with serving(app.flask) as app.url:
        yield app
    app.backend.close()


def test_generated_requests_get_documented_answers(stocked, tmp_path):
    # /readyz rightly answers 503 with no worker.
    stocked.backend.roster.sign_in("listed, but takes no job", ["cpu"])
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{stocked.url}/openapi.json"]
    command += ["--checks", ",".join(check.__name__ for check in CHECKS), "--phases", "examples,fuzzing"]
    command += ["--max-examples", "5", "--generation-deterministic", "--suppress-health-check", "all"]
    # The next test needs the jobs.
    command += ["--exclude-path", "/api/v1/deletions", "--exclude-method", "DELETE"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 150


def test_answers_about_real_jobs_are_as_documented(stocked):
    """Generated ids seldom name a finished job."""
    document = schemathesis.openapi.from_url(f"{stocked.url}/openapi.json")
    answered = 0
    for path, methods in document.raw_schema["paths"].items():
        resource = path.partition("/{id}")[0].removeprefix("/api/v1/")
        if "get" in methods and "{id}" in path and not path.endswith("/changes") and resource in stocked.ids:
            names = {"name": "report.html"} if "{name}" in path else {}
            case = document[path]["GET"].Case(path_parameters={"id": stocked.ids[resource], **names})
            assert case.call_and_validate(checks=CHECKS, headers=BEARER).status_code == 200
            answered += 1
    assert answered == 10
