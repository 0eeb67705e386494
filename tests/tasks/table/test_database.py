from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, Table, insert, text

from probing.errors import DimprobeError
from tasks.table.database import REVISION, metadata, open_database, outcomes
from tasks.table.job_store import JobStore
from tests.support.servers import free_port


def test_simultaneous_first_starts_migrate_once_to_the_declared_schema(database_url):
    with ThreadPoolExecutor(4) as pool:
        engines = list(pool.map(open_database, [database_url] * 4))
    with engines[0].connect() as connection:
        assert connection.scalars(text("SELECT version_num FROM dimprobe_version")).all() == [REVISION]
        context = MigrationContext.configure(connection, opts={"version_table": "dimprobe_version"})
        assert compare_metadata(context, metadata) == []
    for engine in engines:
        engine.dispose()


def test_rows_of_the_first_format_are_brought_up_to_date(database_url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _, upgrade=command.upgrade: upgrade(config, "0001"))
        engine = open_database(database_url)
    numbers = dict.fromkeys(["time_limit", "done", "total", "attempts", "created_at"], 1)
    row = {
        "id": "a" * 32,
        "kind": "study",
        "device": "cpu",
        "state": "succeeded",
        "ready": False,
        "logged": True,
    }
    with engine.begin() as connection:
        old_jobs = Table("jobs", MetaData(), autoload_with=connection)
        connection.execute(insert(old_jobs).values(settings={"name": "é"}, **row, **numbers))
        connection.execute(
            insert(outcomes).values(job_id=row["id"], document='{"results": [{"run_id": "r"}]}')
        )
    engine.dispose()
    engine = open_database(database_url)
    job = JobStore(engine).get(row["id"])
    assert (job.name, job.tags, job.local, job.result_runs) == ("é", {}, False, ["r"])
    assert job.lead_curve == "lbnmi"
    engine.dispose()


def test_a_newer_format_is_refused(tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    with open_database(url).begin() as connection:
        connection.execute(text("UPDATE dimprobe_version SET version_num = '9999'"))
    with pytest.raises(DimprobeError, match=r"format 9999.*Upgrade dimprobe"):
        open_database(url)


@pytest.mark.parametrize("url", ["jobs.db", "mysql://host/jobs", "sqlite://", "sqlite:///:memory:"])
def test_other_urls_are_refused(url):
    with pytest.raises(DimprobeError, match="DIMPROBE_DATABASE_URL names neither"):
        open_database(url)


def test_a_database_that_is_down_is_named_without_its_password():
    with pytest.raises(DimprobeError, match="Cannot open the job database") as raised:
        open_database(f"postgresql://me:hunter2@127.0.0.1:{free_port()}/jobs")
    assert "hunter2" not in str(raised.value)
