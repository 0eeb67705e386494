"""The real app in the test's own process, with no worker: a test decides when a job runs."""

import threading
from contextlib import contextmanager

from werkzeug.serving import make_server

from probing.progress import no_progress
from service.api.app import create_app
from service.api.routing import Limits
from tasks.config import Config
from tasks.queue.backend import Backend
from tasks.storage.artifacts import staging
from tasks.worker.workspace import Workspace
from tests.support.jobs import read_from
from tests.support.secrets import TOKEN


class App:
    """Requests may name paths under `data`."""

    def __init__(self, folder, **environment):
        self.data = folder / "data"
        self.data.mkdir(parents=True)
        self.home = folder / "home"
        environment = {
            "DIMPROBE_HOME": str(self.home),
            "DIMPROBE_DATA_DIRS": str(self.data),
            "DIMPROBE_TOKEN": TOKEN,
            **environment,
        }
        self.backend = Backend(read_from(Config, environment))
        self.flask = create_app(self.backend, read_from(Limits, environment))
        self.http, self.stranger = self.flask.test_client(), self.flask.test_client()
        self.http.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {environment['DIMPROBE_TOKEN']}"

    def get(self, route, **options):
        return self.http.get(f"/api/v1{route}", **options)

    def post(self, route, json=None, **options):
        return self.http.post(f"/api/v1{route}", **({} if json is None else {"json": json}), **options)

    def submit(self, route="/probes", **request):
        response = self.post(route, request or {"dataset": "sample"})
        assert response.status_code == 202, response.text
        return response.json["id"]

    def run(self, job_id):
        """Do a worker's part, with the real pipeline."""

        job, lease = self.backend.leases.claim(job_id, "test")
        with staging(self.backend.scratch) as scratch:
            outcome = Workspace(self.backend, job, lease, scratch, no_progress).run()
        self.backend.leases.succeed(lease, outcome)
        return job_id

    def fail(self, job_id, message, field=None):
        self.backend.leases.fail(self.backend.leases.claim(job_id, "test")[1], message, field)

    def job_count(self):
        return len(self.backend.jobs.page(limit=1000).jobs)


@contextmanager
def serving(wsgi_app):
    """The address at which a thread serves this app."""
    server = make_server("127.0.0.1", 0, wsgi_app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02})
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


def assert_problem(response, status, *words, field=None):
    assert (response.status_code, response.mimetype) == (status, "application/problem+json"), response.text
    assert (response.json["status"], response.json["field"]) == (status, field), response.text
    for word in words:
        assert word in response.json["detail"]
