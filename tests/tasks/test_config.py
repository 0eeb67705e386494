import pytest

from probing.errors import DimprobeError
from tasks.config import Config
from tests.support.jobs import read_from


def test_empty_variables_count_as_unset(tmp_path):
    config = read_from(
        Config, {"DIMPROBE_HOME": str(tmp_path), "DIMPROBE_TOKEN": "", "DIMPROBE_DATA_DIRS": ""}
    )
    assert (config.token, config.data_dirs, config.broker_url, config.mlflow_url) == (None, (), None, None)
    assert config.database_url == f"sqlite:///{tmp_path}/jobs.db"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DIMPROBE_LEASE_SECONDS", "soon"),
        ("DIMPROBE_TIME_LIMIT", "0"),
        ("DIMPROBE_MAX_QUEUED", "inf"),
        ("DIMPROBE_BROKER_URL", "localhost:6379"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(DimprobeError, match=name):
        read_from(Config, {name: value})


def test_secrets_stay_out_of_links_and_logs():
    config = read_from(
        Config, {"MLFLOW_TRACKING_URI": "http://me:hunter2@host:5000", "DIMPROBE_TOKEN": "hunter2"}
    )
    assert config.mlflow_url == "http://host:5000"
    assert "hunter2" not in repr(config)


def test_a_refusal_does_not_repeat_a_password():
    with pytest.raises(DimprobeError, match="not a Redis URL") as raised:
        read_from(Config, {"DIMPROBE_BROKER_URL": "amqp://me:hunter2@host"})
    assert "hunter2" not in str(raised.value)
