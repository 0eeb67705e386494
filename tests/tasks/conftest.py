from contextlib import closing

import pytest

from tasks.tracking.runs import prepare_store
from tests.support.jobs import make_backend
from tests.support.servers import Postgres


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'jobs.db'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def either_backend(tmp_path, database_url):
    """On each of the two databases."""
    with closing(make_backend(tmp_path / "home", DIMPROBE_DATABASE_URL=database_url)) as backend:
        yield backend


@pytest.fixture
def backend(tmp_path):
    (tmp_path / "data").mkdir()
    with closing(
        make_backend(tmp_path / "Application Support", DIMPROBE_DATA_DIRS=str(tmp_path / "data"))
    ) as backend:
        yield backend


@pytest.fixture
def tracked(tmp_path, tracking_uri):
    """A backend with an MLflow experiment of its own."""
    environment = {"MLFLOW_TRACKING_URI": tracking_uri, "MLFLOW_EXPERIMENT_NAME": str(tmp_path)}
    with closing(make_backend(tmp_path / "home", DIMPROBE_SWEEP_SECONDS="0.001", **environment)) as backend:
        yield backend


@pytest.fixture
def mlflow(tracked):
    return prepare_store(tracked.config)
