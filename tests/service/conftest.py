from itertools import count

import numpy as np
import pytest
from click.testing import CliRunner

from service.cli import main
from tests.support.api import App, serving
from tests.support.stack import tiny_request


@pytest.fixture
def make_app(tmp_path):
    apps, numbers = [], count()

    def make(**environment):
        apps.append(App(tmp_path / f"app{next(numbers)}", **environment))
        return apps[-1]

    yield make
    for app in apps:
        app.backend.close()


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def url(app):
    with serving(app.flask) as address:
        yield address


@pytest.fixture(scope="module")
def idle_app(tmp_path_factory):
    """For tables of requests that are all refused, and so change nothing."""
    app = App(tmp_path_factory.mktemp("idle"))
    yield app
    assert app.job_count() == 0
    assert app.backend.uploads.all() == []
    app.backend.close()


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """An app with a probe, `good`, and one of the same words on vectors that carry nothing, `poor`."""
    app = App(tmp_path_factory.mktemp("finished"))
    request = tiny_request(app.data)
    np.save(app.data / "noise.npy", np.random.default_rng(1).standard_normal((360, 8)).astype(np.float32))
    app.good = app.run(app.submit(**request))
    app.poor = app.run(app.submit(**{**request, "model": str(app.data / "noise.npy")}))
    with serving(app.flask) as app.url:
        yield app
    app.backend.close()


@pytest.fixture
def dimprobe():
    """Runs a command in this process. An unexpected exception is raised, not turned into a status."""
    return lambda *arguments: CliRunner().invoke(
        main, [str(each) for each in arguments], catch_exceptions=False
    )
