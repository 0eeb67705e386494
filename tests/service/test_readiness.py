import subprocess
from contextlib import closing

import pytest
from werkzeug import Request, Response

from service.api.app import check_all
from tests.support.api import serving
from tests.support.jobs import make_backend
from tests.support.requirements import program
from tests.support.servers import Redis


def check(part, home, **environment):
    with closing(make_backend(home, **environment)) as backend:
        return check_all(backend)[part]


@pytest.mark.parametrize(("issued_to", "accepted"), [("IP:127.0.0.1", True), ("DNS:other.example", False)])
def test_redis_over_tls_needs_a_trusted_certificate_for_its_own_name(tmp_path, issued_to, accepted):
    file = tmp_path / "redis.pem"
    request = [program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
    options = ["-addext", f"subjectAltName={issued_to}", "-keyout", "-"]
    file.write_bytes(subprocess.run([*request, *options], check=True, capture_output=True).stdout)
    with Redis(tmp_path, file) as redis:
        is_well, detail = check("broker", tmp_path, DIMPROBE_BROKER_URL=redis.url)
        assert (is_well, "certificate is not trusted" in detail) == (False, True)
        assert (
            check("broker", tmp_path, DIMPROBE_BROKER_URL=f"{redis.url}?ssl_ca_certs={file}")[0] == accepted
        )


def test_mlflow_behind_a_password_counts_as_up(tmp_path, monkeypatch):
    @Request.application
    def proxy(request):
        login = request.authorization
        return Response(
            status=200 if login and (login.username, login.password) == ("lab", "sésame") else 401
        )

    with serving(proxy) as url:
        assert not check("mlflow", tmp_path, MLFLOW_TRACKING_URI=url)[0]
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "lab")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "sésame")
        assert check("mlflow", tmp_path, MLFLOW_TRACKING_URI=url)[0]
