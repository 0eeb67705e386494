from contextlib import closing

import pytest

from tasks.tracking.runs import experiment_id, prepare_store
from tests.support.jobs import make_backend


def test_a_first_start_that_dies_in_the_migration_does_not_spoil_the_next(tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with closing(make_backend(tmp_path)) as backend:
        with monkeypatch.context() as patch:
            patch.setattr("alembic.command.upgrade", die)
            with pytest.raises(KeyboardInterrupt):
                prepare_store(backend.config)
        assert not (tmp_path / "mlflow.db").exists()
        client = prepare_store(backend.config)
        assert client.get_experiment(experiment_id(client, backend.config)).name == "dimprobe"
