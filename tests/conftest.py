"""Fixtures for every test: the outside data, and folders that keep tests away from the user's own."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.requirements import missing
from tests.support.secrets import SECRETS
from tests.support.servers import free_port

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


# `make test-fast` takes these folders, less the tests that are marked slow or use a slow fixture.
FAST_FOLDERS = {"data", "probe", "stats", "report", "tagger", "queue", "storage", "table"}
SLOW_FIXTURES = {"test_data", "postgres", "redis", "tracking_uri", "finished", "tiny_bert", "frozen", "tab"}


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """One vector cache for the whole run. DIMPROBE_TEST_CACHE keeps it between runs."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith(("DIMPROBE_", "MLFLOW_")) and not name.startswith("DIMPROBE_TEST_"):
                patch.delenv(name)
        patch.setenv("DIMPROBE_HOME", str(tmp_path_factory.mktemp("home")))
        for name, secret in SECRETS.items():
            patch.setenv(name, secret)
        # Never a service that happens to be running here.
        patch.setattr("service.client.connection.DEFAULT_URL", f"http://127.0.0.1:{free_port()}")
        base = tmp_path_factory.getbasetemp()
        common = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
        patch.setenv("DIMPROBE_CACHE", os.environ.get("DIMPROBE_TEST_CACHE") or str(common / "vector-cache"))
        yield


@pytest.fixture(scope="session")
def test_data():
    """The folder with `ud/`, `conllu-cases/` and `expected/`."""
    folder = os.environ.get("DIMPROBE_TEST_DATA")
    if not folder or not Path(folder, "ud").is_dir():
        missing("the treebanks: set DIMPROBE_TEST_DATA to their folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def lithuanian(test_data):
    return test_data / "ud/r2.1/UD_Lithuanian"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # Tests that share a costly fixture stay in one process.
        group = "served" if "served" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        on_postgres = "postgresql" in getattr(getattr(item, "callspec", None), "params", {}).values()
        if (
            item.path.parent.name not in FAST_FOLDERS
            or on_postgres
            or SLOW_FIXTURES.intersection(item.fixturenames)
        ):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def tracking_uri(tmp_path_factory):
    """One store for every test, since making it takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
